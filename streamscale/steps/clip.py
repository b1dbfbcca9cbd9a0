"""Winsorising."""

from collections.abc import Sequence

import polars as pl

from streamscale import stats
from streamscale.core.errors import UsageError
from streamscale.operations import Clamp, Column
from streamscale.steps import options
from streamscale.steps.base import EachColumn, holds_numeric_elements
from streamscale.steps.outcome import Found, Outcome
from streamscale.steps.selection import Columns


class Clip(EachColumn):
    """Hold values within fixed bounds, if either is given, or else within two quantiles."""

    name = "clip"
    prepares = True

    def __init__(
        self,
        *columns: Columns,
        quantile_range: tuple[float, float] = (1, 99),
        lower: float | None = None,
        upper: float | None = None,
    ) -> None:
        super().__init__(*columns)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.lower = None if lower is None else options.number("lower", lower)
        self.upper = None if upper is None else options.number("upper", upper)
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            raise UsageError(f"lower={lower} is above upper={upper}.")

    @property
    def _is_fixed(self) -> bool:
        return self.lower is not None or self.upper is not None

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        levels = [end / 100 for end in self.quantile_range]
        return [] if self._is_fixed else [stats.counts(x), stats.quantiles(x, levels)]

    def build(self, x: Column, found: Found) -> Outcome:
        lower, upper, rank_error = self.lower, self.upper, None
        if not self._is_fixed:
            tally, ends = found
            if not tally.count:
                return Outcome.on_no_values(Clamp(None, None), x.name, "nothing is clipped")
            (lower, upper), rank_error = ends.values.tolist(), ends.rank_error
        bounds = [
            f"{word} {bound:.6g}"
            for word, bound in (("from", lower), ("up to", upper))
            if bound is not None
        ]
        doubts = () if self._is_fixed else options.doubts_of_percentages(self.quantile_range)
        return Outcome((Clamp(lower, upper),), rank_error, " ".join(bounds), doubts)
