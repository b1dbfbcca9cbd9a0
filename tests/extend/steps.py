"""Steps as users would write them."""

from typing import NamedTuple

import numpy as np
import polars as pl

from streamscale.extend import (
    Affine,
    AllColumns,
    Block,
    Clamp,
    EachColumn,
    Formula,
    Keyed,
    Map,
    Node,
    Statistic,
    stats,
)


class Pareto(EachColumn):
    name = "pareto"

    def __init__(self, *columns, power=0.5):
        super().__init__(*columns)
        self.power = power

    def statistics(self, x):
        return [stats.moments(x)]

    def build(self, x, found):
        [moments] = found
        return [Affine(moments.mean, moments.std() ** self.power)]


class Share(EachColumn):
    name = "share"

    def accepts(self, dtype):
        return True

    def suits(self, dtype):
        return dtype == pl.String

    def statistics(self, x):
        return [stats.vocabulary(x)]

    def build(self, x, found):
        counts = found[0].counts
        return [Map(counts["value"], counts["count"] / (counts["count"].sum() or 1), default=0)]


class EveryOperator(EachColumn):
    """On values of either sign and zeros, this meets each case in which a database would raise."""

    def build(self, x, found):
        return [Formula.of(lambda v: 1 / v - 2 * abs(v).log() + (-v).sqrt() * (v / 9).exp() + 1)]


class Ratio(AllColumns):
    """Adds a column, and keeps its inputs."""

    def outputs(self, xs):
        return [*xs, "ratio"]

    def build(self, xs, found):
        return [Formula.of(lambda top, bottom: top / bottom)]


class Ramps(EachColumn):
    """Makes as many columns as the data has distinct quartiles."""

    def outputs(self, x):
        return [Block(f"{x.name}_")]

    def statistics(self, x):
        return [stats.quantiles(x, [0.25, 0.5, 0.75])]

    def build(self, x, found):
        knots = enumerate(sorted(set(found[0].values)))
        return [Node(Clamp(knot, None), x, f"{x.name}_{number}") for number, knot in knots]


class GroupMedian(EachColumn):
    def __init__(self, *columns, by):
        super().__init__(*columns)
        self.by = by

    def statistics(self, x):
        return [stats.quantiles(x, [0.5], by=self.by)]

    def build(self, x, found):
        [(keys, ranked)] = found
        return [Affine(0, 1, Keyed(ranked.values[:, 0], [1] * len(keys), keys))]


class MeanOf(EachColumn):
    """Learns from another column, which a transform does not need."""

    def __init__(self, *columns, other):
        super().__init__(*columns)
        self.other = other

    def accepts(self, dtype):
        return True

    def statistics(self, x):
        return [stats.moments(self.other, by=x)]

    def build(self, x, found):
        [(keys, moments)] = found
        return [Map(keys, moments.mean)]


class LogSums(Statistic[tuple[float, float]]):
    def of(self, values, weights):
        x = values.cast(float).to_numpy()
        usable = np.isfinite(x) & (x > 0)
        return weights[usable].sum(), (weights[usable] * np.log(x[usable])).sum()

    def merge(self, one, other):
        return one[0] + other[0], one[1] + other[1]


class Geometric(EachColumn):
    """Divides by the geometric mean. It is the example in docs/extending.md."""

    def statistics(self, x):
        return [LogSums(x)]

    def build(self, x, found):
        count, total = found[LogSums(x)]
        return [Affine(0, np.exp(total / count) if count else 1)]


class Gap(NamedTuple):
    widest: float
    rows: np.ndarray


class WidestGap(Statistic[Gap]):
    """Reads two columns, has an option and a record, takes no weights, and merges in place."""

    def __init__(self, *columns, least=1.0):
        super().__init__(*columns)
        self.least = least

    def of(self, left, right):
        return Gap(max((left - right).abs().max() or 0, self.least), np.array([len(left)]))

    def merge(self, one, other):
        one.rows[0] += other.rows[0]
        return Gap(max(one.widest, other.widest), one.rows)


class OverWidestGap(AllColumns):
    def outputs(self, xs):
        return [*xs, "gap"]

    def statistics(self, xs):
        return [WidestGap(*xs, least=2)]

    def build(self, xs, found):
        widest = found[WidestGap(*xs, least=2)].widest
        return [Formula.of(lambda left, right: (left - right) / widest)]


class Sine(EachColumn):
    """It is the example of a formula in docs/extending.md."""

    name = "tested_sine"  # That page's own class may be defined in the same process.

    def __init__(self, *columns, period=2 * np.pi):
        super().__init__(*columns)
        self.period = period

    def build(self, x, found):
        return [Formula.of(lambda value: (value * 2 * np.pi / self.period).sin())]
