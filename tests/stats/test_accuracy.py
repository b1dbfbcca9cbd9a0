from collections import Counter
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from tdigest import TDigest as Foreign

import streamscale as ss
from streamscale.stats.moments import Extrema, Moments
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary
from tests.support import rank_errors

Q = np.linspace(0, 1, 1001)
ROWS = 300_000
DISTRIBUTIONS = {
    "log-normal": lambda r: r.lognormal(0, 2, ROWS),
    "cents": lambda r: r.gamma(2, 12, ROWS).round(2),
    "two modes": lambda r: r.normal(0, 1, ROWS) + 1000 * (r.random(ROWS) < 0.37),
    "sparse": lambda r: r.normal(0, 1, ROWS) * (r.random(ROWS) < 0.2),
    "sorted": lambda r: np.sort(r.random(ROWS)),
    "tiny": lambda r: r.normal(0, 1e-200, ROWS),
    "huge": lambda r: r.uniform(0, 1.7e308, ROWS),
}


def in_parts(kind, values, parts):
    return reduce(kind.merge, map(kind.of, np.array_split(values, parts)))


def test_moments_survive_an_offset_that_ruins_a_sum_of_squares():
    values = 1e9 + np.random.default_rng(0).normal(0, 1, 2000)
    exact = [Fraction(value) for value in values]
    mean = sum(exact) / len(exact)
    variance = float(sum((value - mean) ** 2 for value in exact) / len(exact))
    assert abs((values**2).mean() - values.mean() ** 2 - variance) > 0.5
    for parts in (1, 7, 2000):
        moments = in_parts(Moments, values, parts)
        assert moments.mean == float(mean)
        assert moments.variance() == pytest.approx(variance, rel=1e-13)


@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e-20, 1e170, 1e300])
@pytest.mark.parametrize("parts", [1, 3])
def test_moments_work_at_any_magnitude(unit, parts):
    moments = in_parts(Moments, np.array([1, 2, 6]) * unit, parts)
    np.testing.assert_allclose(
        [moments.mean / unit, moments.std() / unit], [3, np.std([1, 2, 6])], rtol=1e-14
    )


def test_moments_do_not_trust_a_first_guess_at_the_mean():
    values = np.random.default_rng(0).normal(0, 1, 64 * 4000 - 1)
    values[::4000] += 1e7  # Just the values that the guess looks at.
    assert Moments.of(values).std() == pytest.approx(values.std(), rel=1e-14)


def test_direct_use_skips_what_is_not_finite():
    values = [3, None, float("nan"), -4.5, float("inf")]
    assert (
        Moments.of(values).count,
        Extrema.of(values).max_abs,
        TDigest.of(values).quantile(1),
    ) == (2, 4.5, 3)
    assert np.isnan(
        [Moments.of([]).mean, TDigest.of([]).quantile(0.5), TDigest.of([]).cdf(1)]
    ).all()
    with pytest.raises(ss.DataError, match="not numbers"):
        Moments.of(["a"])
    with pytest.raises(ss.UsageError, match="between 0 and 1"):
        TDigest.of([1]).quantile(50)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_digest_is_accurate_monotone_and_within_its_bound(name):
    values = DISTRIBUTIONS[name](np.random.default_rng(0))
    digest = in_parts(TDigest, values, 12)
    answers, bounds = digest.estimate(Q)
    errors = rank_errors(values, answers, Q)
    assert len(digest.centroids.means) <= digest.limit
    assert np.median(errors) < 1e-4 and errors.max() < 1e-3
    assert (errors <= bounds).all()
    assert (np.diff(answers) >= 0).all()
    assert (answers[0], answers[-1]) == (values.min(), values.max())
    probes = values[:500]
    np.testing.assert_allclose(
        digest.cdf(probes), np.searchsorted(np.sort(values), probes, "right") / ROWS, atol=1e-3
    )


@pytest.mark.parametrize("distinct", [1, 2, 7, 2000, 8000])
def test_digest_equals_numpy_on_few_distinct_values(distinct):
    random = np.random.default_rng(distinct)
    values = random.choice(random.normal(size=distinct), 30_001)
    answers, bounds = in_parts(TDigest, values, 9).estimate(Q)
    np.testing.assert_array_equal(answers, np.quantile(values, Q))
    assert not bounds.any()


@pytest.mark.parametrize("tie", [0.0, 7.5])
def test_digest_is_exact_to_the_ends_of_a_long_run_of_ties(tie):
    random = np.random.default_rng(0)
    values = random.permutation(
        np.concatenate(
            [-100 - random.random(50_000), np.full(100_020, tie), 100 + random.random(49_980)]
        )
    )
    assert in_parts(TDigest, values, 7).quantile([0.25001, 0.5, 0.75]).tolist() == [tie] * 3


def test_digest_agrees_with_the_tdigest_package():
    values = np.random.default_rng(0).normal(size=3000)
    foreign = Foreign()
    foreign.batch_update(values)
    q = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
    np.testing.assert_allclose(
        TDigest.of(values).quantile(q), [foreign.percentile(100 * p) for p in q], atol=0.03
    )


def test_digests_cross_to_and_from_the_tdigest_package():
    random = np.random.default_rng(0)
    theirs, ours = random.normal(0, 1, 3000), random.normal(2, 1, 20_000)
    foreign = Foreign()
    foreign.batch_update(theirs)
    merged = TDigest.from_tdigest(foreign).merge(TDigest.of(ours))
    q, both = Q[50:-50:50], np.concatenate([theirs, ours])
    assert merged.count == len(both)
    assert rank_errors(both, merged.quantile(q), q).max() < 2e-3
    back = merged.to_tdigest()
    assert back.n == len(both)
    assert rank_errors(both, np.array([back.percentile(100 * p) for p in q]), q).max() < 2e-3
    assert TDigest.from_tdigest(Foreign()).count == 0


def test_vocabulary_counts_values_whatever_their_type():
    merged = Vocabulary.of([1, 2, None]).merge(Vocabulary.of([1.0, -0.0, 0.0, float("nan")]))
    assert (sorted(merged.counts.rows()), merged.missing) == ([(0, 2), (1, 2), (2, 1)], 2)


def test_heavy_hitters_keep_their_guarantee():
    values = np.random.default_rng(0).zipf(1.2, 100_000)
    found = reduce(
        Vocabulary.merge, (Vocabulary.of(part, 200) for part in np.array_split(values, 20))
    )
    held = dict(found.counts.rows())
    assert len(held) <= 200 and 0 < found.error <= len(values) / 201
    assert all(
        0 <= count - held.get(value, 0) <= found.error
        for value, count in Counter(values.tolist()).items()
    )
