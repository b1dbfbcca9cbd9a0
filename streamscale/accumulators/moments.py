"""Count, mean and deviation, stable at any offset and magnitude.

Batches combine by the parallel form of Welford's update: Chan, Golub and LeVeque, "Updating
formulae and a pairwise algorithm for computing sample variances" (1979).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamscale.accumulators.sample import PerSlot, Sample, Slots
from streamscale.accumulators.segments import Array

# Fits the cache. Smaller blocks lose more in handing the GIL round than they gain.
_BLOCK = 1 << 17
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
        exponent = _exponent_if_extreme(np.maximum(-sample.low, sample.high))
        if exponent is not None:
            values = np.ldexp(values, -(exponent if slots is None else exponent[slots.index]))
        origin, offset, variance = (
            _reduce(values) if slots is None else _reduce_slots(values, slots)
        )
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


def _reduce(values: Array) -> tuple[np.float64, np.float64, np.float64]:
    """Origin, offset and variance, by the corrected two-pass formula.

    The formula is accurate when the origin is within a deviation of the mean. The median of a
    few values nearly always is, which saves the first pass; when it is not, we go round again.
    """
    if not len(values):
        return np.float64(0), np.float64(0), np.float64(0)
    few = np.sort(values[:: len(values) // 32 + 1])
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
