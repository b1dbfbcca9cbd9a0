"""Taking list and array columns apart into their elements, and putting them together again."""

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.core.columns import element_type, unnamed, with_elements
from streamscale.core.errors import DataError
from streamscale.core.segments import Array, offsets_of, ranges


class Elements:
    """The elements of a column of lists or arrays, end to end. A null row has none."""

    def __init__(self, column: pl.Series) -> None:
        self.column = column = unnamed(column)
        lengths = column.arr.len() if isinstance(column.dtype, pl.Array) else column.list.len()
        self.lengths: Array = lengths.fill_null(0).cast(pl.Int64).to_numpy()
        self.values = column.explode(empty_as_null=False, keep_nulls=False)

    def rows(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def positions(self, name: str, width: int | None = None) -> Array:
        """Each element's place in its row. Rows must be empty or of one `width`."""
        widths = np.unique(np.append(self.lengths, width or 0))
        if np.count_nonzero(widths) > 1:
            raise uneven_lengths(name, *widths[-2:])
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def rebuild(self, values: pl.Series) -> pl.Series:
        """The same rows, holding other values."""
        absent = self.column.is_null().rechunk().to_arrow() if self.column.has_nulls() else None
        lists = lists_of(values, self.lengths, absent)
        return lists.cast(with_elements(self.column.dtype, element_type(lists.dtype)))


def lists_of(values: pl.Series, lengths: Array, absent: pa.Array | None = None) -> pl.Series:
    offsets = pl.Series(offsets_of(lengths)).to_arrow()
    return pl.Series(
        pa.LargeListArray.from_arrays(offsets, values.rechunk().to_arrow(), mask=absent)
    )


def uneven_lengths(column: str, one: int, other: int) -> DataError:
    return DataError(
        f"per_element=True needs lists of one length, but {column!r} has lists of {one} and of "
        f"{other} elements. Pad them, or let all elements share one set of parameters."
    )
