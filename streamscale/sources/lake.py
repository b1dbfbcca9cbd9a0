"""A source made of files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.errors import SourceError
from streamscale.interop import polars_schema
from streamscale.sources import delta, hive, listing
from streamscale.sources.base import Hints, Piece, Source, Workers, check_distinct
from streamscale.sources.csv import Csv, CsvOptions, settle_types
from streamscale.sources.files import REMEDY, File, FilePiece, Span
from streamscale.sources.footer import Footer, Format
from streamscale.sources.ipc import Ipc
from streamscale.sources.listing import Entry
from streamscale.sources.parquet import Parquet
from streamscale.sources.schemas import unify
from streamscale.sources.where import Where
from streamscale.storage import Location, StorageOptions

_MOST_FILES_A_PIECE = 256


@dataclass(eq=False)
class Lake(Source):
    """`files` leaves out the partitions that a filter rules out; `names` lists every file."""

    root: Location
    places: Sequence[Location]
    files: list[File]
    names: frozenset[str]
    unified: pa.Schema
    is_table: bool  # Whether a log, rather than the folder, lists the files.

    def __post_init__(self) -> None:
        self.schema = polars_schema(self.unified)
        self.rows = sum(file.rows for file in self.files)
        self._cells: dict[str, int] = {}
        for file in self.files:
            self._cells |= {
                n: size for n, size in file.footer.cells.items() if size > self._cells.get(n, 0)
            }

    @classmethod
    def open(
        cls,
        places: Sequence[Location],
        *,
        where: Where | None,
        hints: Hints,
        csv: CsvOptions | None,
        options: StorageOptions,
        workers: Workers | None,
    ) -> Self:
        formats: dict[str, Format] = {
            "parquet": Parquet(),
            "ipc": Ipc(),
            "delta": delta.Delta(),
            "csv": Csv(csv or CsvOptions()),
        }
        declared: list[tuple[object, pa.Schema]] = []
        if len(places) == 1 and delta.is_table(places[0]):
            root = places[0]
            entries, keys, schema = delta.live_files(root, options)
            declared.append((root, schema))
        else:
            root, entries = listing.find(places, as_csv=csv is not None)
            keys = hive.typed([hive.parse(entry.name) for entry in entries], hints)

        names = frozenset(entry.name for entry in entries)
        if where is not None and len(keys):
            # With no match, one file still gives the schema; the filter then drops its rows.
            kept = where.may_match(keys).arg_true().to_list() or [0]
            entries, keys = [entries[number] for number in kept], keys[kept]
        if workers is None:
            footers = _inspect(formats, entries)
        else:
            workers.check_visible(entries[0].location if entries else root)
            footers = workers.map(partial(_inspect, formats), entries)
        footers, doubts, examples = settle_types(entries, footers, hints, csv or CsvOptions())

        distinct: dict[int, tuple[object, pa.Schema]] = {}
        for entry, footer in zip(entries, footers, strict=True):
            distinct.setdefault(id(footer.schema), (entry.location, footer.schema))
        unified = unify([*declared, *distinct.values()])
        key_fields = keys.clear().to_arrow(compat_level=pl.CompatLevel.oldest()).schema
        unified = pa.schema([*unified, *(f for f in key_fields if f.name not in unified.names)])
        values = keys.iter_rows(named=True) if keys.width else ({} for _ in entries)
        files = [
            File(number, entry, footer, formats[entry.format], found)
            for number, (entry, footer, found) in enumerate(
                zip(entries, footers, values, strict=True)
            )
        ]
        lake = cls(root, places, files, names, unified, is_table=bool(declared))
        lake.partition_keys, lake.doubts, lake.examples = tuple(keys.columns), doubts, examples
        return lake

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.unified

    def only(self, files: Sequence[File]) -> Self:
        renumbered = [replace(file, number=number) for number, file in enumerate(files)]
        lake = replace(self, files=renumbered)
        lake.partition_keys, lake.doubts, lake.examples = (
            self.partition_keys,
            self.doubts,
            self.examples,
        )
        return lake

    def cells(self, column: str) -> int:
        return self._cells.get(column) or min(super().cells(column), 64)

    def rows_read_together(self, wanted: int) -> int | None:
        if not self.files or any(file.entry.format != "parquet" for file in self.files):
            return None
        largest_group = max(max(file.footer.groups, default=0) for file in self.files)
        return max(min(wanted, (self.rows or 0) // len(self.files)), largest_group, 1)

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        bundle: list[Span] = []
        held = 0
        for span in (span for file in self.files if file.rows for span in file.spans(rows)):
            if bundle and (held + span.rows > rows or len(bundle) == _MOST_FILES_A_PIECE):
                yield FilePiece(tuple(bundle), self.unified)
                bundle, held = [], 0
            bundle.append(span)
            held += span.rows
        if bundle:
            yield FilePiece(tuple(bundle), self.unified)


def _inspect(formats: dict[str, Format], entries: list[Entry]) -> list[Footer]:
    footers = []
    for entry in entries:
        with entry.location.reporting(SourceError, "read", REMEDY):
            footers.append(formats[entry.format].inspect(entry))
        if len(footers) == 1 or footers[-1].schema is not footers[-2].schema:
            check_distinct(footers[-1].schema.names, entry.location)
    return footers
