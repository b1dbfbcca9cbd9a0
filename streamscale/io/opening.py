"""Turns anything a user passes into one schema and an ordered series of pieces."""

import os
from typing import Any

from streamscale.base.storage import Location, StorageOptions
from streamscale.errors import UsageError
from streamscale.io.csv import CsvSource
from streamscale.io.delta.read import DeltaSnapshot
from streamscale.io.filter import Where
from streamscale.io.frames import DaskFrame, is_instance, open_held
from streamscale.io.lake.folder import FolderSnapshot
from streamscale.io.lake.lake import Lake
from streamscale.io.lake.snapshot import Snapshot
from streamscale.io.source import Hints, Source, Workers
from streamscale.io.tables.handles import DeltaHandle, IcebergHandle


def is_files(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike | CsvSource) or _is_table(data)


def is_portable(data: object) -> bool:
    """Whether other processes could read the source for themselves."""
    return is_files(data) or is_instance(data, "dask.dataframe", "DataFrame")


def open_source(
    data: Any,
    *,
    where: Where | None,
    hints: Hints,
    storage_options: StorageOptions,
    workers: Workers,
) -> Source:
    """`where` only prunes partitions here. Whoever reads the pieces applies it to rows."""
    if is_instance(data, "dask.dataframe", "DataFrame"):
        return DaskFrame(data)
    if isinstance(data, list | tuple) and any(map(_is_table, data)):
        raise UsageError("A table is a whole source. Pass it alone, or fit each and then merge.")
    if not is_files(data):
        return open_held(data, hints)
    if _is_table(data):
        table = _snapshot_of(data, storage_options)
        return Lake.open(table, [table.root], where=where, hints=hints, csv=None, workers=workers)
    paths: Any
    paths, options = (data.path, data.options) if isinstance(data, CsvSource) else (data, None)
    listed = paths if isinstance(paths, list | tuple) else [paths]
    places = [Location.of(path, storage_options) for path in listed]
    if not places:
        raise UsageError("The list of paths is empty.")
    snapshot: Snapshot
    if len(places) == 1 and (folder := DeltaHandle(listed[0])).exists(storage_options):
        snapshot = DeltaSnapshot.of(folder, storage_options)
    else:
        snapshot = FolderSnapshot(places, hints, options)
    return Lake.open(snapshot, places, where=where, hints=hints, csv=options, workers=workers)


def _is_table(data: object) -> bool:
    is_handle = isinstance(data, DeltaHandle | IcebergHandle)
    return is_handle or is_instance(data, "pyiceberg.table", "Table")


def _snapshot_of(table: Any, options: StorageOptions) -> Snapshot:
    if isinstance(table, DeltaHandle):
        return DeltaSnapshot.of(table, options)
    is_handle = isinstance(table, IcebergHandle)
    loaded, snapshot = (table.load(), table.snapshot) if is_handle else (table, None)
    from streamscale.io.iceberg.read import IcebergSnapshot

    return IcebergSnapshot(loaded, snapshot)
