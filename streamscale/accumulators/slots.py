"""Slots: the groups or elements that an accumulator keeps apart."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from streamscale.core.memo import unlocked_property
from streamscale.core.segments import Array

# A statistic: one number or, where values belong to slots, one for each slot.
PerSlot: TypeAlias = Any


@dataclass(frozen=True)
class Slots:
    """Which of `size` slots each value belongs to."""

    index: Array
    size: int

    @unlocked_property
    def sizes(self) -> Array:
        return np.bincount(self.index, minlength=self.size)

    def count(self, chosen: Array) -> Array:
        return np.bincount(self.index[chosen], minlength=self.size)

    def total(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.size)

    def place(self, statistic: Array, empty: float) -> Array:
        """Move one number a slot to the slots that `index` names; the others are `empty`."""
        placed = np.full(self.size, empty, statistic.dtype)
        placed[self.index] = statistic
        return placed
