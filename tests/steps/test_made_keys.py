"""Group keys and targets that earlier steps make or change."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.support import fit

RANDOM = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        "t": RANDOM.uniform(0, 3, 900),
        "shop": RANDOM.integers(0, 60, 900).astype(str),
        "price": RANDOM.lognormal(size=900),
    }
).with_columns(a=pl.col("t") * 5 + RANDOM.normal(size=900))


@pytest.mark.parametrize(
    ("before", "key"),
    [
        (ss.Derive(k="floor(t)"), "k"),
        (ss.Bins("t", n_bins=3), "t"),
        (ss.Hash("shop", n_buckets=3), "shop"),
        (ss.Clip("t", lower=0, upper=0), "t"),
    ],
    ids=repr,
)
def test_groups_are_those_of_the_made_column(before, key):
    scaler = ss.fit(DATA, [before, ss.Standard("a", by=key)])
    keyed, a = ss.fit(DATA, before).transform(DATA), pl.col("a")
    expected = keyed.with_columns(((a - a.mean()) / a.std(ddof=0)).over(key))
    assert_frame_equal(scaler.transform(DATA), expected)
    assert len(scaler.params.filter(step="standard")) == keyed[key].n_unique()
    assert_allclose(scaler.select("a").transform(DATA)["a"], expected["a"])
    assert_allclose(next(scaler.batches(DATA, 900, columns=["a"]))["a"], expected["a"])


@pytest.mark.parametrize("before", [ss.Ordinal("shop"), ss.OneHot("shop"), ss.Frequency("shop")])
def test_encoding_a_key_changes_no_group_and_costs_no_pass(before):
    step = ss.Standard("a", by="shop")
    scaler = ss.fit(DATA, [before, step])
    assert scaler.transform(DATA)["a"].equals(ss.fit(DATA, step).transform(DATA)["a"])
    assert scaler.passes == 1


def test_drift_compares_derived_groups():
    scaler = ss.fit(DATA, [ss.Derive(k="floor(t)"), ss.Standard("a", by="k")])
    moved = DATA.with_columns(pl.col("a") + 20 * (pl.col("t") < 1))
    assert scaler.drift(moved).filter(column="a")["drifted_groups"].item() == 1


def test_a_part_that_lost_its_keys_step_saves_but_does_not_grow(tmp_path):
    scaler = ss.fit(DATA, [ss.Derive(k="floor(t)"), ss.Standard("a", by="k")]).select("a")
    scaler.save(tmp_path / "saved")
    assert_frame_equal(ss.load(tmp_path / "saved").transform(DATA), scaler.transform(DATA))
    with pytest.raises(ss.UsageError, match="steps that made 'k'"):
        scaler.update(DATA)


@pytest.mark.parametrize(
    "last", [ss.Target("shop", target="y"), ss.Auto(model="tree", target="y")], ids=repr
)
@pytest.mark.parametrize("text", ["ln(price)", "price > 1", "price / t"])
def test_a_derived_target_equals_a_stored_one(last, text):
    derive = ss.Derive(y=text)
    stored = ss.fit(DATA, derive).transform(DATA).drop(derive.columns)
    scaler, expected = ss.fit(DATA, [derive, last]), ss.fit(stored, last)
    assert scaler.output_columns == expected.output_columns
    assert_array_equal(scaler.to_matrix(DATA), matrix := expected.to_matrix(stored))
    features, labels = next(scaler.batches(DATA, 900, format="numpy", label="y"))
    assert_array_equal(features, matrix)
    assert_array_equal(labels, stored["y"])
    served = scaler.transform(DATA.drop(derive.columns))
    assert_frame_equal(served, expected.transform(stored.drop("y")))
    assert not scaler.drift(DATA.drop(derive.columns))["drifted"].any()
    if isinstance(last, ss.Auto):
        assert_frame_equal(scaler.transform(DATA), expected.transform(stored))
        assert_array_equal(Transformer([derive, last]).fit_transform(DATA, labels), matrix)


def test_changed_folds_are_refused_with_a_derived_target_too():
    rows = DATA.with_columns(shop=pl.int_range(900) % 150)
    scaler = fit(rows, [ss.Derive(y="ln(price)"), ss.Target("shop", target="y")])
    with pytest.raises(ss.DataError, match="own 'y'"):
        scaler.to_matrix(rows.with_columns(pl.col("a") * 2))


def test_an_unknown_key_is_named():
    with pytest.raises(ss.DataError, match=r"no column 'kk'.*'k'"):
        ss.fit(DATA, [ss.Derive(k="floor(t)"), ss.Standard("a", by="kk")])
