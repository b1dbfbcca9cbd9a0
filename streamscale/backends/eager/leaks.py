"""The kernel of `LeakCheck`, which refuses fitted rows that would be encoded by their own target.

A row's squared distance from a mean of other rows is, on average, at least the variance of the
row's category plus the variance of that mean. Drift only adds to it. If the mean took in the row
itself, the distance is less by twice the variance over the category's count. The check adds up that
shortfall over the categories.
"""

from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager.values import Value, as_numbers, as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import are_comparable, as_keys
from streamscale.base.keys import KeyIndex, RowIndex
from streamscale.errors import DataError, listing

_FEWEST_ROWS = 100
_STANDARD_ERRORS = 5.5  # Chance goes so far in under one check of 50 million.
_SHARE_OF_A_FULL_LEAK = 0.5
_ROUNDING = 1e-6  # A target may have been through float32.
_IMPOSSIBLE_SHARE = 0.01


class LeakChecker:
    """Checks each batch alone or, if the operation `is_cumulative`, with all before it."""

    def __init__(self, target: str, operation: op.LeakCheck) -> None:
        self.target, self.operation = target, operation
        self._lock, self._unjudged_rows = Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.target, self.operation)

    @cached_property
    def _index(self) -> RowIndex:
        return RowIndex(self.operation.keys)

    @cached_property
    def _totals(self) -> Array:
        return np.zeros((4, len(self.operation.keys)))

    def __call__(self, value: Value, category: Value, target: Value, *fold: Value) -> Value:
        targets, is_cumulative = as_series(target), self.operation.is_cumulative
        if len(targets) < (1 if is_cumulative else _FEWEST_ROWS):
            return value
        slots, y = self._index.find([as_series(category)]), self._numbers(targets)
        rows = np.flatnonzero((slots >= 0) & np.isfinite(y))
        slots, folds = slots[rows], as_numbers(*fold).values[rows] if fold else -1
        terms = self._terms(slots, folds, y[rows])
        if is_cumulative:
            sums = self._added(slots, terms)
        else:
            sums = np.array([np.bincount(slots, x, len(self.operation.keys)) for x in terms])
        if sums is not None and self._leaks(sums):
            raise self._refusal(has_folds=bool(fold))
        return value

    def _numbers(self, targets: pl.Series) -> Array:
        """Return NaN for a target that is missing, or of a kind that the fit did not see."""
        classes = self.operation.classes
        if not are_comparable(targets.dtype, pl.Float64() if classes is None else classes.dtype):
            return np.full(len(targets), np.nan)
        if classes is None:
            return np.asarray(targets.cast(pl.Float64).to_numpy() / self.operation.unit)
        is_missing = as_keys(targets, targets.dtype).is_null().to_numpy()
        return np.where(is_missing, np.nan, KeyIndex(classes).find(targets) >= 0)

    def _terms(self, slots: Array, folds: Array | int, y: Array) -> list[Array]:
        """Return what each row adds to its category's four sums, which `_leaks` names."""
        fitted = self.operation
        apart, others = y - fitted.means[slots, -1], fitted.counts[slots, folds]
        doubts = fitted.squares[slots, folds] / (others * (others - 1))
        gaps = np.where(others >= 2, (y - fitted.means[slots, folds]) ** 2 - doubts, np.nan)
        return [np.ones(len(y)), apart, apart**2, gaps]

    def _added(self, slots: Array, terms: list[Array]) -> Array | None:
        """Add a batch to the totals. Return them once enough rows have come to repay a check."""
        with self._lock:
            for totals, added in zip(self._totals, terms, strict=True):
                np.add.at(totals, slots, added)
            self._unjudged_rows += len(slots)
            if self._unjudged_rows < max(_FEWEST_ROWS, len(self.operation.keys) // 4):
                return None
            self._unjudged_rows = 0
            return self._totals.copy()

    def _leaks(self, sums: Array) -> bool:
        fitted, present = self.operation, np.flatnonzero(sums[0] >= 2)
        m, apart, apart_squared, gaps = sums[:, present]
        n, fitted_squares = fitted.counts[present, -1], fitted.squares[present, -1]
        squares = apart_squared - apart**2 / m
        # The variance of both samples together keeps wild categories from drowning the others.
        variances = (squares + fitted_squares + apart**2 / m * n / (m + n)) / (m + n - 1)
        excess = (gaps - m * squares / (m - 1)) / variances
        rounding = (_ROUNDING * fitted.means[present, -1]) ** 2
        is_usable = np.isfinite(excess) & (variances > _ROUNDING * rounding)
        excess, shares = excess[is_usable], (m / n)[is_usable]
        error = np.sqrt(max((excess**2).sum(), (2 * (1 + shares) ** 2).sum()))
        full_leak = 2 * np.minimum(shares, 1).sum()
        if -excess.sum() <= max(_STANDARD_ERRORS * error, _SHARE_OF_A_FULL_LEAK * full_leak):
            return False

        # A later snapshot of the same customers agrees with the fit too. But some of its categories
        # vary more than any of the fitted rows could, given the mean that the rest must then have.
        needed = apart_squared + apart**2 / np.maximum(n - m, _ROUNDING**0.5)
        is_impossible = needed > fitted_squares * (1 + _ROUNDING**0.5) + n * rounding
        is_within = m <= n
        return bool((is_impossible & is_within).sum() <= _IMPOSSIBLE_SHARE * is_within.sum())

    def _refusal(self, *, has_folds: bool) -> DataError:
        hashed = listing(self.operation.hashed)
        cause = (
            "so some of those columns have changed since the fit. Pass them as they were"
            if has_folds
            else "and the data lacks some of those. Keep them"
        )
        return DataError(
            f"These look like the fitted rows, and would be encoded by their own {self.target!r}. "
            f"Their folds come from {hashed}, {cause}, or fit again with fold_by as an id. If they "
            "are other rows, or you want the served values, pass training=False (--no-training)."
        )
