"""A t-digest's centroids: made from sorted values, or by merging others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streamscale.accumulators import cuts
from streamscale.core.segments import (
    Array,
    blocks_of,
    offsets_of,
    order_within,
    owners,
    totals,
    within,
)


@dataclass(frozen=True, eq=False)
class Centroids:
    """In order of slot, then mean. One whose low equals its high is a point: a run of ties."""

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
        """Their means, lows and highs are one array, which halves their size."""
        return cls(values, weights, values, values, offsets)

    @property
    def are_whole(self) -> bool:
        return self.weights.dtype.kind == "i"

    def ticks(self) -> tuple[Array, Array]:
        """The weights as whole numbers, and the power of two by which each slot's were multiplied.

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
        if len(offsets) == 2:
            bounds = cuts.in_one_slot(values, limit)
        else:
            bounds = cuts.in_slots(values, offsets, limit)
        starts, stops, offsets = bounds[:-1], bounds[1:], bounds.searchsorted(offsets)
        weights, lows, highs = stops - starts, _at(values, starts), _at(values, stops - 1)
        if (lows == highs).all():
            return cls.of_points(lows, weights, offsets)
        means = _means(values, None, starts, weights)
        return cls(means.clip(lows, highs), weights, lows, highs, offsets)

    @classmethod
    def merged(cls, parts: Sequence["Centroids"], limit: int) -> Self:
        """Merge the centroids of each slot. Parts need not be in order of mean."""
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
        """Equal points always join. Other centroids do only where a slot has too many."""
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
        zeros = runs.searchsorted(cuts.zero_spans(means, offsets))
        kept = cuts.between_runs(ranks, run_offsets, zeros, crowded, limit, is_point[runs[:-1]])
        return runs.take(kept)


def _at(values: Array, positions: Array) -> Array:
    """Adding zero turns -0.0 into 0.0."""
    return np.asarray(np.add(values.take(positions), 0.0, dtype=np.float64))


@np.errstate(over="ignore", under="ignore")
def _means(values: Array, weights: Array | None, starts: Array, counts: Array) -> Array:
    weighed = values.astype(np.float64, copy=False) if weights is None else values * weights
    means: Array = np.add.reduceat(weighed, starts) / counts
    if (overflowed := np.isinf(means)).any():
        means[overflowed] = _means(values / 2.0**64, weights, starts, counts)[overflowed] * 2.0**64
    return means
