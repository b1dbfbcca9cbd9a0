"""Runs a job over pieces and merges the results in a fixed order: on threads, or on dask."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamscale.core.errors import UsageError
from streamscale.executors.base import Executor, Job, merge_in_tree
from streamscale.executors.rationing import Bulk, Demand, taking
from streamscale.executors.threads import Threads

__all__ = [
    "Bulk",
    "Demand",
    "Executor",
    "Job",
    "Threads",
    "merge_in_tree",
    "open_executor",
    "taking",
]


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
    from streamscale.executors.cluster import connect

    with connect(scheduler, memory) as cluster:
        yield cluster
