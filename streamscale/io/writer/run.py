"""Applies a plan to a source and writes to a sink. See docs/reading-and-writing.md."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from streamscale.backends.plan import Plan
from streamscale.base.hashing import content_hash
from streamscale.base.storage import Location, PathLike, StorageOptions
from streamscale.io.reading import Reading
from streamscale.io.source import HeldPiece
from streamscale.io.tables.write import TableHandle, TableLayout, TableSink, open_target
from streamscale.io.writer.folder import ParquetFolder
from streamscale.io.writer.layout import Layout
from streamscale.io.writer.parts import Assignment, Receipt, Writing
from streamscale.io.writer.projection import Projection
from streamscale.io.writer.sink import Mode, Sink, Tokens
from streamscale.runtime.admission import MemoryEstimate


@dataclass(frozen=True)
class Written:
    """How many files were written, how many were already done, and the rows in the former."""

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
    if not isinstance(dest, TableHandle):
        folder = ParquetFolder(Location.of(dest, storage_options), mode, compression, reading)
        return write_to(folder, plan, reading, columns=columns, inverse=inverse)
    made = {column.name for column in (plan.inverse if inverse else plan).graph.outputs}
    if columns:  # A folder keeps its keys whatever columns are chosen, and so does a table.
        taken = {*made, *plan.graph.places}
        columns = [*columns, *(key for key in reading.source.partition_keys if key not in taken)]
    table = TableSink(open_target(dest, mode, storage_options), mode, compression, reading, made)
    return write_to(table, plan, reading, columns=columns, inverse=inverse, arrange=TableLayout)


def write_to(
    sink: Sink,
    plan: Plan,
    reading: Reading,
    *,
    columns: Sequence[str] | None,
    inverse: bool,
    arrange: type[Layout] = Layout,
) -> Written:
    source, where = reading.source, reading.where
    declared = Projection.of(plan, source, where, columns, inverse=inverse)
    source = source.keeping_codes(declared.untouched, "copied")
    layout = arrange(source, declared)
    projection = declared.narrowed(layout.schema.names, source)
    chosen = columns and sorted(declared.schema.names)
    options = inverse, where and where.identity, chosen, *sink.options
    graphs = declared.forward, declared.forward if inverse else declared.plan.served
    token_of = cache(lambda graph: content_hash((graph.nodes, graph.places, options)))
    tokens = Tokens(*map(token_of, graphs))

    demand = MemoryEstimate.of(partial(_task_bytes, layout))
    reading.executor.check_room(demand)
    writer, done = sink.begin(layout.schema, layout.parts, tokens)
    try:
        assignments: Iterable[Assignment] = layout.assignments()
        total = source.rows
        if done:
            assignments = [left for whole in assignments if (left := whole.without(done)).parts]
            total = sum(assignment.piece.rows or 0 for assignment in assignments)
        writing = Writing(projection, writer, layout.batch_rows)
        if reading.executor.shares_memory:
            assignments = _spread(assignments, writing)
        tasks = ((assignment, assignment.piece.rows or 0) for assignment in assignments)
        receipt = reading.map_reduce(writing, tasks, "Writing", total, demand) or Receipt()
    except BaseException as error:
        sink.abort(error)
        raise
    sink.commit(receipt.records)

    receipt.unseen.tell(receipt.rows)
    source.csv.warn_of_doubts(layout.schema.names)
    return Written(len(receipt.records), len(done), receipt.rows)


def _task_bytes(layout: Layout) -> int:
    """What is read, and a batch as it is transformed and as it is encoded."""
    source = layout.source
    rows = min(layout.batch_rows, source.rows or layout.batch_rows)
    # A stream's parts wait in memory, and so do those of a row group that is cut into several.
    is_held = not layout.parts or any(part.number for part in layout.parts)
    held = min(layout.held_rows, source.rows or layout.held_rows) * is_held
    working = layout.projection.working_bytes(source, rows) + 16 * layout.cells * held
    return source.reading_bytes(layout.projection.reads, rows) + working


def _spread(assignments: Iterable[Assignment], writing: Writing) -> Iterator[Assignment]:
    """Decode here what can only be read from its start, so that all threads share the encoding."""
    for assignment in assignments:
        if assignment.part_rows is None:
            yield assignment
            continue
        for part, table in writing.split(assignment):
            yield Assignment(HeldPiece(table), (part,))
            del table
