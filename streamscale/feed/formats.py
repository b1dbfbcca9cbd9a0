"""The formats of `batches`, each of which turns transformed tables into items in two stages.

`pack` makes `Rows`, which are cheap to hold and to shuffle: a block of indicators is still one
column of codes. `items` unpacks them, a few batches at a time. Both are safe across threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod
from threading import Lock
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.eager.values import as_numbers
from streamscale.backends.plan import Plan
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.arrow import polars_schema, to_polars
from streamscale.base.columns import Elements, element_type, is_sequence, require, with_elements
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import length_of
from streamscale.errors import DataError, UsageError, shown
from streamscale.feed.matrix import Matrix, Rows, csr_matrix, series_in
from streamscale.graph import Graph
from streamscale.graph.codes import Codes, codes_of, matrix_type
from streamscale.graph.graph import compacted
from streamscale.graph.labels import keeping, narrowed
from streamscale.graph.past import past_nodes
from streamscale.io.projection import Projection, chosen_columns
from streamscale.io.reading import Reading
from streamscale.runtime.tuning import TUNING

FormatName: TypeAlias = Literal["polars", "arrow", "numpy", "sparse", "dict"]


class Format(ABC):
    """One kind of item. `projection` transforms `source`'s tables; `names` are the features."""

    def __init__(
        self,
        plan: Plan,
        reading: Reading,
        columns: Sequence[str] | None,
        label: str | None,
        training: bool | None,
        dtype: pl.DataType | None,
    ) -> None:
        names = reading.source.schema.names()
        if label is not None:
            require([label], dict.fromkeys([*names, *(x.name for x in plan.graph.outputs)]))
        chosen = None if columns is None else chosen_columns(columns, plan.graph, names)
        passing = {*self._passing(names, chosen)}
        # A target comes out as a label, or else as a column of its own, but never as a feature.
        targets = plan.targets.names - (passing if label is None else set())
        graph = narrowed(plan.graph, chosen, label, targets)
        # The stage decides whether the data may lack a target of which only the past is read.
        lacking = plan.targets.names.difference(names) if past_nodes(graph) else frozenset()
        require([name for name in graph.inputs if name not in lacking], reading.source.schema)
        passing = passing - targets | (set() if label is None else {label})
        reads = [name for name in names if name in passing or name in graph.inputs]
        if not reads:
            raise UsageError("The steps produce no column, so a batch would hold nothing.")
        layout = [
            x.name for x in graph.layout([*reads, *lacking]) if x.name in passing or not x.is_raw
        ]
        self.names, self.label = [name for name in layout if name != label], label

        compact, self._blocks = compacted(graph, spared=label)
        if training is None and label is not None and compact.given(names).hashed <= {*names}:
            training = True  # The label may be the target under another name.
        plan = plan.with_graph(compact).for_data(names, training)
        self._prepare(keeping(graph, lambda _, column: column.name != label), dtype)
        made, reading = Projection.of(plan, reading, reads, inverse=False, is_live=True)
        self.source = reading.source
        kept = set(layout)
        self.projection = replace(made, schema=pa.schema(x for x in made.schema if x.name in kept))
        types = polars_schema(self.projection.schema).values()
        # The elements of arrays, beyond the first of each.
        self.elements = sum(prod(shape_of(dtype)) - 1 for dtype in types)

    @staticmethod
    def of(
        name: str,
        plan: Plan,
        reading: Reading,
        columns: Sequence[str] | None,
        *,
        label: str | None,
        training: bool | None,
        dtype: pl.DataType | None,
    ) -> "Format":
        """Return the format `name`. `plan` is the one for serving, and `dtype` is the fit's."""
        kind = _KINDS[options.one_of("format", name, *_KINDS)]
        if not isinstance(label, str | None):
            raise UsageError(f"label takes the name of a column, not {shown(label)}.")
        return kind(plan, reading, columns, label, training, dtype)

    @property
    def cells(self) -> int:
        """The size of a packed row, in cells of 8 bytes, if it has no text or lists."""
        return len(self.projection.schema) + self.elements

    def pack(self, table: pa.Table, piles: Array | None = None) -> Rows:
        """Pack a table from `projection`. With `piles`, its rows are sorted by them on the way."""
        rows = Rows(np.empty((len(table), 0)), table)
        return rows if piles is None else rows.by_pile(piles)

    def items(self, rows: Rows, size: int) -> Iterator[Any]:
        """Yield batches of `size` rows, the last perhaps shorter."""
        step = size * max(self._rows_at_once // size, 1)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            features = self._features(some)
            labels = None if self.label is None else self._labels(some.table.select([self.label]))
            for first in range(0, len(some), size):
                batch = self._cut(features, own := slice(first, first + size))
                yield batch if labels is None else (batch, labels[own])

    @property
    def _rows_at_once(self) -> int:
        return TUNING.streamed_cells // max(len(self.names) + self.elements, 1)

    @abstractmethod
    def _passing(self, names: list[str], chosen: set[str] | None) -> Collection[str]:
        """Return those of the source's columns that come out if no step takes them."""

    @abstractmethod
    def _prepare(self, features: Graph, dtype: pl.DataType | None) -> None:
        """Set up what `_features` needs, given the graph that makes the features."""

    @abstractmethod
    def _features(self, rows: Rows) -> Any:
        """Unpack the features of several batches, which `_cut` then divides."""

    def _labels(self, column: pa.Table) -> Any:
        return _as_array(to_polars(column).to_series())

    def _cut(self, features: Any, rows: slice) -> Any:
        return features[rows]


class _Dense(Format):
    """The format "numpy". Each batch is a view of a matrix that may hold several batches.

    If the features are one array column, a batch keeps the shape of its cells.
    """

    _matrix: Matrix
    _lock: Lock

    def pack(self, table: pa.Table, piles: Array | None = None) -> Rows:
        if not len(table):
            return super().pack(table)
        with self._lock:  # The first rows to arrive set the length of lists, for all threads.
            self._matrix = self._matrix.settled(lambda name: length_of(series_in(table, name)))
        return self._matrix.pack(table, [] if self.label is None else [self.label], piles)

    @property
    def _rows_at_once(self) -> int:
        return TUNING.spread_cells // self._matrix.width

    def _passing(self, names: list[str], chosen: set[str] | None) -> Collection[str]:
        return ()

    def _prepare(self, features: Graph, dtype: pl.DataType | None) -> None:
        self.names = [column.name for column in features.outputs]
        dtype = matrix_type(features.outputs, codes_of(features), dtype)
        self._matrix, self._lock = Matrix(features.outputs, self._blocks, dtype), Lock()

    def _features(self, rows: Rows) -> Any:
        return self._matrix.dense(rows).reshape(len(rows), *self._matrix.shape)


class _Sparse(_Dense):
    @property
    def _rows_at_once(self) -> int:
        return TUNING.spread_cells // self.cells

    def _prepare(self, features: Graph, dtype: pl.DataType | None) -> None:
        csr_matrix()  # Without SciPy, the call fails, rather than the first batch.
        super()._prepare(features, dtype)

    def _features(self, rows: Rows) -> Any:
        return self._matrix.sparse(rows)


class _Arrow(Format):
    def _passing(self, names: list[str], chosen: set[str] | None) -> Collection[str]:
        return names if chosen is None else chosen

    def _prepare(self, features: Graph, dtype: pl.DataType | None) -> None:
        places = {node.inputs[0].name: node.outputs for node in self._blocks}
        self._spreading = Plan(Graph(tuple(self._blocks), places))

    def _features(self, rows: Rows) -> Any:
        table = self._spreading.table(rows.table) if self._blocks else rows.table
        return table.select(self.names)

    def _labels(self, column: pa.Table) -> Any:
        return column[0]


class _Polars(_Arrow):
    def _features(self, rows: Rows) -> Any:
        return to_polars(super()._features(rows))

    def _labels(self, column: pa.Table) -> Any:
        return to_polars(column).to_series()


class _Arrays(_Polars):
    """The format "dict", which has a NumPy array for each column."""

    def _passing(self, names: list[str], chosen: set[str] | None) -> Collection[str]:
        return chosen or ()

    def _prepare(self, features: Graph, dtype: pl.DataType | None) -> None:
        super()._prepare(features, dtype)
        self._codes = codes_of(features)
        # Any batch may have a gap, which needs a float to hold it.
        self._floats = {
            x.name: with_elements(x.dtype, pl.Float64())
            for x in features.outputs
            if x.role == "value" and _is_whole(element_type(x.dtype))
        }

    def _features(self, rows: Rows) -> Any:
        return {
            x.name: _as_array(x.cast(self._floats.get(x.name, x.dtype)), self._codes.get(x.name))
            for x in super()._features(rows)
        }

    _labels = Format._labels

    def _cut(self, features: Any, rows: slice) -> Any:
        return {name: values[rows] for name, values in features.items()}


_KINDS: dict[str, type[Format]] = {
    "polars": _Polars,
    "arrow": _Arrow,
    "numpy": _Dense,
    "sparse": _Sparse,
    "dict": _Arrays,
}


def _as_array(column: pl.Series, codes: Codes | None = None) -> Array:
    """Return a column as an array. Codes become rows of an embedding table, and lists arrays."""
    if not is_sequence(column.dtype):
        return _flat(column, codes)
    if isinstance(dtype := column.dtype, pl.Array):
        values = _as_array(Elements(column, of_null_rows=True).values.alias(column.name), codes)
        return values.reshape(len(column), *dtype.shape, *values.shape[1:])
    elements = Elements(column)
    values = _as_array(elements.values.alias(column.name), codes)
    return np.fromiter(np.split(values, elements.lengths.cumsum()[:-1]), object, len(column))


def _is_whole(dtype: pl.DataType) -> bool:
    """Return whether NumPy's version of this type has no room for a missing value."""
    return dtype.is_integer() or dtype == pl.Boolean


def _flat(column: pl.Series, codes: Codes | None) -> Array:
    if column.has_nulls() and _is_whole(column.dtype) and not (codes and codes.has_nulls):
        raise DataError(
            f"Column {column.name!r} has missing values, which an array of {column.dtype} cannot "
            "hold. Leave those rows out with where, or fill them with Impute."
        )
    if codes is not None:
        values, nulls, _ = as_numbers(column)
        rows = np.where(values < 0, values.astype(np.int64) + codes.table_rows, values)
        return rows if nulls is None else np.where(nulls, codes.null_row, rows)
    return (column.cast(pl.Float64) if column.dtype.is_decimal() else column).to_numpy(
        writable=True
    )
