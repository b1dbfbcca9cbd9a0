"""Accumulators kept between fits, so that a fit reads only what is new. See docs/refitting.md."""

from streamscale.cache.folder import prune_cache
from streamscale.cache.passes import Cache

__all__ = ["Cache", "prune_cache"]
