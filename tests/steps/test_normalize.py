import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import normalize

import streamscale as ss
from streamscale.extend import check_step
from tests.support import fit

pytestmark = pytest.mark.parametrize("norm", ["l1", "l2", "max"])
MATRIX = np.vstack([np.random.default_rng(0).normal(size=(40, 5)), np.zeros(5)])


@pytest.mark.parametrize("size", [1, 1e200, 1e-200])
def test_rows_lists_and_arrays_equal_scikit_learn_at_any_size(norm, size):
    expected, matrix = normalize(MATRIX, norm), MATRIX * size
    np.testing.assert_allclose(ss.fit(matrix, ss.Normalize(norm=norm)).transform(matrix), expected)
    arrays = pl.DataFrame({"v": matrix})
    for frame in (arrays, arrays.cast(pl.List(pl.Float64))):
        result = ss.fit(frame, ss.Normalize("v", norm=norm)).transform(frame)
        assert result.schema == frame.schema
        np.testing.assert_allclose(result["v"].to_list(), expected)


def test_what_is_not_finite_is_left_out_and_passes_through(norm):
    lists = [[2.0, None], [np.inf, -3.0], [np.nan, 0.0], [None, None]]
    expected = [[1.0, None], [np.inf, -1.0], [np.nan, 0.0], [None, None]]
    frame = pl.DataFrame({"v": [*lists, [], None]})
    scaler = fit(frame, ss.Normalize("v", norm=norm))
    assert repr(scaler.transform(frame)["v"].to_list()) == repr([*expected, [], None])
    assert repr([scaler.transform_row(r)["v"] for r in frame.to_dicts()]) == repr(
        [*expected, [], None]
    )
    frame = pl.DataFrame(lists, orient="row")
    result = ss.fit(frame.fill_nan(0).clear(1), ss.Normalize(norm=norm)).transform(frame)
    assert repr(list(map(list, result.rows()))) == repr(expected)


def test_many_columns_still_export(norm):
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(150, 120)))
    results = check_step([ss.Normalize(norm=norm), ss.PCA(n_components=2)], frame)
    assert results["sql"] == results["onnx"] == "passed"


def test_one_column_alone_is_probably_a_slip(norm):
    with pytest.warns(ss.StreamscaleWarning, match="keeps just the sign"):
        ss.fit(MATRIX, ss.Normalize("x0", norm=norm))
