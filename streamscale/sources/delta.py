"""Delta tables: the Parquet files that the log lists, less their deleted rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.errors import SourceError
from streamscale.extras import needing_extra
from streamscale.sources.footer import Footer, fingerprint
from streamscale.sources.listing import Entry
from streamscale.sources.parquet import Parquet
from streamscale.storage import Location, StorageOptions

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


def is_table(place: Location) -> bool:
    with place.reporting(SourceError, "list"):
        return bool(place.fs.isdir((place / "_delta_log").path))


def live_files(
    root: Location, options: StorageOptions
) -> tuple[list[Entry], pl.DataFrame, pa.Schema]:
    """The files of the newest version, their partition values, and the table's schema.

    deltalake's own scan is not used, because it does not promise an order of rows.
    """
    with root.reporting(SourceError, "read the Delta table"):
        table = _open(root, options)
        schema = pa.schema(table.schema().to_arrow())
        actions = pl.DataFrame(table.get_add_actions(flatten=True)).sort("path")
        features = set(table.protocol().reader_features or ())
        vectors = pl.DataFrame(table.deletion_vectors()) if "deletionVectors" in features else None
    names = {
        (f.metadata or {}).get(_PHYSICAL_NAME, f.name.encode()).decode(): f.name for f in schema
    }
    is_mapped = any(stored != name for stored, name in names.items())
    paths = [unquote(path) for path in actions["path"]]
    if (
        features - _KNOWN_FEATURES
        or (is_mapped and "struct<" in str(schema.types))
        or any(path.startswith("/") or "://" in path or ".." in path.split("/") for path in paths)
    ):
        raise SourceError(
            f"The Delta table {root} uses renamed struct fields, files outside its folder, or a "
            "newer feature. Pass deltalake.DeltaTable(path).scan() instead."
        )

    masks = (
        {}
        if vectors is None
        else {
            unquote(url).rpartition("/")[2]: (unquote(url), vectors["selection_vector"][row])
            for row, url in enumerate(vectors["filepath"])
        }
    )
    entries: list[Entry] = []
    for path, size in zip(paths, actions["size_bytes"], strict=True):
        url, live = masks.get(path.rpartition("/")[2], ("", None))
        live = live if url.endswith(f"/{path}") else None
        is_plain = live is None and not is_mapped
        entries.append(
            Entry(root / path, path, size, "parquet")
            if is_plain
            else DeltaEntry(root / path, path, size, "delta", names, live)
        )
    if sum(isinstance(e, DeltaEntry) and e.live is not None for e in entries) != (
        0 if vectors is None else len(vectors)
    ):
        raise SourceError(
            f"The deletion vectors of {root} cannot be matched to its files. Pass "
            "deltalake.DeltaTable(path).scan() instead."
        )
    keys = pl.DataFrame(
        {key: actions[f"partition.{key}"] for key in table.metadata().partition_columns}
    )
    return entries, keys, pa.schema([field.remove_metadata() for field in schema])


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
            cells={entry.names.get(n, n): size for n, size in stored.cells.items()},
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
        self, entry: Entry, footer: Footer, groups: range, columns: Sequence[str], rows: int
    ) -> Iterator[pa.Table]:
        assert isinstance(entry, DeltaEntry)
        stored: Footer = footer.details
        wanted = [physical for physical, name in entry.names.items() if name in columns]
        live = None if entry.live is None else _padded(entry.live, sum(stored.groups))
        start = sum(stored.groups[: groups.start])
        for table in Parquet().read(entry, stored, groups, wanted, rows):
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
