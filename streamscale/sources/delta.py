"""Delta tables: the Parquet files that the log lists, less their deleted rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.core.errors import SourceError, listing
from streamscale.core.extras import needing_extra
from streamscale.core.storage import Location, StorageOptions
from streamscale.sources.footer import Footer, fingerprint
from streamscale.sources.listing import Entry
from streamscale.sources.parquet import Parquet
from streamscale.sources.snapshot import Snapshot, keys_of, pruned
from streamscale.sources.where import Where

_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


@dataclass(frozen=True, eq=False)
class DeltaEntry(Entry):
    """A file that needs the log to be read: `names` maps its columns to the table's."""

    names: Mapping[str, str]
    live: pl.Series | None


class DeltaSnapshot(Snapshot):
    """The newest version of a table. `keys` has the partition values of each entry.

    deltalake's own scan is not used, because it does not promise an order of rows.
    """

    def __init__(
        self, root: Location, id: str, schema: pa.Schema, entries: list[Entry], keys: pl.DataFrame
    ) -> None:
        self.root, self.identity, self.schema = root, id, schema
        self.formats = {"parquet": Parquet(), "delta": Delta()}
        self._entries, self._keys = entries, keys

    @classmethod
    def at(cls, root: Location, options: StorageOptions) -> Self | None:
        with root.reporting(SourceError, "read"):
            if not root.fs.isdir((root / "_delta_log").path):
                return None
            log = _open(root, options)
            schema = pa.schema(log.schema().to_arrow())
            actions = pl.DataFrame(log.get_add_actions(flatten=True)).sort("path")
            features = set(log.protocol().reader_features or ())
            paths = [unquote(path) for path in actions["path"]]
            masks = _masks(root, log, paths) if "deletionVectors" in features else {}
        names = {
            (field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode(): field.name
            for field in schema
        }
        is_mapped = any(stored != name for stored, name in names.items())
        if features - _KNOWN_FEATURES:
            raise _unsupported(root, f"the features {listing(features - _KNOWN_FEATURES)}")
        if is_mapped and any("struct<" in str(dtype) for dtype in schema.types):
            raise _unsupported(root, "column mapping inside structs")
        if any(re.search(r"^/|://|(^|/)\.\./", path) for path in paths):
            raise _unsupported(root, "files outside its folder")

        entries = [
            DeltaEntry(root / path, path, size, "delta", names, masks.get(path))
            if is_mapped or path in masks
            else Entry(root / path, path, size, "parquet")
            for path, size in zip(paths, actions["size_bytes"], strict=True)
        ]
        keys = {key: actions[f"partition.{key}"] for key in log.metadata().partition_columns}
        plain = pa.schema([field.remove_metadata() for field in schema])
        return cls(root, str(log.metadata().id), plain, entries, pl.DataFrame(keys))

    def files(self, where: Where | None) -> list[Entry]:
        return pruned(self._entries, self._keys, where)

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        return keys_of(files, self._entries, self._keys)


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


class Delta:
    """A footer's `details` are those of the Parquet file as it is stored."""

    def inspect(self, entry: Entry) -> Footer:
        assert isinstance(entry, DeltaEntry)
        stored = Parquet().inspect(entry)
        schema = pa.schema(
            [(entry.names[f.name], f.type) for f in stored.schema if f.name in entry.names]
        )
        footer = replace(
            stored,
            schema=schema,
            details=stored,
            sizes={entry.names.get(n, n): size for n, size in stored.sizes.items()},
        )
        if entry.live is None:
            return footer
        live = _padded(entry.live, sum(stored.groups))
        groups = tuple(
            int(live[a:b].sum()) for a, b in pairwise(accumulate(stored.groups, initial=0))
        )
        return replace(
            footer,
            groups=groups,
            fingerprint=fingerprint(
                stored.fingerprint.encode(), np.packbits(live.to_numpy()).tobytes()
            ),
        )

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        assert isinstance(entry, DeltaEntry)
        stored: Footer = footer.details
        columns = pa.schema(
            [field for field in stored.schema if entry.names.get(field.name) in wanted.names]
        )
        live = None if entry.live is None else _padded(entry.live, sum(stored.groups))
        start = sum(stored.groups[: groups.start])
        for table in Parquet().read(entry, stored, groups, columns, rows):
            named = table.rename_columns([entry.names[name] for name in table.column_names])
            yield named if live is None else named.filter(live.slice(start, len(table)).to_arrow())
            start += len(table)


def _padded(live: pl.Series, rows: int) -> pl.Series:
    """A deletion vector may stop after the last deleted row."""
    return live.extend_constant(True, rows - len(live))


def _open(root: Location, options: StorageOptions) -> Any:
    with needing_extra("delta", f"{root} is a Delta table, and reading one"):
        from deltalake import DeltaTable

    # The log is read by deltalake and the files by fsspec, which name their options differently.
    given = {**(options or {}), **(options or {}).get("client_kwargs", {})}
    named = {
        _S3_OPTIONS.get(name, name): str(value)
        for name, value in given.items()
        if isinstance(value, str | bool)
    }
    if named.get("aws_endpoint_url", "").startswith("http://"):
        named["aws_allow_http"] = "true"
    return DeltaTable(root.url, storage_options=named if root.remote else None)
