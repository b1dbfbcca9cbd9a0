"""A cluster that falls apart under a job, or outlives the lake that it read."""

import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from distributed import Client

import streamscale as ss
from streamscale.runtime import cluster
from tests.runtime.test_cluster import pytestmark, slow_filter  # noqa: F401
from tests.support import fit, lake_of, param, put, sample, set_tuning


@pytest.fixture
def fragile(tmp_path):
    """A scheduler and two workers, with no nanny to bring them back."""
    card = tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--scheduler-file", card, "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    roles = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    with ExitStack() as stack:
        processes = []
        for role in roles:
            command = [sys.executable, "-m", "dask", *role, *common]
            processes.append(
                stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            )
            stack.callback(processes[-1].kill)
        with Client(scheduler_file=str(card), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        address = json.loads(card.read_text())["address"]
        with Client(address, timeout=2, set_as_default=False) as client:
            yield SimpleNamespace(client=client, scheduler=processes[0], workers=processes[1:])


@pytest.fixture
def fit_despite(tmp_path, monkeypatch):
    """Fits on a client, and calls `fault` once the first piece is being read."""
    set_tuning(monkeypatch, piece_rows=100)
    lake, started = lake_of(tmp_path / "many", sample(6000), 60), tmp_path / "started"

    def run(client, fault):
        def strike():
            while not started.exists():
                time.sleep(0.01)
            fault()

        started.unlink(missing_ok=True)
        threading.Thread(target=strike, daemon=True).start()
        return fit(lake, ss.Standard("x"), where=slow_filter(started), scheduler=client)

    return run


def test_workers_are_lost_one_by_one(fragile, fit_despite, monkeypatch):
    monkeypatch.setattr(cluster, "_REPLACEMENT_SECONDS", 0.5)
    survived = fit_despite(fragile.client, fragile.workers[0].kill)
    assert survived.params.equals(fit_despite(None, lambda: None).params)
    with pytest.raises(ss.ClusterError, match="lost all its workers"):
        fit_despite(fragile.client, fragile.workers[1].kill)


def test_a_client_is_closed_and_then_the_scheduler_lost(fragile, fit_despite, lake):
    other = Client(fragile.client.scheduler.address, set_as_default=False)
    with pytest.raises(ss.ClusterError):
        fit_despite(other, other.close)
    with pytest.raises(ss.ClusterError, match="client was closed"):
        ss.fit(lake, scheduler=other)
    with pytest.raises(ss.ClusterError):
        fit_despite(fragile.client, fragile.scheduler.kill)


def test_an_s3_lake_changes_between_two_jobs(fragile, bucket, s3_options, tmp_path, monkeypatch):
    def list_there():
        import s3fs

        s3fs.S3FileSystem(**s3_options).ls(f"{url}/lake")

    set_tuning(monkeypatch, few_footers=0)
    (url, fs), list_there.__module__ = bucket, "__main__"
    options = {"scheduler": fragile.client, "storage_options": s3_options}
    for names, values in (("a", [1, 3]), ("ab", [4, 5, 6])):
        for name in names:
            fs.put(str(put(tmp_path / "file", {"x": values})), f"{url}/lake/{name}.parquet")
        scaler = ss.fit(f"{url}/lake", ss.Standard("x"), **options)
        assert param(scaler, "center") == sum(values) / len(values)
        assert scaler.rows == len(names) * len(values)
        fragile.client.run(list_there)
