"""Putting a shredded variant together again, in Parquet's variant encoding.

Spark moves a variant's common fields into typed columns, and chooses them anew for each file. Two
such layouts cannot be merged as structs are, so a lake that has several is read with none.
"""

from itertools import accumulate

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.base.arrays import Array
from streamscale.io.spark.types import VARIANT, is_variant, unshredded_type

_BYTES = pa.large_binary()
_NULL, _TRUE, _FALSE, _BINARY, _TEXT = (bytes([code << 2]) for code in (0, 1, 2, 15, 16))
_OBJECT, _ARRAY = b"\x7e", b"\x1f"  # Their counts, ids and offsets take four bytes.
_CODES = {
    pa.int8(): 3,
    pa.int16(): 4,
    pa.int32(): 5,
    pa.int64(): 6,
    pa.float64(): 7,
    pa.date32(): 11,
    pa.timestamp("us", "UTC"): 12,
    pa.timestamp("us"): 13,
    pa.float32(): 14,
    pa.time64("us"): 17,
    pa.timestamp("ns", "UTC"): 18,
    pa.timestamp("ns"): 19,
    pa.binary(16): 20,
}


def unshredded(array: pa.Array) -> pa.Array:
    """Return the array with its variants, at any depth of structs, as values and metadata."""
    if (dtype := unshredded_type(array.type)) == array.type:
        return array
    if not is_variant(array.type):
        inner = [unshredded(array.field(n)) for n in range(dtype.num_fields)]
        return pa.StructArray.from_arrays(inner, fields=list(dtype), mask=array.is_null())
    metadata = _parts(array)["metadata"].cast(_BYTES).fill_null(b"\x01\0\0")
    distinct = metadata.dictionary_encode()
    sets = distinct.indices.to_numpy().astype(np.int64)
    values = _encoded(array, sets, _keys(distinct.dictionary)).fill_null(_NULL)
    parts = [values.cast(pa.binary()), metadata.cast(pa.binary())]
    return pa.StructArray.from_arrays(parts, fields=list(VARIANT), mask=array.is_null())


class _Buffer:
    """The bytes of all rows, in which row n runs from `starts[n]` to `ends[n]`."""

    def __init__(self, rows: pa.Array) -> None:
        _, bounds, data = rows.buffers()
        bounds = np.frombuffer(bounds, np.int64)[rows.offset :][: len(rows) + 1]
        self.starts, self.ends, self._data = bounds[:-1], bounds[1:], np.frombuffer(data, np.uint8)

    def numbers(self, at: Array, widths: Array | int = 1) -> Array:
        """Read unsigned little-endian integers of up to four bytes."""
        places = np.arange(4)
        found = self._data.take(at[:, None] + places, mode="clip").astype(np.int64)
        return np.asarray(((found << 8 * places) * (places < np.c_[widths])).sum(axis=1))

    def slices(self, starts: Array, ends: Array) -> pa.Array:
        """Return ranges of the bytes, which must be in order and must not overlap."""
        bounds = np.append(0, np.column_stack([starts, ends]))
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self._data)]
        with_gaps = pa.Array.from_buffers(_BYTES, len(bounds) - 1, buffers)
        with_gaps.validate(full=True)
        return with_gaps.take(np.arange(1, len(with_gaps), 2))


def _keys(metadata: pa.Array) -> pl.DataFrame:
    """Return the `id` and `name` of each key in each `set` of them."""
    buffer = _Buffer(metadata)
    width = (buffer.numbers(buffer.starts) >> 6) + 1
    counts = buffer.numbers(buffer.starts + 1, width)
    sets, ids = _spread(counts, buffer)
    offsets, width = (buffer.starts + 1 + width)[sets], width[sets]
    text = offsets + (counts[sets] + 1) * width
    starts, ends = (text + buffer.numbers(offsets + n * width, width) for n in (ids, ids + 1))
    return pl.DataFrame({"set": sets, "id": ids, "name": pl.Series(buffer.slices(starts, ends))})


def _encoded(group: pa.Array, sets: Array, keys: pl.DataFrame) -> pa.Array:
    """Encode a shredded group, with null where it is empty. `sets` gives each row's set of keys."""
    parts = _parts(group)
    rest = parts.get("value", pa.nulls(len(group))).cast(_BYTES)
    if (typed := parts.get("typed_value")) is None or typed.null_count == len(typed):
        return rest
    if pa.types.is_struct(typed.type):
        built = _objects(typed, rest, sets, keys)
    elif isinstance(typed, pa.ListArray | pa.LargeListArray):
        built = _arrays(typed, sets, keys)
    else:
        built = _scalars(getattr(typed, "storage", typed))
    return pc.if_else(typed.is_valid(), built, rest)


def _scalars(typed: pa.Array) -> pa.Array:
    dtype = typed.type
    if dtype == pa.bool_():
        return pc.if_else(typed, _TRUE, _FALSE).cast(_BYTES)
    if dtype in (pa.string(), pa.large_string(), pa.binary(), _BYTES):
        header, data = _TEXT if "string" in str(dtype) else _BINARY, typed.cast(_BYTES)
        return _joined(header, _words(_sizes(data)), data)
    if dtype not in _CODES and not pa.types.is_decimal(dtype):
        raise pa.ArrowInvalid(f"a variant cannot hold {dtype}")
    data = typed.view(pa.binary(dtype.byte_width)).cast(_BYTES)
    if dtype in _CODES:
        return _joined(bytes([_CODES[dtype] << 2]), data)
    size = (dtype.precision > 9) + (dtype.precision > 18)
    return _joined(bytes([8 + size << 2, dtype.scale]), pc.binary_slice(data, 0, 4 << size))


def _arrays(typed: pa.Array, sets: Array, keys: pl.DataFrame) -> pa.Array:
    counts = typed.value_lengths().fill_null(0).to_numpy()
    items = _encoded(typed.flatten(), sets.repeat(counts), keys).fill_null(_NULL)
    passed = np.append(0, _sizes(items).cumsum())
    ends = passed[1:] - passed[counts.cumsum() - counts].repeat(counts)
    offsets = _by_row(_words(ends), counts)
    return _joined(_ARRAY, _words(counts), bytes(4), offsets, _by_row(items, counts))


def _objects(typed: pa.Array, rest: pa.Array, sets: Array, keys: pl.DataFrame) -> pa.Array:
    """Encode objects. Fields are listed by name, but their values may lie in any order."""
    others, data = _fields(pc.if_else(typed.is_valid(), rest, None).fill_null(b"\x02\0\0"))
    named = {name: _encoded(group, sets, keys) for name, group in _parts(typed).items()}
    *offsets, total = accumulate(map(_sizes, [data, *named.values()]))
    rows = pl.DataFrame({"row": np.arange(len(typed)), "set": sets})
    shredded = pl.concat(
        rows.with_columns(name=pl.lit(name.encode()), offset=offset).filter(
            pl.Series(values.is_valid())
        )
        for (name, values), offset in zip(named.items(), offsets, strict=True)
    )
    fields = pl.concat(
        [
            others.join(rows, "row").join(keys, ["set", "id"], "left"),
            shredded.join(keys.unique(["set", "name"], keep="first"), ["set", "name"], "left"),
        ],
        how="diagonal",
    ).sort("row", "name")
    if fields["id"].has_nulls() or fields["name"].has_nulls():
        raise pa.ArrowInvalid("a variant's metadata lacks one of its keys")
    counts = np.bincount(fields["row"].to_numpy(), minlength=len(typed))
    lists = (_by_row(_words(fields[name].to_numpy()), counts) for name in ("id", "offset"))
    return _joined(_OBJECT, _words(counts), *lists, _words(total), data, *named.values())


def _fields(objects: pa.Array) -> tuple[pl.DataFrame, pa.Array]:
    """Return the `row`, `id` and `offset` of each field of some objects, and each row's values."""
    buffer = _Buffer(objects)
    header = buffer.numbers(buffer.starts)
    count_width = 1 + 3 * (header >> 6 & 1)
    id_width, width = (header >> 4 & 3) + 1, (header >> 2 & 3) + 1
    counts, ids = buffer.numbers(buffer.starts + 1, count_width), buffer.starts + 1 + count_width
    offsets = ids + counts * id_width
    rows, places = _spread(counts, buffer)
    fields = {
        name: buffer.numbers(starts[rows] + places * step[rows], step[rows])
        for name, starts, step in (("id", ids, id_width), ("offset", offsets, width))
    }
    values = buffer.slices(offsets + (counts + 1) * width, buffer.ends)
    return pl.DataFrame({"row": rows, **fields}), values


def _spread(counts: Array, buffer: _Buffer) -> tuple[Array, Array]:
    """Return the row of each item, and its place in that row."""
    if (counts > buffer.ends - buffer.starts).any():
        raise pa.ArrowInvalid("a variant is cut off")
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def _parts(group: pa.Array) -> dict[str, pa.Array]:
    return dict(zip(group.type.names, group.flatten(), strict=True))


def _sizes(values: pa.Array) -> Array:
    return np.asarray(pc.binary_length(values).fill_null(0))


def _words(numbers: Array) -> pa.Array:
    return pa.array(numbers.astype("<u4")).view(pa.binary(4)).cast(_BYTES)


def _joined(*parts: bytes | pa.Array) -> pa.Array:
    given = [pa.scalar(part, _BYTES) if isinstance(part, bytes) else part for part in (*parts, b"")]
    return pc.binary_join_element_wise(*given, null_handling="replace")


def _by_row(items: pa.Array, counts: Array) -> pa.Array:
    rows = pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), items)
    return pc.binary_join(rows, pa.scalar(b"", _BYTES))
