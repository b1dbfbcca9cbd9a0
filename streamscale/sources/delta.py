"""Delta tables: the Parquet files that the log lists, less their deleted rows."""

import json
import re
from collections.abc import Sequence
from typing import Any, Self
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from streamscale.core import spark
from streamscale.core.errors import SourceError, listing
from streamscale.core.nesting import children, with_children
from streamscale.core.storage import Location, StorageOptions
from streamscale.sources.handles import DeltaHandle
from streamscale.sources.listing import Entry
from streamscale.sources.snapshot import Snapshot, keys_of, pruned
from streamscale.sources.table import (
    FIELD_ID,
    STORED_NAME,
    TableEntry,
    TableParquet,
    without_origins,
)
from streamscale.sources.where import Where

_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
# By the table's mode of column mapping: the field's property that says where it is stored.
_MAPPINGS = {
    "name": (b"delta.columnMapping.physicalName", STORED_NAME),
    "id": (b"delta.columnMapping.id", FIELD_ID),
}


class DeltaSnapshot(Snapshot):
    """The newest version of a table.

    deltalake's own scan is not used, because it does not promise an order of rows.
    """

    def __init__(self, root: Location, log: Any) -> None:
        features, metadata = set(log.protocol().reader_features or ()), log.metadata()
        if unknown := features - _KNOWN_FEATURES:
            raise _unsupported(root, f"the features {listing(unknown)}")
        actions = pl.DataFrame(log.get_add_actions(flatten=True)).sort("path")
        paths = [unquote(path) for path in actions["path"]]
        if any(re.search(r"^/|^file:/|://|(^|/)\.\./", path) for path in paths):
            raise _unsupported(root, "files outside its folder")

        mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        mapped = pa.schema([_mapped(field, mode) for field in pa.schema(log.schema().to_arrow())])
        keys = metadata.partition_columns
        self.root, self.identity = root, str(metadata.id)
        self.schema = spark.noting_types(without_origins(mapped), _spark_schema(log))
        self.formats = {"parquet": TableParquet(mapped, self.schema, keys)}
        masks = _masks(root, log, paths) if "deletionVectors" in features else {}
        self._entries: list[Entry] = [
            TableEntry(root / path, path, size, "parquet", live=masks.get(path))
            for path, size in zip(paths, actions["size_bytes"], strict=True)
        ]
        self._keys = pl.DataFrame({key: actions[f"partition.{key}"] for key in keys})

    @classmethod
    def of(cls, table: DeltaHandle, options: StorageOptions) -> Self:
        root = table.location(options)
        with root.reporting(SourceError, "read"):
            return cls(root, table.load(options))

    def files(self, where: Where | None) -> list[Entry]:
        return pruned(self._entries, self._keys, where)

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        return keys_of(files, self._entries, self._keys)


def _mapped(field: pa.Field, mode: str) -> pa.Field:
    """The field, with where it is stored said as `TableParquet` wants it."""
    if inner := [_mapped(child, mode) for child in children(field.type)]:
        field = field.with_type(with_children(field.type, inner))
    theirs, ours = _MAPPINGS.get(mode, (None, None))
    origin = (field.metadata or {}).get(theirs)
    return field.remove_metadata() if origin is None else field.with_metadata({ours: origin})


def _spark_schema(log: Any) -> str:
    """The log's schema is Spark's, with properties that mean nothing outside the table."""

    def outside(entries: dict[str, Any]) -> dict[str, Any]:
        own = ("delta.", "parquet.field.")
        return {key: value for key, value in entries.items() if not key.startswith(own)}

    return json.dumps(json.loads(log.schema().to_json(), object_hook=outside))


def _masks(root: Location, log: Any, paths: list[str]) -> dict[str, pl.Series]:
    """Which rows are live, by the path of each file that has deleted ones."""
    vectors, known, masks = pl.DataFrame(log.deletion_vectors()), set(paths), {}
    for url, live in zip(vectors["filepath"], vectors["selection_vector"], strict=True):
        parts = unquote(url).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        if (path := next((ending for ending in endings if ending in known), None)) is None:
            raise _unsupported(root, "deletion vectors for files outside its folder")
        masks[path] = live
    return masks


def _unsupported(root: Location, what: str) -> SourceError:
    return SourceError(
        f"The Delta table {root} uses {what}. Pass deltalake.DeltaTable(path).scan() instead."
    )
