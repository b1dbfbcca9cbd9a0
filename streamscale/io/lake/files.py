"""Reading stretches of a lake's files, in the lake's schema and with its partition keys."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrow import to_polars
from streamscale.base.columns import unnamed
from streamscale.errors import DataError, SourceError, StreamscaleError
from streamscale.io.lake.identity import Identity
from streamscale.io.lake.listing import Entry
from streamscale.io.lake.schemas import conform
from streamscale.io.lake.snapshot import FileFormat, Footer
from streamscale.io.parquet import decode
from streamscale.io.parquet.decode import PlainScan
from streamscale.io.parquet.read import Parquet
from streamscale.io.source import recut
from streamscale.runtime.tuning import TUNING, buffers, dividing, even_size

REMEDY = "Replace the file, or move it out of the source."


@dataclass(frozen=True, eq=False)
class File:
    """`number` is the file's place in the lake, and `keys` its partition values.

    `identity` was taken just before the footer was read. The columns in `blank` hold no value
    here, and are read as if they had no type either.
    """

    number: int
    entry: Entry
    identity: Identity
    footer: Footer
    format: FileFormat
    keys: dict[str, object]
    blank: frozenset[str] = frozenset()

    @property
    def schema(self) -> pa.Schema:
        stored = self.footer.schema
        return pa.schema(pa.field(f.name, pa.null()) if f.name in self.blank else f for f in stored)

    @property
    def rows(self) -> int:
        return sum(self.footer.groups)

    @property
    def signature(self) -> object:
        """Files with equal signatures give equal rows."""
        footer, identity = self.footer, (self.identity.size, self.identity.revision)
        return self.entry.location.url, identity, footer.fingerprint, footer.reading, self.keys

    @property
    def is_fingerprinted_whole(self) -> bool:
        """Whether it is so small that no change can escape its footer's fingerprint."""
        return self.identity.size <= TUNING.fingerprint_bytes

    def may_vary_in(self, key: str) -> bool:
        """Where its folder gives a partition key no value, a file may store any number of them."""
        return self.keys[key] is None and key in self.footer.schema.names

    def check_unchanged(self) -> None:
        place = self.entry.location
        with place.reporting(SourceError, "read"):
            now = Identity.now(place)
            is_same = now[:2] == self.identity[:2] or (
                now.differs_only_in_status(self.identity)
                and _fingerprint(self, now) == self.footer.fingerprint
            )
        if not is_same:
            raise SourceError(
                f"{place} changed while the job was running. Run it again once nothing is writing "
                "to the source."
            )

    def spans(self, rows: int) -> Iterator["Span"]:
        whole = Span(self, range(len(self.footer.groups)), 0, self.rows)
        return iter([whole]) if whole.rows <= rows else whole.cut(rows)


@dataclass(frozen=True, eq=False)
class Span:
    file: File
    groups: range
    start: int
    rows: int

    def cut(self, rows: int) -> Iterator["Span"]:
        """Runs of whole row groups, each of at most `rows` rows unless one group has more."""
        first, start, held = self.groups.start, self.start, 0
        for group in self.groups:
            size = self.file.footer.groups[group]
            if held and held + size > rows:
                yield Span(self.file, range(first, group), start, held)
                first, start, held = group, start + held, 0
            held += size
        yield Span(self.file, range(first, self.groups.stop), start, held)

    def tables(self, schema: pa.Schema, rows: int) -> Iterator[pa.Table]:
        if not self.rows:
            return
        file, place, seen = self.file, self.file.entry.location, 0
        stored = set(file.footer.schema.names) - file.blank
        # If the file has none of the columns, any one of its own still gives the rows.
        own = [field for field in schema if field.name in stored]
        wanted = pa.schema(own or [file.footer.schema.field(0)])
        with _unchanged(file), place.reporting(SourceError, "read", REMEDY):
            for table in file.format.read(file.entry, file.footer, self.groups, wanted, rows):
                seen += len(table)
                values = table if own else table.select([])
                yield self._with_keys(conform(values, schema, place), stored)
                del table, values  # Or their row group stays alive while the next is decoded.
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

    def cut(self, rows: int) -> Iterator["FilePiece"]:
        spans = (part for span in self.spans for part in span.cut(rows))
        return (FilePiece(some, self.schema) for some in bundled(spans, rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        # A batch that straddles row groups keeps two decoded ones alive, and must be copied.
        file, groups = self.spans[0].file, self.spans[0].groups
        group = max(file.footer.groups[groups.start : groups.stop], default=0)
        schema, size = self._schema_of(columns), dividing(group, rows) or even_size(self.rows, rows)
        return recut(chain.from_iterable(span.tables(schema, size) for span in self.spans), size)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        size = even_size(self.rows, rows)
        return recut(self._decoded(self._schema_of(columns), size), size)

    def _schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in columns])

    def _decoded(self, schema: pa.Schema, rows: int) -> Iterator[pl.DataFrame]:
        likenesses = groupby(self.spans, _likeness)
        for spans in (some for _, alike in likenesses for some in bundled(alike, rows)):
            if _polars_can_decode(spans, schema) and (frame := _scanned(spans, schema)) is not None:
                yield frame
                del frame
                continue
            for span in spans:
                yield from map(to_polars, span.tables(schema, rows))


def bundled(spans: Iterable[Span], rows: int) -> Iterator[tuple[Span, ...]]:
    """Neighbours together, up to `rows` rows."""
    bundle: list[Span] = []
    held = 0
    for span in spans:
        if bundle and (held + span.rows > rows or len(bundle) == TUNING.files_a_piece):
            yield tuple(bundle)
            bundle, held = [], 0
        bundle.append(span)
        held += span.rows
    if bundle:
        yield tuple(bundle)


def by_schema(files: Iterable[File]) -> list[list[File]]:
    """Those that share the object of their schema, as most do, so that one can stand for all."""
    groups: dict[int, list[File]] = {}
    for file in files:
        groups.setdefault(id(file.footer.schema), []).append(file)
    return list(groups.values())


@lru_cache(maxsize=64)
def _fingerprint(file: File, identity: Identity) -> str:
    """`identity` is part of the cache's key, so a file is inspected once for each change."""
    return file.format.inspect(file.entry).fingerprint


@contextmanager
def _unchanged(file: File) -> Iterator[None]:
    """Around a read, whose rows and errors mean nothing if the footer was another file's."""
    file.check_unchanged()
    try:
        yield
    except StreamscaleError:
        file.check_unchanged()
        raise
    file.check_unchanged()


def _likeness(span: Span) -> object:
    return id(span.file.footer.schema), id(span.file.footer.details)


def _polars_can_decode(spans: Sequence[Span], schema: pa.Schema) -> bool:
    """Whether these like spans are local and short, and their columns need no conversion."""
    file, own = spans[0].file, spans[0].file.footer.schema
    if not isinstance(file.format, Parquet) or file.entry.location.remote is not None:
        return False
    stored = [field for field in schema if field.name not in file.keys]
    cells = sum(span.rows for span in spans) * sum(file.footer.cells(f.name) for f in stored)
    return (
        0 < cells <= buffers().whole_span_cells
        and all(f.name in file.footer.details and own.field(f.name).type == f.type for f in stored)
        and all(own.get_field_index(name) < 0 for name in schema.names if name in file.keys)
    )


def _scanned(spans: Sequence[Span], schema: pa.Schema) -> pl.DataFrame | None:
    """Consecutive spans in one scan, with their partition keys."""
    file, lengths = spans[0].file, [span.rows for span in spans]
    paths = list(dict.fromkeys(span.file.entry.location.path for span in spans))
    stored = [name for name in schema.names if name not in file.keys]
    keys = pa.schema([field for field in schema if field.name in file.keys])
    are_whole = all(span.rows == span.file.rows for span in spans)
    for span in spans:
        if span.rows >= TUNING.long_group_rows:
            decode.warm(span.file.entry.location.path, span.groups, stored)
    frame = PlainScan(paths, stored).read(spans[0].start, sum(lengths), are_all=are_whole)
    for span in spans:
        span.file.check_unchanged()
    if frame is None or not keys.names:
        return frame
    values = pl.DataFrame({name: [span.file.keys[name] for span in spans] for name in keys.names})
    values = to_polars(conform(values.to_arrow(), keys, file.entry.location))
    owners = np.repeat(np.arange(len(spans), dtype=np.uint32), lengths)
    return frame.hstack(values[owners]).select(pl.selectors.by_name(schema.names))
