"""Warnings of columns that only some of a lake's files have, as after a rename upstream."""

from collections.abc import Iterable, Sequence

from streamscale.core.errors import counted, listing, warn
from streamscale.sources.files import File, by_schema


def warn_of_absent(files: Sequence[File], columns: Iterable[str]) -> None:
    """One warning for all the fitted columns that the same files lack."""
    groups = by_schema(file for file in files if file.rows)
    absent: dict[tuple[int, ...], list[str]] = {}
    for name in columns:
        if lacking := tuple(n for n, alike in enumerate(groups) if not _stores(alike[0], name)):
            absent.setdefault(lacking, []).append(name)
    for lacking, names in absent.items():
        count, first = sum(len(groups[n]) for n in lacking), groups[lacking[0]][0]
        warn(
            f"The fitted column {listing(names)} is absent from {counted(count, 'file')}, such as "
            f"{first.entry.location}, so it counts as missing there. If it was renamed, give it "
            "one name in all the files."
        )


def warn_of_twins(files: Sequence[File], columns: Iterable[str]) -> None:
    """Of names that differ only in case or outer spaces, and that take each other's place."""
    spellings: dict[str, list[str]] = {}
    for name in columns:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    for first, *others in spellings.values():
        for other in others:
            one, two = _having(files, first, but_not=other), _having(files, other, but_not=first)
            if one and two:
                warn(
                    f"{one.entry.location} has a column {first!r} where {two.entry.location} has "
                    f"{other!r}. They are read as two columns, each missing where the other is "
                    "not. If they are one, give it one name."
                )


def _stores(file: File, name: str) -> bool:
    return bool(file.footer.schema.get_field_index(name) >= 0)


def _having(files: Sequence[File], name: str, but_not: str) -> File | None:
    def has(file: File, name: str) -> bool:
        return _stores(file, name) or file.keys.get(name) is not None

    return next((file for file in files if has(file, name) and not has(file, but_not)), None)
