"""What was known of each category at each time, from its statistics by period."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.keys import factorize, unrounded
from streamscale.errors import DataError
from streamscale.graph import Map, PastMap
from streamscale.stats import ByKey
from streamscale.stats.periods import NO_TIME, Periods
from streamscale.steps.cells import Cells, Grid


@dataclass(frozen=True, eq=False)
class Timeline:
    """The cells in which each category has rows, in the order of category and then of period.

    Attributes:
        categories: The distinct categories.
        lasts: The latest ticks in each period. Rows with no time come after all the others.
        slots: Each cell's row in `categories`.
        periods: Each cell's place in `lasts`.
        grid: It has a row for each cell, and one column.
    """

    categories: pl.DataFrame
    lasts: Array
    slots: Array
    periods: Array
    grid: Grid

    @classmethod
    def of(cls, found: Periods, time: str) -> Self:
        assert found.keys is not None
        if not len(found.cells):
            raise DataError(
                f"The lists in {found.keys.columns[0]!r} are all empty or missing, so there is "
                "nothing to learn from. Exclude the column."
            )
        if not len(known := found.lasts[found.lasts < NO_TIME]):
            raise DataError(f"Column {time!r} holds no times, so no row has a past to learn from.")
        categories, groups = factorize(unrounded(found.keys.to_series(0)).to_frame("value"))
        count = len(found.lasts)
        places = groups.index[found.groups] * count + found.periods
        cells, places = np.unique(places, return_inverse=True)
        slots, periods = np.divmod(cells, count)
        grid = Grid(ByKey(found.keys[found.groups], found.value), categories[slots], places, 1)
        return cls(categories, np.minimum(found.lasts, known[-1]), slots, periods, grid)

    @np.errstate(invalid="ignore", divide="ignore")
    def means(self, cells: Cells, smooth: float | str, delay: int, *, standardize: bool) -> PastMap:
        """Return the table of each category's mean, shrunk as in `Cells.encoded`."""
        used = cells.weights[:, 0] > 0
        parts = cells.weights[used, 0], cells.means[used, 0], cells.squares[used, 0]
        weights, means, squares = _running(*parts, self.slots[used])
        total, priors, spread = self._overall(*parts, self.periods[used])
        variances = np.nan_to_num(spread / total)
        varies = variances > 0
        doubts: Any = squares / weights if smooth == "auto" else smooth
        return PastMap(
            self.categories,
            self.lasts,
            delay,
            self._cells[used],
            means,
            doubts / weights,
            np.zeros_like(priors) if standardize else priors * cells.unit,
            np.nan_to_num(priors),
            np.where(varies, 1 / variances, 0) if smooth == "auto" else np.ones_like(priors),
            np.where(varies & standardize, np.sqrt(variances), 1 / cells.unit),
        )

    def counts(self) -> tuple[Array, Array]:
        """Return the rows so far in each cell's category, and in all once n periods are known."""
        tally: Any = self.grid.found.value
        rows = np.bincount(self.grid.places, tally.total)
        frame = pl.DataFrame({"rows": rows, "slot": self.slots})
        own = frame.select(pl.col("rows").cum_sum().over("slot")).to_series().to_numpy()
        return own, np.cumsum(np.bincount(self.periods + 1, rows, len(self.lasts) + 1))

    def greatest(self, values: Array) -> Array:
        """Return the greatest of the cells' values once n periods are known, or else 0."""
        found = np.zeros(len(self.lasts) + 1)
        np.maximum.at(found, self.periods + 1, values)
        return np.maximum.accumulate(found)

    def ratios(self, values: Array, totals: Array, unseen: float = 0.0) -> PastMap:
        """Return the table of a cell's value over a total, for a row that needs no label."""
        scales, nothing = np.where(totals > 0, totals, 1), np.zeros_like(totals)
        bases = np.minimum(unseen / scales, 1)
        of_cells = self._cells, values, np.zeros_like(values)
        return PastMap(
            self.categories, self.lasts, 0, *of_cells, bases, bases * scales, nothing, scales
        )

    @property
    def _cells(self) -> Array:
        cells: Array = self.slots * (len(self.lasts) + 1) + self.periods + 1
        return cells

    def _overall(
        self, weights: Array, means: Array, squares: Array, periods: Array
    ) -> tuple[Array, ...]:
        """Return the weight, mean and squares of all the rows once n periods are known."""
        present, periods = np.unique(periods, return_inverse=True)
        total = np.bincount(periods, weights)
        # Equal means must pool to that very number, or their variance would be rounding alone.
        origins = np.full(len(present), np.inf)
        np.minimum.at(origins, periods, means)
        mean = origins + np.bincount(periods, weights * (means - origins[periods])) / total
        spread = np.bincount(periods, squares + weights * (means - mean[periods]) ** 2)
        latest = np.searchsorted(present, np.arange(len(self.lasts) + 1))
        parts = _running(total, mean, spread, np.zeros_like(present))
        return tuple(np.append(np.nan, part)[latest] for part in parts)


def served_by(table: PastMap) -> Map:
    """Return what the table gives a row that knows every period."""
    values = table.at(np.arange(len(table.keys)), len(table.lasts))
    return Map(table.keys, values, table.bases[-1])


def _running(weights: Array, means: Array, squares: Array, runs: Array) -> tuple[Array, ...]:
    """Pool each cell with those before it in its run. No later cell changes a bit of the result.

    The sums are of distances from the run's first mean, which keeps them accurate at any offset.
    """
    origins = means[np.searchsorted(runs, runs)]
    gaps = weights * (means - origins)
    terms = {"weights": weights, "gaps": gaps, "squares": squares + gaps * (means - origins)}
    sums = pl.DataFrame(terms | {"run": runs}).select(pl.col(*terms).cum_sum().over("run"))
    total, gap, square = (column.to_numpy() for column in sums)
    return total, origins + gap / total, np.maximum(square - gap * (gap / total), 0)
