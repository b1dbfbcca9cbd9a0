"""Reading stretches of a lake's files, in the lake's schema and with its partition keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.columns import unnamed
from streamscale.errors import DataError, SourceError
from streamscale.interop import to_polars
from streamscale.sources.base import even_size, recut
from streamscale.sources.decoders import PlainScan
from streamscale.sources.footer import Footer, Format
from streamscale.sources.listing import Entry
from streamscale.sources.parquet import Parquet
from streamscale.sources.schemas import conform

REMEDY = "Replace the file, or move it out of the source."
_WHOLE_READ_CELLS = 12_000_000  # Polars decodes a whole row group at once; PyArrow streams it.


@dataclass(frozen=True, eq=False)
class File:
    """`number` is the file's place in the lake, and `keys` its partition values."""

    number: int
    entry: Entry
    footer: Footer
    format: Format
    keys: dict[str, object]

    @property
    def rows(self) -> int:
        return sum(self.footer.groups)

    def spans(self, rows: int) -> Iterator["Span"]:
        """Runs of whole row groups, each of at most `rows` rows unless one group has more."""
        first = start = held = 0
        for group, size in enumerate(self.footer.groups):
            if held and held + size > rows:
                yield Span(self, range(first, group), start, held)
                first, start, held = group, start + held, 0
            held += size
        yield Span(self, range(first, len(self.footer.groups)), start, held)


@dataclass(frozen=True, eq=False)
class Span:
    file: File
    groups: range
    start: int
    rows: int

    def tables(self, schema: pa.Schema, rows: int) -> Iterator[pa.Table]:
        if not self.rows:
            return
        file, place, seen = self.file, self.file.entry.location, 0
        stored = set(file.footer.schema.names)
        # If the file has none of the columns, any one of its own still gives the rows.
        wanted = pa.schema(
            [field for field in schema if field.name in stored] or [file.footer.schema.field(0)]
        )
        with place.reporting(SourceError, "read", REMEDY):
            for table in file.format.read(file.entry, file.footer, self.groups, wanted, rows):
                seen += len(table)
                yield self._with_keys(conform(table, schema, place), stored)
        if seen != self.rows:
            raise SourceError(
                f"{place} gave {seen:,} rows in place of {self.rows:,}: it is damaged, or changed "
                "while it was read."
            )

    def _with_keys(self, table: pa.Table, stored: set[str]) -> pa.Table:
        place = self.file.entry.location
        for name, value in self.file.keys.items():
            if value is None or (position := table.schema.get_field_index(name)) < 0:
                continue
            field = table.schema.field(position)
            key = conform(pl.DataFrame({name: [value]}).to_arrow(), pa.schema([field]), place)
            if name in stored:
                own = unnamed(to_polars(table.select([name])).to_series())
                if (own != to_polars(key).item()).any():
                    raise DataError(
                        f"Column {name!r} in {place} disagrees with the folder's {name}={value}. "
                        "Rename the column or the folder."
                    )
            table = table.set_column(position, field, pa.repeat(key.column(0)[0], len(table)))
        return table


@dataclass(frozen=True, eq=False)
class FilePiece:
    """Part of a large file, or several small ones."""

    spans: tuple[Span, ...]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def file_rows(self) -> list[tuple[int, int]]:
        return [(span.file.number, span.rows) for span in self.spans]

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        schema, size = self._schema_of(columns), even_size(self.rows, rows)
        return recut((table for span in self.spans for table in span.tables(schema, size)), size)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        size = even_size(self.rows, rows)
        return recut(self._decoded(self._schema_of(columns), size), size)

    def _schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in columns])

    def _decoded(self, schema: pa.Schema, rows: int) -> Iterator[pl.DataFrame]:
        for _, alike in groupby(
            self.spans, lambda span: (id(span.file.footer.schema), id(span.file.footer.details))
        ):
            spans = list(alike)
            if (frame := _through_polars(spans, schema)) is not None:
                yield frame
            else:
                yield from (
                    to_polars(table) for span in spans for table in span.tables(schema, rows)
                )


def _through_polars(spans: list[Span], schema: pa.Schema) -> pl.DataFrame | None:
    """Consecutive spans in one scan, if their columns are plain and need no conversion."""
    file, rows = spans[0].file, sum(span.rows for span in spans)
    if not isinstance(file.format, Parquet) or file.entry.location.remote is not None:
        return None
    keys = [field for field in schema if field.name in file.keys]
    stored = [field for field in schema if field.name not in file.keys]
    own, plain = file.footer.schema, file.footer.details
    if not stored or any(own.get_field_index(key.name) >= 0 for key in keys):
        return None
    if not all(f.name in plain and own.field(f.name).type == f.type for f in stored):
        return None
    if rows * sum(file.footer.cells(field.name) for field in stored) > _WHOLE_READ_CELLS:
        return None
    paths = list(dict.fromkeys(span.file.entry.location.path for span in spans))
    frame = PlainScan(paths, [field.name for field in stored]).read(spans[0].start, rows)
    if frame is None or not keys:
        return frame
    values = pl.DataFrame(
        {field.name: [span.file.keys[field.name] for span in spans] for field in keys}
    )
    values = to_polars(conform(values.to_arrow(), pa.schema(keys), file.entry.location))
    owners = np.repeat(np.arange(len(spans), dtype=np.uint32), [span.rows for span in spans])
    return frame.hstack(values[owners]).select(pl.selectors.by_name(schema.names))
