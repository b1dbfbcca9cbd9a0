"""Count, mean and deviation, stable at any offset and magnitude.

Batches combine by the pairwise form of Welford's update: Chan, Golub and LeVeque, "Updating
formulae and a pairwise algorithm for computing sample variances" (1979).
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from streamscale.accumulators.sample import PerSlot, Sample, Slots
from streamscale.accumulators.segments import Array

_BLOCK = (
    1 << 17
)  # Fits the cache. Smaller blocks lose more in handing the GIL round than they gain.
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
        return cls.of_sample(Sample.of(values))

    @classmethod
    def of_sample(cls, sample: Sample) -> Self:
        values, slots = sample.values, sample.slots
        exponent = _exponent_if_extreme(np.maximum(np.maximum(-sample.low, sample.high), 0.0))
        if exponent is not None:
            values = np.ldexp(values, -(exponent if slots is None else exponent[slots.index]))
        origin, offset, variance = (
            _reduce(values) if slots is None else _reduce_slots(values, slots)
        )
        parts = origin, offset, np.sqrt(np.maximum(variance, 0.0)) * (sample.low < sample.high)
        return cls(sample.count, *(_scaled(part, exponent, 1) for part in parts))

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

    def merge(self, *others: Self) -> Self:
        return reduce(type(self)._merge_one, others, self)

    def moved(self, to: Slots) -> Self:
        parts = (self.count, self.origin, self.offset, self.deviation)
        return type(self)(*(to.place(part, 0) for part in parts))

    @np.errstate(over="ignore", invalid="ignore", under="ignore")
    def _merge_one(self, other: Self) -> Self:
        count = self.count + other.count
        ours, theirs = self.count / np.maximum(count, 1), other.count / np.maximum(count, 1)
        origin = np.asarray(np.where(self.count >= other.count, self.origin, other.origin))[()]
        our_mean = (self.origin - origin) + self.offset
        their_mean = (other.origin - origin) + other.offset
        gap = (their_mean - our_mean) * np.sqrt(ours * theirs)
        exponent = _exponent_if_extreme(np.maximum(self.deviation + other.deviation, abs(gap)))
        a, b, between = (_scaled(x, exponent, -1) for x in (self.deviation, other.deviation, gap))
        deviation = _scaled(np.sqrt(ours * a * a + theirs * b * b + between * between), exponent, 1)
        return type(self)(count, origin, ours * our_mean + theirs * their_mean, deviation)


def _exponent_if_extreme(size: PerSlot) -> PerSlot:
    """The power of two to take out, exactly, before squaring; None if there is no need."""
    is_extreme = (size > _SAFE) | ((size < 1 / _SAFE) & (size > 0))
    return np.frexp(np.minimum(size, 1e308))[1] * is_extreme if is_extreme.any() else None


def _scaled(values: PerSlot, exponent: PerSlot, sign: int) -> PerSlot:
    return values if exponent is None else np.ldexp(values, sign * exponent)


def _reduce(values: Array) -> tuple[np.float64, np.float64, np.float64]:
    """Origin, offset and variance, by the corrected two-pass formula.

    The formula is accurate when the origin is within a deviation of the mean. The median of a
    few values nearly always is, which saves the first pass; when it is not, we go round again.
    """
    if not len(values):
        return np.float64(0), np.float64(0), np.float64(0)
    few = np.sort(values[:: len(values) // 64 + 1])
    origin = np.float64(few[len(few) // 2])
    offset, variance = _about(origin, values)
    if offset * offset > variance:
        origin += offset
        offset, variance = _about(origin, values)
    return origin, offset, variance


def _about(origin: np.float64, values: Array) -> tuple[np.float64, np.float64]:
    # No `dot`: BLAS sums in an order that depends on its thread count and on the processor.
    first = second = np.float64(0)
    scratch = np.empty(min(len(values), _BLOCK))
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        deviations = np.subtract(block, origin, out=scratch[: len(block)], dtype=np.float64)
        first += deviations.sum()
        second += np.square(deviations, out=deviations).sum()
    offset = first / len(values)
    return offset, second / len(values) - offset * offset


def _reduce_slots(values: Array, slots: Slots) -> tuple[Array, Array, Array]:
    divisor = np.maximum(slots.sizes, 1)
    origin = slots.total(values) / divisor
    deviations = values - origin.take(slots.index)
    offset = slots.total(deviations) / divisor
    return origin, offset, slots.total(np.square(deviations, out=deviations)) / divisor - offset**2
