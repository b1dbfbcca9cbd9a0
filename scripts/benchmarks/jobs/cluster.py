"""Jobs on two dask workers of one thread each."""

import logging
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs import fits, writes
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, Work, job, unchecked
from streamscale.runtime.tuning import TUNING
from streamscale.stats.tdigest import TDigest

_SERVE = """
import sys
from streamscale.runtime.cluster import local_cluster

with local_cluster(2) as client:
    print(client.scheduler.address, flush=True)
    sys.stdin.read()
"""


def _warm_up(file: str, column: str) -> None:
    ss.fit(file, ss.Robust(column), progress=False)


def _cluster(data: Data) -> Any:
    """The scheduler has a process of its own, so that this one's costs are the client's alone."""
    from distributed import Client

    logging.getLogger("distributed").setLevel(logging.ERROR)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-c", _SERVE], text=True, **pipes)
    address = CLEAN_UP.enter_context(server).stdout.readline().strip()
    client = CLEAN_UP.enter_context(Client(address, set_as_default=False))
    # Start-up includes each worker's imports and its first query.
    client.run(_warm_up, str(next(data.root.rglob("*.parquet"))), data.columns[0])
    return client


@job
def standard_workers(data: Data) -> Work:
    return fits.standard(data, _cluster(data))


@job
def robust_workers(data: Data) -> Work:
    return fits.robust(data, _cluster(data))


@job
def write_workers(data: Data) -> Work:
    return writes.write(data, _cluster(data))


def _dask_ml(data: Data, name: str, prepare: Callable[[Any], Any]) -> Work:
    import dask
    import dask.dataframe as dd
    import dask_ml.preprocessing

    client = _cluster(data)
    for run in (client.run, client.run_on_scheduler):
        run(exec, "import dask.dataframe, dask_ml.preprocessing", {})

    def work() -> Any:
        with client.as_current(), dask.config.set(scheduler=client):
            frame = dd.read_parquet(data.files, columns=data.columns).astype(float)
            return getattr(dask_ml.preprocessing, name)().fit(prepare(frame))

    return work


@job
def standard_dask_ml(data: Data) -> Work:
    fit = _dask_ml(data, "StandardScaler", lambda frame: frame)

    def work() -> Any:
        scaler = fit()
        return [scaler.mean_.tolist(), scaler.scale_.tolist()]

    return work


@job
def robust_dask_ml(data: Data) -> Work:
    """It fails on a DataFrame, so it is given an array. A column with gaps gets NaN from it."""
    return unchecked(_dask_ml(data, "RobustScaler", lambda f: f.optimize().to_dask_array(True)))


@job
def scheduling(data: Data) -> Work:
    """Every file is a piece and has next to no rows, which leaves the cost of handing them out."""
    vars(TUNING)["files_a_piece"] = 1
    client, pieces = _cluster(data), len(data.files)

    def spent() -> Any:
        return np.array([time.process_time(), client.run_on_scheduler(time.process_time)])

    def work() -> Any:
        before = spent()
        scaler = ss.fit(data.root, ss.Standard(data.columns), scheduler=client)
        in_client, in_scheduler = (spent() - before) * 1000 / pieces
        FIGURES.update({"client ms a piece": in_client, "scheduler ms a piece": in_scheduler})
        np.testing.assert_equal(scaler.rows, 2 * pieces)

    return work


@job
def merges(data: Data) -> Work:
    """A thousand merges of eight digests each."""
    first, *rest = map(TDigest.of, np.random.default_rng(0).normal(size=(8, 250_000)))
    return unchecked(lambda: [first.merge(*rest).count for _ in range(1000)])
