"""Keys that have been through float32, in which 0.1 becomes 0.10000000149."""

import numpy as np
import polars as pl

from streamscale.core.columns import frame_of, unnamed
from streamscale.core.segments import Array


def with_roundings(keys: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
    """Distinct keys and then their roundings, and for each row the key that it stands for.

    A rounding that two keys share stands for the nearer.
    """
    table, origins = frame_of(map(str, range(keys.width)), keys), np.arange(len(keys))
    for name in [name for name, dtype in table.schema.items() if dtype == pl.Float64]:
        rounded = _rounding(table[name])
        rows = (rounded - table[name]).abs().arg_sort(nulls_last=True).head(rounded.count())
        table = pl.concat([table, table.with_columns(rounded.alias(name))[rows]])
        is_new = table.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        table, origins = table.filter(is_new), np.append(origins, origins[rows])[is_new.to_numpy()]
    return frame_of(keys.columns, table), origins


def unrounded(values: pl.Series) -> pl.Series:
    """Where one value is the rounding of another, that other in its place."""
    if values.dtype != pl.Float64:
        return values
    known = unnamed(values).drop_nulls().unique().sort()
    pairs = pl.DataFrame({"old": _rounding(known), "new": known}).drop_nulls()
    pairs = pairs.unique("old", keep="first", maintain_order=True)
    return unnamed(values).replace(pairs["old"], pairs["new"]).alias(values.name)


def _rounding(values: pl.Series) -> pl.Series:
    """Null if there is none, or if it is a whole number, which could be another id."""
    rounded = values.cast(pl.Float32).cast(pl.Float64)
    return pl.select(
        pl.when((rounded != values) & (rounded != rounded.floor())).then(rounded)
    ).to_series()
