"""Threads that work a little ahead of a consumer, and stop when it does."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import get_ident
from typing import Any, TypeVar

from streamscale.executors.threads import result_of

Item = TypeVar("Item")

_STEP = 2  # Items to a task. With two, a job of one item is seen to end in the same task.


class Ahead:
    """Tasks are short, and only the consumer submits them, so none waits for it or outlives it."""

    def __init__(self, threads: int) -> None:
        self._own: set[int] = set()
        self._window = threads + 1
        self._pool = ThreadPoolExecutor(
            threads, "streamscale-batches", lambda: self._own.add(get_ident())
        )

    def close(self) -> None:
        # The garbage collector may close an abandoned loop from one of these very threads.
        self._pool.shutdown(wait=get_ident() not in self._own, cancel_futures=True)

    def run(self, jobs: Iterable[Iterator[Item]], *, in_order: bool = True) -> Iterator[Item]:
        """The items of each job, one job after another, or else with the jobs taking turns."""
        waiting = _with_failure_last(jobs)
        running: deque[tuple[Iterator[Item], Future[Any]]] = deque()
        try:
            while True:
                for job in islice(waiting, self._window - len(running)):
                    running.append((job, self._pool.submit(_step, job)))
                if not running:
                    return
                job, future = running.popleft()
                items, error = result_of(future)
                if len(items) == _STEP:
                    resumed = job, self._pool.submit(_step, job)
                    running.insert(0 if in_order else len(running), resumed)
                while items:
                    yield items.popleft()
                if error is not None:
                    raise error
        finally:
            running.clear()  # A traceback would keep their files open.


def _step(job: Iterator[Item]) -> tuple[deque[Item], Exception | None]:
    """What came before an error is still handed on."""
    items: deque[Item] = deque()
    try:
        items.extend(islice(job, _STEP))
    except Exception as error:
        return items, error
    return items, None


def _with_failure_last(jobs: Iterable[Iterator[Item]]) -> Iterator[Iterator[Item]]:
    """An error in making the jobs waits for its turn, behind the jobs that were made."""
    try:
        yield from jobs
    except Exception as error:
        yield _raising(error)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
