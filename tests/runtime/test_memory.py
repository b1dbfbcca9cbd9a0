"""The memory budget. Most tests script what the process seems to hold; the last ones measure it."""

import json
import logging
import sys
import threading
import time

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.feed import shuffle as piles
from streamscale.runtime import admission as rationing
from streamscale.runtime import executor as threads
from streamscale.runtime import memory
from streamscale.runtime.admission import MemoryEstimate, ResultSize
from streamscale.runtime.executor import Threads
from streamscale.runtime.tuning import TUNING, buffers, lean_buffers
from tests.support import contents, fit, lake_of, put, quietly, run_python, sample, set_tuning

MB = 10**6
STEPS = [ss.Standard("x"), ss.Robust("heavy", by="n"), ss.Ordinal("city")]


class Process:
    """Holds 100 MB, and whatever a test adds."""

    def __init__(self):
        self.held, self.freed, self.allowed = 100 * MB, 0, 8000 * MB
        self.lock = threading.Lock()

    def take(self, size):
        with self.lock:
            self.held += size

    def give_back(self):
        self.freed = 0


@pytest.fixture
def process(monkeypatch):
    process = Process()
    monkeypatch.setattr(memory, "resident", lambda: process.held + process.freed)
    monkeypatch.setattr(memory, "mapped", lambda: 0)
    monkeypatch.setattr(memory, "give_back", process.give_back)
    monkeypatch.setattr(threads, "allowed", lambda: process.allowed)
    monkeypatch.setattr(rationing, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(rationing, "_TRIAL_SECONDS", 0)
    return process


class Hungry:
    """Each task takes `size` while it runs, and `kept` for good."""

    name, fan_in, seconds = "hungry", 4, 0.005

    def __init__(self, process, size, kept=0, together=1):
        self.process, self.size, self.kept = process, size, kept
        self.peak, self.meeting = 0, threading.Barrier(together, timeout=20)

    def run(self, task):
        self.process.take(self.size + self.kept)
        self.peak = max(self.peak, self.process.held)
        self.meeting.wait()
        time.sleep(self.seconds)
        self.process.take(-self.size)
        return [task]

    def merge(self, results):
        return [task for result in results for task in result]

    def fold(self, budget, demand, tasks=48):
        executor = Threads(16, budget)
        executor.check_room(demand)
        return executor.map_reduce(executor.admitted(self, demand), ((n, 1) for n in range(tasks)))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("2GB", 2 * 10**9),
        (" 1.5 gb ", 15 * 10**8),
        ("512MiB", 2**29),
        ("4Gi", 2**32),
        ("700M", 700 * MB),
        ("123456", 123_456),
        (2e9, 2 * 10**9),
        (np.int64(5), 5),
    ],
)
def test_sizes(size, expected):
    assert memory.parsed(size) == expected


@pytest.mark.parametrize(
    "size", ["", "GB", "lots", "2 GBs", "-1GB", "0", "50%", "1,5GB", 0, -1, 0.5, True, np.nan, [1]]
)
def test_what_is_no_size_is_refused(lake, size):
    with pytest.raises(ss.UsageError, match="memory takes a size, such as '2GB'"):
        ss.fit(lake, memory=size)


@pytest.mark.parametrize(
    ("own", "limits", "expected"),
    [
        ("0::/", {"memory.max": 3 * MB}, 3 * MB),
        ("0::/a/b", {"a/memory.max": 2 * MB, "a/b/memory.max": "max", "c/memory.max": 1}, 2 * MB),
        ("0::/", {"memory.max": 3 * MB, "memory.high": MB, "memory.low": 5}, MB),
        ("5:cpu:/x\n4:memory:/hidden", {"memory/memory.limit_in_bytes": 4 * MB}, 4 * MB),
    ],
)
def test_a_containers_limit_is_found(monkeypatch, tmp_path, own, limits, expected):
    for name, text in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.allowed() == expected


def test_tasks_wait_for_room_and_keep_their_order(process):
    job = Hungry(process, 100 * MB, together=2)
    assert job.fold(500 * MB, MemoryEstimate(100 * MB)) == list(range(48))
    assert job.peak <= 500 * MB


def test_fewer_tasks_run_as_the_process_fills(process):
    job = Hungry(process, 50 * MB, kept=6 * MB)
    job.fold(500 * MB, MemoryEstimate(56 * MB))
    assert job.peak <= 500 * MB


def test_tasks_that_are_larger_than_foretold_are_found_out(process, monkeypatch):
    monkeypatch.setattr(rationing, "_TRIAL_SECONDS", 20)
    job = Hungry(process, 150 * MB)
    job.seconds = 0.2
    job.fold(500 * MB, MemoryEstimate(10 * MB), tasks=8)
    assert job.peak <= 500 * MB


def test_freed_memory_is_given_back_before_it_is_counted(process):
    process.freed = 900 * MB
    assert Hungry(process, 100 * MB, together=2).fold(500 * MB, MemoryEstimate(100 * MB), 4)


@pytest.mark.parametrize(("budget", "are_lean"), [(500 * MB, False), (250 * MB, True)])
def test_buffers_shrink_only_if_a_task_would_not_fit(process, budget, are_lean):
    job = Hungry(process, 0)
    job.run = lambda _: [buffers() != TUNING]
    assert (
        job.fold(budget, demand := MemoryEstimate(300 * MB, saving=200 * MB), 2) == [are_lean] * 2
    )
    job.run, executor = lambda was_lean: [was_lean], Threads(2, budget)
    made_by_reading = ((buffers() != TUNING, 0) for _ in range(2))
    assert executor.map_reduce(executor.admitted(job, demand), made_by_reading) == [are_lean] * 2


def test_the_default_lets_every_thread_run_even_in_a_full_process(process):
    process.take(6000 * MB)
    assert Hungry(process, 50 * MB, together=16).fold(None, MemoryEstimate(50 * MB))


def test_the_default_follows_a_small_container(process):
    process.allowed = 600 * MB
    job = Hungry(process, 100 * MB)
    job.fold(None, MemoryEstimate(100 * MB))
    assert job.peak <= 500 * MB


def test_the_default_refuses_no_ordinary_job(process, lake, tmp_path):
    process.take(2 * process.allowed)
    assert fit(lake, STEPS).write(lake, tmp_path / "out").rows == 2000


def test_results_that_pile_up_stop_the_job(process):
    job = Hungry(process, 0, kept=50 * MB)
    demand = MemoryEstimate(50 * MB, lambda _: ResultSize(50 * MB, blame=lambda: "It is the pile."))
    with pytest.raises(ss.UsageError, match=r"budget of 500 MB.*It is the pile"):
        job.fold(500 * MB, demand)
    assert job.peak <= 550 * MB


def test_no_task_starts_after_one_whose_result_is_hopeless(process):
    job = Hungry(process, 0, kept=MB)
    demand = MemoryEstimate(200 * MB, lambda _: ResultSize(100 * MB, to_finish=900 * MB))
    with pytest.raises(ss.UsageError, match="do not fit"):
        job.fold(400 * MB, demand)
    assert process.held == 101 * MB


def test_a_budget_too_small_to_start_names_one_that_is_not(process, tmp_path):
    lake = lake_of(tmp_path / "lake", sample(400_000), 1)
    with pytest.raises(ss.UsageError, match=r"too small to start.*holds 100 MB") as refusal:
        ss.fit(lake, STEPS, memory="101MB")
    enough = str(refusal.value).rpartition("at least ")[2].rstrip(".")
    assert fit(lake, STEPS, memory=enough).rows == 400_000


def test_every_call_takes_the_budget(process, lake, tmp_path):
    scaler, other, out = fit(lake, STEPS), sample(seed=1), tmp_path / "out"
    scaler.write(lake, out)
    before = contents(out)
    for call in (
        lambda: scaler.update(other, memory="50MB"),
        lambda: scaler.batches(other, 10, memory="50MB"),
        lambda: scaler.drift(other, memory="50MB"),
        lambda: scaler.write(lake, out, mode="overwrite", memory="50MB"),
        lambda: ss.fit(lake, STEPS, cache=tmp_path / "cache", memory=50 * MB),
    ):
        with pytest.raises(ss.UsageError, match="budget of 50 MB is too small"):
            call()
    assert contents(out) == before


def test_the_command_line(process, cli, lake):
    status, _, errors = cli("fit", lake, "-o", "a.scaler", "--memory", "50MB")
    assert status and "too small to start" in errors
    assert cli("fit", lake, "-o", "a.scaler", "--memory", "1GB", "--threads", "4")[0] == 0


@pytest.mark.parametrize("exact", [False, True])
def test_no_bit_and_no_name_depends_on_the_budget(process, monkeypatch, tmp_path, exact):
    set_tuning(monkeypatch, piece_rows=5000, bulk_rows=5000, file_cells=40_000, held_cells=20_000)
    set_tuning(monkeypatch, long_group_rows=100, open_columns=16)
    set_tuning(monkeypatch, whole_group_cells=40_000, whole_span_cells=40_000)
    lake = lake_of(tmp_path / "lake", sample(60_000), 5, row_group_size=4000)
    found = []
    for budget in (None, "150MB", "120MB"):
        if budget == "120MB":  # Data this small would gain nothing by lean buffers.
            monkeypatch.setattr(rationing, "lean_buffers", lambda _=True: lean_buffers())
        options = {"threads": 16, "memory": budget}
        scaler = fit(lake, STEPS, exact=exact, **options)
        scaler.write(lake, out := tmp_path / f"out {budget}", **options)
        found.append((scaler.params, quietly(scaler.drift, lake, **options), contents(out)))
    for params, drift, files in found[1:]:
        assert_frame_equal(params, found[0][0], check_exact=True)
        assert_frame_equal(drift, found[0][1], check_exact=True)
        assert files == found[0][2] and len(files) > 10


def test_a_tight_budget_spills_a_shuffle_and_keeps_its_order(process, monkeypatch, tmp_path):
    set_tuning(monkeypatch, dealt_cells=20_000)
    lake = lake_of(tmp_path / "lake", sample(60_000), 30)
    scaler, spills, spill = fit(lake, STEPS), [], piles.TemporaryFile
    monkeypatch.setattr(piles, "TemporaryFile", lambda **kw: spills.append(1) or spill(**kw))

    def epoch(budget):
        return pl.concat(scaler.batches(lake, 100, shuffle=True, seed=1, threads=4, memory=budget))

    roomy = epoch(None)
    assert not spills
    assert_frame_equal(epoch("103MB"), roomy, check_exact=True)
    assert spills


def _ids(rows):
    values = np.random.default_rng(0).normal(size=rows)
    return pl.select(key=pl.int_range(rows), x=values).with_columns(
        user=pl.format("user-{}", "key"), store=pl.col("key") % 2000
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (ss.Ordinal("user"), "categories of 'user'.*max_categories"),
        (ss.Standard("x", by="key"), "statistics of 'x' in each group of 'key'.*coarser"),
        (ss.Robust("x", by="store"), "quantiles of 'x' in each group of 'store'.*use Standard"),
    ],
)
def test_statistics_that_cannot_fit_are_named_early(process, monkeypatch, tmp_path, step, message):
    set_tuning(monkeypatch, piece_rows=20_000, bulk_rows=20_000)
    lake = lake_of(tmp_path / "lake", _ids(2_000_000), 100)
    read = []
    counting = pl.col("x").map_batches(
        lambda x: read.append(len(x)) or x.is_not_null(), pl.Boolean, is_elementwise=True
    )
    with pytest.raises(
        ss.UsageError, match=f"do not fit in the memory budget of 110 MB.*{message}"
    ):
        ss.fit(lake, step, where=counting, memory="110MB")
    assert 0 < sum(read) < 1_600_000


def test_a_wide_pca_is_refused_unread(process):
    wide = pl.DataFrame(np.zeros((3, 3000)))
    with pytest.raises(ss.UsageError, match=r"covariances of 3,000 columns.*PCA fewer columns"):
        ss.fit(wide, ss.PCA(wide.columns, n_components=2), memory="300MB")
    process.allowed = 400 * MB
    with pytest.raises(ss.UsageError, match="400 MB that the machine, container or worker allows"):
        ss.fit(wide, ss.PCA(wide.columns, n_components=2))


def test_each_worker_has_the_budget(lake, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "600MB"}
    with (
        LocalCluster(1, threads_per_worker=3, silence_logs=logging.CRITICAL, **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        with pytest.raises(ss.UsageError, match="too small to start"):
            ss.fit(lake, STEPS, scheduler=client, memory="20MB")
        scaler = fit(lake, STEPS, scheduler=client, memory="500MB")
        assert scaler.write(lake, tmp_path / "out", scheduler=client, memory="500MB").rows == 2000
        wide = pl.DataFrame(np.zeros((3, 4000)))
        with pytest.raises(ss.UsageError, match=r"worker allows.*PCA fewer columns"):
            ss.fit(put(tmp_path / "w.parquet", wide), ss.PCA(wide.columns), scheduler=client)
    assert_frame_equal(scaler.params, fit(lake, STEPS).params, check_exact=True)


_MEASURED = """
import json, sys, streamscale as ss
def status(name):
    return int(open("/proc/self/status").read().partition(name + ":")[2].split()[0]) * 1024
budget = status("VmRSS") + 250_000_000
options = {"threads": 16, "memory": budget if sys.argv[2] == "given" else None}
ss.fit(sys.argv[1], ss.Standard("x", "y", by="key"), **options)
print(json.dumps(status("VmHWM") / budget))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_real_peak_stays_within_the_budget(tmp_path):
    random = np.random.default_rng(0)
    frame = pl.DataFrame(random.normal(size=(1_000_000, 2)), ["x", "y"])
    first = put(tmp_path / "0.parquet", frame.with_columns(key=random.integers(0, 50, len(frame))))
    for number in range(1, 16):
        (tmp_path / f"{number}.parquet").hardlink_to(first)
    assert json.loads(run_python(_MEASURED, tmp_path, "given")) < 1.1
    assert json.loads(run_python(_MEASURED, tmp_path, "default")) > 1.1
