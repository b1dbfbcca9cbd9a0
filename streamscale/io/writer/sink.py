"""What every sink is: somewhere that takes parts one by one, and then commits them together."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from streamscale.base.storage import Location, holds_files
from streamscale.errors import UsageError, WriteError, suggest
from streamscale.io.lake.files import File
from streamscale.io.lake.listing import format_by_name
from streamscale.io.source import Source


class Tokens(NamedTuple):
    """Names for a job. A resume refuses the parts of any other job.

    `outdated` names the same job with served values of a target in place of out-of-fold ones. Its
    parts hold a leak, and are written again.
    """

    current: str
    outdated: str


@dataclass(frozen=True)
class Part:
    """An output file. `version` changes when its content would; `number` is within a piece.

    `file` is the input, and `is_first` says whether this part begins it.
    """

    name: str
    input: str | None = None
    version: str | None = None
    number: int = 0
    file: File | None = None
    is_first: bool = True


class PartWriter(Protocol):
    """The side of a sink that is sent to threads or workers."""

    def write(self, part: Part, tables: Iterable[pa.Table]) -> Any:
        """Gives what `commit` needs to know of the part. Writing one twice must do no harm."""


class Sink(Protocol):
    @property
    def options(self) -> Sequence[object]:
        """Those that change what is written, and so belong in the token."""

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        """A writer, and the names of the parts already finished. Tidies up itself if it fails."""

    def commit(self, records: Sequence[Any]) -> None:
        """`records` are what the writer gave, in the order of the parts."""

    def abort(self, error: BaseException) -> None:
        """Tidy up after a failure, and perhaps add a note on how to go on."""


Mode: TypeAlias = Literal["error", "overwrite", "resume"]

_MODES = ("error", "overwrite", "resume")


def check_destination(place: Location, mode: Mode, sources: Sequence[Location]) -> None:
    """The refusals that need no look at the data, so that they can come before a long fit."""
    check_mode(mode)
    if format_by_name(place.name) in ("csv", "ipc"):
        raise UsageError(
            f"The output is a folder of Parquet files, so it should not be named {place.name!r}."
        )
    check_disjoint(place, sources)
    check_free(place, mode)


def check_mode(mode: Mode) -> None:
    if mode not in _MODES:
        raise UsageError(f"mode={mode!r} is not known. {suggest(mode, _MODES)}")


def check_disjoint(place: Location, sources: Sequence[Location]) -> None:
    for source in sources:
        if place.holds(source) or source.holds(place) or source.matches_below(place):
            raise WriteError(
                f"The destination {place} is, holds or lies inside the source {source}. Choose "
                "another."
            )


def check_outside(place: Location, source: Source) -> None:
    if source.has_files:
        check_disjoint(place, source.places)
        check_no_file_inside(place, [file.entry.location for file in source.files])


def check_free(place: Location, mode: Mode) -> None:
    with place.reporting(WriteError, "write to"):
        if place.fs.isfile(place.path):
            raise WriteError(f"The destination {place} exists and is a file. Choose a folder.")
        if mode == "error" and holds_files(place):
            raise WriteError(
                f"The destination {place} already exists. Choose another, replace it with "
                "mode='overwrite' (--overwrite), or finish it with mode='resume' (--resume)."
            )


def check_no_file_inside(place: Location, files: Sequence[Location]) -> None:
    """Links and globs can lead into the destination by other routes than the source's name."""
    paths = (file.path if file.remote else os.path.realpath(file.path) for file in files)
    if any(place.holds(files[0].at(folder)) for folder in set(map(os.path.dirname, paths))):
        raise WriteError(
            f"The destination {place} holds files of the source. Choose another folder."
        )
