"""The Polars plan over an Arrow table. Columns that only pass through never leave Arrow."""

import polars as pl
import pyarrow as pa

from streamscale.backends.polars import Plan, UnknownLog
from streamscale.interop import to_polars


def apply(
    plan: Plan, table: pa.Table, *, inverse: bool, unknown: UnknownLog | None = None
) -> pa.Table:
    layout = plan.layout(table.column_names, inverse=inverse)
    if not plan.tracks:
        return table
    read = to_polars(table.select(plan.reads(inverse=inverse))).lazy()
    computed = (
        plan.apply(read, inverse=inverse, unknown=unknown)
        .collect(engine="in-memory")
        .to_arrow(compat_level=pl.CompatLevel.oldest())
    )
    origins = [(computed if is_computed else table, name) for name, is_computed in layout]
    schemas = {id(origin): origin.schema for origin in (computed, table)}
    schema = pa.schema([schemas[id(origin)].field(name) for origin, name in origins])
    return pa.Table.from_arrays([origin.column(name) for origin, name in origins], schema=schema)
