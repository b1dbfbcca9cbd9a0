"""Winsorising."""

import polars as pl

from streamscale.core.errors import UsageError
from streamscale.operations import Clamp
from streamscale.steps import options
from streamscale.steps.base import Evidence, Needs, Outcome, Step, holds_numeric_elements
from streamscale.steps.selection import Columns


class Clip(Step):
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
        super().__init__(columns)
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

    def needs(self, column: str, dtype: pl.DataType) -> Needs | None:
        return None if self._is_fixed else Needs(tuple(end / 100 for end in self.quantile_range))

    def freeze(self, evidence: Evidence) -> Outcome:
        lower, upper, found = self.lower, self.upper, evidence.overall
        if not self._is_fixed:
            if not found.count:
                return Outcome.on_no_values(
                    Clamp(None, None), evidence.column, "nothing is clipped"
                )
            lower, upper = found.quantiles.values.tolist()
        bounds = [
            f"{word} {bound:.6g}"
            for word, bound in (("from", lower), ("up to", upper))
            if bound is not None
        ]
        doubts = () if self._is_fixed else options.doubts_of_percentages(self.quantile_range)
        return Outcome((Clamp(lower, upper),), found.rank_error, " ".join(bounds), doubts)
