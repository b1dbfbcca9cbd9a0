import numpy as np
import polars as pl
import pytest
from sklearn.decomposition import PCA

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.support import fit, lake_of


def correlated(rows=3000, width=6, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, width)) @ random.normal(size=(width, width))


def frame_of(matrix):
    return pl.DataFrame(matrix, [f"x{n}" for n in range(matrix.shape[1])], orient="row")


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [None, 2, 0.9])
@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (lambda m: m, 1e-8),
        (lambda m: m + 1e9, 1e-5),
        (lambda m: m * 10.0 ** np.array([2, -3, 0, 3, -2, 1]), 1e-8),
        (lambda m: (10 * m).round().astype(np.int32), 1e-8),
    ],
    ids=["plain", "offset", "unlike units", "whole"],
)
def test_it_equals_scikit_learn(change, tolerance, n_components, whiten, tmp_path):
    matrix, options = change(correlated()), {"n_components": n_components, "whiten": whiten}
    # Taking the offset away is exact, and spares the oracle its own rounding.
    plain = matrix - 1e9 * (matrix.min() > 1e8)
    oracle = PCA(svd_solver="full", **options).fit(plain)
    scaler = ss.fit(lake_of(tmp_path, frame_of(matrix), 5), ss.PCA(**options))
    scaled = scaler.transform(matrix)
    assert scaler.passes == 1
    np.testing.assert_allclose(scaled, oracle.transform(plain), 0, tolerance)
    params = scaler.params
    assert params["column"].to_list() == scaler.output_columns
    np.testing.assert_allclose(params["explained_variance"], oracle.explained_variance_, 1e-8)
    np.testing.assert_allclose(
        params["explained_variance_ratio"], oracle.explained_variance_ratio_, 1e-8
    )
    restored = oracle.inverse_transform(oracle.transform(plain)) + (matrix - plain)
    np.testing.assert_allclose(scaler.inverse_transform(scaled), restored, 0, tolerance)


def test_components_stand_where_the_first_column_stood_and_the_inverse_restores_the_order():
    frame = frame_of(correlated(50, 4))
    scaler = ss.fit(frame, ss.PCA("x3", "x1"))
    scaled = scaler.transform(frame)
    assert scaled.columns == ["x0", "x2", "pc0", "pc1"]
    np.testing.assert_allclose(scaler.inverse_transform(scaled.to_numpy()), frame, 1e-9)
    transformer = Transformer(ss.PCA("x3", "x1")).fit(frame.to_numpy())
    assert transformer.get_feature_names_out().tolist() == scaled.columns


def test_fewer_rows_than_columns_give_fewer_components_until_more_come():
    frame = frame_of(correlated(20))
    scaler = ss.fit(frame[:4], ss.PCA())
    assert len(scaler.output_columns) == 4
    assert len(scaler.update(frame[4:]).output_columns) == 6
    assert len(scaler.update(frame[4:], new_categories="ignore").output_columns) == 4


def test_a_component_with_no_variance_is_not_whitened_into_noise():
    frame = frame_of(correlated(100, 2)).with_columns(sum=pl.col("x0") + pl.col("x1"), one=1.0)
    with pytest.warns(ss.StreamscaleWarning, match="'pc2', 'pc3' have no variance"):
        scaled = ss.fit(frame, ss.PCA(whiten=True)).transform(frame).to_numpy()
    np.testing.assert_allclose(scaled.std(axis=0, ddof=1), [1, 1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_missing_value_suggests_impute(gap):
    frame = pl.DataFrame({"a": [1.0, gap, 4, 2], "b": [1, 5, 2, 9]})
    with pytest.raises(ss.DataError, match=r"'a' has missing.*Impute"):
        ss.fit(frame, ss.PCA())
    expected = PCA().fit_transform(frame.fill_nan(None).fill_null(2).to_numpy())
    np.testing.assert_allclose(ss.fit(frame, [ss.Impute(), ss.PCA()]).transform(frame), expected)


def test_rows_with_infinities_are_skipped():
    matrix = correlated(50, 2)
    scaler = fit(frame_of(np.vstack([matrix, [np.inf, 1e6]])), ss.PCA())
    np.testing.assert_allclose(scaler.transform(matrix), PCA().fit_transform(matrix))


@pytest.mark.parametrize(
    ("rows", "factor", "step", "message"),
    [
        (9, 1, ss.PCA(n_components=7), "more than the 6 columns"),
        (3, 1, ss.PCA(n_components=4), "at least 4 rows"),
        (9, 1e200, ss.PCA(), "too far apart"),
    ],
)
def test_what_cannot_be_fitted_says_why(rows, factor, step, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(frame_of(correlated(rows) * factor), step)
