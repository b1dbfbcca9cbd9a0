"""Quantiles of values whose weights are fractions. Every array here has one row a slot.

The sorted values lie end to end, each as long as its weight. A window as long as the lightest row
slides from one end to the other as the level goes from 0 to 1, and the quantile is the mean of what
it covers, which is at most two values. With whole weights and a window of 1, that is NumPy's linear
quantile of the repeated rows.
"""

from dataclasses import replace

import numpy as np

from streamscale.accumulators.centroids import Centroids
from streamscale.accumulators.order_statistics import Estimate, OrderStatistics, interpolate
from streamscale.core.segments import Array, totals

# As a share of a slot's weight, far more than the rounding error in any sum of weights.
_SLACK = 2.0**-34


def windows_at(whole: Array, q: Array, lightest: float) -> tuple[Array, Array]:
    """The weight that lies before each level's window, and the window's length."""
    length = np.clip(lightest, _SLACK * whole, whole)
    return q * (whole - length), length


class WeightedOrder:
    """Weights become whole numbers of ticks, so that `OrderStatistics` can rank them."""

    def __init__(self, centroids: Centroids) -> None:
        ticks, exponents = centroids.ticks()
        self.order = OrderStatistics(replace(centroids, weights=ticks))
        self._exponents = exponents[:, None]
        self.totals = totals(centroids.weights, centroids.offsets)[:, None]

    def quantiles(self, q: Array, lightest: float) -> Estimate:
        values, is_known = self.mean_within(*windows_at(self.totals, q, lightest), q)
        is_empty, row = self.totals == 0, lightest / np.maximum(self.totals, lightest)
        errors = self.order.rank_errors(values, q) + row
        return Estimate(
            np.where(is_empty, np.nan, values), np.where(is_known | is_empty, 0, errors)
        )

    def mean_within(self, start: Array, length: Array, q: Array) -> tuple[Array, Array]:
        """The estimated mean of the values in each window, and whether it is certain."""
        order, first, last = self.order, self._rank(start), self._rank(start + length, -1)
        first, last = (
            np.select([q == 0, q == 1], [0, order.counts - 1], rank) for rank in (first, last)
        )
        (lower, lower_known), (upper, upper_known) = order.value_at(first), order.value_at(last)
        beyond = last + 1 - order.floor.count(lower, "right")
        is_known = lower_known & upper_known
        share = np.where(is_known, beyond / np.maximum(last + 1 - first, 1), q)
        return interpolate(lower, upper, share.clip(0, 1)), is_known

    def bracket(self, start: Array, length: Array, whole: Array) -> tuple[Array, Array]:
        """Two values that hold each window, however sums up to `whole` have been rounded."""
        first, last = (
            self._rank(start - _SLACK * whole),
            self._rank(start + length + _SLACK * whole),
        )
        return self.order.bracket(first)[0], self.order.bracket(last)[1]

    def _rank(self, weight: Array, shift: int = 0) -> Array:
        ticks = np.round(np.ldexp(weight.clip(0, self.totals), self._exponents)).astype(np.int64)
        return np.asarray((ticks + shift).clip(0, np.maximum(self.order.counts - 1, 0)))
