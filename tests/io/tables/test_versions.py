"""Versions of Delta and Iceberg tables: pinned, recorded, and named on the command line."""

import json
import logging
import os
import pickle
import subprocess

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.cli import commands
from streamscale.io.lake.lake import Lake
from tests.iceberg_tables import data_files, delete_positions, sqlite_catalog, table_of
from tests.support import COMMAND, param, read, sample

FIRST, SECOND = sample(300), sample(200, seed=2).with_columns(pl.col("x") + 100)
BOTH = pl.concat([FIRST, SECOND])


class Delta:
    def __init__(self, path):
        self.path, self.spelling = path, f"delta:{path}"

    def append(self, frame):
        frame.write_delta(self.path, mode="append")
        return DeltaTable(self.path).version()

    def at(self, version=None):
        return ss.delta(self.path, version)


class Iceberg:
    spelling = "iceberg:db.t"

    def __init__(self, catalog):
        self.table = catalog.create_table("db.t", FIRST.to_arrow().schema)

    def append(self, frame):
        self.table.append(frame.to_arrow())
        return self.table.current_snapshot().snapshot_id

    def at(self, version=None):
        return ss.iceberg("db.t", self.table.catalog, version)


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    with sqlite_catalog(tmp_path) as opened:
        monkeypatch.setattr("pyiceberg.catalog.load_catalog", {"lake": opened}.__getitem__)
        yield opened


@pytest.fixture(params=["delta", "iceberg"])
def table(request, tmp_path, catalog):
    return Delta(tmp_path / "table") if request.param == "delta" else Iceberg(catalog)


def versions(scaler):
    return [table.version for table in scaler.tables]


def test_every_call_takes_a_version(table):
    old, _ = table.append(FIRST), table.append(SECOND)
    scaler = ss.fit(table.at(old), ss.Standard("x"))
    assert param(scaler, "center") == pytest.approx(FIRST["x"].mean())
    assert_frame_equal(ss.scan(table.at()).collect(), BOTH, check_row_order=False)
    assert_frame_equal(scaler.transform(table.at(old)).collect(), scaler.transform(FIRST))
    assert sum(map(len, scaler.batches(table.at(), 64, where="id >= 400"))) == len(SECOND)
    assert not scaler.drift(table.at(old))["drifted"].any()
    assert scaler.drift(table.at())["drifted"].all()


def test_a_commit_during_a_fit_is_not_seen_by_later_passes(table, monkeypatch):
    old, pieces = table.append(FIRST), Lake.pieces

    def committing(*arguments):
        table.append(SECOND)
        return pieces(*arguments)

    monkeypatch.setattr(Lake, "pieces", committing)
    scaler = ss.fit(table.at(), [ss.Clip("x", quantile_range=(0, 100)), ss.MaxAbs("x")])
    assert (scaler.passes, scaler.rows, versions(scaler)) == (2, len(FIRST), [old])
    assert scaler.params["scale"][-1] == FIRST["x"].max()


def test_versions_are_kept_through_saving_update_and_merge(table, tmp_path):
    old = table.append(FIRST)
    ss.fit(table.at(), ss.Standard("x")).save(tmp_path / "x.scaler")
    new = table.append(SECOND)
    grown = ss.load(tmp_path / "x.scaler").update(table.at()).update(table.at())
    assert (grown.rows, versions(grown)) == (len(BOTH), [old, new])
    (other := Delta(tmp_path / "other")).append(sample(seed=5))
    merged = grown.merge(ss.fit(other.path, ss.Standard("x"))).update(sample(seed=6))
    merged.save(tmp_path / "y.scaler")
    for scaler in (ss.load(tmp_path / "y.scaler"), pickle.loads(pickle.dumps(merged))):
        assert versions(scaler) == [old, new, 0]
        assert (scaler.tables[2].format, scaler.tables[2].name) == ("Delta", str(other.path))
    assert ss.fit(FIRST, ss.Standard("x")).tables == ()


def test_a_missing_delta_table_or_version_is_named(tmp_path):
    with pytest.raises(ss.SourceError, match="There is no Delta table at"):
        ss.fit(ss.delta(tmp_path))
    FIRST.write_delta(tmp_path)
    with pytest.raises(ss.SourceError, match="Cannot read version 3 of"):
        ss.fit(ss.delta(tmp_path, 3))


def test_rows_deleted_since_a_fit_stop_update_and_merge(catalog):
    table = table_of(catalog, FIRST)
    scaler = ss.fit(table, ss.Standard("x"))
    delete_positions(table, {data_files(table)[0]: [1]})
    with pytest.raises(ss.DataError, match="has changed since"):
        scaler.update(table)
    for where in (None, "id >= 0"):
        with pytest.raises(ss.DataError, match="would count twice"):
            scaler.merge(ss.fit(table, ss.Standard("x"), where=where))


def test_rows_rewritten_under_another_spec_do_not_count_twice(catalog):
    table = table_of(catalog, FIRST, partition=[("city", "identity")])
    scaler = ss.fit(table, ss.Standard("x"))
    table.update_spec().remove_field("city").add_field("id", "bucket[2]").commit()
    table.overwrite(FIRST.to_arrow())
    with pytest.raises(ss.DataError, match="would count twice"):
        scaler.update(table)
    with pytest.raises(ss.DataError, match="would count twice"):
        scaler.merge(ss.fit(table, ss.Standard("x")))


def test_separate_parts_of_a_changing_table_add_up(catalog):
    def day(number):
        return pa.table({"day": [number], "shop": ["a"], "x": [float(number)]})

    table = table_of(catalog, day(1), partition=[("day", "identity")])
    first = ss.fit(table, ss.Standard("x"))
    table.update_spec().add_identity("shop").commit()
    table.overwrite(day(3))
    for grown in (first.update(table), first.merge(ss.fit(table, ss.Standard("x")))):
        assert (grown.rows, param(grown, "center")) == (2, 2)


def test_a_cache_and_a_resumed_write_notice_deletes_and_renames(catalog, tmp_path):
    table = table_of(catalog, {"a": [1.0, 2.0], "b": [10.0, 20.0]})
    writer = ss.fit(table, ss.Log("a"))

    def check(greatest, reused=0):
        scaler = ss.fit(table, ss.MaxAbs("b"), cache=tmp_path / "cache")
        assert (param(scaler, "scale"), scaler.files_reused) == (greatest, reused)
        writer.write(table, tmp_path / "out", mode="resume")
        assert read(tmp_path / "out")["b"].max() == greatest

    check(20)
    table.append(pa.table({"a": [0.0], "b": [0.0]}))
    check(20, reused=1)
    for old, new in ("at", "ba", "tb"):
        table.update_schema().rename_column(old, new).commit()
    table.update_schema().move_first("a").commit()
    check(2)
    delete_positions(table, {data_files(table)[1]: [1]})
    check(1, reused=1)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_a_cluster_gives_the_same_bits(catalog, tmp_path):
    table = table_of(catalog, FIRST, SECOND, partition=[("city", "identity")])
    delete_positions(table, {data_files(table)[0]: [0, 5]})
    table.update_schema().rename_column("x", "y").commit()
    steps, source = [ss.Robust("y"), ss.OneHot("city")], ss.iceberg("db.t", catalog)
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=1, **options) as workers, Client(workers) as client:
        scaler = ss.fit(source, steps, where="id > 10", scheduler=client)
        scaler.drop("city").write(source, tmp_path / "out", scheduler=client)
    assert_frame_equal(
        scaler.params, ss.fit(source, steps, where="id > 10").params, check_exact=True
    )
    expected = scaler.drop("city").transform(pl.DataFrame(table.scan().to_arrow()))
    assert_frame_equal(
        read(tmp_path / "out"), expected, check_row_order=False, check_column_order=False
    )


def test_the_commands_take_tables(table, cli):
    old, new = table.append(FIRST), table.append(SECOND)
    pinned, newest = (
        [f"{table.spelling}@{old}", "--catalog=lake"],
        [table.spelling, "--catalog=lake"],
    )
    assert cli("fit", *pinned, "--standard", "x", "-o", "x.scaler")[0] == 0
    assert f" {old} of the {type(table).__name__} table " in cli("show", "x.scaler")[1]
    assert (cli("drift", "x.scaler", *pinned)[0], cli("drift", "x.scaler", *newest)[0]) == (0, 3)
    assert "Added 200 rows" in cli("update", "x.scaler", *newest)[1]
    assert f"s {old} and {new} of the" in cli("show", "x.scaler")[1]
    assert "Wrote 300 rows" in cli("transform", "x.scaler", *pinned, "-o", "out")[1]
    facts = json.loads(cli("fit", *newest, "--standard", "x", "-o", "y.scaler", "--json")[1])
    assert [entry["version"] for entry in facts["tables"]] == [new]
    assert "no other source" in cli("fit", "out", *newest, "-o", "z.scaler")[2]


def test_scale_writes_the_version_that_it_fitted(table, cli, monkeypatch):
    table.append(FIRST)
    monkeypatch.setattr(commands.display, "fitted", lambda *_, **__: None)
    monkeypatch.setattr(ss.Scaler, "save", lambda *_, **__: table.append(SECOND))
    flags = "--catalog=lake", "--standard=x", "--save=x.scaler", "-o", "out"
    assert "Wrote 300 rows" in cli("scale", table.spelling, *flags)[1]


def test_a_file_or_folder_keeps_a_name_that_looks_like_a_tables(cli, tmp_path):
    FIRST.write_parquet(tmp_path / "delta:a.parquet")
    FIRST.write_delta(tmp_path / "t@1")
    for source in ("delta:a.parquet", "delta:*.parquet", "delta:t@1", "delta:t@1@0"):
        assert "Fitted on 300 rows" in cli("fit", source, "--standard=x", "-o", "x.scaler")[1]


def test_a_catalog_is_found_in_pyicebergs_configuration(catalog, tmp_path):
    table_of(catalog, FIRST)
    configured = os.environ | {"PYICEBERG_CATALOG__DEFAULT__URI": catalog.properties["uri"]}
    command = [*COMMAND, "fit", "iceberg:db.t", "--standard=x", "-o", tmp_path / "x.scaler"]
    subprocess.run(command, env=configured, check=True, capture_output=True)
    assert ss.load(tmp_path / "x.scaler").rows == len(FIRST)
