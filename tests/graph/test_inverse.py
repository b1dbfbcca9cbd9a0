"""Going back from the output to the data."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import fit, sample


@pytest.mark.parametrize(
    "steps",
    [
        [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")],
        [
            ss.MinMax("x", feature_range=(-2, 5), clip=True),
            ss.MaxAbs("heavy"),
            ss.OneHot("city", drop="first"),
        ],
        [ss.Quantile("x"), ss.Quantile("heavy", output="normal"), ss.Ordinal("city", start=5)],
        [
            ss.Impute("x", "heavy", indicator=True),
            ss.Log("heavy"),
            ss.Standard("heavy", by="city"),
            ss.OneHot("city"),
        ],
        [ss.Ordinal("city"), ss.Standard("city")],
    ],
    ids=repr,
)
def test_inverse_gives_the_data_back(steps):
    frame = sample(500).with_columns(
        pl.when(pl.col("id") % 7 > 0).then(pl.col("x", "heavy", "city"))
    )
    scaler = ss.fit(frame, steps)
    assert_frame_equal(scaler.inverse_transform(scaler.transform(frame)), frame, rel_tol=1e-9)


@pytest.mark.parametrize(
    "steps",
    [
        ss.Clip("x"),
        ss.Bins("x"),
        ss.Impute("x"),
        [ss.Standard("n"), ss.Standard("x", by="n")],
        ss.OneHot("n", max_categories=1, drop="first"),
    ],
    ids=repr,
)
def test_what_has_no_inverse_says_so(steps):
    scaler = fit(sample(100), steps)
    with pytest.raises(ss.UsageError, match=r"step on '(x|n)'.*no inverse"):
        scaler.inverse_transform(scaler.transform(sample(5)))
