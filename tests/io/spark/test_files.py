"""What Spark leaves in a lake, made here without Spark. tests/peers has the real thing."""

import json
from datetime import UTC, datetime

import duckdb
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


SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


def put_described(path, data, **types):
    fields = [{"name": name, "type": dtype, "nullable": True} for name, dtype in types.items()]
    described = json.dumps({"type": "struct", "fields": fields})
    return put(path, pa.table(data, metadata={SPARK_SCHEMA: described}))


def described_types(lake):
    footer = pq.read_metadata(next(lake.glob("*.parquet"))).metadata
    return {field["name"]: field["type"] for field in json.loads(footer[SPARK_SCHEMA])["fields"]}


def test_an_interval_is_no_number_and_keeps_its_type(tmp_path):
    data = {"x": [1, 2], "wait": [60, 120], "stale": ["a", "b"]}
    path = put_described(
        tmp_path / "a.parquet", data, x="long", wait="interval day", stale="interval day"
    )
    ss.fit(path, ss.Standard()).write(path, out := tmp_path / "out")
    assert described_types(out) == {"x": "double", "wait": "interval day", "stale": "string"}
    assert pq.read_table(out).to_pydict() == data | {"x": [-1, 1]}
    assert not any(field.metadata for field in pq.read_table(out).schema)

    ss.fit(path, ss.MaxAbs("wait")).write(path, out, mode="overwrite")
    assert described_types(out)["wait"] == "double"
    assert pq.read_table(out)["wait"].to_pylist() == [0.5, 1]


def test_variants_that_files_shred_differently_keep_their_values(tmp_path):
    documents = [
        [{"a": 1, "b": [True, None]}, {"a": 2, "z": {"y": "x" * 70}}, {"a": "odd"}, 5],
        [{"a": "text", "c": 2.5}],
        [[1, 2], []],
    ]
    shreddings = ["STRUCT(a BIGINT, b BOOLEAN[])", "STRUCT(a VARCHAR, c DOUBLE)", "BIGINT[]"]
    (lake := tmp_path / "lake").mkdir()
    for n, (given, shredding) in enumerate(zip(documents, shreddings, strict=True)):
        duckdb.execute(
            f"COPY (SELECT unnest($1)::JSON::VARIANT AS v) TO '{lake}/{n}.parquet' "
            f"(SHREDDING {{v: '{shredding}'}})",
            [list(map(json.dumps, given))],
        )
    PASS_THROUGH.write(lake, tmp_path / "out")
    decoded = "variant_bytes_to_variant(v.metadata || v.value)::JSON"
    rows = duckdb.sql(f"SELECT {decoded} FROM '{tmp_path}/out/*.parquet'").fetchall()
    assert [json.loads(text) for (text,) in rows] == [x for given in documents for x in given]
