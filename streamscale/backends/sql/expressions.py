"""An expression in SQL, as far as databases agree on what it means."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends.export import refusal
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import Sql, call, cases, double, literal
from streamscale.graph.expression.evaluation import evaluate
from streamscale.graph.expression.tree import Constant, Invocation, Name, Tree

_OF_FORMULAS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "ln": "log"}
_OF_FORMULAS |= {name: name for name in ("abs", "sqrt", "exp")}
_ORDERINGS = {"lt": exp.LT, "lte": exp.LTE, "gt": exp.GT, "gte": exp.GTE}
_PAIRS = {"eq": exp.EQ, "neq": exp.NEQ, "and": exp.And, "or": exp.Or, "nullif": exp.Nullif}
_PAIRS |= {"is": exp.Is, "nullsafeeq": exp.NullSafeEQ, "nullsafeneq": exp.NullSafeNEQ, **_ORDERINGS}
# Where databases differ from each other, DuckDB is the one that expressions follow.
_AS_IN_DUCKDB = {
    **{name: name for name in ("lower", "upper", "length", "left", "right", "substring")},
    **{name: name for name in ("replace", "contains", "cbrt", "atan", "atan2", "tanh", "round")},
    **{name: name for name in ("radians", "degrees", "sign", "trunc", "pow", "concat")},
    "startswith": "starts_with",
    "endswith": "ends_with",
    "splitpart": "split_part",
    "dpipe": "||",
    "like": "~~",
    "ilike": "~~*",
    "extract": "date_part",
    "mod": "mod",
}


class Translation:
    """`arithmetic` has the operators of a formula, which raise no error in any database."""

    def __init__(
        self,
        query: Query,
        node: op.Node,
        read: list[Sql],
        arithmetic: Mapping[str, Callable[..., Sql]],
    ) -> None:
        assert isinstance(node.operation, op.RowExpression)
        self.query, self.node, self.arithmetic = query, node, arithmetic
        self.operation, self.blanks = node.operation, node.operation.blanks
        self.columns = dict(zip(self.blanks, read, strict=True))

    def result(self) -> Sql:
        tree = self.operation.tree
        return self._number(tree) if self.operation.result == pl.Float64 else self._value(tree)

    def _type(self, tree: Tree) -> pl.DataType:
        return evaluate(tree, self.blanks).dtype

    def _number(self, tree: Tree) -> Sql:
        value = self._value(tree)
        return double(exp.cast(value, "INT") if self._type(tree) == pl.Boolean else value)

    def _value(self, tree: Tree) -> Sql:
        match tree:
            case Constant(value):
                return literal(value)
            case Name(text):
                found = self.columns[text].copy()
            case Invocation():
                found = self._call(tree)
        if self._type(tree) != pl.Float64:
            return exp.paren(found, copy=False)
        found = self.query.shared(double(found))
        if not self.query.has_nan:
            return found
        return cases([(self.query.is_missing(found, pl.Float64()), exp.null())], found)

    def _call(self, tree: Invocation) -> Sql:
        function, parts = tree.function, tree.arguments
        types = set(map(self._type, parts)) - {pl.Null()}
        is_numeric = all(dtype.is_numeric() or dtype == pl.Boolean for dtype in types)
        if is_numeric and function in _OF_FORMULAS:
            return self.arithmetic[_OF_FORMULAS[function]](*map(self._number, parts))
        if is_numeric and function in ("floor", "ceil", "neg"):
            x = self._number(parts[0])
            return -x if function == "neg" else call(function.upper(), x)
        if function == "case":
            *results, default = self._alike(tree, (*parts[1::2], parts[-1]))
            return cases(list(zip(map(self._value, parts[:-1:2]), results, strict=True)), default)
        if (
            function == "cast"
            and self._type(tree) == pl.Float64
            and self._type(parts[1]) != pl.String
        ):
            return self._number(parts[1])
        if found := self._logic(tree, is_ordered=pl.String() not in types):
            return found
        if self.query.dialect == "duckdb" and _is_as_in_duckdb(function, types):
            name = exp.to_identifier(_AS_IN_DUCKDB[function], quoted=True)
            values = list(map(self._value, parts))
            if function == "mod":  # DuckDB stops at a remainder by zero.
                values[1] = exp.Nullif(this=values[1], expression=literal(0))
            return exp.Anonymous(this=name, expressions=values)
        raise self._refusal(tree)

    def _logic(self, tree: Invocation, *, is_ordered: bool) -> Sql | None:
        """The order of text depends on a database's collation."""
        match tree.function:
            case "between" | "greatest" | "least" | "lt" | "lte" | "gt" | "gte" if not is_ordered:
                return None
            case "not":
                return exp.not_(self._value(tree.arguments[0]), copy=False)
            case "between" | "greatest" | "least" | "in" | "coalesce":
                first, *rest = self._alike(tree, tree.arguments)
            case function if function in _PAIRS:
                first, second = self._alike(tree, tree.arguments)
                return _PAIRS[function](this=first, expression=second)
            case _:
                return None
        if tree.function in ("greatest", "least"):
            test = operator.gt if tree.function == "greatest" else operator.lt

            def better(a: Sql, b: Sql) -> Sql:  # Some databases let one null spoil the rest.
                a, b = map(self.query.shared, (a, b))
                return cases([(a.is_(exp.null()), b), (test(b, a), b)], a)

            return reduce(better, rest, first)
        if tree.function == "between":
            return exp.Between(this=first, low=rest[0], high=rest[1])
        return (exp.In if tree.function == "in" else exp.Coalesce)(this=first, expressions=rest)

    def _alike(self, tree: Invocation, parts: tuple[Tree, ...]) -> list[Sql]:
        types = set(map(self._type, parts)) - {pl.Null()}
        if types == {pl.String()}:  # The first one's collation decides for the rest.
            first, *rest = map(self._value, parts)
            return [self.query.comparable(first, pl.String()), *rest]
        if len(types) <= 1 or all(dtype.is_integer() for dtype in types):
            return list(map(self._value, parts))
        if all(dtype.is_numeric() or dtype == pl.Boolean for dtype in types):
            return list(map(self._number, parts))
        raise self._refusal(tree)

    def _refusal(self, tree: Invocation) -> Exception:
        reason = f"{self.query.dialect} may not give {tree.sql[:60]!r} the same meaning"
        return refusal(self.node, "SQL", f"{reason}. Compute it before the fit")


def _is_as_in_duckdb(function: str, types: set[pl.DataType]) -> bool:
    if function in ("concat", "dpipe"):  # It would write 1.0 for 1.
        return all(dtype == pl.String or dtype.is_integer() for dtype in types)
    is_zoned = any(getattr(dtype, "time_zone", None) for dtype in types)
    return function in _AS_IN_DUCKDB and not is_zoned
