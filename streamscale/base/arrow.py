"""Conversions between Arrow, pandas, NumPy and Polars, and what Arrow's own functions lack.

Some extension types, such as periods and intervals, are stored as numbers but are none. They are
marked on their way to Polars, and steps read them as text.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import DTypeLike

from streamscale.base.arrays import Array
from streamscale.base.columns import frame_of
from streamscale.base.shapes import flattened, nested
from streamscale.errors import DataError, first_line

_SPELT_OUT = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}

_OPAQUE = re.compile(r"^\w*(interval|union|list_view|run_end_encoded)")

INTERVAL = "pandas.interval"

_LEADING_NUMBER = r"^(-?(?:inf|[\d.]+(?:e[+-]\d+)?))"

_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
SPARK_TYPE = b"spark.type"  # The key under which a field's metadata has Spark's type, as JSON.
_PERIOD, _TENSOR = "pandas.period", "arrow.fixed_shape_tensor"
_POINT_ZERO = r"\.0([,\])])"  # One gap makes pandas turn the ends of all intervals into floats.


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def children(dtype: pa.DataType) -> list[pa.Field]:
    """Return a struct's fields, a map's key and item, or a list's element."""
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
    """Return the same nesting, with each innermost field passed through `change`, in order."""
    if inner := [map_leaves(child, change) for child in children(field.type)]:
        return field.with_type(with_children(field.type, inner))
    return field if pa.types.is_struct(field.type) else change(field)


def without_views(field: pa.Field) -> pa.Field:
    """Replace the view types in which Polars writes text, which much of Arrow cannot handle."""
    return map_leaves(field, lambda leaf: leaf.with_type(_SPELT_OUT.get(str(leaf.type), leaf.type)))


def map_types(dtype: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Do as `map_leaves`, for types in place of fields."""
    return map_leaves(pa.field("", dtype), lambda leaf: leaf.with_type(change(leaf.type))).type


def taken(table: pa.Table, places: Array) -> pa.Table:
    return _picked(table, lambda some: some.take(places))


def filtered(table: pa.Table, mask: pa.Array) -> pa.Table:
    return _picked(table, lambda some: some.filter(mask))


def polars_can_hold(dtype: pa.DataType) -> pa.DataType:
    """Return the nearest type that Polars imports without changing a value."""
    return map_types(dtype, _nearest)


def to_polars(table: pa.Table) -> pl.DataFrame:
    # Field metadata would make Polars restore types, such as Enum, that differ between files.
    plain = pa.schema([(field.name, polars_can_hold(field.type)) for field in table.schema])
    columns = [
        c if c.type == dtype else _decoded(c).cast(dtype)
        for c, dtype in zip(table.columns, plain.types, strict=True)
    ]
    # Such names would not survive the way to Polars.
    is_misnamed = any(not name or "\0" in name for name in plain.names)
    names = list(map(str, range(len(plain)))) if is_misnamed else plain.names
    frame = pl.DataFrame(pa.Table.from_arrays(columns, names))
    extensions = list(map(extension_of, table.schema))
    if not (is_misnamed or any(extensions)):
        return frame
    pairs = zip(frame, extensions, strict=True)
    return frame_of(plain.names, (marked(x, *found) if found else x for x, found in pairs))


def contiguous(numbers: pl.Series, dtype: DTypeLike) -> Array:
    """Return one array, with NaN for null. NumPy joins chunks several times as fast as Polars."""
    if numbers.n_chunks() < 2:
        return numbers.to_numpy().astype(dtype, copy=False)
    return np.concatenate([chunk.to_numpy() for chunk in numbers.get_chunks()], dtype=dtype)


def empty_table(schema: pa.Schema) -> pa.Table:
    """Return a table with no rows. Unlike `schema.empty_table()`, this does not import pandas."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def polars_schema(schema: pa.Schema) -> pl.Schema:
    """Return Polars' schema. A type that it cannot hold is `Object`, and only passes through."""
    opaque = {field.name for field in schema if _OPAQUE.search(str(field.type))}
    known = to_polars(empty_table(pa.schema([f for f in schema if f.name not in opaque]))).schema
    return pl.Schema({name: known.get(name, pl.Object()) for name in schema.names})


def from_pandas(frame: Any, columns: Sequence[str]) -> pa.Table:
    """Return some columns of a pandas frame, whose labels need not be text."""
    places = {str(label): place for place, label in enumerate(frame.columns)}
    arrays = []
    for name in columns:
        try:
            column = frame.iloc[:, places[name]]
            dense = column.sparse.to_dense() if hasattr(column, "sparse") else column
            arrays.append(_decoded(pa.array(dense, from_pandas=True)))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise DataError(
                f"Column {name!r} mixes types ({first_line(error)}). Convert it to one."
            ) from error
    return pa.Table.from_arrays(arrays, names=list(columns))


def holds_intervals(dtype: pl.DataType | None) -> bool:
    return isinstance(dtype, pl.BaseExtension) and dtype.ext_name() == INTERVAL


def by_ends(texts: pl.Expr) -> list[pl.Expr]:
    """Return keys that sort intervals, as text, by their ends.

    An end is a number, or a time that starts with its years or days.
    """
    ends = [texts.str.extract(pattern) for pattern in (r"^.([^,]*),", r", (.*).$")]
    numbers = [end.str.extract(_LEADING_NUMBER).cast(pl.Float64, strict=False) for end in ends]
    return [numbers[0], ends[0], numbers[1], ends[1]]


def extension_of(field: pa.Field) -> tuple[str, str] | None:
    """Return the name and metadata of a field's extension type, if it has one.

    Until the type's library is imported, only the field's metadata tells.
    """
    dtype = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if isinstance(dtype, pa.FixedShapeTensorType):
        return _TENSOR, json.dumps({"shape": dtype.shape, "permutation": dtype.permutation})
    if isinstance(dtype, pa.BaseExtensionType):
        metadata = dtype.__arrow_ext_serialize__() if isinstance(dtype, pa.ExtensionType) else b""
        return dtype.extension_name, metadata.decode(errors="replace")
    if _NAME in (tags := field.metadata or {}):
        name, metadata = (tags.get(tag, b"").decode(errors="replace") for tag in (_NAME, _METADATA))
        return name, metadata
    declared = json.loads(tags[SPARK_TYPE]) if SPARK_TYPE in tags else None
    if isinstance(declared, str) and declared.startswith("interval"):
        return ("spark.interval", declared) if field.type == spark_interval_type(declared) else None
    return None


def spark_interval_type(declared: str) -> pa.DataType:
    """Return the integers in which Spark stores an interval: its months, or its microseconds."""
    return pa.int32() if declared.startswith(("interval year", "interval month")) else pa.int64()


def marked(stored: pl.Series, name: str, metadata: str) -> pl.Series:
    """Give stored values their extension type, if a step could otherwise misread them.

    Text and bytes stay as they are stored, and tensors become arrays of their shape. Those that
    are stored in another order stay marked, since a scaler of flat cells needs that order.
    """
    is_tensor = name == _TENSOR and isinstance(stored.dtype, pl.Array)
    if is_tensor and (order := json.loads(metadata).get("permutation") or []) == sorted(order):
        return _shaped(stored, metadata)
    if is_tensor or stored.dtype.is_numeric() or name == INTERVAL:
        return stored.alias("value").ext.to(pl.Extension(name, stored.dtype, metadata))
    return stored


def as_read(schema: pl.Schema, numbers: Collection[str]) -> pl.Schema:
    """Return the schema that steps see, in which a marked column is text.

    The exceptions are the `numbers`: columns named by a step that can take only numbers.
    """

    def read(name: str, dtype: pl.DataType) -> pl.DataType:
        if not isinstance(dtype, pl.BaseExtension):
            return dtype
        stored = stored_type(dtype)
        is_label = stored.is_numeric() or dtype.ext_name() == INTERVAL
        return pl.String() if is_label and name not in numbers else stored

    return pl.Schema({name: read(name, dtype) for name, dtype in schema.items()})


def as_stored(values: pl.Series) -> pl.Series:
    if not isinstance(values.dtype, pl.BaseExtension):
        return values
    stored = values.alias("value").ext.storage()
    if values.dtype.ext_name() == _TENSOR:
        stored = _shaped(stored, values.dtype.ext_metadata() or "{}")
    return stored.alias(values.name)


def stored_type(dtype: pl.BaseExtension) -> pl.DataType:
    """Return the type that `as_stored` gives."""
    stored: pl.DataType = dtype.ext_storage()  # type: ignore[assignment]
    if dtype.ext_name() != _TENSOR:
        return stored
    return _shaped(pl.Series(dtype=stored), dtype.ext_metadata() or "{}").dtype


def text_of(value: object) -> str | None:
    """Return what `as_text` makes of a `Period` or an `Interval`, if the value is one."""
    is_known = type(value).__name__ in ("Period", "Interval")
    return re.sub(_POINT_ZERO, r"\1", str(value)) if is_known else None


def as_text(values: pl.Series) -> pl.Series:
    dtype, stored = values.dtype, as_stored(values).alias("value")
    assert isinstance(dtype, pl.BaseExtension)
    if dtype.ext_name() not in (_PERIOD, INTERVAL):
        return stored.cast(pl.String)
    import pandas as pd

    distinct, options = stored.drop_nulls().unique(), json.loads(dtype.ext_metadata() or "{}")
    if dtype.ext_name() == _PERIOD:
        index = pd.PeriodIndex.from_ordinals(distinct.to_numpy(), freq=options["freq"])
    else:
        ends = (end.to_pandas() for end in distinct.struct.unnest())
        index = pd.IntervalIndex.from_arrays(*ends, closed=options["closed"])
    texts = pl.Series(index.astype(str), dtype=pl.String).str.replace_all(_POINT_ZERO, "$1")
    table = pl.DataFrame({"value": distinct, "text": texts})
    return stored.to_frame().join(table, "value", "left", maintain_order="left")["text"]


def _shaped(tensors: pl.Series, metadata: str) -> pl.Series:
    """Return flat tensors as nested arrays. Their axes may be stored in another order."""
    declared = json.loads(metadata)
    shape = declared.get("shape") or ()
    if len(shape) < 2:
        return tensors
    order = declared.get("permutation") or list(range(len(shape)))
    values, (absent, *_) = flattened(tensors)
    if order != sorted(order):
        places = np.arange(len(values)).reshape(-1, *shape)
        values = values.gather(places.transpose(0, *np.add(order, 1)).ravel())
    whole, nulls = (len(tensors), *(shape[a] for a in order)), [absent, *(None for _ in shape)]
    return pl.Series(nested(values.rechunk().to_arrow(), whole, nulls))


def _picked(table: pa.Table, pick: Callable[[pa.Table], pa.Table]) -> pa.Table:
    # From a slice of arrays of arrays, PyArrow 27 picks the wrong elements. A copy is no slice.
    for place, field in enumerate(table.schema):
        if field.type.num_fields and str(field.type).count("fixed_size_list<") > 1:
            copies = [pa.concat_arrays([chunk]) for chunk in table[place].chunks]
            table = table.set_column(place, field, pa.chunked_array(copies, field.type))
    try:
        return pick(table)
    except pa.ArrowNotImplementedError:
        plain = pa.schema(map(without_views, table.schema))
        return pick(table.cast(plain)).cast(table.schema)


def _nearest(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(dtype) and re.match(r"[+-]", dtype.tz or ""):
        return pa.timestamp(dtype.unit, "UTC")
    if pa.types.is_decimal256(dtype):
        is_narrow = dtype.precision <= 38
        return pa.decimal128(dtype.precision, dtype.scale) if is_narrow else pa.large_string()
    if isinstance(dtype, pa.BaseExtensionType):
        return polars_can_hold(dtype.storage_type)
    if _is_coded_extension(dtype):
        return polars_can_hold(dtype.value_type)
    return dtype


def _is_coded_extension(dtype: pa.DataType) -> bool:
    """Return whether it is a dictionary of an extension type, as `pandas.cut` gives.

    Arrow can neither cast nor write one.
    """
    return pa.types.is_dictionary(dtype) and isinstance(dtype.value_type, pa.BaseExtensionType)


def _decoded(column: Any) -> Any:
    if not _is_coded_extension(column.type):
        return column
    chunks = getattr(column, "chunks", [column])
    return pa.chunked_array([c.dictionary.take(c.indices) for c in chunks], column.type.value_type)
