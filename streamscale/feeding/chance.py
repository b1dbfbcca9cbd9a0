"""Random orders that are the same on every machine.

NumPy keeps a bit generator's stream from one version to the next, but not what its methods make
of it. Ranks that disagreed would lose rows, so orders are made here from the raw bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from streamscale.core.segments import Array

_SHARED_LENGTHS = range(1 << 15, 1 << 18)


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
        """A permutation, of which every one is equally likely.

        Sorting random keys is slow, so the long orders of a seed start from a few shared ones, and
        each adds its own random number to every place.
        """
        if count not in _SHARED_LENGTHS:
            return _sorted_order(self, count)
        step = 1 << (count.bit_length() - 4)
        length = -(-count // step) * step
        order = _shared_order(self.seed, length) - np.int32(int(self.bits(1)[0]) % length)
        order += (order >> 31) & length  # Wraps round without a branch or a division.
        return order[order < count].astype(np.int64)

    def hands(self, cards: int, count: int) -> Sequence[Sequence[int]]:
        """The numbers below `cards`, dealt so that a hand has one of every `count` neighbours."""
        rounds = -(-cards // count)
        keys = self.bits(rounds * count).reshape(rounds, count)
        dealt = keys.argsort(kind="stable") + count * np.arange(rounds)[:, None]
        return [hand[hand < cards].tolist() for hand in dealt.T]


def _sorted_order(chance: Chance, count: int) -> Array:
    """Each key ends in its own place, so that no two tie."""
    width = count.bit_length()
    keys = chance.bits(count)
    keys <<= np.uint64(width)
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    keys &= np.uint64((1 << width) - 1)
    return keys.view(np.int64)


@lru_cache(16)
def _shared_order(seed: int, length: int) -> Array:
    return _sorted_order(Chance(seed, (2**32 - 1, length)), length).astype(np.int32)
