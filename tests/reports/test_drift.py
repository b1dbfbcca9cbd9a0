import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp

import streamscale as ss
from tests.support import fit

pytestmark = pytest.mark.filterwarnings("ignore:A few outliers swamp")


def draw(seed, rows=5000):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "normal": random.normal(50, 10, rows),
            "heavy": random.lognormal(0, 2, rows),
            "wild": random.standard_cauchy(rows),
            "sparse": random.lognormal(0, 1, rows) * (random.random(rows) < 0.05),
            "count": random.poisson(2, rows),
            "gaps": np.where(random.random(rows) < 0.2, np.nan, random.random(rows)),
            "constant": np.full(rows, 3.3),
            "city": random.choice(list("abcdef"), rows),
            "user": random.zipf(1.3, rows).astype(str),
        }
    )


FITS = {
    "with digests": fit(draw(0), [ss.Ordinal("user"), ss.Auto()]),
    "moments alone": fit(draw(0), [ss.Standard(), ss.Ordinal()]),
    "logs, profiled": fit(
        draw(0),
        [ss.Impute(), ss.Log(), ss.Robust(), ss.Ordinal("city", "user")],
        profile=True,
    ),
}


def drifted(scaler, data, **options):
    return dict(scaler.drift(data, **options).filter("drifted").select("column", "reason").rows())


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("rows", [30, 500, 50_000])
def test_a_second_sample_is_quiet(name, rows):
    assert [drifted(FITS[name], draw(seed, rows)) for seed in range(1, 7)] == [{}] * 6


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize(
    ("column", "change", "reason"),
    [
        ("normal", lambda x: x * 2.54, "mean moved"),
        ("normal", lambda x: x + 5, "mean moved by +0.4"),
        ("normal", lambda x: (x - 50) * 2 + 50, "spread is"),
        ("heavy", lambda x: x * 100, "spread is"),
        ("heavy", lambda x: x / 1000, "spread is"),
        ("sparse", lambda x: x * 100, "spread is"),
        ("sparse", lambda x: x / 100, "spread is"),
        ("count", lambda x: pl.when(x > 1).then(x), "missing or infinite"),
        ("gaps", lambda x: x * None, "to 100.0%"),
        ("constant", lambda x: x + 1, "constant"),
        ("city", lambda x: x.replace("a", "A"), "never saw"),
        ("city", lambda x: x.replace("a", "b"), "moved between categories"),
    ],
)
def test_a_change_is_caught_in_its_column_alone(name, column, change, reason):
    found = drifted(FITS[name], draw(1).with_columns(change(pl.col(column))))
    assert list(found) == [column]
    assert reason in found[column] or (
        reason[-1].isdigit() and "mean moved by +0.5" in found[column]
    )


def test_the_measures_equal_numpy_and_scipy():
    old, new = (
        draw(0),
        draw(1).with_columns(pl.col("normal") * 1.3, pl.col("city").replace("a", "z")),
    )
    found = {
        row["column"]: row
        for row in FITS["with digests"].drift(new.to_arrow().to_reader()).to_dicts()
    }
    a, b = old["normal"].to_numpy(), new["normal"].to_numpy()
    expected = {
        "mean_shift": (b.mean() - a.mean()) / a.std(),
        "spread_ratio": b.std() / a.std(),
        "outside_range": ((b < a.min()) | (b > a.max())).mean(),
        "ks_distance": ks_2samp(a, b).statistic,
    }
    assert {name: found["normal"][name] for name in expected} == pytest.approx(expected)
    assert found["count"]["ks_distance"] == pytest.approx(
        ks_2samp(old["count"], new["count"], method="asymp").statistic
    )
    assert found["city"]["unseen_share"] == pytest.approx((new["city"] == "z").mean())
    assert found["gaps"]["missing_change"] == pytest.approx(
        new["gaps"].is_nan().mean() - old["gaps"].is_nan().mean()
    )


def test_size_counts_and_significance_does_not():
    scaler = ss.fit(draw(0, 200_000), ss.Robust("normal"))
    nudged = draw(1, 200_000).with_columns(pl.col("normal") + 1)
    assert drifted(scaler, nudged) == {}
    assert list(drifted(scaler, nudged, threshold=0.02)) == ["normal"]


def test_a_flood_of_new_categories_is_a_finding():
    scaler = ss.fit(draw(0), ss.OneHot("city"))
    assert (
        "never saw" in drifted(scaler, pl.select(city=pl.int_range(5000).cast(pl.String)))["city"]
    )
    with pytest.raises(ss.DataError, match="no column 'city'"):
        scaler.drift(draw(1).drop("city"))
