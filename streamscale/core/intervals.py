"""pandas' intervals are read as text, such as `(2, 10]`, but have an order of their own."""

import polars as pl

INTERVAL = "pandas.interval"

_LEADING_NUMBER = r"^(-?(?:inf|[\d.]+(?:e[+-]\d+)?))"


def holds_intervals(dtype: pl.DataType | None) -> bool:
    return isinstance(dtype, pl.BaseExtension) and dtype.ext_name() == INTERVAL


def by_ends(texts: pl.Expr) -> list[pl.Expr]:
    """Keys that sort them. An end is a number, or a time that starts with its years or days."""
    ends = [texts.str.extract(pattern) for pattern in (r"^.([^,]*),", r", (.*).$")]
    numbers = [end.str.extract(_LEADING_NUMBER).cast(pl.Float64, strict=False) for end in ends]
    return [numbers[0], ends[0], numbers[1], ends[1]]
