"""Reconciling the types and the orders of levels in files that different tools wrote."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import as_text, empty_table, map_types, to_polars
from streamscale.base.columns import are_comparable, as_keys, element_type
from streamscale.base.keys import KeyIndex
from streamscale.errors import DataError, first_line, listing
from streamscale.io.spark.types import shared_notes, unshredded_type, zoned

_REMEDY = "List them in order with categories=[...]."
_UNKNOWN_TO_DASK = "__UNKNOWN_CATEGORIES__"


def unify(schemas: Iterable[tuple[object, pa.Schema]]) -> pa.Schema:
    """Return every column, in order of first appearance, in a type that holds all its values.

    Each schema comes with the name of its file, for the message if two conflict.
    """
    fields: dict[str, pa.Field] = {}
    origins: dict[str, object] = {}
    for origin, schema in schemas:
        for field in schema:
            known = fields.get(field.name)
            if known is None or pa.types.is_null(known.type):
                dtype = map_types(field.type, _roomy)
                fields[field.name] = field.with_type(dtype).with_nullable(True)
                origins[field.name] = origin
            elif known.type != (dtype := map_types(field.type, _roomy)):
                if (wider := _wider(known.type, dtype)) is None:  # An INT96 time may take a zone.
                    wider = _wider(zoned(known).type, zoned(field).type)
                if wider is None:
                    raise DataError(
                        f"Column {field.name!r} holds {known.type} in {origins[field.name]} but "
                        f"{field.type} in {origin}. Rewrite one of them, or leave it out with a "
                        "glob."
                    )
                fields[field.name] = pa.field(
                    field.name, wider, metadata=shared_notes(known, field)
                )
            elif known.metadata != field.metadata and not pa.types.is_null(dtype):
                shared = (known.metadata or {}).items() & (field.metadata or {}).items()
                fields[field.name] = pa.field(
                    field.name, known.type, metadata=dict(sorted(shared)) or None
                )
    return pa.schema(fields.values())


def conform(table: pa.Table, schema: pa.Schema, origin: object) -> pa.Table:
    """Return the table's columns in the order and types of `schema`. Absent ones are null."""
    if table.schema.equals(schema, check_metadata=True):
        return table
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for field in schema:
        column = present.get(field.name)
        if column is None or (pa.types.is_null(column.type) and column.type != field.type):
            column = pa.nulls(len(table), field.type)
        elif column.type != field.type:
            try:
                column = column.cast(map_types(column.type, without_coded_views))
                if pa.types.is_dictionary(field.type) and not pa.types.is_dictionary(column.type):
                    column = column.cast(field.type.value_type).dictionary_encode()
                column = _unshredded_for(field.type, column).cast(field.type)
            except pa.ArrowException as error:
                raise DataError(
                    f"Column {field.name!r} holds {column.type} in {origin} and {field.type} "
                    f"elsewhere, and its values would change ({first_line(error)}). Give it one "
                    "type."
                ) from error
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=schema)


def without_coded_views(dtype: pa.DataType) -> pa.DataType:
    """Replace a dictionary of views, which Polars makes but Arrow cannot decode or write."""
    if not pa.types.is_dictionary(dtype):
        return dtype
    return pa.dictionary(dtype.index_type, _decoded(dtype), dtype.ordered)


def common_order(declared: Mapping[str, Iterable[tuple[object, pl.Series]]]) -> pl.Series:
    """Return the one order of levels that fits all the declared ones, or refuse.

    `declared` has each column's orders, each after where it was found. Some may lack some levels.
    """
    found: dict[tuple[Any, ...], tuple[str, pl.Series]] = {}
    for column, orders in declared.items():
        is_declared = False
        for origin, levels in orders:
            if len(levels) and (key := tuple(levels)) != (_UNKNOWN_TO_DASK,):
                found.setdefault(key, (f"{column!r} in {origin}", levels))
                is_declared = True
        if not is_declared:
            raise DataError(
                f"Column {column!r} declares no order, as a Polars Enum or an ordered pandas "
                f"Categorical does (in Parquet, only one of text). {_REMEDY}"
            )
    where, fullest = max(found.values(), key=lambda pair: len(pair[1]))
    for elsewhere, levels in found.values():
        if not _is_in_order(levels, fullest):
            raise DataError(
                f"The declared orders disagree: {where} has {listing(fullest)}, but {elsewhere} "
                f"has {listing(levels)}. {_REMEDY}"
            )
    return fullest


def levels_in(table: pa.Table) -> Iterator[pl.Series]:
    """Yield the orders of levels that a table of one column declares."""
    if not is_ordered((field := table.field(0)).type):
        return
    if (field.type.value_field if field.type.num_fields else field).metadata:
        restored = element_type(pl.DataFrame(empty_table(table.schema)).dtypes[0])
        if isinstance(restored, pl.Enum):
            yield restored.categories
            return
    yield from dictionaries_in(table)


def dictionaries_in(table: pa.Table) -> Iterator[pl.Series]:
    """Yield the values of each dictionary in a table of one column."""
    for chunk in table.column(0).chunks:
        if len(dictionary := (chunk.values if chunk.type.num_fields else chunk).dictionary):
            levels = to_polars(pa.table({"value": dictionary})).to_series()
            is_extension = isinstance(levels.dtype, pl.BaseExtension)
            yield as_text(levels) if is_extension else as_keys(levels, levels.dtype)


def is_ordered(dtype: pa.DataType) -> bool:
    """Return whether the type, or its elements' type, is an ordered dictionary."""
    element = dtype.field(0).type if dtype.num_fields else dtype
    return bool(pa.types.is_dictionary(element) and element.ordered)


def _unshredded_for(dtype: pa.DataType, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if (plain := unshredded_type(column.type)) == column.type or unshredded_type(dtype) != dtype:
        return column
    from streamscale.io.spark.variants import unshredded

    return pa.chunked_array(map(unshredded, column.chunks), plain)


def _roomy(dtype: pa.DataType) -> pa.DataType:
    """Widen dictionary indices, which could overflow once several files' dictionaries meet."""
    if pa.types.is_dictionary(dtype) and dtype.index_type.bit_width < 32:
        dtype = pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
    return without_coded_views(dtype)


def _decoded(dtype: pa.DataType) -> pa.DataType:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if pa.types.is_string_view(dtype):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(dtype) else dtype


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Return a type that holds both, or None. Arrow alone would give float32 or refuse for some."""
    if pa.types.is_null(other):
        return one
    pair = [map_types(unshredded_type(dtype), _decoded) for dtype in (one, other)]
    is_exact = any(pa.types.is_integer(dtype) or pa.types.is_decimal(dtype) for dtype in pair)
    if is_exact and any(map(pa.types.is_floating, pair)):
        return pa.float64()
    stamps = list(filter(pa.types.is_timestamp, pair))
    if len({stamp.tz for stamp in stamps} - {None}) == 2:
        pair = [pa.timestamp(stamp.unit, "UTC") for stamp in stamps]
    if any(map(pa.types.is_date, pair)) and stamps and not stamps[0].tz:
        return stamps[0]
    try:
        both = [pa.schema([("column", dtype)]) for dtype in pair]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _is_in_order(some: pl.Series, whole: pl.Series) -> bool:
    """Return whether `some` are all in `whole`, and in the same order."""
    if not are_comparable(some.dtype, whole.dtype):
        return False
    places = KeyIndex(whole).find(some)
    return bool(places[0] >= 0 and (places[1:] > places[:-1]).all())
