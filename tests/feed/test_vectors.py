"""Arrays, and lists of one length, in matrices and batches."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import streamscale as ss
from streamscale.base.arrow import filtered, taken
from streamscale.base.shapes import from_numpy
from streamscale.sklearn import Transformer

RANDOM = np.random.default_rng(0)
V = RANDOM.normal(5, 2, (40, 3))
V[7] = V[2, 1] = np.nan
A = np.arange(40.0)
EXPECTED = np.column_stack([A / 39, StandardScaler().fit_transform(V), A % 2 == 0, A % 2 == 1])
STEPS = [ss.MinMax("a"), ss.Standard("v", per_element=True), ss.OneHot("word")]
KINDS = [pl.Array(pl.Float64, 3), pl.List(pl.Float64)]


def table(dtype):
    cells = [[None if np.isnan(x) else x for x in row] for row in V]
    cells[7] = None
    return pl.DataFrame({"a": A, "v": pl.Series(cells, dtype=dtype), "word": ["p", "q"] * 20})


def check(found, expected=EXPECTED):
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("given", KINDS)
@pytest.mark.parametrize("fitted", KINDS)
def test_a_vector_is_spread_beside_other_columns(fitted, given, tmp_path):
    scaler, data = ss.fit(table(fitted), STEPS), table(given)
    data.write_parquet(path := tmp_path / "data.parquet")
    for form in (data, data.to_pandas(), data.to_dicts()):
        check(scaler.to_matrix(form))
    check(np.vstack(list(scaler.batches(path, 16, format="numpy"))))
    check(np.vstack([x.toarray() for x in scaler.batches(data, 16, format="sparse")]))
    mixed = np.vstack(list(scaler.batches(path, 16, format="numpy", shuffle=True, where="a > 2")))
    check(mixed[mixed[:, 0].argsort()], EXPECTED[3:])


def test_lists_of_no_one_length_are_refused():
    data = pl.DataFrame({"v": [[1.0, 2.0], [3.0], None]})
    scaler = ss.fit(data, ss.Standard("v"))
    for use in (scaler.to_matrix, lambda x: list(scaler.batches(x, 1, format="numpy"))):
        with pytest.raises(ss.DataError, match="vectors of 2 numbers, but has one of 1"):
            use(data)
        with pytest.raises(ss.DataError, match="no list in 'v'"):
            use(data[2:])


@pytest.mark.parametrize("to_pandas", [False, True])
@pytest.mark.parametrize("dtype", KINDS)
def test_the_transformer_spreads_and_names_a_vector(dtype, to_pandas):
    data = table(dtype).to_pandas() if to_pandas else table(dtype)
    names = ["a", "v_0", "v_1", "v_2", "word_p", "word_q"]
    transformer = Transformer(STEPS)
    check(transformer.fit_transform(data))
    assert transformer.get_feature_names_out().tolist() == names
    check(Transformer(STEPS, sparse_output=True).fit_transform(data).toarray())
    check(Transformer.from_scaler(transformer.scaler_).transform(data))
    check(transformer.inverse_transform(EXPECTED)[:, 1:4].astype(float), V)
    for kind in ("pandas", "polars"):
        result = transformer.set_output(transform=kind).transform(data)
        assert list(result.columns) == names
        check(result.to_numpy())
        check(np.array(transformer.inverse_transform(result)["v"].to_list(), float), V)
    passing = Transformer(ss.MinMax("a")).fit_transform(data[["a", "v"]])
    check(passing, np.column_stack([A / 39, V]))


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_array_column_keeps_its_shape_and_its_mask(shuffle):
    images = RANDOM.normal(size=(50, 2, 3, 4)).astype("f4")
    masks = np.arange(50).repeat(12).reshape(50, 3, 4)
    data = pl.DataFrame({"x": pl.Series(from_numpy(images)), "mask": pl.Series(from_numpy(masks))})
    scaler, seen = ss.fit(data, ss.MaxAbs("x")), []
    options = {"label": "mask", "shuffle": shuffle, "seed": 1}
    for shard in range(2):
        for x, mask in scaler.batches(data, 8, format="numpy", shard=(shard, 2), **options):
            assert (x.dtype, x.flags.writeable, mask.shape[1:]) == (np.float32, True, (3, 4))
            seen += (rows := mask[:, 0, 0].tolist())
            np.testing.assert_allclose(x, images[rows] / abs(images).max(), rtol=1e-6)
    assert sorted(seen) == list(range(50))
    assert (seen != sorted(seen)) == shuffle
    assert next(scaler.batches(data, 8, format="dict", **options))[0]["x"].shape == (8, 2, 3, 4)
    assert scaler.to_matrix(data).shape == (50, 24)


@pytest.mark.parametrize("model", ["linear", "tree", "embedding"])
@pytest.mark.parametrize("dtype", [pl.Array(pl.UInt8, (8, 8)), pl.List(pl.Float64)], ids=str)
def test_auto_makes_features_of_the_digits(dtype, model):
    digits = load_digits()
    pixels = pl.Series(digits.data if dtype == pl.List else digits.images).cast(dtype)
    data, y = pl.DataFrame({"pixels": pixels, "y": digits.target}), digits.target
    x = ss.fit(data[::2], ss.Auto(model=model, target="y")).to_matrix(data.drop("y"))
    learner = ExtraTreesClassifier(30, random_state=0) if model == "tree" else LogisticRegression()
    assert x.shape == (len(y), 64)
    assert learner.fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.92


@pytest.mark.parametrize("model", ["linear", "tree"])
@pytest.mark.parametrize("dtype", KINDS)
def test_auto_takes_vectors_with_gaps(dtype, model, tmp_path):
    data, step = table(dtype).select("v"), ss.Auto(model=model)
    expected = V if model == "tree" else np.nan_to_num(EXPECTED[:, 1:4])
    ss.fit(data, step).save(tmp_path / "v.scaler")
    scaler = ss.load(tmp_path / "v.scaler")
    check(scaler.to_matrix(data), expected)
    check(scaler.to_matrix(data.to_dicts()), expected)
    check(Transformer(step).fit_transform(data.to_pandas()), expected)
    assert "vectors" in scaler.params["note"][0]
    assert len(scaler.params) <= 2
    with pytest.raises(ss.DataError, match="'v'"):
        scaler.to_matrix(pl.DataFrame({"v": [[1.0, 2.0]]}))


def test_auto_drops_uneven_lists_and_large_arrays():
    data = pl.DataFrame(
        {"a": A**0.5, "uneven": [[1.0], [2.0, 3.0]] * 20, "large": np.eye(40, 5000)}
    )
    with pytest.warns(ss.StreamscaleWarning, match="no feature of 'uneven' .*, 'large'"):
        assert ss.fit(data, ss.Auto(model="tree")).output_columns == ["a"]


@pytest.mark.parametrize(
    "pick", [lambda x: taken(x, [0, 2]), lambda x: filtered(x, [True, False, True])]
)
def test_rows_are_picked_from_a_slice_of_nested_arrays(pick):
    cells = np.arange(600).reshape(100, 2, 3)
    assert pick(pa.table({"x": from_numpy(cells)})[4:7])["x"].to_pylist() == cells[4:7:2].tolist()


@pytest.mark.parametrize("where", [None, "y % 3 = 0"])
def test_images_from_zarr_keep_their_labels(where, tmp_path):
    images = RANDOM.integers(0, 256, (100, 3, 128, 128), dtype=np.uint8)
    data = xr.Dataset({"x": (("n", "c", "h", "w"), images), "y": ("n", np.arange(100))})
    data.to_zarr(
        path := tmp_path / "images.zarr",
        consolidated=False,
        encoding={"x": {"chunks": (50, 3, 128, 128)}},
    )
    scaler, seen = ss.fit(path, ss.MaxAbs("x", axis="c")), []
    options = {"format": "numpy", "label": "y", "shuffle": True, "seed": 0, "where": where}
    for shard in range(3):
        for x, y in scaler.batches(path, 8, shard=(shard, 3), **options):
            np.testing.assert_array_equal(np.rint(x * 255), images[y])
            seen += y.tolist()
    assert sorted(seen) == list(range(0, 100, 3 if where else 1))
