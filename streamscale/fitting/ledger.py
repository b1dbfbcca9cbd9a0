"""Which files a scaler has taken rows from, so that none counts twice."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from typing import Any, Self

import polars as pl

from streamscale.core.errors import DataError, UsageError, counted, listing, warn
from streamscale.sources import Lake, Source, Where, hive
from streamscale.sources.files import File

# `filter` is null for a file taken whole, and otherwise identifies the filter that took part.
_VERSION_1 = pl.Schema(
    {"path": pl.String, "size": pl.Int64, "fingerprint": pl.String, "filter": pl.String}
)
# With `size`, `revision` is the file's `Identity`. It is null in the records of version 1.
_SCHEMA = pl.Schema({**_VERSION_1, "revision": pl.String()})


@dataclass(frozen=True, eq=False)
class Ledger:
    """`filters` pairs the identity and the text of each filter. Version 1 kept only `filtered`."""

    files: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_SCHEMA))
    filtered: bool = False
    filters: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.files.schema == _VERSION_1:
            vars(self)["files"] = self.files.with_columns(revision=pl.lit(None, pl.String))
        if self.files.schema != _SCHEMA or self.files["path"].has_nulls():
            raise ValueError("the table of files has other columns than expected")
        if not all(list(map(type, pair)) == [str, str] for pair in self.filters):
            raise ValueError("the filters are not pairs of texts")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An old pickle holds the old table."""
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def of(cls, source: Source, where: Where | None, taken: Mapping[int, int]) -> Self:
        files = source.files if isinstance(source, Lake) else []
        identity, above = None if where is None else where.identity, _prefix(source)
        rows = [
            (
                above + file.entry.name,
                file.entry.size,
                file.footer.fingerprint,
                None if taken[file.number] == file.rows else identity,
                file.identity.revision,
            )
            for file in files
            if taken.get(file.number)
        ]
        filters = () if where is None else ((where.identity, str(where.condition).strip()),)
        return cls(pl.DataFrame(rows, _SCHEMA, orient="row"), where is not None, filters)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            pl.concat([self.files, other.files], rechunk=True),
            self.filtered or other.filtered,
            tuple(dict(self.filters + other.filters).items()),
        )

    @property
    def conditions(self) -> list[str]:
        """The text of each filter, oldest first."""
        return [text for _, text in self.filters]

    def describe_filters(self) -> str | None:
        if not self.filters:
            return "a filter whose text was not saved" if self.filtered else None
        *earlier, last = self.conditions
        others = f" and {counted(len(earlier), 'earlier one')}" if earlier else ""
        return f"the filter {last}{others}"

    def may_have_used(self, where: Where | None) -> bool:
        """Version 1 knew a filter only by the files of which it took a part."""
        known = {*dict(self.filters), *self.files["filter"].drop_nulls()}
        return not self.filtered if where is None else not known or where.identity in known

    def check_apart_from(self, other: Self) -> None:
        ours = self._by_content()
        theirs = other._by_content()
        if shared := [row["path"] for key in theirs if key in ours for row in theirs[key]]:
            raise DataError(
                f"Both scalers took rows from {listing(shared, most=3)}, which would count twice. "
                "Merge only fits on separate files, or use update, which skips known files."
            )

    def check_apart_in_table(self, other: Self, table_id: str) -> None:
        """From version to version, rows outlive the contents of their file, and even the file."""
        ours, theirs = (
            {path for path in ledger.files["path"] if path.startswith(f"{table_id}/")}
            for ledger in (self, other)
        )
        if shared := sorted(ours & theirs):
            raise DataError(
                f"Both scalers took rows from {listing(shared, most=3)}, in two versions of its "
                "table, and those would count twice. Fit again."
            )
        is_same_choice = dict(self.filters).keys() == dict(other.filters).keys()
        if is_same_choice and (replaced := _in_partitions_of(ours, theirs)):
            warn(
                f"Both scalers took rows from the partition of {min(replaced)!r}, in two versions "
                "of its table. If it was compacted in between, those now count twice: fit again."
            )

    def unseen(self, source: Source, where: Where | None) -> tuple[Source, Self]:
        """The source without the files that were taken before, and a ledger with their revisions.

        So a file that was copied or corrected is warned of once, and not at every update.
        """
        if self.filtered and where is None:
            raise UsageError(
                "This scaler was fitted with a filter, so an update needs one too (where=, "
                "--where): without it, held-out rows would be taken in. To take all rows, give "
                "the filter 'true'."
            )
        if not isinstance(source, Lake):
            return source, self
        above, paths = _prefix(source), set(self.files["path"])
        fresh: list[File] = []
        touched: dict[tuple[str, str], File] = {}
        vanished, identity = self._absent_from(source), None if where is None else where.identity
        for file, record in self._recognised(source, vanished):
            if record is None and above + file.entry.name in paths:
                raise DataError(
                    f"{file.entry.location} has changed since the scaler took rows from it, and "
                    "those cannot be taken out. Fit again or, if it is another file of the same "
                    "name, fit it apart and merge."
                )
            if record is None:
                fresh.append(file)
                continue
            if record["filter"] not in (None, identity):
                raise DataError(
                    f"The scaler took some rows of {file.entry.location} under another filter, so "
                    "they might count twice. Update with the same filter, or leave that file out."
                )
            if record["revision"] not in (None, file.identity.revision):
                touched[record["path"], record["fingerprint"]] = file
        if replaced := _replaced(source, vanished, fresh, len(paths)):
            if source.table_id is not None:
                raise DataError(
                    f"{replaced} The table has rewritten those rows, so they would count twice. "
                    "Fit again."
                )
            warn(
                f"{replaced} If they hold the same rows, compacted, those now count "
                "twice: fit again."
            )
        _warn_of_touched(touched.values())
        return source.only(fresh), self._revised(touched)

    def news(self, source: Source) -> Lake:
        """The files that gave the fit no rows. A corrected file is new; a moved one is not."""
        if not isinstance(source, Lake) or self.files.is_empty():
            culprit = "this scaler was fitted on" if isinstance(source, Lake) else "the source is"
            raise UsageError(
                f"new_only tells files apart, but {culprit} a frame or a stream. Choose the new "
                "rows with where= (--where)."
            )
        vanished = self._absent_from(source)
        found = list(self._recognised(source, vanished))
        fresh = [file for file, record in found if record is None]
        _warn_of_touched(
            file
            for file, record in found
            if record and record["revision"] not in (None, file.identity.revision)
        )
        if replaced := _replaced(source, vanished, fresh, len(set(self.files["path"]))):
            warn(f"{replaced} If they hold fitted rows, compacted, those dilute the comparison.")
        return source.only(fresh)

    def _absent_from(self, lake: Lake) -> set[str]:
        above = _prefix(lake)
        return set(self.files["path"]) - {above + name for name in lake.names}

    def _recognised(
        self, lake: Lake, vanished: set[str]
    ) -> Iterator[tuple[File, dict[str, Any] | None]]:
        """Each file with its record, if any. One that has only moved leaves `vanished`."""
        above, known = _prefix(lake), self._by_content()
        for file in lake.files:
            path = above + file.entry.name
            same = known.get(_content(path, file.entry.size, file.footer.fingerprint), [])
            # Under another name it is the same file moved, unless the first is still there.
            moved = [row for row in same if row["path"] in vanished]
            record = next(iter([row for row in same if row["path"] == path] or moved), None)
            if record is not None:
                vanished.discard(record["path"])
            yield file, record

    def _revised(self, touched: Mapping[tuple[str, str], File]) -> Self:
        if not touched:
            return self
        keys = ["path", "fingerprint"]
        rows = [(*key, file.identity.revision) for key, file in touched.items()]
        news = pl.DataFrame(rows, dict.fromkeys([*keys, "revision"], pl.String), orient="row")
        return replace(self, files=self.files.update(news, on=keys, include_nulls=True))

    def _by_content(self) -> dict[object, list[dict[str, Any]]]:
        known: dict[object, list[dict[str, Any]]] = {}
        for row in self.files.iter_rows(named=True):
            known.setdefault(_content(row["path"], row["size"], row["fingerprint"]), []).append(row)
        return known


def _content(path: str, size: int, fingerprint: str) -> object:
    """Equal bytes in different partitions are different rows."""
    return frozenset(hive.parse(path).items()), size, fingerprint


def _prefix(source: Source) -> str:
    """`lake/day=1` and `lake` must agree on what their common files are called."""
    if not isinstance(source, Lake):
        return ""
    if source.table_id is not None:
        return f"{source.table_id}/"
    folders = takewhile(hive.key_of, reversed(source.root.path.split("/")))
    return "".join(f"{folder}/" for folder in reversed(list(folders)))


def _warn_of_touched(files: Iterable[File]) -> None:
    """A copy and a correction that keeps the size look alike, unless the fingerprint covers all."""
    names = [file.entry.name for file in files if not file.is_fingerprinted_whole]
    if names:
        warn(
            f"The modification time or ETag of {listing(names, most=3)} has changed since the "
            "scaler took rows from there, and those were not read again. After a copy, that is "
            "as it should be. If values were corrected, the scaler holds the old ones: fit again."
        )


def _replaced(lake: Lake, vanished: set[str], fresh: list[File], known: int) -> str | None:
    """Compaction replaces files by others with the same rows, in the same partition."""
    is_table, above = lake.table_id is not None, _prefix(lake)
    among = _in_partitions_of if is_table else _in_folders_of
    gone = (path for path in vanished if path.startswith(above))
    replaced = sorted(among(gone, (above + file.entry.name for file in fresh)))
    is_same_folder = is_table or len(vanished) < known or any(map(hive.parse, replaced))
    if not (replaced and is_same_folder and list(lake.places) == [lake.root]):
        return None
    return f"The fitted file {replaced[0]!r} is gone, and its partition has new ones."


def _in_folders_of(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    folders = set(map(posixpath.dirname, others))
    return {path for path in paths if posixpath.dirname(path) in folders}


def _in_partitions_of(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    """A table's keys can change, so partitions are apart only if a key of both tells them apart."""
    places = {frozenset(hive.parse(path).items()) for path in others}
    specs = {frozenset(dict(place)) for place in places}

    @cache
    def seen_by(spec: frozenset[str]) -> set[object]:
        return {_narrowed(dict(place), spec) for place in places}

    def overlaps(keys: Mapping[str, object]) -> bool:
        return any(_narrowed(keys, spec) in seen_by(frozenset(keys)) for spec in specs)

    return {path for path in paths if overlaps(hive.parse(path))}


def _narrowed(keys: Mapping[str, object], spec: frozenset[str]) -> object:
    return frozenset((key, keys[key]) for key in spec & keys.keys())
