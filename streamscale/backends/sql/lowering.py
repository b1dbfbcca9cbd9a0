"""Each operation as SQL expressions."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import normal
from streamscale.backends.export import refusal
from streamscale.backends.sql import mysql, spark
from streamscale.backends.sql.expressions import Translation
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import (
    Sql,
    affine,
    call,
    cases,
    double,
    flag,
    is_finite,
    is_zero,
    literal,
    search,
)
from streamscale.base.dates import MINUTE, offset_of
from streamscale.base.keys import with_roundings

_NUMBER = "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$"


def nullify(query: Query, x: Sql, dtype: pl.DataType, operation: op.Nullify) -> Sql:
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


def _parsed(query: Query, text: Sql) -> Sql:
    """MySQL and SQLite would read `nan`, `inf` and every other word as zero."""
    if query.has_nan:
        return double(text)
    text = query.named(text)
    if query.dialect == "mysql":
        is_number = exp.Anonymous(this="REGEXP_LIKE", expressions=[text.copy(), literal(_NUMBER)])
        above = below = mysql.overflow()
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


def join(node: op.Node, read: Sequence[Sql]) -> Sql:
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


_DIALECTS = ("duckdb", "postgres")
_FIELDS = {"weekday": "isodow", "dayofyear": "doy"}


def date_parts(node: op.Node, operation: op.DateParts, x: Sql, dialect: str) -> list[Sql]:
    dtype = node.inputs[0].dtype
    if dialect not in _DIALECTS or not dtype.is_temporal():
        reason = "it reads text. Cast the column to dates before the fit"
        if dtype.is_temporal():
            reason = f"it is written only for {' and '.join(_DIALECTS)}, not for {dialect}"
        raise refusal(node, "SQL", reason)
    if dtype == pl.Date:  # PostgreSQL has no hour for a date.
        x = exp.cast(x, "TIMESTAMP")
    offset = offset_of(operation.zone)
    zone = operation.target_zone if offset is None else "UTC"
    shown: Sql = exp.AtTimeZone(this=x.copy(), zone=exp.Literal.string(zone)) if zone else x
    if offset:  # PostgreSQL would read the sign of such a zone the other way round.
        minutes = exp.Interval(this=exp.Literal.string(offset // MINUTE), unit=exp.var("MINUTE"))
        shown = exp.Add(this=exp.paren(shown), expression=minutes)
    return [_extract(part, x if part == "epoch" else shown) for part in operation.parts]


def _extract(part: str, x: Sql) -> Sql:
    field = exp.var(_FIELDS.get(part, part).upper())
    return double(exp.Extract(this=field, expression=x.copy()))


_MOST_TERMS = 50  # In one expression. Parsers recurse once for each, and some stop at a hundred.
_EXP_RANGE = (-745.1332191019411, 709.782712893384)  # Beyond it, PostgreSQL raises an error.


def lower(query: Query, node: op.Node, read: list[Sql]) -> list[Sql]:
    x, dtype = read[0], node.inputs[0].dtype
    match operation := node.operation:
        case op.DateParts():
            return date_parts(node, operation, x, query.dialect)
        case op.RowExpression():
            return [Translation(query, node, read, _meanings(query)).result()]
        case op.Nullify():
            return [nullify(query, x, dtype, operation)]
        case op.Join():
            return [join(node, read)]
        case op.Copy():
            return [x]
        case op.Indicators():
            return [flag(x.eq(code)) for code, _ in operation.named()]
        case op.Lookup():
            return [_lookup(query, x, dtype, operation)]
        case op.Fill(fill, indicator):
            missing, kept = query.is_missing(x, dtype), double(x) if fill.dtype.is_float() else x
            value = _by_group(query, operation.groups, read[1:], operation.fills().to_list())
            filled = cases([(missing, value)], kept)
            return [filled, flag(missing)] if indicator else [filled]
        case op.Map(keys, values, default) if spark.is_long(query, keys):
            return [double(spark.joined(query, keys, read, values, default))]
        case op.Map(keys, values, default):
            entries = _branches(query, keys, read, list(map(literal, values.tolist())))
            return [double(cases(list(entries), literal(default)))]

    numbers = [
        value if column.dtype == pl.Float64 and not column.is_raw else double(value)
        for column, value in zip(node.inputs, read, strict=False)
    ]
    match operation:
        case op.Affine(center, scale, op.Keyed(centers, scales, pl.DataFrame() as keys)):
            if spark.is_long(query, keys):
                joined = partial(spark.joined, query, keys, read[1:])
                return [(numbers[0] - joined(centers, center)) / joined(scales, scale)]
            own = map(partial(affine, numbers[0]), centers.tolist(), scales.tolist())
            groups = _branches(query, keys, read[1:], list(own))
            return [cases(list(groups), affine(numbers[0], center, scale))]
        case op.Clamp(groups=op.Groups() as table):
            ends = [_by_group(query, table, read[1:], end) for end in operation.bounds().tolist()]
            return [_clamp(query, numbers[0], *query.all_named(ends))]
        case op.Formula():
            return [operation.evaluate(numbers, _meanings(query))]
        case op.Project():
            return _project(query, numbers, operation)
        case op.RowNorm(norm):
            return _normalize(query, numbers, norm)
    return [_arithmetic(query, numbers[0], operation)]


def _arithmetic(query: Query, x: Sql, operation: op.Operation) -> Sql:
    match operation:
        case op.Affine(center, scale):
            return affine(x, center, scale)
        case op.Stretch(width, start):
            return x * literal(width) + literal(start)
        case op.Clamp(lower, upper):
            return _clamp(
                query, x, *(end if end is None else literal(end) for end in (lower, upper))
            )
        case op.PowerTransform():
            return _bend(query, x, operation)
        case op.SignedLog():
            size, one = call("ABS", x), literal(1.0)
            # SQL has no log1p, and adding 1 would round a small value away.
            series = x * (one - size * (literal(0.5) - size * literal(1 / 3)))
            is_tiny, below_zero = size < literal(1e-4), -call("LN", one - x)
            return cases([(is_tiny, series), (x < 0, below_zero)], call("LN", one + x))
        case op.Interpolate():
            return _interpolate(query, query.named(x), operation)
        case op.Probit():
            return _probit(query, x)
        case op.Bucket(edges):
            x = query.named(x)
            found = search(x, edges.tolist(), [literal(n) for n in range(len(edges) + 1)])
            no_bin = exp.cast(exp.null(), "INT")
            return cases([(query.is_missing(x, pl.Float64()), no_bin)], found)
        case op.Round(dtype) if dtype == pl.Float32 and query.dialect != "bigquery":
            single = exp.cast(x, "FLOAT", copy=False)
            return double(single) if query.dialect == "mysql" else single  # It sends six digits.
        case op.Round():
            return x
    raise AssertionError(operation)


def _clamp(query: Query, x: Sql, lower: Sql | None, upper: Sql | None) -> Sql:
    branches = [(query.is_missing(x, pl.Float64()), x)]
    branches += [] if lower is None else [(x < lower, lower)]
    branches += [] if upper is None else [(x > upper, upper)]
    return cases(branches, x)


def _bend(query: Query, x: Sql, bend: op.PowerTransform) -> Sql:
    """The curve discards a logarithm of zero and a quotient by it, so neither needs an infinity."""

    def not_zero(x: Sql) -> Sql:
        return exp.Nullif(this=x.copy(), expression=literal(0.0))

    meanings = _meanings(query)
    meanings |= {"log": lambda x: call("LN", not_zero(x)), "/": lambda a, b: a / not_zero(b)}
    return bend.evaluate(query.named(x), meanings, partial(_if_below, query))


def _if_below(query: Query, a: Sql, b: Sql, then: Sql, otherwise: Sql) -> Sql:
    query.needs_fences = True
    return query.named(cases([(a < b, then)], otherwise))


def _interpolate(query: Query, x: Sql, operation: op.Interpolate) -> Sql:
    query.needs_fences = True
    knots, at, after, slopes = (part.tolist() for part in operation.segments())
    leaves = [literal(0.0)]
    for knot, level, start, slope in zip(knots, at, after, slopes, strict=True):
        is_last = knot == knots[-1]
        line = literal(1.0 if is_last else start)
        if not is_last:
            line = line + (x - literal(knot)) * literal(slope)
        jumps = is_last or level != start
        leaves.append(cases([(x.eq(literal(knot)), literal(level))], line) if jumps else line)
    return cases([(is_finite(x), search(x, knots, leaves))], x)


def _probit(query: Query, x: Sql) -> Sql:
    low, high, one = literal(op.Probit.MARGIN), literal(1 - op.Probit.MARGIN), literal(1.0)
    level = query.named(cases([(x < low, low), (x > high, high)], x))
    q = level - literal(0.5)
    depth = query.named(call("SQRT", -call("LN", cases([(q < 0, level)], one - level))))
    tail = normal.tail(depth, literal)
    is_central = call("ABS", q) <= literal(normal.CENTRAL_REACH)
    z = cases([(is_central, normal.central(q, literal)), (q < 0, -tail)], tail)
    return cases([(is_finite(x), z)], x)


def _lookup(query: Query, x: Sql, dtype: pl.DataType, lookup: op.Lookup) -> Sql:
    known, codes = lookup.essential().table()
    found = literal(lookup.unknown_code)
    if spark.is_long(query, known):
        found = spark.joined(query, known.to_frame(), [x], codes.to_numpy(), lookup.unknown_code)
    elif len(known):
        pairs = list(zip(map(literal, known), map(literal, codes), strict=True))
        found = cases(pairs, found, subject=query.comparable(x, known.dtype))
    return cases([(query.is_missing(x, dtype), literal(lookup.code_when_missing))], found)


def _by_group(query: Query, groups: op.Groups | None, keys: list[Sql], values: list[Any]) -> Sql:
    """The last value is for the groups that are not listed."""
    *own, overall = map(literal, values)
    return cases(list(_branches(query, groups.keys, keys, own)) if groups else [], overall)


def _branches(
    query: Query, keys: pl.DataFrame, values: Sequence[Sql], results: Sequence[Sql]
) -> Iterator[tuple[Sql, Sql]]:
    """The test for each row of keys, with its result."""
    keys, origins = with_roundings(keys)
    for row, origin in zip(keys.rows(), origins, strict=True):
        tests = [
            query.is_missing(x, dtype)
            if key is None
            else query.comparable(x, dtype).eq(literal(key))
            for x, dtype, key in zip(values, keys.dtypes, row, strict=True)
        ]
        yield exp.and_(*tests, copy=False), results[origin]


def _meanings(query: Query) -> dict[str, Callable[..., Sql]]:
    """Databases raise errors where IEEE arithmetic gives an infinity or NaN."""
    zero, nan = literal(0.0), literal(math.nan)

    def infinite(sign: Sql) -> Sql:
        if query.dialect == "mysql":
            return cases([(sign.neq(zero), mysql.overflow())], exp.null())
        return sign * literal(math.inf)

    def divide(a: Sql, b: Sql) -> Sql:
        if is_zero(b):  # For MySQL, this is refused at export rather than when it runs.
            return a * literal(math.inf)
        a, b = map(query.shared, (a, b))
        return cases([(b.eq(zero), infinite(a))], a / b)

    def root(x: Sql) -> Sql:
        return cases([((x := query.shared(x)) < zero, nan)], call("SQRT", x))

    def log(x: Sql) -> Sql:
        x = query.shared(x)
        return cases([(x < zero, nan), (x.eq(zero), infinite(literal(-1.0)))], call("LN", x))

    def exponential(x: Sql) -> Sql:
        x, (low, high) = query.shared(x), map(literal, _EXP_RANGE)
        return cases([(x < low, zero), (x > high, infinite(x))], call("EXP", x))

    return {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "/": divide,
        "abs": partial(call, "ABS"),
        "sqrt": root,
        "log": log,
        "exp": exponential,
        "number": lambda value: double(literal(value)),
    }


def _folded(query: Query, rows: list[list[Sql]], join: Callable[[list[Sql]], Sql]) -> list[Sql]:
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


def _project(query: Query, inputs: list[Sql], project: op.Project) -> list[Sql]:
    centred = query.all_named(
        list(map(operator.sub, inputs, map(literal, project.center.tolist())))
    )
    rows = [list(map(operator.mul, centred, map(literal, axis))) for axis in project.axes.tolist()]
    return _folded(query, rows, _sum)


def _normalize(query: Query, inputs: list[Sql], norm: str) -> list[Sql]:
    def or_one(divisor: Sql) -> Sql:
        divisor = query.named(divisor)
        return cases([(divisor > literal(0.0), divisor)], literal(1.0))

    query.needs_fences = True
    sizes = query.all_named([cases([(is_finite(x), call("ABS", x))], literal(0.0)) for x in inputs])
    largest = query.named(or_one(*_folded(query, [sizes], _greatest)))
    if norm == "max":
        return [x / largest for x in inputs]
    shares = [size / largest for size in sizes]
    [total] = _folded(query, [[s * s for s in shares] if norm == "l2" else shares], _sum)
    length = query.named(or_one(call("SQRT", total) if norm == "l2" else total))
    return [x / largest / length for x in inputs]
