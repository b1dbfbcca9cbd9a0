"""`Scale` and its four presets, which compute `(x - center) / scale`."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import element_type, is_sequence
from streamscale.base.keys import PerSlot
from streamscale.base.options import Axis, Columns, GroupBy
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, UsageError
from streamscale.graph import Affine, Clamp, Column, Keyed, Operation, Stretch
from streamscale.stats.moments import Extrema, Moments, Tally
from streamscale.stats.quantiles import QuantilesOf
from streamscale.stats.statistic import bare
from streamscale.steps.axes import AlongAxes, Learnt, empty_positions
from streamscale.steps.protocol import Found, Outcome, holds_numeric_elements, no_values

Center: TypeAlias = Literal["mean", "median", "min"] | None
Spread: TypeAlias = Literal["std", "iqr", "l1", "range", "max_abs", "nonzero_median"] | None

_FEW_ULPS = 4 * np.finfo(np.float64).eps
_LARGE = 100  # Scaled values beyond this give a warning.


@np.errstate(all="ignore")
def is_constant(extrema: Extrema) -> PerSlot:
    """Return whether the values differ by no more than rounding."""
    return ~(extrema.max - extrema.min > _FEW_ULPS * extrema.max_abs)


@dataclass(frozen=True, eq=False)
class Measures:
    """The results of a method's statistics: plain numbers, or arrays with one for each key."""

    tally: Tally
    extrema: Extrema
    moments: Moments | Any = None
    quantiles: stats.Ranked | Any = None
    magnitudes: stats.Ranked | Any = None

    @property
    def rank_error(self) -> PerSlot:
        """The worst of the quantiles' bounds, or None if no quantile was needed."""
        errors = [ranked.rank_error for ranked in (self.quantiles, self.magnitudes) if ranked]
        return np.max(errors, axis=0) if errors else None


@dataclass(frozen=True)
class Method:
    """A method says which statistics give the centre and the scale."""

    center: Center | Literal["lower"]  # That is the lower end of `quantile_range`.
    scale: Spread
    ddof: int = 0
    quantile_range: tuple[float, float] = (25, 75)
    unit_variance: bool = False

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The levels of the quantiles that it needs. The median, if any, comes first."""
        median = [0.5] if self.center == "median" or self.scale == "l1" else []
        ends = [q / 100 for q in self.quantile_range] if self.scale == "iqr" else []
        return (*median, *ends)

    def questions(self, x: Column, **keys: Any) -> dict[str, stats.Question]:
        """Return the statistics that it needs, by the names of the fields of `Measures`."""
        digest = stats.digest(x, **keys)
        questions: dict[str, stats.Question] = {
            "tally": stats.counts(x, **keys),
            "extrema": stats.extrema(x, **keys),
        }
        if self.center == "mean" or self.scale == "std":
            questions["moments"] = stats.moments(x, **keys)
        if self.quantiles:
            questions["quantiles"] = QuantilesOf(
                digest, self.quantiles, distance=self.scale == "l1"
            )
        if self.scale == "nonzero_median":
            questions["magnitudes"] = QuantilesOf(digest, (0.5,), of_magnitudes=True)
        return questions

    @np.errstate(all="ignore")
    def parameters(self, found: Measures) -> tuple[PerSlot, PerSlot, PerSlot]:
        """Return the centre, the scale, and whether the values vary but have no spread."""
        low, high, size = found.extrema.min, found.extrema.max, found.extrema.max_abs
        quantiles, count = found.quantiles and found.quantiles.values, found.tally.count
        constant = is_constant(found.extrema)
        center = low if self.center == "min" else 0.0
        if self.center in ("mean", "median"):
            center = found.moments.mean if self.center == "mean" else quantiles[..., 0]
        elif self.center == "lower":
            center = quantiles[..., 0]

        is_zero = constant
        match self.scale:
            case "std":
                spread = found.moments.std(self.ddof)
            case "l1":
                spread = found.quantiles.distance
            case "range":
                spread = high - low
            case "iqr":
                spread = quantiles[..., -1] - quantiles[..., -2]
                is_zero = constant | (spread <= _FEW_ULPS * abs(quantiles[..., -2:]).max(axis=-1))
                if self.unit_variance:
                    lower, upper = (NormalDist().inv_cdf(q) for q in self.quantiles[-2:])
                    spread = spread / (upper - lower)
            case "max_abs":
                spread, is_zero = size, size == 0
            case "nonzero_median":
                spread, is_zero = found.magnitudes.values[..., 0], size == 0
            case None:
                spread, is_zero = np.ones_like(size), np.zeros_like(constant)
        is_zero = is_zero | (spread == 0) | (count <= self.ddof)
        return (
            np.where(count > 0, center, 0.0) + 0.0,
            np.where(is_zero, 1.0, spread),
            is_zero & ~constant,
        )


class Scaling(AlongAxes):
    """The base of `Scale` and its presets, which differ only in their `method`."""

    def __init__(
        self,
        columns: tuple[Columns, ...],
        axis: Axis,
        by: GroupBy,
        min_group_size: int,
        per_element: bool,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size)
        self.per_element = options.flag("per_element", per_element)
        if self.by and self.per_element:
            raise UsageError("A step takes either by= or per_element=True, not both.")
        if self.axes and self.per_element:
            raise UsageError("per_element=True keeps every axis, so it cannot go with axis=.")

    @property
    def method(self) -> Method:
        raise NotImplementedError

    @property
    def afterwards(self) -> tuple[Operation, ...]:
        """The operations that follow the scaling."""
        return ()

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_sequence(dtype) == self.per_element and element_type(dtype).is_numeric()

    def on_axes(self, x: Column, names: Sequence[str | None]) -> Self:
        bound, count = super().on_axes(x, names), len(shape_of(x.dtype))
        if self.per_element and count > 1:
            bound.axis, bound.per_element = tuple(range(1, count + 1)), False
        return bound

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        """Return the overall statistics and then, if there are keys, those by key."""
        if self.axes:
            return [q for s in self.scopes(x) for q in self.method.questions(x, **s).values()]
        if self.per_element and not is_sequence(x.dtype):
            raise DataError(
                f"per_element=True is for lists and arrays, but {x.name!r} holds {x.dtype}."
            )
        overall = self.method.questions(x)
        keyed = self.method.questions(x, by=self.by, per_element=self.per_element)
        return [*overall.values(), *(keyed.values() if self.by or self.per_element else ())]

    def build(self, x: Column, found: Found) -> Outcome:
        names = list(self.method.questions(x))
        if self.axes:
            return self._along_axes(x, names, found)
        by_key = found.answers[len(names) :]
        measures = overall = Measures(**dict(zip(names, found, strict=False)))
        center, scale, flat = self.method.parameters(overall)
        centers, scales, rank_error, keyed = center, scale, overall.rank_error, None
        if by_key and len(by_key[0].keys):
            measures = Measures(**dict(zip(names, map(bare, by_key), strict=True)))
            small = measures.tally.count < (1 if self.per_element else self.min_group_size)
            centers, scales, flat = self.method.parameters(measures)
            fallback = (0.0, 1.0) if self.per_element else (center, scale)
            centers = np.where(small, fallback[0], centers)
            scales = np.where(small, fallback[1], scales)
            flat = flat & ~small
            if rank_error is not None:
                rank_error = np.where(small, rank_error, measures.rank_error)
        self._check_finite(x, center, scale, centers, scales)
        if measures is not overall:
            keyed = Keyed(centers, scales, None if self.per_element else by_key[0].keys)
        operations = (Affine(center, scale, keyed), *self.afterwards)
        if not overall.tally.count:
            doubts = [no_values(x.name, "it keeps centre 0 and scale 1")]
        else:
            doubts = self._doubts(x.name, measures, centers, scales, flat)
        return Outcome(operations, rank_error, warnings=doubts)

    def _along_axes(self, x: Column, names: list[str], found: Found) -> Outcome:
        learnt = []
        for start in range(0, len(found.answers), len(names)):
            measures = Measures(**dict(zip(names, map(bare, found[start:]), strict=False)))
            centers, scales, flat = self.method.parameters(measures)
            self._check_finite(x, centers, scales)
            learnt.append(Learnt(found[start], (centers, scales), measures.rank_error))
        table, rank_error = self.by_position(x, "scale", learnt, (0.0, 1.0))
        centers, scales = table.parameters.reshape(2, -1)[:, : len(centers)]
        doubts = empty_positions(x, found[0], "it keeps centre 0 and scale 1")
        doubts += self._doubts(x.name, measures, centers, scales, flat)
        return Outcome((table, *self.afterwards), rank_error, warnings=doubts)

    def _check_finite(self, x: Column, *parameters: PerSlot) -> None:
        if not all(np.isfinite(parameter).all() for parameter in parameters):
            raise DataError(
                f"The values of {x.name!r} are too far apart for float64, so the "
                f"{self.name} step has no finite parameters. Divide the column, or use Log first."
            )

    @np.errstate(over="ignore")
    def _doubts(
        self, column: str, found: Measures, centers: PerSlot, scales: PerSlot, flat: PerSlot
    ) -> list[str]:
        doubts = list(options.doubts_of_percentages(self.method.quantile_range))
        if flat.any():
            kind = "positions" if self.axes else "elements" if self.per_element else "groups"
            place = f" in {flat.sum():,} of its {kind}" if flat.ndim else ""
            doubts.append(
                f"Column {column!r} varies but its {self.method.scale} is zero{place}, so it keeps "
                "scale 1. Use MaxAbs, Scale(scale='nonzero_median') or a wider quantile_range."
            )
        reach = np.maximum(found.extrema.max - centers, centers - found.extrema.min) / scales
        largest = np.max(reach, where=~flat, initial=0)
        if self.method.scale is not None and largest > _LARGE:
            doubts.append(
                f"Column {column!r} has scaled values as large as {largest:,.4g}. If the model "
                "minds outliers, put Clip or Log before this step, or use Quantile."
            )
        return doubts


class Scale(Scaling):
    """Compute `(x - center) / scale`, with any centre and any scale.

    Args:
        columns: Names or selectors. The default is every numeric column.
        center: "mean", "median", "min", or None for 0.
        scale: "std", "iqr", "range", "max_abs", "l1" (the mean absolute deviation about the
            median), "nonzero_median" (the median size of the non-zero values, for sparse columns
            with outliers), or None for 1.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.
        per_element: Whether each position in a list or an array gets its own parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [0, 2, 8]})
    >>> ss.fit(data, ss.Scale("x", center="median", scale="range")).transform_row({"x": 6})
    {'x': 0.5}
    """

    name = "scale"

    def __init__(
        self,
        *columns: Columns,
        center: Center = None,
        scale: Spread = None,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size, per_element)
        self.center = options.one_of("center", center, "mean", "median", "min", None)
        self.scale = options.one_of(
            "scale", scale, "std", "iqr", "l1", "range", "max_abs", "nonzero_median", None
        )

    @property
    def method(self) -> Method:
        return Method(self.center, self.scale)


class Standard(Scaling):
    """Compute the z-score: subtract the mean, and divide by the standard deviation.

    Args:
        columns: Names or selectors. The default is every numeric column.
        center: Whether to subtract the mean.
        ddof: The variance is divided by the number of values less this.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.
        per_element: Whether each position in a list or an array gets its own parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, 3]})
    >>> ss.fit(data, ss.Standard("x")).transform_row({"x": 5})
    {'x': 3.0}
    """

    name = "standard"

    def __init__(
        self,
        *columns: Columns,
        center: bool = True,
        ddof: int = 0,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size, per_element)
        self.center = options.flag("center", center)
        self.ddof = options.whole("ddof", ddof, 0)

    @property
    def method(self) -> Method:
        return Method("mean" if self.center else None, "std", ddof=self.ddof)


class Robust(Scaling):
    """Subtract the median and divide by the interquartile range, which outliers hardly move.

    Args:
        columns: Names or selectors. The default is every numeric column.
        center: Whether to subtract the median.
        quantile_range: The two percentiles whose distance is the scale.
        unit_variance: Whether to adjust the scale so that normal data gets variance 1.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.
        per_element: Whether each position in a list or an array gets its own parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, 2, 3, 4, 99]})
    >>> ss.fit(data, ss.Robust("x")).transform_row({"x": 4})
    {'x': 0.5}
    """

    name = "robust"

    def __init__(
        self,
        *columns: Columns,
        center: bool = True,
        quantile_range: tuple[float, float] = (25, 75),
        unit_variance: bool = False,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size, per_element)
        self.center = options.flag("center", center)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.unit_variance = options.flag("unit_variance", unit_variance)
        if self.unit_variance and not all(0 < end / 100 < 1 for end in self.quantile_range):
            raise UsageError("unit_variance=True needs a quantile_range strictly inside 0 to 100.")

    @property
    def method(self) -> Method:
        center: Center = "median" if self.center else None
        return Method(
            center, "iqr", quantile_range=self.quantile_range, unit_variance=self.unit_variance
        )


class MaxAbs(Scaling):
    """Divide by the largest absolute value. Zero stays zero.

    Args:
        columns: Names or selectors. The default is every numeric column.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.
        per_element: Whether each position in a list or an array gets its own parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [-8, 0, 4]})
    >>> ss.fit(data, ss.MaxAbs("x")).transform_row({"x": 2})
    {'x': 0.25}
    """

    name = "max_abs"

    def __init__(
        self,
        *columns: Columns,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size, per_element)

    @property
    def method(self) -> Method:
        return Method(None, "max_abs")


class MinMax(Scaling):
    """Map the range of the training data onto a given range.

    Args:
        columns: Names or selectors. The default is every numeric column.
        feature_range: What the minimum and the maximum become.
        quantile_range: The percentiles that stand for the minimum and the maximum.
        clip: Whether to hold later values within `feature_range` too.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.
        per_element: Whether each position in a list or an array gets its own parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [10, 30]})
    >>> ss.fit(data, ss.MinMax("x", feature_range=(-1, 1))).transform_row({"x": 25})
    {'x': 0.5}
    """

    name = "min_max"

    def __init__(
        self,
        *columns: Columns,
        feature_range: tuple[float, float] = (0, 1),
        quantile_range: tuple[float, float] = (0, 100),
        clip: bool = False,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size, per_element)
        self.feature_range = options.interval("feature_range", feature_range)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.clip = options.flag("clip", clip)

    @property
    def method(self) -> Method:
        if self.quantile_range == (0, 100):
            return Method("min", "range")
        return Method("lower", "iqr", quantile_range=self.quantile_range)

    @property
    def afterwards(self) -> tuple[Operation, ...]:
        low, high = self.feature_range
        stretch = [] if (low, high) == (0, 1) else [Stretch(high - low, low)]
        clamp = [Clamp(low, high, guard=True)] if self.clip else []
        return (*stretch, *clamp)
