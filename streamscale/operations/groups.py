"""Parameters that depend on a row's group."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from streamscale.core.segments import Array
from streamscale.operations.rules import check


@dataclass(frozen=True, eq=False)
class Groups:
    """A row of `values` for each row of `keys`. Other keys get the operation's own values."""

    keys: pl.DataFrame
    values: pl.DataFrame

    def __post_init__(self) -> None:
        check(self.keys.width and len(self.keys) == len(self.values), "parameters for each key")
        check(not any(column.has_nulls() for column in self.values), "no missing parameter")

    @classmethod
    def of(
        cls, keys: pl.DataFrame, is_small: Array, own: pl.DataFrame, overall: pl.DataFrame
    ) -> Self:
        """Small groups get the one row of `overall`."""
        rows = np.where(is_small, len(own), np.arange(len(own)))
        return cls(keys, pl.concat([own, overall])[rows])
