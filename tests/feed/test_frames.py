"""What each kind of input turns into."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.fitted import EXPECTED, FRAME, SCALER
from tests.support import OnlyStream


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


def test_batches_have_one_size_and_keep_order(lake):
    batches = list(SCALER.batches(lake, 128, where="n > 1", columns=["id", "city"]))
    assert {len(batch) for batch in batches[:-1]} == {128}
    assert pl.concat(batches).equals(EXPECTED.filter(pl.col("n") > 1).select("id", "^city_.*$"))
    endless = (FRAME for _ in iter(int, 1))
    assert len(next(SCALER.batches(endless, 10))) == 10
