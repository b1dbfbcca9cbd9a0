"""The rules that turn each operation into SQL expressions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import refusal, rule_for
from streamscale.backends.arithmetic import DEFINITIONS, tree_of
from streamscale.backends.sql import dates, dialects, windows
from streamscale.backends.sql.expressions import Translation, tree_as_sql
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import (
    Sql,
    call,
    cases,
    double,
    flag,
    is_finite,
    literal,
    search,
)
from streamscale.backends.sql.tables import MOST_BRANCHES, by_key, by_range, ranges
from streamscale.base import gaps

_NUMBER = "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$"
_MOST_TERMS = 50  # Parsers recurse once for each term of an expression, and some stop at 100.


def lower(query: Query, node: op.Node, read: list[Sql]) -> list[Sql]:
    """Return a node's outputs, given its inputs and then its keys."""
    rule = rule_for(_RULES, node, "be exported to SQL")
    if isinstance(node.operation, _ON_DOUBLES):
        for place, column in enumerate(node.inputs):
            if column.is_raw or column.dtype != pl.Float64:
                read[place] = double(read[place])
    made = rule(query, node, node.operation, *read)
    return made if isinstance(made, list) else [made]


def _arithmetic(query: Query, _: op.Node, operation: op.Operation, *inputs: Sql) -> Sql:
    return tree_as_sql(query, tree_of(operation), inputs, guard=isinstance(operation, op.Formula))


def _affine(query: Query, node: op.Node, operation: op.Affine, x: Sql, *keys: Sql) -> Sql:
    if (keyed := operation.keyed) is None or keyed.keys is None:  # Lists are refused earlier.
        return _arithmetic(query, node, operation, x)
    center = by_key(query, keyed.keys, keys, keyed.centers.tolist(), operation.center)
    scale = by_key(query, keyed.keys, keys, keyed.scales.tolist(), operation.scale)
    return exp.paren(x - double(center), copy=False) / double(scale)


def _clamp(query: Query, node: op.Node, clamp: op.Clamp, x: Sql, *keys: Sql) -> Sql:
    ends = clamp.bounds().tolist() if clamp.groups else []
    bounds = query.all_named([_by_group(query, clamp.groups, keys, end) for end in ends])
    return _arithmetic(query, node, clamp, x, *bounds)


def _bucket(query: Query, _: op.Node, bucket: op.Bucket, x: Sql) -> Sql:
    x, edges = query.named(x), bucket.edges.tolist()
    found = by_range(query, x, edges, range(len(edges) + 1))
    return cases([(query.is_missing(x, pl.Float64()), exp.cast(exp.null(), "INT"))], found)


def _round(query: Query, _: op.Node, rounding: op.Round, x: Sql) -> Sql:
    if rounding.dtype != pl.Float32 or query.dialect == "bigquery":
        return x
    single = exp.cast(x, "FLOAT", copy=False)
    return double(single) if query.dialect == "mysql" else single  # MySQL would send six digits.


def _fill(query: Query, node: op.Node, fill: op.Fill, x: Sql, *keys: Sql) -> Sql:
    missing = query.is_missing(x, node.inputs[0].dtype)
    value = _by_group(query, fill.groups, keys, fill.fills().to_list())
    filled = cases([(missing, value)], double(x) if fill.value.dtype.is_float() else x)
    return [filled, flag(missing)] if fill.indicator else filled


def _map(query: Query, _: op.Node, table: op.Map, *inputs: Sql) -> Sql:
    return double(by_key(query, table.keys, inputs, table.values.tolist(), table.default))


def _nullify(query: Query, node: op.Node, operation: op.Nullify, x: Sql) -> Sql:
    dtype = node.inputs[0].dtype
    if dtype == pl.String and operation.parse_as:
        trimmed = call("TRIM", exp.cast(x, "TEXT"))
        x = _parsed(query, _without(trimmed, query.comparable(trimmed, dtype), operation.blanks))
    elif dtype == pl.Null:  # The table may hold any type.
        x = _without(x, query.comparable(exp.cast(x, "TEXT"), pl.String()), operation.texts)
    dtype = operation.result_type(dtype)
    held = operation.held_by(pl.Float64() if dtype in (pl.Null, pl.Float32) else dtype)
    if dtype == pl.Float32:  # The table may hold it as either width.
        held.append(operation.held_by(dtype).cast(pl.Float64))
    return _without(x, query.comparable(x, dtype), held.unique(maintain_order=True).to_list())


def _read_number(query: Query, node: op.Node, operation: op.ReadNumber, x: Sql) -> Sql:
    if (dtype := node.inputs[0].dtype) != pl.String:
        return double(x)
    if not operation.plain_gaps:
        reason = "it reads more than plain numbers from text. Convert the column before the fit"
        raise refusal(node, "SQL", reason)
    text = query.named(call("TRIM", exp.cast(x, "TEXT")))
    words = query.comparable(call("LOWER", text), dtype)
    present = _without(
        _without(text, words, gaps.WORDS), query.comparable(text, dtype), operation.plain_gaps
    )
    return _parsed(query, present)


def _parsed(query: Query, text: Sql) -> Sql:
    """Read text as a number. MySQL and SQLite would read `nan` and any other word as zero."""
    if query.has_nan:
        return double(text)
    text = query.named(text)
    if query.dialect == "mysql":
        is_number = exp.Anonymous(this="REGEXP_LIKE", expressions=[text.copy(), literal(_NUMBER)])
        above = below = dialects.overflow()
    else:  # SQLite converts text for a comparison only if all of it is a number.
        is_number, above, below = double(text).eq(text), literal(math.inf), literal(-math.inf)
    word = call("LOWER", text)
    branches = [
        (is_number, double(text)),
        (word.isin("inf", "+inf", "infinity", "+infinity"), above),
        (word.isin("-inf", "-infinity"), below),
    ]
    return query.named(cases(branches, exp.null()))


def _without(x: Sql, compared: Sql, stand_ins: Sequence[object]) -> Sql:
    return cases([(compared.isin(*map(literal, stand_ins)), exp.null())], x) if stand_ins else x


def _join(_: Query, node: op.Node, join: op.Join, *read: Sql) -> Sql:
    parts = [
        exp.Coalesce(this=_text(node, x, column.dtype), expressions=[literal(op.Join.NULL)])
        for x, column in zip(read, node.inputs, strict=True)
    ]
    pieces = [piece for part in parts for piece in (literal(op.Join.BETWEEN), part)][1:]
    return reduce(lambda left, right: exp.DPipe(this=left, expression=right), pieces)


def _text(node: op.Node, x: Sql, dtype: pl.DataType) -> Sql:
    text: Sql = exp.cast(x, "TEXT")
    if dtype == pl.String:
        for old, new in op.Join.ESCAPES:
            text = exp.Anonymous(this="REPLACE", expressions=[text, literal(old), literal(new)])
        return text
    if dtype == pl.Boolean:
        return cases([(x, literal("True")), (exp.not_(x), literal("False"))], exp.null())
    if dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128):
        whole = exp.cast(x, "BIGINT")  # One gap makes pandas store whole numbers as floats.
        return cases([(x.eq(whole), exp.cast(whole, "TEXT"))], text)
    reason = f"databases spell {dtype} in ways of their own. Cross text, whole numbers or flags"
    raise refusal(node, "SQL", reason)


def _interpolate(query: Query, _: op.Node, operation: op.Interpolate, x: Sql) -> Sql:
    """Search once, with a line at each leaf. The shared tree would search for each table."""
    x, query.needs_fences = query.named(x), True
    knots, at, after, slopes = (part.tolist() for part in operation.segments())
    if len(knots) > MOST_BRANCHES:
        # Levels are written as counts of steps, which are shorter. Each slope rises by one step.
        steps, (table, low, high) = len(operation.knots) - 1, ranges(query, x, knots)
        halves = query.column_of(table, [round(level * 2 * steps) for level in at])
        passed = query.column_of(table, [round(level * steps) for level in after])
        branches = [
            (exp.not_(is_finite(x), copy=False).or_(x.is_(exp.null())), x),
            (low.is_(exp.null()), literal(0.0)),
            (high.is_(exp.null()), literal(1.0)),
            (x.eq(low), double(halves) / literal(2.0 * steps)),
        ]
        line = (passed + (x - low) / (high - low)) / literal(float(steps))
        return query.named(cases(branches, line))
    leaves = [literal(0.0)]
    for knot, level, start, slope in zip(knots, at, after, slopes, strict=True):
        is_last = knot == knots[-1]
        line = literal(1.0 if is_last else start)
        if not is_last:
            line = line + (x - literal(knot)) * literal(slope)
        jumps = is_last or level != start
        leaves.append(cases([(x.eq(literal(knot)), literal(level))], line) if jumps else line)
    return cases([(is_finite(x), search(x, knots, leaves))], x)


def _lookup(query: Query, node: op.Node, lookup: op.Lookup, x: Sql) -> Sql:
    dtype = node.inputs[0].dtype
    known, codes = lookup.essential().table()
    found = by_key(query, known.to_frame(), [x], codes.to_list(), lookup.unknown_code)
    return cases([(query.is_missing(x, dtype), literal(lookup.code_when_missing))], found)


def _by_group(
    query: Query, groups: op.Groups | None, keys: Sequence[Sql], values: list[Any]
) -> Sql:
    """Return the value of the row's group. The last value is for groups that are not listed."""
    *own, overall = values
    return by_key(query, groups.keys, keys, own, overall) if groups else literal(overall)


def _reduced(query: Query, rows: list[list[Sql]], join: Callable[[list[Sql]], Sql]) -> list[Sql]:
    """Join each row's terms from first to last, carrying the results so far between subqueries."""
    while len(rows[0]) > _MOST_TERMS:
        so_far = query.all_named([join(row[:_MOST_TERMS]) for row in rows])
        rows = [[start, *row[_MOST_TERMS:]] for start, row in zip(so_far, rows, strict=True)]
    return list(map(join, rows))


def _sum(terms: list[Sql]) -> Sql:
    return reduce(lambda total, term: exp.Add(this=total, expression=term), terms)


def _greatest(terms: list[Sql]) -> Sql:
    first, *rest = (term.copy() for term in terms)
    return exp.Greatest(this=first, expressions=rest, ignore_nulls=True) if rest else first


def _project(query: Query, _: op.Node, project: op.Project, *inputs: Sql) -> list[Sql]:
    centred = query.all_named(
        list(map(operator.sub, inputs, map(literal, project.center.tolist())))
    )
    rows = [list(map(operator.mul, centred, map(literal, axis))) for axis in project.axes.tolist()]
    return _reduced(query, rows, _sum)


def _row_norm(query: Query, _: op.Node, operation: op.RowNorm, *inputs: Sql) -> list[Sql]:
    def or_one(divisor: Sql) -> Sql:
        divisor = query.named(divisor)
        return cases([(divisor > literal(0.0), divisor)], literal(1.0))

    norm, query.needs_fences = operation.norm, True
    sizes = query.all_named([cases([(is_finite(x), call("ABS", x))], literal(0.0)) for x in inputs])
    largest = query.named(or_one(*_reduced(query, [sizes], _greatest)))
    if norm == "max":
        return [x / largest for x in inputs]
    shares = [size / largest for size in sizes]
    [total] = _reduced(query, [[s * s for s in shares] if norm == "l2" else shares], _sum)
    length = query.named(or_one(call("SQRT", total) if norm == "l2" else total))
    return [x / largest / length for x in inputs]


_ON_DOUBLES = (*DEFINITIONS, op.Bucket, op.Project, op.Round, op.RowNorm)

# A rule returns a list if its operation can have several outputs.
_RULES: dict[type, Callable[..., Sql]] = {
    **dict.fromkeys(DEFINITIONS, _arithmetic),
    op.Affine: _affine,
    op.Bucket: _bucket,
    op.Clamp: _clamp,
    op.Copy: lambda query, node, copy, x: x,
    op.DateParts: dates.date_parts,
    op.Fill: _fill,
    op.Indicators: lambda query, node, hot, x: [flag(x.eq(code)) for code, _ in hot.named()],
    op.Interpolate: _interpolate,
    op.Join: _join,
    op.Lookup: _lookup,
    op.Map: _map,
    op.Nullify: _nullify,
    op.Previous: windows.previous,
    op.Project: _project,
    op.ReadNumber: _read_number,
    op.Rolling: windows.rolling,
    op.Round: _round,
    op.RowExpression: lambda query, node, _, *read: Translation(query, node, read).result(),
    op.RowNorm: _row_norm,
    op.Ticks: windows.ticks,
}
