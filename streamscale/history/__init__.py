"""`History` holds the earlier rows that a scaler's windows and lags need, for serving."""

import os
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from datetime import datetime
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from streamscale import saved
from streamscale.backends.row.values import is_missing
from streamscale.base.durations import Duration
from streamscale.base.storage import Location, PathLike, StorageOptions
from streamscale.errors import DataError, UsageError, counted, listing, warn
from streamscale.graph import Graph
from streamscale.graph.clock import Clock
from streamscale.graph.past import Stage
from streamscale.history.inputs import Inputs, Record
from streamscale.history.pairing import Pairing
from streamscale.history.snapshot import Admission, Snapshot, check_age, check_repeats, time_of
from streamscale.io.reading import Access, Reading
from streamscale.io.source import is_instance
from streamscale.io.stage import last_past
from streamscale.past import Past
from streamscale.runtime.forks import check_threads, has_lost_threads, needs_threads
from streamscale.saved.files import replacing
from streamscale.saved.history import Outline, StoredHistory

# The horizon follows the earliest of so many rows, so that a stray time from the future, as from a
# wrong clock, does not make the history forget all the rest.
_WITNESSES = 8
_HOUR, _DAY = 3_600, 86_400

# Every history shares it, so that a fork can wait until none is half changed.
_LOCK = RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class History:
    """The earlier rows that a scaler's windows and lags can reach. Threads may share it.

    Get one from `Scaler.history` or `load`, rather than by calling this class. Only `observe`
    changes it.

    Args:
        state: Its contents, which are not public.

    >>> import polars as pl, streamscale as ss
    >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
    >>> ss.fit(log, ss.Lag("x"), time="day").history(log)
    <History: 2 rows held, up to 3>
    """

    def __init__(self, state: StoredHistory) -> None:
        if not isinstance(state, StoredHistory):
            raise UsageError(
                "A History comes from scaler.history(source) or streamscale.load(path)."
            )
        self._outline, self._clock = state.outline, state.outline.clock
        self._past = Past.restored(state.outline.nodes, state.frames)
        self._recent = deque(state.recent, _WITNESSES)
        self._inputs = Inputs(state.outline)
        self._pairings: WeakKeyDictionary[Graph, Pairing] = WeakKeyDictionary()
        self._process = os.getpid()

    @property
    def rows(self) -> int:
        """The number of rows that are held."""
        with _LOCK:
            return len(self._past)

    @property
    def latest(self) -> datetime | float | None:
        """The time of the latest row, or None if there has been none."""
        return None if (ticks := self._past.latest) is None else time_of(self._clock, ticks)

    def observe(self, rows: Any) -> None:
        """Add rows that have happened, or give earlier rows the targets that they lacked.

        A target is given by the same record again, or by just its time, its keys and the target.

        Args:
            rows: A record, a list of records, or a frame or any other source.

        >>> import polars as pl, streamscale as ss
        >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
        >>> scaler = ss.fit(log, ss.Lag("x"), time="day")
        >>> history = scaler.history(log)
        >>> history.observe({"day": 4, "x": 70})
        >>> scaler.transform_row({"day": 5, "x": 0}, history=history)["x_lag1"]
        70.0
        """
        if self._process != os.getpid():
            self._process = os.getpid()
            warn(
                "This process has its own copy of the history, since it was forked. Give every "
                "process all the rows, or serve from one process with threads."
            )
        if (records := records_in(rows)) is None:
            self._observe_source(rows)
            return
        inputs = list(map(self._inputs.of, records))
        with _LOCK:
            for number, row in enumerate(inputs):
                try:
                    self._observe_row(row)
                except DataError as error:
                    if not number:
                        raise
                    done = f"Of the list, just the first {counted(number, 'record')} went in."
                    raise DataError(f"{error} {done}") from None

    @needs_threads
    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the history to one file, atomically. `streamscale.load` opens it.

        Args:
            path: The file's path or URL. It never replaces a data file or a scaler.
            storage_options: Options for fsspec, such as credentials.

        >>> import tempfile, polars as pl, streamscale as ss
        >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ss.fit(log, ss.Lag("x"), time="day").history(log).save(f"{folder}/x.history")
        ...     ss.load(f"{folder}/x.history").latest
        3
        """
        content = self.__getstate__()
        with replacing(Location.of(path, storage_options), "history") as file:
            file.write(content)

    def __repr__(self) -> str:
        until = "" if self.latest is None else f", up to {self.latest}"
        return f"<History: {counted(self.rows, 'row')} held{until}>"

    @needs_threads
    def __getstate__(self) -> bytes:
        with _LOCK:
            state = StoredHistory(self._outline, tuple(self._recent), self._past.state())
        return state.to_bytes()

    def __setstate__(self, content: bytes) -> None:
        # A pool of processes hangs if its task cannot be unpickled, so the first use refuses.
        if not has_lost_threads():
            History.__init__(self, saved.history_from_bytes(content))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not vars(self):
            check_threads()
        raise AttributeError(f"'History' object has no attribute {name!r}")

    def _observe_row(self, row: Record) -> None:
        if (ticks := row[self._inputs.ticks]) is not None and not self._filled(self._past, row):
            self._recent.append(ticks)
            self._past.add_row(row, self._horizon(self._recent))

    def _filled(self, past: Past, row: Record) -> bool:
        """Give a waiting row its late values, or else check that this one can be added."""
        inputs, ticks = self._inputs, row[self._inputs.ticks]
        if given := [name for name in inputs.late if not is_missing(row.get(name))]:
            if past.fill_row(row, given):
                return True
            names, time = listing(inputs.sources(given)), time_of(self._clock, ticks)
            if past.horizon is not None and ticks < past.horizon:
                raise DataError(
                    f"The {names} of {time} came too late, or twice: the history holds no row that "
                    "is waiting for it. Make the history again from the log, with more lateness."
                )
            if lacking := inputs.prompt - row.keys():
                raise DataError(
                    f"No row of {time} with these keys is waiting for {names}. Observe the row "
                    f"first. If this is a new row, it lacks {listing(inputs.sources(lacking))}."
                )
        check_age(past, self._clock, ticks)
        if lacking := inputs.prompt - row.keys():
            raise DataError(f"A new row needs {listing(inputs.sources(lacking))}, even if missing.")
        return False

    def _observe_source(self, source: Any) -> None:
        """Observe all of a source, or none of it."""
        with Access().open(source, self._inputs.hints) as reading:
            frames = list(self._inputs.frames(reading.source))  # No request waits for the reading.
        with _LOCK:
            earlier, recent = self._past.copy(), self._recent.copy()
            past = earlier.copy()
            for frame in frames:
                if len(new := self._new_rows(frame, past, earlier)):
                    past.add(self._inputs.completed(new))
                    recent.extend(new[self._inputs.ticks].top_k(_WITNESSES).sort())
            if (horizon := self._horizon(recent)) is not None:
                past.trim(horizon)
            self._past, self._recent = past, recent

    def _new_rows(self, frame: pl.DataFrame, past: Past, earlier: Past) -> pl.DataFrame:
        """Fill the rows that were waiting, and return the rest."""
        ticks = self._inputs.ticks
        frame = frame.filter(frame[ticks].is_not_null())
        if not self._inputs.prompt <= {*frame.columns}:
            doubtful = pl.int_range(len(frame), eager=True)
        elif earlier.latest is not None:
            doubtful = (frame[ticks] <= earlier.latest).arg_true()
        else:
            return frame
        is_new, repeats = np.ones(len(frame), bool), Counter[int]()
        for place, row in zip(doubtful, frame[doubtful].iter_rows(named=True), strict=True):
            is_new[place] = not self._filled(past, row)
            if is_new[place] and earlier.holds_row(row):
                repeats[row[ticks]] += 1
        if repeats and len(frame) > 1:
            check_repeats(earlier, self._clock, repeats, "If they are new, pass them as records.")
        return frame.filter(is_new)

    def _horizon(self, recent: deque[int]) -> int | None:
        if len(recent) < _WITNESSES:
            return None
        return max(min(recent) - self._outline.lateness, -(2**63))

    def _with_features(self, stage: Stage, records: Sequence[Record]) -> list[dict[str, Any]]:
        """Return the records with the outputs of a scaler's stage. They are each other's past."""
        names = self._pairing(stage).outputs
        rows = list(map(self._inputs.placed if len(records) == 1 else self._inputs.whole, records))
        with _LOCK:
            Admission(self._past, self._clock, self._inputs.ticks).check_rows(rows)
            found = self._past.rows_features(rows)
        return [
            {**record, **{name: features[own] for own, name in names.items()}}
            for record, features in zip(records, found, strict=True)
        ]

    @needs_threads
    def _snapshot(self, stage: Stage) -> Snapshot:
        """Return the rows as they are now, under the names that a scaler's stage uses."""
        nodes = self._pairing(stage).nodes
        with _LOCK:
            return Snapshot(nodes, self._past.copy(nodes), self._clock)

    def _pairing(self, stage: Stage) -> Pairing:
        if (pairing := self._pairings.get(stage.before)) is None:
            pairing = self._pairings[stage.before] = Pairing.of(self._outline, stage)
        return pairing


def history_of(
    stage: Stage, clock: Clock, reading: Reading | None, lateness: Duration | None
) -> History:
    """Return the history at the end of a source, or an empty one."""
    past = Past(stage.nodes)
    if lateness is not None:
        ticks = clock.duration(lateness, "lateness")
    elif clock.per_second is None:
        ticks = past.reach
    else:
        ticks = min(past.reach, _DAY * clock.per_second) or _HOUR * clock.per_second
    outline = Outline(clock, stage.before, stage.nodes, ticks)
    if reading is not None:
        past = last_past(reading, stage, ticks)
    return History(StoredHistory(outline, (), past.state()))


def records_in(data: Any) -> Sequence[Record] | None:
    """Return the records that the data consists of, or None if it is of another kind."""
    if isinstance(data, Mapping) and not is_instance(data, "xarray", "Dataset"):
        return [data]
    if is_instance(data, "pandas", "Series"):  # It is a row of a frame.
        return [dict(data)]
    is_listed = isinstance(data, list | tuple) and all(isinstance(x, Mapping) for x in data)
    return data if is_listed else None
