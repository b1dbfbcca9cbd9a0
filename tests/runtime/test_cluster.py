"""Real worker processes, on loopback."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pytest
from distributed import Client, LocalCluster, get_task_stream

import streamscale as ss
from streamscale.runtime import cluster
from tests.support import COMMAND, contents, fit, lake_of, put, quietly, read, sample, set_tuning

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.Robust("id", by="n"), ss.OneHot("city")]

# dask leaves sockets to the garbage collector when its workers are killed.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def big_lake(tmp_path_factory):
    return lake_of(tmp_path_factory.mktemp("lake"), sample(60_000), 40)


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    set_tuning(monkeypatch, piece_rows=1500, bulk_rows=1500)
    set_tuning(monkeypatch, few_footers=10)


def slow_filter(started=None, victim=None):
    """Passes every row, slowly. The first worker to see row `victim` is killed there and then."""

    def check(ids):
        time.sleep(0.02)
        if started:
            Path(started).touch()
        if victim is not None and victim[0] in ids and not os.path.exists(victim[1]):
            Path(victim[1]).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ids >= 0

    check.__module__ = "__main__"
    return pl.col("id").map_batches(check, pl.Boolean, is_elementwise=True)


@pytest.mark.parametrize(("steps", "exact"), [(STEPS, False), (STEPS, True), (None, False)])
def test_the_same_bits_and_the_same_lake(client, big_lake, tmp_path, steps, exact):
    local, remote = (
        fit(big_lake, steps, exact=exact, scheduler=scheduler) for scheduler in (None, client)
    )
    assert remote.params.equals(local.params)
    assert remote.write(big_lake, tmp_path / "remote", scheduler=client) == local.write(
        big_lake, tmp_path / "local"
    )
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_update_drift_lists_and_csv_run_there_too(client, big_lake, tmp_path):
    early = fit(big_lake, STEPS, where="day < 9")
    there, here = (
        quietly(early.update, big_lake, where="true", scheduler=s)
        for s in (client.scheduler.address, None)
    )
    assert there.params.equals(here.params)
    there, here = (quietly(early.drift, big_lake, scheduler=s) for s in (client, None))
    assert there.equals(here)
    sample().write_csv(tmp_path / "a.csv")
    lists = put(tmp_path / "b.parquet", sample().select(v=pl.concat_list("x", "n")))
    for source, step in ((tmp_path / "a.csv", ss.Auto()), (lists, ss.Robust(per_element=True))):
        assert fit(source, step, scheduler=client).params.equals(fit(source, step).params)


def task_names(stream):
    keys = [task["key"] for task in stream.data if isinstance(task["key"], tuple)]
    return Counter(key[0].rpartition("-")[0].removeprefix("streamscale-") for key in keys)


def test_the_plan_is_sent_once_and_all_work_is_done_there(client, big_lake, capsys):
    with get_task_stream(client) as stream:
        fit(big_lake, ss.Standard("x"), scheduler=client, progress=True)
    names = task_names(stream)
    assert (names["fit-plan"], names["fit"]) == (1, 40)
    assert names["fit-merge"] and names["read-footers"]
    assert "60,000 of 60,000 rows" in capsys.readouterr().err


def test_the_client_reads_a_few_footers_but_never_a_csv_file(client, lake, tmp_path):
    sample().write_csv(tmp_path / "a.csv")
    for source, tasks in ((lake, 0), (tmp_path / "a.csv", 1)):
        with get_task_stream(client) as stream:
            fit(source, ss.Standard("x"), scheduler=client)
        assert task_names(stream)["read-footers"] == tasks


def test_a_long_job_goes_in_bundles_with_the_same_bits(client, big_lake, tmp_path, monkeypatch):
    set_tuning(monkeypatch, enough_tasks=0)
    monkeypatch.setattr(cluster, "_fitting_window", lambda client, **_: 4)
    options = {"where": "day < 35", "scheduler": client}
    with get_task_stream(client) as stream:
        scaler = fit(big_lake, STEPS[:2], **options)
        written = scaler.write(big_lake, tmp_path / "out", **options)
    assert (task_names(stream)["fit"], task_names(stream)["write"]) == (5, 5)
    assert scaler.params.equals(fit(big_lake, STEPS[:2], where="day < 35").params)
    assert (written.files, written.rows) == (35, 52_500)


def test_dask_frames_stay_lazy_and_give_the_same_bits(client, tmp_path):
    frame = (
        sample()
        .with_columns(pl.when(pl.col("id") > 3).then("city"))
        .to_pandas()
        .set_index(pd.RangeIndex(5, 2005))
    )
    lazy, steps = (
        dd.from_pandas(frame, npartitions=5),
        [ss.Robust("x"), ss.Ordinal("city"), ss.OneHot("n")],
    )
    scaler = ss.fit(lazy, steps, scheduler=client)
    assert scaler.params.equals(ss.fit(lazy, steps).params) and scaler.params.equals(
        ss.fit(frame, steps).params
    )
    result = scaler.transform(lazy)
    assert isinstance(result, dd.DataFrame)
    computed = result.compute(scheduler=client)
    pd.testing.assert_frame_equal(computed, scaler.transform(frame), check_dtype=False)
    assert computed.dtypes.equals(result.dtypes) and result.get_partition(3).compute(
        scheduler="sync"
    ).dtypes.equals(result.dtypes)
    assert scaler.write(lazy, tmp_path / "out", scheduler=client).files == 5
    assert pl.read_parquet(tmp_path / "out").equals(scaler.transform(pl.from_pandas(frame)))


def test_a_source_in_this_process_runs_here_and_says_so(client):
    with pytest.warns(ss.StreamscaleWarning, match="the work runs here"):
        assert ss.fit(sample(), ss.Standard("x"), scheduler=client).rows == 2000


def test_a_bad_file_gives_the_same_message(client, lake):
    path = lake / "day=02/part.parquet"
    for damaged in (b"PAR1" + bytes(6000) + path.read_bytes()[6004:], b"PAR1"):
        path.write_bytes(damaged)
        messages = set()
        for scheduler in (None, client):
            with pytest.raises(ss.SourceError) as caught:
                ss.fit(lake, ss.Standard(), scheduler=scheduler)
            messages.add(str(caught.value))
        assert len(messages) == 1


def test_a_place_that_workers_cannot_see(client, lake, tmp_path):
    scaler, hidden = ss.fit(lake, ss.Standard("x")), f"memory://{tmp_path.name}"
    scaler.write(lake, hidden)
    with pytest.raises(ss.ClusterError, match=r"exists here, but not for the worker.*share"):
        ss.fit(hidden, scheduler=client)
    with pytest.raises(ss.ClusterError, match="not for the worker"):
        scaler.write(lake, f"{hidden}-out", scheduler=client)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.modules['streamscale'].__version__ = '0.0.1'", "has streamscale 0.0.1"),
        ("sys.modules['streamscale'] = None", "has no streamscale"),
    ],
)
def test_a_worker_with_another_version_or_none(client, lake, change, message):
    def execute(code):
        client.run(exec, f"import sys; {code}", {}, workers=list(client.nthreads())[:1])

    execute(f"import streamscale; sys.kept = streamscale, streamscale.__version__; {change}")
    try:
        with pytest.raises(ss.ClusterError, match=f"{message}.*Install streamscale"):
            ss.fit(lake, scheduler=client)
    finally:
        execute("sys.modules['streamscale'] = sys.kept[0]; sys.kept[0].__version__ = sys.kept[1]")


def test_a_filter_that_cannot_be_pickled_works_only_here(client, lake, tmp_path):
    def is_early(ids, lock=threading.Lock()):  # noqa: B008
        return ids < 700

    where = pl.col("id").map_batches(is_early, pl.Boolean, is_elementwise=True)
    scaler = ss.fit(lake, ss.Standard("x"), where=where)
    assert scaler.rows == scaler.write(lake, tmp_path / "out", where=where).rows == 700
    with pytest.raises(ss.UsageError, match="cannot be pickled"):
        ss.fit(lake, where=where, scheduler=client)


def test_an_unreachable_scheduler(lake, monkeypatch):
    monkeypatch.setattr("streamscale.runtime.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ss.ClusterError, match=r"Cannot reach.*dask scheduler"):
            ss.fit(lake, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


def test_ctrl_c_cancels_the_tasks(client, big_lake, tmp_path):
    def interrupt():
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        ss.fit(big_lake, STEPS, where=slow_filter(tmp_path / "started"), scheduler=client)
    signal.signal(signal.SIGUSR1, previous)
    for _ in range(100):
        if not (left := client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))):
            break
        time.sleep(0.05)
    assert left == []


def test_a_worker_killed_in_a_fit_and_replaced_late(client, big_lake, tmp_path):
    survived = fit(
        big_lake, STEPS, where=slow_filter(victim=(30_000, tmp_path / "killed")), scheduler=client
    )
    assert (tmp_path / "killed").exists()
    assert survived.params.equals(fit(big_lake, STEPS, where=slow_filter()).params)
    client.wait_for_workers(2)


def test_a_worker_killed_in_a_write(client, big_lake, tmp_path):
    scaler, out = fit(big_lake, STEPS), tmp_path / "out"
    written = scaler.write(
        big_lake, out, where=slow_filter(victim=(30_000, tmp_path / "killed")), scheduler=client
    )
    assert (tmp_path / "killed").exists()
    assert (written.files, written.rows, len(contents(out))) == (40, 60_000, 41)
    assert pl.read_parquet(out).equals(scaler.transform(big_lake).collect())
    client.wait_for_workers(2)


def test_the_workers_flag_starts_sizes_and_cleans_up(big_lake, tmp_path):
    code = """
import multiprocessing, os
from streamscale.runtime.cluster import local_cluster
if __name__ == "__main__":
    import dask.system, polars
    before = dict(os.environ)
    with local_cluster(2) as client:
        pools = client.run(polars.thread_pool_size)
        assert set(pools.values()) == {max(1, dask.system.CPU_COUNT // 2)}
        assert all("//127.0.0.1:" in address for address in [*pools, client.scheduler.address])
    assert dict(os.environ) == before and not multiprocessing.active_children()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    result = subprocess.run(
        [*COMMAND, "scale", big_lake, "-o", tmp_path / "out", "--standard", "n", "--workers", "2"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert ("Wrote 60,000 rows" in result.stdout, result.stderr) == (True, "")


def test_dask_commands_with_s3(lake, bucket, s3_options, tmp_path):
    url, fs = bucket
    fs.put(str(lake), f"{url}/lake", recursive=True)
    card = tmp_path / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        card,
        "--dashboard-address",
        "127.0.0.1:0",
        "--no-dashboard",
    ]
    with ExitStack() as stack:
        for role in (
            ["scheduler", "--port", "0"],
            *[["worker", "--nthreads", "1", "--no-nanny"]] * 2,
        ):
            process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "dask", *role, *common], stderr=subprocess.DEVNULL
                )
            )
            stack.callback(process.kill)
        with Client(scheduler_file=str(card), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        options = {
            "scheduler": json.loads(card.read_text())["address"],
            "storage_options": s3_options,
        }
        scaler = fit(f"{url}/lake", STEPS, **options)
        scaler.write(f"{url}/lake", f"{url}/out", **options)
    assert scaler.params.equals(fit(lake, STEPS).params)
    assert read(f"{url}/out", storage_options=s3_options).equals(scaler.transform(lake).collect())
