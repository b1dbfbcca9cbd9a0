"""The shape of a cell of an array column, the names of its axes, and tiles of it.

Axis 0 is always the rows, so a cell of shape `(3, 32, 32)` has the axes 1, 2 and 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array


def shape_of(dtype: pl.DataType) -> tuple[int, ...]:
    """Return the shape of a fixed-size array's cells. That of any other type is empty."""
    return tuple(dtype.shape) if isinstance(dtype, pl.Array) else ()


def flattened(column: pl.Series) -> tuple[pl.Series, list[Array | None]]:
    """Return all the elements of an array column and, for each depth, which arrays are null.

    The elements of a null array are null, whatever is stored beneath it.
    """
    values, absent = column.alias("value"), list[Array | None]()
    while isinstance(dtype := values.dtype, pl.Array):
        absent.append(values.is_null().to_numpy() if values.has_nulls() else None)
        if values.has_nulls():
            gaps = nested(
                pl.Series(dtype=dtype.inner).clear(dtype.size).to_arrow(), (1, dtype.size)
            )
            values = values.zip_with(values.is_not_null(), pl.Series(gaps).cast(dtype))
        values = values.explode(empty_as_null=False, keep_nulls=False)
    return values, absent


def nested(values: pa.Array, shape: Sequence[int], absent: Sequence[Array | None] = ()) -> pa.Array:
    """Return elements as an array column, as the inverse of `flattened`. `shape` has the rows."""
    for axis in range(len(shape) - 1, 0, -1):
        nulls = absent[axis - 1] if absent else None
        validity = None if nulls is None else pa.py_buffer(~np.packbits(nulls, bitorder="little"))
        dtype = pa.list_(values.type, shape[axis])
        values = pa.Array.from_buffers(dtype, prod(shape[:axis]), [validity], children=[values])
    return values


def from_numpy(array: Array) -> pa.Array:
    """Return a column with a row for each entry of axis 0. Contiguous numbers are not copied."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind not in "iuf":
        return nested(pa.array(flat), array.shape)
    # `pa.array` would import pandas.
    dtype, buffers = pa.from_numpy_dtype(flat.dtype), [None, pa.py_buffer(flat)]
    return nested(pa.Array.from_buffers(dtype, len(flat), buffers), array.shape)


def to_numpy(column: pl.Series | pa.Array | pa.ChunkedArray) -> Array:
    """Return a column as `(rows, *shape)`, with NaN for null. One full chunk is not copied."""
    series = column if isinstance(column, pl.Series) else pl.Series(column)
    if isinstance(series.dtype, pl.BaseExtension):
        series = series.alias("value").ext.storage()
    return flattened(series)[0].to_numpy().reshape(len(series), *shape_of(series.dtype))


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The name and the coordinates of each axis of a column, from axis 0. Either may be None."""

    names: tuple[str | None, ...]
    coordinates: tuple[pl.Series | None, ...]


class Tile(NamedTuple):
    """A box within each cell. It has one `start` and one length for each axis from 1 on.

    A piece reads a tile when whole cells would be too large, or would cut across stored chunks.
    """

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def is_first(self) -> bool:
        """Whether this is the tile, of all those of the same rows, that counts the rows."""
        return not any(self.start)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.shape, strict=True))
