"""Compares each group with its own fitted summary, and then all the groups together.

The bounds on chance assume no distribution. A normal approximation would not do: among thousands
of small or heavy-tailed groups, some always lie many standard errors out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.reports.drift.columns import CHANCE, KS_OF_A_DEVIATION, Measure
from streamscale.reports.drift.groups import Census, Grouping, Summaries
from streamscale.reports.text import key_in

# A group needs this much evidence, plus the logarithm of the number of groups. False alarms then do
# not grow with that number.
_EVIDENCE = 11
_NAMED, _EXPLAINED = 10, 3


class GroupVerdict(NamedTuple):
    """The verdict on a column's groups. `borrowing` is the share of rows in small or new ones."""

    reasons: list[str]
    drifted: int
    worst: list[str]
    unseen: float
    borrowing: float


class _Finding(NamedTuple):
    """One kind of change, with an entry for each group. `size` is on the scale of a share."""

    size: Array
    evidence: Array
    phrase: Callable[[int], str]


@np.errstate(all="ignore")
def judge(grouping: Grouping, census: Census, threshold: float) -> GroupVerdict:
    old, new = grouping.beside(census)
    categories, by = grouping.question.categories, ", ".join(grouping.keys.columns)
    is_quiet, reasons, names = judge_each(old, new, grouping.keys, threshold, categories)
    drifted = int(np.count_nonzero(~is_quiet))
    quiet = _Comparison(old.only(is_quiet), new.only(is_quiet), categories)
    if together := [m for m in quiet.of_all() if m.exceeds(threshold)]:
        phrase = max(together, key=lambda measure: measure.size).phrase
        reasons.append(f"within the {'other ' if drifted else ''}groups of {by}, {phrase}")
    if (unseen := _unseen(old, census, by)).exceeds(threshold):
        reasons.append(unseen.phrase)
    borrowing = unseen.value + census.rows[:-1].sum(where=grouping.is_small) / census.rows.sum()
    return GroupVerdict(reasons, drifted, names, unseen.value, float(borrowing))


@np.errstate(all="ignore")
def judge_each(
    old: Summaries,
    new: Summaries,
    keys: pl.DataFrame,
    threshold: float,
    categories: pl.Series | None = None,
    noun: str = "groups",
) -> tuple[Array, list[str], list[str]]:
    """Return which groups have not drifted, the reasons for any that have, and the worst ones."""
    findings = list(_Comparison(old, new, categories).of_each())
    compared = int(np.count_nonzero(new.rows))
    bar = _EVIDENCE + math.log(max(compared, 1))
    sizes = np.array(
        [np.where((f.size > threshold) & (f.evidence > bar), f.size, 0) for f in findings]
    )
    size = sizes.max(axis=0)
    drifted = int(np.count_nonzero(size))
    worst = np.lexsort([-new.rows, -size])[: min(drifted, _NAMED)].tolist()
    names = [key_in(keys, group) for group in worst]
    examples = ", ".join(
        f"{name} ({findings[sizes[:, group].argmax()].phrase(group)})"
        for name, group in zip(names[:_EXPLAINED], worst, strict=False)
    )
    most = ", most of all" if drifted > _EXPLAINED else ":"
    reasons = [f"{drifted:,} of {compared:,} {noun} drifted{most} {examples}"] if drifted else []
    return size == 0, reasons, names


def _unseen(old: Summaries, census: Census, by: str) -> Measure:
    """Measure the rows in new groups, which should be as common as fitted groups of one row."""
    share, rows = float(census.rows[-1] / census.rows.sum()), old.rows.sum()
    expected = old.rows.sum(where=old.rows < 1.5) / rows
    chance = CHANCE * np.sqrt((1 / rows + 1 / census.read.sum()) * max(expected, 1 / rows))
    phrase = f"{share:.1%} of the rows are in groups of {by} that the fit never saw"
    return Measure("unseen_group_share", share, share - expected, float(chance), phrase)


@dataclass(eq=False)
class _Comparison:
    old: Summaries
    new: Summaries
    categories: pl.Series | None

    def __post_init__(self) -> None:
        self.n, self.m = self.old.values, self.new.values

    def of_each(self) -> Iterator[_Finding]:
        old, new, n, m = self.old, self.new, self.n, self.m
        gaps = 1 - old.present, 1 - new.present
        yield _Finding(
            abs(new.present - old.present),
            _evidence_of_shares(old.present, old.rows, new.present, new.rows),
            lambda g: f"missing or infinite went from {gaps[0][g]:.1%} to {gaps[1][g]:.1%}",
        )
        if self.categories is None:
            yield from self._of_numbers()
            start, words = 2, "the distributions are {:.2f} apart"
        else:
            start, words = 0, "{:.1%} of the rows moved between categories"
        for before, now in zip(old.shares[start:], new.shares[start:], strict=True):
            yield _worded(abs(now - before), _evidence_of_shares(before, n, now, m), words)

    def of_all(self) -> Iterator[Measure]:
        """Measure changes that the groups share, which may be too small to show in one of them."""
        old, new, n, m = self.old, self.new, self.n, self.m
        change, error = _pooled_shares(old.present, old.rows, new.present, new.rows)
        phrase = f"the share that is missing or infinite changed by {-change:+.1%}"
        yield Measure("missing", change, abs(change), CHANCE * error, phrase)
        if self.categories is not None:  # A group's own commonest is always rarer the second time.
            for before, now in zip(old.shares[1:], new.shares[1:], strict=True):
                change, error = _pooled_shares(before, n, now, m)
                phrase = f"{abs(change):.1%} of the rows moved between categories"
                yield Measure("categories", change, abs(change), CHANCE * error, phrase)
            return

        both = self._together
        change, error = _pooled(both.gap, np.ones_like(n), both.reach, n, m)
        size, chance = KS_OF_A_DEVIATION * abs(change), KS_OF_A_DEVIATION * CHANCE * error
        yield Measure(
            "mean", change, size, chance, f"the mean moved by {change:+.2g} pooled deviations"
        )

        squares = both.reach**2
        (before, _), (now, error) = (_pooled(y, squares - 1, squares, n, m) for y in both.squares)
        if abs(now - before) > CHANCE * error:
            ratio = float(np.sqrt(np.divide(now, before)))
            phrase = f"the values lie {ratio:.3g} times as far from the mean"
            yield Measure("spread", ratio, float(abs(np.log(ratio))) / 4, 0.0, phrase)

        # Of n values and one more, that one is the largest or the smallest 2 times in n + 1.
        expected = np.minimum(2 / (n + 1), 1)
        change, error = _pooled(self._outside - expected, expected * (1 - expected), 1, n, m)
        phrase = f"{change:.1%} more than expected lies outside the fitted range"
        yield Measure("outside", change, change, CHANCE * error, phrase)

    def _of_numbers(self) -> Iterator[_Finding]:
        old, new, n, m, both = self.old, self.new, self.n, self.m, self._together
        # Both ends of the range were chosen from the old values, which costs one of them.
        surprise = _evidence_of_shares(np.zeros_like(n), np.maximum(n - 1, 0), self._outside, m)
        yield _worded(self._outside, surprise, "{:.1%} lies outside the fitted range")

        shift, weight = (new.mean - old.mean) / old.deviation, n * m / (n + m)
        # The smaller side is a draw from both, and strays only as far as the extreme that way.
        reach = np.where((both.gap > 0) == (m < n), both.above, both.below)
        is_constant = old.low == old.high
        yield _Finding(
            np.where(is_constant, 1, KS_OF_A_DEVIATION * abs(shift)),
            _evidence_of_sum(weight * abs(both.gap), weight, reach),
            lambda g: (
                "no longer the constant that was fitted"
                if is_constant[g]
                else f"the mean moved by {shift[g]:+.2g} deviations"
            ),
        )

        ratio, (before, now) = new.deviation / old.deviation, both.squares / both.reach**2
        yield _Finding(
            np.where(is_constant, 0, np.minimum(abs(np.log(ratio)), np.log(m)) / 4),
            _evidence_of_shares(before, n, now, m),
            lambda g: f"the spread is {ratio[g]:.3g} times what it was",
        )

    @cached_property
    def _outside(self) -> Array:
        return np.asarray(self.new.shares[0] + 1 - self.new.shares[1])

    @cached_property
    def _together(self) -> "_Together":
        old, new, share = self.old, self.new, self.m / (self.n + self.m)
        gap, low, high = (
            new.mean - old.mean,
            np.minimum(old.low, new.low),
            np.maximum(old.high, new.high),
        )
        distances = np.hypot([old.deviation, new.deviation], [share * gap, (1 - share) * gap])
        deviation = np.hypot(*(distances * np.sqrt([1 - share, share])))
        deviation, mean = np.where(low < high, deviation, np.nan), old.mean + share * gap
        lengths = (gap, mean - low, high - mean)
        return _Together((distances / deviation) ** 2, *(x / deviation for x in lengths))


class _Together(NamedTuple):
    """A group's old and new values as one sample. Lengths are in its deviations, from its mean.

    `squares` are the mean squared distances of the old values and of the new.
    """

    squares: Array
    gap: Array
    below: Array
    above: Array

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(self.below, self.above))


def _worded(size: Array, surprise: Array, words: str) -> _Finding:
    return _Finding(size, surprise, lambda group: words.format(size[group]))


def _pooled_shares(old: Array, n: Array, new: Array, m: Array) -> "_Pooled":
    both = (n * old + m * new) / (n + m)
    return _pooled(new - old, both * (1 - both), 1, n, m)


def _evidence_of_shares(old: Array, n: Array, new: Array, m: Array) -> Array:
    """Return the evidence that two means of numbers from 0 to 1 differ, by Hoeffding's bound."""
    both = (n * old + m * new) / (n + m)
    return np.asarray(n * _divergence(old, both) + m * _divergence(new, both))


def _evidence_of_sum(excess: Array, variance: Array, reach: Array) -> Array:
    """Return the evidence that a sum is too large, by Bennett's bound. No term passes `reach`."""
    ratio = reach * excess / variance
    return np.asarray(variance / reach**2 * ((1 + ratio) * np.log1p(ratio) - ratio))


def _divergence(share: Array, expected: Array) -> Array:
    pairs = (share, expected), (1 - share, 1 - expected)
    return sum(np.where((p > 0) & (q > 0), p * np.log(p / q), 0) for p, q in pairs)  # type: ignore[return-value]


class _Pooled(NamedTuple):
    """A difference averaged over groups, and its standard error."""

    change: float
    error: float


def _pooled(
    changes: Array, variances: Array, reach: Array | float, n: Array, m: Array
) -> "_Pooled":
    """Average a difference over groups, as Cochran, Mantel and Haenszel do.

    A change in the groups' sizes then counts for nothing. `variances` are those of one value. The
    error allows for one more value as far out as `reach`.
    """
    weights = n * m / (n + m)
    counts = (weights > 0) & np.isfinite(changes) & np.isfinite(variances)
    variances = weights * np.maximum(variances, 0) * (n + m) / np.maximum(n + m - 1, 1)
    total = weights.sum(where=counts)
    farthest = np.max(np.broadcast_to(reach, counts.shape), where=counts, initial=0)
    error = np.sqrt(variances.sum(where=counts)) + farthest
    return _Pooled(float((weights * changes).sum(where=counts) / total), float(error / total))
