"""The rule that makes a kernel for each operation, and the kernels that need no index."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import rule_for
from streamscale.backends.arithmetic import DEFINITIONS
from streamscale.backends.eager import arithmetic, folds, tables
from streamscale.backends.eager.cells import CellArithmetic, is_on_cells
from streamscale.backends.eager.leaks import LeakChecker
from streamscale.backends.eager.values import Numbers, Value, any_null, as_numbers, as_series
from streamscale.base import amounts, words
from streamscale.base.arrays import Array, offsets_of
from streamscale.base.category_text import murmur3, spelled
from streamscale.base.columns import Elements, is_blank, is_sequence, is_text, unnamed
from streamscale.base.dates import DAY, MINUTE, SECOND, offset_of, parts_of, trimmed
from streamscale.base.gaps import BLANKS, are_gaps
from streamscale.base.loops import products
from streamscale.base.shapes import from_numpy, nested, shape_of
from streamscale.base.vectors import as_matrix
from streamscale.base.written_dates import are_undated
from streamscale.graph.dates import DateParts, kind_of
from streamscale.graph.expression import RowExpression
from streamscale.graph.expression.functions import plain
from streamscale.graph.nullify import not_a_number
from streamscale.graph.signatures import result_types

FARTHEST = 2**62  # This many microseconds are about 146,000 years.

_NANOSECONDS = {"ns": 1, "us": 1_000, "ms": 1_000_000}


# A kernel takes a node's inputs, then its keys. It returns a list if it can have several outputs.
Kernel: TypeAlias = Callable[..., Value | list[Value]]
Rule: TypeAlias = Callable[[op.Node, Any], Kernel]


class Kernels(dict[op.Node, Kernel]):
    """The kernel for each node, made on first use and kept, since some hold large tables."""

    def __missing__(self, node: op.Node) -> Kernel:
        kernel: Kernel = (
            CellArithmetic(node)
            if is_on_cells(node)
            else rule_for(_RULES, node, "run on a frame")(node, node.operation)
        )
        if isinstance(node.operation, op.ByElement) and is_sequence(node.inputs[0].dtype):
            kernel = partial(_by_element, kernel)
        if not isinstance(node.operation, op.LeakCheck):  # Its totals belong to one job.
            self[node] = kernel
        return kernel


def _arithmetic(node: op.Node, operation: op.Operation) -> Kernel:
    function = arithmetic.function_of(operation, len(node.inputs))
    return partial(_elementwise if len(node.inputs) == 1 else _across, function)


def _affine(node: op.Node, affine: op.Affine) -> Kernel:
    if affine.keyed:
        return tables.KeyedScaler(node.inputs[0].name, affine, inverse=False)
    function = arithmetic.function_of(affine, 1)

    def scaled(value: Value) -> Value:
        # The subtraction widens the values. With a widened copy, it takes five times as long.
        numbers = as_numbers(value)
        return numbers.holding(function(numbers.values))

    return scaled


def _clamp(node: op.Node, clamp: op.Clamp) -> Kernel:
    # Unknown groups are logged by use, so that a scaling of the same column does not count twice.
    return tables.GroupClamper(node.use, clamp) if clamp.groups else _arithmetic(node, clamp)


def _filler(node: op.Node, fill: op.Fill) -> Kernel:
    if fill.groups:
        return tables.GroupFiller(node.use, fill, partial(_fill, fill))
    return partial(_fill, fill, fill.value.item())


def _one_hot(_: op.Node, indicators: op.Indicators) -> Kernel:
    if indicators.multi_hot:
        return tables.MultiHot(indicators)
    codes = np.array([code for code, _ in indicators.named()], np.int32)
    return partial(_indicators, codes[:, None])


def _undo(node: op.Node, undo: op.Undo) -> Kernel:
    forward = replace(node, operation=undo.operation)
    return rule_for(_INVERSE_RULES, forward, "be inverted")(node, undo.operation)


class Nullifier:
    """The kernel of `Nullify`. Later data may have a wider type, and so hold more stand-ins."""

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


def read_number(column: str, operation: op.ReadNumber, value: Value) -> pl.Series:
    values = unnamed(as_series(value))
    if not is_text(values.dtype):
        return values.cast(pl.Float64)
    texts = values.cast(pl.String).str.strip_chars(BLANKS)
    texts = _without(texts, texts.is_in(operation.missing)) if operation.missing else texts
    # Plain numbers need no pattern, which saves 90% where all are plain.
    numbers = texts.cast(pl.Float64, strict=False).fill_nan(None)
    if operation.decimal_comma or operation.is_required:
        numbers = numbers.clear(len(numbers))
    rest = texts.filter(numbers.is_null()).unique(maintain_order=True)
    if (rest := rest.filter(~are_gaps(rest))).is_empty():
        return numbers
    found, units = amounts.read(rest, decimal_comma=operation.decimal_comma)["value", "unit"]
    is_read = units.is_not_null() if operation.unit is None else units.is_in(operation.units)
    if not (is_read := is_read.fill_null(False)).all():
        operation.reject(column, rest.filter(~is_read)[0])
    if not is_read.any():
        return numbers
    return numbers.fill_null(
        texts.replace_strict(rest.filter(is_read), found.filter(is_read), default=None)
    )


def _without(values: pl.Series, is_found: pl.Series) -> pl.Series:
    return values.clear(1).zip_with(is_found, values) if is_found.any() else values


def hash_code(count: int, value: Value) -> Numbers:
    values = as_series(value)
    texts = values if values.dtype == pl.Binary else spelled(values)
    # In 32 bits, the most negative hash would be its own absolute value.
    codes = np.abs(murmur3(texts).astype(np.int64)) % count
    nulls = texts.is_null().to_numpy() if texts.has_nulls() else None
    return Numbers(codes.astype(np.int32), nulls)


def _by_element(kernel: Kernel, lists: Value, *of_rows: Value) -> Numbers:
    """Run a kernel on the elements of lists, each with its row's other inputs."""
    if isinstance(lists, Numbers) and lists.elements is not None:
        elements, values = lists.elements, as_series(lists._replace(elements=None))
    else:
        values = (elements := Elements(as_series(lists))).values
    made = kernel(values, *(as_series(x)[elements.rows()] for x in of_rows))
    assert isinstance(made, Numbers)
    return made._replace(elements=elements)


def _summarize(total: str, value: Value) -> list[Value]:
    numbers, _, elements = as_numbers(value)
    assert elements is not None
    lengths, ends = elements.lengths, np.zeros((2, len(elements.lengths)))
    if len(filled := np.flatnonzero(lengths)):
        starts = offsets_of(lengths)[filled]
        ends[:, filled] = [end.reduceat(numbers, starts) for end in (np.minimum, np.maximum)]
    sums, sizes = np.bincount(elements.rows(), numbers, len(lengths)), np.maximum(lengths, 1)
    return list(map(Numbers, (sums / (np.sqrt(sizes) if total == "sum" else sizes), *ends + 0.0)))


def _tokenize(operation: op.Tokenize, value: Value) -> pl.Series:
    return words.tokens(as_series(value), *operation.arguments)


def _measure_text(value: Value) -> list[Value]:
    return list(map(Numbers, np.ascontiguousarray(words.measures(as_series(value)))))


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


def date_parts(column: str, operation: DateParts, value: Value) -> list[Value]:
    values = unnamed(as_series(value))
    if values.is_empty() or is_blank(values):
        return [Numbers(np.zeros(len(values)), np.ones(len(values), bool)) for _ in operation.parts]
    shown, instants, is_null = read_times(column, operation, values)
    found = parts_of(shown // MINUTE, operation.parts) | {"epoch": instants / SECOND}
    nulls = is_null.to_numpy() if is_null.any() else None
    return [Numbers(found[part].astype(np.float64), nulls) for part in operation.parts]


def ticks(column: str, operation: op.Ticks, value: Value) -> pl.Series:
    values = unnamed(as_series(value))
    if values.is_empty() or is_blank(values):
        return pl.Series(dtype=pl.Int64).clear(len(values))
    if operation.dates is None:
        return _ticks_of_numbers(column, operation, values)
    _, instants, is_null = read_times(column, operation.dates, values)
    if (finer := operation.scale // SECOND) > 1:
        if max(-int(instants.min()), int(instants.max())) * finer >= 2**63:
            raise operation.unsuited(column, "a time so far from 1970")
        is_exact = getattr(values.dtype, "time_unit", None) == "ns"
        instants = values.to_physical().fill_null(0).to_numpy() if is_exact else instants * finer
    made = pl.Series(instants)
    return made.set(is_null, None) if is_null.any() else made


def _ticks_of_numbers(column: str, operation: op.Ticks, values: pl.Series) -> pl.Series:
    if not values.dtype.is_numeric():
        raise operation.unsuited(column, values.dtype)
    if values.dtype.is_integer():
        exact = values.cast(pl.Int128) * operation.scale if operation.scale > 1 else values
    else:
        exact = values.cast(pl.Float64).fill_nan(None) * operation.scale
    made = (exact.round() if exact.dtype.is_float() else exact).cast(pl.Int64, strict=False)
    is_lost = made.is_null() & exact.is_not_null()
    if operation.is_whole and exact.dtype.is_float():
        is_lost |= made != exact
    if is_lost.any():
        raise operation.unsuited(column, values.filter(is_lost)[0])
    return made


def read_times(
    column: str, operation: DateParts, values: pl.Series
) -> tuple[Array, Array, pl.Series]:
    """Return the local times and the instants, in microseconds, and which rows are null."""
    if kind_of(values.dtype) == operation.kind:
        shown, instants = _of_temporal(column, operation, values)
    elif is_text(values.dtype) or (values.dtype.is_numeric() and operation.kind != "duration"):
        return _of_text(column, operation, trimmed(values))
    else:
        raise operation.unsuited(column, values.dtype)
    return shown, instants, values.is_null()


def shown_in(zone: str | None, instants: Array) -> Array:
    """Return the local time in a zone at each instant."""
    if zone in (None, "UTC"):
        return instants
    if (offset := offset_of(zone)) is not None:
        return instants + offset
    zoned = pl.Series(instants).cast(pl.Datetime("us", zone))
    return zoned.dt.replace_time_zone(None).to_physical().to_numpy()


def _of_temporal(column: str, operation: DateParts, values: pl.Series) -> tuple[Array, Array]:
    zone = getattr(values.dtype, "time_zone", None)
    operation.check_zone(column, has_zone=zone is not None, is_in_utc=zone == "UTC")
    ticks = values.to_physical().fill_null(0).to_numpy().astype(np.int64, copy=False)
    unit = getattr(values.dtype, "time_unit", "ns")
    tick = DAY if values.dtype == pl.Date else _NANOSECONDS[unit] // 1_000
    if tick and max(-int(ticks.min()), int(ticks.max())) * tick > FARTHEST:
        raise operation.unsuited(column, "a value that is over 100,000 years away")
    instants = ticks * tick if tick else ticks // 1_000
    return shown_in(operation.target_zone or zone, instants), instants


def _of_text(column: str, operation: DateParts, texts: pl.Series) -> tuple[Array, Array, pl.Series]:
    (shown, offset, has_offset), is_read = operation.reader.read(texts)
    if not is_read.all():
        unread = texts.filter(~is_read)
        if len(strays := unread.filter(~are_undated(unread))):
            operation.reject(column, strays[0])
        shown = shown * is_read
    for has_zone in (True, False):
        if (is_read & (has_offset == has_zone)).any():
            operation.check_zone(column, has_zone=has_zone)
    instants = shown - offset
    shown = shown_in(zone, instants) if (zone := operation.target_zone) else shown
    return shown, instants, pl.Series(~is_read)


def _elementwise(function: Callable[[np.ndarray], np.ndarray], value: Value) -> Value:
    numbers = as_numbers(value)
    return numbers.holding(function(numbers.floats))


def _copy(value: Value) -> Value:
    """Return the values, with categorical text as plain text."""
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
    """Fill with `item`, which is one value or a series with a value for each row."""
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
    if flags.elements is not None:
        elements = Elements(as_series(value))
        return elements.rebuild(as_series(_unfill(elements.values, flags._replace(elements=None))))
    return as_series(value).alias("value").set(pl.Series(flags.missing | (flags.values != 0)), None)


def _across(function: Callable[..., np.ndarray], *values: Value) -> Value:
    columns = list(map(as_numbers, values))
    return Numbers(function(*(column.floats for column in columns)), any_null(columns))


def _project(project: op.Project, *values: Value) -> list[Value]:
    columns = list(map(as_numbers, values))
    result, nulls = arithmetic.project(project, [c.values for c in columns]), any_null(columns)
    return [Numbers(row, nulls) for row in result]


def _project_cells(name: str, project: op.Project, value: Value) -> list[Value]:
    cells = as_series(value)
    result = arithmetic.project(project, as_matrix(name, cells, len(project.center)).T)
    _, gaps, elements = as_numbers(cells)
    assert elements is not None
    nulls = elements.lengths == 0
    if gaps is not None:
        nulls[~nulls] = gaps.reshape(-1, len(project.center)).any(axis=1)
    return [Numbers(row, nulls if nulls.any() else None) for row in result]


def _projector(node: op.Node, project: op.Project) -> Kernel:
    if is_sequence(node.inputs[0].dtype):
        return partial(_project_cells, node.inputs[0].name, project)
    return partial(_project, project)


def _unproject(back: op.Unproject, *values: Value) -> Value:
    columns = list(map(as_numbers, values))
    matrix = products(np.array([x.floats for x in columns]), back.axes.T) + back.center
    shape, nulls = shape_of(back.dtype) or back.center.shape, any_null(columns)
    absent = [nulls, *[None] * len(shape)]
    cells = nested(from_numpy(matrix.ravel()), (len(matrix), *shape), absent)
    return pl.Series(cells).cast(back.dtype)


def _as_array(name: str, shape: tuple[int, ...], value: Value) -> Value:
    matrix = as_matrix(name, as_series(value), prod(shape)).astype(np.float64, copy=False)
    return pl.Series(from_numpy(matrix.reshape(-1, *shape)))


def _normalize(norm: str, *values: Value) -> list[Value]:
    columns: Sequence[Numbers] = list(map(as_numbers, values))
    first = columns[0]
    if first.elements is not None:
        rows = first.elements.rows()
        return [first.holding(arithmetic.normalize_lists(norm, first.floats, first.nulls, rows))]
    arrays, nulls, _ = zip(*columns, strict=True)
    return list(map(Numbers, arithmetic.normalize_rows(norm, arrays, nulls), nulls))


_RULES: dict[type, Rule] = {
    **dict.fromkeys(DEFINITIONS, _arithmetic),
    op.Affine: _affine,
    op.AsArray: lambda node, x: partial(_as_array, node.inputs[0].name, x.shape),
    op.Bucket: lambda _, bucket: partial(_bucket, bucket.edges),
    op.Clamp: _clamp,
    op.Copy: lambda *_: _copy,
    op.DateParts: lambda node, parts: partial(date_parts, node.inputs[0].name, parts),
    op.Fill: _filler,
    op.Fold: lambda _, fold: partial(folds.fold, fold),
    op.FoldMap: lambda _, table: folds.FoldMapper(table),
    op.Instant: lambda _, reading: partial(folds.instant, reading),
    op.Blocks: lambda _, blocks: partial(folds.blocks, blocks),
    op.PastMap: lambda _, table: folds.PastMapper(table),
    op.HashCode: lambda _, hashing: partial(hash_code, hashing.count),
    op.Indicators: _one_hot,
    op.Join: lambda *_: join,
    op.LeakCheck: lambda node, check: LeakChecker(node.inputs[2].name, check),
    op.Lookup: lambda node, lookup: tables.CategoryCoder(node.inputs[0].name, lookup),
    op.Map: lambda _, table: tables.Mapper(table),
    op.MeasureText: lambda *_: _measure_text,
    op.Nearest: lambda *_: partial(_elementwise, np.rint),
    op.Nullify: lambda node, nullify: Nullifier(node.inputs[0].name, nullify),
    op.Project: _projector,
    op.ReadNumber: lambda node, reading: partial(read_number, node.inputs[0].name, reading),
    op.Round: lambda _, to: partial(_round, np.dtype("f4" if to.dtype == pl.Float32 else "f8")),
    op.RowExpression: lambda _, operation: partial(expression, operation),
    op.RowNorm: lambda _, operation: partial(_normalize, operation.norm),
    op.Summarize: lambda _, operation: partial(_summarize, operation.total),
    op.Tokenize: lambda _, operation: partial(_tokenize, operation),
    op.Ticks: lambda node, operation: partial(ticks, node.inputs[0].name, operation),
    op.Undo: _undo,
    op.Unproject: lambda _, back: partial(_unproject, back),
}

# These go by the operation that an `Undo` holds.
_INVERSE_RULES: dict[type, Rule] = {
    op.Affine: lambda node, affine: tables.KeyedScaler(node.inputs[0].name, affine, inverse=True),
    op.Fill: lambda *_: _unfill,
    op.Indicators: lambda _, x: partial(tables.hot_codes if x.multi_hot else tables.hot_code, x),
    op.Interpolate: lambda _, x: partial(
        _elementwise, partial(arithmetic.inverse_interpolation, x.levels, x.knots)
    ),
    op.Lookup: lambda _, lookup: partial(tables.decode, lookup),
    op.PowerTransform: lambda _, x: partial(_elementwise, partial(arithmetic.inverse_power, x)),
    op.Probit: lambda *_: partial(_elementwise, arithmetic.inverse_probit),
    op.SignedLog: lambda *_: partial(_elementwise, arithmetic.inverse_signed_log),
}
