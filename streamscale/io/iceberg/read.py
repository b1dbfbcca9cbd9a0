"""Reading one snapshot of an Iceberg table: its Parquet files, their bounds and their deleted rows.

Importing this module needs the extra `iceberg`. Workers never import it.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyiceberg import transforms, types
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.types import IcebergType, NestedField
from pyiceberg.utils.properties import get_first_property_value

from streamscale.base.arrow import children, with_children
from streamscale.base.storage import Location, reporting, secrets_in
from streamscale.errors import SourceError, listing, needing_extra
from streamscale.io.filter import Where
from streamscale.io.lake.files import Entry
from streamscale.io.lake.snapshot import Snapshot
from streamscale.io.parquet.chunks import readable_as_codes
from streamscale.io.parquet.decode import READING
from streamscale.io.source import TableVersion
from streamscale.io.tables.ranges import Ranges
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
_INTEGERS = (types.IntegerType, types.LongType)
_FLOATS = (types.FloatType, types.DoubleType)
_TICKS: dict[type, str] = {
    types.DateType: "D",
    types.TimestampType: "us",
    types.TimestamptzType: "us",
}
_KEYS = (*_INTEGERS, *_TICKS, types.StringType, types.BooleanType, types.DecimalType)
_PERIODS: dict[type, str] = {
    transforms.YearTransform: "Y",
    transforms.MonthTransform: "M",
    transforms.DayTransform: "D",
    transforms.HourTransform: "h",
}


class IcebergSnapshot(Snapshot):
    """One version of a table.

    As in PyIceberg, a snapshot that is named has the schema of its time, and files are in the order
    of the manifests. PyIceberg's own scan is not used, because it holds whole files and runs in one
    process.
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
            manifests = _Manifests(files, schema, table.specs())
            self._keys, self._ranges = manifests.keys(), manifests.ranges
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
                    fills=defaults | manifests.fills(file),
                )
                for file, (place, name) in zip(files, named, strict=True)
            ]
        self._tasks = dict(zip((entry.name for entry in self._entries), tasks, strict=True))

    def files(self, where: Where | None) -> list[Entry]:
        with self._reporting():
            entries = cast(list[TableEntry], super().files(where))
            deletes = _deletes_of([self._tasks[entry.name] for entry in entries], self._table.io)
        return [replace(entry, deletes=own) for entry, own in zip(entries, deletes, strict=True)]

    def _reporting(self) -> AbstractContextManager[None]:
        subject = f"the Iceberg table {self._name}"
        return reporting(subject, self._table.io.properties, SourceError, "read")


class Places:
    """Turns the URLs in a table's metadata into locations, with the table's credentials."""

    def __init__(self, table: Table) -> None:
        self._properties = table.io.properties
        self._store = cache(self._open_store)
        self.root = self._location(table.location())
        self._folders = [f"{folder.url}/" for folder in (self.root / "data", self.root)]

    def of(self, url: str) -> tuple[Location, str]:
        """Return a file and its name, which is its path below the data folder if it lies there."""
        place = self._location(url)
        inside = (place.url[len(top) :] for top in self._folders if place.url.startswith(top))
        return place, next(inside, place.path.lstrip("/"))

    def of_all(self, urls: Iterable[str]) -> list[tuple[Location, str]]:
        """Apply `of`. Files that would share a name, as `data/a` and `a`, keep their paths."""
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
                from streamscale.base.s3.roles import with_role
        remote = FsspecFileIO(self._properties).get_fs(scheme, host)
        setting = partial(get_first_property_value, self._properties)
        # PyIceberg assumes a role only with PyArrow's filesystem, and not with fsspec's.
        if scheme == "s3" and (role := setting("s3.role-arn", "client.role-arn")):
            remote = with_role(
                remote, role, setting("s3.role-session-name", "client.role-session-name")
            )
        remote.invalidate_cache()  # Another process may have written since it was last used.
        return Location("", remote, tuple(secrets_in(self._properties)))


def _deletes_of(tasks: Sequence[FileScanTask], io: FileIO) -> list[Deletes | None]:
    """Return each task's deleted rows. A file of deletes is read once for all its data files."""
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
    """Yield paths of data files, each with some of its deleted rows."""
    with io.new_input(file.file_path).open() as opened:
        if file.file_format == FileFormat.PUFFIN:
            for vector in deletion_vectors_from_puffin_file(PuffinFile(opened.read())):
                yield vector.referenced_data_file, vector.to_vector().to_numpy().astype(np.int64)
            return
        metadata = pq.ParquetFile(opened).metadata
        coded = readable_as_codes(["file_path"], metadata, range(metadata.num_row_groups))
        stored = pq.ParquetFile(opened, metadata=metadata, read_dictionary=coded, **READING)
        for batch in stored.iter_batches(TUNING.batch_rows, columns=["file_path", "pos"]):
            for (path,), rows in pl.DataFrame(batch).group_by("file_path"):
                yield path, rows["pos"].to_numpy()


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
    """Return the schema with the metadata that tells `TableParquet` where fields are stored."""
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
    """Return what each field holds in the files that were written before it was added."""
    fields = index_by_id(schema).values()
    return {f.field_id: f.initial_default for f in fields if f.initial_default is not None}


class _Manifests:
    """What a table's manifests say of the values in its files: partitions and bounds."""

    def __init__(
        self, files: Sequence[DataFile], schema: Schema, specs: Mapping[int, PartitionSpec]
    ) -> None:
        self._files, self._specs = files, specs
        self._fields = {field.name: field for field in schema.fields}

    def fills(self, file: DataFile) -> dict[int, object]:
        """Return, by field id, the partition values that replace columns which the file lacks."""
        return {id: value for id, value in self._identities(file).items() if value is not None}

    def keys(self) -> pl.DataFrame:
        """Return the columns by which every file is partitioned, whatever its spec."""
        identities = list(map(self._identities, self._files))
        first = identities[0] if identities else {}
        by_id = {field.field_id: field for field in self._fields.values()}
        columns: dict[str, Any] = {}
        for field in (by_id[id] for id in first if id in by_id):
            pairs = zip(self._files, identities, strict=True)
            is_key = all(_is_constant(file, field.field_id, own) for file, own in pairs)
            if is_key and isinstance(field.field_type, _KEYS):
                columns[field.name] = _series([own[field.field_id] for own in identities], field)
        return pl.DataFrame(columns)

    def ranges(self, name: str) -> Ranges | None:
        field = self._fields.get(name)
        if field is None or not isinstance(field.field_type, _KEYS + _FLOATS):
            return None
        lowers, uppers = [], []
        for file in self._files:
            known = [_recorded(file, field)]
            known += [_spanned(*pair, field.field_type) for pair in self._partitions(file, field)]
            lowers.append(max((low for low, _ in known if low is not None), default=None))
            uppers.append(min((high for _, high in known if high is not None), default=None))
        may_hold = partial(self._may_hold, field)
        return Ranges(_series(lowers, field), _series(uppers, field), may_hold)

    def _may_hold(self, field: NestedField, value: Any) -> pl.Series:
        """Return which files may hold a value, by the one bucket that it belongs to."""
        if isinstance(value, int) and value.bit_length() > 63:
            return pl.Series([True])
        return pl.Series(
            all(
                transform.transform(field.field_type)(value) == partition
                for transform, partition in self._partitions(file, field)
                if isinstance(transform, transforms.BucketTransform | transforms.TruncateTransform)
            )
            for file in self._files
        )

    def _partitions(self, file: DataFile, field: NestedField) -> Iterator[tuple[Any, Any]]:
        """Yield the transforms of a column that partition the file, with their known values."""
        for place, part in enumerate(self._specs[file.spec_id].fields):
            if part.source_id == field.field_id and file.partition[place] is not None:
                yield part.transform, file.partition[place]

    def _identities(self, file: DataFile) -> dict[int, Any]:
        return {
            part.source_id: file.partition[place]
            for place, part in enumerate(self._specs[file.spec_id].fields)
            if isinstance(part.transform, transforms.IdentityTransform)
        }


def _is_constant(file: DataFile, id: int, identities: Mapping[int, Any]) -> bool:
    """Return whether a file has one value of a partition key.

    `add_files` takes a partition value from the bounds, which overlook nulls or are absent.
    """
    nulls = (file.null_value_counts or {}).get(id, 0)
    return id in identities and nulls == (file.record_count if identities[id] is None else 0)


def _recorded(file: DataFile, field: NestedField) -> tuple[Any, Any]:
    stored = [(side or {}).get(field.field_id) for side in (file.lower_bounds, file.upper_bounds)]
    lower, upper = (None if raw is None else _decoded(raw, field.field_type) for raw in stored)
    if isinstance(field.field_type, _FLOATS):
        if any(bound is not None and math.isnan(bound) for bound in (lower, upper)):
            return None, None
        if (file.nan_value_counts or {}).get(field.field_id) != 0:
            return lower, None
    return lower, upper


def _decoded(raw: bytes, dtype: IcebergType) -> Any:
    """Decode a bound, which keeps the type that its column had when the file was written."""
    if len(raw) == 4 and isinstance(dtype, types.LongType):
        dtype = types.IntegerType()
    elif len(raw) == 4 and isinstance(dtype, types.DoubleType):
        dtype = types.FloatType()
    elif len(raw) == 4 and isinstance(dtype, types.TimestampType):
        return None
    return from_bytes(dtype, raw) if isinstance(dtype, types.PrimitiveType) else None


def _spanned(transform: Any, value: Any, dtype: IcebergType) -> tuple[Any, Any]:
    """Return the least and the greatest value that fall in a partition."""
    if isinstance(transform, transforms.IdentityTransform) and not isinstance(dtype, _FLOATS):
        return value, value
    if isinstance(transform, transforms.TruncateTransform) and isinstance(dtype, _INTEGERS):
        last = value + transform.width - 1
        return (value, last) if last <= dtype.max else (None, None)  # The least values wrap round.
    period, tick = _PERIODS.get(type(transform)), _TICKS.get(type(dtype))
    if period and tick and value > 0:  # Early writers put times before 1970 one period too late.
        ends = np.array([value, value + 1], f"datetime64[{period}]").astype(f"datetime64[{tick}]")
        start, stop = ends.astype(np.int64).tolist()
        return start, stop - 1
    return None, None


def _series(values: list[Any], field: NestedField) -> pl.Series:
    return pl.Series(pa.array(values, schema_to_pyarrow(field.field_type)))
