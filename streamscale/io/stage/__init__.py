"""The stage is a source that wraps another, and adds each row's windows and lags as columns.

The first read makes a `sweep`, which leaves the features in a sidecar that is addressed by row.
Every job then reads pieces as it does from any source, in any order and on any thread.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from threading import Lock
from typing import Any, cast

import polars as pl
import pyarrow as pa
from xxhash import xxh3_128

from streamscale.base.arrow import to_polars
from streamscale.base.hashing import content_hash
from streamscale.base.shapes import Dimensions
from streamscale.errors import SourceError
from streamscale.graph import Graph
from streamscale.graph.past import Stage, split
from streamscale.io.lake.files import File, Span
from streamscale.io.reading import Reading
from streamscale.io.source import FilePiece, HeldPiece, Piece, Source, TextUse, as_arrow, cells_of
from streamscale.io.stage.features import Features, InOrder
from streamscale.io.stage.spill import Excerpt, Sidecar
from streamscale.io.stage.sweep import Sweep
from streamscale.past import Past
from streamscale.runtime.tuning import TUNING, even_size, streamed_rows


def staged(
    reading: Reading, graph: Graph, targets: Collection[str] = (), *, is_live: bool = False
) -> tuple[Reading, Graph]:
    """Return the reading with the graph's windows and lags as columns, and the rest of the graph.

    With `is_live`, a stream that can be read only once is passed on as it comes, and so must be in
    time order. Otherwise it first goes to disk.
    """
    if (stage := split(graph)) is None:
        return reading, graph
    source = reading.source
    features = Features(stage, source.schema, reading.start, targets)
    source.csv.check_beyond_doubt(features.unparsed)
    made = Staged(source, _Maker(reading, features, is_live and source.one_shot))
    return replace(reading, source=made), stage.after


def last_past(reading: Reading, stage: Stage, lateness: int = 0) -> Past:
    """Return the past at the end of a source, for rows up to `lateness` ticks before its latest."""
    source = reading.whole()
    features = Features(stage, source.schema, reading.start)
    source.csv.check_beyond_doubt(features.unparsed)
    sweep = Sweep(reading, source, features)
    return sweep.last_past(_counted(reading, source, features.reads, sweep.rows), lateness)


class Staged(Source):
    """The rows of `inner`, with hidden columns that `maker` fills."""

    carries_rows = True

    def __init__(self, inner: Source, maker: "_Maker") -> None:
        self._inner, self._maker, self._added = inner, maker, maker.schema
        self.schema = pl.Schema({**inner.schema, **self._added})
        self.rows, self.one_shot, self.csv = inner.rows, inner.one_shot, inner.csv
        self.places, self.root, self.table = inner.places, inner.root, inner.table
        self.files, self.file_names = inner.files, inner.file_names
        self.partition_keys, self.coordinates = inner.partition_keys, inner.coordinates
        self.keys_in_folders_alone = inner.keys_in_folders_alone

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return pa.schema([*self._inner.arrow_schema, *self._maker.arrow_schema])

    @property
    def is_sequential(self) -> bool:
        return self._inner.is_sequential

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        inner, maker, own = self._inner, self._maker, self._own(columns)
        if len(own) == len(columns) and inner.rows is not None:
            return inner.pieces(columns, rows)
        return maker.pieces(inner, own or maker.features.reads[:1], rows)

    def piece_of(self, spans: Sequence[Span]) -> FilePiece:
        return self._maker.beside(self._inner.piece_of(spans))

    def past_mark(self, spans: Sequence[Span]) -> str:
        added = self._maker.excerpt(spans)
        mark = xxh3_128(repr(self._added).encode())
        for start in range(0, len(added), TUNING.swept_rows):
            hashes = to_polars(added.slice(start, TUNING.swept_rows)).hash_rows()
            mark.update(hashes.to_numpy().tobytes())
        return f" {mark.hexdigest()}"

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> Source:
        return Staged(self._inner.keeping_codes(self._own(columns), use), self._maker)

    def warn_of_absent(self, columns: Iterable[str]) -> None:
        self._inner.warn_of_absent(
            dict.fromkeys([*self._own(columns), *self._maker.features.reads])
        )

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        return iter(()) if column in self._added else self._inner.declared_levels(column)

    def dimensions(self, column: str) -> Dimensions | None:
        return None if column in self._added else self._inner.dimensions(column)

    def hidden_zone(self, column: str) -> str | None:
        return None if column in self._added else self._inner.hidden_zone(column)

    def stored_cells(self, columns: Collection[str]) -> int:
        added = sum(cells_of(self._added[name]) for name in columns if name in self._added)
        return self._inner.stored_cells(self._own(columns)) + added

    def hidden_cells(self, columns: Collection[str]) -> int:
        return self._inner.hidden_cells(self._own(columns))

    def unmeasured_bytes(self, columns: Collection[str]) -> int:
        return self._inner.unmeasured_bytes(self._own(columns))

    def rows_read_together(self, wanted: int) -> int | None:
        return self._inner.rows_read_together(wanted)

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        own = self._own(columns) or self._maker.features.reads[:1]
        added = 8 * self.stored_cells(self._added) * min(rows, self.rows or rows)
        return self._inner.reading_bytes(own, rows, piece_rows) + added

    def _own(self, columns: Iterable[str]) -> list[str]:
        return [name for name in columns if name not in self._added]


@dataclass(frozen=True, eq=False)
class StagedPiece:
    """A piece, and its rows of the columns `names`. `filler` is read if no other column is."""

    piece: Piece
    added: Excerpt | pa.Table
    names: frozenset[str]
    filler: str

    @property
    def rows(self) -> int:
        return len(self.added)

    @property
    def spans(self) -> Sequence[Span]:
        return self.piece.spans

    def cut(self, rows: int) -> Iterator["StagedPiece"]:
        start = 0
        for piece in cast(FilePiece, self.piece).cut(rows):
            yield replace(self, piece=piece, added=self.added.slice(start, piece.rows))
            start += piece.rows

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        for frame, added in self._paired(self.piece.frames, columns, rows):
            yield (frame.hstack(to_polars(added)) if added.num_columns else frame)[list(columns)]
            del frame, added

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        for table, added in self._paired(self.piece.tables, columns, rows):
            schema = pa.schema([*table.schema, *added.schema])
            yield pa.table([*table.columns, *added.columns], schema=schema).select(columns)
            del table, added

    def _paired(
        self, read: Any, columns: Sequence[str], rows: int
    ) -> Iterator[tuple[Any, pa.Table]]:
        wanted, start = [name for name in columns if name in self.names], 0
        own = [name for name in columns if name not in self.names] or [self.filler]
        for batch in filter(len, read(own, rows)):
            added = self.added.slice(start, len(batch)).select(wanted) if wanted else pa.table({})
            start += len(batch)
            yield batch, added
            del batch, added


@dataclass(frozen=True, eq=False)
class _SpooledPiece:
    """Rows of a source that was copied to disk."""

    stored: Excerpt | pa.Table
    spans = ()

    @property
    def rows(self) -> int:
        return len(self.stored)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        return map(to_polars, self.tables(columns, rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        size = even_size(self.rows, rows)
        return (self.stored.slice(at, size).select(columns) for at in range(0, self.rows, size))


class _Maker:
    """Makes the features of a reading's rows when they are first asked for."""

    def __init__(self, reading: Reading, features: Features, is_live: bool) -> None:
        self.features, self._reading, self._is_live = features, reading, is_live
        self.schema = features.schema(reading.source.schema)
        self.arrow_schema = as_arrow(self.schema.to_frame()).schema
        self._lock = Lock()

    def pieces(self, source: Source, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        if source.has_files:
            return map(self.beside, source.pieces(columns, rows))
        if source.rows is not None and not source.one_shot:
            return self._numbered(source.pieces(columns, rows), self._sidecar())
        both = list(dict.fromkeys([*columns, *self.features.reads]))
        return (self._as_they_come if self._is_live else self._spooled)(source, both, rows)

    def beside(self, piece: Piece) -> StagedPiece:
        """Return a piece of files with its features."""
        return self._piece(piece, self.excerpt(piece.spans))

    def excerpt(self, spans: Sequence[Span]) -> Excerpt:
        starts = (self._starts[span.file.entry.location.url] + span.start for span in spans)
        ranges = [range(at, at + span.rows) for at, span in zip(starts, spans, strict=True)]
        return Excerpt(self._sidecar(), ranges)

    def _piece(self, piece: Piece, added: Excerpt | pa.Table) -> StagedPiece:
        return StagedPiece(piece, added, frozenset(self.schema), self.features.reads[0])

    def _numbered(self, pieces: Iterable[Piece], sidecar: Sidecar) -> Iterator[Piece]:
        start = 0
        for piece in pieces:
            rows = range(start, start := start + (piece.rows or 0))
            yield self._piece(piece, Excerpt(sidecar, [rows]))

    def _as_they_come(self, source: Source, columns: list[str], rows: int) -> Iterator[Piece]:
        in_order, reads = InOrder(self.features), self.features.reads
        for piece in source.pieces(columns, rows):
            made = pl.concat(map(in_order, piece.frames(reads, rows)))
            yield self._piece(piece, as_arrow(made))

    def _spooled(self, source: Source, columns: list[str], rows: int) -> Iterator[Piece]:
        """Copy the source to disk, since a second read might give its rows in another order."""
        page_rows = min(streamed_rows(source.row_cells(columns)), TUNING.sidecar_page_rows)
        spool = Sidecar(page_rows)
        for piece in _counted(self._reading, source, columns, rows):
            for table in piece.tables(columns, page_rows):
                spool.append(table)

        def cut(rows: int) -> Iterator[Piece]:
            ranges = (range(spool.end)[at : at + rows] for at in range(0, spool.end, rows))
            return (_SpooledPiece(Excerpt(spool, [some])) for some in ranges)

        sweep = Sweep(self._reading, source, self.features)
        sidecar = sweep.sidecar(cut(sweep.rows), range(spool.end), self.arrow_schema)
        yield from self._numbered(cut(rows), sidecar)

    @cached_property
    def _starts(self) -> dict[str, int]:
        """The number of each file's first row, among those of the whole source."""
        source, whole = self._reading.source, self._reading.whole()
        marks = set(map(_mark, whole.files))
        if source.table != whole.table or not marks.issuperset(map(_mark, source.files)):
            raise SourceError(
                "The source changed while the job was running. Run it again once nothing is "
                "writing to the source."
            )
        starts = accumulate((file.rows for file in whole.files), initial=0)
        return dict(zip((file.entry.location.url for file in whole.files), starts, strict=False))

    @cached_property
    def _wanted(self) -> range:
        """The rows from the first that will be read to the last."""
        if not (source := self._reading.source).has_files:
            return range(source.rows or 0)
        starts = [(self._starts[file.entry.location.url], file.rows) for file in source.files]
        return range(min(starts, default=(0, 0))[0], max(map(sum, starts), default=0))

    @cached_property
    def _recipes(self) -> set[object]:
        """A value for each column of features, which is the same only if they are."""
        before, nodes, _ = self.features.stage
        made = {column.name: column for column in before.outputs}
        return {
            content_hash((node, before.upstream(made[x.name] for x in node.reads).nodes))
            for node in nodes
        }

    def _sidecar(self) -> Sidecar:
        """Return the sidecar of a source whose rows have fixed numbers. Passes share one."""
        with self._lock:
            sweeps, wanted = self._reading.sweeps, self._wanted
            for recipes, rows, sidecar in sweeps:
                if recipes >= self._recipes and rows == wanted:
                    return cast(Sidecar, sidecar)
            sweeps.clear()
            sweep = Sweep(self._reading, whole := self._reading.whole(), self.features)
            pieces = whole.pieces(self.features.reads, sweep.rows)
            sidecar = sweep.sidecar(pieces, wanted, self.arrow_schema)
            sweeps.append((self._recipes, wanted, sidecar))
            return sidecar


def _mark(file: File) -> object:
    return file.entry.location.url, file.rows, file.identity


@dataclass(frozen=True)
class _Fetching:
    """The job that brings a dask frame's partitions to this process."""

    columns: Sequence[str]
    rows: int
    name = "fetch"
    fan_in = 2

    def run(self, task: Piece) -> list[pa.Table]:
        return list(task.tables(self.columns, self.rows))

    def merge(self, results: Sequence[list[pa.Table]]) -> list[pa.Table]:
        return [table for tables in results for table in tables]


def _counted(
    reading: Reading, source: Source, columns: Sequence[str], rows: int
) -> Iterator[Piece]:
    """Yield pieces that know their lengths, and that this process can read."""
    pieces = source.pieces(columns, rows)
    if not source.is_graph:
        return pieces
    tasks = ((piece, 0) for piece in pieces)
    found = reading.executor.each(_Fetching(columns, rows), tasks, is_graph=True)
    return (HeldPiece(table) for tables in found for table in tables)
