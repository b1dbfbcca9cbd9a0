"""Immutable, mergeable summaries of values, for direct use.

Each has `X.of(values)` and `a.merge(b, ...)`. Null, NaN and infinite numbers are skipped.

>>> TDigest.of([1, 2, 3]).merge(TDigest.of([4, None])).quantile(0.5).item()
2.5
"""

from streamscale.accumulators.centroids import Centroids as Centroids
from streamscale.accumulators.extrema import Extrema
from streamscale.accumulators.moments import Moments
from streamscale.accumulators.tdigest import TDigest
from streamscale.accumulators.vocabulary import Vocabulary
from streamscale.core.names import publish

__all__ = ["Extrema", "Moments", "TDigest", "Vocabulary"]

publish(__name__)
