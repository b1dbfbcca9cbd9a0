"""A sample of keys with their latest times, which shows how often a key's rows come."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.category_text import murmur3, spelled
from streamscale.base.columns import unnamed
from streamscale.base.keys import factorize
from streamscale.base.loops import mix_bits
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues
from streamscale.stats.specimen import RowSampleOf

_KEYS, _TIMES = 256, 512


@dataclass(frozen=True, eq=False)
class Rhythm:
    """The latest times of the keys with the least hashes, so the order of rows does not matter.

    Attributes:
        times: The columns `key`, which is a hash, `ticks`, and `rows`, which have both.
        ends: The first and last ticks of all rows, or nothing if none has a time.
    """

    times: pl.DataFrame
    ends: tuple[int, ...]

    @classmethod
    def of(cls, times: pl.DataFrame, ends: pl.Series) -> Self:
        if times.is_empty():
            return cls(times, ())
        times = times.filter(pl.col("key") <= pl.col("key").unique().bottom_k(_KEYS).max())
        times = times.group_by("key", "ticks").agg(pl.col("rows").sum()).sort("key", "ticks")
        latest = times.filter(pl.int_range(pl.len(), 0, -1).over("key") <= _TIMES)
        return cls(latest, (int(ends.min()), int(ends.max())))  # type: ignore[arg-type]

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        ends = pl.Series([end for part in parts for end in part.ends], dtype=pl.Int64)
        return self.of(pl.concat(part.times for part in parts), ends)

    @property
    def gaps(self) -> np.ndarray:
        """The ticks from each time to the next of the same key."""
        gaps = self.times.select(pl.col("ticks").diff().over("key"))
        return gaps.to_series().drop_nulls().to_numpy()


@dataclass(frozen=True)
class RhythmOf(RowSampleOf):
    """The statistic for a `Rhythm`. Its column is the ticks."""

    keys: tuple[Column, ...] = ()

    stored_name = "RhythmOf"
    accumulator = Rhythm  # type: ignore[assignment]

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.keys

    def of(self, batch: BatchValues) -> Rhythm:  # type: ignore[override]
        ticks, *keys = map(batch.batch.__getitem__, self.reads)
        hashes = np.zeros(len(ticks), np.uint64)
        for key in keys:  # Polars' own hash could pick other keys in its next version.
            distinct, slots = factorize(unnamed(key).to_frame())
            mix_bits(hashes, murmur3(spelled(distinct.to_series())).view(np.uint32), slots.index)
        times = pl.DataFrame({"key": hashes, "ticks": ticks}).drop_nulls()
        return Rhythm.of(times.with_columns(rows=pl.lit(1, pl.Int64)), ticks)
