"""Committing files to an Iceberg table, through PyIceberg."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import pyarrow as pa

from streamscale.base.arrow import children, with_children
from streamscale.errors import UsageError, WriteError, needing_extra
from streamscale.io.tables.destination import (
    LiveFile,
    NewFile,
    TableDestination,
    TypeSystem,
    conflict,
)
from streamscale.io.tables.handles import IcebergHandle
from streamscale.io.tables.read import FIELD_ID

with needing_extra("iceberg", "Writing an Iceberg table"):
    from pyiceberg import exceptions
    from pyiceberg.conversions import to_bytes
    from pyiceberg.expressions import AlwaysTrue
    from pyiceberg.io.pyarrow import pyarrow_to_schema, schema_to_pyarrow
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.partitioning import PARTITION_FIELD_ID_START, PartitionField, PartitionSpec
    from pyiceberg.schema import Schema
    from pyiceberg.table import Table, TableProperties, Transaction
    from pyiceberg.table.metadata import TableMetadata
    from pyiceberg.table.update import (
        AddSchemaUpdate,
        AssertCurrentSchemaId,
        AssertLastAssignedFieldId,
        SetCurrentSchemaUpdate,
        TableUpdate,
    )
    from pyiceberg.transforms import IdentityTransform, VoidTransform
    from pyiceberg.typedef import Record
    from pyiceberg.types import DoubleType, FloatType, PrimitiveType

    from streamscale.io.iceberg.read import Places
    from streamscale.io.iceberg.schemas import evolved, lost_fields

_NEWEST_FORMAT = 2
_JUST_ADDED = -1  # In a commit, this stands for the id of the schema that it adds.
_TIMES = (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))


class IcebergDestination(TableDestination):
    types = TypeSystem("Iceberg", dict.fromkeys(_TIMES, pa.time64("us")))
    stores_keys = True
    packs_differences = False  # Spark's vectorized reader fails on them before Iceberg 1.10.

    def __init__(self, handle: IcebergHandle) -> None:
        if handle.snapshot is not None:
            raise UsageError("A write makes a new snapshot, so its destination takes no snapshot.")
        self._handle, self._catalog = handle, handle.load_catalog()
        with handle.reporting(WriteError, "write to"):
            self._table = table = self._load()
            self.exists = table is not None
            self._tasks, self.files = {}, {}
            if table is not None:
                if (version := table.metadata.format_version) > _NEWEST_FORMAT:
                    raise ValueError(
                        f"it has format version {version}, which PyIceberg cannot write"
                    )
                places = Places(table)
                self.root = places.root
                self._tasks = {task.file.file_path: task for task in table.scan().plan_files()}
                self.files = {
                    url: LiveFile(
                        places.of(url)[0], task.file.file_size_in_bytes, task.file.record_count
                    )
                    for url, task in self._tasks.items()
                }

    def __str__(self) -> str:
        return f"the Iceberg table {self._handle.name}"

    def has_deleted_rows(self) -> bool:
        return any(task.delete_files for task in self._tasks.values())

    def can_partition_by(self, values: pa.ChunkedArray) -> bool:
        return True

    def prepare(self, schema: pa.Schema, keys: Sequence[str]) -> pa.Schema:
        with self._handle.reporting(WriteError, "write to"):
            ids = count(1)
            self._schema = pyarrow_to_schema(pa.schema(_numbered(field, ids) for field in schema))
            self._keys, table = list(keys), self._table
            if table is not None:
                unused = count(table.metadata.last_column_id + 1)
                self._schema = evolved(self._schema, table.schema(), unused)
            self.is_alike = table is not None and self._describes(table.metadata)
            # Nothing of it is committed yet, but it settles the ids that the files must carry.
            self._draft = self._creation() if table is None else self._reshaped(table.transaction())
            draft = self._draft._table  # Only it has the credentials that a catalog lends.
            places, self._data_url = Places(draft), draft.location_provider().data_path.rstrip("/")
            self.root, (self.data_folder, _) = places.root, places.of(self._data_url)
            return schema_to_pyarrow(self._draft.table_metadata.schema())

    def reserve(self, removed: Collection[str]) -> None:
        pass

    def release(self) -> None:
        pass

    def has_moved_on(self) -> bool:
        with self._handle.reporting(WriteError, "read"):
            return _state(self._load()) != _state(self._table)

    def commit(self, added: Sequence[NewFile], keys: pa.Table, removed: Collection[str]) -> None:
        with self._handle.reporting(WriteError, "commit to"):
            transaction = self._draft
            if self._table is not None:
                # This changes only our copy. A retry would go on top of a commit we have not seen.
                self._table.metadata.properties[TableProperties.COMMIT_NUM_RETRIES] = "0"
                if not self.is_alike:  # Old files can be removed only under their own schema.
                    transaction, removed = self._reshaped(_emptied(self._table.transaction())), ()
            metadata, update = transaction.table_metadata, transaction.update_snapshot()
            partitions = [
                [None] * len(added)
                if field.transform == VoidTransform()
                else _partition_values(keys[metadata.schema().find_column_name(field.source_id)])
                for field in metadata.spec().fields
            ]
            with update.overwrite() if removed else update.fast_append() as snapshot:
                for url in removed:
                    snapshot.delete_data_file(self._tasks[url].file)
                for number, file in enumerate(added):
                    partition = Record(*(values[number] for values in partitions))
                    snapshot.append_data_file(self._described(file, partition, metadata))
            try:
                transaction.commit_transaction()
            except (exceptions.CommitFailedException, exceptions.TableAlreadyExistsError):
                raise conflict(self) from None

    def _load(self) -> Table | None:
        try:
            return self._catalog.load_table(self._handle.name)
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None

    def _creation(self) -> Transaction:
        name, schema = self._handle.name, self._schema
        if not (namespace := self._catalog.namespace_from(name)):
            raise UsageError(f"A new Iceberg table needs a namespace, as in 'features.{name}'.")
        if not self._catalog.namespace_exists(namespace):
            self._catalog.create_namespace_if_not_exists(namespace)
        fields = (
            PartitionField(schema.find_field(key).field_id, number, IdentityTransform(), key)
            for number, key in enumerate(self._keys, PARTITION_FIELD_ID_START)
        )
        spec = PartitionSpec(*fields)
        return self._catalog.create_table_transaction(name, schema, partition_spec=spec)

    def _describes(self, metadata: TableMetadata) -> bool:
        return _is_same(metadata.schema(), self._schema) and _keys_of(metadata) == self._keys

    def _reshaped(self, transaction: Transaction) -> Transaction:
        """Give the table the new columns and keys."""
        before = transaction.table_metadata
        lost = lost_fields(self._schema, before.schema())
        self._check_keys_stay(before, lost)
        if any(field.source_id in lost for field in before.sort_order().fields):
            transaction.update_sort_order().commit()  # With no fields, the table is unsorted.
        is_repartitioned = _keys_of(before) != self._keys
        if is_repartitioned:
            with transaction.update_spec() as spec:
                for partition in _partitions(before):
                    spec.remove_field(partition.name)
        if not _is_same(before.schema(), self._schema):
            _set_schema(transaction, self._schema)
        if is_repartitioned:
            with transaction.update_spec() as spec:
                for key in self._keys:
                    spec.add_identity(key)
        after = transaction.table_metadata
        voids = (x for x in after.spec().fields if x.transform == VoidTransform())
        if any(after.schema().find_field(field.source_id).required for field in voids):
            raise WriteError(
                f"In format version 1, PyIceberg cannot write to {self} once a required column is "
                "no longer a partition key. Upgrade the table to version 2."
            )
        return transaction

    def _check_keys_stay(self, metadata: TableMetadata, lost: Mapping[int, str]) -> None:
        """Refuse to lose a column that any spec names. Old snapshots keep their specs alive."""
        for partition in (field for spec in metadata.partition_specs for field in spec.fields):
            if name := lost.get(partition.source_id):
                raise WriteError(
                    f"Column {name!r} is or was a partition key of {self}. Without it, or with a "
                    "new type for it, other engines could not read the table. Keep the column as "
                    "it is, or write to another table."
                )
            namesakes = (x for x in self._schema.fields if x.name == partition.name)
            if any(field.field_id != partition.source_id for field in namesakes):
                raise WriteError(
                    f"{partition.name!r} is or was a partition key of {self}, so no new column may "
                    "have that name. Rename the column, or write to another table."
                )

    def _described(self, file: NewFile, partition: Record, metadata: TableMetadata) -> DataFile:
        schema = metadata.schema()
        nulls, nans, lower, upper = {}, {}, {}, {}
        for name, column in file.statistics.items():
            field = schema.find_field(name)
            nulls[field.field_id] = column.nulls
            if isinstance(field.field_type, FloatType | DoubleType):
                nans[field.field_id] = column.nans
            if column.bounds is not None:
                assert isinstance(field.field_type, PrimitiveType)
                low, high = (to_bytes(field.field_type, bound) for bound in column.bounds)
                lower[field.field_id], upper[field.field_id] = low, high
        return DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=f"{self._data_url}/{file.path}",
            file_format=FileFormat.PARQUET,
            partition=partition,
            record_count=file.rows,
            file_size_in_bytes=file.size,
            value_counts=dict.fromkeys(nulls, file.rows),
            null_value_counts=nulls,
            nan_value_counts=nans,
            lower_bounds=lower,
            upper_bounds=upper,
            spec_id=metadata.default_spec_id,
        )


def _state(table: Table | None) -> object:
    if table is None:
        return None
    metadata = table.metadata
    versions = metadata.current_snapshot_id, metadata.current_schema_id, metadata.default_spec_id
    return metadata.table_uuid, *versions


def _emptied(transaction: Transaction) -> Transaction:
    if transaction.table_metadata.current_snapshot() is not None:
        with transaction.update_snapshot().delete() as snapshot:
            snapshot.delete_by_predicate(AlwaysTrue())
    return transaction


def _numbered(field: pa.Field, ids: Iterator[int]) -> pa.Field:
    if inner := [_numbered(child, ids) for child in children(field.type)]:
        field = field.with_type(with_children(field.type, inner))
    return field.with_metadata({FIELD_ID: str(next(ids))})


def _is_same(one: Schema, other: Schema) -> bool:
    return one.fields == other.fields and {*one.identifier_field_ids} == {
        *other.identifier_field_ids
    }


def _set_schema(transaction: Transaction, schema: Schema) -> None:
    """Replace the schema whole. `update_schema` guards old rows, and none of those stay."""
    metadata = transaction.table_metadata
    updates: list[TableUpdate] = []
    number = next((old.schema_id for old in metadata.schemas if _is_same(old, schema)), _JUST_ADDED)
    if number == _JUST_ADDED:
        unused = max(old.schema_id for old in metadata.schemas) + 1
        updates.append(AddSchemaUpdate(schema=schema.model_copy(update={"schema_id": unused})))
    updates.append(SetCurrentSchemaUpdate.model_validate({"schema-id": number}))
    requirements = (
        AssertCurrentSchemaId.model_validate({"current-schema-id": metadata.current_schema_id}),
        AssertLastAssignedFieldId.model_validate(
            {"last-assigned-field-id": metadata.last_column_id}
        ),
    )
    transaction._apply(tuple(updates), requirements)
    if metadata.name_mapping() is not None:
        mapping = {TableProperties.DEFAULT_NAME_MAPPING: schema.name_mapping.model_dump_json()}
        transaction.set_properties(mapping)


def _partitions(metadata: TableMetadata) -> list[PartitionField]:
    """Return the current spec's fields. Format version 1 keeps removed ones, as void."""
    return [field for field in metadata.spec().fields if field.transform != VoidTransform()]


def _keys_of(metadata: TableMetadata) -> list[str | None]:
    """Return the partition keys, with None for one that is not a column's own value."""
    schema = metadata.schema()
    return [
        schema.find_column_name(field.source_id) if field.transform == IdentityTransform() else None
        for field in _partitions(metadata)
    ]


def _partition_values(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_temporal(column.type):
        column = column.cast(f"int{column.type.bit_width}")
    return list(column.to_pylist())
