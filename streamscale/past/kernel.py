"""The loops over each key's rows in time order: in C, and in NumPy with the same bits.

Time is cut into blocks at the multiples of a window's length, so a window is a suffix of one block
and a prefix of the next. Prefixes are summed forwards and suffixes backwards, and nothing is ever
subtracted. A row thus costs the same in any window, and a window's bits depend on its rows alone.

A *summary* of some values is eight floats: their count; their sum and its rounding error; the first
value, and the sums of the distances from it and of their squares; the least and the greatest. That
of no values is all zeros. A missing value is NaN.
"""

from ctypes import c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from streamscale.base import compiled
from streamscale.base.arrays import Array, owners

SUMMARY = 8

_EARLIEST = -(2**63)
_SIZED: list[type] = [c_void_p, c_int64]
_C = compiled.load(
    {
        "summarise": (None, [*_SIZED, c_void_p, *_SIZED, c_void_p]),
        "interleave": (None, [*[c_void_p] * 3, *_SIZED, c_void_p, c_void_p]),
        "rows_before": (None, [*[c_void_p] * 3, *_SIZED, c_void_p]),
        "roll": (None, [*_SIZED, c_void_p, *_SIZED * 2, c_void_p, *[c_void_p, *_SIZED] * 3]),
    }
)


class Times(NamedTuple):
    """Rising `ticks` for each key, end to end. Both arrays are contiguous and of type int64."""

    ticks: Array
    offsets: Array


class Cursors(NamedTuple):
    """For each window, C's `Cursor` and room for its suffixes. A state of zeros starts afresh."""

    states: Array
    suffixes: Array

    @classmethod
    def new(cls, windows: int, rows: int) -> "Cursors":
        return cls(np.zeros((windows, 5 + SUMMARY), np.int64), np.empty((windows, rows, SUMMARY)))

    @property
    def blocks(self) -> Array:
        """The block that each window is in. Its suffixes are written anew when that changes."""
        return self.states[:, 1]


def earlier(ticks: Array, by: int | Array) -> Array:
    """Subtract a duration, stopping at the earliest tick."""
    return np.asarray(np.maximum(ticks, _EARLIEST + by) - by)


def rows_before(held: Times, asked: Times) -> Array:
    """Return, for each time asked, the position of its key's first row that is not before it."""
    if _C is not None:
        found = np.empty(len(asked.ticks), np.int64)
        _C.rows_before(*_addresses(*held, *asked), len(held.offsets) - 1, found.ctypes.data)
        return found
    keys = owners(asked.offsets)
    low, high = held.offsets.take(keys), held.offsets.take(keys + 1)
    for _ in range(int(np.diff(held.offsets).max(initial=0)).bit_length()):
        middle = (low + high) >> 1
        beyond = (low < high) & (held.ticks.take(middle, mode="clip") < asked.ticks)
        low, high = np.where(beyond, middle + 1, low), np.where(beyond, high, middle)
    return low


def interleave(first: Times, second: Times) -> tuple[Times, Array]:
    """Merge each key's times stably. Return them, and their positions in the two end to end."""
    offsets = first.offsets + second.offsets
    if _C is None:
        ticks = np.append(first.ticks, second.ticks)
        order = np.lexsort((ticks, np.append(owners(first.offsets), owners(second.offsets))))
        return Times(ticks.take(order), offsets), order
    ticks, order = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int64)
    _C.interleave(*_addresses(*first, *second), len(offsets) - 1, *_addresses(ticks, order))
    return Times(ticks, offsets), order


def summarise(values: Array, starts: Array, ends: Array, seeds: Array) -> Array:
    """Return each summary of `seeds` with the values from its start to its end added."""
    if _C is None:
        return _summaries(values, starts, ends - starts, 1, seeds)
    summaries = np.array(seeds, order="C")
    column = values.ctypes.data, values.strides[0] // values.itemsize
    _C.summarise(*column, *_addresses(starts, ends), len(starts), summaries.ctypes.data)
    return summaries


def roll(
    windows: Array,
    held: Times,
    numbers: Array,
    seeds: Array,
    asked: Times,
    places: Array,
    found: Array,
    cursors: Cursors | None = None,
) -> None:
    """Put the windows' statistics in `found`, a contiguous matrix with a row for each output.

    Args:
        windows: A row of integers for each window: its column of `numbers`, its length, its delay,
            its seed, and the output of each of `ROLLING_STATS` or -1. A length of 0 has no start.
        held: The times of the rows.
        numbers: A contiguous matrix of the rows' values.
        seeds: The summaries of rows that are no longer held, by key and seed.
        asked: The times at which the windows are wanted.
        places: The column of `found` for each of those times.
        found: Its other columns are left as they are.
        cursors: For one key, where earlier times left its windows. They only save time.
    """
    if _C is not None:
        # Only a window's worth of suffixes is ever touched.
        suffixes = cursors.suffixes if cursors else np.empty((len(numbers), SUMMARY))
        kept, room = (cursors.states.ctypes.data, suffixes.shape[1]) if cursors else (None, 0)
        rows = *_addresses(held.ticks, numbers), numbers.shape[1], seeds.ctypes.data, seeds.shape[1]
        times = *_addresses(held.offsets, *asked), len(seeds)
        results = *_addresses(places, found), found.shape[1], kept, suffixes.ctypes.data, room
        _C.roll(windows.ctypes.data, len(windows), *rows, *times, *results)
        return
    for column, over, delay, seed, *outputs in windows.tolist():
        ends = Times(earlier(asked.ticks, delay), asked.offsets)
        start = np.zeros((len(seeds), SUMMARY)) if over else seeds[:, seed]
        stats = _describe(*_halves(over, held, numbers[:, column], start, ends))
        for output, stat in zip(outputs, stats, strict=True):
            if output >= 0:
                found[output, places] = stat


def _halves(over: int, held: Times, values: Array, seeds: Array, ends: Times) -> list[Array]:
    """Return the summaries of the suffix and of the prefix that make up each window."""
    keys = owners(ends.offsets)
    oldest = edges = held.offsets.take(keys)
    if over:
        oldest = rows_before(held, Times(earlier(ends.ticks, over), ends.offsets))
        edges = rows_before(held, Times(earlier(ends.ticks, ends.ticks % over), ends.offsets))
    seeds, sizes = seeds[keys], rows_before(held, ends) - edges
    return [
        _summaries(values, edges - 1, edges - oldest, -1, np.zeros_like(seeds)),
        _summaries(values, edges, sizes, 1, seeds),
    ]


def _summaries(values: Array, starts: Array, sizes: Array, step: int, seeds: Array) -> Array:
    """Return each seed with `size` values added, which go from its `start` by `step`.

    Neighbours with one start share a run of running sums. Runs of like length are padded to the
    rows of a matrix, along which NumPy accumulates in C's order.
    """
    found, filled = seeds.copy(), np.flatnonzero(sizes)
    if not len(filled):
        return found
    starts, sizes = starts[filled], sizes[filled]
    is_first = np.append(True, starts[1:] != starts[:-1])
    firsts, runs = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    lengths = np.maximum.reduceat(sizes, firsts)
    powers = np.frexp(lengths)[1]
    for power in np.unique(powers):
        is_chosen = powers == power
        chosen, wanted = firsts[is_chosen], is_chosen[runs]
        places = starts[chosen, None] + step * np.arange(lengths[is_chosen].max())
        running = _running(values.take(places, mode="clip"), seeds[filled[chosen]])
        rows = (np.cumsum(is_chosen) - 1)[runs[wanted]]
        found[filled[wanted]] = np.stack([x[rows, sizes[wanted]] for x in running], axis=1)
    found[found[:, 0] == 0] = 0
    return found


@np.errstate(all="ignore")
def _running(values: Array, seeds: Array) -> list[Array]:
    """Return each field of the rows' summaries after 0, 1, 2... of their values."""
    is_known = ~np.isnan(values)
    leading = np.take_along_axis(values, is_known.argmax(axis=1)[:, None], axis=1)
    seeds = np.where((seeds[:, :1] == 0) & np.isin(range(SUMMARY), (3, 6, 7)), leading, seeds)

    def run(field: int, terms: Array, combine: np.ufunc = np.add) -> Array:
        return combine.accumulate(np.hstack([seeds[:, field, None], terms]), axis=1)

    terms, apart = np.where(is_known, values, 0), np.where(is_known, values - seeds[:, 3, None], 0)
    sums = run(1, terms)
    taken = sums[:, 1:] - sums[:, :-1]
    errors = np.where(is_known, (sums[:, :-1] - (sums[:, 1:] - taken)) + (terms - taken), 0)
    origins = np.broadcast_to(seeds[:, 3, None], sums.shape)
    moments = run(4, apart), run(5, apart * apart)
    extremes = run(6, values, np.fmin), run(7, values, np.fmax)
    return [run(0, is_known), sums, run(2, errors), origins, *moments, *extremes]


@np.errstate(all="ignore")
def _describe(suffixes: Array, prefixes: Array) -> list[Array]:
    """Return each of `ROLLING_STATS` for the values of two summaries together."""
    counts, sums, errors, origins, firsts, seconds, *extremes = np.stack(
        [suffixes.T, prefixes.T], 1
    )
    count, total = counts[0] + counts[1], (sums[0] + sums[1]) + (errors[0] + errors[1])
    lows, highs = np.where(counts > 0, extremes, np.nan)
    low, high = np.fmin(*lows), np.fmax(*highs)
    squares, shifts = np.where(counts > 0, seconds - firsts * firsts / counts, 0), firsts / counts
    gap = (origins[1] - origins[0]) + (shifts[1] - shifts[0])
    between = np.where(counts.all(axis=0), gap * gap * (counts[0] * counts[1] / count), 0)
    std = np.sqrt(np.maximum((squares[0] + squares[1]) + between, 0) / count)
    return [count, total, np.clip(total / count, low, high), std, low, high]


def _addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]
