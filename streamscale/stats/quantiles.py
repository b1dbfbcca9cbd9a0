"""The question for quantiles, and the statistic that makes them exact.

Quantiles are read off a digest. Under `exact=True`, the digest gives a bracket that holds each one.
A further pass counts the values below each bracket, and keeps those inside.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, bisect, offsets_of, owners, ranges, totals
from streamscale.base.columns import unnamed
from streamscale.base.keys import PerSlot, RowIndex, Slots
from streamscale.base.loops import sift
from streamscale.errors import SourceError, UsageError
from streamscale.stats.batch import BatchValues, PlainSample, Sample, WeightedSample, sample_of
from streamscale.stats.centroids import Centroids
from streamscale.stats.statistic import Question, Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.weights import Recount

# Up to this many brackets, comparing each value with each saves 72% or more over sorting the batch.
_FEW = 8


@dataclass(frozen=True, eq=False)
class Brackets:
    """Closed ranges, with a row for each slot. Each keeps at most `limit` distinct values."""

    lows: Array
    highs: Array
    limit: int

    @property
    def are_wanted(self) -> Array:
        return np.asarray(self.lows < np.inf)

    def only(self, wanted: Array) -> Self:
        """Return the brackets with all but the `wanted` ones made empty."""
        lows, highs = np.where(wanted, self.lows, np.inf), np.where(wanted, self.highs, -np.inf)
        return type(self)(lows, highs, self.limit)


@dataclass(frozen=True, eq=False)
class Windows:
    """The number of values below each bracket, and a digest of those inside it."""

    below: Array
    inside: Centroids
    limit: int

    @classmethod
    def of_sample(cls, sample: Sample, brackets: Brackets) -> Self:
        lows, highs = brackets.lows, brackets.highs
        if isinstance(sample, WeightedSample):
            return cls._of_points(sample.points, brackets)
        if isinstance(sample, PlainSample) and lows.size <= _FEW:
            below, values, sizes = _by_comparing(sample.blocks, lows[0], highs[0])
        else:
            ordered, offsets = sample.sorted()
            starts, sizes = _positions_inside(ordered, offsets, brackets)
            below, values = starts - offsets[:-1, None], ordered[ranges(starts.ravel(), sizes)]
        inside = Centroids.of_sorted(values, offsets_of(sizes), brackets.limit)
        return cls(below.reshape(lows.shape), inside, brackets.limit)

    @classmethod
    def _of_points(cls, points: Centroids, brackets: Brackets) -> Self:
        starts, sizes = _positions_inside(points.means, points.offsets, brackets)
        held = ranges(starts.ravel(), sizes)
        inside = Centroids.of_points(points.means[held], points.weights[held], offsets_of(sizes))
        # Each slot is cut at its brackets, and summed apart from the others.
        order = starts.argsort(axis=1)
        cuts = np.hstack([points.offsets[:-1, None], np.take_along_axis(starts, order, axis=1)])
        between = totals(points.weights, np.append(cuts, points.offsets[-1])).reshape(cuts.shape)
        below = np.empty(starts.shape, between.dtype)
        np.put_along_axis(below, order, between[:, :-1].cumsum(axis=1), axis=1)
        return cls(below, inside.compressed(brackets.limit), brackets.limit)

    def merge(self, *others: Self) -> Self:
        inside = Centroids.merged([windows.inside for windows in (self, *others)], self.limit)
        return type(self)(sum((other.below for other in others), self.below), inside, self.limit)


@dataclass(frozen=True, eq=False)
class Distances:
    """Each slot's sum of the distances of its values from its first bracket."""

    sums: Array

    @classmethod
    def of_sample(cls, sample: Sample, brackets: Brackets) -> Self:
        values, offsets = sample.sorted()
        distances = abs(values - brackets.lows[owners(offsets), 0])
        if isinstance(sample, WeightedSample):
            distances *= sample.points.weights
        return cls(totals(distances, offsets))

    def merge(self, *others: Self) -> Self:
        return type(self)(sum((other.sums for other in others), self.sums))


@dataclass(frozen=True)
class QuantilesOf(Question["Ranked"]):
    """The question for quantiles of the values or, with `of_magnitudes`, of non-zero `abs(x)`."""

    digest: DigestOf
    levels: tuple[float, ...]
    of_magnitudes: bool = False
    distance: bool = False  # Whether to find the mean distance from the first quantile too.

    def __post_init__(self) -> None:
        if not (self.levels and all(0 <= level <= 1 for level in self.levels)):
            raise UsageError(f"Quantiles need levels between 0 and 1, not {self.levels}.")

    @property
    def statistic(self) -> DigestOf:
        """The digest to compute. With room for each level, it is exact on as few rows."""
        return replace(self.digest, limit=max(self.digest.limit, len(self.levels)))


class Ranked(NamedTuple):
    """The result of `stats.quantiles`. The last axis of each array is the level.

    Args:
        values: The quantiles.
        rank_errors: A bound on each one's error in rank.
        distance: The mean distance of the values from the first quantile, if that was asked.

    >>> Ranked(np.array([2.0, 7.0]), np.array([0.0, 0.01])).rank_error.item()
    0.01
    """

    values: PerSlot
    rank_errors: PerSlot
    distance: PerSlot = None

    @property
    def rank_error(self) -> PerSlot:
        return self.rank_errors.max(axis=-1)


class BracketCounts(NamedTuple):
    """The accumulator of an exact pass. `count` counts all values, in a bracket or not."""

    count: PerSlot
    windows: Windows
    distances: Distances | None

    def merge(self, *others: Self) -> Self:
        counts, windows, distances = zip(*others, strict=True)
        return type(self)(
            sum(counts, self.count),
            self.windows.merge(*windows),
            self.distances and self.distances.merge(*distances),
        )

    def moved(self, to: Slots) -> Self:
        """Return the counts with their slots renumbered by `to`, which must keep their order."""
        below, inside = self.windows.below, self.windows.inside
        sizes = to.place(np.diff(inside.offsets).reshape(below.shape), 0)
        inside = replace(inside, offsets=offsets_of(sizes.ravel()))
        return type(self)(
            to.place(self.count, 0),
            replace(self.windows, below=to.place(below, 0), inside=inside),
            self.distances and Distances(to.place(self.distances.sums, 0)),
        )


@dataclass(frozen=True, kw_only=True)
class BracketCountsOf(Statistic[BracketCounts]):
    """The statistic for the values below and inside some brackets. `keys` orders the slots."""

    brackets: Brackets
    keys: pl.DataFrame | None = field(compare=False)
    of_magnitudes: bool
    distances: bool

    stored_name = "CloseLook"
    accumulator = BracketCounts
    is_elementwise = True

    def answer(self, batch: BatchValues) -> BracketCounts:
        return self.of(batch)

    def of(self, batch: BatchValues) -> BracketCounts:
        values = batch.values
        if self.of_magnitudes:
            values = unnamed(values).cast(pl.Float64).abs().replace(0.0, None)
        if not self.axis:
            return self._counts(sample_of(values, self._slots(batch), batch.weights), self.brackets)
        assert batch.keys is not None
        own, whole = self._found(batch.keys.get_columns()), self.brackets
        brackets = replace(whole, lows=whole.lows[own.index], highs=whole.highs[own.index])
        return self._counts(batch.sample_of(values), brackets).moved(own)

    def _counts(self, sample: Sample, brackets: Brackets) -> BracketCounts:
        distances = Distances.of_sample(sample, brackets) if self.distances else None
        return BracketCounts(sample.count, Windows.of_sample(sample, brackets), distances)

    def recounted(self, value: BracketCounts, recount: Recount) -> BracketCounts:
        count, windows, distances = value
        inside = replace(windows.inside, weights=recount(windows.inside.weights))
        return BracketCounts(
            recount(count),
            replace(windows, below=recount(windows.below), inside=inside),
            distances and Distances(distances.sums / recount.divisor),
        )

    @cached_property
    def _index(self) -> RowIndex:
        assert self.keys is not None
        return RowIndex(self.keys)

    def _slots(self, batch: BatchValues) -> Slots | None:
        name, size = self.columns[0].name, len(self.brackets.lows)
        if self.per_element and batch.elements is not None:
            return Slots(batch.elements.positions(name), size)
        if not self.by:
            return None
        return batch.for_each_value(self._found([batch.batch[key] for key in self.by]))

    def _found(self, keys: list[pl.Series]) -> Slots:
        if np.any((index := self._index.find(keys)) < 0):
            raise changed_between_passes(self.columns[0].name)
        return Slots(index, len(self.brackets.lows))


def changed_between_passes(column: str) -> SourceError:
    return SourceError(
        f"Column {column!r} changed between two passes. Fit on data that holds still."
    )


def _positions_inside(ordered: Array, offsets: Array, brackets: Brackets) -> tuple[Array, Array]:
    """Return where each bracket's values start, and how many there are."""
    starts = bisect(ordered, offsets, brackets.lows, "left")
    return starts, np.maximum(bisect(ordered, offsets, brackets.highs, "right") - starts, 0).ravel()


def _by_comparing(blocks: list[Array], lows: Array, highs: Array) -> tuple[Array, Array, Array]:
    below, found = np.zeros(len(lows), np.int64), [[np.empty(0)] for _ in lows]
    for block in blocks:
        for window, (low, high) in enumerate(zip(lows, highs, strict=True)):
            lower, within = sift(block, low, high)
            below[window] += lower
            found[window].append(within)
    inside = [np.sort(np.concatenate(parts)) for parts in found]
    return below, np.concatenate(inside), np.array([len(part) for part in inside])
