"""Picking a step for each column from its statistics. No rule depends on the column's unit."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.core.columns import is_sequence, is_text
from streamscale.operations import Column
from streamscale.stats.kinds import TallyOf, VocabularyOf
from streamscale.steps.base import EachColumn, Step
from streamscale.steps.encode import OneHot
from streamscale.steps.outcome import Block, Found, Outcome, Outputs
from streamscale.steps.scale import MaxAbs, Robust, Scale, Standard
from streamscale.steps.selection import Columns

_MOST_CATEGORIES = 100
_TRACKED = 20_000
_FEW_LEVELS = 12
_NORMAL_IQR = 1.349
_ID_WORDS = {"id", "ids", "key", "code", "zip", "zipcode", "postcode", "uuid", "guid", "uid"}
# Run-together names such as `userid` and `orderkey`, but not `paid`, `humid` or `turkey`.
_ID_SUFFIX = re.compile(
    r"(?<!mon)(?<!tur)(?<!hoc)(?<!whis)(?<!don)(?<!joc)key$|code$"
    r"|(user|item|movie|product|order|customer|session|row|store|account|client|device|location|vendor)id$"
)
_DATE = r"""(?x) ^(
    \d{4} [-/.] \d{1,2} [-/.] \d{1,2}                 # 2024-01-31
    | \d{1,2} [-/.] \d{1,2} [-/.] (\d{4} | \d{2}$)    # 31.01.2024, 1/31/24
    | \d{4} - \d{2}$                                  # 2024-01
    | \d{1,2} : \d{2}                                 # 17:30
    | \d{1,2} [-\s] [A-Za-z]{3,9} [-\s,]+ \d{2,4}     # 31 Jan 2024
    | [A-Za-z]{3,9} \s \d{1,2} ,? \s \d{4}            # January 31, 2024
)"""


class Leave(EachColumn):
    """`Auto`'s choice for a column that is best left alone."""

    name = "leave"

    def __init__(self, *columns: Columns) -> None:
        super().__init__(*columns)

    def outputs(self, x: Column) -> Outputs:
        return [x]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([])


class Auto(EachColumn):
    """Pick a step for each column that no other step names. `params.note` says why."""

    name = "auto"
    chooses = True

    def __init__(self, *columns: Columns) -> None:
        super().__init__(*columns)

    def accepts(self, dtype: pl.DataType) -> bool:
        return True

    def suits(self, dtype: pl.DataType) -> bool:
        return True

    def outputs(self, x: Column) -> Outputs:
        if _evident_reason(x.name, x.dtype):
            return [x]
        if is_text(x.dtype):
            return [x, Block(f"{x.name}_", pl.UInt8(), "indicator")]
        return [Column(x.name)]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        """All that any of its choices will ask for, so that the choice costs no pass."""
        if _evident_reason(x.name, x.dtype):
            return []
        if is_text(x.dtype):
            return [TallyOf((x,)), VocabularyOf((x,), capacity=_TRACKED, glance=True)]
        return [stats.counts(x), stats.extrema(x), stats.moments(x), stats.digest(x)]

    def pick(self, x: Column, found: Found) -> tuple[Step, str]:
        if reason := _evident_reason(x.name, x.dtype):
            return Leave(), reason
        tally, *others = found
        if not tally.count:
            return Leave(), "no values"
        if is_text(x.dtype):
            return _for_text(tally.count, *others)
        return _for_numbers(x.name, *others)


def _evident_reason(column: str, dtype: pl.DataType) -> str | None:
    """Why to leave a column alone, if that is clear without reading it."""
    if dtype.is_temporal():
        return "dates or times"
    if dtype == pl.Boolean:
        return "a flag"
    if dtype == pl.Null:
        return "no values"
    if is_sequence(dtype):
        return "lists; name the column in a step to scale its elements"
    if not (dtype.is_numeric() or is_text(dtype)):
        return "neither numbers nor text"
    if dtype.is_integer() and _is_named_like_id(column):
        return "whole numbers named like an id"
    return None


def _is_named_like_id(column: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column)]
    return bool(_ID_WORDS.intersection(words) or (words and _ID_SUFFIX.search(words[-1])))


def _for_text(count: int, vocabulary: Vocabulary) -> tuple[Step, str]:
    top, distinct = vocabulary.most_frequent(_MOST_CATEGORIES), len(vocabulary.counts)
    if len(top) and top["value"].str.contains(_DATE).sum() >= 0.9 * len(top):
        return Leave(), "text that looks like dates or times"
    if distinct > 20 and distinct > count / 2:
        return Leave(), "ids or free text: most values are distinct"
    coverage = float(top["count"].sum()) / count
    if coverage < 0.9:
        share = "under 90%" if vocabulary.error else f"{np.floor(coverage * 100):.0f}%"
        reason = f"too many values: the top {_MOST_CATEGORIES} cover {share} of rows; try Ordinal"
        return Leave(), reason
    return OneHot(max_categories=_MOST_CATEGORIES), "text with few values"


@np.errstate(all="ignore")
def _for_numbers(
    column: str, extrema: Extrema, moments: Moments, digest: TDigest
) -> tuple[Step, str]:
    centroids, low, high = digest.centroids, extrema.min, extrema.max
    ends = np.concatenate([centroids.lows, centroids.highs])
    is_whole, levels = bool((ends == np.round(ends)).all()), len(centroids.means)
    if is_whole and low >= 0 and high <= 1:
        return Leave(), "a flag: only 0 and 1"
    if is_whole and _is_named_like_id(column):
        return Leave(), "whole numbers named like an id"
    if is_whole and _counts_rows(moments.count, extrema, digest):
        return Leave(), "whole numbers that count the rows"
    if low == high:
        return Standard(), "constant, so it becomes 0"

    may_be_codes = is_whole and levels <= _FEW_LEVELS
    hint = f"; only {levels} values, so use OneHot if they are codes" if may_be_codes else ""
    zeros = centroids.weights[centroids.means == 0].sum() / moments.count
    if zeros >= 0.5:
        reach = extrema.max_abs / digest.magnitudes().quantile(0.5)
        if reach > 10:
            reason = f"{zeros:.0%} zeros, with outliers {reach:,.0f} times the usual size{hint}"
            return Scale(scale="nonzero_median"), reason
        return MaxAbs(), f"{zeros:.0%} zeros, which stay zero{hint}"

    mean, deviation = moments.mean, moments.std()
    largest = max(high - mean, mean - low) / deviation
    iqr = np.ptp(digest.quantile([0.25, 0.75]))
    if iqr > 0 and (largest > 20 or (largest > 5 and deviation > 1.5 * iqr / _NORMAL_IQR)):
        return Robust(), f"outliers, up to {largest:,.0f} deviations from the mean{hint}"
    if largest > 20:
        return Standard(), f"outliers, but no interquartile range to scale by{hint}"
    return Standard(), f"no strong outliers{hint}"


def _counts_rows(count: int, extrema: Extrema, digest: TDigest) -> bool:
    """Whether the values look consecutive, each once, perhaps with a split held out."""
    centroids, span = digest.centroids, extrema.max - extrema.min + 1
    never_repeat = (centroids.weights <= centroids.highs - centroids.lows + 1).all()
    slack = 2 if count >= 200 else 1
    return bool(count >= 10 and never_repeat and count <= span <= slack * count)
