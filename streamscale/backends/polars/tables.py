"""Operations that look something up for each row: categories, groups and positions."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends.key_index import KeyIndex, RowIndex, check_comparable
from streamscale.backends.polars.arithmetic import with_nulls_of
from streamscale.core.columns import col, holds_numbers, is_sequence
from streamscale.core.errors import DataError
from streamscale.core.segments import Array
from streamscale.core.sequences import Elements

UnknownLog = list[tuple[str, int]]


class Codes:
    """A `Lookup`, in both directions."""

    def __init__(self, column: str, lookup: op.Lookup) -> None:
        self.column, self.lookup, self.dtype = column, lookup, lookup.categories.dtype

    @cached_property
    def _table(self) -> tuple[KeyIndex, pl.Series]:
        known, codes = self.lookup.table()
        return KeyIndex(known), codes

    def find(self, batch: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Each value's code, null if it has none; and which values are missing."""
        index, codes = self._table
        missing = (batch.fill_nan(None) if batch.dtype.is_float() else batch).is_null()
        return codes.gather(index.find(batch)), missing

    def encode(self, value: pl.Expr, dtype: pl.DataType, log: UnknownLog | None) -> pl.Expr:
        check_comparable(self.column, dtype, self.dtype)
        return value.map_batches(
            lambda batch: self._encode(batch, log), pl.Int32, is_elementwise=True
        )

    def _encode(self, batch: pl.Series, log: UnknownLog | None) -> pl.Series:
        lookup = self.lookup
        codes, missing = self.find(batch)
        if not codes.has_nulls():
            return codes
        unknown = codes.is_null() if lookup.missing_is_unknown else codes.is_null() & ~missing
        if lookup.strict and unknown.any():
            raise unknown_category(self.column, batch.filter(unknown)[0])
        if log is not None and not lookup.forgets_rare:
            log.append((self.column, int(unknown.sum())))
        unless = pl.when(unknown).then(pl.lit(lookup.unknown_code, pl.Int32))
        filled = unless.when(missing).then(pl.lit(lookup.missing_code, pl.Int32))
        return pl.select(filled.otherwise(codes)).to_series()

    def decode(self, code: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if not holds_numbers(dtype):
            raise DataError(f"Column {self.column!r} holds {dtype}, not codes. Is it transformed?")
        categories = self.lookup.categories
        whole = code.round() if dtype.is_float() else code
        place = whole.cast(pl.Int64, strict=False) - self.lookup.start
        place = pl.when(place.is_between(0, len(categories) - 1)).then(place)
        return place.map_batches(categories.gather, self.dtype, is_elementwise=True)


class Groups:
    """An `Affine` whose centre and scale depend on the row's group or the element's position."""

    def __init__(self, column: str, affine: op.Affine) -> None:
        assert affine.keyed is not None
        self.column, self.keys = column, affine.keyed.keys
        # An unknown key is at position -1, which is where the overall parameters go.
        self.centers = np.append(affine.keyed.centers, affine.center)
        self.scales = np.append(affine.keyed.scales, affine.scale)

    @cached_property
    def _index(self) -> RowIndex | None:
        return None if self.keys is None else RowIndex(self.keys)

    def apply(
        self, value: pl.Expr, dtype: pl.DataType, schema: pl.Schema, *, inverse: bool
    ) -> pl.Expr:
        fitted = {} if self.keys is None else self.keys.schema
        for name, key in fitted.items():
            check_comparable(name, schema[name], key)

        def run(batches: Sequence[pl.Series]) -> pl.Series:
            column, *keys = batches
            if not is_sequence(column.dtype):
                return self._scale(column, self._slots(keys), inverse)
            elements = Elements(column, self.column)
            width = len(self.centers) - 1
            slots = self._slots(keys)[elements.rows()] if keys else elements.positions(width)
            return elements.rebuild(self._scale(elements.values, slots, inverse))

        keys = [col(name).alias(f"key {number}") for number, name in enumerate(fitted)]
        return pl.map_batches([value, *keys], run, dtype, is_elementwise=True)

    def _slots(self, keys: list[pl.Series]) -> Array:
        assert self._index is not None
        return self._index.find(keys)

    @np.errstate(all="ignore")
    def _scale(self, values: pl.Series, slots: Array, inverse: bool) -> pl.Series:
        x, centers, scales = values.to_numpy(), self.centers.take(slots), self.scales.take(slots)
        return with_nulls_of(values, x * scales + centers if inverse else (x - centers) / scales)


def unknown_category(column: str, value: object) -> DataError:
    return DataError(
        f"Column {column!r} holds {value!r}, which the fit never saw. Update the scaler, or fit "
        "with unknown='ignore' or unknown='infrequent'."
    )
