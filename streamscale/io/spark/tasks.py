"""What Spark's executors run. Each function takes the Arrow batches of one partition.

A partition's result goes to one of a few *lanes*, by the partition's number. Each lane is merged in
the order of its partitions, and the driver merges the lanes in theirs. So the driver gets only a
few results, and no bit depends on which task finishes first.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Self, TypeVar

import cloudpickle
import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.errors import ClusterError, StreamscaleError
from streamscale.io.source import HeldPiece, Piece
from streamscale.runtime.executor import Job, merge_in_tree
from streamscale.runtime.tuning import TUNING
from streamscale.version import __version__

Work = TypeVar("Work")

RESULTS = "lane int, partition int, result binary"
_RESULTS = pa.schema({"lane": pa.int32(), "partition": pa.int32(), "result": pa.binary()})
_LANES = 16


@dataclass(frozen=True)
class Parcel(Generic[Work]):
    """Work that is pickled apart, so that an executor checks its version before it opens it."""

    version: str
    pickled: bytes

    @classmethod
    def of(cls, work: Work) -> Self:
        return cls(__version__, cloudpickle.dumps(work))

    def open(self) -> Work:
        if self.version != __version__:
            raise ClusterError(
                f"Spark's executors have streamscale {__version__}, but the driver has "
                f"{self.version}. Install the same version on all."
            )
        work: Work = pickle.loads(self.pickled)
        return work


class Reduction(NamedTuple):
    """A job, the function that makes its task of a piece, and the columns and length of those."""

    job: Job[Any]
    task: Callable[[Piece], Any]
    reads: pa.Schema
    rows: int


class Transformation(NamedTuple):
    """A plan with its inputs, the names of its outputs, and those outputs as Spark takes them."""

    plan: Plan
    reads: pa.Schema
    outputs: Sequence[str]
    gives: pa.Schema


def gather(work: Parcel[Reduction], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the result of a partition, unless it has no rows."""
    from pyspark import TaskContext

    def results(reduction: Reduction) -> Iterator[Any]:
        for table in _joined((as_table(reduction.reads, x) for x in batches), reduction.rows):
            yield reduction.job.run(reduction.task(HeldPiece(table)))

    context = TaskContext.get()
    assert context is not None
    return _merged(work, results, context.partitionId() % _LANES, context.partitionId())


def merge(work: Parcel[Reduction], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the result of each lane."""

    def results(rows: Iterable[dict[str, Any]], _: Reduction) -> Iterator[Any]:
        return (opened(row["result"]) for row in rows)

    rows = (row for batch in batches for row in batch.to_pylist())
    for lane, own in groupby(rows, itemgetter("lane")):
        yield from _merged(work, partial(results, own), lane, lane)


def opened(result: bytes) -> Any:
    """Return a task's result, or raise its error."""
    if isinstance(found := pickle.loads(result), StreamscaleError):
        raise found
    return found


def transform(work: Parcel[Transformation], batches: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """Yield a struct of outputs for each struct of inputs."""
    plan, reads, outputs, gives = work.open()
    for batch in batches:
        made = plan.table(as_table(reads, pa.RecordBatch.from_struct_array(batch))).select(outputs)
        columns = made.rename_columns(gives.names).cast(gives).columns
        yield pa.StructArray.from_arrays([x.combine_chunks() for x in columns], fields=list(gives))


def packed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield each batch as one cell, since Spark hands rows to the driver as Python objects."""
    for batch in batches:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        yield pa.record_batch({"batch": [sink.getvalue().to_pybytes()]})


def unpacked(cell: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(cell).read_next_batch()


def as_table(schema: pa.Schema, batch: pa.RecordBatch) -> pa.Table:
    """Give a batch its columns' own names, and UTC in place of the session's time zone."""
    return pa.Table.from_arrays(batch.columns, schema=schema)


def _joined(tables: Iterable[pa.Table], most_rows: int) -> Iterator[pa.Table]:
    """Join Spark's short batches into pieces. Only now can long text be measured."""
    held: list[pa.Table] = []
    rows = size = 0
    for table in filter(len, tables):
        if held and (rows + len(table) > most_rows or size > 8 * TUNING.piece_cells):
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
        held.append(table)
        rows, size = rows + len(table), size + table.get_total_buffer_size()
    if held:
        yield pa.concat_tables(held)


def _merged(
    work: Parcel[Reduction], results: Callable[[Reduction], Iterable[Any]], lane: int, number: int
) -> Iterator[pa.RecordBatch]:
    """Our own error is a result too, since Spark would retry the task and keep only the text."""
    try:
        reduction = work.open()
        found = merge_in_tree(results(reduction), reduction.job.merge, reduction.job.fan_in)
    except StreamscaleError as error:
        found = error
    if found is not None:
        yield pa.record_batch([[lane], [number], [cloudpickle.dumps(found)]], schema=_RESULTS)
