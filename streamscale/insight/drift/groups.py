"""What a fit knows of each group of a column, in the same form as a census of new rows gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.accumulators import Extrema, Moments, TDigest
from streamscale.accumulators.keys import factorize
from streamscale.accumulators.order_statistics import OrderStatistics
from streamscale.accumulators.sample import WeightedSample
from streamscale.accumulators.slots import Slots
from streamscale.accumulators.weighted_order import WeightedOrder
from streamscale.core.key_index import RowIndex
from streamscale.core.segments import Array, owners
from streamscale.fitting.fitted import Fit
from streamscale.insight.drift.census import Census, CensusOf
from streamscale.stats.base import Statistic, bare
from streamscale.stats.kinds import DigestOf, ExtremaOf, MomentsOf, TallyOf

_DECILES = np.arange(1, 10) / 10
_COMMON_CATEGORIES = 8


class Summaries(NamedTuple):
    """An entry for each group. `rows` is how many independent rows its values are worth.

    `shares` has a row for each mark. What is not known is NaN, which no test takes for a change.
    """

    rows: Array
    present: Array
    shares: Array
    mean: Array
    deviation: Array
    low: Array
    high: Array

    @property
    def values(self) -> Array:
        return np.asarray(np.nan_to_num(self.rows * self.present))

    def only(self, chosen: Array) -> Self:
        return type(self)(*(part[..., chosen] for part in self))


@dataclass(frozen=True, eq=False)
class Grouping:
    """One column by one set of keys.

    The first two marks of numbers are the ends of the range, and any others are deciles. The first
    mark of categories is the group's commonest, and the others are the commonest overall.
    """

    question: CensusOf
    fitted: Summaries
    is_small: Array  # Such groups get the overall parameters.
    is_weighted: bool

    @property
    def name(self) -> str:
        return self.question.columns[0].name

    @property
    def keys(self) -> pl.DataFrame:
        return self.question.keys

    @np.errstate(all="ignore")
    def beside(self, census: Census) -> tuple[Summaries, Summaries]:
        """The fitted groups and the new. Uneven weights and long lists make a value worth less."""
        count, moments, ends = census.moments.count, census.moments, census.extrema
        lump = census.squared_mass / census.mass
        new = Summaries(
            np.nan_to_num(census.mass / lump),
            count / census.mass,
            census.marked / count,
            *(moments.mean, moments.deviation, ends.min, ends.max),
        )
        # The fit kept no squares of weights, so its rows are taken to be as uneven as the new.
        usual = census.squared_mass.sum() / census.mass.sum()
        lumps = np.fmax(lump, usual)[:-1] / (census.rows.sum() / census.read.sum())
        rows = self.fitted.rows / np.fmax(lumps, 1)
        if self.is_weighted:  # Or one heavy row would pass for many.
            likely = self.fitted.rows.sum() * new.rows[:-1] / census.read.sum()
            rows = np.where(likely > 0, np.minimum(rows, likely), rows)
        return self.fitted._replace(rows=rows), new.only(np.arange(len(self.keys)))


def grouped_by(fit: Fit) -> dict[tuple[str, tuple[str, ...]], int]:
    """Each column and set of keys that has parameters by group, with its `min_group_size`."""
    sizes = {use.key: use.step.options.get("min_group_size", 1) for use in fit.uses}
    return {
        (node.inputs[0].name, tuple(key.name for key in node.keys)): sizes[node.use]
        for node in fit.graph.nodes
        if node.keys
    }


@np.errstate(all="ignore")
def groupings(fit: Fit) -> list[Grouping]:
    """Those of which the fit kept summaries. Of several, the most telling."""
    tallies: dict[tuple[str, tuple[str, ...]], list[Statistic]] = {}
    for statistic in fit.gathered:
        if isinstance(statistic, TallyOf):
            names = statistic.columns[0].name, tuple(key.name for key in statistic.by)
            tallies.setdefault(names, []).append(statistic)
    unit = 1.0 if fit.weights is None else fit.weights.mean
    in_rows = 1.0 if fit.weights is None else fit.weights.unit / unit
    found = []
    for (name, by), smallest in grouped_by(fit).items():
        if (name, by) not in tallies:
            continue
        tallied = max(tallies[name, by], key=lambda s: list(map(bool, _kept(fit, s))))
        by_group: Any = fit.gathered[tallied]
        (keys, tally), (digest, moments, ends) = by_group, _kept(fit, tallied)
        unknown, categories = np.full(len(keys), np.nan), None
        numbers: tuple[Array, ...] = (unknown,) * 4
        if digest or ends:
            marks, shares, numbers = _of_numbers(digest, moments, ends, unknown)
        elif pairs := tallies.get((name, (*by, name))):
            categories, marks, shares = _of_categories(keys, *fit.gathered[pairs[0]])  # type: ignore[misc]
        else:
            continue
        question = CensusOf(
            tallied.columns, tallied.by, keys=keys, marks=marks, categories=categories, unit=unit
        )
        fitted = Summaries(tally.total * in_rows, tally.count / tally.total, shares, *numbers)
        found.append(Grouping(question, fitted, tally.count < smallest, fit.weights is not None))
    return found


def _kept(fit: Fit, tallied: Statistic) -> list[Any]:
    kinds = (DigestOf, MomentsOf, ExtremaOf)
    return [bare(fit.gathered.get(kind(*tallied.feed))) for kind in kinds]


def _of_numbers(
    digest: TDigest | None, moments: Any, ends: Any, unknown: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    """The marks, the shares at or below them, and the mean, deviation and range."""
    deciles = shares = np.empty((0, len(unknown)))
    if digest is not None:
        parts, deciles = digest.centroids, digest.quantile(_DECILES).T
        order = OrderStatistics(parts) if parts.are_whole else WeightedOrder(parts).order
        shares = order.shares_up_to(deciles.T).T
        slots = Slots(owners(parts.offsets), parts.slots)
        points = WeightedSample(pl.Series(parts.means), slots, parts.weights.astype(np.float64))
        moments = moments or Moments.of_sample(points)
        ends = ends or Extrema(*digest.quantile([0, 1]).T)
    mean, deviation = (moments.mean, moments.deviation) if moments else (unknown, unknown)
    marks = np.vstack([np.nextafter(ends.min, -np.inf), ends.max, deciles])
    shares = np.vstack([np.zeros(len(unknown)), np.ones(len(unknown)), shares])
    return marks, shares, (mean, deviation, ends.min, ends.max)


def _of_categories(
    keys: pl.DataFrame, pairs: pl.DataFrame, tally: Any
) -> tuple[pl.Series, Array, Array]:
    """The categories, the marks, and the shares that equal them."""
    is_present = pairs.to_series(-1).is_not_null()
    pairs, counts = pairs.filter(is_present), tally.count[is_present.to_numpy()]
    groups = Slots(RowIndex(keys).find(pairs.get_columns()[:-1]), len(keys))
    categories, codes = factorize(pairs[:, -1:])
    own, ascending = np.full(len(keys), np.nan), np.argsort(counts, kind="stable")
    own[groups.index[ascending]] = codes.index[ascending]  # The last to be put there stays.
    common = np.argsort(-codes.total(counts), kind="stable")[:_COMMON_CATEGORIES]
    marks = np.vstack([own, np.repeat(common[:, None], len(keys), axis=1)])
    met = [groups.total(counts * (codes.index == mark[groups.index])) for mark in marks]
    return categories.to_series().alias("value"), marks, np.array(met) / groups.total(counts)
