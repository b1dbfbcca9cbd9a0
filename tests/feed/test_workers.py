"""Reading ahead: it is bounded, it stops with the loop, and its errors reach the loop."""

import os
import tempfile
import threading
import tracemalloc
from itertools import count

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.feed import shuffle
from tests.fitted import FRAME, SCALER
from tests.support import PASS_THROUGH, lake_of, put, set_tuning

either_order = pytest.mark.parametrize("shuffle", [False, True])


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    set_tuning(monkeypatch, dealt_cells=800)


@pytest.fixture
def spills(monkeypatch):
    """The temporary files that shuffles have opened."""
    opened = []

    def opening(**options):
        opened.append(tempfile.TemporaryFile(**options))  # noqa: SIM115
        return opened[-1]

    monkeypatch.setattr(shuffle, "TemporaryFile", opening)
    return opened


def readers():
    return [thread for thread in threading.enumerate() if "streamscale-batches" in thread.name]


@either_order
def test_leaving_the_loop_frees_its_threads_and_files(shuffle, tmp_path, spills):
    lake = lake_of(tmp_path, FRAME, 40)
    for _ in SCALER.batches(lake, 10, shuffle=shuffle, buffer_rows=100):
        assert readers()
        assert any(not file.closed for file in spills) == shuffle
        break
    assert not readers()
    assert all(file.closed for file in spills)


def test_rows_that_fit_the_buffer_never_touch_the_disk(tmp_path, spills):
    lake = lake_of(tmp_path, FRAME, 100)
    batches = SCALER.batches(lake, 10, shuffle=True, buffer_rows=len(FRAME))
    assert sum(map(len, batches)) == len(FRAME)
    assert not spills


def test_reading_runs_ahead_of_the_loop():
    is_ahead = threading.Event()

    def watch(numbers):
        if len(numbers) and numbers[0] >= 1000:
            is_ahead.set()
        return numbers >= 0

    where = pl.col("id").map_batches(watch, pl.Boolean, is_elementwise=True)
    batches = PASS_THROUGH.batches(FRAME[["id"]], 10, where=where, threads=2)
    next(batches)
    assert is_ahead.wait(30)
    batches.close()


@either_order
def test_a_stream_is_read_no_further_than_is_needed(shuffle):
    numbers = count()
    endless = (pl.DataFrame({"id": np.full(100, number)}) for number in numbers)
    next(PASS_THROUGH.batches(endless, 10, shuffle=shuffle, buffer_rows=1000, threads=2))
    assert 10 < next(numbers) < 40


@pytest.mark.parametrize("files", [1, 200])
def test_a_shuffle_holds_far_less_than_the_data(files, tmp_path, monkeypatch):
    set_tuning(monkeypatch, dealt_cells=80_000, piles=8)
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(600_000, 8)))
    lake, scaler = lake_of(tmp_path, frame, files), ss.fit(frame, ss.Standard())
    batches = scaler.batches(lake, 100, shuffle=True, buffer_rows=20_000, format="numpy", threads=2)
    tracemalloc.start()
    try:
        assert sum(map(len, batches)) == len(frame)
        assert tracemalloc.get_traced_memory()[1] < frame.estimated_size() / 3
    finally:
        tracemalloc.stop()


@either_order
def test_a_damaged_file_stops_the_loop(shuffle, lake):
    batches = SCALER.batches(lake, 100, shuffle=shuffle)
    (lake / "day=02" / "part.parquet").write_bytes(b"gone")
    seen = []
    with pytest.raises(ss.SourceError, match="day=02"):
        seen.extend(batches)
    assert len(seen) == (0 if shuffle else 10)
    assert not readers()


def test_a_stream_is_read_on_the_loops_thread_and_its_error_comes_in_turn():
    def frames(owner):
        for number in range(3):
            assert threading.current_thread() is owner
            yield pl.DataFrame({"id": np.full(800, number)})
        raise KeyError("the user's own")

    seen = []
    with pytest.raises(KeyError, match="own"):
        seen.extend(PASS_THROUGH.batches(frames(threading.current_thread()), 800))
    assert len(seen) == 3


def test_a_filter_that_changes_its_mind_cannot_unbalance_shards(tmp_path):
    path, calls = put(tmp_path / "a.parquet", FRAME[:50]), count()

    def fickle(numbers):
        return numbers >= (next(calls) if len(numbers) else 0)

    where = pl.col("id").map_batches(fickle, pl.Boolean, is_elementwise=True)
    with pytest.raises(ss.SourceError, match="same rows each time"):
        list(SCALER.batches(path, 10, where=where, shard=(1, 2)))


def test_a_shuffle_with_nowhere_to_spill_says_what_to_do(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ss.WriteError, match=r"absent.*TMPDIR"):
        list(SCALER.batches(lake, 10, shuffle=True, buffer_rows=100))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="No device acts as a full disk.")
@pytest.mark.parametrize("form", ["polars", "numpy"])
def test_a_full_disk_is_a_write_error(form, lake, monkeypatch):
    monkeypatch.setattr(shuffle, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(ss.WriteError, match=r"No space left.*TMPDIR"):
        list(SCALER.batches(lake, 10, shuffle=True, buffer_rows=100, format=form))


def test_a_shuffle_takes_the_disk_that_its_rows_need(spills, monkeypatch):
    set_tuning(monkeypatch, dealt_cells=2_000_000)
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(500_000, 4)))
    batches = PASS_THROUGH.batches(frame, 10, shuffle=True, buffer_rows=1)
    next(batches)
    assert sum(file.tell() for file in spills) == pytest.approx(frame.estimated_size(), rel=0.01)


def test_the_buffer_counts_text_by_its_real_size(spills):
    frame = pl.DataFrame({"text": [f"{number:0200}" for number in range(1000)]})
    assert sum(map(len, PASS_THROUGH.batches(frame, 10, shuffle=True, buffer_rows=2000))) == 1000
    assert spills
