"""How many values were used, and how many skipped."""

from dataclasses import dataclass
from typing import Self

from streamscale.accumulators.slots import PerSlot, Slots


@dataclass(frozen=True, eq=False)
class Tally:
    """`missing` counts null and NaN."""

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
