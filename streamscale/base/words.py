"""Texts as words, n-grams and counts of characters, for a column and for one text.

Both forms ask `_Characters` what each character is, so they agree in every script. The regular
expressions of Polars and of Python would not. Saved scalers rely on these rules.
"""

import sys
import unicodedata
from collections.abc import Iterator
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of, ranges
from streamscale.base.columns import lists_of

MEASURES = ("length", "spaces", "capitals", "digits", "punctuation")

_GAP, _JOINED, _ALONE = 1, 2, 3
_BLOCK_BYTES = 1 << 18  # The working arrays of so much text stay near the processor.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = (
    *(range(0x0E00, 0x10A0), range(0x1780, 0x1800), range(0x3040, 0x3100), range(0x3400, 0xA000)),
    *(range(0xF900, 0xFB00), range(0xFF66, 0xFFA0), range(0x20000, 0x40000)),
)
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)


class _Characters(dict[int, str]):
    """A table for `str.translate`, and the same as arrays. It is filled as characters are met."""

    def __init__(self, by_word: bool, lowercase: bool) -> None:
        self._by_word, self._lowercase = by_word, lowercase
        self._entries = np.zeros(sys.maxunicode + 1, np.uint32)

    def __missing__(self, point: int) -> str:
        written, kind = self._entry(point)
        self[point] = f" {written} " if kind == _ALONE else written
        return self[point]

    def _entry(self, point: int) -> tuple[str, int]:
        category = unicodedata.category(character := chr(point))
        if self._lowercase:  # A final sigma has no capital of its own.
            character = character.lower()[0].replace("ς", "\N{GREEK SMALL LETTER SIGMA}")
        if not self._by_word:
            return (" ", _GAP) if character.isspace() else (character, _JOINED)
        if category == "So":
            return character, _ALONE
        if category[0] not in "LMN" or point in _VARIATION_SELECTORS:
            return " ", _GAP
        return character, _ALONE if any(point in script for script in _UNSPACED) else _JOINED

    def of(self, points: Array) -> tuple[Array, Array]:
        """Return each character as it is written in a token, and its kind."""
        if not (entries := self._entries.take(points)).all():
            for point in np.unique(points[entries == 0]).tolist():
                written, kind = self._entry(point)
                self._entries[point] = ord(written) << 2 | kind
            entries = self._entries.take(points)
        return entries >> 2, (entries & 3).astype(np.uint8)


_characters = cache(_Characters)


def tokens_of(text: str, by_word: bool, sizes: range, lowercase: bool) -> list[str]:
    """Return the n-grams of one text, the shortest first."""
    words = text.translate(_characters(by_word, lowercase)).split()
    units, between = (words, " ") if by_word else (list(" ".join(words)), "")
    return [between.join(units[at : at + n]) for n in sizes for at in range(len(units) - n + 1)]


def tokens(texts: pl.Series, by_word: bool, sizes: range, lowercase: bool) -> pl.Series:
    """Return what `tokens_of` gives for each text. Null stays null."""
    table = _characters(by_word, lowercase)
    parts = [_tokens(block, table, by_word, sizes) for block in _blocks(texts)]
    return pl.concat(parts) if parts else pl.Series(dtype=pl.List(pl.String))


def measures_of(text: str) -> list[float]:
    """Return the number of characters, and then the share of each other kind in `MEASURES`."""
    kinds = list(map(_measured_as, map(ord, text)))
    return [float(len(text)), *(kinds.count(n) / (len(text) or 1) for n in range(1, len(MEASURES)))]


def measures(texts: pl.Series) -> Array:
    """Return what `measures_of` gives, with a column for each text. Null counts as empty."""
    width, parts = len(MEASURES), [np.empty((0, len(MEASURES)))]
    for block in _blocks(texts):
        points, lengths = _points(block)
        kinds = np.zeros(points.max(initial=0) + 1, np.uint8)
        seen = np.flatnonzero(np.bincount(points))
        kinds[seen] = list(map(_measured_as, seen.tolist()))
        cells = np.repeat(np.arange(len(block)) * width, lengths) + kinds.take(points)
        counts = np.bincount(cells, minlength=len(block) * width).reshape(-1, width)
        parts.append(np.c_[lengths, counts[:, 1:] / np.maximum(lengths, 1)[:, None]])
    return np.concatenate(parts).T


@cache
def _measured_as(point: int) -> int:
    category = unicodedata.category(character := chr(point))
    tests = character.isspace(), category == "Lu", category == "Nd", category[0] in "PS"
    return tests.index(True) + 1 if any(tests) else 0


def _blocks(texts: pl.Series) -> Iterator[pl.Series]:
    texts = texts.alias("value").cast(pl.String)
    sizes = texts.str.len_bytes().fill_null(0).to_numpy().cumsum(dtype=np.int64) // _BLOCK_BYTES
    starts = np.flatnonzero(np.diff(sizes, prepend=-1))
    return map(texts.slice, starts.tolist(), np.diff(starts, append=len(texts)).tolist())


def _points(texts: pl.Series, ending: str = "") -> tuple[Array, Array]:
    """Return the code points of all the texts, each with `ending`, and how many each has."""
    filled = texts.fill_null("")
    content = (filled.str.join(ending).item() + ending).encode("utf-32-le")
    lengths = filled.str.len_chars().to_numpy().astype(np.int64) + len(ending)
    return np.frombuffer(content, "<u4"), lengths


def _tokens(texts: pl.Series, table: _Characters, by_word: bool, sizes: range) -> pl.Series:
    """Write the words with one space after each, so that every n-gram is a stretch of that."""
    points, lengths = _points(texts, " ")
    points, kinds = table.of(points)
    kept = np.flatnonzero(kinds != _GAP)
    is_last = (kinds.take(kept) == _ALONE) | (kinds.take(kept + 1) != _JOINED)
    places = offsets_of(is_last + 1)
    written = np.full(places[-1], ord(" "), "<u4")
    written[places[:-1]] = points.take(kept)
    content = np.frombuffer(written.tobytes().decode("utf-32-le").encode(), np.uint8)

    # A unit is a word with its space, or a character. `bounds` has where each starts, in bytes.
    firsts = places.take(kept.searchsorted(offsets_of(lengths)))
    bounds = np.append(np.flatnonzero(content & 0xC0 != 0x80), len(content))
    if by_word:
        starts = np.append(0, np.flatnonzero(written == ord(" ")) + 1)
        bounds, firsts = bounds.take(starts), starts.searchsorted(firsts)
    units = np.diff(firsts) - (not by_word)
    counts = np.maximum(units[:, None] - np.array(sizes) + 1, 0)
    begins = ranges(firsts[:-1].repeat(len(sizes)), counts.ravel())
    ends = begins + np.tile(sizes, len(texts)).repeat(counts.ravel())
    begins = bounds.take(begins)
    widths = bounds.take(ends) - begins - by_word

    buffers = offsets_of(widths), content.take(ranges(begins, widths))
    found = pa.LargeStringArray.from_buffers(len(widths), *map(pa.py_buffer, buffers))
    absent = texts.is_null().rechunk().to_arrow() if texts.has_nulls() else None
    return lists_of(pl.Series(found), counts.sum(axis=1), absent)
