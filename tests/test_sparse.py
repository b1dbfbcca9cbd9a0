import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse
from sklearn import preprocessing as sk
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import streamscale as ss
from streamscale.sklearn import Transformer

pytestmark = pytest.mark.filterwarnings("ignore::streamscale.StreamscaleWarning")

MAX_ABS, STANDARD, ROBUST = ss.MaxAbs(), ss.Standard(center=False), ss.Robust(center=False)
ORACLES = [
    ([MAX_ABS], [sk.MaxAbsScaler()]),
    ([STANDARD], [sk.StandardScaler(with_mean=False)]),
    ([ROBUST], [sk.RobustScaler(with_centering=False)]),
    *(([ss.Normalize(norm=norm)], [sk.Normalizer(norm)]) for norm in ("l1", "l2", "max")),
    ([ss.Normalize(), STANDARD], [sk.Normalizer(), sk.StandardScaler(with_mean=False)]),
    ([MAX_ABS, ss.Normalize()], [sk.MaxAbsScaler(), sk.Normalizer()]),
]
CHAINS = [[MAX_ABS], [ROBUST], [ss.Log(), STANDARD], [STANDARD, ss.Normalize(), ss.Log()]]
KINDS = [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array, sparse.csc_array]


def dense(rows=120, seed=0):
    """Return columns that run from empty to full, with an empty row."""
    rng = np.random.default_rng(seed)
    values = rng.normal(1, 4, (rows, 7)) * (rng.random((rows, 7)) < np.linspace(0, 1, 7))
    values[3] = 0
    return values


def close(found, expected, rtol=1e-12):
    found, expected = (x.toarray() if sparse.issparse(x) else x for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-14)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("steps", "theirs"), ORACLES, ids=repr)
def test_the_numbers_are_scikit_learns_in_the_same_kind(steps, theirs, kind):
    new = kind(dense(seed=1))
    expected = make_pipeline(*theirs).fit(kind(dense())).transform(new)
    for fitted in (kind(dense()), dense()):
        scaler = ss.fit(fitted, steps)
        found = scaler.transform(new)
        assert type(found) is kind
        close(found, expected)
        assert np.array_equal(found.toarray(), scaler.transform(new.toarray()))


@pytest.mark.parametrize("kind", KINDS)
def test_the_inverse_restores_the_matrix(kind):
    matrix = kind(dense())
    for fitted in (matrix, dense()):
        scaler = ss.fit(fitted, [ss.Log(), STANDARD])
        back = scaler.inverse_transform(scaler.transform(matrix))
        assert type(back) is kind
        close(back, matrix)
        close(scaler.inverse_transform(scaler.transform(dense())), matrix)


@pytest.mark.parametrize("kind", KINDS)
def test_untidy_storage_counts_as_its_dense_form_and_is_left_alone(kind):
    parts = [4.0, 1.0, -3.0, 0.0, np.nan, 2.0, 7.0], [2, 0, 2, 1, 0, 1, 1], [0, 3, 5, 7]
    matrix = kind(tuple(map(np.array, parts)), shape=(3, 3))
    scaler = ss.fit(matrix, STANDARD)
    found = scaler.transform(matrix)
    close(found, sk.StandardScaler(with_mean=False).fit_transform(matrix.toarray()))
    assert scaler.params["missing"].sum() == 1
    found.data[:], found.indices[:] = 0, 0
    np.testing.assert_equal((matrix.data, matrix.indices, matrix.indptr), parts)


@pytest.mark.parametrize("layout", ["coo", "lil", "dok", "bsr", "csr"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32"])
def test_other_layouts_and_types(layout, dtype):
    values = abs(dense()).astype(dtype)
    matrix = sparse.csr_array(values).asformat(layout)
    found = ss.fit(matrix).transform(matrix)
    assert (found.format, found.dtype) == ("csr", "f4" if dtype == "float32" else "f8")
    close(found, sk.maxabs_scale(values.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("steps", CHAINS, ids=repr)
def test_it_is_the_scaler_of_the_dense_form(steps, tmp_path):
    matrix, plain = sparse.csr_array(dense()), ss.fit(dense(), steps)
    frame = pl.DataFrame(dense(seed=1), [f"x{n}" for n in range(7)])
    ss.fit(matrix, steps).save(tmp_path / "a")
    scaler = pickle.loads(pickle.dumps(ss.load(tmp_path / "a")))
    assert repr(scaler) == repr(plain)
    assert_frame_equal(scaler.params, plain.params)
    assert_frame_equal(scaler.transform(frame), plain.transform(frame))
    assert scaler.transform_row(row := frame.row(0, named=True)) == pytest.approx(
        plain.transform_row(row)
    )
    assert_frame_equal(scaler.drift(matrix * 3), plain.drift(dense() * 3))
    close(scaler.to_matrix(matrix), expected := plain.transform(dense()))
    close(np.vstack(list(scaler.batches(matrix, 50, format="numpy"))), expected)
    scaler.select(pl.selectors.all()).save(tmp_path / "b")
    assert_frame_equal(ss.load(tmp_path / "b").params, plain.params)


@pytest.mark.parametrize("steps", CHAINS, ids=repr)
def test_streams_updates_and_merges_give_the_whole_fit(steps):
    values, whole = dense(), ss.fit(dense(), steps).params
    halves = values[:50], values[50:]
    head, tail = map(sparse.csr_array, halves)
    found = [ss.fit([head, tail], steps), ss.fit(iter([head, tail[:0], tail.tocsc()]), steps)]
    found.append(ss.fit([halves[0], tail], steps))
    for one in (head, halves[0]):
        for other in (tail, halves[1]):
            first = ss.fit(one, steps)
            found += [first.update(other), first.merge(ss.fit(other, steps))]
    for scaler in found:
        assert_frame_equal(scaler.params, whole)
    close(sparse.vstack(list(found[0].transform(iter([head, tail])))), found[0].transform(values))


def test_exact_quantiles_count_the_zeros_over_several_batches():
    matrix = sparse.random_array((500_000, 3), density=0.6, format="csr", rng=0)
    scaler = ss.fit(matrix, ROBUST, exact=True)
    close(
        scaler.params["scale"], np.diff(np.percentile(matrix.toarray(), [25, 75], axis=0).T)[:, 0]
    )
    assert scaler.passes > 1


def test_a_wide_matrix_is_never_made_dense():
    matrix = sparse.random_array((100_000, 50_000), density=2e-5, format="csr", rng=0)
    scaler = pickle.loads(pickle.dumps(ss.fit(matrix, STANDARD).update(matrix)))
    close(scaler.params["scale"], sk.StandardScaler(with_mean=False).fit(matrix).scale_, 1e-9)
    assert scaler.params["column"][-1] == scaler.output_columns[-1] == "x49999"
    assert scaler.transform(matrix).nnz == matrix.nnz
    with pytest.raises(ss.UsageError, match="50,000 columns of a sparse matrix dense"):
        ss.fit(matrix, ss.Impute())


def test_named_columns_filters_and_other_steps_that_keep_zeros():
    values = dense()
    values[::9, 4] = np.nan
    steps, options = [ss.Impute("x4"), ss.MaxAbs("x4", "x5")], {"where": "x6 > 0"}
    found = ss.fit(matrix := sparse.csr_array(values), steps, **options).transform(matrix)
    close(found, ss.fit(values, steps, **options).transform(values))


@pytest.mark.parametrize("step", [ss.Standard(), ss.Robust(), ss.MinMax(), ss.PCA(), ss.Bins()])
def test_a_step_that_fills_zeros_is_refused_by_name(step):
    matrix = sparse.csr_array(dense())
    with pytest.raises(ss.UsageError, match=f"{type(step).__name__}.* zeros of a sparse"):
        ss.fit(matrix, step)
    with pytest.raises(ss.UsageError, match=f"The {step.name} step .* zeros of a sparse"):
        ss.fit(dense(), step).transform(matrix)


def test_a_scaler_of_one_column_of_vectors_takes_a_sparse_matrix():
    frame, matrix = pl.DataFrame({"v": dense()}), sparse.csc_array(dense())
    close(ss.fit(frame, ss.MaxAbs("v", axis=1)).transform(matrix), sk.maxabs_scale(dense()))
    with pytest.raises(ss.UsageError, match="zeros of a sparse"):
        ss.fit(frame, ss.Standard("v", axis=1)).transform(matrix)


def test_wrong_shapes_are_refused():
    matrix = sparse.csr_array(dense())
    scaler, narrow = ss.fit(matrix), matrix[:, :3]
    for call in (scaler.transform, scaler.update, ss.fit(dense(), MAX_ABS).transform):
        with pytest.raises(ss.DataError, match="has 3 columns, but the scaler takes 7"):
            call(narrow)
    with pytest.raises(ss.DataError, match="has 3 columns, but the scaler takes 7"):
        scaler.merge(ss.fit(narrow))
    for bad, words in [
        ([matrix, narrow], "Batch 2 has 3 columns"),
        (matrix[:0], "no rows"),
        (matrix * 1j, "real numbers"),
        (sparse.coo_array(np.ones(3)), "rows and columns"),
    ]:
        with pytest.raises(ss.DataError, match=words):
            ss.fit(bad)


def test_the_transformer_weighs_rows_as_scikit_learn_does():
    matrix, weights = sparse.csr_matrix(dense()), np.arange(120) % 4 / 2
    ours, theirs = Transformer(STANDARD), sk.StandardScaler(with_mean=False)
    for each in (ours, theirs):
        each.fit(matrix[:50], sample_weight=weights[:50])
        each.partial_fit(matrix[50:], sample_weight=weights[50:])
    close(found := ours.transform(matrix), theirs.transform(matrix))
    close(ours.transform(dense()), found)
    back = ours.inverse_transform(found)
    assert sparse.issparse(back)
    close(back, matrix)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_the_transformer_passes_scikit_learns_checks():
    assert Transformer(STANDARD).__sklearn_tags__().input_tags.sparse
    estimator_checks.check_estimator(Transformer(STANDARD))


def test_a_wide_matrix_is_never_named_column_by_column(monkeypatch, tmp_path):
    matrix = sparse.eye_array(20, 6_000, format="csr") * 4
    with pytest.warns(
        ss.StreamscaleWarning, match="^The sparse matrix varies .* 20 of its columns"
    ):
        ss.fit(matrix, ROBUST)
    scaler = ss.fit(matrix, MAX_ABS)
    monkeypatch.setattr("streamscale.scaler.unpacked", None)
    close(scaler.to_matrix(matrix), np.eye(20, 6_000))
    with pytest.raises(ss.UsageError, match="6,000 columns"):
        scaler.batches(matrix, 4)
    with pytest.raises(ss.UsageError, match="6,000 columns"):
        scaler.write([matrix], tmp_path / "out")
    with pytest.raises(ss.UsageError, match="6,000 columns"):
        scaler.drift(matrix)
