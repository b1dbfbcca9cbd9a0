"""How a table gets a new version: modes, conflicts and kills, from anywhere and on any storage."""

import os

import polars as pl
import pytest
from deltalake import write_deltalake
from distributed import Client, LocalCluster

import streamscale as ss
from streamscale.sinks.tables.files import TableFiles
from streamscale.sinks.tables.sink import TableSink
from tests.sinks.tables.support import (
    MOMENT,
    OTHER,
    SCALER,
    Delta,
    Iceberg,
    add_day,
    assert_holds,
    data_files,
    rows,
)
from tests.support import put, run_python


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


@pytest.mark.parametrize("mode", ["overwrite", "resume"])
def test_a_plain_write_onto_a_delta_table_names_the_handle(delta, days, mode):
    SCALER.write(days[0], delta.handle)
    with pytest.raises(ss.WriteError, match=r"pass ss\.delta"):
        SCALER.write(days[0], delta.folder, mode=mode)
    assert_holds(delta, days[1])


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
