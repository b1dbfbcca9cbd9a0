"""Counts, extremes, means and deviations, with the statistics that ask for them.

Moments are stable at any offset and magnitude. Batches combine by the pairwise form of Welford's
update: Chan, Golub and LeVeque, "Updating formulae and a pairwise algorithm for computing sample
variances" (1979).
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import uneven_lengths
from streamscale.base.keys import PerSlot, Slots
from streamscale.base.loops import sum_rows, sum_slots
from streamscale.stats.batch import (
    BatchValues,
    Deviations,
    MatrixSample,
    PlainSample,
    Sample,
    SlottedSample,
    WeightedSample,
)
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Recount

_SAFE = 2.0**400  # Beyond this, or its reciprocal, sums of squares may overflow or underflow.


@dataclass(frozen=True, eq=False)
class Tally:
    """Counts of the usable values, of the `missing` ones (null and NaN), and of the `infinite`."""

    count: PerSlot
    missing: PerSlot
    infinite: PerSlot

    @property
    def total(self) -> PerSlot:
        return self.count + self.missing + self.infinite

    def merge(self, *others: Self) -> Self:
        return type(self)(
            sum((other.count for other in others), self.count),
            sum((other.missing for other in others), self.missing),
            sum((other.infinite for other in others), self.infinite),
        )

    def moved(self, to: Slots) -> Self:
        return type(self)(
            to.place(self.count, 0), to.place(self.missing, 0), to.place(self.infinite, 0)
        )

    def pooled(self, to: Slots) -> Self:
        """Do as `moved`, where several slots may go to one."""
        parts = self.count, self.missing, self.infinite
        return type(self)(*(to.total(part).astype(part.dtype) for part in parts))


@dataclass(frozen=True, eq=False)
class Extrema:
    """The least and the greatest finite value.

    Args:
        min: The least value, or infinity if there is none.
        max: The greatest value, or minus infinity if there is none.

    >>> Extrema.of([-3, 2]).merge(Extrema.of([1])).max_abs.item()
    3.0
    """

    min: PerSlot
    max: PerSlot

    @classmethod
    def of(cls, values: Any) -> Self:
        """Return the extremes of a list, an array or a series."""
        return cls.of_sample(PlainSample.of(values))

    @classmethod
    def of_sample(cls, sample: Sample) -> Self:
        return cls(sample.low + 0.0, sample.high + 0.0)  # Adding zero turns -0.0 into 0.0.

    @property
    def max_abs(self) -> PerSlot:
        return np.maximum(np.maximum(-self.min, self.max), 0.0) + 0.0

    def merge(self, *others: Self) -> Self:
        return type(self)(
            reduce(np.minimum, (other.min for other in others), self.min),
            reduce(np.maximum, (other.max for other in others), self.max),
        )

    def moved(self, to: Slots) -> Self:
        return type(self)(to.place(self.min, np.inf), to.place(self.max, -np.inf))


@dataclass(frozen=True, eq=False)
class Moments:
    """The count, mean and deviation of the finite values.

    Args:
        count: The number of values, or the sum of their weights.
        origin: A number near the mean.
        offset: The mean less `origin`. Keeping the two apart keeps rounding errors out of merges.
        deviation: The population standard deviation. Unlike its square, it cannot overflow.

    >>> both = Moments.of([1e9 + 1, 1e9 + 2]).merge(Moments.of([1e9 + 3]))
    >>> both.mean.item(), round(both.variance(ddof=1).item(), 12)
    (1000000002.0, 1.0)
    """

    count: PerSlot
    origin: PerSlot
    offset: PerSlot
    deviation: PerSlot

    @classmethod
    def of(cls, values: Any) -> Self:
        """Return the moments of a list, an array or a series."""
        return cls.of_sample(PlainSample.of(values))

    @classmethod
    def of_sample(cls, sample: Sample) -> Self:
        exponent = _exponent_if_extreme(np.maximum(-sample.low, sample.high))
        if isinstance(sample, PlainSample):
            origin, offset, variance = _plain_moments(sample, exponent)
        elif isinstance(sample, WeightedSample):
            origin, offset, variance = _weighted_moments(sample, exponent)
        elif isinstance(sample, MatrixSample):
            origin, offset, variance = _matrix_moments(sample, exponent)
        else:
            origin, offset, variance = _slotted_moments(sample, exponent)
        deviation = np.sqrt(np.maximum(variance, 0.0) * (sample.low < sample.high))
        parts = origin, offset, deviation
        return cls(sample.count, *(_scaled(part, exponent, 1) for part in parts))

    @property
    def mean(self) -> PerSlot:
        """The mean, or NaN when there are no values."""
        return np.where(self.count > 0, self.origin + self.offset, np.nan)[()]

    def std(self, ddof: int = 0) -> PerSlot:
        """Return the standard deviation, or NaN unless there are more than `ddof` values."""
        freedom = np.where(self.count > ddof, self.count - ddof, np.nan)
        return self.deviation * np.sqrt(self.count / freedom)

    def variance(self, ddof: int = 0) -> PerSlot:
        return self.std(ddof) ** 2

    def merge(self, *others: Self) -> Self:
        return reduce(type(self)._merge_one, others, self)

    def moved(self, to: Slots) -> Self:
        parts = (self.count, self.origin, self.offset, self.deviation)
        return type(self)(*(to.place(part, 0) for part in parts))

    @np.errstate(over="ignore", invalid="ignore", under="ignore")
    def pooled(self, to: Slots) -> Self:
        """Do as `moved`, where several slots may go to one."""
        if to.sizes.max(initial=0) <= 1:
            return self.moved(to)
        count, filled = to.total(self.count), self.count > 0
        into = Slots(to.index[filled], to.size)
        shares = self.count[filled] / count[into.index]
        origin, size = into.place(self.origin[filled], 0), np.zeros(to.size)
        means = (self.origin[filled] - origin[into.index]) + self.offset[filled]
        offset = into.total(shares * means)
        parts = self.deviation[filled], means - offset[into.index]
        np.maximum.at(size, into.index, parts[0] + abs(parts[1]))
        exponent = np.frexp(size)[1]
        within, between = (np.ldexp(part, -exponent[into.index]) for part in parts)
        deviation = np.ldexp(np.sqrt(into.total(shares * (within**2 + between**2))), exponent)
        return type(self)(count.astype(self.count.dtype), origin, offset, deviation)

    @np.errstate(over="ignore", invalid="ignore", under="ignore")
    def _merge_one(self, other: Self) -> Self:
        """Apply Chan's update, measuring both means from the origin of the larger side."""
        count = self.count + other.count
        divisor = count + (count == 0)
        ours, theirs = self.count / divisor, other.count / divisor
        origin = np.asarray(np.where(self.count >= other.count, self.origin, other.origin))[()]
        our_mean = (self.origin - origin) + self.offset
        their_mean = (other.origin - origin) + other.offset
        gap = (their_mean - our_mean) * np.sqrt(ours * theirs)
        exponent = _exponent_if_extreme(np.maximum(self.deviation + other.deviation, abs(gap)))
        a, b, between = (_scaled(x, exponent, -1) for x in (self.deviation, other.deviation, gap))
        deviation = _scaled(np.sqrt(ours * a * a + theirs * b * b + between * between), exponent, 1)
        return type(self)(count, origin, ours * our_mean + theirs * their_mean, deviation)


@dataclass(frozen=True)
class TallyOf(Statistic[Tally]):
    """The statistic for a `Tally`. Unless it reads `numbers`, infinities are ordinary values."""

    numbers: bool = field(default=False, compare=False)

    accumulator = Tally
    is_elementwise = True

    @property
    def size(self) -> int:
        return int(self.numbers)

    def of(self, batch: BatchValues) -> Tally:
        if self.numbers:
            return Tally(batch.sample.count, batch.sample.missing, batch.sample.infinite)
        values, slots = batch.values.alias("value"), batch.slots
        values = values.fill_nan(None) if values.dtype.is_float() else values
        if (weights := batch.weights) is not None:
            is_gap = values.is_null().to_numpy()
            total = np.sum if slots is None else slots.total
            count, gaps = total(weights * ~is_gap), total(weights * is_gap)
            return Tally(count, gaps, gaps * 0)
        if slots is None:
            rows, missing = len(values), np.int64(values.null_count())
            return Tally(rows - missing, missing, np.int64(0))
        gaps = slots.count(values.is_null().to_numpy())
        return Tally(slots.sizes - gaps, gaps, gaps * 0)

    def recounted(self, value: Tally, recount: Recount) -> Tally:
        return Tally(recount(value.count), recount(value.missing), recount(value.infinite))

    def filled(self, value: Tally, fill: pl.Series, gaps: PerSlot) -> Tally:
        return Tally(value.count + gaps, gaps * 0, value.infinite)

    def check(self, value: Tally) -> None:
        if not self.per_element:
            return
        total = value.total
        rounding = 1e-10 * total[1:] if total.dtype.kind == "f" else 0
        if len(lengths := np.flatnonzero(abs(np.diff(total)) > rounding)):
            raise uneven_lengths(self.columns[0].name, lengths[0] + 1, len(total))


@dataclass(frozen=True)
class MomentsOf(Statistic[Moments]):
    """The statistic for `Moments`. For a plain column, `batch.Deviations.of` takes the sums."""

    accumulator = Moments
    is_elementwise = True

    def of(self, batch: BatchValues) -> Moments:
        return Moments.of_sample(batch.sample)

    def recounted(self, value: Moments, recount: Recount) -> Moments:
        return replace(value, count=recount(value.count))

    def filled(self, value: Moments, fill: pl.Series, gaps: PerSlot) -> Moments:
        point, nothing = np.where(gaps, _number(fill), 0.0)[()], gaps * 0.0
        return value.merge(Moments(gaps, point, nothing, nothing))


@dataclass(frozen=True)
class ExtremaOf(Statistic[Extrema]):
    accumulator = Extrema
    is_elementwise = True

    def of(self, batch: BatchValues) -> Extrema:
        return Extrema.of_sample(batch.sample)

    def filled(self, value: Extrema, fill: pl.Series, gaps: PerSlot) -> Extrema:
        ends = (np.where(gaps, _number(fill), none)[()] for none in (np.inf, -np.inf))
        return value.merge(Extrema(*ends))


def _exponent_if_extreme(size: PerSlot) -> PerSlot:
    """Return the power of two to divide out before squaring, or None if there is no need."""
    is_extreme = (size > _SAFE) | ((size < 1 / _SAFE) & (size > 0))
    if not np.count_nonzero(is_extreme):
        return None
    return np.where(is_extreme, np.frexp(np.clip(size, 0, 1e308))[1], 0)[()]


def _scaled(values: PerSlot, exponent: PerSlot, sign: int) -> PerSlot:
    return values if exponent is None else np.ldexp(values, sign * exponent)


def _plain_moments(sample: PlainSample, exponent: PerSlot) -> tuple[PerSlot, PerSlot, PerSlot]:
    """Return the origin, offset and variance, by the corrected two-pass formula.

    The formula is accurate when the origin is within a deviation of the mean. The median of a few
    values nearly always is, which saves the first pass. When it is not, the sums are taken again.
    In a fit, the sample has usually taken the sums already, while it looked for the extremes.
    """
    if exponent is None:
        blocks, found = sample.blocks, sample.deviations or Deviations.of(sample.blocks)
    else:
        blocks = [np.ldexp(block, -exponent) for block in sample.blocks]
        found = Deviations.of(blocks)
    if found.offset * found.offset > found.variance:
        found = Deviations.of(blocks, found.origin + found.offset)
    return found.origin, found.offset, found.variance


def _weighted_moments(
    sample: WeightedSample, exponent: PerSlot
) -> tuple[PerSlot, PerSlot, PerSlot]:
    """Return the origin, offset and variance of weighted values, in two passes.

    It sums shares of the total weight, since the weights themselves could overflow a sum.
    """
    each, values = sample.for_each_value, sample.values
    values = values if exponent is None else np.ldexp(values, -each(exponent))
    shares = sample.weights / each(sample.count)
    origin = sample.total(shares * values)
    deviations = values - each(origin)
    shares *= deviations
    offset = sample.total(shares)
    return origin, offset, sample.total(np.multiply(shares, deviations, out=shares)) - offset**2


def _slotted_moments(sample: SlottedSample, exponent: PerSlot) -> tuple[Array, Array, Array]:
    slots, divisor = sample.slots, np.maximum(sample.count, 1)
    values = sample.values if exponent is None else np.ldexp(sample.values, -exponent[slots.index])
    origin = (sample.sums if exponent is None else slots.total(values)) / divisor
    offset, square = (sums / divisor for sums in sum_slots(values, slots.index, origin))
    return origin, offset, square - offset**2


def _matrix_moments(sample: MatrixSample, exponent: PerSlot) -> tuple[Array, Array, Array]:
    """Return the origin, offset and variance. The sample's own sums were the first pass."""
    if exponent is not None:
        sample = MatrixSample(np.ldexp(sample.matrix, -exponent[:, None])[None])
    divisor = np.maximum(sample.count, 1)
    origin = (sample.origins + sample.sums / divisor).astype(sample.matrix.dtype)
    offset, square = sum_rows(sample.filled(origin), origin)[2:] / divisor
    return origin.astype(np.float64), offset, square - offset**2


def _number(fill: pl.Series) -> float:
    return float(fill.cast(pl.Float64).item())
