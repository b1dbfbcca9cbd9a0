"""The zone that a source's column has, where its type in Polars does not tell."""

from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.core.zones import hidden_in_pandas, hidden_in_types
from streamscale.sources.base import Source
from streamscale.sources.files import by_schema
from streamscale.sources.lake import Lake
from streamscale.sources.memory import is_instance
from streamscale.sources.stream import Stream


def hidden_zone(source: Source, column: str) -> str | None:
    """See `core.zones`. A table's log gives its types, whatever its files say."""
    if not isinstance(source.schema.get(column), pl.Datetime):
        return None
    if isinstance(source, Stream):
        return source.hidden_zone(column)
    if isinstance(source, Lake) and source.table is None:
        schemas = [first.schema for first, *_ in by_schema(source.files)]
        return hidden_in_types(x.field(column).type for x in schemas if column in x.names)
    return hidden_in_types([source.arrow_schema.field(column).type])


def hidden_zone_in(data: Any, column: str) -> str | None:
    """Of a pandas frame or of Arrow data, which is not read."""
    if is_instance(data, "pandas", "DataFrame"):
        labels = list(map(str, data.columns))
        return hidden_in_pandas(data.iloc[:, labels.index(column)]) if column in labels else None
    schema = None if isinstance(data, pl.LazyFrame) else getattr(data, "schema", None)
    if isinstance(schema, pa.Schema):
        return hidden_in_types(field.type for field in schema if field.name == column)
    return None
