"""Finding values in a fixed table, without rebuilding the table for each batch."""

import numpy as np
import polars as pl

from streamscale.accumulators.segments import Array
from streamscale.columns import are_comparable, as_keys, is_text, key_type, unnamed
from streamscale.errors import DataError

_DENSE = 8  # Whole numbers that fill one in this many places of their range index an array.


def check_comparable(column: str, found: pl.DataType, fitted: pl.DataType) -> None:
    if not are_comparable(found, fitted):
        raise DataError(
            f"Column {column!r} holds {found}, but held {fitted} in the fit. Cast it first."
        )


class KeyIndex:
    """The position of a value among distinct `keys`, or null. Null finds a null key."""

    def __init__(self, keys: pl.Series) -> None:
        keys, self.dtype = unnamed(keys), keys.dtype
        self._null = keys.index_of(None) if keys.has_nulls() else None
        self._places = keys.is_not_null().arg_true().cast(pl.Int64)
        self._keys = keys.drop_nulls()
        self._enum = pl.Enum(self._keys) if keys.dtype == pl.String else None
        self._low: int | None = None
        if self._enum is None and len(self._keys):
            order = self._keys.arg_sort()
            self._keys, self._places = self._keys.gather(order), self._places.gather(order)
            if (
                self.dtype == pl.Int64
                and self._keys[-1] - self._keys[0] < _DENSE * len(keys) + 1024
            ):
                self._low = self._keys[0]
                blank = pl.repeat(None, self._keys[-1] - self._low + 1, dtype=pl.Int64, eager=True)
                self._places = blank.scatter(self._keys - self._low, self._places)

    def find(self, values: pl.Series) -> pl.Series:
        values = as_keys(values, values.dtype)
        if values.dtype == pl.Null or self._keys.is_empty():
            found = pl.repeat(None, len(values), dtype=pl.Int64, eager=True)
        else:
            found = self._places.gather(self._search(self._conform(values)))
        if self._null is not None and values.has_nulls():
            found = found.scatter(values.is_null().arg_true(), self._null)
        return found

    def _conform(self, values: pl.Series) -> pl.Series:
        """Values in the keys' type; null where that would change them, as 1.5 to 1."""
        if values.dtype == self.dtype or is_text(values.dtype):
            return values
        if isinstance(self.dtype, pl.Datetime) and self.dtype.time_zone:
            values = values.dt.convert_time_zone(self.dtype.time_zone)
        cast = values.cast(self.dtype, strict=False)
        if self.dtype.is_float():
            return cast
        return _where(cast.cast(key_type(values.dtype), strict=False) == values, cast)

    def _search(self, values: pl.Series) -> pl.Series:
        if self._enum is not None:
            return values.cast(self._enum, strict=False).to_physical()
        if self._low is not None:
            return _where(values.is_between(self._low, self._keys[-1]), values - self._low)
        nearest = self._keys.search_sorted(values, side="left").clip(0, len(self._keys) - 1)
        return _where(self._keys.gather(nearest) == values, nearest)


class RowIndex:
    """The position of a row among the distinct rows of `keys`, or -1."""

    def __init__(self, keys: pl.DataFrame) -> None:
        self._levels: list[tuple[KeyIndex, int, KeyIndex | None]] = []
        known = None
        for column in map(unnamed, keys):
            distinct = column.unique(maintain_order=True)
            index, pairs = KeyIndex(distinct), None
            found = index.find(column)
            if known is not None:  # Pairs are numbered again, so that codes never outgrow 64 bits.
                paired = known * len(distinct) + found
                pairs = KeyIndex(paired.unique(maintain_order=True))
                found = pairs.find(paired)
            known = found
            self._levels.append((index, len(distinct), pairs))

    def find(self, columns: list[pl.Series]) -> Array:
        known = pl.Series(dtype=pl.Int64)
        for column, (index, width, pairs) in zip(columns, self._levels, strict=True):
            found = index.find(column)
            known = found if pairs is None else pairs.find(known * width + found)
        return np.asarray(known.fill_null(-1))


def _where(condition: pl.Series, values: pl.Series) -> pl.Series:
    return pl.select(pl.when(condition).then(values)).to_series()
