"""Applies a plan to a source and writes a Parquet lake. See docs/reading-and-writing.md."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from streamscale.backends.polars import Plan
from streamscale.core.errors import counted, warn
from streamscale.core.storage import Location
from streamscale.reading import Reading
from streamscale.saved.codec import digest_of
from streamscale.sinks.destination import Destination, Mode
from streamscale.sinks.layout import Layout
from streamscale.sinks.pages import Compression
from streamscale.sinks.parts import Assignment, Receipt, Writing
from streamscale.sinks.projection import Projection
from streamscale.sources.stream import HeldPiece

__all__ = ["Mode", "Written", "write"]

_NOTABLE_SHARE = 0.01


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
    source, where, executor = reading.source, reading.where, reading.executor
    packing = Compression.parse(compression)
    declared = Projection.of(plan, source, where, columns, inverse=inverse)
    source = source.keeping_codes(declared.untouched)
    layout = Layout(source, declared)
    projection = declared.narrowed(layout.schema.names, source)
    chosen = columns and sorted(declared.schema.names)
    job = digest_of((declared.tracks, inverse, where and where.identity, chosen, *packing))
    destination = Destination(place, mode, job, source, executor)

    with destination.writing() as folder:
        assignments: Iterable[Assignment] = layout.assignments()
        done, total = destination.finished(layout.parts), source.rows
        if done:
            assignments = [left for whole in assignments if (left := whole.without(done)).parts]
            total = sum(assignment.piece.rows or 0 for assignment in assignments)
        writing = Writing(
            projection, layout.schema, folder, destination.stamp, packing, layout.batch_rows
        )
        if executor.shares_memory:
            assignments = _spread(assignments, writing)
        tasks = ((assignment, assignment.piece.rows or 0) for assignment in assignments)
        receipt = reading.fold(writing, tasks, "Writing", total) or Receipt()

    _warn_of_unknowns(receipt.unknown, receipt.rows)
    for name, doubt in source.doubts.items():
        if name in layout.schema.names:
            warn(f"{doubt} It was written as text.")
    return Written(receipt.files, len(done), receipt.rows)


def _spread(assignments: Iterable[Assignment], writing: Writing) -> Iterator[Assignment]:
    """Decode here what can only be read from its start, so that all threads share the encoding."""
    for assignment in assignments:
        if assignment.part_rows is None:
            yield assignment
            continue
        for part, table in writing.split(assignment):
            yield Assignment(HeldPiece(table), (part,))
            del table


def _warn_of_unknowns(unknown: Counter[str], rows: int) -> None:
    for column, count in unknown.items():
        if count >= _NOTABLE_SHARE * rows > 0:
            warn(
                f"{count / rows:.1%} of the values in {column!r} ({counted(count, 'row')}) are "
                "categories that the fit never saw. Check their spelling and type, or update the "
                "scaler."
            )
