"""Windows and lags through every call that reads data, against DuckDB."""

import gc
import logging
import os
from datetime import date, datetime, timedelta

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.io.stage.sweep import Sweep
from streamscale.past import Past
from tests.support import quietly, set_tuning

STEPS = [
    ss.Window("x", by="key", over=["2d", "all"], stats=["count", "mean", "max"]),
    ss.Lag("x", "word", by="key", n=2),
]
SHORT = ss.Window("x", by="key", over="2d", stats=["count", "mean", "max"])
MEAN = "x_mean_2d_by_key"


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    sizes = {"piece_rows": 170, "batch_rows": 70, "dealt_rows": 130, "streamed_cells": 2000}
    set_tuning(monkeypatch, swept_rows=100, sidecar_page_rows=48, **sizes)


def log(order="time", rows=900, gaps=True):
    """Return ten days of events, with ties, and gaps in every column."""
    random = np.random.default_rng(5)
    hours = np.sort(random.integers(0, 240, rows))
    frame = pl.DataFrame(
        {
            "ts": [datetime(2024, 1, 1) + timedelta(hours=int(hour)) for hour in hours],
            "key": random.choice(list("abcdefg"), rows),
            "x": random.normal(size=rows),
            "word": random.choice(["u", "v", "a rather longer word"], rows),
        }
    )
    if gaps:
        frame = frame.select(x.set(pl.Series(random.random(rows) < 0.03), None) for x in frame)
    frame = frame.with_columns(day=hours // 24)
    mixed = frame.sample(fraction=1, shuffle=True, seed=1)
    ordered = {
        "time": frame,
        "days": mixed.sort("day", maintain_order=True),
        "key": frame.sort("key", maintain_order=True),
        "reverse": frame.reverse(),
        "random": mixed,
    }
    return ordered[order].with_row_index("id").cast({"id": pl.Int64})


def expected(frame):
    def stats(name, start):
        over = (
            f"OVER (PARTITION BY key ORDER BY ts RANGE BETWEEN {start} PRECEDING "
            "AND INTERVAL 1 MICROSECOND PRECEDING)"
        )
        return [f"{s}(x) {over}::DOUBLE AS x_{s}_{name}_by_key" for s in ("count", "mean", "max")]

    lags = [
        f"""(SELECT p.{name} FROM timed p WHERE p.key IS NOT DISTINCT FROM t.key AND p.ts < t.ts
            ORDER BY p.ts DESC, p.id DESC LIMIT 1 OFFSET 1) AS {name}_lag2_by_key"""
        for name in ("x", "word")
    ]
    columns = ", ".join([*stats("2d", "INTERVAL 2 DAY"), *stats("all", "UNBOUNDED"), *lags])
    with duckdb.connect() as database:
        database.register("timed", frame.drop_nulls("ts").to_arrow())
        found = database.sql(f"SELECT id, {columns} FROM timed t").pl()
    return frame.select("id").join(found, "id", "left", maintain_order="left")


def assert_right(found, frame, ids=None):
    wanted = expected(frame)
    wanted = wanted if ids is None else wanted.filter(pl.col("id").is_in(list(ids)))
    assert not [name for name in found.columns if name.startswith("__")]
    names = [name for name in wanted.columns if name in found.columns]
    assert MEAN in names
    assert_frame_equal(found[names], wanted[names], check_dtypes=False, rel_tol=1e-11)


def lake(frame, folder):
    for (day,), part in frame.group_by("day"):
        (folder / f"day={day}").mkdir(parents=True, exist_ok=True)
        part.drop("day").write_parquet(folder / f"day={day}/a.parquet", row_group_size=40)
    return folder


def files(frame, folder):
    folder.mkdir()
    for number, part in enumerate(frame.iter_slices(250)):
        part.write_parquet(folder / f"{number}.parquet", row_group_size=60)
    return folder


def csv(frame, folder):
    frame.write_csv(path := folder.with_suffix(".csv"))
    return path


def delta(frame, folder):
    frame.write_delta(folder)
    return folder


def dask_frame(frame, _):
    import dask.dataframe as dd

    return dd.from_pandas(frame.to_pandas(), npartitions=4)


SOURCES = {
    "files": files,
    "csv": csv,
    "delta": delta,
    "polars": lambda frame, _: frame,
    "lazy": lambda frame, _: frame.lazy(),
    "pandas": lambda frame, _: frame.to_pandas(),
    "arrow": lambda frame, _: frame.to_arrow(),
    "list": lambda frame, _: list(frame.iter_slices(200)),
    "dask": dask_frame,
}


def reader(frame):
    table = frame.to_arrow()
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(110))


def fitted(source, steps=STEPS, **options):
    return ss.fit(source, steps, time="ts", **options)


def written(folder):
    return pl.read_parquet(folder / "**/*.parquet").sort("id")


@pytest.mark.parametrize("order", ["time", "days", "key", "reverse", "random"])
@pytest.mark.parametrize("gaps", [False, True])
def test_any_order_keeps_its_order(tmp_path, order, gaps):
    frame = log(order, gaps=gaps)
    scaler = fitted(source := files(frame, tmp_path / "in"))
    assert_right(found := scaler.transform(source).collect(), frame)
    assert_frame_equal(found, scaler.transform(frame), check_exact=True)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_is_fitted_written_and_fed(tmp_path, kind):
    frame = log("random")
    source = SOURCES[kind](frame, tmp_path / "in")
    learnt = fitted(source, [*STEPS, ss.Standard(MEAN)]).transform(frame)[MEAN]
    means = expected(frame)[MEAN]
    np.testing.assert_allclose(learnt, (means - means.mean()) / means.std(ddof=0), atol=1e-9)

    scaler = fitted(source)
    scaler.write(source, tmp_path / "out")
    assert_right(written(tmp_path / "out"), frame)
    assert_right(pl.concat(scaler.batches(source, 64)), frame)
    shards = [scaler.batches(source, 64, shuffle=True, seed=3, shard=(n, 3)) for n in range(3)]
    assert_right(pl.concat(batch for shard in shards for batch in shard).sort("id"), frame)
    late = frame.filter(pl.col("day") > 6)["id"]
    assert_right(pl.concat(scaler.batches(source, 64, where="day > 6")), frame, late)


def test_transform_gives_the_kind_that_it_took():
    scaler = fitted(frame := log("random"))
    assert_right(pl.from_pandas(scaler.transform(frame.to_pandas()[::1])), frame)
    assert_right(pl.from_arrow(scaler.transform(frame.to_arrow())), frame)
    assert_right(pl.from_arrow(scaler.transform(frame.to_arrow().to_batches()[0])), frame)
    assert_right(pl.concat(scaler.transform(list(frame.iter_slices(100)))), frame)
    assert scaler.transform(frame.clear()).schema == scaler.transform(frame).schema
    assert scaler.transform(frame.clear().lazy()).collect().is_empty()
    with pytest.raises(ss.UsageError, match="write or batches"):
        scaler.transform(dask_frame(frame, None))


def test_later_filters_and_heads_do_not_hide_the_past(tmp_path):
    scaler = fitted(frame := log("reverse"))
    for source in (frame.lazy(), files(frame, tmp_path / "in")):
        lazy = scaler.transform(source)
        assert_right(lazy.head(20).collect(), frame, range(20))
        assert_right(lazy.filter(pl.col("id") % 7 == 0).collect(), frame, range(0, 900, 7))
        assert_frame_equal(lazy.select(MEAN).collect(), expected(frame)[[MEAN]])
        assert lazy.select(pl.len()).collect().item() == 900


def test_a_query_whose_order_changes_keeps_its_rows_and_features_together():
    frame, seeds = log("random").unique(["key", "ts"], maintain_order=True), iter(range(99))
    lazy = frame.lazy().map_batches(lambda x: x.sample(fraction=1, shuffle=True, seed=next(seeds)))
    assert_right(fitted(frame).transform(lazy).collect().sort("id"), frame)


def test_matrices_hold_the_features():
    scaler = fitted(frame := log("random"), SHORT)
    wanted = expected(frame)[scaler.output_columns].to_numpy()
    np.testing.assert_allclose(scaler.to_matrix(frame), wanted)
    np.testing.assert_allclose(np.vstack(list(scaler.batches(frame, 99, format="numpy"))), wanted)


def test_a_stream_is_fitted_and_written_in_any_order(tmp_path):
    frame = log("random")
    scaler = fitted(reader(frame), [*STEPS, ss.MaxAbs(MEAN)])
    assert scaler.transform(frame)[MEAN].abs().max() == 1
    fitted(frame).write(frame.iter_slices(100), tmp_path / "out")
    assert_right(written(tmp_path / "out"), frame)


@pytest.mark.parametrize(
    "run",
    [
        lambda scaler, frame: pl.concat(scaler.transform(frame.iter_slices(77))),
        lambda scaler, frame: pl.from_arrow(scaler.transform(reader(frame)).read_all()),
        lambda scaler, frame: pl.concat(scaler.batches(reader(frame), 50)),
    ],
)
def test_a_stream_that_is_passed_on_must_be_in_order(run):
    scaler = fitted(frame := log())
    assert_right(run(scaler, frame), frame)
    with pytest.raises((ss.DataError, pa.ArrowException), match="not in time order"):
        quietly(run, scaler, log("reverse"))


@pytest.mark.parametrize("steps", [STEPS, [SHORT]])
@pytest.mark.parametrize("is_table", [False, True])
def test_where_does_not_hide_partitions_from_the_past(tmp_path, steps, is_table):
    frame, source = log("days").unique(["key", "ts"], maintain_order=True), tmp_path / "in"
    if is_table:
        frame.write_delta(source, delta_write_options={"partition_by": "day"})
    else:
        lake(frame, source)
    ids = frame.filter(pl.col("day").is_in([5, 7]))["id"]
    fitted(frame, steps).write(source, tmp_path / "out", where="day IN (5, 7)")
    assert_right(written(tmp_path / "out"), frame, ids)
    scaler = fitted(source, [*steps, ss.Standard(MEAN)], where="day IN (5, 7)")
    assert scaler.transform(frame).filter(pl.col("id").is_in(list(ids)))[MEAN].mean() == (
        pytest.approx(0, abs=1e-12)
    )


def test_columns_and_tables(tmp_path):
    scaler, source = fitted(frame := log("days")), lake(log("days"), tmp_path / "in")
    scaler.write(source, tmp_path / "out", columns=["id", "x"])
    assert_right(found := written(tmp_path / "out"), frame)
    assert not {"ts", "key", "word", "word_lag2_by_key"} & {*found.columns}
    scaler.write(source, ss.delta(tmp_path / "table"))
    assert_right(pl.read_delta(tmp_path / "table").sort("id"), frame)


def test_all_passes_share_one_sweep(tmp_path, monkeypatch):
    sweeps, sweep = [], Sweep.sidecar
    monkeypatch.setattr(Sweep, "sidecar", lambda *given: sweeps.append(1) or sweep(*given))
    frame = log()
    scaler = fitted(lake(frame, tmp_path), [SHORT, ss.Robust(MEAN), ss.MinMax(MEAN)], exact=True)
    assert scaler.passes > 1
    assert sweeps == [1]


def test_new_files_see_the_known_ones_as_their_past(tmp_path):
    frame, steps = log(), [*STEPS, ss.Standard(MEAN, "x_count_all_by_key")]
    early = fitted(lake(frame.filter(pl.col("day") < 8), tmp_path), steps)
    lake(frame.filter(pl.col("day") >= 8), tmp_path)
    assert_frame_equal(
        early.update(tmp_path).transform(frame), fitted(frame, steps).transform(frame)
    )
    assert_frame_equal(
        early.drift(tmp_path, new_only=True), early.drift(frame, where="day >= 8"), abs_tol=1e-9
    )


def corrected(frame, day):
    return frame.with_columns(x=pl.col("x") + (pl.col("day") == day))


@pytest.mark.parametrize("is_table", [False, True])
def test_a_resume_redoes_just_what_a_change_reaches(tmp_path, is_table):
    frame, source = log(), tmp_path / "in"
    scaler, out = fitted(lake(frame.filter(pl.col("day") != 6), source), SHORT), tmp_path / "out"

    def resumed(now):
        done = scaler.write(source, ss.delta(out) if is_table else out, mode="resume")
        assert_right(pl.read_delta(out).sort("id") if is_table else written(out), now)
        return done.files

    assert resumed(frame.filter(pl.col("day") != 6)) == 9
    lake(frame.filter(pl.col("day") == 6), source)
    assert resumed(frame) == 3
    assert resumed(frame) == 0
    lake((frame := corrected(frame, 2)).filter(pl.col("day") == 2), source)
    assert resumed(frame) == 3
    (source / "day=4/a.parquet").unlink()
    assert resumed(frame.filter(pl.col("day") != 4)) == 2


def test_the_cache_redoes_just_what_a_change_reaches(tmp_path):
    frame, source, steps = log(), tmp_path / "in", [SHORT, ss.Standard(MEAN)]

    def files_read(now):
        scaler = fitted(source, steps, cache=tmp_path / "cache")
        assert_frame_equal(scaler.transform(now), fitted(now, steps).transform(now))
        return scaler.files_read

    lake(frame, source)
    assert [files_read(frame), files_read(frame)] == [10, 0]
    lake((frame := corrected(frame, 2)).filter(pl.col("day") == 2), source)
    assert files_read(frame) == 3
    (source / "day=4/a.parquet").unlink()
    assert files_read(frame.filter(pl.col("day") != 4)) == 2


@pytest.mark.parametrize("order", ["time", "random"])
def test_only_rows_within_reach_are_held(tmp_path, monkeypatch, order):
    held, advance = [], Past.advancing

    def watched(past, frame, horizon):
        held.append(len(past) + len(frame))
        return advance(past, frame, horizon)

    monkeypatch.setattr(Past, "advancing", watched)
    frame = log(order, rows=3000)
    scaler = fitted(frame, ss.Window("x", by="key", over="3h"))
    scaler.write(files(frame, tmp_path / "in"), tmp_path / "out")
    assert 100 < max(held) < 300


def test_rows_without_times_have_no_features(tmp_path):
    scaler = fitted(frame := log())
    blank = frame.with_columns(ts=pl.lit(None, frame["ts"].dtype))
    found = scaler.transform(files(blank, tmp_path / "in")).collect()
    assert found[MEAN].null_count() == len(found) == 900


def test_the_past_of_a_target_needs_the_target():
    frame = log().with_columns(y=pl.col("id") % 2)
    steps = [ss.Window("y", by="key"), ss.Target("word", target="y")]
    with pytest.raises(ss.DataError, match="'y'"):
        fitted(frame, steps).transform(frame.drop("y"))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It lists the open files.")
def test_temporary_files_are_gone_when_a_job_ends(tmp_path):
    def temporary():
        links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return sum(link.endswith("(deleted)") for link in links)

    frame = log("random")
    source, before = files(frame, tmp_path / "in"), (gc.collect(), temporary())[1]
    gc.disable()
    try:
        scaler = fitted(source, [SHORT, ss.Standard(MEAN)])
        scaler.write(source, tmp_path / "one")
        scaler.write(frame.lazy(), tmp_path / "two")
        list(scaler.batches(source, 100))
        assert temporary() == before
    finally:
        gc.enable()


def test_a_cluster_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.undo()  # The workers have the usual sizes.
    frame, steps = log("random"), [*STEPS, ss.Standard(MEAN), ss.Robust("x_max_all_by_key")]
    options = {"n_workers": 1, "threads_per_worker": 2, "silence_logs": logging.CRITICAL}
    with Client(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as client:
        for kind in ("files", "dask"):
            source, out = SOURCES[kind](frame, tmp_path / kind), tmp_path / f"{kind}-out"
            there = source.persist() if kind == "dask" else source
            here = fitted(source, steps).transform(frame)
            scaler = fitted(there, steps, scheduler=client)
            assert_frame_equal(scaler.transform(frame), here, check_exact=True)
            scaler.write(there, out, scheduler=client)
            assert_frame_equal(written(out), here, check_exact=True, check_dtypes=False)
        for read in (4, 0):
            scaler = fitted(tmp_path / "files", steps, scheduler=client, cache=tmp_path / "cache")
            assert scaler.files_read == read
            assert_frame_equal(scaler.transform(frame), here)


def test_a_partition_key_may_be_the_time(tmp_path):
    frame = log(gaps=False).with_columns(ts=pl.col("ts").dt.date()).drop("day")
    frame.write_parquet(tmp_path / "in", partition_by="ts")
    scaler = fitted(tmp_path / "in")
    scaler.write(tmp_path / "in", tmp_path / "out", where=pl.col("ts") > date(2024, 1, 5))
    late = frame.filter(pl.col("ts") > date(2024, 1, 5))["id"]
    assert_right(written(tmp_path / "out"), frame.cast({"ts": pl.Datetime}), late)


@pytest.mark.parametrize("kind", ["files", "lazy", "pandas"])
@pytest.mark.parametrize("text", [pl.Categorical, pl.Enum(["u", "v", "a rather longer word"])])
def test_other_types_give_the_same_features(tmp_path, kind, text):
    frame = log("random").with_columns(pl.col("x").round())
    typed = frame.cast({"key": pl.Categorical, "word": text, "x": pl.Int16}).with_columns(
        pl.col("ts").dt.cast_time_unit("ns").dt.replace_time_zone("Asia/Kolkata"),
        passing=pl.concat_list("id", "day"),
    )
    source = SOURCES[kind](typed, tmp_path / "in")
    (scaler := fitted(source)).write(source, tmp_path / "out")
    found = scaler.transform(source)
    found = pl.from_pandas(found) if kind == "pandas" else found.collect()
    for rows in (found, written(tmp_path / "out")):
        assert_right(rows.cast({"word_lag2_by_key": pl.String}), frame)
        assert rows["passing"].to_list() == typed["passing"].to_list()


def test_a_budget_changes_no_value_or_else_is_refused(tmp_path):
    scaler, source = fitted(frame := log("random")), files(log("random"), tmp_path / "in")
    with pytest.raises(ss.UsageError, match="too small"):
        scaler.write(source, tmp_path / "out", memory="20MB")
    scaler.write(source, tmp_path / "out", memory="20GB")
    assert_right(written(tmp_path / "out"), frame)


def test_torch_workers_see_the_whole_past(tmp_path):
    torch = pytest.importorskip("torch")
    from streamscale.torch import Dataset

    scaler = fitted(frame := log("random", gaps=False), SHORT)
    dataset = Dataset(scaler, files(frame, tmp_path / "in"), 100, label="id", shuffle=True)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
    found, ids = map(np.concatenate, zip(*loader, strict=True))
    wanted = expected(frame)[scaler.output_columns].to_numpy()
    np.testing.assert_allclose(found[np.argsort(ids)], wanted)
