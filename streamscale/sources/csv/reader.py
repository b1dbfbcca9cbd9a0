"""Streaming a CSV file twice: once to settle its types from every cell, once for its values."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import polars as pl
import pyarrow as pa

from streamscale.columns import is_text, require, unnamed
from streamscale.errors import DataError, SourceError, first_line
from streamscale.sources.base import Hints, check_distinct
from streamscale.sources.csv.cells import Census, parse
from streamscale.sources.csv.layout import Layout, find_layout
from streamscale.sources.csv.options import CsvOptions
from streamscale.sources.footer import Footer, fingerprint_of_ends
from streamscale.sources.listing import Entry

_CELLS_A_CHUNK = 500_000
_LINES_INSPECTED = 200
_LONGEST_LINE = 1 << 24
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz"}


@dataclass(frozen=True, eq=False)
class _Details:
    layout: Layout
    censuses: dict[str, Census]
    commas: dict[str, bool | None]
    types: dict[str, pl.DataType]


@dataclass(frozen=True)
class Csv:
    options: CsvOptions

    def inspect(self, entry: Entry) -> Footer:
        """The types are left to `settle_types`, which sees all the files of the source."""
        with self._text(entry) as text:
            lines = iter(lambda: text.readline(_LONGEST_LINE), "")
            start = self.options.skip_rows or 0
            head = list(islice(lines, start, start + _LINES_INSPECTED))
        if any("\0" in line for line in head):
            raise _not_text(entry, self.options.encoding)
        layout = find_layout(
            [line.removeprefix("\ufeff") for line in head], self.options, entry.location
        )
        names = _names(layout)
        check_distinct(names, entry.location)
        censuses, rows = {name: Census() for name in names}, 0
        for chunk in self._chunks(entry, layout):
            for cells in chunk:
                censuses[cells.name].add(unnamed(cells), entry.location, rows + 1)
            rows += len(chunk)
        # A spreadsheet's blank columns have neither a name nor a value.
        censuses = {
            name: censuses[name]
            for name, given in zip(names, layout.names, strict=True)
            if given or censuses[name].counts
        }
        details = _Details(layout, censuses, self._decimal_commas(layout, censuses), {})
        return Footer(pa.schema([]), (rows,), fingerprint_of_ends(entry), details=details)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        details: _Details = footer.details
        for chunk in self._chunks(entry, details.layout):
            parsed = {}
            for name in wanted.names:
                try:
                    parsed[name] = parse(
                        unnamed(chunk[name]), details.types[name], details.commas[name]
                    )
                except pl.exceptions.PolarsError as error:
                    raise DataError(
                        f"Column {name!r} of {entry.location} is not all {details.types[name]}: "
                        f"{first_line(error)}."
                    ) from error
            yield pl.DataFrame(parsed).to_arrow(compat_level=pl.CompatLevel.oldest())

    def _decimal_commas(
        self, layout: Layout, censuses: dict[str, Census]
    ) -> dict[str, bool | None]:
        """For each column, whether its decimal mark is a comma; None if the file does not tell."""
        if self.options.decimal_comma is not None:
            return dict.fromkeys(censuses, self.options.decimal_comma)
        marks = {census.decimal_mark() for census in censuses.values()} - {None}
        commas: dict[str, bool | None] = {}
        for name, census in censuses.items():
            counts = census.counts
            if len(marks) == 1:
                commas[name] = marks == {"comma"}
            elif not (counts["comma"] or counts["either_comma"]):
                # Files with semicolons come from places where 1.234 may well be a thousand.
                commas[name] = None if layout.separator == ";" and not counts["point"] else False
            else:
                commas[name] = None
        return commas

    def _chunks(self, entry: Entry, layout: Layout) -> Iterator[pl.DataFrame]:
        """Trimmed cells, null if empty, without blank rows."""
        import pandas as pd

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
                    chunksize=max(_CELLS_A_CHUNK // len(names), 100),
                )
                for chunk in chunks:
                    cells = pl.DataFrame(pa.Table.from_pandas(chunk, preserve_index=False))
                    cells = cells.select(pl.all().cast(pl.String).str.strip_chars().fill_null(""))
                    cells = cells.filter(pl.any_horizontal(pl.all() != ""))
                    if len(long := cells.filter(pl.nth(-1) != "")):
                        raise pd.errors.ParserError(
                            f"the row {layout.separator.join(long.row(0))[:80]!r} has more cells "
                            "than the header"
                        )
                    cells = cells.select(
                        pl.when(~pl.nth(n).is_in(nulls)).then(pl.nth(n)).alias(name)
                        for n, name in enumerate(names)
                    )
                    yield cells
            except pd.errors.ParserError as error:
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
    stream: IO[bytes] = (
        pa.CompressedInputStream(file, "zstd")
        if ending == "zst"
        else compr[_COMPRESSIONS.get(ending)](file, mode="r")
    )
    return stream


def _names(layout: Layout) -> list[str]:
    return [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]


def _not_text(entry: Entry, encoding: str) -> SourceError:
    return SourceError(
        f"{entry.location} is not {encoding.removesuffix('-sig').upper()} text. Give its encoding "
        "(--encoding), such as cp1252 or utf-16, or save it as UTF-8."
    )


def settle_types(
    entries: list[Entry], footers: list[Footer], hints: Hints, options: CsvOptions
) -> tuple[list[Footer], dict[str, str], dict[str, str]]:
    """Give each column one type in all the CSV files; also return doubts and examples."""
    files: list[_Details] = [
        footer.details for footer in footers if isinstance(footer.details, _Details)
    ]
    names = dict.fromkeys(name for file in files for name in file.censuses)
    if files:
        require(options.schema, names, str(entries[0].location))
    types, doubts, examples = {}, {}, {}
    for name in names:
        columns = [
            (file.censuses[name], file.commas[name]) for file in files if name in file.censuses
        ]
        whole = sum((census for census, _ in columns), Census())
        obstacle = next(filter(None, (census.obstacle(comma) for census, comma in columns)), None)
        hint = hints.get(name)
        dtype = options.schema.get(name)
        if dtype is not None and dtype.is_numeric() and obstacle and not whole.counts["id"]:
            raise DataError(f"Column {name!r} is not all numbers: {obstacle}.")
        if dtype is None and hint is not None and is_text(hint):
            dtype = pl.String()
        elif dtype is None:
            is_whole = all(census.is_whole(comma) for census, comma in columns)
            dtype = _inferred(
                whole, obstacle, is_whole, wants_numbers=hint is not None and hint.is_numeric()
            )
            if dtype == pl.String and obstacle and whole.is_nearly_numeric():
                doubts[name] = (
                    f"Column {name!r} looks numeric, but {obstacle}. If it is text, say so with "
                    f"schema={{{name!r}: pl.String}} (--text)."
                )
            elif dtype == pl.String and obstacle:
                examples[name] = obstacle.partition(". Correct")[0]
        types[name] = dtype

    settled = []
    for footer in footers:
        if isinstance(footer.details, _Details):
            own = {name: types[name] for name in footer.details.censuses}
            schema = pl.DataFrame(schema=own).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
            details = replace(footer.details, censuses={}, types=own)
            footer = replace(footer, schema=schema, details=details)  # noqa: PLW2901
        settled.append(footer)
    return settled, doubts, examples


def _inferred(
    census: Census, obstacle: str | None, is_whole: bool, *, wants_numbers: bool
) -> pl.DataType:
    if not census.values:
        return pl.Null()
    if census.counts["flag"] == census.values:
        return pl.Boolean()
    # Leading zeros mark a code, such as a postcode, unless numbers were asked for.
    if obstacle or (is_whole and census.counts["padded"] and not wants_numbers):
        return pl.String()
    return pl.Int64() if is_whole else pl.Float64()
