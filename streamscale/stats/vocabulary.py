"""Distinct values and how often each occurs.

Past its capacity a vocabulary becomes a Misra-Gries summary of the heavy hitters: Agarwal and
others, "Mergeable summaries" (2012).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import (
    as_keys,
    common_key_type,
    is_blank,
    is_plain,
    is_text,
    unnamed,
)
from streamscale.base.keys import PerSlot, dense_codes, factorize, unrounded, words_of
from streamscale.errors import DataError
from streamscale.runtime.memory import compacted
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic, Unions
from streamscale.stats.weights import Recount

MOST_CATEGORIES = 10_000_000  # More are refused, unless max_categories is given.
_GLANCED_BYTES = 16_000_000  # A glance keeps so much distinct text for one column.
_GLANCE = 4096
_LONG_BYTES = 256
_COUNT_TYPES = (pl.Int64, pl.Float64)  # Floats are sums of weights.


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The distinct values of a column, and how often each occurs.

    Args:
        counts: A frame with the columns `value` and `count`, in no particular order.
        missing: The number of null and NaN values.
        capacity: The most values to keep, or None for all.
        error: The most by which a true count can exceed the one held, which is 0 if none is held.

    >>> sorted(Vocabulary.of(["b", "a", None]).merge(Vocabulary.of(["b"])).counts.rows())
    [('a', 1), ('b', 2)]
    """

    counts: pl.DataFrame
    missing: float = 0
    capacity: int | None = None
    error: float = 0

    def __post_init__(self) -> None:
        if self.counts.columns != ["value", "count"] or self.counts.dtypes[1] not in _COUNT_TYPES:
            raise ValueError("a vocabulary has the columns 'value' and 'count'")

    @classmethod
    def of(cls, values: Any, capacity: int | None = None) -> Self:
        """Count the values of a list, an array or a series, and keep up to `capacity` of them."""
        keys = _keys(values)
        counts = _count(keys.drop_nulls() if keys.has_nulls() else keys)
        return cls(counts, keys.null_count(), capacity)._trimmed()

    @classmethod
    def of_weighted(cls, values: pl.Series, weights: Array, capacity: int) -> Self:
        sums = _sum(_keys(values), weights)
        missing = float(sums["count"].filter(sums["value"].is_null()).sum())
        return cls(sums.drop_nulls(), missing, capacity)._trimmed()

    @classmethod
    def glance(cls, values: Any, capacity: int) -> Self:
        """Do as `of`, but count nothing of a large batch that looks like ids: it is all `error`."""
        keys = _keys(values)
        present = len(keys) - keys.null_count()
        if present > capacity and keys.dtype == pl.String:
            few = keys.drop_nulls().gather_every(present // _GLANCE + 1)
            # A stride can fall in step with runs of repeats, so neighbours must differ as well.
            if few.n_unique() > 0.98 * len(few) and keys.head(_GLANCE).n_unique() > _GLANCE / 2:
                return replace(
                    cls.of(keys.clear(), capacity), missing=keys.null_count(), error=present
                )
        return cls.of(keys, capacity)

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        dtype = reduce(common_key_type, (part.counts["value"].dtype for part in parts))
        stacked = pl.concat(part.counts.lazy().cast({"value": dtype}) for part in parts)
        if self.counts["count"].dtype.is_float():
            values, weights = stacked.collect()
            counts = _sum(values, weights.to_numpy())
        else:
            counts = stacked.group_by("value").sum().collect(engine=_engine(self.counts["value"]))
        capacity = min((part.capacity for part in parts if part.capacity), default=None)
        missing, error = sum(part.missing for part in parts), sum(part.error for part in parts)
        return type(self)(counts, missing, capacity, error)._trimmed()

    def unrounded(self) -> Self:
        """Return the vocabulary with each value's float32 rounding counted as that value."""
        if self.counts["value"].dtype != pl.Float64:
            return self
        counts = self.counts.with_columns(unrounded(self.counts["value"]))
        return replace(self, counts=counts.group_by("value").sum())

    def most_frequent(self, how_many: int) -> pl.DataFrame:
        """Return the commonest values first and, among equals, the smallest first."""
        top = self.counts.top_k(how_many, by=["count", "value"], reverse=[False, True])
        return top.sort(["count", "value"], descending=[True, False])

    def within(self, size: int) -> Self:
        """Return the vocabulary cut to the commonest values that fit in `size` bytes of text."""
        values = self.counts["value"]
        if (
            values.dtype != pl.String
            or (lengths := values.str.len_bytes().to_numpy()).sum() <= size
        ):
            return self
        commonest = np.argsort(-self.counts["count"].to_numpy())
        return self._commonest(int(np.searchsorted(lengths[commonest].cumsum(), size, "right")))

    def _trimmed(self) -> Self:
        if self.capacity is None or len(self.counts) <= self.capacity:
            return self
        return self._commonest(self.capacity)

    def _commonest(self, most: int) -> Self:
        cutoff: Any = self.counts["count"].top_k(most + 1).min()
        survivors = self.counts.with_columns(pl.col("count") - cutoff).filter(pl.col("count") > 0)
        return replace(self, counts=compacted(survivors), error=self.error + cutoff)


@dataclass(frozen=True)
class VocabularyOf(Statistic[Vocabulary]):
    """The statistic for a `Vocabulary`.

    Past `capacity` values it raises `refusal`, if there is one, or else keeps the heavy hitters.
    With `glance`, a batch that looks like ids is not counted, and of long texts only the commonest
    are kept.
    """

    capacity: int = field(default=1, compare=False)
    refusal: str | None = field(default=None, compare=False)
    glance: bool = field(default=False, compare=False)

    accumulator = Vocabulary
    is_elementwise = True

    @property
    def size(self) -> int:
        return self.capacity

    def of(self, batch: BatchValues) -> Vocabulary:
        if batch.weights is not None:
            return self._bounded(Vocabulary.of_weighted(batch.values, batch.weights, self.capacity))
        count = Vocabulary.glance if self.glance else Vocabulary.of
        return self._bounded(count(batch.values, self.capacity))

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
    def cache_key(self) -> Self:
        return self if self.glance else replace(self, capacity=1, refusal=None)

    def from_cache(self, answer: Any) -> Vocabulary | None:
        if not isinstance(answer, Vocabulary):
            return None
        if answer.error:
            return answer if answer.capacity == self.capacity and not self.refusal else None
        fits = len(answer.counts) <= self.capacity
        return replace(answer, capacity=self.capacity) if fits else None

    def check(self, value: Vocabulary) -> None:
        if self.refusal and value.error:
            raise DataError(self.refusal)


def _count(keys: pl.Series) -> pl.DataFrame:
    if isinstance(keys.dtype, pl.Categorical | pl.Enum):  # Codes need no hashing, which saves 57%.
        codes = keys.to_physical()
        size = int(codes.max() or 0) + 1  # type: ignore[arg-type]
        # Counting each chunk apart saves a third more, unless its table would outweigh it.
        chunks = codes.get_chunks() if size * codes.n_chunks() < len(codes) else [codes]
        counts = reduce(np.add, (np.bincount(x.to_numpy(), minlength=size) for x in chunks))
        used = pl.Series(np.flatnonzero(counts)).cast(codes.dtype).cat.to(keys.dtype)
        return pl.DataFrame({"value": used.cast(pl.String), "count": counts[counts > 0]})
    is_short_text = keys.dtype == pl.String and _engine(keys) == "streaming"
    if coded := words_of(keys) if is_short_text else dense_codes(keys):
        counts = np.bincount(coded[1])
        found = pl.DataFrame({"value": coded[0], "count": counts})
        return found if counts.all() else found.filter(counts > 0)
    groups = keys.to_frame().lazy().group_by("value")
    return groups.agg(count=pl.len().cast(pl.Int64)).collect(engine=_engine(keys))


def _engine(values: pl.Series) -> Literal["streaming", "in-memory"]:
    """Choose Polars' engine. Streaming saves 32%, but copies each distinct text several times."""
    return "in-memory" if values.estimated_size() > _LONG_BYTES * len(values) else "streaming"


def _sum(keys: pl.Series, weights: Array) -> pl.DataFrame:
    """Sum each key's weights in the order of the rows. Polars' order depends on its threads."""
    distinct, slots = factorize(keys.to_frame("value"))
    return distinct.with_columns(count=pl.Series(slots.total(weights), dtype=pl.Float64))


def _keys(values: Any) -> pl.Series:
    column = values if isinstance(values, pl.Series) else pl.Series(values, strict=False)
    if not is_plain(column.dtype):
        raise DataError(f"Values of type {column.dtype} cannot be categories.")
    if is_blank(column):
        return pl.Series("value", dtype=pl.Null).clear(len(column))
    return unnamed(column) if is_text(column.dtype) else as_keys(column, column.dtype)
