"""A source that wraps another, and gives the fields of some structs as columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import empty_table
from streamscale.base.fields import Fields, Leaf, of_frame, of_table
from streamscale.base.shapes import Dimensions
from streamscale.io.lake.files import File, Span
from streamscale.io.source import FilePiece, Piece, Source, TextUse, cells_of


def unnested(source: Source, fields: Fields) -> Source:
    leaves = fields.leaves(source.schema)
    return source if leaves is None else Unnested(source, leaves)


class Unnested(Source):
    """The rows of `inner`, in the columns `leaves`. A struct is read whole for any field."""

    def __init__(self, inner: Source, leaves: Mapping[str, Leaf]) -> None:
        self._inner, self._leaves = inner, leaves
        self.schema = pl.Schema({name: leaf.dtype for name, leaf in leaves.items()})
        self.rows, self.one_shot, self.is_graph = inner.rows, inner.one_shot, inner.is_graph
        self.places, self.root, self.table = inner.places, inner.root, inner.table
        self.files, self.file_names, self.csv = inner.files, inner.file_names, inner.csv
        self.partition_keys = inner.partition_keys
        self.keys_in_folders_alone = inner.keys_in_folders_alone
        self._cells: dict[str, int] = {}  # Of each struct, going by the types of its fields.
        for (struct, *_), dtype in (leaf for leaf in leaves.values() if len(leaf.path) > 1):
            self._cells[struct] = self._cells.get(struct, 0) + cells_of(dtype)

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return of_table(empty_table(self._inner.arrow_schema), self._leaves).schema

    @property
    def is_sequential(self) -> bool:
        return self._inner.is_sequential

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        return (_Piece(x, self._leaves) for x in self._inner.pieces(self._stored(columns), rows))

    def piece_of(self, spans: Sequence[Span]) -> FilePiece:
        return cast(FilePiece, _Piece(self._inner.piece_of(spans), self._leaves))

    def only(self, files: Sequence[File]) -> Source:
        return Unnested(self._inner.only(files), self._leaves)

    def head(self, columns: Sequence[str]) -> Iterator[pl.Series]:
        frame = pl.DataFrame({x.name: x for x in self._inner.head(self._stored(columns))})
        shown = {x: self._leaves[x] for x in columns if self._leaves[x].path[0] in frame.columns}
        yield from of_frame(frame, shown)

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> Source:
        return Unnested(self._inner.keeping_codes(self._stored(columns), use), self._leaves)

    def warn_of_absent(self, columns: Iterable[str]) -> None:
        self._inner.warn_of_absent(self._stored(columns))

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        if column in self._inner.schema:
            return self._inner.declared_levels(column)
        dtype = self.schema[column]
        return iter([("the data", dtype.categories)] if isinstance(dtype, pl.Enum) else [])

    def dimensions(self, column: str) -> Dimensions | None:
        return self._inner.dimensions(column) if column in self._inner.schema else None

    def hidden_zone(self, column: str) -> str | None:
        is_stored = column in self._inner.schema
        return self._inner.hidden_zone(column) if is_stored else super().hidden_zone(column)

    def stored_cells(self, columns: Collection[str]) -> int:
        cells = self._inner.stored_cells
        return sum(max(cells([name]), self._cells.get(name, 0)) for name in self._stored(columns))

    def hidden_cells(self, columns: Collection[str]) -> int:
        return self._inner.hidden_cells(self._stored(columns))

    def unmeasured_bytes(self, columns: Collection[str]) -> int:
        return self._inner.unmeasured_bytes(self._stored(columns))

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        stored = self._inner.reading_bytes(self._stored(columns), rows, piece_rows)
        return max(stored, super().reading_bytes(columns, rows, piece_rows))

    def _stored(self, columns: Iterable[str]) -> list[str]:
        return _stored(self._leaves, (name for name in columns if name in self._leaves))


@dataclass(frozen=True, eq=False)
class _Piece:
    piece: Piece
    leaves: Mapping[str, Leaf]

    @property
    def rows(self) -> int | None:
        return self.piece.rows

    @property
    def spans(self) -> Sequence[Span]:
        return self.piece.spans

    def cut(self, rows: int) -> Iterator["_Piece"]:
        return (replace(self, piece=piece) for piece in cast(FilePiece, self.piece).cut(rows))

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        wanted = {name: self.leaves[name] for name in columns}
        return (of_frame(x, wanted) for x in self.piece.frames(_stored(wanted, columns), rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        wanted = {name: self.leaves[name] for name in columns}
        return (of_table(x, wanted) for x in self.piece.tables(_stored(wanted, columns), rows))


def _stored(leaves: Mapping[str, Leaf], columns: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(leaves[name].path[0] for name in columns))
