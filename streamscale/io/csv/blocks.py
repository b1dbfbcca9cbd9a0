"""Opening a CSV file, and splitting a block of its rows into cells."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.errors import SourceError, first_line
from streamscale.io.lake.files import Entry
from streamscale.io.text import is_packed, open_text


@dataclass(frozen=True)
class CsvFile:
    """A CSV file. With no `encoding` it is UTF-8, and is read as bytes."""

    entry: Entry
    encoding: str | None
    separator: str = ","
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
    def is_seekable(self) -> bool:
        return self.encoding is None and not is_packed(self.entry)

    def not_text(self) -> SourceError:
        return SourceError(
            f"{self.entry.location} is not {(self.encoding or 'utf-8').upper()} text. Give its "
            "encoding (--encoding), such as cp1252 or utf-16, or save it as UTF-8."
        )

    def ends_in_quotes(self, block: bytes) -> bool:
        end = rf"\x{ord(self.separator):02x}\r\n"
        cell = rf' *("([^"]|"")*"([^"{end}][^{end}]*)?|[^" {end}][^{end}]*)?'
        return b'"' in block and not matches(block, f"({cell}[{end}])*{cell}")

    def typed(self, block: bytes, types: dict[str, pl.DataType]) -> list[pl.Series]:
        """Parse some columns of a regular block. Polars does not count the cells of the others."""
        schema = {str(n): types.get(name, pl.String()) for n, name in enumerate(self.names)}
        places = list(map(self.names.index, types))
        frame = self._polars(block, schema, places)
        return [frame[str(place)] for place in places]

    def cells(self, block: bytes) -> pl.DataFrame:
        """Return a block's trimmed text without blank rows, in columns named by their places."""
        return self.split(block)[0]

    def split(self, block: bytes) -> tuple[pl.DataFrame, bool]:
        """Return `cells`, and whether the block is regular, so that `typed` reads the same."""
        # The spare column takes a trailing separator, and shows a row that has too many cells.
        schema = {str(n): pl.String() for n in range(len(self.names) + 1)}
        end = rf"\x{ord(self.separator):02x}"
        cell = rf'("([^"]|"")*"|[^"{end}\r\n]*)'
        is_strict = self.separator != " " and matches(block, rf"({cell}({end}|\r?\n))*{cell}")
        raw = None
        with suppress(pl.exceptions.PolarsError):
            raw = self._polars(block, schema).fill_null("") if is_strict else None
        cells = self._pandas(block, schema) if raw is None else raw
        cells = cells.select(pl.all().str.strip_chars().fill_null(""))
        if len(long := cells.filter(pl.nth(-1) != "")):
            row = self.separator.join(long.row(0))[:80]
            raise self._ragged(f"the row {row!r} has more cells than the header")
        cells = cells.filter(pl.any_horizontal(pl.all() != ""))
        return cells.drop(cells.columns[-1]), raw is not None and cells.equals(raw)

    def _polars(
        self, block: bytes, schema: dict[str, Any], columns: Sequence[int] | None = None
    ) -> pl.DataFrame:
        # A header sets the width, and keeps Polars from taking the text for a compressed file.
        needs_header = columns is None or not (block[:1].isdigit() or block[:1] in b'"-')
        names = self.separator.join(f'"{name}"' for name in schema)
        return pl.read_csv(
            f"{names}\n".encode() + block if needs_header else block,
            has_header=needs_header,
            separator=self.separator,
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
            f"{self.separator!r}, or set separator (--separator) or skip_rows (--skip-rows)."
        )


def utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def matches(block: bytes, pattern: str) -> bool:
    """Return whether the whole block matches. That is quicker than splitting it into cells."""
    buffers = [None, pa.py_buffer(np.array([0, len(block)], np.int64)), pa.py_buffer(block)]
    text = pa.Array.from_buffers(pa.large_string(), 1, buffers)
    if not block.isascii():
        block.decode()  # This raises unless it is UTF-8.
    return bool(pl.Series(text).str.contains(f"^(?:{pattern})$").item())
