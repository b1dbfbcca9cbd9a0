"""What one pass tells of a column, and what kind of column that makes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.accumulators import Vocabulary
from streamscale.core.columns import element_type, is_plain, is_text
from streamscale.operations import Column
from streamscale.stats.kinds import TallyOf, VocabularyOf
from streamscale.stats.specimen import SpecimenOf
from streamscale.steps.ids import are_whole, counts_rows, is_named_like_id

MOST_TRACKED = 100_000

_REPEATED = 5


def questions(x: Column, target: Sequence[Column]) -> dict[str, stats.Question]:
    """By the names of the fields of `Facts`."""
    counted = VocabularyOf((x,), capacity=MOST_TRACKED, glance=True)
    if not is_plain(x.dtype):
        are_tags = isinstance(x.dtype, pl.List) and is_text(element_type(x.dtype))
        return {"tally": TallyOf((x,)), "vocabulary": counted} if are_tags else {}
    asked: dict[str, stats.Question] = {
        "tally": stats.counts(x),
        "specimen": SpecimenOf((x,), target=tuple(target)),
    }
    if x.codes:
        return asked | {"vocabulary": counted}
    if x.dtype.is_numeric():
        asked |= {"extrema": stats.extrema(x), "digest": stats.digest(x)}
        asked |= {"moments": stats.moments(x)}
        asked |= {"outcomes": _outcomes(*target)} if target else {}
    is_counted = is_named_like_id(x.name) if x.dtype.is_numeric() else not x.dtype.is_temporal()
    return asked | {"vocabulary": counted} if is_counted else asked


def _outcomes(y: Column) -> stats.Question:
    """A digest counts two values exactly, and costs less than a vocabulary if there are many."""
    return stats.digest(y) if y.dtype.is_numeric() else VocabularyOf((y,), capacity=MOST_TRACKED)


@dataclass(frozen=True, eq=False)
class Facts:
    tally: Any = None
    specimen: Any = None
    extrema: Any = None
    digest: Any = None
    moments: Any = None
    outcomes: Any = None
    vocabulary: Vocabulary | Any = None

    @cached_property
    def is_whole(self) -> bool:
        return are_whole(self.digest)

    @cached_property
    def levels(self) -> float:
        """At most how many distinct values there are."""
        if self.vocabulary is not None and not self.vocabulary.error:
            return len(self.vocabulary.counts)
        if self.digest is None or not self.is_whole:
            is_exact = self.digest and (self.digest.centroids.lows == self.digest.centroids.highs)
            return len(self.digest.centroids.means) if np.all(is_exact) else np.inf
        centroids = self.digest.centroids
        return float(min((centroids.highs - centroids.lows + 1).sum(), self.tally.count))

    @property
    def counts_rows(self) -> bool:
        return self.is_whole and counts_rows(self.tally.count, self.extrema, self.digest)

    @property
    def is_mostly_distinct(self) -> bool:
        """So that next to no value is seen often enough to learn from."""
        counts = self.vocabulary.counts["count"]
        is_long = self.levels > max(20, self.tally.count / 2) or self.vocabulary.error
        return bool(is_long and counts.filter(counts >= _REPEATED).sum() < self.tally.count / 10)

    @property
    def spells_null(self) -> bool:
        """Whether a column of text has gaps, and also the word for one."""
        return bool(self.tally.missing) and "null" in self.vocabulary.counts["value"]

    def frequent(self, least: int) -> int:
        return int((self.vocabulary.counts["count"] >= least).sum())

    @property
    def information(self) -> float:
        """The rows, or fewer if the target is one of two values and seldom the rarer."""
        counts: Any = []
        if isinstance(self.outcomes, Vocabulary):
            counts = self.outcomes.counts["count"]
        elif self.outcomes is not None:
            counts = self.outcomes.centroids.weights
        rarer = min(counts) / sum(counts) if len(counts) == 2 else 0.5
        return float(2 * rarer * self.tally.total)
