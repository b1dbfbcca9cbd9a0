"""The public front: `fit`, `load` and `Scaler`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, Self, overload

import polars as pl

from streamscale import saved
from streamscale.backends.plan import Plan, Targets
from streamscale.backends.row import row_function
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.columns import require
from streamscale.base.options import Columns, flatten
from streamscale.base.storage import Location, PathLike, StorageOptions
from streamscale.errors import UsageError, counted, shown
from streamscale.feed.batches import Feeder, Schedule
from streamscale.feed.formats import Format, FormatName
from streamscale.feed.frames import Application
from streamscale.feed.in_memory import Matrices
from streamscale.fitting import run
from streamscale.fitting.fitted import Fit, Settings
from streamscale.fitting.incremental.codes import KeptCodes
from streamscale.fitting.incremental.update import extensible, merge, update
from streamscale.fitting.plan import folds
from streamscale.graph import Lookup
from streamscale.graph.codes import codes_of
from streamscale.graph.conversions import check_clocks
from streamscale.io.declared import hidden_zone
from streamscale.io.reading import Access, Condition, Size
from streamscale.io.source import Source, TableVersion
from streamscale.io.tables.write import TableHandle
from streamscale.io.writer.run import Written, write
from streamscale.reports import drift
from streamscale.reports.params import params
from streamscale.runtime.forks import (
    check_threads,
    has_lost_threads,
    needing_threads,
    needs_threads,
)
from streamscale.saved import version1
from streamscale.saved.cache import Cache
from streamscale.saved.files import Lineage, replacing
from streamscale.steps import Auto, Step

_ROUNDINGS = {"float32": pl.Float32(), "float64": pl.Float64(), None: None}


@needs_threads
def fit(
    source: Any,
    steps: Step | Sequence[Step] | None = None,
    *,
    where: Condition = None,
    exclude: Columns | None = None,
    weight: str | None = None,
    exact: bool = False,
    profile: bool = False,
    dtype: Literal["float32", "float64"] | None = None,
    cache: PathLike | None = None,
    keep_codes: "Scaler | None" = None,
    scheduler: Any = None,
    threads: int | None = None,
    memory: Size = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> "Scaler":
    """Learn the parameters of `steps` from the rows of `source` that pass `where`.

    With no steps, `Auto` picks one for each column. No step takes a column in `exclude`.
    `weight` names a column that says how many times each row counts.
    `exact` spends another pass on quantiles that equal NumPy's. `profile` gathers every
    statistic, for a richer `drift` and `report`. `dtype` is the type of scaled outputs.
    `cache` is a folder that spares a later fit the files that this one reads. Every category of
    the scaler `keep_codes` keeps its code. `memory`, such as "2GB", caps the process's peak.

    >>> from streamscale import MinMax
    >>> scaler = fit(pl.DataFrame({"x": [10, 20, 30]}), MinMax("x"))
    >>> scaler.transform_row({"x": 25})
    {'x': 0.75}
    """
    chosen = _listed(steps)
    if not isinstance(weight, str | None):
        raise UsageError(f"weight takes the name of a column, not {shown(weight)}.")
    rounding = _ROUNDINGS[options.one_of("dtype", dtype, *_ROUNDINGS)]
    settings = Settings(bool(exact), bool(profile), rounding)
    excluded = [] if exclude is None else list(flatten([exclude]))
    access = Access(where, scheduler, threads, progress, storage_options, memory)
    if not isinstance(keep_codes, Scaler | None):
        raise UsageError(f"keep_codes takes a Scaler, as from load, not {shown(keep_codes)}.")
    codes = KeptCodes(None if keep_codes is None else keep_codes._fit)
    with access.open(source, run.hints_for(chosen, excluded, codes), weight) as reading:
        passes = Cache(None if cache is None else Location.of(cache, storage_options), reading)
        scaler = Scaler(run.fit(reading, chosen, excluded, settings, codes, passes.gather))
    vars(scaler).update(files_read=passes.files_read, files_reused=passes.files_reused)
    return scaler


@needs_threads
def load(path: PathLike, *, storage_options: StorageOptions = None) -> "Scaler":
    """Open a saved scaler. Nothing in the file is run as code."""
    state, lineage = saved.load(Location.of(path, storage_options))
    return Scaler(state)._with_lineage(lineage)


class Scaler:
    """Frozen parameters, from `fit` or `load`. Immutable, picklable and safe across threads."""

    _lineage = Lineage()
    # How many files `fit` read, and how many it knew from its cache. Neither is saved.
    files_read: int | None = None
    files_reused: int | None = None

    def __init__(self, state: Fit) -> None:
        if isinstance(state, version1.State):  # An old pickle calls this.
            state = version1.upgraded(state)
        if not isinstance(state, Fit):
            raise UsageError(
                "A Scaler comes from streamscale.fit(data, steps) or streamscale.load(path)."
            )
        vars(self)["_fit"] = state

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            "A Scaler is immutable: update, merge, select and drop return new ones."
        )

    @needs_threads
    def __getstate__(self) -> tuple[bytes, dict[str, Step]]:
        """The saved file, and any of a user's steps whose options a file could not hold."""
        return saved.to_bytes(self._fit), saved.unsaved_steps(self._fit)

    def __setstate__(self, state: tuple[bytes, dict[str, Step]]) -> None:
        # A pool of processes hangs if its task cannot be unpickled, so `_fit` refuses instead.
        if not has_lost_threads():
            vars(self)["_fit"] = saved.from_bytes(*state)

    @cached_property
    def _fit(self) -> Fit:
        """Every scaler has its own, unless it was unpickled where Polars cannot work."""
        check_threads()
        raise AttributeError("_fit")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def rows(self) -> int:
        """How many rows were fitted on."""
        return self._fit.rows

    @property
    def passes(self) -> int:
        """How many times the fit read the data."""
        return self._fit.passes

    @property
    def tables(self) -> tuple[TableVersion, ...]:
        """Each version of a Delta or Iceberg table that rows were taken from."""
        return self._fit.tables

    @property
    @needs_threads
    def params(self) -> pl.DataFrame:
        """One row for each step and column, and for each group or element."""
        return params(self._fit)

    @property
    def input_columns(self) -> list[str]:
        """The columns that the features are made from, in the order of the fitted data."""
        return [name for name in self._fit.schema if name in self._fit.features.inputs]

    @property
    def output_columns(self) -> list[str]:
        """The features that the steps produce, in order. A target is never among them."""
        return [column.name for column in self._fit.features.outputs]

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column of codes, the rows of an embedding table for `format="dict"`."""
        return {name: codes.table_rows for name, codes in codes_of(self._fit.features).items()}

    @needs_threads
    def categories(self, column: str) -> list[Any]:
        """The values that have a code of their own, in code order."""
        lookups = {
            node.inputs[0].name: node.operation
            for node in self._fit.graph.nodes
            if isinstance(node.operation, Lookup)
        }
        require([column], lookups, "the scaler's encoded columns")
        return lookups[column].categories.drop_nulls().to_list()

    @overload
    def transform(
        self,
        data: pl.LazyFrame | PathLike,
        *,
        training: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> pl.LazyFrame: ...
    @overload
    def transform(self, data: pl.DataFrame, *, training: bool | None = None) -> pl.DataFrame: ...
    @overload
    def transform(
        self, data: Any, *, training: bool | None = None, storage_options: StorageOptions = None
    ) -> Any: ...
    def transform(
        self, data: Any, *, training: bool | None = None, storage_options: StorageOptions = None
    ) -> Any:
        """Apply the parameters. The kind that came in goes out; a path gives a `LazyFrame`.

        Data that holds the target gets out-of-fold values, so no row is encoded by its own target.
        `training=True` forces those, and `training=False` the values that are served.
        """
        check_threads()
        hints, training = self._fit.hints, _checked_training(training)
        return Application(self._plan, self._orders, hints, storage_options, training)(data)

    @needs_threads
    def inverse_transform(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """Undo `transform`. An unknown or infrequent category comes back as null."""
        plan, graph = self._plan.inverse, self._fit.graph
        whole = (order for order in self._orders if graph.inputs.keys() <= {*order})
        orders = [[column.name for column in graph.layout(order)] for order in whole]
        return Application(plan, orders, self._fit.inverse_hints, storage_options)(data)

    def transform_row(
        self, record: Mapping[str, Any], *, training: bool | None = None
    ) -> dict[str, Any]:
        """Transform one record in plain Python, to the same bits as `transform`."""
        return self._row(record, training if training is None else _checked_training(training))

    def to_matrix(self, data: Any, *, training: bool | None = None) -> Array:
        """The `output_columns` of a frame, a record or a list of records, with NaN for missing."""
        return self._matrices.dense(data, _checked_training(training))

    def batches(
        self,
        source: Any,
        batch_size: int,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        training: bool | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        epoch: int = 0,
        shard: tuple[int, int] | None = None,
        drop_last: bool = False,
        buffer_rows: int | None = None,
        format: FormatName = "polars",
        label: str | None = None,
        threads: int | None = None,
        memory: Size = None,
        storage_options: StorageOptions = None,
    ) -> Iterator[Any]:
        """Transformed batches of `batch_size` rows, the last perhaps shorter, for a training loop.

        They come in order, or with `shuffle` in an order that `seed` and `epoch` fix.
        `shard=(index, count)` gives one of `count` equal shares of the rows. With `label`, each
        item is `(features, labels)`.
        """
        schedule = Schedule.of(batch_size, shuffle, seed, epoch, shard, drop_last, buffer_rows)
        training = _checked_training(training)
        access = Access(where, threads=threads, storage_options=storage_options, memory=memory)
        with access.open(source, self._fit.hints) as reading:
            self._check_clocks(reading.source)
            is_shared = schedule.shard is not None and schedule.shard.among > 1
            kept = (reading.sharded() if is_shared else reading).where
            given = format, self._plan, reading.source, kept, _names(columns)
            form = Format.of(*given, label=label, training=training, dtype=self._fit.settings.dtype)
        return needing_threads(
            iter(Feeder(reading.source, form, schedule, threads, reading.executor.memory))
        )

    def write(
        self,
        source: Any,
        dest: PathLike | TableHandle,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        inverse: bool = False,
        training: bool | None = None,
        mode: Literal["error", "overwrite", "resume"] = "error",
        compression: str | None = "zstd",
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> Written:
        """Write the transformed source as a Parquet lake with the same folders, or as a table."""
        hints = self._fit.inverse_hints if inverse else self._fit.hints
        access = Access(where, scheduler, threads, progress, storage_options, memory)
        with access.open(source, hints) as reading:
            self._check_clocks(reading.source)
            return write(
                self._plan_for(reading.source.schema, training),
                reading,
                dest,
                columns=_names(columns),
                inverse=bool(inverse),
                mode=mode,
                compression=compression,
                storage_options=storage_options,
            )

    @needs_threads
    def select(self, *columns: Columns) -> Self:
        """A scaler for just these input columns."""
        kept = self._fit.keeping(self._fit.matching(columns))
        return type(self)(kept)._with_lineage(self._lineage)

    @needs_threads
    def drop(self, *columns: Columns) -> Self:
        """A scaler for all but these input columns."""
        others = set(self._fit.schema) - self._fit.matching(columns)
        return type(self)(self._fit.keeping(others))._with_lineage(self._lineage)

    @needs_threads
    def update(
        self,
        source: Any,
        *,
        where: Condition = None,
        new_categories: Literal["append", "ignore"] = "append",
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """A scaler that has also seen `source`. Files that it took before are not read again."""
        may_grow = options.one_of("new_categories", new_categories, "append", "ignore") == "append"
        earlier = extensible(self._fit)
        access = Access(where, scheduler, threads, progress, storage_options, memory)
        with access.open(source, self._fit.hints, self._fit.weight) as reading:
            self._check_clocks(reading.source)
            updated = update(earlier, reading, may_grow=may_grow)
        return type(self)(updated)._with_lineage(self._lineage.grown())

    @needs_threads
    def merge(self, other: "Scaler") -> Self:
        """A scaler for the data of both. This one's category codes stay as they are."""
        if not isinstance(other, Scaler):
            raise UsageError(f"merge takes another Scaler, not a {type(other).__name__}.")
        merged = merge(self._fit, other._fit)
        return type(self)(merged)._with_lineage(self._lineage.grown(other._lineage))

    def drift(
        self,
        source: Any,
        *,
        threshold: float = 0.1,
        new_only: bool = False,
        where: Condition = None,
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> pl.DataFrame:
        """Compare new data with what was fitted, in one pass: one row a column.

        With `new_only`, the files that the fit took rows from are not read.
        """
        threshold = options.number("threshold", threshold)
        access = Access(where, scheduler, threads, progress, storage_options, memory)
        with access.open(source, self._fit.hints) as reading:
            self._check_clocks(reading.source)
            return drift.measure(self._fit, reading, threshold, new_only=bool(new_only))

    @needs_threads
    def report(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one self-contained HTML page about the fit."""
        from streamscale.reports.html import page

        with replacing(Location.of(path, storage_options), "report") as file:
            file.write(page(self._fit).encode())

    @needs_threads
    def to_sql(self, table: str, dialect: str = "duckdb") -> str:
        """A `SELECT` on `table` that gives the transformed columns."""
        from streamscale.backends.sql import to_sql

        return to_sql(self._fit.graph, self._fit.schema, table, dialect)

    @needs_threads
    def to_onnx(self, *, matrix: bool = False) -> Any:
        """An `onnx.ModelProto` with a tensor for each column, or one `matrix` of the outputs."""
        from streamscale.backends.onnx import to_onnx

        dtype = self._matrices.dtype if options.flag("matrix", matrix) else None
        return to_onnx(self._fit.features, self.input_columns, dtype)

    @needs_threads
    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one file, atomically. Refuses to undo another job's update of that file."""
        saved.save(self._fit, Location.of(path, storage_options), self._lineage)

    def __repr__(self) -> str:
        columns = f"{len(self.input_columns):,} columns in, {len(self.output_columns):,} out"
        return f"<Scaler: {columns}, fitted on {counted(self.rows, 'row')}>"

    @needs_threads
    def _repr_html_(self) -> str:
        from streamscale.reports.html import fragment

        return fragment(self._fit)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(
            self._fit.graph, None, Targets(self._fit.targets, partial(folds.audit, self._fit))
        )

    @cached_property
    def _row(self) -> Callable[[Mapping[str, Any], bool | None], dict[str, Any]]:
        return row_function(self._plan)

    @cached_property
    def _matrices(self) -> Matrices:
        return Matrices(self._plan, self._fit.settings.dtype, self._orders)

    @cached_property
    def _orders(self) -> list[list[str]]:
        """What the columns of an array may stand for. Its width tells which."""
        unweighted = [name for name in self._fit.schema if name != self._fit.weight]
        with_targets = [name for name in self._fit.schema if name in self._fit.graph.inputs]
        return [self.input_columns, with_targets, unweighted, list(self._fit.schema)]

    def _plan_for(self, names: Collection[str], training: bool | None) -> Plan:
        return self._plan.for_data(names, _checked_training(training))

    def _check_clocks(self, source: Source) -> None:
        check_clocks(self._fit.graph, lambda column: hidden_zone(source, column))

    def _with_lineage(self, lineage: Lineage) -> Self:
        """For a scaler that has only just been made."""
        vars(self)["_lineage"] = lineage
        return self


def _listed(steps: Step | Sequence[Step] | None) -> list[Step]:
    if steps is None:
        return [Auto()]
    listed = list(steps) if isinstance(steps, list | tuple) else [steps]
    chosen = [step for step in listed if isinstance(step, Step)]
    if not chosen or len(chosen) < len(listed):
        raise UsageError(
            f"steps takes a step, such as Standard('age'), or a list of them; not {shown(steps)}."
        )
    return chosen


def _checked_training(training: bool | None) -> bool | None:
    return None if training is None else options.flag("training", training)


def _names(columns: str | Sequence[str] | None) -> list[str] | None:
    return None if columns is None else [columns] if isinstance(columns, str) else list(columns)
