"""The statistics that a step can ask for. Equal ones are computed once, in a shared pass.

Each statistic lives beside its accumulator, in a module of this package. With `by`, `axis` or
`per_element`, each number of the accumulator becomes an array with an entry for each group.

With `axis`, the keys are the columns of `by` and then `element`, which is the row-major number of
a position among the kept axes.
"""

from collections.abc import Iterable

from streamscale.base.columns import element_type, holds_numbers
from streamscale.graph.graph import Column, Named, columns_of
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.moments import ExtremaOf, MomentsOf, TallyOf
from streamscale.stats.quantiles import QuantilesOf, Ranked
from streamscale.stats.statistic import Axes, ByKey, Question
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


def counts(
    x: Column | str, *, by: Named | None = None, per_element: bool = False, axis: Axes = ()
) -> TallyOf:
    """Ask for `count`, `missing`, `infinite` and their `total`.

    Args:
        x: A column of the step, or the name of a column of the data.
        by: The columns to group by.
        per_element: Whether each position of a list is a group.
        axis: The axes of an array, in order and from 1, whose positions are groups.

    >>> counts("price", by="shop").by[0].name
    'shop'
    """
    [column] = columns_of(x)
    is_numeric = holds_numbers(element_type(column.dtype))
    return TallyOf((column,), columns_of(by or ()), per_element, axis, is_numeric)


def moments(
    x: Column | str, *, by: Named | None = None, per_element: bool = False, axis: Axes = ()
) -> MomentsOf:
    """Ask for `count`, `mean`, `std(ddof)` and `variance(ddof)` of the finite values.

    Args:
        x: A column of the step, or the name of a column of the data.
        by: The columns to group by.
        per_element: Whether each position of a list is a group.
        axis: The axes of an array, in order and from 1, whose positions are groups.

    >>> moments("price") == moments("price")
    True
    """
    return MomentsOf(columns_of(x), columns_of(by or ()), per_element, axis)


def extrema(
    x: Column | str, *, by: Named | None = None, per_element: bool = False, axis: Axes = ()
) -> ExtremaOf:
    """Ask for `min`, `max` and `max_abs` of the finite values.

    Args:
        x: A column of the step, or the name of a column of the data.
        by: The columns to group by.
        per_element: Whether each position of a list is a group.
        axis: The axes of an array, in order and from 1, whose positions are groups.

    >>> extrema("price") == extrema("price", by="shop")
    False
    """
    return ExtremaOf(columns_of(x), columns_of(by or ()), per_element, axis)


def digest(
    x: Column | str, *, by: Named | None = None, per_element: bool = False, axis: Axes = ()
) -> DigestOf:
    """Ask for a `TDigest` of the finite values, which `exact=True` does not refine.

    Args:
        x: A column of the step, or the name of a column of the data.
        by: The columns to group by.
        per_element: Whether each position of a list is a group.
        axis: The axes of an array, in order and from 1, whose positions are groups.

    >>> digest("price").accumulator.__name__
    'TDigest'
    """
    return DigestOf(columns_of(x), columns_of(by or ()), per_element, axis)


def quantiles(
    x: Column | str,
    levels: Iterable[float],
    *,
    by: Named | None = None,
    per_element: bool = False,
    axis: Axes = (),
) -> QuantilesOf:
    """Ask for the `values` at some levels, and bounds on their `rank_errors`.

    Args:
        x: A column of the step, or the name of a column of the data.
        levels: Numbers from 0 to 1.
        by: The columns to group by.
        per_element: Whether each position of a list is a group.
        axis: The axes of an array, in order and from 1, whose positions are groups.

    >>> quantiles("price", [0.25, 0.75]).levels
    (0.25, 0.75)
    """
    return QuantilesOf(
        digest(x, by=by, per_element=per_element, axis=axis), tuple(map(float, levels))
    )


def vocabulary(x: Column | str) -> VocabularyOf:
    """Ask for `counts`, a frame of each `value` and its `count`, and for the number `missing`.

    Args:
        x: A column of the step, or the name of a column of the data.

    >>> vocabulary("shop").capacity
    10000000
    """
    [column] = columns_of(x)
    refusal = f"Column {column.name!r} has more than {MOST_CATEGORIES:,} distinct values to count."
    return VocabularyOf((column,), capacity=MOST_CATEGORIES, refusal=refusal)


def comoments(xs: Named) -> ComomentsOf:
    """Ask for `count`, `mean` and `covariance(ddof)` of the rows that are finite throughout.

    Args:
        xs: Columns of the step, or names of columns of the data.

    >>> len(comoments(["price", "size"]).columns)
    2
    """
    return ComomentsOf(columns_of(xs))
