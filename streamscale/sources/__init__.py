"""Turns anything a user passes into one schema and an ordered series of pieces."""

import os
from typing import Any

from streamscale.core.errors import UsageError
from streamscale.core.storage import Location, StorageOptions
from streamscale.sources.base import Hints, Piece, Source, Workers
from streamscale.sources.csv import CsvSource, csv
from streamscale.sources.dask_frame import DaskFrame
from streamscale.sources.delta import DeltaSnapshot
from streamscale.sources.folder import FolderSnapshot
from streamscale.sources.handles import DeltaHandle, IcebergHandle
from streamscale.sources.lake import Lake
from streamscale.sources.memory import is_instance, open_held
from streamscale.sources.snapshot import Snapshot
from streamscale.sources.where import Where

__all__ = [
    "Hints",
    "Lake",
    "Piece",
    "Source",
    "Where",
    "csv",
    "is_files",
    "is_portable",
    "open_source",
]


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
    from streamscale.sources.iceberg import IcebergSnapshot

    return IcebergSnapshot(loaded, snapshot)
