"""Any source as a lazy frame."""

import dask.dataframe as dd
import polars as pl
import pyarrow.dataset as ds
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import OnlyStream, put

DATA = pl.DataFrame({"x": [1.0, 2.5, None, 4.0], "c": ["a", "b", None, "a"]})


def as_csv(folder):
    DATA.write_csv(folder / "a.csv", separator=";", decimal_comma=True, null_value="NA")
    return ss.csv(folder / "a.csv", null_values="NA")


SOURCES = {
    "parquet": lambda folder: put(folder / "a.parquet", DATA),
    "csv": as_csv,
    "dataset": lambda folder: ds.dataset(put(folder / "a.parquet", DATA)),
    "polars": lambda _: DATA,
    "pandas": lambda _: DATA.to_pandas(),
    "arrow": lambda _: DATA.to_arrow(),
    "stream": lambda _: OnlyStream(DATA.to_arrow()),
    "batches": lambda _: iter([DATA[:2], pl.DataFrame({"x": [None], "c": [None]}), DATA[3:]]),
    "dask": lambda _: dd.from_pandas(DATA.to_pandas(), npartitions=4),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    "query",
    [
        lambda frame: frame,
        lambda frame: frame.select(pl.len()),
        lambda frame: frame.filter(pl.col("x") > 1).select("c").head(1),
        lambda frame: frame.head(2).filter(pl.col("x") > 1).select("c", "x"),
    ],
)
def test_every_kind_of_source(kind, query, tmp_path):
    assert_frame_equal(query(ss.scan(SOURCES[kind](tmp_path))).collect(), query(DATA))


def test_a_lake_whose_types_drift(tmp_path):
    put(tmp_path / "day=1/a.parquet", {"x": [1]})
    put(tmp_path / "day=2/a.parquet", {"x": [2.5], "c": ["a"]})
    assert ss.scan(tmp_path).collect().rows() == [(1, None, 1), (2.5, "a", 2)]


def test_storage_options(bucket, s3_options):
    url, fs = bucket
    fs.pipe(f"{url}/a.arrow", DATA.write_ipc(None).getvalue())
    assert_frame_equal(ss.scan(url, storage_options=s3_options).collect(), DATA)


def test_a_stream_is_neither_read_twice_nor_cut_to_its_first_types():
    frame = ss.scan(OnlyStream(DATA.to_arrow()))
    frame.collect()
    with pytest.raises(ss.UsageError, match="only once"):
        frame.collect()
    with pytest.raises(ss.DataError, match="'x' began as Int64"):
        ss.scan(pl.DataFrame({"x": [x]}) for x in (1, 2.5)).collect()
