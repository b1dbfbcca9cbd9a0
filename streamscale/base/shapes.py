"""The shape of a cell of an array column, the names of its axes, and tiles of it.

Axis 0 is always the rows, so a cell of shape `(3, 32, 32)` has the axes 1, 2 and 3.
"""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl


def shape_of(dtype: pl.DataType) -> tuple[int, ...]:
    """Return the shape of a fixed-size array's cells. That of any other type is empty."""
    return tuple(dtype.shape) if isinstance(dtype, pl.Array) else ()


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The name and the coordinates of each axis of a column, from axis 0. Either may be None."""

    names: tuple[str | None, ...]
    coordinates: tuple[pl.Series | None, ...]


class Tile(NamedTuple):
    """A box within each cell. It has one `start` and one length for each axis from 1 on.

    A piece reads a tile when whole cells would be too large, or would cut across stored chunks.
    """

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def is_first(self) -> bool:
        """Whether this is the tile, of all those of the same rows, that counts the rows."""
        return not any(self.start)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.shape, strict=True))
