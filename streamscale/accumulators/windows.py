"""A close look at a few narrow ranges of values: the second pass of an exact quantile."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamscale.accumulators.centroids import Centroids
from streamscale.accumulators.sample import PlainSample, Sample, WeightedSample
from streamscale.core.loops import sift
from streamscale.core.segments import Array, bisect, offsets_of, owners, ranges, totals

_FEW = 8  # Up to this many windows, comparing each value with each beats sorting the batch.


@dataclass(frozen=True, eq=False)
class Brackets:
    """Closed ranges, one row a slot. `limit` is the most distinct values to keep from each."""

    lows: Array
    highs: Array
    limit: int

    @property
    def are_wanted(self) -> Array:
        return np.asarray(self.lows < np.inf)

    def only(self, wanted: Array) -> Self:
        """The others become ranges that no value lies in."""
        lows, highs = np.where(wanted, self.lows, np.inf), np.where(wanted, self.highs, -np.inf)
        return type(self)(lows, highs, self.limit)


@dataclass(frozen=True, eq=False)
class Windows:
    """For each bracket, how many values lie below it, and a digest of those inside."""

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
            starts, sizes = _stretches(ordered, offsets, brackets)
            below, values = starts - offsets[:-1, None], ordered[ranges(starts.ravel(), sizes)]
        inside = Centroids.of_sorted(values, offsets_of(sizes), brackets.limit)
        return cls(below.reshape(lows.shape), inside, brackets.limit)

    @classmethod
    def _of_points(cls, points: Centroids, brackets: Brackets) -> Self:
        starts, sizes = _stretches(points.means, points.offsets, brackets)
        held = ranges(starts.ravel(), sizes)
        inside = Centroids.of_points(points.means[held], points.weights[held], offsets_of(sizes))
        # Each slot is cut at its brackets, and summed apart from the others.
        order = starts.argsort(axis=1)
        cuts = np.hstack([points.offsets[:-1, None], np.take_along_axis(starts, order, axis=1)])
        between = totals(points.weights, np.append(cuts, points.offsets[-1])).reshape(cuts.shape)
        below = np.empty(starts.shape)
        np.put_along_axis(below, order, between[:, :-1].cumsum(axis=1), axis=1)
        return cls(below, inside.compressed(brackets.limit), brackets.limit)

    def merge(self, *others: Self) -> Self:
        inside = Centroids.merged([windows.inside for windows in (self, *others)], self.limit)
        return type(self)(sum((other.below for other in others), self.below), inside, self.limit)


def _stretches(ordered: Array, offsets: Array, brackets: Brackets) -> tuple[Array, Array]:
    """Where each bracket's values start, and how many there are."""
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


@dataclass(frozen=True, eq=False)
class Distances:
    """For each slot, the sum of each value's distance from the slot's first bracket."""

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
