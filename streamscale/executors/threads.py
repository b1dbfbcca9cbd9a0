"""Threads in this process. Decoding, sorting and compressing all release the GIL."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from streamscale.core.buffers import lean_buffers
from streamscale.core.errands import errands_taken_by
from streamscale.core.errors import UsageError
from streamscale.core.memory import allowed
from streamscale.core.storage import Location
from streamscale.executors.base import Executor, Job, Result, Task
from streamscale.executors.rationing import Allowance, Demand, Rationed

_PATIENCE_SECONDS = 0.005
_FOOTERS_A_GLANCE = 16


class Threads(Executor):
    shares_memory = True

    def __init__(self, threads: int | None = None, memory: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise UsageError(f"threads must be a whole number, at least 1, not {threads!r}.")
        self.threads = threads or pl.thread_pool_size()  # Polars heeds a container's CPU quota.
        self.memory = memory

    def near(self, footers: int) -> Executor:
        return _FooterReader(self.threads, self.memory)

    def check_visible(self, place: Location) -> None:
        pass

    def check_room(self, demand: Demand) -> None:
        Allowance.of(self.memory, allowed).check(demand)

    def rationed(self, job: Job[Result], demand: Demand) -> Job[Result]:
        return Rationed(job, demand, self.memory, allowed)

    @contextmanager
    def _session(self, job: Job[Any], *, is_graph: bool) -> Iterator["_ThreadSession"]:
        threads = job.threads(self.threads) if isinstance(job, Rationed) else self.threads
        pool = ThreadPoolExecutor(threads, thread_name_prefix=f"streamscale-{job.name}")
        window = threads + 1 + threads // 2
        runners = ThreadPoolExecutor(window, thread_name_prefix="streamscale-errand")
        # To make the tasks, the caller may have to decode what can only be read from its start.
        with runners, lean_buffers(isinstance(job, Rationed) and job.must_be_lean):
            try:
                yield _ThreadSession(job, pool, runners, window)
            finally:
                pool.shutdown(cancel_futures=True)


class _FooterReader(Threads):
    """Parsing a footer holds the GIL, so threads only slow it down, until storage makes us wait."""

    def map(self, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        results: list[Any] = []
        started, used = time.perf_counter(), time.thread_time()
        while len(results) < len(items):
            done, worked = len(results), time.thread_time() - used
            if time.perf_counter() - started > 1.5 * worked + _PATIENCE_SECONDS:
                return results + super().map(function, items[done:])
            results += function(items[done : done + min(done + 1, _FOOTERS_A_GLANCE)])
        return results


@dataclass(frozen=True)
class _ThreadSession:
    job: Job[Any]
    pool: ThreadPoolExecutor
    runners: ThreadPoolExecutor
    window: int
    _errands: dict[Future[Any], list[Future[None]]] = field(default_factory=dict)

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Future[Any], float]]:
        return ((self._submit(task), share) for task, share in tasks)

    def merge(self, futures: Sequence[Future[Any]]) -> Future[Any]:
        # The pool starts tasks in order, so those waited for here have started: no deadlock.
        return self.pool.submit(lambda: self.job.merge([future.result() for future in futures]))

    def wait(self, future: Future[Any]) -> None:
        result_of(future)
        for errand in self._errands.pop(future, ()):
            result_of(errand)

    def _submit(self, task: Any) -> Future[Any]:
        errands: list[Future[None]] = []

        def run() -> Any:
            with errands_taken_by(lambda errand: errands.append(self.runners.submit(errand))):
                return self.job.run(task)

        self._errands[future := self.pool.submit(run)] = errands
        return future


def result_of(future: Future[Result]) -> Result:
    # Polars' own signal handler restarts system calls, so an endless wait would miss Ctrl-C.
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()
