"""`Trails` works on one record at a time, with no Polars query, since a server may have forked."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import chain, count
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.columns import key_type
from streamscale.past import kernel
from streamscale.past.kernel import Cursors, Times
from streamscale.past.table import Table, keys_of, summarised
from streamscale.past.track import Track

Record: TypeAlias = Mapping[str, Any]
Key: TypeAlias = tuple[Any, ...]

_ONE_TIME = np.arange(2)
_SPARE_SHARE = 4  # A trail is cut once a quarter of it is needless, so that cuts are amortised.

_LONG = 2048  # A trail of so many rows has a bookmark.


@dataclass(slots=True)
class Bookmark:
    """The cursors of a trail's windows at some time, which spare a walk over all of its rows."""

    ticks: int
    cursors: Cursors

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Leave it out of copies and pickles."""
        return type(None), ()


@dataclass(slots=True)
class Trail:
    """One key's part of a `Table`, in lists that can grow. `numbers` is stored row by row."""

    ticks: "array[int]"
    numbers: "array[float]"
    values: list[list[Any]]
    seeds: Array
    bookmark: Bookmark | None = None

    def matrix(self, track: Track) -> Array:
        return np.frombuffer(self.numbers).reshape(len(self.ticks), len(track.measured))

    def insert(self, track: Track, record: Record) -> None:
        ticks, numbers = record[track.time], _numbers(track, record)
        row = bisect_right(self.ticks, ticks)
        self.ticks.insert(row, ticks)
        self._touch(track, ticks)
        self.numbers[row * len(numbers) : row * len(numbers)] = numbers
        for values, column in zip(self.values, track.lagged, strict=True):
            values.insert(row, record.get(column.name))

    def trim(self, track: Track, horizon: int) -> None:
        start = min(bisect_left(self.ticks, horizon - reach) - rows for reach, rows in track.needs)
        if start > 0 and start * _SPARE_SHARE >= len(self.ticks):
            ends = _ONE_TIME[:1], np.array([start])
            self.seeds = summarised(track, self.matrix(track), *ends, self.seeds)
            self.bookmark = None
            del self.ticks[:start], self.numbers[: start * len(track.measured)]
            for values in self.values:
                del values[:start]

    def features(self, track: Track, ticks: int) -> dict[str, Any]:
        stats = self._roll(track, ticks) if len(self.ticks) < _LONG else self._resume(track, ticks)
        found = dict(zip(track.stats, map(_known, stats.tolist()), strict=True))
        for lag, name, place in track.lags:
            if (row := bisect_left(self.ticks, ticks - lag.delay) - lag.n) < 0:
                found[name] = None
            elif place is None:
                found[name] = float(ticks - self.ticks[row]) / float(lag.per_second or 1)
            else:
                found[name] = self.values[place][row]
        return found

    def _roll(self, track: Track, ticks: int, cursors: Cursors | None = None) -> Array:
        held = Times(np.frombuffer(self.ticks, np.int64), np.array([0, len(self.ticks)]))
        asked, found = (
            Times(np.array([ticks], np.int64), _ONE_TIME),
            np.empty((len(track.stats), 1)),
        )
        rows = held, self.matrix(track), self.seeds
        kernel.roll(track.windows, *rows, asked, _ONE_TIME[:1], found, cursors)
        return found.ravel()

    def _resume(self, track: Track, ticks: int) -> Array:
        """Do as `_roll`, from a bookmark that stays a little behind, since rows may come late."""
        mark, settled = self.bookmark, min(ticks, self.ticks[-_LONG // 2])
        if mark is None or ticks < mark.ticks or len(self.ticks) > mark.cursors.suffixes.shape[1]:
            cursors = Cursors.new(len(track.windows), 2 * len(self.ticks))
            mark = self.bookmark = Bookmark(settled, cursors)
        mark.ticks = max(mark.ticks, settled)
        self._roll(track, mark.ticks, mark.cursors)
        ahead = Cursors(mark.cursors.states.copy(), mark.cursors.suffixes)
        found = self._roll(track, ticks, ahead)
        mark.cursors.states[ahead.blocks != mark.cursors.blocks] = 0
        return found

    def _touch(self, track: Track, ticks: int, columns: Collection[int] | None = None) -> None:
        """Reset the cursors that have passed a time at which these columns, or all, changed."""
        if (mark := self.bookmark) is not None and ticks < mark.ticks:
            for window, (column, _, delay) in enumerate(track.windows[:, :3].tolist()):
                if ticks < mark.ticks - delay and (columns is None or column in columns):
                    mark.cursors.states[window] = 0

    def cells(self, track: Track, row: int) -> list[tuple[str, Any, int]]:
        """Return the name of each of a row's values, with the list that holds it and its place."""
        first = row * len(track.measured)
        measured = [(name, self.numbers, at) for at, name in enumerate(track.measured, first)]
        lagged = zip(track.lagged, self.values, strict=True)
        return [*measured, *((column.name, values, row) for column, values in lagged)]

    def find(self, track: Track, record: Record, lacking: Collection[str] | None) -> int | None:
        """Return the first row that agrees with the record wherever both have a value.

        With `lacking`, the row may lack no other of the record's values, and must lack one of
        those, if the track reads any.
        """
        ticks, waits = record[track.time], lacking is not None and track.reads_any(lacking)
        for row in range(bisect_left(self.ticks, ticks), bisect_right(self.ticks, ticks)):
            pairs = [
                (x, _known(held[at]), new) for x, held, at, new in self._given(track, row, record)
            ]
            gaps = {name for name, old, _ in pairs if old is None}
            if all(old is None or old == new for _, old, new in pairs) and (
                lacking is None or (gaps.issubset(lacking) and bool(gaps) == waits)
            ):
                return row
        return None

    def fill(self, track: Track, row: int, record: Record) -> None:
        for _, held, at, new in self._given(track, row, record):
            if held is self.numbers and held[at] != new:
                self._touch(track, self.ticks[row], [at % len(track.measured)])
            held[at] = new

    def _given(self, track: Track, row: int, record: Record) -> list[tuple[str, Any, int, Any]]:
        """Return the row's `cells` for which the record has a value, each with that value."""
        return [
            (name, held, at, new)
            for name, held, at in self.cells(track, row)
            if _known(new := (_number if held is self.numbers else _known)(record.get(name)))
            is not None
        ]

    def copy(self) -> "Trail":
        return Trail(self.ticks[:], self.numbers[:], list(map(list, self.values)), self.seeds)


class Trails:
    """A table, and the trails of the keys that records have changed, which take its rows' place."""

    def __init__(self, track: Track, table: Table) -> None:
        self.track, self._table = track, table
        self._changed: OrderedDict[Key, Trail] = OrderedDict()

    def __len__(self) -> int:
        sizes = np.diff(self._table.times.offsets)
        replaced = sizes[self._replaced()].sum() if self._changed else 0
        return int(sizes.sum() - replaced) + sum(len(x.ticks) for x in self._changed.values())

    @cached_property
    def _slots(self) -> dict[Key, int]:
        keys = self._table.keys
        found = (
            zip(*(x.to_list() for x in keys), strict=True) if self.track.keys else [()] * len(keys)
        )
        return dict(zip(found, count()))

    def _replaced(self) -> list[int]:
        return [self._slots[key] for key in self._changed.keys() & self._slots.keys()]

    def _key(self, record: Record) -> Key:
        return tuple(_known(record.get(key.name)) for key in self.track.keys)

    def _trail(self, key: Key) -> Trail:
        if (trail := self._changed.get(key)) is not None:
            return trail
        table = self._table
        if (slot := self._slots.get(key)) is None:
            seeds = np.zeros((1, *table.seeds.shape[1:]))
            return Trail(array("q"), array("d"), [[] for _ in table.values], seeds)
        start, end = table.times.offsets[slot : slot + 2].tolist()
        return Trail(
            array("q", table.times.ticks[start:end].tobytes()),
            array("d", table.numbers[start:end].tobytes()),
            [values.slice(start, end - start).to_list() for values in table.values],
            table.seeds[slot : slot + 1].copy(),
        )

    def features(self, record: Record) -> dict[str, Any]:
        key = self._key(record)
        trail = self._trail(key)
        if len(trail.ticks) >= _LONG:
            self._changed[key] = trail  # So that its bookmark lasts.
        return trail.features(self.track, record[self.track.time])

    def add(self, record: Record, horizon: int | None) -> None:
        """Add a row. The key's trail is trimmed and so is another, by turns, lest any be left."""
        key = self._key(record)
        trail = self._changed[key] = self._trail(key)
        trail.insert(self.track, record)
        if horizon is not None:
            trail.trim(self.track, horizon)
            for _ in range(min(2, len(self._changed))):  # Two, to outrun a new key in each record.
                key, trail = self._changed.popitem(last=False)
                trail.trim(self.track, horizon)
                if trail.ticks or key in self._slots or trail.seeds.any():
                    self._changed[key] = trail

    def features_among(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """Return the features of records that are each other's past too."""
        track, keys = self.track, list(map(self._key, records))
        trails = {key: self._trail(key).copy() for key in set(keys)}
        for key, record in zip(keys, records, strict=True):
            trails[key].insert(track, record)
        return [
            trails[x].features(track, y[track.time]) for x, y in zip(keys, records, strict=True)
        ]

    def find(self, record: Record, lacking: Collection[str] | None = None) -> int | None:
        return self._trail(self._key(record)).find(self.track, record, lacking)

    def fill(self, row: int, record: Record) -> None:
        key = self._key(record)
        trail = self._changed[key] = self._trail(key)
        trail.fill(self.track, row, record)

    def rows_at(self, ticks: int) -> int:
        return int(np.count_nonzero(self.table().times.ticks == ticks))

    def has_dropped(self, record: Record, horizon: int | None) -> bool:
        """Return whether a row of this time and key, if there was one, is gone."""
        ticks, held = record[self.track.time], self._trail(self._key(record)).ticks
        reach = max(reach for reach, _ in self.track.needs)
        return horizon is not None and ticks < horizon - reach and not (held and held[0] < ticks)

    def table(self) -> Table:
        """Return all the rows."""
        if not self._changed:
            return self._table
        is_kept = np.ones(len(self._table.keys), bool)
        is_kept[self._replaced()] = False
        return self._table.kept(self._table.times.offsets[:-1], is_kept).joined(self._gathered())[0]

    def _gathered(self) -> Table:
        track, trails = self.track, self._changed.values()
        parts = zip(track.keys, zip(*self._changed, strict=True), strict=True)
        keys = [_series(list(values), key_type(key.dtype)) for key, values in parts]
        ticks = np.concatenate([np.frombuffer(trail.ticks, np.int64) for trail in trails])
        return Table(
            keys_of(keys, len(trails)),
            Times(ticks, offsets_of(np.array([len(trail.ticks) for trail in trails]))),
            np.concatenate([trail.matrix(track) for trail in trails]),
            [
                _series(list(chain.from_iterable(trail.values[at] for trail in trails)), x.dtype)
                for at, x in enumerate(track.lagged)
            ],
            np.concatenate([trail.seeds for trail in trails]),
        )


def _series(values: list[Any], dtype: pl.DataType) -> pl.Series:
    """Return values in the fit's type, unless they are numbers that it cannot hold."""
    if not (dtype.is_integer() or dtype.is_float() or dtype == pl.Null):
        return pl.Series(values, dtype=dtype)
    exact = pl.Series(values, strict=False)
    narrow = exact.cast(dtype, strict=False)
    return narrow if narrow.cast(exact.dtype).equals(exact) else exact


def _known(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


def _number(value: object) -> float:
    """Return a value as `Table` holds it for a window."""
    if not isinstance(value, Real | Decimal):
        return math.nan if value is None else 0.0
    return float(value) + 0.0 if math.isfinite(value) else math.nan


def _numbers(track: Track, record: Record) -> "array[float]":
    return array("d", [_number(record.get(name)) for name in track.measured])
