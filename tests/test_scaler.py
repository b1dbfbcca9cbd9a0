"""The public surface, and what each kind of input turns into."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
import streamscale.accumulators
import streamscale.sklearn
from streamscale.fitting import strips
from tests.support import ROOT, fit, lake_of, put, run_python, sample

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")]
FRAME = sample()
SCALER = ss.fit(FRAME, STEPS)
EXPECTED = SCALER.transform(FRAME)


def describe_surface():
    def call(name, function):
        signature = inspect.signature(function)
        bare = [
            p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
        ]
        return f"{name}{inspect.Signature(bare)}"

    lines = []
    for name in ss.__all__:
        member = getattr(ss, name)
        is_called = (
            callable(member)
            and name not in ("Scaler", "Step")
            and not name.endswith(("Error", "Warning"))
        )
        lines.append(call(name, member) if is_called else name)
    for name, member in sorted(vars(ss.Scaler).items()):
        if not name.startswith("_"):
            lines.append(call(f"Scaler.{name}", member) if callable(member) else f"Scaler.{name}")
    lines += [f"accumulators.{name}" for name in streamscale.accumulators.__all__]
    return [*lines, call("sklearn.Transformer", streamscale.sklearn.Transformer)]


def test_the_public_surface_is_the_listed_one():
    """Lines may be added to the list, and arguments to a line. None may be removed or changed."""
    assert (
        describe_surface() == (ROOT / "tests/fixtures/public-surface.txt").read_text().splitlines()
    )


class OnlyStream:
    def __init__(self, table):
        self.__arrow_c_stream__ = table.__arrow_c_stream__


def ipc_stream(path):
    with pa.ipc.new_stream(path, FRAME.to_arrow().schema) as stream:
        stream.write_table(FRAME.to_arrow(), max_chunksize=300)
    return path


SOURCES = {
    "lazy": lambda _: FRAME.lazy(),
    "pandas": lambda _: FRAME.to_pandas(),
    "pandas objects": lambda _: FRAME.to_pandas().astype({"city": object}),
    "pandas categories": lambda _: FRAME.to_pandas().astype({"city": "category"}),
    "table": lambda _: FRAME.to_arrow(),
    "batch": lambda _: FRAME.to_arrow().to_batches()[0],
    "reader": lambda _: FRAME.to_arrow().to_reader(77),
    "C stream": lambda _: OnlyStream(FRAME.to_arrow()),
    "generator of batches": lambda _: iter(FRAME.to_arrow().to_batches(13)),
    "list of frames": lambda _: [FRAME[:5], FRAME[5:900].to_pandas(), FRAME[900:].lazy()],
    "dataset": lambda path: ds.dataset(put(path / "a.parquet", FRAME)),
    "file": lambda path: put(path / "a.parquet", FRAME, row_group_size=300),
    "folder": lambda path: lake_of(path, FRAME, 3),
    "glob": lambda path: f"{lake_of(path, FRAME, 3)}/*/*.parquet",
    "list of paths": lambda path: sorted(lake_of(path, FRAME, 3).iterdir()),
    "IPC file": lambda path: FRAME.write_ipc(path / "a.arrow", compression="zstd") or path,
    "IPC stream": lambda path: ipc_stream(path / "a.arrows"),
    "CSV": lambda path: FRAME.write_csv(path / "a.csv") or path / "a.csv",
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_bits_and_the_same_lake(kind, tmp_path):
    (folder := tmp_path / "in").mkdir()
    assert ss.fit(SOURCES[kind](folder), STEPS).params.equals(SCALER.params)
    assert SCALER.write(SOURCES[kind](folder), tmp_path / "out").rows == len(FRAME)
    assert pl.read_parquet(tmp_path / "out").drop("day", strict=False).equals(EXPECTED)


def test_bits_depend_on_neither_threads_nor_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(strips, "_PIECE_ROWS", 1000)
    monkeypatch.setattr(strips, "_SORTED_ROWS", 300)
    frame = sample(40_000)
    lake, steps = lake_of(tmp_path, frame, 9, row_group_size=700), [*STEPS, ss.Robust("id", by="n")]
    first = fit(lake, steps, threads=1).params
    assert all(fit(lake, steps, threads=threads).params.equals(first) for threads in (2, 7))
    first = fit(frame, steps).params
    assert all(
        fit(frame.to_arrow().to_reader(size), steps, threads=3).params.equals(first)
        for size in (333, 9999)
    )


def test_batches_may_widen_but_not_conflict():
    batches = [{"x": [None], "c": [1]}, {"x": [1], "c": [1]}, {"x": [2.5], "c": [1.0]}]
    scaler = ss.fit(map(pl.DataFrame, batches), [ss.MaxAbs("x"), ss.OneHot("c")])
    assert scaler.transform_row({"x": 5, "c": 1}) == {"x": 2, "c_1": 1}
    with pytest.raises(ss.DataError, match=r"'x'.*batch 2"):
        ss.fit(map(pl.DataFrame, [{"x": [1]}, {"x": ["a"]}]), ss.MaxAbs("x"))


@pytest.mark.parametrize(
    "source", [FRAME.clear(), [], iter([FRAME.clear()]), FRAME.to_pandas()[:0]]
)
def test_no_rows_is_an_error(source):
    with pytest.raises(ss.DataError, match="no rows"):
        ss.fit(source, STEPS)


@pytest.mark.parametrize("source", [42, {"x": [1]}, [1, 2], ""])
def test_what_is_not_a_source_is_refused(source):
    with pytest.raises(ss.UsageError):
        ss.fit(source)


def test_the_kind_that_came_in_goes_out(lake):
    table = FRAME.to_arrow()
    kinds = [
        (FRAME.lazy(), pl.LazyFrame),
        (table, pa.Table),
        (table.to_batches()[0], pa.RecordBatch),
        (table.to_reader(99), pa.RecordBatchReader),
        (OnlyStream(table), pa.RecordBatchReader),
        (FRAME.to_pandas(), pd.DataFrame),
        (lake, pl.LazyFrame),
    ]
    for data, kind in kinds:
        result = SCALER.transform(data)
        assert isinstance(result, kind)
        frame = result.collect() if kind is pl.LazyFrame else pl.DataFrame(result)
        assert frame.drop("day", strict=False).equals(EXPECTED)
    assert pl.concat(SCALER.transform(FRAME.iter_slices(700))).equals(EXPECTED)


def test_a_reader_is_read_only_as_its_result_is():
    read = []
    batches = (read.append(batch) or batch for batch in FRAME.to_arrow().to_batches(100))
    result = SCALER.transform(pa.RecordBatchReader.from_batches(FRAME.to_arrow().schema, batches))
    assert not read
    assert len(result.read_next_batch()) == 100 and len(read) == 1


def test_a_path_gives_a_lazy_frame_that_takes_any_query(lake):
    lazy, whole = SCALER.transform(lake), SCALER.transform(pl.read_parquet(lake))
    for query in (
        lambda f: f.head(700),
        lambda f: f.select(pl.len()),
        lambda f: f.filter(pl.col("n") > 3, day=2).select("x").head(9),
        lambda f: f.head(600).filter(n=2),
        lambda f: f.select("day", "id").tail(3),
    ):
        assert_frame_equal(query(lazy).collect(), query(whole))


def test_pandas_keeps_its_index_labels_and_other_columns():
    frame = pd.DataFrame(
        {0: [1.0, 3.0], "mixed": [1, "a"], "c": ["p", "q"]}, index=pd.Index([7, 7], name="i")
    )
    result = ss.fit(frame, [ss.Standard("0"), ss.OneHot("c")]).transform(frame)
    expected = pd.DataFrame(
        {0: [-1.0, 1.0], "mixed": [1, "a"], "c_p": np.uint8([1, 0]), "c_q": np.uint8([0, 1])},
        index=frame.index,
    )
    pd.testing.assert_frame_equal(result, expected)


def test_arrays_go_in_and_out_by_position():
    scaler, matrix = SCALER.drop("city"), FRAME.select("x", "heavy").to_numpy()
    np.testing.assert_array_equal(scaler.transform(matrix), EXPECTED.select("x", "heavy"))
    np.testing.assert_array_equal(scaler.transform(matrix[0]), EXPECTED.select("x", "heavy").row(0))
    np.testing.assert_allclose(scaler.inverse_transform(scaler.transform(matrix)), matrix)
    np.testing.assert_array_equal(SCALER.transform(FRAME.to_numpy()), EXPECTED)
    np.testing.assert_allclose(ss.fit(matrix, ss.Standard()).transform(matrix).std(axis=0), 1)
    with pytest.raises(ss.DataError, match="has 3 columns, but the scaler takes 2"):
        scaler.transform(np.zeros((1, 3)))


def test_select_unscales_a_target_and_drop_serves_rows_without_it():
    target = SCALER.select("x")
    for predictions in (
        EXPECTED["x"].to_numpy(),
        EXPECTED["x"].alias("guess"),
        EXPECTED["x"].to_pandas(),
        EXPECTED.select("x"),
    ):
        result = target.inverse_transform(predictions)
        assert type(result) is type(predictions)
        np.testing.assert_allclose(np.asarray(result).ravel(), FRAME["x"])
    assert SCALER.drop("x").transform(FRAME.drop("x")).equals(EXPECTED.drop("x"))
    with pytest.raises(ss.DataError, match="Did you mean 'city'"):
        SCALER.select("cty")


def test_batches_have_one_size_and_keep_order(lake):
    batches = list(SCALER.batches(lake, 128, where="n > 1", columns=["id", "city"]))
    assert {len(batch) for batch in batches[:-1]} == {128}
    assert pl.concat(batches).equals(EXPECTED.filter(pl.col("n") > 1).select("id", "^city_.*$"))
    endless = (FRAME for _ in iter(int, 1))
    assert len(next(SCALER.batches(endless, 10))) == 10


def test_members():
    assert (SCALER.rows, SCALER.passes, SCALER.categories("city")) == (
        2000,
        1,
        ["Lima", "Oslo", "Pune"],
    )
    assert SCALER.input_columns == ["x", "heavy", "city"]
    assert SCALER.output_columns == ["x", "heavy", "city_Lima", "city_Oslo", "city_Pune"]
    assert SCALER.params.select("step", "column", "count", "missing", "rank_error").rows() == [
        ("standard", "x", 2000, 0, None),
        ("robust", "heavy", 2000, 0, 0),
        ("one_hot", "city", 2000, 0, None),
    ]


def test_a_scaler_is_immutable_picklable_and_thread_safe():
    with pytest.raises(AttributeError, match="immutable"):
        SCALER.rows = 1
    copy = pickle.loads(pickle.dumps(SCALER))
    with ThreadPoolExecutor(8) as pool:
        assert pl.concat(pool.map(copy.transform, FRAME.iter_slices(50))).equals(EXPECTED)


def test_serving_imports_nothing_heavy(tmp_path):
    SCALER.save(tmp_path / "saved")
    code = """
import sys, streamscale
streamscale.load(sys.argv[1]).transform_row({"x": 1, "heavy": 2, "city": "Oslo"})
print(sorted({"dask", "distributed", "fsspec", "pandas", "rich", "jinja2"} & set(sys.modules)))
"""
    assert run_python(code, tmp_path / "saved").strip() == "[]"


def test_progress_shows_rows_rate_and_time(lake, capsys):
    ss.fit(lake, STEPS)
    assert capsys.readouterr() == ("", "")
    ss.fit(lake, STEPS, progress=True)
    out, err = capsys.readouterr()
    assert not out and "2,000 of 2,000 rows" in err and "rows/s" in err and "0:00" in err
