"""The kernels that give a row the value of the other folds, and check that they did."""

from functools import cached_property

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager.tables import shared_index
from streamscale.backends.eager.values import Numbers, Value, as_numbers, as_series
from streamscale.backends.folds import folds_of
from streamscale.base.arrays import Array
from streamscale.base.columns import are_comparable, as_keys
from streamscale.base.keys import KeyIndex, RowIndex
from streamscale.errors import DataError, listing

_FEWEST_ROWS = 100
_STANDARD_ERRORS = 5.5  # Chance goes so far in under one batch of 50 million.
_SHARE_OF_A_FULL_LEAK = 0.5


def fold(operation: op.Fold, *values: Value) -> Numbers:
    return Numbers(folds_of(list(map(as_series, values)), operation.count, operation.precisions))


class FoldMapper:
    """Runs a `FoldMap`."""

    def __init__(self, operation: op.FoldMap) -> None:
        self.operation = operation

    @cached_property
    def _index(self) -> RowIndex:
        return shared_index(self.operation.keys)

    def __call__(self, category: Value, fold: Value) -> Numbers:
        slots = self._index.find([as_series(category)])
        found = self.operation.values[slots, as_numbers(fold).values]
        return Numbers(np.where(slots < 0, self.operation.default, found))


class LeakChecker:
    """Runs a `LeakCheck`.

    A row's squared distance from a mean of other rows is, on average, at least the variance of the
    row's category plus the variance of that mean. Drift only adds to it. If the mean took in the
    row itself, the distance is less by twice the variance over the category's count. The check
    adds up that shortfall over the batch's categories.
    """

    def __init__(self, target: str, operation: op.LeakCheck) -> None:
        self.target, self.operation = target, operation

    @cached_property
    def _index(self) -> RowIndex:
        return RowIndex(self.operation.keys)

    def __call__(self, value: Value, category: Value, target: Value, *fold: Value) -> Value:
        targets = as_series(target)
        if len(targets) < _FEWEST_ROWS:
            return value
        slots, y = self._index.find([as_series(category)]), self._numbers(targets)
        rows = np.flatnonzero((slots >= 0) & np.isfinite(y))
        folds = as_numbers(*fold).values[rows] if fold else -1
        if len(rows) < _FEWEST_ROWS or not self._leaks(slots[rows], folds, y[rows]):
            return value
        hashed = listing(self.operation.hashed)
        cause = (
            f"Their folds come from {hashed}, so some of those columns have changed since the fit. "
            "Pass them as they were, or fit again"
            if fold
            else f"Their folds come from {hashed}, and the data lacks some of those. Keep them"
        )
        raise DataError(
            f"These look like the fitted rows, and would be encoded by their own {self.target!r}. "
            f"{cause}. A fit with fold_by needs only that column. If the rows are not for "
            "training or scoring a model, pass training=False (--no-training)."
        )

    def _numbers(self, targets: pl.Series) -> Array:
        """Return NaN for a target that is missing, or of a kind that the fit did not see."""
        classes = self.operation.classes
        if not are_comparable(targets.dtype, pl.Float64() if classes is None else classes.dtype):
            return np.full(len(targets), np.nan)
        if classes is None:
            return np.asarray(targets.cast(pl.Float64).to_numpy() / self.operation.unit)
        is_missing = as_keys(targets, targets.dtype).is_null().to_numpy()
        return np.where(is_missing, np.nan, KeyIndex(classes).find(targets) >= 0)

    def _leaks(self, slots: Array, folds: Array | int, y: Array) -> bool:
        fitted = self.operation
        present, index, m = np.unique(slots, return_inverse=True, return_counts=True)
        n, fitted_mean = fitted.counts[present, -1], fitted.means[present, -1]
        mean = np.bincount(index, y) / m
        squares = np.bincount(index, (y - mean[index]) ** 2)

        others = fitted.counts[slots, folds]
        doubts = fitted.squares[slots, folds] / (others * (others - 1))
        gaps = np.where(others >= 2, (y - fitted.means[slots, folds]) ** 2 - doubts, np.nan)
        excess = np.bincount(index, gaps) - m * squares / (m - 1)
        # The variance of both samples together keeps wild categories from drowning the others.
        between = (mean - fitted_mean) ** 2 * m * n / (m + n)
        excess = excess * (m + n - 1) / (squares + fitted.squares[present, -1] + between)

        is_usable = np.isfinite(excess) & (m >= 2)
        excess, shares = excess[is_usable], (m / n)[is_usable]
        error = np.sqrt(max((excess**2).sum(), (2 * (1 + shares) ** 2).sum()))
        full_leak = 2 * np.minimum(shares, 1).sum()
        return bool(
            -excess.sum() > max(_STANDARD_ERRORS * error, _SHARE_OF_A_FULL_LEAK * full_leak)
        )
