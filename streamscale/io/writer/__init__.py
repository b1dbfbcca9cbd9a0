"""`write`: transform a source into a folder of Parquet files, or into a Delta or Iceberg table.

`write_to` takes these steps:

1. A `Projection` says which rows and columns are read, and what becomes of them.
2. A `layout.Layout` assigns each piece of the source to its *parts*, which are the output files.
3. A `sink.Sink`, which is a `folder.ParquetFolder` or a `table.TableSink`, begins the write. On a
   resume, `resume.finished_parts` tells it which parts are done already.
4. `Writing` runs each assignment on a thread or a worker, and gives its batches to the sink.
5. The sink commits all the parts together.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from threading import Lock
from typing import Any

import pyarrow as pa

from streamscale.backends.eager import UnknownLog
from streamscale.backends.plan import Plan
from streamscale.base.hashing import content_hash
from streamscale.base.storage import Location, PathLike, StorageOptions
from streamscale.io.parquet.write import Defer
from streamscale.io.projection import Projection, Unseen
from streamscale.io.reading import Reading
from streamscale.io.source import HeldPiece, recut
from streamscale.io.writer.folder import ParquetFolder
from streamscale.io.writer.layout import Assignment, Layout, TableLayout
from streamscale.io.writer.sink import Mode, Part, PartWriter, Sink, Tokens
from streamscale.io.writer.table import TableHandle, TableSink, open_destination
from streamscale.runtime.admission import MemoryEstimate
from streamscale.runtime.executor import result_of

_MOST_SYNCS = 16  # With more files waiting for the disk, the tasks wait too.


@dataclass(frozen=True)
class Written:
    """What `Scaler.write` did.

    Args:
        files: The number of files that it wrote.
        skipped: The number of files that a resume found up to date.
        rows: The number of rows in the files that it wrote.
    """

    files: int
    skipped: int
    rows: int


def write(
    plan: Plan,
    reading: Reading,
    dest: PathLike | TableHandle,
    *,
    columns: Sequence[str] | None,
    inverse: bool,
    mode: Mode,
    compression: str | None,
    storage_options: StorageOptions,
) -> Written:
    """Write to the sink that `dest` names. The arguments are those of `Scaler.write`."""
    if not isinstance(dest, TableHandle):
        folder = ParquetFolder(Location.of(dest, storage_options), mode, compression, reading)
        return write_to(folder, plan, reading, columns=columns, inverse=inverse)
    made = {column.name for column in (plan.inverse if inverse else plan).graph.outputs}
    if columns:  # A folder keeps its keys whatever columns are chosen, and so does a table.
        taken = {*made, *plan.graph.places}
        columns = [*columns, *(key for key in reading.source.partition_keys if key not in taken)]
    table = TableSink(
        open_destination(dest, mode, storage_options), mode, compression, reading, made
    )
    return write_to(table, plan, reading, columns=columns, inverse=inverse, layout_of=TableLayout)


def write_to(
    sink: Sink,
    plan: Plan,
    reading: Reading,
    *,
    columns: Sequence[str] | None,
    inverse: bool,
    layout_of: type[Layout] = Layout,
) -> Written:
    """Write the parts that the sink does not have yet, and commit them."""
    declared, reading = Projection.of(plan, reading, columns, inverse=inverse)
    source = reading.source.keeping_codes(declared.untouched, "copied")
    layout = layout_of(source, declared)
    projection = declared.narrowed(layout.schema.names, source)
    tokens = _tokens(declared, columns, sink, inverse=inverse)
    estimate = MemoryEstimate.of(layout.task_bytes)
    reading.executor.check_room(estimate)

    writer, done = sink.begin(layout.schema, layout.parts, tokens)
    try:
        assignments: Iterable[Assignment] = layout.assignments()
        total = source.rows
        if done:
            assignments = [left for whole in assignments if (left := whole.without(done)).parts]
            total = sum(assignment.piece.rows or 0 for assignment in assignments)
        with _deferred_syncs() as defer:
            writing = Writing(projection, writer, layout.batch_rows)
            if reading.executor.shares_memory:
                writing = replace(writing, defer=defer)
                assignments = _one_part_each(assignments, writing)
            tasks = ((assignment, assignment.piece.rows or 0) for assignment in assignments)
            receipt = reading.map_reduce(writing, tasks, "Writing", total, estimate) or Receipt()
    except BaseException as error:
        sink.abort(error)
        raise
    sink.commit(receipt.records)

    receipt.unseen.tell(receipt.rows)
    source.csv.warn_of_doubts(layout.schema.names)
    return Written(len(receipt.records), len(done), receipt.rows)


@dataclass(frozen=True)
class Receipt:
    """The result of one or more assignments."""

    records: tuple[Any, ...] = ()  # One for each part, from its writer.
    rows: int = 0
    unseen: Unseen = field(default_factory=Unseen)


@dataclass(frozen=True, eq=False)
class Writing:
    """The job that turns assignments into parts, on threads or on workers.

    Running an assignment twice does no harm: each file is replaced whole, by the same rows.
    """

    projection: Projection
    writer: PartWriter
    batch_rows: int
    defer: Defer | None = None
    name = "write"
    fan_in = 8

    def run(self, task: Assignment) -> Receipt:
        if task.part_rows is None:
            return self._write(task.parts[0], self._batches(task))
        receipts = [
            self._write(part, recut([table], self.batch_rows)) for part, table in self.split(task)
        ]
        return self.merge(receipts)

    def merge(self, results: Sequence[Receipt]) -> Receipt:
        unseen = sum((receipt.unseen for receipt in results), Unseen())
        records = tuple(record for receipt in results for record in receipt.records)
        return Receipt(records, sum(receipt.rows for receipt in results), unseen)

    def split(self, task: Assignment) -> Iterator[tuple[Part, pa.Table]]:
        """Yield the rows of each part, for a piece that becomes several."""
        assert task.part_rows is not None
        wanted = {part.number: part for part in task.parts}
        for number, table in enumerate(recut(self._batches(task), task.part_rows)):
            if number in wanted:
                yield wanted[number], table
            del table

    def _batches(self, task: Assignment) -> Iterator[pa.Table]:
        # A part that was joined from two batches would hold each dictionary twice.
        rows = min(self.batch_rows, task.part_rows or self.batch_rows)
        return task.piece.tables(self.projection.reads, rows)

    def _write(self, part: Part, tables: Iterable[pa.Table]) -> Receipt:
        log = UnknownLog()
        lengths: list[int] = []

        def project(table: pa.Table) -> pa.Table:
            lengths.append(len(result := self.projection(table, log)))
            return result

        record = self.writer.write(part, map(project, tables), self.defer)
        return Receipt((record,), sum(lengths), Unseen.of(log, sum(lengths), part.input))


def _tokens(
    projection: Projection, columns: Sequence[str] | None, sink: Sink, *, inverse: bool
) -> Tokens:
    """Hash all that decides the output's values.

    Written files store these hashes and a resume compares them, so their recipe must not change.
    """
    where, forward = projection.where, projection.forward
    chosen = columns and sorted(projection.schema.names)
    options = inverse, where and where.identity, chosen, *sink.options
    token_of = cache(lambda graph: content_hash((graph.nodes, graph.places, options)))
    return Tokens(token_of(forward), token_of(forward if inverse else projection.plan.served))


def _one_part_each(assignments: Iterable[Assignment], writing: Writing) -> Iterator[Assignment]:
    """Turn each assignment of several parts into one assignment for each part.

    Such a piece can be read only from its start, so the calling thread decodes it. All the threads
    then share the work of transforming and encoding its parts.
    """
    for assignment in assignments:
        if assignment.part_rows is None:
            yield assignment
            continue
        for part, table in writing.split(assignment):
            yield Assignment(HeldPiece(table), (part,))
            del table


@contextmanager
def _deferred_syncs() -> Iterator[Defer]:
    """Yield a function that finishes files on other threads. All are finished when the block ends.

    A task that synced its own file would idle for 20% to 28% of its time on the reference lake.
    """
    pending: deque[Future[None]] = deque()
    lock = Lock()

    def defer(finish: Callable[[], None]) -> None:
        with lock:
            pending.append(pool.submit(finish))
            while pending and (pending[0].done() or len(pending) > _MOST_SYNCS):
                pending.popleft().result()

    with ThreadPoolExecutor(_MOST_SYNCS, "streamscale-sync") as pool:
        yield defer
        for future in pending:
            result_of(future)
