"""Exported ONNX, run in onnxruntime, beside the Polars plan."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.backends.cases import OTHER_TYPES, assert_close, narrow_logs, run_onnx
from tests.support import fit


def test_onnx_agrees(case):
    scaler, data, expected = case
    assert_close(run_onnx(scaler, data), expected[scaler.output_columns], nan_is_null=True)


def test_logarithms_of_a_narrow_spread():
    scaler, data = narrow_logs(20_000)
    assert_close(run_onnx(scaler, data), scaler.transform(data).drop("row"), nan_is_null=True)


def test_onnx_takes_other_types_and_arrays():
    data = OTHER_TYPES.with_columns(
        pl.concat_arr("row", pl.col("row") ** 3).alias(name) for name in "uv"
    ).with_columns(w=pl.col("v").arr.to_list())
    scaler = fit(
        data[:2],
        [
            ss.Ordinal("d", "b", "m", "id"),
            ss.Standard("u", by="b", min_group_size=1),
            ss.Log("v"),
            ss.MinMax("w", per_element=True),
        ],
    )
    for got, name in zip(run_onnx(scaler, data), scaler.output_columns, strict=True):
        np.testing.assert_allclose(got, np.array(scaler.transform(data)[name].to_list(), float))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([ss.Impute("x", by="id", min_group_size=1)], [1, 1, 9, 9]),
        ([ss.Derive(copy="id"), ss.Ordinal("copy")], [0, 0, 1, 1]),
    ],
)
def test_ids_that_a_double_would_merge_stay_apart(steps, expected):
    data = pl.DataFrame({"id": np.array([0, 0, 1, 1]) + 2**60, "x": [1.0, None, 9.0, None]})
    [found] = run_onnx(fit(data, steps), data)
    assert found.tolist() == expected


def test_a_matrix_has_the_scalers_type_and_a_name_of_its_own():
    data = pl.DataFrame({"features": [0.0, None, 4.0], "city": ["a", "b", "c"]})
    steps = [ss.MinMax("features"), ss.OneHot("city"), ss.Standard("city_b", center=False)]
    scaler = fit(data[[0, 1, 1, 2]], steps, dtype="float32")
    [matrix] = run_onnx(scaler, data, matrix=True)
    expected = np.array([[0, 1, 0, 0], [np.nan, 0, 2, 0], [1, 0, 0, 1]], np.float32)
    np.testing.assert_array_equal(matrix, expected, strict=True)
