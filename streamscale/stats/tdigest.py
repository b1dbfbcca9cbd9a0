"""The t-digest: quantiles in bounded memory, with a guaranteed bound on their error.

`centroids` builds and merges its centroids, `order` reads ranks off them, and `quantiles` has the
further pass that makes its estimates exact.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from streamscale.base.arrays import Array, blocks_of, offsets_of, owners, totals, within
from streamscale.base.keys import PerSlot, Slots
from streamscale.base.loops import copy_runs
from streamscale.errors import UsageError, needing_extra
from streamscale.stats.batch import (
    BatchValues,
    PlainSample,
    Sample,
    SlottedSample,
    WeightedSample,
    sort_runs,
)
from streamscale.stats.centroids import Centroids
from streamscale.stats.order import Estimate, OrderStatistics, WeightedOrder
from streamscale.stats.statistic import ByKey, Statistic, bare
from streamscale.stats.weights import Recount

MOST_GROUPS_WITH_QUANTILES = 250_000
DEFAULT_LIMIT = 8_000
SMALLEST_LIMIT = 200
_UNLIMITED = 2**62
_SHARED_BY_SLOTS = 2_000_000  # Many slots divide this many centroids among them.


@dataclass(frozen=True, eq=False)
class TDigest:
    """A t-digest that is exact up to `limit` distinct values, and inside long runs of ties.

    Args:
        centroids: Its centroids. Use `TDigest.of(values)` to make them.
        limit: The most centroids to keep for each group.
        slotted: Whether it has several groups, so that each result has an entry for each.
        lightest: The weight of the lightest row, up to 1.

    >>> digest = TDigest.of([0] * 80 + [100, 200] * 10)
    >>> digest.quantile([0.25, 0.75, 1]).tolist(), digest.cdf(0).item()
    ([0.0, 0.0, 200.0], 0.8)
    """

    centroids: Centroids
    limit: int = DEFAULT_LIMIT
    slotted: bool = False
    lightest: float = 1.0

    @classmethod
    def of(cls, values: Any) -> Self:
        """Return the digest of a list, an array or a series."""
        return cls.of_sample(PlainSample.of(values))

    @classmethod
    def of_sample(cls, sample: Sample, limit: int = DEFAULT_LIMIT) -> Self:
        if slotted := np.ndim(sample.count) > 0:
            limit = limit_for(len(sample.count), limit)  # type: ignore[arg-type]
        if isinstance(sample, WeightedSample):
            return cls(sample.points.compressed(limit), limit, slotted)
        return cls(Centroids.of_sorted(*sample.sorted(), limit), limit, slotted)

    @property
    def count(self) -> PerSlot:
        return self._shaped(totals(self.centroids.weights, self.centroids.offsets), ())

    def merge(self, *others: Self) -> Self:
        limit = min(digest.limit for digest in (self, *others))
        parts = [digest.centroids for digest in (self, *others)]
        return replace(self, centroids=Centroids.merged(parts, limit), limit=limit)

    def moved(self, to: Slots) -> Self:
        """Return the digest with its slots renumbered by `to`, which must keep their order."""
        offsets = offsets_of(to.place(np.diff(self.centroids.offsets), 0))
        centroids = replace(self.centroids, offsets=offsets)
        return replace(self, centroids=centroids, limit=limit_for(to.size, self.limit))

    def with_point(self, value: float, weight: PerSlot) -> Self:
        """Return the digest as if it had also seen `value`, `weight` times, uncompressed."""
        weight = np.atleast_1d(weight)
        points = np.full(np.count_nonzero(weight), value + 0.0)
        extra = Centroids.of_points(points, weight[weight > 0], offsets_of(weight > 0))
        return replace(self, centroids=Centroids.merged([self.centroids, extra], _UNLIMITED))

    def magnitudes(self) -> Self:
        """Return the digest of the absolute non-zero values. No centroid holds both signs."""
        whole, kept = self.centroids, self.centroids.means != 0
        ends = abs(whole.lows[kept]), abs(whole.highs[kept])
        folded = Centroids(
            abs(whole.means[kept]),
            whole.weights[kept],
            np.minimum(*ends),
            np.maximum(*ends),
            offsets_of(kept)[whole.offsets],
        )
        return replace(self, centroids=Centroids.merged([folded], _UNLIMITED))

    def quantile(self, q: ArrayLike) -> PerSlot:
        """Return NumPy's linear quantile, or an estimate of it. With no values it is NaN."""
        return self.estimate(q).values

    def estimate(self, q: ArrayLike) -> Estimate:
        """Return quantiles, each with a bound on its distance in rank from `q`."""
        q = np.asarray(q, np.float64)
        if not ((q >= 0) & (q <= 1)).all():
            raise UsageError(f"A quantile must lie between 0 and 1, not {q.tolist()}.")
        if self.centroids.are_whole:
            values, errors = OrderStatistics(self.centroids).quantiles(q.ravel())
        else:
            values, errors = WeightedOrder(self.centroids).quantiles(q.ravel(), self.lightest)
        return Estimate(self._shaped(values, q.shape), self._shaped(errors, q.shape))

    def cdf(self, x: ArrayLike) -> PerSlot:
        """Return the share of the values that are at most `x`."""
        x = np.asarray(x, np.float64)
        centroids = self.centroids
        order = (
            OrderStatistics(centroids) if centroids.are_whole else WeightedOrder(centroids).order
        )
        return self._shaped(order.shares_up_to(x.ravel()), x.shape)

    def mean_distance(self, point: PerSlot) -> PerSlot:
        """Return the mean of `abs(x - point)`. Only centroids that span the point add error."""
        centroids = self.centroids
        slot = owners(centroids.offsets)
        shares = centroids.weights / np.atleast_1d(self.count)[slot]
        distances = abs(centroids.means - np.atleast_1d(point)[slot])
        return self._shaped(totals(distances * shares, centroids.offsets), ())

    @classmethod
    def from_tdigest(cls, digest: Any) -> Self:
        """Adopt a digest of the `tdigest` package.

        That package keeps no extremes for its centroids, so each is taken to reach to the means
        of its neighbours, and the error bound is then an estimate rather than a guarantee.
        """
        pairs = np.array([(c["m"], c["c"]) for c in digest.centroids_to_list()], np.float64)
        means, weights = pairs.reshape(-1, 2).T
        # Its weights may be fractions. Rounding their running sum keeps every rank in place.
        weights = np.diff(np.round(np.cumsum(weights)), prepend=0).astype(np.int64)
        means, weights = means[weights > 0], weights[weights > 0]
        lows = np.where(weights > 1, np.concatenate([means[:1], means[:-1]]), means)
        highs = np.where(weights > 1, np.concatenate([means[1:], means[-1:]]), means)
        adopted = Centroids(means, weights, lows, highs, np.array([0, len(means)]))
        return cls(Centroids.merged([adopted], DEFAULT_LIMIT))

    def to_tdigest(self) -> Any:
        """Return the same centroids as a digest of the `tdigest` package."""
        with needing_extra("tdigest", "Converting a digest"):
            from tdigest.tdigest import Centroid
            from tdigest.tdigest import TDigest as Foreign

        # Its `update` would merge centroids again, at random, so we fill its tree directly.
        foreign = Foreign()
        means, slot = np.unique(self.centroids.means, return_inverse=True)
        weights = np.bincount(slot, self.centroids.weights)
        for mean, weight in zip(means.tolist(), weights.tolist(), strict=True):
            foreign.C.insert(mean, Centroid(mean, weight))
        foreign.n = int(self.count)
        return foreign

    def _shaped(self, per_slot: Array, shape: tuple[int, ...]) -> PerSlot:
        return per_slot.reshape((self.centroids.slots, *shape) if self.slotted else shape)[()]


def limit_for(slots: int, most: int) -> int:
    return min(most, max(SMALLEST_LIMIT, _SHARED_BY_SLOTS // max(slots, 1)))


@dataclass(frozen=True, eq=False)
class Backlog:
    """The grouped values of a few batches, which wait to become one digest.

    A few hundred values take no more room than their centroids would. One digest of several batches
    is more exact than a merge of a digest of each, and saves 38% of the time.

    Each batch has its values in order of slot, and the offset at which each slot starts.
    """

    batches: tuple[tuple[Array, Array], ...]
    limit: int

    @classmethod
    def of_sample(cls, sample: SlottedSample, limit: int) -> Self:
        return cls((sample.gathered,), limit)

    def merge(self, *others: Self) -> Self:
        return replace(self, batches=sum((other.batches for other in others), self.batches))

    def moved(self, to: Slots) -> Self:
        """Return the backlog with its slots renumbered by `to`, which must keep their order."""
        moved = ((values, offsets_of(to.place(np.diff(at), 0))) for values, at in self.batches)
        return replace(self, batches=tuple(moved))

    def digested(self) -> TDigest:
        offsets = np.sum([offsets for _, offsets in self.batches], axis=0)
        limit = limit_for(len(offsets) - 1, self.limit)
        blocks = (self._sorted(slots, within(offsets, slots)[1]) for slots in blocks_of(offsets))
        centroids = Centroids.end_to_end([Centroids.of_sorted(*block, limit) for block in blocks])
        return TDigest(centroids, limit, slotted=True)

    def _sorted(self, slots: slice, offsets: Array) -> tuple[Array, Array]:
        pooled, filled = np.empty(offsets[-1]), offsets[:-1].copy()
        for values, starts in self.batches:
            sizes = np.diff(starts[slots.start : slots.stop + 1])
            copy_runs(values, starts[slots], pooled, filled, sizes)
            filled += sizes
        sort_runs(pooled, offsets)
        return pooled, offsets


@dataclass(frozen=True)
class DigestOf(Statistic[TDigest]):
    """The statistic for a `TDigest`. The fit raises `limit` to the column's share of centroids."""

    limit: int = field(default=4, compare=False)

    accumulator = TDigest
    is_elementwise = True

    @property
    def size(self) -> int:
        return self.limit

    @property
    def most_groups(self) -> int:
        return MOST_GROUPS_WITH_QUANTILES

    def of(self, batch: BatchValues) -> TDigest | Backlog:
        if batch.is_pooled and self.by and isinstance(batch.sample, SlottedSample):
            return Backlog.of_sample(batch.sample, self.limit)
        return TDigest.of_sample(batch.sample, self.limit)

    def recounted(self, value: TDigest, recount: Recount) -> TDigest:
        centroids = replace(value.centroids, weights=recount(value.centroids.weights))
        return replace(value, centroids=centroids, lightest=recount.lightest)

    def filled(self, value: TDigest, fill: pl.Series, gaps: PerSlot) -> TDigest:
        return value.with_point(fill.cast(pl.Float64).item(), gaps)


def settled(answer: Any) -> Any:
    """Return a result that was pooled over some batches, with any `Backlog` made a digest."""
    is_waiting = isinstance(bare(answer), Backlog)
    return ByKey(answer.keys, answer.value.digested()) if is_waiting else answer
