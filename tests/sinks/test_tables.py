"""Writing Delta and Iceberg tables, against what deltalake and PyIceberg read back."""

import os
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from urllib.parse import quote

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal
from pyiceberg.catalog.sql import SqlCatalog

import streamscale as ss
from streamscale.sinks.tables.files import TableFiles
from streamscale.sinks.tables.sink import TableSink
from streamscale.sources.handles import deltalake_options
from tests.support import files_in, put, run_python, set_budget

SCALER, OTHER = (ss.fit(pl.DataFrame({"x": [1.0, top]}), ss.Standard("x")) for top in (5, 9))


class Delta:
    def __init__(self, folder, options=None):
        self.folder, self.handle, self.options = folder, ss.delta(folder), options

    def load(self, version=None):
        options = deltalake_options(self.handle.location(self.options), self.options)
        return DeltaTable(self.folder, version, options)

    def arrow(self, version=None, where=None):
        return pa.table(self.load(version).scan(predicate=where))

    def version(self):
        return self.load().version()

    def keys(self):
        return self.load().metadata().partition_columns

    def files(self, where=None):
        return set(self.load().file_uris(file_pruning_predicate=where))

    def append(self, rows):
        write_deltalake(self.folder, rows.to_arrow(), mode="append")


class Iceberg:
    def __init__(self, folder, **settings):
        folder.mkdir()
        self.settings = {
            "uri": f"sqlite:///{folder}.db",
            "warehouse": f"file://{folder}",
        } | settings
        self.folder, self.catalog = folder, SqlCatalog("test", **self.settings)
        self.handle = ss.iceberg("features.rows", self.catalog)

    def load(self):
        return self.catalog.load_table("features.rows")

    def arrow(self, version=None, where=None):
        return self.load().scan(where or "true", snapshot_id=version).to_arrow()

    def version(self):
        return self.load().current_snapshot().snapshot_id

    def keys(self):
        return [field.name for field in self.load().spec().fields]

    def files(self, where=None):
        return {task.file.file_path for task in self.load().scan(where or "true").plan_files()}

    def append(self, rows):
        self.catalog.create_namespace_if_not_exists("features")
        rows = rows.to_arrow()
        self.catalog.create_table_if_not_exists("features.rows", rows.schema).append(rows)


@pytest.fixture
def delta(tmp_path):
    return Delta(tmp_path / "table")


@pytest.fixture
def iceberg(tmp_path):
    made = Iceberg(tmp_path / "table")
    yield made
    made.catalog.close()


@pytest.fixture(params=["delta", "iceberg"])
def table(request):
    return request.getfixturevalue(request.param)


def rows(start, count=3):
    return pl.select(id=pl.int_range(start, start + count)).with_columns(x=pl.col("id") / 2)


def add_day(lake, day, start=None):
    """Gives the rows as a reader of the lake sees them."""
    held = rows(10 * day if start is None else start)
    put(lake / f"day={day}" / "a.parquet", held)
    return held.with_columns(day=pl.lit(day, pl.Int64))


@pytest.fixture
def days(tmp_path):
    lake = tmp_path / "days"
    return lake, pl.concat([add_day(lake, day) for day in (1, 2, 3)])


def assert_holds(table, source, version=None):
    assert_frame_equal(
        pl.DataFrame(table.arrow(version)).sort("id"),
        SCALER.transform(source).sort("id"),
        check_exact=True,
    )


def data_files(table):
    return [name for name in files_in(table.folder) if name.endswith(".parquet")]


def test_a_lake_becomes_a_table_with_the_same_keys(table, days):
    lake, held = days
    written = SCALER.write(lake, table.handle)
    assert (written.files, written.rows, table.keys()) == (3, 9, ["day"])
    assert_holds(table, held)
    with pytest.raises(ss.WriteError, match="already exists"):
        SCALER.write(lake, table.handle)


@pytest.mark.parametrize("count", [0, 5000])
def test_a_frame_becomes_a_table(table, count):
    SCALER.write(rows(0, count), table.handle)
    assert_holds(table, rows(0, count))


def test_a_large_file_becomes_several_that_resume_together(table, tmp_path, monkeypatch):
    set_budget(monkeypatch, file_cells=2000)
    put(tmp_path / "big.parquet", rows(0, 3000), row_group_size=500)
    assert SCALER.write(tmp_path / "big.parquet", table.handle).files > 2
    assert SCALER.write(tmp_path / "big.parquet", table.handle, mode="resume").files == 0
    assert_holds(table, rows(0, 3000))


KEYS = {
    "text": ["a/b c", "50% #1?", "é=ü+:*~", "x%2Fy", "..", "long " * 30, None],
    "date": [date(1969, 12, 31), date(2024, 2, 29), None],
    "time": [datetime(2024, 1, 1, 12, 30, 0, 250), datetime(1960, 1, 1), None],
    "flag": [True, False, None],
    "real": [0.1, -2.5, None],
    "whole": [-1, 2**40, None],
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_keep_their_values_through_a_write_and_a_removal(table, tmp_path, kind):
    lake, held = tmp_path / "lake", []
    for number, value in enumerate(KEYS[kind]):
        text = "__HIVE_DEFAULT_PARTITION__" if value is None else quote(str(value), safe=" ")
        put(lake / f"the key={text}" / "a.parquet", rows(10 * number))
        held.append(rows(10 * number).with_columns(pl.lit(value).alias("the key")))
    held = pl.concat(held, how="vertical_relaxed")
    held = held.with_columns(pl.col(pl.Int32).cast(pl.Int64))
    SCALER.write(lake, table.handle)
    assert table.keys() == ["the key"]
    assert_holds(table, held)

    for folder in lake.iterdir():
        put(folder / "b.parquet", rows(0, 0))
    SCALER.write(lake, table.handle, mode="resume")
    for file in lake.glob("*/b.parquet"):
        file.unlink()
    assert SCALER.write(lake, table.handle, mode="resume").files == 0
    assert len(table.files()) == len(KEYS[kind])
    assert_holds(table, held)


def test_the_keys_of_a_delta_table_are_kept(table, tmp_path):
    held = rows(0).with_columns(
        city=pl.Series(["São Paulo", None, "a/b"]),
        at=pl.Series(
            [datetime(2024, 1, 1, 1, 2, 3, 4, UTC), None, datetime(2020, 1, 1, tzinfo=UTC)]
        ),
        price=pl.Series([Decimal("1.50"), Decimal("20.00"), None], dtype=pl.Decimal(5, 2)),
        small=pl.Series([1, 2, None], dtype=pl.Int32),
    )
    write_deltalake(tmp_path / "source", held.to_arrow(), partition_by=held.columns[2:])
    SCALER.write(tmp_path / "source", table.handle)
    assert table.keys() == held.columns[2:]
    assert_holds(table, held)


def test_an_iceberg_source_gives_its_keys_and_its_changes(table, tmp_path):
    held = rows(0).with_columns(
        city=pl.Series(["São Paulo", None, "a/b"]),
        on=pl.Series([date(2024, 1, 1), date(1950, 1, 1), None]),
    )
    source = Iceberg(tmp_path / "source")
    with source.catalog:
        source.append(held.clear())
        with source.load().update_spec() as spec:
            spec.add_identity("city").add_identity("on").add_field("id", "bucket[2]")
        source.append(held)
        SCALER.write(source.handle, table.handle)
        assert table.keys() == ["city", "on"]
        assert_holds(table, held)
        source.load().delete("id = 0")
        source.append(later := held.tail(1).with_columns(id=pl.lit(9, pl.Int64)))
        assert SCALER.write(source.handle, table.handle, mode="resume").skipped == 2
    assert_holds(table, pl.concat([held.tail(2), later]))


def test_empty_text_is_no_key_of_a_delta_table(iceberg, tmp_path):
    held, delta = rows(0).with_columns(city=pl.Series(["", None, "a"])), Delta(tmp_path / "delta")
    iceberg.append(held.clear())
    with iceberg.load().update_spec() as spec:
        spec.add_identity("city")
    iceberg.append(held)
    SCALER.write(iceberg.handle, delta.handle)
    assert delta.keys() == []
    assert_holds(delta, held)


def test_a_key_that_some_files_hold_as_a_column_stays_a_column(table, days):
    lake, held = days
    mixed = rows(50).with_columns(day=pl.Series([7, 8, None]))
    put(lake / "mixed.parquet", mixed)
    SCALER.write(lake, table.handle)
    assert table.keys() == []
    assert_holds(table, pl.concat([held, mixed]))


@pytest.mark.parametrize("step", [ss.Standard("day"), ss.OneHot("day")])
def test_a_key_that_a_step_changes_is_written_as_changed(table, days, step):
    lake, held = days
    scaler = ss.fit(lake, step)
    scaler.write(lake, table.handle)
    assert table.keys() == []
    assert table.arrow().sort_by("id").to_pylist() == scaler.transform(held).to_dicts()


def test_chosen_columns_come_with_the_keys(table, days):
    SCALER.write(days[0], table.handle, columns=["x"])
    assert (table.arrow().column_names, table.keys()) == (["x", "day"], ["day"])


MOMENT = datetime(2024, 5, 6, 7, 8, 9, 123456)
WIDENED = {
    **{f"u{bits}": pa.array([0, 2**bits - 1, None], f"uint{bits}") for bits in (8, 16, 32, 64)},
    "i8": pa.array([-128, 127, None], pa.int8()),
    "half": pa.array([0.5, 65504.0, None], pa.float16()),
    "coded": pa.array(["b", "a", None]).dictionary_encode(),
    "coded numbers": pa.array([200, 3, None], pa.uint8()).dictionary_encode(),
    "enum": pl.Series(["z", None, "y"], dtype=pl.Enum(["z", "y", "x"])).to_arrow(),
    "view": pa.array(["", "é", None], pa.string_view()),
    "bytes": pa.array([b"\xff\x00", b"ab", None], pa.binary(2)),
    "fixed": pa.array([[1, 255], [3, None], None], pa.list_(pa.uint8(), 2)),
    "nanos": pa.array([MOMENT, datetime(1900, 1, 1), None], pa.timestamp("ns")),
    "zoned": pa.array([0, 10**9, None], pa.timestamp("ms", "Asia/Tokyo")),
    "day": pa.array([date(1, 1, 1), date(9999, 12, 31), None], pa.date64()),
    "money": pa.array([Decimal("-1.25"), Decimal("9.99"), None], pa.decimal128(3, 2)),
    "nothing": pa.nulls(3),
    "a.b, (c)": pa.array([True, False, None]),
    "nested": pa.array(
        [{"n": [2**64 - 1], "t": MOMENT, "v": None}, {"n": None, "t": None, "v": None}, None],
        pa.struct({"n": pa.list_(pa.uint64()), "t": pa.timestamp("ns"), "v": pa.null()}),
    ),
    "words": pl.Series([["a", "b"], [], None], dtype=pl.List(pl.Categorical)).to_arrow(),
    "pairs": pa.array([[("k", 200)], [], None], pa.map_(pa.string(), pa.uint8())),
    "last": pa.array([7, 9, 8]),
}


def test_types_that_the_format_lacks_are_widened(table):
    source = pa.table({"x": [1.0, 2.0, None], **WIDENED})
    SCALER.write(source, table.handle)
    assert table.arrow().to_pydict() == SCALER.transform(source).to_pydict()
    assert (len(table.files("last > 8")), len(table.files("last > 9"))) == (1, 0)


@pytest.mark.parametrize(
    "odd",
    [
        pa.array([timedelta(1)]),
        pa.array([[timedelta(1)]]),
        pa.array([1_000_000_001], pa.timestamp("ns")),
        pa.array([{"at": 1}], pa.struct({"at": pa.timestamp("ns")})),
        pa.array([2**62], pa.timestamp("s")),
        pa.array([Decimal(1)], pa.decimal256(50, 0)),
        pl.Series([2**100], dtype=pl.Int128),
    ],
    ids=range(7),
)
def test_values_that_would_change_are_refused_by_name(table, odd):
    make = pl.DataFrame if isinstance(odd, pl.Series) else pa.table
    with pytest.raises(ss.DataError, match="'odd'"):
        SCALER.write(make({"x": [1.0], "odd": odd}), table.handle)
    assert not files_in(table.folder)


def test_only_iceberg_has_times_of_day_and_names_that_differ_in_case(iceberg, tmp_path):
    for extra, name in [({"t": [time(1, 2, 3, 4)]}, "'t'"), ({"X": [2]}, "'X'")]:
        source = pl.DataFrame({"id": [0], "x": [1.0], **extra})
        SCALER.write(source, iceberg.handle, mode="overwrite")
        assert_holds(iceberg, source)
        with pytest.raises(ss.DataError, match=name):
            SCALER.write(source, ss.delta(tmp_path / "delta"))


@pytest.mark.parametrize(
    ("where", "ids", "most_files"),
    [
        ("id >= 3", [3], 1),
        ("word = 'b'", [1], 1),
        (f"word = '{'z' * 50}'", [3], 1),
        ("word IS NULL", [2], 1),
        ("born < '2000-01-01'", [0], 1),
        ("seen > '2024-05-06T07:08:09.123400'", [0, 1], 1),
        ("seen < '2024-05-06T07:08:09.123000'", [2, 3], 1),
        ("y < 0", [2], 2),
        ("y < 5", [0, 2], 2),
    ],
)
def test_readers_skip_files_and_lose_no_rows(table, tmp_path, where, ids, most_files):
    held = rows(0, 4).with_columns(
        word=pl.Series(["a", "b", None, "z" * 50]),
        born=pl.Series([date(1950, 1, 1), *[date(2020, 1, 1)] * 3]),
        seen=pl.Series([MOMENT, MOMENT, datetime(1969, 1, 1), datetime(2001, 1, 1)]),
        y=pl.Series([1.0, float("nan"), float("-inf"), 7.0]),
    )
    for number, half in enumerate(held.iter_slices(2)):
        put(tmp_path / "lake" / f"{number}.parquet", half)
    SCALER.write(tmp_path / "lake", table.handle)
    assert sorted(table.arrow(where=where)["id"].to_pylist()) == ids
    assert len(table.files(where)) <= most_files


def test_a_nan_is_not_hidden_by_the_bounds_of_its_file(delta):
    SCALER.write(rows(0, 2).with_columns(y=pl.Series([1.0, float("nan")])), delta.handle)
    assert len(delta.files("y > 5")) == 1  # In SQL, a NaN is the greatest.


def test_an_overwrite_may_change_columns_and_keys_and_keeps_old_versions(table, days):
    lake, held = days
    changed = rows(0).select(
        "x", at=MOMENT, id=pl.col("id").cast(pl.String), day=pl.lit(1, pl.Int64)
    )
    steps = [(rows(5), rows(5), []), (changed, changed, []), (lake, held, ["day"])]
    versions = []
    for source, expected, keys in [*steps, steps[2], steps[0]]:
        SCALER.write(source, table.handle, mode="overwrite")
        assert table.keys() == keys
        versions.append((table.version(), expected))
    assert len(dict(versions)) == 5
    for version, expected in versions:
        assert_holds(table, expected, version=version)


def test_an_overwrite_takes_over_the_table_of_another_writer(table, days):
    table.append(rows(100))
    with pytest.raises(ss.WriteError, match="did not write"):
        SCALER.write(days[0], table.handle, mode="resume")
    SCALER.write(days[0], table.handle, mode="overwrite")
    assert SCALER.write(days[0], table.handle, mode="resume").skipped == 3
    assert_holds(table, days[1])


def test_rows_are_not_replaced_by_none(table, days):
    SCALER.write(days[0], table.handle)
    with pytest.raises(ss.WriteError, match="no rows"):
        SCALER.write(days[0], table.handle, where="x < 0", mode="overwrite")
    assert_holds(table, days[1])
    assert len(data_files(table)) == 3


def test_a_resume_commits_just_what_changed(table, days):
    lake, held = days
    SCALER.write(lake, table.handle, mode="resume")
    first, before = table.version(), table.files()
    os.utime(lake / "day=3" / "a.parquet", (1, 1))
    again = SCALER.write(lake, table.handle, mode="resume")
    assert (again.files, again.skipped, table.version()) == (0, 3, first)

    (lake / "day=1" / "a.parquet").unlink()
    now = pl.concat([add_day(lake, 2, start=70), held.filter(day=3), add_day(lake, 4)])
    written = SCALER.write(lake, table.handle, mode="resume")
    assert (written.files, written.skipped, len(before & table.files())) == (2, 1, 1)
    assert_holds(table, now)
    assert_holds(table, held, version=first)
    assert len(list(table.load().history())) == 2


def test_a_resume_follows_a_new_column(table, days):
    lake, held = days
    SCALER.write(lake, table.handle)
    put(lake / "day=4" / "a.parquet", rows(40).with_columns(note=pl.lit("n")))
    assert SCALER.write(lake, table.handle, mode="resume").files == 4
    later = rows(40).with_columns(note=pl.lit("n"), day=pl.lit(4, pl.Int64))
    assert_holds(table, pl.concat([later, held], how="diagonal"))


def test_a_resume_refuses_another_scaler_and_another_source(table, days):
    lake, held = days
    SCALER.write(lake, table.handle)
    with pytest.raises(ss.WriteError, match="another scaler"):
        OTHER.write(lake, table.handle, mode="resume")
    for source in (lake / "day=1", held):
        with pytest.raises(ss.WriteError, match="another source"):
            SCALER.write(source, table.handle, mode="resume")
    assert_holds(table, held)


@pytest.mark.parametrize("mode", ["error", "overwrite", "resume"])
@pytest.mark.parametrize("moment", [(TableSink, "_sync"), (TableSink, "_publish")])
def test_a_conflict_is_an_error_and_the_other_commit_stands(table, days, monkeypatch, mode, moment):
    lake, held = days
    if mode != "error":
        SCALER.write(lake, table.handle)
    now = pl.concat([held, add_day(lake, 4)])
    original = getattr(*moment)

    def overtaken(*arguments):
        monkeypatch.undo()
        SCALER.write(lake, table.handle, mode=mode)
        original(*arguments)

    monkeypatch.setattr(*moment, overtaken)
    with pytest.raises(ss.WriteError, match="Another writer"):
        SCALER.write(lake, table.handle, mode=mode)
    assert_holds(table, now)


def test_a_failure_leaves_the_old_table_and_no_files(table, days, monkeypatch):
    lake, held = days
    SCALER.write(lake, table.handle)
    write = TableFiles.write

    def failing(self, part, tables):
        if part.input.startswith("day=3"):
            raise KeyboardInterrupt
        return write(self, part, tables)

    monkeypatch.setattr(TableFiles, "write", failing)
    with pytest.raises(KeyboardInterrupt):
        OTHER.write(lake, table.handle, mode="overwrite", threads=1)
    assert_holds(table, held)
    assert len(data_files(table)) == 3


KILLED = """
import os, sys, streamscale as ss
from streamscale.sinks.tables.sink import TableSink
TableSink.commit = lambda *_: os._exit(0)
ss.fit(sys.argv[1], ss.MinMax("x")).write(sys.argv[1], {}, mode="overwrite")
sys.exit(1)
"""


def test_a_kill_leaves_the_old_table(table, days, monkeypatch):
    lake, held = days
    SCALER.write(lake, table.handle)
    for name, value in getattr(table, "settings", {}).items():
        monkeypatch.setenv(f"PYICEBERG_CATALOG__TEST__{name.upper()}", value)
    named = (
        "ss.delta(sys.argv[2])"
        if isinstance(table, Delta)
        else "ss.iceberg('features.rows', 'test')"
    )
    run_python(KILLED.format(named), lake, table.folder)
    assert len(data_files(table)) == 6
    assert_holds(table, held)
    assert SCALER.write(lake, table.handle, mode="resume").files == 0


def test_what_a_killed_first_write_left_is_neither_read_nor_in_the_way(delta, days):
    run_python(KILLED.format("ss.delta(sys.argv[2])"), days[0], delta.folder)
    assert len(data_files(delta)) == 3
    with pytest.raises(ss.SourceError):
        ss.fit(delta.folder)
    SCALER.write(days[0], delta.handle)
    assert_holds(delta, days[1])


@pytest.mark.parametrize("mode", ["overwrite", "resume"])
def test_a_table_is_not_written_onto_itself(table, days, mode):
    SCALER.write(days[0], table.handle)
    with pytest.raises(ss.WriteError, match="inside the source"):
        SCALER.write(table.handle, table.handle, mode=mode)
    assert_holds(table, days[1])


def test_a_destination_names_no_version(delta, iceberg):
    for handle in (ss.delta(delta.folder, 0), ss.iceberg("a.b", iceberg.catalog, 1)):
        with pytest.raises(ss.UsageError, match="destination takes no"):
            SCALER.write(rows(0), handle)


def test_a_folder_of_other_files_does_not_become_a_delta_table(days):
    with pytest.raises(ss.WriteError, match="not a Delta table"):
        SCALER.write(rows(0), ss.delta(days[0]), mode="overwrite")


def test_a_delta_table_keeps_its_settings_and_its_rules(delta, days):
    settings = {"delta.logRetentionDuration": "interval 90 days"}
    write_deltalake(delta.folder, rows(0).to_arrow(), name="mine", configuration=settings)
    SCALER.write(days[0], delta.handle, mode="overwrite")
    assert (delta.load().metadata().name, delta.load().metadata().configuration) == (
        "mine",
        settings,
    )
    delta.load().alter.set_table_properties({"delta.appendOnly": "true"})
    add_day(days[0], 4)
    assert SCALER.write(days[0], delta.handle, mode="resume").files == 1
    with pytest.raises(ss.WriteError, match="append-only"):
        SCALER.write(days[0], delta.handle, mode="overwrite")
    delta.load().alter.add_constraint({"positive": "id > 0"})
    with pytest.raises(ss.WriteError, match="constraints"):
        SCALER.write(days[0], delta.handle, mode="resume")


def test_workers_write_the_files(table, days):
    lake, held = days
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        SCALER.write(lake, table.handle, scheduler=client)
        now = pl.concat([held, add_day(lake, 4)])
        assert SCALER.write(lake, table.handle, mode="resume", scheduler=client).files == 1
    assert_holds(table, now)


def test_the_command_line_writes_tables(table, days, cli, monkeypatch):
    lake, held = days
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", lambda name: {"c": table.catalog}[name])
    spelt = "delta:table" if isinstance(table, Delta) else "iceberg:features.rows"
    SCALER.save("scaler")
    command = ["transform", "scaler", lake, "-o", spelt, "--catalog", "c"]
    assert "Wrote 9 rows to 3 files in the" in cli(*command)[1]
    assert "3 more were up to date" in cli(*command, "--resume")[1]
    assert_holds(table, held)
    status, _, errors = cli("scale", *command[2:], "--save", "late")
    assert (status, "already exists" in errors, os.path.exists("late")) == (1, True, False)


def test_iceberg_on_s3(bucket, s3_options, days, tmp_path):
    reach = {"s3.endpoint": s3_options["endpoint_url"], "s3.region": "us-east-1"}
    keys = {"s3.access-key-id": s3_options["key"], "s3.secret-access-key": s3_options["secret"]}
    table = Iceberg(tmp_path / "table", warehouse=bucket[0], **reach, **keys)
    with table.catalog:
        SCALER.write(days[0], table.handle)
        now = pl.concat([days[1], add_day(days[0], 4)])
        assert SCALER.write(days[0], table.handle, mode="resume").files == 1
        assert_holds(table, now)


def test_delta_on_s3(bucket, s3_options, days):
    (lake, held), table = days, Delta(f"{bucket[0]}/table", s3_options)
    SCALER.write(lake, table.handle, storage_options=s3_options)
    now = pl.concat([held.filter(pl.col("day") > 1), add_day(lake, 1, start=70)])
    for files in (1, 0):
        written = SCALER.write(lake, table.handle, mode="resume", storage_options=s3_options)
        assert (written.files, table.version()) == (files, 1)
    assert_holds(table, now)
