"""The threads that read ahead of a training loop, and the process that reads for a forked one."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from threading import get_ident
from typing import Any, TypeVar

from polars.exceptions import PolarsError

from streamscale.errors import SourceError, UsageError, first_line
from streamscale.runtime.executor import result_of
from streamscale.runtime.forks import start_fresh

Item = TypeVar("Item")

_STEP = 2  # Items to a task. With two, a job of one item is seen to end in the same task.


class Prefetcher:
    """Threads that advance jobs, which are lazy iterators, a little ahead of their consumer.

    Tasks are short, and only the consumer submits them, so none waits for it or outlives it.
    """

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
        """Yield each job's items, one job after another, or else with the jobs taking turns."""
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
    """Return a job's next items, and the error that came after them, if any."""
    items: deque[Item] = deque()
    try:
        items.extend(islice(job, _STEP))
    except Exception as error:
        return items, error
    return items, None


def _with_failure_last(jobs: Iterable[Iterator[Item]]) -> Iterator[Iterator[Item]]:
    """Yield the jobs. An error in making them becomes a last job, so that it waits its turn."""
    try:
        yield from jobs
    except Exception as error:
        yield _raising(error)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


class Relay:
    """Calls a function in a fresh process, and hands its items on. Make it before the fork."""

    def __init__(self, function: Callable[..., Iterator[Any]]) -> None:
        import cloudpickle

        self._function: bytes | str
        try:
            self._function = cloudpickle.dumps(function)  # Even this may need Polars' threads.
        except (pickle.PicklingError, TypeError, AttributeError, PolarsError) as error:
            self._function = first_line(error)  # It matters only if there is a fork.

    def __call__(self, **arguments: Any) -> Iterator[Any]:
        if isinstance(self._function, str):
            raise UsageError(
                f"The source cannot be sent to another process ({self._function}). Give paths, or "
                "a catalog's name, or use no workers."
            )
        process, ours = start_fresh(serve)
        with ours, process:
            try:
                ours.send((self._function, arguments))
                while (item := ours.recv()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
            except (EOFError, ConnectionError):
                status = process.wait()
                raise SourceError(
                    f"The process that read the batches ended with status {status}."
                ) from None
            finally:
                process.kill()


def serve(descriptor: int) -> None:
    """Send each item and then None, or else the error. Stop quietly if nobody listens."""
    with suppress(BrokenPipeError, KeyboardInterrupt), Connection(descriptor) as parent:
        function, arguments = parent.recv()
        try:
            for item in pickle.loads(function)(**arguments):
                parent.send(item)
        except Exception as error:
            parent.send(error)
        else:
            parent.send(None)
