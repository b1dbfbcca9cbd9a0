"""A few rows from all over the data, for judgements that need no precision."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.arrow import as_text
from streamscale.graph import Column
from streamscale.runtime.memory import compacted
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic

_KEPT = 1_000


@dataclass(frozen=True, eq=False)
class RowSample:
    """`rows` stand for `total` of them. They are the data's own, so no scaler keeps them."""

    rows: pl.DataFrame
    total: int

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Self:
        texts = pl.selectors.categorical() | pl.selectors.enum()
        rows = _drawn(frame, _KEPT).cast({texts: pl.String})
        return cls(compacted(rows), len(frame))

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        total = sum(part.total for part in parts)
        drawn = [_drawn(part.rows, -(-_KEPT * part.total // total)) for part in parts]
        return type(self)(compacted(pl.concat(drawn, how="vertical_relaxed", rechunk=True)), total)


def _drawn(frame: pl.DataFrame, most: int) -> pl.DataFrame:
    """A stride could fall in step with the data. The legacy generator's stream never changes."""
    if len(frame) <= most:
        return frame
    offsets = np.random.RandomState(0).random_sample(most)
    return frame[np.unique(((np.arange(most) + offsets) * len(frame) / most).astype(np.int64))]


@dataclass(frozen=True)
class RowSampleOf(Statistic[RowSample]):
    """Its rows have the column `value` and, with a `target`, that column too."""

    target: tuple[Column, ...] = ()

    stored_name = "SpecimenOf"
    accumulator = RowSample

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.target

    def of(self, batch: BatchValues) -> RowSample:
        found = map(batch.batch.__getitem__, self.reads)
        columns = [as_text(x) if isinstance(x.dtype, pl.BaseExtension) else x for x in found]
        return RowSample.of(pl.DataFrame(dict(zip(("value", "target"), columns, strict=False))))
