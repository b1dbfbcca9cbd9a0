"""A small summary of a column in each period, from which `drift` learns what is normal.

The rows of a period are counted exactly. All else is measured on a few hundred of them, at fixed
places in each batch, so the cost does not grow with the data. The columns of a batch are measured
together, since a call to NumPy for each would cost more than the arithmetic.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.category_text import murmur3, spelled
from streamscale.base.columns import frame_of, is_text, unnamed
from streamscale.base.keys import factorize
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues
from streamscale.stats.partitions import Partitions
from streamscale.stats.periods import NO_TIME
from streamscale.stats.statistic import Statistic, Unions

HOUR, DAY, YEAR = 3_600, 86_400, 31_556_952
MOST_PERIODS = 400

# The lines of a table. All are sums, of rows and then of weights, but for the last four of numbers.
ROWS, MEASURED, WEIGHT, PRESENT, STRANGE = range(5)
NEGATIVE, ZERO, LOGS, SQUARED_LOGS, MEAN, VARIANCE, LOW, HIGH = range(5, 13)
BUCKETS = slice(5, 21)  # Categories are counted by their hashes.

_HOURLY_DAYS = 7  # A shorter time has too few days to learn from.
_GOLDEN = (5**0.5 - 1) / 2
_HASHED_LETTERS = 64
_MEASURED_TOGETHER = 1 << 15  # Values, which then fit the processor's cache.


@dataclass(frozen=True, eq=False)
class Summaries:
    """A `table` with a column for each period.

    `starts` are the periods' first ticks, in order. `NO_TIME` may end them. A period is `width`
    ticks long, unless it is a partition.
    """

    width: int
    starts: Array
    table: Array

    @property
    def is_intact(self) -> bool:
        """Whether the parts agree, as a damaged file's may not."""
        is_sorted = self.starts.ndim == 1 and (self.starts[1:] > self.starts[:-1]).all()
        shapes = [(lines, self.starts.size) for lines in (HIGH + 1, BUCKETS.stop)]
        is_alike = self.table.shape in shapes and self.starts.dtype == np.int64
        return bool(self.width > 0 and is_sorted and is_alike and (self.table[ROWS] > 0).all())

    def only(self, periods: Array | slice) -> Self:
        return replace(self, starts=self.starts[periods], table=self.table[:, periods])

    @np.errstate(all="ignore")
    def pooled(self, starts: Array) -> Self:
        """Return them with each period moved to its entry of `starts`, which are in order."""
        firsts = _firsts(starts)
        if len(firsts) == len(starts):
            return replace(self, starts=starts)
        own, table = self.table, np.add.reduceat(self.table, firsts, axis=1)
        if len(table) == HIGH + 1:
            sizes = np.diff(firsts, append=len(starts))
            table[LOW] = np.fmin.reduceat(own[LOW], firsts)
            table[HIGH] = np.fmax.reduceat(own[HIGH], firsts)
            is_held, low = own[PRESENT] > 0, table[LOW].repeat(sizes)
            shares = np.where(is_held, own[PRESENT] / table[PRESENT].repeat(sizes), 0)
            means = np.where(is_held, own[MEAN] - low, 0)
            mean = np.add.reduceat(shares * means, firsts)
            squares = np.where(is_held, own[VARIANCE] + (means - mean.repeat(sizes)) ** 2, 0)
            table[MEAN] = np.where(table[PRESENT] > 0, table[LOW] + mean, 0)
            table[VARIANCE] = np.add.reduceat(shares * squares, firsts)
        return replace(self, starts=starts[firsts], table=table)


class Runs(NamedTuple):
    """The partition values of the files that a batch comes from, and the rows that each gave."""

    keys: Sequence[Mapping[str, object]]
    lengths: Array


@dataclass(frozen=True, kw_only=True)
class SummariesOf(Statistic[Summaries]):
    """The statistic for `Summaries`. Dates are measured in seconds since 1970.

    Attributes:
        ticks: The column that gives each row its time.
        partitions: The source of periods if there are no `ticks`. With neither, there is one.
        keys: The partition keys, if they are to be read from the rows and not from the files.
        most: How many periods are kept. Hours and days give way to later ones, and others widen.
        width: The ticks in a period, if that is settled already.
        measured: How many rows of a period are measured in each batch.
        known: The least and the greatest number, or the sorted hashes of the categories, that do
            not count as `STRANGE`.
    """

    kind: Literal["number", "date", "category"]
    ticks: Column | None = None
    per_second: int | None = None
    partitions: Partitions | None = None
    keys: tuple[Column, ...] = ()
    most: int = field(default=MOST_PERIODS, compare=False)
    width: int = field(default=0, compare=False)
    measured: int = field(default=512, compare=False)
    known: Array | None = field(default=None, compare=False)

    accumulator = Summaries
    keeps_groups = False

    @property
    def is_keyed(self) -> bool:
        return True

    @property
    def reads(self) -> tuple[Column, ...]:
        return *self.columns, *self.keys, *([self.ticks] if self.ticks else [])

    def of(self, batch: BatchValues) -> Summaries:
        return summarised([self], batch.batch, batch.row_weights)[0]

    def answer(self, batch: BatchValues) -> Summaries:
        return self.of(batch)

    def merge(self, answers: Sequence[Summaries], unions: Unions) -> Summaries:
        if len(answers) == 1:
            return answers[0]
        starts = np.concatenate([answer.starts for answer in answers])
        table = np.concatenate([answer.table for answer in answers], axis=1)
        starts = starts[order := starts.argsort(kind="stable")]
        width = self._width(starts, max(answer.width for answer in answers))
        found = Summaries(width, starts, table[:, order]).pooled(_floored(starts, width))
        return found.only(slice(-self._kept(found.starts), None))

    def _kept(self, starts: Array) -> int:
        return self.most + int(starts[-1] == NO_TIME)

    def _width(self, ticks: Array, least: int = 1) -> int:
        """Return the width for sorted ticks. It only grows as rows are added, in any order."""
        known = ticks[: np.searchsorted(ticks, NO_TIME)]
        if self.width or self.ticks is None or not len(known):
            return self.width or least
        if self.per_second:
            first, last = (int(end) // (DAY * self.per_second) for end in known[[0, -1]])
            return max(least, self.per_second * (HOUR if last - first < _HOURLY_DAYS else DAY))
        widths = [1 << power for power in range(least.bit_length() - 1, 63)]
        fits = bisect_left(widths[:-1], True, key=lambda w: len(_firsts(known // w)) <= self.most)
        return widths[fits]

    def _periods(
        self, batch: Mapping[Column, pl.Series], runs: Runs | None
    ) -> tuple[int, Array, Array, Array | None]:
        """Return the width, the periods' starts and lengths, and the order that groups the rows."""
        lengths, order = None, None
        if self.ticks is not None:
            ticks = batch[self.ticks].fill_null(NO_TIME).to_numpy()
        elif self.partitions and self.keys:
            table = frame_of((x.name for x in self.keys), (batch[x] for x in self.keys))
            distinct, slots = factorize(table)
            ticks = np.array(list(map(self.partitions.ticks, distinct.to_dicts())))[slots.index]
        elif self.partitions and runs and runs.keys:
            ticks, lengths = np.array(list(map(self.partitions.ticks, runs.keys))), runs.lengths
            if (ticks[1:] < ticks[:-1]).any():
                ticks, lengths = ticks.repeat(lengths), None
        else:
            ticks, lengths = np.array([NO_TIME]), np.array([len(batch[self.columns[0]])])
        if (ticks[1:] < ticks[:-1]).any():
            ticks = ticks[order := ticks.argsort(kind="stable")]
        firsts = _firsts(ticks := _floored(ticks, width := self._width(ticks)))
        if lengths is None:
            return width, ticks[firsts], np.diff(firsts, append=len(ticks)), order
        return width, ticks[firsts], np.add.reduceat(lengths, firsts), order


@np.errstate(all="ignore")
def summarised(
    statistics: Sequence[SummariesOf],
    batch: Mapping[Column, pl.Series],
    weights: Array | None,
    runs: Runs | None = None,
) -> list[Summaries]:
    """Return the answers of statistics that differ only in their column, `kind` and `known`."""
    first = statistics[0]
    width, starts, lengths, order = first._periods(batch, runs)
    kept = slice(-first._kept(starts), None)
    starts, offsets, lengths = starts[kept], offsets_of(lengths)[:-1][kept], lengths[kept]
    sizes = np.minimum(lengths, first.measured)
    firsts = offsets_of(sizes)[:-1]

    # Each of equal stretches gives one row. A fixed stride could fall in step with the data.
    places, strides = np.arange(sizes.sum()) - firsts.repeat(sizes), (lengths / sizes).repeat(sizes)
    rows = offsets.repeat(sizes) + ((places + places * _GOLDEN % 1) * strides).astype(np.int64)
    rows = rows if order is None else order[rows]
    weights = strides if weights is None else strides * weights[rows]
    counts = np.array([lengths, sizes, np.add.reduceat(weights, firsts)])

    tables: dict[SummariesOf, Array] = {}
    picked = pl.Series(rows).cast(pl.get_index_type())
    numeric = [s for s in statistics if s.kind != "category"]
    together = max(_MEASURED_TOGETHER // len(rows), 1)
    for own in (numeric[start : start + together] for start in range(0, len(numeric), together)):
        columns = frame_of(map(str, range(len(own))), (batch[s.columns[0]] for s in own))[picked]
        values = np.array(list(map(_numbers, own, columns)))
        tables |= dict(zip(own, _of_numbers(own, values, weights, sizes), strict=True))
    for s in (s for s in statistics if s.kind == "category"):
        tables[s] = _of_categories(s, batch[s.columns[0]].gather(picked), weights, sizes)
    return [Summaries(width, starts, np.concatenate([counts, tables[s]])) for s in statistics]


def hashed(values: pl.Series) -> Array:
    """Return a hash of each category, which is the same in any type and any release."""
    texts = unnamed(values).cast(pl.String) if is_text(values.dtype) else spelled(values)
    return murmur3(texts.str.tail(_HASHED_LETTERS))


def _numbers(statistic: SummariesOf, values: pl.Series) -> Array:
    if statistic.kind == "number" and values.dtype == pl.Float64:
        return values.to_numpy()
    unit: Any = statistic.per_second if statistic.columns[0] == statistic.ticks else None
    if isinstance(values.dtype, pl.Date | pl.Datetime):
        values, unit = unnamed(values).dt.epoch("ms"), 1_000
    elif is_text(values.dtype) and statistic.kind == "date":  # Its format is not known yet.
        texts = unnamed(values).cast(pl.String)
        years = texts.str.extract(r"(\d{4})").cast(pl.Int64, strict=False)
        values = (years - 1970) * YEAR
    numbers = values.cast(pl.Float64, strict=False).to_numpy()
    return numbers / unit if unit else numbers


def _of_numbers(
    statistics: Sequence[SummariesOf], values: Array, weights: Array, sizes: Array
) -> Array:
    """Return the lines from `PRESENT` on, for each row of `values`."""
    firsts = offsets_of(sizes)[:-1]

    def total(terms: Array) -> Array:
        return np.add.reduceat(terms, firsts, axis=1)

    is_held = np.isfinite(values)
    values[~is_held] = np.nan
    low, high = (end.reduceat(values, firsts, axis=1) for end in (np.fmin, np.fmax))
    weights = weights * is_held
    present = total(weights)
    strange = np.zeros_like(present)
    if any(s.known is not None for s in statistics):
        ends = np.array([(-np.inf, np.inf) if s.known is None else s.known for s in statistics])
        strange = total(weights * ((values < ends[:, :1]) | (values > ends[:, 1:])))
    negative, zero = total(weights * (values < 0)), total(weights * (values == 0))
    # A float's bits are nearly its logarithm to base 2, and the same on every processor.
    logs = abs(values).view(np.int64) * 2.0**-52 - 1023
    weighed = logs * weights * (values != 0)
    values -= low.repeat(sizes, axis=1)
    values[~is_held] = 0
    divisor = np.where(present > 0, present, 1)
    mean = total(values * weights) / divisor
    values -= mean.repeat(sizes, axis=1)
    variance = total(values * values * weights) / divisor
    ends = np.array([np.where(present > 0, low, np.inf), np.where(present > 0, high, -np.inf)])
    sums = present, strange, negative, zero, total(weighed), total(weighed * logs)
    return np.stack([*sums, np.where(present > 0, low + mean, 0), variance, *ends], axis=1)


def _of_categories(
    statistic: SummariesOf, values: pl.Series, weights: Array, sizes: Array
) -> Array:
    values = unnamed(values).fill_nan(None) if values.dtype.is_float() else unnamed(values)
    weights, hashes = weights * values.is_not_null().to_numpy(), hashed(values)
    periods, buckets = np.arange(len(sizes)).repeat(sizes), BUCKETS.stop - BUCKETS.start
    counts = np.bincount(hashes % buckets * len(sizes) + periods, weights, buckets * len(sizes))
    is_strange = statistic.known is not None and ~np.isin(hashes, statistic.known)
    sums = (np.bincount(periods, terms, len(sizes)) for terms in (weights, weights * is_strange))
    return np.array([*sums, *counts.reshape(buckets, -1)])


def _firsts(ticks: Array) -> Array:
    """Return where each run of equal ticks begins."""
    return np.flatnonzero(np.concatenate([[True], ticks[1:] != ticks[:-1]]))


def _floored(ticks: Array, width: int) -> Array:
    return ticks if width == 1 else np.where(ticks == NO_TIME, ticks, ticks // width * width)
