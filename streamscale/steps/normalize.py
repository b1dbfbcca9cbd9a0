"""Scaling rows rather than columns."""

from collections.abc import Sequence
from typing import Literal

import polars as pl

from streamscale.base import options
from streamscale.base.columns import is_sequence
from streamscale.base.options import Columns
from streamscale.graph import Column, RowNorm
from streamscale.steps.protocol import AllColumns, Found, Outcome, holds_numeric_elements


class Normalize(AllColumns):
    """Give each row norm 1, over the columns together. A list column is a vector of its own.

    Missing and infinite values are left out of the norm, and pass through. Zeros stay zeros.
    """

    name = "normalize"

    def __init__(self, *columns: Columns, norm: Literal["l1", "l2", "max"] = "l2") -> None:
        super().__init__(*columns)
        self.norm = options.one_of("norm", norm, "l1", "l2", "max")

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        lists = [(column,) for column in columns if is_sequence(column.dtype)]
        return [*super().select([x for x in columns if not is_sequence(x.dtype)]), *lists]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        is_lone = len(xs) == 1 and not is_sequence(xs[0].dtype)
        doubt = (
            f"Normalize works across a row, so on {xs[0].name!r} alone it keeps just the sign. To "
            "scale a column, use MinMax, MaxAbs or Standard."
        )
        return Outcome([RowNorm(self.norm)], note=f"{self.norm} norm", warnings=[doubt] * is_lone)
