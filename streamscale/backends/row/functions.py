"""The rule that turns each operation into a Python function of its inputs and keys.

In these functions, None is null.
"""

import math
import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from functools import partial, reduce
from itertools import count, repeat
from typing import Any

import mmh3
import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import rule_for
from streamscale.backends.arithmetic import DEFINITIONS, INFIX, compiled, tree_of
from streamscale.backends.eager import unknown_category
from streamscale.backends.eager.folds import fold_of
from streamscale.backends.row.expressions import expression
from streamscale.backends.row.values import (
    Function,
    by_value,
    date_parts,
    elements_of,
    instant_of,
    is_missing,
    key_reader,
    over_cell,
    ticks_of,
    to_each,
    to_float,
    to_float32,
    to_vector,
    with_roundings,
)
from streamscale.base import words
from streamscale.base.category_text import spell
from streamscale.base.columns import element_type, float_type, is_sequence
from streamscale.base.shapes import shape_of
from streamscale.graph.nullify import not_a_number


def function_of(node: op.Node, floats: Collection[op.Column]) -> Function:
    """Return a node's function, which gives a list unless the node has exactly one output.

    The columns in `floats` are known to hold Python's floats already.
    """
    if table := op.ByPosition.of(node.operation) if is_sequence(node.inputs[0].dtype) else None:
        function = _by_position(node, table)
    else:
        function = rule_for(_RULES, node, "run on a record")(node, node.operation)
    if isinstance(node.operation, op.ByElement) and is_sequence(node.inputs[0].dtype):
        name = node.inputs[0].name
        return lambda cell, *rest: to_each(name, lambda x: function(x, *rest), cell)
    if isinstance(node.operation, _ON_FLOATS) and not all(x in floats for x in node.inputs):
        return _on_floats(node.inputs, function)
    return function


def _on_floats(inputs: Sequence[op.Column], function: Function) -> Function:
    name, *others = names = [column.name for column in inputs]
    if others:
        return lambda *row: function(*map(to_float, names, row))
    if is_sequence(inputs[0].dtype):
        to_floats = over_cell(inputs[0], partial(to_float, name), "numbers")
        return lambda x, *keys: function(to_floats(x), *keys)
    return lambda x, *keys: function(x if type(x) is float else to_float(name, x), *keys)


def _over(column: op.Column, function: Function) -> Function:
    """Return a function of a column's value, or of each of its elements. None stays None."""

    def of_each(inner: Function) -> Function:
        return lambda row: [None if x is None else inner(x) for x in row]

    for _ in range(len(shape_of(column.dtype)) or is_sequence(column.dtype)):
        function = of_each(function)
    return lambda x: None if x is None else function(x)


def _together(node: op.Node, function: Function) -> Function:
    """Adapt a function from a list of inputs to a list of outputs."""
    if len(node.outputs) == 1:
        return lambda *row: function(row)[0]
    return lambda *row: function(row)


def _arithmetic(node: op.Node, operation: op.Operation) -> Function:
    function = compiled(tree_of(operation), len(node.inputs), _PRIMITIVES)
    if len(node.inputs) == 1:
        return _over(node.inputs[0], function)
    return lambda *row: None if None in row else function(*row)


def _bucket(node: op.Node, bucket: op.Bucket) -> Function:
    edges = bucket.edges.tolist()
    return lambda x: None if x is None or math.isnan(x) else bisect_right(edges, x)


def _round(node: op.Node, rounding: op.Round) -> Function:
    return _over(node.inputs[0], to_float32 if rounding.dtype == pl.Float32 else float)


def _row_norm(node: op.Node, operation: op.RowNorm) -> Function:
    function = partial(_normalize, operation.norm)
    if not is_sequence(node.inputs[0].dtype):
        return _together(node, function)

    def of_cell(cell: Any) -> Any:
        normed = iter(function([x for x in elements_of(cell) if x is not None]) or ())
        return _over(node.inputs[0], lambda _: next(normed))(cell)

    return of_cell


@np.errstate(all="ignore")
def _project(project: op.Project, row: Sequence[float | None]) -> list[float | None]:
    if None in row:
        return [None] * len(project.axes)
    # Unlike `sum`, a running total adds from first to last.
    totals = (project.axes * (np.array(row) - project.center)).cumsum(axis=1)
    return list(totals[:, -1].tolist())


def _projector(node: op.Node, project: op.Project) -> Function:
    if not is_sequence((column := node.inputs[0]).dtype):
        return _on_floats(node.inputs, _together(node, partial(_project, project)))
    function = _together(node, partial(_project, project))
    return lambda cell: function(*to_vector(column.name, cell, len(project.center)))


def _as_array(node: op.Node, operation: op.AsArray) -> Function:
    name, size = node.inputs[0].name, math.prod(shape := operation.shape)
    return lambda cell: np.array(to_vector(name, cell, size), float).reshape(shape).tolist()


def _normalize(norm: str, row: Sequence[float | None] | None) -> list[float | None] | None:
    if row is None:
        return None
    sizes = [abs(x) for x in row if x is not None and math.isfinite(x)]
    largest, length = max(sizes, default=0.0) or 1.0, 1.0
    if norm != "max":
        sizes = [size / largest for size in sizes]
        # `sum` would give other bits, since newer Pythons correct its rounding.
        total = reduce(
            operator.add, map(operator.mul, sizes, sizes) if norm == "l2" else sizes, 0.0
        )
        length = (math.sqrt(total) if norm == "l2" else total) or 1.0
    return [None if x is None else x / largest / length for x in row]


def _fold(fold: op.Fold, *row: Any) -> int:
    return fold_of([None if is_missing(x) else x for x in row], fold.count, fold.precisions)


def _fold_map(node: op.Node, table: op.FoldMap) -> Function:
    find = _finder(node.inputs[:1], table.keys, range(len(table.keys)), None)
    return lambda x, fold: table.default if (at := find(x)) is None else table.values.item(at, fold)


def _past_map(node: op.Node, table: op.PastMap) -> Function:
    find = _finder(node.inputs[:1], table.keys, range(len(table.keys)), -1)

    def past_map(x: Any, ticks: int | None) -> float | None:
        found = float(table.at(find(x), 0 if ticks is None else table.known_at(ticks)))
        return None if math.isnan(found) else found

    return past_map


def _rows(frame: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_list() for column in frame.get_columns()), strict=True)


def _finder(
    columns: Sequence[op.Column], keys: pl.DataFrame, entries: Sequence[Any], default: Any
) -> Function:
    with_roundings(table := dict(zip(_rows(keys), entries, strict=False)), keys.dtypes)
    readers = list(map(key_reader, (column.name for column in columns), keys.dtypes))
    return lambda *row: table.get(tuple(map(operator.call, readers, row)), default)


def _affine(node: op.Node, affine: op.Affine) -> Function:
    if (keyed := affine.keyed) is None or keyed.keys is None:
        return _arithmetic(node, affine)
    pairs = list(zip(keyed.centers.tolist(), keyed.scales.tolist(), strict=True))
    find = _finder(node.keys, keyed.keys, pairs, (affine.center, affine.scale))

    def by_group(value: Any, *keys: Any) -> Any:
        center, scale = find(*keys)
        return None if value is None else (value - center) / scale

    return by_group


def _by_position(node: op.Node, table: op.ByPosition) -> Function:
    column, groups = node.inputs[0], np.moveaxis(table.parameters, 0, -1).tolist()
    find = None if table.keys is None else _finder(node.keys, table.keys, groups, groups[-1])
    fitted = shape_of(column.dtype) or table.shape or (0,)
    fills = table.kind == "fill" and isinstance(column.dtype, pl.Array)

    def walk(function: Function, cell: Any, own: Any, axis: int) -> Any:
        if cell is None and fills:
            cell = [None] * fitted[axis - 1]
        if not cell:
            return cell
        if axis not in table.axis:
            own = repeat(own[0] if table.axis else own)
        elif len(cell) != len(own):
            table.check_shape(column.name, (*fitted[: axis - 1], len(cell), *fitted[axis:]))
        pairs = zip(cell, own, strict=False)
        if axis < len(fitted):
            return [walk(function, part, parameters, axis + 1) for part, parameters in pairs]
        return [function(x, *parameters) for x, parameters in pairs]

    def transformed(cell: Any, *keys: Any) -> Any:
        own = find(*keys) if find else groups[-1]
        made = walk(_AT_A_POSITION[table.kind], cell, own, 1)
        return [made, walk(_AT_A_POSITION["flag"], cell, own, 1)] if table.indicator else made

    return transformed


def _clamp(node: op.Node, clamp: op.Clamp) -> Function:
    if not clamp.groups:
        return _arithmetic(node, clamp)
    bounds, function = _rows(clamp.groups.values), compiled(tree_of(clamp), 3, _PRIMITIVES)
    find = _finder(node.keys, clamp.groups.keys, list(bounds), (clamp.lower, clamp.upper))

    def clamped(value: Any, *group: Any) -> Any:
        lower, upper = find(*group)
        return None if value is None else function(value, lower, upper)

    return clamped


def _fill(node: op.Node, fill: op.Fill) -> Function:
    values, read = fill.fills().to_list(), key_reader(node.inputs[0].name, fill.value.dtype)
    find = fill.groups and _finder(node.keys, fill.groups.keys, values, values[-1])

    def filled(x: Any, *group: Any) -> Any:
        if (key := read(x)) is not None:
            return key
        return find(*group) if find else values[-1]

    return (lambda x, *group: [filled(x, *group), int(is_missing(x))]) if fill.indicator else filled


def _indicators(_: op.Node, indicators: op.Indicators) -> Function:
    codes = [code for code, _ in indicators.named()]
    if indicators.multi_hot:
        return _multi_hot(codes)
    if len(codes) == 1:
        return lambda code: int(code == codes[0])
    places = {code: place for place, code in enumerate(codes)}

    def flags(code: int | None) -> list[int]:
        row = [0] * len(codes)
        if code in places:
            row[places[code]] = 1
        return row

    return flags


def _multi_hot(codes: list[int]) -> Function:
    def flags(listed: list[int | None] | None) -> list[int]:
        held = set(elements_of(listed))
        return [int(code in held) for code in codes]

    return (lambda listed: flags(listed)[0]) if len(codes) == 1 else flags


def _lookup(node: op.Node, lookup: op.Lookup) -> Function:
    column = node.inputs[0].name
    table = dict(zip(lookup.categories.to_list(), count(lookup.start)))
    table.pop(None, None)  # A null only holds a place.
    table.update(zip(lookup.rare.to_list(), repeat(lookup.rare_code)))  # type: ignore[arg-type]
    dtype = lookup.categories.dtype
    table, read = by_value(table, dtype), key_reader(column, dtype)

    def code(value: Any) -> int | None:
        key = read(value)
        found: int | None = table.get(key)
        if found is not None:
            return found
        if key is None and not lookup.missing_is_unknown:
            return lookup.missing_code
        if lookup.strict:
            raise unknown_category(column, value)
        return lookup.unknown_code

    return over_cell(node.inputs[0], code) if is_sequence(node.inputs[0].dtype) else code


def _nullify(node: op.Node, operation: op.Nullify) -> Function:
    column = node.inputs[0]
    dtype, parse_as = operation.result_type(column.dtype), operation.parse_as
    # A record's numbers have no width, and need not be of the kind that was fitted.
    floats = _held(operation, pl.Float64()) | _held(operation, float_type(dtype))
    others = {*operation.values, *(() if dtype.is_float() else _held(operation, dtype))}
    read, blanks = key_reader(column.name, dtype), set(operation.blanks)

    def cleaned(value: Any) -> Any:
        if parse_as and isinstance(value, str):
            text = value.strip()
            value = None if text in blanks else _parsed(column.name, text, parse_as)
        if (key := read(value)) is None:
            return value if isinstance(value, float) and dtype.is_float() else None
        on_the_clock = key.replace(tzinfo=None) if isinstance(key, datetime) else key
        if dtype != pl.Boolean and on_the_clock in (floats if isinstance(key, float) else others):
            return None
        return value if dtype.is_float() else key

    return cleaned


def _read_number(node: op.Node, operation: op.ReadNumber) -> Function:
    name = node.inputs[0].name
    return lambda x: operation.read_one(name, x) if isinstance(x, str) else to_float(name, x)


def _held(operation: op.Nullify, dtype: pl.DataType) -> set[Any]:
    return set(by_value(dict.fromkeys(x.item() for x in operation.each_in(dtype)), dtype))


def _parsed(column: str, text: str, dtype: pl.DataType) -> float:
    try:
        if text.isascii() and "_" not in text:  # Python would read more than a frame does.
            return int(re.sub(r"\.0*$", "", text)) if dtype.is_integer() else float(text)
    except ValueError:
        pass
    raise not_a_number(column, text, dtype)


def _reader(column: op.Column) -> Function:
    """Return a column's reader. Numbers use that of integers, which leaves any number as it is."""
    dtype = element_type(column.dtype)
    return key_reader(column.name, pl.Int64() if dtype.is_numeric() else dtype)


def _hash_code(node: op.Node, hashing: op.HashCode) -> Function:
    read, count = _reader(node.inputs[0]), hashing.count

    def code(value: Any) -> int | None:
        if (key := read(value)) is None:
            return None
        return abs(mmh3.hash(key if isinstance(key, bytes) else spell(key).encode())) % count

    return code


def _tokenize(node: op.Node, operation: op.Tokenize) -> Function:
    read, arguments = key_reader(node.inputs[0].name, pl.String()), operation.arguments
    return lambda x: None if (text := read(x)) is None else words.tokens_of(text, *arguments)


def _measure_text(node: op.Node, _: op.MeasureText) -> Function:
    read = key_reader(node.inputs[0].name, pl.String())
    return lambda x: words.measures_of(read(x) or "")


def _summarize(total: str, numbers: list[float] | None) -> list[float]:
    if not numbers:
        return [0.0] * 3
    size = math.sqrt(len(numbers)) if total == "sum" else len(numbers)
    return [reduce(operator.add, numbers, 0.0) / size, min(numbers) + 0.0, max(numbers) + 0.0]


def _join(node: op.Node, _: op.Join) -> Function:
    readers, escapes = list(map(_reader, node.inputs)), str.maketrans(dict(op.Join.ESCAPES))

    def part(read: Function, value: Any) -> str:
        return op.Join.NULL if (key := read(value)) is None else spell(key).translate(escapes)

    return lambda *row: op.Join.BETWEEN.join(map(part, readers, row))


def _exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def _pow(base: float, exponent: float) -> float:
    try:
        return math.pow(base + 0.0, exponent)
    except (ValueError, OverflowError):
        with np.errstate(all="ignore"):
            return float(np.float_power(base + 0.0, exponent))


# Python raises an error where IEEE arithmetic gives an infinity or NaN, so these guard against it.
_PRIMITIVES: dict[str, Function | str] = {
    **INFIX,
    "number": float,
    "table": tuple,
    "/": lambda a, b: a / b if b else a * math.inf,
    "pow": _pow,
    "abs": abs,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "log": lambda x: math.log(x) if x > 0 else math.nan if x else -math.inf,
    "log1p": math.log1p,
    "exp": _exp,
    "sin": lambda x: math.sin(x) if math.isfinite(x) else math.nan,
    "cos": lambda x: math.cos(x) if math.isfinite(x) else math.nan,
    "floor": lambda x: x // 1.0 if math.isfinite(x) else x,
    "copysign": math.copysign,
    "is_nan": math.isnan,
    "is_finite": math.isfinite,
    "choose": "({1} if {0} else {2})",
    "search": lambda x, table: bisect_right(table, x) - 1,
    "pick": "{1}[{0}]",
}

_AT_A_POSITION: dict[str, Function] = {
    "scale": lambda x, center, scale: None if x is None else (x - center) / scale,
    "clamp": lambda x, low, high: None if x is None else min(max(x, low), high),
    "fill": lambda x, value: value if is_missing(x) else x,
    "flag": lambda x, _: int(is_missing(x)),
}

_ON_FLOATS = (*DEFINITIONS, op.Bucket, op.ByPosition, op.Round, op.RowNorm)

_RULES: dict[type, Callable[[op.Node, Any], Function]] = {
    **dict.fromkeys(DEFINITIONS, _arithmetic),
    op.Affine: _affine,
    op.AsArray: _as_array,
    op.Bucket: _bucket,
    op.Clamp: _clamp,
    op.Copy: lambda *_: lambda value: value,
    op.DateParts: lambda node, parts: date_parts(node.inputs[0].name, parts),
    op.Fill: _fill,
    op.Fold: lambda _, fold: partial(_fold, fold),
    op.FoldMap: _fold_map,
    op.Instant: lambda _, reading: partial(instant_of, reading.format),
    op.Blocks: lambda _, blocks: lambda t: 0 if t is None else bisect_left(blocks.lasts, t),
    op.PastMap: _past_map,
    op.HashCode: _hash_code,
    op.Indicators: _indicators,
    op.Join: _join,
    op.Lookup: _lookup,
    op.Map: lambda node, x: _finder(node.inputs, x.keys, x.values.tolist(), x.default),
    op.MeasureText: _measure_text,
    op.Nullify: _nullify,
    op.Project: _projector,
    op.ReadNumber: _read_number,
    op.Round: _round,
    op.RowExpression: lambda _, operation: expression(operation),
    op.RowNorm: _row_norm,
    op.Summarize: lambda _, operation: partial(_summarize, operation.total),
    op.Tokenize: _tokenize,
    op.Ticks: lambda node, operation: partial(ticks_of, node.inputs[0].name, operation),
}
