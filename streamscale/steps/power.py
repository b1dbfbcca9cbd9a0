"""`Power` chooses the exponent that makes a column most normal, from its t-digest alone."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.options import Columns
from streamscale.errors import DataError
from streamscale.graph import Affine, Column, PowerTransform
from streamscale.stats.centroids import Centroids
from streamscale.steps.protocol import EachColumn, Found, Outcome, holds_numeric_elements
from streamscale.steps.scale import is_constant

# SciPy, and so scikit-learn, keeps the logarithm of a power within this, also for values that are
# some times as large as any that were seen.
_LARGEST_LOG, _HEADROOM = 372.9, 20
_LARGEST_OUTPUT = 1e30  # For outputs that are not standardised, which may be rounded to float32.
_LEAST_SPREAD = 1e-9  # The least spread of such outputs, relative to their size.
_FLAT = -27  # The logarithm of a slope at which float64 can hardly tell neighbours apart.


class Power(EachColumn):
    """Apply the Yeo-Johnson or Box-Cox transform, with the exponent of greatest likelihood.

    Args:
        columns: Names or selectors. The default is every numeric column.
        method: "yeo-johnson", or "box-cox", which needs positive values.
        standardize: Whether to give the result mean 0 and variance 1.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, 10, 100]})
    >>> scaler = ss.fit(data, ss.Power("x", method="box-cox"))
    >>> round(scaler.transform_row({"x": 100})["x"], 2)
    1.22
    """

    name = "power"

    def __init__(
        self,
        *columns: Columns,
        method: Literal["yeo-johnson", "box-cox"] = "yeo-johnson",
        standardize: bool = True,
    ) -> None:
        super().__init__(*columns)
        self.method = options.one_of("method", method, "yeo-johnson", "box-cox")
        self.standardize = options.flag("standardize", standardize)

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.counts(x), stats.extrema(x), stats.digest(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, extrema, digest = found
        if not tally.count:
            return Outcome.on_no_values(Affine(0, 1), x.name, "it is left as it is")
        low, high, signed = float(extrema.min), float(extrema.max), self.method == "yeo-johnson"
        if not signed and low <= 0:
            raise DataError(
                f"Box-Cox needs positive values, but column {x.name!r} holds {low:g}. Use "
                "method='yeo-johnson'."
            )
        values, weights = _points(digest.centroids)
        pivot = min(max(low, 0.0), high)
        curves, varies = _Curves(values, weights, pivot, signed), not is_constant(extrema)
        # Once standardised, two values come out the same under any power.
        is_moot = not varies or (self.standardize and len(values) == 2)
        exponent = 1.0 if is_moot else curves.likeliest(*_bounds(low, high, signed))
        scaling = []
        if self.standardize:
            mean, deviation = curves.mean_and_deviation(exponent)
            scaling = [Affine(mean, deviation if varies else 1)]
        else:
            pivot = float(not signed)
            ends = _Curves(np.array([low, high]), np.ones(2), pivot, signed)
            exponent = ends.representable(exponent) if varies else exponent
        flattened = (
            f"The exponent for {x.name!r} is {exponent:.3g}, under which its most extreme values "
            "come out alike and cannot be inverted. Is it mostly one value? Use Log or Quantile."
        )
        return Outcome(
            [PowerTransform(exponent, pivot, signed), *scaling],
            note=f"{self.method}, exponent {exponent:.6g}",
            warnings=[flattened] if curves.flattens(exponent) else [],
        )


def _points(centroids: Centroids) -> tuple[Array, Array]:
    """Return weighted values that approximate the data.

    A centroid's two ends are taken out of it, since in a long tail they hold most of its variance.
    """
    lows, highs, weights = centroids.lows, centroids.highs, centroids.weights
    widths = highs / 2 - lows / 2
    place = (centroids.means / 2 - lows / 2) / np.where(widths, widths, 1)
    end = np.minimum(1 / weights, np.minimum(place, 1 - place))  # The share of each end.
    rest = 1 - 2 * end
    middles = (centroids.means - end * lows - end * highs) / np.where(rest, rest, 1)
    values = np.concatenate([lows, middles.clip(lows, highs), highs])
    weights = np.concatenate([end * weights, rest * weights, end * weights])
    return values[weights > 0], weights[weights > 0]


def _bounds(low: float, high: float, signed: bool) -> tuple[float, float]:
    """Return the range of exponents under which no power overflows."""
    if signed:
        extent = math.log1p(_HEADROOM * max(-low, high))
    else:
        extent = max(math.log(high), 0) - min(math.log(low), 0)
    reach = max(_LARGEST_LOG / max(extent, 1e-100), 1)
    return 2 - reach if low < 0 else -reach, 2 + reach if high < 0 else reach


class _Curves:
    """These give what `PowerTransform` makes of some weighted values, for any exponent."""

    @np.errstate(all="ignore")
    def __init__(self, values: Array, weights: Array, pivot: float, signed: bool) -> None:
        self.shares, self.signs = weights / weights.sum(), np.where(values < 0, -1.0, 1.0)
        unit = abs(pivot) + signed
        steps = (abs(values) - abs(pivot)) / unit
        self.levels = np.where(steps < -0.5, np.log(abs(values) / unit), np.log1p(steps))

    def exponents(self, exponent: float) -> Array:
        return np.where(self.signs < 0, 2 - exponent, exponent)

    @np.errstate(all="ignore")
    def transformed(self, exponent: float) -> Array:
        own = self.exponents(exponent)
        return self.signs * np.where(own == 0, self.levels, np.expm1(own * self.levels) / own)

    @np.errstate(all="ignore")
    def mean_and_deviation(self, exponent: float) -> tuple[float, float]:
        transformed = self.transformed(exponent)
        unit = abs(transformed).max() or 1.0  # Their squares could overflow.
        mean = (self.shares * (transformed / unit)).sum()
        return mean * unit, np.sqrt((self.shares * (transformed / unit - mean) ** 2).sum()) * unit

    @np.errstate(all="ignore")
    def likeliest(self, low: float, high: float) -> float:
        """Return the exponent of greatest likelihood. That is concave, so bisect."""
        levels = self.signs * self.levels
        mean_level, nudge = (self.shares * levels).sum(), 1e-4 / np.ptp(levels)
        while high - low > 1e-7 * nudge and low < (middle := (low + high) / 2) < high:
            before, after = (self.mean_and_deviation(middle + h)[1] for h in (-nudge, nudge))
            is_rising = 2 * nudge * mean_level > np.log(after / before)
            low, high = (middle, high) if is_rising else (low, middle)
        return (low + high) / 2

    def representable(self, exponent: float) -> float:
        """Return the exponent, moved towards 1 until no values overflow or merge."""
        largest = max(_LARGEST_OUTPUT, abs(self.transformed(1)).max())
        while abs(exponent - 1) > 1e-3:
            transformed = self.transformed(exponent)
            size = abs(transformed).max()
            if size < largest and np.ptp(transformed) > _LEAST_SPREAD * size:
                return exponent
            exponent = 1 + 0.9 * (exponent - 1)
        return 1.0

    def flattens(self, exponent: float) -> bool:
        """Return whether the most extreme values would come out alike."""
        return bool((self.exponents(exponent) * self.levels).min() < _FLAT)
