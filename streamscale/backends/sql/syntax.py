"""Functions that build small SQL expressions, and escape their text."""

import math
import re
import sys
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from functools import reduce
from typing import Any, TypeAlias

from sqlglot import exp

Sql: TypeAlias = Any
# These characters steer a terminal or reorder a line. A tab and a line feed do neither.
CONTROL = re.compile("([\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069])")


def search(x: Sql, edges: Sequence[float], leaves: Sequence[Sql]) -> Sql:
    """Return the leaf for the number of edges at or below `x`, by a balanced tree of tests."""
    if not edges:
        return leaves[0]
    half = len(edges) // 2
    below = search(x, edges[:half], leaves[: half + 1])
    above = search(x, edges[half + 1 :], leaves[half + 1 :])
    return cases([(x < literal(edges[half]), below)], above)


def cases(branches: Sequence[tuple[Sql, Sql]], default: Sql, subject: Sql = None) -> Sql:
    def own(node: Sql) -> Sql:  # A node can have only one parent.
        return node if isinstance(node, exp.Case) and node.parent is None else node.copy()

    if not branches:
        return own(default)
    return exp.Case(
        this=subject and own(subject),
        ifs=[exp.If(this=own(test), true=own(value)) for test, value in branches],
        default=own(default),
    )


def flag(test: Sql) -> Sql:
    return cases([(test, literal(1))], literal(0))


def call(function: str, *arguments: Sql) -> Sql:
    return exp.Anonymous(this=function, expressions=[x.copy() for x in arguments])


def double(x: Sql) -> Sql:
    return exp.cast(x, "DOUBLE")


def is_zero(x: Sql) -> bool:
    """Return whether a value is the constant zero, as a formula or an expression writes it."""
    return isinstance(x, exp.Cast) and x.this.is_number and float(x.this.to_py()) == 0


def is_finite(x: Sql) -> Sql:
    return call("ABS", x) <= literal(sys.float_info.max)


def literal(value: object) -> Sql:
    match value:
        case float() if not math.isfinite(value):
            word = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
            return double(exp.Literal.string(word))
        case float():  # With no exponent, most dialects would read an exact decimal.
            digits = repr(abs(value))
            number = exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
            return exp.paren(exp.Neg(this=number), copy=False) if value < 0 else number
        case Decimal():
            return exp.Literal.number(format(value, "f"))
        case date():
            return exp.cast(exp.Literal.string(value.isoformat()), "DATE")
    return exp.convert(value)


def non_finite(value: Sql) -> list[tuple[Sql, float]]:
    """Return each infinity and NaN that `literal` has put in a tree, with its number."""
    words = (cast for cast in value.find_all(exp.Cast) if cast.this.is_string)
    return [
        (cast, float(cast.name))
        for cast in words
        if cast.is_type("DOUBLE") and cast.name in ("NaN", "Infinity", "-Infinity")
    ]


def escape(select: Sql, dialect: str) -> None:
    """Escape control characters in text, and also in names if the dialect has a way to."""
    for text in list(select.find_all(exp.Literal)):
        # In MySQL, what a backslash means depends on the server's mode.
        if CONTROL.search(text.name) or (dialect == "mysql" and "\\" in text.name):
            text.replace(_text(text.name, dialect))
    for name in list(select.find_all(exp.Identifier)) if dialect == "postgres" else ():
        if CONTROL.search(name.name):
            name.replace(exp.var(f'U&"{_numbered(name.name)}"'))


def _text(text: str, dialect: str) -> Sql:
    if dialect == "mysql":
        return exp.var(f"_utf8mb4 X'{text.encode().hex()}'")
    function = "CHAR" if dialect == "sqlite" else "CHR"
    parts = [
        call(function, literal(ord(part))) if CONTROL.match(part) else literal(part)
        for part in filter(None, CONTROL.split(text))
    ]
    return exp.paren(reduce(lambda a, b: exp.DPipe(this=a, expression=b), parts), copy=False)


def _numbered(name: str) -> str:
    """Escape control characters in a name, and also what would end it or start an escape."""
    return re.sub(f'{CONTROL.pattern}|["\\\\\n]', lambda found: f"\\{ord(found[0]):04X}", name)
