"""Readers that turn a record's values into the numbers, keys and times that a frame would hold."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_float
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale.backends.eager.folds import FARTHEST_INSTANT
from streamscale.backends.eager.kernels import FARTHEST
from streamscale.base.arrow import text_of
from streamscale.base.dates import (
    DAY,
    ISO_DATE,
    MINUTE,
    SECOND,
    WallTime,
    days_of,
    format_named,
    offset_of,
    parts_of,
    trimmed_one,
)
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import wrong_length
from streamscale.base.written_dates import is_undated
from streamscale.errors import DataError, shown
from streamscale.graph import Column
from streamscale.graph.dates import DateParts
from streamscale.graph.time import Ticks

Function: TypeAlias = Callable[..., Any]
_MICROSECOND = timedelta(microseconds=1)
_SHOWN = re.compile(r"^([+-]?\d+)-(\d+)-(\d+) (\d+):(\d+)")


def is_missing(value: Any) -> bool:
    try:
        return bool(value is None or value != value)
    except TypeError:  # pandas' NA will not say whether it equals itself. Nor will a series.
        return not isinstance(value, Iterable)


def to_float32(value: float) -> float:
    return c_float(value).value


def with_roundings(table: dict[tuple[Any, ...], Any], dtypes: Sequence[pl.DataType]) -> None:
    """Add the keys' roundings to float32, as `base.keys.with_roundings` does for a frame."""
    for place in (place for place, dtype in enumerate(dtypes) if dtype == pl.Float64):
        keys = list(table)
        exact = np.array([key[place] for key in keys], float)
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = exact.astype(np.float32).astype(float)
            (rows,) = ((rounded != exact) & (rounded > np.floor(rounded))).nonzero()
        rows = rows[np.argsort(abs(rounded[rows] - exact[rows]), kind="stable")]
        for row, value in zip(rows.tolist(), rounded[rows].tolist(), strict=True):
            key = keys[row]
            table.setdefault((*key[:place], value, *key[place + 1 :]), table[key])


def by_value(table: dict[Any, Any], dtype: pl.DataType) -> dict[Any, Any]:
    """Return a table whose keys are single values of this type, with their roundings added."""
    if dtype != pl.Float64:
        return table
    with_roundings(by_row := {(key,): entry for key, entry in table.items()}, [dtype])
    return {key: entry for (key,), entry in by_row.items()}


def to_float(column: str, value: Any) -> float | None:
    if type(value) in (int, float) or (
        isinstance(value, Number) and not isinstance(value, bool | complex)
    ):
        try:
            return float(value)
        except OverflowError:
            pass
    elif value is None or (not isinstance(value, Iterable) and is_missing(value)):
        return None
    raise DataError(f"Column {column!r} needs a number, not {value!r}. Convert it first.")


def to_floats(column: str, row: Any) -> list[float | None] | None:
    return to_each(column, partial(to_float, column), row, "numbers")


def to_vector(column: str, cell: Any, length: int) -> list[float | None]:
    """Return the elements of a cell of any shape, end to end. An absent one has only gaps."""
    is_cell = isinstance(cell, Iterable) and not isinstance(cell, str | bytes | dict)
    found = to_floats(column, np.array(cell, object).ravel() if is_cell else cell)
    if found and len(found) != length:
        raise wrong_length(column, len(found), length)
    return found or [None] * length


def to_each(column: str, function: Function, row: Any, wanted: str = "values") -> list[Any] | None:
    """Apply a function to each element of a list. A missing list may be NaN, as in pandas."""
    if type(row) is np.ndarray and row.dtype.kind in "iuf":
        row = row.tolist()
    if isinstance(row, Iterable) and not isinstance(row, str | bytes | dict):
        return list(map(function, row))
    if is_missing(row):
        return None
    raise DataError(f"Column {column!r} needs a list of {wanted}, not {row!r}.")


def over_cell(column: Column, function: Function, wanted: str = "values") -> Function:
    """Return a function that applies another to each element of a list, or of an array's lists."""
    for _ in range(len(shape_of(column.dtype)) or 1):
        function = partial(to_each, column.name, function, wanted=wanted)
    return function


def elements_of(cell: list[Any] | None) -> Iterator[Any]:
    """Yield the elements of nested lists. A null list within them counts as one null."""
    for item in cell or ():
        yield from elements_of(item) if type(item) is list else [item]


def key_reader(column: str, dtype: pl.DataType) -> Function:
    """Return a function from a value to the key that Polars would compare, or to None."""
    kind = float if dtype.is_float() else dtype.to_python()
    is_numeric, is_float32 = dtype.is_numeric(), dtype == pl.Float32

    def read(value: Any) -> Any:
        if type(value) is kind and kind is not float:
            return value
        if isinstance(value, np.generic):
            value = pl.Series(np.array([value])).item()
        if not isinstance(value, list | dict | np.ndarray) and is_missing(value):
            return None
        if is_numeric and isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            if kind is float:
                return to_float32(float(value)) if is_float32 else float(value)
            return Decimal(repr(value)) if kind is Decimal and isinstance(value, float) else value
        if kind is str and (text := text_of(value)):
            return text
        if dtype == pl.Null or (not is_numeric and isinstance(value, kind) and dtype != pl.Date):
            return value
        raise DataError(
            f"Column {column!r} held {dtype} in the fit, not values such as {value!r}. Convert it "
            "first."
        )

    return read


def date_parts(column: str, operation: DateParts) -> Function:
    parts, zone = operation.parts, operation.target_zone

    def all_parts(value: Any) -> list[float | None]:
        if (clock := wall_time_of(column, operation, value)) is None:
            return [None] * len(parts)
        is_in_utc = str(getattr(value, "tzinfo", None)) == str(UTC)
        operation.check_zone(column, has_zone=clock.has_offset, is_in_utc=is_in_utc)
        instant = clock.shown - clock.offset
        minutes = _minutes_in(zone, instant) if zone else clock.shown // MINUTE
        found = parts_of(minutes, parts) | {"epoch": float(instant) / SECOND}
        return [float(found[part]) for part in parts]

    return all_parts if len(parts) > 1 else lambda value: all_parts(value)[0]


def ticks_of(column: str, operation: Ticks, value: Any) -> int | None:
    if operation.dates is not None:
        if (clock := wall_time_of(column, operation.dates, value)) is None:
            return None
        operation.dates.check_zone(column, has_zone=clock.has_offset)
        ticks = int(clock.shown - clock.offset) * (finer := operation.scale // SECOND)
        ticks += _nanoseconds(value) if finer > 1 else 0
    elif is_missing(value):
        return None
    elif isinstance(value, bool) or not isinstance(value, Number):
        raise operation.unsuited(column, shown(value))
    elif isinstance(value, int | np.integer):
        ticks = int(value) * operation.scale
    else:
        exact = float(value) * operation.scale  # type: ignore[arg-type]
        if not abs(exact) < 2**63 or (operation.is_whole and not exact.is_integer()):
            raise operation.unsuited(column, shown(value))
        ticks = round(exact)
    if abs(ticks) >= 2**63:
        raise operation.unsuited(column, shown(value))
    return ticks


def instant_of(layout: str | None, value: Any) -> int | None:
    """Return what `Instant` makes of a value."""
    if layout is None and not isinstance(value, date | np.datetime64 | bool):
        with suppress(TypeError, ValueError):
            return math.floor(x) if abs(x := float(value)) < FARTHEST_INSTANT else None
        return None
    for text in (layout or ISO_DATE, ISO_DATE):
        with suppress(DataError):
            if isinstance(value, str | Number):  # As for a frame, the format is taken strictly.
                if (clock := format_named(text).read_one(trimmed_one(value))) is None:
                    continue
            else:
                clock = wall_time_of("", _reader_of(text), value)
            return None if clock is None else int(clock.shown - clock.offset) // SECOND
    return None


@cache
def _reader_of(layout: str) -> DateParts:
    return DateParts(("epoch",), format=layout)


def _nanoseconds(value: Any) -> int:
    """Return the part of a time that is finer than a microsecond, which pandas and NumPy hold."""
    if isinstance(value, np.datetime64) and value.dtype == "M8[ns]":
        return int(value.astype(np.int64)) % 1_000
    return getattr(value, "nanosecond", 0)


def wall_time_of(column: str, operation: DateParts, value: Any) -> WallTime | None:
    """Read a date, time or duration from Python, pandas, NumPy or text. A gap gives None."""
    if not isinstance(value, np.ndarray) and is_missing(value):
        return None
    match operation.kind, value:
        case "date", datetime():
            days = days_of(value.year, value.month, value.day)
            return _with_offset(days * DAY + _time_of_day(value), value.utcoffset())
        case "date", date():
            return _with_offset(days_of(value.year, value.month, value.day) * DAY)
        case "time", time():
            return _with_offset(_time_of_day(value), value.utcoffset())
        case "duration", timedelta():
            return _with_offset(value // _MICROSECOND)
        case ("date", np.datetime64()) | ("duration", np.timedelta64()):
            kind = value.dtype.char
            if abs(int(value.astype(f"{kind}8[s]").astype(np.int64))) * SECOND <= FARTHEST:
                return _with_offset(int(value.astype(f"{kind}8[us]").astype(np.int64)))
        case ("date" | "time", str() | Number()) | ("duration", str()):
            if not (text := trimmed_one(value)):
                return None
            if (clock := operation.reader.read_one(text)) is None and not is_undated(text):
                operation.reject(column, text)
            return clock
    raise operation.unsuited(column, shown(value))


def _minutes_in(zone: str, instant: int) -> int:
    """Return the local time in minutes, by Polars' table of zones, since Python's may differ."""
    if (offset := 0 if zone == "UTC" else offset_of(zone)) is not None:
        return (instant + offset) // MINUTE
    text = pl.Series([instant]).cast(pl.Datetime("us", zone)).cast(pl.String).item()
    year, month, day, hour, minute = map(int, _SHOWN.findall(text)[0])
    return int(days_of(year, month, day)) * 1_440 + hour * 60 + minute


def _time_of_day(value: datetime | time) -> int:
    return (value.hour * 60 + value.minute) * MINUTE + value.second * SECOND + value.microsecond


def _with_offset(microseconds: int, offset: timedelta | None = None) -> WallTime:
    return WallTime(microseconds, offset // _MICROSECOND if offset else 0, offset is not None)
