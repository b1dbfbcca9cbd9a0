"""A target's sums for each element of a column of lists, in each fold.

Nearly every common token comes in every fold and class. So the sums are one dense array, which
takes a sixth of the memory of a statistic with a row of keys for each cell.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import as_keys
from streamscale.base.keys import factorize, unite
from streamscale.errors import DataError
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues, as_numeric
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Recount

_MOST_SUMS = 100_000_000


@dataclass(frozen=True, eq=False)
class ElementSums:
    """The `sums` have an axis for the elements, one for the folds, and one for the parts.

    The parts are the weights of the `classes`. If there are none, they are the weight of all rows
    with a target, and the weighted sum of those targets less `origin`.
    """

    elements: pl.DataFrame
    classes: pl.DataFrame | None
    origin: float
    sums: Array

    def is_intact(self, folds: int) -> bool:
        """Return whether the parts agree, as a damaged file's may not."""
        parts = 2 if self.classes is None else len(self.classes)
        return self.sums.shape == (len(self.elements), folds, parts) and self.elements.width == 1

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        elements, rows = unite([part.elements for part in parts])
        classes, columns = None, [np.arange(2)] * len(parts)
        if self.classes is not None:
            classes, moves = unite([part.classes for part in parts if part.classes is not None])
            columns = [to.index for to in moves]
        shape = _checked(len(elements), self.sums.shape[1], 2 if classes is None else len(classes))
        sums = np.zeros(shape)
        origin = next((part.origin for part in parts if part.sums.any()), 0.0)
        for part, to, places in zip(parts, rows, columns, strict=True):
            for own, place in enumerate(places):
                np.add.at(sums[:, :, place], to.index, part.sums[:, :, own])
            if classes is None:
                np.add.at(sums[:, :, 1], to.index, part.sums[:, :, 0] * (part.origin - origin))
        return type(self)(elements, classes, origin, sums)


@dataclass(frozen=True, kw_only=True)
class ElementSumsOf(Statistic[ElementSums]):
    """The statistic for `ElementSums`. An element counts each time that it occurs."""

    target: Column
    fold: Column
    folds: int
    counts_classes: bool

    accumulator = ElementSums

    @property
    def reads(self) -> tuple[Column, ...]:
        return *self.columns, self.target, self.fold

    def of(self, batch: BatchValues) -> ElementSums:
        assert batch.elements is not None
        lengths, y = batch.elements.lengths, batch.batch[self.target]
        elements, slots = factorize(batch.values.to_frame("value"))
        cells = slots.index * self.folds + batch.batch[self.fold].to_numpy().repeat(lengths)
        weights = np.ones(len(y)) if batch.row_weights is None else batch.row_weights
        if self.counts_classes:
            is_known = (y := as_keys(y, y.dtype)).is_not_null()
            classes, found = factorize(y.filter(is_known).to_frame())
            codes = np.zeros(len(y), np.int64)
            codes[is_known.to_numpy()] = found.index
            shape = _checked(len(elements), self.folds, len(classes))
            places = cells * len(classes) + codes.repeat(lengths)
            size, weights = int(np.prod(shape)), weights * is_known.to_numpy()
            sums = np.bincount(places, weights.repeat(lengths), size)[:size]
            return ElementSums(
                elements, classes, 0.0, sums.reshape(shape).astype(float, copy=False)
            )
        numbers = as_numeric(y).cast(pl.Float64).to_numpy()
        origin = float(np.median(known)) if len(known := numbers[np.isfinite(numbers)]) else 0.0
        weights = weights * np.isfinite(numbers)
        terms = weights, weights * np.nan_to_num(numbers - origin, posinf=0, neginf=0)
        shape = _checked(len(elements), self.folds, 2)
        parts = [np.bincount(cells, x.repeat(lengths), shape[0] * shape[1]) for x in terms]
        return ElementSums(elements, None, origin, np.stack(parts, -1, dtype=float).reshape(shape))

    def recounted(self, value: ElementSums, recount: Recount) -> ElementSums:
        return replace(value, sums=value.sums / recount.divisor)


def _checked(elements: int, folds: int, parts: int) -> tuple[int, int, int]:
    if elements * folds * parts > _MOST_SUMS:
        raise DataError(
            f"Target would keep over {_MOST_SUMS:,} sums, for the {elements:,} distinct elements "
            "of some lists. Put Hash first, or give it fewer buckets."
        )
    return elements, folds, parts
