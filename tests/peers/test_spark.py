"""Spark writes a lake, streamscale transforms it, and Spark judges the result."""

import json
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import streamscale as ss
from tests.io.delta.test_read import field, log, struct
from tests.support import PASS_THROUGH, param, put, read

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")


def seen_by(spark, lake, *expressions):
    """The types and, in the order of the column n, the values."""
    frame = spark.read.parquet(str(lake)).orderBy("n").selectExpr(*expressions)
    return frame.dtypes, [tuple(row) for row in frame.collect()]


def test_int96_keeps_its_instants(spark, tmp_path):
    lake, out = tmp_path / "lake", tmp_path / "out"
    times = "VALUES (0, timestamp'2024-07-01 12:00:00.000001'), (1, timestamp'9999-12-31') t(n, at)"
    spark.sql(f"SELECT *, array(struct(at)) AS nested FROM {times}").write.parquet(str(lake))
    assert pq.ParquetFile(next(lake.glob("*.parquet"))).schema[1].physical_type == "INT96"
    asked = "typeof(at)", "unix_micros(at)", "unix_micros(nested[0].at)"
    PASS_THROUGH.write(lake, out)
    assert seen_by(spark, out, *asked) == (expected := seen_by(spark, lake, *asked))

    noon = datetime(2024, 7, 1, 12, tzinfo=UTC)
    put(lake / "micros.parquet", {"n": pa.array([2], pa.int32()), "at": [noon]})
    PASS_THROUGH.write(lake, out, mode="overwrite")
    added = "timestamp", noon.timestamp() * 1e6, None
    assert seen_by(spark, out, *asked)[1] == [*expected[1], added]


@pytest.mark.parametrize(
    "keys",
    [
        pa.array(["02134", "10001"]),
        pa.array(["02134", "a b/c", None]),
        pa.array(["1d", "2024-01-01"]),
        pa.array([datetime(2024, 7, 1, 12, 0, 0, 5, UTC)]),
        pa.array([datetime(2024, 7, 1, 12)]),
        pa.array([date(2024, 1, 1)]),
        pa.array([Decimal("1.50")]),
        pa.array([True]),
        pa.array([1, 2], pa.int16()),
        pa.array([1, 2], pa.int32()),
        pa.array([1, 2**40]),
    ],
    ids=lambda keys: str(keys.type),
)
def test_a_delta_partition_key_has_the_logs_type_and_value(keys, spark, tmp_path):
    data = pa.table({"n": range(len(keys)), "key": keys})
    write_deltalake(tmp_path / "table", data, partition_by="key")
    PASS_THROUGH.write(tmp_path / "table", tmp_path / "out")
    expected = seen_by(spark, put(tmp_path / "plain.parquet", data), "typeof(key)", "string(key)")
    assert seen_by(spark, tmp_path / "out", "typeof(key)", "string(key)") == expected


def test_a_renamed_delta_partition_key(spark, tmp_path):
    put(tmp_path / "table/col-1=a/part.parquet", {"col-2": [1]})
    schema = struct(field("region", "string", 1), field("n", "long", 2))
    files = {"col-1=a/part.parquet": {"col-1": "a"}}
    table = log(tmp_path / "table", schema, files, keys=["region"], mode="name")
    PASS_THROUGH.write(table, tmp_path / "out")
    types = [("region", "string"), ("n", "bigint")]
    assert seen_by(spark, tmp_path / "out", "*") == (types, [("a", 1)])


def test_only_what_a_streaming_query_committed_is_read(spark, tmp_path):
    lake = tmp_path / "a lake"
    for n in range(4):
        put(tmp_path / f"in/{n}.parquet", {"n": [n], "k": [f"a {n % 2}%"]})
    spark.conf.set("spark.sql.streaming.fileSink.log.compactInterval", "3")
    arriving = spark.readStream.schema("n long, k string").option("maxFilesPerTrigger", 1)
    query = arriving.parquet(str(tmp_path / "in")).writeStream.partitionBy("k")
    query = query.trigger(availableNow=True).option("checkpointLocation", str(tmp_path / "state"))
    assert query.start(str(lake)).awaitTermination(120)
    assert (lake / "_spark_metadata/2.compact").exists()
    committed = next(lake.glob("k=*/*.parquet"))
    shutil.copy(committed, committed.with_name("part-00000-of-a-failed-task.parquet"))

    expected = seen_by(spark, lake, "n", "k")
    assert len(expected[1]) == 4
    assert read(lake).sort("n").rows() == expected[1]
    PASS_THROUGH.write(lake, tmp_path / "out")
    assert seen_by(spark, tmp_path / "out", "n", "k") == expected


@pytest.fixture(scope="module")
def typed_lake(spark, tmp_path_factory):
    from pyspark.ml.feature import VectorAssembler

    frame = spark.range(1, 5, numPartitions=2).selectExpr(
        "string(id) AS n",
        "id * 1.5d AS x",
        "if(id = 2, 'a', 'b') AS c",
        "id % 2 AS k",
        "parse_json(to_json(struct(id))) AS variant",
        "make_ym_interval(int(id), 2) AS months",
        "make_dt_interval(int(id), 2) AS time",
        "array(struct(make_ym_interval(int(id)) AS months)) AS nested",
        "map('at', timestamp'2024-07-01') AS instants",
        "timestamp_ntz'2024-07-01' AS local",
        "array(binary('b'), null) AS bytes",
        "null AS nothing",
    )
    lake = tmp_path_factory.mktemp("typed") / "lake"
    frame = VectorAssembler(inputCols=["x", "k"], outputCol="vector").transform(frame)
    frame.write.partitionBy("k").parquet(str(lake))
    return lake


def test_untouched_columns_keep_their_spark_types(typed_lake, spark, tmp_path):
    scaler = ss.fit(typed_lake, [ss.Standard(pl.selectors.exclude("k") & pl.selectors.numeric())])
    assert scaler.output_columns == ["x"]
    scaler.write(typed_lake, tmp_path / "once")
    scaler.write(tmp_path / "once", tmp_path / "out", inverse=True)
    before = spark.read.parquet(str(typed_lake))
    untouched = [f"string({name})" for name in before.columns if name != "x"]
    for lake in (tmp_path / "once", tmp_path / "out"):
        assert spark.read.parquet(str(lake)).schema == before.schema
        assert seen_by(spark, lake, *untouched) == seen_by(spark, typed_lake, *untouched)
    assert before.schema["vector"].metadata["ml_attr"]["num_attrs"] == 2


def test_changed_columns_are_described_truly(typed_lake, spark, tmp_path):
    steps = [ss.MaxAbs("months"), ss.Ordinal("time"), ss.OneHot("c"), ss.Bins("x", n_bins=2)]
    scaler = ss.fit(typed_lake, steps)
    scaler.write(typed_lake, tmp_path / "out")
    types, rows = seen_by(spark, tmp_path / "out", "months", "time", "c_a", "x", "vector")
    assert [name for _, name in types] == ["double", "int", "smallint", "int", "vector"]
    expected = scaler.transform(typed_lake).sort("n").select("months", "time", "c_a", "x")
    assert [row[:4] for row in rows] == expected.collect().rows()
    assert param(scaler, "scale", "months") == 50


def test_variants_that_each_file_shreds_in_its_own_way(spark, tmp_path):
    wide = {f"key {n}": "x" * n for n in range(400)}
    documents = [
        [{"a": n, "é": {"z": [1, None, "t"], "b": True}} for n in range(30)]
        + [{"rare": 1, "a": "odd", "0": [2]}, {"a": None, "é": wide}, {}, 5, None],
        [{"a": "text", "d": 2.5, "e": 1e300, "f": -(10**25), "l": [{"k": False}, {}, []]}] * 3,
        [[1, 2], [], None, [[3]]],
        [7, -(2**40)],
    ]
    frames = [
        spark.createDataFrame(
            [(100 * file + n, json.dumps(x)) for n, x in enumerate(given)] + [(-1 - file, None)],
            "n long, text string",
        ).selectExpr("n", "parse_json(text) AS v")
        for file, given in enumerate(documents)
    ]
    scalars = "date'2024-01-02', timestamp'2024-01-02', timestamp_ntz'2024-01-02', 1.5f, x'00ff'"
    frames.append(spark.sql(f"SELECT 900L AS n, to_variant_object(struct({scalars})) AS v"))
    frames.append(spark.sql("SELECT 901L AS n, CAST(null AS variant) AS v"))
    lake, out = tmp_path / "lake", tmp_path / "out"
    for frame in frames:
        frame.selectExpr("*", "struct(n, v) AS s").coalesce(1).write.mode("append").parquet(
            str(lake)
        )
    assert len({str(pq.read_schema(file).field("v")) for file in lake.glob("*.parquet")}) >= 5

    PASS_THROUGH.write(lake, out)
    asked = ["typeof(s)", "to_json(v)", "to_json(s)", "schema_of_variant(v)"]
    asked += [f"variant_get(v, \"$['{key}']\", 'string')" for key in ("a", "rare", "0", "d")]
    asked += ["variant_get(v, \"$['é']['key 399']\", 'string')"]
    assert seen_by(spark, out, *asked) == seen_by(spark, lake, *asked)


def test_a_delta_table_with_a_variant(spark, tmp_path):
    root = tmp_path / "table"
    spark.conf.set("spark.sql.variant.writeShredding.enabled", "false")
    try:
        documents = "VALUES (0, '{\"a\": [1]}'), (1, null) t(n, text)"
        frame = spark.sql(f"SELECT n, parse_json(text) AS v FROM {documents}")
        frame.write.parquet(str(root))
    finally:
        spark.conf.unset("spark.sql.variant.writeShredding.enabled")
    files = {file.name: {} for file in root.glob("*.parquet")}
    log(root, frame.schema.jsonValue(), files, features=["variantType"])
    ss.fit(root, ss.MaxAbs("n")).write(root, tmp_path / "out")
    rows = [("variant", '{"a":[1]}'), ("variant", None)]
    assert seen_by(spark, tmp_path / "out", "typeof(v)", "to_json(v)")[1] == rows
