"""One snapshot of an Iceberg table, as Parquet files and their deleted rows.

Importing this package needs the extra `iceberg`. Workers never import it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile

from streamscale.base.arrow import children, with_children
from streamscale.base.storage import Location, reporting, secrets_in
from streamscale.errors import SourceError, listing, needing_extra
from streamscale.io.filter import Where
from streamscale.io.iceberg.manifests import Manifests
from streamscale.io.lake.files import Entry
from streamscale.io.lake.snapshot import Snapshot, keys_of, pruned
from streamscale.io.parquet.chunks import readable_as_codes
from streamscale.io.source import TableVersion
from streamscale.io.tables.read import (
    FIELD_ID,
    MAPPED_NAMES,
    Deletes,
    TableEntry,
    TableParquet,
    without_origins,
)
from streamscale.runtime.tuning import TUNING

_LOCAL = re.compile(r"^file:(//(localhost)?(?=/)|//)?")
_S3 = re.compile(r"^s3[an]://")


class Places:
    def __init__(self, table: Table) -> None:
        self._properties = table.io.properties
        self._store = cache(self._open_store)
        self.root = self._location(table.location())
        self._folders = [f"{folder.url}/" for folder in (self.root / "data", self.root)]

    def of(self, url: str) -> tuple[Location, str]:
        """A file and its name, which is its path below the table's data folder if it lies there."""
        place = self._location(url)
        inside = (place.url[len(top) :] for top in self._folders if place.url.startswith(top))
        return place, next(inside, place.path.lstrip("/"))

    def of_all(self, urls: Iterable[str]) -> list[tuple[Location, str]]:
        """Files that would share a name, as `data/a` and `a` would, go by their whole paths."""
        found = list(map(self.of, urls))
        uses = Counter(name for _, name in found)
        return [(at, name if uses[name] == 1 else at.path.lstrip("/")) for at, name in found]

    def _location(self, url: str) -> Location:
        url = _S3.sub("s3://", _LOCAL.sub("", url))
        parts = urlsplit(url)
        if parts.scheme not in SCHEME_TO_FS or not parts.scheme:
            return Location.of(url)
        store = self._store(parts.scheme, parts.hostname)
        return store.at(store.fs._strip_protocol(url))

    def _open_store(self, scheme: str, host: str | None) -> Location:
        if scheme == "s3":
            with needing_extra("s3", "Reaching S3"):
                import s3fs  # noqa: F401
        remote = FsspecFileIO(self._properties).get_fs(scheme, host)
        remote.invalidate_cache()  # Another process may have written since it was last used.
        return Location("", remote, tuple(secrets_in(self._properties)))


def deletes_of(tasks: Sequence[FileScanTask], io: FileIO) -> list[Deletes | None]:
    """For each task. A file of deletes is read once, however many data files it bears on."""
    by_path = {task.file.file_path: task for task in tasks}
    found: dict[str, Deletes] = {}
    for file in {file for task in tasks for file in task.delete_files}:
        for path, positions in _positions(file, io):
            if path not in by_path or file not in by_path[path].delete_files:
                continue
            rows = by_path[path].file.record_count
            marks = found[path].marks(0, rows) if path in found else np.zeros(rows, np.bool_)
            marks[positions[(positions >= 0) & (positions < rows)]] = True
            found[path] = Deletes.of(marks)
    return [found.get(task.file.file_path) for task in tasks]


def _positions(file: DataFile, io: FileIO) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """Paths of data files, each with some of its deleted rows."""
    with io.new_input(file.file_path).open() as opened:
        if file.file_format == FileFormat.PUFFIN:
            for vector in deletion_vectors_from_puffin_file(PuffinFile(opened.read())):
                yield vector.referenced_data_file, vector.to_vector().to_numpy().astype(np.int64)
            return
        metadata = pq.ParquetFile(opened).metadata
        coded = readable_as_codes(["file_path"], metadata, range(metadata.num_row_groups))
        stored = pq.ParquetFile(opened, metadata=metadata, read_dictionary=coded, pre_buffer=False)
        for batch in stored.iter_batches(TUNING.batch_rows, columns=["file_path", "pos"]):
            for (path,), rows in pl.DataFrame(batch).group_by("file_path"):
                yield path, rows["pos"].to_numpy()


class IcebergSnapshot(Snapshot):
    """As in PyIceberg, a snapshot that is named has the schema of its time, and files are in the
    order of the manifests.

    PyIceberg's own scan is not used, because it holds whole files and runs in one process.
    """

    def __init__(self, table: Table, snapshot: int | None) -> None:
        self._table, self._name = table, ".".join(table.name())
        if snapshot is not None and table.snapshot_by_id(snapshot) is None:
            raise SourceError(
                f"The Iceberg table {self._name} has no snapshot {snapshot}. It may have expired."
            )
        with self._reporting():
            scan = table.scan(snapshot_id=snapshot)
            schema, tasks, pinned = scan.projection(), list(scan.plan_files()), scan.snapshot()
            _check_readable(tasks)
            number = None if pinned is None else pinned.snapshot_id
            self.version = TableVersion(
                "Iceberg", self._name, str(table.metadata.table_uuid), number
            )
            places = Places(table)
            self.root = places.root
            files = [task.file for task in tasks]
            self._manifests = Manifests(files, schema, table.specs())
            self._keys = self._manifests.keys()
            mapped = _mapped_schema(schema, table)
            self.schema = without_origins(mapped)
            reader = TableParquet(mapped, self.schema, self._keys.columns)
            self.formats = {"parquet": reader}
            defaults, named = _defaults(schema), places.of_all(file.file_path for file in files)
            self._entries = [
                TableEntry(
                    place,
                    name,
                    file.file_size_in_bytes,
                    "parquet",
                    layout=reader.layout,
                    fills=defaults | self._manifests.fills(file),
                )
                for file, (place, name) in zip(files, named, strict=True)
            ]
        self._tasks = dict(zip((entry.name for entry in self._entries), tasks, strict=True))
        self.names = frozenset(self._tasks)

    def files(self, where: Where | None) -> list[Entry]:
        with self._reporting():
            entries = pruned(self._entries, self._keys, where, self._manifests.ranges)
            deletes = deletes_of([self._tasks[entry.name] for entry in entries], self._table.io)
        return [replace(entry, deletes=own) for entry, own in zip(entries, deletes, strict=True)]

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        return keys_of(files, self._entries, self._keys)

    def _reporting(self) -> AbstractContextManager[None]:
        subject = f"the Iceberg table {self._name}"
        return reporting(subject, self._table.io.properties, SourceError, "read")


def _check_readable(tasks: list[FileScanTask]) -> None:
    files = {file for task in tasks for file in (task.file, *task.delete_files)}
    remedy = "which streamscale does not read. Compact the table into plain Parquet files"
    if any(file.content == DataFileContent.EQUALITY_DELETES for file in files):
        raise ValueError(f"it has equality deletes, {remedy}")
    if others := {file.file_format for file in files} - {FileFormat.PARQUET, FileFormat.PUFFIN}:
        raise ValueError(f"it has {min(others).name} files, {remedy}")
    if any(file.key_metadata for file in files):
        raise ValueError(f"it has encrypted files, {remedy}")
    paths = Counter(task.file.file_path for task in tasks)
    if twice := [path for path, times in paths.items() if times > 1]:
        raise ValueError(f"it lists the file {listing(twice, most=1)} more than once")


def _mapped_schema(schema: Schema, table: Table) -> pa.Schema:
    """With where each field is stored said as `TableParquet` wants it."""
    mapping = table.name_mapping()
    names = None if mapping is None else dict(_names_by_id(mapping.root))

    def mapped(field: pa.Field) -> pa.Field:
        if inner := list(map(mapped, children(field.type))):
            field = field.with_type(with_children(field.type, inner))
        notes = {FIELD_ID: field.metadata[FIELD_ID]}
        if names is not None:
            notes[MAPPED_NAMES] = json.dumps(names.get(int(notes[FIELD_ID]), []))
        return field.with_metadata(notes)

    return pa.schema(map(mapped, schema_to_pyarrow(schema)))


def _names_by_id(fields: list[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _names_by_id(field.fields)


def _defaults(schema: Schema) -> dict[int, object]:
    """What a field holds in the files that were written before it was added."""
    fields = index_by_id(schema).values()
    return {f.field_id: f.initial_default for f in fields if f.initial_default is not None}
