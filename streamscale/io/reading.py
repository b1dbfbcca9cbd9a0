"""Opening whatever the user passes as a source, together with a filter and an executor."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any, Self, TypeAlias

import polars as pl
from polars.io.plugins import register_io_source

from streamscale.base.columns import are_comparable, frame_of, is_blank, unnamed
from streamscale.base.storage import Location, StorageOptions
from streamscale.errors import DataError, UsageError, warn
from streamscale.io.csv import CsvSource
from streamscale.io.delta.read import DeltaSnapshot
from streamscale.io.filter import Where
from streamscale.io.frames import DaskFrame, is_array, open_held
from streamscale.io.lake.lake import Lake
from streamscale.io.lake.listing import ARRAY_FORMATS
from streamscale.io.lake.snapshot import FolderSnapshot, Snapshot
from streamscale.io.source import (
    Hints,
    Source,
    Workers,
    fields_for,
    is_instance,
    is_spark,
    with_hint,
)
from streamscale.io.tables.handles import DeltaHandle, IcebergHandle
from streamscale.io.unnested import unnested
from streamscale.past.start import Start
from streamscale.runtime.admission import MemoryEstimate
from streamscale.runtime.executor import Executor, Job, Result, Task, open_executor
from streamscale.runtime.forks import check_threads
from streamscale.runtime.memory import parsed
from streamscale.runtime.progress import tracking
from streamscale.runtime.tuning import streamed_rows

Condition: TypeAlias = pl.Expr | str | None
Size: TypeAlias = str | float | None


@dataclass(frozen=True)
class Reading:
    """An open source, with the filter and weights that apply and the executor that reads it.

    The last fields are for windows and lags. `whole` opens the source with all its files, whatever
    the filter rules out or an update skips. `start` has the rows that come before it, and `sweeps`
    keeps the features from one pass to the next.
    """

    source: Source
    where: Where | None
    executor: Executor
    progress: bool | None
    weight: str | None = None  # The column that says how much each row counts.
    whole: Callable[[], Source] = field(kw_only=True)
    start: Start | None = None
    sweeps: list[tuple[set[object], range, object]] = field(default_factory=list)

    @property
    def wanted_rows(self) -> str:
        """The words for the selected rows, in the error that there are none."""
        passing = "" if self.where is None else f" that pass the filter {self.where.condition}"
        weighing = "" if self.weight is None else f" with any weight in {self.weight!r}"
        return f"rows{passing}{weighing}"

    def repeated(self) -> Self:
        """Return the reading for a later pass, which must meet the same rows as the first."""
        return replace(self, where=self.where and self.where.repeated("a fit of several passes"))

    def sharded(self) -> Self:
        """Return the reading for one of several shards, which each apply the filter themselves."""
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
        estimate: MemoryEstimate,
    ) -> Result | None:
        """Run a job on pieces of the source, beside a bar that counts up to `rows`."""
        job = self.executor.admitted(job, estimate)
        with tracking(label, rows, self.progress, len(self.source.files) or None) as advance:
            executor = self.executor.sparing() if self.source.carries_rows else self.executor
            return executor.map_reduce(job, tasks, advance, is_graph=self.source.is_graph)


@dataclass(frozen=True)
class Access:
    """The arguments that every call which reads data takes."""

    where: Condition = None
    scheduler: Any = None
    threads: int | None = None
    progress: bool | None = None
    storage_options: StorageOptions = None
    memory: Size = None
    start: Start | None = None

    @contextmanager
    def open(self, data: Any, hints: Hints, weight: str | None = None) -> Iterator[Reading]:
        """Start the executor and open the source. The executor stops when the block ends."""
        check_threads()
        hints = hints if weight is None else with_hint(hints, weight, pl.Float64())
        where, scheduler = None if self.where is None else Where(self.where), self.scheduler
        if scheduler is not None and is_spark(data):
            raise UsageError("Spark runs the work on a Spark DataFrame. Leave out scheduler.")
        if scheduler is not None and not is_portable(data):
            warn(
                "Only this process can read the source, so the work runs here. To use the "
                "cluster, pass paths or a dask DataFrame or array."
            )
            scheduler = None
        if (scheduler is not None or is_spark(data)) and where is not None:
            where.serialized()  # If it cannot be sent, refuse it now and not from inside a task.
        options = self.storage_options
        memory = None if self.memory is None else parsed(self.memory)
        with open_executor(scheduler, self.threads, memory) as pool:
            stored = partial(
                open_source, data, hints=hints, storage_options=options, workers=pool, weight=weight
            )

            def opened(where: Where | None) -> Source:
                return unnested(stored(where=where), fields_for(hints))

            source = opened(where=where)
            has_all = source.table is None and len(source.files) == len(source.file_names)
            whole = cache(lambda: source if where is None or has_all else opened(where=None))
            yield Reading(source, where, pool, self.progress, weight, self.start, whole=whole)


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Arrays, with the axis of their rows. `arrays` makes one."""

    source: Any
    rows: str | int | None = None
    group: str | None = None


def arrays(source: Any, *, rows: str | int | None = None, group: str | None = None) -> ArraySource:
    """Return a source of arrays whose rows lie along another axis than the first.

    That axis becomes axis 0, and the others keep their order.

    Args:
        source: An array, an xarray object, or the paths of `.npy`, Zarr, NetCDF or HDF5 files.
        rows: A dimension's name, or the number of an axis of the largest array.
        group: The one group to read, in a Zarr store or an HDF5 or NetCDF file.

    >>> import numpy as np, streamscale as ss
    >>> ss.scan(ss.arrays(np.zeros((3, 100, 8)), rows=1)).collect().schema
    Schema([('x', Array(Float64, shape=(3, 8)))])
    """
    if isinstance(rows, bool) or not isinstance(rows, str | int | None):
        raise UsageError(f"rows must be a dimension's name or an axis' number, not {rows!r}.")
    if not isinstance(group, str | None):
        raise UsageError(f"group must be the name of a group, not {group!r}.")
    return ArraySource(source, rows, group)


def is_files(data: object) -> bool:
    """Return whether the data is a path, a list of paths, `csv(...)` or a table."""
    if isinstance(data, ArraySource):
        return is_files(data.source)
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike | CsvSource) or _is_table(data)


def is_portable(data: object) -> bool:
    """Return whether other processes could read the data for themselves."""
    data = data.source if isinstance(data, ArraySource) else data
    is_lazy = is_array(data) and getattr(data, "__dask_graph__", lambda: None)() is not None
    return is_files(data) or is_lazy or is_instance(data, "dask.dataframe", "DataFrame")


def open_source(
    data: Any,
    *,
    where: Where | None,
    hints: Hints,
    storage_options: StorageOptions,
    workers: Workers,
    weight: str | None = None,
) -> Source:
    """Open the data. Here `where` only rules out files; whoever reads a piece filters its rows."""
    if is_instance(data, "dask.dataframe", "DataFrame"):
        return DaskFrame(data)
    if is_spark(data):
        from streamscale.io.spark.frame import SparkFrame

        return SparkFrame(data, fields_for(hints))
    is_chosen = isinstance(data, ArraySource)
    data, rows, group = (data.source, data.rows, data.group) if is_chosen else (data, None, None)
    if is_array(data) or (is_chosen and not is_files(data)):
        from streamscale.io.arrays.held import HeldArrays
        from streamscale.io.arrays.layout import Choice

        held = partial(HeldArrays, choice=Choice(rows, group, weight, frozenset(hints)))
        if isinstance(data, list | tuple):
            return open_held(list(map(held, data)), hints)
        return open_held(map(held, data), hints) if isinstance(data, Iterator) else held(data)
    if isinstance(data, list | tuple) and any(map(_is_table, data)):
        raise UsageError("A table is a whole source. Pass it alone, or fit each and then merge.")
    if not is_files(data):
        return open_held(data, hints)
    if _is_table(data):
        table = _snapshot_of(data, storage_options)
        return Lake.open(table, [table.root], where=where, hints=hints, csv=None, workers=workers)
    paths: Any
    paths, options = (data.path, data.options) if isinstance(data, CsvSource) else (data, None)
    listed = paths if isinstance(paths, list | tuple) else [paths]
    places = [Location.of(path, storage_options) for path in listed]
    if not places:
        raise UsageError("The list of paths is empty.")
    snapshot: Snapshot
    if len(places) == 1 and (folder := DeltaHandle(listed[0])).exists(storage_options):
        snapshot = DeltaSnapshot.of(folder, storage_options)
    else:
        snapshot = FolderSnapshot(places, hints, options)
        if snapshot.holds_arrays:
            from streamscale.io.arrays.lake import ArrayLake, Arrays
            from streamscale.io.arrays.layout import Choice

            snapshot.formats = dict.fromkeys(
                ARRAY_FORMATS, Arrays(Choice(rows, group, weight, frozenset(hints)))
            )
            return ArrayLake.open(
                snapshot, places, where=where, hints=hints, csv=None, workers=workers
            )
    if is_chosen:
        raise UsageError(f"ss.arrays takes arrays, but {places[0]} holds a table.")
    return Lake.open(snapshot, places, where=where, hints=hints, csv=options, workers=workers)


def scan(source: Any, *, storage_options: StorageOptions = None) -> pl.LazyFrame:
    """Return any source as a Polars `LazyFrame`, read just as a fit reads it.

    Each column has one type across all files, and partition folders become columns. The files are
    listed now, and their rows are read when the frame is collected.

    Args:
        source: Anything that `fit` takes. A stream can be collected only once.
        storage_options: Options for fsspec, such as credentials.

    >>> import polars as pl, streamscale as ss
    >>> batches = [pl.DataFrame({"x": [1]}), pl.DataFrame({"x": [2.5]})]
    >>> ss.scan(batches).collect()["x"].to_list()
    [1.0, 2.5]
    """
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy()
    with Access(storage_options=storage_options).open(source, {}) as reading:
        return lazy_frame(reading.source)


def lazy_frame(source: Source) -> pl.LazyFrame:
    """Return a lazy frame that reads the source's pieces when it is collected."""
    reads = count()

    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, most: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        if source.one_shot and next(reads):
            raise UsageError("This stream can be read only once. Write it to a file first.")
        names = source.schema.names() if columns is None else columns
        read = names or source.schema.names()[:1]
        rows = streamed_rows(source.row_cells(read))
        for piece in source.pieces(read, rows):
            for whole in piece.frames(read, rows):
                frame = whole if most is None else whole.head(most)
                frame = frame_of(read, (_as_declared(frame[n], source.schema[n]) for n in read))
                yield frame if predicate is None else frame.filter(predicate)
                if most is not None and (most := most - len(frame)) <= 0:
                    return

    return register_io_source(frames, schema=source.schema)


def _as_declared(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast to the schema's type, which a stream or a dask frame gave before all rows were seen."""
    if values.dtype == dtype:
        return values
    if is_blank(values) or values.is_empty():
        return pl.Series(dtype=dtype).clear(len(values))
    if are_comparable(values.dtype, dtype):
        given = unnamed(values)
        cast = given.cast(dtype, strict=False)
        if cast.cast(given.dtype, strict=False).equals(given):
            return cast
    raise DataError(
        f"Column {values.name!r} began as {dtype}, but a later batch holds {values.dtype}. Give "
        "every batch the same types."
    )


def _is_table(data: object) -> bool:
    is_handle = isinstance(data, DeltaHandle | IcebergHandle)
    return is_handle or is_instance(data, "pyiceberg.table", "Table")


def _snapshot_of(table: Any, options: StorageOptions) -> Snapshot:
    if isinstance(table, DeltaHandle):
        return DeltaSnapshot.of(table, options)
    is_handle = isinstance(table, IcebergHandle)
    loaded, snapshot = (table.load(), table.snapshot) if is_handle else (table, None)
    from streamscale.io.iceberg.read import IcebergSnapshot

    return IcebergSnapshot(loaded, snapshot)
