"""How the values in an expression are read, brought to one type and cast."""

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_text
from streamscale.base.dates import ISO_DATE, format_named, trimmed

CAST_TYPES: dict[str, pl.DataType] = {
    **dict.fromkeys(["DOUBLE", "FLOAT"], pl.Float64()),
    **dict.fromkeys(["TINYINT", "SMALLINT", "INT", "BIGINT"], pl.Int64()),
    **dict.fromkeys(["TEXT", "VARCHAR"], pl.String()),
    **dict.fromkeys(["TIMESTAMP", "TIMESTAMPNTZ", "DATETIME"], pl.Datetime("us")),
    "BOOLEAN": pl.Boolean(),
    "DATE": pl.Date(),
}
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "0"], False)


class MisfitError(Exception):
    """A function cannot take its arguments. The text says why, as the end of a sentence."""


def plain(values: pl.Series) -> pl.Series:
    """In one of the few types that functions know. NaN is null."""
    dtype = values.dtype
    if dtype.is_float() or dtype.is_decimal():
        return values.cast(pl.Float64).fill_nan(None)
    return values.cast(pl.String) if is_text(dtype) else values


def is_number(values: pl.Series) -> bool:
    return values.dtype.is_numeric() or values.dtype in (pl.Boolean, pl.Null)


def numbers(values: pl.Series) -> Array:
    if not is_number(values):
        remedy = "EPOCH(...) gives seconds" if values.dtype.is_temporal() else "CAST it"
        raise MisfitError(f"needs numbers, not {values.dtype} ({remedy})")
    return values.cast(pl.Float64).to_numpy()


def rounded(values: Array) -> Array:
    """Halves go away from zero."""
    whole = np.trunc(values)
    return whole + np.copysign(abs(values - whole) >= 0.5, values)


def typed(dtype: type[pl.DataType], values: pl.Series) -> pl.Series:
    if values.dtype not in (dtype, pl.Null):
        raise MisfitError(f"needs {dtype}, not {values.dtype} (CAST it)")
    return values.cast(dtype)


def as_text(values: pl.Series) -> pl.Series:
    """1 and 1.0 are both `1`, since a gap makes floats of a column of whole numbers."""
    if values.dtype.is_float():
        return values.replace(0.0, 0.0).cast(pl.String).str.strip_suffix(".0")
    if isinstance(values.dtype, pl.Datetime):
        return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "%:z" * bool(values.dtype.time_zone))
    return values.cast(pl.String)


def alike(*columns: pl.Series) -> list[pl.Series]:
    """In one type. Text beside a date is read as one."""
    known = [column for column in columns if column.dtype != pl.Null] or list(columns)
    types = {column.dtype for column in known}
    if len(types) == 1:
        return [column.cast(known[0].dtype) for column in columns]
    if all(map(is_number, known)):
        is_whole = all(dtype.is_integer() for dtype in types)
        return [column.cast(pl.Int128 if is_whole else pl.Float64) for column in columns]
    if all(isinstance(dtype, pl.Date | pl.Datetime | pl.String) for dtype in types):
        zones = [getattr(c.dtype, "time_zone", None) for c in known if c.dtype != pl.String]
        if all(zones) or not any(zones):
            return [_moments(column, zones[0]) for column in columns]
    found = " and ".join(dict.fromkeys(str(column.dtype) for column in known))
    raise MisfitError(f"mixes {found} (CAST one of them)")


def cast(name: str, values: pl.Series, *, strict: bool = True) -> pl.Series:
    target, dtype = CAST_TYPES[name], values.dtype
    if target == pl.String:
        return as_text(values)
    if dtype == pl.String:
        values = trimmed(values)
        result = _parsed(values, target)
    elif dtype != pl.Null and target.is_temporal() != isinstance(dtype, pl.Date | pl.Datetime):
        raise MisfitError(f"cannot make {name} of {dtype}")
    elif isinstance(dtype, pl.Datetime):
        result = values.dt.replace_time_zone(None).cast(target)
    elif dtype.is_integer() or dtype in (pl.Date, pl.Null):
        result = values.cast(target, strict=False)
    else:
        result = _from_floats(pl.Series(numbers(values)).fill_nan(None), target)
    if strict:
        _check_kept(values, result, name)
    return result


def _check_kept(values: pl.Series, result: pl.Series, name: str) -> None:
    if result.null_count() > values.null_count():
        lost = values.filter(result.is_null()).drop_nulls()[0]
        raise MisfitError(f"cannot make {name} of {str(lost)[:60]!r} (TRY_CAST would give null)")


def _from_floats(values: pl.Series, target: pl.DataType) -> pl.Series:
    return (values.round() if target == pl.Int64 else values).cast(target, strict=False)


def _parsed(texts: pl.Series, target: pl.DataType) -> pl.Series:
    if target == pl.Boolean:
        return texts.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=target)
    if target.is_numeric():
        floats = _from_floats(plain(texts.cast(pl.Float64, strict=False)), target)
        return plain(texts.cast(target, strict=False)).fill_null(floats)
    (shown, offset, _), is_read = format_named(ISO_DATE).read(texts)
    moments = pl.Series(shown if target == pl.Date else shown - offset).cast(pl.Datetime("us"))
    return moments.set(pl.Series(~is_read), None).cast(target)


def _moments(values: pl.Series, zone: str | None) -> pl.Series:
    if values.dtype == pl.String:
        (_, _, has_offset), is_read = format_named(ISO_DATE).read(trimmed(values))
        if (is_read & (has_offset != bool(zone))).any():
            raise MisfitError("mixes times with and without a zone (CAST them AS TIMESTAMP)")
        values = cast("TIMESTAMP", values)
    return values.cast(pl.Datetime("us", zone))
