"""The facts that one pass finds about a column, and the tests that `Auto` makes on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base.columns import as_keys, element_type, is_plain, is_sequence, is_text
from streamscale.graph import Column
from streamscale.stats.distinct import DistinctCountOf
from streamscale.stats.lengths import LengthsOf
from streamscale.stats.moments import Extrema, TallyOf
from streamscale.stats.specimen import RowSampleOf
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.steps.categories import is_named_like_id, is_named_like_quantity

MOST_TRACKED = 100_000

_REPEATED = 5  # A value that occurs this often can be learnt from.
_FEWEST_PAIRS = 30
_UNEXPLAINED = 0.02
_DOUBT = 0.1  # Of an estimate of the distinct values, this is three standard errors.
_YEARS = 1500, 2200


def questions(x: Column, target: Sequence[Column]) -> dict[str, stats.Question]:
    """Return the statistics that the rules need, by the names of the fields of `Facts`."""
    counted = VocabularyOf((x,), capacity=MOST_TRACKED, glance=True)
    if is_sequence(x.dtype) and element_type(x.dtype).is_numeric():
        of_cells: dict[str, stats.Question] = {
            "tally": stats.counts(x),
            "extrema": stats.extrema(x),
        }
        return of_cells | {"lengths": LengthsOf((x,))} if x.dtype == pl.List else of_cells
    if not is_plain(x.dtype):
        are_tags = isinstance(x.dtype, pl.List) and is_text(element_type(x.dtype))
        return {"tally": TallyOf((x,)), "vocabulary": counted} if are_tags else {}
    asked: dict[str, stats.Question] = {
        "tally": stats.counts(x),
        "sample": RowSampleOf((x,), target=tuple(target)),
    }
    if x.codes:
        return asked | {"vocabulary": counted}
    if x.dtype.is_numeric():
        asked |= {"extrema": stats.extrema(x), "digest": stats.digest(x)}
        asked |= {"moments": stats.moments(x)}
        asked |= {"outcomes": _outcomes(*target)} if target else {}
    is_counted = is_named_like_id(x.name) if x.dtype.is_numeric() else not x.dtype.is_temporal()
    if not is_counted:
        return asked
    asked |= {"vocabulary": counted, "distinct": DistinctCountOf((x,))}
    return asked | {"outcomes": _outcomes(*target)} if target else asked


@dataclass(frozen=True, eq=False)
class Facts:
    """The accumulators of one column. Those that its type does not call for are None."""

    tally: Any = None
    sample: Any = None
    extrema: Any = None
    digest: Any = None
    moments: Any = None
    outcomes: Any = None
    lengths: Any = None
    distinct: Any = None
    vocabulary: Vocabulary | Any = None

    @cached_property
    def is_whole(self) -> bool:
        return are_whole(self.digest)

    @cached_property
    def levels(self) -> float:
        """An upper bound on the number of distinct values."""
        if self.vocabulary is not None and not self.vocabulary.error:
            return len(self.vocabulary.counts)
        if self.digest is None or not self.is_whole:
            is_exact = self.digest and (self.digest.centroids.lows == self.digest.centroids.highs)
            return len(self.digest.centroids.means) if np.all(is_exact) else np.inf
        centroids = self.digest.centroids
        return float(min((centroids.highs - centroids.lows + 1).sum(), self.tally.count))

    def counts_rows(self, name: str) -> bool:
        return self.is_whole and counts_rows(name, self.tally.count, self.extrema, self.digest)

    @property
    def is_amount(self) -> bool:
        """Whether the values are numbers that measure something, and not a flag or ids."""
        return self.moments is not None and self.vocabulary is None and self.levels > 2

    @property
    def is_mostly_distinct(self) -> bool:
        """Whether next to no value is seen often enough to learn from."""
        counts = self.vocabulary.counts["count"]
        levels = self.levels
        if self.vocabulary.error:
            levels = self.distinct.estimate * (1 - _DOUBT) if self.distinct else np.inf
        is_long = levels > max(20, self.tally.count / 2)
        return bool(is_long and counts.filter(counts >= _REPEATED).sum() < self.tally.count / 10)

    @property
    def is_flat(self) -> bool:
        """Whether there are too many values to count, and the commonest cover few of the rows."""
        is_covered = self.vocabulary.counts["count"].sum() >= self.tally.count / 2
        return bool(self.vocabulary.error and self.distinct and not is_covered)

    @property
    def classes(self) -> int:
        """The number of the target's classes, or 2 for numbers."""
        return max(len(self.outcomes.counts), 2) if isinstance(self.outcomes, Vocabulary) else 2

    @property
    def spells_null(self) -> bool:
        """Whether a column of text has gaps, and also the word for one."""
        return bool(self.tally.missing) and "null" in self.vocabulary.counts["value"]

    @property
    def cells(self) -> pl.DataFrame:
        """Each `value` with its `count`, in the column or, if they are too many, in its sample."""
        sampled: pl.Series = self.sample.rows["value"].drop_nulls()
        return sampled.value_counts() if self.vocabulary.error else self.vocabulary.counts

    def frequent(self, least: int) -> int:
        """Return how many values occur at least this often."""
        return int((self.vocabulary.counts["count"] >= least).sum())

    @property
    def information(self) -> float:
        """The effective number of rows, which is lower for a lopsided binary target."""
        counts: Any = []
        if isinstance(self.outcomes, Vocabulary):
            counts = self.outcomes.counts["count"]
        elif self.outcomes is not None:
            counts = self.outcomes.centroids.weights
        rarer = min(counts) / sum(counts) if len(counts) == 2 else 0.5
        return float(2 * rarer * self.tally.total)


def gives_away(rows: pl.DataFrame) -> bool:
    """Return whether rows that are neighbours by `value` nearly always agree in `target`.

    The measure is Chatterjee's, in "A new coefficient of correlation" (2021). Values without an
    order are neighbours only if they are equal.
    """
    rows = pl.DataFrame({x.name: as_keys(x, x.dtype) for x in rows}).drop_nulls("target")
    # Files are often sorted by the target, and ties must not keep that order.
    shuffled = rows[np.random.RandomState(0).permutation(len(rows))]
    values, targets = shuffled.sort("value", maintain_order=True)
    is_ordered = values.dtype.is_numeric() or values.dtype.is_temporal()
    are_neighbours = values[1:].eq_missing(values[:-1]).to_numpy() | is_ordered
    if are_neighbours.sum() < max(_FEWEST_PAIRS, len(rows) / 2):
        return False
    ranks = targets.rank().to_numpy()
    if targets.dtype.is_numeric():
        gaps, by_chance = np.diff(ranks) ** 2, 2 * ranks.var()
    else:
        shares = targets.unique_counts().to_numpy() / len(targets)
        gaps, by_chance = np.diff(ranks) != 0, 1 - shares @ shares
    # One step from class to class is no disagreement, though it weighs much in few rows.
    disagreement = np.sort(gaps[are_neighbours])[:-1].mean()
    has_variety = len(targets) - targets.unique_counts().max() >= _FEWEST_PAIRS / 3  # type: ignore[operator]
    return bool(has_variety and disagreement < _UNEXPLAINED * by_chance)


def jumps(rows: pl.DataFrame) -> bool:
    """Return whether `target` jumps from each `value` to the next, as it does between codes.

    Its steps must be well beyond chance, and not small beside its differences between any values.
    """
    rows = pl.DataFrame({x.name: as_keys(x, x.dtype) for x in rows}).drop_nulls()
    if (targets := rows["target"]).n_unique() < 2:
        return False
    outcomes = targets.rank() if targets.dtype.is_numeric() else targets == targets.mode().min()
    _, slots, counts = np.unique(rows["value"].to_numpy(), return_inverse=True, return_counts=True)
    y = outcomes.to_numpy().astype(float)
    means = np.bincount(slots, y) / counts
    within = ((y - means[slots]) ** 2).sum() / max(len(y) - len(counts), 1)
    weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    steps, by_chance = weights @ np.diff(means) ** 2, within * len(weights)
    unordered = 2 * (y.var() - within) * weights.sum()
    return bool(steps > 2 * by_chance and steps - by_chance > unordered / 3)


@np.errstate(all="ignore")
def stand_in(digest: TDigest, *, of_dates: bool = False) -> tuple[float, float] | None:
    """Return a repeated value far from the rest, and its share.

    Zero is usually a real value, so it counts only among dates, where it is 1970. A lone negative
    value counts too, except among dates.
    """
    centroids = digest.centroids
    for end in (centroids.lows.min(), centroids.highs.max()):
        is_end = (centroids.lows == end) & (centroids.highs == end)
        means, weights = centroids.means[~is_end], centroids.weights[~is_end]
        repeats = centroids.weights[is_end].sum()
        is_meant = end == 0 and not of_dates
        if is_meant or repeats < max(3, digest.count / 2000) or len(np.unique(means)) < 4:
            continue
        nearest = abs(means - end).argmin()
        gap = abs(means[nearest] - end)
        deviation = np.sqrt(np.cov(means, aweights=weights, ddof=0))
        is_far = gap > 3 * deviation and gap > np.ptp(means) / 2
        is_lone_negative = end < 0 <= means.min() and (gap > 1 or repeats > weights[nearest])
        if is_far or (is_lone_negative and not of_dates):
            return float(end), float(repeats / digest.count)
    return None


def are_whole(digest: TDigest) -> bool:
    """Return whether the values look like whole numbers, going by each centroid's ends."""
    ends = np.concatenate([digest.centroids.lows, digest.centroids.highs])
    return bool((ends == np.round(ends)).all())


def counts_rows(name: str, count: int, extrema: Extrema, digest: TDigest) -> bool:
    """Return whether the values look like row numbers, perhaps with a split held out.

    Years and other measures may also rise by one from row to row.
    """
    if is_named_like_quantity(name):
        return False
    if _YEARS[0] <= extrema.min <= extrema.max <= _YEARS[1] and not is_named_like_id(name):
        return False
    centroids, span = digest.centroids, extrema.max - extrema.min + 1
    never_repeat = (centroids.weights <= centroids.highs - centroids.lows + 1).all()
    slack = 2 if count >= 200 else 1
    return bool(count >= 10 and never_repeat and count <= span <= slack * count)


def classes_of(y: Column) -> VocabularyOf:
    return VocabularyOf((y,), capacity=MOST_TRACKED)


def _outcomes(y: Column) -> stats.Question:
    """Return a statistic that counts the target's values exactly if there are two.

    For numbers that is a t-digest, which costs less than a vocabulary if there are many.
    """
    return stats.digest(y) if y.dtype.is_numeric() else classes_of(y)
