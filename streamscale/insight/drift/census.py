"""New rows, counted into the groups of a fit. Its size is fixed, however many new keys come."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.accumulators import Extrema, Moments
from streamscale.accumulators.sample import SlottedSample, WeightedSample
from streamscale.accumulators.slots import Slots
from streamscale.accumulators.weights import Recount
from streamscale.core.columns import is_blank
from streamscale.core.key_index import KeyIndex, RowIndex
from streamscale.core.segments import Array
from streamscale.insight.drift.columns import shared_type
from streamscale.stats.base import Statistic
from streamscale.stats.feed import Feed


class Census(NamedTuple):
    """A slot for each fitted group and, last, one for all others. Counts are sums of weights.

    Only `read` counts rows plainly. A row's mass is its weight times the number of its values.
    `marked` has a row for each mark.
    """

    moments: Moments
    extrema: Extrema
    rows: Array
    read: Array
    mass: Array
    squared_mass: Array
    marked: Array

    def merge(self, *others: Self) -> Self:
        moments, extrema, *counts = zip(*others, strict=True)
        sums = (sum(theirs, ours) for ours, theirs in zip(self[2:], counts, strict=True))
        return type(self)(self.moments.merge(*moments), self.extrema.merge(*extrema), *sums)


@dataclass(frozen=True, kw_only=True)
class CensusOf(Statistic):
    """Counts the values at or below each of their group's `marks`.

    With `categories`, a value is its place among those, and counts only at a mark that it equals.
    Weights are divided by `unit`, so that their squares stay in range.
    """

    keys: pl.DataFrame = field(compare=False)
    marks: Array = field(compare=False)
    categories: pl.Series | None = field(compare=False)
    unit: float = field(compare=False)

    accumulator = Census
    can_be_filled = False
    keeps_groups = False

    def answer(self, feed: Feed) -> Census:
        return self.of(feed)

    def of(self, feed: Feed) -> Census:
        rows = self._slots(feed)
        values = feed.values if self.categories is None else self._codes(feed.values)
        slots = feed.for_each_value(rows)
        sample: SlottedSample | WeightedSample
        if feed.weights is None or feed.row_weights is None:
            sample, row_weights = SlottedSample(values, slots), np.ones(len(rows.index))
        else:
            sample = WeightedSample(values, slots, feed.weights / self.unit)
            row_weights = feed.row_weights / self.unit
        mass = row_weights if feed.elements is None else row_weights * feed.elements.lengths
        return Census(
            Moments.of_sample(sample),
            Extrema.of_sample(sample),
            rows.total(row_weights),
            rows.sizes,
            rows.total(mass),
            rows.total(mass**2),
            self._marked(sample),
        )

    def recounted(self, value: Census, recount: Recount) -> Census:
        return value

    def _marked(self, sample: SlottedSample | WeightedSample) -> Array:
        slots, meets = sample.slots, np.less_equal if self.categories is None else np.equal
        assert slots is not None
        weights = sample.weights if isinstance(sample, WeightedSample) else 1.0
        met = (meets(sample.values, marks.take(slots.index, mode="clip")) for marks in self.marks)
        return np.reshape([slots.total(is_met * weights) for is_met in met], (-1, slots.size))

    def _slots(self, feed: Feed) -> Slots:
        keys = [
            _comparable(feed.batch[key].alias(key.name), self.keys[key.name]) for key in self.by
        ]
        index = self._groups.find(keys)
        return Slots(np.where(index < 0, len(self.keys), index), len(self.keys) + 1)

    def _codes(self, values: pl.Series) -> pl.Series:
        codes = self._categories.find(_comparable(values, self._categories.keys))
        is_gap = codes == len(self._categories.keys) - 1
        return pl.Series(np.where(is_gap, np.nan, codes))

    @cached_property
    def _groups(self) -> RowIndex:
        return RowIndex(self.keys)

    @cached_property
    def _categories(self) -> KeyIndex:
        assert self.categories is not None
        return KeyIndex(self.categories.extend_constant(None, 1))


def _comparable(values: pl.Series, fitted: pl.Series) -> pl.Series:
    if is_blank(values):
        return pl.Series(dtype=pl.Null).clear(len(values))
    shared_type(values.name, fitted, values)
    return values
