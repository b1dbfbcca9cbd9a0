"""Shuffling in bounded memory, as one shuffles too many cards to hold.

Each row of a *window* is dealt at random onto a pile, and then each pile is shuffled. That mixes
the whole window, and any thread can take any step. A window is the whole source, unless that is
very large or has no end. Then one window's piles are used up while those of the next are dealt.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias
from weakref import WeakSet

from streamscale.core.budget import BUDGET
from streamscale.core.segments import offsets_of
from streamscale.feeding.ahead import Ahead
from streamscale.feeding.chance import Chance
from streamscale.feeding.piles import Piles
from streamscale.feeding.rows import Rows

Job: TypeAlias = Iterator[Rows]


class Window(NamedTuple):
    jobs: Iterable[Job]
    rows: int | None  # At most.


@dataclass(frozen=True)
class Shuffle:
    """`pile_rows` is the length to aim for. `held_bytes` only decides what waits on disk."""

    ahead: Ahead
    held_bytes: int
    pile_rows: int
    _live: WeakSet[Piles] = field(default_factory=WeakSet)

    def close(self) -> None:
        """Only once no thread is at work."""
        for piles in self._live:
            piles.close()

    def __call__(self, windows: Iterable[Window], chance: Chance) -> Iterator[Rows]:
        return self.ahead.run(job for job, _ in self._mixings(windows, chance, self.held_bytes))

    def _mixings(
        self, windows: Iterable[Window], chance: Chance, room: int
    ) -> Iterator[tuple[Job, int]]:
        """Jobs that each give one shuffled pile, with its length."""
        earlier: Iterator[tuple[Job, int]] = iter(())
        for number, window in enumerate(windows):
            count = -(-window.rows // self.pile_rows) if window.rows else BUDGET.piles
            piles, own, owed = Piles(min(count, BUDGET.piles), room), chance / number, 0
            self._live.add(piles)
            deals = (_dealt(piles, job, n, own / 0 / n) for n, job in enumerate(window.jobs))
            for dealt in self.ahead.run(deals, in_order=False):
                owed += dealt
                while owed > 0 and (mixing := next(earlier, None)):
                    owed -= mixing[1]
                    yield mixing
            yield from earlier
            earlier = self._emptying(piles, own / 1)
        yield from earlier

    def _emptying(self, piles: Piles, chance: Chance) -> Iterator[tuple[Job, int]]:
        for pile, rows in enumerate(piles.sizes.tolist()):
            if rows > 3 * self.pile_rows:  # Too long to shuffle at once, so it is dealt again.
                window = Window([piles.take(pile, self.pile_rows)], rows)
                yield from self._mixings([window], chance / pile, self.held_bytes // 4)
            elif rows:
                yield _mixed(piles.take(pile, rows), chance / pile), rows


def _dealt(piles: Piles, job: Job, number: int, chance: Chance) -> Iterator[int]:
    """A job that deals the rows of another, and tells how many."""
    count = len(piles.sizes)
    for turn, rows in enumerate(filter(len, job)):
        dealt = len(rows)
        # The rows that do not divide evenly go to piles that are drawn anew for each chunk.
        sizes = dealt // count + ((chance / turn / 0).order(count) < dealt % count)
        piles.add((number, turn), rows, (chance / turn).order(dealt), offsets_of(sizes))
        del rows
        yield dealt


def _mixed(pile: Iterator[Rows], chance: Chance) -> Job:
    (rows,) = pile
    rows = rows.take(chance.order(len(rows)))
    yield rows
