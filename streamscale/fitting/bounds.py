"""What is known of the values at some ranks, and where to look for them next."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streamscale.accumulators.order_statistics import OrderStatistics
from streamscale.accumulators.windows import Brackets, Windows
from streamscale.core.segments import Array


@dataclass(frozen=True, eq=False)
class Bounds:
    """Certain bounds. The axes are slot, quantile, and the two ranks that it lies between."""

    ranks: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, order: OrderStatistics, below: Array, above: Array) -> Self:
        lows, highs = np.stack([order.bracket(below), order.bracket(above)], axis=-1)
        return cls(np.stack([below, above], axis=-1), lows, highs)

    @property
    def is_open(self) -> Array:
        return np.asarray((self.lows < self.highs).any(axis=-1))

    @property
    def are_impossible(self) -> bool:
        return bool((self.lows > self.highs).any())

    def whole(self, limit: int) -> Brackets:
        return Brackets(self.lows[..., 0], self.highs[..., 1], limit)

    def likeliest(self, order: OrderStatistics, limit: int, reach: int) -> Brackets:
        """Just the `limit` values around each estimate, which errs far less than its bounds allow.

        A miss leaves one side to search, so sides of over `reach` values are not gambled on.
        """

        def around(ranks: int) -> tuple[Array, Array]:
            first = np.maximum(self.ranks[..., 0] - ranks, 0)
            last = np.minimum(self.ranks[..., 1] + ranks, order.counts - 1)
            return order.value_at(first)[0], order.value_at(last)[0]

        whole, (far_low, far_high) = self.whole(limit), around(reach)
        is_near = (far_low <= whole.lows) & (whole.highs <= far_high)
        low, high = around(limit * 9 // 20)  # A tenth is left for error in the density.
        low = np.fmin(np.fmax(low, whole.lows), self.highs[..., 0])
        high = np.fmax(np.fmin(high, whole.highs), self.lows[..., 1])
        return Brackets(
            np.where(is_near, low, whole.lows), np.where(is_near, high, whole.highs), limit
        )

    @np.errstate(over="ignore", under="ignore")
    def narrowed(self, brackets: Brackets, found: Windows) -> Self:
        """Each rank turned out to lie before its bracket, inside it or beyond it."""
        inside = OrderStatistics(found.inside)
        within = (self.ranks - found.below[..., None]).reshape(-1, 2)
        is_before, is_beyond, lows, highs = (
            part.reshape(self.ranks.shape)
            for part in (within < 0, within >= inside.counts, *inside.bracket(within))
        )
        before = np.nextafter(brackets.lows, -np.inf)[..., None]
        beyond = np.nextafter(brackets.highs, np.inf)[..., None]
        lows = np.select([is_before, is_beyond], [-np.inf, beyond], lows)
        highs = np.select([is_before, is_beyond], [before, np.inf], highs)
        was_seen = brackets.are_wanted[..., None]
        return replace(
            self,
            lows=np.where(was_seen, np.maximum(lows, self.lows), self.lows),
            highs=np.where(was_seen, np.minimum(highs, self.highs), self.highs),
        )
