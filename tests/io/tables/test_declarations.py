"""What a table declares, and what other engines need of it, outlasts a write."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from pyiceberg.transforms import IdentityTransform

import streamscale as ss
from streamscale.io.delta.write import WRITABLE_FEATURES
from streamscale.io.writer.table import TableFiles
from tests.io.tables.support import SCALER, Delta, add_day, assert_holds, data_files, rows
from tests.support import put, read

FEED = {"delta.enableChangeDataFeed": "true"}


def changes(delta):
    feed = delta.load().load_cdf(starting_version=delta.version())
    return sorted(pl.DataFrame(pa.table(feed)).select("_change_type", "id", "day").rows(), key=str)


@pytest.mark.parametrize("day", ["7", "2024-02-29", "é%20b", "true", "__HIVE_DEFAULT_PARTITION__"])
def test_the_change_feed_has_the_rows_that_a_resume_replaced(delta, tmp_path, day):
    lake, other = tmp_path / "lake", {"true": "false", "2024-02-29": "1960-01-01"}.get(day, "1")
    put(lake / f"day={other}/a.parquet", rows(50))
    put(lake / f"day={day}/a.parquet", rows(0, 1))
    SCALER.write(lake, delta.handle)
    delta.load().alter.set_table_properties(FEED)
    put(lake / f"day={day}/a.parquet", rows(9, 1))
    SCALER.write(lake, delta.handle, mode="resume")
    value = read(lake).filter(id=9)["day"].item()
    assert changes(delta) == [("delete", 0, value), ("insert", 9, value)]
    SCALER.write(lake, delta.handle, mode="overwrite")
    held = read(lake).select("id", "day").rows()
    both = [(kind, *row) for kind in ("delete", "insert") for row in held]
    assert changes(delta) == sorted(both, key=str)


def test_a_column_may_not_have_a_name_of_the_change_feed(delta):
    write_deltalake(delta.folder, rows(0).to_arrow(), configuration=FEED)
    with pytest.raises(ss.WriteError, match="_change_type"):
        SCALER.write(rows(0).with_columns(_change_type=1), delta.handle, mode="overwrite")


def set_protocol(delta, feature):
    protocol = {"minReaderVersion": 1, "minWriterVersion": feature}
    if isinstance(feature, str):
        protocol |= {"minWriterVersion": 7, "writerFeatures": [feature]}
    if feature in READER_FEATURES:
        protocol |= {"minReaderVersion": 3, "readerFeatures": [feature]}
    entry = delta.folder / f"_delta_log/{delta.version() + 1:020}.json"
    entry.write_text(json.dumps({"protocol": protocol}))


READER_FEATURES = [
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
]


@pytest.mark.parametrize(
    "feature", ["clustering", "typeWidening", "allowColumnDefaults", "icebergCompatV2", 6]
)
def test_a_feature_that_cannot_be_written_is_refused_at_once(delta, feature, monkeypatch):
    delta.append(rows(0))
    set_protocol(delta, feature)
    monkeypatch.delattr(TableFiles, "write")
    with pytest.raises(ss.WriteError, match="identityColumns" if feature == 6 else feature):
        SCALER.write(rows(5), delta.handle, mode="overwrite")


@pytest.mark.parametrize("feature", [4, *sorted(WRITABLE_FEATURES)])
def test_every_other_feature_takes_each_kind_of_commit(delta, days, feature):
    lake, held = days
    delta.append(rows(0))
    set_protocol(delta, feature)
    for _ in ("new keys", "same keys"):
        SCALER.write(lake, delta.handle, mode="overwrite")
    now = pl.concat([add_day(lake, 1, start=70), held.filter(pl.col("day") > 1)])
    SCALER.write(lake, delta.handle, mode="resume")
    assert_holds(delta, now)


def test_a_feature_is_refused_once_it_is_switched_on(delta):
    delta.append(rows(0))
    set_protocol(delta, "inCommitTimestamp")
    first = delta.folder / f"_delta_log/{0:020}.json"
    setting = '"configuration":{"delta.enableInCommitTimestamps":"true"}'
    first.write_text(first.read_text().replace('"configuration":{}', setting))
    with pytest.raises(ss.WriteError, match="in-commit timestamps"):
        SCALER.write(rows(5), delta.handle, mode="overwrite")


def declared(name, dtype, *, nullable=False):
    return pa.field(name, dtype, nullable, dict.fromkeys(["comment", "doc"], f"Of {name}"))


DECLARED = pa.schema(
    [
        declared("id", pa.int64()),
        declared("x", pa.int64()),
        declared("day", pa.int64()),
        declared("s", pa.struct([declared("a", pa.int64())]), nullable=True),
        declared("l", pa.list_(pa.field("element", pa.int64(), False)), nullable=True),
        declared("m", pa.map_(pa.string(), pa.field("value", pa.int64(), False)), nullable=True),
        declared("gone", pa.int64()),
    ]
)


def create(table, identifiers=(), **properties):
    row = {"id": 1, "x": 1, "day": 1, "s": {"a": 1}, "l": [1], "m": [("k", 1)], "gone": 1}
    held = pa.Table.from_pylist([row], DECLARED)
    if isinstance(table, Delta):
        write_deltalake(table.folder, held)
        return
    table.catalog.create_namespace("features")
    made = table.catalog.create_table("features.rows", DECLARED, properties=properties)
    with made.update_schema() as columns:
        columns.set_identifier_fields(*identifiers)
    made.append(held)


def new_rows(**changed):
    columns = {"id": [1, 2], "x": [0.5, 1.5], "day": [1, 1], "new": [None, 1]}
    columns |= {"s": [{"a": 1, "b": None}, None], "l": [[1], None], "m": [[("k", 1)], None]}
    columns |= changed
    table = pa.table(columns | {"m": pa.array(columns["m"], pa.map_(pa.string(), pa.int64()))})
    return pl.DataFrame(table).to_arrow().set_column(6, "m", table["m"])


def schema_of(table):
    schema = table.load().schema()
    return pa.schema(schema.to_arrow()) if isinstance(table, Delta) else schema.as_arrow()


@pytest.mark.parametrize("is_keyed", [False, True])
def test_an_overwrite_keeps_not_null_and_comments(table, tmp_path, is_keyed):
    create(table)
    lake = tmp_path / "lake"
    put(lake / ("day=1" * is_keyed) / "a.parquet", new_rows().drop_columns(["day"] * is_keyed))
    SCALER.write(lake, table.handle, mode="overwrite")
    schema = schema_of(table)
    a, b = schema.field("s").type
    assert [field.name for field in schema if not field.nullable] == ["id", "x", "day"]
    inner = a, b, schema.field("l").type.value_field, schema.field("m").type.item_field
    assert [field.nullable for field in inner] == [False, True, False, False]
    for field in (*map(schema.field, ["id", "x", "day", "s"]), a):
        assert f"Of {field.name}".encode() in field.metadata.values()
    assert table.arrow().to_pylist() == SCALER.transform(new_rows()).to_pylist()
    assert read(table.handle)["s"].to_list() == new_rows()["s"].to_pylist()
    assert SCALER.write(lake, table.handle, mode="resume").files == 0


@pytest.mark.parametrize(
    "gap",
    [
        {"id": [1, None]},
        {"x": [1.0, None]},
        {"s": [{"a": 1}, {"a": None}]},
        {"l": [[1, None], None]},
        {"m": [[("k", None)], None]},
    ],
    ids=lambda gap: next(iter(gap)),
)
def test_a_gap_in_a_required_field_is_refused(table, gap):
    create(table)
    version, files = table.version(), data_files(table)
    with pytest.raises(ss.DataError, match=f"'{next(iter(gap))}.*NOT NULL"):
        SCALER.write(new_rows(**gap), table.handle, mode="overwrite")
    assert (table.version(), data_files(table)) == (version, files)


def test_a_gap_in_a_required_key_is_refused(table, days):
    create(table)
    put(days[0] / "day=__HIVE_DEFAULT_PARTITION__/a.parquet", rows(0))
    with pytest.raises(ss.DataError, match="'day' NOT NULL"):
        SCALER.write(days[0], table.handle, mode="overwrite")


@pytest.mark.parametrize(
    ("identifiers", "stay"), [(["day", "id"], True), (["id", "gone"], False), (["id", "x"], False)]
)
def test_identifier_fields_stay_if_they_all_can(iceberg, identifiers, stay):
    create(iceberg, identifiers)
    SCALER.write(new_rows(), iceberg.handle, mode="overwrite")
    assert sorted(iceberg.load().schema().identifier_field_names()) == identifiers * stay


@pytest.mark.parametrize(
    "change", [pl.exclude("day"), pl.all().cast(pl.Float64)], ids=["gone", "retyped"]
)
@pytest.mark.parametrize("key", ["current", "former", "hidden"])
def test_an_iceberg_table_keeps_the_columns_that_its_specs_name(iceberg, days, change, key):
    lake, held = days
    SCALER.write(held if key == "hidden" else lake, iceberg.handle)
    if key == "former":
        SCALER.write(held, iceberg.handle, mode="overwrite")
    elif key == "hidden":
        iceberg.load().update_spec().add_field("day", "bucket[2]").commit()
    before = iceberg.load().metadata, data_files(iceberg)
    with pytest.raises(ss.WriteError, match="'day' is or was a partition key"):
        SCALER.write(held.select(change), iceberg.handle, mode="overwrite")
    assert (iceberg.load().metadata, data_files(iceberg)) == before
    SCALER.write(lake, iceberg.handle, mode="overwrite")
    assert iceberg.keys() == ["day"]
    assert_holds(iceberg, held)


def test_keys_come_and_go_in_icebergs_first_format(iceberg, days):
    lake, held = days
    create(iceberg, **{"format-version": "1"})
    SCALER.write(lake, iceberg.handle, mode="overwrite")
    with pytest.raises(ss.WriteError, match="required column"):
        SCALER.write(held, iceberg.handle, mode="overwrite")
    iceberg.load().update_schema().make_column_optional("day").commit()
    for source in (lake, held, lake):
        SCALER.write(source, iceberg.handle, mode="overwrite")
        assert_holds(iceberg, held)
    assert len(iceberg.files("day = 2")) == 1
    assert SCALER.write(lake, iceberg.handle, mode="resume").files == 0


@pytest.mark.parametrize(("column", "stays"), [("id", True), ("x", False), ("gone", False)])
def test_an_iceberg_sort_order_names_no_lost_column(iceberg, column, stays):
    create(iceberg)
    iceberg.load().update_sort_order().asc(column, IdentityTransform()).commit()
    SCALER.write(new_rows(), iceberg.handle, mode="overwrite")
    assert len(iceberg.load().sort_order().fields) == stays


def test_iceberg_files_have_only_encodings_that_old_readers_know(table):
    codes = np.random.default_rng(0).permutation(20_000).astype(np.int32)
    held = rows(0, len(codes)).with_columns(code=codes, at=pl.col("id").cast(pl.Datetime("us")))
    SCALER.write(held, table.handle)
    group = pq.read_metadata(table.folder / data_files(table)[0]).row_group(0)
    used = {name for leaf in range(group.num_columns) for name in group.column(leaf).encodings}
    newer = used - {"PLAIN", "RLE", "RLE_DICTIONARY"}
    assert newer == ({"DELTA_BINARY_PACKED"} if isinstance(table, Delta) else set())
    assert_holds(table, held)
