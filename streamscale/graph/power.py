"""The power transforms of Box and Cox (1964) and of Yeo and Johnson (2000)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from streamscale.graph.rules import check

_LARGEST_LOG = 700  # Of a number that float64 can hold, with a little to spare.
_TINY = 1e-3  # Below it, a short series stands in for log1p or expm1, which SQL and ONNX lack.
_LOG1P = (1.0, -1 / 2, 1 / 3, -1 / 4)
_EXPM1 = (1.0, 1 / 2, 1 / 6, 1 / 24)


class Arm(NamedTuple):
    """The curve on one side of zero: `expm1(exponent * level) / exponent * weight + offset`.

    The level is `log1p((abs(x) - start) / unit)`.
    """

    start: float
    unit: float
    exponent: float
    weight: float
    offset: float


@dataclass(frozen=True)
class PowerTransform:
    """Yeo-Johnson if `signed`. Otherwise Box-Cox, which gives NaN unless a value is positive.

    The curve is moved and scaled to suit `pivot`, at which it is 0. The usual curve
    has the pivot 0 if signed, and else 1. A pivot among the values keeps their powers small, and
    their differences precise, however far from zero they lie.
    """

    stored_name = "Bend"

    exponent: float
    pivot: float = 0.0
    signed: bool = True

    def __post_init__(self) -> None:
        check(math.isfinite(self.exponent) and math.isfinite(self.pivot), "finite parameters")
        check(self.signed or self.pivot > 0, "a positive pivot")
        own = self.exponent if self.pivot >= 0 else 2 - self.exponent
        check(abs(own * math.log(abs(self.pivot) + self.signed)) < _LARGEST_LOG, "finite powers")

    @cached_property
    def arms(self) -> tuple[Arm, Arm]:
        """For values below zero, and for the rest."""
        start, sign = abs(self.pivot), -1.0 if self.pivot < 0 else 1.0
        own = self.exponent if sign > 0 else 2 - self.exponent
        near = Arm(start, start + self.signed, own, sign, 0.0)
        if not self.signed:
            return near, near
        level = -math.log1p(start)  # That of zero, where the two arms meet.
        meeting = math.expm1(own * level) / own if own else level
        far = Arm(0.0, 1.0, 2 - own, -sign * math.exp(own * level), sign * meeting)
        return (far, near) if sign > 0 else (near, far)

    def evaluate(
        self,
        x: Any,
        meanings: Mapping[str, Callable[..., Any]],
        if_below: Callable[[Any, Any, Any, Any], Any],
    ) -> Any:
        """`meanings` are a `Formula`'s. `if_below(a, b, c, d)` is `c if a < b else d`."""
        number, divide, size_of = meanings["number"], meanings["/"], meanings["abs"]
        zero, one, tiny, infinity = map(number, (0.0, 1.0, _TINY, math.inf))

        def series(t: Any, *coefficients: float) -> Any:
            total = number(coefficients[-1])
            for coefficient in reversed(coefficients[:-1]):
                total = total * t + number(coefficient)
            return total

        start, unit, exponent, weight, offset = (
            number(low) if low == high else if_below(x, zero, number(low), number(high))
            for low, high in zip(*self.arms, strict=True)
        )
        size = size_of(x)
        step = (size - start) / unit
        logarithm = meanings["log"]((size + one if self.signed else size) / unit)
        level = if_below(size_of(step), tiny, step * series(step, *_LOG1P), logarithm)
        power = exponent * level
        curve = divide(meanings["exp"](power) - one, exponent)
        bent = if_below(size_of(power), tiny, level * series(power, *_EXPM1), curve)
        bent = bent * weight + offset if self.signed else if_below(zero, x, bent, infinity * zero)
        return if_below(size, infinity, bent, x)
