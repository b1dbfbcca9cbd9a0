"""The normal quantile function, written once for any kind of value that has arithmetic.

Wichura, "Algorithm AS 241: The percentage points of the normal distribution" (1988). Its third,
far-tail branch is not needed within `Probit.MARGIN`. With `q = level - 0.5`:

    central(q)                                     if abs(q) <= CENTRAL_REACH
    sign(q) * tail(sqrt(-ln(min(level, 1 - level))))   otherwise
"""

from collections.abc import Callable
from typing import Any

CENTRAL_REACH = 0.425

_CENTRAL = (
    (2509.0809287301226727, 33430.575583588128105, 67265.770927008700853, 45921.953931549871457,
     13731.693765509461125, 1971.5909503065514427, 133.14166789178437745, 3.3871328727963666080),
    (5226.4952788528545610, 28729.085735721942674, 39307.895800092710610, 21213.794301586595867,
     5394.1960214247511077, 687.18700749205790830, 42.313330701600911252, 1.0),
)  # fmt: skip
_TAIL = (
    (7.74545014278341407640e-4, 2.27238449892691845833e-2, 0.241780725177450611770,
     1.27045825245236838258, 3.64784832476320460504, 5.76949722146069140550,
     4.63033784615654529590, 1.42343711074968357734),
    (1.05075007164441684324e-9, 5.47593808499534494600e-4, 1.51986665636164571966e-2,
     0.148103976427480074590, 0.689767334985100004550, 1.67638483018380384940,
     2.05319162663775882187, 1.0),
)  # fmt: skip


def central(q: Any, number: Callable[[float], Any] = float) -> Any:
    """`number` makes a constant of the same kind as `q`."""
    return q * _ratio(_CENTRAL, number(0.180625) - q * q, number)


def tail(depth: Any, number: Callable[[float], Any] = float) -> Any:
    return _ratio(_TAIL, depth - number(1.6), number)


def _ratio(
    polynomials: tuple[tuple[float, ...], ...], x: Any, number: Callable[[float], Any]
) -> Any:
    values = []
    for leading, *rest in polynomials:
        value = number(leading)
        for coefficient in rest:
            value = value * x + number(coefficient)
        values.append(value)
    return values[0] / values[1]
