"""A t-digest's centroids: cut from sorted values, or made by merging others.

Dunning and Ertl, "Computing extremely accurate quantiles using t-digests" (2019), with the k1
scale function and two more rules. No cut falls inside a run of ties, and a run that meets a
cell's edge becomes a centroid of its own. Zero always does, and takes up no cells, so the
non-zero values of a sparse column keep the full resolution.

A slot with at most `limit` distinct values is cut at each of them. One with more is crowded, and
gets half as many cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from streamscale.base.arrays import (
    SIDES,
    Array,
    bisect,
    blocks_of,
    offsets_of,
    order_within,
    owners,
    totals,
    within,
)
from streamscale.base.keys import PerSlot

_LONG_RUN = 1 << 16


def in_one_slot(values: Array, limit: int) -> Array:
    """Return the same cuts as `in_slots`. On smooth data, it reads only the values at the edges."""
    if np.count_nonzero(_starts_run(values[-2 * limit :])) <= limit + 1:
        starts_run = _starts_run(values)
        if np.count_nonzero(starts_run) <= limit + 1:
            return np.flatnonzero(starts_run)

    zeros_from, zeros_to = (values.searchsorted(values.dtype.type(0), side) for side in SIDES)
    edges = _edges(0, len(values), zeros_from, zeros_to, limit)
    before, at, after = values.take(edges + np.array([[-1], [0], [1]]), mode="wrap")
    is_tied = (before == at) | (at == after)
    runs = [values.searchsorted(at[is_tied], side) for side in SIDES]
    return _distinct([0, zeros_from, zeros_to, len(values)], edges[~is_tied], *runs)


def in_slots(values: Array, offsets: Array, limit: int) -> Array:
    """Return the positions at which centroids start, and the end."""
    starts_run = _starts_run(values)
    starts_run[offsets] = True
    ranks = np.flatnonzero(starts_run)
    runs = np.diff(ranks.searchsorted(offsets))
    crowded = runs > limit
    if not crowded.any():
        return ranks

    zeros = zero_spans(values, offsets)
    edges = _edges_of_crowded(offsets, zeros, crowded, limit)
    is_tied = ~(starts_run[edges] & starts_run[edges + 1])
    met = np.searchsorted(ranks, edges[is_tied], "right")
    roomy = ranks[:-1][np.repeat(~crowded, runs)]
    return _distinct(offsets, zeros.ravel(), edges[~is_tied], ranks[met - 1], ranks[met], roomy)


def between_runs(
    ranks: Array, offsets: Array, zeros: Array, crowded: Array, limit: int, is_point: Array
) -> Array:
    """Return the cuts for a merge, which cannot split a run. `ranks` is the weight before each."""
    cut = np.append(np.repeat(~crowded, np.diff(offsets)), True)
    cut[offsets] = cut[zeros] = True
    edges = _edges_of_crowded(ranks[offsets], ranks[zeros], crowded, limit)
    met = np.searchsorted(ranks, edges, "right") - 1
    before, after = ranks[met], ranks[met + 1]
    cut[met + (edges - before > after - edges)] = True
    tied = met[(after - before > 1) & is_point[met]]
    cut[tied] = cut[tied + 1] = True
    return np.flatnonzero(cut)


def zero_spans(values: Array, offsets: Array) -> Array:
    """Return the positions at which each slot's zeros start and stop."""
    zero = np.zeros((len(offsets) - 1, 1))
    return np.hstack([bisect(values, offsets, zero, side) for side in SIDES])


@dataclass(frozen=True, eq=False)
class Centroids:
    """The centroids of all the slots of a digest, in order of slot and then mean.

    A centroid whose low equals its high is a point: a run of ties.
    """

    means: Array
    weights: Array
    lows: Array
    highs: Array
    offsets: Array

    @property
    def slots(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def of_points(cls, values: Array, weights: Array, offsets: Array) -> Self:
        """Return points, whose means, lows and highs are one array, which halves their size."""
        return cls(values, weights, values, values, offsets)

    @property
    def are_whole(self) -> bool:
        return self.weights.dtype.kind == "i"

    def ticks(self) -> tuple[Array, Array]:
        """Return the weights as whole numbers, and the power of two that scaled each slot's.

        A running sum of floats would lose a light slot that follows a heavy one.
        """
        bits = min(52, 62 - self.slots.bit_length())
        exponents = bits - np.frexp(totals(self.weights, self.offsets))[1]
        ticks = np.ldexp(self.weights, np.repeat(exponents, np.diff(self.offsets)))
        return np.maximum(np.round(ticks), 1).astype(np.int64), exponents

    def slot_of_each(self) -> Array | None:
        return owners(self.offsets) if self.slots != 1 else None

    def _only(self, slots: slice) -> Self:
        held, offsets = within(self.offsets, slots)
        means, weights = self.means[held], self.weights[held]
        if self.lows is self.highs:
            return self.of_points(means, weights, offsets)
        return type(self)(means, weights, self.lows[held], self.highs[held], offsets)

    @classmethod
    def end_to_end(cls, blocks: list[Self]) -> Self:
        if len(blocks) == 1:
            return blocks[0]
        offsets = offsets_of(np.concatenate([np.diff(block.offsets) for block in blocks]))
        means = np.concatenate([block.means for block in blocks])
        weights = np.concatenate([block.weights for block in blocks])
        if all(block.lows is block.highs for block in blocks):
            return cls.of_points(means, weights, offsets)
        lows = np.concatenate([block.lows for block in blocks])
        return cls(means, weights, lows, np.concatenate([block.highs for block in blocks]), offsets)

    @classmethod
    def of_sorted(cls, values: Array, offsets: Array, limit: int) -> Self:
        if len(offsets) == 2:  # On a million smooth values, this saves 89%.
            bounds = in_one_slot(values, limit)
        elif np.diff(offsets).min(initial=len(values)) >= _LONG_RUN:  # As a few channels are.
            runs = np.split(values, offsets[1:-1])
            return cls.end_to_end([cls.of_sorted(x, np.array([0, len(x)]), limit) for x in runs])
        else:
            bounds = in_slots(values, offsets, limit)
        starts, stops, offsets = bounds[:-1], bounds[1:], bounds.searchsorted(offsets)
        weights, lows, highs = stops - starts, _at(values, starts), _at(values, stops - 1)
        if (lows == highs).all():
            return cls.of_points(lows, weights, offsets)
        means = _means(values, None, starts, weights)
        return cls(means.clip(lows, highs), weights, lows, highs, offsets)

    @classmethod
    def merged(cls, parts: Sequence["Centroids"], limit: int) -> Self:
        """Merge the centroids of each slot. Those given need not be in order of mean."""
        blocks = blocks_of(sum((part.offsets for part in parts[1:]), parts[0].offsets))
        pooled = (cls._interleaved([part._only(slots) for part in parts]) for slots in blocks)
        return cls.end_to_end([block.compressed(limit) for block in pooled])

    def compressed(self, limit: int) -> Self:
        bounds = self._cuts(limit)
        if len(bounds) > len(self.means):  # Nothing joins.
            return self
        starts, offsets = bounds[:-1], bounds.searchsorted(self.offsets)
        weights = np.add.reduceat(self.weights, starts)
        lows, highs, joined = self.lows.take(starts), self.highs.take(starts), owners(bounds)
        np.minimum.at(lows, joined, self.lows)  # On short runs, twice as fast as `reduceat`.
        np.maximum.at(highs, joined, self.highs)
        if (lows == highs).all():
            return self.of_points(lows, weights, offsets)
        if self.are_whole:
            means = _means(self.means, self.weights, starts, weights)
        else:  # A weight may be so large or small that its product with a value is out of range.
            shares = self.weights / weights.take(joined)
            means = np.add.reduceat(self.means * shares, starts)
        return type(self)(means.clip(lows, highs), weights, lows, highs, offsets)

    @classmethod
    def _interleaved(cls, parts: Sequence["Centroids"]) -> Self:
        slots = None if parts[0].slots == 1 else np.concatenate([owners(p.offsets) for p in parts])
        means = np.concatenate([part.means for part in parts])
        order = order_within(means, slots)
        del slots
        means, weights = means.take(order), np.concatenate([p.weights for p in parts]).take(order)
        offsets = sum((part.offsets for part in parts[1:]), parts[0].offsets)
        if all(part.lows is part.highs for part in parts):
            return cls.of_points(means, weights, offsets)
        lows = np.concatenate([part.lows for part in parts]).take(order)
        highs = np.concatenate([part.highs for part in parts]).take(order)
        return cls(means, weights, lows, highs, offsets)

    def _cuts(self, limit: int) -> Array:
        """Return the cuts. Equal points always join, and others only where a slot has too many."""
        means, offsets, is_point = self.means, self.offsets, self.lows == self.highs
        starts_run = np.ones(len(means) + 1, bool)
        starts_run[1:-1] = ~(is_point[1:] & is_point[:-1] & (means[1:] == means[:-1]))
        starts_run[offsets] = True
        runs = np.flatnonzero(starts_run)
        run_offsets = runs.searchsorted(offsets)
        # Centroids of different digests overlap, and interpolate ten times better once pooled.
        inexact = np.diff(np.flatnonzero(~is_point).searchsorted(offsets)) > 0
        crowded = np.diff(run_offsets) > np.where(inexact, limit // 2, limit)
        if not crowded.any():
            return runs
        ranks = offsets_of(self.weights if self.are_whole else self.ticks()[0]).take(runs)
        zeros = runs.searchsorted(zero_spans(means, offsets))
        kept = between_runs(ranks, run_offsets, zeros, crowded, limit, is_point[runs[:-1]])
        return runs.take(kept)


def _starts_run(values: Array) -> Array:
    """Return whether a run of ties starts at each position, and at the end."""
    starts = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:-1])
    return starts


def _edges_of_crowded(offsets: Array, zeros: Array, crowded: Array, limit: int) -> Array:
    first, last = offsets[:-1][crowded, None], offsets[1:][crowded, None]
    return _edges(first, last, zeros[crowded, :1], zeros[crowded, 1:], limit).ravel()


def _edges(
    first: PerSlot, last: PerSlot, zeros_from: PerSlot, zeros_to: PerSlot, limit: int
) -> Array:
    """Return the ranks at which a slot's cells meet, given those of its ends and of its zeros."""
    zeros = zeros_to - zeros_from
    edges: Array = first + ((last - first - zeros) * _k1(limit // 2 - 1)).astype(np.int64)
    edges += zeros * (edges > zeros_from)
    return edges


@cache
def _k1(cells: int) -> Array:
    """Return the scale function's inner edges, rounded so that every platform's sine agrees."""
    edges: Array = np.sin(np.arange(1, cells) * (np.pi / 2 / cells)) ** 2
    return np.asarray(np.round(edges * 2**36) / 2**36)


def _distinct(*arrays: PerSlot) -> Array:
    """Do as `np.unique`, but quickly on a few sorted arrays."""
    positions = np.concatenate(arrays)
    positions.sort(kind="stable")
    return np.asarray(positions[_starts_run(positions)[:-1]])


def _at(values: Array, positions: Array) -> Array:
    """Return these values as float64. Adding zero turns -0.0 into 0.0."""
    return np.asarray(np.add(values.take(positions), 0.0, dtype=np.float64))


@np.errstate(over="ignore", under="ignore")
def _means(values: Array, weights: Array | None, starts: Array, counts: Array) -> Array:
    weighed = values.astype(np.float64, copy=False) if weights is None else values * weights
    means: Array = np.add.reduceat(weighed, starts) / counts
    if (overflowed := np.isinf(means)).any():
        means[overflowed] = _means(values / 2.0**64, weights, starts, counts)[overflowed] * 2.0**64
    return means
