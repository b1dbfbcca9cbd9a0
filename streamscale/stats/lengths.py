"""The statistic that tells lists of one length, such as embeddings, from other lists."""

from dataclasses import dataclass

import polars as pl

from streamscale.stats.batch import BatchValues, PlainSample
from streamscale.stats.moments import Extrema
from streamscale.stats.statistic import Statistic


@dataclass(frozen=True)
class LengthsOf(Statistic[Extrema]):
    """The least and the greatest length of the lists that are not empty."""

    accumulator = Extrema

    def of(self, batch: BatchValues) -> Extrema:
        assert batch.elements is not None
        lengths = batch.elements.lengths
        return Extrema.of_sample(PlainSample(pl.Series(lengths[lengths > 0])))
