"""This module makes a fit's `Clock` from its arguments, and gives it to the steps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import polars as pl

from streamscale import stats
from streamscale.base import durations
from streamscale.base.columns import is_text, require
from streamscale.base.dates import ISO_DATE, LAST_YEAR, SECOND
from streamscale.base.durations import Duration
from streamscale.base.written_dates import has_short_year, last_year_of, order_of
from streamscale.errors import DataError, UsageError, listing, shown, warn
from streamscale.fitting.plan.outline import Outline, Use
from streamscale.graph import Column, DateParts, Ticks
from streamscale.graph.clock import Clock
from streamscale.graph.dates import ANY_ZONE, kind_of
from streamscale.stats.dates import DateFormats, DateFormatsOf
from streamscale.stats.statistic import Statistic
from streamscale.steps.protocol import Step
from streamscale.steps.readers import declared_format

_EPOCH_SECONDS = 631_152_000, 4_102_444_800  # From 1990 to 2100.
_EPOCH_UNITS = 1, 10**3, 10**6, 10**9


class Timing(NamedTuple):
    """The arguments `time` and `label_delay` of a fit."""

    column: str
    label_delay: Duration | None = None

    @classmethod
    def of(cls, time: object, label_delay: object) -> "Timing | None":
        if not isinstance(time, str | None):
            raise UsageError(f"time takes the name of a column, not {shown(time)}.")
        delay = None if label_delay is None else durations.checked("label_delay", label_delay)
        if time is None and delay is not None:
            raise UsageError("label_delay needs time, the name of the column of each row's time.")
        return None if time is None else cls(str(time), delay)


def clock_of(
    timing: Timing, schema: pl.Schema, steps: Sequence[Step], ask: Callable[[Statistic], Any]
) -> Clock:
    """Return the clock. `ask` gathers a statistic, or gives None if the source cannot be read."""
    require([name := timing.column], schema)
    x = Column(name, pl.String() if is_text(schema[name]) else schema[name])
    if x.dtype.is_numeric():
        found = ask(stats.extrema(x))
        unit = None if found is None else _epoch_unit(float(found.min), float(found.max))
        scale = 1 if x.dtype.is_integer() else max(SECOND // (unit or 1), 1)
        clock = Clock(x, Ticks(scale), unit and unit * scale)
    else:
        scale = 10**9 if getattr(x.dtype, "time_unit", None) == "ns" else SECOND
        clock = Clock(x, Ticks(scale, _reading(x, steps, ask)), scale)
    delay = clock.duration(timing.label_delay, "label_delay")
    return replace(clock, operation=replace(clock.operation, label_delay=delay))


def with_targets(clock: Clock, uses: Sequence[Use], schema: pl.Schema) -> Clock:
    """Return the clock with the columns of the data that the uses' targets are made from."""
    outline = Outline(schema)
    for use in uses:
        outline.add(use.position, use.step, use.inputs)
    predicted = {use.step.predicted for use in uses}
    targets = {x for name in predicted if name is not None for x in outline.sources(name)}
    if clock.label_delay and not targets:
        warn(
            "No step names a target, so nothing waits for label_delay. Name it in Target or Auto, "
            "or give the windows and lags of the label that delay themselves."
        )
    return replace(clock, targets=tuple(sorted(targets)))


def _epoch_unit(low: float, high: float) -> int | None:
    """Return how many of the numbers make a second, if they are plainly times since 1970."""
    with suppress(ValueError):  # An hour that is written as 2024013112 lies in the same range.
        hours = [datetime.strptime(f"{end:010.0f}", "%Y%m%d%H") for end in (low, high)]
        if all(1990 <= hour.year <= 2100 for hour in hours):
            return None
    first, last = _EPOCH_SECONDS
    return next((unit for unit in _EPOCH_UNITS if first * unit <= low <= high <= last * unit), None)


def _reading(x: Column, steps: Sequence[Step], ask: Callable[[Statistic], Any]) -> DateParts:
    """Return how to read a column of dates, timestamps or their text."""
    if kind_of(x.dtype) == "date":
        return DateParts(("epoch",), zone="UTC" if getattr(x.dtype, "time_zone", None) else None)
    if not is_text(x.dtype):
        raise DataError(
            f"time needs dates, timestamps, their text or numbers, but column {x.name!r} holds "
            f"{x.dtype}. Cast it, or name another column."
        )
    given, last_year = declared_format(steps, x.name)
    found: DateFormats | None = ask(DateFormatsOf((x,), only=given))
    if found is None or not found.examples:
        layout = given or ISO_DATE
        if has_short_year(layout) and not last_year:
            raise DataError(
                f"The times in column {x.name!r} have years of two digits, and no earlier read can "
                f"settle their century. Give Dates({x.name!r}) its last_year."
            )
        return DateParts(("epoch",), format=layout, zone=ANY_ZONE, last_year=last_year or LAST_YEAR)
    formats = [layout for layout in found.distinct if given or order_of(layout)]
    if len(formats) != 1:
        problem = f"The format {given!r} does not read all" if given else "No known format reads"
        problem = "Day and month cannot be told apart in" if formats else problem
        raise DataError(
            f"{problem} the times in column {x.name!r}, such as {listing(found.examples)}. Give "
            f"one format for them all in the step Dates({x.name!r}, format=...), or convert them."
        )
    if "none" in found.offsets and len(found.offsets) > 1:
        raise DataError(
            f"Only some of the times in column {x.name!r} have an offset, so their order is not "
            "known. Give all of them one, or none."
        )
    has_offsets = "none" not in found.offsets
    last_year = last_year or last_year_of("", found.years.get(formats[0], ()))[0]
    zone = "UTC" if has_offsets else None
    return DateParts(("epoch",), format=formats[0], zone=zone, last_year=last_year)
