"""A later step takes a column that an earlier one made, but only by name."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import fit, lake_of, sample

FRAME = sample(400).with_columns(pl.when(pl.col("id") % 9 > 0).then("heavy").alias("heavy"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ss.OneHot("city"), ss.Standard("city_Oslo")),
        (ss.Auto(), ss.Standard("city_Oslo", "city_Lima")),
        (ss.PCA("x", "n"), ss.MinMax("pc0")),
        (ss.PCA("x", "n", n_components=1), ss.Robust("pc0", by="city")),
        (ss.Impute("heavy", indicator=True), ss.Ordinal("heavy_missing")),
    ],
    ids=repr,
)
@pytest.mark.parametrize("exact", [False, True])
def test_it_equals_a_second_scaler_on_the_output_of_the_first(first, second, exact, tmp_path):
    between = ss.fit(FRAME, first).transform(FRAME)
    expected = ss.fit(between, second).transform(between)
    scaler = ss.fit(lake_of(tmp_path, FRAME, 3), [first, second], exact=exact)
    assert scaler.passes == 2
    assert_frame_equal(scaler.transform(FRAME), expected, rel_tol=1e-9)


@pytest.mark.parametrize("later", [ss.MaxAbs(), ss.MaxAbs(cs.numeric())])
def test_defaults_and_selectors_leave_made_columns_alone(later):
    steps = [ss.OneHot("city"), ss.Impute("heavy", indicator=True), ss.PCA("x", "n"), later]
    params = ss.fit(FRAME, steps).params
    assert params.filter(step="max_abs")["column"].to_list() == ["id", "heavy"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([ss.OneHot("city"), ss.Standard("city_Olso")], "no column 'city_Olso'.*mean 'city_Oslo'"),
        ([ss.Standard("city_Oslo"), ss.OneHot("city")], "no column 'city_Oslo'"),
        ([ss.PCA("x", "n", n_components=1), ss.Log("pc1")], "no column 'pc1'"),
        ([ss.PCA("x", "n"), ss.Log("n")], "'n', which the pca step has replaced"),
        ([ss.PCA("x", "n"), ss.Log(cs.starts_with("pc"))], "taken by name alone"),
        ([ss.PCA("x"), ss.PCA("n")], "'pc0'.*collides"),
    ],
)
def test_a_name_that_was_not_made_is_an_error(steps, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(FRAME, steps)


@pytest.mark.parametrize("step", [ss.PCA("x", "n"), ss.Normalize("x", "n")])
def test_columns_that_a_step_ties_cannot_be_parted(step, tmp_path):
    scaler = fit(FRAME, [step, ss.OneHot("city")])
    for part in (
        lambda: scaler.select("x"),
        lambda: scaler.drop("x"),
        lambda: scaler.write(FRAME, tmp_path / "out", columns=["n"]),
    ):
        with pytest.raises(ss.UsageError, match=r"ties '[xn]' to '[xn]'"):
            part()
    kept = scaler.select("x", "n").update(FRAME)
    np.testing.assert_allclose(
        kept.transform(FRAME["x", "n"]), scaler.transform(FRAME)[kept.output_columns]
    )
