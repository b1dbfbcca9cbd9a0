"""Transformed rows as an Arrow IPC stream on standard output."""

import sys
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.core.buffers import lean_buffers
from streamscale.core.memory import allowed
from streamscale.core.sizes import streamed_rows
from streamscale.executors.rationing import Allowance, Demand
from streamscale.reading import Reading
from streamscale.sinks.projection import Projection
from streamscale.sources import Source
from streamscale.sources.footprint import reading_bytes

_WORKING_CELLS = 12  # For each row, in a kernel that looks up a category or a group.


def pipe(plan: Plan, reading: Reading, columns: Sequence[str] | None, *, inverse: bool) -> None:
    """One batch is made at a time, so a budget has nothing to shrink but the reader's buffers."""
    source = reading.source
    projection = Projection.of(plan, source, reading.where, columns, inverse=inverse)
    demand = Demand.of(partial(_held_bytes, projection, source))
    allowance = Allowance.of(reading.executor.memory, allowed)
    allowance.check(demand)
    # Not a `with` block: after a failure, the stream must lack its end marker.
    stream = pa.ipc.new_stream(sys.stdout.buffer, projection.schema)
    with lean_buffers(demand.saving > 0 and demand.task > allowance.room):
        for table in projection.stream(source):
            stream.write_table(table)
    stream.close()


def _held_bytes(projection: Projection, source: Source) -> int:
    """Reading counts twice: what one row group took is not yet free when the next is decoded."""
    cells = projection.cells(source)
    rows = min(streamed_rows(cells), source.rows or sys.maxsize)
    reading = reading_bytes(source, projection.reads, rows)
    return 2 * reading + 8 * rows * (2 * cells + _WORKING_CELLS)
