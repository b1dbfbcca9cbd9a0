"""What Spark needs said in its own way: text that holds a variable, and long tables."""

import re
from collections.abc import Sequence

import polars as pl
from sqlglot import exp

from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import CONTROL, Sql, cases, literal
from streamscale.base.arrays import Array
from streamscale.base.keys import with_roundings

DIALECTS = ("databricks", "spark")

_MOST_BRANCHES = 100  # Spark compiles a CASE to Java, in a time that grows much faster than it.
# A variable, `${x}`, is replaced before the query is parsed, even between quotes.
_UNSAFE = re.compile(rf"\$\{{|{CONTROL.pattern}")
_ESCAPED = re.compile(rf"[$'\\\t\n]|{CONTROL.pattern}")


def is_long(query: Query, table: pl.Series | pl.DataFrame) -> bool:
    return query.dialect in DIALECTS and len(table) > _MOST_BRANCHES


def joined(
    query: Query, keys: pl.DataFrame, read: Sequence[Sql], values: Array, default: float | None
) -> Sql:
    """The value for the row of `keys` that was read, by a subquery that Spark runs as a join."""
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


def keeping_text(select: Sql) -> Sql:
    """A quoted name has no escapes, so one that needs them becomes text: a field of a struct."""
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
