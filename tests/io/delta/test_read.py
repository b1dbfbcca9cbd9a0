"""A Delta table's log is final: its names, its types and its partition values."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from zlib import crc32

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyroaring import BitMap

import streamscale as ss
from tests.support import PASS_THROUGH, files_in, param, put, read, set_tuning

NOON = datetime(2024, 7, 1, 12, tzinfo=UTC)


def field(name, dtype, id=None):
    mapping = {"delta.columnMapping.id": id, "delta.columnMapping.physicalName": f"col-{id}"}
    return {"name": name, "type": dtype, "nullable": True, "metadata": mapping if id else {}}


def struct(*fields):
    return {"type": "struct", "fields": list(fields)}


def log(root, schema, files, *, keys=(), mode=None, features=None, only_values=None):
    """Make a table of files that exist, given by name with their partition values.

    `only_values` has the one row of each file, from which its statistics are made.
    """
    metadata = {
        "id": "table",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(schema),
        "partitionColumns": list(keys),
        "configuration": {"delta.columnMapping.mode": mode} if mode else {},
    }
    protocol = {"minReaderVersion": 2 if mode else 1, "minWriterVersion": 5 if mode else 2}
    if features:
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol |= {"readerFeatures": features, "writerFeatures": features}
    actions = [{"protocol": protocol}, {"metaData": metadata}]
    for name, values in files.items():
        facts = {"size": (root / name).stat().st_size, "modificationTime": 0, "dataChange": True}
        if only_values:
            bounds = dict.fromkeys(["minValues", "maxValues"], only_values[name])
            facts["stats"] = json.dumps({"numRecords": 1, **bounds})
        actions.append({"add": {"path": name, "partitionValues": values, **facts}})
    (root / "_delta_log").mkdir(parents=True)
    (root / f"_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    return root


def assert_reads_and_writes(table, expected):
    PASS_THROUGH.write(table, out := table.with_name("out"))
    assert read(table).to_dicts() == read(out).to_dicts() == expected
    assert read(table).schema == read(out).schema


def test_a_file_gives_only_the_tables_columns_in_the_tables_types(tmp_path):
    root = tmp_path / "table"
    old = {"X": pa.array([1], pa.int16()), "gone": [1], "s": [{"gone": 1, "a": 2}], "k": ["stale"]}
    put(root / "a.parquet", old | {"_change_type": ["insert"]})
    put(root / "b.parquet", {"gone": ["text"]})
    inner = struct(field("a", "long"), field("new", "string"))
    schema = struct(field("k", "string"), field("x", "integer"), field("s", inner))
    log(root, schema, {"a.parquet": {"k": "one"}, "b.parquet": {"k": None}}, keys=["k"])
    rows = [{"k": "one", "x": 1, "s": {"a": 2, "new": None}}, dict.fromkeys("kxs")]
    assert_reads_and_writes(root, rows)
    assert read(root).schema["x"] == pl.Int32
    assert param(ss.fit(root, ss.MaxAbs("x")), "scale") == 1


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_at_every_depth(mode, tmp_path, monkeypatch):
    def stored(id, dtype):
        name = f"col-{id}" if mode == "name" else "xyzabcdef"[id]
        return pa.field(name, dtype, metadata={"PARQUET:field_id": str(id)})

    point = pa.struct([stored(8, pa.int64()), stored(3, pa.int64())])
    types = {1: pa.float64(), 2: point}
    types[4] = pa.list_(pa.struct([stored(6, pa.int64())]))
    types[5] = pa.map_(pa.string(), pa.struct([stored(7, pa.int64())]))
    columns = [[1.5, None], [(0, 3), None], [[(6,), None], None], [[("k", (7,))], None]]
    schema = pa.schema(map(stored, types, types.values()))
    arrays = [
        pa.array(values * 3, dtype) for values, dtype in zip(columns, schema.types, strict=True)
    ]
    root = put(tmp_path / "table/a.parquet", pa.table(arrays, schema=schema)).parent
    elements = {"type": "array", "elementType": struct(field("e", "long", 6)), "containsNull": True}
    items = {"keyType": "string", "valueType": struct(field("v", "long", 7))}
    fields = [
        field("z", "double", 1),
        field("s", struct(field("a", "long", 3), field("added", "long", 9)), 2),
        field("l", elements, 4),
        field("m", {"type": "map", "valueContainsNull": True, **items}, 5),
    ]
    log(root, struct(*fields), {"a.parquet": {}}, mode=mode)
    set_tuning(monkeypatch, batch_rows=3, fewest_rows=1)
    PASS_THROUGH.write(root, tmp_path / "out")
    row = {"z": 1.5, "s": {"a": 3, "added": None}, "l": [{"e": 6}, None], "m": [("k", {"v": 7})]}
    assert pq.read_table(tmp_path / "out").to_pylist() == [row, dict.fromkeys(row)] * 3
    assert param(ss.fit(root, ss.MaxAbs("z")), "scale") == 1.5


@pytest.mark.parametrize("mode", ["name", "id"])
@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize(
    ("where", "kept", "files_read"),
    [
        ("amount > 150", [2, 3], 2),
        ("old > 150", [1], 1),
        ("a = 'b2'", [2], 1),
        ("b = 'a3' AND amount > 0", [3], 1),
        (pl.col("s").struct.field("x") > 2, [3], 3),
        (pl.col("s.y") < 0, [1, 2, 3], 3),
        ("dotted > 1000", [1, 2, 3], 3),
    ],
)
def test_files_are_skipped_by_the_right_column_after_renames(
    mode, has_checkpoint, where, kept, files_read, tmp_path
):
    """Mapping was turned on late, so each physical name is the column's first name."""

    def renamed(name, physical, id, dtype="long"):
        made = field(name, dtype, id)
        made["metadata"]["delta.columnMapping.physicalName"] = physical
        return made

    def stored(name, id, dtype=pa.int64()):  # noqa: B008
        return pa.field(name, dtype, metadata={"PARQUET:field_id": str(id)})

    inner = pa.struct([stored("x", 5), stored("y", 6)])
    flat = [stored("n", 1), stored("amount", 2), stored("cents", 3), stored("col-9", 9)]
    schema = pa.schema([*flat, stored("s", 4, inner), stored("t.x", 10)])
    rows, files = {}, {}
    for n in (1, 2, 3):
        row = {"n": n, "amount": 200 // n, "cents": 100 * n, "s": {"x": -n, "y": n}}
        rows[f"{n}.parquet"] = row = row | {"col-9": -1, "t.x": 2000}
        put(tmp_path / f"{n}.parquet", pa.Table.from_pylist([row], schema))
        files[f"{n}.parquet"] = {"a": f"a{n}", "b": f"b{n}"}
    fields = [renamed("n", "n", 1), renamed("old", "amount", 2), renamed("amount", "cents", 3)]
    fields += [renamed("s", "s", 4, struct(renamed("y", "x", 5), renamed("x", "y", 6)))]
    fields += [renamed("a", "b", 7, "string"), renamed("b", "a", 8, "string")]
    fields += [renamed("s.y", "col-9", 9), renamed("dotted", "t.x", 10)]
    log(tmp_path, struct(*fields), files, keys=["a", "b"], mode=mode, only_values=rows)
    if has_checkpoint:
        DeltaTable(tmp_path).create_checkpoint()
    scaler = ss.fit(tmp_path, ss.Ordinal("n"), where=where)
    assert scaler.categories("n") == kept
    assert scaler.files_read == files_read


def test_mapping_by_id_refuses_a_file_without_ids(tmp_path):
    put(tmp_path / "a.parquet", {"col-1": [1]})
    log(tmp_path, struct(field("x", "long", 1)), {"a.parquet": {}}, mode="id")
    with pytest.raises(ss.SourceError, match=r"a\.parquet.*'x' by an id"):
        read(tmp_path)


def test_int96_timestamps(tmp_path):
    root, row = tmp_path / "table", {"at": NOON, "s": {"at": NOON.replace(year=9999)}}
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    put(root / "a.parquet", pa.Table.from_pylist([row]), **options)
    at = field("at", "timestamp")
    assert_reads_and_writes(log(root, struct(at, field("s", struct(at))), {"a.parquet": {}}), [row])


def test_a_table_with_no_files(tmp_path):
    log(tmp_path, struct(field("k", "string"), field("x", "long")), {}, keys=["k"])
    assert read(tmp_path).schema == {"k": pl.String, "x": pl.Int64}


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_an_http_endpoint_in_the_environment(variable, bucket, s3_options, tmp_path, monkeypatch):
    url, fs = bucket
    write_deltalake(tmp_path / "table", pa.table({"x": [1, 2]}))
    fs.put(str(tmp_path / "table"), f"{url}/table", recursive=True)
    monkeypatch.setenv(variable, s3_options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_options["secret"])
    fresh = {"skip_instance_cache": True}
    assert read(f"{url}/table", storage_options=fresh)["x"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("values", "keeps_folders"),
    [
        (["02134", "10001"], False),
        (["1e5", "2.5"], False),
        (["true", "False"], False),
        (["2024-01-01", None], False),
        (["NULL", "a"], False),
        (["x" * 230, "NULL"], False),
        ([NOON, NOON.replace(hour=13, microsecond=5)], False),
        ([NOON.replace(tzinfo=None)], False),
        ([Decimal("1.50"), Decimal("2.00")], False),
        ([1.0, 2.0], False),
        ([True, False], False),
        (pa.array([1, 2], pa.int16()), False),
        (pa.array([None], pa.string()), False),
        (["02134", "a b/c", None], True),
        ([date(2024, 1, 1), date(2024, 1, 2)], True),
        ([-1, 2024], True),
    ],
)
def test_a_partition_key_is_read_back_as_the_log_has_it(values, keeps_folders, tmp_path):
    root, out = tmp_path / "table", tmp_path / "out"
    data = pa.table({"x": range(len(values)), "key": values, "day": [7] * len(values)})
    write_deltalake(root, data, partition_by=["key", "day"])
    expected = pl.DataFrame(DeltaTable(root).scan()).sort("x")
    PASS_THROUGH.write(root, out)
    for frame in (read(root), read(out), pl.read_parquet(out)):
        assert frame.select(expected.columns).sort("x").equals(expected)
        assert frame.schema["key"] == expected.schema["key"]
    by_duckdb = duckdb.sql(f"SELECT key FROM '{out}/**/*.parquet' ORDER BY x").to_arrow_table()
    assert by_duckdb["key"].to_pylist() == expected["key"].to_list()
    depths = {name.count("/") for name in files_in(out) if name != "_SUCCESS"}
    assert depths == {2 if keeps_folders else 1}


def test_a_partition_key_keeps_its_width_through_two_writes(tmp_path):
    root, years = tmp_path / "table", pa.array([2023, None, 2024], pa.int32())
    data = pa.table({"x": [1, 2, 3], "year": years, "day": [7, 7, 8]})
    write_deltalake(root, data, partition_by=["year", "day"])
    PASS_THROUGH.write(root, tmp_path / "once")
    PASS_THROUGH.write(tmp_path / "once", tmp_path / "twice")
    for out in (tmp_path / "once", tmp_path / "twice"):
        assert (out / "year=2024/day=8").is_dir()
        assert read(out).sort("x").to_arrow().equals(data)


def test_a_renamed_partition_key(tmp_path):
    root = tmp_path / "table"
    files = {f"col-1={key}/part.parquet": {"col-1": key} for key in "ab"}
    for name in files:
        put(root / name, {"col-2": [1]})
    schema = struct(field("region", "string", 1), field("x", "long", 2))
    log(root, schema, files, keys=["region"], mode="name")
    assert_reads_and_writes(root, [{"region": "a", "x": 1}, {"region": "b", "x": 1}])


def test_resuming_replaces_files_that_kept_the_tables_folders(tmp_path):
    """As earlier versions named them."""
    root, out = tmp_path / "table", tmp_path / "out"
    write_deltalake(root, pa.table({"x": [1, 2], "zip": ["02134", "10001"]}), partition_by="zip")
    PASS_THROUGH.write(root, out)
    (out / "_SUCCESS").unlink()
    done, missing = sorted(out.iterdir())
    (out / "zip=02134").mkdir()
    done.rename(out / "zip=02134" / done.name.removeprefix("zip-02134-"))
    missing.unlink()
    PASS_THROUGH.write(root, out, mode="resume")
    assert read(out).rows() == [(1, "02134"), (2, "10001")]


def test_a_variant_passes_through(tmp_path):
    row = {"v": {"metadata": b"\x01\0\0", "value": b"\x0c\x07"}}
    root = put(tmp_path / "table/a.parquet", pa.Table.from_pylist([row])).parent
    log(root, struct(field("v", "variant")), {"a.parquet": {}}, features=["variantType"])
    assert_reads_and_writes(root, [row])
    footer = pq.read_metadata(tmp_path / "out/a.parquet").metadata
    assert b'"type": "variant"' in footer[b"org.apache.spark.sql.parquet.row.metadata"]


@pytest.mark.parametrize("folder", ["t", "a b é"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_deletion_vector_finds_its_own_file(tmp_path, folder, is_linked):
    root, names = tmp_path / folder, ["a.parquet", f"{folder}/a.parquet"]
    for number, name in enumerate(names):
        put(root / name, {"x": [10 * number, 10 * number + 1]})
    log(root, struct(field("x", "long")), {x: {} for x in names}, features=["deletionVectors"])
    bitmap = (1681511377).to_bytes(4, "little") + (1).to_bytes(8, "little") + bytes(4)
    bitmap += BitMap([0]).serialize()
    (root / "v.bin").write_bytes(
        b"\1" + len(bitmap).to_bytes(4) + bitmap + crc32(bitmap).to_bytes(4)
    )
    vector = {"storageType": "p", "pathOrInlineDv": (root / "v.bin").as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 1}
    entry = root / f"_delta_log/{0:020}.json"
    actions = list(map(json.loads, entry.read_text().splitlines()))
    actions[2]["add"] |= {"deletionVector": vector, "stats": json.dumps({"numRecords": 2})}
    entry.write_text("\n".join(map(json.dumps, actions)))
    (tmp_path / "link").symlink_to(root)
    assert sorted(read(tmp_path / "link" if is_linked else root)["x"]) == [1, 10, 11]
