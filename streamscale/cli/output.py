"""Where a command puts its result, and the refusals that come before any work."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import pyarrow as pa
from cyclopts import Parameter

import streamscale as ss
from streamscale.backends.eager import UnknownLog
from streamscale.backends.plan import Plan
from streamscale.base.storage import Location
from streamscale.cli.display import Reply
from streamscale.cli.flags import PIPE, FlagError, Names, RunFlags, places_of, split, table_or_path
from streamscale.errors import counted
from streamscale.io.parquet.write import Compression
from streamscale.io.projection import Projection, Unseen
from streamscale.io.reading import Access, Reading
from streamscale.io.source import Source
from streamscale.io.tables.handles import DeltaHandle
from streamscale.io.writer.sink import Mode, check_destination, check_disjoint, names_arrays
from streamscale.io.writer.table import TableHandle, open_destination
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit
from streamscale.runtime.memory import allowed
from streamscale.runtime.tuning import lean_buffers, streamed_rows
from streamscale.saved.files import Kind, check_replaceable


def pipe(plan: Plan, reading: Reading, columns: Sequence[str] | None, *, inverse: bool) -> None:
    """Write the transformed rows to standard output as an Arrow IPC stream, a batch at a time."""
    projection, reading = Projection.of(plan, reading, columns, inverse=inverse, is_live=True)
    source = reading.source
    rows = streamed_rows(projection.cells(source))
    estimate = MemoryEstimate.of(
        partial(_held_bytes, projection, source, min(rows, source.rows or rows))
    )
    limit = MemoryLimit.of(reading.executor.memory, allowed)
    limit.check(estimate)
    # Not a `with` block: after a failure, the stream must lack its end marker.
    stream = pa.ipc.new_stream(sys.stdout.buffer, projection.schema)
    log, written = UnknownLog(), 0
    with lean_buffers(estimate.must_be_lean(limit.room)):
        for piece in source.pieces(projection.reads, rows):
            for table in map(
                partial(projection, unknown=log), piece.tables(projection.reads, rows)
            ):
                stream.write_table(table)
                written += len(table)
    stream.close()
    Unseen(log).tell(written)
    source.csv.warn_of_doubts(projection.schema.names)


def _held_bytes(projection: Projection, source: Source, rows: int) -> int:
    """Estimate a pipe's memory. One row group is still held while the next is decoded."""
    reading = source.reading_bytes(projection.reads, rows)
    return 2 * reading + projection.working_bytes(source, rows)


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class WriteFlags:
    output: Annotated[str, Parameter(alias="-o", metavar="DEST")]
    """A folder, NAME.zarr, NAME.npy, delta:PATH or iceberg:NAME; '-' is an Arrow IPC stream."""
    columns: Names = None
    """Keep only these input columns."""
    training: Annotated[bool | None, Parameter(negative="--no-training")] = None
    """Encode each row by the targets of the other folds. The default if the data has the target."""
    overwrite: bool = False
    """Replace an earlier output, once the new one is complete."""
    resume: bool = False
    """Write only what is missing or out of date."""
    compression: str = "zstd"
    """zstd (the default), snappy, gzip, lz4, brotli or uncompressed; a level follows a colon."""

    @property
    def mode(self) -> Mode:
        if self.overwrite and self.resume:
            raise FlagError("Give only one of --overwrite and --resume.")
        return "overwrite" if self.overwrite else "resume" if self.resume else "error"

    def checked(self, sources: tuple[str, ...], run: RunFlags) -> TableHandle | str:
        """Return the destination, or refuse it now rather than after a long fit."""
        try:
            Compression.parse(self.compression)
        except ss.UsageError as error:
            raise FlagError(str(error)) from error
        dest = table_or_path(self.output, run.catalog)
        places = places_of(source for source in sources if source != PIPE)
        if isinstance(dest, DeltaHandle):
            check_disjoint(dest.location(None), places)
        if not isinstance(dest, str):
            open_destination(dest, self.mode, None)
        elif names_arrays(dest):
            from streamscale.io.arrays.stores import store_at

            store_at(Location.of(dest), self.mode, self.compression).check(places)
        elif dest != PIPE:
            check_destination(Location.of(dest), self.mode, places)
        elif run.json:
            raise FlagError("'-o -' and --json both need standard output. Give only one.")
        elif sys.stdout.isatty():
            raise FlagError("'-o -' writes an Arrow IPC stream. Pipe it or redirect it.")
        return dest


def check_apart(output: str, inputs: Sequence[str]) -> None:
    place = Location.of(output)
    if any(map(place.holds, places_of(path for path in inputs if path != PIPE))):
        raise ss.WriteError(f"Writing {place} would replace an input. Choose another name.")


def check_saving(output: str, sources: tuple[str, ...], kind: Kind = "scaler") -> None:
    """Refuse a path for a saved file now, rather than after a long fit."""
    if output == PIPE:
        raise FlagError(f"A {kind} is saved to a file, not to '-'.")
    check_apart(output, sources)
    check_replaceable(Location.of(output), kind)


def write_scaled(
    scaler: ss.Scaler,
    source: Any,
    dest: TableHandle | str,
    to: WriteFlags,
    where: str | None,
    running: dict[str, Any],
    reply: Reply,
    *,
    inverse: bool,
    history: ss.History | None = None,
) -> None:
    columns = split(to.columns) or None
    if dest == PIPE:
        start = scaler._start(history)
        access = Access(
            where, threads=running.get("threads"), memory=running["memory"], start=start
        )
        hints = scaler._fit.inverse_hints if inverse else scaler._fit.hints
        with access.open(source, hints) as reading:
            plan = scaler._plan_for(reading.source.schema, to.training)
            pipe(plan, reading, columns, inverse=inverse)
        return
    written = scaler.write(
        source,
        dest,
        where=where,
        columns=columns,
        inverse=inverse,
        training=to.training,
        history=history,
        mode=to.mode,
        compression=to.compression,
        **running,
    )
    skipped = f" ({written.skipped:,} more were up to date)" if written.skipped else ""
    reply.add(
        f"Wrote {counted(written.rows, 'row')} to {counted(written.files, 'file')} "
        f"in {_named(dest)}{skipped}.",
        written=asdict(written),
    )


def _named(dest: TableHandle | str) -> str:
    if isinstance(dest, str):
        return str(Location.of(dest))
    if isinstance(dest, DeltaHandle):
        return f"the Delta table {dest.location(None)}"
    return f"the Iceberg table {dest.name}"
