"""The power transforms of Box and Cox (1964) and of Yeo and Johnson (2000)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from streamscale.graph.rules import check

_LARGEST_LOG = 700  # Of a number that float64 can hold, with a little to spare.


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
