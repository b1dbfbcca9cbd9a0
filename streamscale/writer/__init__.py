"""Applies a plan to a source and writes a Parquet lake. See docs/reading-and-writing.md."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamscale.backends.polars import Plan
from streamscale.errors import warn
from streamscale.fitting.gather import Reading
from streamscale.progress import tracking
from streamscale.sources import Lake
from streamscale.sources.memory import HeldPiece
from streamscale.storage import Location
from streamscale.store.codec import digest_of
from streamscale.writer.destination import Destination, Mode
from streamscale.writer.encoding import Assignment, Encoding, Receipt, parse_compression
from streamscale.writer.layout import Layout
from streamscale.writer.projection import Projection

NOTABLE_SHARE = 0.01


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
    codec, level = parse_compression(compression)
    projection = Projection.of(plan, source, where, columns, inverse=inverse)
    layout = Layout(source, projection)
    schema = layout.file_schema()
    job = digest_of(
        (
            projection.tracks,
            inverse,
            where and where.identity,
            columns and sorted(projection.schema.names),
            codec,
            level,
        )
    )
    destination = Destination(
        place, mode, job, source.places if isinstance(source, Lake) else [], executor
    )
    if isinstance(source, Lake):
        destination.check_apart_from([file.entry.location for file in source.files])

    with destination.writing() as folder:
        assignments, skipped = layout.assignments(), 0
        total = source.rows
        if isinstance(source, Lake):
            planned = list(assignments)
            done = destination.finished(
                [part for assignment in planned for part in assignment.parts]
            )
            remaining = [left for assignment in planned if (left := assignment.without(done)).parts]
            assignments, skipped, total = (
                iter(remaining),
                len(done),
                sum(a.piece.rows or 0 for a in remaining),
            )
        else:
            destination.finished([])
        encoding = Encoding(
            projection, schema, folder, destination.stamp, codec, level, layout.batch_rows
        )
        if executor.shares_memory:
            assignments = _spread(assignments, encoding)
        with tracking("Writing", total, reading.progress) as advance:
            tasks = ((assignment, assignment.piece.rows or 0) for assignment in assignments)
            receipt = executor.fold(encoding, tasks, advance, is_graph=source.is_graph) or Receipt()

    _warn_of_unknowns(receipt.unknown, receipt.rows)
    for name, doubt in source.doubts.items():
        if name in schema.names:
            warn(f"{doubt} It was written as text.")
    return Written(receipt.files, skipped, receipt.rows)


def _spread(assignments: Iterator[Assignment], encoding: Encoding) -> Iterator[Assignment]:
    """Decode here what can only be read from its start, so that all threads share the encoding."""
    for assignment in assignments:
        if assignment.part_rows is None:
            yield assignment
            continue
        wanted = {part.number: part for part in assignment.parts}
        for number, table in enumerate(encoding.stretches(assignment)):
            if number in wanted:
                yield Assignment(HeldPiece(table), (wanted[number],))
            del table


def _warn_of_unknowns(unknown: Counter[str], rows: int) -> None:
    for column, count in unknown.items():
        if count >= NOTABLE_SHARE * rows > 0:
            warn(
                f"{count / rows:.1%} of the values in {column!r} ({count:,} rows) are categories "
                "that the fit never saw. Check their spelling and type, or update the scaler."
            )


__all__ = ["Mode", "Written", "write"]
