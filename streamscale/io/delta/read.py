"""Reading a Delta table: the Parquet files that its log lists, without their deleted rows."""

import json
import re
from itertools import chain
from typing import Any, Self
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import children, with_children
from streamscale.base.storage import Location, StorageOptions
from streamscale.errors import SourceError, listing
from streamscale.io.lake.snapshot import Snapshot
from streamscale.io.source import TableVersion
from streamscale.io.spark import types
from streamscale.io.tables.handles import DeltaHandle
from streamscale.io.tables.ranges import Ranges
from streamscale.io.tables.read import (
    FIELD_ID,
    STORED_NAME,
    Deletes,
    TableEntry,
    TableParquet,
    without_origins,
)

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
_CUT_TEXT_BYTES = 32  # A bound of this length may be only the start of the greatest text.
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
# For each mode of column mapping, Delta's and our property that says where a field is stored.
_MAPPINGS = {
    "name": (_PHYSICAL_NAME, STORED_NAME),
    "id": (b"delta.columnMapping.id", FIELD_ID),
}


class DeltaSnapshot(Snapshot):
    """One version of a table.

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
        logged = pa.schema(log.schema().to_arrow())
        mapped = pa.schema([_mapped(field, mode) for field in logged])
        keys = metadata.partition_columns
        self.root, self._ranges = root, self._logged_ranges
        self.version = TableVersion("Delta", str(root), str(metadata.id), log.version())
        self.schema = types.noting_types(without_origins(mapped), _spark_schema(log))
        reader = TableParquet(mapped, self.schema, keys)
        self.formats = {"parquet": reader}
        self._keys = pl.DataFrame({key: actions[f"partition.{key}"] for key in keys})
        partitions = self._keys.rows() if keys else [()] * len(paths)
        deletes = _deletes(root, log, set(paths)) if "deletionVectors" in features else {}
        self._entries = [
            TableEntry(
                root / path,
                path,
                size,
                "parquet",
                layout=reader.layout,
                fills={},
                partition=partition,
                deletes=deletes.get(path),
            )
            for path, size, partition in zip(paths, actions["size_bytes"], partitions, strict=True)
        ]
        self._actions = actions
        self._physical_names = {field.name: _physical_name(field, mode) for field in logged}
        self._is_widened = any(feature.startswith("typeWidening") for feature in features)

    @classmethod
    def of(cls, table: DeltaHandle, options: StorageOptions) -> Self:
        root = table.location(options)
        if not table.exists(options):
            raise SourceError(f"There is no Delta table at {root}.")
        with root.reporting(SourceError, "read"):
            return cls(root, table.load(options))

    def _logged_ranges(self, name: str) -> Ranges | None:
        """Return the log's bounds, which are JSON, as far as no writer's rounding matters."""
        physical = self._physical_names.get(name)
        if physical is None or "." in physical:  # A dot may also lead into a struct.
            return None
        lower, upper = (
            self._actions.get_column(f"{end}.{physical}", default=None) for end in ("min", "max")
        )
        if lower is None or upper is None:
            return None
        dtype = lower.dtype
        if dtype.is_integer() or dtype == pl.Date:
            return Ranges(lower, upper)
        if dtype == pl.String:
            return Ranges(lower, upper.set(upper.str.len_bytes() >= _CUT_TEXT_BYTES, None))
        if self._is_widened:
            return None
        if dtype == pl.Datetime:
            return Ranges(lower.dt.offset_by("-1ms"), upper.dt.offset_by("1ms"))
        return Ranges(lower.fill_nan(None), upper.clear(len(upper))) if dtype.is_float() else None


def _physical_name(field: pa.Field, mode: str) -> str:
    """Return the name of a field's statistics, whether files are mapped by name or by id."""
    physical = (field.metadata or {}).get(_PHYSICAL_NAME) if mode in _MAPPINGS else None
    return str(physical.decode() if physical else field.name)


def _mapped(field: pa.Field, mode: str) -> pa.Field:
    """Return the field with the metadata that tells `TableParquet` where it is stored."""
    if inner := [_mapped(child, mode) for child in children(field.type)]:
        field = field.with_type(with_children(field.type, inner))
    theirs, ours = _MAPPINGS.get(mode, (None, None))
    origin = (field.metadata or {}).get(theirs)
    return field.remove_metadata() if origin is None else field.with_metadata({ours: origin})


def _spark_schema(log: Any) -> str:
    """Return the log's schema, which is Spark's, without the table's own properties."""

    def outside(entries: dict[str, Any]) -> dict[str, Any]:
        own = ("delta.", "parquet.field.")
        return {key: value for key, value in entries.items() if not key.startswith(own)}

    return json.dumps(json.loads(log.schema().to_json(), object_hook=outside))


def _deletes(root: Location, log: Any, known: set[str]) -> dict[str, Deletes]:
    """Return the deleted rows of each file that has any, by its path."""
    deletes, batches = {}, map(pl.DataFrame, log.deletion_vectors())
    pairs = (zip(batch["filepath"], batch["selection_vector"], strict=True) for batch in batches)
    folder = unquote(log.table_uri).rstrip("/") + "/"
    for url, live in chain.from_iterable(pairs):
        if (path := unquote(url).removeprefix(folder)) not in known:
            raise _unsupported(root, "deletion vectors for files outside its folder")
        deletes[path] = Deletes.of(~live.to_numpy())
    return deletes


def _unsupported(root: Location, what: str) -> SourceError:
    return SourceError(
        f"The Delta table {root} uses {what}. Pass deltalake.DeltaTable(path).scan() instead."
    )
