"""A Spark DataFrame as a source, and a plan as a Spark function.

Only the DataFrame API and Spark's Arrow functions are used, so Spark Connect works too. What runs
on the executors is in `tasks`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.base.arrow import empty_table, map_types, polars_schema
from streamscale.base.fields import Fields
from streamscale.errors import ClusterError, UsageError, needing_extra
from streamscale.graph.signatures import conversions
from streamscale.io.source import HeldPiece, Piece, Source, check_distinct, recut
from streamscale.io.spark import tasks
from streamscale.runtime.executor import Job, Result, merge_in_tree

with needing_extra("spark", "A Spark DataFrame"):
    from pyspark.errors import PySparkException, PySparkTypeError
    from pyspark.sql import functions
    from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema, to_arrow_type

_SIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
}


class SparkFrame(Source):
    """A Spark DataFrame, whose structs Spark itself unnests, so that it reads only some fields.

    Instants are in UTC, as in a Parquet file, so the session's time zone changes no result.
    """

    is_remote = True

    def __init__(self, frame: Any, fields: Fields) -> None:
        check_distinct(names := frame.columns, "the Spark DataFrame")
        # Spark parses a name, and ignores its case. A position means one column.
        numbered = frame.toDF(*(f"_{place}" for place in range(len(names))))
        self._frame = numbered
        self._columns = {name: functions.col(f"_{place}") for place, name in enumerate(names)}
        self._arrow = _arrow_schema(names, frame.schema)
        if leaves := fields.leaves(polars_schema(self._arrow)):
            self._columns = {
                name: reduce(lambda x, key: x[key], leaf.path[1:], self._columns[leaf.path[0]])
                if leaf.dtype != pl.Null
                else functions.lit(None)
                for name, leaf in leaves.items()
            }
            self._arrow = _arrow_schema(list(leaves), self._selected(leaves).schema)
        self.schema = polars_schema(self._arrow)

    @property
    def arrow_schema(self) -> pa.Schema:
        return self._arrow

    @property
    def is_sequential(self) -> bool:
        return True

    def head(self, columns: Sequence[str]) -> Iterator[pl.Series]:
        return iter(())

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        """Bring the rows to this process, a partition at a time."""
        with _spark_errors():
            found = self._selected(columns).mapInArrow(tasks.packed, "batch binary")
            batches = (tasks.unpacked(row.batch) for row in found.toLocalIterator())
            tables = map(partial(tasks.as_table, self._schema_of(columns)), batches)
            yield from map(HeldPiece, recut(tables, rows))

    def reduce(
        self, job: Job[Result], task: Callable[[Piece], Any], columns: Sequence[str], rows: int
    ) -> Result | None:
        work = tasks.Parcel.of(tasks.Reduction(job, task, self._schema_of(columns), rows))
        with _spark_errors():
            found = (
                self._selected(columns)
                .mapInArrow(partial(tasks.gather, work), tasks.RESULTS)
                .repartition("lane")
                .sortWithinPartitions("lane", "partition")
                .mapInArrow(partial(tasks.merge, work), tasks.RESULTS)
                .collect()
            )
        results = (tasks.opened(row.result) for row in sorted(found, key=lambda row: row.lane))
        return merge_in_tree(results, job.merge, job.fan_in)

    def transformed(self, plan: Plan) -> Any:
        """Return a lazy DataFrame. Columns that only pass through never leave the JVM."""
        graph = plan.graph
        if plan.stage is not None:
            raise UsageError(
                "Spark transforms a partition at a time, but Window and Lag look across "
                "partitions. Pass the DataFrame to write or batches, which read it in this "
                "process, or write it to Parquet and pass the path."
            )
        layout = graph.layout(self.schema.names())
        conversions(graph, self.schema)
        frame, made = self._frame, {}
        if outputs := [column.name for column in graph.outputs]:
            reads = self._schema_of(graph.inputs)
            types = plan.table(empty_table(reads)).select(outputs).schema.types
            named = [(f"_{n}", map_types(x, _signed)) for n, x in enumerate(types)]
            result = from_arrow_schema(pa.schema(named), prefer_timestamp_ntz=True)
            gives = to_arrow_schema(result, timezone="UTC")
            work = tasks.Parcel.of(tasks.Transformation(plan.for_job(), reads, outputs, gives))

            def streamscale(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
                return tasks.transform(work, batches)

            function = functions.arrow_udf(streamscale, result)
            given = functions.struct(*self._numbered(graph.inputs))
            frame = frame.withColumn("made", function(given))
            made = {name: functions.col(f"made._{place}") for place, name in enumerate(outputs)}
        return frame.select(
            *((self._columns if x.is_raw else made)[x.name].alias(x.name) for x in layout)
        )

    def _numbered(self, names: Iterable[str]) -> list[Any]:
        return [self._columns[name].alias(f"_{place}") for place, name in enumerate(names)]

    def _selected(self, names: Iterable[str]) -> Any:
        return self._frame.select(*self._numbered(names))

    def _schema_of(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema(map(self._arrow.field, names))


def _arrow_schema(names: Sequence[str], fields: Any) -> pa.Schema:
    def arrow_type(dtype: Any) -> pa.DataType:
        try:
            return to_arrow_type(dtype, timezone="UTC")
        except PySparkTypeError:  # It is an interval of months, which can only pass through.
            return pa.month_day_nano_interval()

    return pa.schema(zip(names, (arrow_type(field.dataType) for field in fields), strict=True))


def _signed(dtype: pa.DataType) -> pa.DataType:
    """Return the type as Spark would read it from Parquet. It has no unsigned integers."""
    return _SIGNED.get(dtype, dtype)


@contextmanager
def _spark_errors() -> Iterator[None]:
    """Say what an executor lacks. Spark's other errors are about the user's own query."""
    try:
        yield
    except PySparkException as error:
        if not (missing := re.search("ModuleNotFoundError: (.*)", str(error))):
            raise
        raise ClusterError(
            f"Spark's executors cannot run the job: {missing[1]}. Install "
            "streamscale, and any module that defines your own steps, in their Python."
        ) from error
