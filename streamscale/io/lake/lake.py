"""A source made of files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import polars_schema, to_polars
from streamscale.base.columns import is_text, unnamed
from streamscale.base.storage import Location
from streamscale.errors import SourceError, counted, listing, warn
from streamscale.io.csv import CsvOptions, settle_types
from streamscale.io.filter import Where
from streamscale.io.lake.files import REMEDY, File, FilePiece, bundled, by_schema
from streamscale.io.lake.identity import Identity
from streamscale.io.lake.listing import Entry
from streamscale.io.lake.schemas import unify
from streamscale.io.lake.snapshot import FileFormat, Footer, Snapshot
from streamscale.io.parquet.chunks import widest_among
from streamscale.io.parquet.decode import wordy_among
from streamscale.io.source import (
    Hints,
    Piece,
    Source,
    TableVersion,
    TextUse,
    Workers,
    check_distinct,
)
from streamscale.runtime.tuning import streamed_rows


def warn_of_absent(files: Sequence[File], columns: Iterable[str]) -> None:
    """One warning for all the fitted columns that the same files lack."""
    groups = by_schema(file for file in files if file.rows)
    absent: dict[tuple[int, ...], list[str]] = {}
    for name in columns:
        if lacking := tuple(n for n, alike in enumerate(groups) if not _stores(alike[0], name)):
            absent.setdefault(lacking, []).append(name)
    for lacking, names in absent.items():
        count, first = sum(len(groups[n]) for n in lacking), groups[lacking[0]][0]
        warn(
            f"The fitted column {listing(names)} is absent from {counted(count, 'file')}, such as "
            f"{first.entry.location}, so it counts as missing there. If it was renamed, give it "
            "one name in all the files."
        )


def warn_of_twins(files: Sequence[File], columns: Iterable[str]) -> None:
    """Of names that differ only in case or outer spaces, and that take each other's place."""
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


def _stores(file: File, name: str) -> bool:
    return bool(file.footer.schema.get_field_index(name) >= 0)


def _having(files: Sequence[File], name: str, but_not: str) -> File | None:
    def has(file: File, name: str) -> bool:
        return _stores(file, name) or file.keys.get(name) is not None

    return next((file for file in files if has(file, name) and not has(file, but_not)), None)


_GUESSES = ("float", "text")


def mark_blanks(files: list[File], hints: Hints) -> list[File]:
    """The files, each told which of its columns have a type that should be ignored.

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
        for guess in _GUESSES:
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


_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_CODES = pa.dictionary(pa.int32(), pa.string())
# Stored bytes a row. The more that is done with each value, the larger a dictionary still pays.
_CODES_PAY_UNDER: dict[TextUse, int] = {"copied": 2, "counted": 3, "looked up": 6}


@dataclass(eq=False)
class Lake(Source):
    """`files` leaves out the partitions that a filter rules out; `names` lists every file."""

    root: Location
    places: Sequence[Location]
    files: list[File]
    names: frozenset[str]
    unified: pa.Schema
    table: TableVersion | None  # Set if a log, rather than the folder, lists the files.
    partition_keys: tuple[str, ...] = ()
    keys_in_folders_alone: frozenset[str] = frozenset()
    doubts: Mapping[str, str] = field(default_factory=dict)
    examples: Mapping[str, str] = field(default_factory=dict)
    texts: Sequence[str] = ()
    decimal_comma: bool | None = None

    def __post_init__(self) -> None:
        self.schema = polars_schema(self.unified)
        self.tables = () if self.table is None else (self.table,)
        self.rows = sum(file.rows for file in self.files)
        self._sizes = _greatest(file.footer.sizes for file in self.files)
        self._hidden = _greatest(file.footer.hidden for file in self.files)
        self._repeats = [file.footer.repeats for file in self.files if file.footer.repeats]
        self._repeated: dict[str, int] = {}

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
        root, formats, entries = snapshot.root, snapshot.formats, snapshot.files(where)
        workers.check_visible(entries[0].location if entries else root)
        # To inspect an Arrow file is to read it through: too much work to keep off a cluster.
        is_slow = any(entry.format == "ipc" for entry in entries)
        inspectors = workers if is_slow else workers.near(len(entries))
        inspected = inspectors.map(partial(_inspect, formats), entries)
        identities, footers = [pair[0] for pair in inspected], [pair[1] for pair in inspected]
        footers, remarks = settle_types(footers, hints, csv or CsvOptions(), workers)

        described = enumerate(zip(entries, identities, footers, strict=True))
        files = [
            File(n, entry, identity, footer, formats[entry.format], {})
            for n, (entry, identity, footer) in described
        ]
        files = mark_blanks(files, hints)

        schemas = [] if snapshot.schema is None else [(root, snapshot.schema)]
        schemas += [(first.entry.location, first.schema) for first, *_ in by_schema(files)]
        stored = unify(schemas)
        keys = _narrowed(snapshot.keys(entries, stored), footers)
        key_fields = keys.clear().to_arrow(compat_level=pl.CompatLevel.oldest()).schema
        unified = pa.schema([*stored, *(key for key in key_fields if key.name not in stored.names)])

        if keys.width:
            files = [replace(f, keys=own) for f, own in zip(files, keys.to_dicts(), strict=True)]
        warn_of_twins(files, unified.names)
        return cls(
            root=root,
            places=places,
            files=files,
            names=snapshot.names,
            unified=unified,
            table=snapshot.version,
            partition_keys=tuple(keys.columns),
            keys_in_folders_alone=frozenset(keys.columns) - set(stored.names),
            doubts=remarks.doubts,
            examples=remarks.examples,
            texts=remarks.texts,
            decimal_comma=remarks.decimal_comma,
        )

    @property
    def table_id(self) -> str | None:
        return None if self.table is None else self.table.id

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.unified

    def only(self, files: Sequence[File]) -> Self:
        return replace(self, files=[replace(file, number=n) for n, file in enumerate(files)])

    def fixed_keys(self, files: Sequence[File]) -> pl.DataFrame:
        """A row of partition keys for each file. A key that may vary within a file is left out."""
        keys = {
            name: pl.Series([file.keys[name] for file in files]).cast(self.schema[name])
            for name in self.partition_keys
            if not any(file.may_vary_in(name) for file in files)
        }
        return pl.DataFrame(keys or {"": [None] * len(files)})

    def warn_of_absent(self, columns: Collection[str]) -> None:
        warn_of_absent(self.files, [name for name in columns if name not in self.partition_keys])

    def cells(self, column: str) -> int:
        return self.stored_cells(column) + self.hidden_cells(column)

    def stored_cells(self, column: str) -> int:
        return self._sizes.get(column, 0) // 8 or super().cells(column)

    def hidden_cells(self, column: str) -> int:
        """Those that exist only in memory, as when a few long values are repeated."""
        return (self._hidden.get(column, 0) + self._repeated_bytes(column)) // 8

    def _repeated_bytes(self, column: str) -> int:
        if column not in self._repeated:
            self._repeated[column] = widest_among(self._repeats, column)
        return self._repeated[column]

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> Self:
        """Leave as dictionary codes those of the columns that are stored as small ones.

        Spelling out text that is only to be encoded again is a sixth of the cost of a write.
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

    def whole_code_bytes(self, columns: Sequence[str], group_rows: int) -> int:
        """Of the codes and dictionaries that are held for the length of a row group."""
        coded = [name for name in columns if self.unified.field(name).type == _CODES]
        wordy = wordy_among(coded, self._sizes, group_rows, len(columns))
        return group_rows * sum(4 + self._sizes[name] for name in wordy)

    def rows_read_together(self, wanted: int) -> int | None:
        if not self.files or any(file.entry.format != "parquet" for file in self.files):
            return None
        largest_group = max(max(file.footer.groups, default=0) for file in self.files)
        return max(min(wanted, (self.rows or 0) // len(self.files)), largest_group, 1)

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        spans = (span for file in self.files if file.rows for span in file.spans(rows))
        return (FilePiece(some, self.unified) for some in bundled(spans, rows))


def _narrowed(keys: pl.DataFrame, footers: Iterable[Footer]) -> pl.DataFrame:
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
