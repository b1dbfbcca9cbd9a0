"""What is known of a target within each category and fold."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.accumulators import TDigest
from streamscale.accumulators.keys import factorize
from streamscale.core.columns import label, unnamed
from streamscale.core.errors import DataError
from streamscale.core.float32 import unrounded
from streamscale.core.segments import Array
from streamscale.stats import ByKey

MOST_CLASSES = 1_000


@dataclass(frozen=True, eq=False)
class Cells:
    """The arrays have a row for each category and a column for each fold.

    `squares` sums the squared distances from a cell's mean.
    """

    categories: pl.Series
    weights: Array
    means: Array
    squares: Array

    @np.errstate(invalid="ignore", divide="ignore")
    def encoded(self, folds: Array, smooth: float | str) -> tuple[Array, float, float]:
        """From some folds alone: each category's value, and the target's mean and deviation."""
        if not self.weights[:, folds].any():  # With no other fold, there is nothing to tell apart.
            prior = self.encoded(folds | True, smooth)[1]
            return np.full(len(self.categories), prior), prior, 0.0
        parts = (part[:, folds] for part in (self.weights, self.means, self.squares))
        weights, means, squares = _pooled(*parts)
        total, prior, spread = _pooled(weights, means, squares)
        doubt = squares / weights / (spread / total) if smooth == "auto" else smooth
        trust = np.nan_to_num(weights / (weights + doubt))
        return prior + trust * (means - prior), float(prior), float(np.sqrt(spread / total))


def _pooled(weights: Array, means: Array, squares: Array) -> tuple[Any, Any, Any]:
    """Along the last axis."""
    total = weights.sum(axis=-1)
    mean = (weights * means).sum(axis=-1) / np.where(total > 0, total, 1)
    return total, mean, (squares + weights * (means - mean[..., None]) ** 2).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class _Grid:
    """Where the rows of a table of keys, which starts with the category and the fold, belong."""

    categories: pl.Series
    places: Array
    folds: int

    @classmethod
    def of(cls, keys: pl.DataFrame, folds: int) -> Self:
        categories, slots = factorize(unrounded(keys.to_series(0)).to_frame("value"))
        return cls(
            categories.to_series(), slots.index * folds + keys.to_series(1).to_numpy(), folds
        )

    def summed(self, values: Array) -> Array:
        size = len(self.categories) * self.folds
        return np.bincount(self.places, values, size).reshape(-1, self.folds)

    def cells(self, weights: Array, means: Array, squares: Array | float) -> Cells:
        totals = self.summed(weights)
        pooled = self.summed(weights * means) / np.where(totals > 0, totals, 1)
        apart = weights * (means - pooled.ravel()[self.places]) ** 2
        return Cells(self.categories, totals, pooled, self.summed(squares + apart))


def of_numbers(found: ByKey, folds: int, digest: TDigest | None) -> dict[str | None, Cells]:
    """If the target's `digest` shows just two values, they count as 0 and 1."""
    moments: Any = found.value
    means, deviations = np.nan_to_num(moments.mean), moments.deviation
    if digest is not None and len(values := np.unique(digest.centroids.means)) == 2:
        means, deviations = (means - values[0]) / np.ptp(values), deviations / np.ptp(values)
    grid = _Grid.of(found.keys, folds)
    return {None: grid.cells(moments.count, means, moments.count * deviations**2)}


def by_class(found: ByKey, folds: int, target_type: str) -> dict[str | None, Cells]:
    """Under each class's name; or under None, for the later of two."""
    tally: Any = found.value
    name, targets = found.keys.columns[2], unnamed(found.keys.to_series(2))
    classes, grid = targets.drop_nulls().unique().sort(), _Grid.of(found.keys, folds)
    most = 2 if target_type == "binary" else MOST_CLASSES
    if len(classes) > most:
        raise DataError(
            f"The target {name!r} has {len(classes):,} classes, but may have {most:,}. Check "
            "target_type, and that a target of numbers is not held as text."
        )

    def cells(place: int) -> Cells:
        is_member = (
            targets.eq_missing(classes.slice(place, 1)) if len(classes) else targets.is_null()
        )
        return grid.cells(tally.count, is_member.to_numpy(), 0.0)

    if len(classes) <= (0 if target_type == "multiclass" else 2):
        return {None: cells(len(classes) - 1)}
    return {label(value, classes.dtype): cells(place) for place, value in enumerate(classes)}
