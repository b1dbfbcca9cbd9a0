"""The expression tree, and the operation that holds one.

Steps build a tree with Python's operators, `Derive` parses one from SQL, and the built-in
arithmetic is lowered to one when a graph runs. A tree is data, so it can be saved and exported.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any, NoReturn, Self, TypeAlias

from streamscale.graph.rules import BrokenRuleError, check

MOST_TERMS, MOST_DEPTH = 1_000, 64

# These are the operators that a formula may hold, each with its number of arguments.
OPERATORS = {
    **dict.fromkeys(["number", "input"], 0),
    **dict.fromkeys(["abs", "sqrt", "log", "exp", "sin", "cos", "floor"], 1),
    **dict.fromkeys(["+", "-", "*", "/", "pow", "min", "max", "<", "<=", "=="], 2),
    "where": 3,
}

Operand: TypeAlias = "Term | float"
_Method: TypeAlias = Callable[["Term", Operand], "Term"]


def _unary(operator: str) -> Callable[["Term"], "Term"]:
    return lambda term: apply(operator, term)


def _binary(operator: str) -> tuple[_Method, _Method]:
    """Return the methods for a term on the left of an operator, and for one on its right."""
    return lambda a, b: apply(operator, a, b), lambda a, b: apply(operator, b, a)


@dataclass(frozen=True, eq=False)
class Term:
    """A node of an expression tree: an operator on other terms, or a leaf that holds a value.

    Terms support `+ - * / **`, `abs()` and the methods `sqrt`, `log`, `exp`, `sin`, `cos`, `floor`
    and `ceil`. A comparison gives 1 or 0, or NaN if either side is NaN. Combine comparisons with
    `&`, `|` and `~`.

    Args:
        operator: The name of the function, or the kind of leaf.
        arguments: The terms that the function takes.
        value: What a leaf holds, such as a number or the position of an input.
        text: The SQL that the term was parsed from, for messages.

    >>> (2 * Term.input(0)).sin().operator
    'sin'
    """

    operator: str
    arguments: tuple["Term", ...] = ()
    value: float | str | tuple[float, ...] | None = 0.0
    text: str = field(default="", compare=False, repr=False)

    __array_ufunc__ = None  # This makes a NumPy number on the left defer to the methods below.
    __hash__ = object.__hash__  # Terms go by identity, since `==` builds a term.

    sqrt, log, exp = _unary("sqrt"), _unary("log"), _unary("exp")
    sin, cos, floor, __abs__ = _unary("sin"), _unary("cos"), _unary("floor"), _unary("abs")
    __add__, __radd__ = _binary("+")
    __sub__, __rsub__ = _binary("-")
    __mul__, __rmul__ = _binary("*")
    __truediv__, __rtruediv__ = _binary("/")
    __pow__, __rpow__ = _binary("pow")
    __lt__, __gt__ = _binary("<")
    __le__, __ge__ = _binary("<=")
    __and__, __rand__ = _binary("min")
    __or__, __ror__ = _binary("max")

    @classmethod
    def input(cls, position: int) -> Self:
        """Return the leaf for one of a formula's inputs, counted from 0."""
        return cls("input", value=float(position))

    def walk(self) -> list["Term"]:
        """Return each distinct term of the tree once, with arguments before their users."""
        found: dict[Term, None] = {}

        def visit(term: Term) -> None:
            if term not in found:
                for argument in term.arguments:
                    visit(argument)
                found[term] = None

        visit(self)
        return list(found)

    def ceil(self) -> "Term":
        return -(-self).floor()

    def __neg__(self) -> "Term":
        return self * -1

    def __eq__(self, other: Operand) -> "Term":  # type: ignore[override]
        return apply("==", self, other)

    def __ne__(self, other: Operand) -> "Term":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Term":
        return self == 0

    def __bool__(self) -> NoReturn:
        raise BrokenRuleError(
            "a formula cannot branch on a value in Python. Use where, minimum, maximum, & and |"
        )


@dataclass(frozen=True, eq=False)
class Formula:
    """An operation that computes one number from others, by IEEE arithmetic.

    A null input makes the result null, and a NaN that is read makes it NaN. As a divisor or as the
    base of a power, -0.0 counts as 0.0, since SQL cannot tell the two apart. Formulas with the same
    tree are equal, and can be hashed.

    Args:
        result: The root of the tree. `Formula.of` builds it from a function.
        inputs: The number of columns that the formula takes.

    >>> Formula.of(lambda x, y: (x * x + y * y).sqrt()).inputs
    2
    >>> Formula.of(lambda x: x.sin()) == Formula(Term.input(0).sin(), 1)
    True
    """

    result: Term
    inputs: int

    def __post_init__(self) -> None:
        terms: list[Term] = []
        level = [self.result]
        for _ in range(MOST_DEPTH):  # Recursion could overflow before the limits were checked.
            terms += level
            check(len(terms) <= MOST_TERMS, f"at most {MOST_TERMS} terms")
            level = [argument for term in level for argument in term.arguments]
        check(not level, f"terms nested at most {MOST_DEPTH} deep")
        for term in terms:
            check(OPERATORS.get(term.operator) == len(term.arguments), "known operators")
            value = term.value
            check(isinstance(value, int | float) and math.isfinite(value), "finite parameters")
        read: list[Any] = [term.value for term in terms if term.operator == "input"]
        check(read and all(n == int(n) and 0 <= n < self.inputs for n in read), "an input")

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: int | None = None) -> Self:
        """Call a function once with terms, and return the formula for what it computes.

        Args:
            function: It takes a `Term` for each input, and returns a `Term`.
            inputs: The number of inputs, if the function's signature does not show it.
        """
        count = len(signature(function).parameters) if inputs is None else inputs
        result = function(*map(Term.input, range(count)))
        check(isinstance(result, Term), "an input")
        return cls(result, count)

    @cached_property
    def _key(self) -> Hashable:
        def key(term: Term) -> Hashable:
            return term.operator, repr(term.value), *map(key, term.arguments)

        return key(self.result), self.inputs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    """Return the term that chooses between two values, row by row.

    Args:
        condition: A comparison, or any term. Where it is NaN, so is the result.
        then: The result where the condition is not 0.
        otherwise: The result where the condition is 0.

    >>> log_or_zero = Formula.of(lambda x: where(x > 0, x.log(), 0))
    """
    return apply("where", condition, then, otherwise)


def minimum(a: Operand, b: Operand) -> Term:
    """Return the term for the smaller of two values, or for NaN if either is NaN.

    Args:
        a: A term or a number.
        b: A term or a number.

    >>> capped = Formula.of(lambda x: minimum(x, 100))
    """
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Term:
    """Return the term for the larger of two values, or for NaN if either is NaN.

    Args:
        a: A term or a number.
        b: A term or a number.

    >>> relu = Formula.of(lambda x: maximum(x, 0))
    """
    return apply("max", a, b)


def apply(operator: str, *arguments: Operand) -> Term:
    """Return the term for an operator on terms or numbers."""
    terms = [a if isinstance(a, Term) else Term("number", value=float(a)) for a in arguments]
    return Term(operator, tuple(terms))
