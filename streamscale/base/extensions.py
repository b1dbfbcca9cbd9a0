"""Extension types that are stored as numbers but are none, such as periods and intervals."""

import json
import re
from collections.abc import Collection

import polars as pl
import pyarrow as pa

INTERVAL = "pandas.interval"

_LEADING_NUMBER = r"^(-?(?:inf|[\d.]+(?:e[+-]\d+)?))"


def holds_intervals(dtype: pl.DataType | None) -> bool:
    return isinstance(dtype, pl.BaseExtension) and dtype.ext_name() == INTERVAL


def by_ends(texts: pl.Expr) -> list[pl.Expr]:
    """Keys that sort them. An end is a number, or a time that starts with its years or days."""
    ends = [texts.str.extract(pattern) for pattern in (r"^.([^,]*),", r", (.*).$")]
    numbers = [end.str.extract(_LEADING_NUMBER).cast(pl.Float64, strict=False) for end in ends]
    return [numbers[0], ends[0], numbers[1], ends[1]]


_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
SPARK_TYPE = b"spark.type"  # The key under which a field's metadata has Spark's type, as JSON.
_PERIOD = "pandas.period"
_POINT_ZERO = r"\.0([,\])])"  # One gap makes pandas turn the ends of all intervals into floats.


def extension_of(field: pa.Field) -> tuple[str, str] | None:
    """Its name and metadata. Until its library is imported, only the field's metadata tells."""
    dtype = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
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
    """Text, bytes and tensors stay as they are stored, since no step would misread those."""
    if stored.dtype.is_numeric() or name == INTERVAL:
        return stored.alias("value").ext.to(pl.Extension(name, stored.dtype, metadata))
    return stored


def as_read(schema: pl.Schema, numbers: Collection[str]) -> pl.Schema:
    """Steps see such a column as text, unless one names it and can take only its `numbers`."""

    def read(name: str, dtype: pl.DataType) -> pl.DataType:
        if not isinstance(dtype, pl.BaseExtension):
            return dtype
        stored: pl.DataType = dtype.ext_storage()  # type: ignore[assignment]
        is_label = stored.is_numeric() or dtype.ext_name() == INTERVAL
        return pl.String() if is_label and name not in numbers else stored

    return pl.Schema({name: read(name, dtype) for name, dtype in schema.items()})


def as_stored(values: pl.Series) -> pl.Series:
    if not isinstance(values.dtype, pl.BaseExtension):
        return values
    return values.alias("value").ext.storage().alias(values.name)


def text_of(value: object) -> str | None:
    """What `as_text` makes of a `Period` or an `Interval`, if the value is one."""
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
