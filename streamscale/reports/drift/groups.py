"""Summaries of each group, from the fit and from new data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, owners
from streamscale.base.columns import is_blank
from streamscale.base.keys import KeyIndex, RowIndex, Slots, factorize
from streamscale.fitting.fitted import Fit
from streamscale.graph.time import OfPast
from streamscale.reports.drift.columns import shared_type
from streamscale.stats.batch import BatchValues, SlottedSample, WeightedSample
from streamscale.stats.moments import Extrema, ExtremaOf, Moments, MomentsOf, TallyOf
from streamscale.stats.order import OrderStatistics, WeightedOrder
from streamscale.stats.statistic import Statistic, bare
from streamscale.stats.tdigest import DigestOf, TDigest
from streamscale.stats.weights import Recount

_DECILES = np.arange(1, 10) / 10
_COMMON_CATEGORIES = 8


class Census(NamedTuple):
    """What new data holds in each fitted group. The last slot is for all other groups.

    Counts are sums of weights, except `read`. A row's mass is its weight times the number of its
    values. `marked` has a row for each mark, which is a value that the group's are compared with.
    """

    moments: Moments
    extrema: Extrema
    rows: Array
    read: Array
    mass: Array
    squared_mass: Array
    marked: Array

    def merge(self, *others: Self) -> Self:
        moments, extrema, *counts = zip(*others, strict=True)
        sums = (sum(theirs, ours) for ours, theirs in zip(self[2:], counts, strict=True))
        return type(self)(self.moments.merge(*moments), self.extrema.merge(*extrema), *sums)


@dataclass(frozen=True, kw_only=True)
class CensusOf(Statistic):
    """Counts the values at or below each of their group's `marks`.

    With `categories`, a value is its place among those, and counts only at a mark that it equals.
    Weights are divided by `unit`, so that their squares stay in range.
    """

    keys: pl.DataFrame = field(compare=False)
    marks: Array = field(compare=False)
    categories: pl.Series | None = field(compare=False)
    unit: float = field(compare=False)

    accumulator = Census
    keeps_groups = False

    def answer(self, batch: BatchValues) -> Census:
        return self.of(batch)

    def of(self, batch: BatchValues) -> Census:
        rows = self._slots(batch)
        values = batch.values if self.categories is None else self._codes(batch.values)
        slots = batch.for_each_value(rows)
        sample: SlottedSample | WeightedSample
        if batch.weights is None or batch.row_weights is None:
            sample, row_weights = SlottedSample(values, slots), np.ones(len(rows.index))
        else:
            sample = WeightedSample(values, slots, batch.weights / self.unit)
            row_weights = batch.row_weights / self.unit
        mass = row_weights if batch.elements is None else row_weights * batch.elements.lengths
        return Census(
            Moments.of_sample(sample),
            Extrema.of_sample(sample),
            rows.total(row_weights),
            rows.sizes,
            rows.total(mass),
            rows.total(mass**2),
            self._marked(sample),
        )

    def recounted(self, value: Census, recount: Recount) -> Census:
        return value

    def _marked(self, sample: SlottedSample | WeightedSample) -> Array:
        slots, meets = sample.slots, np.less_equal if self.categories is None else np.equal
        assert slots is not None
        weights = sample.weights if isinstance(sample, WeightedSample) else 1.0
        met = (meets(sample.values, marks.take(slots.index, mode="clip")) for marks in self.marks)
        return np.reshape([slots.total(is_met * weights) for is_met in met], (-1, slots.size))

    def _slots(self, batch: BatchValues) -> Slots:
        keys = [
            _comparable(batch.batch[key].alias(key.name), self.keys[key.name]) for key in self.by
        ]
        index = self._groups.find(keys)
        return Slots(np.where(index < 0, len(self.keys), index), len(self.keys) + 1)

    def _codes(self, values: pl.Series) -> pl.Series:
        codes = self._categories.find(_comparable(values, self._categories.keys))
        is_gap = codes == len(self._categories.keys) - 1
        return pl.Series(np.where(is_gap, np.nan, codes))

    @cached_property
    def _groups(self) -> RowIndex:
        return RowIndex(self.keys)

    @cached_property
    def _categories(self) -> KeyIndex:
        assert self.categories is not None
        return KeyIndex(self.categories.extend_constant(None, 1))


def _comparable(values: pl.Series, fitted: pl.Series) -> pl.Series:
    if is_blank(values):
        return pl.Series(dtype=pl.Null).clear(len(values))
    shared_type(values.name, fitted, values)
    return values


class Summaries(NamedTuple):
    """Comparable figures for each group. `rows` is how many independent rows its values are worth.

    `shares` has a row for each mark. An unknown figure is NaN, which no test takes for a change.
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
    """One column's fitted groups, by one set of keys.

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
        """Return the fitted and the new summaries. Uneven weights make a value worth less."""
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
    """Return the `min_group_size` of each column and set of keys that has parameters by group."""
    sizes = {use.key: use.step.options.get("min_group_size", 1) for use in fit.uses}
    return {
        (node.inputs[0].name, tuple(key.name for key in node.keys)): sizes[node.use]
        for node in fit.graph.nodes
        if node.keys and not isinstance(node.operation, OfPast)
    }


@np.errstate(all="ignore")
def groupings(fit: Fit) -> list[Grouping]:
    """Return the groupings that the fit kept summaries of, each with its most detailed summary."""
    tallies: dict[tuple[str, tuple[str, ...]], list[Statistic]] = {}
    for statistic in fit.gathered:
        if isinstance(statistic, TallyOf) and not statistic.axis:
            names = statistic.columns[0].name, tuple(key.name for key in statistic.by)
            tallies.setdefault(names, []).append(statistic)
    unit = 1.0 if fit.weights is None else fit.weights.mean
    in_rows = 1.0 if fit.weights is None else fit.weights.unit / unit
    found = []
    for (name, by), smallest in grouped_by(fit).items():
        if (name, by) not in tallies:
            continue
        tallied = max(tallies[name, by], key=lambda s: list(map(bool, kept_beside(fit, s))))
        by_group: Any = fit.gathered[tallied]
        (keys, tally), (digest, moments, ends) = by_group, kept_beside(fit, tallied)
        unknown, categories = np.full(len(keys), np.nan), None
        numbers: tuple[Array, ...] = (unknown,) * 4
        if digest or ends:
            marks, shares, numbers = of_numbers(digest, moments, ends, unknown)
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


def kept_beside(fit: Fit, tallied: Statistic) -> list[Any]:
    """Return the digest, the moments and the extrema in a tally's scope, or None for each."""
    kinds = (DigestOf, MomentsOf, ExtremaOf)
    return [bare(fit.gathered.get(kind(*tallied.scope))) for kind in kinds]


def of_numbers(
    digest: TDigest | None, moments: Any, ends: Any, unknown: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    """Return the marks, the shares at or below them, and the mean, deviation and range."""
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
    """Return the categories, the marks, and the shares that equal them."""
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
