"""From SQL text to a tree that holds nothing but columns, constants and known functions."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from streamscale.errors import UsageError, first_line
from streamscale.graph.expression.functions import DATE_FIELDS, FUNCTIONS
from streamscale.graph.expression.types import CAST_TYPES

LONGEST_TEXT, MOST_DEPTH = 20_000, 60


@dataclass(frozen=True)
class Name:
    text: str


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None


@dataclass(frozen=True)
class Invocation:
    """`case` takes tests and results in turn, and then the default. `sql` is for messages."""

    function: str
    arguments: tuple["Tree", ...]
    sql: str = ""


Tree: TypeAlias = Name | Constant | Invocation

# The parser's names for the arguments that we read, in order.
_ARGUMENTS = (
    *("this", "expression", "expressions", "true", "false", "decimals", "start", "length"),
    *("replacement", "delimiter", "part_index", "low", "high", "group"),
)
# What it notes about its own dialect. Any other note changes the meaning, and is refused.
_NOTES = {"safe", "coalesce", "ignore_nulls", "zero_based", "null_if_pos_overflow", "big_int"}
_NOTES |= {"date_part_boundary", "is_nvl", "is_null", "negate", "to", "unit", "ifs", "default"}
_FIELD_CALLS = {"dayofweek": "dow", "dayofweekiso": "isodow", "dayofyear": "doy"}
_FIELD_CALLS |= {"dayofmonth": "day", "weekofyear": "week", "timetounix": "epoch"}


@lru_cache(maxsize=1024)
def parse(text: str) -> Tree:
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


def names_in(tree: Tree) -> list[str]:
    if isinstance(tree, Invocation):
        return list(dict.fromkeys(name for part in tree.arguments for name in names_in(part)))
    return [tree.text] if isinstance(tree, Name) else []


def _too_deep() -> UsageError:
    return UsageError(f"it is nested more than {MOST_DEPTH} deep. Split it over several keywords")


def _tree(node: Any, depth: int) -> Tree:
    if depth > MOST_DEPTH:
        raise _too_deep()
    match node.key:
        case "paren":
            return _tree(node.this, depth)
        case "column" if node.this.key == "identifier" and not node.table:
            return Name(node.name)
        case "literal":
            return Constant(node.name if node.is_string else _number(node.name))
        case "neg" if node.this.key == "literal" and not node.this.is_string:
            return Constant(-_number(node.this.name))
        case "null" | "boolean":
            return Constant(node.this)
        case "pi":
            return Constant(math.pi)
    sql, given = node.sql("duckdb"), {name for name, value in node.args.items() if value}
    function, options, parts = _spelled_out(node)
    is_known = function in FUNCTIONS or function == "case"
    if not is_known or given.difference(_ARGUMENTS, _NOTES):
        raise UsageError(
            f"{sql[:60]!r} is not among the row-wise functions that Derive knows. It takes no "
            "aggregate, window, subquery or file, and nothing that differs from run to run"
        )
    arguments = (*map(Constant, options), *(_tree(part, depth + 1) for part in parts))
    call = Invocation(function, arguments, sql)
    return Invocation("not", (call,), sql) if "negate" in given else call


def _spelled_out(node: Any) -> tuple[str, list[str], list[Any]]:
    """The function, the words that say how it works, and its arguments."""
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
