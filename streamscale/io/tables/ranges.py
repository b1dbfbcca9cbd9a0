"""Ruling files out by what a table's log says of the values in each.

A comparison is put to a file's bounds just as it would be to its rows, so that Polars alone decides
what a literal means. Whatever is not understood rules nothing out.
"""

import io
import json
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple, TypeAlias

import polars as pl

from streamscale.base.columns import element_type
from streamscale.errors import UsageError
from streamscale.io.filter import Where

_Compare: TypeAlias = Callable[[str, pl.Expr], pl.Expr]

_MOST_LISTED = 256
_SIGNS = {"Lt": "<", "LtEq": "<=", "Eq": "=", "GtEq": ">=", "Gt": ">"}
_MIRRORED = str.maketrans("<>", "><")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, ">": operator.gt}
_BETWEEN = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}


class Ranges(NamedTuple):
    """Bounds on one column in each file, in the column's type, and null where there is none.

    Polars holds NaN greater than any number, so a file that may have one has no upper bound.
    `may_hold` tells which files may have a given integer or text.
    """

    lower: pl.Series
    upper: pl.Series
    may_hold: Callable[[Any], pl.Series] | None = None


def within_ranges(where: Where, ranges: Callable[[str], Ranges | None]) -> pl.Series:
    """Return False for each file in which no row can pass. A lone True stands for all files."""
    return _Pruner(cache(ranges), isinstance(where.condition, str)).may_pass(where.expression())


def compared_with_numbers(condition: pl.Expr) -> set[str]:
    """Return the columns that a filter compares directly with a number or a list of them."""
    inputs = condition.meta.pop()
    found = {name for part in inputs for name in compared_with_numbers(part)}
    match _node(condition):
        case {"BinaryExpr": _} | {"Function": {"function": {"Boolean": _} | {"Sql": _}}}:
            constants = (values for values in map(_constant, inputs) if values is not None)
            if any(element_type(values.dtype).is_numeric() for values in constants):
                found |= {part.meta.output_name() for part in inputs if part.meta.is_column()}
    return found


def _as_in_python(sign: str, literal: pl.Expr) -> pl.Expr:
    comparison: pl.Expr = _OPERATORS[sign](pl.col("bound"), literal)
    return comparison


def _as_in_sql(sign: str, literal: pl.Expr) -> pl.Expr:
    """Compare as Polars' SQL does, where a number such as 1.1 takes the column's type."""
    node = _node(pl.sql_expr(f"bound {sign} 0.5"))
    node["Function"]["input"][1] = _node(literal)
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


@dataclass(frozen=True)
class _Pruner:
    """Walks a filter's expression, and finds the files in which it may be true."""

    ranges: Callable[[str], Ranges | None]
    is_sql: bool

    def may_pass(self, condition: pl.Expr) -> pl.Series:
        inputs = condition.meta.pop()[::-1]
        match _node(condition):
            case {"BinaryExpr": {"op": "And" | "LogicalAnd"}}:
                return self.may_pass(inputs[0]) & self.may_pass(inputs[1])
            case {"BinaryExpr": {"op": "Or" | "LogicalOr"}}:
                return self.may_pass(inputs[0]) | self.may_pass(inputs[1])
            case {"BinaryExpr": {"op": op, "left": {"Column": name}}} if op in _SIGNS:
                return self._compared(name, _SIGNS[op], inputs[1])
            case {"BinaryExpr": {"op": op, "right": {"Column": name}}} if op in _SIGNS:
                return self._compared(name, _SIGNS[op].translate(_MIRRORED), inputs[0])
            case {
                "Function": {"input": [{"Column": name}, _], "function": {"Sql": {"Binary": op}}}
            } if op in _SIGNS:
                return self._compared(name, _SIGNS[op], inputs[1], _as_in_sql)
            case {"Function": {"input": [{"Column": name}, *_], "function": function}}:
                return self._called(name, function, inputs[1:])
        return _any_file()

    def _called(self, name: str, function: object, arguments: list[pl.Expr]) -> pl.Series:
        match function:
            case {"Boolean": {"IsBetween": {"closed": closed}}}:
                sides = zip(_BETWEEN[closed], arguments, strict=True)
                return reduce(operator.and_, (self._compared(name, *side) for side in sides))
            case {"Boolean": {"IsIn": _}} | {"Sql": {"IsIn": _}}:
                return self._among(name, arguments[0])
        return _any_file()

    def _among(self, name: str, listed: pl.Expr) -> pl.Series:
        """Judge `is_in`, but only on exact types: it may round floats and times unlike `==`."""
        ranges, values = self.ranges(name), _constant(listed)
        if ranges is None or values is None or not isinstance(values.dtype, pl.List):
            return _any_file()
        values = values.explode()
        types = ranges.lower.dtype, values.dtype
        are_exact = all(dtype.is_integer() or dtype in (pl.String, pl.Date) for dtype in types)
        if not (are_exact and 0 < len(values) <= _MOST_LISTED) or values.has_nulls():
            return _any_file()
        return reduce(operator.or_, (self._compared(name, "=", pl.lit(x)) for x in values))

    def _compared(
        self, name: str, sign: str, literal: pl.Expr, compare: _Compare = _as_in_python
    ) -> pl.Series:
        ranges, constant = self.ranges(name), _constant(literal)
        if ranges is None or constant is None or constant.has_nulls():
            return _any_file()
        dtype, value = ranges.lower.dtype, constant.item()
        is_spelt_time = self.is_sql and dtype.is_temporal() and constant.dtype == pl.String
        if (dtype == pl.String) != (constant.dtype == pl.String) and not is_spelt_time:
            return _any_file()  # Text is not in the order of what it spells.

        def reaches(bounds: pl.Series, sign: str) -> pl.Series:
            condition: pl.Expr | str = compare(sign, literal)
            if is_spelt_time:
                condition = f"""bound {sign} '{value.replace("'", "''")}'"""
            with suppress(UsageError):  # It is reported once the whole schema is known.
                return Where(condition).mask(bounds.to_frame("bound")) | bounds.is_null()
            return _any_file()

        if sign != "=":
            return reaches(ranges.lower if "<" in sign else ranges.upper, sign)
        possible = reaches(ranges.lower, "<=") & reaches(ranges.upper, ">=")
        is_plain = dtype == pl.String or (dtype.is_integer() and constant.dtype.is_integer())
        return possible & ranges.may_hold(value) if is_plain and ranges.may_hold else possible


def _any_file() -> pl.Series:
    return pl.Series([True])


def _node(expression: pl.Expr) -> Any:
    with suppress(pl.exceptions.PolarsError):  # A Python function may not pickle.
        return json.loads(expression.meta.serialize(format="json"))
    return None


def _constant(expression: pl.Expr) -> pl.Series | None:
    """Return the value of a literal, perhaps negated or cast, or of a call of `pl.date`."""
    if _is_constant(expression):
        with suppress(pl.exceptions.PolarsError):
            values = pl.select(expression).to_series()
            return values if len(values) == 1 else None
    return None


def _is_constant(expression: pl.Expr) -> bool:
    match _node(expression):
        case {"Literal": _}:
            return True
        case (
            {"Cast": _} | {"Alias": _} | {"Function": {"function": "Negate" | {"TemporalExpr": _}}}
        ):
            return all(map(_is_constant, expression.meta.pop()))
    return False
