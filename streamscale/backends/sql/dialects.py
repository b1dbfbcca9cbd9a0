"""What MySQL and Spark need written differently.

MySQL has no infinity, and compares text loosely. Spark substitutes variables in text, and is slow
to compile a long `CASE`.
"""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl
from sqlglot import exp

from streamscale.backends.sql.syntax import CONTROL, Sql, call, cases, is_zero, literal, non_finite
from streamscale.base.arrays import Array
from streamscale.base.keys import with_roundings

if TYPE_CHECKING:
    from streamscale.backends.sql.query import Query

_ADVICE = "MySQL cannot hold this infinite result. Guard a divisor or a logarithm with NULLIF"
SPARK = ("databricks", "spark")
_MOST_BRANCHES = 100  # Spark compiles a CASE to Java, in a time that grows much faster than it.
# A variable, `${x}`, is replaced before the query is parsed, even between quotes.
_UNSAFE = re.compile(rf"\$\{{|{CONTROL.pattern}")
_ESCAPED = re.compile(rf"[$'\\\t\n]|{CONTROL.pattern}")


def binary_collated(text: Sql) -> Sql:
    """Make text compare exactly. MySQL's collations ignore case, accents or end spaces."""
    charset = exp.DataType(this=exp.DataType.Type.CHARACTER_SET, kind=exp.var("utf8mb4"))
    converted = exp.Cast(this=text.copy(), to=charset)
    return exp.Collate(this=converted, expression=exp.var("utf8mb4_0900_bin"))


def overflow() -> Sql:
    """Return what stops a MySQL query, with an error that quotes it and so gives the advice.

    A null in place of an infinity would be imputed by a later step, and would not be clipped.
    """
    return call("EXP", literal(1000) + call("LENGTH", literal(_ADVICE)))


def may_overflow(value: Sql) -> bool:
    return any(text.name == _ADVICE for text in value.find_all(exp.Literal))


def remove_infinities(value: Sql) -> bool:
    """Rewrite each test against an infinity for finite data. Return False if one stays."""
    for constant, number in non_finite(value):
        test, side = constant.parent, constant.arg_key
        largest = literal(sys.float_info.max if number > 0 else -sys.float_info.max)
        beyond, within = (exp.GT, exp.LTE) if number > 0 else (exp.LT, exp.GTE)
        if isinstance(test, exp.Mul) and is_zero(test.expression):  # This spells NaN.
            test.replace(exp.null())
        elif isinstance(test, exp.If) and side == "this":  # A category, which no row can have.
            constant.replace(exp.null())
        elif isinstance(test, exp.In) and side == "expressions" and len(test.expressions) > 1:
            constant.pop()
        elif isinstance(test, exp.In | exp.EQ) and side != "this":
            test.replace(beyond(this=test.this, expression=largest))
        elif isinstance(test, exp.LT) and side == "expression" and number > 0:
            test.replace(within(this=test.this, expression=largest))
        else:
            return False
    return True


def needs_join(query: "Query", table: pl.Series | pl.DataFrame) -> bool:
    return query.dialect in SPARK and len(table) > _MOST_BRANCHES


def joined(
    query: "Query", keys: pl.DataFrame, read: Sequence[Sql], values: Array, default: float | None
) -> Sql:
    """Return the value for the row of `keys` that was read, by a subquery that Spark joins."""
    keys, origins = with_roundings(keys)
    names = [f"k{number}" for number in range(keys.width)]
    tests = []
    for name, x, dtype in zip(names, read, keys.dtypes, strict=True):
        key = cases([(query.is_missing(x, dtype), exp.null())], query.comparable(x, dtype))
        tests.append(exp.NullSafeEQ(this=exp.column(name, "m"), expression=key))
    rows = zip(keys.rows(), values[origins].tolist(), strict=True)
    table = exp.values([tuple(map(literal, (*key, v))) for key, v in rows], "m", [*names, "v"])
    found = exp.select(exp.Max(this=exp.column("v", "m"))).from_(table, copy=False)
    found = found.where(*tests, copy=False)
    return exp.Coalesce(this=exp.Subquery(this=found), expressions=[literal(default)])


def escaped_for_spark(select: Sql) -> Sql:
    """Escape text and names. A name that needs it becomes text, as a struct's field."""
    names = select.named_selects
    for column in list(select.find_all(exp.Column)):
        if _UNSAFE.search(column.name):
            row = exp.Anonymous(this="STRUCT", expressions=[_everything_in(column.args["table"])])
            column.replace(exp.Bracket(this=row, expressions=[literal(column.name)]))
    if any(map(_UNSAFE.search, names)):
        pairs = [part for x in select.selects for part in (literal(x.alias), x.this)]
        row = exp.Anonymous(this="NAMED_STRUCT", expressions=pairs)
        select.set("expressions", [exp.alias_(row, "r", copy=False)])
        select = exp.select(_everything_in(exp.to_identifier("r"))).from_(select.subquery("t"))
    for text in [text for text in select.find_all(exp.Literal) if text.is_string]:
        if _ESCAPED.search(text.name):
            escaped = _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04X}", text.name)
            text.replace(exp.Var(this=f"'{escaped}'"))
    return select


def _everything_in(name: Sql) -> Sql:
    return exp.Column(this=exp.Star(), table=name.copy())
