"""A graph's outputs as packed rows, and as one matrix, dense or sparse."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from math import prod
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.eager.values import Numbers, as_numbers, from_arrow, is_plain_number
from streamscale.backends.row.values import to_vector
from streamscale.base.arrays import Array, offsets_of, ranges
from streamscale.base.arrow import taken, to_polars
from streamscale.base.columns import is_sequence
from streamscale.base.loops import deal_rows, stack_columns, take_rows
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import as_matrix
from streamscale.errors import DataError, listing, needing_extra
from streamscale.graph import Column, Indicators, Node


@dataclass(frozen=True)
class Rows:
    """Packed rows, which are cheap to hold and to shuffle.

    `numbers` has a matrix's plain columns, row by row, so that a shuffle moves a row in one copy.
    `table` has the rest: the codes of indicators, the label, and any column of a frame.
    """

    numbers: Array
    table: pa.Table

    @staticmethod
    def joined(batches: Sequence["Rows"]) -> "Rows":
        """Join one or more `Rows` end to end, in memory that `take` can index directly."""
        table = pa.concat_tables([rows.table for rows in batches]).combine_chunks()
        return Rows(np.concatenate([rows.numbers for rows in batches]), table)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Rows":
        """Return a view of these rows."""
        return Rows(self.numbers[rows], self.table[rows])

    def take(self, places: Array) -> "Rows":
        """Return a copy of these rows."""
        table = taken(self.table, places) if self.table.num_columns else self.table
        return Rows(take_rows(self.numbers, places), table)

    def by_pile(self, piles: Array) -> "Rows":
        """Return a copy that is sorted stably by `piles`, which has a byte for each row."""
        return self.take(piles.argsort(kind="stable"))


class Matrix:
    """The layout of a matrix of these `columns`.

    Each of `blocks` is a node that makes a block of indicators, which arrives as a column of codes.
    An array is spread over a column for each element. So are lists, once a layout is `settled`.
    """

    def __init__(
        self, columns: Sequence[Column], blocks: Sequence[Node], dtype: pl.DataType
    ) -> None:
        self._arguments = columns, blocks, dtype
        self._lists = [x.name for x in columns if isinstance(x.dtype, pl.List)]
        self._lengths = {x.name: prod(shape_of(x.dtype)) for x in columns if is_sequence(x.dtype)}
        names = [column.name for column in columns]
        *firsts, self.width = accumulate((self._lengths.get(x, 1) for x in names), initial=0)
        self.dtype = np.dtype("f4" if dtype == pl.Float32 else "f8")
        self.shape = (len(columns) == 1 and shape_of(columns[0].dtype)) or (self.width,)
        places = dict(zip(names, firsts, strict=True))
        self._blocks = {node.inputs[0].name: _places_by_code(node, places) for node in blocks}
        indicators = {column.name for node in blocks for column in node.outputs}
        self.plain = [name for name in names if name not in indicators]
        sizes = np.array([self._lengths.get(name, 1) for name in self.plain], int)
        self._places = ranges(np.array([places[x] for x in self.plain], int), sizes).astype("i4")
        starts = np.flatnonzero(np.diff(self._places, prepend=-2) > 1).tolist()
        self._runs = list(pairwise([*starts, len(self._places)]))  # Plain columns that adjoin.

    def settled(self, length_in: Callable[[str], int]) -> "Matrix":
        """Return the layout in which each column of lists has the length that is found in it."""
        if not self._lists:
            return self
        lengths = {name: length_in(name) for name in self._lists}
        if empty := [name for name, length in lengths.items() if not length]:
            raise DataError(
                f"These rows have no list in {listing(empty)}, so the width of a matrix is not "
                "known. Cast the column to a Polars Array before the fit."
            )
        columns, blocks, dtype = self._arguments
        types = {name: pl.Array(dtype, length) for name, length in lengths.items()}
        return Matrix([Column(x.name, types.get(x.name, x.dtype)) for x in columns], blocks, dtype)

    @np.errstate(over="ignore")
    def pack(self, table: pa.Table, also: Sequence[str] = (), piles: Array | None = None) -> Rows:
        """Pack a table, keeping the columns `also` beside the codes. `piles` is as in `by_pile`."""
        rest = table.select([*self._blocks, *also])
        if self._lengths:
            parts = [self._part(table, name) for name in self.plain]
            # One copy is made either way, so that a batch never shares the caller's memory.
            if piles is None or len(parts) > 1:
                parts = [np.concatenate(parts, axis=1, dtype=self.dtype)]
            rows = Rows(parts[0].astype(self.dtype, copy=False), rest)
            return rows if piles is None else rows.by_pile(piles)
        columns = [_floats(_numbers_in(table, name)) for name in self.plain]
        if piles is None:
            return Rows(stack_columns(columns, len(table), self.dtype), rest)
        return Rows(deal_rows(columns, piles, self.dtype), _table_by_pile(rest, piles))

    def _part(self, table: pa.Table, name: str) -> Array:
        if name in self._lengths:
            return as_matrix(name, series_in(table, name), self._lengths[name])
        return _floats(_numbers_in(table, name))[:, None]

    def dense(self, rows: Rows) -> Array:
        """Return the matrix. With no indicators to expand, it is `rows.numbers` itself."""
        if not self._blocks:
            return rows.numbers
        matrix = np.zeros((len(rows), self.width), self.dtype)
        for start, stop in self._runs:
            place = self._places[start]
            matrix[:, place : place + stop - start] = rows.numbers[:, start:stop]
        for name in self._blocks:
            at, columns = self._ones(rows, name)
            matrix.ravel()[at * self.width + columns] = 1
        return matrix

    def of_records(self, records: Sequence[Mapping[str, Any]]) -> Array:
        """Return the matrix of transformed records. It uses no Polars, so works after a fork."""
        matrix = np.zeros((len(records), self.width), self.dtype)
        values = [[row[name] for name in self.plain] for row in records]
        if self._lengths:
            values = [[*chain(*map(self._elements, self.plain, row))] for row in values]
        numbers = np.array(values, self.dtype)
        matrix[:, self._places] = numbers.reshape(len(records), len(self._places))
        for name, places in self._blocks.items():
            lists = [x if isinstance(x := row[name], list) else [x] for row in records]
            rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
            found, columns = _columns_of(np.array(list(chain.from_iterable(lists)), float), places)
            matrix[rows[found], columns[found]] = 1
        return matrix

    def _elements(self, name: str, value: Any) -> list[Any]:
        return to_vector(name, value, self._lengths[name]) if name in self._lengths else [value]

    def sparse(self, rows: Rows) -> Any:
        """Return a CSR matrix, which stores NaN but not zero."""
        csr, shape = csr_matrix(), (len(rows), self.width)
        starts = np.arange(len(rows) + 1) * len(self._places)
        parts = [csr((rows.numbers.flatten(), np.tile(self._places, len(rows)), starts), shape)]
        parts[0].eliminate_zeros()
        for name in self._blocks:
            at, columns = self._ones(rows, name)
            starts = offsets_of(np.bincount(at, minlength=len(rows)))
            parts.append(csr((np.ones(len(at), self.dtype), columns, starts), shape))
        return _sum(parts)

    def _ones(self, rows: Rows, block: str) -> tuple[Array, Array]:
        """Return the row and the column of each 1 in a block, in order."""
        (codes, nulls, elements), places = _numbers_in(rows.table, block), self._blocks[block]
        is_one, columns = _columns_of(codes, places)
        (found,) = (is_one if nulls is None else is_one & ~nulls).nonzero()
        if elements is None:
            return found, columns[found]
        cells = np.unique(elements.rows()[found] * self.width + columns[found])  # Lists can repeat.
        return cells // self.width, cells % self.width


def _table_by_pile(table: pa.Table, piles: Array) -> pa.Table:
    return taken(table, piles.argsort(kind="stable")) if table.num_columns else table


def _columns_of(codes: Array, places: Array) -> tuple[Array, Array]:
    """Return whether each code has a column, and which. A user's step may give any number."""
    held = np.where((codes >= 0) & (codes < len(places)), codes, 0).astype(np.intp)
    columns = places.take(held)
    return (held == codes) & (columns >= 0), columns


def _sum(parts: Sequence[Any]) -> Any:
    """Add sparse matrices by halves, since each addition copies both sides."""
    half = len(parts) // 2
    return _sum(parts[:half]) + _sum(parts[half:]) if half else parts[0]


def _places_by_code(block: Node, places: dict[str, int]) -> Array:
    """Return the matrix column of each code, or -1 for a code that has none."""
    assert isinstance(block.operation, Indicators)
    by_code = np.full(len(block.operation.names), -1, np.int32)
    by_code[[code for code, _ in block.operation.named()]] = [places[x.name] for x in block.outputs]
    return by_code


def csr_matrix() -> Any:
    with needing_extra("sparse", "A sparse matrix"):
        import scipy.sparse
    return scipy.sparse.csr_matrix


def _numbers_in(table: pa.Table, name: str) -> Numbers:
    column = table[name]
    if is_plain_number(column.type) and column.num_chunks:
        return from_arrow(column.chunks)
    return as_numbers(series_in(table, name))


def series_in(table: pa.Table, name: str) -> pl.Series:
    return to_polars(table.select([name])).to_series()


def _floats(numbers: Numbers) -> Array:
    """Return the values, with NaN for null."""
    values, nulls, _ = numbers
    return values if nulls is None else np.where(nulls, np.nan, values)
