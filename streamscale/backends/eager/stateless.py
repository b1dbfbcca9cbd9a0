"""Kernels for stand-ins, hashes and crosses."""

from functools import reduce

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends.eager.values import Numbers, Value, as_series
from streamscale.core.columns import is_text, unnamed
from streamscale.core.murmur import murmur3
from streamscale.core.spelling import spelled
from streamscale.operations.nullify import not_a_number


class Nullifier:
    """A `Nullify`. Later data may be of a wider type than the fit saw, and hold more stand-ins."""

    def __init__(self, column: str, operation: op.Nullify) -> None:
        self.column, self.operation = column, operation
        self._held: dict[pl.DataType, pl.Series] = {}

    def __call__(self, value: Value) -> pl.Series:
        values = unnamed(as_series(value))
        if self.operation.parse_as and is_text(values.dtype):
            values = self._parsed(values.cast(pl.String), self.operation.parse_as)
        if (dtype := values.dtype) not in self._held:
            self._held[dtype] = self.operation.held_by(dtype)
        if (held := self._held[dtype]).is_empty():
            return values
        compared = values.dt.replace_time_zone(None) if dtype == pl.Datetime else values
        return _without(values, compared.cast(held.dtype).is_in(held.implode()))

    def _parsed(self, texts: pl.Series, dtype: pl.DataType) -> pl.Series:
        texts = texts.str.strip_chars()
        texts = _without(texts, texts.is_in(self.operation.blanks))
        digits = texts.str.replace(r"\.0*$", "") if dtype.is_integer() else texts
        numbers = digits.cast(dtype, strict=False)
        if numbers.null_count() > texts.null_count():
            raise not_a_number(self.column, texts.filter(numbers.is_null()).drop_nulls()[0], dtype)
        return numbers


def _without(values: pl.Series, is_found: pl.Series) -> pl.Series:
    return values.clear(1).zip_with(is_found, values) if is_found.any() else values


def hash_code(count: int, value: Value) -> Numbers:
    values = as_series(value)
    texts = values if values.dtype == pl.Binary else spelled(values)
    # In 32 bits, the most negative hash would be its own absolute value.
    codes = np.abs(murmur3(texts).astype(np.int64)) % count
    nulls = texts.is_null().to_numpy() if texts.has_nulls() else None
    return Numbers(codes.astype(np.int32), nulls)


def join(*values: Value) -> pl.Series:
    def part(series: pl.Series) -> pl.Expr:
        texts = pl.lit(spelled(series))
        if is_text(series.dtype):
            texts = reduce(lambda x, e: x.str.replace_all(*e, literal=True), op.Join.ESCAPES, texts)
        return texts.fill_null(op.Join.NULL)

    parts = map(part, map(as_series, values))
    return pl.select(pl.concat_str(parts, separator=op.Join.BETWEEN)).to_series()
