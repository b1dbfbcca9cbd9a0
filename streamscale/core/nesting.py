"""Taking nested Arrow types apart, and putting them together again."""

from collections.abc import Callable, Sequence

import pyarrow as pa

_SPELT_OUT = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def children(dtype: pa.DataType) -> list[pa.Field]:
    """A struct's fields, a map's key and item, or a list's element."""
    if pa.types.is_struct(dtype):
        return list(dtype)
    if pa.types.is_map(dtype):
        return [dtype.key_field, dtype.item_field]
    return [dtype.value_field] if is_list(dtype) else []


def with_children(dtype: pa.DataType, fields: Sequence[pa.Field]) -> pa.DataType:
    if pa.types.is_struct(dtype):
        return pa.struct(fields)
    if pa.types.is_map(dtype):
        return pa.map_(*fields)
    if pa.types.is_fixed_size_list(dtype):
        return pa.list_(fields[0], dtype.list_size)
    return (pa.list_ if pa.types.is_list(dtype) else pa.large_list)(fields[0])


def map_leaves(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """The same nesting, with each innermost field passed through `change`, in order."""
    if inner := [map_leaves(child, change) for child in children(field.type)]:
        return field.with_type(with_children(field.type, inner))
    return field if pa.types.is_struct(field.type) else change(field)


def without_views(field: pa.Field) -> pa.Field:
    """Polars writes text as views, which much of Arrow cannot handle."""
    return map_leaves(field, lambda leaf: leaf.with_type(_SPELT_OUT.get(str(leaf.type), leaf.type)))


def map_types(dtype: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The same for types alone."""
    return map_leaves(pa.field("", dtype), lambda leaf: leaf.with_type(change(leaf.type))).type
