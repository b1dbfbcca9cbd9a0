"""A graph's outputs as one matrix, dense or sparse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.eager.values import Numbers, as_numbers, from_arrow, is_plain_number
from streamscale.core.budget import BUDGET
from streamscale.core.extras import needing_extra
from streamscale.core.interop import to_polars
from streamscale.core.segments import Array
from streamscale.feeding.rows import Rows
from streamscale.operations import Indicators, Node


class Matrix:
    """The columns `names`, of which those that `blocks` make arrive as codes."""

    def __init__(self, names: Sequence[str], blocks: Sequence[Node], dtype: pl.DataType) -> None:
        self.width, self.dtype = len(names), np.dtype("f4" if dtype == pl.Float32 else "f8")
        places = {name: place for place, name in enumerate(names)}
        self._blocks = {node.inputs[0].name: _places_by_code(node, places) for node in blocks}
        indicators = {column.name for node in blocks for column in node.outputs}
        self.plain = [name for name in names if name not in indicators]
        self._places = np.array([places[name] for name in self.plain], np.int32)

    @np.errstate(over="ignore")
    def pack(self, table: pa.Table, also: Sequence[str] = ()) -> Rows:
        """The columns named in `also` stay beside the codes."""
        columns = [floats(numbers_in(table, name)) for name in self.plain]
        numbers = np.empty((len(table), len(columns)), self.dtype)
        step = max(BUDGET.tile_cells // max(len(columns), 1), 1024)
        for start in range(0, len(table), step):
            tile = numbers[start : start + step]
            for place, column in enumerate(columns):
                tile[:, place] = column[start : start + step]
        return Rows(numbers, table.select([*self._blocks, *also]))

    def dense(self, rows: Rows) -> Array:
        if not self._blocks:
            return rows.numbers
        matrix = np.zeros((len(rows), self.width), self.dtype)
        matrix[:, self._places] = rows.numbers
        for name in self._blocks:
            matrix[self._ones(rows, name)] = 1
        return matrix

    def sparse(self, rows: Rows) -> Any:
        """NaN is stored, and zero is not."""
        is_stored = rows.numbers != 0
        at, among = is_stored.nonzero()
        cells = [(at, self._places[among]), *(self._ones(rows, name) for name in self._blocks)]
        row, column = (np.concatenate(axis) for axis in zip(*cells, strict=True))
        values = np.ones(len(row), self.dtype)
        values[: len(at)] = rows.numbers[is_stored]
        return csr_matrix()((values, (row, column)), shape=(len(rows), self.width))

    def _ones(self, rows: Rows, block: str) -> tuple[Array, Array]:
        """The row and the column of each 1."""
        (codes, nulls, elements), places = numbers_in(rows.table, block), self._blocks[block]
        is_stray = (codes < 0) | (codes >= len(places)) | (False if nulls is None else nulls)
        columns = places[np.where(is_stray, -1, codes).astype(np.intp)]
        (found,) = (columns >= 0).nonzero()
        if elements is None:
            return found, columns[found]
        # A list may hold a value twice, and a sparse matrix would add the two.
        return np.divmod(
            np.unique(elements.rows()[found] * self.width + columns[found]), self.width
        )


def _places_by_code(block: Node, places: dict[str, int]) -> Array:
    """A code that has no column is at -1, as is the code -1."""
    assert isinstance(block.operation, Indicators)
    by_code = np.full(len(block.operation.names) + 1, -1, np.int32)
    by_code[[code for code, _ in block.operation.named()]] = [places[x.name] for x in block.outputs]
    return by_code


def csr_matrix() -> Any:
    with needing_extra("sparse", "A sparse matrix"):
        import scipy.sparse
    return scipy.sparse.csr_matrix


def numbers_in(table: pa.Table, name: str) -> Numbers:
    column = table[name]
    if is_plain_number(column.type) and column.num_chunks:
        return from_arrow(column.chunks)
    return as_numbers(to_polars(table.select([name])).to_series())


def floats(numbers: Numbers) -> Array:
    """With NaN for null."""
    values, nulls, _ = numbers
    return values if nulls is None else np.where(nulls, np.nan, values)
