"""A batch of numbers, made ready once for every accumulator that reads it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import DTypeLike

from streamscale.accumulators.segments import Array, offsets_of, sort_by_slot
from streamscale.columns import holds_numbers
from streamscale.errors import DataError

# A statistic: one number or, where values belong to slots (groups, elements), one for each slot.
PerSlot: TypeAlias = Any

_NUMPY_TYPES = {
    *(pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Float32(), pl.Float64()),
    *(pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64()),
}


@dataclass(frozen=True)
class Slots:
    """Which of `size` slots each value belongs to."""

    index: Array
    size: int

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.index, minlength=self.size)

    def count(self, chosen: Array) -> Array:
        return np.bincount(self.index[chosen], minlength=self.size)

    def total(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.size)

    def place(self, statistic: Array, empty: float) -> Array:
        """Move one number a slot to the slots that `index` names; the others are `empty`."""
        placed = np.full(self.size, empty, statistic.dtype)
        placed[self.index] = statistic
        return placed


class Sample:
    """The finite values of a batch, their extremes, and a count of what was skipped.

    With `will_sort`, plain floats are sorted at once, which gives their extremes for free.
    """

    def __init__(
        self, column: pl.Series, slots: Slots | None = None, *, will_sort: bool = False
    ) -> None:
        if not holds_numbers(column.dtype):
            raise DataError(f"Column {column.name!r} holds {column.dtype}, not numbers.")
        if column.dtype not in _NUMPY_TYPES:
            column = column.cast(pl.Float32 if column.dtype == pl.Float16 else pl.Float64)
        self.slots = slots
        self.missing: PerSlot = np.int64(0) if slots is None else np.zeros(slots.size, np.int64)
        self.infinite: PerSlot = self.missing * 0
        if column.has_nulls():
            self._skip_nulls(column)
        else:
            self.values: Array = column.to_numpy()
        sorts_now = will_sort and slots is None and self.values.dtype.kind == "f"
        self._sorted = _sort(self.values, self.values.dtype) if sorts_now else None

        # The extremes are needed anyway, and they show whether anything is not finite.
        self.low, self.high = self._extremes()
        if len(self.values) and not -np.inf < self.low <= self.high < np.inf:
            self._skip_non_finite()
            self.low, self.high = self._extremes()
        self.count: PerSlot = np.int64(len(self.values))
        if self.slots is not None:
            self.values = self.values.astype(np.float64, copy=False)
            self.count = self.slots.sizes
            self.low, self.high = np.full((2, self.slots.size), [[np.inf], [-np.inf]])
            np.minimum.at(self.low, self.slots.index, self.values)
            np.maximum.at(self.high, self.slots.index, self.values)

    @classmethod
    def of(cls, values: Any) -> Self:
        if isinstance(values, list | tuple) and any(isinstance(v, float) for v in values):
            return cls(pl.Series(np.array(values, np.float64)))
        return cls(values if isinstance(values, pl.Series) else pl.Series(values))

    def sorted(self) -> tuple[Array, Array]:
        """The values in order of slot, then size; and the offset at which each slot starts."""
        if self.slots is not None:
            offsets = offsets_of(self.count)
            if self._sorted is None:
                self._sorted = sort_by_slot(self.values, self.slots.index, offsets)
            return self._sorted, offsets
        if self._sorted is None:
            self._sorted = _sort(self.values, self._sort_type())
        return self._sorted, np.array([0, len(self._sorted)])

    def _sort_type(self) -> DTypeLike:
        """The narrowest type that holds the values and has a vectorised sort."""
        if self.values.dtype.kind == "f":
            return self.values.dtype
        return np.int32 if -(2**31) <= self.low <= self.high < 2**31 else np.float64

    def _extremes(self) -> tuple[PerSlot, PerSlot]:
        if not len(self.values):
            return np.float64(np.inf), np.float64(-np.inf)
        if self._sorted is not None:  # NaN sorts last.
            return np.float64(self._sorted[0]), np.float64(self._sorted[-1])
        return np.float64(self.values.min()), np.float64(self.values.max())

    def _skip_nulls(self, column: pl.Series) -> None:
        # `drop_nulls` runs as a query, which waits its turn behind other threads' decoding.
        present = pl.Series(column.to_arrow().is_valid())
        self.values = column.filter(present).to_numpy()
        if self.slots is None:
            self.missing = np.int64(column.null_count())
        else:
            kept = present.to_numpy()
            self.missing = self.slots.count(~kept)
            self.slots = Slots(self.slots.index[kept], self.slots.size)

    def _skip_non_finite(self) -> None:
        tally = np.count_nonzero if self.slots is None else self.slots.count
        self.missing = self.missing + tally(np.isnan(self.values))
        self.infinite = self.infinite + tally(np.isinf(self.values))
        finite = np.isfinite(self.values)
        self.values = self.values[finite]
        if self._sorted is not None:
            self._sorted = self._sorted[np.isfinite(self._sorted)]
        if self.slots is not None:
            self.slots = Slots(self.slots.index[finite], self.slots.size)


def _sort(values: Array, dtype: DTypeLike) -> Array:
    glimpse = values[:: len(values) // 64 + 1]
    if (glimpse[1:] >= glimpse[:-1]).all() and (values[1:] >= values[:-1]).all():
        return values.astype(dtype, copy=False)  # Times and ids often come in order.
    ordered = values.astype(dtype)
    ordered.sort()
    return ordered
