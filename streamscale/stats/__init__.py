"""What a step can ask about its columns. Equal questions are answered once, in a shared pass.

`by` names columns of the data to group by, and `per_element` keeps a list's positions apart. With
either, the answer is a `ByKey`: a table of keys, and the usual answer with one entry for each.
"""

from collections.abc import Iterable

from streamscale.base.columns import element_type, holds_numbers
from streamscale.graph.graph import Column, Named, columns_of
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.moments import ExtremaOf, MomentsOf, TallyOf
from streamscale.stats.quantiles import QuantilesOf, Ranked
from streamscale.stats.statistic import ByKey, Question
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import MOST_CATEGORIES, VocabularyOf

__all__ = [
    "ByKey",
    "Question",
    "Ranked",
    "comoments",
    "counts",
    "digest",
    "extrema",
    "moments",
    "quantiles",
    "vocabulary",
]


def counts(x: Column | str, *, by: Named | None = None, per_element: bool = False) -> TallyOf:
    """Gives `count`, `missing`, `infinite` and their `total`."""
    [column] = columns_of(x)
    is_numeric = holds_numbers(element_type(column.dtype))
    return TallyOf((column,), columns_of(by or ()), per_element, is_numeric)


def moments(x: Column | str, *, by: Named | None = None, per_element: bool = False) -> MomentsOf:
    """Gives `count`, `mean`, `std(ddof)` and `variance(ddof)` of the finite values."""
    return MomentsOf(columns_of(x), columns_of(by or ()), per_element)


def extrema(x: Column | str, *, by: Named | None = None, per_element: bool = False) -> ExtremaOf:
    """Gives `min`, `max` and `max_abs` of the finite values."""
    return ExtremaOf(columns_of(x), columns_of(by or ()), per_element)


def digest(x: Column | str, *, by: Named | None = None, per_element: bool = False) -> DigestOf:
    """Gives a `TDigest`, which `exact=True` does not refine."""
    return DigestOf(columns_of(x), columns_of(by or ()), per_element)


def quantiles(
    x: Column | str,
    levels: Iterable[float],
    *,
    by: Named | None = None,
    per_element: bool = False,
) -> QuantilesOf:
    """Gives `values`, one for each level from 0 to 1, and their `rank_errors`."""
    return QuantilesOf(digest(x, by=by, per_element=per_element), tuple(map(float, levels)))


def vocabulary(x: Column | str) -> VocabularyOf:
    """Gives `counts`, a frame of each `value` and its `count`, and `missing`."""
    [column] = columns_of(x)
    refusal = f"Column {column.name!r} has more than {MOST_CATEGORIES:,} distinct values to count."
    return VocabularyOf((column,), capacity=MOST_CATEGORIES, refusal=refusal)


def comoments(xs: Named) -> ComomentsOf:
    """Gives `count`, `mean` and `covariance(ddof)` of the rows that are finite throughout."""
    return ComomentsOf(columns_of(xs))
