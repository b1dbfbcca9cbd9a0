"""The parts of a column of dates."""

import numpy as np
import polars as pl

from streamscale.backends.eager.values import Numbers, Value, as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import is_blank, is_text, unnamed
from streamscale.base.dates import DAY, MINUTE, SECOND, offset_of, parts_of, trimmed
from streamscale.graph.dates import DateParts, kind_of

FARTHEST = 2**62  # In microseconds: some 146,000 years.

_NANOSECONDS = {"ns": 1, "us": 1_000, "ms": 1_000_000}


def date_parts(column: str, operation: DateParts, value: Value) -> list[Value]:
    values = unnamed(as_series(value))
    if values.is_empty() or is_blank(values):
        return [Numbers(np.zeros(len(values)), np.ones(len(values), bool)) for _ in operation.parts]
    shown, instants, is_null = read_times(column, operation, values)
    found = parts_of(shown // MINUTE, operation.parts) | {"epoch": instants / SECOND}
    nulls = is_null.to_numpy() if is_null.any() else None
    return [Numbers(found[part].astype(np.float64), nulls) for part in operation.parts]


def read_times(
    column: str, operation: DateParts, values: pl.Series
) -> tuple[Array, Array, pl.Series]:
    """In microseconds, what the clock shows and the instant that is meant; and which are null."""
    if kind_of(values.dtype) == operation.kind:
        shown, instants = _of_temporal(column, operation, values)
    elif operation.kind != "duration" and (is_text(values.dtype) or values.dtype.is_numeric()):
        shown, instants = _of_text(column, operation, values := trimmed(values))
    else:
        raise operation.unsuited(column, values.dtype)
    return shown, instants, values.is_null()


def shown_in(zone: str | None, instants: Array) -> Array:
    """What clocks in the zone show at these instants."""
    if zone in (None, "UTC"):
        return instants
    if (offset := offset_of(zone)) is not None:
        return instants + offset
    zoned = pl.Series(instants).cast(pl.Datetime("us", zone))
    return zoned.dt.replace_time_zone(None).to_physical().to_numpy()


def _of_temporal(column: str, operation: DateParts, values: pl.Series) -> tuple[Array, Array]:
    zone = getattr(values.dtype, "time_zone", None)
    operation.check_zone(column, has_zone=zone is not None, is_in_utc=zone == "UTC")
    ticks = values.to_physical().fill_null(0).to_numpy().astype(np.int64, copy=False)
    unit = getattr(values.dtype, "time_unit", "ns")
    tick = DAY if values.dtype == pl.Date else _NANOSECONDS[unit] // 1_000
    if tick and max(-int(ticks.min()), int(ticks.max())) * tick > FARTHEST:
        raise operation.unsuited(column, "a value that is over 100,000 years away")
    instants = ticks * tick if tick else ticks // 1_000
    return shown_in(operation.target_zone or zone, instants), instants


def _of_text(column: str, operation: DateParts, texts: pl.Series) -> tuple[Array, Array]:
    (shown, offset, has_offset), is_read = operation.layout.read(texts)
    if (unread := ~is_read & texts.is_not_null().to_numpy()).any():
        raise operation.unreadable(column, texts[int(unread.argmax())])
    for has_zone in (True, False):
        if (is_read & (has_offset == has_zone)).any():
            operation.check_zone(column, has_zone=has_zone)
    instants = shown - offset
    return shown_in(zone, instants) if (zone := operation.target_zone) else shown, instants
