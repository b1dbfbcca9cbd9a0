"""What some databases need written differently.

MySQL has no infinity, and compares text loosely. Spark substitutes variables in text. There are
several ways to write a table's rows.
"""

import re
import sys
from collections.abc import Sequence

from sqlglot import Dialect, exp

from streamscale.backends.sql.syntax import CONTROL, Sql, call, is_zero, literal, non_finite

_ADVICE = "MySQL cannot hold this infinite result. Guard a divisor or a logarithm with NULLIF"
SPARK = ("databricks", "spark")
# A variable, `${x}`, is replaced before the query is parsed, even between quotes.
_UNSAFE = re.compile(rf"\$\{{|{CONTROL.pattern}")
_ESCAPED = re.compile(rf"[$'\\\t\n]|{CONTROL.pattern}")
# What comes before a table's first row, between two rows, and after the last.
_ROWS = {
    "bigquery": ("SELECT * FROM UNNEST([STRUCT(", "),\n(", ")])"),
    "mysql": ("VALUES ROW(", "),\nROW(", ")"),
    "redshift": ("SELECT ", "\nUNION ALL SELECT ", ""),
    "snowflake": ("SELECT * FROM (VALUES (", "),\n(", "))"),
}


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
        elif isinstance(test, exp.In) and side == "expressions" and len(test.expressions) > 1:
            constant.pop()
        elif isinstance(test, exp.In | exp.EQ) and side != "this":
            test.replace(beyond(this=test.this, expression=largest))
        elif isinstance(test, exp.LT) and side == "expression" and number > 0:
            test.replace(within(this=test.this, expression=largest))
        else:
            return False
    return True


def data(name: str, columns: Sequence[Sql]) -> Sql:
    """Return the subquery for a table. It holds a tuple for each column until it is `written`."""
    names = [exp.to_identifier(f"c{number}") for number, _ in enumerate(columns, 1)]
    alias = exp.TableAlias(this=exp.to_identifier(name), columns=names)
    return exp.CTE(this=exp.Tuple(expressions=list(columns)), alias=alias)


def written(select: Sql, dialect: str, *, pretty: bool) -> str:
    """Return a query's text. SQLGlot would write a table's rows at several times the length."""
    select, writer = select.copy(), Dialect.get_or_raise(dialect).generator(pretty=pretty)
    for table in [x for x in select.find_all(exp.CTE) if isinstance(x.this, exp.Tuple)]:
        cells = [[writer.sql(x) for x in column.expressions] for column in table.this.expressions]
        if dialect == "bigquery":  # It takes the columns' names from the first row.
            for column, name in zip(cells, table.alias_column_names, strict=True):
                column[0] += f" AS {name}"
            table.args["alias"].set("columns", None)
        start, between, end = _ROWS.get(dialect, ("VALUES (", "),\n(", ")"))
        between = between if pretty else between.replace("\n", " ")
        rows = between.join(map(", ".join, zip(*cells, strict=True)))
        table.set("this", exp.Var(this=start + rows + end))
    return str(writer.generate(select, copy=False))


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
