"""An Iceberg table gives the rows that PyIceberg gives, in the same order."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from pyiceberg import types
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.schema import Schema

import streamscale as ss
from tests.iceberg_tables import (
    append_listed,
    data_files,
    delete_positions,
    sqlite_catalog,
    table_of,
)
from tests.support import PASS_THROUGH, param, put, read, set_tuning

NOON = datetime(2024, 7, 1, 12, tzinfo=UTC)
VALUES = {
    "flag": pa.array([True, False, None]),
    "small": pa.array([-1, 7, None], pa.int32()),
    "long": pa.array([2**62, -3, None]),
    "double": pa.array([0.1, -2.5, None]),
    "money": pa.array([Decimal("1.25"), Decimal("-0.50"), None], pa.decimal128(9, 2)),
    "day": pa.array([date(1969, 12, 31), date(2024, 2, 29), None]),
    "clock": pa.array([time(1, 2, 3), time(23), None]),
    "local": pa.array([datetime(1960, 1, 1, 5), datetime(2024, 1, 1), None]),
    "instant": pa.array([NOON, NOON.replace(year=1950), None]),
    "text": pa.array(["a b/c=é%41", "", None]),
    "bytes": pa.array([b"\0\xff", b"a", None]),
}


@pytest.fixture
def catalog(tmp_path):
    with sqlite_catalog(tmp_path) as opened:
        yield opened


@pytest.fixture
def check(tmp_path):
    """Compares what is read, by both decoders, with what PyIceberg reads."""

    def compare(table, snapshot=None):
        expected = pl.DataFrame(table.scan(snapshot_id=snapshot).to_arrow())
        source = ss.iceberg(table.name(), table.catalog, snapshot)
        assert_frame_equal(ss.scan(source).collect(), expected, check_exact=True)
        PASS_THROUGH.write(source, tmp_path / "out", mode="overwrite")
        written = read(tmp_path / "out").select(expected.columns)
        assert sorted(map(repr, written.rows())) == sorted(map(repr, expected.rows()))
        return expected

    return compare


def test_every_type(catalog, check):
    nested = {
        "list": [[1, None], [], None],
        "struct": [{"a": 1, "b": ["x"]}, {"a": None, "b": None}, None],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
        "fixed": pa.array([b"ab", b"cd", None], pa.binary(2)),
        "uuid": pa.array([UUID(int=1).bytes, UUID(int=2).bytes, None], pa.uuid()),
    }
    assert check(table_of(catalog, VALUES | nested)).shape == (3, 16)


@pytest.mark.parametrize("key", VALUES)
def test_a_partition_key_of_any_type(key, catalog, check):
    table = table_of(catalog, {"x": [1, 2, 3], key: VALUES[key]}, partition=[(key, "identity")])
    assert len(check(table)) == 3


def test_columns_are_found_by_id(catalog, check):
    narrow = {"n": pa.array([2**31 - 1], pa.int32()), "f": pa.array([0.1], pa.float32())}
    table = table_of(catalog, {"a": [1], "b": [2], "c": [3], "d": VALUES["money"][:1]} | narrow)
    first = table.current_snapshot().snapshot_id
    for old, new in ("at", "ba", "tb"):
        table.update_schema().rename_column(old, new).commit()
    table.update_schema().delete_column("c").commit()
    with table.update_schema() as schema:
        schema.add_column("c", types.StringType())
        schema.update_column("n", types.LongType())
        schema.update_column("f", types.DoubleType())
        schema.update_column("d", types.DecimalType(20, 2))
    assert check(table).select("a", "b", "c").row(0) == (2, 1, None)
    table.append(pa.table({"a": [20], "b": [10], "c": ["new"], "n": [2**40], "f": [0.1]}))
    assert check(table)["f"].to_list() == [0.1, float(np.float32(0.1))]
    assert check(table, first).select("a", "b", "c").rows() == [(1, 2, 3)]


def test_nested_fields_are_found_by_id(catalog, check):
    inner = pa.struct({"a": pa.int32(), "b": pa.int32(), "c": pa.int32()})
    row = {"a": 1, "b": 2, "c": 3}
    columns = {"s": pa.array([row, None], inner), "l": pa.array([[row], []], pa.list_(inner))}
    table = table_of(catalog, columns)
    for parent in (("s",), ("l", "element")):
        for old, new in ("at", "ba", "tb"):
            table.update_schema().rename_column((*parent, old), new).commit()
        table.update_schema().delete_column((*parent, "c")).commit()
        with table.update_schema() as schema:
            schema.add_column((*parent, "c"), types.StringType())
            schema.update_column((*parent, "a"), types.LongType())
    changed = {"b": 1, "a": 2, "c": None}
    assert check(table).rows() == [(changed, [changed]), (None, [])]


def test_added_files_are_read_by_the_name_mapping(catalog, check, tmp_path):
    columns = {"x": [1, 2], "X": [3, 4], "s": [{"a": 1.5}, None], "k": ["one", None]}
    table = catalog.create_table("db.t", pa.table(columns).schema)
    table.update_spec().add_identity("k").commit()
    put(tmp_path / "elsewhere/a.parquet", columns)
    table.add_files([str(tmp_path / "elsewhere/a.parquet")])
    with table.update_schema() as schema:
        schema.rename_column("x", "y").rename_column("s.a", "b")
    table.append(pa.table({"y": [5], "k": ["two"]}))
    found = check(table)
    assert found["y"].to_list() == [5, 1, 2] and found["k"].to_list() == ["two", "one", None]


def test_namesakes_in_and_beside_the_data_folder_keep_their_own_keys(catalog, check):
    table = catalog.create_table("db.t", pa.table({"x": [1], "k": ["one"]}).schema)
    table.update_spec().add_identity("k").commit()
    root = Path(table.location().removeprefix("file://"))
    inside = put(root / "data/a.parquet", {"x": [1, 2], "k": ["one", "one"]})
    beside = put(root / "a.parquet", {"x": [3, 4], "k": ["two", "two"]})
    table.add_files([str(inside), str(beside)])
    delete_positions(table, {data_files(table)[0]: [0]})
    assert len(check(table)) == 3


def test_a_file_without_ids_or_a_mapping_is_refused(catalog, tmp_path):
    table = table_of(catalog, {"x": [1]})
    put(tmp_path / "a.parquet", {"x": [2]})
    table.add_files([str(tmp_path / "a.parquet")])
    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(ss.SourceError, match="finds 'x' by an id"):
        ss.fit(table)


def test_a_partition_value_stands_in_for_a_column_that_a_file_lacks(catalog, check, tmp_path):
    table = table_of(catalog, {"x": [1], "day": [date(2020, 1, 1)]})
    table.update_spec().add_identity("day").commit()
    table.append(pa.table({"x": [2], "day": [date(2021, 1, 1)]}))
    listed = data_files(table)[0]
    stored = pa.schema([pa.field("x", pa.int64(), metadata={"PARQUET:field_id": "1"})])
    put(path := tmp_path / "hive.parquet", pa.table({"x": [3]}, stored))
    facts = {"file_path": str(path), "file_size_in_bytes": path.stat().st_size}
    append_listed(table, partition=listed.partition, **facts)
    assert [day.year for day in check(table)["day"]] == [2021, 2021, 2020]


def test_a_column_added_with_a_default_has_it_in_older_files(catalog, check):
    table = table_of(catalog, {"x": [1], "s": [{"a": 1}]})
    with table.update_schema() as schema:
        schema.add_column("n", types.IntegerType(), default_value=7)
        schema.add_column("day", types.DateType(), default_value="2024-02-29")
        schema.add_column(("s", "b"), types.StringType(), default_value="old")
    table.append(pa.table({"x": [2], "n": pa.array([None], pa.int32())}))
    assert check(table)["n"].to_list() == [None, 7]
    assert param(ss.fit(table, ss.MaxAbs("n")), "scale") == 7


def test_hidden_partitions_and_evolved_specs(catalog, check):
    def rows(start):
        stamps = [datetime(2024, 1 + n % 3, 1 + n % 2) for n in range(12)]
        return pa.table({"id": range(start, start + 12), "at": stamps, "k": list("abc") * 4})

    table = table_of(catalog, rows(0), partition=[("at", "month"), ("k", "identity")])
    with table.update_spec() as spec:
        spec.remove_field("k").remove_field("at_month").add_field("id", "bucket[2]")
    table.append(rows(12))
    table.delete("id = 4")
    table.update_schema().rename_column("k", "kind").commit()
    assert check(table).shape == (23, 3)


@pytest.mark.parametrize("as_vectors", [False, True])
def test_deletes_by_position(as_vectors, catalog, check, monkeypatch):
    parts = [{"x": np.arange(start, start + 1000)} for start in (0, 1000, 2000, 3000)]
    table = table_of(catalog, *parts, properties={"write.parquet.row-group-limit": "99"})
    before = table.current_snapshot().snapshot_id
    _, third, second, first = data_files(table)
    some = {first: [0, 98, 99, 999], second: range(1000), third: [3]}
    delete_positions(table, some, as_vectors=as_vectors)
    delete_positions(table, {first: [0, *range(150, 400)]}, as_vectors=as_vectors)
    set_tuning(monkeypatch, batch_rows=64, fewest_rows=1, file_cells=250)
    left = check(table)["x"]
    assert len(left) == 4000 - 4 - 1000 - 1 - 250 and len(check(table, before)) == 4000
    scaler = ss.fit(table, ss.Standard("x"))
    assert (scaler.rows, param(scaler, "center")) == (len(left), pytest.approx(left.mean()))


def test_a_table_with_no_rows_has_its_columns(catalog):
    table = catalog.create_table("db.t", Schema(types.NestedField(1, "x", types.LongType())))
    assert_frame_equal(ss.scan(table).collect(), pl.DataFrame(schema={"x": pl.Int64}))
    with pytest.raises(ss.DataError, match="no rows"):
        ss.fit(table, where="x > 1")


def test_equality_deletes_are_refused(catalog):
    table = table_of(catalog, {"x": [1]})
    facts = {"content": DataFileContent.EQUALITY_DELETES, "equality_ids": [1]}
    delete_positions(table, {data_files(table)[0]: [0]}, **facts)
    with pytest.raises(ss.SourceError, match=r"db\.t: .*equality deletes"):
        ss.fit(table)


@pytest.mark.parametrize(
    ("facts", "named"),
    [
        ({"file_format": FileFormat.ORC}, "ORC files"),
        ({"file_format": FileFormat.AVRO}, "AVRO files"),
        ({"key_metadata": b"key"}, "encrypted files"),
        ({}, "/absent: No such file"),
    ],
)
def test_what_cannot_be_read_is_named(facts, named, catalog):
    append_listed(table := table_of(catalog, {"x": [1]}), **facts)
    with pytest.raises(ss.SourceError, match=named):
        ss.fit(table)


def test_mistakes_in_naming_a_table(catalog):
    table = table_of(catalog, {"x": [1]})
    for source, message in [
        (lambda: ss.iceberg("db.other", catalog), r"db\.other: Table does not exist"),
        (lambda: ss.iceberg("db.t", catalog, 5), "has no snapshot 5"),
        (lambda: ss.iceberg("db.t", "unheard-of"), "the catalog 'unheard-of'"),
        (lambda: ss.iceberg("db.t", table), "catalog takes"),
        (lambda: ss.iceberg(table), "a name such as"),
        (lambda: ss.iceberg("db.t", catalog, "5"), "snapshot takes a whole number"),
        (lambda: [table, table], "Pass it alone"),
        (table.location, r"Pass ss\.iceberg"),
    ]:
        with pytest.raises(ss.StreamscaleError, match=message):
            ss.fit(source())


def test_a_table_on_s3_is_reached_with_its_catalogs_credentials(bucket, s3_options, tmp_path):
    properties = {
        "warehouse": bucket[0],
        "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO",
        "s3.endpoint": s3_options["endpoint_url"],
        "s3.access-key-id": s3_options["key"],
        "s3.secret-access-key": s3_options["secret"],
    }
    with sqlite_catalog(tmp_path, **properties) as catalog:
        table = table_of(catalog, {"x": [1, 5], "k": ["a b", "c"]}, partition=[("k", "identity")])
        assert_frame_equal(ss.scan(table).collect(), pl.DataFrame(table.scan().to_arrow()))
