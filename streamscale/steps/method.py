"""`(x - center) / scale`: how statistics become a centre and a scale."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, TypeAlias

import numpy as np

from streamscale import stats
from streamscale.accumulators import Extrema, Moments
from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.tally import Tally
from streamscale.operations import Column
from streamscale.stats.ranks import QuantilesOf

Center: TypeAlias = Literal["mean", "median", "min"] | None
Spread: TypeAlias = Literal["std", "iqr", "l1", "range", "max_abs", "nonzero_median"] | None

_FEW_ULPS = 4 * np.finfo(np.float64).eps


@np.errstate(all="ignore")
def is_constant(extrema: Extrema) -> PerSlot:
    return ~(extrema.max - extrema.min > _FEW_ULPS * extrema.max_abs)


@dataclass(frozen=True, eq=False)
class Measures:
    """The answers to a method's questions: plain numbers, or arrays with one for each key."""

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

    def questions(self, x: Column, **keys: Any) -> dict[str, stats.Question]:
        """By the names of the fields of `Measures`."""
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
        """The centre, the scale, and whether the values vary although their spread is zero."""
        low, high, size = found.extrema.min, found.extrema.max, found.extrema.max_abs
        quantiles, count = found.quantiles and found.quantiles.values, found.tally.count
        constant = is_constant(found.extrema)
        center = low if self.center == "min" else 0.0
        if self.center in ("mean", "median"):
            center = found.moments.mean if self.center == "mean" else quantiles[..., 0]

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
