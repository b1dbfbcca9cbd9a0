"""The output folder: what may be replaced, what is already done, and when it is complete."""

import json
import os
from base64 import b64encode
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple
from uuid import uuid4

import polars as pl
import pyarrow as pa

from streamscale.base import storage
from streamscale.base.storage import (
    UNFINISHED,
    Location,
    bring,
    files_in,
    holds_files,
    prune,
    remove,
    remove_tree,
    swap_in,
    sync_folder,
)
from streamscale.errors import StreamscaleError, WriteError, listing
from streamscale.io.claims import LOCK, claiming, displaced, set_aside_for, staging_for
from streamscale.io.parquet.read import FOOTER_KEY, NARROW_KEYS
from streamscale.io.parquet.write import Compression, Defer, creating, encode
from streamscale.io.reading import Reading
from streamscale.io.source import Source
from streamscale.io.spark.types import footer_for, without_notes
from streamscale.io.writer.resume import (
    Stamps,
    begins_with,
    finished_parts,
    origin_of,
    read_stamps,
    source_mark,
)
from streamscale.io.writer.sink import (
    Mode,
    Part,
    PartWriter,
    Tokens,
    check_destination,
    check_free,
    check_outside,
)

SUCCESS = "_SUCCESS"


class ParquetFolder:
    """The sink that is a folder of Parquet files. `_SUCCESS` is the last thing to appear.

    The job holds a claim on the folder from start to end. A new output, or a resumed one, is
    written in place. One that replaces another is *staged* in a hidden folder, and then swapped in.

    A *job* here is one whole call of `write`. Its *claim* is a lock that keeps other jobs out. Its
    *permit* is a hidden file, without which its workers give no file a final name. A *stamp* is the
    note in each part's footer that says which transform and which input made the part.
    """

    def __init__(
        self, place: Location, mode: Mode, compression: str | None, reading: Reading
    ) -> None:
        self.place, self.mode, self.options = place, mode, Compression.parse(compression)
        self.source, self.executor = reading.source, reading.executor

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        """Claim the folder, and return a writer and the names of the parts that are done."""
        check_destination(self.place, self.mode, self.source.places)
        check_outside(self.place, self.source)
        self.place = self.place.real
        with ExitStack() as stack, self.place.reporting(WriteError, "write to"):
            self.claim = stack.enter_context(claiming(self.place))
            self._list_existing(parts, tokens)
            if self._evict_earlier_jobs():  # Their workers may have added files until now.
                self._list_existing(parts, tokens)
            # A stream starts again, and only its rows can show that it is the same stream.
            self.is_restart = self.mode == "resume" and not parts
            self.is_staged = (self.mode == "overwrite" or self.is_restart) and bool(self.found)
            job = uuid4().hex
            folder = staging_for(self.place) / job if self.is_staged else self.place
            permit = folder / f".{job}{UNFINISHED}"
            stamp = {"format": 2, "job": tokens.current, "source": source_mark(self.source)}
            stamp |= _note_on_keys(self.source, schema)
            self.files = ParquetFiles(folder, permit, schema, stamp, self.options)
            self.is_new = not folder.fs.exists(folder.path)
            self.holding = stack.pop_all()
        try:
            with self.place.reporting(WriteError, "write to"):
                if folder.remote is None:
                    storage.make_folder(folder.path)
                permit.make_parent()
                permit.fs.touch(permit.path)
            self.executor.check_visible(folder)
            is_unchanged = 0 < len(self.done) == len(parts) == len(self.found)
            if not is_unchanged and not self.is_staged:
                with self.place.reporting(WriteError, "write to"):
                    self._remove(self.found.keys() - self.done)
        except BaseException as error:
            self.abort(error)
            raise
        return self.files, self.done

    def commit(self, records: Sequence["WrittenFile"]) -> None:
        """Check the parts, write `_SUCCESS`, swap in a staged output, and release the claim."""
        place, folder = self.place, self.files.folder
        with self.holding, place.reporting(WriteError, "write to"):
            try:
                self._check_whole(records)
            except BaseException as error:
                self.abort(error)
                raise
            _remove_working_files(folder)
            prune(folder, keep_top=True)
            sync_folder(folder, list(self.done))  # Earlier releases did not sync their parts.
            self._mark_complete(folder)
            if self.is_staged:
                self._replace_by(folder, [record.name for record in records])
                remove_tree(folder)
                prune(staging_for(self.place), keep_top=False)
            if place.remote is None:
                remove_tree(set_aside_for(place))  # From this overwrite, or from a killed one.

    def abort(self, error: BaseException) -> None:
        folder = self.files.folder
        with self.holding, suppress(Exception):
            remove(folder, [self.files.permit.name])
            if self.is_staged:
                remove_tree(folder)
            self.claim.confirm()  # The rest may be another job's by now.
            if self.is_staged:
                prune(staging_for(self.place), keep_top=False)
                return
            _remove_working_files(folder)
            prune(folder, keep_top=not self.is_new)
            if isinstance(error, StreamscaleError) and holds_files(folder):
                error.add_note(
                    f"The files finished so far are in {folder}, with no {SUCCESS}; "
                    "mode='resume' (--resume) goes on from there."
                )

    def _list_existing(self, parts: Sequence[Part], tokens: Tokens) -> None:
        """Find what is there and what is done, and refuse what may not be replaced."""
        place = self.place
        check_free(place, self.mode)
        self.found = {} if self.mode == "error" else self._stamps(place)
        self.done: set[str] = set()
        if self.mode == "resume":
            is_complete = not parts and SUCCESS in files_in(place)  # It matters only for a stream.
            given = self.found, self.source, parts, tokens, self.executor
            self.done = finished_parts(place, *given, is_complete=is_complete)

    def _stamps(self, folder: Location) -> Stamps:
        with folder.reporting(WriteError, "list"):
            sizes = {
                name: size for name, size in files_in(folder).items() if not _is_bookkeeping(name)
            }
        if any(name.startswith("_delta_log/") for name in sizes):
            raise WriteError(
                f"{folder} is a Delta table. To write a new version of it, pass ss.delta(path), or "
                "delta:PATH on the command line."
            )
        files = {name: (folder / name, size) for name, size in sizes.items()}
        stamps = read_stamps(files, self.executor)
        if foreign := [name for name in sizes if name not in stamps]:
            raise WriteError(
                f"{folder} holds files that streamscale did not write, or that are damaged: "
                f"{listing(foreign, most=3)}. Nothing was changed. Choose another folder, or "
                "remove them yourself."
            )
        return stamps

    def _evict_earlier_jobs(self) -> bool:
        """Stop the workers of jobs that died, and say whether there may have been any.

        A worker opens a hidden file, checks its permit and renames the file. The first sweep takes
        the permit, so the second finds every file that can have passed the check.
        """
        self.claim.confirm()
        with suppress(PermissionError):  # Only an overwrite needs rights outside the output.
            remove_tree(staging_for(self.place))
        had_working_files = _remove_working_files(self.place)
        if had_working_files:
            _remove_working_files(self.place)
        return had_working_files

    def _check_whole(self, records: Sequence["WrittenFile"]) -> None:
        """Refuse to commit if the job lost the folder, or the files are not those expected."""
        self.claim.confirm()
        self.files.check_permit()
        expected = self.done | {record.name for record in records}
        present = {name for name in files_in(self.files.folder) if name.endswith(".parquet")}
        # Hidden files are other programs' notes, such as the ._ files of macOS.
        added = {name for name in present - expected if not os.path.basename(name).startswith(".")}
        if changed := sorted(added | (expected - present)):
            raise WriteError(
                f"Something else added or removed {listing(changed, most=3)} in {self.place} "
                "during the job, so the output is not marked complete. Run it again."
            )
        if self.is_restart:
            self._check_same_rows(expected)
        had_rows = any(stamp["rows"] for stamp in self.found.values())
        if self.is_staged and had_rows and not any(record.rows for record in records):
            raise WriteError(
                f"There are no rows to write, so {self.place} was left as it is. Check the source "
                "and the filter. To empty the output on purpose, remove it first."
            )

    def _check_same_rows(self, written: set[str]) -> None:
        for name in (name for name, stamp in self.found.items() if stamp["rows"]):
            if name not in written or not begins_with(self.files.folder / name, self.place / name):
                raise WriteError(
                    f"{self.place / name} holds rows that this source did not give in the same "
                    "order, so nothing was changed. Resume with the source that was being "
                    "written, write to another folder, or replace this one with mode='overwrite' "
                    "(--overwrite)."
                )

    def _mark_complete(self, folder: Location) -> None:
        with (folder / SUCCESS).create(last_check=self.claim.confirm):
            pass
        if folder.remote is None:
            storage.sync([folder.path])

    def _remove(self, names: Iterable[str]) -> None:
        """Remove files of the output, after `_SUCCESS`, so that it never looks complete."""
        for name in (SUCCESS, *names):
            self.claim.confirm()
            remove(self.place, [name])
            if name == SUCCESS and self.place.remote is None:
                storage.sync([self.place.path])
        prune(self.place, keep_top=True)

    def _replace_by(self, staged: Location, names: Sequence[str]) -> None:
        place = self.place
        if place.remote is None and not (place.holds(staged) or place.holds(place.at(os.getcwd()))):
            swap_in(staged, place, set_aside_for(place))
            return
        # Without a rename of folders, the old parts go first: rows may be absent, never doubled.
        self._remove(self.found)
        for name in names:
            self.claim.confirm()
            bring(staged / name, place / name)
        sync_folder(place)
        self._mark_complete(place)


class WrittenFile(NamedTuple):
    name: str
    rows: int


@dataclass(frozen=True, eq=False)
class ParquetFiles:
    """The `PartWriter` of a folder, which writes each part as one Parquet file.

    Workers can outlive their job, so the writer stops once the file `permit` is removed.
    """

    folder: Location
    permit: Location
    schema: pa.Schema
    stamp: dict[str, object]
    compression: Compression

    def write(
        self, part: Part, tables: Iterable[pa.Table], defer: Defer | None = None
    ) -> WrittenFile:
        self.check_permit()
        with creating(self.folder / part.name, defer, self.check_permit) as file:
            coded, notes = map(self._with_one_dictionary, tables), partial(self._footer, part)
            footer = encode(file, coded, self.schema, self.compression, notes)
        return WrittenFile(part.name, footer.num_rows)

    def check_permit(self) -> None:
        with self.folder.reporting(WriteError, "write to"):
            try:
                self.permit.fs.cat_file(self.permit.path)  # `exists` may answer from a cache.
            except FileNotFoundError:
                raise displaced(self.folder) from None

    def _with_one_dictionary(self, table: pa.Table) -> pa.Table:
        """Unify each column's dictionaries. At a second one, PyArrow would write plain text."""
        if table.schema.equals(self.schema):
            return table
        for place, (column, declared) in enumerate(zip(table.columns, self.schema, strict=True)):
            is_coded = column.type != declared.type
            if is_coded and column.num_chunks > 1:
                table = table.set_column(place, table.field(place), column.unify_dictionaries())
        return table

    def _footer(self, part: Part) -> dict[bytes, str | bytes]:
        # Readers reject side files, so what resuming needs goes in each file's own footer.
        return {FOOTER_KEY: json.dumps(self.stamp | origin_of(part)), **self._schema_notes}

    @cached_property
    def _schema_notes(self) -> dict[bytes, str | bytes]:
        return {
            # Text that passed through as dictionary codes is declared as the text that it was.
            b"ARROW:schema": b64encode(without_notes(self.schema).serialize().to_pybytes()),
            **footer_for(self.schema),
        }


def _note_on_keys(source: Source, written: pa.Schema) -> dict[str, object]:
    """Return the stamp's note of the 32-bit keys, since a folder's name does not tell a width."""
    in_folders = [key for key in source.partition_keys if key not in written.names]
    narrow = [key for key in in_folders if source.schema[key] == pl.Int32]
    return {NARROW_KEYS: narrow} if narrow else {}


def _remove_working_files(folder: Location) -> bool:
    """Remove the working files, except the claim, and say whether there were any."""
    if working := [name for name in files_in(folder) if UNFINISHED in name and name != LOCK]:
        remove(folder, working)
    return bool(working)


def _is_bookkeeping(name: str) -> bool:
    """Return whether a file holds no output, and so needs no stamp."""
    return name == SUCCESS or UNFINISHED in name or name.rpartition("/")[2] == ".DS_Store"
