"""A look at some of a column's values, beside their targets."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from streamscale.accumulators.specimen import Specimen
from streamscale.core.extensions import as_text
from streamscale.operations import Column
from streamscale.stats.base import Statistic
from streamscale.stats.feed import Feed


@dataclass(frozen=True)
class SpecimenOf(Statistic):
    """Its rows have the column `value` and, with a `target`, that column too."""

    target: tuple[Column, ...] = ()

    accumulator = Specimen
    can_be_filled = False

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.target

    def of(self, feed: Feed) -> Specimen:
        found = map(feed.batch.__getitem__, self.reads)
        columns = [as_text(x) if isinstance(x.dtype, pl.BaseExtension) else x for x in found]
        return Specimen.of(pl.DataFrame(dict(zip(("value", "target"), columns, strict=False))))

    def recounted(self, value: Specimen, recount: Any) -> Specimen:
        return value
