"""A sample of rows from all over the data, for judgements that need no precision."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.arrow import as_text
from streamscale.base.columns import frame_of
from streamscale.graph import Column
from streamscale.runtime.memory import compacted
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic

_KEPT, _KEPT_OF_A_TABLE = 1_000, 20_000
_LONGEST_CATEGORY = 100


@dataclass(frozen=True, eq=False)
class RowSample:
    """Some `rows`, drawn from `total` of them. No scaler keeps them, as they are raw data."""

    rows: pl.DataFrame
    total: int
    most: int = _KEPT

    @classmethod
    def of(cls, frame: pl.DataFrame, most: int = _KEPT) -> Self:
        texts = pl.selectors.categorical() | pl.selectors.enum()
        rows = _drawn(frame, most).cast({texts: pl.String})
        return cls(compacted(rows), len(frame), most)

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        total = sum(part.total for part in parts)
        drawn = [_drawn(part.rows, -(-self.most * part.total // total)) for part in parts]
        return type(self)(
            compacted(pl.concat(drawn, how="vertical_relaxed", rechunk=True)), total, self.most
        )


@dataclass(frozen=True)
class RowSampleOf(Statistic[RowSample]):
    """The statistic for a `RowSample`, with the column `value` and perhaps a `target`."""

    target: tuple[Column, ...] = ()

    stored_name = "SpecimenOf"
    accumulator = RowSample

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.target

    def of(self, batch: BatchValues) -> RowSample:
        columns = self._columns(batch)
        return RowSample.of(pl.DataFrame(dict(zip(("value", "target"), columns, strict=False))))

    def _columns(self, batch: BatchValues) -> list[pl.Series]:
        found = map(batch.batch.__getitem__, self.reads)
        return [as_text(x) if isinstance(x.dtype, pl.BaseExtension) else x for x in found]


@dataclass(frozen=True)
class TableSampleOf(RowSampleOf):
    """The statistic for a larger sample of all that it reads. A long text counts as missing."""

    def of(self, batch: BatchValues) -> RowSample:
        columns = self._columns(batch)
        sample = RowSample.of(frame_of(map(str, range(len(columns))), columns), _KEPT_OF_A_TABLE)
        texts = pl.selectors.string() - pl.selectors.last()
        short = pl.when(texts.str.len_bytes() <= _LONGEST_CATEGORY).then(texts)
        return replace(sample, rows=compacted(sample.rows.with_columns(short)))


def _drawn(frame: pl.DataFrame, most: int) -> pl.DataFrame:
    """Return up to `most` rows, one at random from each of as many equal intervals.

    A fixed stride could fall in step with the data. NumPy's legacy generator never changes.
    """
    if len(frame) <= most:
        return frame
    offsets = np.random.RandomState(0).random_sample(most)
    return frame[np.unique(((np.arange(most) + offsets) * len(frame) / most).astype(np.int64))]
