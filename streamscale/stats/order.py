"""Ranks and values, read off a digest's centroids. Every array here has a row for each slot.

With weights, the sorted values lie end to end, each as long as its weight. A window as long as the
lightest row slides from one end to the other as the level goes from 0 to 1, and the quantile is the
mean of what it covers, which is at most two values. With whole weights and a window of 1, that is
NumPy's linear quantile of the repeated rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamscale.base.arrays import (
    Array,
    Side,
    are_sorted,
    bisect,
    offsets_of,
    order_within,
    totals,
)
from streamscale.base.keys import PerSlot
from streamscale.stats.centroids import Centroids

# This share of a slot's weight is far more than the rounding error in any sum of weights.
_SLACK = 2.0**-34


class Estimate(NamedTuple):
    """Quantiles and, for each, a bound on its error in rank: 0 where it equals NumPy's."""

    values: PerSlot
    rank_errors: PerSlot


def neighbouring_ranks(counts: Array, q: Array) -> tuple[Array, Array, Array]:
    """Return the two ranks that a linear quantile lies between, and how far from the first."""
    position = np.maximum(counts - 1, 0) * q
    below = np.floor(position).astype(np.int64)
    return below, np.ceil(position).astype(np.int64), position - below


@np.errstate(over="ignore", invalid="ignore")
def interpolate(start: Array, stop: Array, share: Array) -> Array:
    """Interpolate by NumPy's own formula for quantiles, so that the last bit agrees."""
    gap = stop - start
    return np.asarray(np.where(share < 0.5, start + gap * share, stop - gap * (1 - share)))


class _Envelope:
    """The data as it would be if each centroid's values all lay at its low, or at its high."""

    def __init__(self, ends: Array, centroids: Centroids, ranks: Array) -> None:
        self.offsets = centroids.offsets
        self._is_reordered = not are_sorted(ends, self.offsets)
        if self._is_reordered:  # Only a merge makes centroids overlap.
            order = order_within(ends, centroids.slot_of_each())
            ends, ranks = ends.take(order), offsets_of(centroids.weights.take(order))
        self.ends, self.ranks = ends, ranks
        self.first = self.ranks[self.offsets[:-1], None]

    def value_at(self, rank: Array, holder: Array | None = None) -> Array:
        """Return the value of a rank. `holder` is its centroid, when they are in order of mean."""
        if holder is None or self._is_reordered:
            holder = np.searchsorted(self.ranks, self.first + rank, "right") - 1
        return _take(self.ends, holder)

    def count(self, value: Array, side: Side) -> Array:
        counts: Array = self.ranks[bisect(self.ends, self.offsets, value, side)] - self.first
        return counts


class OrderStatistics:
    """The ranks of a digest whose weights are whole numbers.

    Estimates interpolate between centroids, and two envelopes bound the truth.
    """

    def __init__(self, centroids: Centroids) -> None:
        self.centroids = centroids
        self.ranks = offsets_of(centroids.weights)
        self.start, self.stop = centroids.offsets[:-1, None], centroids.offsets[1:, None]
        self.first = self.ranks[self.start]
        self.counts = self.ranks[self.stop] - self.first
        self.floor = _Envelope(centroids.lows, centroids, self.ranks)
        self.ceiling = _Envelope(centroids.highs, centroids, self.ranks)

    def bracket(self, rank: Array, holder: Array | None = None) -> tuple[Array, Array]:
        """Return two values between which the value of this rank must lie."""
        low, high = self.floor.value_at(rank, holder), self.ceiling.value_at(rank, holder)
        # The minimum and the maximum are known exactly.
        return np.where(rank == self.counts - 1, high, low), np.where(rank == 0, low, high)

    def quantiles(self, q: Array) -> Estimate:
        below, above, share = neighbouring_ranks(self.counts, q)
        (lower, lower_known), (upper, upper_known) = self.value_at(below), self.value_at(above)
        values = np.where(self.counts > 0, interpolate(lower, upper, share), np.nan)
        errors = self.rank_errors(values, q) + 1 / np.maximum(self.counts, 1)
        return Estimate(
            values, np.where((lower_known & upper_known) | (self.counts == 0), 0.0, errors)
        )

    def rank_errors(self, values: Array, q: Array) -> Array:
        """Return how far from `q` the share of the data below each value may be."""
        counts = np.maximum(self.counts, 1)
        too_high = self.floor.count(values, "left") / counts - q
        too_low = q - self.ceiling.count(values, "right") / counts
        return np.asarray(np.maximum(np.maximum(too_high, too_low), 0))

    @np.errstate(invalid="ignore", divide="ignore", over="ignore")
    def shares_up_to(self, x: Array) -> Array:
        x = np.broadcast_to(x, (len(self.counts), x.shape[-1]))
        right = bisect(self.centroids.means, self.centroids.offsets, x, "right")
        (rank0, value0), (rank1, value1) = self._knots(right)
        share = np.nan_to_num((x - value0) / (value1 - value0)).clip(0, 1)
        count = rank0 + (rank1 - rank0) * share
        count = count.clip(self.ceiling.count(x, "right"), self.floor.count(x, "right"))
        return np.where(np.isnan(x), np.nan, count / self.counts)

    @np.errstate(invalid="ignore", divide="ignore", over="ignore")
    def value_at(self, rank: Array) -> tuple[Array, Array]:
        """Return the estimated value of a rank, and whether it is certain."""
        holder = np.searchsorted(self.ranks, self.first + rank, "right") - 1
        middle = rank + 0.5
        before, after = (self.ranks.take(holder + i, mode="clip") - self.first for i in (0, 1))
        (rank0, value0), (rank1, value1) = self._knots(holder + (2 * middle >= before + after))
        value = value0 + (value1 - value0) * ((middle - rank0) / (rank1 - rank0))
        value = np.where(
            self._is_point(holder), _take(self.centroids.means, holder), value.clip(value0, value1)
        )
        low, high = self.bracket(rank, holder)
        return np.where(low == high, low, value.clip(low, high)), low == high

    def _knots(self, right: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Return the known (rank, value) pairs on either side of the boundary before a centroid.

        A point's value holds up to the boundary. Any other centroid's mean stands at its middle.
        """
        left, centroids = right - 1, self.centroids
        boundary = self.ranks.take(right, mode="clip") - self.first
        at_start, at_stop = right <= self.start, right >= self.stop
        back = np.where(at_start | self._is_point(left), 0, _take(centroids.weights, left) / 2)
        forward = np.where(at_stop | self._is_point(right), 0, _take(centroids.weights, right) / 2)
        value0 = np.where(at_start, _take(centroids.lows, right), _take(centroids.means, left))
        value1 = np.where(at_stop, _take(centroids.highs, left), _take(centroids.means, right))
        return (boundary - back, value0), (boundary + forward, value1)

    def _is_point(self, index: Array) -> Array:
        return np.asarray(_take(self.centroids.lows, index) == _take(self.centroids.highs, index))


def windows_at(whole: Array, q: Array, lightest: float) -> tuple[Array, Array]:
    """Return the weight that lies before each level's window, and the window's length."""
    length = np.clip(lightest, _SLACK * whole, whole)
    return q * (whole - length), length


class WeightedOrder:
    """The ranks of a digest with fractional weights, which it turns into whole ticks."""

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
        """Return the estimated mean of the values in each window, and whether it is certain."""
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
        """Return two values that hold each window, however sums up to `whole` were rounded."""
        first, last = (
            self._rank(start - _SLACK * whole),
            self._rank(start + length + _SLACK * whole),
        )
        return self.order.bracket(first)[0], self.order.bracket(last)[1]

    def _rank(self, weight: Array, shift: int = 0) -> Array:
        ticks = np.round(np.ldexp(weight.clip(0, self.totals), self._exponents)).astype(np.int64)
        return np.asarray((ticks + shift).clip(0, np.maximum(self.order.counts - 1, 0)))


def _take(values: Array, index: Array) -> Array:
    """Take values. Any will do for a position out of range, since its result is not used."""
    return values.take(index, mode="clip") if len(values) else np.zeros(index.shape)
