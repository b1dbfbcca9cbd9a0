"""Functions that sum and search many runs of one array at once.

Run `i` is `values[offsets[i]:offsets[i + 1]]`. This is how groups avoid a Python loop.
"""

from itertools import pairwise, starmap
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Side: TypeAlias = Literal["left", "right"]

SIDES: tuple[Side, Side] = ("left", "right")
_BLOCK = 1 << 18


def offsets_of(sizes: Array) -> Array:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def owners(offsets: Array) -> Array:
    """Return the run that each position belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def ranges(starts: Array, sizes: Array) -> Array:
    """Return `arange(start, start + size)` for each pair, end to end."""
    offsets = offsets_of(sizes)
    positions: Array = np.repeat(starts - offsets[:-1], sizes)
    positions += np.arange(offsets[-1])
    return positions


def totals(values: Array, offsets: Array) -> Array:
    """Return the sum of each run, which is 0 for an empty one."""
    filled = offsets[1:] > offsets[:-1]
    sums = np.zeros(len(filled), np.promote_types(values.dtype, np.int64))
    sums[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=sums.dtype)
    return sums


def blocks_of(offsets: Array) -> list[slice]:
    """Split the runs into slices of neighbours, whose values stay in the processor's cache."""
    firsts = np.flatnonzero(np.diff(offsets[:-1] // _BLOCK)) + 1
    return list(starmap(slice, pairwise([0, *firsts.tolist(), len(offsets) - 1])))


def within(offsets: Array, runs: slice) -> tuple[slice, Array]:
    """Return the positions of some neighbouring runs, and their offsets from the first."""
    own = offsets[runs.start : runs.stop + 1]
    return slice(own[0], own[-1]), own - own[0]


def are_sorted(values: Array, offsets: Array) -> bool:
    """Return whether every run is in order."""
    falls = np.zeros(len(values) + 1, bool)
    np.less(values[1:], values[:-1], out=falls[1:-1])
    falls[offsets] = False
    return not falls.any()


def order_within(values: Array, slots: Array | None) -> Array:
    """Return the stable order by slot, then value. It is nearly linear on a few sorted runs."""
    if slots is None:
        return np.argsort(values, kind="stable")
    pairs = np.empty(len(values), np.complex128)  # Complex numbers sort as pairs.
    pairs.real, pairs.imag = slots, values
    return np.argsort(pairs, kind="stable")


def bisect(values: Array, offsets: Array, targets: Array, side: Side) -> Array:
    """Return `searchsorted` of row `i` of `targets` in run `i`, as positions in `values`."""
    if len(offsets) == 2 and values.dtype == targets.dtype:
        return np.searchsorted(values, targets, side)
    low = np.broadcast_to(offsets[:-1, None], targets.shape)
    high = np.broadcast_to(offsets[1:, None], targets.shape)
    precedes = np.less if side == "left" else np.less_equal
    for _ in range(int(np.diff(offsets).max(initial=0)).bit_length()):
        middle = (low + high) >> 1
        beyond = (low < high) & precedes(values.take(middle, mode="clip"), targets)
        low, high = np.where(beyond, middle + 1, low), np.where(beyond, high, middle)
    return low
