"""A source opened for work: which of its rows count, and where the work is done."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import polars as pl

from streamscale.base.storage import StorageOptions
from streamscale.errors import UsageError, warn
from streamscale.io.filter import Where
from streamscale.io.opening import is_portable, open_source
from streamscale.io.source import Hints, Source, with_hint
from streamscale.runtime.admission import MemoryEstimate
from streamscale.runtime.executor import Executor, Job, Result, Task, open_executor
from streamscale.runtime.forks import check_threads
from streamscale.runtime.memory import parsed
from streamscale.runtime.progress import tracking

Condition: TypeAlias = pl.Expr | str | None
Size: TypeAlias = str | float | None


@dataclass(frozen=True)
class Reading:
    source: Source
    where: Where | None
    executor: Executor
    progress: bool | None
    weight: str | None = None  # The column that says how much each row counts.

    @property
    def wanted_rows(self) -> str:
        """For a message that there are none."""
        passing = "" if self.where is None else f" that pass the filter {self.where.condition}"
        weighing = "" if self.weight is None else f" with any weight in {self.weight!r}"
        return f"rows{passing}{weighing}"

    def repeated(self) -> Self:
        """For a later pass, which must meet the rows that the first one met."""
        return replace(self, where=self.where and self.where.repeated("a fit of several passes"))

    def sharded(self) -> Self:
        """For one of several shards, which each apply the filter in a process of their own."""
        if self.where is not None and self.where.reads_clock:
            raise UsageError(
                f"The filter {self.where.condition} reads the clock, which each shard would do at "
                "another moment, so rows would be repeated or missed. Give every shard the same "
                f"time instead, as in: {self.where.pinned}"
            )
        return replace(self, where=self.where and self.where.repeated("a shard"))

    def map_reduce(
        self,
        job: Job[Result],
        tasks: Iterable[Task],
        label: str,
        rows: int | None,
        demand: MemoryEstimate,
    ) -> Result | None:
        """Run a job on pieces of the source, beside a bar that counts up to `rows`."""
        job = self.executor.rationed(job, demand)
        with tracking(label, rows, self.progress) as advance:
            return self.executor.map_reduce(job, tasks, advance, is_graph=self.source.is_graph)


@dataclass(frozen=True)
class Access:
    """The arguments that every call which reads data takes."""

    where: Condition = None
    scheduler: Any = None
    threads: int | None = None
    progress: bool | None = None
    storage_options: StorageOptions = None
    memory: Size = None

    @contextmanager
    def open(self, data: Any, hints: Hints, weight: str | None = None) -> Iterator[Reading]:
        check_threads()
        hints = hints if weight is None else with_hint(hints, weight, pl.Float64())
        where, scheduler = None if self.where is None else Where(self.where), self.scheduler
        if scheduler is not None and not is_portable(data):
            warn(
                "Only this process can read the source, so the work runs here. To use the "
                "cluster, pass paths or a dask DataFrame."
            )
            scheduler = None
        if scheduler is not None and where is not None:
            where.serialized()  # Refused now, rather than from deep inside dask.
        options = self.storage_options
        memory = None if self.memory is None else parsed(self.memory)
        with open_executor(scheduler, self.threads, memory) as pool:
            source = open_source(
                data, where=where, hints=hints, storage_options=options, workers=pool
            )
            yield Reading(source, where, pool, self.progress, weight)
