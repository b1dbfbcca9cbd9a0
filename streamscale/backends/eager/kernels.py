"""The function that runs each node on a batch."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager import arithmetic, folds, tables
from streamscale.backends.eager.dates import date_parts, read_times
from streamscale.backends.eager.values import Numbers, Value, any_null, as_numbers, as_series
from streamscale.base.category_text import murmur3, spelled
from streamscale.base.columns import is_blank, is_text, unnamed
from streamscale.graph.dates import DateParts
from streamscale.graph.expression.evaluation import RowExpression
from streamscale.graph.expression.types import plain
from streamscale.graph.nullify import not_a_number
from streamscale.graph.signatures import result_types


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


# Of the inputs, then the keys. It gives a list if the operation can have several outputs.
Kernel: TypeAlias = Callable[..., Value | list[Value]]


class Kernels(dict[op.Node, Kernel]):
    """Kernels are made on first use and kept, since some hold large tables."""

    def __missing__(self, node: op.Node) -> Kernel:
        self[node] = kernel = _kernel(node)
        return kernel


def _kernel(node: op.Node) -> Kernel:
    name = node.inputs[0].name
    match operation := node.operation:
        case op.Affine(keyed=op.Keyed()):
            return tables.KeyedScaler(name, operation, inverse=False)
        case op.Undo(op.Affine() as affine):
            return tables.KeyedScaler(name, affine, inverse=True)
        case op.Lookup():
            return tables.CategoryCoder(name, operation)
        case op.Undo(op.Lookup() as lookup):
            return partial(tables.decode, lookup)
        case op.Indicators(multi_hot=True):
            return tables.MultiHot(operation)
        case op.Undo(op.Indicators(multi_hot=True) as indicators):
            return partial(tables.hot_codes, indicators)
        case op.RowExpression():
            return partial(expression, operation)
        case op.DateParts():
            return partial(date_parts, name, operation)
        case op.Indicators():
            codes = np.array([code for code, _ in operation.named()], np.int32)
            return partial(_indicators, codes[:, None])
        case op.Undo(op.Indicators() as indicators):
            return partial(tables.hot_code, indicators)
        case op.Map():
            return tables.Mapper(operation)
        case op.Nullify():
            return Nullifier(name, operation)
        case op.HashCode(count):
            return partial(hash_code, count)
        case op.Join():
            return join
        case op.Copy():
            return _copy
        case op.Fold():
            return partial(folds.fold, operation)
        case op.FoldMap():
            return folds.FoldMapper(operation)
        case op.LeakCheck():
            return folds.LeakChecker(node.inputs[2].name, operation)
        # These two are logged by use, so that a scaling of the same column does not count twice.
        case op.Clamp(groups=op.Groups()):
            return tables.GroupClamper(node.use, operation)
        case op.Fill(groups=op.Groups()):
            return tables.GroupFiller(node.use, operation, partial(_fill, operation))
        case op.Fill():
            return partial(_fill, operation, operation.value.item())
        case op.Undo(op.Fill()):
            return _unfill
        case op.Bucket(edges):
            return partial(_bucket, edges)
        case op.Round(dtype):
            return partial(_round, np.dtype("f4" if dtype == pl.Float32 else "f8"))
        case op.Formula():
            return partial(_formula, operation)
        case op.Project():
            return partial(_project, operation)
        case op.RowNorm(norm):
            return partial(_normalize, norm)
    return partial(_elementwise, arithmetic.elementwise(operation))


def _elementwise(function: Callable[[np.ndarray], np.ndarray], value: Value) -> Value:
    values, nulls, elements = as_numbers(value)
    return Numbers(function(values), nulls, elements)


def _copy(value: Value) -> Value:
    """Text may come as dictionary codes."""
    return value.cast(pl.String) if isinstance(value, pl.Series) and is_text(value.dtype) else value


def _round(dtype: np.dtype, value: Value) -> Value:
    numbers = as_numbers(value)
    if numbers.values.dtype == dtype:
        return numbers
    return numbers.holding(numbers.values.astype(dtype))


def _indicators(codes: np.ndarray, value: Value) -> list[Value]:
    found, nulls, _ = as_numbers(value)
    flags = codes == (found if nulls is None else np.where(nulls, -1, found))
    return list(map(Numbers, flags.view(np.uint8)))


def _bucket(edges: np.ndarray, value: Value) -> Value:
    numbers = as_numbers(value)
    bins, missing = edges.searchsorted(numbers.floats, "right"), numbers.missing
    return Numbers(bins.astype(np.int32), missing if missing.any() else None)


def _fill(fill: op.Fill, item: object, value: Value) -> list[Value]:
    """`item` is the one value to fill with, or a series with one for each row."""
    filled: Value
    if fill.value.dtype == pl.Float64:
        numbers = as_numbers(value)
        missing = numbers.missing
        filled = Numbers(np.where(missing, item, numbers.floats))  # type: ignore[call-overload]
    else:
        series = as_series(value)
        filled = series.alias("value").cast(result_types(fill, [series.dtype])[0])
        filled = filled.fill_nan(None) if filled.dtype.is_float() else filled
        missing = np.zeros(len(filled), bool)
        if filled.has_nulls():
            missing = filled.is_null().to_numpy()
            fills = pl.lit(item) if isinstance(item, pl.Series) else pl.lit(fill.value).first()
            filled = filled.fill_null(fills.cast(filled.dtype))
    return [filled, Numbers(missing.view(np.uint8))] if fill.indicator else [filled]


def _unfill(value: Value, indicator: Value) -> Value:
    flags = as_numbers(indicator)
    return as_series(value).alias("value").set(pl.Series(flags.missing | (flags.values != 0)), None)


def _formula(formula: op.Formula, *values: Value) -> Value:
    columns = list(map(as_numbers, values))
    result = arithmetic.formula(formula, [column.floats for column in columns])
    return Numbers(result, any_null(columns), columns[0].elements)


def _project(project: op.Project, *values: Value) -> list[Value]:
    columns = list(map(as_numbers, values))
    result, nulls = arithmetic.project(project, [c.values for c in columns]), any_null(columns)
    return [Numbers(row, nulls) for row in result]


def _normalize(norm: str, *values: Value) -> list[Value]:
    columns: Sequence[Numbers] = list(map(as_numbers, values))
    first = columns[0]
    if first.elements is not None:
        rows = first.elements.rows()
        return [first.holding(arithmetic.normalize_lists(norm, first.floats, first.nulls, rows))]
    arrays, nulls, _ = zip(*columns, strict=True)
    return list(map(Numbers, arithmetic.normalize_rows(norm, arrays, nulls), nulls))
