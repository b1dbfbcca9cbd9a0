"""The destinations and modes that a write refuses before it touches anything."""

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

from streamscale.core.errors import UsageError, WriteError, suggest
from streamscale.core.storage import Location
from streamscale.sinks.folders import holds_files
from streamscale.sources import Lake, Source
from streamscale.sources.listing import format_by_name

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
    if isinstance(source, Lake):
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
