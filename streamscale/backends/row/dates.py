"""The parts of one date, be it Python's, pandas', NumPy's or text."""

import re
from datetime import UTC, date, datetime, time, timedelta
from numbers import Number
from typing import Any

import numpy as np
import polars as pl

from streamscale.backends.eager.dates import FARTHEST
from streamscale.backends.row.values import Function, is_missing
from streamscale.base.dates import (
    DAY,
    MINUTE,
    SECOND,
    Clock,
    days_of,
    offset_of,
    parts_of,
    trimmed_one,
)
from streamscale.errors import shown
from streamscale.graph.dates import DateParts

_MICROSECOND = timedelta(microseconds=1)
_SHOWN = re.compile(r"^([+-]?\d+)-(\d+)-(\d+) (\d+):(\d+)")


def date_parts(column: str, operation: DateParts) -> Function:
    parts, zone = operation.parts, operation.target_zone

    def all_parts(value: Any) -> list[float | None]:
        if (clock := clock_of(column, operation, value)) is None:
            return [None] * len(parts)
        is_in_utc = str(getattr(value, "tzinfo", None)) == str(UTC)
        operation.check_zone(column, has_zone=clock.has_offset, is_in_utc=is_in_utc)
        instant = clock.shown - clock.offset
        minutes = _minutes_in(zone, instant) if zone else clock.shown // MINUTE
        found = parts_of(minutes, parts) | {"epoch": float(instant) / SECOND}
        return [float(found[part]) for part in parts]

    return all_parts if len(parts) > 1 else lambda value: all_parts(value)[0]


def _minutes_in(zone: str, instant: int) -> int:
    """What clocks in the zone show. Python's table of zones may be of another age than Polars'."""
    if (offset := 0 if zone == "UTC" else offset_of(zone)) is not None:
        return (instant + offset) // MINUTE
    text = pl.Series([instant]).cast(pl.Datetime("us", zone)).cast(pl.String).item()
    year, month, day, hour, minute = map(int, _SHOWN.findall(text)[0])
    return int(days_of(year, month, day)) * 1_440 + hour * 60 + minute


def clock_of(column: str, operation: DateParts, value: Any) -> Clock | None:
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
        case "date" | "time", str() | Number():
            if not (text := trimmed_one(value)):
                return None
            if (clock := operation.layout.read_one(text)) is None:
                raise operation.unreadable(column, text)
            return clock
    raise operation.unsuited(column, shown(value))


def _time_of_day(value: datetime | time) -> int:
    return (value.hour * 60 + value.minute) * MINUTE + value.second * SECOND + value.microsecond


def _with_offset(microseconds: int, offset: timedelta | None = None) -> Clock:
    return Clock(microseconds, offset // _MICROSECOND if offset else 0, offset is not None)
