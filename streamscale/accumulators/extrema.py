"""The smallest and largest value."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from streamscale.accumulators.sample import PlainSample, Sample
from streamscale.accumulators.slots import PerSlot, Slots


@dataclass(frozen=True, eq=False)
class Extrema:
    """With no values, `min` is infinity and `max` minus infinity.

    >>> Extrema.of([-3, 2]).merge(Extrema.of([1])).max_abs.item()
    3.0
    """

    min: PerSlot
    max: PerSlot

    @classmethod
    def of(cls, values: Any) -> Self:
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
