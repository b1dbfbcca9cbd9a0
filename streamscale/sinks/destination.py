"""The output folder: what may be replaced, what is already done, and when it is complete."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Literal, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.errors import StreamscaleError, UsageError, WriteError, listing, suggest
from streamscale.core.storage import UNFINISHED, Location
from streamscale.reading import Reading
from streamscale.sinks.base import OlderTokens, Part, PartWriter
from streamscale.sinks.folders import files_in, prune, remove, remove_tree
from streamscale.sinks.pages import Compression
from streamscale.sinks.parquet import FOOTER_KEY, ParquetFiles
from streamscale.sources import Lake
from streamscale.sources.listing import format_by_name
from streamscale.sources.parquet import read_tail

Mode: TypeAlias = Literal["error", "overwrite", "resume"]
Stamps: TypeAlias = dict[str, dict[str, Any]]

SUCCESS = "_SUCCESS"
_MODES = ("error", "overwrite", "resume")


def check_destination(place: Location, mode: Mode, sources: Sequence[Location]) -> None:
    """The refusals that need no look at the data, so that they can come before a long fit."""
    if mode not in _MODES:
        raise UsageError(f"mode={mode!r} is not known. {suggest(mode, _MODES)}")
    if format_by_name(place.name) in ("csv", "ipc"):
        raise UsageError(
            f"The output is a folder of Parquet files, so it should not be named {place.name!r}."
        )
    for source in sources:
        if place.holds(source) or source.holds(place) or source.matches_below(place):
            raise WriteError(
                f"The destination {place} is, holds or lies inside the source {source}. Choose "
                "another folder."
            )
    with place.reporting(WriteError, "write to"):
        if place.fs.isfile(place.path):
            raise WriteError(f"The destination {place} exists and is a file. Choose a folder.")
        if mode == "error" and files_in(place):
            raise WriteError(
                f"The destination {place} already exists. Choose another, replace it with "
                "mode='overwrite' (--overwrite), or finish it with mode='resume' (--resume)."
            )


def _check_no_file_inside(place: Location, files: Sequence[Location]) -> None:
    """Links and globs can lead into the destination by other routes than the source's name."""
    paths = (file.path if file.remote else os.path.realpath(file.path) for file in files)
    if any(place.holds(files[0].at(folder)) for folder in set(map(os.path.dirname, paths))):
        raise WriteError(
            f"The destination {place} holds files of the source. Choose another folder."
        )


class ParquetFolder:
    """The sink that is a folder of Parquet files. `_SUCCESS` is the last thing to appear."""

    def __init__(
        self, place: Location, mode: Mode, compression: str | None, reading: Reading
    ) -> None:
        self.place, self.mode, self.options = place, mode, Compression.parse(compression)
        self.source, self.executor = reading.source, reading.executor

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], token: str, older_tokens: OlderTokens
    ) -> tuple[PartWriter, set[str]]:
        self._survey(token, older_tokens)
        self.is_staged = self.mode == "overwrite" and bool(self.found)
        place, folder = self.place, self._staging() if self.is_staged else self.place
        self.files = ParquetFiles(folder, schema, self.stamp, self.options)
        with place.reporting(WriteError, "write to"):
            self.is_new = place.remote is None and not os.path.exists(folder.path)
            if self.is_staged:
                remove_tree(folder)
            if place.remote is None:
                os.makedirs(folder.path, exist_ok=True)
        try:
            self.executor.check_visible(folder)
            return self.files, self._finished(parts)
        except BaseException as error:
            self.abort(error)
            raise

    def commit(self, records: Sequence[None]) -> None:
        place, folder = self.place, self.files.folder
        with place.reporting(WriteError, "write to"):
            self._tidy(folder, everything=False)
            if self.is_staged:
                self._replace_by(folder)
            for leftover in (self._staging(), self._set_aside()) if place.remote is None else ():
                remove_tree(leftover)  # From this overwrite, or from one that was killed.
            with (place / SUCCESS).create():
                pass

    def abort(self, error: BaseException) -> None:
        folder = self.files.folder
        with suppress(Exception):
            self._tidy(folder, everything=self.is_staged)
            if self.is_new or self.is_staged:
                prune(folder, keep_top=False)
        if isinstance(error, StreamscaleError) and not self.is_staged and files_in(folder):
            error.add_note(
                f"The files finished so far are in {folder}, with no {SUCCESS}; mode='resume' "
                "(--resume) goes on from there."
            )

    def _survey(self, token: str, older_tokens: OlderTokens) -> None:
        """Find what is there, and refuse what may not be replaced. Changes nothing."""
        place, source = self.place, self.source
        sources = source.places if isinstance(source, Lake) else []
        check_destination(place, self.mode, sources)
        if isinstance(source, Lake):
            _check_no_file_inside(place, [file.entry.location for file in source.files])
        self.place = place.at(os.path.realpath(place.path)) if place.remote is None else place
        self.stamp = {
            "job": token,
            "source": sha256("\n".join(map(str, sources)).encode()).hexdigest()[:16],
        }
        self.found = {} if self.mode == "error" else self._stamps(self.place)
        others = {str(stamp.get("job")) for stamp in self.found.values()} - {token}
        if self.mode == "resume" and others and others.difference(older_tokens()):
            raise WriteError(
                f"{place} was written by another scaler or with other options, so it cannot be "
                "resumed. Replace it with mode='overwrite' (--overwrite)."
            )

    def _finished(self, parts: Sequence[Part]) -> set[str]:
        """The parts that need no writing. On resuming, removes all that is out of date."""
        done = self._up_to_date(parts) if self.mode == "resume" else set()
        is_unchanged = bool(done) and len(done) == len(parts) == len(self.found)
        if not is_unchanged and not self.is_staged:
            with self.place.reporting(WriteError, "write to"):
                remove(self.place, [SUCCESS, *(self.found.keys() - done)])
        return done

    def _up_to_date(self, parts: Sequence[Part]) -> set[str]:
        """Refuses a resume that would delete rows which this source cannot give again."""
        inputs = {part.input for part in parts}
        strays = [name for name, stamp in self.found.items() if stamp.get("input") not in inputs]
        is_same_source = all(
            self.found[name].get("source") == self.stamp["source"] for name in strays
        )
        # A stream has no files to compare, so it can only start an unfinished write again.
        is_finished_stream = not parts and SUCCESS in files_in(self.place)
        if strays and (not is_same_source or is_finished_stream):
            raise WriteError(
                f"{self.place} holds {listing(strays, most=3)}, made from files that are not "
                "in this source. Resume with the whole source, or replace it with "
                "mode='overwrite' (--overwrite)."
            )
        return {p.name for p in parts if self.found.get(p.name, {}).get("version") == p.version}

    def _stamps(self, folder: Location) -> Stamps:
        with folder.reporting(WriteError, "list"):
            sizes = {name: size for name, size in files_in(folder).items() if not _is_litter(name)}
        files = [(folder / name, size) for name, size in sizes.items()]
        found = self.executor.near(len(files)).map(_read_stamps, files)
        stamps = dict(zip(sizes, found, strict=True))
        if foreign := [name for name, stamp in stamps.items() if stamp is None]:
            raise WriteError(
                f"{folder} holds files that streamscale did not write, or that are damaged: "
                f"{listing(foreign, most=3)}. Nothing was changed. Choose another folder, or "
                "remove them yourself."
            )
        return stamps

    def _staging(self) -> Location:
        """Beside the output, where its readers do not look; inside it if it has no siblings."""
        place = self.place
        if place.remote is None:
            has_siblings = not os.path.ismount(place.path) and os.access(place.parent.path, os.W_OK)
        else:
            has_siblings = "/" in place.path.strip("/")
        if has_siblings:
            return place.parent / f".{place.name}{UNFINISHED}"
        return place / f".new{UNFINISHED}"

    def _set_aside(self) -> Location:
        return self.place.parent / f".{self.place.name}.old{UNFINISHED}"

    def _tidy(self, folder: Location, *, everything: bool) -> None:
        if everything:
            remove_tree(folder)
        else:
            remove(folder, [name for name in files_in(folder) if UNFINISHED in name])

    def _replace_by(self, staged: Location) -> None:
        place = self.place
        is_in_use = place.holds(staged) or place.holds(place.at(os.getcwd()))
        if place.remote is None and not is_in_use:
            old = self._set_aside()
            remove_tree(old)
            shutil.copymode(place.path, staged.path)
            os.rename(place.path, old.path)
            os.rename(staged.path, place.path)
            return
        # Without a rename of folders, the old parts go first: rows may be absent, never doubled.
        remove(place, [SUCCESS, *self.found])
        for name in files_in(staged):
            if place.remote is None:
                os.renames((staged / name).path, (place / name).path)
            else:
                place.fs.cp_file((staged / name).path, (place / name).path)
        remove_tree(staged)


def _is_litter(name: str) -> bool:
    return name == SUCCESS or UNFINISHED in name or name.rpartition("/")[2] == ".DS_Store"


def _read_stamps(files: list[tuple[Location, int]]) -> list[dict[str, Any] | None]:
    stamps: list[dict[str, Any] | None] = []
    for place, size in files:
        try:
            footer = pq.read_metadata(pa.BufferReader(read_tail(place, size)))
            stamps.append(dict(json.loads(footer.metadata[FOOTER_KEY])))
        except (OSError, ValueError, KeyError, TypeError):
            stamps.append(None)
    return stamps
