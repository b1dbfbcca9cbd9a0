"""Streaming a CSV file twice: once to settle its types from every cell, once for its values."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, cast

import polars as pl
import pyarrow as pa

from streamscale.core.budget import BUDGET
from streamscale.core.columns import unnamed
from streamscale.core.errors import DataError, SourceError, first_line
from streamscale.sources.base import check_distinct
from streamscale.sources.csv.cells import TOTAL, Census, parse
from streamscale.sources.csv.layout import CsvLayout, find_layout
from streamscale.sources.csv.options import CsvOptions
from streamscale.sources.csv.types import Details, decimal_commas
from streamscale.sources.footer import Footer, fingerprint_of_ends
from streamscale.sources.listing import Entry

_LINES_INSPECTED = 200
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz"}


@dataclass(frozen=True)
class Csv:
    options: CsvOptions

    def inspect(self, entry: Entry) -> Footer:
        """The types are left to `settle_types`, which sees all the files of the source."""
        with self._text(entry) as text:
            lines = iter(lambda: text.readline(BUDGET.longest_csv_line), "")
            start = self.options.skip_rows or 0
            head = list(islice(lines, start, start + _LINES_INSPECTED))
        if any("\0" in line for line in head):
            raise _not_text(entry, self.options.encoding)
        layout = find_layout(
            [line.removeprefix("\ufeff") for line in head], self.options, entry.location
        )
        names = _names(layout)
        check_distinct(names, entry.location)
        censuses, rows, last = {name: Census() for name in names}, 0, None
        for chunk in self._chunks(entry, layout):
            for cells in chunk:
                censuses[cells.name].add(unnamed(cells), entry.location, rows + 1)
            rows += len(chunk)
            last = chunk.tail(1) if len(chunk) else last
        if last is not None and last.null_count().sum_horizontal().item() < last.width:
            self._refuse_totals(last, censuses, entry)
        # A spreadsheet's blank columns have neither a name nor a value.
        censuses = {
            name: censuses[name]
            for name, given in zip(names, layout.names, strict=True)
            if given or censuses[name].counts
        }
        commas = decimal_commas(layout, censuses)
        if self.options.decimal_comma is not None:
            commas = dict.fromkeys(censuses, self.options.decimal_comma)
        details = Details(layout, censuses, commas, {})
        return Footer(pa.schema([]), (rows,), fingerprint_of_ends(entry), details=details)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        details: Details = footer.details
        for chunk in self._chunks(entry, details.layout):
            parsed = {}
            for name in wanted.names:
                dtype, comma = details.types[name], details.commas[name]
                try:
                    parsed[name] = parse(unnamed(chunk[name]), dtype, comma)
                except pl.exceptions.PolarsError as error:
                    raise DataError(
                        f"Column {name!r} of {entry.location} is not all {dtype}: "
                        f"{first_line(error)}."
                    ) from error
            yield pl.DataFrame(parsed).to_arrow(compat_level=pl.CompatLevel.oldest())

    def _refuse_totals(self, last: pl.DataFrame, censuses: dict[str, Census], entry: Entry) -> None:
        """A spreadsheet's row of totals would pass for data, and ruin every statistic."""
        cells = [(column.name, column[0]) for column in last if column[0] is not None]
        name, label = cells[0]
        is_total = re.match(TOTAL, label) and censuses[name].totals == 1 and len(cells) > 1
        if is_total and name not in self.options.schema:
            raise SourceError(
                f"The last row of {entry.location} is labelled {label!r}, so it looks like a sum "
                f"of the others. Delete it or, if it is data, give schema={{{name!r}: pl.String}} "
                "(--text)."
            )

    def _chunks(self, entry: Entry, layout: CsvLayout) -> Iterator[pl.DataFrame]:
        """Trimmed cells, null if empty, without blank rows."""
        import pandas as pd
        from pandas.errors import ParserError

        # pandas' tokeniser is the one that streams and also allows a space before a quote. The
        # spare column takes a trailing separator, and shows a row that has too many cells.
        names = _names(layout)
        nulls = ["", *self.options.null_values]
        with self._text(entry) as text:
            for _ in range(layout.skipped):
                text.readline()
            try:
                chunks = pd.read_csv(
                    _Preceded(layout.separator * len(names) + "\n", text),
                    sep=layout.separator,
                    header=None,
                    dtype=str,
                    na_filter=False,
                    skipinitialspace=layout.separator != " ",
                    low_memory=False,
                    chunksize=max(BUDGET.csv_chunk_cells // len(names), 100),
                )
                for chunk in chunks:
                    table = pa.Table.from_pandas(chunk, preserve_index=False)
                    cells = _trimmed(pl.DataFrame(table))
                    if len(long := cells.filter(pl.nth(-1) != "")):
                        row = layout.separator.join(long.row(0))[:80]
                        raise ParserError(f"the row {row!r} has more cells than the header")
                    yield cells.select(
                        pl.when(~pl.nth(n).is_in(nulls)).then(pl.nth(n)).alias(name)
                        for n, name in enumerate(names)
                    )
            except ParserError as error:
                raise SourceError(
                    f"Cannot read {entry.location}: "
                    f"{first_line(error).rpartition('C error: ')[2]}. Quote cells that hold "
                    f"{layout.separator!r}, or set separator (--separator) or skip_rows "
                    "(--skip-rows)."
                ) from error

    @contextmanager
    def _text(self, entry: Entry) -> Iterator[IO[str]]:
        with entry.location.open() as file:
            try:
                yield io.TextIOWrapper(
                    _decompressed(file, entry.name), self.options.encoding, newline=""
                )
            except UnicodeError as error:
                raise _not_text(entry, self.options.encoding) from error


class _Preceded(io.TextIOBase):
    """Text with a line put before it. pandas takes the number of columns from the first line."""

    def __init__(self, line: str, text: IO[str]) -> None:
        self._line, self._text = line, text

    def read(self, size: int | None = -1) -> str:
        line, self._line = self._line, ""
        return line or self._text.read(size or -1)


def _trimmed(cells: pl.DataFrame) -> pl.DataFrame:
    cells = cells.select(pl.all().cast(pl.String).str.strip_chars().fill_null(""))
    return cells.filter(pl.any_horizontal(pl.all() != ""))


def _decompressed(file: IO[bytes], name: str) -> IO[bytes]:
    from fsspec.compression import compr

    ending = name.rpartition(".")[2].lower()
    if ending == "zip":
        from zipfile import ZipFile

        archive = ZipFile(file)
        members = [
            m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX/")
        ]
        if len(members) != 1:
            raise SourceError(f"{name} holds {len(members)} files, not one. Unpack it.")
        return archive.open(members[0])
    if ending == "zst":
        return cast(IO[bytes], pa.CompressedInputStream(file, "zstd"))
    return cast(IO[bytes], compr[_COMPRESSIONS.get(ending)](file, mode="r"))


def _names(layout: CsvLayout) -> list[str]:
    """pandas and R save row labels first, with no name. They get the one they have in Parquet."""
    first, *rest = layout.names
    others = [name or f"column_{number}" for number, name in enumerate(rest, 2)]
    return [first or "__index_level_0__", *others]


def _not_text(entry: Entry, encoding: str) -> SourceError:
    return SourceError(
        f"{entry.location} is not {encoding.removesuffix('-sig').upper()} text. Give its encoding "
        "(--encoding), such as cp1252 or utf-16, or save it as UTF-8."
    )
