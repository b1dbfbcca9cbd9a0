"""The versions of tables that a scaler was fitted on, in words."""

from collections.abc import Iterable, Iterator

from streamscale.sources.base import TableVersion

_MOST_SHOWN = 4


def versions(tables: Iterable[TableVersion]) -> Iterator[str]:
    """A sentence for each table. A scaler that is updated every night has a great many versions."""
    read: dict[tuple[str, str], list[str]] = {}
    for table in tables:
        read.setdefault((table.format, table.name), []).append(str(table.version))
    for (kind, name), (*earlier, last) in read.items():
        noun = "snapshot" if kind == "Iceberg" else "version"
        if len(earlier) >= _MOST_SHOWN:
            earlier[1:] = [f"{len(earlier) - 1:,} more"]
        which = f"{noun}s {', '.join(earlier)} and {last}" if earlier else f"{noun} {last}"
        yield f"Rows came from {which} of the {kind} table {name}."
