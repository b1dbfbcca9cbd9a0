"""Folds that are blocks of time, for a fit that is given no time but whose data has one.

A hash would let a category's later targets into its earlier rows, where events come in bursts. The
column is picked before the fit, by its name and its first values. Whether it serves is decided from
the statistics, so an update or a merge decides as a fit of all the rows would.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import frame_of, is_pandas_index, is_text, unnamed, words_in_name
from streamscale.base.dates import DAY, ISO_DATE, SECOND, format_named, formats_of, trimmed
from streamscale.base.hashing import content_hash
from streamscale.graph import Blocks, Column, Instant, Node
from streamscale.graph.dates import kind_of
from streamscale.stats import ByKey
from streamscale.stats.periods import NO_TIME, Periods, PeriodsOf
from streamscale.stats.statistic import Statistic
from streamscale.steps.cells import Cells

_TIME_WORDS = {"date", "time", "datetime", "timestamp", "ts", "dt", "ds", "day", "week", "month"}
_EVENT_WORDS = {
    *("event", "tx", "txn", "trans", "transaction", "order", "sale", "purchase", "payment", "log"),
    *("click", "request", "visit", "pickup", "flight", "invoice", "hour", "unix", "utc", "local"),
}
_BIRTH = re.compile(r"birth|\bdob\b|\bborn\b|\bbday\b")
# Such a date describes a customer or a card, unless the table is of those very events.
_LASTING = re.compile(r"sign ?up|join|regist|since|open|hire|found|releas|expir|\bdue\b|last|first")
_FIRST_NUMBER = 19_000_101  # Both seconds since 1970 and dates such as 20240131 are above it.
_GENERATION = 20 * 365 * DAY // SECOND
_PERIODS, _PERIODS_A_FOLD = 64, 8
_MOST_UNTIMED, _LARGEST_BLOCK = 0.05, 0.6  # Shares of the rows.
_MOST_CONFINED, _MOST_EXPLAINED = 0.9, 0.2


@dataclass(frozen=True)
class EventTime:
    """A column that may hold the time of each row.

    It has two `formats` if the first rows do not tell the day from the month. It `is_plain` if it
    is a partition key, or if its name leaves no doubt.
    """

    name: str
    formats: tuple[str | None, ...]
    is_plain: bool

    @property
    def nodes(self) -> list[Node]:
        """A node for each way to read the column."""
        made = (Column(f"time of {self.name}", pl.Int64(), made_by=f"as {x}") for x in self.formats)
        return [
            Node(Instant(layout), Column(self.name, pl.Null()), instants, step="target")
            for layout, instants in zip(self.formats, made, strict=True)
        ]

    def questions(self, each: Statistic, folds: int) -> list[PeriodsOf]:
        """Return a statistic by period for each of `nodes`."""
        most = max(_PERIODS, _PERIODS_A_FOLD * folds)
        return [
            PeriodsOf.around(each, node.outputs[0], 1 if layout else None, most)
            for node, layout in zip(self.nodes, self.formats, strict=True)
        ]

    def shared_with(self, other: Self | None) -> Self | None:
        """Return the ways to read it that two fits have both gathered, if there are any."""
        if other is None or other.name != self.name:
            return None
        formats = tuple(layout for layout in self.formats if layout in other.formats)
        return replace(self, formats=formats) if formats else None

    def blocks(self, answers: Sequence[Periods], folds: int) -> tuple[Node, int, ByKey] | None:
        """Return the node that makes the folds, their number and the statistic by fold, or None."""
        node, found = min(zip(self.nodes, answers, strict=True), key=lambda x: _untimed(x[1]))
        rows = _rows(found)[is_timed := found.lasts < NO_TIME]
        if not rows.any() or _untimed(found) > _MOST_UNTIMED:
            return None
        times, shares = found.lasts[is_timed], np.cumsum(rows) / rows.sum()
        if not self.is_plain and np.ptp(times[shares.searchsorted([0.1, 0.9])]) > _GENERATION:
            return None
        nearest = abs(shares - np.arange(1, folds)[:, None] / folds).argmin(axis=1)
        ends = np.union1d(nearest, len(times) - 1)
        if np.diff(shares[ends], prepend=0).max() > _LARGEST_BLOCK:
            return None
        blocks = Blocks(tuple(times[ends].tolist()))
        made_by = f"blocks {content_hash((blocks, node.operation))}"
        fold = Column(f"block of {self.name}", pl.Int32(), "code", made_by)
        return Node(blocks, node.outputs, fold, step=node.step), len(ends), by_block(found, blocks)

    def suits(self, cells: Cells) -> bool:
        """Return whether blocks may serve as the folds of these cells.

        A date of unknown meaning may be one of the category itself, which then lies in one block.
        It may also tell the target, as the day of a customer's last visit tells who has left.
        """
        return self.is_plain or (
            cells.scores().confinement < _MOST_CONFINED and cells.explained() < _MOST_EXPLAINED
        )


def by_block(found: Periods, blocks: Blocks) -> ByKey:
    """Return a result whose keys are a category, a fold and perhaps a class. They may repeat."""
    assert found.keys is not None
    folds = np.where(found.lasts < NO_TIME, np.searchsorted(blocks.lasts, found.lasts), 0)
    first, *rest = found.keys[found.groups]
    columns = [first, pl.Series(folds[found.periods]), *rest]
    return ByKey(frame_of(map(str, range(len(columns))), columns), found.value)


def event_time(
    schema: pl.Schema, keys: Collection[str], head: Callable[[list[str]], Iterable[pl.Series]]
) -> EventTime | None:
    """Return the column that is likeliest to hold the time of each row.

    `keys` are the partition keys, and `head` gives some values of columns, if it can.
    """
    names = [name for name, dtype in schema.items() if _may_be_time(name, dtype)]
    plain = [name for name in names if _is_named_plainly(name)]
    if typed := [name for name in plain if schema[name].is_temporal()]:
        return EventTime(typed[0], (ISO_DATE,), is_plain=True)
    values = {x.name: unnamed(x).drop_nulls() for x in head(names)} if names else {}
    found = [
        EventTime(name, formats, name in plain or name in keys)
        for name in names
        if (formats := _formats(name, schema[name], values.get(name)))
    ]

    def doubts(time: EventTime) -> tuple[bool, ...]:
        is_lasting = bool(_LASTING.search(" ".join(words_in_name(time.name))))
        return not time.is_plain, _spans_lives(values.get(time.name), time.formats[0]), is_lasting

    return min(found, key=doubts, default=None)


def _is_named_plainly(name: str) -> bool:
    words = set(words_in_name(name))
    return bool(words & _TIME_WORDS) and words <= _TIME_WORDS | _EVENT_WORDS


def _may_be_time(name: str, dtype: pl.DataType) -> bool:
    if _BIRTH.search(" ".join(words_in_name(name))) or is_pandas_index(name):
        return False
    is_named_number = dtype.is_numeric() and _is_named_plainly(name)
    return kind_of(dtype) == "date" or is_text(dtype) or is_named_number


def _formats(name: str, dtype: pl.DataType, values: pl.Series | None) -> tuple[str | None, ...]:
    """Return the ways to read a column as times, of which there may be none."""
    if dtype.is_temporal():
        return (ISO_DATE,)
    if values is None or values.is_empty():
        return (ISO_DATE,) if is_text(dtype) and _is_named_plainly(name) else ()
    if dtype.is_numeric():
        return (None,) if (values.cast(pl.Float64) >= _FIRST_NUMBER).mean() > 0.5 else ()  # type: ignore[operator]
    # The middle of the sorted texts is spared stand-ins such as "?" and "unknown".
    middle = (
        values.cast(pl.String).sort().slice(stray := len(values) // 20, len(values) - 2 * stray)
    )
    return tuple(x for x in formats_of(middle) if format_named(x).has_date)[:2]


def _spans_lives(values: pl.Series | None, layout: str | None) -> bool:
    """Return whether the times lie decades apart, as dates of birth do."""
    if values is None or values.is_empty() or layout is None:
        return False
    if values.dtype.is_temporal():
        instants = values.dt.epoch("us").to_numpy()
    else:
        clock, is_read = format_named(layout).read(trimmed(values).drop_nulls())
        instants = clock.shown[is_read]
    return bool(np.ptp(np.quantile(instants, [0.1, 0.9])) > _GENERATION * SECOND)


def _rows(found: Periods) -> Array:
    """Return the rows that have a target in each period."""
    summary: Any = found.value
    return np.bincount(found.periods, summary.count, len(found.lasts))


def _untimed(found: Periods) -> float:
    rows = _rows(found)
    return float(rows[found.lasts == NO_TIME].sum() / (rows.sum() or 1))
