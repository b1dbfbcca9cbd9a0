"""The forms of a column between kernels: a Polars series, a NumPy array, or coded text."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, is_sequence

_NUMPY_TYPES = {
    pl.Int8: "i1",
    pl.Int16: "i2",
    pl.Int32: "i4",
    pl.Int64: "i8",
    pl.UInt8: "u1",
    pl.UInt16: "u2",
    pl.UInt32: "u4",
    pl.UInt64: "u8",
    pl.Float32: "f4",
    pl.Float64: "f8",
}
_FROM_ARROW = {pa.from_numpy_dtype(np.dtype(code)): code for code in _NUMPY_TYPES.values()}
_TO_ARROW = {np.dtype(code): dtype for dtype, code in _FROM_ARROW.items()}
_FEW_ROWS = 2048
_MANY_WORDS = 1 << 18


class Numbers(NamedTuple):
    """A column as a NumPy array. Where `nulls` is true, `values` may hold anything.

    With `elements`, the values are the elements of a column of lists.
    """

    values: Array
    nulls: Array | None = None
    elements: Elements | None = None

    @property
    def floats(self) -> Array:
        return self.values.astype(np.float64, copy=False)

    @property
    def missing(self) -> Array:
        is_nan = np.isnan(self.values)
        return is_nan if self.nulls is None else is_nan | self.nulls

    def holding(self, values: Array) -> "Numbers":
        return Numbers(values, self.nulls, self.elements)


class Coded(NamedTuple):
    """Dictionary-encoded text, which lets a kernel look up each word once and not each row.

    That makes `Ordinal` 6 times as fast on a few short words. The place of a null is -1.
    """

    words: pa.Array
    places: Array
    has_nulls: bool

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> "Coded":
        words, places, start = [chunk.dictionary for chunk in column.chunks], [], 0
        for chunk in column.chunks:
            codes, nulls, _ = from_arrow([chunk.indices])
            codes = codes.astype(np.int64) + start if start or codes.dtype == np.uint64 else codes
            places.append(codes if nulls is None else np.where(nulls, np.int64(-1), codes))
            start += len(chunk.dictionary)
        joined = words[0] if len(words) == 1 else pa.concat_arrays(words)
        return cls(joined, _joined(places), column.null_count > 0)


Value: TypeAlias = Numbers | Coded | pl.Series


def is_plain_number(dtype: pa.DataType) -> bool:
    return dtype in _FROM_ARROW


def is_coded_text(column: pa.ChunkedArray) -> bool:
    """Return whether a column is dictionary-encoded text with few enough words to gain."""
    return (
        pa.types.is_dictionary(column.type)
        and column.type.value_type in (pa.string(), pa.large_string())
        and len(column) > 0
        and sum(len(chunk.dictionary) for chunk in column.chunks) < max(len(column), _MANY_WORDS)
    )


def as_numbers(value: Value) -> Numbers:
    if isinstance(value, Numbers):
        return value
    value = as_series(value)
    if type(dtype := value.dtype) in _NUMPY_TYPES:
        if not value.has_nulls():
            return Numbers(value.to_numpy())
        return from_arrow([chunk.to_arrow() for chunk in value.get_chunks()])
    if is_sequence(dtype):
        elements = Elements(value)
        return as_numbers(elements.values)._replace(elements=elements)
    return as_numbers(value.cast(pl.Float64))


def from_arrow(chunks: Sequence[pa.Array]) -> Numbers:
    """Return the numbers in one or more Arrow chunks. A single chunk is not copied."""
    if len(chunks) == 1 and len(only := chunks[0]) and not only.null_count:  # The usual case.
        start, dtype = only.offset, _FROM_ARROW[only.type]
        return Numbers(np.frombuffer(only.buffers()[1], dtype, start + len(only))[start:])
    values, nulls, has_nulls = [], [], any(chunk.null_count for chunk in chunks)
    for chunk in chunks:
        validity, data = chunk.buffers()
        start, stop = (chunk.offset, chunk.offset + len(chunk)) if len(chunk) else (0, 0)
        values.append(np.frombuffer(data or b"", _FROM_ARROW[chunk.type], stop)[start:])
        if chunk.null_count:
            bits = ~np.frombuffer(validity, np.uint8, -(-stop // 8))[start // 8 :]
            flags = np.unpackbits(bits, count=start % 8 + len(chunk), bitorder="little")
            nulls.append(flags[start % 8 :].view(bool))
        elif has_nulls:
            nulls.append(np.zeros(len(chunk), bool))
    return Numbers(_joined(values), _joined(nulls) if has_nulls else None)


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def as_arrow(value: Value) -> pa.Array:
    if not isinstance(value, Numbers) or value.elements is not None:
        return as_series(value).to_arrow(compat_level=pl.CompatLevel.oldest())
    values, nulls = np.ascontiguousarray(value.values), value.nulls
    validity = None if nulls is None else pa.py_buffer(~np.packbits(nulls, bitorder="little"))
    buffers = [validity, pa.py_buffer(values)]
    return pa.Array.from_buffers(_TO_ARROW[values.dtype], len(values), buffers)


def as_series(value: Value) -> pl.Series:
    if isinstance(value, Coded):
        if len(value.words) > len(value.places):  # Converting all the words would take far longer.
            nulls = value.places < 0 if value.has_nulls else None
            return pl.Series("value", value.words.take(as_arrow(Numbers(value.places, nulls))))
        words = pl.Series("value", value.words).extend_constant(None, 1)
        return words.gather(value.places.astype(np.int64))
    if not isinstance(value, Numbers):
        return value
    if value.elements is not None:
        return value.elements.rebuild(as_series(value._replace(elements=None)))
    return pl.Series(value.values if value.nulls is None else as_arrow(value))


def all_as_series(values: Sequence[Value], rows: int) -> list[pl.Series]:
    """Return each value as a series.

    Making a series costs more than scaling a few rows, so short ones are sliced from one long one.
    Without that, 32 rows of 20 columns take 27% longer.
    """
    if rows > _FEW_ROWS:
        return list(map(as_series, values))
    alike: dict[object, list[Numbers]] = {}
    kinds: list[object] = []
    for value in values:
        if isinstance(value, Numbers) and value.elements is None:
            kinds.append(kind := (value.values.dtype, value.nulls is None))
            alike.setdefault(kind, []).append(value)
        else:
            kinds.append(None)
    cut = {kind: iter(_cut_from_one(group, rows)) for kind, group in alike.items()}
    return [
        as_series(value) if kind is None else next(cut[kind])
        for value, kind in zip(values, kinds, strict=True)
    ]


def _cut_from_one(columns: list[Numbers], rows: int) -> list[pl.Series]:
    values, nulls, _ = zip(*columns, strict=True)
    flags = None if nulls[0] is None else np.concatenate(nulls)
    whole = as_series(Numbers(np.concatenate(values), flags))
    return [whole.slice(number * rows, rows) for number in range(len(columns))]


def any_null(columns: Sequence[Numbers]) -> Array | None:
    masks = [column.nulls for column in columns if column.nulls is not None]
    return np.logical_or.reduce(masks) if masks else None
