"""The innermost loops over texts, in C where the install could compile it, and otherwise in Polars.

C reads texts in place, as Polars holds them.
"""

from collections.abc import Iterator
from ctypes import Structure, byref, c_bool, c_int64, c_void_p
from typing import Self

import numpy as np
import polars as pl

from streamscale.base import compiled
from streamscale.base.arrays import Array

_SHORT_CHUNK = 1 << 12  # Below this, joining chunks costs less than a call for each.
_FEWEST_CELLS = 1 << 12  # A table starts small, to stay in the processor's cache.
_MANY_CELLS = 1 << 22  # Up to here a table is at most a quarter full, and beyond it half.

_C = compiled.load(
    {
        "fill_cells": (None, [c_void_p]),
        "number_texts": (c_int64, [c_void_p, c_int64, c_void_p, c_bool, c_int64, c_void_p]),
        "order_texts": (None, [c_void_p] * 2),
        "murmur_texts": (None, [c_void_p] * 2),
    }
)


class TextTable(Structure):
    """A hash table that numbers the distinct texts of a column as they first come.

    Once it is made, any number of threads may `find` texts in it. That takes 40% of the time
    of the same search in NumPy. The fields are addresses, whose memory the private attributes hold.
    """

    _fields_ = [
        *((name, c_void_p) for name in ("words", "firsts", "cells")),
        *((name, c_int64) for name in ("size", "count", "rows")),
    ]

    @classmethod
    def of(cls, texts: pl.Series, *, distinct: int = 0) -> tuple[Self, Array] | None:
        """Return the table and each row's number, which is -1 for null. Without C, return None.

        If it is known how many texts are `distinct`, the table need not grow.
        """
        if _C is None:
            return None
        table, numbers = cls(), np.empty(len(texts), np.int64)
        # The system gives memory only to the part of these that is used.
        table._words, table._firsts = np.empty((len(texts), 2), "u8"), np.empty(len(texts), "u4")
        table.words, table.firsts = table._words.ctypes.data, table._firsts.ctypes.data
        table._held, most = list(_chunks(texts)), table._make_room(distinct)
        for chunk in table._held:
            row, into = 0, numbers[table.rows :].ctypes.data
            while (
                row := _C.number_texts(byref(chunk), row, byref(table), True, most, into)
            ) < chunk.rows:
                most = table._make_room(3 * table.count // 2)
            table.rows += chunk.rows
        return table, numbers

    @property
    def first_rows(self) -> Array:
        """The row in which each text came first."""
        return np.asarray(self._firsts[: self.count])

    def find(self, texts: pl.Series) -> Array:
        """Return the number of each text, or -1 if it is null or unknown."""
        assert _C is not None
        numbers, start = np.empty(len(texts), np.int64), 0
        for chunk in _chunks(texts):
            _C.number_texts(byref(chunk), 0, byref(self), False, 0, numbers[start:].ctypes.data)
            start += chunk.rows
        return numbers

    def _make_room(self, count: int) -> int:
        """Make cells for over `count` texts, and return how many they may hold."""
        assert _C is not None
        size = _FEWEST_CELLS
        while (most := size // (4 if size < _MANY_CELLS else 2)) <= count:
            size *= 4 if size < _MANY_CELLS else 2
        self._cells = np.zeros(size, np.uint32)
        self.cells, self.size = self._cells.ctypes.data, size
        _C.fill_cells(byref(self))
        return most


def number_texts(texts: pl.Series) -> tuple[Array, Array]:
    """Number the distinct texts as they first come. Return those rows, and each row's number.

    A null is no text, and gets -1.
    """
    if made := TextTable.of(texts):
        return made[0].first_rows, made[1]
    texts = texts.alias("value")
    firsts = (texts.is_first_distinct() & texts.is_not_null()).arg_true()
    codes = texts.cast(pl.Enum(texts[firsts])).to_physical().cast(pl.Int64)
    return firsts.to_numpy(), codes.fill_null(-1).to_numpy(writable=True)


def order_texts(texts: pl.Series) -> Array:
    """Return the rows of distinct texts in the order of their bytes."""
    if _C is None or texts.has_nulls():
        return texts.alias("value").arg_sort().to_numpy()
    room = np.empty((len(texts) * 3 // 2, 2), np.uint64)
    _C.order_texts(byref(_Chunk(texts.rechunk())), room.ctypes.data)
    return room[: len(texts), 1].astype(np.uint32)


def murmur_texts(texts: pl.Series) -> Array | None:
    """Return the MurmurHash3 of texts or bytes, which is 0 for null. Without C, return None."""
    if _C is None:
        return None
    hashes, start = np.empty(len(texts), np.int32), 0
    for chunk in _chunks(texts):
        _C.murmur_texts(byref(chunk), hashes[start:].ctypes.data)
        start += chunk.rows
    return hashes


class _Chunk(Structure):
    """One chunk of texts, as C takes it. This keeps their memory alive."""

    _fields_ = [
        *((name, c_void_p) for name in ("views", "buffers", "present")),
        *((name, c_int64) for name in ("first", "rows")),
    ]

    def __init__(self, texts: pl.Series) -> None:
        array = texts.alias("value").to_arrow(compat_level=pl.CompatLevel.newest())
        if str(array.type) not in ("string_view", "binary_view"):
            raise TypeError(f"Expected views of texts, not {array.type}.")
        present, views, *buffers = self._held = array.buffers()
        self._addresses = np.array([x.address if x else 0 for x in buffers], np.uintp)
        super().__init__(
            views.address + 16 * array.offset if len(array) else 0,
            self._addresses.ctypes.data,
            present.address if array.null_count else None,
            array.offset,
            len(array),
        )


def _chunks(texts: pl.Series) -> Iterator[_Chunk]:
    are_short = len(texts) < _SHORT_CHUNK * texts.n_chunks()
    return map(_Chunk, [texts.rechunk()] if are_short else texts.get_chunks())
