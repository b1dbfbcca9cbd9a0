"""Formats numbers, keys and table versions for people to read."""

from collections.abc import Iterable, Iterator

import polars as pl

from streamscale.base.columns import label
from streamscale.io.source import TableVersion

_MOST_SHOWN = 4


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or 1e4 <= abs(value) < 1e10:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def key_in(keys: pl.DataFrame, row: int) -> str:
    """Return one group's key as text, such as `city=Oslo floor=2`."""
    cells = ((key.name, key[row], key.dtype) for key in keys)
    return " ".join(f"{name}={'null' if v is None else label(v, kind)}" for name, v, kind in cells)


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot steer a terminal or reorder a page."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def versions(tables: Iterable[TableVersion]) -> Iterator[str]:
    """Yield a sentence for each table. A long list of versions, as from nightly updates, is cut."""
    read: dict[tuple[str, str], list[str]] = {}
    for table in tables:
        read.setdefault((table.format, table.name), []).append(str(table.version))
    for (kind, name), (*earlier, last) in read.items():
        noun = "snapshot" if kind == "Iceberg" else "version"
        if len(earlier) >= _MOST_SHOWN:
            earlier[1:] = [f"{len(earlier) - 1:,} more"]
        which = f"{noun}s {', '.join(earlier)} and {last}" if earlier else f"{noun} {last}"
        yield f"Rows came from {which} of the {kind} table {name}."
