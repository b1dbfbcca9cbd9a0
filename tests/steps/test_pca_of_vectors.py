"""PCA of one column of arrays or lists gives scikit-learn's numbers."""

import numpy as np
import polars as pl
import pytest
from sklearn.decomposition import PCA

import streamscale as ss
from streamscale.base.shapes import from_numpy, to_numpy

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(700, 72)) @ RANDOM.normal(size=(72, 72)) + 1e6
KINDS = {
    "array": lambda x: pl.Series(from_numpy(x)),
    "image": lambda x: pl.Series(from_numpy(x.reshape(-1, 2, 6, 6))),
    "list": lambda x: pl.Series(x.tolist()),
}


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_scikit_learn_by_every_route(kind, whiten, tmp_path):
    data, step = pl.DataFrame({"v": KINDS[kind](X)}), ss.PCA("v", n_components=5, whiten=whiten)
    theirs = PCA(5, whiten=whiten, svd_solver="full").fit(X)
    ss.fit(data, step).save(tmp_path / "pca.scaler")
    first, scaler = ss.fit(data[:300], step), ss.load(tmp_path / "pca.scaler")
    for one in (scaler, first.update(data[300:]), first.merge(ss.fit(data[300:], step))):
        np.testing.assert_allclose(one.to_matrix(data), theirs.transform(X), atol=1e-6)
    result = scaler.transform(data)
    assert scaler.transform(data.lazy()).collect().equals(result)
    assert scaler.transform_row(data.row(3, named=True)) == result.row(3, named=True)
    back = scaler.inverse_transform(result)
    assert back.schema == data.schema
    assert scaler.inverse_transform(result.lazy()).collect().equals(back)
    restored = np.array(back["v"].to_list()).reshape(X.shape)
    np.testing.assert_allclose(restored, theirs.inverse_transform(result.to_numpy()), atol=1e-6)


@pytest.mark.parametrize("dtype", [pl.Array(pl.Float32, 2), pl.List(pl.Float32)])
def test_a_null_cell_is_skipped_and_stays_null(dtype):
    data = pl.DataFrame({"v": [[-3, -4], None, [0, 0], [3, 4]]}, {"v": dtype})
    scaler = ss.fit(data, ss.PCA("v", n_components=1))
    result = scaler.transform(data)
    assert result["pc0"].to_list() == [-5, None, 0, 5]
    assert scaler.inverse_transform(result).equals(data)
    assert scaler.transform_row({"v": None}) == {"pc0": None}
    gappy = pl.DataFrame({"v": [[1, None], [3, 4]]}, {"v": dtype})
    assert scaler.transform(gappy)["pc0"].to_list() == [None, 5]
    with pytest.raises(ss.DataError, match="PCA needs every value"):
        ss.fit(pl.concat([data, gappy]), ss.PCA("v"))


def test_weights_count_as_repeated_rows():
    weights = RANDOM.integers(1, 4, len(X))
    data = pl.DataFrame({"v": KINDS["array"](X), "w": weights})
    scaler = ss.fit(data, ss.PCA("v", n_components=3), weight="w")
    theirs = PCA(3, svd_solver="full").fit(X.repeat(weights, axis=0))
    np.testing.assert_allclose(scaler.to_matrix(data), theirs.transform(X), atol=1e-6)
    assert to_numpy(scaler.inverse_transform(scaler.transform(data))["v"]).shape == X.shape


def test_refusals_name_the_cause():
    data = pl.DataFrame({"v": [[1.0, 2.0], [2.0, 5.0], [1.0, 2.0, 3.0]], "x": [1, 2, 3]})
    with pytest.raises(ss.DataError, match=r"'v' is taken as vectors of 2 .* one of 3"):
        ss.fit(data, ss.PCA("v"))
    scaler = ss.fit(data[:2], ss.PCA("v"))
    for use in (lambda: scaler.transform(data), lambda: scaler.transform_row({"v": [1, 2, 3]})):
        with pytest.raises(ss.DataError, match="has one of 3"):
            use()
    with pytest.raises(ss.DataError, match="vectors of 2 and of 3"):
        scaler.update(data[2:])
    with pytest.raises(ss.UsageError, match="one column of vectors"):
        ss.fit(data, ss.PCA("v", "x"))
    with pytest.raises(ss.UsageError, match="more than the 2 elements"):
        ss.fit(data[[0, 1, 0]], ss.PCA("v", n_components=3))
    with pytest.raises(ss.UsageError, match="up to 4,096 elements"):
        ss.fit(pl.DataFrame({"v": np.zeros((2, 5000))}), ss.PCA("v"))
