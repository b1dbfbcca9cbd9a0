"""A chain of subqueries, in which each node's inputs are columns.

That keeps the query's size linear, although most operations mention their input several times.
They stand side by side in a `WITH`, since SQLite's parser cannot nest more than a dozen.
"""

import csv
import math
from collections.abc import Callable, Sequence
from itertools import chain, repeat

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import refusal
from streamscale.backends.sql import dialects
from streamscale.backends.sql.syntax import Sql, call, double, literal, non_finite
from streamscale.base.columns import is_text
from streamscale.errors import UsageError

# A dialect tests for NaN by equality with it or by a function, unless it has no NaN.
NAN_TESTS = {
    **dict.fromkeys(["duckdb", "postgres", "databricks", "redshift", "snowflake", "spark"], "="),
    "bigquery": "IS_NAN",
    "trino": "IS_NAN",
    "mysql": None,
    "sqlite": None,
}


def raw(name: str) -> Sql:
    # The name is qualified, since SQLite reads an unknown quoted name as a string.
    return exp.column(name, "t", quoted=True)


class Query:
    """A query being built. `layers[n]` holds the values that the n-th subquery computes."""

    def __init__(self, columns: Sequence[str], dialect: str) -> None:
        self.dialect = dialect
        self.layers: list[list[Sql]] = []
        self._depth = self._count = 0
        self._made: dict[op.Column, tuple[Sql, int]] = {}
        self.needs_fences = False  # It is set if some value is too large to compute twice.
        self._prefix = "_v"
        while any(name.lower().startswith(self._prefix) for name in columns):
            self._prefix += "_"

    def select(self, columns: Sequence[Sql], table: str) -> Sql:
        parts = next(csv.reader([table], delimiter=".")) if table.isprintable() else []
        if not (1 <= len(parts) <= 3 and all(parts)):
            raise UsageError(f"{table!r} is not a table's name, such as trips or sales.trips.")
        names = [exp.to_identifier(part, quoted=True) for part in reversed(parts)]
        alias = exp.to_identifier("t", quoted=True)
        source: Sql = exp.Table(
            **dict(zip(("this", "db", "catalog"), names, strict=False)),
            alias=exp.TableAlias(this=alias),
        )
        subqueries = []
        for number, layer in enumerate(self.layers, 1):
            everything = exp.Column(this=exp.Star(), table=alias.copy())
            inner = exp.select(everything, *layer).from_(source, copy=False)
            # Without an OFFSET, these two paste a value into each place that mentions it.
            if self.needs_fences and self.dialect in ("postgres", "sqlite"):
                inner = inner.offset(0, copy=False)
                inner = inner.limit(-1, copy=False) if self.dialect == "sqlite" else inner
            label = f"stage{number}" + "_" * parts[-1].lower().removeprefix("stage").isdigit()
            name = exp.to_identifier(label, quoted=True)
            subqueries.append((name, inner))
            source = exp.Table(this=name.copy(), alias=exp.TableAlias(this=alias.copy()))
        select = exp.select(*columns).from_(source, copy=False)
        for name, inner in subqueries:
            select = select.with_(exp.TableAlias(this=name), inner, copy=False)
        return select

    def value_of(self, column: op.Column) -> Sql:
        return self._made[column][0]

    def add(self, node: op.Node, lower: Callable[["Query", op.Node, list[Sql]], list[Sql]]) -> None:
        """Add a node, whose outputs `lower` makes from the values that it reads."""
        read = []
        for column in node.reads:
            value, self._depth = self._made.get(column) or (raw(column.name), 0)
            self._made[column] = self.named(value), self._depth
            read.append(self._made[column])
        self._depth = max(depth for _, depth in read)
        known = list(map(len, self.layers))
        made = lower(self, node, [value.copy() for value, _ in read])
        made = [exp.paren(x, copy=x.parent is not None) for x in made]  # A root has no `replace`.
        starts = chain(known, repeat(0))
        for value in chain(made, *(x[n:] for x, n in zip(self.layers, starts, strict=False))):
            self._adapt(node, value)
        made = [value.this.pop() for value in made]
        self._made |= {x: (value, self._depth) for x, value in zip(node.outputs, made, strict=True)}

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
        return self.all_named([value])[0]

    def all_named(self, values: Sequence[Sql]) -> list[Sql]:
        """Compute values in one subquery, and refer to them."""
        if all(isinstance(value, exp.Column) for value in values):
            return list(values)
        if self._depth == len(self.layers):
            self.layers.append([])
        names = [f"{self._prefix}{self._count + n}" for n in range(1, len(values) + 1)]
        self.layers[self._depth] += [
            exp.alias_(value, name, quoted=True, copy=False)
            for value, name in zip(values, names, strict=True)
        ]
        self._count += len(values)
        self._depth += 1
        return list(map(raw, names))

    def row_number(self) -> Sql:
        """Return each row's place in the table, taken before any window function sorts the rows."""
        name = f"{self._prefix}0"
        if all(value.alias != name for value in self.layers[0]):
            place = exp.Window(this=call("ROW_NUMBER"))
            self.layers[0].append(exp.alias_(place, name, quoted=True, copy=False))
        return raw(name)

    def is_missing(self, x: Sql, dtype: pl.DataType) -> Sql:
        test, is_null = NAN_TESTS[self.dialect], x.is_(exp.null())
        if test is None or not dtype.is_float():
            return is_null
        is_nan = x.eq(literal(math.nan)) if test == "=" else call(test, x)
        return exp.or_(is_null, is_nan, copy=False)
