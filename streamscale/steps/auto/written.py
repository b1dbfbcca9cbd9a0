"""The tests by which `Auto` finds the dates and the amounts in a column of text.

They go by `cells`: distinct texts, each a `value` with its `count`. Those are all of the column's,
or else a sample from all over it.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.dates import SECOND, trimmed
from streamscale.base.written_dates import (
    FORMATS,
    are_undated,
    distinct_formats,
    order_of,
    reader_of,
    short_years,
)
from streamscale.stats.amounts import NumberForms
from streamscale.steps.number import MOSTLY, has_several_units, holds_amounts, unit_of

_TRIED = 48  # A format is tried on all cells only if it reads one of so many.
_MOST_FORMATS, _MOST_UNITS, _FEW_WORDS = 4, 4, 3
_NOTABLE = 0.05  # A unit with this share of the numbers gets a column.
_EPOCHS = 631_152_000, 2_524_608_000  # From 1990 to 2050.
_STAMP = re.compile(
    r"(?i:time_?stamp|unix|epoch)|(?:^|[_ .])(?i:ts|dt|time|date|datetime|at)$"
    r"|[a-z](?:Time|Date|At)$"
)
_CLOCK_WORDS = re.compile(r"(?i)time|hhmm|\bh(ou)?r")


@dataclass(frozen=True)
class WrittenDates:
    """How a column writes its dates, times or durations.

    Attributes:
        formats: Those that read it, with the commonest first.
        rival: A format that reads it as well, but gives other dates.
        strays: Some texts that are neither dates nor gaps.
        years: The years that have two digits.
        has_offsets: Whether some times are not in UTC, and say so.
        ends: The texts of the first and the last time, by their seconds since 1970.
    """

    formats: tuple[str, ...]
    rival: str | None
    strays: tuple[str, ...]
    years: tuple[int, ...]
    has_offsets: bool
    ends: dict[float, str]

    @classmethod
    def find(cls, column: str, cells: pl.DataFrame) -> Self | None:
        cells = cells.with_columns(text=trimmed(cells["value"])).sort("value")
        cells = cells.filter(~are_undated(cells["text"]))
        texts, counts = cells["text"], cells["count"].to_numpy()
        if counts[texts.str.contains("[0-9]").to_numpy()].sum() < counts.sum() / 10:
            return None
        formats, rival = _formats(column, texts, counts)
        if not formats:
            return None
        (shown, offset, _), is_read = reader_of(formats).read(texts)
        strays, read = texts.filter(~is_read), np.flatnonzero(is_read)
        has_few_words = len(strays) <= min(_FEW_WORDS, len(read) / 3)
        if not (has_few_words or counts[read].sum() >= MOSTLY * counts.sum()):
            return None
        instants = (shown - offset)[read]
        ends = (instants.argmin(), instants.argmax())
        return cls(
            formats,
            rival,
            tuple(strays.head(_FEW_WORDS)),
            short_years(" ".join(formats), shown[read]),
            bool(offset[read].any()),
            {float(instants[end] / SECOND): cells["value"][int(read[end])] for end in ends},
        )


def _formats(
    column: str, texts: pl.Series, counts: np.ndarray
) -> tuple[tuple[str, ...], str | None]:
    """Return the formats that read the most cells, one after another, and a rival to them."""
    chosen: list[str] = []
    known = [*FORMATS, *["%H%M"] * bool(_CLOCK_WORDS.search(column) and _are_padded(texts))]
    while len(texts) and len(chosen) < _MOST_FORMATS:
        tried = texts.gather_every(len(texts) // _TRIED + 1).to_list()
        likely = [x for x in known if any(map(reader_of((x,)).read_one, tried))]
        reads = {layout: reader_of((layout,)).read(texts)[1] for layout in likely}
        if not reads:
            break
        most = max(counts[is_read].sum() for is_read in reads.values())
        best = [layout for layout, is_read in reads.items() if counts[is_read].sum() == most]
        first, *rivals = distinct_formats(best, texts[int(reads[best[0]].argmax())])
        if rivals and chosen:  # Day and month are presumably in the order of the other cells.
            alike = [x for x in (first, *rivals) if order_of(x)[:2] == order_of(chosen[0])[:2]]
            first, rivals = (alike[0], []) if alike else (first, rivals)
        # Some cells may put the day first and others the month, and then the rest could be either.
        rivals += [
            layout
            for layout, is_read in reads.items()
            if order_of(layout) != order_of(first) and (is_read & reads[first]).any()
            if counts[is_read & ~reads[first]].sum() > counts[reads[first] & ~is_read].sum() / 20
        ]
        if rivals:
            return (first, *chosen), rivals[0]
        chosen.append(first)
        texts, counts = texts.filter(~reads[first]), counts[~reads[first]]
        # A date, a time of day and a duration are not of one kind.
        known = [x for x in known if order_of(x) and order_of(first) and x not in reads]
        known += [
            x
            for x in reads
            if order_of(x) and order_of(first) and not (reads[x] & reads[first]).any()
        ]
    return tuple(chosen), None


def _are_padded(texts: pl.Series) -> bool:
    return bool(texts.str.contains("^0[0-9]{3}$").any())


def holds_epochs(column: str, low: float, high: float) -> bool:
    """Return whether numbers are plainly seconds since 1970, and not hours such as 2024013112."""
    are_hours = all(reader_of(("%Y%m%d%H",)).read_one(f"{end:.0f}") for end in (low, high))
    return bool(_STAMP.search(column)) and _EPOCHS[0] <= low < high <= _EPOCHS[1] and not are_hours


def holds_repeated_digits(cells: pl.DataFrame) -> bool:
    """Return whether the texts are digits alone, with ten rows for each, as codes of shops are."""
    are_digits = cells["value"].cast(pl.String).str.contains("^[0-9]+$").all()
    return bool(are_digits and cells["count"].sum() >= 10 * len(cells))


def units_in(forms: NumberForms) -> list[str]:
    """Return the units that each get a column, or none if the text is not to be read as numbers."""
    if not holds_amounts(forms):
        return []
    if not has_several_units(forms):
        return [unit_of(forms)]
    total = sum(forms.units.values())
    units = [unit for unit, rows in forms.units.items() if rows >= _NOTABLE * total][:_MOST_UNITS]
    # Single letters after numbers, as in the seats 12A and 12B, are no units.
    is_coded = len(units) > 1 and all(re.fullmatch("[a-z]?", unit) for unit in units)
    is_enough = sum(map(forms.units.__getitem__, units)) >= MOSTLY * total
    return units if is_enough and not is_coded else []
