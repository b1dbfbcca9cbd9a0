"""Where a command puts its result, and the refusals that come before any work."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import pyarrow as pa
from cyclopts import Parameter

import streamscale as ss
from streamscale.cli.flags import PIPE, FlagError, Names, split
from streamscale.cli.reply import PrintFlags, Reply
from streamscale.cli.tables import places_of
from streamscale.core.errors import counted
from streamscale.core.storage import Location
from streamscale.saved.artefacts import check_replaceable
from streamscale.sinks.destination import Mode, check_destination
from streamscale.sinks.pages import Compression


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class WriteFlags:
    output: Annotated[str, Parameter(alias="-o", metavar="DEST")]
    """The folder to write; '-' is an Arrow IPC stream on standard output."""
    columns: Names = None
    """Keep only these input columns."""
    training: bool = False
    """The rows are those that were fitted: encode each by the targets of the other folds."""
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

    def check(self, sources: tuple[str, ...], printing: PrintFlags) -> None:
        try:
            Compression.parse(self.compression)
        except ss.UsageError as error:
            raise FlagError(str(error)) from error
        if self.output != PIPE:
            places = places_of(source for source in sources if source != PIPE)
            check_destination(Location.of(self.output), self.mode, places)
        elif printing.json:
            raise FlagError("'-o -' and --json both need standard output. Give only one.")
        elif sys.stdout.isatty():
            raise FlagError("'-o -' writes an Arrow IPC stream. Pipe it or redirect it.")


def check_apart(output: str, inputs: Sequence[str]) -> None:
    place = Location.of(output)
    if any(map(place.holds, places_of(path for path in inputs if path != PIPE))):
        raise ss.WriteError(f"Writing {place} would replace an input. Choose another name.")


def check_saving(output: str, sources: tuple[str, ...]) -> None:
    """Refuse before a long fit, not after it."""
    if output == PIPE:
        raise FlagError("A scaler is saved to a file, not to '-'.")
    check_apart(output, sources)
    check_replaceable(Location.of(output), "scaler")


def write_scaled(
    scaler: ss.Scaler,
    source: Any,
    to: WriteFlags,
    where: str | None,
    running: dict[str, Any],
    reply: Reply,
    *,
    inverse: bool,
) -> None:
    columns = split(to.columns) or None
    if to.output == PIPE:
        schema, tables = scaler._stream(
            source, where, columns, None, inverse=inverse, training=to.training
        )
        # Not a `with` block: after a failure, the stream must lack its end marker.
        stream = pa.ipc.new_stream(sys.stdout.buffer, schema)
        for table in tables:
            stream.write_table(table)
        stream.close()
        return
    written = scaler.write(
        source,
        to.output,
        where=where,
        columns=columns,
        inverse=inverse,
        training=to.training,
        mode=to.mode,
        compression=to.compression,
        **running,
    )
    skipped = f" ({written.skipped:,} more were up to date)" if written.skipped else ""
    reply.add(
        f"Wrote {counted(written.rows, 'row')} to {counted(written.files, 'file')} "
        f"in {Location.of(to.output)}{skipped}.",
        written=asdict(written),
    )
