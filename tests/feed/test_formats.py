"""What batches and matrices hold, beside hand-made numbers and scikit-learn's."""

import pickle
import tracemalloc
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import OneHotEncoder

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.support import fit, lake_of

NAN = np.nan
DATA = pl.DataFrame(
    {
        "id": [10, 11, 12, 13],
        "x": [0.0, None, 2.0, 4.0],
        "city": ["Oslo", "Lima", None, "Oslo"],
        "tags": [["new", "new", "big"], ["new"], None, []],
        "size": ["S", None, "L", "S"],
        "y": ["no", "yes", "no", "yes"],
    }
)
STEPS = [ss.MinMax("x"), ss.OneHot("city", "tags"), ss.Ordinal("size")]
SCALER = fit(DATA, STEPS)
MATRIX = np.array(
    [  # x, Lima, Oslo, null, big, new, size
        [0.0, 0, 1, 0, 1, 1, 1],
        [NAN, 1, 0, 0, 0, 1, NAN],
        [0.5, 0, 0, 1, 0, 0, 0],
        [1.0, 0, 1, 0, 0, 0, 1],
    ]
)
FORMATS = ["polars", "arrow", "numpy", "sparse", "dict"]


def only_batch(scaler, data, form, **options):
    [batch] = scaler.batches(data, len(data), format=form, **options)
    return batch


def as_matrix(features):
    if isinstance(features, dict | pa.Table):
        features = pl.DataFrame(features)
    if isinstance(features, pl.DataFrame):
        return features.to_numpy()
    return features if isinstance(features, np.ndarray) else features.toarray()


def test_a_dense_batch_is_the_outputs_in_order(tmp_path):
    batches = list(SCALER.batches(lake_of(tmp_path, DATA[::-1, ::-1], 2), 3, format="numpy"))
    assert_array_equal(np.vstack(batches), MATRIX[::-1], strict=True)
    assert all(batch.flags.c_contiguous and batch.flags.writeable for batch in batches)


def test_a_sparse_batch_stores_nan_and_no_zero():
    batch = only_batch(SCALER, DATA, "sparse")
    assert_array_equal(batch.toarray(), MATRIX, strict=True)
    assert (batch.format, batch.nnz) == ("csr", np.count_nonzero(MATRIX))
    assert batch.has_canonical_format and batch.indices.dtype == batch.indptr.dtype == np.int32


def test_frames_keep_the_columns_that_pass_through():
    assert_frame_equal(only_batch(SCALER, DATA, "polars"), SCALER.transform(DATA))
    assert_frame_equal(pl.DataFrame(only_batch(SCALER, DATA, "arrow")), SCALER.transform(DATA))


def test_a_dict_has_the_outputs_and_any_column_that_is_named():
    assert list(only_batch(SCALER, DATA, "dict")) == SCALER.output_columns
    batch = only_batch(SCALER, DATA, "dict", columns=["size", "id", "x"])
    expected = {"id": [10, 11, 12, 13], "x": MATRIX[:, 0], "size": [1, 2, 0, 1]}
    assert list(batch) == list(expected)
    for name, values in expected.items():
        assert_array_equal(batch[name], np.array(values), strict=True)


def test_a_dict_has_the_same_types_with_and_without_gaps():
    data = pl.DataFrame({"n": [1, -200], "pair": [[1.0, 3.0], None], "tags": [["a", "b"], None]})
    data = data.cast({"pair": pl.Array(pl.Float64, 2)})
    scaler = fit(data, [ss.Missing("n", values=[-200]), ss.MinMax("pair"), ss.Ordinal("tags")])
    full, gaps = scaler.batches(data, 1, format="dict")
    for batch, n, pair, tags in [(full, 1.0, [0.0, 1.0], [0, 1]), (gaps, NAN, [NAN, NAN], [])]:
        assert_array_equal(batch["n"], np.array([n]), strict=True)
        assert_array_equal(batch["pair"], np.array([pair]), strict=True)
        assert_array_equal(batch["tags"][0], np.array(tags, np.int64), strict=True)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("steps", "label", "expected"),
    [
        ([], "y", ["no", "yes", "no", "yes"]),
        ([ss.Ordinal("y")], "y", [0, 1, 0, 1]),
        ([ss.OneHot("y")], "y", ["no", "yes", "no", "yes"]),
        ([ss.OneHot("y")], "y_yes", [0, 1, 0, 1]),
        ([ss.Impute("y", strategy="most_frequent", indicator=True)], "y", list(DATA["y"])),
        ([ss.Derive(won="y = 'yes'")], "won", [False, True, False, True]),
    ],
)
@pytest.mark.parametrize("columns", [None, ["x"]])
def test_nothing_made_from_the_label_is_a_feature(form, steps, label, expected, columns):
    data = DATA["x", "y"]
    scaler = fit(data, [ss.MinMax("x"), *steps])
    features, labels = only_batch(scaler, data, form, label=label, columns=columns)
    assert_array_equal(as_matrix(features), MATRIX[:, :1])
    assert np.asarray(labels).tolist() == expected


def test_a_label_that_went_into_a_feature_is_refused():
    scaler = fit(DATA, [ss.Derive(gap="id - x"), ss.Standard("gap")])
    with pytest.raises(ss.UsageError, match="label 'x' would leak into 'gap'"):
        scaler.batches(DATA, 2, format="numpy", label="x")


def test_a_missing_label_is_nan_or_an_error():
    assert_array_equal(only_batch(SCALER, DATA, "numpy", label="x")[1], MATRIX[:, 0])
    with pytest.raises(ss.DataError, match="'size' has missing values"):
        only_batch(SCALER, DATA, "numpy", label="size")
    with pytest.raises(ss.DataError, match="no column 'why'"):
        SCALER.batches(DATA, 2, label="why")


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        DATA[:, ::-1].lazy(),
        DATA.to_pandas(),
        DATA.to_arrow(),
        DATA.to_arrow().to_batches()[0],
        DATA.with_columns(city_Oslo=pl.lit("in the way")),
        DATA[:, ::-1].to_dicts(),
        DATA.to_pandas().to_dict("records"),
    ],
    ids=type,
)
def test_to_matrix_takes_any_frame_or_records(data):
    matrix = pickle.loads(pickle.dumps(SCALER)).to_matrix(data)
    assert_array_equal(matrix, MATRIX, strict=True)
    assert matrix.flags.c_contiguous and matrix.flags.writeable


def test_to_matrix_takes_one_row_or_none():
    for record in DATA.row(1, named=True), DATA.to_pandas().iloc[1]:
        assert_array_equal(SCALER.to_matrix(record), MATRIX[1:2], strict=True)
    assert SCALER.to_matrix([]).shape == SCALER.to_matrix(DATA.clear()).shape == (0, 7)
    assert SCALER.select("x").to_matrix(np.array([1, 2])).tolist() == [[0.25], [0.5]]


@pytest.mark.parametrize("data", [DATA[:, :2], DATA[:, :2].to_pandas(), {"x": 1}], ids=type)
def test_to_matrix_names_a_column_that_is_absent(data):
    with pytest.raises(ss.DataError, match="no column 'city'"):
        SCALER.select("x", "city").to_matrix(data)


def test_to_matrix_reads_no_files(tmp_path):
    with pytest.raises(ss.UsageError, match="take batches"):
        SCALER.to_matrix(lake_of(tmp_path, DATA, 1))


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [(pl.Float64, None, "f8"), (pl.Float32, None, "f4"), (pl.Float64, "float32", "f4")],
)
def test_a_matrix_has_the_scalers_type(stored, asked, expected):
    data = DATA.cast({"x": stored})
    scaler = fit(data, STEPS, dtype=asked)
    for matrix in scaler.to_matrix(data), only_batch(scaler, data, "sparse").toarray():
        assert_array_equal(matrix, MATRIX.astype(expected), strict=True)


def test_booleans_and_decimals_are_numbers():
    data = pl.DataFrame({"flag": [True, None], "price": [Decimal("1.50"), Decimal(0)]})
    scaler = fit(data, [ss.Derive(twin="flag"), ss.Missing("price", values=[0])])
    for given in data, data.to_dicts(), data.to_pandas().convert_dtypes().to_dict("records"):
        assert_array_equal(scaler.to_matrix(given), [[1, 1.5], [NAN, NAN]])


def test_large_codes_are_never_rounded():
    data, steps = DATA.cast({"x": pl.Float32}), [ss.MinMax("x"), ss.Hash("y", n_buckets=2**30)]
    assert_array_equal(
        fit(data, steps).to_matrix(data)[:, 1], fit(data, steps).transform(data)["y"]
    )
    with pytest.raises(ss.UsageError, match="float32 would merge some"):
        fit(data, steps, dtype="float32").to_matrix(data)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (ss.Cross("size", "y"), "'size_x_y' comes out as String"),
        (ss.Derive(twin="day"), "'twin' comes out as Date"),
        (ss.Ordinal("tags"), "the lists in 'tags'"),
    ],
)
def test_a_matrix_refuses_what_is_not_a_number(step, cause):
    data = DATA.with_columns(day=date(2024, 1, 1))
    scaler = fit(data, step)
    for attempt in (
        lambda: scaler.to_matrix(data),
        lambda: scaler.batches(data, 2, format="sparse"),
        lambda: scaler.to_onnx(matrix=True),
    ):
        with pytest.raises(ss.UsageError, match=cause):
            attempt()


@pytest.mark.parametrize(
    ("steps", "rows", "size"),
    [  # The rows are those of L, S, an unseen value and a missing one.
        ([ss.Ordinal("size")], [0, 1, 3, 2], 4),
        ([ss.Ordinal("size", start=2, unknown_value=0, missing_value=1)], [2, 3, 0, 1], 4),
        ([ss.Ordinal("size", unknown_value=None)], [0, 1, 2, 2], 3),
        ([ss.Ordinal("size", unknown_value=5, missing_value=-2)], [0, 1, 5, 6], 8),
        ([ss.Ordinal("size", min_frequency=2, unknown="infrequent")], [1, 0, 1, 2], 3),
        ([ss.Impute("size", strategy="most_frequent"), ss.Ordinal("size")], [0, 1, 2, 1], 3),
        ([ss.Ordinal("size"), ss.Impute("size", strategy="constant", value=7)], [0, 1, 8, 7], 9),
        ([ss.Hash("size", n_buckets=1)], [0, 0, 0, 1], 2),
    ],
)
def test_every_code_has_a_row_of_its_table(steps, rows, size):
    scaler = fit(DATA, steps)
    batch = only_batch(scaler, pl.DataFrame({"size": ["L", "S", "XL", None]}), "dict")
    assert (batch["size"].tolist(), scaler.cardinalities) == (rows, {"size": size})


def test_columns_that_share_a_vocabulary_share_a_table():
    steps = [ss.Impute("y", strategy="most_frequent"), ss.Ordinal("y", "size", "tags", shared=True)]
    scaler = fit(DATA, [*steps, ss.Bins("x", n_bins=2), ss.OneHot("city"), ss.Standard("id")])
    assert scaler.cardinalities == {"x": 3, "tags": 8, "size": 8, "y": 8}


def test_a_wide_block_is_never_dense():
    users = np.random.default_rng(0).permutation(20_000).astype(str)
    data = pl.DataFrame({"user": users, "ad": users})
    steps = [
        ss.Hash("ad", n_buckets=30_000),
        ss.OneHot("ad"),
        ss.OneHot("user", max_categories=10**5),
    ]
    scaler = fit(data, steps)
    tracemalloc.start()
    batch = only_batch(scaler, data, "sparse")
    through_sklearn = Transformer.from_scaler(scaler, sparse_output=True).transform(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # At a byte a cell, it would take 1,000 MB.
    hashed = FeatureHasher(30_000, input_type="string", alternate_sign=False)
    for matrix in batch, through_sklearn:
        assert (matrix[:, :20_000] != OneHotEncoder().fit_transform(users[:, None])).nnz == 0
        assert (matrix[:, 20_000:] != hashed.transform(users[:, None])).nnz == 0
