"""Lines up the periods of new data with the fitted ones, and names them."""

from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.graph import Column
from streamscale.io.source import Source
from streamscale.stats.partitions import EPOCH, Partitions
from streamscale.stats.periods import NO_TIME
from streamscale.stats.summaries import DAY, HOUR, MEASURED, ROWS, Summaries, SummariesOf

FEWEST_PERIODS = 3  # With fewer, nothing is known of how they vary.
_MOST_NEW_PERIODS, _MEASURED = 100_000, 4_096
_LAST_SECOND = 250_000_000_000  # Python's dates end soon after.


def timed_for(fitted: SummariesOf, old: Summaries, source: Source, time: str | None) -> SummariesOf:
    """Return the statistic for new data, with whatever tells the time there.

    Times are taken by the hour, since the new data's days may begin at another hour than UTC's.
    """
    width = HOUR * fitted.per_second if fitted.ticks and fitted.per_second else old.width
    asked = replace(fitted, most=_MOST_NEW_PERIODS, width=width, measured=_MEASURED)
    if fitted.ticks and time not in source.schema:
        return replace(asked, ticks=None)
    if (partitions := fitted.partitions) is None:
        return asked
    in_folders = [Partitions.of(file.folder_keys) for file in source.files[:1]]
    if partitions not in in_folders and all(key in source.schema for key in partitions.keys):
        return replace(asked, keys=tuple(Column(key, pl.String()) for key in partitions.keys))
    return asked


@dataclass(frozen=True, eq=False)
class Timeline:
    """One column's summaries: those that were fitted, and those that were `gathered` anew."""

    statistic: SummariesOf
    fitted: Summaries
    gathered: Summaries

    @cached_property
    def old(self) -> Summaries:
        """The fitted periods, without the rows that have no time."""
        return self.fitted.only(self.fitted.starts < NO_TIME)

    @cached_property
    def new(self) -> Summaries:
        """The new data in periods as long as the fitted ones, and in as few as can hold it."""
        found, width = self.gathered, self.fitted.width
        if found.width >= width:
            return found
        cuts = (
            np.where(found.starts < NO_TIME, (found.starts - hour) // width * width + hour, NO_TIME)
            for hour in range(0, width, found.width)
        )
        return found.pooled(min(cuts, key=lambda starts: np.count_nonzero(np.diff(starts))))

    @property
    def has_normal(self) -> bool:
        return len(self.old.starts) >= FEWEST_PERIODS

    @property
    def is_dated(self) -> bool:
        """Whether any new rows have a time."""
        return bool(self.new.starts[0] < NO_TIME)

    @property
    def length(self) -> int:
        """How many new periods have a time."""
        return int(np.count_nonzero(self.new.starts < NO_TIME))

    @property
    def is_exact(self) -> bool:
        """Whether every fitted row was measured."""
        return bool((self.fitted.table[MEASURED] == self.fitted.table[ROWS]).all())

    @property
    def noun(self) -> str:
        """The word for a period."""
        partitions, second = self.statistic.partitions, self.statistic.per_second
        if partitions:
            return partitions.parts[-1]
        if not (second and self.has_normal):
            return "period"
        step = np.median(np.diff(self.old.starts)) / second
        return {HOUR: "hour", DAY: "day"}.get(step, "period")

    def label(self, start: int) -> str:
        partitions, second = self.statistic.partitions, self.statistic.per_second
        if start == NO_TIME:
            return "the rows with no time"
        if partitions and not partitions.is_dated:
            return partitions.label(start)
        if not second or abs(start / second) > _LAST_SECOND or start / second < -_LAST_SECOND / 5:
            return f"period {start}"
        moment = EPOCH + timedelta(seconds=start // second)
        is_hourly = self.noun == "hour" or self.fitted.width == HOUR * second
        if is_hourly and (self.fitted.starts % (DAY * second)).any():
            return moment.isoformat(" ", "minutes")
        return (moment + timedelta(hours=12)).date().isoformat()

    def weekdays(self, starts: Array) -> Array:
        """Return each period's day of the week. Without dates, all are the same."""
        day = DAY * (self.statistic.per_second or 0)
        if self.noun == "hour":  # The hour of the day matters more, and has more examples.
            return starts // (day // 24) % 24 if day else starts * 0
        if self.noun != "day":
            return starts * 0
        return (starts + day // 2) // day % 7 if day else starts % 7

    def stretches(self) -> tuple[Summaries, Summaries] | None:
        """Return all the new data as one period, after fitted stretches of a like length.

        It is None if the new data is one period already, or the fit has too few such stretches.
        """
        count, length = len(self.old.starts), self.length
        if not self.is_dated:
            length = round(self.new.table[ROWS].sum() / np.median(self.old.table[ROWS]))
        if length < 2 or count // length < FEWEST_PERIODS:
            return None
        latest = self.old.only(slice(count % length, None))
        return latest.pooled(latest.starts[::length].repeat(length)), as_one(self.new)


def as_one(periods: Summaries) -> Summaries:
    return periods.pooled(np.full_like(periods.starts, periods.starts[0]))
