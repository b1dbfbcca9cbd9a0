"""Quantiles, which are read off a digest and perhaps settled by a close look at the data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.accumulators.sample import sample_of
from streamscale.accumulators.slots import PerSlot, Slots
from streamscale.accumulators.weights import Recount
from streamscale.accumulators.windows import Brackets, Distances, Windows
from streamscale.core.columns import unnamed
from streamscale.core.errors import SourceError, UsageError
from streamscale.core.key_index import RowIndex
from streamscale.stats.base import Statistic
from streamscale.stats.feed import Feed
from streamscale.stats.kinds import DigestOf


@dataclass(frozen=True)
class QuantilesOf:
    """Of the values or, with `of_magnitudes`, of the sizes of those that are not zero."""

    digest: DigestOf
    levels: tuple[float, ...]
    of_magnitudes: bool = False
    distance: bool = False  # Also the mean distance from the first quantile.

    def __post_init__(self) -> None:
        if not (self.levels and all(0 <= level <= 1 for level in self.levels)):
            raise UsageError(f"Quantiles need levels between 0 and 1, not {self.levels}.")

    @property
    def statistic(self) -> DigestOf:
        """With room for a value at each level, a digest is exact on fewer rows than levels."""
        return replace(self.digest, limit=max(self.digest.limit, len(self.levels)))


class Ranked(NamedTuple):
    """The last axis is the level. Each value comes with a bound on its error in rank."""

    values: PerSlot
    rank_errors: PerSlot
    distance: PerSlot = None

    @property
    def rank_error(self) -> PerSlot:
        return self.rank_errors.max(axis=-1)


class CloseUp(NamedTuple):
    """`count` counts all the values, inside the windows or not."""

    count: PerSlot
    windows: Windows
    distances: Distances | None

    def merge(self, *others: Self) -> Self:
        counts, windows, distances = zip(*others, strict=True)
        return type(self)(
            sum(counts, self.count),
            self.windows.merge(*windows),
            self.distances and self.distances.merge(*distances),
        )


@dataclass(frozen=True, kw_only=True)
class CloseLook(Statistic):
    """What lies below and inside some brackets. `keys` fixes the order of their slots."""

    brackets: Brackets
    keys: pl.DataFrame | None = field(compare=False)
    of_magnitudes: bool
    distances: bool

    accumulator = CloseUp
    can_be_filled = False

    def answer(self, feed: Feed) -> CloseUp:
        return self.of(feed)

    def of(self, feed: Feed) -> CloseUp:
        values, slots = feed.values, self._slots(feed)
        if self.of_magnitudes:
            values = unnamed(values).cast(pl.Float64).abs().replace(0.0, None)
        sample = sample_of(values, slots, feed.weights)
        windows = Windows.of_sample(sample, self.brackets)
        distances = Distances.of_sample(sample, self.brackets) if self.distances else None
        return CloseUp(sample.count, windows, distances)

    def recounted(self, value: CloseUp, recount: Recount) -> CloseUp:
        count, windows, distances = value
        inside = replace(windows.inside, weights=recount(windows.inside.weights))
        return CloseUp(
            recount(count),
            replace(windows, below=recount(windows.below), inside=inside),
            distances and Distances(distances.sums / recount.divisor),
        )

    @cached_property
    def _index(self) -> RowIndex:
        assert self.keys is not None
        return RowIndex(self.keys)

    def _slots(self, feed: Feed) -> Slots | None:
        name, size = self.columns[0].name, len(self.brackets.lows)
        if self.per_element and feed.elements is not None:
            return Slots(feed.elements.positions(name), size)
        if not self.by:
            return None
        index = self._index.find([feed.batch[key] for key in self.by])
        if np.any(index < 0):
            raise changed_between_passes(name)
        return feed.for_each_value(Slots(index, size))


def changed_between_passes(column: str) -> SourceError:
    return SourceError(
        f"Column {column!r} changed between two passes. Fit on data that holds still."
    )
