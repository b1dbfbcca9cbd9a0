"""Refitting from a cache: what is read again, and that the result is that of a cold fit."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.base.hashing import content_hash
from streamscale.saved.cache.entries import CacheFolder
from tests.support import lake_of, param, put, sample, set_tuning

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.Ordinal("city")]


@pytest.fixture
def refit(tmp_path):
    """Fits with the test's cache, and checks the result against a fit with an empty one."""

    def run(source, steps=STEPS, **options):
        scaler = ss.fit(source, steps, cache=tmp_path / "cache", **options)
        cold = ss.fit(source, steps, cache=tmp_path / "cold", threads=1, **options)
        shutil.rmtree(tmp_path / "cold")
        assert content_hash(scaler._fit.graph) == content_hash(cold._fit.graph)
        assert_frame_equal(scaler.params, cold.params, check_exact=True)
        assert_frame_equal(scaler._fit.ledger.files, cold._fit.ledger.files)
        assert_frame_equal(scaler.params, ss.fit(source, steps, **options).params, rel_tol=0.02)
        return scaler

    return run


def counts(scaler):
    return scaler.files_read, scaler.files_reused


@pytest.mark.parametrize(
    "window",
    [
        lambda first: f"day BETWEEN {first} AND {first + 2}",
        lambda first: f"day >= {first} AND n > 1 AND day < {first + 3}",
        lambda first: pl.col("day").is_in(range(first, first + 3)) & (pl.col("n") > 1),
    ],
)
def test_a_window_slides_by_reading_one_file(lake, refit, window):
    assert counts(refit(lake, where=window(0))) == (3, 0)
    scaler = refit(lake, where=window(1))
    assert counts(scaler) == (1, 2)
    rows = pl.read_parquet(lake, hive_partitioning=True).filter(
        window(1) if isinstance(window(1), pl.Expr) else pl.sql_expr(window(1))
    )
    assert param(scaler, "center", "x") == pytest.approx(rows["x"].mean(), rel=1e-12)
    assert param(scaler, "center", "heavy") == rows["heavy"].median()


def test_a_window_of_dates_and_a_list_of_files(tmp_path, refit):
    days = [date(2024, 1, day) for day in (8, 9, 10)]
    files = [put(tmp_path / f"lake/d={day}/a.parquet", sample(seed=day.day)) for day in days]
    assert counts(refit(tmp_path / "lake", where="d <= '2024-01-09'")) == (2, 0)
    assert counts(refit(files[1:])) == (1, 1)
    assert counts(refit(tmp_path / "lake", where="d < '2024-01-10' OR n > 1")) == (1, 2)


def test_another_filter_or_weight_is_read_again(lake, refit):
    for options in ({}, {"where": "n > 1"}, {"where": "n > 2"}, {"weight": "n"}):
        assert [counts(refit(lake, **options)) for _ in range(2)] == [(4, 0), (0, 4)]


def test_corrected_compacted_and_deleted_files(lake, refit):
    refit(lake)
    put(lake / "day=01/part.parquet", sample(500, 7))
    assert counts(refit(lake)) == (1, 3)
    os.utime(lake / "day=02/part.parquet", (1, 1))
    assert counts(refit(lake)) == (1, 3)
    put(lake / "day=00/more.parquet", sample(500, 8))
    assert counts(refit(lake)) == (2, 3)
    shutil.rmtree(lake / "day=03")
    assert counts(refit(lake)) == (0, 4)


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(
    ("first", "then", "reads"),
    [
        ([ss.Standard("x", "heavy")], [ss.MinMax("heavy")], 0),
        ([ss.Auto()], [ss.Standard("x"), ss.Quantile("heavy")], 0),
        ([ss.OneHot("city")], [ss.Ordinal("city", max_categories=2)], 0),
        ([ss.Standard("x")], [ss.Standard("x"), ss.Robust("heavy")], 4),
    ],
)
def test_other_steps_use_the_statistics_that_are_stored(
    first, then, reads, is_cut, tmp_path, refit, monkeypatch
):
    if is_cut:
        set_tuning(monkeypatch, piece_rows=256, piece_cells=2000)
    lake = lake_of(tmp_path / "lake", sample(), 4, row_group_size=100)
    refit(lake, first)
    assert refit(lake, then).files_read == reads
    assert refit(lake, then).files_read == refit(lake, first).files_read == 0


@pytest.mark.parametrize(
    "options",
    [
        {"steps": [ss.Clip("heavy"), ss.Standard("heavy")]},
        {"steps": [ss.Robust("heavy", by="city"), ss.Scale("x", scale="l1")], "exact": True},
    ],
)
def test_a_later_pass_is_reused_only_while_earlier_results_hold(options, tmp_path, refit):
    lake = lake_of(tmp_path / "lake", sample(40_000), 4)
    assert refit(lake, where="day < 3", **options).passes == 2
    assert counts(refit(lake, where="day < 3", **options)) == (0, 3)
    assert counts(refit(lake, where="day > 0", **options)) == (3, 0)


def test_a_fit_that_died_goes_on_from_what_it_finished(tmp_path, refit, monkeypatch):
    set_tuning(monkeypatch, bulk_rows=500, piece_rows=500)
    lake, write = lake_of(tmp_path / "lake", sample(), 2, row_group_size=250), CacheFolder.write

    def dying(folder, entry, contents):
        if len(folder.index()) == 3:
            raise KeyboardInterrupt
        write(folder, entry, contents)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(CacheFolder, "write", dying)
        ss.fit(lake, STEPS[0], cache=tmp_path / "cache", threads=1)
    assert counts(refit(lake, STEPS[0])) == (1, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:-900] + bytes(8) + own[-892:],
        lambda own, other: b"",
        lambda own, other: other,
    ],
)
def test_a_damaged_or_foreign_entry_is_computed_again(damage, lake, refit, tmp_path):
    before = refit(lake)
    one, other, *_ = sorted((tmp_path / "cache").glob("*.entry"))
    one.write_bytes(damage(one.read_bytes(), other.read_bytes()))
    with pytest.warns(ss.StreamscaleWarning, match=f"damaged or from elsewhere: '{one.name}'"):
        after = refit(lake)
    assert counts(after) == (1, 3) and after.params.equals(before.params)
    assert counts(refit(lake)) == (0, 4)


def test_fits_share_a_folder(lake, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda _: ss.fit(lake, STEPS, cache=tmp_path / "c"), range(4)))
    assert all(scaler.params.equals(fits[0].params) for scaler in fits)


def test_csv_options_are_part_of_the_key(tmp_path, refit):
    (path := tmp_path / "a.csv").write_text("x\n1\n2\n-200\n")
    steps = ss.MaxAbs("x")
    assert [counts(refit(path, steps)) for _ in range(2)] == [(1, 0), (0, 1)]
    assert param(refit(ss.csv(path, null_values="-200"), steps), "scale") == 2


def test_a_column_that_is_widened_is_read_again(tmp_path, refit):
    put(tmp_path / "lake/a.parquet", {"x": np.float32([0.1, 0.2])})
    refit(tmp_path / "lake", ss.Ordinal("x"))
    put(tmp_path / "lake/b.parquet", {"x": [0.5]})
    assert refit(tmp_path / "lake", ss.Ordinal("x")).rows == 3


def test_on_s3(bucket, s3_options, lake):
    url, fs = bucket
    fs.put(str(lake), f"{url}/lake", recursive=True)
    options = {"cache": f"{url}/cache", "storage_options": s3_options}
    assert counts(ss.fit(f"{url}/lake", STEPS, **options)) == (4, 0)
    fs.put(str(lake / "day=00/part.parquet"), f"{url}/lake/day=03/part.parquet")
    assert counts(ss.fit(f"{url}/lake", STEPS, **options)) == (1, 3)
    assert ss.prune_cache(f"{url}/cache", storage_options=s3_options) == 0
    assert ss.prune_cache(f"{url}/cache", 0, storage_options=s3_options) == 5


def test_pruning_keeps_what_a_recent_fit_used_and_what_is_not_ours(lake, refit, tmp_path):
    refit(lake)
    (tmp_path / "cache/notes.txt").write_text("mine")
    for file in (tmp_path / "cache").iterdir():
        os.utime(file, (0, time.time() - 10 * 86_400))
    refit(lake, where="day > 0")
    assert ss.prune_cache(tmp_path / "cache", days=11) == 0
    assert ss.prune_cache(tmp_path / "cache") == 1
    assert counts(refit(lake)) == (1, 3) and (tmp_path / "cache/notes.txt").exists()


@pytest.mark.parametrize("folder", ["_cache", "cache"])
def test_a_cache_may_lie_in_the_lake(lake, folder):
    assert [ss.fit(lake, STEPS, cache=lake / folder).files_read for _ in range(2)] == [4, 0]


def test_what_cannot_be_cached_is_said(lake, tmp_path):
    udf = pl.col("n").map_batches(lambda n: n > 1, pl.Boolean, is_elementwise=True)
    with pytest.warns(ss.StreamscaleWarning, match="calls Python"):
        ss.fit(lake, STEPS, where=udf, cache=tmp_path / "c")
    with pytest.warns(ss.StreamscaleWarning, match="neither files nor a table"):
        ss.fit(sample(), STEPS, cache=tmp_path / "c")
    with pytest.raises(ss.UsageError, match="is a file"):
        ss.fit(lake, STEPS, cache=lake / "day=00/part.parquet")


def test_from_the_command_line(cli, lake):
    flags = ["fit", lake, "-o", "s", "--ordinal", "city", "--cache", "c"]
    assert "Read 3 files, and reused 0" in cli(*flags, "--where", "day < 3")[1]
    said = json.loads(cli(*flags, "--where", "day > 0", "--keep-codes", "s", "--json")[1])
    assert (said["files_read"], said["files_reused"]) == (1, 2)
    assert json.loads(cli("prune", "c", "--days", "0", "--json")[1]) == {"removed": 4}
