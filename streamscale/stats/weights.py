"""A summary of the rows' weights, and the unit in which accumulators count them.

While a pass lasts, the counts of a weighted fit are plain sums of weights, as floats. Afterwards
they are restated in rows, which is what `ddof`, `min_group_size` and `min_frequency` speak of.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from streamscale.base.arrays import Array
from streamscale.base.keys import PerSlot
from streamscale.errors import DataError

_MOST_WHOLE = 2**53
_LARGEST_TOTAL = 1e306
_ROUNDING = 1e-11


class Recount(NamedTuple):
    """A change of unit, which divides counts by `divisor`.

    `lightest` is what the lightest row then counts, up to 1.
    """

    divisor: float
    lightest: float
    is_whole: bool

    def __call__(self, counts: PerSlot) -> PerSlot:
        counts = np.asarray(counts) / self.divisor
        whole = np.round(counts)
        if self.is_whole:
            return whole.astype(np.int64)
        # Ten tenths must reach a threshold of one.
        return np.where(abs(counts - whole) <= _ROUNDING * whole, whole, counts)[()]


@dataclass(frozen=True)
class Weights:
    """A summary of the weights in `column`, over the `rows` whose weight is not zero."""

    column: str
    rows: int
    total: float
    least: float
    are_whole: bool

    def __post_init__(self) -> None:
        if not self.total <= _LARGEST_TOTAL:
            raise DataError(
                f"The weights in {self.column!r} add up to more than {_LARGEST_TOTAL:g}. Divide "
                "them by a constant."
            )
        if not (self.rows > 0 and self.total >= self.least > 0):
            raise ValueError("the weights do not fit together")

    @classmethod
    @np.errstate(over="ignore")
    def of(cls, column: str, weights: Array) -> Self:
        are_whole = bool((weights == np.round(weights)).all())
        return cls(column, len(weights), float(weights.sum()), float(weights.min()), are_whole)

    @classmethod
    def of_ones(cls, column: str, rows: int) -> Self:
        return cls(column, rows, float(rows), 1.0, are_whole=True)

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        return replace(
            self,
            rows=sum(part.rows for part in parts),
            total=sum(part.total for part in parts),
            least=min(part.least for part in parts),
            are_whole=all(part.are_whole for part in parts),
        )

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def unit(self) -> float:
        """The weight that counts as one row. Weights that sum to 1 still stand for many rows."""
        return min(self.mean, 1.0)

    @property
    def count_whole_rows(self) -> bool:
        return self.are_whole and self.total < _MOST_WHOLE

    def recount(self, held_in: float = 1.0) -> Recount:
        """Return the change from counts whose unit is a weight of `held_in`, to rows."""
        lightest = min(self.least / self.unit, 1.0)
        return Recount(self.unit / held_in, lightest, self.count_whole_rows)

    def recount_evenly(self) -> Recount:
        """Return the change from rows to counts that add up to the rows that were really read."""
        return Recount(self.mean / self.unit, self.least / self.mean, is_whole=False)
