"""From group keys to slots. A table of keys is always distinct and sorted, nulls first."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import polars as pl

from streamscale.accumulators.sample import Slots
from streamscale.accumulators.segments import Array
from streamscale.columns import as_keys, common_key_type, frame_of


def factorize(keys: pl.DataFrame) -> tuple[pl.DataFrame, Slots]:
    """The distinct keys, and the slot of each row."""
    columns = [as_keys(column, column.dtype) for column in keys]
    index, size = _ranks(columns[0])
    for column in columns[1:]:
        minor, width = _ranks(column)
        index, size = _ranks(pl.Series(index * width + minor))
    example = np.empty(size, np.int64)
    example[index] = np.arange(len(index))
    return frame_of(keys.columns, (column.gather(example) for column in columns)), Slots(
        index, size
    )


def unite(tables: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, list[Slots]]:
    """All the keys of several tables, and where each table's slots go."""
    types = [
        reduce(common_key_type, found) for found in zip(*(t.dtypes for t in tables), strict=True)
    ]
    stacked = pl.concat(
        frame_of(table.columns, map(pl.Series.cast, table, types)) for table in tables
    )
    keys, slots = factorize(stacked)
    ends = np.cumsum([len(table) for table in tables])
    return keys, [Slots(index, slots.size) for index in np.split(slots.index, ends[:-1])]


def _ranks(column: pl.Series) -> tuple[Array, int]:
    """Each value's place among the distinct values, and their number."""
    if column.null_count() == len(column):
        return np.zeros(len(column), np.int64), min(len(column), 1)
    if column.dtype == pl.Int64:
        low, high = int(column.min()), int(column.max())  # type: ignore[arg-type]
        if high - low < 4 * len(column):  # Dense whole numbers index a table, with no hashing.
            codes = (column - low).fill_null(-1).to_numpy() + 1
            seen = np.zeros(high - low + 2, bool)
            seen[codes] = True
            return (np.cumsum(seen) - 1).take(codes), int(np.count_nonzero(seen))
    distinct = column.drop_nulls().unique().sort()
    if column.dtype == pl.String:
        places = column.cast(pl.Enum(distinct)).to_physical()
    else:
        places = column.replace_strict(distinct, pl.int_range(len(distinct), eager=True))
    shift = int(column.has_nulls())
    return places.cast(pl.Int64).fill_null(-1).to_numpy() + shift, len(distinct) + shift
