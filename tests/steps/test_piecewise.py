"""`Piecewise` against NumPy's quantiles and interpolation."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss

NEW = pl.DataFrame({"v": [-np.inf, -1e300, -1, 0.3, 0.5, 1, 2.5, 1e300, np.inf, np.nan, None]})


def skewed(rows):
    return pl.DataFrame({"v": np.random.default_rng(0).lognormal(size=rows)})


def assert_ramps(scaler, knots):
    values = NEW["v"].to_numpy()
    expected = [np.interp(values, knots[i : i + 2], [0, 1]) for i in range(len(knots) - 1)]
    result = scaler.transform(NEW)
    assert result.columns == [f"v_{i}" for i in range(len(expected))]
    np.testing.assert_allclose(result.to_numpy().T, expected, atol=1e-12)
    assert set(result.row(-1)) == {None}


@pytest.mark.parametrize(
    ("rows", "n_knots", "size"), [(5, None, 2), (1728, None, 4), (60_000, None, 12), (900, 20, 20)]
)
def test_knots_are_evenly_spaced_quantiles(rows, n_knots, size):
    data = skewed(rows)
    scaler = ss.fit(data, ss.Piecewise(n_knots=n_knots), exact=rows > 2000)
    assert_ramps(scaler, np.percentile(data["v"], np.linspace(0.1, 99.9, size)))


@pytest.mark.parametrize(
    ("values", "knots"), [([0] * 40 + [1] * 40 + [3] * 20, [0, 1, 3]), ([0] * 5000 + [2], [0, 2])]
)
def test_repeated_knots_are_dropped(values, knots):
    assert_ramps(ss.fit(pl.DataFrame({"v": values}), ss.Piecewise(n_knots=5)), knots)


def test_a_constant_or_empty_column_gives_zeros():
    with pytest.warns(ss.StreamscaleWarning, match="no values"):
        empty = ss.fit(pl.DataFrame({"v": [np.nan]}), ss.Piecewise())
    for scaler in (empty, ss.fit(pl.DataFrame({"v": [7, 7]}), ss.Piecewise())):
        assert scaler.transform(NEW[:9]).to_dict(as_series=False) == {"v_0": [0] * 9}


def test_filling_first_costs_no_pass():
    data = skewed(500).select(v=pl.when(pl.col("v") < 3).then("v"))
    scaler = ss.fit(data, [ss.Impute(), ss.Piecewise(n_knots=4)])
    filled = data.fill_null(data["v"].median())
    expected = ss.fit(filled, ss.Piecewise(n_knots=4)).transform(filled)
    np.testing.assert_allclose(scaler.transform(data), expected, atol=1e-12)
    assert scaler.passes == 1


def test_an_update_adds_columns_unless_told_not_to():
    data = skewed(1728)
    scaler = ss.fit(data[:729], ss.Piecewise())
    for option, size in (("append", 4), ("ignore", 3)):
        knots = np.percentile(data["v"], np.linspace(0.1, 99.9, size))
        assert_ramps(scaler.update(data[729:], new_categories=option), knots)


def test_knots_stay_where_moving_them_would_lose_a_column():
    scaler = ss.fit(pl.DataFrame({"v": [0, 0, 1, 2, 2]}), ss.Piecewise(n_knots=3))
    zeros = pl.DataFrame({"v": [0] * 20})
    assert_ramps(scaler.update(zeros, new_categories="ignore"), [0, 1, 2])
