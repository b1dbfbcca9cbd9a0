"""`transform`, for data of any kind."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from os import PathLike
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.base.arrays import Array
from streamscale.base.arrow import empty_table, from_pandas, to_polars
from streamscale.base.columns import frame_of, is_sequence, require
from streamscale.base.shapes import shape_of, to_numpy
from streamscale.base.storage import StorageOptions
from streamscale.errors import DataError, UsageError, listing
from streamscale.feed.sparse import transformed
from streamscale.graph.axes import check_axes
from streamscale.graph.signatures import check_clocks
from streamscale.io.duckdb import Relation
from streamscale.io.frames import from_numpy, hidden_zone_in, is_array, open_held
from streamscale.io.reading import Access, ArraySource, is_files, lazy_frame, scan
from streamscale.io.source import (
    Hints,
    as_arrow,
    check_distinct,
    fields_for,
    from_torch,
    is_duckdb,
    is_instance,
    is_spark,
)
from streamscale.io.sparse import is_sparse
from streamscale.io.stage import staged
from streamscale.io.stage.features import Features, InOrder
from streamscale.past.start import Start
from streamscale.runtime.tuning import streamed_rows


@dataclass(frozen=True)
class Application:
    """`transform`: a plan that applies to any kind of data, and returns the same kind.

    `orders` are the lists of names that an array's columns may stand for. Its width picks one.
    `start` has the rows that come before the data, for its windows and lags.
    """

    plan: Plan
    orders: Sequence[Sequence[str]]
    hints: Hints
    storage_options: StorageOptions = None
    training: bool | None = None
    start: Start | None = None

    def __call__(self, data: Any) -> Any:
        if is_spark(data):
            return self._spark(data)
        if is_duckdb(data):
            return self._duckdb(data)
        data = fields_for(self.hints).unnested(data)
        if self.plan.stage is not None and (made := self._with_past(data)) is not None:
            return made
        if isinstance(data, pl.DataFrame):
            return self._plan_for(data).frame(data)
        if isinstance(data, pl.LazyFrame):
            return self._plan_for(data).lazy(data)
        if isinstance(data, pa.Table | pa.RecordBatch):
            return self._arrow(data)
        if is_instance(data, "torch", "Tensor"):
            return _like(data, self(from_torch(data)))
        if isinstance(data, dict) and is_array(data):
            return self._named_arrays(data)
        if self._holds_cells(data):
            return self._arrays(data)
        if isinstance(data, np.ndarray):
            return self._numpy(data)
        if is_sparse(data):
            return transformed(self.plan, data, self.orders)
        if is_instance(data, "pandas", "DataFrame"):
            return self._pandas(data)
        if is_instance(data, "dask.dataframe", "DataFrame"):
            return self._dask(data)
        if isinstance(data, pl.Series) or is_instance(data, "pandas", "Series"):
            return self._series(data)
        if is_files(data):
            return self._files(data)
        if hasattr(data, "__arrow_c_stream__") or is_instance(data, "pyarrow.dataset", "Dataset"):
            return self._reader(open_held(data, self.hints))
        if isinstance(data, list | tuple):
            is_matrix = bool(data) and isinstance(data[0], int | float | list | tuple)
            return self._numpy(np.array(data, object)) if is_matrix else list(map(self, data))
        if isinstance(data, Iterable) and not isinstance(data, dict | bytes):
            return map(self, data)
        raise UsageError(
            f"Cannot transform a {type(data).__name__}. Pass a frame, a path or a stream; for one "
            "record, use transform_row."
        )

    def _with_past(self, data: Any) -> Any:
        """Transform data whose rows are each other's past. Return None if it goes the usual way."""
        if _is_frame(data):
            return self._together([data])[0]
        if isinstance(data, pl.LazyFrame):
            return self._files(data)
        if is_instance(data, "dask.dataframe", "DataFrame"):
            raise UsageError(
                "A dask DataFrame is transformed a partition at a time, but windows and lags look "
                "across partitions. Pass it to write or batches instead."
            )
        if isinstance(data, list | tuple):
            return self._together(data) if data and any(map(_is_batch, data)) else None
        is_series = isinstance(data, pl.Series) or is_instance(data, "pandas", "Series")
        if is_series or isinstance(data, np.ndarray | dict | bytes) or is_files(data):
            return None
        if hasattr(data, "__arrow_c_stream__") or is_instance(data, "pyarrow.dataset", "Dataset"):
            return self._staged_reader(data)
        is_stream = isinstance(data, Iterable) and not (is_array(data) or is_sparse(data))
        return self._in_order(data) if is_stream else None

    def _staging(self, frame: Any) -> tuple["Application", Features]:
        """Return what makes a frame's windows and lags, after what does the rest."""
        if not _is_frame(frame):
            raise UsageError(
                "With windows or lags, a list or a stream must hold Polars, pandas or Arrow "
                f"frames, not a {type(frame).__name__}."
            )
        is_arrow = isinstance(frame, pa.Table | pa.RecordBatch)
        names = list(map(str, frame.schema.names if is_arrow else frame.columns))
        plan = self.plan.for_data(names, self.training)
        assert plan.stage is not None
        check_clocks(plan.stage.before, partial(hidden_zone_in, frame))
        features = Features(plan.stage, names, self.start, plan.absent)
        return replace(self, plan=plan.after_stage), features

    def _together(self, frames: Sequence[Any]) -> list[Any]:
        frames = list(map(fields_for(self.hints).unnested, frames))
        rests, features = zip(*map(self._staging, frames), strict=True)
        made = features[0].of(list(map(as_polars, frames, (own.reads for own in features))))
        starts = accumulate(map(len, frames), initial=0)
        return [
            rest(_widened(frame, made.slice(start, len(frame))))
            for rest, frame, start in zip(rests, frames, starts, strict=False)
        ]

    def _in_order(self, frames: Iterable[Any]) -> Iterator[Any]:
        in_order = None
        for frame in map(fields_for(self.hints).unnested, frames):
            rest, features = self._staging(frame)
            in_order = in_order or InOrder(features)
            yield rest(_widened(frame, in_order(as_polars(frame, features.reads))))

    def _staged_reader(self, data: Any) -> pa.RecordBatchReader:
        with Access(start=self.start).open(data, self.hints) as reading:
            plan = self.plan.for_data(reading.source.schema, self.training)
            check_clocks(plan.graph, reading.source.hidden_zone)
            source = staged(reading, plan.graph, plan.absent, is_live=True)[0].source
        names, rest = source.schema.names(), replace(self, plan=plan.after_stage)
        rows = streamed_rows(source.row_cells(names))
        tables = (x for piece in source.pieces(names, rows) for x in piece.tables(names, rows))
        return rest._batch_reader(source.arrow_schema, tables)

    def _plan_for(self, frame: pl.DataFrame | pl.LazyFrame) -> Plan:
        if not self.plan.depends_on_columns:  # Listing the columns would slow down small frames.
            return self.plan
        names = frame.columns if isinstance(frame, pl.DataFrame) else frame.collect_schema()
        return self.plan.for_data(names, self.training)

    def _files(self, data: Any) -> pl.LazyFrame:
        access = Access(storage_options=self.storage_options, start=self.start)
        with access.open(data, self.hints) as reading:
            plan = self.plan.for_data(reading.source.schema, self.training)
            reading.source.csv.check_beyond_doubt(plan.graph.encoded)
            check_clocks(plan.graph, reading.source.hidden_zone)
            check_axes(plan.graph, reading.source.schema, reading.source.dimensions)
            reading.source.warn_of_absent(
                x for x in plan.graph.encoded if x in reading.source.schema
            )
            source = staged(reading, plan.graph, plan.absent)[0].source
            return plan.for_job().after_stage.lazy(lazy_frame(source))

    def _arrow(self, data: Any) -> Any:
        check_distinct(data.schema.names, "the table")
        data = fields_for(self.hints).unnested(data)
        check_clocks(self.plan.graph, partial(hidden_zone_in, data))
        table = self.plan.for_data(data.schema.names, self.training).table(pa.table(data))
        if isinstance(data, pa.Table):
            return table
        columns = [column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)

    def _reader(self, stream: Any) -> pa.RecordBatchReader:
        return self._batch_reader(stream.arrow_schema, stream.read(stream.schema.names()))

    def _batch_reader(self, given: pa.Schema, tables: Iterable[pa.Table]) -> pa.RecordBatchReader:
        schema = self._arrow(empty_table(given)).schema
        return pa.RecordBatchReader.from_batches(
            schema, (batch for table in tables for batch in self._arrow(table).to_batches())
        )

    def _holds_cells(self, data: Any) -> bool:
        """Return whether the data is arrays in memory, other than a plain matrix of columns."""
        if isinstance(data, ArraySource):
            return not is_files(data)
        if not isinstance(data, np.ndarray) or is_array(data):
            return is_array(data)
        is_one = len(inputs := self.plan.graph.inputs.values()) == 1
        return is_one and data.dtype.kind in "biuf" and is_sequence(next(iter(inputs)).dtype)

    def _arrays(self, data: Any) -> Any:
        from streamscale.feed import arrays

        return arrays.transformed(data, self.plan, self.training, self._numpy)

    def _named_arrays(self, data: dict[Any, Any]) -> dict[str, Any]:
        """Transform a dict with an array or a tensor for each column."""
        given, frame = {str(name): x for name, x in data.items()}, scan(data).collect()
        layout, made = self._plan_for(frame).graph.layout(list(given)), self(frame)
        first = next(iter(given.values()))
        return {
            x.name: given[x.name]
            if x.is_raw
            else _like(given.get(x.name, first), np.array(to_numpy(made[x.name])))
            for x in layout
        }

    def _numpy(self, array: Any) -> Any:
        if array.dtype.names:
            return self(from_numpy(array)).to_numpy(structured=True)
        is_column = array.ndim == 1 and len(self.orders[0]) == 1
        frame = self(named_columns(array, self.orders))
        if frame.width == 1 and shape_of(frame.dtypes[0]):  # As from the inverse of `PCA`.
            return np.array(
                to_numpy(frame.to_series())[0 if array.ndim == 1 and not is_column else ...]
            )
        result = frame.to_numpy(order="c", writable=True)
        if array.ndim == 1 and not (is_column and result.shape[1] > 1):
            return result.ravel()
        return result

    def _series(self, series: Any) -> Any:
        """Transform a series, whose name does not matter if the scaler takes only one column."""
        name = self.orders[0][0] if len(self.orders[0]) == 1 else series.name
        result = self(series.to_frame(name))
        return result[result.columns[0]] if result.shape[1] == 1 else result

    def _pandas(self, frame: Any, types: Any = None) -> Any:
        """Transform a frame. Without `types`, a computed column's type depends on its nulls."""
        import pandas as pd

        labels = {str(label): label for label in frame.columns}
        check_distinct(list(map(str, frame.columns)), "the frame")
        plan = self.plan.for_data(labels, self.training)
        graph = plan.graph
        layout = graph.layout(list(labels))
        check_clocks(graph, partial(hidden_zone_in, frame))
        if not graph.nodes:
            return frame.copy(deep=False)
        computed = plan.frame(to_polars(from_pandas(frame, list(graph.inputs))))
        made = computed[[column.name for column in graph.outputs]]
        computed = _to_pandas(made, types).set_axis(frame.index).rename(columns=labels)
        kept = frame[[labels[column.name] for column in layout if column.is_raw]]
        return pd.concat([kept, computed], axis=1)[[labels.get(x.name, x.name) for x in layout]]

    def _spark(self, frame: Any) -> Any:
        from streamscale.io.spark.frame import SparkFrame

        source = SparkFrame(frame, fields_for(self.hints))
        plan = self.plan.for_data(source.schema, self.training)
        check_clocks(plan.graph, source.hidden_zone)
        return source.transformed(plan)

    def _duckdb(self, relation: Any) -> Any:
        if self.plan.stage is None:
            rows = self._reader(open_held(relation, self.hints))
        else:
            rows = self._staged_reader(relation)
        graph = self.plan.for_data(relation.columns, self.training).graph
        return Relation(relation).replaced(rows, {column.name for column in graph.outputs})

    def _dask(self, frame: Any) -> Any:
        from dask.delayed import delayed

        names = fields_for(self.hints).unnested(frame._meta).columns
        plan = self.plan.for_data(list(map(str, names)), self.training)
        settled = replace(self, plan=plan)
        meta = _partition(frame._meta, settled)
        # One task holds the plan, so that each worker receives it and builds its tables once.
        return frame.map_partitions(_partition, delayed(settled, traverse=False), meta=meta)


def _is_frame(data: object) -> bool:
    is_pandas = is_instance(data, "pandas", "DataFrame")
    return is_pandas or isinstance(data, pl.DataFrame | pa.Table | pa.RecordBatch)


def _is_batch(item: object) -> bool:
    """Return whether an item of a list is a batch, and neither a path nor part of a matrix."""
    return not isinstance(item, int | float | list | tuple | str | PathLike)


def _widened(frame: Any, added: pl.DataFrame) -> Any:
    """Return a frame of any kind with more columns."""
    if isinstance(frame, pl.DataFrame):
        return frame.hstack(added)
    if isinstance(frame, pa.Table | pa.RecordBatch):
        for name, column in zip(added.columns, as_arrow(added).columns, strict=True):
            frame = frame.append_column(name, column.combine_chunks())
        return frame
    columns = added.to_pandas(use_pyarrow_extension_array=True)
    return frame.assign(**{name: columns[name].array for name in added.columns})


def named_columns(array: Any, orders: Sequence[Sequence[str]]) -> pl.DataFrame:
    """Return an array as a frame. A vector is one row, unless the scaler takes only one column."""
    if array.dtype.names:
        return from_numpy(array)
    matrix = array[:, None] if array.ndim == 1 and len(orders[0]) == 1 else np.atleast_2d(array)
    names = next((order for order in orders if len(order) == matrix.shape[-1]), None)
    if names is None:
        raise DataError(
            f"The array has {matrix.shape[-1]} columns, but the scaler takes "
            f"{len(orders[0])}: {listing(orders[0])}."
        )
    return from_numpy(matrix, names)


def _like(given: Any, array: Array) -> Any:
    """Return the array as a tensor on the device of `given`, if that is a tensor."""
    if not is_instance(given, "torch", "Tensor"):
        return array
    return sys.modules["torch"].from_numpy(array).to(given.device)


def _to_pandas(frame: pl.DataFrame, types: Any) -> Any:
    """Convert a frame. Long ids with gaps stay integers, since floats could not tell them apart."""
    result = frame.to_pandas(types_mapper=types)
    for column in frame:
        is_at_risk = column.dtype in (pl.Int64, pl.UInt64) and column.has_nulls()
        if is_at_risk and (result[column.name].abs() >= 2**53).any():
            result[column.name] = column.to_pandas(types_mapper=_nullable().get)
    return result


@cache
def _nullable() -> dict[pa.DataType, Any]:
    """Return pandas' nullable types. UInt8 is left out, since indicators have no gaps."""
    import pandas as pd

    names = ["Int8", "Int16", "Int32", "Int64", "UInt16", "UInt32", "UInt64"]
    types = {pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name) for name in names}
    return types | {pa.bool_(): pd.BooleanDtype()}


def _partition(frame: Any, application: Application) -> Any:
    return application._pandas(fields_for(application.hints).unnested(frame), _nullable().get)


def as_polars(data: Any, names: list[str], optional: Sequence[str] = ()) -> pl.DataFrame:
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
