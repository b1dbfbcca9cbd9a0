"""A category as text that depends on its value alone, and the hash of that text.

The text is what Python's `str` gives, but 1.0 is `1`, a fraction that float32 holds has that type's
digits, an instant is in UTC, a duration is in microseconds, and bytes are in hexadecimal. Saved
scalers rely on every character.

The hash is MurmurHash3, whose values never change. Polars does not promise that of its own hash.
"""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import mmh3
import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import as_keys, label
from streamscale.base.texts import murmur_texts

_WHOLE_BELOW = 2.0**127
_PLAIN_FROM = 1e-4  # Below this Python writes an exponent, in another way than Polars.

_BLOCK = 1 << 15  # The working arrays of so many texts stay in the processor's cache.
_LONG = 256  # Beside hashing so many bytes, a call from Python costs little.
_TAILS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)


def spelled(values: pl.Series) -> pl.Series:
    """Return the text of each value, or null where it is missing."""
    dtype = values.dtype
    values = as_keys(values, dtype)
    if dtype.is_float():
        return _of_floats(values.cast(pl.Float64))
    if dtype == pl.Boolean:
        return values.cast(pl.String).str.to_titlecase()
    if dtype == pl.Binary:
        return values.bin.encode("hex")
    if dtype == pl.Duration:
        return values.dt.total_microseconds().cast(pl.String)
    if isinstance(dtype, pl.Datetime | pl.Time):
        form = "%T%.6f" if dtype == pl.Time else "%F %T%.6f"
        if getattr(dtype, "time_zone", None):
            values, form = values.dt.convert_time_zone("UTC"), f"{form}+00:00"
        return values.dt.to_string(form).str.replace(".000000", "", literal=True)
    texts = values.cast(pl.String)
    if isinstance(dtype, pl.Decimal) and dtype.scale:
        return texts.str.strip_chars_end("0").str.strip_suffix(".")
    return texts


def spell(value: object) -> str:
    """Return the text of one value that is not missing."""
    match value:
        case float() if value.is_integer() and abs(value) < _WHOLE_BELOW:
            return str(int(value))
        case float() if abs(value) < _WHOLE_BELOW and float(narrow := np.float32(value)) == value:
            return repr(float(np.format_float_scientific(narrow)))
        case Decimal():
            return label(abs(value) if value.is_zero() else value, pl.Decimal())
        case bytes():
            return value.hex()
        case timedelta():
            return str(value // timedelta(microseconds=1))
        case datetime():
            return datetime.isoformat(value.astimezone(UTC) if value.tzinfo else value, " ")
    return str(value)


def murmur3(texts: pl.Series) -> Array:
    """Return the signed 32-bit hash, with seed 0, of each text's UTF-8 or of bytes. Null gives 0.

    >>> murmur3(pl.Series(["foo", ""])).tolist()
    [-156908512, 0]
    """
    texts = texts.alias("value")
    texts = texts if texts.dtype == pl.Binary else texts.cast(pl.String).cast(pl.Binary)
    if (hashes := murmur_texts(texts)) is not None:  # On short texts, C saves 80%.
        return hashes
    texts, hashes = texts.fill_null(b""), np.empty(len(texts), np.int32)
    for start in range(0, len(texts), _BLOCK):
        hashes[start : start + _BLOCK] = _of_block(texts.slice(start, _BLOCK))
    return hashes


def _of_floats(values: pl.Series) -> pl.Series:
    is_whole = (values == values.floor()) & (values.abs() < _WHOLE_BELOW)
    whole = values.set(~is_whole, None).cast(pl.Int128).cast(pl.String)
    if is_whole.all():
        return whole
    narrow = values.cast(pl.Float32)
    digits = narrow.cast(pl.String).zip_with(narrow == values, values.cast(pl.String))
    texts = whole.zip_with(is_whole, digits)
    has_exponent = ~is_whole & ~values.abs().is_between(_PLAIN_FROM, _WHOLE_BELOW, "none")
    if len(rare := has_exponent.arg_true()):
        texts = texts.scatter(rare, list(map(spell, values.gather(rare))))
    return texts


def _of_block(texts: pl.Series) -> Array:
    """Hash some texts, which all advance together, four bytes at a time.

    That saves 50% over calling `mmh3` on each text of 19 bytes, and 83% on those of 3.
    """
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
