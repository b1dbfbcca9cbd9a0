"""A `Table` holds the rows of all of a track's keys, and works on frames."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base import loops
from streamscale.base.arrays import Array, offsets_of, ranges
from streamscale.base.columns import frame_of, holds_numbers, unnamed
from streamscale.base.keys import Slots, factorize, unite
from streamscale.errors import DataError
from streamscale.past import kernel
from streamscale.past.kernel import SUMMARY, Times, earlier
from streamscale.past.track import Track


@dataclass(frozen=True)
class Table:
    """Rows by key, and then by time. Those of one time are in the order of their arrival.

    Attributes:
        keys: The distinct keys.
        times: The rows' ticks, and where each key's rows start.
        numbers: A matrix of the track's measured columns, with NaN for a missing value.
        values: The track's lagged columns.
        seeds: For each key and endless column, the summary of the rows that were dropped.
    """

    keys: pl.DataFrame
    times: Times
    numbers: Array
    values: list[pl.Series]
    seeds: Array

    @classmethod
    def empty(cls, track: Track) -> "Table":
        return cls(
            keys_of([pl.Series() for _ in track.keys], 0),
            Times(np.empty(0, np.int64), np.zeros(1, np.int64)),
            np.empty((0, len(track.measured))),
            [pl.Series() for _ in track.lagged],
            np.empty((0, len(track.endless), SUMMARY)),
        )

    @classmethod
    def of(cls, track: Track, frame: pl.DataFrame, by_time: Array) -> tuple["Table", Array]:
        """Return a table of the frame's rows that `by_time` lists, and the place of each row."""
        keys, slots = factorize(keys_of([frame[key.name] for key in track.keys], len(frame)))
        slots = Slots(slots.index.take(by_time), slots.size)
        offsets = offsets_of(slots.sizes)
        order = loops.deal(by_time, slots.index, offsets).astype(np.int64)
        numbers = np.empty((len(order), len(track.measured)))
        for place, name in enumerate(track.measured):
            numbers[:, place] = _numbers(frame[name]).take(order)
        times = Times(ticks_of(frame[track.time]).take(order), offsets)
        values = [_gathered(unnamed(frame[column.name]), order) for column in track.lagged]
        seeds = np.zeros((len(keys), len(track.endless), SUMMARY))
        return cls(keys, times, numbers, values, seeds), order

    def __len__(self) -> int:
        return len(self.times.ticks)

    def joined(self, later: "Table") -> tuple["Table", Times]:
        """Return the rows of both tables, and the times of the later one by the keys of both.

        If the later one's keys are sorted, those times keep their order. No key may have seeds in
        both tables.
        """
        if not len(self.keys):
            return later, later.times
        keys, (own, other) = unite([self.keys, later.keys])
        old, new = self._by(own), later._by(other)
        times, order = kernel.interleave(old.times, new.times)
        numbers = np.concatenate([old.numbers, new.numbers]).take(order, 0)
        values = [_gathered(x, order) for x in map(_appended, old.values, new.values)]
        return Table(keys, times, numbers, values, old.seeds + new.seeds), new.times

    def _by(self, slots: Slots) -> "Table":
        """Return the rows with each key's in the slot that it is given. `keys` is then stale."""
        sizes, seeds = np.diff(self.times.offsets), slots.place(self.seeds, 0)
        offsets = offsets_of(slots.place(sizes, 0))
        if slots.sizes.max(initial=0) > 1:
            raise DataError(
                "A column of by= changes its type within the data, so that distinct keys become "
                "equal. Give it one type throughout."
            )
        if (np.diff(slots.index) > 0).all():
            return replace(self, times=Times(self.times.ticks, offsets), seeds=seeds)
        starts = slots.place(self.times.offsets[:-1], 0)
        return replace(self._taken(ranges(starts, np.diff(offsets)), offsets), seeds=seeds)

    def _taken(self, rows: Array, offsets: Array) -> "Table":
        times, numbers = Times(self.times.ticks.take(rows), offsets), self.numbers.take(rows, 0)
        values = [_gathered(x, rows) for x in self.values]
        return Table(self.keys, times, numbers, values, self.seeds)

    def kept(self, starts: Array, is_kept: Array) -> "Table":
        """Return the keys that are kept, each with its rows from its start on."""
        sizes = (self.times.offsets[1:] - starts)[is_kept]
        rows = self._taken(ranges(starts[is_kept], sizes), offsets_of(sizes))
        return replace(rows, keys=self.keys.filter(is_kept), seeds=self.seeds[is_kept])

    def trimmed(self, track: Track, horizon: int) -> "Table":
        """Return just what rows from the horizon on can need."""
        offsets, keys = self.times.offsets, len(self.keys)
        asked = Times(np.full(keys, horizon), np.arange(keys + 1))
        firsts = (self._rows_before(asked, reach) - rows for reach, rows in track.needs)
        starts = reduce(np.minimum, firsts).clip(offsets[:-1])
        seeds = summarised(track, self.numbers, offsets[:-1], starts, self.seeds)
        is_kept = (starts < offsets[1:]) | seeds[:, :, 0].any(axis=1)
        return replace(self, seeds=seeds).kept(starts, is_kept)

    def _rows_before(self, asked: Times, delay: int) -> Array:
        ticks = earlier(asked.ticks, delay) if delay else asked.ticks
        return kernel.rows_before(self.times, Times(ticks, asked.offsets))

    def features(self, track: Track, asked: Times, order: Array, size: int) -> dict[str, pl.Series]:
        """Return the track's outputs in `size` rows, of which `order` lists those asked."""
        found = np.full((len(track.stats), size), np.nan)
        kernel.roll(track.windows, self.times, self.numbers, self.seeds, asked, order, found)
        columns = {x: _masked(y, np.isnan(y)) for x, y in zip(track.stats, found, strict=True)}
        for lag, name, place in track.lags:
            rows = self._rows_before(asked, lag.delay)
            rows -= lag.n
            rows[rows < np.repeat(self.times.offsets[:-1], np.diff(asked.offsets))] = -1
            if place is None:
                # As unsigned numbers, the ticks between any two times are exact.
                ticks = (asked.ticks - self.times.ticks.take(rows)).view(np.uint64)
                seconds = np.full(size, np.nan)
                seconds[order] = np.where(rows < 0, np.nan, ticks / float(lag.per_second or 1))
                columns[name] = _masked(seconds, np.isnan(seconds))
            else:
                sources = np.full(size, -1, np.int32)
                sources[order] = rows.astype(np.int32)
                columns[name] = self.values[place][_masked(sources.view(np.uint32), sources < 0)]
        return columns


def _gathered(values: pl.Series, rows: Array) -> pl.Series:
    return values.rechunk()[pl.Series(rows.astype(np.uint32))]


def _masked(values: Array, is_missing: Array) -> pl.Series:
    """Return a series that shares the values' memory."""
    validity = pa.py_buffer(np.packbits(~is_missing, bitorder="little"))
    dtype, buffers = pa.from_numpy_dtype(values.dtype), [validity, pa.py_buffer(values)]
    return pl.Series(pa.Array.from_buffers(dtype, len(values), buffers))


def summarised(track: Track, numbers: Array, starts: Array, ends: Array, seeds: Array) -> Array:
    """Return the keys' seeds with each one's rows from its start to its end added."""
    seeds = seeds.copy()
    for seed, column in enumerate(track.endless):
        seeds[:, seed] = kernel.summarise(numbers[:, column], starts, ends, seeds[:, seed])
    return seeds


def keys_of(columns: list[pl.Series], size: int) -> pl.DataFrame:
    """Return a frame of keys. With no columns, every row has the same one."""
    columns = columns or [pl.Series(np.zeros(size, np.int64))]
    return frame_of(map(str, range(len(columns))), columns)


def ticks_of(column: pl.Series) -> Array:
    return unnamed(column).cast(pl.Int64).fill_null(0).to_numpy()


def _numbers(column: pl.Series) -> Array:
    """Return floats that are NaN where missing. What is no number can only be counted."""
    column = unnamed(column)
    if not (holds_numbers(column.dtype) or column.dtype == pl.Boolean):
        return np.where(column.is_null().to_numpy(), np.nan, 0.0)
    # Adding zero keeps the extremes from depending on a zero's sign.
    numbers: Array = column.cast(pl.Float64).to_numpy() + 0.0
    numbers[np.isinf(numbers)] = np.nan
    return numbers


def _appended(first: pl.Series, second: pl.Series) -> pl.Series:
    frames = [unnamed(values).to_frame() for values in (first, second)]
    return pl.concat(frames, how="vertical_relaxed", rechunk=True).to_series()
