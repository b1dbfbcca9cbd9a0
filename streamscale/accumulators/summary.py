"""Everything gathered about one column: overall, or for each key."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.accumulators.extrema import Extrema
from streamscale.accumulators.keys import unite
from streamscale.accumulators.moments import Moments
from streamscale.accumulators.tally import Tally
from streamscale.accumulators.tdigest import TDigest
from streamscale.accumulators.vocabulary import Vocabulary
from streamscale.accumulators.windows import Distances, Windows


@dataclass(frozen=True, eq=False)
class Summary:
    """The accumulators that were asked for. With `keys`, each has one slot for each key."""

    tally: Tally
    moments: Moments | None = None
    extrema: Extrema | None = None
    digest: TDigest | None = None
    vocabulary: Vocabulary | None = None
    windows: Windows | None = None
    distances: Distances | None = None
    keys: pl.DataFrame | None = None

    def merge(self, *others: Self) -> Self:
        """An accumulator survives only if every summary has it."""
        summaries, keys = [self, *others], self.keys
        tables = [summary.keys for summary in summaries if summary.keys is not None]
        moves = None
        if keys is not None and not all(keys.equals(table) for table in tables[1:]):
            keys, moves = unite(tables)
        merged: dict[str, Any] = {}
        for name in _ACCUMULATORS:
            parts = [getattr(summary, name) for summary in summaries]
            if all(part is not None for part in parts):
                if moves is not None:
                    parts = [part.moved(to) for part, to in zip(parts, moves, strict=True)]
                merged[name] = parts[0].merge(*parts[1:])
        return type(self)(**merged, keys=keys)

    def filled(self, fill: pl.Series) -> Self:
        """As if every missing value had been the one value in `fill`."""
        gaps, none = self.tally.missing, self.tally.missing * 0
        result = replace(self, tally=Tally(self.tally.count + gaps, none, self.tally.infinite))
        if self.vocabulary is not None and gaps:
            counts = Vocabulary.of(fill).counts.with_columns(pl.col("count") * int(gaps))
            roomy = replace(self.vocabulary, missing=0, capacity=None)
            result = replace(result, vocabulary=roomy.merge(Vocabulary(counts)))
        if self.extrema is not None:
            value = float(fill.cast(pl.Float64).item())
            point = Moments(gaps, np.where(gaps, value, 0.0)[()], none * 0.0, none * 0.0)
            ends = Extrema(np.where(gaps, value, np.inf)[()], np.where(gaps, value, -np.inf)[()])
            result = replace(
                result,
                moments=self.moments and self.moments.merge(point),
                extrema=self.extrema.merge(ends),
                digest=self.digest and self.digest.with_point(value, gaps),
            )
        return result


_ACCUMULATORS = [field.name for field in fields(Summary) if field.name != "keys"]
