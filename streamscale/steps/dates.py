"""`Dates` turns dates, times and durations into numbers."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale.base import options
from streamscale.base.columns import is_text
from streamscale.base.dates import (
    ISO_DATE,
    SEVERAL,
    TIME_OF_DAY,
    format_named,
    lost_zone,
    offset_of,
)
from streamscale.base.options import Columns
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Column, DateParts, Map, Node
from streamscale.graph.dates import ANY_ZONE, LOCAL_ZONES, PARTS, Kind, kind_of
from streamscale.stats import Question
from streamscale.stats.dates import DateFormats, DateFormatsOf
from streamscale.steps.protocol import EachColumn, Found, Outcome, Outputs, no_values

_USUAL_PARTS: dict[Kind, tuple[str, ...]] = {
    "date": ("year", "month", "day", "weekday", "hour"),
    "time": ("hour", "minute"),
    "duration": ("epoch",),
}
_PERIODS = {"month": 12, "day": 31, "weekday": 7, "hour": 24, "minute": 60, "dayofyear": 366}
_WAVES = {"sin": np.sin, "cos": np.cos}


class Dates(EachColumn):
    """Replace a date, time or duration with `<column>_<part>`, in the column's own zone.

    Args:
        columns: Names or selectors. The default is every column of dates, times or durations; text
            must be named.
        parts: Parts such as "year", "weekday" or "epoch". The default for a date is its year,
            month, day, weekday and hour.
        cyclic: Whether each part that repeats gives `_sin` and `_cos` in place of its number.
        format: How to read text, in `strptime` codes. The default is the one known format that
            reads every value.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"t": ["2024-01-31"]})
    >>> ss.fit(data, ss.Dates("t", parts=["year", "month"])).transform_row({"t": "2025-06-01"})
    {'t_year': 2025.0, 't_month': 6.0}
    """

    name = "dates"
    wants = "dates, times, durations or text (or numbers, with a format such as '%Y%m%d' or '%s')"
    selection_hint = "Dates that are held as text must be named."
    leaves_unscaled = True

    def __init__(
        self,
        *columns: Columns,
        parts: str | Sequence[str] | None = None,
        cyclic: bool = False,
        format: str | None = None,
    ) -> None:
        super().__init__(*columns)
        self.parts = None if parts is None else _checked_parts(parts)
        self.cyclic = options.flag("cyclic", cyclic)
        if not isinstance(format, str | None):
            raise UsageError(f"format must be text, such as '%d/%m/%Y', not {format!r}.")
        self.format = None if format is None else format_named(format).text

    def accepts(self, dtype: pl.DataType) -> bool:
        is_digits = dtype.is_numeric() and self.format is not None
        return dtype.is_temporal() or is_text(dtype) or dtype == pl.Null or is_digits

    def suits(self, dtype: pl.DataType) -> bool:
        return dtype.is_temporal()

    def outputs(self, x: Column) -> Outputs:
        return [
            f"{x.name}_{part}{ending}"
            for part in self._parts(x)
            for ending in (["_sin", "_cos"] if self._cycles(part) else [""])
        ]

    def statistics(self, x: Column) -> Sequence[Question]:
        return [] if self.format or x.dtype.is_temporal() else [DateFormatsOf((x,))]

    def build(self, x: Column, found: Found) -> Outcome:
        layout, zone, warnings = self.format, getattr(x.dtype, "time_zone", None), []
        if found.answers and found[0].examples:
            layout, zone = _only_format(x.name, found[0]), _zone_of(found[0])
        elif not x.dtype.is_temporal():
            zone = ANY_ZONE
            warnings = [] if layout else [no_values(x.name, "text must be in the ISO format")]
        elif zone is not None:
            zone = self._true_zone(x, found) or zone
        kind, parts = _kind(x.dtype, layout), self._parts(x)
        if lacking := [part for part in parts if part not in PARTS[kind]]:
            raise DataError(
                f"Column {x.name!r} holds a {kind}, which has no {lacking[0]}. Choose parts from "
                f"{listing(PARTS[kind])}."
            )
        if layout is None or format_named(layout).has_date == (kind == "time"):
            layout = TIME_OF_DAY if kind == "time" else ISO_DATE
        names = [f"{x.name}_{part}" for part in parts]
        nodes = [Node(DateParts(parts, kind, layout, zone), x, names)]
        for part, name in zip(parts, names, strict=True):
            nodes += _waves(name, _PERIODS[part]) if self._cycles(part) else []
        note = ", ".join(parts)
        if not x.dtype.is_temporal():
            note += f"; read as {layout}"
        if zone not in (None, ANY_ZONE, LOCAL_ZONES):
            note += f"; in {zone}"
        return Outcome(nodes, note=note, warnings=warnings)

    def _true_zone(self, x: Column, found: Found) -> str | None:
        """Return the fixed offset that the type has lost. An update keeps the fit's."""
        if (hidden := found.hidden_zone(x.name)) == SEVERAL:
            if self._parts(x) != ("epoch",):
                raise lost_zone(x.name, hidden, "Dates")
            return None
        earlier = (built.zone for built in found.previous if isinstance(built, DateParts))
        return hidden or next(filter(offset_of, earlier), None)

    def _parts(self, x: Column) -> tuple[str, ...]:
        return self.parts or _USUAL_PARTS[_kind(x.dtype, self.format)]

    def _cycles(self, part: str) -> bool:
        return self.cyclic and part in _PERIODS


def _checked_parts(parts: str | Sequence[str]) -> tuple[str, ...]:
    given = [parts] if isinstance(parts, str) else parts
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"parts must list some of {', '.join(PARTS['date'])}, not {parts!r}.")
    return tuple(dict.fromkeys(options.one_of("parts", part, *PARTS["date"]) for part in given))


def _kind(dtype: pl.DataType, layout: str | None) -> Kind:
    return kind_of(dtype) or ("date" if format_named(layout or ISO_DATE).has_date else "time")


def _only_format(column: str, found: DateFormats) -> str:
    """Return the one format that reads the whole column, or refuse."""
    examples = listing(found.examples)
    if not found.formats:
        raise DataError(
            f"No one known format reads all of column {column!r} as dates: it holds {examples}. "
            "Pass format, such as format='%d/%m/%Y %H:%M', or turn stand-ins into null with "
            "Missing."
        )
    if len(found.formats) > 1:
        choices = " or ".join(f"format={layout!r}" for layout in found.formats)
        raise DataError(
            f"In column {column!r}, day and month cannot be told apart in dates such as "
            f"{examples}. Pass {choices}."
        )
    return found.formats[0]


def _zone_of(found: DateFormats) -> str | None:
    if "other" in found.offsets:
        return LOCAL_ZONES
    return ANY_ZONE if len(found.offsets) > 1 else "UTC" if "zero" in found.offsets else None


def _waves(name: str, period: int) -> list[Node]:
    """Return a part's sine and cosine as tables, which every backend reads to the same bits."""
    values = np.arange(period + 1.0)
    angles = 2 * np.pi * (values % period) / period
    return [
        Node(Map(pl.DataFrame({name: values}), wave(angles)), name, f"{name}_{ending}")
        for ending, wave in _WAVES.items()
    ]
