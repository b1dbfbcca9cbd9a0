"""The source that is made of files, whether a folder or a table's log lists them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import empty_table, polars_schema, to_polars
from streamscale.base.columns import is_text, unnamed
from streamscale.base.dates import hidden_in_types
from streamscale.base.storage import Location
from streamscale.errors import SourceError, warn
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.inference import infer_types
from streamscale.io.filter import Where
from streamscale.io.lake.files import (
    REMEDY,
    Entry,
    File,
    FileFormat,
    Footer,
    Identity,
    Span,
    bundled,
    by_schema,
)
from streamscale.io.lake.snapshot import Snapshot
from streamscale.io.parquet.chunks import LONG_BYTES, widest_among
from streamscale.io.parquet.decode import choose_decoding, scan_spans
from streamscale.io.schemas import dictionaries_in, is_ordered, levels_in, unify
from streamscale.io.source import (
    CsvFacts,
    Hints,
    Piece,
    Source,
    TableVersion,
    TextUse,
    Workers,
    cells_of,
    check_distinct,
    recut,
    text_columns,
)
from streamscale.runtime.tuning import TUNING, dividing, even_size, streamed_rows

_GUESSED_KINDS = ("float", "text")  # Writers give one of these types to a column with no values.
_SHORT_VALUE_BYTES = 24  # What a number or a word can take in a row of a CSV file.


_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_TINY_ROWS = 1 << 10
_CODES = pa.dictionary(pa.int32(), pa.string())
# Codes pay under so many stored bytes a row. The more work a value takes, the higher the limit.
_CODES_PAY_UNDER: dict[TextUse, int] = {"copied": 2, "counted": 3, "looked up": 6}


@dataclass(eq=False)
class Lake(Source):
    """Files that are read as one table. `unified` is their common schema, with partition keys."""

    unified: pa.Schema
    places: Sequence[Location] = ()
    root: Location | None = None
    files: Sequence[File] = ()
    file_names: frozenset[str] = frozenset()
    table: TableVersion | None = None
    partition_keys: tuple[str, ...] = ()
    keys_in_folders_alone: frozenset[str] = frozenset()
    csv: CsvFacts = field(default_factory=CsvFacts)

    def __post_init__(self) -> None:
        self.schema = polars_schema(self.unified)
        self.rows = sum(file.rows for file in self.files)
        self._sizes = _greatest(file.footer.sizes for file in self.files)
        self._hidden = _greatest(file.footer.hidden for file in self.files)
        self._repeats = [file.footer.repeats for file in self.files if file.footer.repeats]
        self._repeated: dict[str, int] = {}
        self._row_excess = max(
            (f.footer.row_bytes - _SHORT_VALUE_BYTES * len(f.footer.schema) for f in self.files),
            default=0,
        )

    @classmethod
    def open(
        cls,
        snapshot: Snapshot,
        places: Sequence[Location],
        *,
        where: Where | None,
        hints: Hints,
        csv: CsvOptions | None,
        workers: Workers,
    ) -> Self:
        """Inspect the snapshot's files that the filter does not rule out, and unify their types."""
        root, formats, entries = snapshot.root, snapshot.formats, snapshot.files(where)
        workers.check_visible(entries[0].location if entries else root)
        # These must be read through to be inspected, which is worth sending to a cluster.
        is_slow = any(entry.format in ("ipc", "jsonl") for entry in entries)
        inspectors = workers if is_slow else workers.near(len(entries))
        inspected = inspectors.map(partial(_inspect, formats), entries)
        identities, footers = [pair[0] for pair in inspected], [pair[1] for pair in inspected]
        facts = CsvFacts()
        if any(entry.format == "csv" for entry in entries):
            footers, facts = infer_types(footers, hints, csv or CsvOptions(), workers)

        described = enumerate(zip(entries, identities, footers, strict=True))
        files = [
            File(n, entry, identity, footer, formats[entry.format], {})
            for n, (entry, identity, footer) in described
        ]
        files = _mark_blanks(cls.checked(files), hints)

        schemas = [] if snapshot.schema is None else [(root, snapshot.schema)]
        schemas += [(first.entry.location, first.schema) for first, *_ in by_schema(files)]
        stored = unify(schemas)
        keys = _narrowed(snapshot.keys(entries, stored), footers)
        key_fields = keys.clear().to_arrow(compat_level=pl.CompatLevel.oldest()).schema
        unified = pa.schema([*stored, *(key for key in key_fields if key.name not in stored.names)])

        for file, own in zip(files, keys.iter_rows(named=True), strict=bool(keys.width)):
            file.keys.update(own)
        _warn_of_similar_names(files, unified.names)
        return cls(
            root=root,
            places=places,
            files=files,
            file_names=snapshot.names,
            unified=unified,
            table=snapshot.version,
            partition_keys=tuple(keys.columns),
            keys_in_folders_alone=frozenset(keys.columns) - set(stored.names),
            csv=facts,
        )

    @classmethod
    def checked(cls, files: list[File]) -> list[File]:
        """Return the inspected files. A kind of lake may refuse some, or put its own in place."""
        return files

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.unified

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        spans = (span for file in self.files if file.rows for span in file.spans(rows))
        return map(self.piece_of, bundled(spans, rows))

    def only(self, files: Sequence[File]) -> Self:
        return replace(self, files=[replace(file, number=n) for n, file in enumerate(files)])

    def piece_of(self, spans: Sequence[Span]) -> "LakePiece":
        return LakePiece(tuple(spans), self.unified)

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        for file in self.files:
            with (place := file.entry.location).reporting(SourceError, "read", REMEDY):
                yield from ((place, levels) for levels in _levels_in_file(file, column))

    def hidden_zone(self, column: str) -> str | None:
        # A table's log gives its types, whatever its files say.
        if self.table is not None or not isinstance(self.schema.get(column), pl.Datetime):
            return super().hidden_zone(column)
        schemas = [first.schema for first, *_ in by_schema(self.files)]
        return hidden_in_types(x.field(column).type for x in schemas if column in x.names)

    def stored_cells(self, columns: Collection[str]) -> int:
        return sum(self._sizes.get(x, 0) // 8 or cells_of(self.schema[x]) for x in columns)

    def hidden_cells(self, columns: Collection[str]) -> int:
        cells = sum((self._hidden.get(x, 0) + self._repeated_bytes(x)) // 8 for x in columns)
        # CSV and Arrow files give only the size of whole rows, so any of their texts may be long.
        if self._row_excess >= LONG_BYTES and text_columns(self.schema, columns):
            cells += self._row_excess // 8
        return cells

    def unmeasured_bytes(self, columns: Collection[str]) -> int:
        """Repeated values under `LONG_BYTES` are not measured in Parquet files."""
        texts = sum(self.schema[name] in (pl.String, pl.Binary) for name in columns)
        return LONG_BYTES * texts if self.rows_read_together(1) else 0

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        if (group := self.rows_read_together(1)) is None:
            block = min(sum(file.entry.size for file in self.files), TUNING.csv_block_bytes)
            return super().reading_bytes(columns, rows, piece_rows) + 8 * block
        rows, piece_rows = (min(length, self.rows or length) for length in (rows, piece_rows))
        coded = [name for name in columns if self.unified.field(name).type == _CODES]
        return choose_decoding(
            cells=self.row_cells(columns),
            columns=len(columns),
            coded={name: self._sizes.get(name, 0) for name in coded},
            group_rows=group,
            batch_rows=rows,
            is_local=self.files[0].entry.location.remote is None,
            scan_rows=piece_rows,
        ).memory

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> Self:
        """Leave as dictionary codes those of the columns that have small dictionaries.

        This saves 19% of the processor time of a write, and 45% of that of counting categories.
        """
        small = {name for name in columns if self._sizes.get(name, 8) < _CODES_PAY_UNDER[use]}
        if use != "copied":  # The types of copied columns help to decide the names of files.
            small |= set(filter(self._repeated_bytes, columns))
        small -= set(self.partition_keys)
        fields = [
            field.with_type(_CODES) if field.name in small and field.type in _TEXT else field
            for field in self.unified
        ]
        return self if fields == list(self.unified) else replace(self, unified=pa.schema(fields))

    def rows_read_together(self, wanted: int) -> int | None:
        if not self.files or any(file.entry.format != "parquet" for file in self.files):
            return None
        largest_group = max(max(file.footer.groups, default=0) for file in self.files)
        return max(min(wanted, (self.rows or 0) // len(self.files)), largest_group, 1)

    def _repeated_bytes(self, column: str) -> int:
        if column not in self._repeated:
            self._repeated[column] = widest_among(self._repeats, column)
        return self._repeated[column]


@dataclass(frozen=True, eq=False)
class LakePiece:
    """A piece of a lake: some row groups of a large file, or several small files."""

    spans: tuple[Span, ...]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def cut(self, rows: int) -> Iterator["LakePiece"]:
        spans = (short for span in self.spans for short in span.cut(rows))
        return (LakePiece(some, self.schema) for some in bundled(spans, rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        # A batch that spans two row groups keeps both alive, and must be copied.
        file, groups = self.spans[0].file, self.spans[0].groups
        group = max(file.footer.groups[groups.start : groups.stop], default=0)
        schema, size = self.schema_of(columns), dividing(group, rows) or even_size(self.rows, rows)
        return recut(chain.from_iterable(span.tables(schema, size) for span in self.spans), size)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        size = even_size(self.rows, rows)
        return recut(self._decoded(self.schema_of(columns), size), size)

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in columns])

    def _decoded(self, schema: pa.Schema, rows: int) -> Iterator[pl.DataFrame]:
        """Decode like files together with Polars where it can, and otherwise one by one."""
        runs = groupby(self.spans, lambda x: (id(x.file.footer.schema), id(x.file.footer.plain)))
        for spans in (some for _, alike in runs for some in bundled(alike, rows)):
            if (frame := scan_spans(spans, schema)) is not None:
                # Each file is a chunk, and every later call would go through them all.
                frame = frame.rechunk() if len(frame) < _TINY_ROWS * len(spans) else frame
                yield frame
                del frame
                continue
            for span in spans:
                yield from map(to_polars, span.tables(schema, rows))


def _warn_of_similar_names(files: Sequence[File], columns: Iterable[str]) -> None:
    """Warn of names that differ only in case or outer spaces, and that replace each other."""
    spellings: dict[str, list[str]] = {}
    for name in columns:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    for first, *others in spellings.values():
        for other in others:
            one, two = _having(files, first, but_not=other), _having(files, other, but_not=first)
            if one and two:
                warn(
                    f"{one.entry.location} has a column {first!r} where {two.entry.location} has "
                    f"{other!r}. They are read as two columns, each missing where the other is "
                    "not. If they are one, give it one name."
                )


def _having(files: Sequence[File], name: str, but_not: str) -> File | None:
    def has(file: File, name: str) -> bool:
        return file.stores(name) or file.keys.get(name) is not None

    return next((file for file in files if has(file, name) and not has(file, but_not)), None)


def _mark_blanks(files: list[File], hints: Hints) -> list[File]:
    """Return the files, each told which of its columns are blank and so have no real type.

    Values are read only where types disagree, and only until one is found.
    """
    holders: dict[str, dict[str, list[list[File]]]] = {}
    # The types of CSV files already come from the values of all of them.
    for alike in by_schema(file for file in files if file.entry.format != "csv"):
        for name, dtype in polars_schema(alike[0].footer.schema).items():
            if dtype != pl.Null:
                holders.setdefault(name, {}).setdefault(_kind(dtype), []).append(alike)

    marked = list(files)
    for name, kinds in holders.items():
        expected = {_kind(hints[name])} if name in hints else set()
        if len(kinds.keys() | expected) == 1:
            continue
        for guess in _GUESSED_KINDS:
            typed = [file for alike in kinds.get(guess, ()) for file in alike]
            if all(_is_blank(file, name) for file in typed):
                for number in (file.number for file in typed):
                    marked[number] = replace(marked[number], blank=marked[number].blank | {name})
    return marked


def _kind(dtype: pl.DataType) -> str:
    return "float" if dtype.is_float() else "text" if is_text(dtype) else "other"


def _is_blank(file: File, name: str) -> bool:
    [span] = file.spans(max(file.rows, 1))
    schema = pa.schema([file.footer.schema.field(name)])
    for table in span.tables(schema, streamed_rows(file.footer.cells(name))):
        values = unnamed(to_polars(table).to_series()).drop_nulls()
        if len(values.drop_nans() if values.dtype.is_float() else values):
            return False
    return True


def _narrowed(keys: pl.DataFrame, footers: Iterable[Footer]) -> pl.DataFrame:
    """Give Int32 to the partition keys that a file's writer had in that type."""
    names = {name for footer in footers for name in footer.narrow_keys}
    wide = [key for key in keys if key.name in names and key.dtype == pl.Int64]
    fitting = [key for key in wide if key.is_between(-(2**31), 2**31 - 1).all()]
    return keys.cast({key.name: pl.Int32 for key in fitting})


def _greatest(sizes: Iterable[Mapping[str, int]]) -> dict[str, int]:
    greatest: dict[str, int] = {}
    for name, size in (pair for mapping in sizes for pair in mapping.items()):
        greatest[name] = max(size, greatest.get(name, 0))
    return greatest


def _inspect(
    formats: Mapping[str, FileFormat], entries: list[Entry]
) -> list[tuple[Identity, Footer]]:
    identities, footers = [], []
    for entry in entries:
        with entry.location.reporting(SourceError, "read", REMEDY):
            identities.append(Identity.of(entry.location))
            footers.append(formats[entry.format].inspect(entry))
        if len(footers) == 1 or footers[-1].schema is not footers[-2].schema:
            check_distinct(footers[-1].schema.names, entry.location)
    return list(zip(identities, footers, strict=True))


def _levels_in_file(file: File, column: str) -> Iterator[pl.Series]:
    """Yield a file's levels. Polars puts them in the footer, and pandas in each row group."""
    if column not in file.footer.schema.names:
        return
    wanted = pa.schema([file.footer.schema.field(column)])
    if in_footer := list(levels_in(empty_table(wanted))):
        yield from in_footer
    elif is_ordered(wanted.field(0).type):
        for group in (group for group, rows in enumerate(file.footer.groups) if rows):
            tables = file.format.read(file.entry, file.footer, range(group, group + 1), wanted, 1)
            # A group that was written without a dictionary makes one up, of the one row read.
            yield from (levels for levels in dictionaries_in(next(tables)) if len(levels) > 1)
