"""Applying a plan to whatever came in, and giving the same kind back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.base.arrow import empty_table, from_pandas, to_polars
from streamscale.base.storage import StorageOptions
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph.signatures import check_clocks
from streamscale.io.frames import from_numpy, hidden_zone_in, is_instance, open_held
from streamscale.io.reading import Access, is_files, lazy_frame
from streamscale.io.source import Hints, check_distinct


@dataclass(frozen=True)
class Application:
    """`transform`: a plan that applies to any kind of data, and returns the same kind.

    `orders` are the lists of names that an array's columns may stand for. Its width picks one.
    """

    plan: Plan
    orders: Sequence[Sequence[str]]
    hints: Hints
    storage_options: StorageOptions = None
    training: bool | None = None

    def __call__(self, data: Any) -> Any:
        if isinstance(data, pl.DataFrame):
            return self._plan_for(data).frame(data)
        if isinstance(data, pl.LazyFrame):
            return self._plan_for(data).lazy(data)
        if isinstance(data, pa.Table | pa.RecordBatch):
            return self._arrow(data)
        if isinstance(data, np.ndarray):
            return self._numpy(data)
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

    def _plan_for(self, frame: pl.DataFrame | pl.LazyFrame) -> Plan:
        if not self.plan.targets.names:  # Listing the columns would slow down small frames.
            return self.plan
        names = frame.columns if isinstance(frame, pl.DataFrame) else frame.collect_schema()
        return self.plan.for_data(names, self.training)

    def _files(self, data: Any) -> pl.LazyFrame:
        with Access(storage_options=self.storage_options).open(data, self.hints) as reading:
            plan = self.plan.for_data(reading.source.schema, self.training)
            reading.source.csv.check_beyond_doubt(plan.graph.encoded)
            check_clocks(plan.graph, reading.source.hidden_zone)
            reading.source.warn_of_absent(
                x for x in plan.graph.encoded if x in reading.source.schema
            )
            return plan.lazy(lazy_frame(reading.source))

    def _arrow(self, data: Any) -> Any:
        check_distinct(data.schema.names, "the table")
        check_clocks(self.plan.graph, partial(hidden_zone_in, data))
        table = self.plan.for_data(data.schema.names, self.training).table(pa.table(data))
        if isinstance(data, pa.Table):
            return table
        columns = [column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)

    def _reader(self, stream: Any) -> pa.RecordBatchReader:
        schema = self._arrow(empty_table(stream.arrow_schema)).schema
        tables = stream.chunks(stream.schema.names())
        return pa.RecordBatchReader.from_batches(
            schema, (batch for table in tables for batch in self._arrow(table).to_batches())
        )

    def _numpy(self, array: Any) -> Any:
        if array.dtype.names:
            return self(from_numpy(array)).to_numpy(structured=True)
        is_column = array.ndim == 1 and len(self.orders[0]) == 1
        result = self(named_columns(array, self.orders)).to_numpy(order="c", writable=True)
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

    def _dask(self, frame: Any) -> Any:
        from dask.delayed import delayed

        plan = self.plan.for_data(list(map(str, frame.columns)), self.training)
        settled = replace(self, plan=plan)
        meta = _partition(frame._meta, settled)
        # One task holds the plan, so that each worker receives it and builds its tables once.
        return frame.map_partitions(_partition, delayed(settled, traverse=False), meta=meta)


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
    return application._pandas(frame, _nullable().get)
