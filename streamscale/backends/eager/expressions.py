"""An expression on a batch, whose columns are first read as the types of the fit."""

import polars as pl

from streamscale.backends.eager.dates import read_times
from streamscale.backends.eager.values import Value, as_series
from streamscale.core.columns import is_blank, unnamed
from streamscale.core.expressions.types import plain
from streamscale.operations.dates import DateParts
from streamscale.operations.expression import RowExpression


def expression(operation: RowExpression, *values: Value) -> Value:
    inputs = zip(operation.blanks.items(), operation.clocks, values, strict=True)
    columns = [_read(name, blank, clock, value) for (name, blank), clock, value in inputs]
    return operation.evaluate(columns).cast(operation.result)


def from_microseconds(instants: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Time:
        return (instants * 1_000).cast(dtype)
    return (instants.cast(pl.Datetime("us")) if dtype == pl.Date else instants).cast(dtype)


def _read(name: str, blank: pl.Series, clock: DateParts | None, value: Value) -> pl.Series:
    values = unnamed(as_series(value))
    if is_blank(values) or values.is_empty():
        return blank.clear(len(values))
    if clock is None or values.dtype == blank.dtype:
        return plain(values)
    _, instants, nulls = read_times(name, clock, values)
    return from_microseconds(pl.Series(instants).set(nulls, None), blank.dtype)
