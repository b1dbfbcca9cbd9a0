"""`Dates` turns dates, times and durations into numbers."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale.base import options
from streamscale.base.columns import is_text
from streamscale.base.dates import (
    ISO_DATE,
    LAST_YEAR,
    SEVERAL,
    TIME_OF_DAY,
    format_named,
    lost_zone,
    offset_of,
)
from streamscale.base.options import Columns
from streamscale.base.written_dates import DURATION, has_short_year, last_year_of
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Column, DateParts, Map, Node
from streamscale.graph.dates import ANY_ZONE, LOCAL_ZONES, PARTS, Kind, kind_of
from streamscale.graph.rules import INVALID, Invalid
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
        format: How to read text: `strptime` codes, a list of such formats, or "duration". The
            default is the one known format that reads every value.
        last_year: The latest year that two digits stand for. By default the column tells.
        invalid: "error", "warn" or "null", for text that `format` does not read. The last two give
            null. The likes of `NA` always do.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"t": ["2024-01-31"]})
    >>> ss.fit(data, ss.Dates("t", parts=["year", "month"])).transform_row({"t": "2025-06-01"})
    {'t_year': 2025.0, 't_month': 6.0}
    """

    name = "dates"
    wants = "dates, times, durations or text (or numbers, with a format such as '%Y%m%d' or '%s')"
    selection_hint = "Dates that are held as text must be named."
    leaves_unscaled = True
    _zone_of_text = ANY_ZONE  # With a given format, no pass looks at the offsets.

    def __init__(
        self,
        *columns: Columns,
        parts: str | Sequence[str] | None = None,
        cyclic: bool = False,
        format: str | Sequence[str] | None = None,
        last_year: int | None = None,
        invalid: Invalid = "error",
    ) -> None:
        super().__init__(*columns)
        self.parts = None if parts is None else _checked_parts(parts)
        self.cyclic = options.flag("cyclic", cyclic)
        self.format = None if format is None else _checked_formats(format)
        is_open = last_year is None
        self.last_year = None if is_open else options.whole("last_year", last_year, 100, 9999)
        self.invalid = options.one_of("invalid", invalid, *INVALID)

    @property
    def _formats(self) -> tuple[str, ...]:
        return (self.format,) if isinstance(self.format, str) else self.format or ()

    def accepts(self, dtype: pl.DataType) -> bool:
        is_digits = dtype.is_numeric() and self.format is not None
        return dtype.is_temporal() or is_text(dtype) or dtype == pl.Null or is_digits

    def suits(self, dtype: pl.DataType) -> bool:
        return dtype.is_temporal()

    def outputs(self, x: Column) -> Outputs:
        return self._names(x, self._parts(x))

    def _names(self, x: Column, parts: Sequence[str]) -> list[str]:
        return [
            f"{x.name}_{part}{ending}"
            for part in parts
            for ending in (["_sin", "_cos"] if self._cycles(part) else [""])
        ]

    def statistics(self, x: Column) -> Sequence[Question]:
        return [] if self.format or x.dtype.is_temporal() else [DateFormatsOf((x,))]

    def build(self, x: Column, found: Found) -> Outcome:
        layout, *others = self._formats or [None]
        zone, warnings = getattr(x.dtype, "time_zone", None), []
        if found.answers and found[0].examples:
            layout, zone = _only_format(x.name, found[0]), _zone_of(found[0])
        elif not x.dtype.is_temporal():
            zone = self._zone_of_text
            warnings = [] if layout else [no_values(x.name, "text must be in the ISO format")]
        elif zone is not None:
            zone = self._true_zone(x, found) or zone
        kind = _kind(x.dtype, layout)
        parts = self.parts or _USUAL_PARTS[kind]
        if lacking := [part for part in parts if part not in PARTS[kind]]:
            raise DataError(
                f"Column {x.name!r} holds a {kind}, which has no {lacking[0]}. Choose parts from "
                f"{listing(PARTS[kind])}."
            )
        if layout in (None, DURATION) or _kind(pl.String(), layout) != kind:
            layout, others = TIME_OF_DAY if kind == "time" else ISO_DATE, []
        assert layout
        formats = (layout, *filter(None, others))
        last_year, doubts = self._century(x, found, formats)
        reading = DateParts(parts, kind, layout, zone, formats[1:], last_year, self.invalid)
        names = [f"{x.name}_{part}" for part in parts]
        nodes = [Node(reading, x, names)]
        for part, name in zip(parts, names, strict=True):
            nodes += _waves(name, _PERIODS[part]) if self._cycles(part) else []
        note = ", ".join(parts)
        if not x.dtype.is_temporal():
            note += f"; read as {DURATION if kind == 'duration' else ' or '.join(formats)}"
        if last_year != LAST_YEAR:
            note += f", with years up to {last_year}"
        if zone not in (None, ANY_ZONE, LOCAL_ZONES):
            note += f"; in {zone}"
        return Outcome(nodes, note=note, warnings=warnings + doubts, outputs=self._names(x, parts))

    def _century(self, x: Column, found: Found, formats: Sequence[str]) -> tuple[int, list[str]]:
        """Return the last year, and a warning if it is a guess. An update keeps the fit's."""
        earlier = (built.last_year for built in found.previous if isinstance(built, DateParts))
        if known := self.last_year or next(earlier, None):
            return known, []
        if not any(map(has_short_year, formats)):
            return LAST_YEAR, []
        years = found[0].years.get(formats[0], ()) if found.answers else ()
        last_year, is_guess = last_year_of(x.name, years)
        return last_year, [century_warning(x.name, last_year)] * is_guess

    def _true_zone(self, x: Column, found: Found) -> str | None:
        """Return the fixed offset that the type has lost. An update keeps the fit's."""
        if (hidden := found.hidden_zone(x.name)) == SEVERAL:
            if self._parts(x) != ("epoch",):
                raise lost_zone(x.name, hidden, "Dates")
            return None
        earlier = (built.zone for built in found.previous if isinstance(built, DateParts))
        return hidden or next(filter(offset_of, earlier), None)

    def _parts(self, x: Column) -> tuple[str, ...]:
        return self.parts or _USUAL_PARTS[_kind(x.dtype, next(iter(self._formats), None))]

    def _cycles(self, part: str) -> bool:
        return self.cyclic and part in _PERIODS


def _checked_parts(parts: str | Sequence[str]) -> tuple[str, ...]:
    given = [parts] if isinstance(parts, str) else parts
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"parts must list some of {', '.join(PARTS['date'])}, not {parts!r}.")
    return tuple(dict.fromkeys(options.one_of("parts", part, *PARTS["date"]) for part in given))


def _checked_formats(given: str | Sequence[str]) -> str | tuple[str, ...]:
    formats = [given] if isinstance(given, str) else given
    if not (
        isinstance(formats, list | tuple) and formats and all(isinstance(x, str) for x in formats)
    ):
        raise UsageError(f"format must be text, such as '%d/%m/%Y', not {given!r}.")
    if len({_kind(pl.String(), layout) for layout in formats}) > 1 or DURATION in formats[1:]:
        raise UsageError(f"format must list only dates or only times, not {given!r}.")
    return str(formats[0]) if len(formats) == 1 else tuple(formats)


def century_warning(column: str, last_year: int) -> str:
    return (
        f"Column {column!r} has years of two digits, which are read as {last_year - 99} to "
        f"{last_year}. If that is wrong, give Dates({column!r}) its last_year."
    )


def _kind(dtype: pl.DataType, layout: str | None) -> Kind:
    if layout == DURATION:
        return kind_of(dtype) or "duration"
    return kind_of(dtype) or ("date" if format_named(layout or ISO_DATE).has_date else "time")


def _only_format(column: str, found: DateFormats) -> str:
    """Return the one format that reads the whole column, or refuse."""
    examples = listing(found.examples)
    if not found.formats:
        raise DataError(
            f"No one known format reads all of column {column!r} as dates: it holds {examples}. "
            "Pass format, such as format='%d/%m/%Y %H:%M', or a list of formats. To make "
            "other text a gap, add invalid='null'."
        )
    if len(formats := found.distinct) > 1:
        choices = " or ".join(f"format={layout!r}" for layout in formats)
        raise DataError(
            f"In column {column!r}, day and month cannot be told apart in dates such as "
            f"{examples}. Pass {choices}."
        )
    return formats[0]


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
