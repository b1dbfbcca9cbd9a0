"""Winsorising."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.core.errors import UsageError
from streamscale.operations import Clamp, Column, Groups
from streamscale.steps import options
from streamscale.steps.base import EachColumn, holds_numeric_elements
from streamscale.steps.options import GroupBy
from streamscale.steps.outcome import Found, Outcome
from streamscale.steps.selection import Columns


class Clip(EachColumn):
    """Hold values within fixed bounds, if either is given, or else within two quantiles.

    With `by`, those are the quantiles of the row's group, unless it is small or was never seen.
    """

    name = "clip"
    regroups = True
    prepares = True

    def __init__(
        self,
        *columns: Columns,
        quantile_range: tuple[float, float] = (1, 99),
        lower: float | None = None,
        upper: float | None = None,
        by: GroupBy = None,
        min_group_size: int = 2,
    ) -> None:
        super().__init__(*columns)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.lower = None if lower is None else options.number("lower", lower)
        self.upper = None if upper is None else options.number("upper", upper)
        self.by = options.group_keys(by)
        self.min_group_size = options.whole("min_group_size", min_group_size, 1)
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            raise UsageError(f"lower={lower} is above upper={upper}.")

    @property
    def _is_fixed(self) -> bool:
        return self.lower is not None or self.upper is not None

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        levels = [end / 100 for end in self.quantile_range]
        overall: list[stats.Question] = [stats.counts(x), stats.quantiles(x, levels)]
        by_group = [stats.counts(x, by=self.by), stats.quantiles(x, levels, by=self.by)]
        return [] if self._is_fixed else [*overall, *(by_group if self.by else ())]

    def build(self, x: Column, found: Found) -> Outcome:
        lower, upper, rank_error, groups = self.lower, self.upper, None, None
        if not self._is_fixed:
            tally, ends, *by_group = found
            if not tally.count:
                return Outcome.on_no_values(Clamp(None, None), x.name, "nothing is clipped")
            (lower, upper), rank_error = ends.values.tolist(), ends.rank_error
            if by_group:
                (keys, tallies), (_, own) = by_group
                is_small = tallies.count < self.min_group_size
                tables = (
                    pl.DataFrame(np.atleast_2d(r.values), ["lower", "upper"], orient="row")
                    for r in (own, ends)
                )
                groups = Groups.of(keys, is_small, *tables)
                rank_error = np.where(is_small, rank_error, own.rank_error)
        bounds = [
            f"{word} {bound:.6g}"
            for word, bound in (("from", lower), ("up to", upper))
            if bound is not None
        ]
        doubts = () if self._is_fixed else options.doubts_of_percentages(self.quantile_range)
        return Outcome((Clamp(lower, upper, groups=groups),), rank_error, " ".join(bounds), doubts)
