"""The values that some statistics read from one batch, made ready once for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, frame_of, is_sequence
from streamscale.base.keys import Slots, factorize, unlocked_property
from streamscale.errors import DataError
from streamscale.graph import Column
from streamscale.stats.sample import PlainSample, Sample, SlottedSample, WeightedSample

Groupings = dict[tuple[Column, ...], tuple[pl.DataFrame, Slots]]


@dataclass(eq=False)
class BatchValues:
    """`groupings` lets the feeds of one batch share the work of finding its groups.

    With `is_pooled`, answers are merged with those of the next few batches and then `settled`.
    """

    columns: Sequence[Column]
    by: tuple[Column, ...]
    per_element: bool
    batch: Mapping[Column, pl.Series]
    groupings: Groupings
    will_sort: bool = False
    will_sum: bool = False
    row_weights: Array | None = None
    is_pooled: bool = False

    @unlocked_property
    def values(self) -> pl.Series:
        """Those of the first column, or the elements of its lists."""
        return self.series(self.columns[0]) if self.elements is None else self.elements.values

    @unlocked_property
    def elements(self) -> Elements | None:
        column = self.columns[0]
        return Elements(self.series(column)) if is_sequence(column.dtype) else None

    @unlocked_property
    def weights(self) -> Array | None:
        """One for each of `values`, if the fit is weighted. None of them is zero."""
        if self.row_weights is None or self.elements is None:
            return self.row_weights
        return np.repeat(self.row_weights, self.elements.lengths)

    @property
    def keys(self) -> pl.DataFrame | None:
        return self._grouping[0]

    @property
    def slots(self) -> Slots | None:
        return self._grouping[1]

    @unlocked_property
    def sample(self) -> Sample:
        if self.weights is not None:
            return WeightedSample(self.values, self.slots, self.weights)
        if self.slots is not None:
            return SlottedSample(self.values, self.slots, will_sort=self.will_sort)
        return PlainSample(self.values, will_sort=self.will_sort, will_sum=self.will_sum)

    def series(self, column: Column) -> pl.Series:
        found = self.batch[column].alias(column.name)
        if is_sequence(found.dtype) == is_sequence(column.dtype):
            return found
        if found.dtype == pl.Null:
            return found.cast(column.dtype)
        raise DataError(
            f"Column {column.name!r} holds {found.dtype}, but held {column.dtype} before."
        )

    def for_each_value(self, slots: Slots) -> Slots:
        """From the slot of each row."""
        if self.elements is None:
            return slots
        return Slots(slots.index[self.elements.rows()], slots.size)

    @unlocked_property
    def _grouping(self) -> tuple[pl.DataFrame | None, Slots | None]:
        if self.per_element and self.elements is not None:
            width = int(self.elements.lengths.max(initial=0))
            positions = self.elements.positions(self.columns[0].name)
            return pl.DataFrame({"element": np.arange(width)}), Slots(positions, width)
        if not self.by:
            return None, None
        if self.by not in self.groupings:
            table = frame_of((key.name for key in self.by), (self.batch[key] for key in self.by))
            self.groupings[self.by] = factorize(table)
        keys, slots = self.groupings[self.by]
        return keys, self.for_each_value(slots)
