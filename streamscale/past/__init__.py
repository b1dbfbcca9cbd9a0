"""`Past` holds earlier rows, and gives later ones their windows and lags.

Training and serving share it, and its bits do not depend on how the rows were cut into batches.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import frame_of
from streamscale.errors import DataError
from streamscale.graph.graph import Node
from streamscale.past import stored
from streamscale.past.table import Table, ticks_of
from streamscale.past.track import tracks_of
from streamscale.past.trails import Record, Trails

# Features that are yet to be computed. It can be called once.
Pending: TypeAlias = Callable[[], pl.DataFrame]


class Past:
    """The rows that the nodes of a stage can reach. No two threads may use it at once.

    Frames and records have the nodes' inputs, by name. Rows may come in any order, and those of one
    time keep the order in which they came. A row with no time has no features, and is not held.

    A call with a frame takes time for every row that is held, so a sweep should pass frames at
    least as long. A call with a record touches the rows of its own keys, and runs no Polars query.

    Attributes:
        inputs: The names of the columns that are read.
        outputs: The names of the features.
        reach: The most ticks by which a window of a fixed length, or a delay, goes back.
        is_bounded: Whether no row beyond the reach counts. A lag and an endless window go further.
        latest: The greatest ticks that were added.
        horizon: Rows before this cannot be given features, since their past may be gone.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        tracks = tracks_of(nodes)
        self.inputs = tuple(dict.fromkeys(x.name for node in nodes for x in node.reads))
        self.outputs = tuple(x.name for node in nodes for x in node.outputs)
        self.reach = max(reach for track in tracks for reach, _ in track.needs)
        self.is_bounded = not any(track.lags or track.endless for track in tracks)
        self.latest: int | None = None
        self.horizon: int | None = None
        self._nodes, self._time = nodes, tracks[0].time
        self._held = [Trails(track, Table.empty(track)) for track in tracks]

    def __len__(self) -> int:
        """Return the most rows that are held for any set of keys."""
        return max(map(len, self._held))

    def features(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the features of rows, which are each other's past too, without adding them."""
        return self._swept(frame)[0]()

    def add(self, frame: pl.DataFrame) -> None:
        by_time = _by_time(frame[self._time])
        tables = [x.table().joined(Table.of(x.track, frame, by_time)[0])[0] for x in self._held]
        self._hold(tables)
        self.latest = _later(self.latest, frame[self._time].max())

    def trim(self, horizon: int | None = None) -> None:
        """Drop what only rows before the horizon need. By default it is the latest time."""
        self.horizon = _later(self.horizon, self.latest if horizon is None else horizon)
        if self.horizon is not None:
            self._hold([x.table().trimmed(x.track, self.horizon) for x in self._held])

    def advance(self, frame: pl.DataFrame, horizon: int | None = None) -> pl.DataFrame:
        """Do as `features`, `add` and `trim` in turn, with one sort."""
        return self.advancing(frame, horizon)()

    def advancing(self, frame: pl.DataFrame, horizon: int | None = None) -> Pending:
        """Do as `advance`, but leave the features to a function, which any thread may call."""
        features, tables = self._swept(frame)
        self._hold(tables)
        self.latest = _later(self.latest, frame[self._time].max())
        self.trim(horizon)
        return features

    def row_features(self, record: Record) -> dict[str, Any]:
        """Return a record's features, with None for those that are missing."""
        features = dict.fromkeys(self.outputs)
        if (ticks := record.get(self._time)) is not None:
            self._check_age(ticks)
            for held in self._held:
                features.update(held.features(record))
        return features

    def add_row(self, record: Record, horizon: int | None = None) -> None:
        """Add a record, and move the horizon on if one is given. Old rows go little by little."""
        self.horizon = _later(self.horizon, horizon)
        if (ticks := record.get(self._time)) is not None:
            for held in self._held:
                held.add(record, self.horizon)
            self.latest = _later(self.latest, ticks)

    def rows_features(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """Return the features of records, which are each other's past too, without adding them."""
        if len(records) == 1:
            return [self.row_features(records[0])]
        found = [dict.fromkeys(self.outputs) for _ in records]
        timed = {n: x for n, x in enumerate(records) if x.get(self._time) is not None}
        self._check_age(min((record[self._time] for record in timed.values()), default=None))
        for held in self._held:
            for number, features in zip(timed, held.features_among([*timed.values()]), strict=True):
                found[number].update(features)
        return found

    def holds_row(self, record: Record) -> bool:
        """Return whether a held row has the record's time and keys, and no other value than its."""
        ticks = record.get(self._time)
        if ticks is None or self.latest is None or ticks > self.latest:
            return False
        keyed = self._keyed(record)
        return bool(keyed) and all(held.find(record) is not None for held in keyed)

    def rows_at(self, ticks: int) -> int:
        """Return the number of rows of a time that is not before the horizon."""
        return self._held[0].rows_at(ticks)

    def fill_row(self, record: Record, names: Collection[str]) -> bool:
        """Give a held row those values of `names` that it lacks. Return whether there was one.

        It is the first row with the record's keys and time, and with such other values as it has.
        Each set of keys must agree, since a row of another key may look alike under one of them.
        """
        if record.get(self._time) is None:
            return False
        rows = {held: held.find(record, names) for held in self._keyed(record)}
        readers = {held: row for held, row in rows.items() if held.track.reads_any(names)}
        if all(row is None for row in readers.values()) or any(
            row is None and not held.has_dropped(record, self.horizon) for held, row in rows.items()
        ):
            return False
        for held, row in readers.items():
            if row is not None:
                held.fill(row, record)
            elif (track := held.track).endless:  # It has dropped the row, but still counts it.
                kept = {*names, track.time, *(key.name for key in track.keys)}
                held.add({name: record[name] for name in kept & record.keys()}, self.horizon)
        return True

    def copy(self, nodes: Sequence[Node] | None = None) -> Self:
        """Return a past that changes apart from this one. `nodes` are its own under other names."""
        past = type(self)(self._nodes if nodes is None else nodes)
        past.latest, past.horizon = self.latest, self.horizon
        past._hold([held.table() for held in self._held])
        return past

    def state(self) -> dict[str, pl.DataFrame]:
        """Return all that is held, as plain frames."""
        return stored.frames_of([held.table() for held in self._held], self.latest, self.horizon)

    @classmethod
    def restored(cls, nodes: Sequence[Node], state: Mapping[str, pl.DataFrame]) -> Self:
        """Return the past whose `state` this is, after checking that it suits the nodes."""
        past = cls(nodes)
        tables, past.latest, past.horizon = stored.read(state, [x.track for x in past._held])
        past._hold(tables)
        return past

    def _keyed(self, record: Record) -> list[Trails]:
        return [x for x in self._held if all(key.name in record for key in x.track.keys)]

    def _hold(self, tables: list[Table]) -> None:
        self._held = [Trails(x.track, table) for x, table in zip(self._held, tables, strict=True)]

    def _swept(self, frame: pl.DataFrame) -> tuple[Pending, list[Table]]:
        """Return the rows' features, and each track's table with the rows added."""
        self._check_age(frame[self._time].min())
        by_time, parts, tables = _by_time(frame[self._time]), [], []
        for held in self._held:
            new, order = Table.of(held.track, frame, by_time)
            table, asked = held.table().joined(new)
            del new
            parts.append(partial(table.features, held.track, asked, order, len(frame)))
            tables.append(table)

        def features() -> pl.DataFrame:
            columns: dict[str, pl.Series] = {}
            while parts:  # Each table is freed once it is used.
                columns |= parts.pop()()
            return frame_of(self.outputs, map(columns.__getitem__, self.outputs))

        return features, tables

    def _check_age(self, ticks: Any) -> None:
        if ticks is not None and self.horizon is not None and ticks < self.horizon:
            raise DataError("A row is too old for the history that is held.")


def _by_time(column: pl.Series) -> Array:
    """Return the places of the rows that have a time, in its order."""
    ticks, rows = ticks_of(column), np.arange(len(column))
    if column.has_nulls():
        rows = np.flatnonzero(column.is_not_null().to_numpy())
        ticks = ticks.take(rows)
    return rows if (ticks[1:] >= ticks[:-1]).all() else rows.take(ticks.argsort(kind="stable"))


def _later(one: int | None, other: Any) -> int | None:
    return max((ticks for ticks in (one, other) if ticks is not None), default=None)
