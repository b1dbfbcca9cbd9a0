"""Finding values in a fixed table, without rebuilding the table for each batch."""

from functools import cached_property
from itertools import count, repeat

import numpy as np
import polars as pl

from streamscale.core.columns import as_keys, is_text, key_type, unnamed
from streamscale.core.float32 import with_roundings
from streamscale.core.segments import Array

_FEW_ROWS, _FEW_KEYS = 1024, 100_000


class KeyIndex:
    """The position of a value among distinct `keys`, or -1. Null finds a null key.

    Polars' own lookups will not do: `replace_strict` and a cast to `Enum` both rebuild their
    tables for a batch, which takes seconds at five million keys.
    """

    def __init__(self, keys: pl.Series) -> None:
        self.keys, self.dtype = unnamed(keys).rechunk(), keys.dtype
        self._null = self.keys.index_of(None) if keys.has_nulls() else None
        for seed in count():  # Two equal hashes among ten million keys: one chance in 400,000.
            hashes = self.keys.hash(seed).to_numpy()
            if np.diff(np.sort(hashes)).all():
                break
        self._seed, self._hashes = seed, hashes
        # A hash's top bits choose a bucket, whose keys are chained in their own order. So the
        # categories are found at the first try, before the rare values that follow them.
        bits = len(keys).bit_length() + (2 if len(keys) <= _FEW_KEYS else 1)
        self._shift = np.uint64(64 - bits)
        pairs = np.sort(self._buckets(hashes) << 32 | np.arange(len(keys)))
        buckets, places = pairs >> 32, pairs.astype(np.uint32)
        is_first = np.diff(buckets, prepend=-1) > 0
        self._first = np.zeros(1 << bits, np.uint32)
        self._first[buckets[is_first]] = places[is_first]
        self._next = np.zeros(len(keys), np.uint32)  # Key 0 follows no other, so 0 ends a chain.
        self._next[places[:-1]] = places[1:] * ~is_first[1:]

    def __reduce__(self) -> tuple[type["KeyIndex"], tuple[pl.Series]]:
        """Polars does not promise the same hashes elsewhere."""
        return KeyIndex, (self.keys,)

    @cached_property
    def _dictionary(self) -> dict[object, int]:
        return {key: place for place, key in enumerate(self.keys.to_list())}

    def find(self, values: pl.Series) -> Array:
        if values.is_empty():  # As when only the types of the outputs are wanted.
            return np.empty(0, np.int64)
        dtype = values.dtype
        is_like_python = is_text(dtype) or (dtype.is_integer() and self.dtype.is_integer())
        if is_like_python and len(values) <= _FEW_ROWS and len(self.keys) <= _FEW_KEYS:
            # Each call to Polars costs as much as a thousand looks in a dictionary.
            looks = map(self._dictionary.get, values.to_list(), repeat(-1))
            return np.fromiter(looks, np.int64, len(values))
        if isinstance(dtype, pl.Categorical | pl.Enum):  # Each level is looked up once.
            codes = unnamed(values).to_physical()
            level_of: Array = codes.cast(pl.Int64).fill_null(-1).to_numpy()
            if (levels := int(level_of.max()) + 1) < len(values) // 2:
                words = pl.Series(np.arange(levels)).cast(codes.dtype).cat.to(dtype)
                return self.find(words.cast(pl.String).extend_constant(None, 1)).take(level_of)
        values = as_keys(values, dtype)
        if dtype == pl.Null or self.keys.null_count() == len(self.keys):
            found = np.full(len(values), -1)
        else:
            found = self._search(self._conform(values))
        if self._null is not None and values.has_nulls():
            found[values.is_null().to_numpy()] = self._null
        return found

    def _conform(self, values: pl.Series) -> pl.Series:
        """Values in the keys' type; null where that would change them, as 1.5 to 1."""
        if values.dtype == self.dtype or is_text(values.dtype):
            return values
        if isinstance(self.dtype, pl.Datetime) and self.dtype.time_zone:
            values = values.dt.convert_time_zone(self.dtype.time_zone)
        cast = values.cast(self.dtype, strict=False)
        if self.dtype.is_float():
            return as_keys(cast, self.dtype)
        is_whole = cast.cast(key_type(values.dtype), strict=False) == values
        return pl.select(pl.when(is_whole).then(cast)).to_series()

    def _buckets(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)

    def _search(self, values: pl.Series) -> Array:
        hashes = values.hash(self._seed).to_numpy()
        found = self._first.take(self._buckets(hashes)).astype(np.int64)
        wrong = np.flatnonzero(self._hashes.take(found) != hashes)
        while len(wrong):
            found[wrong] = tried = self._next.take(found[wrong])
            wrong = wrong[(tried > 0) & (self._hashes.take(tried) != hashes[wrong])]
        # Unlike `gather`, indexing starts no query.
        is_same = self.keys[pl.Series(found.astype(np.uint32))] == values
        is_same = is_same.fill_null(False) if is_same.has_nulls() else is_same
        found[~is_same.to_numpy()] = -1
        return found


class RowIndex:
    """The position of a row among the distinct rows of `keys`, or -1."""

    def __init__(self, keys: pl.DataFrame) -> None:
        self._levels: list[tuple[KeyIndex, int, KeyIndex | None]] = []
        keys, origins = with_roundings(keys)
        self._origins = np.append(origins, -1) if pl.Float64 in keys.dtypes else None
        known = None
        for column in map(unnamed, keys):
            distinct = column.unique(maintain_order=True)
            index, pairs = KeyIndex(distinct), None
            found = index.find(column)
            if known is not None:  # Pairs are numbered again, so that codes never outgrow 64 bits.
                paired = _paired(known, found, len(distinct))
                pairs = KeyIndex(paired.unique(maintain_order=True))
                found = pairs.find(paired)
            known = found
            self._levels.append((index, len(distinct), pairs))

    def find(self, columns: list[pl.Series]) -> Array:
        known = np.empty(0, np.int64)
        for column, (index, width, pairs) in zip(columns, self._levels, strict=True):
            found = index.find(column)
            known = found if pairs is None else pairs.find(_paired(known, found, width))
        return known if self._origins is None else self._origins.take(known)


def _paired(major: Array, minor: Array, width: int) -> pl.Series:
    """One number for two positions. With -1 for either, it is no pair of real ones."""
    return pl.Series(major * (width + 1) + minor + 1)
