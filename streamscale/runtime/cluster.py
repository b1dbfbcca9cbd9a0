"""The executor for a dask cluster. No other module knows dask's scheduler."""

import asyncio
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from copy import copy
from itertools import count, islice
from typing import Any
from uuid import uuid4
from weakref import WeakSet

import dask
from dask.delayed import delayed
from distributed import Client, KilledWorker, LocalCluster, get_worker
from distributed.comm.core import CommClosedError

from streamscale.base.storage import Location
from streamscale.errors import ClusterError, StreamscaleError, UsageError, first_line, listing, warn
from streamscale.runtime.admission import AdmittedJob, MemoryEstimate, MemoryLimit
from streamscale.runtime.executor import Branches, Executor, Job, Result, Task, Threads
from streamscale.runtime.memory import allowed
from streamscale.runtime.tuning import TUNING
from streamscale.version import __version__

_CONNECT_SECONDS = 5
_REPLACEMENT_SECONDS = 20  # For a new worker to come, once the last is gone.
_UNWATCHED = {  # Sampling for a dashboard, which a cluster of our own does not have.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}
_DROPPED = (CancelledError, asyncio.CancelledError, CommClosedError, ConnectionError, TimeoutError)
_INSTALL = f"Install streamscale {__version__} on the scheduler and on every worker."


@contextmanager
def connect(scheduler: Any, memory: int | None = None) -> Iterator["Cluster"]:
    """Yield a cluster's executor. A client is borrowed, and an address gets a client of its own."""
    if isinstance(scheduler, Client):
        yield Cluster(scheduler, memory)
        return
    if not (isinstance(scheduler, str) or hasattr(scheduler, "scheduler_address")):
        raise UsageError(f"scheduler takes a distributed.Client or an address, not {scheduler!r}.")
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Cannot reach the dask scheduler at {scheduler}: {first_line(error)}. Check the "
            "address, such as tcp://host:8786, and that `dask scheduler` is running there."
        ) from error
    try:
        yield Cluster(client, memory)
    finally:
        client.close()


@contextmanager
def local_cluster(workers: int) -> Iterator[Client]:
    """Start worker processes on loopback, which share this machine's cores."""
    if workers < 1:
        raise UsageError(f"The number of workers must be at least 1, not {workers}.")
    threads = max(1, dask.system.CPU_COUNT // workers)
    # Polars sizes its pool on import, before a worker's own `env` is set. dask applies this
    # setting earlier, by changing our environment, which we put back.
    setting, environment = "distributed.nanny.pre-spawn-environ", dict(os.environ)
    early = {
        **dask.config.get(setting),
        "POLARS_MAX_THREADS": threads,
        # dask's default gives memory back at once, so that every batch faults its pages in anew.
        "MALLOC_TRIM_THRESHOLD_": 1 << 27,
        "MALLOC_MMAP_THRESHOLD_": 1 << 25,
    }
    try:
        with (
            dask.config.set({setting: early, **_UNWATCHED}),
            LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
                scheduler_kwargs={"dashboard": False},
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


class Cluster(Executor):
    shares_memory = False
    is_sparing = False

    def __init__(self, client: Client, memory: int | None = None) -> None:
        self.client, self.memory = client, memory

        def installed() -> str:  # Nested, so that it is sent by value and runs without us.
            try:
                return f"streamscale {__import__('streamscale').__version__}"
            except ImportError:
                return "no streamscale"

        installed.__module__ = "__main__"
        found = self._ask_workers(installed)
        self._has_had_workers = bool(found)
        self._deserted_since: float | None = None
        if not found:
            warn("The cluster has no workers yet, so the job waits for one. Start `dask worker`.")
        for worker, version in found.items():
            if version != f"streamscale {__version__}":
                raise ClusterError(f"The worker {worker} has {version}. {_INSTALL}")

    def check_visible(self, place: Location) -> None:
        blind = [worker for worker, sees in self._ask_workers(_exists, place).items() if not sees]
        if blind:
            raise ClusterError(
                f"{place} exists here, but not for the worker {listing(blind, most=3)}. Use "
                "storage that all of them share, such as a mount or s3://, or run without a "
                "scheduler."
            )

    def check_room(self, estimate: MemoryEstimate) -> None:
        if self.memory is not None or estimate.foreseen.held:
            self._ask_workers(_check_room, self.memory, estimate)

    def admitted(self, job: Job[Result], estimate: MemoryEstimate) -> Job[Result]:
        return AdmittedJob(job, estimate, self.memory, _allowed)

    def check_alive(self) -> None:
        """Refuse a cluster that has lost all its workers, for which dask would wait for ever."""
        if self.client.nthreads():
            self._has_had_workers, self._deserted_since = True, None
        elif self._deserted_since is None:
            self._deserted_since = time.monotonic() if self._has_had_workers else None
        elif time.monotonic() - self._deserted_since > _REPLACEMENT_SECONDS:
            raise ClusterError(
                f"The cluster has lost all its workers, and none came in {_REPLACEMENT_SECONDS} "
                "seconds. See the workers' logs, start `dask worker`, and run the job again."
            )

    def _ask_workers(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Run a function on every worker, and return the answers of those that are still alive."""
        with _explained(self.client):
            answers = self.client.run(function, *arguments, on_error="return")
            for answer in answers.values():
                if isinstance(answer, Exception) and not isinstance(answer, OSError):
                    raise answer
        return {worker: a for worker, a in answers.items() if not isinstance(a, OSError)}

    def near(self, footers: int) -> Executor:
        return Threads().near(footers) if footers <= TUNING.few_footers else self

    def sparing(self) -> Executor:
        sparing = copy(self)
        sparing.is_sparing = True
        return sparing

    def map_reduce(
        self,
        job: Job[Result],
        tasks: Iterable[Task],
        advance: Callable[[float], None] = lambda _: None,
        *,
        is_graph: bool = False,
    ) -> Result | None:
        """Run a job. Each task costs the scheduler milliseconds, so very many go in bundles."""
        listed = list(tasks)
        with _explained(self.client):
            enough = max(TUNING.enough_tasks, _fitting_window(self.client))
        if is_graph or self.is_sparing or len(listed) < enough * job.fan_in:
            return super().map_reduce(job, listed, advance, is_graph=is_graph)
        branches = Branches(job)
        return super().map_reduce(branches, branches.bundle(listed), advance)

    @contextmanager
    def _session(self, job: Job[Any], *, is_graph: bool) -> Iterator["_ClusterSession"]:
        with _explained(self.client):
            session = _ClusterSession(self, job, is_graph=is_graph)
            try:
                yield session
            finally:
                session.release()


class _Parcel:
    """A wrapper that keeps dask from searching our objects for tasks, which is slow."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _ClusterSession:
    def __init__(self, cluster: Cluster, job: Job[Any], *, is_graph: bool) -> None:
        self.client, self._check_alive = cluster.client, cluster.check_alive
        self.name, self.is_graph = f"streamscale-{job.name}", is_graph
        self.futures: WeakSet[Any] = WeakSet()
        self._token, self._numbers = uuid4().hex, count()
        self._merging: list[tuple[Any, Sequence[Any]]] = []
        self._is_sparing = cluster.is_sparing
        self.window = _fitting_window(self.client, is_sparing=self._is_sparing)
        # The job is a task's result rather than scattered data, so that it outlives any worker.
        with _sending_much():
            self.job = self._submit("-plan", _unpack, _Parcel(job))

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Any, float]]:
        self.wait(self.job)
        if self.is_graph:  # Together, so that the partitions share the work that they come from.
            listed = list(tasks)
            graph = [
                delayed(_run)(task, self.job, __version__, dask_key_name=self._key(""))
                for task, _ in listed
            ]
            futures = self.client.compute(graph)[::-1]
            self.futures.update(futures)
            yield from ((futures.pop(), share) for _, share in listed)
            return
        waiting = iter(tasks)
        while some := list(islice(waiting, 1 if self._is_sparing else TUNING.submitted_together)):
            # Workers come and go.
            self.window = _fitting_window(self.client, is_sparing=self._is_sparing)
            parcels, keys = [_Parcel(task) for task, _ in some], [self._key("") for _ in some]
            with _sending_much():
                futures = self.client.map(
                    _run, parcels, key=keys, job=self.job, version=__version__
                )
            self.futures.update(futures)
            yield from ((futures.pop(0), share) for _, share in some)

    def merge(self, futures: Sequence[Any]) -> Any:
        merged = self._submit("-merge", _merge, self.job, *futures, priority=1)
        # The scheduler may hear that inputs were let go before it hears of the task that needs
        # them, so we hold on to them until that is done.
        self._merging = [pair for pair in self._merging if not pair[0].done()] + [(merged, futures)]
        return merged

    def release(self) -> None:
        """Release the futures, so that the scheduler drops their tasks. `cancel` can fail."""
        for future in list(self.futures) if self.client.status == "running" else ():
            future.release()

    def wait(self, future: Any) -> None:
        while future.status != "finished":  # In short waits, between which Ctrl-C is noticed.
            try:
                error = future.exception(timeout=0.5)
            except TimeoutError:
                self._check_alive()
                continue
            if error is not None:
                raise error
            if future.cancelled():
                raise CancelledError("its tasks were cancelled")

    def _key(self, role: str) -> tuple[str, int]:
        return f"{self.name}{role}-{self._token}", next(self._numbers)

    def _submit(self, role: str, function: Any, *arguments: Any, priority: int = 0) -> Any:
        future = self.client.submit(function, *arguments, key=self._key(role), priority=priority)
        self.futures.add(future)
        return future


def _fitting_window(client: Client, *, is_sparing: bool = False) -> int:
    threads = sum(client.nthreads().values())
    return threads + 2 if is_sparing else max(32, 4 * threads)


@contextmanager
def _sending_much() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _unpack(parcel: _Parcel) -> Any:
    return parcel.content


def _run(task: Any, job: Job[Any], version: str) -> Any:
    if version != __version__:  # A worker that joined after the first check.
        raise ClusterError(
            f"A worker has streamscale {__version__}. Install streamscale {version} on it."
        )
    return job.run(task.content if isinstance(task, _Parcel) else task)


def _merge(job: Job[Any], *results: Any) -> Any:
    return job.merge(results)


def _allowed(worker: Any = None) -> int:
    own = (worker or get_worker()).memory_manager.memory_limit
    return min(own, allowed()) if own else allowed()


def _check_room(memory: int | None, estimate: MemoryEstimate, dask_worker: Any) -> None:
    MemoryLimit.of(memory, lambda: _allowed(dask_worker)).check(estimate)


def _exists(place: Location) -> bool:
    place.fs.invalidate_cache()  # A worker outlives a job, and so would fsspec's listings.
    # An object store has no empty folders, and is the same from everywhere.
    is_shared = place.remote is not None and "memory" not in place.remote.protocol
    return is_shared or bool(place.fs.exists(place.path))


@contextmanager
def _explained(client: Client) -> Iterator[None]:
    try:
        yield
    except StreamscaleError:
        raise
    except KilledWorker as error:
        raise ClusterError(
            f"Several workers died on {error.task}. Give each thread 1 GB of memory or more, and "
            "see the workers' logs."
        ) from error
    except (Exception, asyncio.CancelledError) as error:
        if client.status != "running":  # It then fails in whatever way its next step happens to.
            raise ClusterError(
                "The dask client was closed, or has lost its scheduler. Connect a new one, and run "
                "the job again."
            ) from error
        if isinstance(error, _DROPPED) or isinstance(error.__cause__, CommClosedError):
            raise ClusterError(
                f"The cluster dropped the job: {first_line(error)}. Check the scheduler, and run "
                "it again."
            ) from error
        is_unloadable = isinstance(error, RuntimeError) and "deserialization" in str(error)
        if is_unloadable or isinstance(error, ImportError):
            raise ClusterError(
                f"The cluster cannot load the job: {first_line(error)}. {_INSTALL}"
            ) from error
        raise
