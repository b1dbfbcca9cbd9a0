"""A chain of subqueries, in which each node's inputs are columns.

That keeps the query's size linear, although most operations mention their input several times.
They stand side by side in a `WITH`, since SQLite's parser cannot nest more than a dozen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import refusal
from streamscale.backends.sql import dialects
from streamscale.backends.sql.limits import LIMITS, Names
from streamscale.backends.sql.stages import MOST_JOINS, Needs, Stage, staged
from streamscale.backends.sql.syntax import Sql, call, double, literal, non_finite
from streamscale.base.columns import is_text
from streamscale.errors import UsageError

_MOST_WAVES = 32
# Without an OFFSET, these paste a value into each place that mentions it. Two need a LIMIT for it.
_NO_LIMIT = {"postgres": None, "sqlite": -1, "mysql": 2**63 - 1}

# A dialect tests for NaN by equality with it or by a function, unless it has no NaN.
NAN_TESTS = {
    **dict.fromkeys(["duckdb", "postgres", "databricks", "redshift", "snowflake", "spark"], "="),
    "bigquery": "IS_NAN",
    "trino": "IS_NAN",
    "mysql": None,
    "sqlite": None,
}


def _column(name: str) -> Sql:
    # The name is qualified, since SQLite reads an unknown quoted name as a string.
    return exp.column(name, "t", quoted=True)


def _read_by(values: Sequence[Sql]) -> Needs:
    found = [column for value in values for column in value.find_all(exp.Column)]
    columns = dict.fromkeys(x.name for x in found if x.table == "t")
    return Needs(list(columns), list(dict.fromkeys(x.table for x in found if x.table != "t")))


@dataclass
class Table:
    """A table that is written in the query. At most one of its rows passes the `tests`."""

    name: str
    columns: list[Sql] = field(default_factory=list)
    tests: list[Sql] = field(default_factory=list)


class Query:
    """A query being built. Each value that has a name is computed by one of its subqueries."""

    def __init__(self, columns: Sequence[str], names: Names, dialect: str) -> None:
        self.dialect, self.names = dialect, names
        self.tables: dict[str, Table] = {}
        self.keyed_tables: dict[object, Table] = {}
        self.needs_fences = False  # It is set if some value is too large to compute twice.
        self._values: dict[str, Sql] = {}
        self._made: dict[op.Column, Sql] = {}
        self._unadapted: list[Sql] = []
        self._prefix = "_v"
        while any(names.of(name).lower().startswith(self._prefix) for name in columns):
            self._prefix += "_"
        # A subquery must not hide the user's table.
        self._suffix = "_" * names.table[-1][-1].isdigit()

    def select(self, layout: Sequence[op.Column]) -> Sql:
        values = [self.value_of(column) for column in layout]
        # DuckDB promises to keep the rows' order, but not through a join or a window.
        moves_rows = self.tables or any(value.find(exp.Window) for value in self._values.values())
        order = [self.row_number()] if moves_rows and self.dialect == "duckdb" else []
        stages = self._stages(values + order, waves=1)
        waves, most = 1, LIMITS[self.dialect].columns
        while (width := max((stage.width for stage in stages), default=0)) > most:
            if (waves := waves * 2) > _MOST_WAVES:
                raise UsageError(
                    f"The query would hold {width:,} columns at once, and {self.dialect} takes "
                    f"{most:,}. Export a few columns at a time, with select."
                )
            values = self.all_named(values)
            stages = self._stages(values + order, waves)

        parts = [exp.to_identifier(part, quoted=True) for part in reversed(self.names.table)]
        source: Sql = exp.Table(**dict(zip(("this", "db", "catalog"), parts, strict=False)))
        subqueries = [dialects.data(table.name, table.columns) for table in self.tables.values()]
        for number, stage in enumerate(stages, 1):
            name = exp.to_identifier(f"stage{number}{self._suffix}", quoted=True)
            inner = self._subquery(stage, source)
            subqueries.append(exp.CTE(this=inner, alias=exp.TableAlias(this=name)))
            source = exp.Table(this=name.copy())
        outputs = [
            exp.alias_(value, self.names.of(column.name), quoted=True, copy=False)
            for value, column in zip(values, layout, strict=True)
        ]
        select = _select(outputs, source)
        select = select.order_by(*order, copy=False) if order else select
        select.set("with_", exp.With(expressions=subqueries) if subqueries else None)
        return select

    def _stages(self, wanted: Sequence[Sql], waves: int) -> list[Stage]:
        first = [name] if (name := f"{self._prefix}0") in self._values else []
        needs = {}
        for name, value in self._values.items():
            columns, tables = _read_by([value])
            keys = _read_by([test for table in tables for test in self.tables[table].tests])
            moves_rows = tables or (value.find(exp.Window) and name not in first)
            needs[name] = Needs([*columns, *keys.columns, *(first if moves_rows else ())], tables)
        return staged(needs, [*first, *_read_by(wanted).columns], waves)

    def _subquery(self, stage: Stage, source: Sql) -> Sql:
        kept = list(map(_column, stage.kept))
        if LIMITS[self.dialect].columns == math.inf:
            kept = [exp.Column(this=exp.Star(), table=exp.to_identifier("t", quoted=True))]
        made = [self._values[name] for name in stage.made]
        select = _select(kept + made, source)
        for name in _read_by(made).tables:
            table = exp.Table(this=exp.to_identifier(name))
            tests = exp.and_(*self.tables[name].tests)
            select.append("joins", exp.Join(this=table, side="LEFT", on=tests))
        if self.dialect in _NO_LIMIT and (self.needs_fences or len(self.tables) > MOST_JOINS):
            select = select.offset(0, copy=False)
            if limit := _NO_LIMIT[self.dialect]:
                select = select.limit(limit, copy=False)
        return select

    def value_of(self, column: op.Column) -> Sql:
        if column.is_raw:
            return _column(self.names.of(column.name))
        value = self._made[column]
        return value.copy() if isinstance(value, exp.Column) else value

    def add(self, node: op.Node, lower: Callable[["Query", op.Node, list[Sql]], list[Sql]]) -> None:
        """Add a node, whose outputs `lower` makes from the values that it reads."""
        for column in node.reads:
            self._made[column] = self.named(self.value_of(column))
        self._unadapted.clear()
        made = lower(self, node, [self.value_of(column) for column in node.reads])
        made = [exp.paren(x, copy=x.parent is not None) for x in made]  # A root has no `replace`.
        for value in made + self._unadapted:
            self._adapt(node, value)
        self._made |= {x: value.this.pop() for x, value in zip(node.outputs, made, strict=True)}

    def _adapt(self, node: op.Node, value: Sql) -> None:
        """Rewrite a new value for what the dialect lacks, or refuse its node."""
        if any("\0" in text.name for text in value.find_all(exp.Literal)):
            raise refusal(node, "SQL", "a value holds the NUL character. Remove it from the data")
        if self.has_nan:
            return
        for constant, number in non_finite(value):  # These dialects read the words as zero.
            if math.isnan(number):
                constant.replace(exp.null())
            elif self.dialect == "sqlite":  # It reads a number that is too large as infinite.
                constant.replace(exp.Literal.number("9e999" if number > 0 else "-9e999"))
        if self.dialect == "mysql" and not dialects.remove_infinities(value):
            raise refusal(
                node, "SQL", "it needs an infinity, which MySQL lacks. Use a finite value"
            )

    @property
    def has_nan(self) -> bool:
        return NAN_TESTS[self.dialect] is not None

    def comparable(self, x: Sql, dtype: pl.DataType) -> Sql:
        """Return a value in a form that equals just what it would equal in Polars."""
        if self.dialect == "mysql" and is_text(dtype):
            return dialects.binary_collated(x)
        return double(x) if dtype.is_float() else x

    def shared(self, value: Sql) -> Sql:
        """Name a value, unless it may stop the query and so must stay inside any `CASE`."""
        return value if dialects.may_overflow(value) else self.named(value)

    def named(self, value: Sql) -> Sql:
        """Refer to a value by a column, which a subquery computes unless it is one already."""
        is_column = isinstance(value, exp.Column) and value.table == "t"
        return value if is_column else self.computed(value)

    def all_named(self, values: Sequence[Sql]) -> list[Sql]:
        return list(map(self.named, values))

    def computed(self, value: Sql, name: str | None = None) -> Sql:
        name = name or f"{self._prefix}{len(self._values) + 1}"
        own = value if value.parent is None else value.copy()
        self._values[name] = exp.alias_(own, name, quoted=True, copy=False)
        self._unadapted.append(self._values[name])
        return _column(name)

    def row_number(self) -> Sql:
        """Return each row's place in the table, taken before a window or a join moves the rows."""
        return self.computed(exp.Window(this=call("ROW_NUMBER")), f"{self._prefix}0")

    def new_table(self) -> Table:
        name = f"lookup{len(self.tables) + 1}{self._suffix}"
        return self.tables.setdefault(name, Table(name))

    def column_of(self, table: Table, values: Sequence[Any], *, is_key: bool = False) -> Sql:
        """Add a column to a table. Only a value that is given a name may read it."""
        first, *others = (literal(value).unnest() for value in values)
        # The first row decides the type and the collation.
        if isinstance(values[0], float):
            first = double(first.copy())
        elif is_key and isinstance(values[0], str):
            first = self.comparable(first, pl.String())
        table.columns.append(exp.Tuple(expressions=[first, *others]))
        self._unadapted.append(table.columns[-1])
        return exp.column(f"c{len(table.columns)}", table.name)

    def is_missing(self, x: Sql, dtype: pl.DataType) -> Sql:
        test, is_null = NAN_TESTS[self.dialect], x.is_(exp.null())
        if test is None or not dtype.is_float():
            return is_null
        is_nan = x.eq(literal(math.nan)) if test == "=" else call(test, x)
        return exp.or_(is_null, is_nan, copy=False)


def _select(values: Sequence[Sql], source: Sql) -> Sql:
    source.set("alias", exp.TableAlias(this=exp.to_identifier("t", quoted=True)))
    return exp.Select(expressions=list(values)).from_(source, copy=False)
