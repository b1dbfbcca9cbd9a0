"""The parser for `Derive`. Its trees hold only columns, constants and known functions."""

import math
import re
from functools import lru_cache
from typing import Any

from streamscale.errors import UsageError, first_line
from streamscale.graph.expression.formula import Term
from streamscale.graph.expression.functions import CAST_TYPES, DATE_FIELDS, FUNCTIONS

LONGEST_TEXT, MOST_DEPTH = 20_000, 60

# These operators have other names in sqlglot than in a tree.
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "ln": "log", "log": "log_base"}
_OPERATORS |= {"eq": "==", "neq": "!=", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
# These are sqlglot's names for the arguments that we read, in order.
_ARGUMENTS = (
    *("this", "expression", "expressions", "true", "false", "decimals", "start", "length"),
    *("replacement", "delimiter", "part_index", "low", "high", "group"),
)
# sqlglot adds these notes about the dialect. Any other note changes the meaning, so it is refused.
_NOTES = {"safe", "coalesce", "ignore_nulls", "zero_based", "null_if_pos_overflow", "big_int"}
_NOTES |= {"date_part_boundary", "is_nvl", "is_null", "negate", "to", "unit", "ifs", "default"}
_FIELD_CALLS = {"dayofweek": "dow", "dayofweekiso": "isodow", "dayofyear": "doy"}
_FIELD_CALLS |= {"dayofmonth": "day", "weekofyear": "week", "timetounix": "epoch"}


@lru_cache(maxsize=1024)
def parse(text: str) -> Term:
    """Return the tree for a SQL expression. Its leaves are of the kinds `column` and `constant`.

    The operator `case` takes tests and results in turn, and then the default.
    """
    import sqlglot  # It takes long to import, and most programs never need it.

    if len(text) > LONGEST_TEXT:
        raise UsageError(f"it is longer than {LONGEST_TEXT:,} characters")
    try:
        return _tree(sqlglot.condition(text, dialect="duckdb"), 0)
    except RecursionError as error:
        raise _too_deep() from error
    except (sqlglot.errors.SqlglotError, ValueError, LookupError) as error:
        if isinstance(error, UsageError):
            raise
        near = [found["highlight"] for found in getattr(error, "errors", []) if found["highlight"]]
        where = f"near {near[0]!r}" if near else f"({first_line(error)})"
        raise UsageError(
            f"it is not one SQL expression, {where}. Put text in single quotes, and a name with "
            "spaces or marks in double quotes"
        ) from error


def names_in(tree: Term) -> list[str]:
    """Return the columns that a tree reads, in the order of their first mention."""
    return list(dict.fromkeys(str(x.value) for x in tree.walk() if x.operator == "column"))


def _constant(value: float | str | None) -> Term:
    return Term("constant", value=value)


def _too_deep() -> UsageError:
    return UsageError(f"it is nested more than {MOST_DEPTH} deep. Split it over several keywords")


def _tree(node: Any, depth: int) -> Term:
    if depth > MOST_DEPTH:
        raise _too_deep()
    match node.key:
        case "paren":
            return _tree(node.this, depth)
        case "column" if node.this.key == "identifier":  # Dots lead to a struct's field.
            return Term("column", value=".".join(part.name for part in node.parts))
        case "literal":
            return _constant(node.name if node.is_string else _number(node.name))
        case "neg" if node.this.key == "literal" and not node.this.is_string:
            return _constant(-_number(node.this.name))
        case "null" | "boolean":
            return _constant(node.this)
        case "pi":
            return _constant(math.pi)
    sql, given = node.sql("duckdb"), {name for name, value in node.args.items() if value}
    function, options, parts = _spelled_out(node)
    function = _OPERATORS.get(function, function)
    is_known = function in FUNCTIONS or function == "case"
    if not is_known or given.difference(_ARGUMENTS, _NOTES):
        raise UsageError(
            f"{sql[:60]!r} is not among the row-wise functions that Derive knows. It takes no "
            "aggregate, window, subquery or file, and nothing that differs from run to run"
        )
    arguments = (*map(_constant, options), *(_tree(part, depth + 1) for part in parts))
    call = Term(function, arguments, text=sql)
    return Term("not", (call,), text=sql) if "negate" in given else call


def _spelled_out(node: Any) -> tuple[str, list[str], list[Any]]:
    """Return a call's function, its options (such as a unit or a type) and its arguments."""
    from sqlglot import exp

    parts = []
    for part in (node.args.get(name) or [] for name in _ARGUMENTS):
        parts += part if isinstance(part, list) else [part]
    function, parts = (
        (node.name.lower(), parts[1:]) if node.key == "anonymous" else (node.key, parts)
    )
    match function:
        case "case" if node.key == "case":
            tests = [node.this.eq(b.this) if node.this else b.this for b in node.args["ifs"]]
            pairs = zip(tests, (branch.args["true"] for branch in node.args["ifs"]), strict=True)
            default = node.args.get("default") or exp.null()
            return "case", [], [*(part for pair in pairs for part in pair), default]
        case "if":
            return "case", [], [*parts, exp.null()][:3]
        case "cast" | "trycast" if node.key == function and node.to.this.name in CAST_TYPES:
            return ("" if node.to.expressions else function), [node.to.this.name], parts
        case "extract" | "date_part" | "datepart" if parts and parts[0].key in ("var", "literal"):
            field = parts[0].name.lower()
            return "extract", [_FIELD_CALLS.get(field, field)], parts[1:]
        case "datediff" if node.key == function:
            return function, [node.text("unit").lower().removesuffix("s")], parts
        case _ if (field := _FIELD_CALLS.get(function, function)) in DATE_FIELDS:
            return "extract", [field], parts
        case "case" | "cast" | "trycast" | "extract" | "datediff":
            return "", [], []
    return function, [], parts


def _number(digits: str) -> int | float:
    if re.fullmatch("[0-9]{1,19}", digits) and int(digits) < 2**63:
        return int(digits)
    if not math.isfinite(number := float(digits)):
        raise UsageError(f"the number {digits[:60]} is too large")
    return number
