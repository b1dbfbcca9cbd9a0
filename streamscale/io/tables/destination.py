"""What Delta and Iceberg each supply for a write, and the types and statistics that they store."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.arrow import children, filtered, is_list, with_children
from streamscale.base.storage import Location
from streamscale.errors import DataError, WriteError, first_line

_NAME = re.compile(r"(?:^|/)part-\d{6,}-([0-9a-f]{16})-[^/]+\.parquet$")
_MOST_COLUMNS = 100  # Every reader parses the statistics of every file, so they are kept short.
_LONGEST_TEXT = 32
_LAST_CHARACTER = "\U0010ffff"
_MOST_DIGITS = 38
_IN_EVERY_FORMAT = {
    **{same: same for same in (pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64())},
    **dict.fromkeys((pa.int8(), pa.int16(), pa.uint8(), pa.uint16()), pa.int32()),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    **dict.fromkeys((pa.date32(), pa.date64()), pa.date32()),
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view()), pa.large_string()),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), pa.large_binary()),
    pa.null(): pa.large_string(),
}


@dataclass(frozen=True)
class TypeSystem:
    """The types that a format can store. `own` maps those that it stores unlike the others."""

    name: str
    own: Mapping[pa.DataType, pa.DataType]

    def widened(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema((field.name, self._wide(field.type, field.name)) for field in schema)

    def _wide(self, dtype: pa.DataType, column: str) -> pa.DataType:
        if pa.types.is_dictionary(dtype):
            return self._wide(dtype.value_type, column)
        if isinstance(dtype, pa.BaseExtensionType) and not isinstance(dtype, pa.OpaqueType):
            return self._wide(dtype.storage_type, column)
        if inner := [(child.name, self._wide(child.type, column)) for child in children(dtype)]:
            if is_list(dtype):
                return pa.large_list(inner[0][1])
            return pa.map_(inner[0][1], inner[1][1]) if pa.types.is_map(dtype) else pa.struct(inner)
        if pa.types.is_timestamp(dtype):
            return pa.timestamp("us", dtype.tz and "UTC")
        if pa.types.is_decimal(dtype) and 0 <= dtype.scale <= dtype.precision <= _MOST_DIGITS:
            return pa.decimal128(dtype.precision, dtype.scale)
        if pa.types.is_fixed_size_binary(dtype):
            return pa.large_binary()
        if (wide := self.own.get(dtype, _IN_EVERY_FORMAT.get(dtype))) is None:
            raise DataError(
                f"Column {column!r} holds {dtype}, for which {self.name} has no type. Cast it, or "
                "leave it out with columns (--columns)."
            )
        return wide


def check_required(table: pa.Table, schema: pa.Schema) -> None:
    """Refuse a null in any field, at any depth, that the schema declares not to have one."""
    for field in filter(_has_rules, schema):
        for chunk in table[field.name].chunks:
            _check_required(chunk, field, field.name)


def _has_rules(field: pa.Field) -> bool:
    return not field.nullable or any(map(_has_rules, children(field.type)))


def _check_required(values: pa.Array, field: pa.Field, name: str) -> None:
    if not field.nullable and values.is_null().true_count:
        raise DataError(
            f"The table declares {name!r} NOT NULL, but the new rows have gaps there. Fill them, "
            "leave those rows out with where (--where), or let the table's column take nulls."
        )
    if not any(map(_has_rules, inner := children(field.type))):
        return
    values = values.cast(_optional(field).type)
    if pa.types.is_map(values.type):
        values = values.cast(pa.list_(pa.struct(children(values.type))))
        parts = values.flatten().flatten()
    elif pa.types.is_struct(values.type):  # A struct that is null has no fields to judge.
        parts = (
            filtered(pa.table([values], [name]), values.is_valid())[name].combine_chunks().flatten()
        )
    else:
        parts = [values.flatten()]
    for part, child in zip(parts, inner, strict=True):
        _check_required(part, child, f"{name}.{child.name}")


def in_files(schema: pa.Schema) -> pa.Schema:
    """Return a declared schema as PyArrow can write it.

    PyArrow refuses a required field's null even below a null struct, so inner fields are optional.
    """
    return pa.schema(_optional(field).with_nullable(field.nullable) for field in schema)


def _optional(field: pa.Field) -> pa.Field:
    if inner := list(map(_optional, children(field.type))):
        inner[0] = inner[0].with_nullable(not pa.types.is_map(field.type))
        field = field.with_type(with_children(field.type, inner))
    return field.with_nullable(True)


def stored(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast a table to a widened schema. Text stays as it comes, since Parquet has just one kind."""
    columns = [_cast(table[field.name], field) for field in schema]
    fields = [field.with_type(column.type) for field, column in zip(schema, columns, strict=True)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _cast(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    is_coded = pa.types.is_dictionary(column.type)
    is_text = (column.type.value_type if is_coded else column.type) in (
        pa.string(),
        pa.large_string(),
    )
    if is_text and is_coded:  # At a second dictionary, PyArrow would spell the codes out.
        return column.unify_dictionaries()
    if is_text or (column.type == field.type and not field.type.num_fields):
        return column
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise DataError(
            f"Column {field.name!r} holds {column.type}, which the table stores as {field.type}, "
            f"and its values would change ({first_line(error)}). Round it, or leave it out with "
            "columns (--columns)."
        ) from error


class ColumnStatistics(NamedTuple):
    """A column of one file. `bounds` leave out nulls and NaNs, and give times as integers."""

    nulls: int
    nans: int
    bounds: tuple[Any, Any] | None


def count_nans(table: pa.Table) -> Counter[str]:
    """Count the NaNs of each column, which Parquet's own statistics pass over."""
    import pyarrow.compute as pc  # Slow to import, and most commands never need it.

    floats = [field.name for field in _described(table.schema) if pa.types.is_floating(field.type)]
    return Counter(
        {name: sum(chunk.true_count for chunk in pc.is_nan(table[name]).chunks) for name in floats}
    )


def statistics_of(
    footer: pq.FileMetaData, schema: pa.Schema, nans: Mapping[str, int]
) -> dict[str, ColumnStatistics]:
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    wanted = {field.name for field in _described(schema)}
    found, leaf = {}, 0
    for field in schema:
        if field.name in wanted:
            chunks = [group.column(leaf).statistics for group in groups]
            if all(chunk is not None and chunk.has_null_count for chunk in chunks):
                nulls = sum(chunk.null_count for chunk in chunks)
                bounds = _bounds([chunk for chunk in chunks if chunk.num_values], field.type)
                found[field.name] = ColumnStatistics(nulls, nans.get(field.name, 0), bounds)
        leaf += _leaves(field.type)
    return found


def _described(schema: pa.Schema) -> list[pa.Field]:
    return [field for field in schema if not field.type.num_fields][:_MOST_COLUMNS]


def _leaves(dtype: pa.DataType) -> int:
    return sum(_leaves(child.type) for child in children(dtype)) or 1


def _bounds(chunks: list[pq.Statistics], dtype: pa.DataType) -> tuple[Any, Any] | None:
    if not chunks or dtype == pa.large_binary() or not all(c.has_min_max for c in chunks):
        return None
    if pa.types.is_temporal(dtype):  # Python's own types stop at the year 9999.
        return min(chunk.min_raw for chunk in chunks), max(chunk.max_raw for chunk in chunks)
    low: str | float | Decimal = min(chunk.min for chunk in chunks)
    high: str | float | Decimal = max(chunk.max for chunk in chunks)
    if not (isinstance(low, str) and isinstance(high, str)):
        return low, high
    above = high[:_LONGEST_TEXT] + _LAST_CHARACTER
    return low[:_LONGEST_TEXT], above if len(high) > _LONGEST_TEXT and above > high else high


class NewFile(NamedTuple):
    """A written part. `path` is within the data folder; `origin` numbers the source's file."""

    path: str
    origin: int
    size: int
    rows: int
    statistics: dict[str, ColumnStatistics]


class LiveFile(NamedTuple):
    """A data file that the table's current version lists."""

    place: Location
    size: int
    rows: int | None


class TableDestination(Protocol):
    """A table as it was when the write began, or the place for a new one."""

    types: TypeSystem
    stores_keys: bool  # Whether its files hold the partition keys too.
    packs_differences: bool  # Whether all its readers know Parquet's DELTA_BINARY_PACKED.
    exists: bool
    files: Mapping[str, LiveFile]  # By the table's own name for each.
    root: Location  # A new table may set it as late as `prepare`.
    data_folder: Location  # These two may be set by `prepare`.
    is_alike: bool  # Whether it has the prepared columns and keys already.

    def has_deleted_rows(self) -> bool:
        """Return whether some of `files` hold rows that no longer count."""

    def can_partition_by(self, values: pa.ChunkedArray) -> bool: ...

    def prepare(self, schema: pa.Schema, keys: Sequence[str]) -> pa.Schema:
        """Take the next version's columns and keys, and return them as the table declares them."""

    def reserve(self, removed: Collection[str]) -> None:
        """Get ready for the first file, given those that the commit will remove."""

    def release(self) -> None:
        """Undo `reserve` after a write that failed, once its files are gone."""

    def has_moved_on(self) -> bool:
        """Return whether another writer has committed since."""

    def commit(self, added: Sequence[NewFile], keys: pa.Table, removed: Collection[str]) -> None:
        """Commit. `keys` has a row for each added file. Unless `is_alike`, all old files go."""


def conflict(table: TableDestination) -> WriteError:
    return WriteError(
        f"Another writer changed {table} during the job. Its commit stands, and nothing of this "
        "job was committed. Run the job again."
    )


def job_of(path: str) -> str | None:
    """Return the id of the write that made a data file, if it was one of ours."""
    return found[1] if (found := _NAME.search(path)) else None
