"""Transformed rows as an Arrow IPC stream on standard output."""

import sys
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from streamscale.backends.eager import UnknownLog
from streamscale.backends.plan import Plan
from streamscale.core.buffers import lean_buffers
from streamscale.core.memory import allowed
from streamscale.core.sizes import streamed_rows
from streamscale.executors.rationing import Allowance, Demand
from streamscale.reading import Reading
from streamscale.sinks.projection import Projection
from streamscale.sinks.unseen import Unseen
from streamscale.sources import Source
from streamscale.sources.footprint import reading_bytes


def pipe(plan: Plan, reading: Reading, columns: Sequence[str] | None, *, inverse: bool) -> None:
    """One batch is made at a time, so a budget has nothing to shrink but the reader's buffers."""
    source = reading.source
    projection = Projection.of(plan, source, reading.where, columns, inverse=inverse)
    rows = streamed_rows(projection.cells(source))
    demand = Demand.of(partial(_held_bytes, projection, source, min(rows, source.rows or rows)))
    allowance = Allowance.of(reading.executor.memory, allowed)
    allowance.check(demand)
    # Not a `with` block: after a failure, the stream must lack its end marker.
    stream = pa.ipc.new_stream(sys.stdout.buffer, projection.schema)
    log, written = UnknownLog(), 0
    with lean_buffers(demand.must_be_lean(allowance.room)):
        for piece in source.pieces(projection.reads, rows):
            for table in map(
                partial(projection, unknown=log), piece.tables(projection.reads, rows)
            ):
                stream.write_table(table)
                written += len(table)
    stream.close()
    Unseen(log).tell(written)
    source.warn_of_doubts(projection.schema.names)


def _held_bytes(projection: Projection, source: Source, rows: int) -> int:
    """Reading counts twice: what one row group took is not yet free when the next is decoded."""
    reading = reading_bytes(source, projection.reads, rows)
    return 2 * reading + projection.working_bytes(source, rows)
