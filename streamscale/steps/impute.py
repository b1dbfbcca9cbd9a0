"""Filling in missing values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.core.columns import are_comparable, holds_numbers, is_text, key_type
from streamscale.core.errors import DataError, UsageError
from streamscale.operations import Column, Fill
from streamscale.steps import options
from streamscale.steps.base import EachColumn
from streamscale.steps.outcome import Found, Outcome, Outputs, no_values
from streamscale.steps.selection import Columns

Constant: TypeAlias = bool | int | float | str


class Impute(EachColumn):
    """Replace null and NaN. The `indicator` column `<column>_missing` records where.

    As in scikit-learn, `"constant"` with no `value` gives 0, or `"missing_value"` in text.
    """

    name = "impute"
    wants = "numbers (or text, with strategy='most_frequent' or 'constant')"
    fills = prepares = True

    def __init__(
        self,
        *columns: Columns,
        strategy: Literal["mean", "median", "most_frequent", "constant"] = "median",
        value: Constant | None = None,
        indicator: bool = False,
    ) -> None:
        super().__init__(*columns)
        self.strategy = options.one_of(
            "strategy", strategy, "mean", "median", "most_frequent", "constant"
        )
        self.value = value.item() if isinstance(value, np.generic) else value
        self.indicator = options.flag("indicator", indicator)
        if self.value is not None and strategy != "constant":
            raise UsageError(f"value={value!r} goes with strategy='constant', not {strategy!r}.")
        if not isinstance(self.value, str | bool | None):
            is_whole = isinstance(self.value, int) and abs(self.value) < 2**63
            self.value = self.value if is_whole else options.number("value", self.value)

    def accepts(self, dtype: pl.DataType) -> bool:
        if self.value is not None:
            return are_comparable(dtype, pl.Series([self.value]).dtype)
        is_category = is_text(dtype) or dtype == pl.Boolean
        takes_categories = self.strategy in ("most_frequent", "constant")
        return holds_numbers(dtype) or (is_category and takes_categories)

    def suits(self, dtype: pl.DataType) -> bool:
        return (dtype.is_numeric() or is_text(dtype)) and self.accepts(dtype)

    def outputs(self, x: Column) -> Outputs:
        flag = Column(f"{x.name}_missing", pl.UInt8(), "indicator")
        return [Column(x.name, self._filled_type(x.dtype), x.role), *[flag] * self.indicator]

    def _filled_type(self, dtype: pl.DataType) -> pl.DataType:
        if dtype == pl.Null:
            return pl.Float64() if self.value is None else pl.Series([self.value]).dtype
        if not dtype.is_numeric():
            return key_type(dtype)
        # Whole numbers stay whole for an encoder that may follow, since float64 merges long ids.
        has_fractions = self.strategy in ("mean", "median") or isinstance(self.value, float)
        return key_type(dtype) if dtype.is_integer() and not has_fractions else pl.Float64()

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        if self.strategy == "most_frequent":
            counted = stats.vocabulary(x)
            refusal = f"{counted.refusal} Use another strategy than 'most_frequent'."
            return [replace(counted, refusal=refusal)]
        if self.strategy == "constant":
            return []
        middle = stats.moments(x) if self.strategy == "mean" else stats.quantiles(x, [0.5])
        return [stats.counts(x), middle]

    def build(self, x: Column, found: Found) -> Outcome:
        dtype = self._filled_type(x.dtype)
        learned = None if self.strategy == "constant" else self._learn(x, found)
        default = self.value
        if default is None:
            default = "missing_value" if dtype == pl.String else 0
        value = pl.Series([default if learned is None else learned]).cast(dtype, strict=False)
        if value.has_nulls():
            raise DataError(f"Column {x.name!r} holds {x.dtype}, which cannot hold {default!r}.")
        is_empty = learned is None and self.strategy != "constant"
        return Outcome(
            (Fill(value, f"{x.name}_missing" if self.indicator else None),),
            found[1].rank_error if self.strategy == "median" else None,
            f"{self.strategy}: {value.item()!r}",
            (no_values(x.name, f"it is filled with {default!r}"),) * is_empty,
        )

    def _learn(self, x: Column, found: Found) -> object:
        if self.strategy == "most_frequent":
            return next(iter(found[0].most_frequent(1)["value"]), None)
        tally, middle = found
        value = float(middle.mean if self.strategy == "mean" else middle.values[0])
        if tally.count and not math.isfinite(value):
            raise DataError(f"The {self.strategy} of {x.name!r} is not finite in float64.")
        return value if tally.count else None
