"""Extension types that are stored as numbers but are none, such as periods and intervals."""

import json
import re
from collections.abc import Collection

import polars as pl
import pyarrow as pa

from streamscale.core.intervals import INTERVAL
from streamscale.core.spark import interval_of

_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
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
    if tags and (interval := interval_of(field)):
        return "spark.interval", interval
    return None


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
