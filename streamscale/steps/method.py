"""`(x - center) / scale`: how statistics become a centre and a scale."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale.accumulators.slots import PerSlot
from streamscale.core.columns import element_type, is_sequence
from streamscale.core.errors import DataError, UsageError
from streamscale.operations import Affine, Keyed, Operation
from streamscale.steps import options
from streamscale.steps.base import (
    Evidence,
    Needs,
    Outcome,
    Statistics,
    Step,
    holds_numeric_elements,
    no_values,
)
from streamscale.steps.selection import Columns

Center: TypeAlias = Literal["mean", "median", "min"] | None
Spread: TypeAlias = Literal["std", "iqr", "l1", "range", "max_abs", "nonzero_median"] | None
GroupBy: TypeAlias = str | Sequence[str] | None

_FEW_ULPS = 4 * np.finfo(np.float64).eps
_LARGE = 100


@dataclass(frozen=True)
class Method:
    """Which statistics give the centre and the scale."""

    center: Center
    scale: Spread
    ddof: int = 0
    quantile_range: tuple[float, float] = (25, 75)
    unit_variance: bool = False

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The median, if it is needed, comes first."""
        median = self.center == "median" or self.scale == "l1"
        return (0.5,) * median + tuple(q / 100 for q in self.quantile_range) * (self.scale == "iqr")

    @np.errstate(all="ignore")
    def parameters(self, found: Statistics) -> tuple[PerSlot, PerSlot, PerSlot]:
        """The centre, the scale, and whether the values vary although their spread is zero."""
        low, high, size = found.extrema.min, found.extrema.max, found.extrema.max_abs
        quantiles = found.quantiles.values
        constant = ~(high - low > _FEW_ULPS * size)
        center = low if self.center == "min" else 0.0
        if self.center in ("mean", "median"):
            center = found.moments.mean if self.center == "mean" else quantiles[..., 0]

        is_zero = constant
        match self.scale:
            case "std":
                spread = found.moments.std(self.ddof)
            case "l1":
                spread = found.distance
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
        is_zero = is_zero | (spread == 0) | (found.count <= self.ddof)
        return (
            np.where(found.count > 0, center, 0.0) + 0.0,
            np.where(is_zero, 1.0, spread),
            is_zero & ~constant,
        )


class Scaling(Step):
    """What `Scale` and its presets share: groups, elements and the checks on the result."""

    def __init__(
        self, columns: tuple[Columns, ...], by: GroupBy, min_group_size: int, per_element: bool
    ) -> None:
        super().__init__(columns)
        keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        if not all(isinstance(key, str) for key in keys):
            raise UsageError(f"by takes a column's name or a list of names, not {by!r}.")
        self.by = tuple(dict.fromkeys(map(str, keys))) or None
        self.min_group_size = options.whole("min_group_size", min_group_size, 1)
        self.per_element = options.flag("per_element", per_element)
        if self.by and self.per_element:
            raise UsageError("A step takes either by= or per_element=True, not both.")

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    def afterwards(self) -> tuple[Operation, ...]:
        return ()

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_sequence(dtype) == self.per_element and element_type(dtype).is_numeric()

    def needs(self, column: str, dtype: pl.DataType) -> Needs:
        if self.per_element and not is_sequence(dtype):
            raise DataError(
                f"per_element=True is for lists and arrays, but {column!r} holds {dtype}."
            )
        method = self.method
        return Needs(
            method.quantiles,
            magnitudes=(0.5,) * (method.scale == "nonzero_median"),
            moments=method.center == "mean" or method.scale == "std",
            distance=method.scale == "l1",
            by=self.by or (),
            per_element=self.per_element,
        )

    def freeze(self, evidence: Evidence) -> Outcome:
        found = evidence.overall
        center, scale, flat = self.method.parameters(found)
        centers, scales, rank_error, keyed = center, scale, found.rank_error, None
        if evidence.keyed is not None and len(evidence.keyed.count):
            found = evidence.keyed
            small = found.count < (1 if self.per_element else self.min_group_size)
            centers, scales, flat = self.method.parameters(found)
            fallback = (0.0, 1.0) if self.per_element else (center, scale)
            centers = np.where(small, fallback[0], centers)
            scales = np.where(small, fallback[1], scales)
            flat = flat & ~small
            if rank_error is not None:
                rank_error = np.where(small, rank_error, found.rank_error)
        if not all(np.isfinite(parameter).all() for parameter in (center, scale, centers, scales)):
            raise DataError(
                f"The values of {evidence.column!r} are too far apart for float64, so the "
                f"{self.name} step has no finite parameters. Divide the column, or use Log first."
            )
        if found is evidence.keyed:
            keyed = Keyed(centers, scales, None if self.per_element else found.summary.keys)
        operations = (Affine(float(center), float(scale), keyed), *self.afterwards)
        doubts = self._doubts(evidence, found, centers, scales, flat)
        return Outcome(operations, rank_error, warnings=doubts)

    @np.errstate(over="ignore")
    def _doubts(
        self,
        evidence: Evidence,
        found: Statistics,
        centers: PerSlot,
        scales: PerSlot,
        flat: PerSlot,
    ) -> tuple[str, ...]:
        column, doubts = (
            evidence.column,
            list(options.doubts_of_percentages(self.method.quantile_range)),
        )
        if not evidence.overall.count:
            return (no_values(column, "it keeps centre 0 and scale 1"),)
        if flat.any():
            kind = "elements" if self.per_element else "groups"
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
        return tuple(doubts)
