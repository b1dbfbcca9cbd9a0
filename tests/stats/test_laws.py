"""The laws that make an accumulator safe to run over any partition of the data, in any order."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import polars as pl
import pytest

from streamscale import stats
from streamscale.backends.eager import Kernels
from streamscale.fitting.scan import ColumnGroupReader
from streamscale.graph import Column, Graph
from streamscale.runtime.executor import merge_in_tree
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import RECORDS, Encoder
from streamscale.stats.batch import PlainSample
from streamscale.stats.comoments import Comoments
from streamscale.stats.moments import Extrema, Moments, Tally
from streamscale.stats.order import OrderStatistics
from streamscale.stats.quantiles import Brackets, Distances, Windows
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary

Q = np.linspace(0, 1, 11)
BRACKETS = Brackets(np.array([[-1.0, 2.0]]), np.array([[0.5, 9.0]]), 1000)


@dataclass
class Case:
    """`read` gives what must agree: exactly, or within `tolerance`."""

    of: Callable
    read: Callable
    tolerance: float = 0
    is_saved: bool = True


def tally(frame):
    sample = PlainSample(frame["x"])
    return Tally(sample.count, sample.missing, sample.infinite)


@dataclass
class Answered:
    """A statistic's answer, made to merge like a bare accumulator."""

    statistic: object
    answer: object

    def merge(self, *others):
        answers = [each.answer for each in (self, *others)]
        return Answered(self.statistic, self.statistic.merge(answers, {}))


def keyed(statistic, read):
    reader = ColumnGroupReader({0: statistic}, Graph(), Kernels())
    return Case(
        lambda frame: Answered(statistic, reader(frame)[0]),
        lambda found: [found.answer.keys.to_series().fill_null(-1), *read(found.answer.value)],
        1e-12,
    )


def keyed_cases(kind, x, **keys):
    digest = replace(stats.digest(x, **keys), limit=8000)
    return {
        f"tally {kind}": keyed(stats.counts(x, **keys), lambda t: [t.count, t.total]),
        f"moments {kind}": keyed(stats.moments(x, **keys), lambda m: [m.mean, m.std()]),
        f"extrema {kind}": keyed(stats.extrema(x, **keys), lambda e: [e.max]),
        f"digest {kind}": keyed(digest, lambda d: [d.quantile(Q).ravel()]),
    }


def read_windows(found):
    inside = OrderStatistics(found.inside)
    return [found.below.ravel(), inside.counts.ravel(), inside.quantiles(Q).values.ravel()]


def read_vocabulary(found):
    return [*found.counts.sort("value"), found.missing]


CASES = {
    "tally": Case(tally, lambda t: [t.count, t.missing, t.infinite]),
    "moments": Case(lambda f: Moments.of(f["x"]), lambda m: [m.count, m.mean, m.std()], 1e-12),
    "extrema": Case(lambda f: Extrema.of(f["x"]), lambda e: [e.min, e.max, e.max_abs]),
    "exact digest": Case(lambda f: TDigest.of(f["x"]), lambda d: [d.count, d.quantile(Q)]),
    "compressed digest": Case(
        lambda f: TDigest.of_sample(PlainSample(f["x"]), 200),
        lambda d: [d.count, d.cdf([-2, -1, 0, 1, 2]) + 1],
        0.02,
    ),
    "vocabulary": Case(lambda f: Vocabulary.of(f["group"]), read_vocabulary),
    "heavy hitters": Case(
        lambda f: Vocabulary.of(f["skewed"], capacity=20),
        lambda v: [v.most_frequent(2)["value"], v.most_frequent(1)["count"]],
        0.1,
    ),
    **keyed_cases("by group", Column("x"), by="group"),
    **keyed_cases("by element", Column("pair", pl.List(pl.Float64)), per_element=True),
    **keyed_cases("by position", Column("cell", pl.Array(pl.Float64, 2)), axis=(1,)),
    "comoments": Case(
        lambda f: Comoments.of([f["x"], f["skewed"]]),
        lambda c: [c.count, c.mean, c.covariance()],
        1e-12,
    ),
    "windows": Case(
        lambda f: Windows.of_sample(PlainSample(f["x"]), BRACKETS), read_windows, is_saved=False
    ),
    "distances": Case(
        lambda f: Distances.of_sample(PlainSample(f["x"]), BRACKETS),
        lambda d: [d.sums],
        1e-12,
        is_saved=False,
    ),
}

SHARDINGS = {
    "even": lambda rows, _: np.arange(0, rows, 50),
    "geometric": lambda rows, _: 2 ** np.arange(8),
    "single rows": lambda rows, _: np.arange(rows),
    "random, with empties": lambda rows, random: np.sort(random.integers(0, rows, 12)).repeat(2),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def data(seed, rows=400):
    random = np.random.default_rng(seed)
    x = np.where(random.random(rows) < 0.2, 0, random.normal(0.3, 2, rows))
    x[random.integers(0, rows, 9)] = [np.nan, np.inf, -np.inf] * 3
    frame = pl.DataFrame(
        {"x": x, "group": random.integers(0, 9, rows), "skewed": random.zipf(1.8, rows)}
    )
    return frame.with_columns(
        pl.when(pl.int_range(rows) % 17 > 0).then("x").alias("x"),
        pl.col("group").replace(3, None),
        pair=pl.concat_list("x", pl.col("skewed").cast(pl.Float64)),
        cell=pl.concat_arr("x", pl.col("skewed").cast(pl.Float64)),
    )


def shards(frame, cuts):
    return [frame[rows] for rows in np.split(np.arange(len(frame)), cuts)]


def assert_same(case, one, other, tolerance=None):
    tolerance = case.tolerance if tolerance is None else tolerance
    for ours, theirs in zip(case.read(one), case.read(other), strict=True):
        np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), rtol=tolerance)


def test_nothing_is_an_identity(case):
    whole, nothing = case.of(data(0)), case.of(data(0).clear())
    assert_same(case, whole.merge(nothing), whole)
    assert_same(case, nothing.merge(whole), whole)
    assert_same(case, nothing.merge(nothing), nothing)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_any_sharding_gives_the_whole(case, sharding):
    frame = data(1)
    parts = [
        case.of(shard)
        for shard in shards(frame, SHARDINGS[sharding](len(frame), np.random.default_rng(1)))
    ]
    assert_same(case, parts[0].merge(*parts[1:]), case.of(frame))
    assert_same(case, reduce(lambda a, b: a.merge(b), parts), case.of(frame))


@pytest.mark.parametrize("seed", range(3))
def test_merge_order_and_grouping_do_not_matter(case, seed):
    random, frame = np.random.default_rng(seed), data(seed)
    parts = [case.of(shard) for shard in shards(frame, np.sort(random.integers(0, len(frame), 9)))]
    shuffled = [parts[place] for place in random.permutation(len(parts))]
    merged = merge_in_tree(shuffled, lambda some: some[0].merge(*some[1:]), fan_in=2 + seed)
    assert_same(case, merged, case.of(frame))


def test_saving_and_loading_changes_nothing(case):
    one, other = case.of(data(2)), case.of(data(3))
    held = getattr(one, "answer", one)
    copies = [pickle.loads(pickle.dumps(held))]
    if case.is_saved:
        encoded = (encoder := Encoder()).encode(held)
        decoder = Decoder(encoder.finish(), RECORDS, encoder.members.get)
        copies.append(decoder.decode(encoded, type(held)))
    copies = copies if held is one else [replace(one, answer=copy) for copy in copies]
    for copy in copies:
        assert_same(case, copy, one, tolerance=0)
        assert_same(case, copy.merge(other), one.merge(other), tolerance=0)


def test_operands_are_unchanged(case):
    frame = data(4)
    one, other = case.of(frame), case.of(data(5))
    case.read(one.merge(other, one))
    assert frame.equals(data(4))
    assert_same(case, one, case.of(data(4)), tolerance=0)
    assert_same(case, other, case.of(data(5)), tolerance=0)
