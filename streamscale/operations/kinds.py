"""The closed set of frozen, row-wise operations. Plain data: `backends` gives them meaning.

Arithmetic is float64. Unless an operation says otherwise, null, NaN and infinities pass through.
"""

from dataclasses import dataclass, replace
from math import isfinite
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale.accumulators.keys import factorize
from streamscale.core.columns import is_plain, label
from streamscale.core.float32 import with_roundings
from streamscale.core.segments import Array
from streamscale.operations.categories import HashCode, Join
from streamscale.operations.dates import DateParts
from streamscale.operations.expression import RowExpression
from streamscale.operations.formula import Formula
from streamscale.operations.groups import Groups
from streamscale.operations.nullify import Nullify
from streamscale.operations.power import Bend
from streamscale.operations.rules import check


def _hold(operation: object, **fields: Any) -> None:
    for name, value in fields.items():
        object.__setattr__(operation, name, value)


def _floats(values: Any) -> Array:
    return np.asarray(values, np.float64)


def _rises(values: Array) -> bool:
    is_flat = values.ndim == 1
    return is_flat and bool(np.isfinite(values).all() and (values[1:] >= values[:-1]).all())


@dataclass(frozen=True, eq=False)
class Keyed:
    """A centre and a scale for each row of `keys`, or for each position if there are none."""

    centers: Array
    scales: Array
    keys: pl.DataFrame | None = None

    def __post_init__(self) -> None:
        _hold(self, centers=_floats(self.centers), scales=_floats(self.scales))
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
        _hold(self, center=float(self.center), scale=float(self.scale))
        check(isfinite(self.center) and isfinite(self.scale) and self.scale, "finite parameters")


@dataclass(frozen=True)
class Stretch:
    """`x * width + start`: the unit interval onto another."""

    width: float
    start: float

    def __post_init__(self) -> None:
        _hold(self, width=float(self.width), start=float(self.start))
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
        _hold(self, **bounds)
        check(_rises(_floats(list(bounds.values()))), "finite bounds, in order")
        if self.groups:
            check(len(bounds) == self.groups.values.width == 2, "two bounds for each group")
            lowers, uppers = ends = self.bounds()
            check(np.isfinite(ends).all() and (lowers <= uppers).all(), "finite bounds, in order")

    def bounds(self) -> Array:
        """The lower bounds, and the upper: those of each group and, last, the overall one."""
        assert self.groups
        return np.vstack([self.groups.values.to_numpy(), _floats([self.lower, self.upper])]).T


@dataclass(frozen=True, eq=False)
class Fill:
    """Replaces null and NaN by the one element of `value`, after noting them in `indicator`."""

    value: pl.Series
    indicator: str | None = None
    groups: Groups | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, pl.Series):
            _hold(self, value=pl.Series([self.value]))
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
        _hold(self, knots=_floats(self.knots))
        check(self.knots.size and _rises(self.knots), "knots in order")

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
        _hold(self, edges=_floats(self.edges))
        check(_rises(self.edges), "edges in order")


@dataclass(frozen=True, eq=False)
class Lookup:
    """A category's code: `start` plus its position in `categories`.

    A null in `categories` holds the place of `rare_code` or `missing_code`. The `rare` values
    share `rare_code`. A code of None gives null. If `strict`, an unknown value is an error, and
    so is a missing one if `missing_is_unknown`.
    """

    categories: pl.Series
    rare: pl.Series
    start: int = 0
    rare_code: int | None = None
    missing_code: int | None = None
    unknown_code: int | None = None
    missing_is_unknown: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        dtype = self.categories.dtype
        check(dtype == self.rare.dtype and is_plain(dtype), "categories of one plain type")
        check(self.rare.is_empty() or self.rare_code is not None, "a code for rare values")
        stop = self.start + len(self.categories)
        codes = (self.start, stop, self.rare_code, self.missing_code, self.unknown_code)
        check(all(abs(code or 0) < 2**31 for code in codes), "codes within 32 bits")

    @property
    def forgets_rare(self) -> bool:
        """Whether there were too many rare values to list, so that they now look unknown."""
        return self.rare_code is not None and self.rare.is_empty()

    @property
    def code_when_missing(self) -> int | None:
        return self.unknown_code if self.missing_is_unknown else self.missing_code

    def holds_places(self) -> bool:
        """Whether every null in `categories` is accounted for."""
        places = self.categories.is_null().arg_true().cast(pl.Int64) + self.start
        return len(places) <= 2 and set(places) <= {self.rare_code, self.missing_code}

    def essential(self) -> "Lookup":
        """Without the rare values, if they get the same code as unknown ones anyway."""
        is_redundant = self.rare_code == self.unknown_code
        return replace(self, rare=self.rare.clear()) if is_redundant else self

    def listed(self) -> tuple[pl.Series, pl.Series]:
        """Every known value, and its code."""
        places = self.categories.is_not_null().arg_true().cast(pl.Int32)
        codes = (places + self.start).cast(pl.Int32)
        shared = pl.repeat(self.rare_code, len(self.rare), dtype=pl.Int32, eager=True)
        return pl.concat([self.categories.drop_nulls(), self.rare]), codes.append(shared)

    def table(self) -> tuple[pl.Series, pl.Series]:
        """What is listed and, for floats, their roundings to float32 too."""
        known, codes = self.listed()
        if known.dtype != pl.Float64:
            return known, codes
        keys, origins = with_roundings(known.to_frame())
        return keys.to_series(), codes.gather(origins)

    def labels(self) -> list[str]:
        """What each position is called in a column name."""
        reserved = {self.rare_code: "infrequent", self.missing_code: "null"}
        return [
            reserved[code] if value is None else label(value, self.categories.dtype)
            for code, value in enumerate(self.categories, self.start)
        ]


@dataclass(frozen=True)
class Indicators:
    """One 0-or-1 column for each code that has a name. If `multi_hot`, a row lists its codes."""

    names: tuple[str | None, ...]
    multi_hot: bool = False

    def named(self) -> list[tuple[int, str]]:
        return [(code, name) for code, name in enumerate(self.names) if name is not None]


@dataclass(frozen=True, eq=False)
class Map:
    """The number that goes with a row of `keys`, which has a column for each input.

    A missing input finds a null key. Any other row gives `default`.
    """

    keys: pl.DataFrame
    values: Array
    default: float | None = None

    def __post_init__(self) -> None:
        default = None if self.default is None else float(self.default)
        table = self.keys.to_frame() if isinstance(self.keys, pl.Series) else self.keys
        check(table.width and all(map(is_plain, table.dtypes)), "keys of plain types")
        keys, slots = factorize(table)
        check(np.shape(self.values) == (len(table),) == (len(keys),), "one value for each key")
        _hold(self, keys=keys, values=slots.place(_floats(self.values), 0), default=default)
        check(np.isfinite(self.values).all() and isfinite(default or 0), "finite parameters")


@dataclass(frozen=True, eq=False)
class Project:
    """`axes @ (inputs - center)`: an output for each row of `axes`. One null makes all null.

    Every backend adds the terms from first to last, so that they round alike.
    """

    center: Array
    axes: Array

    def __post_init__(self) -> None:
        _hold(self, center=_floats(self.center), axes=_floats(self.axes))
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
class Fold:
    """One of `count` codes, by a hash of the inputs. Only a graph for training has these."""

    count: int

    def __post_init__(self) -> None:
        check(1 < self.count < 2**31, "several folds")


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

    operation: Affine | Fill | SignedLog | Bend | Interpolate | Probit | Lookup | Indicators


Elementwise: TypeAlias = Affine | Stretch | Clamp | SignedLog | Bend | Interpolate | Probit | Bucket
Operation: TypeAlias = (
    Elementwise | Fill | Lookup | Indicators | Map | Project | RowNorm | Formula | Copy
) | (Nullify | HashCode | Join | Fold | DateParts | RowExpression | Round | Nearest | Undo)
