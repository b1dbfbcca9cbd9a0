"""Executors run a job over pieces, and merge the results in a fixed order."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import polars as pl

from streamscale.base.storage import Location
from streamscale.errors import UsageError
from streamscale.runtime.admission import AdmittedJob, MemoryEstimate, MemoryLimit, check_growth
from streamscale.runtime.memory import allowed
from streamscale.runtime.tuning import TUNING, lean_buffers

Result = TypeVar("Result")
Task: TypeAlias = tuple[Any, float]  # What a job is to run, and its share of the progress.


class Job(Protocol[Result]):
    """The work that an executor runs, task by task. A cluster sends it to each worker once."""

    @property
    def name(self) -> str: ...

    @property
    def fan_in(self) -> int: ...

    def run(self, task: Any) -> Result: ...

    def merge(self, results: Sequence[Result]) -> Result:
        """Merge neighbouring results. A list is the job's to empty, so that it can free them."""


class Session(Protocol):
    """One job's futures. `run` may submit each task only when its future is asked for."""

    @property
    def window(self) -> int:
        """The number of futures that may be unfinished, or finished and waiting their turn."""

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Any, float]]: ...

    def merge(self, futures: Sequence[Any]) -> Any: ...

    def wait(self, future: Any) -> None:
        """Raise the task's error, if any, without fetching its result."""


def merge_in_tree(
    items: Iterable[Result], merge: Callable[[Sequence[Result]], Result], fan_in: int
) -> Result | None:
    """Merge neighbours, `fan_in` at a time, holding only a few items of each level."""
    levels: list[list[Result]] = [[]]
    for item in items:
        levels[0].append(item)
        del item
        check_growth([held for level in levels for held in level])
        for height, level in enumerate(levels):
            if len(level) < fan_in:
                break
            if height + 1 == len(levels):
                levels.append([])
            levels[height + 1].append(merge(level[:]))
            level.clear()
    rest: list[Result] = []
    for level in levels:
        rest = level + rest
        level.clear()
        rest = [merge(rest)] if len(rest) > 1 else rest
    return rest[0] if rest else None


class Executor(ABC):
    shares_memory: bool
    memory: int | None  # The budget of each process that does the work, if one was given.

    @abstractmethod
    def _session(self, job: Job[Any], *, is_graph: bool) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def check_visible(self, place: Location) -> None:
        """Refuse a place that exists here but not where the work is done."""

    @abstractmethod
    def check_room(self, estimate: MemoryEstimate) -> None:
        """Refuse a job that the budget is too small for."""

    @abstractmethod
    def admitted(self, job: Job[Result], estimate: MemoryEstimate) -> Job[Result]:
        """Return the same job, with tasks that wait until the budget has room for them."""

    def near(self, footers: int) -> "Executor":
        """Return the executor that reads this many Parquet footers soonest.

        For a few footers, a cluster returns one that runs in this process.
        """
        return self

    def sparing(self) -> "Executor":
        """Return the executor for tasks that carry rows, of which few should wait at a time."""
        return self

    def each(self, job: Job[Result], tasks: Iterable[Task], *, is_graph: bool) -> Iterator[Result]:
        """Yield each task's result, in order."""
        with self._session(job, is_graph=is_graph) as session:
            yield from (future.result() for future, _ in _finished(session, tasks))

    def map_reduce(
        self,
        job: Job[Result],
        tasks: Iterable[Task],
        advance: Callable[[float], None] = lambda _: None,
        *,
        is_graph: bool = False,
    ) -> Result | None:
        """Run each task, and merge the results in the order of the tasks. No tasks give None.

        `advance` is called with each finished task's share of the progress.
        """
        with self._session(job, is_graph=is_graph) as session:
            merges: deque[Any] = deque()

            def finished() -> Iterator[Any]:
                for future, share in _finished(session, tasks):
                    advance(share)
                    yield future
                    del future

            def merge(futures: Sequence[Any]) -> Any:
                merges.append(merged := session.merge(futures))
                while merges and (merges[0].done() or len(merges) >= session.window):
                    session.wait(merges.popleft())
                return merged

            root = merge_in_tree(finished(), merge, job.fan_in)
            if root is None:
                return None
            session.wait(root)
            result: Result = root.result()
            return result

    def map(self, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        """Apply a list-to-list function to slices of the items, and join the results."""
        size = max(1, min(TUNING.items_a_task, len(items) // 16))
        slices = ((items[start : start + size], 0) for start in range(0, len(items), size))
        # Inferring a CSV file's types takes more memory than any other such function.
        parsing = MemoryEstimate(8 * TUNING.csv_block_bytes)
        return self.map_reduce(self.admitted(_Mapping(function), parsing), slices) or []


def _finished(session: Session, tasks: Iterable[Task]) -> Iterator[tuple[Any, float]]:
    """Yield each task's future once it is done, in order, with its share of the progress."""
    running: deque[tuple[Any, float]] = deque()
    for submitted in chain(session.run(tasks), [None]):
        if submitted is not None:
            running.append(submitted)
        while running and (submitted is None or len(running) >= session.window):
            session.wait(running[0][0])
            yield running.popleft()


@dataclass(frozen=True)
class Branches(Generic[Result]):
    """A job whose every task runs and merges several of another's, in the same order of merges."""

    job: Job[Result]

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def fan_in(self) -> int:
        return self.job.fan_in

    def bundle(self, tasks: Sequence[Task]) -> Iterator[Task]:
        for start in range(0, len(tasks), self.fan_in):
            leaves, shares = zip(*tasks[start : start + self.fan_in], strict=True)
            yield leaves, sum(shares)

    def run(self, task: Sequence[Any]) -> Result:
        results = [self.job.run(leaf) for leaf in task]
        return self.merge(results) if len(results) > 1 else results[0]

    def merge(self, results: Sequence[Result]) -> Result:
        return self.job.merge(results)


@dataclass(frozen=True)
class _Mapping:
    function: Callable[[list[Any]], list[Any]]
    name = "read-footers"
    fan_in = 64

    def run(self, task: list[Any]) -> list[Any]:
        return self.function(task)

    def merge(self, results: Sequence[list[Any]]) -> list[Any]:
        return list(chain.from_iterable(results))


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

    def check_room(self, estimate: MemoryEstimate) -> None:
        MemoryLimit.of(self.memory, allowed).check(estimate)

    def admitted(self, job: Job[Result], estimate: MemoryEstimate) -> Job[Result]:
        return AdmittedJob(job, estimate, self.memory, allowed)

    @contextmanager
    def _session(self, job: Job[Any], *, is_graph: bool) -> Iterator["_ThreadSession"]:
        threads = job.threads(self.threads) if isinstance(job, AdmittedJob) else self.threads
        pool = ThreadPoolExecutor(threads, thread_name_prefix=f"streamscale-{job.name}")
        window = threads + 1 + threads // 2
        # To make the tasks, the caller may have to decode what can only be read from its start.
        with lean_buffers(isinstance(job, AdmittedJob) and job.must_be_lean):
            try:
                yield _ThreadSession(job, pool, window)
            finally:
                pool.shutdown(cancel_futures=True)


class _FooterReader(Threads):
    """Reads footers on the calling thread, and on others only once storage makes it wait.

    Parsing a footer holds the GIL, so this saves 20% of a fit of 2,000 tiny files.
    """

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
    window: int

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Future[Any], float]]:
        return ((self.pool.submit(self.job.run, task), share) for task, share in tasks)

    def merge(self, futures: Sequence[Future[Any]]) -> Future[Any]:
        # The pool starts tasks in order, so those waited for here have started: no deadlock.
        # A future holds its result, so each is let go.
        left, places = deque(futures), range(len(futures))
        return self.pool.submit(lambda: self.job.merge([left.popleft().result() for _ in places]))

    def wait(self, future: Future[Any]) -> None:
        result_of(future)


def result_of(future: Future[Result]) -> Result:
    # Polars' own signal handler restarts system calls, so an endless wait would miss Ctrl-C.
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()


@contextmanager
def open_executor(
    scheduler: Any, threads: int | None, memory: int | None = None
) -> Iterator[Executor]:
    if scheduler is None:
        yield Threads(threads, memory)
        return
    if threads is not None:
        raise UsageError(
            "threads is for a run in this process. With a scheduler, the workers decide."
        )
    from streamscale.runtime.cluster import connect

    with connect(scheduler, memory) as cluster:
        yield cluster
