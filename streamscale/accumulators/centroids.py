"""Building a t-digest's centroids: where to cut sorted data, and how to merge the results.

Dunning and Ertl, "Computing extremely accurate quantiles using t-digests" (2019), with the k1
scale function and two more rules. No cut falls inside a run of ties, and a run that meets a
cell's edge becomes a centroid of its own. Zero always does, and takes up no cells, so the
non-zero values of a sparse column keep the full resolution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import numpy as np

from streamscale.accumulators.segments import (
    Array,
    bisect,
    offsets_of,
    order_within,
    owners,
    totals,
)

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True, eq=False)
class Centroids:
    """In order of slot, then mean. One whose low equals its high is a point: a run of ties."""

    means: Array
    weights: Array
    lows: Array
    highs: Array
    offsets: Array

    def __post_init__(self) -> None:
        sizes = {len(self.means), len(self.weights), len(self.lows), len(self.highs)}
        if sizes != {self.offsets[-1]} or self.offsets[0] != 0 or (np.diff(self.offsets) < 0).any():
            raise ValueError("the centroids' arrays do not fit together")

    @property
    def slots(self) -> int:
        return len(self.offsets) - 1

    def slot_of_each(self) -> Array | None:
        return owners(self.offsets) if self.slots != 1 else None

    @classmethod
    def of_sorted(cls, values: Array, offsets: Array, limit: int) -> Self:
        starts_run = np.ones(len(values) + 1, bool)
        np.not_equal(values[1:], values[:-1], out=starts_run[1:-1])
        starts_run[offsets] = True
        is_single = len(offsets) == 2
        runs = (
            np.array([np.count_nonzero(starts_run) - 1])
            if is_single
            else totals(starts_run[:-1], offsets)
        )
        crowded = runs > limit
        if not crowded.any():
            ranks = np.flatnonzero(starts_run)
            points = values[ranks[:-1]] + 0.0
            return cls(points, np.diff(ranks), points, points, offsets_of(runs))

        zeros = _zero_span(values, offsets)
        edges = _edges(offsets, zeros, crowded, limit)
        is_tied = ~(starts_run[edges] & starts_run[edges + 1])
        found = [offsets, zeros.ravel(), edges[~is_tied]]
        if is_single:  # Smooth data has few tied edges, so this beats listing every run.
            found += [np.searchsorted(values, values[edges[is_tied]], side) for side in _SIDES]
        else:
            ranks = np.flatnonzero(starts_run)
            met = np.searchsorted(ranks, edges[is_tied], "right")
            found += [ranks[met - 1], ranks[met], ranks[:-1][np.repeat(~crowded, runs)]]
        cuts = _distinct(np.concatenate(found))
        weights, lows, highs = np.diff(cuts), values[cuts[:-1]] + 0.0, values[cuts[1:] - 1] + 0.0
        means = _means(values, None, cuts[:-1], weights)
        return cls(means.clip(lows, highs), weights, lows, highs, np.searchsorted(cuts, offsets))

    @classmethod
    def merged(cls, parts: Sequence["Centroids"], limit: int) -> Self:
        """Merge the centroids of each slot. Parts need not be in order of mean."""
        slots = None if parts[0].slots == 1 else np.concatenate([owners(p.offsets) for p in parts])
        means = np.concatenate([part.means for part in parts])
        order = order_within(means, slots)
        del slots
        means = means.take(order)
        weights = np.concatenate([part.weights for part in parts]).take(order)
        lows = np.concatenate([part.lows for part in parts]).take(order)
        highs = np.concatenate([part.highs for part in parts]).take(order)
        del order
        offsets = sum((part.offsets for part in parts[1:]), parts[0].offsets)

        is_point = lows == highs
        starts_run = np.ones(len(means) + 1, bool)
        starts_run[1:-1] = ~(is_point[1:] & is_point[:-1] & (means[1:] == means[:-1]))
        starts_run[offsets] = True
        cuts = np.flatnonzero(starts_run)
        run_offsets = np.searchsorted(cuts, offsets)
        # Centroids of different digests overlap, and interpolate ten times better once pooled.
        inexact = np.diff(np.searchsorted(np.flatnonzero(~is_point), offsets)) > 0
        crowded = np.diff(run_offsets) > np.where(inexact, limit // 2, limit)
        if crowded.any():
            zeros = np.searchsorted(cuts, _zero_span(means, offsets))
            ranks = offsets_of(weights)[cuts]
            cuts = cuts[_pooled(ranks, run_offsets, zeros, crowded, limit, is_point[cuts[:-1]])]
        if len(cuts) > len(means):
            return cls(means, weights, lows, highs, offsets)

        starts = cuts[:-1]
        pooled = np.add.reduceat(weights, starts)
        lows, highs = np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)
        means = _means(means, weights, starts, pooled)
        return cls(means.clip(lows, highs), pooled, lows, highs, np.searchsorted(cuts, offsets))


@np.errstate(over="ignore", under="ignore")
def _means(values: Array, weights: Array | None, starts: Array, counts: Array) -> Array:
    means: Array = np.add.reduceat(values if weights is None else values * weights, starts) / counts
    if (overflowed := np.isinf(means)).any():
        means[overflowed] = _means(values / 2.0**64, weights, starts, counts)[overflowed] * 2.0**64
    return means


def _zero_span(values: Array, offsets: Array) -> Array:
    """For each slot, where its zeros start and stop."""
    zero = np.zeros((len(offsets) - 1, 1))
    return np.hstack([bisect(values, offsets, zero, side) for side in _SIDES])


@cache
def _cell_edges(cells: int) -> Array:
    """The k1 scale function's inner edges, rounded so that every platform's sine agrees."""
    edges: Array = np.sin(np.arange(1, cells) * (np.pi / 2 / cells)) ** 2
    return np.asarray(np.round(edges * 2**36) / 2**36)


def _edges(bounds: Array, zeros: Array, crowded: Array, limit: int) -> Array:
    """The ranks at which the cells of crowded slots meet, given those of slots and of zeros."""
    first, last = bounds[:-1][crowded, None], bounds[1:][crowded, None]
    zeros_from, skipped = zeros[crowded, :1], np.diff(zeros[crowded])
    edges = first + ((last - first - skipped) * _cell_edges(limit // 2 - 1)).astype(np.int64)
    return np.asarray(edges + skipped * (edges > zeros_from)).ravel()


def _distinct(positions: Array) -> Array:
    """`np.unique`, but quick on a few sorted stretches."""
    positions.sort(kind="stable")
    return np.asarray(positions[np.append(True, positions[1:] != positions[:-1])])


def _pooled(
    ranks: Array, offsets: Array, zeros: Array, crowded: Array, limit: int, is_point: Array
) -> Array:
    """The runs at which centroids start, and the end. `ranks` is the weight before each run."""
    cut = np.append(np.repeat(~crowded, np.diff(offsets)), True)
    cut[offsets] = cut[zeros] = True
    edges = _edges(ranks[offsets], ranks[zeros], crowded, limit)
    met = np.searchsorted(ranks, edges, "right") - 1
    before, after = ranks[met], ranks[met + 1]
    cut[met + (edges - before > after - edges)] = True
    tied = met[(after - before > 1) & is_point[met]]
    cut[tied] = cut[tied + 1] = True
    return np.flatnonzero(cut)
