"""Means and covariances of several columns, stable at any offset.

Batches combine as `Moments` do, with an outer product in place of a square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base import loops
from streamscale.base.arrays import Array
from streamscale.base.columns import is_sequence
from streamscale.base.vectors import as_matrix, length_of
from streamscale.errors import DataError
from streamscale.stats.batch import BatchValues, as_numeric
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Recount

_BLOCK_CELLS = 1 << 16  # A block of so many numbers fits the processor's cache.
_FEWEST_ROWS = 512
_WIDE = 64  # From so many columns on, a step of NumPy for each row costs little where C is absent.
MOST_COLUMNS = 4_096


@dataclass(frozen=True, eq=False)
class Comoments:
    """The means of several columns, and the sums of `products` of their deviations.

    The mean is `origin + offset`. Rows that hold a null, a NaN or an infinity are skipped whole.

    >>> both = Comoments.of([[1, 2], [5, 3]]).merge(Comoments.of([[3], [1]]))
    >>> both.mean.tolist(), both.covariance(ddof=1).round(12).tolist()
    ([2.0, 3.0], [[1.0, -2.0], [-2.0, 4.0]])
    """

    count: float
    origin: Array
    offset: Array
    products: Array

    @classmethod
    def of(
        cls, columns: Sequence[pl.Series | Sequence[float]], weights: Array | None = None
    ) -> Self:
        series = (c if isinstance(c, pl.Series) else pl.Series(c) for c in columns)
        arrays = [as_numeric(column).to_numpy() for column in series]  # Null becomes NaN.
        return cls._of_runs(lambda rows: [x[rows] for x in arrays], len(arrays[0]), weights)

    @classmethod
    def _of_runs(cls, run: Callable[[slice], Any], length: int, weights: Array | None) -> Self:
        """Summarise `length` rows. `run` returns the values of some of them, column by column."""
        size = max(_BLOCK_CELLS // max(len(run(slice(0))), 1), _FEWEST_ROWS)
        slices = [slice(start, start + size) for start in range(0, max(length, 1), size)]
        blocks = (np.array(run(rows), np.float64, order="C") for rows in slices)
        if weights is None:
            return reduce(cls._merge_one, map(cls._of_block, blocks))
        return reduce(cls._merge_one, map(cls._of_weighted, blocks, (weights[s] for s in slices)))

    @classmethod
    @np.errstate(all="ignore")
    def _of_block(cls, block: Array) -> Self:
        if not np.isfinite(block.sum()):
            block = block.compress(np.isfinite(block).all(axis=0), axis=1)
        count = block.shape[1]
        origin = block.sum(axis=1) / max(count, 1)
        block -= origin[:, None]
        offset = block.sum(axis=1) / max(count, 1)
        block -= offset[:, None]
        return cls(count, origin, offset, _products(block))

    @classmethod
    @np.errstate(all="ignore")
    def _of_weighted(cls, block: Array, weights: Array) -> Self:
        if not np.isfinite(block.sum()):
            finite = np.isfinite(block).all(axis=0)
            block, weights = block.compress(finite, axis=1), weights[finite]
        count = float(weights.sum())
        shares = weights / count
        origin = np.einsum("r,cr->c", shares, block)
        block -= origin[:, None]
        offset = np.einsum("r,cr->c", shares, block)
        block -= offset[:, None]
        block *= np.sqrt(weights)
        return cls(count, origin, offset, _products(block))

    @property
    def mean(self) -> Array:
        """The mean of each column, or NaN when there are no rows."""
        return np.where(self.count > 0, self.origin + self.offset, np.nan)

    def covariance(self, ddof: int = 0) -> Array:
        """Return the covariance matrix, which is NaN unless there are more than `ddof` rows."""
        return self.products / (self.count - ddof if self.count > ddof else np.nan)

    def merge(self, *others: Self) -> Self:
        return reduce(type(self)._merge_one, others, self)

    @np.errstate(all="ignore")
    def _merge_one(self, other: Self) -> Self:
        if not (self.count and other.count):
            return self if self.count else other
        if len(self.origin) != len(other.origin):
            raise DataError(f"It has vectors of {len(self.origin)} and of {len(other.origin)}.")
        count = self.count + other.count
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        products = np.outer(gap, gap)
        if isinstance(count, int):
            products *= self.count * other.count / count
        else:  # The product of two weights may be out of range.
            products *= self.count * (other.count / count)
        products += self.products
        products += other.products
        return type(self)(count, self.origin, self.offset + gap * (other.count / count), products)


def _products(block: Array) -> Array:
    if len(block) >= _WIDE:
        return loops.products(rows := block.T, rows)
    products = np.empty((len(block), len(block)))
    for first in range(len(block)):
        # This avoids `dot`, since BLAS sums in an order that depends on its thread count.
        row = np.einsum("r,cr->c", block[first], block[first:])
        products[first, first:] = products[first:, first] = row
    return products


@dataclass(frozen=True)
class ComomentsOf(Statistic[Comoments]):
    """The statistic for `Comoments`, of several columns or of the elements of one.

    It cannot be filled, since that would need to know which values are missing together.
    """

    accumulator = Comoments

    def of(self, batch: BatchValues) -> Comoments:
        if not is_sequence((x := self.columns[0]).dtype):
            return Comoments.of(list(map(batch.series, self.columns)), batch.row_weights)
        if (length := length_of(cells := batch.series(x))) > MOST_COLUMNS:
            raise DataError(
                f"Covariances take up to {MOST_COLUMNS:,} numbers a row, but {x.name!r} has "
                f"{length:,}."
            )
        matrix = as_matrix(x.name, cells, length) if length else np.full((len(cells), 1), np.nan)
        return Comoments._of_runs(lambda rows: matrix[rows].T, len(matrix), batch.row_weights)

    def recounted(self, value: Comoments, recount: Recount) -> Comoments:
        products = value.products / recount.divisor
        return replace(value, count=recount(value.count).item(), products=products)
