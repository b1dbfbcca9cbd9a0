"""Sums of values' distances from an origin, and of their squares, taken block by block."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from streamscale.core.segments import Array


class Deviations:
    """The origin defaults to the median of a few values. Each block is then to be added once."""

    def __init__(self, blocks: Sequence[Array], origin: np.float64 | None = None) -> None:
        self._count = sum(map(len, blocks))
        if origin is None:
            few = np.sort(np.concatenate([block[:: self._count // 64 + 1] for block in blocks]))
            origin = np.float64(few[len(few) // 2] if len(few) else 0)
        self.origin = origin
        self._scratch = np.empty(max(map(len, blocks)))
        self._first = self._second = np.float64(0)

    @classmethod
    def of(cls, blocks: Sequence[Array], origin: np.float64 | None = None) -> Self:
        deviations = cls(blocks, origin)
        for block in blocks:
            deviations.add(block)
        return deviations

    @np.errstate(all="ignore")  # Whoever reads the sums checks the values' range first.
    def add(self, block: Array) -> None:
        # No `dot`: BLAS sums in an order that depends on its thread count and on the processor.
        apart = np.subtract(block, self.origin, out=self._scratch[: len(block)], dtype=np.float64)
        self._first += apart.sum()
        self._second += np.square(apart, out=apart).sum()

    @property
    def offset(self) -> np.float64:
        """How far the mean is from the origin."""
        return self._first / max(self._count, 1)

    @property
    def variance(self) -> np.float64:
        return self._second / max(self._count, 1) - self.offset * self.offset
