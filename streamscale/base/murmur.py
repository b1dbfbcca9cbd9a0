"""MurmurHash3, whose values never change. Polars does not promise that of its own hash."""

import mmh3
import numpy as np
import polars as pl

from streamscale.base.arrays import Array

_BLOCK = 1 << 15  # Texts whose working arrays stay in the processor's cache.
_LONG = 256  # Bytes. Beside hashing so many, a call from Python costs little.
_TAILS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)


def murmur3(texts: pl.Series) -> Array:
    """The signed 32-bit hash, with seed 0, of each text's UTF-8 or of bytes. Null gives 0.

    >>> murmur3(pl.Series(["foo", ""])).tolist()
    [-156908512, 0]
    """
    texts = texts.alias("value")
    texts = texts if texts.dtype == pl.Binary else texts.cast(pl.String).cast(pl.Binary)
    hashes = np.empty(len(texts), np.int32)
    for start in range(0, len(texts), _BLOCK):
        hashes[start : start + _BLOCK] = _of_block(texts.slice(start, _BLOCK).fill_null(b""))
    return hashes


def _of_block(texts: pl.Series) -> Array:
    """All texts advance together, four bytes at a time."""
    array = texts.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, content = array.buffers()
    ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    padded = np.append(np.frombuffer(content or b"", np.uint8), np.zeros(4, np.uint8))
    words = np.ndarray(len(padded) - 3, "<u4", padded, strides=(1,))
    starts, lengths = ends[:-1], np.diff(ends)
    h, whole = np.zeros(len(array), np.uint32), np.where(lengths < _LONG, lengths & ~3, 0)
    rows = np.arange(len(array))
    for done in range(0, whole.max(), 4):
        rows = rows[whole[rows] > done]
        mixed = _rotated(h[rows] ^ _scrambled(words[starts[rows] + done]), 13)
        h[rows] = mixed * np.uint32(5) + np.uint32(0xE6546B64)
    h ^= _scrambled(words[starts + whole] & _TAILS[lengths & 3]) ^ lengths.astype(np.uint32)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    hashes: Array = (h ^ (h >> 16)).view(np.int32)
    if len(long := np.flatnonzero(lengths >= _LONG)):
        hashes[long] = list(map(mmh3.hash, texts.gather(long)))
    return hashes


def _scrambled(word: Array) -> Array:
    return _rotated(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _rotated(word: Array, bits: int) -> Array:
    return (word << bits) | (word >> (32 - bits))
