"""Measures of how far one column has moved, and of how far chance could move it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.columns import common_key_type
from streamscale.errors import DataError
from streamscale.reports.profiles import Profile
from streamscale.stats.dates import DateFormats, DateFormatsOf
from streamscale.stats.moments import ExtremaOf, MomentsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DEFAULT_LIMIT, DigestOf, TDigest
from streamscale.stats.vocabulary import VocabularyOf

MEASURES = (
    "missing_change",
    "mean_shift",
    "spread_ratio",
    "outside_range",
    "unseen_share",
    "category_shift",
    "ks_distance",
)
_SPARE_CAPACITY = 100_000
_COMPARED_CATEGORIES = 20
CHANCE = 4  # Standard errors. In a small sample a large effect may still be chance.
KS_OF_A_DEVIATION = 0.4  # A normal curve moved by d deviations is 0.4 d away, by Kolmogorov.
STRICT = 0.1  # The part of the threshold that applies to what never happened in the fit.
_CLOSED_CATEGORIES, _CLOSED_SHARE = 1_000, 0.001
_MOST_CHANCE = 0.1  # A larger share of what never happened is no chance, in however few rows.
_OUTLYING, _ENOUGH_ROWS = 6, 100


@dataclass(frozen=True)
class Measure:
    """One kind of change. `size` and `chance` are on the scale of a share, as the threshold is."""

    name: str
    value: float
    size: float
    chance: float
    phrase: str
    is_unheard_of: bool = False

    def exceeds(self, threshold: float) -> bool:
        return bool(self.size > max(threshold * (STRICT if self.is_unheard_of else 1), self.chance))


def questions(old: Profile) -> list[Statistic]:
    """Return the statistics to gather on new data, for a comparison with this profile."""
    return [statistic for pair in old.answers.items() for statistic in _lenient(*pair)]


def is_swamped(old: Profile, new: Profile) -> bool:
    """Return whether only moments were compared, and outliers dominate the fitted ones."""
    if old.first(DigestOf) or not (old.moments and new.digest) or new.tally.count < _ENOUGH_ROWS:
        return False
    (mean, deviation), (low, high) = _mean_and_deviation(old), new.digest.quantile([0.02, 0.98])
    reach = max(old.extrema.max - mean, mean - old.extrema.min)
    # These quantiles of a normal curve are about four deviations apart, so this allows it double.
    return bool(reach / _OUTLYING > deviation > (high - low) / 2 > 0)


def expected_unseen(old: Profile) -> float:
    """Good and Turing: a second sample meets new values as often as the first met singletons."""
    counts, rows = old.vocabulary.counts["count"], float(old.tally.count)
    return (int((counts < 1.5).sum()) + rows - float(counts.sum())) / rows if rows else 1.0


def is_closed(old: Profile, *, is_encoded: bool) -> bool:
    """Return whether the fit seems to have met every category. Numbers that are scaled are none."""
    values = old.vocabulary.counts["value"]
    are_categories = is_encoded or not values.dtype.is_numeric()
    is_few = len(values) <= _CLOSED_CATEGORIES
    return are_categories and is_few and expected_unseen(old) <= _CLOSED_SHARE


def shared_type(column: str, old: pl.Series, new: pl.Series) -> pl.DataType:
    try:
        return common_key_type(old.dtype, new.dtype)
    except DataError as error:
        raise DataError(f"Column {column!r} has changed type. {error}") from error


def _lenient(statistic: Statistic, fitted: Any) -> list[Statistic]:
    """Return the statistic without its limits, since many new categories are a finding here."""
    columns = statistic.columns
    if isinstance(statistic, VocabularyOf):
        return [VocabularyOf(columns, capacity=2 * len(fitted.counts) + _SPARE_CAPACITY)]
    if isinstance(statistic, ExtremaOf):  # The share outside the fitted range is read off a digest.
        return [statistic, MomentsOf(columns), DigestOf(columns, limit=DEFAULT_LIMIT // 4)]
    return [statistic]


def compare(old: Profile, new: Profile, *, is_encoded: bool) -> list[Measure]:
    measures = [_missing(old, new)]
    if old.tally.count and new.tally.count:
        noise = CHANCE * math.sqrt(1 / old.tally.count + 1 / new.tally.count)
        with np.errstate(all="ignore"):
            measures += _of_numbers(old, new, noise) if old.extrema else []
        if digest := old.first(DigestOf):
            measures += _of_digests(old.answers[digest], new.answers[digest], noise)
        measures += _of_categories(old, new, noise, is_encoded) if old.vocabulary else []
        if statistic := old.first(DateFormatsOf):
            measures += _of_dates(old.answers[statistic], new.answers[statistic])
    return measures


def _missing(old: Profile, new: Profile) -> Measure:
    totals = [float(profile.tally.total) or 1 for profile in (old, new)]
    before, now = (
        1 - profile.tally.count / total for profile, total in zip((old, new), totals, strict=True)
    )
    return change_of_share("missing_change", "missing or infinite", before, now, totals)


def change_of_share(
    name: str, what: str, before: float, now: float, totals: Sequence[float]
) -> Measure:
    """Compare the shares of the fitted and the new rows, of which there are `totals`."""
    chance = CHANCE * math.sqrt(max(before * (1 - before), 0) * (1 / totals[0] + 1 / totals[1]))
    chance = chance or min(CHANCE * (1 / totals[0] + 1 / totals[1]), _MOST_CHANCE)
    phrase = f"{what} went from {before:.1%} to {now:.1%}"
    return Measure(name, now - before, abs(now - before), chance, phrase, not before)


def _of_numbers(old: Profile, new: Profile, noise: float) -> Iterator[Measure]:
    (old_mean, before), (new_mean, now) = _mean_and_deviation(old), _mean_and_deviation(new)
    gap = new_mean - old_mean
    if old.extrema.min == old.extrema.max:
        same = new.extrema.min == new.extrema.max == old.extrema.min
        shift, size = (0.0, 0.0) if same else (math.copysign(math.inf, gap), 1.0)
        yield Measure("mean_shift", shift, size, 0.0, "no longer the constant that was fitted")
        return
    shift, ratio = float(gap / before), float(now / before)
    phrase = f"the mean moved by {shift:+.2g} deviations"
    yield Measure(
        "mean_shift",
        shift,
        KS_OF_A_DEVIATION * abs(shift),
        KS_OF_A_DEVIATION * noise * max(ratio, 1),
        phrase,
    )

    # A deviation is only as steady as the tails are light: one extreme value, seen or not, can
    # make most of it. So it is judged without that value, on whichever side has the larger one.
    wide, narrow = (new, old) if ratio > 1 else (old, new)
    mean = new_mean if ratio > 1 else old_mean
    reach = max(wide.extrema.max - mean, mean - wide.extrema.min) / max(before, now)
    extreme_share = min(reach**2 / wide.tally.count, 1)
    change = min(abs(np.log(ratio)), math.log(narrow.tally.count))  # A few values can all be 0.
    chance = noise * max(1, reach / 4) + CHANCE * extreme_share
    phrase = f"the spread is {ratio:.3g} times what it was"
    yield Measure("spread_ratio", ratio, change / 4, chance / 4, phrase)

    if new.digest is not None:
        below = new.digest.cdf(np.nextafter(old.extrema.min, -np.inf))
        outside = float(below + 1 - new.digest.cdf(old.extrema.max))
        chance = 2 * CHANCE / (old.tally.count + 1) + 1 / new.tally.count
        phrase = f"{outside:.1%} lies outside the fitted range"
        yield Measure("outside_range", outside, outside, chance, phrase)
        if old.extrema.min >= 0 > new.extrema.min:
            share = float(new.digest.cdf(np.nextafter(0, -1)))
            chance += (CHANCE - 1) / new.tally.count
            phrase = f"{share:.1%} is negative, and nothing was in the fit"
            yield Measure("negative", share, share, chance, phrase, is_unheard_of=True)


def _mean_and_deviation(profile: Profile) -> tuple[np.float64, np.float64]:
    if profile.moments is not None:
        return profile.moments.mean, profile.moments.std()
    centroids, unit = profile.digest.centroids, profile.extrema.max_abs or 1
    mean = np.average(centroids.means / unit, weights=centroids.weights)
    variance = np.average((centroids.means / unit - mean) ** 2, weights=centroids.weights)
    return mean * unit, np.sqrt(variance) * unit


def _of_dates(old: DateFormats, new: DateFormats) -> Iterator[Measure]:
    """Flag a column with even one unreadable date, since that would stop a transform."""
    if old.formats and old.examples and old.formats[0] not in new.formats:
        yield Measure("format", 1, math.inf, 0, "not all are dates in the fitted format")


def _of_digests(old: TDigest, new: TDigest, noise: float) -> Iterator[Measure]:
    points = np.concatenate([old.centroids.means, new.centroids.means])
    distance = float(abs(old.cdf(points) - new.cdf(points)).max())
    phrase = f"the distributions are {distance:.2f} apart (Kolmogorov-Smirnov)"
    yield Measure("ks_distance", distance, distance, noise / 2, phrase)


def _of_categories(
    before: Profile, now: Profile, noise: float, is_encoded: bool
) -> Iterator[Measure]:
    old, new = before.vocabulary, now.vocabulary
    dtype = shared_type(before.name, old.counts["value"], new.counts["value"])
    counts = (
        old.counts.cast({"value": dtype})
        .join(new.counts.cast({"value": dtype}), on="value", how="left", suffix="_now")
        .fill_null(0)
    )
    old_rows, new_rows = float(before.tally.count), float(now.tally.count)
    unseen = 1 - float(counts["count_now"].sum()) / new_rows
    expected, closed = expected_unseen(before), is_closed(before, is_encoded=is_encoded)
    chance = noise * math.sqrt(max(expected, 1 / old_rows))
    chance = max(chance, min(CHANCE / new_rows, _MOST_CHANCE)) if closed else chance
    phrase = f"{unseen:.1%} are categories that the fit never saw"
    yield Measure("unseen_share", unseen, unseen - expected, chance, phrase, closed)

    top = counts.sort(["count", "value"], descending=True).head(_COMPARED_CATEGORIES)
    changes = (top["count_now"] / new_rows - top["count"] / old_rows).to_numpy()
    moved = float(abs(changes).sum() + abs(changes.sum())) / 2
    chance = noise * (0.5 + math.sqrt(len(top)) / 10)
    yield Measure(
        "category_shift", moved, moved, chance, f"{moved:.1%} of the rows moved between categories"
    )
