"""Cutting a CSV file into blocks of whole rows, without its footer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl

from streamscale.errors import SourceError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile, matches, utf8
from streamscale.io.csv.margins import footer_size
from streamscale.io.csv.plain import plain_rows
from streamscale.runtime.tuning import TUNING

_LONGEST_GUESS = 1_000  # The lines that are read in the hope that a quote closes.


class Tidy(NamedTuple):
    """What a tidy block looks like: `kinds` for `plain_rows`, and a `pattern` that takes more."""

    kinds: bytes
    pattern: str


def blocks_of(
    file: CsvFile,
    start: int,
    stop: int | None,
    options: CsvOptions | None,
    tidy: Tidy | None = None,
    size: int | None = None,
) -> Iterator[tuple[Any, int]]:
    """Yield the blocks of the rows that begin before `stop`, or else of all that follow.

    Each comes with its count of rows if it is `tidy`, and otherwise with 0.
    With no `options`, a footer is not looked for.
    """
    size = size or TUNING.csv_block_bytes
    reach = min(size, TUNING.csv_sample_bytes)  # A last block that is shorter joins the one before.
    with file.open(start) as stream:
        ahead = stream.read(0)
        while (left := size if stop is None else min(size, stop - start)) > 0:
            if not (text := _lines(file, stream, start, left, ahead)):
                return
            text = _to_even_quotes(stream, text) if tidy else text
            if not (rows := _tidy_rows(file, utf8(text), tidy)):
                file.check_quotes(utf8(text))
                text = _to_row_end(file, stream, text)
            if stop is None and len(ahead := stream.read(reach)) < reach:
                text += ahead
                if ahead:
                    file.check_quotes(utf8(text))
                above = partial(_cells_before, file, start + len(text))
                footer = footer_size(file, text, options, above) if options else 0
                if footer or ahead:
                    text = text[: len(text) - footer]
                    rows = _tidy_rows(file, utf8(text), tidy)
                stop = start
            if not rows:
                file.check_quotes(utf8(text))
            if text:
                yield text, rows
            start += len(text)
            del text


def _cells_before(file: CsvFile, end: int, footer: int) -> Iterator[pl.DataFrame]:
    left = end - footer - file.start
    settled = replace(file, dialect=file.dialect._replace(quoted=file.dialect.quoted is not False))
    for text, _ in blocks_of(settled, file.start, None, None):
        if left > 0:
            yield file.cells(utf8(text[:left]))
        left -= len(text)


def _tidy_rows(file: CsvFile, block: bytes, tidy: Tidy | None) -> int:
    """Return the rows of a tidy block, or 0. The C loop takes a third of the pattern's time."""
    if not (tidy and block):
        return 0
    rows, breaks = plain_rows(block, tidy.kinds, file.separator)
    if rows and not block.isascii():
        block.decode()  # This raises unless it is UTF-8.
    if not rows and tidy.pattern and matches(block, tidy.pattern):
        rows, breaks = _count_rows(block)
    if rows and breaks:
        file.check_quotes(block)
    return rows


def _count_rows(block: bytes) -> tuple[int, int]:
    """Count a tidy block's rows, and the line ends that follow an odd number of quotes."""
    lines, breaks, quotes, has_quotes = 1, 0, 0, b'"' in block
    for part in np.array_split(np.frombuffer(block, np.uint8)[:-1], 32):  # Each fits the cache.
        lines += int(np.count_nonzero(ends := part == ord("\n")))
        if has_quotes:
            places = np.flatnonzero(part == ord('"'))
            breaks += int(((places.searchsorted(np.flatnonzero(ends)) + quotes) % 2).sum())
            quotes += len(places)
    return lines - breaks, breaks


def _lines(file: CsvFile, stream: IO[Any], start: int, size: int, ahead: Any) -> Any:
    """Read about `size` of text, up to the end of a line. `ahead` has been read from `start`."""
    # To find the end first spares a copy, which takes as long as the check of a tidy block.
    if is_local := file.is_seekable and file.entry.location.remote is None:
        stream.seek(start + size)
    most = ahead[:0] if is_local else stream.read(max(size - len(ahead), 0))
    if len(rest := stream.readline(TUNING.longest_csv_line)) >= TUNING.longest_csv_line:
        raise _endless(file)
    if not is_local:
        return ahead[:0].join([ahead, most, rest])
    stream.seek(start)
    return stream.read(size + len(rest))


def _to_even_quotes(stream: IO[Any], text: Any) -> Any:
    """Read on to where a row ends if all quotes are in order. Counting them is quick."""
    quote, lines = '"' if isinstance(text, str) else b'"', [text]
    quotes = (
        np.count_nonzero(np.frombuffer(utf8(text), np.uint8) == ord('"')) if quote in text else 0
    )
    while quotes % 2 and len(lines) < _LONGEST_GUESS and lines[-1]:
        lines.append(stream.readline(TUNING.longest_csv_line))
        quotes += lines[-1].count(quote)
    return text[:0].join(lines)


def _to_row_end(file: CsvFile, stream: IO[Any], text: Any) -> Any:
    """Read on to the end of the row, since a quoted cell may hold line ends."""
    room, lines = TUNING.longest_csv_line, []
    is_open = file.ends_in_quotes(utf8(text))
    while is_open and (line := stream.readline(room)):
        if (room := room - len(line)) <= 0:
            raise _endless(file)
        lines.append(line)
        if b'"' in utf8(line):
            is_open = file.ends_in_quotes(b'"' + utf8(line))
    return text + text[:0].join(lines)


def _endless(file: CsvFile) -> SourceError:
    return SourceError(
        f"{file.entry.location} has a row of over {TUNING.longest_csv_line:,} characters, or a "
        "quote that never closes. Correct the row."
    )
