"""A category as text that depends on its value alone, and not on the type that holds it.

It is what Python's `str` gives, but 1.0 is `1`, a fraction that float32 holds has that type's
digits, an instant is in UTC, a duration is in microseconds, and bytes are in hexadecimal. Saved
scalers rely on every character.
"""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl

from streamscale.base.columns import as_keys, label

_WHOLE_BELOW = 2.0**127
_PLAIN_FROM = 1e-4  # Below this Python writes an exponent, in another way than Polars.


def spelled(values: pl.Series) -> pl.Series:
    """Missing values give null."""
    dtype = values.dtype
    values = as_keys(values, dtype)
    if dtype.is_float():
        return _of_floats(values.cast(pl.Float64))
    if dtype == pl.Boolean:
        return values.cast(pl.String).str.to_titlecase()
    if dtype == pl.Binary:
        return values.bin.encode("hex")
    if dtype == pl.Duration:
        return values.dt.total_microseconds().cast(pl.String)
    if isinstance(dtype, pl.Datetime | pl.Time):
        form = "%T%.6f" if dtype == pl.Time else "%F %T%.6f"
        if getattr(dtype, "time_zone", None):
            values, form = values.dt.convert_time_zone("UTC"), f"{form}+00:00"
        return values.dt.to_string(form).str.replace(".000000", "", literal=True)
    texts = values.cast(pl.String)
    if isinstance(dtype, pl.Decimal) and dtype.scale:
        return texts.str.strip_chars_end("0").str.strip_suffix(".")
    return texts


def _of_floats(values: pl.Series) -> pl.Series:
    is_whole = (values == values.floor()) & (values.abs() < _WHOLE_BELOW)
    whole = values.set(~is_whole, None).cast(pl.Int128).cast(pl.String)
    if is_whole.all():
        return whole
    narrow = values.cast(pl.Float32)
    digits = narrow.cast(pl.String).zip_with(narrow == values, values.cast(pl.String))
    texts = whole.zip_with(is_whole, digits)
    has_exponent = ~is_whole & ~values.abs().is_between(_PLAIN_FROM, _WHOLE_BELOW, "none")
    if len(rare := has_exponent.arg_true()):
        texts = texts.scatter(rare, list(map(spell, values.gather(rare))))
    return texts


def spell(value: object) -> str:
    """Of one value that is not missing."""
    match value:
        case float() if value.is_integer() and abs(value) < _WHOLE_BELOW:
            return str(int(value))
        case float() if abs(value) < _WHOLE_BELOW and float(narrow := np.float32(value)) == value:
            return repr(float(np.format_float_scientific(narrow)))
        case Decimal():
            return label(abs(value) if value.is_zero() else value, pl.Decimal())
        case bytes():
            return value.hex()
        case timedelta():
            return str(value // timedelta(microseconds=1))
        case datetime():
            return datetime.isoformat(value.astimezone(UTC) if value.tzinfo else value, " ")
    return str(value)
