"""Where a t-digest cuts sorted data into centroids.

Dunning and Ertl, "Computing extremely accurate quantiles using t-digests" (2019), with the k1
scale function and two more rules. No cut falls inside a run of ties, and a run that meets a
cell's edge becomes a centroid of its own. Zero always does, and takes up no cells, so the
non-zero values of a sparse column keep the full resolution.

A slot with at most `limit` distinct values is cut at each of them. One with more is crowded, and
gets half as many cells.
"""

from functools import cache

import numpy as np

from streamscale.accumulators.slots import PerSlot
from streamscale.core.segments import SIDES, Array, bisect


def in_one_slot(values: Array, limit: int) -> Array:
    """The same cuts as `in_slots`, but on smooth data it reads only the values at the edges."""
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
    """The positions at which centroids start, and the end."""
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
    """The cuts for a merge, whose runs cannot be split. `ranks` is the weight before each run."""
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
    """For each slot, where its zeros start and stop."""
    zero = np.zeros((len(offsets) - 1, 1))
    return np.hstack([bisect(values, offsets, zero, side) for side in SIDES])


def _starts_run(values: Array) -> Array:
    """For each position and the end, whether a run of ties starts there."""
    starts = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:-1])
    return starts


def _edges_of_crowded(offsets: Array, zeros: Array, crowded: Array, limit: int) -> Array:
    first, last = offsets[:-1][crowded, None], offsets[1:][crowded, None]
    return _edges(first, last, zeros[crowded, :1], zeros[crowded, 1:], limit).ravel()


def _edges(
    first: PerSlot, last: PerSlot, zeros_from: PerSlot, zeros_to: PerSlot, limit: int
) -> Array:
    """The ranks at which a slot's cells meet, given those of its ends and of its zeros."""
    zeros = zeros_to - zeros_from
    edges: Array = first + ((last - first - zeros) * _k1(limit // 2 - 1)).astype(np.int64)
    edges += zeros * (edges > zeros_from)
    return edges


@cache
def _k1(cells: int) -> Array:
    """The scale function's inner edges, rounded so that every platform's sine agrees."""
    edges: Array = np.sin(np.arange(1, cells) * (np.pi / 2 / cells)) ** 2
    return np.asarray(np.round(edges * 2**36) / 2**36)


def _distinct(*stretches: PerSlot) -> Array:
    """`np.unique`, but quick on a few sorted stretches."""
    positions = np.concatenate(stretches)
    positions.sort(kind="stable")
    return np.asarray(positions[_starts_run(positions)[:-1]])
