"""The sink that is a table: its new files, which old ones stay, and when all are committed."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import TypeAlias
from urllib.parse import quote

import polars as pl
import pyarrow as pa

from streamscale.base import storage
from streamscale.base.storage import Location, StorageOptions, files_in, remove
from streamscale.errors import WriteError, listing
from streamscale.io.lake.files import File
from streamscale.io.lake.hive import NULL_PARTITION
from streamscale.io.parquet.read import FOOTER_KEY
from streamscale.io.parquet.write import Compression, creating, encode
from streamscale.io.reading import Reading
from streamscale.io.schemas import conform
from streamscale.io.tables.handles import DeltaHandle, IcebergHandle
from streamscale.io.tables.target import (
    NewFile,
    TableTarget,
    conflict,
    count_nans,
    statistics_of,
    stored,
)
from streamscale.io.writer.layout import Layout
from streamscale.io.writer.origins import Comparison, origin_of, read_stamps, source_mark
from streamscale.io.writer.sink import Mode, Part, PartWriter, Tokens, check_mode, check_outside

_NAME = re.compile(r"(?:^|/)part-\d{6,}-([0-9a-f]{16})-[^/]+\.parquet$")
_LONGEST_SPELLING = 100  # Of a key or its value. File systems allow a name of 255 bytes.


@dataclass(frozen=True, eq=False)
class TableFiles:
    """Every name holds `job`, so no write can replace a file that some version lists."""

    folder: Location
    job: str
    schema: pa.Schema
    keys: Sequence[str]
    stamp: dict[str, object]
    compression: Compression

    def write(self, part: Part, tables: Iterable[pa.Table]) -> NewFile:
        origin, values = (part.file.number, part.file.keys) if part.file else (0, {})
        folders = [f"{_spelt(key)}={_spelt(values[key])}" for key in self.keys]
        path = "/".join([*folders, f"part-{origin:06d}-{self.job}-{part.name}"])
        place, nans = self.folder / path, Counter[str]()

        def counted() -> Iterator[pa.Table]:
            for table in (stored(table, self.schema) for table in tables):
                nans.update(count_nans(table))
                yield table
                del table

        def notes() -> dict[bytes, str | bytes]:
            return {FOOTER_KEY: json.dumps(self.stamp | origin_of(part) | {"part": part.name})}

        with creating(place) as file:
            footer = encode(file, counted(), self.schema, self.compression, notes)
            size = file.tell()
        return NewFile(
            path, origin, size, footer.num_rows, statistics_of(footer, self.schema, nans)
        )


def job_of(path: str) -> str | None:
    """The write that made a data file, if it was one of ours."""
    return found[1] if (found := _NAME.search(path)) else None


def _spelt(value: object) -> str:
    """For people to read. Programs take a file's keys from the table's log."""
    if value is None:
        return NULL_PARTITION
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub("%.?$", "", quote(text, safe="")[:_LONGEST_SPELLING])


TableHandle: TypeAlias = DeltaHandle | IcebergHandle

_REPLACE = "Replace it with mode='overwrite' (--overwrite)."


def open_target(handle: TableHandle, mode: Mode, options: StorageOptions) -> TableTarget:
    """With the refusals that need no look at the data, so that they can come before a long fit."""
    check_mode(mode)
    target: TableTarget
    if isinstance(handle, DeltaHandle):  # Each of these imports an optional library.
        from streamscale.io.delta.write import DeltaTarget

        target = DeltaTarget(handle, options)
    else:
        from streamscale.io.iceberg.write import IcebergTarget

        target = IcebergTarget(handle)
    if mode == "error" and target.exists:
        raise WriteError(
            f"The destination, {target}, already exists. Choose another, make a new version with "
            "mode='overwrite' (--overwrite), or bring it up to date with mode='resume' (--resume)."
        )
    return target


class TableLayout(Layout):
    """A table's log holds the keys, so every column goes to the sink and names say nothing."""

    def _keys_in_folders(self, files: Sequence[File]) -> list[str]:
        return []

    def _stem(self, name: str, keys: dict[str, str | None]) -> str:
        return sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]


class TableSink:
    """`made` names the columns that the transform makes, which are no longer partition keys."""

    def __init__(
        self,
        target: TableTarget,
        mode: Mode,
        compression: str | None,
        reading: Reading,
        made: Collection[str],
    ) -> None:
        self.target, self.mode, self.options = target, mode, Compression.parse(compression)
        self.source, self.executor, self.made = reading.source, reading.executor, made

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        target = self.target
        wide = target.types.widened(schema)
        # Every file needs a column of its own.
        self.keys = dict(list(self._partition_keys(schema, wide))[: len(schema) - 1])
        in_files = target.prepare(wide, list(self.keys))
        check_outside(target.root, self.source)
        self.stamp: dict[str, object] = {"job": tokens.current, "source": source_mark(self.source)}
        self.kept = self._up_to_date(parts, tokens) if self.mode == "resume" else {}
        self.files = TableFiles(
            target.data_folder, token_hex(8), in_files, list(self.keys), self.stamp, self.options
        )
        self.removed = sorted(target.files.keys() - self.kept.values())
        try:
            self._make_room()
        except BaseException as error:
            self.abort(error)
            raise
        return self.files, set(self.kept)

    def commit(self, records: Sequence[NewFile]) -> None:
        target = self.target
        if not (records or self.removed):
            return
        try:
            self._check_some_rows_stay(records)
            self._sync(records)
            if target.has_moved_on():
                raise conflict(target)
        except BaseException as error:
            self.abort(error)
            raise
        self._publish(records)

    def abort(self, error: BaseException) -> None:
        folder = self.files.folder
        with suppress(Exception):
            remove(folder, [name for name in files_in(folder) if job_of(name) == self.files.job])
            if not self.target.exists:
                self.target.release()

    def _partition_keys(
        self, schema: pa.Schema, wide: pa.Schema
    ) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """The source's keys that come through unchanged, each with its value for every file."""
        if not (lake := self.source).has_files:
            return
        for key in lake.partition_keys:
            varies = any(file.may_vary_in(key) for file in lake.files)
            if varies or key in self.made or key not in schema.names:
                continue
            given = pl.DataFrame({key: [file.keys[key] for file in lake.files]}).to_arrow()
            typed = conform(given, pa.schema([schema.field(key)]), lake.root)
            values = stored(typed, pa.schema([wide.field(key)]))[key].cast(wide.field(key).type)
            if _can_be_logged(values) and self.target.can_partition_by(values):
                yield key, values

    def _up_to_date(self, parts: Sequence[Part], tokens: Tokens) -> dict[str, str]:
        """The table's file for each part that needs no writing. Refuses what a folder would."""
        target = self.target
        ours = {name: file for name, file in target.files.items() if job_of(name)}
        places = [(file.place, file.size) for file in ours.values()]
        read = self.executor.near(len(places)).map(read_stamps, places)
        stamps = {name: stamp for name, stamp in zip(ours, read, strict=True) if stamp}
        if foreign := [posixpath.basename(name) for name in target.files if name not in stamps]:
            raise WriteError(
                f"Cannot resume {target}: it holds files that streamscale did not write, or that "
                f"are damaged: {listing(foreign, most=3)}. {_REPLACE}"
            )
        if target.has_deleted_rows():
            raise WriteError(f"Cannot resume {target}: another writer deleted rows. {_REPLACE}")
        if any(stamp["job"] not in tokens for stamp in stamps.values()):
            raise WriteError(
                f"Cannot resume {target}: it was written by another scaler or with other options, "
                f"and its rows would be on two scales. {_REPLACE}"
            )
        found = {stamp["part"]: stamp for stamp in stamps.values()}
        comparison = Comparison(self.source, parts, found, self.executor)
        if comparison.foreign() or (found and not parts):
            raise WriteError(
                f"Cannot resume {target}: it holds rows that were made from another source, or "
                "from one that is not files, and resuming would delete them. To add rows, resume "
                f"with a source that holds both the old files and the new. {_REPLACE}"
            )
        if not target.is_alike:
            return {}
        files = {stamp["part"]: name for name, stamp in stamps.items()}
        return {
            part: files[part]
            for part in comparison.up_to_date()
            if found[part]["job"] == tokens.current
        }

    def _make_room(self) -> None:
        folder = self.files.folder
        with folder.reporting(WriteError, "write to"):
            if folder.remote is None:
                storage.make_folder(folder.path)
            self.target.reserve(self.removed)
        if folder.remote is None:
            self.executor.check_visible(folder)

    def _check_some_rows_stay(self, records: Sequence[NewFile]) -> None:
        old = self.target.files
        rows = [*(record.rows for record in records), *(old[n].rows for n in self.kept.values())]
        if any(file.rows != 0 for file in old.values()) and not any(rows):
            raise WriteError(
                f"There are no rows to write, so {self.target} was left as it is. Check the "
                "source and the filter."
            )

    def _publish(self, records: Sequence[NewFile]) -> None:
        """From here on the files stay whatever happens: a commit may land and yet seem to fail."""
        origins = pa.array([record.origin for record in records], pa.int64())
        keys = pa.table({name: values.take(origins) for name, values in self.keys.items()})
        self.target.commit(records, keys, self.removed)

    def _sync(self, records: Sequence[NewFile]) -> None:
        """Or after a power cut the commit might list files that have lost their names."""
        if (folder := self.files.folder).remote is None:
            inner = {parent for record in records for parent in Path(record.path).parents}
            with folder.reporting(WriteError, "write to"):
                storage.sync(Path(folder.path) / parent for parent in inner)


def _can_be_logged(values: pa.ChunkedArray) -> bool:
    """Readers disagree on keys that are bytes, or floats that are not finite."""
    if pa.types.is_floating(values.type):
        return bool(pl.Series(values).is_finite().all())
    return not (values.type == pa.large_binary() or values.type.num_fields)
