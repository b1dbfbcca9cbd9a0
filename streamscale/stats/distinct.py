"""An estimate of the number of distinct keys, by which a hopeless fit is refused early."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import as_keys, frame_of
from streamscale.errors import DataError
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import MOST_GROUPS, ByKey, Statistic
from streamscale.stats.vocabulary import VocabularyOf

_ONE_IN = 256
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
