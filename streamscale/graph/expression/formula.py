"""Plain arithmetic on a row's numbers, held as a tree so that it is data and not code."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any, NoReturn, Self

from streamscale.graph.rules import BrokenRuleError, check

MOST_TERMS, MOST_DEPTH = 1_000, 64

_ARGUMENTS = {"+": 2, "-": 2, "*": 2, "/": 2, "abs": 1, "sqrt": 1, "log": 1, "exp": 1}


@dataclass(frozen=True, eq=False)
class Term:
    """An operator on other terms; or else a `"number"` or an `"input"`, which `value` gives."""

    operator: str
    arguments: tuple["Term", ...] = ()
    value: float = 0.0

    def __post_init__(self) -> None:
        arguments = (_ARGUMENTS | {"number": 0, "input": 0}).get(self.operator)
        check(arguments == len(self.arguments), "known operators")
        check(math.isfinite(self.value), "finite parameters")
        check(self.size <= MOST_TERMS, f"at most {MOST_TERMS} terms")
        check(self.depth <= MOST_DEPTH, f"terms nested at most {MOST_DEPTH} deep")

    @cached_property
    def depth(self) -> int:
        return 1 + max((argument.depth for argument in self.arguments), default=0)

    @cached_property
    def size(self) -> int:
        return 1 + sum(argument.size for argument in self.arguments)

    def inputs(self) -> set[float]:
        own = {self.value} if self.operator == "input" else set()
        return own.union(*(argument.inputs() for argument in self.arguments))

    __array_ufunc__ = None  # So that a NumPy number on the left gives way to the methods below.

    def __add__(self, other: "Term | float") -> "Term":
        return _term("+", self, other)

    def __radd__(self, other: float) -> "Term":
        return _term("+", other, self)

    def __sub__(self, other: "Term | float") -> "Term":
        return _term("-", self, other)

    def __rsub__(self, other: float) -> "Term":
        return _term("-", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return _term("*", self, other)

    def __rmul__(self, other: float) -> "Term":
        return _term("*", other, self)

    def __truediv__(self, other: "Term | float") -> "Term":
        return _term("/", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return _term("/", other, self)

    def __neg__(self) -> "Term":
        return self * -1

    def __abs__(self) -> "Term":
        return _term("abs", self)

    def sqrt(self) -> "Term":
        return _term("sqrt", self)

    def log(self) -> "Term":
        return _term("log", self)

    def exp(self) -> "Term":
        return _term("exp", self)

    def __bool__(self) -> NoReturn:
        raise BrokenRuleError("a formula is plain arithmetic, and cannot branch on a value")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__


def _term(operator: str, *arguments: Term | float) -> Term:
    terms = (a if isinstance(a, Term) else Term("number", value=float(a)) for a in arguments)
    return Term(operator, tuple(terms))


@dataclass(frozen=True, eq=False)
class Formula:
    """One number from `inputs` others, by IEEE arithmetic. One null makes the result null.

    A divisor of -0.0 counts as 0.0, since SQL cannot tell the two apart.

    >>> Formula.of(lambda x, y: (x * x + y * y).sqrt()).inputs
    2
    """

    result: Term
    inputs: int

    def __post_init__(self) -> None:
        read = self.result.inputs()
        check(read and all(n == int(n) and 0 <= n < self.inputs for n in read), "an input")

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: int | None = None) -> Self:
        """Call `function` once, on terms, and keep what it did to them."""
        count = len(signature(function).parameters) if inputs is None else inputs
        result = function(*(Term("input", value=float(number)) for number in range(count)))
        check(isinstance(result, Term), "an input")
        return cls(result, count)

    def evaluate(self, inputs: Sequence[Any], meanings: Mapping[str, Callable[..., Any]]) -> Any:
        """`meanings` has a function for each operator, and one that makes a `"number"`."""

        def value(term: Term) -> Any:
            if term.operator == "input":
                return inputs[int(term.value)]
            arguments = map(value, term.arguments) if term.arguments else [term.value]
            return meanings[term.operator](*arguments)

        return value(self.result)
