"""The kernels that look something up for each row. Each builds its index on first use."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale import graph as op
from streamscale.backends.eager.arithmetic import function_of
from streamscale.backends.eager.values import Coded, Numbers, Value, as_numbers, as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, is_sequence, lists_of
from streamscale.base.keys import KeyIndex, RowIndex
from streamscale.errors import DataError
from streamscale.graph.signatures import group_keys

# The classes of one target have a table each, with the same keys, so they share an index. It keeps
# its frame alive, so the frame's id is not used again.
_INDEXES: WeakValueDictionary[int, "_SharedIndex"] = WeakValueDictionary()


class Unknown(NamedTuple):
    """A column that met categories or, with `keys`, groups that the fit never saw."""

    column: str
    keys: tuple[str, ...] = ()


UnknownLog = Counter[Unknown]


class _LatestWords(threading.local):
    """A thread's cache of the last dictionary's places in an index, with null's place last.

    The batches of a row group share a dictionary, which grows if later values are not encoded.
    """

    words: pa.Array | None = None
    places = np.empty(0, np.int32)

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def find(self, words: pa.Array, index: KeyIndex) -> Array:
        known = len(self.words) if self.words and words[: len(self.words)].equals(self.words) else 0
        if not known or known < len(words):
            found = index.find(pl.Series(words[known:]).extend_constant(None, 1))
            self.words, self.places = words, np.append(self.places[:known], found.astype(np.int32))
        return self.places


class CategoryCoder:
    """The kernel of `Lookup`. Its table ends with the missing and the unknown code."""

    def __init__(self, column: str, lookup: op.Lookup) -> None:
        self.column, self.lookup, self._latest = column, lookup, _LatestWords()

    @cached_property
    def _table(self) -> tuple[KeyIndex, Array]:
        known, codes = self.lookup.table()
        others = np.array([self.lookup.code_when_missing or 0, self.lookup.unknown_code or 0])
        return KeyIndex(known.extend_constant(None, 1)), np.append(codes, others).astype(np.int32)

    def __call__(self, value: Value, *, log: UnknownLog | None = None) -> Numbers:
        (index, codes), lookup, elements = self._table, self.lookup, None
        if isinstance(value, Coded):
            places = self._latest.find(value.words, index)
            is_short = len(places) < len(value.places) and not value.has_nulls
            if is_short and ((places[:-1] >= 0) & (places[:-1] < len(codes) - 2)).all():
                return Numbers(codes.take(places).take(value.places))
            places = places.take(value.places)
        else:
            if is_sequence((value := as_series(value)).dtype):
                elements = Elements(value)
                value = elements.values
            places = index.find(value)
        unknown, missing = places < 0, places == len(codes) - 2
        if lookup.missing_is_unknown:
            unknown |= missing
        if count := np.count_nonzero(unknown):
            if lookup.strict:
                raise unknown_category(self.column, as_series(value)[int(unknown.argmax())])
            if log is not None and not lookup.forgets_rare:
                log[Unknown(self.column)] += int(count)
        nulls = missing if lookup.code_when_missing is None and missing.any() else None
        if lookup.unknown_code is None and count:
            nulls = unknown if nulls is None else nulls | unknown
        return Numbers(codes.take(places), nulls, elements)


def decode(lookup: op.Lookup, value: Value) -> pl.Series:
    """Return the category of each code, or null if it has none."""
    codes = as_numbers(value)
    places = np.rint(codes.floats) - lookup.start
    unknown = codes.missing | (places < 0) | (places >= len(lookup.categories))
    held = np.where(unknown, 0, places).astype(np.int64)
    found = lookup.categories.gather(as_series(Numbers(held, unknown)))
    return found if codes.elements is None else codes.elements.rebuild(found)


def hot_code(indicators: op.Indicators, *values: Value) -> Numbers:
    """Return the code whose column is largest or, if none is positive, the dropped code or null."""
    rows = len(as_numbers(values[0]).values)
    dropped = indicators.names.index(None) if None in indicators.names else None
    codes, largest = np.full(rows, dropped or 0, np.int32), np.zeros(rows)
    for (code, _), column in zip(indicators.named(), map(as_numbers, values), strict=True):
        wins = (column.values > largest) & ~column.missing
        codes[wins], largest[wins] = code, column.values[wins]
    return Numbers(codes, largest == 0 if dropped is None else None)


class MultiHot:
    """The kernel of `Indicators` on lists. Codes with no column go to a last row, which is cut."""

    def __init__(self, indicators: op.Indicators) -> None:
        codes = [code for code, _ in indicators.named()]
        self.width, self.places = len(codes), np.full(len(indicators.names) + 1, -1)
        self.places[codes] = np.arange(len(codes))

    def __call__(self, value: Value) -> list[Value]:
        codes, nulls, elements = as_numbers(value)
        assert elements is not None
        is_stray = (codes < 0) | (codes >= len(self.places)) | (False if nulls is None else nulls)
        flags = np.zeros((self.width + 1, len(elements.lengths)), np.uint8)
        flags[self.places[np.where(is_stray, -1, codes)], elements.rows()] = 1
        return list(map(Numbers, flags[:-1]))


def hot_codes(indicators: op.Indicators, *values: Value) -> pl.Series:
    """Return a list for each row, of the codes whose columns are nearer to 1 than to 0."""
    is_hot = np.stack([(x.values > 0.5) & ~x.missing for x in map(as_numbers, values)], axis=1)
    codes = np.array([code for code, _ in indicators.named()], np.int32)
    return lists_of(pl.Series(codes[is_hot.nonzero()[1]]), is_hot.sum(axis=1))


class _SharedIndex(RowIndex):
    def __init__(self, keys: pl.DataFrame) -> None:
        super().__init__(keys)
        self.frame = keys


def shared_index(keys: pl.DataFrame) -> RowIndex:
    """Return one index for all the operations that hold this very frame."""
    return _INDEXES.get(id(keys)) or _INDEXES.setdefault(id(keys), _SharedIndex(keys))


class Mapper:
    """The kernel of `Map`. An unknown key is found at -1, where the default is kept."""

    def __init__(self, operation: op.Map) -> None:
        self.operation = operation

    @cached_property
    def _table(self) -> tuple[RowIndex, Array]:
        table = self.operation
        return shared_index(table.keys), np.append(table.values, table.default or 0.0)

    def __call__(self, *keys: Value) -> Numbers:
        index, values = self._table
        slots = index.find(list(map(as_series, keys)))
        return Numbers(values.take(slots), slots < 0 if self.operation.default is None else None)


class ByGroup:
    """A kernel whose parameters depend on the row's group. `column` names it in the log."""

    def __init__(self, column: str, keys: pl.DataFrame | None) -> None:
        self.column, self.keys = column, keys

    @cached_property
    def _index(self) -> RowIndex:
        assert self.keys is not None
        return RowIndex(self.keys)

    def slots(self, keys: Sequence[Value], log: UnknownLog | None) -> Array:
        """Return each row's group. An unknown key gives -1, where the overall parameters are."""
        assert self.keys is not None
        slots = self._index.find(list(map(as_series, keys)))
        if log is not None:
            log[Unknown(self.column, tuple(self.keys.columns))] += int((slots < 0).sum())
        return slots


class GroupFiller(ByGroup):
    def __init__(self, column: str, fill: op.Fill, kernel: Callable[..., list[Value]]) -> None:
        super().__init__(column, group_keys(fill))
        self.fills, self.kernel = fill.fills(), kernel

    def __call__(self, value: Value, *keys: Value, log: UnknownLog | None = None) -> list[Value]:
        return self.kernel(self.fills.gather(self.slots(keys, log)), value)


class GroupClamper(ByGroup):
    def __init__(self, column: str, clamp: op.Clamp) -> None:
        super().__init__(column, group_keys(clamp))
        self.lowers, self.uppers = np.ascontiguousarray(clamp.bounds())
        self.clamp = function_of(clamp, 3)

    def __call__(self, value: Value, *keys: Value, log: UnknownLog | None = None) -> Numbers:
        numbers, slots = as_numbers(value), self.slots(keys, log)
        lowers, uppers = self.lowers.take(slots), self.uppers.take(slots)
        return numbers.holding(self.clamp(numbers.floats, lowers, uppers))


class KeyedScaler(ByGroup):
    """The kernel of an `Affine` with parameters by group."""

    def __init__(self, column: str, affine: op.Affine, *, inverse: bool) -> None:
        assert affine.keyed is not None
        super().__init__(column, affine.keyed.keys)
        self.inverse = inverse
        self.centers = np.append(affine.keyed.centers, affine.center)
        self.scales = np.append(affine.keyed.scales, affine.scale)

    def __call__(self, value: Value, *keys: Value, log: UnknownLog | None = None) -> Numbers:
        numbers, slots = as_numbers(value), self.slots(keys, log)
        x, centers, scales = numbers.floats, self.centers.take(slots), self.scales.take(slots)
        return numbers.holding(x * scales + centers if self.inverse else (x - centers) / scales)


def unknown_category(column: str, value: object) -> DataError:
    return DataError(
        f"Column {column!r} holds {value!r}, which the fit never saw. Update the scaler, or fit "
        "with unknown='ignore' or unknown='infrequent'."
    )
