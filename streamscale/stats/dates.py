"""The statistic that finds which formats read every text of a column as a date."""

from dataclasses import dataclass, field
from typing import Self

import polars as pl

from streamscale.base.columns import is_text
from streamscale.base.dates import trimmed
from streamscale.base.written_dates import (
    FORMATS,
    are_undated,
    distinct_formats,
    has_short_year,
    short_years,
    try_formats,
)
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic

_MOST_EXAMPLES = 3


@dataclass(frozen=True)
class DateFormats:
    """The `formats` that read every text, and the kinds of UTC offset that were seen.

    `offsets` may hold `"none"`, `"zero"` and `"other"`. There are `examples` if there was any text.
    If no format is left, they show why. `years` has those of each format with a short year.
    """

    formats: tuple[str, ...]
    offsets: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()
    years: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, values: pl.Series, formats: tuple[str, ...] = FORMATS) -> Self:
        texts = trimmed(values if is_text(values.dtype) else values.clear())
        if (texts := texts.filter(~are_undated(texts))).is_empty():
            return cls(formats)
        clocks, misfit = try_formats(texts, formats)
        if not clocks:
            return cls((), (), tuple(dict.fromkeys([texts[0][:60], str(misfit)[:60]])))
        _, offset, has_offset = next(iter(clocks.values()))
        seen = {"none": ~has_offset, "other": offset != 0, "zero": has_offset & (offset == 0)}
        offsets = tuple(name for name, flags in seen.items() if flags.any())
        years = {x: short_years(x, clock.shown) for x, clock in clocks.items() if has_short_year(x)}
        return cls(tuple(clocks), offsets, (texts[0][:60],), years)

    @property
    def distinct(self) -> list[str]:
        """The formats that give different dates."""
        return distinct_formats(self.formats, self.examples[0])

    def merge(self, *others: Self) -> Self:
        merged = self
        for other in others:
            formats = tuple(name for name in merged.formats if name in other.formats)
            if formats == merged.formats and merged.examples:
                examples = merged.examples
            elif formats == other.formats:
                examples = other.examples
            else:
                examples = (merged.examples + other.examples)[-_MOST_EXAMPLES:]
            offsets = tuple(sorted({*merged.offsets, *other.offsets}))
            years = {x: {*merged.years.get(x, ()), *other.years.get(x, ())} for x in formats}
            kept = {layout: tuple(sorted(own)) for layout, own in years.items() if own}
            merged = type(self)(formats, offsets, examples, kept)
        return merged


@dataclass(frozen=True)
class DateFormatsOf(Statistic[DateFormats]):
    """The statistic for `DateFormats`. It tries every known format, or `only` the one given."""

    only: str | None = None

    accumulator = DateFormats

    def of(self, batch: BatchValues) -> DateFormats:
        return DateFormats.of(batch.values, (self.only,) if self.only else FORMATS)
