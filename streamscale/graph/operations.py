"""The row-wise operations that steps build. They are plain data, which the backends run.

`Operation` lists them all, including those of other modules. Arithmetic is in float64. Unless an
operation says otherwise, null, NaN and infinities pass through.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import uneven_lengths
from streamscale.errors import DataError
from streamscale.graph.amounts import ReadNumber
from streamscale.graph.dates import DateParts
from streamscale.graph.expression import RowExpression
from streamscale.graph.expression.formula import Formula
from streamscale.graph.lookups import Fold, FoldMap, Indicators, LeakCheck, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.periods import Blocks, Instant, PastMap
from streamscale.graph.rules import check, floats, hold, rises
from streamscale.graph.text import MeasureText, Summarize, Tokenize
from streamscale.graph.time import OfPast, Ticks

_LARGEST_LOG = 700  # The exponential of this fits in a float64, with a little to spare.


@dataclass(frozen=True, eq=False)
class Groups:
    """Parameters by group, with a row of `values` for each row of `keys`.

    A key that is not listed gets the operation's own parameters.
    """

    keys: pl.DataFrame
    values: pl.DataFrame

    def __post_init__(self) -> None:
        check(self.keys.width and len(self.keys) == len(self.values), "parameters for each key")
        check(not any(column.has_nulls() for column in self.values), "no missing parameter")

    @classmethod
    def of(
        cls, keys: pl.DataFrame, is_small: Array, own: pl.DataFrame, overall: pl.DataFrame
    ) -> Self:
        """Return the groups with their `own` rows, or the one `overall` row if they are small."""
        rows = np.where(is_small, len(own), np.arange(len(own)))
        return cls(keys, pl.concat([own, overall])[rows])


@dataclass(frozen=True)
class HashCode:
    """The code `abs(murmurhash3_32(text)) % count`. Bytes are not decoded, and NaN gives null."""

    count: int

    def __post_init__(self) -> None:
        check(0 < self.count < 2**31, "codes within 32 bits")


@dataclass(frozen=True)
class Join:
    """The inputs as one text, escaped by `ESCAPES` and joined by `BETWEEN`. A gap is `NULL`."""

    BETWEEN, NULL = "|", r"\N"
    ESCAPES = (("\\", r"\\"), ("|", r"\|"))


@dataclass(frozen=True, eq=False)
class Keyed:
    """A centre and a scale for each group, or for each position in a list.

    Args:
        centers: The centre of each.
        scales: The scale of each. None may be zero.
        keys: A row for each group. Without it, the parameters go by position.

    >>> by_city = Keyed([10, 20], [1, 2], pl.DataFrame({"city": ["Oslo", "Rome"]}))
    """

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
    """The scaling `(x - center) / scale`.

    Args:
        center: The number to subtract.
        scale: The divisor, which may not be zero.
        keyed: Parameters by group. The other two then serve the groups that it lacks.

    >>> Affine(10, 2).scale
    2.0
    """

    center: float
    scale: float
    keyed: Keyed | None = None

    def __post_init__(self) -> None:
        hold(self, center=float(self.center), scale=float(self.scale))
        check(isfinite(self.center) and isfinite(self.scale) and self.scale, "finite parameters")


@dataclass(frozen=True)
class Stretch:
    """The map `x * width + start`, from the unit interval onto another.

    Args:
        width: The factor, which may not be zero.
        start: The number to add.

    >>> onto_minus_one_to_one = Stretch(2, -1)
    """

    width: float
    start: float

    def __post_init__(self) -> None:
        hold(self, width=float(self.width), start=float(self.start))
        check(isfinite(self.start) and isfinite(self.width) and self.width, "finite parameters")

    @property
    def addend(self) -> float:
        """The start, but -0.0 for zero, so that backends agree with Polars, which skips it."""
        return self.start or -0.0


@dataclass(frozen=True)
class Clamp:
    """A bound on every value, including infinities.

    Args:
        lower: The least result, or None.
        upper: The greatest result, or None.
        guard: Whether it only bounds values that the fit never saw, and so has an inverse.
        groups: A lower and an upper bound for each group.

    >>> not_negative = Clamp(0, None)
    """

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
        """Return the lower and the upper bounds of each group, with the overall ones last."""
        assert self.groups
        # A frame's `to_numpy` needs Polars' threads, which a forked server has lost.
        columns = [column.to_numpy() for column in self.groups.values]
        return np.column_stack([np.vstack(columns), floats([self.lower, self.upper])])


@dataclass(frozen=True, eq=False)
class Fill:
    """A value to put in place of null and NaN.

    Args:
        value: The value, or a series that holds only it.
        indicator: The name of a further output, which is 1 where a value was missing.
        groups: A value for each group.

    >>> Fill(0.0, indicator="fare_missing").fills().to_list()
    [0.0]
    """

    value: pl.Series
    indicator: str | None = None
    groups: Groups | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, pl.Series):
            hold(self, value=pl.Series([self.value]))
        check(len(self.value) == 1 and not self.value.has_nulls(), "one fill value")
        check(not self.groups or self.groups.values.dtypes == [self.value.dtype], "one type")

    def fills(self) -> pl.Series:
        """Return the value of each group, with the overall one last."""
        own = [self.groups.values.to_series()] if self.groups else []
        return pl.concat([*own, self.value], rechunk=True)


@dataclass(frozen=True, eq=False)
class ByPosition:
    """An `Affine`, a `Clamp` or a `Fill` of lists or arrays, with parameters for each position.

    `parameters[p, g]` is parameter `p` of group `g`, and broadcasts over a cell: its length is 1
    along each axis that is not in `axis`. With no `axis` it is one number. The parameters are a
    centre and a scale, two bounds, or a value. The groups are the rows of `keys`, and then one for
    all other rows. A fill also fills null arrays, and may have an `indicator`, as `Fill` does.
    """

    kind: Literal["scale", "clamp", "fill"]
    parameters: Array
    axis: tuple[int, ...] = ()
    keys: pl.DataFrame | None = None
    indicator: str | None = None

    def __post_init__(self) -> None:
        hold(self, parameters=(table := floats(self.parameters)))
        groups = 1 if self.keys is None else len(self.keys) + 1
        check(table.shape[:2] == (len(self.names), groups), "parameters for each key")
        kept = tuple(a for a, n in enumerate(self.shape, 1) if a in self.axis or n != 1)
        check(kept == self.axis and bool(kept) == bool(self.shape), "parameters for each position")
        if self.kind == "clamp":
            check((table[0] <= table[1]).all(), "bounds in order")
        else:
            check(np.isfinite(table).all() and table[1:].all(), "finite parameters")
        check(self.kind == "fill" or not self.indicator, "a fill for its indicator")

    @classmethod
    def of(cls, operation: "Operation") -> "ByPosition | None":
        """Return this form of any operation, or its inverse, that goes by group or position."""
        match operation:
            case ByPosition():
                return operation
            case Undo(undone):
                return cls.of(undone)
            case Affine(keyed=Keyed(centers, scales, None)):
                return cls("scale", np.array([[centers], [scales]]), (1,))
            case Affine(center, scale, Keyed(centers, scales, keys)):
                return cls("scale", np.c_[[centers, scales], [center, scale]], (), keys)
            case Clamp(groups=Groups(keys)):
                return cls("clamp", operation.bounds(), (), keys)
        return None

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        names = {"scale": ("center", "scale"), "clamp": ("lower", "upper"), "fill": ("fill",)}
        return names[self.kind]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parameters.shape[2:])

    def check_shape(self, column: str, shape: tuple[int, ...]) -> None:
        """Refuse cells of another shape. Axes that are not kept may have any length."""
        if len(shape) == len(self.shape) == 1 and shape != self.shape:
            raise uneven_lengths(column, *shape, *self.shape)
        if len(shape) != len(self.shape) or any(
            shape[a - 1] != self.shape[a - 1] for a in self.axis
        ):
            fitted = ", ".join(
                str(n if a in self.axis else "any") for a, n in enumerate(self.shape, 1)
            )
            raise DataError(
                f"The cells of {column!r} have the shape {shape}, but its parameters were fitted "
                f"for ({fitted}). Are its axes in another order?"
            )

    def cropped(self, cuts: Sequence[slice | Array]) -> "ByPosition":
        parameters = self.parameters
        for axis in self.axis:
            parameters = parameters[*[slice(None)] * (axis + 1), cuts[axis - 1]]
        return replace(self, parameters=parameters)


@dataclass(frozen=True)
class SignedLog:
    """The logarithm `sign(x) * log1p(abs(x))`, which takes any number.

    >>> log = SignedLog()
    """


class Arm(NamedTuple):
    """A power transform on one side of zero.

    It is `expm1(exponent * level) / exponent * weight + offset`, where the level is `log1p((abs(x)
    - start) / unit)`.
    """

    start: float
    unit: float
    exponent: float
    weight: float
    offset: float


@dataclass(frozen=True)
class PowerTransform:
    """The transform of Yeo and Johnson (2000) if `signed`, or else of Box and Cox (1964).

    Box-Cox gives NaN unless a value is positive. The curve is moved and scaled so that it is 0 at
    `pivot`. The usual curve has the pivot 0 if signed, and otherwise 1. A pivot among the values
    keeps their powers small and their differences precise, however far from zero they lie.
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
        """The arm for values below zero, and the arm for the rest."""
        start, sign = abs(self.pivot), -1.0 if self.pivot < 0 else 1.0
        own = self.exponent if sign > 0 else 2 - self.exponent
        near = Arm(start, start + self.signed, own, sign, 0.0)
        if not self.signed:
            return near, near
        level = -math.log1p(start)  # This is the level at zero, where the two arms meet.
        meeting = math.expm1(own * level) / own if own else level
        far = Arm(0.0, 1.0, 2 - own, -sign * math.exp(own * level), sign * meeting)
        return (far, near) if sign > 0 else (near, far)


@dataclass(frozen=True, eq=False)
class Interpolate:
    """A piecewise linear map from knots to evenly spaced levels between 0 and 1.

    Args:
        knots: Finite numbers in order. They may repeat.

    >>> Interpolate([1, 10, 100]).levels.tolist()
    [0.0, 0.5, 1.0]
    """

    knots: Array

    def __post_init__(self) -> None:
        hold(self, knots=floats(self.knots))
        check(self.knots.size and rises(self.knots), "knots in order")

    @property
    def levels(self) -> Array:
        return np.linspace(0, 1, len(self.knots))

    def segments(self) -> tuple[Array, Array, Array, Array]:
        """Return the distinct knots, the level at and just past each, and the next slope.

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
    """The normal quantile function. The level is first kept `MARGIN` away from 0 and 1.

    >>> to_normal_scores = [Interpolate([1, 10, 100]), Probit()]
    """

    MARGIN = 1e-7 - 2**-52  # This is scikit-learn's margin.


@dataclass(frozen=True, eq=False)
class Bucket:
    """The index of a value's bin, which is the number of edges at or below it. NaN gives null.

    Args:
        edges: The inner edges, in order.

    >>> three_bins = Bucket([18, 65])
    """

    edges: Array

    def __post_init__(self) -> None:
        hold(self, edges=floats(self.edges))
        check(rises(self.edges), "edges in order")


@dataclass(frozen=True, eq=False)
class Project:
    """The projection `axes @ (inputs - center)`. One null input makes every output null.

    The terms are added from first to last, so that a row rounds alike in every backend. The
    elements of one array or list may stand for the inputs.

    Args:
        center: A number for each input.
        axes: A matrix with a row for each output, and a column for each input.

    >>> sum_and_difference = Project([0, 0], [[1, 1], [1, -1]])
    """

    center: Array
    axes: Array

    def __post_init__(self) -> None:
        hold(self, center=floats(self.center), axes=floats(self.axes))
        check(self.axes.ndim == 2 and self.axes.size, "a matrix of axes")
        check(self.center.shape == self.axes.shape[1:], "a centre for each column of the axes")
        check(np.isfinite(self.center).all() and np.isfinite(self.axes).all(), "finite parameters")


@dataclass(frozen=True, eq=False)
class Unproject:
    """The cell `axes @ inputs + center`, of type `dtype`. Only an inverse graph has it."""

    center: Array
    axes: Array
    dtype: pl.DataType


@dataclass(frozen=True)
class AsArray:
    """A list or an array as an array of floats of this shape. A null cell gets NaN throughout."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        check(self.shape and min(self.shape) > 0, "a shape with elements")


@dataclass(frozen=True)
class RowNorm:
    """A division of the inputs, or of one list's elements, by the norm of the finite ones.

    They are first divided by the largest of them, so that no sum overflows. Zeros stay zeros.

    Args:
        norm: `"l1"`, `"l2"` or `"max"`.

    >>> shares = RowNorm("l1")
    """

    norm: Literal["l1", "l2", "max"] = "l2"

    def __post_init__(self) -> None:
        check(self.norm in ("l1", "l2", "max"), "the norm 'l1', 'l2' or 'max'")


@dataclass(frozen=True)
class Copy:
    """A copy of a column of any type, under another name."""


@dataclass(frozen=True)
class Round:
    """A cast to the float type of an output. It comes only at the end of a graph."""

    dtype: pl.DataType

    def __post_init__(self) -> None:
        check(self.dtype in (pl.Float32, pl.Float64), "a float type")


@dataclass(frozen=True)
class Nearest:
    """A rounding to the nearest whole number. Only an inverse graph has it."""


@dataclass(frozen=True, eq=False)
class Undo:
    """The inverse of an operation that no other operation inverts. Only an inverse graph has it."""

    operation: (
        Affine | Fill | SignedLog | PowerTransform | Interpolate | Probit | Lookup | Indicators
    ) | ByPosition


Elementwise: TypeAlias = (
    Affine | Stretch | Clamp | SignedLog | PowerTransform | Interpolate | Probit | Bucket
)
# On a list, these work on each element.
ByElement: TypeAlias = HashCode | Map | FoldMap | PastMap
ForTraining: TypeAlias = Fold | FoldMap | LeakCheck | Instant | Blocks | PastMap
Operation: TypeAlias = (
    (Elementwise | Fill | Lookup | Indicators | Map | Project | RowNorm | Formula | Copy | AsArray)
    | (Nullify | HashCode | Join | DateParts | RowExpression | Round | Nearest | Undo | ForTraining)
    | (Unproject | ByPosition | Ticks | OfPast | Tokenize | MeasureText | Summarize | ReadNumber)
)
