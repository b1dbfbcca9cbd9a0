"""Opening a CSV file, and splitting a block of its rows into cells."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.errors import SourceError, first_line
from streamscale.io.csv.plain import plain_columns
from streamscale.io.lake.files import Entry
from streamscale.io.text import is_packed, open_text

_FIRST_BYTES = 1 << 14


class Dialect(NamedTuple):
    """How a line is split.

    If cells are parted by runs of at least so many `spaces`, those first become tabs. `quoted` is
    None as long as quotes are taken to enclose cells, but may yet prove to be text.
    """

    separator: str = ","
    spaces: int = 0
    quoted: bool | None = None

    def tabbed(self, texts: pl.Series) -> pl.Series:
        """Return lines whose cells are parted by spaces, with a tab between each two."""
        if self.quoted is False or not texts.str.contains('"', literal=True).any():
            texts = texts.str.replace_all(rf"[ \t]{{{self.spaces},}}|\t", "\t")
        else:
            rest = r"[^ \t\r\n]*" + (r"(?: [^ \t\r\n]+)*" if self.spaces > 1 else "")
            cell = rf'(?:"(?:[^"]|"")*"|[^ \t\r\n]){rest}'
            texts = texts.str.replace_all(rf"({cell})[ \t]*", "${1}\t")
        return texts.str.replace_all(r"(?mR)^[ \t]+|\t$", "")


class StrayQuotesError(SourceError):
    """A file's quotes are text, so it must be read again."""


@dataclass(frozen=True)
class CsvFile:
    """A CSV file. With no `encoding` it is UTF-8, and is read as bytes."""

    entry: Entry
    encoding: str | None
    dialect: Dialect = field(default_factory=Dialect)
    names: tuple[str, ...] = ()
    start: int = 0  # The offset of the first row of data.

    @contextmanager
    def open(self, start: int = 0) -> Iterator[IO[Any]]:
        with open_text(self.entry, start, self.encoding) as stream:
            try:
                yield stream
            except UnicodeError as error:
                raise self.not_text() from error

    @property
    def separator(self) -> str:
        return self.dialect.separator

    @property
    def is_standard(self) -> bool:
        """Whether Polars can split its rows as they are."""
        return not self.dialect.spaces and self.dialect.quoted is not False

    @property
    def is_seekable(self) -> bool:
        return self.encoding is None and not is_packed(self.entry)

    def not_text(self) -> SourceError:
        return SourceError(
            f"{self.entry.location} is not {(self.encoding or 'utf-8').upper()} text. Give its "
            "encoding (--encoding), such as cp1252 or utf-16, or save it as UTF-8."
        )

    def ends_in_quotes(self, block: bytes) -> bool:
        if self.dialect.quoted is False or b'"' not in block:
            return False
        block, end = self._tabbed(block), rf"\x{ord(self.separator):02x}\r\n"
        cell = rf' *("([^"]|"")*"([^"{end}][^{end}]*)?|[^" {end}][^{end}]*)?'
        return not matches(block, f"({cell}[{end}])*{cell}")

    def check_quotes(self, block: bytes) -> None:
        """Raise if a quote would join lines, although each line is a whole row without it.

        A cell's own commas may happen to give that look, so there the lines must also share a
        column of numbers, and the user decides.
        """
        if self.dialect.quoted is not None or self.dialect.spaces or b'"' not in block:
            return
        mark, width = rf"\x{ord(self.separator):02x}", len(self.names)
        row, is_tabbed = rf"([^{mark}\r\n]*{mark}){{{width - 1}}}[^{mark}\r\n]*", mark == r"\x09"
        # If the lines are not all whole rows, the first few usually show it, at little cost.
        start = block[: block.find(b"\n", _FIRST_BYTES) + 1]
        are_whole = all(matches(text, rf"(({row})?([\r\n]|$))*") for text in (start, block))
        if width < 2 or not (are_whole or is_tabbed):
            return
        lines = _text_of(block).str.extract_all(r"[^\r\n]+").explode(empty_as_null=False)
        cell = rf' *("([^"]|"")*"([^"{mark}][^{mark}]*)?|[^" {mark}][^{mark}]*)?'
        if is_tabbed and are_whole and lines.str.contains(r'(^|\t) *"([^"\t]|"")*\t').any():
            raise StrayQuotesError  # This quote would join the cells of one line.
        if not len(opening := (~lines[:-1].str.contains(f"^({cell}{mark})*{cell}$")).arg_true()):
            return
        if is_tabbed and are_whole:
            raise StrayQuotesError
        columns = lines.str.split_exact(self.separator, width - 1).struct.unnest()
        has_numbers = any(x.str.contains(r"^\s*-?[0-9][0-9.]*\s*$").all() for x in columns)
        if lines.slice(opening[0], 2).str.contains(f"^{row}$").all() and (is_tabbed or has_numbers):
            raise SourceError(
                f"A quote in the line {lines[opening[0]][:80]!r} of {self.entry.location} joins it "
                "to the next, though each looks like a whole row. If it is a stray one, give "
                "quoted=False (--no-quoted), and otherwise quoted=True (--quoted)."
            )

    def typed(self, block: bytes, rows: int, types: dict[str, pl.DataType]) -> list[pl.Series]:
        """Parse some columns of a regular block. Polars does not count the cells of the others."""
        places = list(map(self.names.index, types))
        if plain := plain_columns(block, list(map(types.get, self.names)), self.separator, rows):
            return [plain[place] for place in places]
        schema = {str(n): types.get(name, pl.String()) for n, name in enumerate(self.names)}
        frame = self._polars(block, schema, places)
        return [frame[str(place)] for place in places]

    def cells(self, block: bytes) -> pl.DataFrame:
        """Return a block's trimmed text without blank rows, in columns named by their places."""
        return self.split(block)[0]

    def split(self, block: bytes) -> tuple[pl.DataFrame, bool]:
        """Return `cells`, and whether the block is regular, so that `typed` reads the same."""
        # The spare column takes a trailing separator, and shows a row that has too many cells.
        schema = {str(n): pl.String() for n in range(len(self.names) + 1)}
        block, end = self._tabbed(block), rf"\x{ord(self.separator):02x}"
        is_literal = self.dialect.quoted is False
        cell = rf"[^{end}\r\n]*" if is_literal else rf'("([^"]|"")*"|[^"{end}\r\n]*)'
        is_strict = self.separator != " " and matches(block, rf"({cell}({end}|\r?\n))*{cell}")
        raw = None
        with suppress(pl.exceptions.PolarsError):
            raw = self._polars(block, schema).fill_null("") if is_strict else None
        cells = self._pandas(block, schema) if raw is None else raw
        cells = cells.select(pl.all().str.strip_chars().fill_null(""))
        if is_literal:
            cells = cells.select(pl.all().str.replace(r'^"([^"]*)"$', "${1}"))
        if len(long := cells.filter(pl.nth(-1) != "")):
            row = self.separator.join(long.row(0))[:80]
            raise self._ragged(f"the row {row!r} has more cells than the header")
        cells = cells.filter(pl.any_horizontal(pl.all() != ""))
        if self.dialect.spaces and len(short := cells.filter(pl.nth(-2) == "")):
            raise SourceError(
                f"The row {' '.join(short.row(0)).strip()[:80]!r} of {self.entry.location} lacks a "
                "cell, and its spaces do not show which. Write NA there."
            )
        is_regular = self.is_standard and raw is not None and cells.equals(raw)
        return cells.drop(cells.columns[-1]), is_regular

    def _tabbed(self, block: bytes) -> bytes:
        return utf8(self.dialect.tabbed(_text_of(block)).item()) if self.dialect.spaces else block

    def _polars(
        self, block: bytes, schema: dict[str, Any], columns: Sequence[int] | None = None
    ) -> pl.DataFrame:
        quote = None if self.dialect.quoted is False else '"'
        # A header sets the width, and keeps Polars from taking the text for a compressed file.
        needs_header = columns is None or not (block[:1].isdigit() or block[:1] in b'"-')
        names = self.separator.join(f'"{name}"' if quote else name for name in schema)
        return pl.read_csv(
            f"{names}\n".encode() + block if needs_header else block,
            has_header=needs_header,
            separator=self.separator,
            quote_char=quote,
            schema=schema,
            columns=columns,
            truncate_ragged_lines=columns is not None,
            extra_columns="raise" if columns is None else "ignore",
            missing_columns="insert",
        )

    def _pandas(self, block: bytes, schema: dict[str, Any]) -> pl.DataFrame:
        """Split with pandas, which is slower but takes stray quotes, spaces and any line ending."""
        import pandas as pd

        try:
            cells = pd.read_csv(
                io.BytesIO(f"{self.separator * len(self.names)}\n".encode() + block),
                sep=self.separator,
                header=None,
                dtype=str,
                na_filter=False,
                skipinitialspace=self.separator != " ",
                quoting=csv.QUOTE_NONE if self.dialect.quoted is False else csv.QUOTE_MINIMAL,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            cause = first_line(error).rpartition("C error: ")[2]
            # pandas counts lines from the start of the block, which would mislead.
            is_open = cause.startswith("EOF")
            cause = "EOF inside string" if is_open else "a row has more cells than the header"
            raise self._ragged(cause) from error
        return pl.DataFrame(pa.Table.from_pandas(cells, preserve_index=False)).cast(pl.String)

    def _ragged(self, cause: str) -> SourceError:
        return SourceError(
            f"Cannot read {self.entry.location}: {cause}. Quote cells that hold "
            f"{self.separator!r}, or set separator (--separator), skip_rows (--skip-rows), "
            "skip_footer (--skip-footer) or quoted=False (--no-quoted)."
        )


def utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def matches(block: bytes, pattern: str) -> bool:
    """Return whether the whole block matches. That is quicker than splitting it into cells."""
    return bool(_text_of(block).str.contains(f"^(?:{pattern})$").item())


def _text_of(block: bytes) -> pl.Series:
    buffers = [None, pa.py_buffer(np.array([0, len(block)], np.int64)), pa.py_buffer(block)]
    text = pa.Array.from_buffers(pa.large_string(), 1, buffers)
    if not block.isascii():
        block.decode()  # This raises unless it is UTF-8.
    return pl.Series(text)
