"""How a table gets a new version: modes, conflicts and kills, from anywhere and on any storage."""

import os
import shutil

import polars as pl
import pytest
from deltalake import TableFeatures, write_deltalake
from distributed import Client, LocalCluster

import streamscale as ss
from streamscale.io.writer.table import TableFiles, TableSink
from tests.io.tables.support import (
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
from tests.support import public_data, put, read, run_python


def test_an_overwrite_may_change_columns_and_keys_and_keeps_old_versions(table, days):
    lake, held = days
    changed = rows(0).select(
        "x", at=MOMENT, id=pl.col("id").cast(pl.String), day=pl.lit(1, pl.Int64)
    )
    steps = [(rows(5), rows(5), []), (changed, changed, []), (lake, held, ["day"])]
    versions = []
    # Iceberg cannot lose a column that has been a key.
    last = steps[0] if isinstance(table, Delta) else steps[1]
    for source, expected, keys in [*steps, steps[2], last]:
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

    def failing(self, part, *more):
        if part.input.startswith("day=3"):
            raise KeyboardInterrupt
        return write(self, part, *more)

    monkeypatch.setattr(TableFiles, "write", failing)
    with pytest.raises(KeyboardInterrupt):
        OTHER.write(lake, table.handle, mode="overwrite", threads=1)
    assert_holds(table, held)
    assert len(data_files(table)) == 3


KILLED = """
import os, sys, streamscale as ss
from streamscale.io.writer.table import TableSink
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


NEW_SHAPES = {
    "keys": lambda lake, held: (lake, held),
    "columns": lambda lake, held: (held, held),
    "zoneless times": lambda lake, held: (held.with_columns(at=MOMENT),) * 2,
}


@pytest.mark.parametrize("change", NEW_SHAPES)
def test_a_delta_table_of_a_new_shape_is_the_same_table_one_commit_later(delta, days, change):
    write_deltalake(delta.folder, rows(100).to_arrow(), name="mine", description="Features")
    delta.load().alter.set_table_properties({"team": "ml"}, raise_if_not_exists=False)
    delta.load().alter.add_feature(TableFeatures.DeletionVectors, True)
    delta.load().create_checkpoint()
    delta.append(rows(200))
    before, (source, expected) = delta.load(), NEW_SHAPES[change](*days)
    history = list(before.history())
    SCALER.write(source, delta.handle, mode="overwrite")
    after = delta.load()
    assert_holds(delta, expected)
    assert delta.keys() == ["day"] * (change == "keys")
    for fact in ("id", "name", "description", "created_time", "configuration"):
        assert getattr(after.metadata(), fact) == getattr(before.metadata(), fact)
    assert after.protocol()[:2] == before.protocol()[:2] == (3, 7)
    for side in ("reader_features", "writer_features"):
        needed = {"timestampNtz"} if change == "zoneless times" else set()
        assert {*getattr(after.protocol(), side)} == {*getattr(before.protocol(), side), *needed}
    last, *earlier = after.history()
    assert (last["operation"], earlier) == ("WRITE", history)
    assert len(delta.arrow(before.version())) == 6
    after.create_checkpoint()
    assert_holds(delta, expected)


def test_new_keys_remove_a_delta_file_that_has_deleted_rows(delta, days):
    shutil.copytree(public_data("delta/deletion-vector"), delta.folder)
    SCALER.write(days[0], delta.handle, mode="overwrite")
    assert_holds(delta, days[1])


@pytest.mark.parametrize("spelt", ["city=Zürich", "city=Z%C3%BCrich", "city%3DZ%c3%bcrich"])
def test_an_overwrite_removes_a_delta_file_however_the_log_spells_it(delta, tmp_path, spelt):
    put(tmp_path / "lake/city=Zürich/a.parquet", rows(0))
    SCALER.write(tmp_path / "lake", delta.handle)
    (delta.folder / "city=Z%C3%BCrich").rename(delta.folder / "city=Zürich")
    first = delta.folder / f"_delta_log/{0:020}.json"
    first.write_bytes(first.read_bytes().replace(b"city=Z%25C3%25BCrich", spelt.encode()))
    assert len(read(delta.handle)) == 3
    SCALER.write(tmp_path / "lake", delta.handle, mode="overwrite")
    assert_holds(delta, rows(0).with_columns(city=pl.lit("Zürich")))


def test_a_resume_removes_a_file_that_came_with_new_delta_keys(delta, tmp_path):
    delta.append(rows(100))
    for start, mode in enumerate(["overwrite", "resume", "overwrite"]):
        for folder in ("k=a", "k=é ~%25+,"):
            put(tmp_path / "lake" / folder / "a.parquet", rows(start * ("é" in folder)))
        SCALER.write(tmp_path / "lake", delta.handle, mode=mode)
        assert sorted(delta.arrow()["id"].to_pylist()) == sorted([0, 1, 2, *rows(start)["id"]])


def test_an_iceberg_table_with_new_keys_is_the_same_table_one_commit_later(iceberg, days):
    iceberg.append(rows(100))
    iceberg.load().transaction().set_properties(team="ml").commit_transaction()
    before = iceberg.load().metadata
    SCALER.write(days[0], iceberg.handle, mode="overwrite")
    after = iceberg.load().metadata
    assert_holds(iceberg, days[1])
    for fact in ("table_uuid", "format_version", "properties"):
        assert getattr(after, fact) == getattr(before, fact)
    assert after.metadata_log[:-1] == before.metadata_log
    assert len(iceberg.arrow(before.current_snapshot_id)) == 3


def assert_loses_a_race(table, source, monkeypatch, **options):
    """The other writer commits after the job's last look at the table."""
    table.append(rows(100))
    publish = TableSink._publish

    def overtaken(*arguments):
        table.append(rows(200))
        publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TableSink, "_publish", overtaken)
        with pytest.raises(ss.WriteError, match="Another writer"):
            SCALER.write(source, table.handle, mode="overwrite", **options)
    assert pl.DataFrame(table.arrow()).sort("id").equals(pl.concat([rows(100), rows(200)]))
    assert (table.keys(), len(list(table.load().history()))) == ([], 2)


@pytest.mark.parametrize("change", NEW_SHAPES)
def test_an_overwrite_of_a_new_shape_loses_a_race(table, days, monkeypatch, change):
    assert_loses_a_race(table, NEW_SHAPES[change](*days)[0], monkeypatch)


def test_new_delta_keys_on_s3(bucket, s3_options, days, monkeypatch):
    table = Delta(f"{bucket[0]}/table", s3_options)
    assert_loses_a_race(table, days[0], monkeypatch, storage_options=s3_options)
    SCALER.write(days[0], table.handle, mode="overwrite", storage_options=s3_options)
    assert (table.keys(), table.version()) == (["day"], 2)
    assert_holds(table, days[1])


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
