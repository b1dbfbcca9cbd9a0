"""Shuffling in bounded memory, as one shuffles too many cards to hold.

The rows of a *window* of pieces are dealt at random onto piles, and then each pile is shuffled.
That mixes the whole window, though each step is small enough for the processor's cache and any
thread can take it. A window's piles are used up while those of the next are dealt.
"""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, NamedTuple, TypeAlias
from weakref import WeakSet, finalize

from streamscale.core.budget import BUDGET
from streamscale.core.errors import WriteError, first_line
from streamscale.feeding.ahead import Ahead
from streamscale.feeding.chance import Chance
from streamscale.feeding.rows import Rows

Job: TypeAlias = Iterator[Rows]


class Window(NamedTuple):
    jobs: Iterable[Job]
    rows: int | None  # At most.


class _Piles:
    """A window's rows. The first `room` are held in memory, and the rest in a temporary file."""

    def __init__(self, count: int, room: int) -> None:
        self.sizes = [0] * count
        self._parts: list[dict[tuple[int, int], Rows | int]] = [{} for _ in range(count)]
        self._room = room
        self._lock = Lock()
        self._file: IO[bytes] | None = None

    def deal(self, job: Job, number: int, chance: Chance) -> Iterator[int]:
        """A job that deals the rows of another, and tells how many."""
        count = len(self.sizes)
        for turn, rows in enumerate(job):
            dealt = len(rows)
            # A few neighbours are copied as fast as one row, and their pile's shuffle parts them.
            together = min(max(dealt // (count * BUDGET.fewest_rows), 1), BUDGET.dealt_together)
            order = (chance / turn).order_of_runs(dealt, together)
            odd = int((chance / turn / 0).bits(1)[0]) % count  # Decides who gets the odd rows.
            bounds = ((pile * dealt + odd) // count for pile in range(count + 1))
            for pile, (start, stop) in enumerate(pairwise(bounds)):
                if start < stop:
                    self._add(pile, (number, turn), rows.take(order[start:stop]))
            del rows, order
            yield dealt

    def take(self, pile: int) -> Iterator[Rows]:
        """A pile's parts, in an order that does not depend on which thread came first."""
        parts = self._parts[pile]
        for key in sorted(parts):
            part = parts.pop(key)
            yield part if isinstance(part, Rows) else self._read(part)

    def close(self) -> None:
        self._parts.clear()
        if self._file is not None:
            self._file.close()

    def _add(self, pile: int, key: tuple[int, int], rows: Rows) -> None:
        with self._lock:
            self.sizes[pile] += len(rows)
            self._room -= len(rows)
            self._parts[pile][key] = rows if self._room >= 0 else self._written(rows)

    def _written(self, rows: Rows) -> int:
        with _explaining_disk():
            if self._file is None:
                self._file = TemporaryFile(prefix="streamscale-")  # noqa: SIM115
                finalize(self, self._file.close)
            place = self._file.tell()
            pickle.dump(rows, self._file, protocol=5)  # No other process can open this file.
            self._file.flush()
        return place

    def _read(self, place: int) -> Rows:
        assert self._file is not None
        with self._lock, _explaining_disk():
            self._file.seek(place)
            rows: Rows = pickle.load(self._file)
        return rows


@dataclass(frozen=True)
class Shuffle:
    """`pile_rows` is the length to aim for. `held_rows` only decides what waits on disk."""

    ahead: Ahead
    held_rows: int
    pile_rows: int
    _live: WeakSet[_Piles] = field(default_factory=WeakSet)

    def close(self) -> None:
        """Only once no thread is at work."""
        for piles in self._live:
            piles.close()

    def __call__(self, windows: Iterable[Window], chance: Chance) -> Iterator[Rows]:
        return self.ahead.run(job for job, _ in self._mixings(windows, chance, self.held_rows))

    def _mixings(
        self, windows: Iterable[Window], chance: Chance, room: int
    ) -> Iterator[tuple[Job, int]]:
        """Jobs that each give one shuffled pile, with its length."""
        earlier: Iterator[tuple[Job, int]] = iter(())
        for number, window in enumerate(windows):
            count = -(-window.rows // self.pile_rows) if window.rows else BUDGET.piles
            piles, own, owed = _Piles(min(count, BUDGET.piles), room), chance / number, 0
            self._live.add(piles)
            deals = (piles.deal(job, n, own / 0 / n) for n, job in enumerate(window.jobs))
            for dealt in self.ahead.run(deals, in_order=False):
                owed += dealt
                while owed > 0 and (mixing := next(earlier, None)):
                    owed -= mixing[1]
                    yield mixing
            yield from earlier
            earlier = self._emptying(piles, own / 1)
        yield from earlier

    def _emptying(self, piles: _Piles, chance: Chance) -> Iterator[tuple[Job, int]]:
        for pile, rows in enumerate(piles.sizes):
            parts, own = piles.take(pile), chance / pile
            if rows > 2 * self.pile_rows:  # Too long to shuffle at once, so it is dealt again.
                window = Window([_in_chunks(parts, self.pile_rows)], rows)
                yield from self._mixings([window], own, self.held_rows // 4)
            elif rows:
                yield _mixed(parts, own), rows


def _mixed(parts: Iterator[Rows], chance: Chance) -> Job:
    rows = Rows.joined(list(parts))
    yield rows.take(chance.order(len(rows)))


def _in_chunks(parts: Iterator[Rows], rows: int) -> Job:
    run: list[Rows] = []
    held = 0
    for part in parts:
        run.append(part)
        if (held := held + len(part)) >= rows:
            yield Rows.joined(run)
            run, held = [], 0
    if run:
        yield Rows.joined(run)


@contextmanager
def _explaining_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"The shuffle cannot keep rows in {gettempdir()}: {first_line(error)}. Set TMPDIR to a "
            "folder with room, or raise buffer_rows or memory."
        ) from error
