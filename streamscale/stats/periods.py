"""A statistic for each period of time, in bounded memory.

A period is the ticks that agree when divided by a *width*. Each width is a multiple of the one
before, so periods widen by pooling neighbours. A result has the least width at which it has room,
whatever the order of its rows. So dates stay apart for as long as they fit.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from math import inf
from operator import mul
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.keys import Slots, factorize, unite
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic, Unions
from streamscale.stats.weights import Recount

NO_TIME = 2**63 - 1  # It stands for the ticks of rows that have none.
MOST_PERIODS = 4_096

# Pairs of the most periods and the most cells. Few periods may have more cells, so that many
# groups do not pool all of time into one period.
_ROOM = (MOST_PERIODS, 1_000_000), (16, 3_000_000), (4, inf)
_SECOND_TO_DAY = (5, 3, 2, 2), (5, 3, 2, 2), (3, 2, 2, 2)


@dataclass(frozen=True, eq=False)
class Periods:
    """An accumulator with a slot for each *cell*: a group in a period in which it has rows.

    Attributes:
        width: The ticks in a period.
        lasts: The latest ticks in each period that has rows, in order. `NO_TIME` may end them.
        keys: A row for each group, or None if all rows are one.
        cells: In order, each cell's group times the number of periods, plus its period.
        value: The accumulator, which has the method `pooled`.
    """

    width: int
    lasts: Array
    keys: pl.DataFrame | None
    cells: Array
    value: object

    @property
    def groups(self) -> Array:
        return self.cells // len(self.lasts)

    @property
    def periods(self) -> Array:
        return self.cells % len(self.lasts)

    @property
    def is_intact(self) -> bool:
        """Whether the parts agree, as a damaged file's may not."""
        size = len(self.lasts) * (1 if self.keys is None else len(self.keys))
        are_sorted = all(x.ndim == 1 and (x[1:] > x[:-1]).all() for x in (self.lasts, self.cells))
        is_within = are_sorted and len(self.cells) and 0 <= self.cells[0] <= self.cells[-1] < size
        shapes = {np.shape(part) for part in vars(self.value).values()}
        return bool(self.width > 0 and is_within and shapes == {self.cells.shape})

    def has_room(self) -> bool:
        """Return whether it is small enough. A second key is a class, and does not count."""
        count, size = np.count_nonzero(self.lasts < NO_TIME), len(self.cells)
        if self.keys is not None and self.keys.width > 1 and size > _ROOM[0][1]:
            leading = factorize(self.keys[:, :1])[1].index
            size = pl.Series(leading[self.groups] * len(self.lasts) + self.periods).n_unique()
        return any(count <= periods and size <= cells for periods, cells in _ROOM)


@dataclass(frozen=True, kw_only=True)
class PeriodsOf(Statistic[Periods]):
    """The statistic `each`, in up to `most` periods of `ticks`. Make one with `around`."""

    each: Statistic
    ticks: Column
    per_second: int | None
    most: int = MOST_PERIODS

    accumulator = Periods
    keeps_groups = False  # Its cells are bounded, however many pairs of a key and a time there are.

    @classmethod
    def around(
        cls, each: Statistic, ticks: Column, per_second: int | None, most: int = MOST_PERIODS
    ) -> Self:
        return cls(each.columns, each.by, each=each, ticks=ticks, per_second=per_second, most=most)

    @property
    def is_keyed(self) -> bool:
        return True

    @property
    def reads(self) -> tuple[Column, ...]:
        return *self.each.reads, self.ticks

    def of(self, batch: BatchValues) -> Periods:
        ticks = batch.batch[self.ticks].fill_null(NO_TIME).to_numpy()
        width, lasts = self._periods(np.sort(ticks), 1, self.most)
        groups = 0 if batch.slots is None else batch.slots.index
        places = groups * len(lasts) + np.searchsorted(lasts, ticks)
        cells, slots = factorize(pl.DataFrame({"cell": places}))
        by = (*self.by, self.ticks)
        value = self.each.of(replace(batch, by=by, groupings={by: (cells, slots)}))
        # Empty lists leave no cells, and no type.
        numbers = cells["cell"].cast(pl.Int64).to_numpy()
        return self._within_room(Periods(width, lasts, batch.keys, numbers, value))

    def answer(self, batch: BatchValues) -> Periods:
        return self.of(batch)

    def merge(self, answers: Sequence[Periods], unions: Unions) -> Periods:
        if len(answers) == 1:
            return answers[0]
        keys, groups = None, [answer.groups for answer in answers]
        if tables := [answer.keys for answer in answers if answer.keys is not None]:
            with self._blaming_types():
                keys, moves = unite(tables)
            groups = [to.index[own] for to, own in zip(moves, groups, strict=True)]
        return self._within_room(self._pooled(answers, keys, groups, self.most))

    def recounted(self, value: Periods, recount: Recount) -> Periods:
        return replace(value, value=self.each.recounted(value.value, recount))

    @cached_property
    def _widths(self) -> list[int]:
        """The widths, which include the second, the minute, the hour and the day."""
        factors: list[int] = []
        if self.per_second is not None:
            factors += [5, 2] * (len(str(self.per_second)) - 1)
            factors += [factor for unit in _SECOND_TO_DAY for factor in unit]
        return [x for x in accumulate([1, *factors, *[2] * 63], mul) if x <= NO_TIME]

    def _periods(self, ticks: Array, least: int, most: int) -> tuple[int, Array]:
        """Return the first width from `least` that gives sorted ticks at most `most` periods.

        Also return the last ticks of each.
        """
        known = ticks[: np.searchsorted(ticks, NO_TIME)]
        widths = self._widths[bisect_left(self._widths, least) :]

        def ends(width: int) -> Array:
            return np.flatnonzero(np.diff(known // width))

        width = widths[bisect_left(widths[:-1], True, key=lambda width: len(ends(width)) < most)]
        return width, np.concatenate([known[ends(width)], known[-1:], ticks[len(known) :][:1]])

    def _pooled(
        self, parts: Sequence[Periods], keys: pl.DataFrame | None, groups: list[Array], most: int
    ) -> Periods:
        """Return the parts as one, in at most `most` periods. `groups` are their cells' keys."""
        ticks = np.sort(np.concatenate([part.lasts for part in parts]))
        width, lasts = self._periods(ticks, max(part.width for part in parts), most)
        places = [
            own * len(lasts) + np.searchsorted(lasts, part.lasts)[part.periods]
            for part, own in zip(parts, groups, strict=True)
        ]
        cells, slots = _distinct(np.concatenate(places))
        moves = np.split(slots.index, np.cumsum([len(own) for own in places[:-1]], dtype=int))
        values: list[Any] = [part.value for part in parts]
        pooled = (x.pooled(Slots(to, slots.size)) for x, to in zip(values, moves, strict=True))
        return Periods(width, lasts, keys, cells, reduce(lambda a, b: a.merge(b), pooled))

    def _within_room(self, found: Periods) -> Periods:
        while not found.has_room():
            fewer = int(np.count_nonzero(found.lasts < NO_TIME)) - 1
            found = self._pooled([found], found.keys, [found.groups], fewer)
        return found


def _distinct(places: Array) -> tuple[Array, Slots]:
    """Return the distinct numbers, and each one's slot. A stable sort merges sorted runs fast."""
    order = np.argsort(places, kind="stable")
    is_new = np.diff(ordered := places[order], prepend=-1) > 0
    index = np.empty_like(places)
    index[order] = np.cumsum(is_new) - 1
    return ordered[is_new], Slots(index, int(is_new.sum()))
