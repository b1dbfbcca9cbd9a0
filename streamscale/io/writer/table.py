"""The sink that is a table: its new files, which old ones stay, and when all are committed."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import TypeAlias
from urllib.parse import quote

import polars as pl
import pyarrow as pa

from streamscale.base import storage
from streamscale.base.storage import Location, StorageOptions, files_in, remove
from streamscale.errors import WriteError, listing
from streamscale.io.lake.hive import NULL_PARTITION
from streamscale.io.parquet.read import FOOTER_KEY
from streamscale.io.parquet.write import Compression, Defer, creating, encode
from streamscale.io.reading import Reading
from streamscale.io.schemas import conform
from streamscale.io.tables.destination import (
    NewFile,
    TableDestination,
    check_required,
    conflict,
    count_nans,
    in_files,
    job_of,
    statistics_of,
    stored,
)
from streamscale.io.tables.handles import DeltaHandle, IcebergHandle
from streamscale.io.writer.resume import (
    REPLACE,
    finished_parts,
    origin_of,
    read_stamps,
    source_mark,
)
from streamscale.io.writer.sink import Mode, Part, PartWriter, Tokens, check_mode, check_outside

_LONGEST_SPELLING = 100  # Of a key or its value. File systems allow a name of 255 bytes.

TableHandle: TypeAlias = DeltaHandle | IcebergHandle


def open_destination(handle: TableHandle, mode: Mode, options: StorageOptions) -> TableDestination:
    """Open a table to write. Its checks need no data, so they can come before a long fit."""
    check_mode(mode)
    table: TableDestination
    if isinstance(handle, DeltaHandle):  # Each of these imports an optional library.
        from streamscale.io.delta.write import DeltaDestination

        table = DeltaDestination(handle, options)
    else:
        from streamscale.io.iceberg.write import IcebergDestination

        table = IcebergDestination(handle)
    if mode == "error" and table.exists:
        raise WriteError(
            f"The destination, {table}, already exists. Choose another, make a new version with "
            "mode='overwrite' (--overwrite), or bring it up to date with mode='resume' (--resume)."
        )
    return table


class TableSink:
    """The sink that is a table. Readers see none of its new files until one commit lists them.

    `made` names the columns that the transform makes, which are no longer partition keys.
    """

    def __init__(
        self,
        table: TableDestination,
        mode: Mode,
        compression: str | None,
        reading: Reading,
        made: Collection[str],
    ) -> None:
        self.table, self.mode, self.options = table, mode, Compression.parse(compression)
        self.source, self.executor, self.made = reading.source, reading.executor, made

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        table = self.table
        wide = table.types.widened(schema)
        # Every file needs a column of its own.
        self.keys = dict(list(self._partition_keys(schema, wide))[: len(schema) - 1])
        if table.exists:
            check_outside(table.root, self.source)
        kept = self._kept_files(parts, tokens) if self.mode == "resume" else {}
        declared = table.prepare(wide, list(self.keys))
        check_required(pa.table(self.keys), pa.schema(map(declared.field, self.keys)))
        own = pa.schema(x for x in declared if table.stores_keys or x.name not in self.keys)
        if not table.exists:  # A catalog has only now chosen its place.
            check_outside(table.root, self.source)
        stamp: dict[str, object] = {"job": tokens.current, "source": source_mark(self.source)}
        self.kept = kept if table.is_alike else {}
        self.files = TableFiles(
            table.data_folder,
            token_hex(8),
            own,
            list(self.keys),
            stamp,
            self.options,
            table.packs_differences,
        )
        self.removed = sorted(table.files.keys() - self.kept.values())
        try:
            self._make_room()
        except BaseException as error:
            self.abort(error)
            raise
        return self.files, set(self.kept)

    def commit(self, records: Sequence[NewFile]) -> None:
        table = self.table
        if not (records or self.removed):
            return
        try:
            self._check_some_rows_stay(records)
            self._sync(records)
            if table.has_moved_on():
                raise conflict(table)
        except BaseException as error:
            self.abort(error)
            raise
        self._publish(records)

    def abort(self, error: BaseException) -> None:
        folder = self.files.folder
        with suppress(Exception):
            remove(folder, [name for name in files_in(folder) if job_of(name) == self.files.job])
            if not self.table.exists:
                self.table.release()

    def _partition_keys(
        self, schema: pa.Schema, wide: pa.Schema
    ) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """Yield the source's keys that come through unchanged, with their values for every file."""
        if not (lake := self.source).has_files:
            return
        for key in lake.partition_keys:
            varies = any(file.may_vary_in(key) for file in lake.files)
            if varies or key in self.made or key not in schema.names:
                continue
            given = pl.DataFrame({key: [file.keys[key] for file in lake.files]}).to_arrow()
            typed = conform(given, pa.schema([schema.field(key)]), lake.root)
            values = stored(typed, pa.schema([wide.field(key)]))[key].cast(wide.field(key).type)
            if _can_be_logged(values) and self.table.can_partition_by(values):
                yield key, values

    def _kept_files(self, parts: Sequence[Part], tokens: Tokens) -> dict[str, str]:
        """Return the table's file for each part that is up to date."""
        table = self.table
        ours = {name: (file.place, file.size) for name, file in table.files.items() if job_of(name)}
        stamps = read_stamps(ours, self.executor)
        if foreign := [posixpath.basename(name) for name in table.files if name not in stamps]:
            raise WriteError(
                f"Cannot resume {table}: it holds files that streamscale did not write, or that "
                f"are damaged: {listing(foreign, most=3)}. {REPLACE}"
            )
        if table.has_deleted_rows():
            raise WriteError(f"Cannot resume {table}: another writer deleted rows. {REPLACE}")
        files = {stamp["part"]: name for name, stamp in stamps.items()}
        found = {part: stamps[name] for part, name in files.items()}
        given = found, self.source, parts, tokens, self.executor
        done = finished_parts(table, *given, is_complete=True)
        return {part: files[part] for part in done}

    def _make_room(self) -> None:
        folder = self.files.folder
        with folder.reporting(WriteError, "write to"):
            if folder.remote is None:
                storage.make_folder(folder.path)
            self.table.reserve(self.removed)
        if folder.remote is None:
            self.executor.check_visible(folder)

    def _check_some_rows_stay(self, records: Sequence[NewFile]) -> None:
        old = self.table.files
        rows = [*(record.rows for record in records), *(old[n].rows for n in self.kept.values())]
        if any(file.rows != 0 for file in old.values()) and not any(rows):
            raise WriteError(
                f"There are no rows to write, so {self.table} was left as it is. Check the "
                "source and the filter."
            )

    def _publish(self, records: Sequence[NewFile]) -> None:
        """Commit. From here on no file is removed, since a commit may land yet seem to fail."""
        origins = pa.array([record.origin for record in records], pa.int64())
        keys = pa.table({name: values.take(origins) for name, values in self.keys.items()})
        self.table.commit(records, keys, self.removed)

    def _sync(self, records: Sequence[NewFile]) -> None:
        """Sync the folders. After a power cut, the commit might otherwise list lost files."""
        if (folder := self.files.folder).remote is None:
            inner = {parent for record in records for parent in Path(record.path).parents}
            with folder.reporting(WriteError, "write to"):
                storage.sync(Path(folder.path) / parent for parent in inner)


@dataclass(frozen=True, eq=False)
class TableFiles:
    """A table's writer. Every name holds `job`, so it replaces no file that a version lists."""

    folder: Location
    job: str
    schema: pa.Schema
    keys: Sequence[str]
    stamp: dict[str, object]
    compression: Compression
    packs_differences: bool

    def write(self, part: Part, tables: Iterable[pa.Table], defer: Defer | None = None) -> NewFile:
        origin, values = (part.file.number, part.file.keys) if part.file else (0, {})
        folders = [f"{_spelt(key)}={_spelt(values[key])}" for key in self.keys]
        path = "/".join([*folders, f"part-{origin:06d}-{self.job}-{part.name}"])
        place, nans, schema = self.folder / path, Counter[str](), in_files(self.schema)

        def checked(table: pa.Table) -> pa.Table:
            check_required(table, self.schema)
            return stored(table, schema)

        def counted() -> Iterator[pa.Table]:
            for table in map(checked, tables):
                nans.update(count_nans(table))
                yield table
                del table

        def notes() -> dict[bytes, str | bytes]:
            return {FOOTER_KEY: json.dumps(self.stamp | origin_of(part) | {"part": part.name})}

        with creating(place, defer) as file:
            footer = encode(
                file,
                counted(),
                schema,
                self.compression,
                notes,
                packs_differences=self.packs_differences,
            )
            size = file.tell()
        return NewFile(
            path, origin, size, footer.num_rows, statistics_of(footer, self.schema, nans)
        )


def _spelt(value: object) -> str:
    """Spell a key in a folder's name, for people. Programs take the keys from the table's log."""
    if value is None:
        return NULL_PARTITION
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub("%.?$", "", quote(text, safe="")[:_LONGEST_SPELLING])


def _can_be_logged(values: pa.ChunkedArray) -> bool:
    """Return whether readers agree on such keys. They do not on bytes, NaN or infinities."""
    if pa.types.is_floating(values.type):
        return bool(pl.Series(values).is_finite().all())
    return not (values.type == pa.large_binary() or values.type.num_fields)
