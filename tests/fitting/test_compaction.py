"""Compacted rows never count twice, while windows and separate appends still add up."""

import os
import shutil
from dataclasses import replace
from uuid import UUID

import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable

import streamscale as ss
from streamscale.fitting.incremental.ledger import Ledger
from tests.iceberg_tables import sqlite_catalog, table_of
from tests.support import param, put

VALUES = np.random.default_rng(0).normal(size=1000)


def rows(start, stop):
    return pl.DataFrame({"id": np.arange(start, stop), "x": VALUES[start:stop]})


def fit(source, where=None):
    return ss.fit(source, ss.Standard("x"), where=where)


def assert_fitted_on(scaler, stop):
    assert scaler.rows == stop
    assert param(scaler, "center") == pytest.approx(VALUES[:stop].mean())


def as_the_last_release(scaler):
    old = scaler._fit.ledger
    return ss.Scaler(
        replace(scaler._fit, ledger=Ledger(old.files[:, :5], old.filtered, old.filters))
    )


def random_name(number):
    return f"part-00000-{UUID(bytes=np.random.default_rng(number).bytes(16))}"


def write(lake, names, start=0, length=100):
    for number, name in enumerate(names):
        first = start + number * length
        os.utime(put(lake / f"{name}.parquet", rows(first, first + length)), (first, first))
    return lake


def remove(lake, names):
    for name in names:
        (lake / f"{name}.parquet").unlink()


COMPACTIONS = {
    "renamed": (["a", "b"], "all"),
    "next number": (["part-0", "part-1"], "part-2"),
    "first name": (["part-0", "part-1"], "part-0"),
    "random ids": ([random_name(0), random_name(1)], random_name(2)),
    "dates": (["2024-01-01", "2024-01-02"], "2024-01"),
    "partition": (["day=1/a", "day=1/b"], "day=1/c"),
    "fewer keys": (["day=1/hour=1/a", "day=1/hour=2/a"], "day=1/a"),
}


@pytest.mark.parametrize("grown", [0, 30])
@pytest.mark.parametrize("case", COMPACTIONS)
def test_a_compacted_folder_is_refused(tmp_path, case, grown):
    (old, new), lake = COMPACTIONS[case], tmp_path / "lake"
    fit(write(lake, old)).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    remove(lake, old)
    path = put(lake / f"{new}.parquet", rows(0, 200 + grown))
    for source in (lake, f"{lake}/**/*.parquet", path):
        with pytest.raises(ss.DataError, match="Fit again"):
            scaler.update(source)
    for later in (fit(lake), fit(lake, "id >= 100")):
        for one, other in ((scaler, later), (later, scaler)):
            with pytest.raises(ss.DataError, match="count twice"):
                one.merge(other)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", "c"], ["day=1/a", "day=1/b"]])
def test_a_compaction_after_a_move_or_an_upgrade(tmp_path, names, is_old):
    scaler = fit(lake := write(tmp_path / "lake", names))
    if is_old or names != ["a", "b"]:
        lake = shutil.move(lake, tmp_path / "moved")
    remove(lake, names[:2])
    put(lake / f"{names[0]}ll.parquet", rows(0, 200))
    with pytest.raises(ss.DataError, match="count twice"):
        (as_the_last_release(scaler) if is_old else scaler).update(lake)


@pytest.mark.parametrize("step", [ss.Standard("x"), ss.MinMax("x"), ss.Robust("x")], ids=repr)
def test_the_fitted_rows_rewritten_into_another_folder(tmp_path, step):
    scaler = ss.fit(write(tmp_path / "raw", "ab"), step)
    path = put(tmp_path / "compacted/all.parquet", rows(0, 200).reverse())
    with pytest.raises(ss.DataError, match="count twice"):
        scaler.update(path.parent)
    with pytest.raises(ss.DataError, match="count twice"):
        as_the_last_release(scaler).merge(ss.fit(path, step))
    assert scaler.update(put(path, rows(200, 400))).rows == 400


def test_folders_of_days_compacted_into_one_of_a_month(tmp_path):
    scaler = fit(write(tmp_path, ["01/01/a", "01/02/a"]))
    shutil.rmtree(tmp_path / "01")
    put(tmp_path / "01/a.parquet", rows(0, 200))
    with pytest.raises(ss.DataError, match="count twice"):
        scaler.update(tmp_path)


def test_a_corrected_file_is_known_from_another_root(tmp_path):
    scaler = fit(write(tmp_path / "january", "a"))
    put(tmp_path / "january/a.parquet", rows(0, 120))
    with pytest.raises(ss.DataError, match="has changed"):
        scaler.update(tmp_path)


SERIES = {
    "dates": lambda n: f"2024-01-{n + 1:02d}",
    "numbers": lambda n: f"part-{n + 8}",
    "partitions": lambda n: f"day={n}/part-0",
    "dates in a partition": lambda n: f"region=eu/2024-01-{n + 1:02d}",
    "folders": lambda n: f"2024-01-{n + 1:02d}/{random_name(n)}",
    "random ids": random_name,
}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("series", SERIES)
def test_a_window_whose_old_days_expire(tmp_path, series, is_old):
    name, lake = SERIES[series], tmp_path / "lake"
    scaler = merged = fit(write(lake, map(name, range(3))))
    scaler, stop = as_the_last_release(scaler) if is_old else scaler, 300
    for day in range(3, 8):
        remove(lake, [name(day - 3)])
        write(lake, [name(day)], stop, length := 100 + day * (series == "random ids"))
        merged, stop = merged.merge(fit(lake, f"id >= {stop}")), stop + length
        assert_fitted_on(scaler := scaler.update(lake), stop)
        assert_fitted_on(merged, stop)


@pytest.mark.parametrize("is_old", [False, True])
def test_updating_from_only_the_new_days_folder_or_file(tmp_path, is_old):
    scaler = fit(write(tmp_path / "first", "ab"))
    scaler = as_the_last_release(scaler) if is_old else scaler
    scaler = scaler.update(write(tmp_path / "second", "cd", 200))
    scaler = scaler.update(write(tmp_path / "second", "e", 400, 200) / "e.parquet")
    shutil.rmtree(tmp_path / "second")
    assert_fitted_on(scaler.update(write(tmp_path / "second", "f", 600, 70) / "f.parquet"), 670)


def test_fits_of_single_files_add_up(tmp_path):
    scaler = fit(write(tmp_path, "z") / "z.parquet")
    scaler = scaler.merge(fit(write(tmp_path, "b", 100) / "b.parquet"))
    assert_fitted_on(scaler.merge(fit(write(tmp_path, "c", 200, 200) / "c.parquet")), 400)


@pytest.fixture(params=["delta", "iceberg"])
def table(request, tmp_path):
    """A table of 100 rows, a way to append to it, and a way to compact it."""
    if request.param == "delta":
        rows(0, 100).write_delta(tmp_path)

        def compact():
            DeltaTable(tmp_path).optimize.compact()

        yield tmp_path, lambda more: more.write_delta(tmp_path, mode="append"), compact
        return
    with sqlite_catalog(tmp_path) as catalog:
        made = table_of(catalog, rows(0, 100))

        def compact():
            made.overwrite(made.scan().to_arrow())

        yield made, lambda more: made.append(more.to_arrow()), compact


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("filters", [(None, None), ("id < 100", "id >= 0"), (None, "id >= 50")])
def test_a_merge_across_a_tables_compaction_is_refused(table, filters, is_old):
    source, append, compact = table
    early = fit(source, filters[0])
    append(rows(100, 200))
    compact()
    late = fit(source, filters[1])
    for pair in ((early, late), (late, early)):
        one, other = map(as_the_last_release, pair) if is_old else pair
        with pytest.raises(ss.DataError, match="count twice"):
            one.merge(other)


def test_separate_appends_to_a_table_add_up(table, tmp_path_factory):
    source, append, _ = table
    scaler, saved = as_the_last_release(fit(source)), tmp_path_factory.mktemp("fits") / "saved"
    for start in (100, 200, 300):
        append(rows(start, start + 100))
        fit(source, f"id >= {start}").save(saved)
        assert_fitted_on(ss.load(saved).merge(scaler), start + 100)
        scaler = scaler.merge(ss.load(saved))
    halves = (as_the_last_release(fit(source, where)) for where in ("id < 200", "id >= 200"))
    assert_fitted_on(ss.Scaler.merge(*halves), 400)
