"""Carrying what a Delta table declares of its columns over to its next schema."""

from typing import Any

import pyarrow as pa

from streamscale.base.arrow import children, with_children

# For an array and a map, the key of the values' type and of whether they may be null.
_VALUES = {"array": ("elementType", "containsNull"), "map": ("valueType", "valueContainsNull")}


def inheriting(new: Any, old: Any) -> Any:
    """Give a type, in the log's JSON, the NOT NULL and the notes of the fields that stay."""
    if isinstance(new, str) or isinstance(old, str) or new["type"] != old["type"]:
        return new
    if new["type"] in _VALUES:
        values, may_be_null = _VALUES[new["type"]]
        return new | {values: inheriting(new[values], old[values]), may_be_null: old[may_be_null]}
    before = {field["name"].lower(): field for field in old["fields"]}
    fields = [_inheriting_field(x, before.get(x["name"].lower(), x)) for x in new["fields"]]
    return new | {"fields": fields}


def _inheriting_field(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    dtype, notes = inheriting(new["type"], old["type"]), old["metadata"]
    if dtype != old["type"]:  # Other notes describe the old type, such as a VARCHAR's length.
        notes = {key: note for key, note in notes.items() if key == "comment"}
    return new | {"type": dtype, "nullable": old["nullable"], "metadata": notes}


def with_rules(schema: pa.Schema, declared: pa.Schema) -> pa.Schema:
    """Return the schema with the NOT NULL of `declared`, which has the same fields."""

    def ruled(field: pa.Field, model: pa.Field) -> pa.Field:
        if inner := list(map(ruled, children(field.type), children(model.type))):
            field = field.with_type(with_children(field.type, inner))
        return field.with_nullable(model.nullable)

    return pa.schema(map(ruled, schema, declared))
