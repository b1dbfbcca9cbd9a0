"""Immutable, mergeable summaries of values, for direct use.

Each has `X.of(values)` and `a.merge(b, ...)`. Null, NaN and infinite numbers are skipped.

>>> TDigest.of([1, 2, 3]).merge(TDigest.of([4, None])).quantile(0.5).item()
2.5
"""

from streamscale.base.names import publish

# Pickles of version 2 name this class here.
from streamscale.stats.centroids import Centroids as Centroids
from streamscale.stats.moments import Extrema, Moments
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary

__all__ = ["Extrema", "Moments", "TDigest", "Vocabulary"]

publish(__name__)
