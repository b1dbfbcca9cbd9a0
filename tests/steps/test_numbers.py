"""Missing, infinite and extreme numbers, and the type of the result."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import fit

NAN, INF = float("nan"), float("inf")


def test_missing_and_infinite_values_are_skipped_and_pass_through():
    frame = pl.DataFrame(
        {"x": [1.0, None, NAN, INF, -INF, 3.0], "y": [INF, 1, 2, 3, 4, 5]}, strict=False
    )
    with pytest.warns(ss.StreamscaleWarning, match="3 infinite values in 'x', 'y'") as caught:
        scaler = ss.fit(frame, ss.Standard())
    assert len(caught) == 1 and caught[0].filename == __file__
    assert scaler.params.select("count", "missing", "infinite").row(0) == (2, 2, 2)
    assert scaler.transform(frame)["x"].equals(pl.Series([-1.0, None, NAN, INF, -INF, 1.0]))


def test_clip_bounds_infinities_before_the_next_step_sees_them():
    scaler = fit(pl.DataFrame({"x": [0.0, INF]}), [ss.Clip(upper=10), ss.MaxAbs()])
    assert (scaler.passes, scaler.transform_row({"x": INF})) == (1, {"x": 1})


@pytest.mark.parametrize(
    ("values", "step", "message"),
    [
        ([0, 1, 2, 3, 1e6], ss.Robust(), "as large as"),
        ([2**60, 2**60 + 1], ss.Standard(), r"beyond 2\*\*53"),
    ],
)
def test_doubtful_results_warn(values, step, message):
    with pytest.warns(ss.StreamscaleWarning, match=message):
        ss.fit(pl.DataFrame({"x": values}, strict=False), step)


def test_a_parameter_that_is_not_finite_is_an_error():
    with pytest.raises(ss.DataError, match="no finite parameters"):
        ss.fit(pl.DataFrame({"x": [-1.7e308, 1.7e308]}), ss.MinMax())


@pytest.mark.parametrize(
    "dtype", [pl.Float16, pl.Float32, pl.Float64, pl.Int8, pl.UInt64, pl.Int128, pl.Decimal(9, 2)]
)
@pytest.mark.parametrize("asked", [None, "float32", "float64"])
def test_arithmetic_is_float64_rounded_once(dtype, asked):
    values = np.array([1, 2, 4, 11])
    frame = pl.DataFrame({"x": values}).cast(dtype)
    result = ss.fit(frame, [ss.MaxAbs(), ss.MinMax()], dtype=asked).transform(frame)["x"].to_numpy()
    kind = asked or ("float32" if dtype in (pl.Float16, pl.Float32) else "float64")
    np.testing.assert_array_equal(
        result, ((values / 11 - 1 / 11) / (1 - 1 / 11)).astype(kind), strict=True
    )
