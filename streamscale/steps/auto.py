"""Picking a step for each column from its statistics. No rule depends on the column's unit."""

import re

import numpy as np
import polars as pl

from streamscale.core.columns import is_sequence, is_text
from streamscale.steps.base import Counting, Evidence, Needs, Outcome, Statistics, Step
from streamscale.steps.encode import OneHot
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


class Leave(Step):
    """`Auto`'s choice for a column that is best left alone."""

    name = "leave"

    def __init__(self, *columns: Columns) -> None:
        super().__init__(columns)

    def needs(self, column: str, dtype: pl.DataType) -> None:
        return None

    def freeze(self, evidence: Evidence) -> Outcome:
        return Outcome(())


class Auto(Step):
    """Pick a step for each column that no other step names. `params.note` says why."""

    name = "auto"
    chooses = True

    def __init__(self, *columns: Columns) -> None:
        super().__init__(columns)

    def accepts(self, dtype: pl.DataType) -> bool:
        return True

    def suits(self, dtype: pl.DataType) -> bool:
        return True

    def needs(self, column: str, dtype: pl.DataType) -> Needs | None:
        if _evident_reason(column, dtype):
            return None
        if is_text(dtype):
            return Needs(counting=Counting(_TRACKED, glance=True))
        return Needs((0.25, 0.75), moments=True)

    def freeze(self, evidence: Evidence) -> Outcome:
        raise AssertionError("Auto is replaced by its choice before it is fitted")

    def choose(self, evidence: Evidence) -> tuple[Step, str]:
        if reason := _evident_reason(evidence.column, evidence.dtype):
            return Leave(), reason
        if not evidence.overall.count:
            return Leave(), "no values"
        if is_text(evidence.dtype):
            return _for_text(evidence.overall)
        return _for_numbers(evidence.column, evidence.overall)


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


def _for_text(found: Statistics) -> tuple[Step, str]:
    vocabulary = found.vocabulary
    top, distinct = vocabulary.most_frequent(_MOST_CATEGORIES), len(vocabulary.counts)
    if len(top) and top["value"].str.contains(_DATE).sum() >= 0.9 * len(top):
        return Leave(), "text that looks like dates or times"
    if distinct > 20 and distinct > found.count / 2:
        return Leave(), "ids or free text: most values are distinct"
    coverage = top["count"].sum() / found.count
    if coverage < 0.9:
        share = "under 90%" if vocabulary.error else f"{np.floor(coverage * 100):.0f}%"
        reason = f"too many values: the top {_MOST_CATEGORIES} cover {share} of rows; try Ordinal"
        return Leave(), reason
    return OneHot(max_categories=_MOST_CATEGORIES), "text with few values"


@np.errstate(all="ignore")
def _for_numbers(column: str, found: Statistics) -> tuple[Step, str]:
    centroids, low, high = found.digest.centroids, found.extrema.min, found.extrema.max
    ends = np.concatenate([centroids.lows, centroids.highs])
    is_whole, levels = bool((ends == np.round(ends)).all()), len(centroids.means)
    if is_whole and low >= 0 and high <= 1:
        return Leave(), "a flag: only 0 and 1"
    if is_whole and _is_named_like_id(column):
        return Leave(), "whole numbers named like an id"
    if is_whole and _counts_rows(found):
        return Leave(), "whole numbers that count the rows"
    if low == high:
        return Standard(), "constant, so it becomes 0"

    may_be_codes = is_whole and levels <= _FEW_LEVELS
    hint = f"; only {levels} values, so use OneHot if they are codes" if may_be_codes else ""
    zeros = centroids.weights[centroids.means == 0].sum() / found.count
    if zeros >= 0.5:
        reach = found.extrema.max_abs / found.digest.magnitudes().quantile(0.5)
        if reach > 10:
            reason = f"{zeros:.0%} zeros, with outliers {reach:,.0f} times the usual size{hint}"
            return Scale(scale="nonzero_median"), reason
        return MaxAbs(), f"{zeros:.0%} zeros, which stay zero{hint}"

    mean, deviation = found.moments.mean, found.moments.std()
    largest = max(high - mean, mean - low) / deviation
    iqr = np.ptp(found.digest.quantile([0.25, 0.75]))
    if iqr > 0 and (largest > 20 or (largest > 5 and deviation > 1.5 * iqr / _NORMAL_IQR)):
        return Robust(), f"outliers, up to {largest:,.0f} deviations from the mean{hint}"
    if largest > 20:
        return Standard(), f"outliers, but no interquartile range to scale by{hint}"
    return Standard(), f"no strong outliers{hint}"


def _counts_rows(found: Statistics) -> bool:
    """Whether the values look consecutive, each once, perhaps with a split held out."""
    centroids, span = found.digest.centroids, found.extrema.max - found.extrema.min + 1
    never_repeat = (centroids.weights <= centroids.highs - centroids.lows + 1).all()
    slack = 2 if found.count >= 200 else 1
    return bool(found.count >= 10 and never_repeat and found.count <= span <= slack * found.count)
