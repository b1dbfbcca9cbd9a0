"""The closed set of frozen, row-wise operations. Plain data: `backends` gives them meaning.

Arithmetic is float64. Unless an operation says otherwise, null, NaN and infinities pass through.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import Self, TypeAlias

import numpy as np
import polars as pl

from streamscale.core.columns import label
from streamscale.core.errors import UsageError
from streamscale.core.segments import Array


def _check(condition: object, rule: str) -> None:
    """Operations also come from saved files, so each holds itself to its invariants."""
    if not condition:
        raise ValueError(rule)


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
        size = len(self.centers if self.keys is None else self.keys)
        _check(self.centers.shape == self.scales.shape == (size,), "one centre and scale a key")
        is_finite = np.isfinite([self.centers, self.scales]).all()
        _check(is_finite and self.scales.all(), "finite parameters")


@dataclass(frozen=True, eq=False)
class Affine:
    """`(x - center) / scale`. With `keyed`, these two serve the keys that it lacks."""

    center: float
    scale: float
    keyed: Keyed | None = None

    def __post_init__(self) -> None:
        _check(isfinite(self.center) and isfinite(self.scale) and self.scale, "finite parameters")


@dataclass(frozen=True)
class Stretch:
    """`x * width + start`: the unit interval onto another."""

    width: float
    start: float

    def __post_init__(self) -> None:
        _check(isfinite(self.start) and isfinite(self.width) and self.width, "finite parameters")


@dataclass(frozen=True)
class Clamp:
    """Bounds every value, infinities too. A `guard` only bounds what the fit never saw."""

    lower: float | None
    upper: float | None
    guard: bool = False

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.lower, self.upper) if bound is not None]
        _check(_rises(np.array(bounds)), "bounds in order")


@dataclass(frozen=True, eq=False)
class Fill:
    """Replaces null and NaN by the one element of `value`, after noting them in `indicator`."""

    value: pl.Series
    indicator: str | None = None

    def __post_init__(self) -> None:
        _check(len(self.value) == 1 and not self.value.has_nulls(), "one fill value")


@dataclass(frozen=True)
class SignedLog:
    """`sign(x) * log1p(abs(x))`."""


@dataclass(frozen=True, eq=False)
class Interpolate:
    """Maps `knots` onto evenly spaced levels from 0 to 1, and is linear between them."""

    knots: Array

    def __post_init__(self) -> None:
        _check(len(self.knots) and _rises(self.knots), "knots in order")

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
        _check(_rises(self.edges), "edges in order")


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
        _check(self.categories.dtype == self.rare.dtype, "categories of one type")
        _check(self.rare.is_empty() or self.rare_code is not None, "a code for rare values")
        stop = self.start + len(self.categories)
        codes = (self.start, stop, self.rare_code, self.missing_code, self.unknown_code)
        _check(all(abs(code or 0) < 2**31 for code in codes), "codes within 32 bits")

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

    def table(self) -> tuple[pl.Series, pl.Series]:
        """Every known value, and its code."""
        places = self.categories.is_not_null().arg_true().cast(pl.Int32)
        codes = (places + self.start).cast(pl.Int32)
        shared = pl.repeat(self.rare_code, len(self.rare), dtype=pl.Int32, eager=True)
        return pl.concat([self.categories.drop_nulls(), self.rare]), pl.concat([codes, shared])

    def labels(self) -> list[str]:
        """What each position is called in a column name."""
        reserved = {self.rare_code: "infrequent", self.missing_code: "null"}
        return [
            reserved[code] if value is None else label(value, self.categories.dtype)
            for code, value in enumerate(self.categories, self.start)
        ]


@dataclass(frozen=True)
class Indicators:
    """One 0-or-1 column for each code that has a name. Always last."""

    names: tuple[str | None, ...]

    def named(self) -> list[tuple[int, str]]:
        return [(code, name) for code, name in enumerate(self.names) if name is not None]


Operation: TypeAlias = (
    Affine
    | Stretch
    | Clamp
    | Fill
    | SignedLog
    | Interpolate
    | Probit
    | Bucket
    | Lookup
    | Indicators
)


@dataclass(frozen=True, eq=False)
class Track:
    """All that happens to one column. `steps` names the step behind each operation.

    A numeric result is rounded once, at the end, to `rounding`.
    """

    column: str
    dtype: pl.DataType
    operations: tuple[Operation, ...]
    steps: tuple[str, ...]
    rounding: pl.DataType | None = None

    @classmethod
    def unnamed(cls, column: str, dtype: pl.DataType, operations: Sequence[Operation]) -> Self:
        """For running operations, where no message will have to name their steps."""
        return cls(column, dtype, tuple(operations), ("",) * len(operations))

    @property
    def outputs(self) -> list[str]:
        last = self.operations[-1] if self.operations else None
        main = [name for _, name in last.named()] if isinstance(last, Indicators) else [self.column]
        fills = [operation for operation in self.operations if isinstance(operation, Fill)]
        return main + [fill.indicator for fill in fills if fill.indicator]

    @property
    def group_keys(self) -> dict[str, pl.DataType]:
        """The other columns that it reads."""
        tables = (op.keyed.keys for op in self.operations if isinstance(op, Affine) and op.keyed)
        return {
            name: dtype
            for keys in tables
            if keys is not None
            for name, dtype in keys.schema.items()
        }

    def named_operations(self) -> Iterator[tuple[str, Operation]]:
        return zip(self.steps, self.operations, strict=True)


def check_invertible(tracks: Sequence[Track]) -> None:
    keys = {key for track in tracks for key in track.group_keys}
    for track in tracks:
        remedy = f"Leave the column out with scaler.drop({track.column!r})"
        for step, operation in track.named_operations():
            match operation:
                case Fill(indicator=None):
                    fault = "forgets which values were missing"
                    remedy += ", or fit it with indicator=True"
                case Clamp(guard=False) | Bucket():
                    fault = "discards information"
                case Indicators() if not operation.named():
                    fault = "leaves no column"
                case Lookup(rare_code=None) | Indicators() | Fill():
                    continue
                case _ if track.column in keys:
                    fault = "does not give back the exact group keys that another step needs"
                case _:
                    continue
            raise UsageError(
                f"The {step} step on {track.column!r} {fault}, so it has no inverse. {remedy}."
            )
