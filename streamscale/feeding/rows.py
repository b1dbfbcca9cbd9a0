"""Transformed rows, in the form in which they wait to become batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamscale.core.loops import take_rows
from streamscale.core.picking import taken
from streamscale.core.segments import Array


@dataclass(frozen=True)
class Rows:
    """The `numbers` of a matrix lie row by row, so that a shuffle moves each row in one copy.

    `table` has the rest: the codes of indicators, the label, and any column of a frame.
    """

    numbers: Array
    table: pa.Table

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        """One or more, end to end, in memory that `take` can index directly."""
        table = pa.concat_tables([part.table for part in parts]).combine_chunks()
        return Rows(np.concatenate([part.numbers for part in parts]), table)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, span: slice) -> "Rows":
        """A view."""
        return Rows(self.numbers[span], self.table[span])

    def take(self, places: Array) -> "Rows":
        """A copy."""
        table = taken(self.table, places) if self.table.num_columns else self.table
        return Rows(take_rows(self.numbers, places), table)
