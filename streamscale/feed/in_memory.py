"""The matrix of data that is already in memory: a frame, a record or a list of records."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import polars as pl

from streamscale.backends.plan import Plan
from streamscale.backends.row import row_function
from streamscale.base.arrays import Array
from streamscale.base.arrow import from_pandas, to_polars
from streamscale.base.columns import frame_of, require
from streamscale.errors import UsageError
from streamscale.feed.frames import named_columns
from streamscale.feed.matrix import Matrix, Rows
from streamscale.graph import Column
from streamscale.graph.codes import codes_of, matrix_type
from streamscale.graph.graph import compacted
from streamscale.graph.labels import without_targets
from streamscale.graph.signatures import check_clocks
from streamscale.io.frames import hidden_zone_in, is_instance
from streamscale.io.reading import is_files, scan
from streamscale.io.source import check_distinct
from streamscale.runtime.forks import check_threads


class Matrices:
    """`to_matrix`: the features of a frame, a record or a list of records, as one matrix.

    `dtype` is the type that the fit was asked for, and `orders` are as in `Application`.
    """

    def __init__(
        self, plan: Plan, dtype: pl.DataType | None, orders: Sequence[Sequence[str]]
    ) -> None:
        features = without_targets(plan.graph, plan.targets.names)
        self._plan, self._dtype, self._orders = plan.with_graph(features), dtype, orders
        self._layout_for = lru_cache(4)(self._layout)  # A wide one takes longer than a batch.

    @property
    def dtype(self) -> pl.DataType:
        return self._outputs.dtype

    def dense(self, data: Any, training: bool | None) -> Array:
        """Return the matrix of the steps' outputs alone."""
        layout = self._outputs
        if is_instance(data, "pandas", "Series") and all(x in data.index for x in layout.reads):
            data = dict(data)  # It is a row of a frame.
        listed = [data] if isinstance(data, Mapping) else data
        if isinstance(listed, list | tuple) and all(isinstance(x, Mapping) for x in listed):
            return layout.of_records(listed, training)
        check_threads()
        if isinstance(data, list | tuple) and isinstance(data[0], int | float | list | tuple):
            data = np.array(data, object)
        if isinstance(data, np.ndarray):
            data = named_columns(data, self._orders)
        check_clocks(self._plan.graph, partial(hidden_zone_in, data))
        frame = _as_polars(data, layout.reads, layout.may_read)
        return layout.matrix.dense(layout.of_frame(frame, training))

    def sparse(self, data: Any, training: bool | None) -> Any:
        """Return the matrix of all that `transform` gives for a frame, except the targets."""
        check_threads()
        check_clocks(self._plan.graph, partial(hidden_zone_in, data))
        frame = _as_polars(data, list(map(str, data.columns)))
        layout = self._layout_for(tuple(frame.schema.items()))
        return layout.matrix.sparse(layout.of_frame(frame, training))

    @cached_property
    def _outputs(self) -> "_MatrixPlan":
        return _MatrixPlan(self._plan, self._plan.graph.outputs, self._dtype)

    def _layout(self, schema: tuple[tuple[str, pl.DataType], ...]) -> "_MatrixPlan":
        types = {name: dtype for name, dtype in schema if name not in self._plan.targets.names}
        columns = self._plan.graph.layout(list(types))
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
        self.may_read = sorted((plan.targets.names | compact.hashed) - {*self.reads})
        self.matrix = Matrix([column.name for column in columns], blocks, self.dtype)

    def of_frame(self, frame: pl.DataFrame, training: bool | None) -> Rows:
        plan = self._plan.for_data(frame.columns, training) if self.may_read else self._plan
        plan.check_folds(self._passing)
        return self.matrix.pack(plan.frame(frame).to_arrow())

    def of_records(self, records: Sequence[Mapping[str, Any]], training: bool | None) -> Array:
        """Return the matrix of records. A field may be an integer in one and a float in another."""
        names = [*self.reads, *self.may_read]
        made = [
            self._row({name: x[name] for name in names if name in x}, training) for x in records
        ]
        return self.matrix.of_records(made)

    @cached_property
    def _row(self) -> Callable[[Mapping[str, Any], bool | None], dict[str, Any]]:
        return row_function(self._plan)


def _as_polars(data: Any, names: list[str], optional: Sequence[str] = ()) -> pl.DataFrame:
    """Convert just these columns, so that the others can be of any type and have any name."""

    def chosen(available: Collection[str]) -> list[str]:
        require(names, available)
        return [*names, *(name for name in optional if name in available)]

    if is_instance(data, "pandas", "DataFrame"):
        check_distinct(labels := list(map(str, data.columns)), "the frame")
        return to_polars(from_pandas(data, chosen(dict.fromkeys(labels))))
    if not isinstance(data, pl.DataFrame | pl.LazyFrame) and is_files(data):
        raise UsageError(
            "to_matrix takes a frame, a record or a list of records. For files, take batches "
            "with format='numpy'."
        )
    if isinstance(data, pl.DataFrame):
        wanted = chosen(dict.fromkeys(data.columns))
        return frame_of(wanted, map(data.get_column, wanted))
    lazy = scan(data)
    return lazy.select(pl.selectors.by_name(chosen(lazy.collect_schema()))).collect()
