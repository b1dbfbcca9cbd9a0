"""Iceberg tables in a SQLite catalog, with the kinds of file that only other engines write."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyiceberg.typedef import Record
from pyroaring import BitMap


@contextmanager
def sqlite_catalog(folder, **properties):
    places = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}/warehouse"}
    with SqlCatalog("default", **places | properties) as catalog:
        catalog.create_namespace("db")
        yield catalog


def table_of(catalog, *parts, partition=(), name="db.t", **options):
    """One snapshot for each frame. `partition` has pairs of a column and its transform."""
    parts = [
        part.to_arrow() if isinstance(part, pl.DataFrame) else pa.table(part) for part in parts
    ]
    table = catalog.create_table(name, parts[0].schema, **options)
    with table.update_spec() as spec:
        for column, transform in partition:
            spec.add_field(column, transform)
    for part in parts:
        table.append(part)
    return table


def data_files(table):
    return [task.file for task in table.scan().plan_files()]


def delete_positions(table, positions, *, as_vectors=False, **facts):
    """Commit one file that deletes rows, given by data file, from a single partition."""
    path = Path(table.location().removeprefix("file://"), f"{uuid4().hex}-deletes")
    by_path = {file.file_path: rows for file, rows in positions.items()}
    if as_vectors:
        path.write_bytes(_puffin(by_path))
    else:
        pairs = [{"file_path": name, "pos": row} for name, rows in by_path.items() for row in rows]
        pq.write_table(pa.Table.from_pylist(pairs), path)
    usual = {
        "content": DataFileContent.POSITION_DELETES,
        "file_format": FileFormat.PUFFIN if as_vectors else FileFormat.PARQUET,
        "partition": next(iter(positions)).partition,
        "record_count": sum(map(len, by_path.values())),
    }
    file = DataFile.from_args(
        file_path=str(path), file_size_in_bytes=path.stat().st_size, **usual | facts
    )
    with (
        table.transaction() as transaction,
        _AppendDeletes(Operation.APPEND, transaction, table.io) as snapshot,
    ):
        snapshot.deletes = file


def append_listed(table, **facts):
    """Commit a data file that need not exist."""
    usual = {"content": DataFileContent.DATA, "partition": Record(), "record_count": 1}
    usual |= {"file_path": "/absent", "file_size_in_bytes": 1, "file_format": FileFormat.PARQUET}
    file = DataFile.from_args(**usual | facts)
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


class _DeletesWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES


class _AppendDeletes(_FastAppendFiles):
    def _manifests(self):
        metadata, output = self._transaction.table_metadata, self.new_manifest_output()
        known = metadata.spec(), metadata.schema(), output, self._snapshot_id, "deflate"
        with _DeletesWriter(*known) as writer:
            facts = {"status": ManifestEntryStatus.ADDED, "snapshot_id": self._snapshot_id}
            writer.add(ManifestEntry.from_args(data_file=self.deletes, **facts))
        return [writer.to_manifest_file(), *self._existing_manifests()]


def _puffin(positions):
    content, blobs = b"PFA1", []
    for path, rows in positions.items():
        body = b"\xd1\xd3\x39\x64" + (1).to_bytes(8, "little") + bytes(4) + BitMap(rows).serialize()
        blob = len(body).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
        blobs.append(
            {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            | {"offset": len(content), "length": len(blob)}
            | {"properties": {"referenced-data-file": path}}
        )
        content += blob
    footer = json.dumps({"blobs": blobs}).encode()
    return content + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1"
