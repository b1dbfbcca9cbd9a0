"""Columns whose cells are vectors: arrays of any shape, or lists of one length."""

from math import prod

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, unnamed
from streamscale.base.shapes import shape_of, to_numpy
from streamscale.errors import DataError


def length_of(column: pl.Series) -> int:
    """Return the number of elements in the first cell that has any, or else 0."""
    if not isinstance(column.dtype, pl.List):
        return prod(shape) if (shape := shape_of(column.dtype)) else 0
    lengths = unnamed(column).list.len()
    return int(lengths.filter(lengths > 0).first() or 0)  # type: ignore[arg-type]


def as_matrix(name: str, column: pl.Series, length: int) -> Array:
    """Return a row of `length` numbers for each cell. A gap or an empty list gives NaN."""
    if isinstance(column.dtype, pl.Array):
        if length_of(column) != length:
            raise wrong_length(name, length_of(column), length)
        return _numbers(to_numpy(column)).reshape(len(column), length)
    elements = Elements(column)
    is_held = elements.lengths > 0
    if len(others := elements.lengths[is_held & (elements.lengths != length)]):
        raise wrong_length(name, others[0], length)
    held = _numbers(elements.values.to_numpy()).reshape(is_held.sum(), length)
    if is_held.all():
        return held
    matrix = np.full((len(column), length), np.nan, np.result_type(held, np.float32))
    matrix[is_held] = held
    return matrix


def wrong_length(name: str, found: int, wanted: int) -> DataError:
    return DataError(
        f"Column {name!r} is taken as vectors of {wanted:,} numbers, but has one of {found:,}. "
        "Give them all one length."
    )


def _numbers(values: Array) -> Array:
    """Return decimals, and flags with gaps, as floats."""
    return values.astype(np.float64) if values.dtype == object else values
