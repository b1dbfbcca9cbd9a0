"""A column as a NumPy array whose type is the same in every batch."""

import numpy as np
import polars as pl

from streamscale.backends.eager.values import as_numbers
from streamscale.core.columns import is_sequence
from streamscale.core.errors import DataError
from streamscale.core.segments import Array
from streamscale.core.sequences import Elements
from streamscale.operations.codes import Codes


def as_array(column: pl.Series, codes: Codes | None = None) -> Array:
    """With `codes`, the rows of their embedding table. Lists give an array for each row."""
    if not is_sequence(column.dtype):
        return _flat(column, codes)
    if isinstance(dtype := column.dtype, pl.Array):
        gaps = pl.Series([[None] * dtype.size], dtype=dtype)
        whole = column.zip_with(column.is_not_null(), gaps) if column.has_nulls() else column
        values = as_array(Elements(whole).values.alias(column.name), codes)
        return values.reshape(len(column), dtype.size, *values.shape[1:])
    elements = Elements(column)
    values = as_array(elements.values.alias(column.name), codes)
    return np.fromiter(np.split(values, elements.lengths.cumsum()[:-1]), object, len(column))


def is_whole(dtype: pl.DataType) -> bool:
    """Whether NumPy's like of this type has no room for a missing value."""
    return dtype.is_integer() or dtype == pl.Boolean


def _flat(column: pl.Series, codes: Codes | None) -> Array:
    if column.has_nulls() and is_whole(column.dtype) and not (codes and codes.has_nulls):
        raise DataError(
            f"Column {column.name!r} has missing values, which an array of {column.dtype} cannot "
            "hold. Leave those rows out with where, or fill them with Impute."
        )
    if codes is not None:
        values, nulls, _ = as_numbers(column)
        rows = np.where(values < 0, values.astype(np.int64) + codes.table_rows, values)
        return rows if nulls is None else np.where(nulls, codes.null_row, rows)
    return (column.cast(pl.Float64) if column.dtype.is_decimal() else column).to_numpy(
        writable=True
    )
