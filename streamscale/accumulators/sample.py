"""A batch of numbers, made ready once for every accumulator that reads it."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from streamscale.accumulators.segments import Array, offsets_of, sort_by_slot
from streamscale.columns import holds_numbers, unnamed
from streamscale.errors import DataError

# A statistic: one number or, where values belong to slots (groups, elements), one for each slot.
PerSlot: TypeAlias = Any


@dataclass(frozen=True)
class Slots:
    """Which of `size` slots each value belongs to."""

    index: Array
    size: int

    def count(self, chosen: Array | None = None) -> Array:
        return np.bincount(
            self.index if chosen is None else self.index[chosen], minlength=self.size
        )

    def total(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.size)

    def place(self, statistic: Array, empty: float) -> Array:
        """Move one number a slot to the slots that `index` names; the others are `empty`."""
        placed = np.full(self.size, empty, statistic.dtype)
        placed[self.index] = statistic
        return placed


class Sample:
    """The finite values of a batch, their extremes, and a count of what was skipped."""

    def __init__(self, column: pl.Series, slots: Slots | None = None) -> None:
        if not holds_numbers(column.dtype):
            raise DataError(f"Column {column.name!r} holds {column.dtype}, not numbers.")
        column = unnamed(column)
        if not (column.dtype.is_float() or column.dtype in _NUMPY_INTEGERS):
            column = column.cast(pl.Float64)
        elif column.dtype == pl.Float16:
            column = column.cast(pl.Float32)

        self.missing: PerSlot = np.int64(column.null_count())
        if slots is not None:
            self.missing = np.zeros(slots.size, np.int64)
            if column.has_nulls():
                absent = column.is_null().to_numpy()
                self.missing = slots.count(absent)
                slots = Slots(slots.index[~absent], slots.size)
        self.infinite: PerSlot = self.missing * 0
        self.values: Array = column.drop_nulls().to_numpy()
        self.slots = slots
        self._sorted: Array | None = None

        # The extremes are needed anyway, and they show whether anything is not finite.
        low, high = self._extremes()
        if len(self.values) and not (np.isfinite(low) and np.isfinite(high)):
            self._skip_non_finite()
            low, high = self._extremes()
        self.count: PerSlot = np.int64(len(self.values))
        self.low: PerSlot = low
        self.high: PerSlot = high
        if self.slots is not None:
            self.values = self.values.astype(np.float64, copy=False)
            self.count = self.slots.count()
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
        offsets = offsets_of(np.atleast_1d(self.count))
        if self._sorted is None:
            if self.slots is None:
                self._sorted = _sort(self.values, self.low, self.high)
            else:
                self._sorted = sort_by_slot(self.values, self.slots.index, offsets)
        return self._sorted, offsets

    def _extremes(self) -> tuple[np.float64, np.float64]:
        if not len(self.values):
            return np.float64(np.inf), np.float64(-np.inf)
        return np.float64(self.values.min()), np.float64(self.values.max())

    def _skip_non_finite(self) -> None:
        tally = np.count_nonzero if self.slots is None else self.slots.count
        self.missing = self.missing + tally(np.isnan(self.values))
        self.infinite = self.infinite + tally(np.isinf(self.values))
        finite = np.isfinite(self.values)
        self.values = self.values[finite]
        if self.slots is not None:
            self.slots = Slots(self.slots.index[finite], self.slots.size)


_NUMPY_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)


def _sort(values: Array, low: float, high: float) -> Array:
    """Sort in the narrowest type that NumPy has a vectorised sort for, and return float64."""
    if values.dtype.kind in "iu":
        values = values.astype(np.int32 if low >= -(2**31) and high < 2**31 else np.float64)
    return np.sort(values).astype(np.float64, copy=False)
