"""Exact quantiles take further passes, which look inside the bounds that the t-digest gives."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, owners, totals
from streamscale.fitting.plan import Passes
from streamscale.stats.centroids import Centroids
from streamscale.stats.order import (
    OrderStatistics,
    WeightedOrder,
    interpolate,
    neighbouring_ranks,
    windows_at,
)
from streamscale.stats.quantiles import (
    BracketCounts,
    BracketCountsOf,
    Brackets,
    QuantilesOf,
    Ranked,
    Windows,
    changed_between_passes,
)
from streamscale.stats.tdigest import TDigest

_FEWEST_KEPT = 200
_KEPT_AROUND_A_GUESS = 40_000  # This holds the answer for up to some 300 million rows.


@dataclass(frozen=True, eq=False)
class Bounds:
    """Sure bounds on values. The axes are slot, quantile, and the quantile's two ranks."""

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
        """Return brackets that cover all of the bounds."""
        return Brackets(self.lows[..., 0], self.highs[..., 1], limit)

    def likeliest(self, order: OrderStatistics, limit: int, reach: int) -> Brackets:
        """Return brackets of `limit` values around each estimate, which is usually close.

        A miss leaves one side to search, so a quantile with over `reach` values on a side gets its
        whole bounds instead.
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
        """Return the bounds, given that each rank lay before, inside or beyond its bracket."""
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


def settle(
    question: QuantilesOf, digest: TDigest, keys: pl.DataFrame | None, most_values: int
) -> Passes[Ranked]:
    """Return the exact quantiles, after as many passes as they take.

    A pass keeps about `most_values` values. A bracket that holds more is narrowed for the next.
    """
    narrow = _between_ranks if digest.centroids.are_whole else _within_windows
    values, distance = yield from narrow(question, digest, keys, most_values)
    values = np.where(np.reshape(digest.count, (-1, 1)) > 0, values, np.nan)
    if not digest.slotted:
        values, distance = values[0], None if distance is None else distance[0]
    return Ranked(values, np.zeros(values.shape), distance)


def _between_ranks(
    question: QuantilesOf, digest: TDigest, keys: pl.DataFrame | None, most_values: int
) -> Passes[tuple[Array, Array | None]]:
    """Find the quantiles when weights are whole, so that each lies between two ranks."""
    order = OrderStatistics(digest.centroids)
    counts = order.counts
    below, above, share = neighbouring_ranks(counts, np.array(question.levels))
    bounds = Bounds.of(order, below, above)
    limit = max(most_values // max(share.size, 1), _FEWEST_KEPT)
    if limit < _KEPT_AROUND_A_GUESS:  # With so many quantiles, one guess would miss.
        brackets = bounds.whole(limit)
    else:
        # With 100 million rows and the room of one column in 20, this saves 21% of the time.
        brackets = bounds.likeliest(order, _KEPT_AROUND_A_GUESS, reach=2 * limit)
    del order
    looked: tuple[Brackets, BracketCounts] | None = None

    while True:
        values = interpolate(bounds.lows[..., 0], bounds.lows[..., 1], share)
        unsettled = bounds.is_open & (counts > 0)
        if not unsettled.any():
            distance = _distance(digest, values, looked) if question.distance else None
            if distance is not None or not question.distance:
                return values, distance
        unsettled[:, 0] |= question.distance
        brackets = brackets.only(unsettled)
        look = _look(question, brackets, keys)
        seen = (yield [look])[look]
        bounds = bounds.narrowed(brackets.only(counts > 0), seen.windows)
        if (seen.count != digest.count).any() or bounds.are_impossible:
            raise changed_between_passes(look.columns[0].name)
        looked, limit = (brackets, seen), 2 * limit  # Doubling makes certain that this ends.
        brackets = bounds.whole(limit)


def _within_windows(
    question: QuantilesOf, digest: TDigest, keys: pl.DataFrame | None, most_values: int
) -> Passes[tuple[Array, Array | None]]:
    """Find the quantiles when weights are fractions, whose sums vary a little by pass."""
    order, levels = WeightedOrder(digest.centroids), np.array(question.levels)
    whole = order.totals
    start, length = windows_at(whole, levels, digest.lightest)
    values, is_known = order.mean_within(start, length, levels)
    lows, highs = order.bracket(start, length, whole)
    limit = max(most_values // max(start.size, 1), _FEWEST_KEPT)
    del order
    looked: tuple[Brackets, BracketCounts] | None = None

    def by_bracket(numbers: Array) -> Array:
        return np.broadcast_to(numbers, start.shape).reshape(-1, 1)

    while True:
        unsettled = ~is_known & (whole > 0)
        if not unsettled.any():
            distance = _distance(digest, values, looked) if question.distance else None
            if distance is not None or not question.distance:
                return values, distance
        unsettled[:, 0] |= question.distance
        brackets = Brackets(lows, highs, limit).only(unsettled)
        look = _look(question, brackets, keys)
        seen = (yield [look])[look]
        inside = WeightedOrder(seen.windows.inside)
        is_lost = unsettled & (whole > 0) & (inside.totals.reshape(start.shape) == 0)
        if is_lost.any() or not np.allclose(seen.count, digest.count, rtol=1e-9, atol=0):
            raise changed_between_passes(look.columns[0].name)
        window = by_bracket(start - seen.windows.below), by_bracket(length)
        found = (
            *inside.mean_within(*window, by_bracket(levels)),
            *inside.bracket(*window, by_bracket(whole)),
        )
        values, is_known, lows, highs = (
            np.where(unsettled, new.reshape(old.shape), old)
            for new, old in zip(found, (values, is_known, lows, highs), strict=True)
        )
        looked, limit = (brackets, seen), 2 * limit


def _look(question: QuantilesOf, brackets: Brackets, keys: pl.DataFrame | None) -> BracketCountsOf:
    return BracketCountsOf(
        *question.digest.scope,
        brackets=brackets,
        keys=keys,
        of_magnitudes=question.of_magnitudes,
        distances=question.distance,
    )


def _distance(
    digest: TDigest, quantiles: Array, looked: tuple[Brackets, BracketCounts] | None
) -> Array | None:
    """Return the exact mean distance from the first quantile, or None if it needs a pass."""
    point, counts = quantiles[:, 0], np.atleast_1d(digest.count)
    counts = counts + (counts == 0)
    if looked is None:
        is_straddled = _straddle(digest.centroids, point[owners(digest.centroids.offsets)]).any()
        return None if is_straddled else np.atleast_1d(digest.mean_distance(point))

    # The pass summed distances from the bracket's low end. Moving to the point lengthens those
    # below the bracket and shortens those above by the same amount; those inside are at hand.
    brackets, seen = looked
    assert seen.distances is not None
    inside, width = seen.windows.inside, quantiles.shape[1]
    slot, window = np.divmod(owners(inside.offsets), width)
    if (_straddle(inside, point[slot]) & (window == 0)).any():
        return None
    low, below = brackets.lows[:, 0], seen.windows.below[:, 0]
    above = counts - below - totals(inside.weights, inside.offsets)[::width]
    change = inside.weights * (abs(inside.means - point[slot]) - (inside.means - low[slot]))
    total = (
        seen.distances.sums
        + (point - low) * (below - above)
        + totals(change, inside.offsets)[::width]
    )
    return np.asarray(total / counts)


def _straddle(centroids: Centroids, points: Array) -> Array:
    return np.asarray((centroids.lows < points) & (points < centroids.highs))
