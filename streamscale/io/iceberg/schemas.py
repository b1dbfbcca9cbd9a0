"""Carrying what an Iceberg table declares of its columns over to its next schema."""

from collections.abc import Iterator

from pyiceberg.schema import Schema, index_by_id, index_name_by_id
from pyiceberg.types import (
    DoubleType,
    FloatType,
    IcebergType,
    ListType,
    MapType,
    NestedField,
    StructType,
)


def evolved(new: Schema, old: Schema, ids: Iterator[int]) -> Schema:
    """Return the new columns, with all that the old schema declares of those that stay.

    A field of the same name keeps its comment, and is still required. If its type is the same too,
    it also keeps its id and defaults. Any other takes the next of `ids`.
    """

    def field_of(field: NestedField, was: NestedField | None) -> NestedField:
        if was is not None and _is_same_kind(field.field_type, was.field_type):
            return was.model_copy(update={"field_type": type_of(field.field_type, was.field_type)})
        required, doc = (field.required, None) if was is None else (was.required, was.doc)
        return NestedField(next(ids), field.name, type_of(field.field_type, None), required, doc)

    def type_of(dtype: IcebergType, was: IcebergType | None) -> IcebergType:
        if dtype.is_primitive:
            return dtype
        before = {field.name: field for field in _fields(was)}
        inner = [field_of(field, before.get(field.name)) for field in _fields(dtype)]
        if isinstance(dtype, StructType):
            return StructType(*inner)
        first, last = inner[0], inner[-1]
        if isinstance(dtype, ListType):
            return ListType(last.field_id, last.field_type, last.required)
        return MapType(
            first.field_id, first.field_type, last.field_id, last.field_type, last.required
        )

    fields = _fields(type_of(new.as_struct(), old.as_struct()))
    return Schema(*fields, identifier_field_ids=_identifiers(Schema(*fields), old))


def lost_fields(new: Schema, old: Schema) -> dict[int, str]:
    """Return the names, by id, of the old fields that are gone or have another type."""
    staying = index_by_id(new)
    return {id: name for id, name in index_name_by_id(old).items() if id not in staying}


def _identifiers(new: Schema, old: Schema) -> list[int]:
    """Return the same identifier fields, or none. Only some of them would not identify a row."""
    by_name = {name: new.find_field(id) for id, name in index_name_by_id(new).items()}
    fields = [by_name.get(name) for name in old.identifier_field_names()]
    usable = [
        field.field_id
        for field in fields
        if field is not None and field.field_type.is_primitive
        if not isinstance(field.field_type, FloatType | DoubleType)  # Iceberg forbids these.
    ]
    return usable if len(usable) == len(fields) else []


def _is_same_kind(new: IcebergType, old: IcebergType) -> bool:
    """Return whether a field may keep its id. The fields within it are judged on their own."""
    if isinstance(new, MapType) and isinstance(old, MapType):  # A map's key cannot be replaced.
        return _is_same_kind(new.key_type, old.key_type)
    return new == old if new.is_primitive else type(new) is type(old)


def _fields(dtype: IcebergType | None) -> list[NestedField]:
    if isinstance(dtype, ListType):
        return [dtype.element_field]
    if isinstance(dtype, MapType):
        return [dtype.key_field, dtype.value_field]
    return list(dtype.fields) if isinstance(dtype, StructType) else []
