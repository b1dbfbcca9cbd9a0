"""Values of many slots that wait for more before they are digested.

A few hundred values take no more room than their centroids would, and one digest of several batches
is quicker to make, and more exact, than a merge of a digest of each.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streamscale.accumulators.centroids import Centroids
from streamscale.accumulators.runs import sort_runs
from streamscale.accumulators.sample import SlottedSample
from streamscale.accumulators.slots import Slots
from streamscale.accumulators.tdigest import TDigest, limit_for
from streamscale.core.loops import copy_runs
from streamscale.core.segments import Array, blocks_of, offsets_of, within


@dataclass(frozen=True, eq=False)
class Backlog:
    """Each batch has its values in order of slot, and the offset at which each slot starts."""

    batches: tuple[tuple[Array, Array], ...]
    limit: int

    @classmethod
    def of_sample(cls, sample: SlottedSample, limit: int) -> Self:
        return cls((sample.gathered,), limit)

    def merge(self, *others: Self) -> Self:
        return replace(self, batches=sum((other.batches for other in others), self.batches))

    def moved(self, to: Slots) -> Self:
        """The slots must keep their order."""
        moved = ((values, offsets_of(to.place(np.diff(at), 0))) for values, at in self.batches)
        return replace(self, batches=tuple(moved))

    def digested(self) -> TDigest:
        offsets = np.sum([offsets for _, offsets in self.batches], axis=0)
        limit = limit_for(len(offsets) - 1, self.limit)
        blocks = (self._sorted(slots, within(offsets, slots)[1]) for slots in blocks_of(offsets))
        centroids = Centroids.end_to_end([Centroids.of_sorted(*block, limit) for block in blocks])
        return TDigest(centroids, limit, slotted=True)

    def _sorted(self, slots: slice, offsets: Array) -> tuple[Array, Array]:
        pooled, filled = np.empty(offsets[-1]), offsets[:-1].copy()
        for values, starts in self.batches:
            sizes = np.diff(starts[slots.start : slots.stop + 1])
            copy_runs(values, starts[slots], pooled, filled, sizes)
            filled += sizes
        sort_runs(pooled, offsets)
        return pooled, offsets
