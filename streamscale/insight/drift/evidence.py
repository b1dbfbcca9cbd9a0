"""How unlikely a difference is by chance, as minus the logarithm of a bound on its probability.

The bounds assume no distribution. A normal approximation would not do: among thousands of small
or heavy-tailed groups, some always lie many standard errors out.
"""

from typing import NamedTuple

import numpy as np

from streamscale.core.segments import Array


def of_shares(old: Array, n: Array, new: Array, m: Array) -> Array:
    """For two means of numbers from 0 to 1: Hoeffding's bound, with relative entropy."""
    both = (n * old + m * new) / (n + m)
    return np.asarray(n * _divergence(old, both) + m * _divergence(new, both))


def of_sum(excess: Array, variance: Array, reach: Array) -> Array:
    """For a sum whose terms exceed their mean by at most `reach`: Bennett's bound."""
    ratio = reach * excess / variance
    return np.asarray(variance / reach**2 * ((1 + ratio) * np.log1p(ratio) - ratio))


def _divergence(share: Array, expected: Array) -> Array:
    pairs = (share, expected), (1 - share, 1 - expected)
    return sum(np.where((p > 0) & (q > 0), p * np.log(p / q), 0) for p, q in pairs)  # type: ignore[return-value]


class Pooled(NamedTuple):
    """A difference averaged over groups, and its standard error."""

    change: float
    error: float


def pooled(changes: Array, variances: Array, reach: Array | float, n: Array, m: Array) -> Pooled:
    """As Cochran, Mantel and Haenszel do, so that a change in the groups' sizes is no change.

    `variances` are those of one value. The error allows for one more value as far as `reach`.
    """
    weights = n * m / (n + m)
    counts = (weights > 0) & np.isfinite(changes) & np.isfinite(variances)
    variances = weights * np.maximum(variances, 0) * (n + m) / np.maximum(n + m - 1, 1)
    total = weights.sum(where=counts)
    farthest = np.max(np.broadcast_to(reach, counts.shape), where=counts, initial=0)
    error = np.sqrt(variances.sum(where=counts)) + farthest
    return Pooled(float((weights * changes).sum(where=counts) / total), float(error / total))
