"""The types of a table's format, and putting every value into one of them unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from streamscale.core.errors import DataError, first_line
from streamscale.core.nesting import children, is_list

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
    """`own` gives the types that this format stores otherwise than the rest do."""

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


def stored(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The columns of a widened schema. Text stays as it comes, since Parquet has just one kind."""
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
