"""A target's statistics in each cell, which is one category in one fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import unnamed
from streamscale.base.keys import factorize, unrounded
from streamscale.stats import ByKey
from streamscale.stats.elements import ElementSums
from streamscale.stats.tdigest import TDigest


class FoldScores(NamedTuple):
    """The scores say how far the folds are from a random split of each category's rows.

    `confinement` runs from 0, for a random split, to 1 if each category lies in one fold.
    `dependence` says how many times more the target differs between a category's folds than chance
    would make it. It is 1 unless the difference is beyond doubt.
    """

    confinement: float = 0.0
    dependence: float = 1.0


@dataclass(frozen=True, eq=False)
class Cells:
    """The target's moments, in arrays with a row for each category and a column for each fold.

    `squares` sums the squared distances from a cell's mean. Targets are in multiples of `unit`, so
    that their squares neither overflow nor vanish.
    """

    weights: Array
    means: Array
    squares: Array
    unit: float = 1.0

    def pooled(self, left_out: int | None = None) -> tuple[Array, Array, Array]:
        """Return each category's weight, mean and squares, over all folds or all but one."""
        folds = np.arange(self.weights.shape[1]) != left_out
        return _pooled(*(part[:, folds] for part in (self.weights, self.means, self.squares)))

    @np.errstate(invalid="ignore", divide="ignore")
    def encoded(self, left_out: int | None, smooth: float | str) -> tuple[Array, float, float]:
        """Return each category's value, and the target's mean and deviation, without one fold."""
        weights, means, squares = self.pooled(left_out)
        if not weights.any():  # With no other fold, there is nothing to tell apart.
            prior = self.encoded(None, smooth)[1]
            return np.full(len(weights), prior), prior, 0.0
        total, prior, spread = _pooled(weights, means, squares)
        doubt = squares / weights / (spread / total) if smooth == "auto" else smooth
        values = prior + np.nan_to_num(weights / (weights + doubt)) * (means - prior)
        deviation = np.sqrt(spread / total)
        return values * self.unit, float(prior * self.unit), float(deviation * self.unit)

    def explained(self) -> float:
        """Return the share of the target's variance that lies between the folds."""
        weights, means, squares = _pooled(self.weights.T, self.means.T, self.squares.T)
        whole = _pooled(weights, means, squares)[2]
        return float(1 - squares.sum() / whole) if whole else 0.0

    @np.errstate(invalid="ignore", divide="ignore")
    def scores(self) -> FoldScores:
        sizes, _, squares = self.pooled()
        if not (several := sizes >= 2).any():
            return FoldScores()
        weights, by_chance = self.weights[several], 1 / self.weights.shape[1]
        sizes, squares, within = sizes[several], squares[several], self.squares[several].sum(axis=1)
        together = (weights * ((weights - 1) / (sizes - 1)[:, None])).sum() / sizes.sum()
        confinement = (together - by_chance) / (1 - by_chance)

        # This is an analysis of variance, in which each category has a variance of its own.
        varies = squares > 0
        seen = ((1 - within / squares) * (sizes - 1))[varies].sum()
        expected = (np.count_nonzero(weights[varies], axis=1) - 1).sum()
        is_sure = seen - expected > 6 * np.sqrt(2 * expected) + 20
        return FoldScores(confinement, seen / expected if is_sure else 1.0)


def _pooled(weights: Array, means: Array, squares: Array) -> tuple[Any, Any, Any]:
    """Pool along the last axis."""
    total = weights.sum(axis=-1)
    mean = (weights * means).sum(axis=-1) / np.where(total > 0, total, 1)
    return total, mean, (squares + weights * (means - mean[..., None]) ** 2).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Grid:
    """A grid lays out as `Cells` a result whose keys are a category, a fold and perhaps a class."""

    found: ByKey
    categories: pl.DataFrame
    places: Array  # The cell of each key.
    folds: int

    @classmethod
    def of(cls, found: ByKey, folds: int) -> Self:
        categories, slots = factorize(unrounded(found.keys.to_series(0)).to_frame("value"))
        places = slots.index * folds + found.keys.to_series(1).to_numpy()
        return cls(found, categories, places, folds)

    @cached_property
    def weights(self) -> Array:
        summary: Any = self.found.value
        return self._summed(summary.count)

    @cached_property
    def classes(self) -> pl.Series:
        return unnamed(self.found.keys.to_series(-1)).drop_nulls().unique().sort()

    def of_numbers(self, digest: TDigest | None = None) -> Cells:
        """Return the cells of a numeric target. If `digest` has two values, they are 0 and 1."""
        moments: Any = self.found.value
        means, deviations = np.nan_to_num(moments.mean), moments.deviation
        if digest is not None and len(values := np.unique(digest.centroids.means)) == 2:
            means, deviations = (means - values[0]) / np.ptp(values), deviations / np.ptp(values)
        # A power of two changes no digit.
        unit = float(np.ldexp(0.5, np.frexp(max(abs(means).max(), deviations.max()))[1]))
        means, deviations = means / unit, deviations / unit
        pooled = self._summed(moments.count * means) / np.where(self.weights > 0, self.weights, 1)
        squares = moments.count * (deviations**2 + (means - pooled.ravel()[self.places]) ** 2)
        return Cells(self.weights, pooled, self._summed(squares), unit)

    def of_classes(self, classes: pl.Series) -> Cells:
        """Return the cells of a target that is 1 if it is among `classes`, and else 0."""
        is_member = unnamed(self.found.keys.to_series(-1)).is_in(classes.implode())
        return self._shares(is_member.arg_true().to_numpy())

    def of_each_class(self) -> Iterator[Cells]:
        """Make the cells of one class at a time, since those of all may be too many to hold."""
        ranks = self.found.keys.to_series(-1).rank("dense").fill_null(0).to_numpy()
        order = np.argsort(ranks, kind="stable")
        return map(self._shares, np.split(order, np.cumsum(np.bincount(ranks)))[1:-1])

    def _shares(self, members: Array) -> Cells:
        tally: Any = self.found.value
        counts = self._summed(tally.count[members], members)
        shares = counts / np.where(self.weights > 0, self.weights, 1)
        return Cells(self.weights, shares, counts * (1 - shares))

    def _summed(self, values: Array, keys: Array | slice = slice(None)) -> Array:
        size = len(self.categories) * self.folds
        return np.bincount(self.places[keys], values, size).reshape(-1, self.folds)


@dataclass(frozen=True, eq=False)
class ElementGrid:
    """The counterpart of `Grid` for the elements of lists. Its cells have no squares."""

    found: ElementSums

    @property
    def categories(self) -> pl.DataFrame:
        return self.found.elements

    @property
    def folds(self) -> int:
        return int(self.found.sums.shape[1])

    @cached_property
    def weights(self) -> Array:
        sums = self.found.sums
        return sums[:, :, 0] if self.found.classes is None else sums.sum(axis=2)

    @property
    def classes(self) -> pl.Series:
        assert self.found.classes is not None
        return self.found.classes.to_series()

    def span(self, digest: TDigest | None) -> float:
        """Return the distance between the values of a target that has two, and else 1."""
        values = np.unique(digest.centroids.means if digest is not None else [])
        return float(np.ptp(values)) if len(values) == 2 else 1.0

    def of_numbers(self, digest: TDigest | None = None) -> Cells:
        """Return the cells of a numeric target, which are measured from an arbitrary origin."""
        return self._cells(self.found.sums[:, :, 1] / self.span(digest))

    def of_classes(self, classes: pl.Series) -> Cells:
        is_member = self.classes.is_in(classes.implode()).to_numpy()
        return self._cells(self.found.sums[:, :, is_member].sum(axis=2))

    def of_each_class(self) -> Iterator[Cells]:
        return map(self._cells, np.moveaxis(self.found.sums, 2, 0))

    def _cells(self, sums: Array) -> Cells:
        means = sums / np.where(self.weights > 0, self.weights, 1)
        return Cells(self.weights, means, np.zeros_like(means))
