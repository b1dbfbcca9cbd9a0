"""`to_matrix`, for a frame, an array or some records."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import polars as pl

from streamscale.backends.plan import Plan
from streamscale.backends.row import row_function
from streamscale.base import shapes
from streamscale.base.arrays import Array
from streamscale.base.columns import is_sequence
from streamscale.base.fields import Fields
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import length_of
from streamscale.feed.frames import as_polars, named_columns
from streamscale.feed.matrix import Matrix, Rows
from streamscale.graph import Column
from streamscale.graph.axes import check_axes
from streamscale.graph.codes import codes_of, matrix_type
from streamscale.graph.graph import compacted
from streamscale.graph.labels import without_targets
from streamscale.graph.signatures import check_clocks
from streamscale.io.frames import hidden_zone_in, is_array
from streamscale.io.reading import Access, ArraySource, is_files
from streamscale.io.source import (
    from_torch,
    is_instance,
)
from streamscale.io.sparse import is_sparse
from streamscale.io.stage.features import Features
from streamscale.past.start import NoHistory, Start
from streamscale.runtime.forks import check_threads


class Matrices:
    """`to_matrix`: the features of a frame, a record or a list of records, as one matrix.

    `dtype` is the type that the fit was asked for, and `orders` are as in `Application`.
    """

    def __init__(
        self, plan: Plan, dtype: pl.DataType | None, orders: Sequence[Sequence[str]], fields: Fields
    ) -> None:
        self._fields = fields
        features = without_targets(plan.graph, plan.targets.names)
        self._plan, self._dtype, self._orders = plan.with_graph(features), dtype, orders
        self._layout_for = lru_cache(4)(self._layout)  # A wide one takes longer than a batch.

    @property
    def dtype(self) -> pl.DataType:
        return self._outputs.dtype

    def dense(self, data: Any, training: bool | None, start: Start | None = None) -> Array:
        """Return the matrix of the steps' outputs alone."""
        layout = self._outputs
        if is_instance(data, "pandas", "Series") and all(x in data.index for x in layout.reads):
            data = dict(data)  # It is a row of a frame.
        listed = [data] if isinstance(data, Mapping) and not self._holds_rows(data) else data
        if isinstance(listed, list | tuple) and all(isinstance(x, Mapping) for x in listed):
            return layout.of_records(list(map(self._fields.of_record, listed)), training)
        check_threads()
        data = self._fields.unnested(data)
        if isinstance(data, list | tuple) and isinstance(data[0], int | float | list | tuple):
            data = np.array(data, object)
        if is_sparse(data):
            data = data.toarray()
        if is_instance(data, "torch", "Tensor"):
            data = from_torch(data)
        if isinstance(data, np.ndarray):
            data = self._framed(data)
        elif is_array(data) or (isinstance(data, ArraySource) and not is_files(data)):
            with Access().open(data, {}) as reading:
                check_axes(self._plan.graph, reading.source.schema, reading.source.dimensions)
        check_clocks(self._plan.graph, partial(hidden_zone_in, data))
        unknown = frozenset() if isinstance(start, NoHistory | None) else self._plan.targets.names
        needed = [name for name in layout.reads if name not in unknown]
        frame = as_polars(data, needed, [*layout.may_read, *unknown.intersection(layout.reads)])
        return Matrix.dense(*layout.of_frame(frame, training, start))

    def _holds_rows(self, data: Mapping[Any, Any]) -> bool:
        """Return whether a mapping has arrays of many rows, where a record has one cell of each."""
        inputs = self._plan.graph.inputs
        return is_array(data) and any(
            data[name].ndim > (len(shape_of(x.dtype)) or is_sequence(x.dtype))
            for name, x in inputs.items()
            if name in data
        )

    def _framed(self, array: Array) -> pl.DataFrame:
        """Return an array as the scaler's one column of arrays, or else as a matrix of columns."""
        inputs = list(self._plan.graph.inputs.values())
        if (
            len(inputs) > 1
            or array.dtype.kind not in "iuf"
            or not any(is_sequence(x.dtype) for x in inputs)
        ):
            return named_columns(array, self._orders)
        is_one_row = array.ndim == (len(shape_of(inputs[0].dtype)) or 1)
        return pl.DataFrame(
            {inputs[0].name: shapes.from_numpy(array[None] if is_one_row else array)}
        )

    def sparse(self, data: Any, training: bool | None, start: Start | None = None) -> Any:
        """Return the matrix of all that `transform` gives for a frame, except the targets."""
        check_threads()
        data = self._fields.unnested(data)
        check_clocks(self._plan.graph, partial(hidden_zone_in, data))
        frame = as_polars(data, list(map(str, data.columns)))
        layout = self._layout_for(tuple(frame.schema.items()))
        return Matrix.sparse(*layout.of_frame(frame, training, start))

    @cached_property
    def _outputs(self) -> "_MatrixPlan":
        return _MatrixPlan(self._plan, self._plan.graph.outputs, self._dtype)

    def _layout(self, schema: tuple[tuple[str, pl.DataType], ...]) -> "_MatrixPlan":
        types, targets = dict(schema), self._plan.targets.names
        graph = without_targets(self._plan.graph, targets)  # The past of a target stays.
        columns = graph.layout([*types, *sorted(targets.intersection(graph.inputs) - {*types})])
        columns = [x for x in columns if not (x.is_raw and x.name in targets)]
        columns = [Column(x.name, types[x.name]) if x.is_raw else x for x in columns]
        # What passes through is never rounded.
        dtype = None if any(column.is_raw for column in columns) else self._dtype
        return _MatrixPlan(self._plan, columns, dtype)


class _MatrixPlan:
    """A plan that packs `columns`: its outputs, perhaps among raw columns that pass through.

    The data must have the columns `reads`. Those of `may_read` give it out-of-fold values.
    """

    def __init__(self, plan: Plan, columns: Sequence[Column], dtype: pl.DataType | None) -> None:
        self.dtype = matrix_type(columns, codes_of(plan.graph), dtype)
        compact, blocks = compacted(plan.graph)
        self._plan = plan.with_graph(compact)
        self._passing = [column.name for column in columns if column.is_raw]
        self.reads = list(compact.inputs)
        time = [] if compact.time is None else [compact.time]
        self.may_read = sorted({*plan.targets.names, *compact.hashed, *time} - {*self.reads})
        self._matrix = Matrix(columns, blocks, self.dtype)

    def of_frame(
        self, frame: pl.DataFrame, training: bool | None, start: Start | None = None
    ) -> tuple[Matrix, Rows]:
        plan = self._plan.for_data(frame.columns, training)
        plan.check_folds(self._passing)
        if plan.stage is not None:
            frame = frame.hstack(
                Features(plan.stage, frame.columns, start, plan.absent).of([frame])
            )
        made = plan.after_stage.frame(frame)
        matrix = self._matrix.settled(lambda name: length_of(made[name]))
        return matrix, matrix.pack(made.to_arrow())

    def of_records(self, records: Sequence[Mapping[str, Any]], training: bool | None) -> Array:
        """Return the matrix of records. A field may be an integer in one and a float in another."""
        names = self._of_records
        made = [
            self._row({name: x[name] for name in names if name in x}, training) for x in records
        ]
        matrix = self._matrix.settled(lambda name: next((len(x[name]) for x in made if x[name]), 0))
        return matrix.of_records(made)

    @cached_property
    def _of_records(self) -> list[str]:
        """What is read of a record, which brings its windows and lags with it."""
        return list({*self.reads, *self.may_read, *self._plan.after_stage.graph.inputs})

    @cached_property
    def _row(self) -> Callable[[Mapping[str, Any], bool | None], dict[str, Any]]:
        return row_function(self._plan)
