"""Does new data look like what was fitted? Judged by the size of each change, not by p-values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from streamscale.accumulators import TDigest
from streamscale.accumulators.tdigest import DEFAULT_LIMIT
from streamscale.accumulators.weights import Weights
from streamscale.core.columns import common_key_type
from streamscale.core.errors import DataError, UsageError
from streamscale.fitting.fitted import Fit
from streamscale.fitting.growing import gather_again
from streamscale.fitting.passes import Answers
from streamscale.fitting.weighing import recounted
from streamscale.insight.profiles import Profile, profiles
from streamscale.reading import Reading
from streamscale.stats.base import Statistic, largest
from streamscale.stats.kinds import DigestOf, ExtremaOf, MomentsOf, VocabularyOf

_MEASURES = (
    "missing_change",
    "mean_shift",
    "spread_ratio",
    "outside_range",
    "unseen_share",
    "category_shift",
    "ks_distance",
)
_SCHEMA = pl.Schema(
    {
        "column": pl.String,
        "drifted": pl.Boolean,
        "reason": pl.String,
        **dict.fromkeys(_MEASURES, pl.Float64),
    }
)
_SPARE_CAPACITY = 100_000
_COMPARED_CATEGORIES = 20
_CHANCE = 4  # Standard errors. In a small sample a large effect may still be chance.


@dataclass(frozen=True)
class _Measure:
    """`size` is on the scale of a share, to be compared with the threshold and with `chance`."""

    name: str
    value: float
    size: float
    chance: float
    phrase: str


def measure(fit: Fit, reading: Reading, threshold: float) -> pl.DataFrame:
    if threshold <= 0:
        raise UsageError(f"threshold must be above 0, not {threshold}.")
    if fit.weight in reading.source.schema:
        reading = replace(reading, weight=fit.weight)
    fitted = _profiles(fit.gathered, fit.weights)
    old = [fitted[name] for name in fit.taken if name in fitted]
    asked = [s for profile in old for pair in profile.answers.items() for s in _lenient(*pair)]
    gathered = gather_again(fit, reading, largest(asked), "Comparing")
    if not gathered.rows:
        raise DataError("The source has no rows, so there is nothing to compare.")
    new = _profiles(gathered.answers, gathered.weights)
    return pl.DataFrame([_row(profile, new[profile.name], threshold) for profile in old], _SCHEMA)


def _profiles(answers: Answers, weights: Weights | None) -> dict[str, Profile]:
    """Chance depends on how many rows were read, however much they weigh."""
    return profiles(answers if weights is None else recounted(answers, weights.recount_evenly()))


def _lenient(statistic: Statistic, fitted: Any) -> list[Statistic]:
    """A flood of new categories is a finding here, not a reason to refuse."""
    columns = statistic.columns
    if isinstance(statistic, VocabularyOf):
        return [VocabularyOf(columns, capacity=2 * len(fitted.counts) + _SPARE_CAPACITY)]
    if isinstance(statistic, ExtremaOf):  # The share outside the fitted range is read off a digest.
        return [statistic, MomentsOf(columns), DigestOf(columns, limit=DEFAULT_LIMIT // 4)]
    return [statistic]


def _row(old: Profile, new: Profile, threshold: float) -> dict[str, Any]:
    measures = [_missing(old, new)]
    if old.tally.count and new.tally.count:
        noise = _CHANCE * math.sqrt(1 / old.tally.count + 1 / new.tally.count)
        with np.errstate(all="ignore"):
            measures += _of_numbers(old, new, noise) if old.extrema else []
        if digest := old.first(DigestOf):
            measures += _of_digests(old.answers[digest], new.answers[digest], noise)
        measures += _of_categories(old, new, noise) if old.vocabulary else []
    notable = [m for m in measures if m.size > max(threshold, m.chance)]
    reason = "; ".join(m.phrase for m in sorted(notable, key=lambda m: -m.size))
    verdict = {"column": old.name, "drifted": bool(notable), "reason": reason or None}
    return verdict | {m.name: m.value for m in measures}


def _missing(old: Profile, new: Profile) -> _Measure:
    totals = [float(profile.tally.total) or 1 for profile in (old, new)]
    before, now = (
        1 - profile.tally.count / total for profile, total in zip((old, new), totals, strict=True)
    )
    chance = _CHANCE * math.sqrt(before * (1 - before) * (1 / totals[0] + 1 / totals[1]))
    phrase = f"missing or infinite went from {before:.1%} to {now:.1%}"
    return _Measure("missing_change", now - before, abs(now - before), chance, phrase)


def _of_numbers(old: Profile, new: Profile, noise: float) -> Iterator[_Measure]:
    (old_mean, before), (new_mean, now) = _mean_and_deviation(old), _mean_and_deviation(new)
    gap = new_mean - old_mean
    if old.extrema.min == old.extrema.max:
        same = new.extrema.min == new.extrema.max == old.extrema.min
        shift, size = (0.0, 0.0) if same else (math.copysign(math.inf, gap), 1.0)
        yield _Measure("mean_shift", shift, size, 0.0, "no longer the constant that was fitted")
        return
    # A normal curve moved by d deviations is 0.4 d away in Kolmogorov-Smirnov distance.
    shift, ratio = float(gap / before), float(now / before)
    phrase = f"the mean moved by {shift:+.2g} deviations"
    yield _Measure("mean_shift", shift, 0.4 * abs(shift), 0.4 * noise * max(ratio, 1), phrase)

    # A deviation is only as steady as the tails are light: one extreme value, seen or not, can
    # make most of it. So it is judged without that value, on whichever side has the larger one.
    wide, narrow = (new, old) if ratio > 1 else (old, new)
    mean = new_mean if ratio > 1 else old_mean
    reach = max(wide.extrema.max - mean, mean - wide.extrema.min) / max(before, now)
    extreme_share = min(reach**2 / wide.tally.count, 1)
    change = min(abs(np.log(ratio)), math.log(narrow.tally.count))  # A few values can all be 0.
    chance = noise * max(1, reach / 4) + _CHANCE * extreme_share
    phrase = f"the spread is {ratio:.3g} times what it was"
    yield _Measure("spread_ratio", ratio, change / 4, chance / 4, phrase)

    if new.digest is not None:
        below = new.digest.cdf(np.nextafter(old.extrema.min, -np.inf))
        outside = float(below + 1 - new.digest.cdf(old.extrema.max))
        chance = 2 * _CHANCE / (old.tally.count + 1) + 1 / new.tally.count
        phrase = f"{outside:.1%} lies outside the fitted range"
        yield _Measure("outside_range", outside, outside, chance, phrase)


def _mean_and_deviation(profile: Profile) -> tuple[np.float64, np.float64]:
    if profile.moments is not None:
        return profile.moments.mean, profile.moments.std()
    centroids, unit = profile.digest.centroids, profile.extrema.max_abs or 1
    mean = np.average(centroids.means / unit, weights=centroids.weights)
    variance = np.average((centroids.means / unit - mean) ** 2, weights=centroids.weights)
    return mean * unit, np.sqrt(variance) * unit


def _of_digests(old: TDigest, new: TDigest, noise: float) -> Iterator[_Measure]:
    points = np.concatenate([old.centroids.means, new.centroids.means])
    distance = float(abs(old.cdf(points) - new.cdf(points)).max())
    phrase = f"the distributions are {distance:.2f} apart (Kolmogorov-Smirnov)"
    yield _Measure("ks_distance", distance, distance, noise / 2, phrase)


def _of_categories(before: Profile, now: Profile, noise: float) -> Iterator[_Measure]:
    column, old, new = before.name, before.vocabulary, now.vocabulary
    try:
        dtype = common_key_type(old.counts["value"].dtype, new.counts["value"].dtype)
    except DataError as error:
        raise DataError(f"Column {column!r} has changed type. {error}") from error
    counts = (
        old.counts.cast({"value": dtype})
        .join(new.counts.cast({"value": dtype}), on="value", how="left", suffix="_now")
        .fill_null(0)
    )
    old_rows, new_rows = float(before.tally.count), float(now.tally.count)
    unseen = 1 - float(counts["count_now"].sum()) / new_rows
    # Good and Turing: a second sample meets new values about as often as the first met singletons.
    singletons = int((counts["count"] < 1.5).sum())
    expected = (singletons + old_rows - float(counts["count"].sum())) / old_rows
    chance = noise * math.sqrt(max(expected, 1 / old_rows))
    phrase = f"{unseen:.1%} are categories that the fit never saw"
    yield _Measure("unseen_share", unseen, unseen - expected, chance, phrase)

    top = counts.sort(["count", "value"], descending=True).head(_COMPARED_CATEGORIES)
    changes = (top["count_now"] / new_rows - top["count"] / old_rows).to_numpy()
    moved = float(abs(changes).sum() + abs(changes.sum())) / 2
    chance = noise * (0.5 + math.sqrt(len(top)) / 10)
    yield _Measure(
        "category_shift", moved, moved, chance, f"{moved:.1%} of the rows moved between categories"
    )
