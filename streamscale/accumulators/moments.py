"""Count, mean and deviation, stable at any offset and magnitude.

Batches combine by the parallel form of Welford's update: Chan, Golub and LeVeque, "Updating
formulae and a pairwise algorithm for computing sample variances" (1979).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamscale.accumulators.deviations import Deviations
from streamscale.accumulators.sample import PlainSample, Sample, SlottedSample
from streamscale.accumulators.segments import Array
from streamscale.accumulators.slots import PerSlot, Slots

_SAFE = 2.0**400  # Beyond this, or its reciprocal, sums of squares may overflow or underflow.


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean is held as `origin + offset`, so that its rounding error stays out of merges.

    `deviation` is the population standard deviation. Unlike its square it cannot overflow.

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
        return cls.of_sample(PlainSample.of(values))

    @classmethod
    def of_sample(cls, sample: Sample) -> Self:
        exponent = _exponent_if_extreme(np.maximum(-sample.low, sample.high))
        if isinstance(sample, PlainSample):
            origin, offset, variance = _reduce(sample, exponent)
        else:
            origin, offset, variance = _reduce_slots(sample, exponent)
        deviation = np.sqrt(np.maximum(variance, 0.0) * (sample.low < sample.high))
        parts = origin, offset, deviation
        return cls(sample.count, *(parts if exponent is None else np.ldexp(parts, exponent)))

    @property
    def mean(self) -> PerSlot:
        """NaN when there are no values."""
        return np.where(self.count > 0, self.origin + self.offset, np.nan)[()]

    def std(self, ddof: int = 0) -> PerSlot:
        """NaN unless there are more than `ddof` values."""
        freedom = np.where(self.count > ddof, self.count - ddof, np.nan)
        return self.deviation * np.sqrt(self.count / freedom)

    def variance(self, ddof: int = 0) -> PerSlot:
        return self.std(ddof) ** 2

    @np.errstate(over="ignore", invalid="ignore", under="ignore")
    def merge(self, *others: Self) -> Self:
        counts, origins, offsets, deviations = map(
            np.array, zip(*(part._parts for part in (self, *others)), strict=True)
        )
        count = counts.sum(axis=0)
        shares = counts / np.maximum(count, 1)
        origin = np.take_along_axis(origins, counts.argmax(axis=0, keepdims=True), axis=0)[0]
        means = (origins - origin) + offsets
        offset = (shares * means).sum(axis=0)
        # The variance is the mean square of the spreads within the parts and between them.
        spreads = np.concatenate([deviations * np.sqrt(shares), (means - offset) * np.sqrt(shares)])
        return type(self)(count, origin, offset, _norm(spreads))

    def moved(self, to: Slots) -> Self:
        return type(self)(*(to.place(part, 0) for part in self._parts))

    @property
    def _parts(self) -> tuple[PerSlot, ...]:
        return self.count, self.origin, self.offset, self.deviation


def _exponent_if_extreme(size: PerSlot) -> PerSlot:
    """The power of two to take out, exactly, before squaring; None if there is no need."""
    is_extreme = (size > _SAFE) | ((size < 1 / _SAFE) & (size > 0))
    if not np.count_nonzero(is_extreme):
        return None
    return np.frexp(np.clip(size, 0, 1e308))[1] * is_extreme


def _norm(rows: Array) -> PerSlot:
    exponent = _exponent_if_extreme(abs(rows).max(axis=0))
    if exponent is None:
        return np.sqrt(np.square(rows).sum(axis=0))
    return np.ldexp(np.sqrt(np.square(np.ldexp(rows, -exponent)).sum(axis=0)), exponent)


def _reduce(sample: PlainSample, exponent: PerSlot) -> tuple[PerSlot, PerSlot, PerSlot]:
    """Origin, offset and variance, by the corrected two-pass formula.

    The formula is accurate when the origin is within a deviation of the mean. The median of a
    few values nearly always is, which saves the first pass; when it is not, we go round again.
    """
    if exponent is None:
        blocks, found = sample.blocks, sample.deviations or Deviations.of(sample.blocks)
    else:
        blocks = [np.ldexp(block, -exponent) for block in sample.blocks]
        found = Deviations.of(blocks)
    if found.offset * found.offset > found.variance:
        found = Deviations.of(blocks, found.origin + found.offset)
    return found.origin, found.offset, found.variance


def _reduce_slots(sample: SlottedSample, exponent: PerSlot) -> tuple[Array, Array, Array]:
    slots, divisor = sample.slots, np.maximum(sample.count, 1)
    values = sample.values if exponent is None else np.ldexp(sample.values, -exponent[slots.index])
    origin = slots.total(values) / divisor
    deviations = values - origin.take(slots.index)
    offset = slots.total(deviations) / divisor
    return origin, offset, slots.total(np.square(deviations, out=deviations)) / divisor - offset**2
