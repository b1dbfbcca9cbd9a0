"""Estimates of the number of distinct keys, which refuse a hopeless fit early, and tell ids."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.category_text import murmur3, spelled
from streamscale.base.columns import as_keys, frame_of, unnamed
from streamscale.errors import DataError
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import MOST_GROUPS, ByKey, Statistic
from streamscale.stats.vocabulary import VocabularyOf

_ONE_IN, _LEAST = 256, 1_024
_MARGIN = 1.05  # At five million keys, this is seven standard errors of the estimate.


@dataclass(frozen=True, eq=False)
class HashSample:
    """The distinct hashes that fall in a fixed small share of their range."""

    hashes: Array

    @classmethod
    def of(cls, hashes: Array) -> Self:
        return cls(np.unique(hashes[hashes < np.uint64(2**64 // _ONE_IN)]))

    def merge(self, *others: Self) -> Self:
        return self.of(np.concatenate([part.hashes for part in (self, *others)]))

    @property
    def estimate(self) -> int:
        return len(self.hashes) * _ONE_IN


@dataclass(frozen=True)
class DistinctOf(Statistic[HashSample]):
    """A statistic that raises `refusal` once the columns clearly have over `limit` distinct rows.

    Polars does not promise the same hashes in another version, so the result is never stored.
    """

    limit: int = MOST_GROUPS
    refusal: str = ""

    accumulator = HashSample

    def of(self, batch: BatchValues) -> HashSample:
        columns = [batch.values, *map(batch.series, self.columns[1:])]
        keys = frame_of(map(str, range(len(columns))), (as_keys(x, x.dtype) for x in columns))
        return HashSample.of(keys.select(pl.struct(pl.all()).hash()).to_series().to_numpy())

    def check(self, value: HashSample) -> None:
        if value.estimate > _MARGIN * self.limit:
            raise DataError(self.refusal)


@dataclass(frozen=True, eq=False)
class LeastHashes:
    """The least of the values' hashes. The closer they lie, the more values there are."""

    hashes: Array

    @classmethod
    def of(cls, hashes: Array) -> Self:
        ordered = np.sort(hashes)  # `np.unique` takes ten times as long.
        later = ordered[1:][ordered[1:] != ordered[:-1]]
        return cls(np.append(ordered[:1], later[: _LEAST - 1]).astype(np.int64))

    def merge(self, *others: Self) -> Self:
        return self.of(np.concatenate([part.hashes for part in (self, *others)]))

    @property
    def estimate(self) -> float:
        count = len(self.hashes)
        return count if count < _LEAST else (count - 1) * 2**32 / float(self.hashes[-1])


@dataclass(frozen=True)
class DistinctCountOf(Statistic[LeastHashes]):
    """The statistic for `LeastHashes`, whose hashes are the same in every version."""

    accumulator = LeastHashes

    def of(self, batch: BatchValues) -> LeastHashes:
        values = unnamed(batch.values)
        texts = spelled(values if values.dtype == pl.String else values.unique()).drop_nulls()
        return LeastHashes.of(murmur3(texts).view(np.uint32))


def limit_check(statistic: Statistic) -> DistinctOf | None:
    """Return a cheap check of a statistic's limit, if reaching that limit would be slow."""
    if statistic.by and statistic.keeps_groups and not statistic.axis:
        check = DistinctOf(statistic.by, limit=statistic.most_groups, refusal=statistic.too_many)
    elif isinstance(statistic, VocabularyOf) and statistic.refusal:
        check = DistinctOf(statistic.columns, limit=statistic.capacity, refusal=statistic.refusal)
    else:
        return None
    return check if check.limit >= MOST_GROUPS else None


def is_crowded(answer: Any, rows: int) -> bool:
    """Return whether a long batch had a group or a category for nearly every one of its rows."""
    keys = len(answer.keys if isinstance(answer, ByKey) else answer.counts)
    return keys > max(0.9 * rows, MOST_GROUPS / 50)
