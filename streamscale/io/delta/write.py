"""Committing files to a Delta table, through deltalake."""

import json
import math
import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote
from uuid import uuid4

import polars as pl
import pyarrow as pa

from streamscale.base import storage
from streamscale.base.storage import UNFINISHED, Location, StorageOptions, files_in, prune, remove
from streamscale.errors import DataError, UsageError, WriteError, listing, needing_extra
from streamscale.io.delta import schemas
from streamscale.io.tables.destination import (
    ColumnStatistics,
    LiveFile,
    NewFile,
    TableDestination,
    TypeSystem,
    conflict,
    job_of,
)
from streamscale.io.tables.handles import DeltaHandle, deltalake_options

with needing_extra("delta", "Writing a Delta table"):
    from deltalake import (
        CommitProperties,
        DeltaTable,
        PostCommitHookProperties,
        Schema,
        write_deltalake,
    )
    from deltalake.exceptions import DeltaError
    from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

_VERSIONED = re.compile(r"([0-9]{20})\.(json|checkpoint\..+)")
# Until the first commit, this keeps readers from taking the folder for a plain lake.
_PLACEHOLDER = f"_delta_log/{UNFINISHED}"
# These patterns in a table's metadata show rules that a writer must apply to its rows or files.
_RULES = {
    r'"delta\.constraints\.|"delta\.invariants"': "constraints",
    r'"delta\.generationExpression"|"delta\.identity\.': "generated columns",
    r'"delta\.columnMapping\.mode": "(name|id)"': "column mapping",
    r'"delta\.enableRowTracking": "true"': "row tracking",
    r'"delta\.enableInCommitTimestamps": "true"': "in-commit timestamps",
}
# With these features, deltalake can commit and our files need nothing more, unless `_RULES` say so.
WRITABLE_FEATURES = {
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "checkpointProtection",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "inCommitTimestamp",
    "invariants",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_IDENTITY_PROTOCOL = 6  # This version lists no features, but implies identity columns.
_FEED_COLUMNS = {"_change_type", "_commit_version", "_commit_timestamp"}
_EPOCH = datetime(1970, 1, 1)


class DeltaDestination(TableDestination):
    types = TypeSystem(
        "Delta", {pa.int8(): pa.int8(), pa.int16(): pa.int16(), pa.uint8(): pa.int16()}
    )
    stores_keys, packs_differences = False, True

    def __init__(self, handle: DeltaHandle, options: StorageOptions) -> None:
        if handle.version is not None:
            raise UsageError("A write makes a new version, so its destination takes no version.")
        self.root = self.data_folder = handle.location(options)
        self.files, self._options = {}, partial(deltalake_options, self.root, options)
        with self.root.reporting(WriteError, "write to"):
            self._log = self._load()
            self.exists = self._log is not None
            if self._log is None:
                self._check_free()
                return
            self._check_rules(self._log)
            actions = pl.DataFrame(self._log.get_add_actions(flatten=True))
        self.files = {
            unquote(path): LiveFile(self.root / unquote(path), size, rows)
            for path, size, rows in actions.select("path", "size_bytes", "num_records").rows()
        }

    def __str__(self) -> str:
        return f"the Delta table {self.root}"

    def has_deleted_rows(self) -> bool:
        if self._log is None or "deletionVectors" not in _features(self._log):
            return False
        with self.root.reporting(WriteError, "read"):
            return any(batch.num_rows for batch in self._log.deletion_vectors())

    def can_partition_by(self, values: pa.ChunkedArray) -> bool:
        """Rule out empty text, which the log would spell like null."""
        return "" not in values.to_pylist()

    def prepare(self, schema: pa.Schema, keys: Sequence[str]) -> pa.Schema:
        spellings = {name.lower(): name for name in schema.names}
        if lost := [name for name in schema.names if spellings[name.lower()] != name]:
            raise DataError(
                f"Delta cannot tell the column {lost[0]!r} from {spellings[lost[0].lower()]!r}, "
                "since it ignores case. Rename one, or leave it out with columns (--columns)."
            )
        with self.root.reporting(WriteError, "write to"):
            self._schema, self._keys, log = Schema.from_arrow(schema), list(keys), self._log
        self.is_alike, self._declared = False, schema
        if log is None:
            return schema
        has_feed = log.metadata().configuration.get("delta.enableChangeDataFeed") == "true"
        if has_feed and (taken := _FEED_COLUMNS & spellings.keys()):
            raise WriteError(
                f"The change feed of {self} adds {listing(taken)}, so no column may have that "
                "name. Rename it, or leave it out with columns (--columns)."
            )
        old = json.loads(log.schema().to_json())
        new = schemas.inheriting(json.loads(self._schema.to_json()), old)
        self.is_alike = new == old and log.metadata().partition_columns == self._keys
        self._schema = Schema.from_json(json.dumps(new))
        self._declared = schemas.with_rules(schema, pa.schema(self._schema.to_arrow()))
        return self._declared

    def reserve(self, removed: Collection[str]) -> None:
        if self._log is None:
            with (self.root / _PLACEHOLDER).create():
                pass
        elif removed and self._log.metadata().configuration.get("delta.appendOnly") == "true":
            raise WriteError(f"The job would replace rows of {self}, which is append-only.")

    def release(self) -> None:
        if list(files_in(self.root)) == [_PLACEHOLDER]:
            remove(self.root, [_PLACEHOLDER])
            prune(self.root, keep_top=False)

    def has_moved_on(self) -> bool:
        with self.root.reporting(WriteError, "read"):
            if _state(latest := self._load()) != _state(self._log):
                return True
        self._log = latest  # The first one's credentials may have expired during the job.
        return False

    def commit(self, added: Sequence[NewFile], keys: pa.Table, removed: Collection[str]) -> None:
        now = time.time_ns() // 10**6
        texts = {name: list(map(_key_text, keys[name].to_pylist())) for name in self._keys}
        adds = [
            AddAction(
                file.path,
                file.size,
                {name: values[number] for name, values in texts.items()},
                now,
                data_change=True,
                stats=_statistics_text(file, self._declared),
            )
            for number, file in enumerate(added)
        ]
        # A second try would go on top of a commit that this job has not seen.
        once = CommitProperties(max_commit_retries=0)
        with self.root.reporting(WriteError, "commit to"):
            try:
                if self._log is None:
                    self._create(adds, once)
                    return
                is_whole = len(removed) == len(self.files)
                if is_whole and not self._transaction_can_overwrite(self._log):
                    _overwrite(self.root, self._log, self._schema, self._keys, adds)
                    return
                gone = [] if is_whole else _removals(self._log, removed, now)
                self._log.create_write_transaction(
                    [*adds, *gone],
                    "overwrite" if is_whole else "append",
                    self._schema,
                    self._keys,
                    commit_properties=once,
                )
            except (DeltaError, OSError):
                if self._was_overtaken(added):
                    raise conflict(self) from None
                raise

    def _was_overtaken(self, added: Sequence[NewFile]) -> bool:
        """Return whether another writer won. Our own commit may have landed and then failed."""
        if (log := self._load()) is None or _state(log) == _state(self._log):
            return False
        jobs = {job_of(file.path) for file in added}
        return jobs.isdisjoint(map(job_of, log.file_uris()))

    def _transaction_can_overwrite(self, log: DeltaTable) -> bool:
        """Return whether deltalake's own transaction would make a sound overwrite.

        It would ignore new keys, and add zoneless times without their feature. It also spells each
        removed path in its own way. Readers compare spellings, so they would keep a file that
        another writer spelt otherwise, such as an unescaped `city=Zürich`.
        """
        has_zoneless_times = '"timestamp_ntz"' in self._schema.to_json()
        paths = _paths_in(log)
        return (
            log.metadata().partition_columns == self._keys
            and (not has_zoneless_times or "timestampNtz" in _features(log))
            and all(_encoded(path) == spelt for path, spelt in paths.items())
        )

    def _create(self, adds: list[AddAction], properties: CommitProperties) -> None:
        create_table_with_add_actions(
            self.root.url,
            self._schema,
            adds,
            mode="error",
            partition_by=self._keys,
            storage_options=self._options(),
            commit_properties=properties,
        )
        remove(self.root, [_PLACEHOLDER])

    def _load(self) -> DeltaTable | None:
        if not set(files_in(self.root / "_delta_log")) - {UNFINISHED}:
            return None
        options = self._options()
        if not DeltaTable.is_deltatable(self.root.url, options):  # A first commit was killed.
            return None
        return DeltaTable(self.root.url, storage_options=options)

    def _check_free(self) -> None:
        """Refuse any file but those of a killed first write, since a vacuum would delete it."""
        if self.root.fs.isfile(self.root.path):
            raise WriteError(f"The destination {self.root} exists and is a file. Choose a folder.")
        others = [
            name
            for name in files_in(self.root)
            if not (job_of(name) or UNFINISHED in name or name.startswith("_delta_log/"))
            if not name.endswith(".DS_Store")
        ]
        if others:
            raise WriteError(
                f"{self.root} is not a Delta table, and holds {listing(others, most=3)}. Choose "
                "another folder."
            )

    def _check_rules(self, log: DeltaTable) -> None:
        settings = log.metadata().configuration
        described = json.dumps(settings) + log.schema().to_json()
        rules = [name for sign, name in _RULES.items() if re.search(sign, described, re.IGNORECASE)]
        protocol = log.protocol()
        features = {*(protocol.writer_features or ())} - WRITABLE_FEATURES
        if protocol.min_writer_version == _IDENTITY_PROTOCOL:
            features.add("identityColumns")
        rules += [f"the feature {name}" for name in sorted(features)]
        if rules:
            raise WriteError(
                f"The Delta table {self.root} has {' and '.join(rules)}, which streamscale cannot "
                "uphold. Write to another table."
            )


def _removals(table: DeltaTable, paths: Collection[str], now: int) -> list[RemoveAction]:
    """Return the actions that remove files. The change feed takes their rows' keys from these."""
    live, keys = pa.table(table.get_add_actions(flatten=True)), table.metadata().partition_columns
    columns = (
        live[name].to_pylist()
        for name in ("path", "size_bytes", *(f"partition.{key}" for key in keys))
    )
    facts = {unquote(path): rest for path, *rest in zip(*columns, strict=True)}
    return [
        RemoveAction(path, True, now, size, dict(zip(keys, map(_key_text, values), strict=True)))
        for path in paths
        for size, *values in [facts[path]]
    ]


def _paths_in(table: DeltaTable) -> dict[str, str]:
    """Return the path of each live file, with the log's spelling of it."""
    spelt = pa.table(table.get_add_actions())["path"].to_pylist()
    return {unquote(path): path for path in spelt}


def _encoded(path: str) -> str:
    """Spell one of our paths as deltalake does in the log."""
    return quote(path, safe="/=")


def _overwrite(
    root: Location, table: DeltaTable, schema: Schema, keys: list[str], adds: Sequence[AddAction]
) -> None:
    """Commit the version after `table`'s, or raise `FileExistsError` if that exists.

    deltalake changes partition keys or features only when it writes the rows itself. It therefore
    drafts an overwrite with no rows on a copy of the log, and we add our files to the draft and put
    it in the real log. deltalake still checks the protocol, and writes the metadata and removals.
    """
    version, spellings = table.version(), _paths_in(table)
    log, name = root / "_delta_log", f"{version + 1:020}.json"
    with TemporaryDirectory(prefix="streamscale-") as folder:
        copy = Path(folder) / log.name
        _copy_log(log, version, copy)
        write_deltalake(
            folder,
            pa.schema(schema.to_arrow()).empty_table(),
            mode="overwrite",
            schema_mode="overwrite",
            partition_by=keys,
            post_commithook_properties=PostCommitHookProperties(False, False),
        )
        actions = list(map(json.loads, (copy / name).read_bytes().splitlines()))
    for action in actions:
        action.get("commitInfo", {}).pop("operationMetrics", None)  # They count no added rows.
        if metadata := action.get("metaData"):  # By way of Arrow, notes on columns became text.
            metadata["schemaString"] = schema.to_json()
        if removal := action.get("remove"):
            removal["path"] = spellings[unquote(removal["path"])]
    lines = map(json.dumps, [*actions, *map(_added, adds)])
    _put_if_absent(log / name, "\n".join(lines).encode())


def _copy_log(log: Location, version: int, copy: Path) -> None:
    """Copy what a reader of that version needs: the last checkpoint and the commits since."""
    first = 0
    with suppress(FileNotFoundError, ValueError, KeyError):  # The pointer is only a hint.
        first = json.loads(log.fs.cat_file((log / "_last_checkpoint").path))["version"]
    (copy / "_sidecars").mkdir(parents=True)
    for name in files_in(log):
        found = _VERSIONED.fullmatch(name)
        if name.startswith("_sidecars/") or (found and first <= int(found[1]) <= version):
            log.fs.get_file((log / name).path, str(copy / name))


def _added(file: AddAction) -> dict[str, Any]:
    return {
        "add": {
            "path": _encoded(file.path),
            "partitionValues": file.partition_values,
            "size": file.size,
            "modificationTime": file.modification_time,
            "dataChange": file.data_change,
            "stats": file.stats,
        }
    }


def _put_if_absent(place: Location, content: bytes) -> None:
    """Create a file unless it exists. Delta's writers settle a race for a version by this alone."""
    if place.remote is not None:
        place.fs.pipe_file(place.path, content, mode="create")
        return
    hidden = place.parent / f".{uuid4().hex}{UNFINISHED}"
    try:
        Path(hidden.path).write_bytes(content)
        storage.sync([hidden.path])
        os.link(hidden.path, place.path)  # A rename would replace another writer's commit.
    finally:
        remove(place.parent, [hidden.name])
    storage.sync([place.parent.path])


def _features(log: DeltaTable) -> list[str]:
    return log.protocol().reader_features or []


def _state(log: DeltaTable | None) -> tuple[object, int] | None:
    return None if log is None else (log.metadata().id, log.version())


def _key_text(value: object) -> str | None:
    match value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case datetime(tzinfo=None):
            return value.isoformat(" ", "microseconds")
        case datetime():  # With no zone, Spark would read it in that of its session.
            return f"{value.replace(tzinfo=None).isoformat('T', 'microseconds')}Z"
        case Decimal():
            return f"{value:f}"
    return str(value)


def _statistics_text(file: NewFile, schema: pa.Schema) -> str:
    bounds = {
        name: pair
        for name, column in file.statistics.items()
        if (pair := _bounds(column, schema.field(name).type))
    }
    return json.dumps(
        {
            "numRecords": file.rows,
            "minValues": {name: low for name, (low, _) in bounds.items()},
            "maxValues": {name: high for name, (_, high) in bounds.items()},
            "nullCount": {name: column.nulls for name, column in file.statistics.items()},
        }
    )


def _bounds(column: ColumnStatistics, dtype: pa.DataType) -> tuple[Any, Any] | None:
    """Return the bounds, unless JSON cannot hold them or they would make readers skip NaNs."""
    if column.bounds is None or column.nans or pa.types.is_decimal(dtype):
        return None
    low, high = column.bounds
    try:
        if pa.types.is_date(dtype):
            return str(_EPOCH.date() + timedelta(low)), str(_EPOCH.date() + timedelta(high))
        if pa.types.is_timestamp(dtype):  # The log counts milliseconds.
            return _time_text(low // 1000, dtype), _time_text(-(-high // 1000), dtype)
    except OverflowError:
        return None
    return (
        None if pa.types.is_floating(dtype) and math.inf in (abs(low), abs(high)) else (low, high)
    )


def _time_text(milliseconds: int, dtype: pa.DataType) -> str:
    moment = _EPOCH + timedelta(milliseconds=milliseconds)
    return moment.isoformat(timespec="milliseconds") + ("Z" if dtype.tz else "")
