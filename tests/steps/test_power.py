"""`Power` against scikit-learn's `PowerTransformer`."""

import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import PowerTransformer

import streamscale as ss
from tests.support import lake_of

ROWS = 30_000
RANDOM = np.random.default_rng(0)
POSITIVE = {
    "lognormal": RANDOM.lognormal(0, 2, ROWS),
    "pareto": RANDOM.pareto(1, ROWS) + 0.01,
    "left tail": 100 - RANDOM.gamma(2, 3, ROWS),
    "small": RANDOM.gamma(2, 1e-3, ROWS),
    "counts": RANDOM.poisson(3, ROWS) + 1.0,
}
SIGNED = {
    "cauchy": RANDOM.standard_cauchy(ROWS),
    "delays": RANDOM.lognormal(3, 1, ROWS) - 20,
    "negative": -3 - RANDOM.lognormal(1, 1, ROWS),
    "mostly zero": RANDOM.lognormal(8, 1, ROWS) * (RANDOM.random(ROWS) < 0.1),
}
FAR = {
    "years": 2024 - RANDOM.poisson(2, 2000) ** 2.0,
    "early years": 1990 + RANDOM.poisson(2, 2000) ** 2.0,
    "1e9": 1e9 + RANDOM.gamma(2, 1, 2000),
    "-1e9": -1e9 + RANDOM.gamma(2, 1, 2000),
    "1e200": 1e200 * RANDOM.gamma(9, 1, 2000),
}


def methods(values):
    return ["yeo-johnson", "box-cox"] if values.min() > 0 else ["yeo-johnson"]


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("name", POSITIVE | SIGNED)
def test_outputs_are_scikit_learns(name, standardize, tmp_path):
    values = (POSITIVE | SIGNED)[name]
    data = pl.DataFrame({"v": values})
    lake = lake_of(tmp_path, data, 3)
    for method in methods(values):
        scaler = ss.fit(lake, ss.Power("v", method=method, standardize=standardize))
        expected = PowerTransformer(method, standardize=standardize).fit_transform(values[:, None])
        result = scaler.transform(data)
        tolerance = 1e-4 * (not standardize)
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=1e-3)
        np.testing.assert_allclose(scaler.inverse_transform(result), data, rtol=1e-7, atol=1e-9)
        assert scaler.passes == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_new_values_may_lie_across_zero(sign):
    values = sign * (2 + POSITIVE["counts"][:, None])
    new = np.array([[-30], [-1], [-1e-9], [0], [1e-5], [0.5], [3], [40]])
    scaler = ss.fit(values, ss.Power())
    result = scaler.transform(new)
    np.testing.assert_allclose(result, PowerTransformer().fit(values).transform(new), rtol=1e-5)
    np.testing.assert_allclose(scaler.inverse_transform(result), new, atol=1e-12)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("name", FAR)
def test_values_far_from_zero_neither_overflow_nor_merge(name, standardize):
    values = np.sort(FAR[name])[:, None]
    for method in methods(values):
        scaler = ss.fit(values, ss.Power(method=method, standardize=standardize))
        result = scaler.transform(values)
        assert abs(result).max() < max(1e30, values.max())
        assert (np.diff(result[:, 0]) >= 0).all()
        error = abs(scaler.inverse_transform(result) - values).max()
        assert error < 1e-5 * np.ptp(values)
        if standardize:
            assert (result.mean(), result.std()) == pytest.approx((0, 1), abs=1e-9)


def test_gaps_and_infinities_pass_through():
    data = pl.DataFrame({"v": [1, 2, 5, 9, None, np.nan, np.inf, -np.inf]}, strict=False)
    for method in ("yeo-johnson", "box-cox"):
        with pytest.warns(ss.StreamscaleWarning, match="infinit"):
            scaler = ss.fit(data, ss.Power(method=method))
        result = scaler.transform(data)
        expected = PowerTransformer(method).fit_transform(data[:4].to_numpy())
        np.testing.assert_allclose(result[:4], expected, atol=1e-6)
        assert result[4:].equals(data[4:])
        assert scaler.inverse_transform(result)[4:].equals(data[4:])


def test_a_constant_becomes_zero():
    data = pl.DataFrame({"v": [7.0] * 3})
    for method in ("yeo-johnson", "box-cox"):
        assert ss.fit(data, ss.Power(method=method)).transform(data)["v"].to_list() == [0] * 3


def test_box_cox_is_for_positive_values():
    data, step = pl.DataFrame({"v": [-1.0, 0, 1, 2, 5]}), ss.Power(method="box-cox")
    with pytest.raises(ss.DataError, match=r"'v' holds 0.*yeo-johnson"):
        ss.fit(data[1:], step)
    assert ss.fit(data[2:], step).transform(data)["v"].is_nan().to_list() == [1, 1, 0, 0, 0]


def test_a_power_that_merges_values_is_warned_of():
    with pytest.warns(ss.StreamscaleWarning, match="come out alike"):
        ss.fit(pl.DataFrame({"v": [0] * 1000 + [1, 50, 60]}), ss.Power())
