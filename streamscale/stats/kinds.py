"""Every statistic that a scaler can keep. Each says here all that is particular to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.columns import uneven_lengths
from streamscale.base.keys import PerSlot
from streamscale.errors import DataError
from streamscale.stats.batch import BatchValues
from streamscale.stats.comoments import Comoments
from streamscale.stats.moments import Extrema, Moments, Tally
from streamscale.stats.quantiles.tdigest import Backlog, TDigest
from streamscale.stats.sample import SlottedSample
from streamscale.stats.statistic import Statistic, Unions
from streamscale.stats.vocabulary import Vocabulary
from streamscale.stats.weights import Recount

MOST_CATEGORIES = 10_000_000  # Counted exactly; more are refused unless max_categories is given.
MOST_GROUPS_WITH_QUANTILES = 250_000
_GLANCED_BYTES = 16_000_000  # Of the distinct texts of one column.


def _number(fill: pl.Series) -> float:
    return float(fill.cast(pl.Float64).item())


@dataclass(frozen=True)
class TallyOf(Statistic):
    """Unless they are read as `numbers`, infinities count as values like any other."""

    numbers: bool = field(default=False, compare=False)

    accumulator = Tally

    @property
    def size(self) -> int:
        return self.numbers

    def of(self, feed: BatchValues) -> Tally:
        if self.numbers:
            return Tally(feed.sample.count, feed.sample.missing, feed.sample.infinite)
        values, slots = feed.values.alias("value"), feed.slots
        values = values.fill_nan(None) if values.dtype.is_float() else values
        if (weights := feed.weights) is not None:
            is_gap = values.is_null().to_numpy()
            total = np.sum if slots is None else slots.total
            count, gaps = total(weights * ~is_gap), total(weights * is_gap)
            return Tally(count, gaps, gaps * 0)
        if slots is None:
            rows, missing = len(values), np.int64(values.null_count())
            return Tally(rows - missing, missing, np.int64(0))
        gaps = slots.count(values.is_null().to_numpy())
        return Tally(slots.sizes - gaps, gaps, gaps * 0)

    def recounted(self, value: Tally, recount: Recount) -> Tally:
        return Tally(recount(value.count), recount(value.missing), recount(value.infinite))

    def filled(self, value: Tally, fill: pl.Series, gaps: PerSlot) -> Tally:
        return Tally(value.count + gaps, gaps * 0, value.infinite)

    def check(self, value: Tally) -> None:
        if not self.per_element:
            return
        total = value.total
        rounding = 1e-10 * total[1:] if total.dtype.kind == "f" else 0
        if len(lengths := np.flatnonzero(abs(np.diff(total)) > rounding)):
            raise uneven_lengths(self.columns[0].name, lengths[0] + 1, len(total))


@dataclass(frozen=True)
class MomentsOf(Statistic):
    accumulator = Moments

    def of(self, feed: BatchValues) -> Moments:
        return Moments.of_sample(feed.sample)

    def recounted(self, value: Moments, recount: Recount) -> Moments:
        return replace(value, count=recount(value.count))

    def filled(self, value: Moments, fill: pl.Series, gaps: PerSlot) -> Moments:
        point, nothing = np.where(gaps, _number(fill), 0.0)[()], gaps * 0.0
        return value.merge(Moments(gaps, point, nothing, nothing))


@dataclass(frozen=True)
class ExtremaOf(Statistic):
    accumulator = Extrema

    def of(self, feed: BatchValues) -> Extrema:
        return Extrema.of_sample(feed.sample)

    def recounted(self, value: Extrema, recount: Recount) -> Extrema:
        return value

    def filled(self, value: Extrema, fill: pl.Series, gaps: PerSlot) -> Extrema:
        ends = (np.where(gaps, _number(fill), none)[()] for none in (np.inf, -np.inf))
        return value.merge(Extrema(*ends))


@dataclass(frozen=True)
class DigestOf(Statistic):
    """The fit raises `limit` to the column's share of centroids."""

    limit: int = field(default=4, compare=False)

    accumulator = TDigest

    @property
    def size(self) -> int:
        return self.limit

    @property
    def most_groups(self) -> int:
        return MOST_GROUPS_WITH_QUANTILES

    def of(self, feed: BatchValues) -> TDigest | Backlog:
        if feed.is_pooled and self.by and isinstance(feed.sample, SlottedSample):
            return Backlog.of_sample(feed.sample, self.limit)
        return TDigest.of_sample(feed.sample, self.limit)

    def recounted(self, value: TDigest, recount: Recount) -> TDigest:
        centroids = replace(value.centroids, weights=recount(value.centroids.weights))
        return replace(value, centroids=centroids, lightest=recount.lightest)

    def filled(self, value: TDigest, fill: pl.Series, gaps: PerSlot) -> TDigest:
        return value.with_point(_number(fill), gaps)


@dataclass(frozen=True)
class VocabularyOf(Statistic):
    """Past `capacity` values, give the `refusal`, or else keep the heavy hitters.

    With `glance`, a batch that looks like ids is not counted, and of long texts only the
    commonest are kept.
    """

    capacity: int = field(default=1, compare=False)
    refusal: str | None = field(default=None, compare=False)
    glance: bool = field(default=False, compare=False)

    accumulator = Vocabulary

    @property
    def size(self) -> int:
        return self.capacity

    def of(self, feed: BatchValues) -> Vocabulary:
        if feed.weights is not None:
            return self._bounded(Vocabulary.of_weighted(feed.values, feed.weights, self.capacity))
        count = Vocabulary.glance if self.glance else Vocabulary.of
        return self._bounded(count(feed.values, self.capacity))

    def merge(self, answers: Sequence[Any], unions: Unions) -> Vocabulary:
        return self._bounded(super().merge(answers, unions))

    def _bounded(self, value: Vocabulary) -> Vocabulary:
        return value.within(_GLANCED_BYTES) if self.glance else value

    def recounted(self, value: Vocabulary, recount: Recount) -> Vocabulary:
        counts = value.counts.with_columns(count=recount(value.counts["count"].to_numpy()))
        missing, error = recount([value.missing, value.error]).tolist()
        return replace(value, counts=counts, missing=missing, error=error)

    def filled(self, value: Vocabulary, fill: pl.Series, gaps: PerSlot) -> Vocabulary:
        if not gaps:
            return value
        counts = Vocabulary.of(fill).counts.with_columns(pl.col("count") * gaps.item())
        return replace(value, missing=0, capacity=None).merge(Vocabulary(counts))

    @property
    def essence(self) -> Self:
        return self if self.glance else replace(self, capacity=1, refusal=None)

    def adopted(self, answer: Any) -> Vocabulary | None:
        if not isinstance(answer, Vocabulary):
            return None
        if answer.error:
            return answer if answer.capacity == self.capacity and not self.refusal else None
        fits = len(answer.counts) <= self.capacity
        return replace(answer, capacity=self.capacity) if fits else None

    def check(self, value: Vocabulary) -> None:
        if self.refusal and value.error:
            raise DataError(self.refusal)


@dataclass(frozen=True)
class ComomentsOf(Statistic):
    accumulator = Comoments
    can_be_filled = False  # It would need to know which values are missing together.

    def of(self, feed: BatchValues) -> Comoments:
        return Comoments.of(list(map(feed.series, self.columns)), feed.row_weights)

    def recounted(self, value: Comoments, recount: Recount) -> Comoments:
        products = value.products / recount.divisor
        return replace(value, count=recount(value.count).item(), products=products)
