"""Signs of trouble in a column, which a model would learn from without complaint."""

import numpy as np
import polars as pl

from streamscale.accumulators import TDigest
from streamscale.core.columns import as_keys

_FEWEST_PAIRS = 30
_UNEXPLAINED = 0.02


def gives_away(rows: pl.DataFrame) -> bool:
    """Whether rows that are neighbours by `value` nearly always agree in `target`.

    The measure is Chatterjee's, in "A new coefficient of correlation" (2021). Values without an
    order are neighbours only if they are equal.
    """
    rows = pl.DataFrame({x.name: as_keys(x, x.dtype) for x in rows}).drop_nulls("target")
    # Files are often sorted by the target, and ties must not keep that order.
    shuffled = rows[np.random.RandomState(0).permutation(len(rows))]
    values, targets = shuffled.sort("value", maintain_order=True)
    is_ordered = values.dtype.is_numeric() or values.dtype.is_temporal()
    are_neighbours = values[1:].eq_missing(values[:-1]).to_numpy() | is_ordered
    if are_neighbours.sum() < max(_FEWEST_PAIRS, len(rows) / 2):
        return False
    ranks = targets.rank().to_numpy()
    if targets.dtype.is_numeric():
        gaps, by_chance = np.diff(ranks) ** 2, 2 * ranks.var()
    else:
        shares = targets.unique_counts().to_numpy() / len(targets)
        gaps, by_chance = np.diff(ranks) != 0, 1 - shares @ shares
    # One step from class to class is no disagreement, though it weighs much in few rows.
    disagreement = np.sort(gaps[are_neighbours])[:-1].mean()
    has_variety = len(targets) - targets.unique_counts().max() >= _FEWEST_PAIRS / 3  # type: ignore[operator]
    return bool(has_variety and disagreement < _UNEXPLAINED * by_chance)


@np.errstate(all="ignore")
def stand_in(digest: TDigest) -> tuple[float, float] | None:
    """A repeated value far outside the rest, and its share. Zero is too often meant."""
    centroids = digest.centroids
    for end in (centroids.lows.min(), centroids.highs.max()):
        is_end = (centroids.lows == end) & (centroids.highs == end)
        means, weights = centroids.means[~is_end], centroids.weights[~is_end]
        repeats = centroids.weights[is_end].sum()
        if end == 0 or repeats < max(3, digest.count / 2000) or len(np.unique(means)) < 4:
            continue
        nearest = abs(means - end).argmin()
        gap = abs(means[nearest] - end)
        deviation = np.sqrt(np.cov(means, aweights=weights, ddof=0))
        is_far = gap > 3 * deviation and gap > np.ptp(means) / 2
        is_lone_negative = end < 0 <= means.min() and (gap > 1 or repeats > weights[nearest])
        if is_far or is_lone_negative:
            return float(end), float(repeats / digest.count)
    return None
