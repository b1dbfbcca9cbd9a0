"""The innermost loops over numbers, in C where the install could compile it, and else in NumPy.

Both give the same bits. C makes one pass over the values where NumPy makes several.
"""

import math
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_double, c_int, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from streamscale.base import compiled
from streamscale.base.arrays import Array, ranges

_CHUNK_BITS = 17
_TILE_CELLS = 1 << 15  # Columns become rows a tile at a time, within the processor's cache.
_COLUMNS_A_PASS = 16  # More would be too many for the processor to read ahead in.
_LANES = 8  # As in numbers.c.
_UNCUT_SUM = 8192  # Older NumPy cuts a longer sum into runs of this size, and adds those in turn.
_KINDS = list(map(np.dtype, ("f8", "f4", "i8", "i4")))  # Those that C reads as they are.


class _Summed(Structure):
    _fields_ = [(name, c_double) for name in ("low", "high", "first", "second")]


class _Sifted(Structure):
    _fields_ = [(name, c_int64) for name in ("below", "inside")]


_SIZED: list[type] = [c_void_p, c_int64]
_C = compiled.load(
    {
        "sum_and_extremes": (_Summed, [*_SIZED, c_int, c_int64, c_double]),
        "bound_and_scale": (None, [*_SIZED, c_int, *[c_double] * 4, c_void_p, c_int]),
        "sum_rows": (None, [*_SIZED, c_int64, c_int, c_void_p, c_void_p]),
        "measure_slots": (c_bool, [*_SIZED, c_void_p, *_SIZED]),
        "sum_slots": (c_bool, [*_SIZED, c_void_p, *_SIZED, c_void_p]),
        "count_levels": (None, [*_SIZED, *[c_int64] * 4, c_void_p]),
        "sift": (_Sifted, [*_SIZED, c_int, c_double, c_double, c_void_p]),
        "deal": (c_bool, [*_SIZED, c_void_p, *_SIZED, c_void_p]),
        "copy_runs": (c_bool, [*_SIZED, c_void_p, *_SIZED, c_void_p, *_SIZED]),
        "take_rows": (c_bool, [*_SIZED, c_int64, *_SIZED, c_void_p]),
        "deal_rows": (None, [*_SIZED, c_int64, *_SIZED, *_SIZED]),
        "rank_codes": (c_bool, [*_SIZED, c_int, c_void_p, c_int64, *_SIZED, c_void_p]),
        "mix_bits": (c_bool, [*_SIZED, *_SIZED, c_void_p]),
        "products": (None, [*_SIZED, *_SIZED, c_int64, c_void_p]),
    }
)


class Spread(NamedTuple):
    """The extremes of some values, and two sums of their signed distances from an origin.

    `first` is the sum of the distances, and `second` is the sum of their squares.
    """

    low: float
    high: float
    first: float
    second: float


def sum_and_extremes(values: Array, origin: float) -> Spread:
    """Return the spread of one or more values. A NaN among them makes all four numbers NaN."""
    if _C is not None:
        numbers, kind = _of_known_kind(values)
        found = _C.sum_and_extremes(*_sized(numbers), kind, 0, origin)
        if not math.isnan(found.first):  # C's comparisons lose a NaN.
            return Spread(found.low, found.high, found.first, found.second)
    # No `dot`: BLAS sums in an order that depends on its thread count and on the processor.
    with np.errstate(all="ignore"):  # Whoever reads the sums checks the values' range first.
        apart = np.subtract(values, origin, dtype=np.float64)
        sums = _pairwise_sum(apart), _pairwise_sum(np.square(apart, out=apart))
    return Spread(*map(float, (values.min(), values.max(), *sums)))


def bound_and_scale(
    values: Array, low: float, high: float, center: float, scale: float, into: Array
) -> None:
    """Fill floats with `(x - center) / scale`, where `x` is each value held within the bounds."""
    if _C is not None and into.shape == values.shape and into.flags.carray:
        (numbers, kind), result = _of_known_kind(values), _KINDS.index(into.dtype, 0, 2)
        terms = low, high, center, scale
        _C.bound_and_scale(*_sized(numbers), kind, *terms, into.ctypes.data, result)
        return
    for start in range(0, len(values), _TILE_CELLS):
        given = values[start : start + _TILE_CELLS]
        if low > -math.inf or high < math.inf:  # `clip` may change the sign of a zero.
            given = _floats(given)
            given = np.where(given < low, low, np.where(high < given, high, given))
        centred = np.subtract(given, center, dtype=np.float64)
        np.divide(centred, scale, out=into[start : start + _TILE_CELLS], dtype=np.float64)


def sum_rows(matrix: Array, origins: Array) -> Array:
    """Return the four fields of each row's `Spread`, as four arrays.

    A row with a NaN has NaN for its sums, and its extremes then mean nothing.
    """
    if _C is None:
        with np.errstate(all="ignore"):
            apart = np.subtract(matrix, origins[:, None], dtype=np.float64, order="C")
            sums = _pairwise_sum(apart), _pairwise_sum(np.square(apart, out=apart))
        return np.array([matrix.min(axis=1), matrix.max(axis=1), *sums])
    (numbers, kind), found = _of_known_kind(matrix), np.empty((len(matrix), 4))
    origins = _floats(origins).reshape(len(matrix))
    _C.sum_rows(numbers.ctypes.data, *numbers.shape, kind, origins.ctypes.data, found.ctypes.data)
    return found.T


def measure_slots(values: Array, slots: Array, size: int) -> tuple[Array, Array, Array, Array]:
    """Return each slot's count, sum, least and greatest of finite values. C saves 55%."""
    if _C is None:
        lows, highs = np.full(size, np.inf), np.full(size, -np.inf)
        np.minimum.at(lows, slots, values)
        np.maximum.at(highs, slots, values)
        sums = np.bincount(slots, values, size).astype(np.float64)  # No values give integers.
        return np.bincount(slots, minlength=size), sums, lows, highs
    values, slots = _floats(values), _places(slots, len(values))
    found = np.full((size, 4), [0, 0, np.inf, -np.inf])
    _check(_C.measure_slots(*_sized(values), slots.ctypes.data, found.ctypes.data, size))
    return found[:, 0].astype(np.int64), found[:, 1].copy(), found[:, 2].copy(), found[:, 3].copy()


def sum_slots(values: Array, slots: Array, origins: Array) -> Array:
    """Return each slot's sums of its values' distances from its origin, and of their squares.

    C's one pass saves 70%.
    """
    if _C is None:
        apart = values - origins.take(slots)
        return np.array([np.bincount(slots, x, len(origins)) for x in (apart, apart * apart)])
    values, slots, origins = _floats(values), _places(slots, len(values)), _floats(origins)
    sums = np.zeros((len(origins), 2))
    _check(_C.sum_slots(*_sized(values), slots.ctypes.data, *_sized(origins), sums.ctypes.data))
    return sums.T


def count_levels(values: Array) -> Array:
    """Count integers of one or two bytes, which have the shape (outer, slots, inner).

    The result has a row for each slot, and a column for each value, read as unsigned.
    """
    size, (outer, slots, inner) = values.itemsize, values.shape
    values, levels = np.ascontiguousarray(values).view({1: "u1", 2: "u2"}[size]), 1 << 8 * size
    if _C is None:
        codes = values + levels * np.arange(slots)[:, None]
        return np.bincount(codes.ravel(), minlength=slots * levels).reshape(slots, levels)
    tables = 4 if size == 1 and inner >= levels else 1
    counts = np.zeros((slots, tables, levels), np.int64)
    _C.count_levels(values.ctypes.data, size, outer, slots, inner, tables, counts.ctypes.data)
    return np.asarray(counts.sum(axis=1))


def sift(values: Array, low: float, high: float) -> tuple[int, Array]:
    """Count the finite values below `low`, and return those from there to `high`, in order."""
    if _C is None:
        floats = _floats(values)
        reached = floats >= low
        below = len(floats) - int(np.count_nonzero(reached))
        reached &= floats <= high
        return below, floats.compress(reached)
    (numbers, kind), inside = _of_known_kind(values), np.empty(len(values))
    found = _C.sift(*_sized(numbers), kind, low, high, inside.ctypes.data)
    return found.below, inside[: found.inside].copy()


def rank_codes(codes: Array, major: Array | None, width: int, size: int) -> tuple[Array, Array]:
    """Return the distinct values of `major * width + codes`, and each one's place among them.

    They lie from 0 to `size`, so they can index a table, which saves 94% of the time of a search.
    C saves half of the rest.
    """
    ranks = np.zeros(size, np.uint32)
    if _C is None:
        numbers = codes if major is None else major * width + codes
        ranks[numbers] = 1
        used = np.flatnonzero(ranks)
        ranks[used] = np.arange(len(used))
        return used, ranks.take(numbers).astype(np.int64)
    codes = np.ascontiguousarray(codes, np.int32 if codes.dtype == np.int32 else np.int64)
    major = None if major is None else _places(major, len(codes))
    terms = _KINDS.index(codes.dtype), _address(major), width
    places = np.empty(len(codes), np.int64)
    _check(_C.rank_codes(*_sized(codes), *terms, *_sized(ranks), places.ctypes.data))
    return np.flatnonzero(ranks), places


def mix_bits(hashes: Array, bits: Array, places: Array | None = None) -> None:
    """Add 64 bits to each hash, by one step of SplitMix64: Steele, Lea and Flood (2014).

    With `places`, each hash takes the bits at its place. C saves 85%.
    """
    if _C is None or hashes.dtype != np.uint64 or not hashes.flags.carray:
        hashes += (bits if places is None else bits.take(places)) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            hashes ^= hashes >> np.uint64(shift)
            hashes *= np.uint64(factor)
        hashes ^= hashes >> np.uint64(31)
        return
    bits = np.ascontiguousarray(bits, np.uint64)
    places = None if places is None else _places(places, len(hashes))
    _check(_C.mix_bits(*_sized(hashes), *_sized(bits), _address(places)))


def deal(values: Array, slots: Array, offsets: Array) -> Array:
    """Sort floats stably by slot, in one pass. `offsets` says where each slot is to start."""
    values, slots = _floats(values), _places(slots, len(values))
    dealt, filled = np.empty(len(values)), offsets[:-1].astype(np.int64)
    if _C is not None:
        _check(_C.deal(*_sized(values), slots.ctypes.data, *_sized(filled), dealt.ctypes.data))
        return dealt
    packed = np.uint32 if len(filled) <= 1 << (32 - _CHUNK_BITS) else np.int64
    for start in range(0, len(values), 1 << _CHUNK_BITS):  # So that random reads stay in the cache.
        chunk = slice(start, start + (1 << _CHUNK_BITS))
        sizes = np.bincount(slots[chunk], minlength=len(filled))
        order: Array = slots[chunk].astype(packed)
        order <<= _CHUNK_BITS
        order |= np.arange(len(order), dtype=packed)
        order.sort()
        order &= (1 << _CHUNK_BITS) - 1
        dealt[ranges(filled, sizes)] = values[chunk].take(order)
        filled += sizes
    return dealt


def copy_runs(source: Array, starts: Array, into: Array, places: Array, sizes: Array) -> None:
    """Copy runs of floats. Run `i` has `sizes[i]`, and goes from `starts[i]` to `places[i]`."""
    if _C is None or into.dtype != np.float64 or not into.flags.carray:
        into[ranges(places, sizes)] = source.take(ranges(starts, sizes))
        return
    source = _floats(source)
    starts, places, sizes = (_places(each, len(sizes)) for each in (starts, places, sizes))
    ends = *_sized(source), starts.ctypes.data, *_sized(into), places.ctypes.data
    _check(_C.copy_runs(*ends, *_sized(sizes)))


def take_rows(matrix: Array, places: Array) -> Array:
    """Return a copy of these rows of a matrix. C takes half of NumPy's time for random rows."""
    if _C is None or not matrix.flags.c_contiguous or not matrix.size:
        return matrix.take(places, axis=0)
    places = _places(places, len(places))
    taken = np.empty((len(places), matrix.shape[1]), matrix.dtype)
    source = matrix.ctypes.data, len(matrix), matrix[0].nbytes
    _check(_C.take_rows(*source, *_sized(places), taken.ctypes.data))
    return taken


def stack_columns(columns: Sequence[Array], rows: int, dtype: np.dtype) -> Array:
    """Return the matrix of these columns, stored row by row."""
    matrix = np.empty((rows, len(columns)), dtype)
    step = max(_TILE_CELLS // max(len(columns), 1), 1024)
    for start in range(0, rows, step):
        tile = matrix[start : start + step]
        for place, column in enumerate(columns):
            tile[:, place] = column[start : start + step]
    return matrix


def deal_rows(columns: Sequence[Array], piles: Array, dtype: np.dtype) -> Array:
    """Return the float matrix of these columns, with its rows sorted stably by their piles.

    `piles` has a byte for each row. On ten columns, C's one pass takes 40% of the time of stacking
    and then gathering, and saves a fifth of the user time of a shuffled epoch.
    """
    piles = np.ascontiguousarray(piles, np.uint8)
    if _C is None:
        return stack_columns(columns, len(piles), dtype).take(piles.argsort(kind="stable"), axis=0)
    dealt = np.empty((len(piles), len(columns)), dtype)
    for first in range(0, len(columns), _COLUMNS_A_PASS):
        some = columns[first : first + _COLUMNS_A_PASS]
        some = [np.ascontiguousarray(column, dtype).reshape(len(piles)) for column in some]
        addresses = np.array([column.ctypes.data for column in some], np.uintp)
        into = dealt[:, first:].ctypes.data, len(columns) * dealt.itemsize
        _C.deal_rows(*_sized(addresses), dealt.itemsize, *_sized(piles), *into)
    return dealt


def products(left: Array, right: Array) -> Array:
    """Return `left.T @ right`, with the terms of each sum added from first to last.

    BLAS would add them in an order that depends on its threads and on the shapes. On 768 columns,
    C takes a third of the time of `einsum`.
    """
    if _C is None:
        totals = np.full((left.shape[1], right.shape[1]), -0.0)
        term = np.empty_like(totals)
        for first, second in zip(left[:, :, None], right, strict=True):
            totals += np.multiply(first, second, out=term)
        return totals
    lefts = _panels(left)
    rights = lefts if right is left else _panels(right)  # C then does half of the work.
    totals = np.empty((len(lefts) * _LANES, len(rights) * _LANES))
    sides = lefts.ctypes.data, len(lefts), rights.ctypes.data, len(rights)
    _C.products(*sides, len(left), totals.ctypes.data)
    return totals[: left.shape[1], : right.shape[1]]


def _pairwise_sum(values: Array) -> Array:
    """Sum along the last axis in the order of numbers.c, in any version of NumPy."""
    if (count := values.shape[-1]) <= _UNCUT_SUM:
        return np.asarray(values.sum(axis=-1))
    half = count // 2 // _LANES * _LANES
    return np.asarray(_pairwise_sum(values[..., :half]) + _pairwise_sum(values[..., half:]))


def _panels(matrix: Array) -> Array:
    """Return a matrix's columns in groups of `_LANES`, each stored row by row. Zeros pad them."""
    whole, rest = divmod(matrix.shape[1], _LANES)
    panels = np.zeros((whole + bool(rest), len(matrix), _LANES))
    panels[:whole] = matrix[:, : whole * _LANES].reshape(len(matrix), whole, _LANES).swapaxes(0, 1)
    panels[whole:, :, :rest] = matrix[:, whole * _LANES :]
    return panels


def _floats(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float64)


def _of_known_kind(values: Array) -> tuple[Array, int]:
    numbers = np.ascontiguousarray(values) if values.dtype in _KINDS else _floats(values)
    return numbers, _KINDS.index(numbers.dtype)


def _places(places: Array, count: int) -> Array:
    return np.ascontiguousarray(places, np.int64).reshape(count)


def _sized(array: Array) -> tuple[int, int]:
    """Return an array's address and length. The caller must keep the array alive."""
    return array.ctypes.data, array.size


def _address(array: Array | None) -> int | None:
    return None if array is None else array.ctypes.data


def _check(is_within_bounds: bool) -> None:
    if not is_within_bounds:
        raise IndexError("A position lies outside its array.")
