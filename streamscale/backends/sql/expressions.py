"""Expression trees as SQL: the primitives of arithmetic, and the expressions of `Derive`."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import arithmetic, refusal
from streamscale.backends.sql import dialects
from streamscale.backends.sql.query import NAN_TESTS, Query
from streamscale.backends.sql.syntax import Sql, call, cases, double, is_finite, is_zero, literal
from streamscale.graph import Term
from streamscale.graph.expression import evaluate

_EXP_RANGE = (-745.1332191019411, 709.782712893384)  # Beyond it, PostgreSQL raises an error.
_MOST_UNFENCED = 2  # Each shared value that is pasted in can double the size of an expression.
_OF_FORMULAS = ("+", "-", "*", "/", "abs", "sqrt", "log", "exp")
_ORDERINGS = {"<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE}
_PAIRS = {"==": exp.EQ, "!=": exp.NEQ, "and": exp.And, "or": exp.Or, "nullif": exp.Nullif}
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


def tree_as_sql(query: Query, tree: Term, inputs: Sequence[Sql], *, guard: bool) -> Sql:
    """Return a tree of arithmetic on doubles as SQL.

    Without `guard`, no root or logarithm may be of a negative number, and a logarithm of zero must
    be discarded. Powers and floors must be of ordinary numbers. That holds for the built-in
    operations, whose SQL is then shorter.
    """
    primitives, shared = _primitives(query), []
    if not guard:
        primitives["sqrt"] = partial(call, "SQRT")
        primitives["pow"] = partial(call, "POWER")
        primitives["floor"] = lambda x: double(call("FLOOR", x))
        primitives["log"] = lambda x: call("LN", exp.Nullif(this=x.copy(), expression=literal(0.0)))

    def share(value: Sql) -> Sql:
        shared.append(query.shared(value))
        return shared[-1]

    result = arithmetic.evaluate(tree, inputs, primitives, share)
    query.needs_fences |= len(shared) > _MOST_UNFENCED
    return result


def _primitives(query: Query) -> dict[str, Callable[..., Sql]]:
    """Return the primitives. Guards give an infinity or NaN where a database would raise."""
    zero, nan = literal(0.0), literal(math.nan)

    def infinite(sign: Sql) -> Sql:
        if query.dialect == "mysql":
            return cases([(sign.neq(zero), dialects.overflow())], exp.null())
        return sign * literal(math.inf)

    def divide(a: Sql, b: Sql) -> Sql:
        if is_zero(b):  # For MySQL, this is refused at export rather than when it runs.
            return a * literal(math.inf)
        a, b = map(query.shared, (a, b))
        return cases([(b.eq(zero), infinite(a))], a / b)

    def power(a: Sql, b: Sql) -> Sql:
        a, b = map(query.shared, (a, b))
        is_root = exp.and_(a < zero, b.neq(_whole(query, "FLOOR", b)))
        root = cases([(is_finite(a), nan)], call("POWER", call("ABS", a), b))
        is_pole = exp.and_(a.eq(zero), b < zero)
        return cases([(is_root, root), (is_pole, infinite(literal(1.0)))], call("POWER", a, b))

    def root(x: Sql) -> Sql:
        return cases([((x := query.shared(x)) < zero, nan)], call("SQRT", x))

    def log(x: Sql) -> Sql:
        x = query.shared(x)
        return cases([(x < zero, nan), (x.eq(zero), infinite(literal(-1.0)))], call("LN", x))

    def exponential(x: Sql) -> Sql:
        x, (low, high) = query.shared(x), map(literal, _EXP_RANGE)
        return cases([(x < low, zero), (x > high, infinite(x))], call("EXP", x))

    def periodic(function: str, x: Sql) -> Sql:
        x = query.shared(x)
        return cases([(is_finite(x), call(function, x))], x * zero)

    def less(a: Sql, b: Sql) -> Sql:
        if NAN_TESTS[query.dialect] == "=" and b.find(exp.Column):  # These put NaN above all else.
            return exp.and_(a < b, b.neq(nan), copy=False)
        return a < b

    return {
        "number": lambda value: double(literal(value)),
        "+": partial(_infix, operator.add),
        "-": partial(_infix, operator.sub),
        "*": partial(_infix, operator.mul),
        "divide": partial(_infix, operator.truediv),
        "/": divide,
        "pow": power,
        "abs": partial(call, "ABS"),
        "sqrt": root,
        "log": log,
        "exp": exponential,
        "sin": partial(periodic, "SIN"),
        "cos": partial(periodic, "COS"),
        "floor": partial(_whole, query, "FLOOR"),
        "less": partial(_infix, less),
        "equal": partial(_infix, lambda a, b: a.eq(b)),
        "or": exp.or_,
        "is_nan": lambda x: query.is_missing(x, pl.Float64()),
        "choose": lambda test, then, otherwise: cases([(test, then)], otherwise),
    }


def _whole(query: Query, function: str, x: Sql) -> Sql:
    """Apply `FLOOR` or `CEIL`. Spark's give a BIGINT, so they get no value that is whole anyway."""
    x = query.shared(x)
    return cases([(call("ABS", x) < literal(2.0**52), double(call(function, x)))], x)


def _infix(function: Callable[[Sql, Sql], Sql], a: Sql, b: Sql) -> Sql:
    """Apply an operator. A constant needs no cast while the other side is a double."""
    if _is_constant(b):
        return function(a, b.this)
    return function(a.this if _is_constant(a) else a, b)


def _is_constant(x: Sql) -> bool:
    return isinstance(x, exp.Cast) and x.this.unnest().is_number


class Translation:
    """A `RowExpression` as SQL. It refuses any part that the database may read differently."""

    def __init__(self, query: Query, node: op.Node, read: Sequence[Sql]) -> None:
        assert isinstance(node.operation, op.RowExpression)
        self.query, self.node, self.arithmetic = query, node, _primitives(query)
        self.operation, self.blanks = node.operation, node.operation.blanks
        self.columns = dict(zip(self.blanks, read, strict=True))

    def result(self) -> Sql:
        tree = self.operation.tree
        return self._number(tree) if self.operation.result == pl.Float64 else self._value(tree)

    def _type(self, tree: Term) -> pl.DataType:
        return evaluate(tree, self.blanks).dtype

    def _number(self, tree: Term) -> Sql:
        value = self._value(tree)
        return double(exp.cast(value, "INT") if self._type(tree) == pl.Boolean else value)

    def _value(self, tree: Term) -> Sql:
        if tree.operator == "constant":
            return literal(tree.value)
        is_column = tree.operator == "column"
        found = self.columns[str(tree.value)].copy() if is_column else self._call(tree)
        if self._type(tree) != pl.Float64:
            return exp.paren(found, copy=False)
        found = self.query.shared(double(found))
        if not self.query.has_nan:
            return found
        return cases([(self.query.is_missing(found, pl.Float64()), exp.null())], found)

    def _call(self, tree: Term) -> Sql:
        function, parts = tree.operator, tree.arguments
        types = set(map(self._type, parts)) - {pl.Null()}
        is_numeric = all(dtype.is_numeric() or dtype == pl.Boolean for dtype in types)
        if is_numeric and function in _OF_FORMULAS:
            return self.arithmetic[function](*map(self._number, parts))
        if is_numeric and function in ("floor", "ceil", "neg"):
            x = self._number(parts[0])
            return -x if function == "neg" else _whole(self.query, function.upper(), x)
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

    def _logic(self, tree: Term, *, is_ordered: bool) -> Sql | None:
        """Translate a test. The order of text is refused, since it depends on a collation."""
        match tree.operator:
            case "between" | "greatest" | "least" | "<" | "<=" | ">" | ">=" if not is_ordered:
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
        if tree.operator in ("greatest", "least"):
            test = operator.gt if tree.operator == "greatest" else operator.lt

            def better(a: Sql, b: Sql) -> Sql:  # Some databases let one null spoil the rest.
                a, b = map(self.query.shared, (a, b))
                return cases([(a.is_(exp.null()), b), (test(b, a), b)], a)

            return reduce(better, rest, first)
        if tree.operator == "between":
            return exp.Between(this=first, low=rest[0], high=rest[1])
        return (exp.In if tree.operator == "in" else exp.Coalesce)(this=first, expressions=rest)

    def _alike(self, tree: Term, parts: tuple[Term, ...]) -> list[Sql]:
        types = set(map(self._type, parts)) - {pl.Null()}
        if types == {pl.String()}:  # The first one's collation decides for the rest.
            first, *rest = map(self._value, parts)
            return [self.query.comparable(first, pl.String()), *rest]
        if len(types) <= 1 or all(dtype.is_integer() for dtype in types):
            return list(map(self._value, parts))
        if all(dtype.is_numeric() or dtype == pl.Boolean for dtype in types):
            return list(map(self._number, parts))
        raise self._refusal(tree)

    def _refusal(self, tree: Term) -> Exception:
        reason = f"{self.query.dialect} may not give {tree.text[:60]!r} the same meaning"
        return refusal(self.node, "SQL", f"{reason}. Compute it before the fit")


def _is_as_in_duckdb(function: str, types: set[pl.DataType]) -> bool:
    if function in ("concat", "dpipe"):  # It would write 1.0 for 1.
        return all(dtype == pl.String or dtype.is_integer() for dtype in types)
    is_zoned = any(getattr(dtype, "time_zone", None) for dtype in types)
    return function in _AS_IN_DUCKDB and not is_zoned
