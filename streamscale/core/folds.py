"""Which fold a row is in. It depends on the row's values alone, whatever their types' widths."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale.core.columns import is_text, unnamed
from streamscale.core.murmur import murmur3
from streamscale.core.segments import Array


def folds_of(columns: Sequence[pl.Series], count: int) -> Array:
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += _bits(unnamed(column))
        # One step of SplitMix64: Steele, Lea and Flood (2014).
        state += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> shift
            state *= np.uint64(factor)
        state ^= state >> 31
    return (((state >> 32) * np.uint64(count)) >> 32).astype(np.int32)


def _bits(values: pl.Series) -> Array:
    """A missing value of any type gives 0."""
    dtype = values.dtype
    if is_text(dtype) or dtype == pl.Binary:
        return murmur3(values).view(np.uint32)
    if dtype in (pl.Date, pl.Datetime):
        values = values.dt.epoch("us")
    elif dtype.is_temporal():
        values = values.cast(pl.Duration("us")).to_physical()
    numbers = values.cast(pl.Float64).to_numpy()
    return np.where(np.isnan(numbers), np.uint64(0), ~(numbers + 0.0).view(np.uint64))
