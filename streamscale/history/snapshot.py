"""A history as one call sees it, and the checks that the call's rows can follow it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import cast

import polars as pl

from streamscale.errors import DataError, warn
from streamscale.graph import Node
from streamscale.graph.clock import Clock
from streamscale.history.inputs import Record
from streamscale.past import Past


class Admission:
    """The checks for one source: no row is too old, and no held row comes again before another.

    A row that is held may well be asked about, since it never sees itself. It would count twice
    only for a later row of the same source.
    """

    def __init__(self, past: Past, clock: Clock, ticks: str) -> None:
        self._past, self._clock, self._ticks = past, clock, ticks
        self._repeats: Counter[int] = Counter()

    def check_rows(self, rows: Sequence[Record]) -> None:
        if timed := [row for row in rows if row[self._ticks] is not None]:
            times = [row[self._ticks] for row in timed]
            self._check(min(times), max(times), timed if len(timed) > 1 else ())

    def check(self, frame: pl.DataFrame) -> None:
        ticks, latest = frame[self._ticks], self._past.latest
        if latest is not None and ticks.count():
            # The stage gives nulls for the columns that its part of the scaler does not read.
            known = frame[[column.name for column in frame if column.count()]]
            rows = known.filter(ticks <= latest).iter_rows(named=True)
            self._check(cast(int, ticks.min()), cast(int, ticks.max()), rows)

    def _check(self, first: int, last: int, rows: Iterable[Record]) -> None:
        check_age(self._past, self._clock, first)
        self._repeats.update(row[self._ticks] for row in rows if self._past.holds_row(row))
        if self._repeats and min(self._repeats) < last:
            advice = "Pass only the rows that come after them."
            check_repeats(self._past, self._clock, self._repeats, advice)
            self._repeats.clear()


class Snapshot(Admission):
    """The rows that a history held when a call began, for the stage to start from."""

    def __init__(self, nodes: Sequence[Node], past: Past, clock: Clock) -> None:
        super().__init__(past, clock, nodes[0].inputs[1].name)
        self.nodes = nodes

    def past(self) -> Past:
        return self._past.copy()

    def features(self, frame: pl.DataFrame) -> pl.DataFrame:
        self.check(frame)
        return self._past.features(frame)


def check_age(past: Past, clock: Clock, ticks: int) -> None:
    if past.horizon is not None and ticks < past.horizon:
        raise DataError(
            f"A row of {time_of(clock, ticks)} is too old for the history, which takes rows from "
            f"{time_of(clock, past.horizon)} on. Pass only later rows, or make the history with "
            "more lateness."
        )


def check_repeats(past: Past, clock: Clock, repeats: Counter[int], advice: str) -> None:
    """Refuse rows that look like held ones, given how many there are of each time.

    A log may be cut among the rows of one time, and those on both sides may look alike. So rows of
    the latest time are taken for repeats only if there are as many as are held.
    """
    ticks = min(repeats)
    if ticks != past.latest or repeats[ticks] >= past.rows_at(ticks):
        raise DataError(
            f"The history already holds some of these rows, such as one of "
            f"{time_of(clock, ticks)}, and they would count twice. {advice}"
        )
    warn(
        "Some rows of the history's latest time look like rows that it holds. They count as "
        "further events. If they are the same ones, leave them out."
    )


def time_of(clock: Clock, ticks: int) -> datetime | float:
    """Return the time that ticks stand for."""
    scale, dates = clock.operation.scale, clock.operation.dates
    if dates is not None:
        with suppress(OverflowError):
            start = datetime(1970, 1, 1, tzinfo=UTC if dates.zone == "UTC" else None)
            return start + timedelta(microseconds=ticks * 10**6 // scale)
    return ticks if scale == 1 else ticks / scale
