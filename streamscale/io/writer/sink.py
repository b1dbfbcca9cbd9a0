"""The interface of a sink, which takes parts one by one and commits them together.

The checks of a destination that all sinks share are here too.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from streamscale.base.storage import Location, holds_files
from streamscale.errors import UsageError, WriteError, suggest
from streamscale.io.lake.files import File
from streamscale.io.lake.listing import format_by_name
from streamscale.io.parquet.write import Defer
from streamscale.io.source import Source

Mode: TypeAlias = Literal["error", "overwrite", "resume"]

_MODES = ("error", "overwrite", "resume")


class Tokens(NamedTuple):
    """The hashes that identify a job. A resume refuses the parts of any other job.

    `current` identifies this job. `outdated` identifies the same job with the served encodings of a
    target in place of the out-of-fold ones. Parts with that hash leak the target, so a resume
    writes them again.
    """

    current: str
    outdated: str


@dataclass(frozen=True)
class Part:
    """An output file. `version` changes when its content would. `number` counts within a piece.

    `file` is the input file, `input` is its name, and `is_first` says whether this part begins it.
    """

    name: str
    input: str | None = None
    version: str | None = None
    number: int = 0
    file: File | None = None
    is_first: bool = True


class PartWriter(Protocol):
    """The side of a sink that is sent to threads or workers."""

    def write(self, part: Part, tables: Iterable[pa.Table], defer: Defer | None = None) -> Any:
        """Write a part, and return what `commit` needs to know of it.

        Writing one twice must do no harm. `defer` can finish the file on another thread.
        """


class Sink(Protocol):
    """A destination. After `begin` comes either `commit` or `abort`."""

    @property
    def options(self) -> Sequence[object]:
        """The options that change what is written, and so belong in the token."""

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        """Return a writer and the names of the finished parts. On failure, tidy up first."""

    def commit(self, records: Sequence[Any]) -> None:
        """Publish the output. `records` are what the writer returned, in the parts' order."""

    def abort(self, error: BaseException) -> None:
        """Tidy up after a failure, and perhaps add a note on how to go on."""


def names_arrays(dest: object) -> bool:
    """Return whether a destination is a path that ends in `.npy` or `.zarr`."""
    is_path = isinstance(dest, str | os.PathLike)
    return is_path and os.fsdecode(dest).rstrip("/").lower().endswith((".npy", ".zarr"))  # type: ignore[arg-type]


def check_destination(place: Location, mode: Mode, sources: Sequence[Location]) -> None:
    """Make the checks of a folder that need no data, so that they can come before a long fit."""
    check_mode(mode)
    if place.name.lower().endswith((".nc", ".nc4", ".h5", ".hdf5", ".npz")):
        raise UsageError(
            f"Arrays are written to a .zarr or a .npy, and tables to a folder of Parquet files, so "
            f"the output should not be named {place.name!r}."
        )
    if format_by_name(place.name) in ("csv", "ipc", "jsonl"):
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
    """Refuse a destination that overlaps the source, even by way of a link or a glob."""
    check_disjoint(place, source.places)
    files = [file.entry.location for file in source.files]
    paths = (file.path if file.remote else os.path.realpath(file.path) for file in files)
    if any(place.holds(files[0].at(folder)) for folder in set(map(os.path.dirname, paths))):
        raise WriteError(
            f"The destination {place} holds files of the source. Choose another folder."
        )


def check_free(place: Location, mode: Mode) -> None:
    with place.reporting(WriteError, "write to"):
        if place.fs.isfile(place.path):
            raise WriteError(f"The destination {place} exists and is a file. Choose a folder.")
        if mode == "error" and holds_files(place):
            raise WriteError(
                f"The destination {place} already exists. Choose another, replace it with "
                "mode='overwrite' (--overwrite), or finish it with mode='resume' (--resume)."
            )
