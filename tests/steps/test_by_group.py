"""`Impute` and `Clip` by group, against the same thing in Polars' window functions."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import lake_of

V = pl.col("v")
MIDDLES = {"mean": V.mean(), "median": V.median(), "most_frequent": V.drop_nulls().mode().min()}


def readings(rows=600):
    """The device "lone" has one value, and "dead" none."""
    random = np.random.default_rng(0)
    device = random.integers(0, 4, rows)
    data = pl.DataFrame(
        {
            "device": pl.Series(["damp", "air", "volt", None]).gather(device),
            "site": random.integers(0, 3, rows),
            "v": np.array([40.0, 863, 3, -9])[device] + random.poisson(4, rows),
        }
    ).with_columns(v=pl.when(pl.Series(random.random(rows) > 0.2)).then(V))
    odd = {"device": ["lone", "lone", "dead"], "site": [0, 0, 1], "v": [5.0, None, None]}
    return pl.concat([data, pl.DataFrame(odd)])


DATA = readings()


def by_group(statistic, by="device", least=2):
    return pl.when(V.count().over(by) >= least).then(statistic.over(by)).otherwise(statistic)


@pytest.mark.parametrize(("by", "least"), [("device", 2), (["site", "device"], 40), ("device", 1)])
@pytest.mark.parametrize("strategy", MIDDLES)
def test_gaps_are_filled_from_their_own_group(strategy, by, least, tmp_path):
    step = ss.Impute("v", strategy=strategy, by=by, min_group_size=least)
    scaler = ss.fit(lake_of(tmp_path, DATA, 3), step)
    expected = DATA.with_columns(V.fill_null(by_group(MIDDLES[strategy], by, least)))
    assert_frame_equal(scaler.transform(DATA), expected, rel_tol=1e-12)
    unseen = scaler.transform_row({"device": "new", "site": 0, "v": None})
    assert unseen["v"] == pytest.approx(DATA.select(MIDDLES[strategy]).item())


@pytest.mark.parametrize(
    ("dtype", "held"),
    [
        (pl.String, pl.String),
        (pl.Categorical, pl.String),
        (pl.Int64, pl.Float64),
        (pl.Boolean, pl.Boolean),
    ],
)
def test_the_most_frequent_category_of_each_group(dtype, held):
    plain = DATA.with_columns((V.cast(pl.Int64) % 3).cast(held))
    data = plain.cast({"v": dtype})
    expected = plain.with_columns(V.fill_null(by_group(MIDDLES["most_frequent"])))
    scaler = ss.fit(data, ss.Impute("v", strategy="most_frequent", by="device"))
    assert_frame_equal(scaler.transform(data), expected)
    assert_frame_equal(scaler.transform(data.lazy()).collect(), expected)


def test_values_are_clipped_within_their_own_group():
    scaler = ss.fit(DATA, ss.Clip("v", quantile_range=(10, 80), by="device"))
    low, high = (by_group(V.quantile(level, "linear")) for level in (0.1, 0.8))
    assert_frame_equal(scaler.transform(DATA), DATA.with_columns(V.clip(low, high)), rel_tol=1e-12)
    assert scaler.transform_row({"device": "new", "v": 1e9})["v"] == DATA["v"].quantile(0.8)


@pytest.mark.filterwarnings("ignore::streamscale.StreamscaleWarning")
@pytest.mark.parametrize("weight", [None, "whole", "fraction"])
@pytest.mark.parametrize(
    "later",
    [
        [ss.Standard("v", by="device")],
        [ss.Robust("v", by="site")],
        [ss.Log("v"), ss.MinMax("v", by=["device", "site"])],
        [ss.Impute("v", by="site"), ss.Quantile("v")],
        [ss.Clip("v", by="device")],
        [ss.Ordinal("v", min_frequency=20)],
    ],
    ids=repr,
)
def test_later_steps_learn_from_the_filled_values_in_the_same_pass(later, weight):
    data = DATA.with_columns(whole=pl.col("site") + 1, fraction=pl.col("site") / 4 + 0.25)
    fill = ss.Impute("v", by="device")
    filled = ss.fit(data, fill, weight=weight).transform(data)
    expected = ss.fit(filled, later, weight=weight).transform(filled)
    scaler = ss.fit(data, [fill, *later], weight=weight)
    updated = ss.fit(data[:200], [fill, *later], weight=weight).update(data[200:])
    assert scaler.passes == 1
    assert_frame_equal(scaler.transform(data), expected, rel_tol=1e-9, abs_tol=1e-9)
    if not isinstance(later[0], ss.Ordinal):  # An update keeps the earlier codes.
        assert_frame_equal(updated.transform(data), expected, rel_tol=1e-9, abs_tol=1e-9)


def test_exact_quantiles_see_the_filled_values():
    data = readings(30_000).with_columns(V + np.random.default_rng(1).random(30_003))
    scaler = ss.fit(data, [ss.Impute("v", by="device"), ss.Robust("v")], exact=True)
    filled = data.select(V.fill_null(by_group(V.median()))).to_series()
    low, middle, high = np.quantile(filled, [0.25, 0.5, 0.75])
    assert scaler.params.select("center", "scale").row(-1) == pytest.approx(
        (middle, high - low), 1e-12
    )


def test_params_and_the_report_show_the_groups(tmp_path):
    scaler = ss.fit(DATA, [ss.Impute("v", by="device"), ss.Clip("v", by="device")], profile=True)
    shown = scaler.params.filter(step="impute").select("device", "count", "fill")
    expected = DATA.select("device", count=V.count().over("device"), fill=by_group(V.median()))
    assert_frame_equal(shown, expected.unique().sort("device"), check_dtypes=False)
    air = scaler.params.filter(step="clip", device="air")
    assert 863 <= air["lower"].item() < air["upper"].item() < 880
    assert "small group" in scaler.params.filter(step="impute", device="lone")["note"].item()
    scaler.report(tmp_path / "report.html")
    assert "6 groups of device" in (tmp_path / "report.html").read_text()


def test_nothing_is_learnt_for_a_constant_or_for_the_key_itself():
    for column, options in (
        ("v", {"strategy": "constant"}),
        ("device", {"strategy": "most_frequent"}),
    ):
        plain, grouped = (
            ss.fit(DATA, [ss.Impute(column, by=by, **options), ss.Ordinal(column)]).transform(DATA)
            for by in (None, "device")
        )
        assert_frame_equal(grouped, plain)
