"""What Spark leaves in a lake, made here without Spark. tests/peers has the real thing."""

import json
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.support import PASS_THROUGH, put, read

NOON, FAR = datetime(2024, 7, 1, 12), datetime(9999, 12, 31)
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def test_int96_is_written_as_the_same_instants(tmp_path):
    nested = [[{"n": 1, "at": NOON}], None]
    path = put(tmp_path / "a.parquet", {"at": [NOON, FAR], "nested": nested}, **INT96)
    PASS_THROUGH.write(path, tmp_path / "out")
    noon, far = NOON.replace(tzinfo=UTC), FAR.replace(tzinfo=UTC)
    assert pq.read_table(tmp_path / "out").to_pydict() == {
        "at": [noon, far],
        "nested": [[{"n": 1, "at": noon}], None],
    }
    assert PASS_THROUGH.write(path, tmp_path / "late", where=pl.col("at") > NOON).rows == 1


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", None])
@pytest.mark.parametrize("names", ["abc", "cab", "bca"])
def test_int96_beside_other_timestamps(zone, names, tmp_path):
    noon = NOON.replace(tzinfo=zone and UTC)
    for name in names[:2]:
        put(tmp_path / f"in/{name}.parquet", {"at": [NOON], "all": [[NOON]]}, **INT96)
    at = pa.array([noon], pa.timestamp("us", zone))
    put(tmp_path / f"in/{names[2]}.parquet", {"at": at, "all": [[noon]]})
    PASS_THROUGH.write(tmp_path / "in", tmp_path / "out")
    assert read(tmp_path / "in").rows() == [(noon, [noon])] * 3
    assert read(tmp_path / "out")["at"].to_list() == [noon] * 3


def log_batch(lake, batch, *numbers):
    entries = [{"path": f"hdfs:///was/here/k=1/part-{n}.parquet", "action": "add"} for n in numbers]
    (lake / "_spark_metadata").mkdir(exist_ok=True)
    (lake / "_spark_metadata" / batch).write_text("\n".join(["v1", *map(json.dumps, entries)]))


def test_only_the_files_that_a_stream_committed_are_read(tmp_path):
    lake = tmp_path / "stream"
    for number in range(4):
        put(lake / f"k=1/part-{number}.parquet", {"x": [number]})
    (lake / "k=1/part-4.parquet").write_bytes(b"PAR1 and still being written")
    log_batch(lake, "8", 0)
    log_batch(lake, "9.compact", 0, 1)
    log_batch(lake, "10", 2)
    log_batch(lake, ".11.tmp", 3)
    for source in (lake, lake / "k=1", tmp_path, f"{lake}/*/*.parquet", f"{tmp_path}/**/*.parquet"):
        assert read(source)["x"].to_list() == [0, 1, 2]
    assert read(lake / "k=1/part-3.parquet")["x"].to_list() == [3]
    log_batch(lake, "12", 3)
    with pytest.raises(ss.SourceError, match=r"_spark_metadata.*batch 11 is missing"):
        read(lake)


def test_a_stream_that_committed_nothing_is_named(tmp_path):
    put(tmp_path / "part-0.parquet", {"x": [1]})
    log_batch(tmp_path, "0")
    with pytest.raises(ss.SourceError, match="_spark_metadata lists none"):
        read(tmp_path)
