"""Stand-ins and crosses in SQL."""

import math
from collections.abc import Sequence
from functools import reduce

import polars as pl
from sqlglot import exp

from streamscale import operations as op
from streamscale.backends.export import refusal
from streamscale.backends.sql import mysql
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import Sql, call, cases, double, literal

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
