"""Random orders that are the same on every machine.

NumPy keeps a bit generator's stream from one version to the next, but not what its methods make
of it. Ranks that disagreed would lose rows, so orders are made here from the raw bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamscale.core.segments import Array


@dataclass(frozen=True)
class Chance:
    """A place in a tree of independent streams, so that no draw depends on another's timing."""

    seed: int
    path: tuple[int, ...] = ()

    def __truediv__(self, branch: int) -> "Chance":
        return Chance(self.seed, (*self.path, branch))

    def bits(self, count: int) -> Array:
        start = np.random.SeedSequence(self.seed, spawn_key=self.path)
        return np.random.PCG64(start).random_raw(count)

    def order(self, count: int) -> Array:
        """A permutation. Each key ends in its own place, so that no two tie."""
        width = count.bit_length()
        keys = self.bits(count)
        keys <<= np.uint64(width)
        keys |= np.arange(count, dtype=np.uint64)
        keys.sort()
        keys &= np.uint64((1 << width) - 1)
        return keys.view(np.int64)

    def order_of_runs(self, count: int, length: int) -> Array:
        """A permutation that keeps each run of `length` neighbours together."""
        places = (self.order(-(-count // length))[:, None] * length + np.arange(length)).ravel()
        return np.asarray(places[places < count])

    def hands(self, cards: int, count: int) -> Sequence[Sequence[int]]:
        """The numbers below `cards`, dealt so that a hand has one of every `count` neighbours."""
        rounds = -(-cards // count)
        keys = self.bits(rounds * count).reshape(rounds, count)
        dealt = keys.argsort(kind="stable") + count * np.arange(rounds)[:, None]
        return [hand[hand < cards].tolist() for hand in dealt.T]
