"""An expression on one record, as a batch of one row."""

from decimal import Decimal
from functools import cache, partial
from typing import Any

import polars as pl

from streamscale.backends.eager.expressions import from_microseconds
from streamscale.backends.row.dates import clock_of
from streamscale.backends.row.values import Function, key_reader
from streamscale.core.columns import is_text
from streamscale.core.forks import has_lost_threads
from streamscale.operations.dates import DateParts
from streamscale.operations.expression import RowExpression


def expression(operation: RowExpression) -> Function:
    """Only Polars gives the same bits as a frame gets, so after a fork another process runs it."""
    dtypes = tuple(pl.String() if is_text(dtype) else dtype for dtype in operation.dtypes)
    here = cache(partial(_evaluator, operation))

    def value(*row: Any) -> Any:
        if not has_lost_threads():
            return here()(*row)
        from streamscale.backends.row.sidecar import SIDECAR

        return SIDECAR.call(_value_in_sidecar, operation.text, dtypes, row)

    return value


def _value_in_sidecar(text: str, dtypes: tuple[pl.DataType, ...], row: tuple[Any, ...]) -> Any:
    return _evaluator_of(text, dtypes)(*row)


@cache
def _evaluator_of(text: str, dtypes: tuple[pl.DataType, ...]) -> Function:
    return _evaluator(RowExpression(text, dtypes))


def _evaluator(operation: RowExpression) -> Function:
    inputs = zip(operation.blanks.items(), operation.dtypes, operation.clocks, strict=True)
    readers = [
        _time_reader(name, blank, clock) if clock else _reader(name, blank, dtype)
        for (name, blank), dtype, clock in inputs
    ]

    def value(*row: Any) -> Any:
        columns = [read(x) for read, x in zip(readers, row, strict=True)]
        return operation.evaluate(columns).cast(operation.result).item()

    return value


def _reader(name: str, blank: pl.Series, dtype: pl.DataType) -> Function:
    read, null = key_reader(name, pl.Int64() if dtype.is_numeric() else dtype), blank.clear(1)

    def series(value: Any) -> pl.Series:
        if (key := read(value)) is None:
            return null
        return pl.Series([float(key) if isinstance(key, Decimal) else key])

    return series


def _time_reader(name: str, blank: pl.Series, operation: DateParts) -> Function:
    def series(value: Any) -> pl.Series:
        if (clock := clock_of(name, operation, value)) is None:
            return blank.clear(1)
        return from_microseconds(pl.Series([clock.shown - clock.offset]), blank.dtype)

    return series
