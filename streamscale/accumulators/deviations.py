"""What one pass over some blocks of values finds: their extremes, and their spread."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from streamscale.core.loops import survey
from streamscale.core.segments import Array


class Deviations(NamedTuple):
    """`offset` is how far the mean is from the `origin`."""

    low: np.float64
    high: np.float64
    origin: np.float64
    offset: np.float64
    variance: np.float64

    @classmethod
    @np.errstate(all="ignore")  # Whoever reads the spread checks the values' range first.
    def of(cls, blocks: Sequence[Array], origin: np.float64 | None = None) -> Self:
        """The origin defaults to the median of a few values."""
        count = sum(map(len, blocks))
        if origin is None:
            few = np.sort(np.concatenate([block[:: count // 64 + 1] for block in blocks]))
            origin = np.float64(few[len(few) // 2] if len(few) else 0)
        found = [survey(block, origin) for block in blocks if len(block)]
        lows, highs, firsts, seconds = np.array([(np.inf, -np.inf, 0, 0), *found]).T
        offset, square = (sums.cumsum()[-1] / max(count, 1) for sums in (firsts, seconds))
        return cls(lows.min(), highs.max(), origin, offset, square - offset * offset)
