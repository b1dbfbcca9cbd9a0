"""The functions of `Derive`'s expressions, and the conversions between types that they use.

Each function takes series of one length. Those in `FIXED` take some constants as Python values.
"""

import operator
import re
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_text
from streamscale.base.dates import ISO_DATE, SECOND, format_named, trimmed

Function = Callable[..., pl.Series]
# These arguments must be constants. Each is listed by its position, with its type.
FIXED: dict[str, dict[int, type]] = {
    **{name: {0: str} for name in ("cast", "trycast", "extract", "datediff")},
    **{name: {1: str} for name in ("like", "ilike", "regexplike", "trim")},
    **{name: {1: int} for name in ("left", "right", "round")},
    "substring": {1: int, 2: int},
    "replace": {1: str, 2: str},
    "splitpart": {1: str, 2: int},
    "regexpextract": {1: str, 2: int},
}
DATE_FIELDS: dict[str, Function] = {
    **{
        name: lambda x, name=name: getattr(x.dt, name)()
        for name in ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
    },
    "dow": lambda x: x.dt.weekday() % 7,
    "isodow": lambda x: x.dt.weekday(),
    "doy": lambda x: x.dt.ordinal_day(),
    "epoch": lambda x: pl.Series(numbers(_microseconds(x)) / SECOND, nan_to_null=True),
}
_SECONDS = {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400}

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
    """Return the values in one of the few types that the functions take, with null for NaN."""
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
    """Round to whole numbers, with halves going away from zero."""
    whole = np.trunc(values)
    return whole + np.copysign(abs(values - whole) >= 0.5, values)


def typed(dtype: type[pl.DataType], values: pl.Series) -> pl.Series:
    if values.dtype not in (dtype, pl.Null):
        raise MisfitError(f"needs {dtype}, not {values.dtype} (CAST it)")
    return values.cast(dtype)


def as_text(values: pl.Series) -> pl.Series:
    """Return the values as text. 1.0 gives `1`, since a gap can turn integers into floats."""
    if values.dtype.is_float():
        return values.replace(0.0, 0.0).cast(pl.String).str.strip_suffix(".0")
    if isinstance(values.dtype, pl.Datetime):
        offset = "%:z" if values.dtype.time_zone else ""
        return values.dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{offset}")
    return values.cast(pl.String)


def alike(*columns: pl.Series) -> list[pl.Series]:
    """Return the columns in one type. Text beside a date is read as a date."""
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


_text, _truth = partial(typed, pl.String), partial(typed, pl.Boolean)


@np.errstate(all="ignore")
def _arithmetic(function: Callable[..., Any], *columns: pl.Series) -> pl.Series:
    # NumPy's shortcuts for a single value round differently, so each array gets an extra value.
    arrays = [np.append(numbers(column), 1.0) for column in columns]
    is_missing = np.isnan(arrays).any(axis=0)
    return pl.Series(np.where(is_missing, np.nan, function(*arrays))[:-1], nan_to_null=True)


def _divide(a: Any, b: Any) -> Any:
    return a / (b + 0.0)  # As in a formula, -0.0 counts as 0.0.


def _log(*given: Any) -> Any:
    base, x = given if len(given) > 1 else (10, *given)
    return np.where(
        base == 10, np.log10(x), np.where(base == 2, np.log2(x), np.log(x) / np.log(base))
    )


def _round(x: pl.Series, digits: int = 0) -> pl.Series:
    def to_digits(values: Any) -> Any:
        scale = np.float64(10) ** abs(digits)
        found = rounded(values * scale) / scale if digits > 0 else rounded(values / scale) * scale
        return np.where(np.isfinite(found), found, values)

    return _arithmetic(to_digits, x)


def _remainder(a: pl.Series, b: pl.Series) -> pl.Series:
    """Return the remainder, with the sign of `a`. It is exact for integers such as ids."""
    if not (a.dtype.is_integer() and b.dtype.is_integer()):
        return _arithmetic(np.fmod, a, b)
    a, b = a.cast(pl.Int128), b.cast(pl.Int128)
    return a.abs() % b.abs() * a.sign()


def _subtract(a: pl.Series, b: pl.Series) -> pl.Series:
    if not (a.dtype.is_temporal() and b.dtype.is_temporal()):
        return _arithmetic(np.subtract, a, b)
    if a.dtype == b.dtype == pl.Date:
        return _arithmetic(np.subtract, a.to_physical(), b.to_physical())
    if b.dtype == pl.Duration:
        return _add(a, -b)
    return (operator.sub(*map(_microseconds, alike(a, b)))).cast(pl.Duration("us"))  # type: ignore[no-any-return]


def _add(a: pl.Series, b: pl.Series) -> pl.Series:
    a, b = (b, a) if a.dtype == pl.Duration else (a, b)
    if b.dtype != pl.Duration or not isinstance(a.dtype, pl.Date | pl.Datetime | pl.Duration):
        return _arithmetic(np.add, a, b)
    return (a.cast(pl.Datetime("us")) if a.dtype == pl.Date else a) + b


def _microseconds(x: pl.Series) -> pl.Series:
    if x.dtype == pl.Time:
        return x.to_physical() // 1_000
    return (x.cast(pl.Datetime("us")) if x.dtype == pl.Date else x).to_physical()


def _extract(field: str, x: pl.Series) -> pl.Series:
    if field not in DATE_FIELDS:
        raise MisfitError(f"has no field {field!r} (there are {', '.join(DATE_FIELDS)})")
    if x.dtype == pl.Duration and field != "epoch":
        raise MisfitError("takes only EPOCH from a duration")
    if not (x.dtype.is_temporal() or x.dtype == pl.Null):
        raise MisfitError(f"needs a date, not {x.dtype} (CAST it AS TIMESTAMP)")
    x = x.cast(pl.Datetime("us")) if x.dtype in (pl.Date, pl.Null) else x
    return DATE_FIELDS[field](x)


def _boundaries(unit: str, end: pl.Series, start: pl.Series) -> pl.Series:
    """Return how many times a new `unit` begins between two times."""

    def count(x: pl.Series) -> pl.Series:
        year = _extract("year", x).cast(pl.Int64)
        if unit in ("year", "month"):
            return year if unit == "year" else year * 12 + _extract("month", x)
        if unit not in _SECONDS:
            raise MisfitError(
                f"has no unit {unit!r} (there are year, month, {', '.join(_SECONDS)})"
            )
        return _microseconds(cast("DATE", x) if unit == "day" else x) // (_SECONDS[unit] * SECOND)

    end, start = alike(end, start)
    return count(end) - count(start)


def _compared(test: Callable[..., Any]) -> Function:
    return lambda a, b: _truth(test(*alike(a, b)))


def _across(function: Callable[..., pl.Expr]) -> Function:
    return lambda *columns: pl.select(function(*map(pl.lit, alike(*columns)))).to_series()


def _like(flags: str, x: pl.Series, pattern: str) -> pl.Series:
    wildcards = {"%": ".*", "_": "."}
    regex = re.sub(r"(?s).", lambda c: wildcards.get(c[0]) or pl.escape_regex(c[0]), pattern)
    return _text(x).str.contains(f"(?{flags})^{regex}$")


def _substring(x: pl.Series, start: int, length: int | None = None) -> pl.Series:
    if start < 1 or (length or 0) < 0:
        raise MisfitError("counts from 1, and takes no negative length (see RIGHT)")
    return _text(x).str.slice(start - 1, length)


def _split_part(x: pl.Series, mark: str, place: int) -> pl.Series:
    if not (mark and place):
        raise MisfitError("needs a separator, and counts from 1")
    parts = _text(x).str.split(mark).list.get(place - (place > 0), null_on_oob=True)
    return _unless_null(x, parts.fill_null(""))


def _unless_null(x: pl.Series, result: pl.Series) -> pl.Series:
    return result.set(x.is_null(), None)


_equal, _at_most = _compared(operator.eq), _compared(operator.le)
_same = _compared(pl.Series.eq_missing)
_OF_ONE_NUMBER = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "cbrt", "exp", "log1p", "sign")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "radians", "degrees")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    "log": np.log,
    "neg": np.negative,
}
_OF_TWO_NUMBERS = {"*": np.multiply, "/": _divide, "pow": np.power, "atan2": np.arctan2}

FUNCTIONS: dict[str, Function] = {
    **{name: lambda x, /, *, f=f: _arithmetic(f, x) for name, f in _OF_ONE_NUMBER.items()},
    **{name: lambda a, b, *, f=f: _arithmetic(f, a, b) for name, f in _OF_TWO_NUMBERS.items()},
    "+": _add,
    "-": _subtract,
    "mod": _remainder,
    "log_base": partial(_arithmetic, _log),
    "round": _round,
    "==": _equal,
    "!=": _compared(operator.ne),
    "<": _compared(operator.lt),
    "<=": _at_most,
    ">": _compared(operator.gt),
    ">=": _compared(operator.ge),
    "is": _same,
    "nullsafeeq": _same,
    "nullsafeneq": lambda a, b: ~_same(a, b),
    "between": lambda x, low, high: _at_most(low, x) & _at_most(x, high),
    "in": lambda x, *others: reduce(operator.or_, (_equal(x, other) for other in others)),
    "and": lambda a, b: _truth(a) & _truth(b),
    "or": lambda a, b: _truth(a) | _truth(b),
    "not": lambda x: ~_truth(x),
    "coalesce": _across(pl.coalesce),
    "greatest": _across(pl.max_horizontal),
    "least": _across(pl.min_horizontal),
    "nullif": lambda a, b: a.set(_equal(a, b).fill_null(value=False), None),
    "cast": cast,
    "trycast": partial(cast, strict=False),
    "extract": _extract,
    "datediff": _boundaries,
    "dpipe": lambda a, b: as_text(a) + as_text(b),
    "concat": lambda *parts: reduce(operator.add, (as_text(x).fill_null("") for x in parts)),
    "lower": lambda x: _text(x).str.to_lowercase(),
    "upper": lambda x: _text(x).str.to_uppercase(),
    "length": lambda x: _text(x).str.len_chars(),
    "trim": lambda x, marks=" ": _text(x).str.strip_chars(marks),
    "left": lambda x, count: _text(x).str.head(count),
    "right": lambda x, count: _text(x).str.tail(count),
    "substring": _substring,
    "splitpart": _split_part,
    "replace": lambda x, old, new: _text(x).str.replace_all(old, new if old else "", literal=True),
    "startswith": lambda x, part: _text(x).str.starts_with(pl.lit(_text(part))),
    "endswith": lambda x, part: _text(x).str.ends_with(pl.lit(_text(part))),
    "contains": lambda x, part: _text(x).str.contains(pl.lit(_text(part)), literal=True),
    "like": partial(_like, "s"),
    "ilike": partial(_like, "si"),
    "regexplike": lambda x, pattern: _text(x).str.contains(pattern),
    "regexpextract": lambda x, pattern, group=0: _unless_null(
        x, _text(x).str.extract(pattern, group).fill_null("")
    ),
}
