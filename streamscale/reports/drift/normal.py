"""Judges each new period against how much the fitted periods varied.

A period has drifted if a measure lies outside the *normal band*, and has also moved by more than
the threshold and by more than chance. Each is judged alone, so no bad day hides in a month.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.reports.drift.columns import CHANCE, KS_OF_A_DEVIATION, STRICT
from streamscale.reports.drift.periods import Timeline, as_one
from streamscale.reports.text import number
from streamscale.stats import summaries as lines
from streamscale.stats.periods import NO_TIME
from streamscale.stats.summaries import Summaries

_SQUARED_ERRORS = 12  # The band is the root of this many deviations wide, given many periods.
_WIDEST, _WIDEST_FOR_ROWS = 12, 6  # In deviations, however few the periods are.
_MANY_PERIODS = 20
_FREAKS = 0.01  # This share of the fitted periods may have been broken themselves.
_FEWEST_VALUES = 10
_ROWS_FACTOR = 2.5  # The rows must change by a factor of exp(2.5 t), about 1.3.
_RARE = 20  # The strictness about a share fades as it grows to 1 in so many.


class Series(NamedTuple):
    """One measure of the fitted periods and the new ones, on a scale that suits a band.

    `unit` is the change that counts as a share of 1. `chance` is in the same shares, and `floor`
    is the part of the threshold that applies. `plain` turns a value into what people read.
    """

    name: str
    title: str
    old: Array
    new: Array
    unit: float
    chance: Array | float
    floor: float = 1.0
    may_fall: bool = False
    plain: Callable[[Any], Any] = np.asarray
    is_share: bool = False
    widest: float = _WIDEST

    def shown(self, value: float) -> str:
        value = float(self.plain(value))
        return (
            f"{value:.1%}"
            if self.is_share
            else number(int(value) if self.name == "rows" else value)
        )


class Finding(NamedTuple):
    """A series with its verdict. The new periods are normal from `low` to `high`.

    `swing` is how far the measure goes in the normal way, as a share.
    """

    series: Series
    low: Array
    high: Array
    drifted: Array
    reason: str | None
    swing: float


@dataclass(frozen=True)
class Nature:
    """What else is known of a column.

    Attributes:
        is_calendar: Whether it tells the time, so that only its gaps are judged.
        may_lack: Whether its gaps are no drift, as those of a label that comes late are not.
        unseen: The share of new categories that is to be expected, if there is a vocabulary.
        is_closed: Whether its categories are a closed set.
    """

    is_calendar: bool = False
    may_lack: bool = False
    unseen: float | None = None
    is_closed: bool = False


@np.errstate(all="ignore")
def judge(timeline: Timeline, nature: Nature, threshold: float) -> list[Finding]:
    """Judge each new period, and then all of them against fitted stretches of that length."""
    old, new, stretches = timeline.old, timeline.new, None
    if not timeline.has_normal:
        old, new = as_one(timeline.fitted), as_one(new)
    elif not timeline.is_dated:
        old, new = timeline.stretches() or (old, new)
    else:
        stretches = timeline.stretches()
    found = _findings(timeline, old, new, nature, threshold)
    if stretches and not any(finding.reason for finding in found):
        slow = {x.series.name: x.reason for x in _findings(timeline, *stretches, nature, threshold)}
        found = [x._replace(reason=slow.get(x.series.name)) for x in found]
    return found


@np.errstate(all="ignore")
def judge_rows(
    timeline: Timeline, threshold: float, *, is_filtered: bool, new_only: bool
) -> Finding:
    """Judge the rows of each new period.

    A holiday may be as quiet as any day of the week, but no day is much busier than its own kind.
    """
    old, new = timeline.old, timeline.new.only(timeline.new.starts < NO_TIME)
    has_times = timeline.statistic.ticks is not None
    is_fine = has_times and bool((timeline.gathered.starts % old.width).any())
    if is_fine and len(old.starts) > 2 * 3:  # The first and the last may have been cut short.
        old = old.only(slice(1, -1))
    counts = np.log(old.table[lines.ROWS]), np.log(new.table[lines.ROWS])
    chance = CHANCE / np.sqrt(np.median(old.table[lines.ROWS])) / _ROWS_FACTOR
    series = Series(
        "rows",
        "the row count",
        *counts,
        _ROWS_FACTOR,
        chance,
        plain=_whole_exp,
        widest=_WIDEST_FOR_ROWS,
    )
    low, high = _limits(series, threshold, 1)

    kinds, own = timeline.weekdays(old.starts), timeline.weekdays(new.starts)
    if np.bincount(kinds)[np.unique(kinds)].min() >= 4 and np.isin(own, kinds).all():
        usual = np.zeros(kinds.max() + 1)
        for kind in np.unique(kinds):
            usual[kind] = np.median(counts[0][kinds == kind])
        apart = series._replace(old=counts[0] - usual[kinds], new=counts[1] - usual[own])
        high = np.minimum(high, _limits(apart, threshold, 1)[1] + usual[own])

    # Rows that came late to a fitted period, or the ends of a longer stretch, are only a part.
    is_part = np.isin(new.starts, timeline.old.starts) & new_only
    if is_fine and len(new.starts) > 2:
        is_part[[0, -1]] = True
    fitted = timeline.old
    places = np.searchsorted(fitted.starts, new.starts).clip(max=len(fitted.starts) - 1)
    is_same = (fitted.starts[places] == new.starts) & (
        fitted.table[lines.ROWS, places] == new.table[lines.ROWS]
    )
    low, high = np.where(is_part | is_same, -np.inf, low), np.where(is_same, np.inf, high)
    found = _finding(timeline, series, new, low, high)
    absent = _absent(timeline, new.starts) if not is_filtered and math.isfinite(threshold) else None
    return found._replace(reason="; ".join(filter(None, [found.reason, absent])) or None)


def is_rising(periods: Summaries) -> bool:
    """Return whether each period's values follow those of the one before, as a counter's do."""
    held = periods.table[:, periods.table[lines.PRESENT] > 0]
    follows = held[lines.LOW, 1:] >= held[lines.HIGH, :-1]
    rises = np.count_nonzero(np.diff(held[lines.MEAN]) > 0)
    return bool(rises >= 4 and follows.mean() >= 0.95)


def is_fixed_by_period(periods: Summaries) -> bool:
    """Return whether most periods hold just one value."""
    table = periods.table
    if len(table) == lines.BUCKETS.stop:
        return bool(np.mean(np.count_nonzero(table[lines.BUCKETS], axis=0) == 1) > 0.5)
    return bool(np.mean(table[lines.HIGH] - table[lines.LOW] <= 0) > 0.5)


def _absent(timeline: Timeline, starts: Array) -> str | None:
    """Return the reason to give if new periods have a longer gap than any of the fitted had."""
    later = starts[starts > timeline.old.starts[-1]]
    gaps, longest = np.diff(later), np.diff(timeline.old.starts).max()
    is_regular = timeline.statistic.per_second and len(timeline.old.starts) >= _MANY_PERIODS
    if not (is_regular and gaps.max(initial=0) > 1.5 * longest):
        return None
    ends = map(timeline.label, later[gaps.argmax() :][:2].tolist())
    return f"there are no rows between {' and '.join(ends)}, and the fit had no such gap"


def _findings(
    timeline: Timeline, old: Summaries, new: Summaries, nature: Nature, threshold: float
) -> list[Finding]:
    # A part of a period varies more than a whole one.
    shortness = np.median(old.table[lines.ROWS]) / new.table[lines.ROWS]
    widening = np.sqrt(np.maximum(shortness / 2, 1))
    places = np.searchsorted(old.starts, new.starts).clip(max=len(old.starts) - 1)
    is_fitted, found = old.starts[places] == new.starts, []
    for series in _Pair(old.table, new.table).series(timeline, nature):
        if np.isfinite(series.old).any():
            low, high = _limits(series, threshold, widening)
            # A fitted period that is read again is normal as it was, even if it was a freak.
            before = np.where(is_fitted, series.old[places], np.nan)
            least = _least(series, threshold)
            low, high = np.fmin(low, before - least), np.fmax(high, before + least)
            found.append(_finding(timeline, series, new, low, high))
    return found


def _band(series: Series) -> tuple[float, float, float]:
    """Return the median of the fitted values, and how far below and above it is normal.

    It allows for few periods as Student's t does, and for long tails by doubling the farthest
    that a period went. It widens with the new periods, so that false alarms do not add up.
    """
    values, tests = series.old[np.isfinite(series.old)], len(series.new)
    center, count = float(np.median(values)), len(values)
    if count < 3:
        return center, 0.0, 0.0
    ends = (
        np.quantile(values, _FREAKS, method="higher"),
        np.quantile(values, 1 - _FREAKS, method="lower"),
    )
    away = (values.clip(*ends) if count >= _MANY_PERIODS else values) - center
    squared, freedom = _SQUARED_ERRORS + 2 * math.log(tests), count - 1
    errors = min(math.sqrt(freedom * math.expm1(squared / freedom)), series.widest)
    reaches = []
    for side in (np.minimum(away, 0), np.maximum(away, 0)):
        squares = 2 * side**2 if count >= _MANY_PERIODS else away**2
        farthest = abs(side).max() * (2 + math.log(tests) / 2)
        reaches.append(max(errors * math.sqrt(squares.sum() / freedom), farthest))
    return center, reaches[0], reaches[1]


def _least(series: Series, threshold: float) -> Array:
    """Return the least change that counts in each new period, by the threshold and by chance."""
    least = series.unit * np.fmax(threshold * series.floor, series.chance)
    return np.broadcast_to(least, series.new.shape)


def _limits(series: Series, threshold: float, widening: Array | float) -> tuple[Array, Array]:
    center, below, above = _band(series)
    least = _least(series, threshold)
    low = center - np.maximum(below * widening, least + (np.inf if series.may_fall else 0))
    return low, center + np.maximum(above * widening, least)


def _finding(
    timeline: Timeline, series: Series, new: Summaries, low: Array, high: Array
) -> Finding:
    old = series.old[np.isfinite(series.old)]
    excess = np.nan_to_num(np.fmax(low - series.new, series.new - high))
    drifted, reason = excess > 0, None
    if drifted.any():
        worst, noun = int(excess.argmax()), timeline.noun
        ends = dict.fromkeys(map(series.shown, (old.min(), old.max())))
        where = ""
        if timeline.has_normal and len(new.starts) < timeline.length:
            where, noun = f" over all {timeline.length:,} {noun}s", "stretch"
        elif timeline.has_normal and timeline.is_dated:
            label = timeline.label(int(new.starts[worst]))
            where = f" {'on' if label[0].isdigit() else 'in'} {label}"
        fitted = f"a fitted {noun}" if timeline.has_normal else "the fit"
        is_exact = series.name == "rows" or len(ends) == 1 or timeline.is_exact
        reason = (
            f"{series.title} is {series.shown(series.new[worst])}{where}, where {fitted} had "
            f"{'' if is_exact else 'about '}{' to '.join(ends)}"
        )
        if (count := np.count_nonzero(drifted)) > 1:
            reason += f" ({count:,} of {len(drifted):,} {noun}s are off)"
    reach = max(_band(series)[1:]) / series.unit
    return Finding(series, low, high, drifted, reason, float(np.nan_to_num(reach)))


def _whole_exp(logs: Array) -> Array:
    return np.asarray(np.round(np.exp(logs)))


@dataclass(eq=False)
class _Pair:
    """The tables of the fitted periods and of the new ones."""

    old: Array
    new: Array

    def series(self, timeline: Timeline, nature: Nature) -> Iterator[Series]:
        kind, dtype = timeline.statistic.kind, timeline.statistic.columns[0].dtype
        if not nature.may_lack:
            gaps = self._both(lambda t: 1 - t[lines.PRESENT] / t[lines.WEIGHT])
            yield self._share("missing", "the share missing or infinite", *gaps, of_rows=True)
        if kind == "date":
            yield from self._of_dates(timeline)
        elif nature.is_calendar:
            return
        elif kind == "category":
            yield from self._of_categories(nature)
        elif dtype == pl.Boolean:
            yield self._share(
                "mean", "the share that is true", *self._both(lambda t: _held(t, lines.MEAN))
            )
        elif timeline.has_normal and is_rising(timeline.old):
            yield self._counted("earlier", "the share below the fitted range", lines.STRANGE)
        else:
            yield from self._of_numbers()

    def _both(self, measure: Callable[[Array], Array]) -> tuple[Array, Array]:
        return measure(self.old), measure(self.new)

    def _noise(self, count: Callable[[Array], Array]) -> Array:
        """Return the standard error of a difference in means, for values with a deviation of 1."""
        return np.asarray(np.sqrt(1 / count(self.old).sum() + 1 / count(self.new)))

    def _share(
        self, name: str, title: str, old: Array, new: Array, of_rows: bool = False
    ) -> Series:
        """Return a share, with a lower threshold the closer it was to never or to always."""
        noise = self._noise((lambda t: t[lines.MEASURED]) if of_rows else _values)
        usual = float(np.nanmean(old)) if np.isfinite(old).any() else 0
        rare = max(min(usual, 1 - usual), 0)
        chance = CHANCE * (noise * math.sqrt(rare) + noise**2)
        floor = min(STRICT + _RARE * rare, 1)
        old, new = old.round(12) + 0.0, new.round(12) + 0.0
        return Series(name, title, old, new, 1.0, chance, floor, is_share=True)

    def _counted(self, name: str, title: str, line: int) -> Series:
        return self._share(name, title, *self._both(lambda t: t[line] / t[lines.PRESENT]))

    @cached_property
    def _deviation(self) -> float:
        """The fitted deviation. Outliers in a few periods do not swell it."""
        means, variances = _held(self.old, lines.MEAN), _held(self.old, lines.VARIANCE)
        if not np.isfinite(means).any():
            return math.nan
        apart = (means - np.nanmedian(means)) ** 2
        usual = np.nanmedian(variances) + 2 * np.nanmedian(apart)
        return math.sqrt(usual or np.nanmean(variances + apart))

    def _of_numbers(self) -> Iterator[Series]:
        deviation, noise = self._deviation, self._noise(_values)
        if not deviation:
            yield self._counted("constant", "the share off the fitted constant", lines.STRANGE)
            return
        means = self._both(lambda t: _held(t, lines.MEAN))
        spreads = self._both(lambda t: np.sqrt(_held(t, lines.VARIANCE)))
        chance = KS_OF_A_DEVIATION * CHANCE * noise * np.maximum(spreads[1] / deviation, 1)
        yield Series("mean", "the mean", *means, deviation / KS_OF_A_DEVIATION, chance)

        # One extreme value can make most of a deviation, on whichever side has the larger one.
        is_wider, slack = spreads[1] > deviation, deviation / 100
        extreme = np.where(is_wider, _extreme(self.new), np.nanmedian(_extreme(self.old)))
        old, new = (
            np.where(_values(table) >= _FEWEST_VALUES, np.log(spread + slack), np.nan)
            for table, spread in zip((self.old, self.new), spreads, strict=True)
        )
        yield Series(
            "spread",
            "the deviation",
            old,
            new,
            4,
            noise + 2 * extreme,
            plain=lambda logs: np.maximum(np.exp(logs) - slack, 0).round(15),
        )

        # A change of units shows in the logarithms, however long the tails are.
        weights = self._both(lambda t: t[lines.PRESENT] - t[lines.ZERO])
        old, new = self.old[lines.LOGS] / weights[0], self.new[lines.LOGS] / weights[1]
        mean, square = self.old[[lines.LOGS, lines.SQUARED_LOGS]].sum(axis=1) / weights[0].sum()
        unit = np.fmax(np.sqrt(square - mean**2), 0.5) / KS_OF_A_DEVIATION
        noise = self._noise(
            lambda t: _values(t) * (1 - np.nan_to_num(t[lines.ZERO] / t[lines.PRESENT]))
        )
        chance = KS_OF_A_DEVIATION * CHANCE * noise
        yield Series("size", "the typical size", old, new, unit, chance, plain=_size)

        yield self._counted("negative", "the share that is negative", lines.NEGATIVE)
        yield self._counted("zero", "the share that is zero", lines.ZERO)._replace(floor=1)

    def _of_dates(self, timeline: Timeline) -> Iterator[Series]:
        yield self._counted("outside", "the share far from the fitted dates", lines.STRANGE)
        if timeline.statistic.columns[0] != timeline.statistic.ticks:
            yield self._counted("zero", "the share at the start of 1970", lines.ZERO)

    def _of_categories(self, nature: Nature) -> Iterator[Series]:
        usual = self.old[lines.BUCKETS].sum(axis=1, keepdims=True) / self.old[lines.PRESENT].sum()
        moved = self._both(
            lambda t: abs(t[lines.BUCKETS] / t[lines.PRESENT] - usual).sum(axis=0) / 2
        )
        chance = self._noise(_values) * (CHANCE / 2 + np.sqrt(usual).sum() / 2)
        title = "the share that moved between categories"
        yield Series("shift", title, *moved, 1.0, chance, may_fall=True, is_share=True)
        if nature.unseen is None:
            return
        # Where the mix of categories changes a lot, as campaigns do, new ones are normal too.
        turnover = float(np.nanmedian(moved[0]) - 2 / np.sqrt(np.median(_values(self.old))))
        expected = nature.unseen + (turnover if turnover > 0.25 else 0)
        unseen = self.new[lines.STRANGE] / self.new[lines.PRESENT]
        title = "the share in categories that the fit never saw"
        series = self._share("unseen", title, np.full(len(moved[0]), expected), unseen)
        is_closed = nature.is_closed and expected == nature.unseen
        yield series._replace(floor=STRICT if is_closed else 1, may_fall=True)


def _values(table: Array) -> Array:
    """Return how many values were measured in each period."""
    return np.asarray(table[lines.MEASURED] * table[lines.PRESENT] / table[lines.WEIGHT])


def _held(table: Array, line: int) -> Array:
    return np.where(table[lines.PRESENT] > 0, table[line], np.nan)


def _extreme(table: Array) -> Array:
    """Return the share of each period's variance that its farthest value makes."""
    mean = table[lines.MEAN]
    reach = np.maximum(table[lines.HIGH] - mean, mean - table[lines.LOW])
    return np.asarray(np.nan_to_num(reach**2 / table[lines.VARIANCE] / _values(table)).clip(0, 1))


def _size(logs: Array) -> Array:
    """Undo the logarithm that a float's bits give."""
    return np.asarray(2.0 ** np.floor(logs) * (1 + logs % 1))
