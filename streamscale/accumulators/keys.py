"""From group keys to slots. A table of keys is always distinct and sorted, nulls first."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import polars as pl

from streamscale.accumulators.slots import Slots
from streamscale.core.columns import as_keys, common_key_type, frame_of
from streamscale.core.float32 import unrounded
from streamscale.core.interop import contiguous
from streamscale.core.segments import Array

_MANY_KEYS = 100_000


def factorize(keys: pl.DataFrame) -> tuple[pl.DataFrame, Slots]:
    """The distinct keys, and the slot of each row."""
    distinct, index = _ranks(keys.to_series(0))
    found = [distinct]
    for column in keys.get_columns()[1:]:
        distinct, minor = _ranks(column)
        pairs, index = _ranks(pl.Series(index * len(distinct) + minor))
        major, minor = np.divmod(pairs.to_numpy(), max(len(distinct), 1))
        found = [*(earlier.gather(major) for earlier in found), distinct.gather(minor)]
    return frame_of(keys.columns, found), Slots(index, len(found[0]))


def unite(tables: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, list[Slots]]:
    """All the keys of several tables, and where each table's slots go."""
    types = [
        reduce(common_key_type, found) for found in zip(*(t.dtypes for t in tables), strict=True)
    ]
    stacked = pl.concat(
        frame_of(table.columns, map(pl.Series.cast, table, types)) for table in tables
    )
    is_widened = [pl.Float32 in found for found in zip(*(t.dtypes for t in tables), strict=True)]
    columns = (unrounded(x) if was else x for x, was in zip(stacked, is_widened, strict=True))
    keys, slots = factorize(frame_of(stacked.columns, columns))
    ends = np.cumsum([len(table) for table in tables])
    return keys, [Slots(index, slots.size) for index in np.split(slots.index, ends[:-1])]


def _ranks(column: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct values in order, and each value's place among them."""
    column = as_keys(column, column.dtype)
    if column.null_count() == len(column):
        return pl.Series(dtype=pl.Null).clear(min(len(column), 1)), np.zeros(len(column), np.int64)
    if column.dtype == pl.Int64 and not column.has_nulls():
        values = contiguous(column, np.int64)
        low, high = int(values.min()), int(values.max())
        if high - low < 4 * len(column):  # Dense whole numbers index a table, with no hashing.
            codes, seen = values - low if low else values, np.zeros(high - low + 1, bool)
            seen[codes] = True
            places = codes if seen.all() else (np.cumsum(seen) - 1).take(codes)
            return pl.Series(np.flatnonzero(seen) + low), places
    distinct = column.unique()
    if len(distinct) > max(len(column) // 2, _MANY_KEYS):
        del distinct
        return _ranks_by_sorting(column)
    distinct = distinct.sort()
    present = distinct.drop_nulls()
    if column.dtype == pl.String:
        found = column.cast(pl.Enum(present)).to_physical()
    else:
        found = column.replace_strict(present, pl.int_range(len(present), eager=True))
    return distinct, found.cast(pl.Int64).fill_null(-1).to_numpy() + distinct.null_count()


def _ranks_by_sorting(column: pl.Series) -> tuple[pl.Series, Array]:
    """Where few values repeat, this takes a third of the time and memory of a table of them."""
    order = column.arg_sort()
    ordered = column.gather(order)
    is_new = np.append(True, ordered[1:].ne_missing(ordered[:-1]).to_numpy())
    places = np.empty(len(column), np.int64)
    places[order.to_numpy()] = np.cumsum(is_new) - 1
    return ordered.filter(pl.Series(is_new)), places
