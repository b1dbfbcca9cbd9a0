"""Applies a plan to a source and writes to a sink. See docs/reading-and-writing.md."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from streamscale.backends.plan import Plan
from streamscale.core.errors import warn
from streamscale.core.hashing import digest_of
from streamscale.core.storage import Location
from streamscale.reading import Reading
from streamscale.saved import version1
from streamscale.sinks.base import Sink
from streamscale.sinks.destination import Mode, ParquetFolder
from streamscale.sinks.layout import Layout
from streamscale.sinks.parts import Assignment, Receipt, Writing
from streamscale.sinks.projection import Projection
from streamscale.sources.stream import HeldPiece

__all__ = ["Mode", "Sink", "Written", "write", "write_to"]


@dataclass(frozen=True)
class Written:
    """How many files were written, how many were already done, and the rows in the former."""

    files: int
    skipped: int
    rows: int


def write(
    plan: Plan,
    reading: Reading,
    place: Location,
    *,
    columns: Sequence[str] | None,
    inverse: bool,
    mode: Mode,
    compression: str | None,
) -> Written:
    sink = ParquetFolder(place, mode, compression, reading)
    return write_to(sink, plan, reading, columns=columns, inverse=inverse)


def write_to(
    sink: Sink, plan: Plan, reading: Reading, *, columns: Sequence[str] | None, inverse: bool
) -> Written:
    source, where = reading.source, reading.where
    declared = Projection.of(plan, source, where, columns, inverse=inverse)
    source = source.keeping_codes(declared.untouched)
    layout = Layout(source, declared)
    projection = declared.narrowed(layout.schema.names, source)
    chosen = columns and sorted(declared.schema.names)
    graph, options = declared.forward, (inverse, where and where.identity, chosen, *sink.options)
    token = digest_of((graph.nodes, graph.places, options))
    by_expression = where is not None and not isinstance(where.condition, str)
    older_tokens = partial(
        version1.resume_tokens, graph, options, filters_by_expression=by_expression
    )

    writer, done = sink.begin(layout.schema, layout.parts, token, older_tokens)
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
        receipt = reading.fold(writing, tasks, "Writing", total) or Receipt()
    except BaseException as error:
        sink.abort(error)
        raise
    sink.commit(receipt.records)

    receipt.unseen.tell(receipt.rows)
    for name, doubt in source.doubts.items():
        if name in layout.schema.names:
            warn(f"{doubt} It was written as text.")
    return Written(len(receipt.records), len(done), receipt.rows)


def _spread(assignments: Iterable[Assignment], writing: Writing) -> Iterator[Assignment]:
    """Decode here what can only be read from its start, so that all threads share the encoding."""
    for assignment in assignments:
        if assignment.part_rows is None:
            yield assignment
            continue
        for part, table in writing.split(assignment):
            yield Assignment(HeldPiece(table), (part,))
            del table
