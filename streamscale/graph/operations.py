"""The power transforms of Box and Cox (1964) and of Yeo and Johnson (2000).

`Operation` lists them all. Those that need more than a few lines have modules of their own.
Arithmetic is float64. Unless an operation says otherwise, null, NaN and infinities pass through.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.graph.dates import DateParts
from streamscale.graph.expression import RowExpression
from streamscale.graph.expression.formula import Formula
from streamscale.graph.lookups import Fold, FoldMap, Indicators, LeakCheck, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.rules import check, floats, hold, rises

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


@dataclass(frozen=True, eq=False)
class Groups:
    """A row of `values` for each row of `keys`. Other keys get the operation's own values."""

    keys: pl.DataFrame
    values: pl.DataFrame

    def __post_init__(self) -> None:
        check(self.keys.width and len(self.keys) == len(self.values), "parameters for each key")
        check(not any(column.has_nulls() for column in self.values), "no missing parameter")

    @classmethod
    def of(
        cls, keys: pl.DataFrame, is_small: Array, own: pl.DataFrame, overall: pl.DataFrame
    ) -> Self:
        """Small groups get the one row of `overall`."""
        rows = np.where(is_small, len(own), np.arange(len(own)))
        return cls(keys, pl.concat([own, overall])[rows])


@dataclass(frozen=True)
class HashCode:
    """`abs(murmurhash3_32(text)) % count`. Bytes are hashed as they are. NaN becomes null."""

    count: int

    def __post_init__(self) -> None:
        check(0 < self.count < 2**31, "codes within 32 bits")


@dataclass(frozen=True)
class Join:
    """The inputs' texts with `BETWEEN` between them, after `ESCAPES`. A missing one is `NULL`."""

    BETWEEN, NULL = "|", r"\N"
    ESCAPES = (("\\", r"\\"), ("|", r"\|"))


@dataclass(frozen=True, eq=False)
class Keyed:
    """A centre and a scale for each row of `keys`, or for each position if there are none."""

    centers: Array
    scales: Array
    keys: pl.DataFrame | None = None

    def __post_init__(self) -> None:
        hold(self, centers=floats(self.centers), scales=floats(self.scales))
        size = len(self.centers if self.keys is None else self.keys)
        check(self.centers.shape == self.scales.shape == (size,), "one centre and scale a key")
        is_finite = np.isfinite([self.centers, self.scales]).all()
        check(is_finite and self.scales.all(), "finite parameters")


@dataclass(frozen=True, eq=False)
class Affine:
    """`(x - center) / scale`. With `keyed`, these two serve the keys that it lacks."""

    center: float
    scale: float
    keyed: Keyed | None = None

    def __post_init__(self) -> None:
        hold(self, center=float(self.center), scale=float(self.scale))
        check(isfinite(self.center) and isfinite(self.scale) and self.scale, "finite parameters")


@dataclass(frozen=True)
class Stretch:
    """`x * width + start`: the unit interval onto another."""

    width: float
    start: float

    def __post_init__(self) -> None:
        hold(self, width=float(self.width), start=float(self.start))
        check(isfinite(self.start) and isfinite(self.width) and self.width, "finite parameters")

    @property
    def addend(self) -> float:
        """Polars skips an addition of zero. Only adding -0.0 leaves every value as it is, too."""
        return self.start or -0.0


@dataclass(frozen=True)
class Clamp:
    """Bounds every value, infinities too. A `guard` only bounds what the fit never saw."""

    lower: float | None
    upper: float | None
    guard: bool = False
    groups: Groups | None = None

    def __post_init__(self) -> None:
        given = {"lower": self.lower, "upper": self.upper}
        bounds = {name: float(bound) for name, bound in given.items() if bound is not None}
        hold(self, **bounds)
        check(rises(floats(list(bounds.values()))), "finite bounds, in order")
        if self.groups:
            check(len(bounds) == self.groups.values.width == 2, "two bounds for each group")
            lowers, uppers = ends = self.bounds()
            check(np.isfinite(ends).all() and (lowers <= uppers).all(), "finite bounds, in order")

    def bounds(self) -> Array:
        """The lower bounds, and the upper: those of each group and, last, the overall one."""
        assert self.groups
        return np.vstack([self.groups.values.to_numpy(), floats([self.lower, self.upper])]).T


@dataclass(frozen=True, eq=False)
class Fill:
    """Replaces null and NaN by the one element of `value`, after noting them in `indicator`."""

    value: pl.Series
    indicator: str | None = None
    groups: Groups | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, pl.Series):
            hold(self, value=pl.Series([self.value]))
        check(len(self.value) == 1 and not self.value.has_nulls(), "one fill value")
        check(not self.groups or self.groups.values.dtypes == [self.value.dtype], "one type")

    def fills(self) -> pl.Series:
        """That of each group and, last, the overall one."""
        own = [self.groups.values.to_series()] if self.groups else []
        return pl.concat([*own, self.value], rechunk=True)


@dataclass(frozen=True)
class SignedLog:
    """`sign(x) * log1p(abs(x))`."""


@dataclass(frozen=True, eq=False)
class Interpolate:
    """Maps `knots` onto evenly spaced levels from 0 to 1, and is linear between them."""

    knots: Array

    def __post_init__(self) -> None:
        hold(self, knots=floats(self.knots))
        check(self.knots.size and rises(self.knots), "knots in order")

    @property
    def levels(self) -> Array:
        return np.linspace(0, 1, len(self.knots))

    def segments(self) -> tuple[Array, Array, Array, Array]:
        """The distinct knots and, for each: its level, the level just past it, the slope after.

        As in scikit-learn, a repeated knot takes the middle of its levels, but the first knot
        takes 0 and the last 1. With `i` the last knot at or below `x`, held within the knots,
        the result is `at[i]` if `x == knots[i]`, else `after[i] + (x - knots[i]) * slopes[i]`.
        """
        knots, first, repeats = np.unique(self.knots, return_index=True, return_counts=True)
        before, after = self.levels[first], self.levels[first + repeats - 1]
        at = (before + after) / 2
        at[-1], at[0] = 1, 0
        with np.errstate(over="ignore"):
            slopes = np.append((before[1:] - after[:-1]) / np.diff(knots), 0)
        return knots, at, after, np.nan_to_num(slopes)


@dataclass(frozen=True)
class Probit:
    """The normal quantile function, of a level held within `MARGIN` of 0 and 1."""

    MARGIN = 1e-7 - 2**-52  # scikit-learn's.


@dataclass(frozen=True, eq=False)
class Bucket:
    """How many of the inner `edges` are at or below the value. NaN becomes null."""

    edges: Array

    def __post_init__(self) -> None:
        hold(self, edges=floats(self.edges))
        check(rises(self.edges), "edges in order")


@dataclass(frozen=True, eq=False)
class Project:
    """`axes @ (inputs - center)`: an output for each row of `axes`. One null makes all null.

    Every backend adds the terms from first to last, so that they round alike.
    """

    center: Array
    axes: Array

    def __post_init__(self) -> None:
        hold(self, center=floats(self.center), axes=floats(self.axes))
        check(self.axes.ndim == 2 and self.axes.size, "a matrix of axes")
        check(self.center.shape == self.axes.shape[1:], "a centre for each column of the axes")
        check(np.isfinite(self.center).all() and np.isfinite(self.axes).all(), "finite parameters")


@dataclass(frozen=True)
class RowNorm:
    """Divides the inputs, or the elements of one list, by the norm of the finite ones.

    They are first divided by the largest of them, so that no sum overflows. Zeros stay zeros.
    """

    norm: Literal["l1", "l2", "max"] = "l2"

    def __post_init__(self) -> None:
        check(self.norm in ("l1", "l2", "max"), "the norm 'l1', 'l2' or 'max'")


@dataclass(frozen=True)
class Copy:
    """A column of any type, as it is, under another name."""


@dataclass(frozen=True)
class Round:
    """To the type of an output. Only the end of a graph has these."""

    dtype: pl.DataType

    def __post_init__(self) -> None:
        check(self.dtype in (pl.Float32, pl.Float64), "a float type")


@dataclass(frozen=True)
class Nearest:
    """The nearest whole number. Only an inverse graph has these."""


@dataclass(frozen=True, eq=False)
class Undo:
    """The inverse of an operation, where no other operation is. Only an inverse graph has these."""

    operation: (
        Affine | Fill | SignedLog | PowerTransform | Interpolate | Probit | Lookup | Indicators
    )


Elementwise: TypeAlias = (
    Affine | Stretch | Clamp | SignedLog | PowerTransform | Interpolate | Probit | Bucket
)
ForTraining: TypeAlias = Fold | FoldMap | LeakCheck
Operation: TypeAlias = (
    Elementwise | Fill | Lookup | Indicators | Map | Project | RowNorm | Formula | Copy
) | (Nullify | HashCode | Join | DateParts | RowExpression | Round | Nearest | Undo | ForTraining)
