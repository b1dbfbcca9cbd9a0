"""The positions along the kept axes of an array column, each of which is a slot."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.keys import Slots
from streamscale.base.shapes import Tile

ELEMENT = "element"  # The key that holds a position.


@dataclass(frozen=True)
class Positions:
    """The positions along `axis` in a `tile` of cells, whose whole shape is `whole`."""

    whole: tuple[int, ...]
    axis: tuple[int, ...]
    tile: Tile

    @property
    def size(self) -> int:
        return math.prod(self.tile.shape[a - 1] for a in self.axis)

    def numbers(self) -> Array:
        """Return the row-major number of each, among the positions of the whole cell."""
        numbers = np.zeros(1, np.int64)
        for a in self.axis:
            own = self.tile.start[a - 1] + np.arange(self.tile.shape[a - 1])
            numbers = np.add.outer(numbers * self.whole[a - 1], own).ravel()
        return numbers

    def keys(self, groups: pl.DataFrame | None) -> pl.DataFrame:
        """Return a row for each position, in each of the groups if there are any."""
        if groups is None:
            return pl.DataFrame({ELEMENT: self.numbers()})
        elements = pl.Series(ELEMENT, np.tile(self.numbers(), len(groups)))
        return groups[np.arange(len(groups)).repeat(self.size)].hstack([elements])

    def slots(self, groups: Slots) -> Slots:
        """Return the slot of each value among `keys`, given the group of each cell."""
        kept = [n if a in self.axis else 1 for a, n in enumerate(self.tile.shape, 1)]
        own = np.broadcast_to(np.arange(self.size).reshape(kept), self.tile.shape)
        index = np.add.outer(groups.index * self.size, own).ravel()
        return Slots(index, groups.size * self.size)

    def arranged(self, values: Array) -> Array:
        """Return the values of whole rows in the shape (outer, positions, inner).

        They are not copied if the kept axes are neighbours.
        """
        cells, first = values.reshape(-1, *self.tile.shape), self.axis[0]
        cells = np.moveaxis(cells, self.axis, range(first, first + len(self.axis)))
        return cells.reshape(math.prod(cells.shape[:first]), self.size, -1)
