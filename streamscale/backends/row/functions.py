"""Each node as a plain Python function of its inputs and keys, where None is null."""

import math
import operator
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce
from itertools import count, repeat
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import normal
from streamscale.backends.eager import unknown_category
from streamscale.backends.folds import fold_of
from streamscale.backends.row import stateless
from streamscale.backends.row.dates import date_parts
from streamscale.backends.row.expressions import expression
from streamscale.backends.row.values import (
    Function,
    by_value,
    is_missing,
    key_reader,
    to_each,
    to_float,
    to_float32,
    to_floats,
    with_roundings,
)
from streamscale.base.columns import is_sequence, uneven_lengths


def function_of(node: op.Node, floats: Collection[op.Column]) -> Function:
    """It gives one value if the node has one output, and else a list.

    The columns in `floats` are sure to hold Python's floats already.
    """
    first = node.inputs[0]
    match operation := node.operation:
        case op.Nullify():
            return stateless.nullify(first, operation)
        case op.HashCode(buckets):
            return stateless.hash_code(first, buckets)
        case op.Join():
            return stateless.join(node.inputs)
        case op.Copy():
            return lambda value: value
        case op.Fill():
            return _fill(node, operation)
        case op.Lookup() if is_sequence(first.dtype):
            return partial(to_each, first.name, _lookup(first.name, operation))
        case op.Lookup():
            return _lookup(first.name, operation)
        case op.Indicators(multi_hot=multi_hot):
            codes = [code for code, _ in operation.named()]
            return _multi_hot(codes) if multi_hot else _indicators(codes)
        case op.RowExpression():
            return expression(operation)
        case op.DateParts():
            return date_parts(first.name, operation)
        case op.Map(keys, values, default):
            return _finder(node.inputs, keys, values.tolist(), default)
        case op.Fold():
            return partial(_fold, operation)
        case op.FoldMap(keys, values, default):
            find = _finder([first], keys, range(len(keys)), None)
            return lambda x, fold: default if (at := find(x)) is None else values.item(at, fold)
        case op.Affine(keyed=op.Keyed()):
            function = _keyed(node, operation)
        case op.Clamp(lower, upper, groups=op.Groups(keys, bounds)):
            function = _clamp_by_group(node, keys, [*_rows(bounds), (lower, upper)])
        case op.RowNorm(norm) if is_sequence(first.dtype):
            function = partial(_normalize, norm)
        case op.RowNorm(norm):
            function = _together(partial(_normalize, norm), len(node.outputs))
        case op.Project():
            function = _together(partial(_project, operation), len(node.outputs))
        case op.Formula(inputs=width) if width > 1:
            function = _together(partial(_formula, operation), 1)
        case _:
            function = _over(first, _function(operation))
    return function if all(x in floats for x in node.inputs) else _on_floats(node.inputs, function)


def _on_floats(inputs: Sequence[op.Column], function: Function) -> Function:
    name, *others = names = [column.name for column in inputs]
    if others:
        return lambda *row: function(*map(to_float, names, row))
    if is_sequence(inputs[0].dtype):
        return lambda x, *keys: function(to_floats(name, x), *keys)
    return lambda x, *keys: function(x if type(x) is float else to_float(name, x), *keys)


def _over(column: op.Column, function: Function) -> Function:
    """Apply to a value, or to each element; None stays None."""
    if is_sequence(column.dtype):
        return lambda row: (
            None if row is None else [None if x is None else function(x) for x in row]
        )
    return lambda x: None if x is None else function(x)


def _together(function: Function, outputs: int) -> Function:
    return (lambda *row: function(row)[0]) if outputs == 1 else lambda *row: function(row)


def _function(operation: op.Operation) -> Function:
    match operation:
        case op.Affine(center, scale):
            return lambda x: (x - center) / scale
        case op.Stretch(width, addend=addend):
            return lambda x: x * width + addend
        case op.Clamp(lower, upper):
            low, high = -math.inf if lower is None else lower, math.inf if upper is None else upper
            return lambda x: low if x < low else high if x > high else x
        case op.SignedLog():
            return lambda x: math.copysign(math.log1p(abs(x)), x)
        case op.PowerTransform():
            return lambda x: operation.evaluate(x, _MEANINGS, lambda a, b, c, d: c if a < b else d)
        case op.Interpolate():
            return _interpolation(*(part.tolist() for part in operation.segments()))
        case op.Probit():
            return _probit
        case op.Bucket():
            edges = operation.edges.tolist()
            return lambda x: None if math.isnan(x) else bisect_right(edges, x)
        case op.Formula():
            return lambda x: _formula(operation, [x])[0]
        case op.Round(dtype):
            return to_float32 if dtype == pl.Float32 else float
    raise AssertionError(operation)


def _interpolation(
    knots: list[float], at: list[float], after: list[float], slopes: list[float]
) -> Function:
    def level(x: float) -> float:
        if not math.isfinite(x):
            return x
        if not knots[0] < x <= knots[-1]:
            return float(x > knots[-1])
        knot = bisect_right(knots, x) - 1
        return at[knot] if x == knots[knot] else after[knot] + (x - knots[knot]) * slopes[knot]

    return level


def _probit(level: float) -> float:
    if not math.isfinite(level):
        return level
    held = min(max(level, op.Probit.MARGIN), 1 - op.Probit.MARGIN)
    q = held - 0.5
    if abs(q) <= normal.CENTRAL_REACH:
        return float(normal.central(q))
    return math.copysign(normal.tail(math.sqrt(-math.log(min(held, 1 - held)))), q)


def _exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


# Python raises where IEEE arithmetic gives an infinity or NaN.
_MEANINGS: dict[str, Function] = {
    "number": float,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "abs": abs,
    "/": lambda a, b: a / b if b else a * math.inf,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "log": lambda x: math.log(x) if x > 0 else math.nan if x else -math.inf,
    "exp": _exp,
}


def _formula(formula: op.Formula, row: Sequence[float | None]) -> list[float | None]:
    return [None if None in row else formula.evaluate(row, _MEANINGS)]


@np.errstate(all="ignore")
def _project(project: op.Project, row: Sequence[float | None]) -> list[float | None]:
    if None in row:
        return [None] * len(project.axes)
    # Unlike `sum`, a running total adds from first to last.
    totals = (project.axes * (np.array(row) - project.center)).cumsum(axis=1)
    return list(totals[:, -1].tolist())


def _normalize(norm: str, row: Sequence[float | None] | None) -> list[float | None] | None:
    if row is None:
        return None
    sizes = [abs(x) for x in row if x is not None and math.isfinite(x)]
    largest, length = max(sizes, default=0.0) or 1.0, 1.0
    if norm != "max":
        sizes = [size / largest for size in sizes]
        # Not `sum`, which corrects its rounding in newer Pythons.
        total = reduce(
            operator.add, map(operator.mul, sizes, sizes) if norm == "l2" else sizes, 0.0
        )
        length = (math.sqrt(total) if norm == "l2" else total) or 1.0
    return [None if x is None else x / largest / length for x in row]


def _fold(fold: op.Fold, *row: Any) -> int:
    return fold_of([None if is_missing(x) else x for x in row], fold.count, fold.precisions)


def _rows(frame: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_list() for column in frame.get_columns()), strict=True)


def _finder(
    columns: Sequence[op.Column], keys: pl.DataFrame, entries: Sequence[Any], default: Any
) -> Function:
    with_roundings(table := dict(zip(_rows(keys), entries, strict=False)), keys.dtypes)
    readers = list(map(key_reader, (column.name for column in columns), keys.dtypes))
    return lambda *row: table.get(tuple(map(operator.call, readers, row)), default)


def _keyed(node: op.Node, affine: op.Affine) -> Function:
    keyed, column = affine.keyed, node.inputs[0]
    assert keyed is not None
    pairs = list(zip(keyed.centers.tolist(), keyed.scales.tolist(), strict=True))
    if keyed.keys is None:

        def by_position(row: Any) -> Any:
            if row and len(row) != len(pairs):
                raise uneven_lengths(column.name, len(row), len(pairs))
            return row and [
                None if x is None else (x - center) / scale
                for x, (center, scale) in zip(row, pairs, strict=True)
            ]

        return by_position

    find = _finder(node.keys, keyed.keys, pairs, (affine.center, affine.scale))
    is_list = is_sequence(column.dtype)

    def by_group(value: Any, *keys: Any) -> Any:
        center, scale = find(*keys)
        if is_list and value is not None:
            return [None if x is None else (x - center) / scale for x in value]
        return None if value is None else (value - center) / scale

    return by_group


def _clamp_by_group(node: op.Node, keys: pl.DataFrame, bounds: list[tuple[Any, ...]]) -> Function:
    find = _finder(node.keys, keys, bounds, bounds[-1])

    def clamped(value: Any, *group: Any) -> Any:
        low, high = find(*group)
        return _over(node.inputs[0], lambda x: low if x < low else high if x > high else x)(value)

    return clamped


def _fill(node: op.Node, fill: op.Fill) -> Function:
    values, read = fill.fills().to_list(), key_reader(node.inputs[0].name, fill.value.dtype)
    find = fill.groups and _finder(node.keys, fill.groups.keys, values, values[-1])

    def filled(x: Any, *group: Any) -> Any:
        if (key := read(x)) is not None:
            return key
        return find(*group) if find else values[-1]

    return (lambda x, *group: [filled(x, *group), int(is_missing(x))]) if fill.indicator else filled


def _indicators(codes: list[int]) -> Function:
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
        held = set(listed or ())
        return [int(code in held) for code in codes]

    return (lambda listed: flags(listed)[0]) if len(codes) == 1 else flags


def _lookup(column: str, lookup: op.Lookup) -> Function:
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

    return code
