"""A column as a NumPy array whose type is the same in every batch."""

import numpy as np
import polars as pl

from streamscale.backends.eager.values import as_numbers
from streamscale.core.columns import element_type, is_sequence
from streamscale.core.errors import DataError
from streamscale.core.segments import Array
from streamscale.core.sequences import Elements
from streamscale.operations.codes import Codes


def as_array(column: pl.Series, codes: Codes | None = None) -> Array:
    """With `codes`, the rows of their embedding table. Lists give an array for each row."""
    if not is_sequence(column.dtype):
        return _flat(column, column.name, codes)
    if isinstance(dtype := column.dtype, pl.Array):
        gaps = pl.Series([[None] * dtype.size], dtype=dtype)
        whole = column.zip_with(column.is_not_null(), gaps) if column.has_nulls() else column
        values = as_array(Elements(whole).values.alias(column.name), codes)
        return values.reshape(len(column), dtype.size, *values.shape[1:])
    elements = Elements(column)
    values = as_array(elements.values.alias(column.name), codes)
    return np.fromiter(np.split(values, elements.lengths.cumsum()[:-1]), object, len(column))


def _flat(column: pl.Series, name: str, codes: Codes | None) -> Array:
    if codes is not None:
        values, nulls, _ = as_numbers(column)
        rows = np.where(values < 0, values.astype(np.int64) + codes.table_rows, values)
        return rows if nulls is None else np.where(nulls, codes.null_row, rows)
    dtype = element_type(column.dtype)
    if column.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
        raise DataError(
            f"Column {name!r} has missing values, which an array of {dtype} cannot hold. Leave "
            "those rows out with where, or fill them with Impute."
        )
    return (column.cast(pl.Float64) if dtype.is_decimal() else column).to_numpy(writable=True)
