"""Spark's types that Arrow lacks, which are carried as notes in the fields' metadata.

A note stays with a column that passes through, and a column that a step makes has none.
"""

import json
import re
from collections.abc import Collection
from itertools import count
from typing import Any

import pyarrow as pa

from streamscale.base.arrow import SPARK_TYPE, children, is_list, map_leaves, spark_interval_type

SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
VARIANT = pa.struct([pa.field(name, pa.binary(), False) for name in ("value", "metadata")])

_INSTANT, _TYPE, _METADATA = _NOTES = (b"spark.instant", SPARK_TYPE, b"spark.metadata")
_BEYOND_ARROW = re.compile(r'"(udt"|variant"|interval |geo\w+\(|metadata": \{")')
_NAMES = {
    r"bool": "boolean",
    r"int8": "byte",
    r"int16|uint8": "short",
    r"int32|uint16": "integer",
    r"int64|uint32|duration.*": "long",
    r"uint64": "decimal(20,0)",
    r"(float|double)": r"\1",
    r"(?:large_|fixed_size_)?(string|binary).*": r"\1",
    r"date.*": "date",
    r"decimal\d+\((\d+), (\d+)\)": r"decimal(\1,\2)",
    r"timestamp\[[mu]?s, tz=.*": "timestamp",
    r"timestamp\[[mu]?s\]": "timestamp_ntz",
    r"time64\[us\]": "time(6)",
    r"null": "void",
}


class _NoSparkTypeError(Exception):
    pass


def noting_instants(schema: pa.Schema, leaves: Collection[int]) -> pa.Schema:
    """Note that these leaves are INT96: instants, which Arrow and Polars show with no zone."""
    numbers = count()

    def note(leaf: pa.Field) -> pa.Field:
        return _noted(leaf, {_INSTANT: b""}) if next(numbers) in leaves else leaf

    return pa.schema([map_leaves(field, note) for field in schema])


def zoned(field: pa.Field) -> pa.Field:
    """Return the field with its INT96 instants in UTC."""

    def zone(leaf: pa.Field) -> pa.Field:
        if _INSTANT in (leaf.metadata or {}) and pa.types.is_timestamp(leaf.type):
            return _without(leaf, [_INSTANT]).with_type(pa.timestamp(leaf.type.unit, "UTC"))
        return leaf

    return map_leaves(field, zone)


def noting_types(schema: pa.Schema, described: str | bytes) -> pa.Schema:
    """Note what Spark's own schema, as JSON, adds. Like Spark, ignore one that is unreadable."""
    try:
        notes = {
            field["name"]: {
                _TYPE: json.dumps(field["type"]),
                _METADATA: json.dumps(field.get("metadata", {})),
            }
            for field in json.loads(described, object_hook=_with_nulls)["fields"]
            if _BEYOND_ARROW.search(json.dumps(field))
        }
    except (ValueError, LookupError, TypeError):
        return schema
    return pa.schema([_noted(f, notes[f.name]) if f.name in notes else f for f in schema])


def shared_notes(one: pa.Field, other: pa.Field) -> dict[bytes, bytes] | None:
    """Return the notes on which two fields agree, although their Arrow types differ."""
    ours, theirs = one.metadata or {}, other.metadata or {}
    return {
        k: ours[k] for k in (_TYPE, _METADATA) if k in ours and ours[k] == theirs.get(k)
    } or None


def is_variant(dtype: pa.DataType) -> bool:
    names = set(dtype.names) if pa.types.is_struct(dtype) else set()
    has_its_parts = {"metadata"} < names <= {"metadata", "value", "typed_value"}
    return has_its_parts and dtype.field("metadata").type in (pa.binary(), pa.large_binary())


def unshredded_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type with each shredded variant in it as a plain one."""
    if is_variant(dtype):
        return VARIANT if "typed_value" in dtype.names else dtype
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(unshredded_type(field.type)) for field in dtype])
    return dtype


def without_notes(schema: pa.Schema) -> pa.Schema:
    return pa.schema([_without(field, _NOTES) for field in schema])


def footer_for(schema: pa.Schema) -> dict[bytes, str]:
    """Return Spark's schema for a file's footer, if Spark needs one and can read the file."""
    if not any(_TYPE in (field.metadata or {}) for field in schema):
        return {}
    try:
        return {SCHEMA_KEY: json.dumps(_spark_type(pa.struct(schema)))}
    except _NoSparkTypeError:
        return {}


def _with_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    """Make a type nullable. Spark reads everything so, and files may differ only in that."""
    flags = entries.keys() & {"nullable", "containsNull", "valueContainsNull"}
    return entries | dict.fromkeys(flags, True) if "type" in entries else entries


def _noted(field: pa.Field, notes: dict[bytes, Any]) -> pa.Field:
    return field.with_metadata((field.metadata or {}) | notes)


def _without(field: pa.Field, keys: Collection[bytes]) -> pa.Field:
    kept = {key: value for key, value in (field.metadata or {}).items() if key not in keys}
    return field.with_metadata(kept) if kept else field.remove_metadata()


def _spark_field(field: pa.Field) -> dict[str, Any]:
    notes = field.metadata or {}
    declared = json.loads(notes.get(_TYPE, "null"))
    is_true = declared is not None and _describes(declared, field.type)
    return {
        "name": field.name,
        "type": declared if is_true else _spark_type(field.type),
        "nullable": True,
        "metadata": json.loads(notes.get(_METADATA, "{}")) if is_true else {},
    }


def _spark_type(dtype: pa.DataType) -> Any:
    """Return the type that Spark gives to a Parquet column written from `dtype`."""
    if isinstance(dtype, pa.BaseExtensionType):
        return _spark_type(dtype.storage_type)
    if pa.types.is_dictionary(dtype):
        return _spark_type(dtype.value_type)
    if pa.types.is_struct(dtype):
        return {"type": "struct", "fields": list(map(_spark_field, dtype))}
    if pa.types.is_map(dtype):
        key, value = _spark_type(dtype.key_type), _spark_type(dtype.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if is_list(dtype):
        return {"type": "array", "elementType": _spark_type(dtype.value_type), "containsNull": True}
    for pattern, name in _NAMES.items():
        if match := re.fullmatch(pattern, str(dtype)):
            return match.expand(name)
    raise _NoSparkTypeError


def _describes(declared: Any, dtype: pa.DataType) -> bool:
    """Return whether Spark's declared type is still true of a column.

    It may have been widened since, or changed by a tool that copied the old footer.
    """
    dtype = getattr(dtype, "storage_type", dtype)
    inner = {field.name: field.type for field in children(dtype)}
    match declared:
        case {"type": "udt", "sqlType": stored}:
            return _describes(stored, dtype)
        case {"type": "struct", "fields": fields} if pa.types.is_struct(dtype):
            named = {field["name"]: field["type"] for field in fields}
            return list(named) == list(inner) and all(_describes(named[n], inner[n]) for n in inner)
        case {"type": "array", "elementType": element} if is_list(dtype):
            return _describes(element, dtype.value_type)
        case {"type": "map", "keyType": key, "valueType": value} if pa.types.is_map(dtype):
            return _describes(key, dtype.key_type) and _describes(value, dtype.item_type)
        case "variant":
            return is_variant(dtype)
        case str() if declared.startswith("interval"):
            return bool(dtype == spark_interval_type(declared))
        case str() if declared.startswith("geo"):
            return bool(_spark_type(dtype) == "binary")
    return bool(declared == _spark_type(dtype))
