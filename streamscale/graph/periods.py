"""The operations that keep the future out of a category's encoding.

Only the graphs for data that holds a row's time have them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_plain
from streamscale.base.dates import KNOWN_FORMATS
from streamscale.graph.rules import check, floats, hold


@dataclass(frozen=True)
class Instant:
    """The whole seconds since 1970 of a time in any type, or null for what is no time.

    Text is read by `format`, or else as ISO 8601. With no `format`, a number is only rounded down.
    Unlike `Ticks`, it refuses nothing, since no user has said that the column holds times.
    """

    format: str | None

    def __post_init__(self) -> None:
        check(self.format in (None, *KNOWN_FORMATS), "a known format")


@dataclass(frozen=True)
class Blocks:
    """A row's fold, which is the number of `lasts` before its time. A null time is in fold 0."""

    lasts: tuple[int, ...]

    def __post_init__(self) -> None:
        check(self.lasts and list(self.lasts) == sorted(set(self.lasts)), "blocks in order")

    @property
    def count(self) -> int:
        """The number of folds. The last holds no fitted row, and so gives the served values."""
        return len(self.lasts) + 1


@dataclass(frozen=True, eq=False)
class PastMap:
    """A table from a category and the ticks, which are its two inputs, to a number.

    A row *knows* the periods whose `lasts` are less than its ticks minus `delay`, and none if it
    has no time. Their number picks an entry of `bases`, `priors`, `cautions` and `scales`, and the
    category's latest cell among them picks one of `means` and `doubts`. The result is

        base + (mean - prior) / (1 + doubt * caution) / scale

    or just the base if there is no such cell. A base of NaN gives null. `cells` are in order. Each
    is a category's row in `keys` times the length of `bases`, plus the periods that must be known.
    """

    keys: pl.DataFrame
    lasts: Array
    delay: int
    cells: Array
    means: Array
    doubts: Array
    bases: Array
    priors: Array
    cautions: Array
    scales: Array

    def __post_init__(self) -> None:
        of_cells, of_periods = ("means", "doubts"), ("priors", "cautions", "scales", "bases")
        hold(self, **{name: floats(getattr(self, name)) for name in of_cells + of_periods})
        check(self.keys.width == 1 and is_plain(self.keys.dtypes[0]), "keys of one plain type")
        for order in (self.lasts, self.cells):
            check(order.ndim == 1 and order.size and (order[1:] >= order[:-1]).all(), "an order")
        check(self.means.shape == self.doubts.shape == self.cells.shape, "numbers for each cell")
        shapes = {getattr(self, name).shape for name in of_periods}
        check(shapes == {(len(self.lasts) + 1,)} and self.delay >= 0, "numbers for each period")
        finite = self.means, self.doubts, self.priors, self.cautions, self.scales, self.bases[-1]
        check(all(np.isfinite(x).all() for x in finite) and self.scales.all(), "finite parameters")

    def known_at(self, ticks: Any) -> Any:
        """Return how many periods a row with these ticks knows."""
        return self.lasts.searchsorted(ticks - self.delay)

    def at(self, slots: Any, known: Any) -> Any:
        """Return the results for rows of `keys`, or -1 for none. Each is a number or an array."""
        first = slots * len(self.bases)
        cell = self.cells.searchsorted(first + known, "right") - 1
        pull = 1 + self.doubts[cell] * self.cautions[known]
        gain = (self.means[cell] - self.priors[known]) / pull / self.scales[known]
        return self.bases[known] + np.where((cell >= 0) & (self.cells[cell] >= first), gain, 0)
