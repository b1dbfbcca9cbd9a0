"""Where a command puts its result, and the refusals that come before any work."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

import streamscale as ss
from streamscale.cli.flags import PIPE, FlagError, Names, RunFlags, split
from streamscale.cli.pipe import pipe
from streamscale.cli.reply import Reply
from streamscale.cli.tables import places_of, table_or_path
from streamscale.core.errors import counted
from streamscale.core.storage import Location
from streamscale.reading import Access
from streamscale.saved.artefacts import check_replaceable
from streamscale.sinks.checks import Mode, check_destination, check_disjoint
from streamscale.sinks.pages import Compression
from streamscale.sinks.tables.sink import TableHandle, open_target
from streamscale.sources.handles import DeltaHandle


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class WriteFlags:
    output: Annotated[str, Parameter(alias="-o", metavar="DEST")]
    """A folder, delta:PATH or iceberg:NAME; '-' is an Arrow IPC stream on standard output."""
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
        """The destination, after the refusals that can come before a long fit."""
        try:
            Compression.parse(self.compression)
        except ss.UsageError as error:
            raise FlagError(str(error)) from error
        dest = table_or_path(self.output, run.catalog)
        places = places_of(source for source in sources if source != PIPE)
        if isinstance(dest, DeltaHandle):
            check_disjoint(dest.location(None), places)
        if not isinstance(dest, str):
            open_target(dest, self.mode, None)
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


def check_saving(output: str, sources: tuple[str, ...]) -> None:
    """Refuse before a long fit, not after it."""
    if output == PIPE:
        raise FlagError("A scaler is saved to a file, not to '-'.")
    check_apart(output, sources)
    check_replaceable(Location.of(output), "scaler")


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
) -> None:
    columns = split(to.columns) or None
    if dest == PIPE:
        access = Access(where, threads=running.get("threads"), memory=running["memory"])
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
