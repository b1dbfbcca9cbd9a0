"""Telling ids from quantities."""

import re

import numpy as np

from streamscale.stats.moments import Extrema
from streamscale.stats.tdigest import TDigest

_ID_WORDS = {"id", "ids", "key", "code", "zip", "zipcode", "postcode", "uuid", "guid", "uid"}
# Run-together names such as `userid` and `orderkey`, but not `paid`, `humid` or `turkey`.
_ID_SUFFIX = re.compile(
    r"(?<!mon)(?<!tur)(?<!hoc)(?<!whis)(?<!don)(?<!joc)key$|code$"
    r"|(user|item|movie|product|order|customer|session|row|store|account|client|device|location|vendor)id$"
)


def is_named_like_id(column: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column)]
    return bool(_ID_WORDS.intersection(words) or (words and _ID_SUFFIX.search(words[-1])))


def are_whole(digest: TDigest) -> bool:
    """Whether the values look like whole numbers, going by the ends of each centroid."""
    ends = np.concatenate([digest.centroids.lows, digest.centroids.highs])
    return bool((ends == np.round(ends)).all())


def counts_rows(count: int, extrema: Extrema, digest: TDigest) -> bool:
    """Whether the values look consecutive, each once, perhaps with a split held out."""
    centroids, span = digest.centroids, extrema.max - extrema.min + 1
    never_repeat = (centroids.weights <= centroids.highs - centroids.lows + 1).all()
    slack = 2 if count >= 200 else 1
    return bool(count >= 10 and never_repeat and count <= span <= slack * count)
