"""Picking rows from an Arrow table. Arrow cannot do so for views of text, which Polars writes."""

from collections.abc import Callable

import pyarrow as pa

from streamscale.core.nesting import without_views
from streamscale.core.segments import Array


def taken(table: pa.Table, places: Array) -> pa.Table:
    return _picked(table, lambda some: some.take(places))


def filtered(table: pa.Table, mask: pa.Array) -> pa.Table:
    return _picked(table, lambda some: some.filter(mask))


def _picked(table: pa.Table, pick: Callable[[pa.Table], pa.Table]) -> pa.Table:
    try:
        return pick(table)
    except pa.ArrowNotImplementedError:
        plain = pa.schema(map(without_views, table.schema))
        return pick(table.cast(plain)).cast(table.schema)
