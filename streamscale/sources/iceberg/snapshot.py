"""One snapshot of an Iceberg table, as a list of Parquet files."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import polars as pl
import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.name_mapping import MappedField

from streamscale.core.errors import SourceError, listing
from streamscale.core.nesting import children, with_children
from streamscale.core.storage import reporting
from streamscale.sources.base import TableVersion
from streamscale.sources.iceberg.manifests import Manifests
from streamscale.sources.iceberg.places import Places
from streamscale.sources.iceberg.positions import deletes_of
from streamscale.sources.listing import Entry
from streamscale.sources.snapshot import Snapshot, keys_of, pruned
from streamscale.sources.table import (
    FIELD_ID,
    MAPPED_NAMES,
    TableEntry,
    TableParquet,
    without_origins,
)
from streamscale.sources.where import Where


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
