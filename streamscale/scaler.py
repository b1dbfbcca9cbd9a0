"""The library's entry points: `fit`, `load` and `Scaler`."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from time import monotonic
from typing import Any, Literal, NoReturn, Self, overload

import polars as pl

from streamscale import saved
from streamscale.backends.plan import Plan, Targets
from streamscale.backends.row import as_dict, row_function
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.columns import require
from streamscale.base.durations import Duration
from streamscale.base.options import Columns, flatten
from streamscale.base.storage import Location, PathLike, StorageOptions
from streamscale.errors import UsageError, counted, shown, warn
from streamscale.feed import Feeder, Schedule
from streamscale.feed.formats import Format, FormatName
from streamscale.feed.frames import Application
from streamscale.feed.shards import in_fixed_order
from streamscale.feed.sparse import through_packed
from streamscale.feed.to_matrix import Matrices
from streamscale.fitting import run, sparse, watch
from streamscale.fitting.clock import Timing
from streamscale.fitting.fitted import Fit, Settings
from streamscale.fitting.incremental.codes import KeptCodes
from streamscale.fitting.incremental.update import extensible, merge, update
from streamscale.fitting.options import taking_recipes
from streamscale.fitting.packed import names_in, unpacked
from streamscale.fitting.plan import folds
from streamscale.graph import Lookup
from streamscale.graph.axes import check_axes
from streamscale.graph.codes import codes_of
from streamscale.graph.signatures import check_clocks
from streamscale.history import History, history_of, records_in
from streamscale.io.reading import Access, Condition, Size
from streamscale.io.source import Source, TableVersion, is_duckdb, is_spark
from streamscale.io.sparse import check_dense_width, check_width, is_sparse
from streamscale.io.writer import Written, write
from streamscale.io.writer.sink import names_arrays
from streamscale.io.writer.table import TableHandle
from streamscale.past.start import NoHistory, Start
from streamscale.reports import drift
from streamscale.reports.params import params
from streamscale.runtime.forks import (
    check_threads,
    has_lost_threads,
    needing_threads,
    needs_threads,
)
from streamscale.runtime.progress import log
from streamscale.saved import version1
from streamscale.saved.cache import Cache, can_serve
from streamscale.saved.files import Lineage, check_replaceable, replacing
from streamscale.saved.history import StoredHistory
from streamscale.steps import Step, for_sparse, on_packed, steps_from

_ROUNDINGS = {"float32": pl.Float32(), "float64": pl.Float64(), None: None}


@needs_threads
@taking_recipes
def fit(
    source: Any,
    steps: Step | Sequence[Step] | None = None,
    *,
    where: Condition = None,
    exclude: Columns | None = None,
    weight: str | None = None,
    time: str | None = None,
    label_delay: Duration | None = None,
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
    """Learn the parameters of some steps from a source, and return them as a `Scaler`.

    Args:
        source: A path, URL or glob, a list of them, a table, a frame, an array or a stream.
        steps: A step, a list of steps that apply in order, or a recipe. The default is `Auto()`.
        where: A SQL condition or a row-wise Polars expression that picks the rows to fit.
        exclude: Columns that no step may take.
        weight: The name of a column that says how many times each row counts.
        time: The name of the column of each row's time: dates, timestamps, their text or numbers.
        label_delay: How long after a row its target becomes known, such as "7d".
        exact: Whether to spend another pass on quantiles that equal NumPy's.
        profile: Whether to gather every statistic, for a richer `drift` and `report`.
        dtype: The type of scaled outputs. By default float32 stays so, and the rest is float64.
        cache: A folder of stored statistics, which spares later fits the files that this one reads.
        keep_codes: An earlier scaler, whose categories keep their codes.
        scheduler: A `distributed.Client`, or a scheduler's address. By default threads do the work.
        threads: The most threads to use. The default is one for each core.
        memory: A cap on the peak memory of the process, or of each worker, such as "2GB".
        progress: Whether to show a bar. By default one is shown in a terminal or a notebook.
        storage_options: Options for fsspec, such as credentials.

    >>> import polars as pl, streamscale as ss
    >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
    >>> scaler.transform_row({"x": 25})
    {'x': 0.75}
    """
    started, chosen = monotonic(), steps_from(steps)
    if not isinstance(weight, str | None):
        raise UsageError(f"weight takes the name of a column, not {shown(weight)}.")
    timing = Timing.of(time, label_delay)
    rounding = _ROUNDINGS[options.one_of("dtype", dtype, *_ROUNDINGS)]
    settings = Settings(bool(exact), bool(profile), rounding)
    excluded = [] if exclude is None else list(flatten([exclude]))
    access = Access(where, scheduler, threads, progress, storage_options, memory)
    if not isinstance(keep_codes, Scaler | None):
        raise UsageError(f"keep_codes takes a Scaler, as from load, not {shown(keep_codes)}.")
    codes = None if keep_codes is None else KeptCodes(keep_codes._fit)
    with access.open(source, run.hints_for(chosen, excluded, codes, time), weight) as reading:
        files = read = sum(file.rows > 0 for file in reading.source.files)
        place = None if cache is None else Location.of(cache, storage_options)
        if reading.source.sparse:
            if timing:
                raise UsageError("time names a column of a table, but the source is sparse.")
            scaler = Scaler(sparse.fit(reading, for_sparse(chosen), excluded, settings, on_packed))
        elif place is None or not can_serve(reading):
            scaler = Scaler(run.fit(reading, chosen, excluded, settings, codes, timing=timing))
        else:
            cached = Cache(place)
            scaler = Scaler(
                run.fit(reading, chosen, excluded, settings, codes, cached.gather, timing)
            )
            read = cached.files_read
    vars(scaler).update(files_read=read, files_reused=files - read)
    log("Fitted", started, rows=scaler.rows, passes=scaler.passes, files=files, reused=files - read)
    return scaler


@needs_threads
def load(path: PathLike, *, storage_options: StorageOptions = None) -> "Scaler | Any":
    """Open a saved scaler, or a saved `History`. Nothing in the file is run as code.

    Args:
        path: The path or URL of a file that `Scaler.save` or `History.save` wrote.
        storage_options: Options for fsspec, such as credentials.

    >>> import polars as pl, streamscale as ss
    >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     scaler.save(f"{folder}/x.scaler")
    ...     ss.load(f"{folder}/x.scaler")
    <Scaler: 1 columns in, 1 out, fitted on 3 rows>
    """
    state, lineage = saved.load(Location.of(path, storage_options))
    if isinstance(state, StoredHistory):
        return History(state)
    return Scaler(state)._with_lineage(lineage)


class Scaler:
    """A set of fitted parameters. It is immutable, picklable and safe to share between threads.

    Get one from `fit` or `load`, rather than by calling this class.

    Args:
        state: The result of a fit, which is not public.

    >>> import polars as pl, streamscale as ss
    >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
    >>> scaler.params.select("step", "center", "scale").rows()
    [('min_max', 10.0, 20.0)]
    """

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
        vars(self)["_state"] = state

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            "A Scaler is immutable: update, merge, select and drop return new ones."
        )

    @needs_threads
    def __getstate__(self) -> tuple[bytes, dict[str, Step]]:
        """Return the saved file's bytes, and the user's steps whose options it could not hold."""
        return saved.to_bytes(self._state), saved.unsaved_steps(self._state)

    def __setstate__(self, state: tuple[bytes, dict[str, Step]]) -> None:
        # A pool of processes hangs if its task cannot be unpickled, so `_state` refuses instead.
        if not has_lost_threads():
            vars(self)["_state"] = saved.from_bytes(*state)

    @cached_property
    def _state(self) -> Fit:
        """The fitted state, which `__init__` and `__setstate__` store under this name.

        This body runs only if neither did. It refuses a scaler that was unpickled where Polars
        cannot work, and so has no fit.
        """
        check_threads()
        raise AttributeError("_state")

    @cached_property
    def _fit(self) -> Fit:
        """The state by named columns. That of a wide sparse matrix is slow to make."""
        return unpacked(self._state)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def rows(self) -> int:
        """The number of rows that were fitted."""
        return self._state.rows

    @property
    def passes(self) -> int:
        """The number of times that the fit read the data."""
        return self._state.passes

    @property
    def tables(self) -> tuple[TableVersion, ...]:
        """The versions of Delta or Iceberg tables that rows were taken from."""
        return self._state.tables

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save`, such as a commit. Scalers that are made from this keep it."""
        return dict(json.loads(self._state.metadata))

    @property
    @needs_threads
    def params(self) -> pl.DataFrame:
        """The parameters as a frame, with a row for each step and column, group or element."""
        return params(self._state)

    @property
    def input_columns(self) -> list[str]:
        """The columns that the features are made from, in the order of the fitted data."""
        if self._state.is_packed:
            return names_in(self._state)
        return [name for name in self._fit.schema if name in self._fit.features.inputs]

    @property
    def output_columns(self) -> list[str]:
        """The features that the steps produce, in order. A target is never among them."""
        if self._state.is_packed:
            return names_in(self._state)
        return [column.name for column in self._fit.features.outputs]

    @property
    def cardinalities(self) -> dict[str, int]:
        """The number of rows that each column of codes needs in an embedding table."""
        return {name: codes.table_rows for name, codes in codes_of(self._state.features).items()}

    @needs_threads
    def categories(self, column: str) -> list[Any]:
        """Return the values that have a code of their own, in the order of their codes.

        Args:
            column: The name of a column that `OneHot` or `Ordinal` encoded.

        >>> import polars as pl, streamscale as ss
        >>> ss.fit(pl.DataFrame({"tree": ["oak", "ash"]}), ss.Ordinal()).categories("tree")
        ['ash', 'oak']
        """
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
        history: History | None = None,
        storage_options: StorageOptions = None,
    ) -> pl.LazyFrame: ...
    @overload
    def transform(
        self, data: pl.DataFrame, *, training: bool | None = None, history: History | None = None
    ) -> pl.DataFrame: ...
    @overload
    def transform(
        self,
        data: Any,
        *,
        training: bool | None = None,
        history: History | None = None,
        storage_options: StorageOptions = None,
    ) -> Any: ...
    def transform(
        self,
        data: Any,
        *,
        training: bool | None = None,
        history: History | None = None,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Apply the parameters, and return the same kind of data. A path gives a `LazyFrame`.

        Args:
            data: A frame, an array, a path or a stream. Columns that no step takes pass through.
            training: True forces out-of-fold target encodings, and False the served ones. By
                default, data that holds the target gets out-of-fold values.
            history: The rows that came before the data, for its windows and lags.
            storage_options: Options for fsspec, such as credentials.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.transform(pl.DataFrame({"x": [15, 40]}))["x"].to_list()
        [0.25, 1.5]
        """
        check_threads()
        start = self._start(history, data)
        by_name = partial(self._transformed, _checked_training(training), start, storage_options)
        if self._state.is_packed:
            return through_packed(self._packed_plan, by_name, data)
        return by_name(data)

    def _transformed(
        self, training: bool | None, start: Start | None, options: StorageOptions, data: Any
    ) -> Any:
        return Application(self._plan, self._orders, self._fit.hints, options, training, start)(
            data
        )

    @needs_threads
    def inverse_transform(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """Undo `transform`. An unknown or infrequent category comes back as null.

        Args:
            data: Transformed data, of any kind that `transform` takes.
            storage_options: Options for fsspec, such as credentials.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.inverse_transform(pl.DataFrame({"x": [0.25]}))["x"].to_list()
        [15.0]
        """
        by_name = partial(self._restored, storage_options)
        if self._state.is_packed:
            return through_packed(self._packed_plan.inverse, by_name, data)
        return by_name(data)

    def _restored(self, storage_options: StorageOptions, data: Any) -> Any:
        plan, graph = self._plan.inverse, self._fit.graph
        whole = (order for order in self._orders if graph.inputs.keys() <= {*order})
        orders = [[column.name for column in graph.layout(order)] for order in whole]
        taken, made = list(self._fit.taken), {column.name for column in graph.outputs}
        if taken and (made & self._fit.targets).issuperset(taken):
            orders.insert(0, taken)  # Predictions come without the target's windows.
        return Application(plan, orders, self._fit.inverse_hints, storage_options)(data)

    def transform_row(
        self,
        record: Mapping[str, Any],
        *,
        training: bool | None = None,
        history: History | None = None,
    ) -> dict[str, Any]:
        """Transform one record in plain Python, to the same bits as `transform`.

        Args:
            record: A mapping from names to values. Keys that no step takes pass through.
            training: As for `transform`.
            history: The rows that came before. A scaler with windows or lags needs it.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.transform_row({"id": 7, "x": 15})
        {'id': 7, 'x': 0.25}
        """
        training = training if training is None else _checked_training(training)
        record = self._fit.fields.of_record(record)
        if history is not None or self._plan.stage is not None:
            [record] = self._with_past([as_dict(record)], history)
        return self._row(record, training)

    def to_matrix(
        self, data: Any, *, training: bool | None = None, history: History | None = None
    ) -> Array:
        """Return the `output_columns` as one NumPy matrix, with NaN for a missing value.

        Args:
            data: A frame, an array, a record or a list of records.
            training: As for `transform`.
            history: As for `transform`. With windows or lags, records need it.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.to_matrix([{"x": 15}, {"x": None}]).tolist()
        [[0.25], [nan]]
        """
        training = _checked_training(training)
        if self._state.is_packed and is_sparse(data):
            matrix: Array = self.transform(data).toarray()
            return matrix
        if self._plan.stage is not None and (records := records_in(data)) is not None:
            records = list(map(self._fit.fields.of_record, records))
            return self._matrices.dense(self._with_past(records, history), training)
        return self._matrices.dense(data, training, self._start(history, data))

    def history(
        self,
        source: Any = None,
        *,
        lateness: Duration | None = None,
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> History:
        """Return just those rows of a source that the windows and lags of later rows can reach.

        Args:
            source: Any source that `streamscale.fit` takes. Without one, the history is empty.
            lateness: How far before the latest rows a row may still lie. The default is a day, or
                the longest window if that is shorter.
            scheduler, threads, memory, progress, storage_options: As for `streamscale.fit`.

        >>> import polars as pl, streamscale as ss
        >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
        >>> scaler = ss.fit(log, ss.Window("x", over=2), time="day")
        >>> scaler.transform_row({"day": 4, "x": 0}, history=scaler.history(log))
        {'day': 4, 'x': 0, 'x_mean_2': 40.0}
        """
        check_threads()
        if (stage := self._plan.stage) is None or (clock := self._fit.clock) is None:
            raise UsageError("The scaler has no windows or lags, so it needs no history.")
        if source is None:
            return history_of(stage, clock, None, lateness)
        access = Access(None, scheduler, threads, progress, storage_options, memory)
        with access.open(source, self._fit.hints) as reading:
            check_clocks(stage.before, reading.source.hidden_zone)
            return history_of(stage, clock, reading, lateness)

    def batches(
        self,
        source: Any,
        batch_size: int,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        training: bool | None = None,
        history: History | None = None,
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
        """Iterate over transformed batches, for a training loop.

        Args:
            source: Any source that `streamscale.fit` takes.
            batch_size: The number of rows in a batch. The last may have fewer.
            where: A SQL condition or a row-wise Polars expression that picks the rows.
            columns: The input columns to take. The default is all of them.
            training, history: As for `transform`.
            shuffle: Whether the rows come in a random order, rather than in their own.
            seed: The seed of the shuffle. Without one, each call has another order.
            epoch: The epoch's number. Each gives another order for the same seed.
            shard: `(index, count)` gives one of `count` equal shares of the rows.
            drop_last: Whether to drop a short last batch, so that all shards have as many.
            buffer_rows: How many rows a shuffle holds in memory. The rest wait on disk.
            format: "polars", "arrow", "numpy", "sparse" or "dict".
            label: The name of a column. With one, each item is `(features, labels)`.
            threads, memory, storage_options: As for `streamscale.fit`.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> rows = pl.DataFrame({"x": [10, 15, 30], "y": [0, 1, 1]})
        >>> for features, labels in scaler.batches(rows, 2, format="numpy", label="y"):
        ...     print(features.tolist(), labels.tolist())
        [[0.0], [0.25]] [0, 1]
        [[1.0]] [1]
        """
        self._check_width(source, columns)
        schedule = Schedule.of(batch_size, shuffle, seed, epoch, shard, drop_last, buffer_rows)
        training = _checked_training(training)
        access = Access(where, None, threads, None, storage_options, memory, self._start(history))
        if schedule.shard:
            source = in_fixed_order(source, is_shuffled=shuffle)
        with access.open(source, self._fit.hints) as reading:
            self._check_source(reading.source)
            own = reading.sharded() if schedule.shard else reading
            given = format, self._plan, own, _names(columns)
            form = Format.of(*given, label=label, training=training, dtype=self._fit.settings.dtype)
        # The source outlives the executor that opened it. The feeder reads on threads of its own.
        feeder = Feeder(form.source, form, schedule)
        return needing_threads(feeder.items(threads, reading.executor.memory))

    def write(
        self,
        source: Any,
        dest: PathLike | TableHandle,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        inverse: bool = False,
        training: bool | None = None,
        history: History | None = None,
        mode: Literal["error", "overwrite", "resume"] = "error",
        compression: str | None = "zstd",
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> Written:
        """Write the transformed source as a Parquet lake with the same folders, a table or arrays.

        Args:
            source: Any source that `streamscale.fit` takes.
            dest: A folder's path or URL, or a table from `streamscale.delta` or `iceberg`. A name
                that ends in `.zarr` or `.npy` gets arrays.
            where: A SQL condition or a row-wise Polars expression that picks the rows.
            columns: The input columns to take. The default is all of them.
            inverse: Whether to undo the transform instead.
            training, history: As for `transform`.
            mode: "error" refuses a destination that has files, "overwrite" replaces it, and
                "resume" writes only what is missing or out of date.
            compression: A Parquet codec, perhaps with a level, as in "zstd:9".
            scheduler, threads, memory, progress, storage_options: As for `streamscale.fit`.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     scaler.write(pl.DataFrame({"x": [15, 40]}), f"{folder}/scaled")
        Written(files=1, skipped=0, rows=2)
        """
        self._check_width(source, columns)
        hints = self._fit.inverse_hints if inverse else self._fit.hints
        started, start = monotonic(), self._start(history)
        access = Access(where, scheduler, threads, progress, storage_options, memory, start)
        with access.open(source, hints) as reading:
            if names_arrays(dest):
                from streamscale.io.arrays import write as arrays

                writer = partial(arrays.write, source)
            else:
                self._check_source(reading.source)
                writer = partial(write)
            written = writer(
                self._plan_for(reading.source.schema, training),
                reading,
                dest,
                columns=_names(columns),
                inverse=bool(inverse),
                mode=mode,
                compression=compression,
                storage_options=storage_options,
            )
        log("Wrote", started, files=written.files, skipped=written.skipped, rows=written.rows)
        return written

    @needs_threads
    def select(self, *columns: Columns) -> Self:
        """Return a scaler for just some of the input columns.

        Args:
            *columns: Names, selectors or lists of them.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"a": [1, 2], "b": [3, 4]}), ss.MinMax())
        >>> scaler.select("a").output_columns
        ['a']
        """
        kept = self._fit.keeping(self._fit.matching(columns))
        return self._child(kept, self._lineage)

    @needs_threads
    def drop(self, *columns: Columns) -> Self:
        """Return a scaler for all but some of the input columns.

        Args:
            *columns: Names, selectors or lists of them.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"a": [1, 2], "b": [3, 4]}), ss.MinMax())
        >>> scaler.drop("a").output_columns
        ['b']
        """
        others = set(self._fit.schema) - self._fit.matching(columns)
        return self._child(self._fit.keeping(others), self._lineage)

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
        """Return a scaler that has also seen a source. Files that it took before are skipped.

        Args:
            source: Any source that `streamscale.fit` takes.
            where: A SQL condition or a row-wise Polars expression that picks the rows.
            new_categories: "append" gives them new codes, and "ignore" keeps the same outputs.
            scheduler, threads, memory, progress, storage_options: As for `streamscale.fit`.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.update(pl.DataFrame({"x": [50]})).transform_row({"x": 20})
        {'x': 0.25}
        """
        may_grow = options.one_of("new_categories", new_categories, "append", "ignore") == "append"
        started, earlier = monotonic(), extensible(self._state)
        access = Access(where, scheduler, threads, progress, storage_options, memory)
        with access.open(source, self._state.hints, earlier.weight) as reading:
            if earlier.is_packed and not sparse.can_pack(reading):
                earlier = extensible(self._fit)
            check_clocks(earlier.graph, reading.source.hidden_zone)
            updated = update(earlier, reading, may_grow=may_grow)
        log("Updated", started, added=updated.rows - self.rows, rows=updated.rows)
        return self._child(updated, self._lineage.grown())

    @needs_threads
    def merge(self, other: "Scaler") -> Self:
        """Return a scaler for the data of both. This one's category codes stay as they are.

        Args:
            other: A scaler that was fitted with the same steps on other rows.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> scaler.merge(ss.fit(pl.DataFrame({"x": [0, 50]}), ss.MinMax("x"))).rows
        5
        """
        if not isinstance(other, Scaler):
            raise UsageError(f"merge takes another Scaler, not a {type(other).__name__}.")
        are_packed = self._state.is_packed and other._state.is_packed
        if are_packed:
            check_width(len(other.input_columns), [len(self.input_columns)])
        merged = merge(self._state, other._state) if are_packed else merge(self._fit, other._fit)
        return self._child(merged, self._lineage.grown(other._lineage))

    def drift(
        self,
        source: Any,
        *,
        threshold: float | Mapping[str, float] = 0.1,
        new_only: bool = False,
        html: PathLike | None = None,
        where: Condition = None,
        scheduler: Any = None,
        threads: int | None = None,
        memory: Size = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> pl.DataFrame:
        """Compare new data with the fitted data in one pass, and return a row for each column.

        Args:
            source: Any source that `streamscale.fit` takes.
            threshold: The size of a change, as a share, past which a column has drifted. A dict
                gives one for each of some columns, and for the rest under `"*"`.
            new_only: Whether to skip the files that the fit took rows from.
            html: A path or URL for a page that draws the new periods among the fitted ones.
            where: A SQL condition or a row-wise Polars expression that picks the rows.
            scheduler, threads, memory, progress, storage_options: As for `streamscale.fit`.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": range(1000)}), ss.Robust("x"))
        >>> scaler.drift(pl.DataFrame({"x": range(500, 1500)})).select("column", "drifted").rows()
        [('x', True)]
        """
        self._check_width(source, None)
        thresholds = drift.Thresholds(threshold)
        if page := None if html is None else Location.of(html, storage_options):
            check_replaceable(page, "report")
        access = Access(where, scheduler, threads, progress, storage_options, memory)
        with access.open(source, self._fit.hints) as reading:
            self._check_source(reading.source)
            found = drift.measure(self._fit, reading, thresholds, new_only=bool(new_only))
        if page:
            from streamscale.reports.drift.page import drawn

            with replacing(page, "report") as file:
                file.write(drawn(found).encode())
        return found.table

    @needs_threads
    def report(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one self-contained HTML page about the fit.

        Args:
            path: The page's path or URL. It never replaces a data file.
            storage_options: Options for fsspec, such as credentials.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     scaler.report(f"{folder}/fit.html")
        """
        from streamscale.reports.html import page

        with replacing(Location.of(path, storage_options), "report") as file:
            file.write(page(self._fit).encode())

    @needs_threads
    def to_sql(self, table: str, dialect: str = "duckdb") -> str:
        """Return a `SELECT` that gives the transformed columns.

        Args:
            table: The name of the table to select from. Dots part a schema from a table.
            dialect: The database, such as "duckdb", "postgres" or "spark".

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> 'FROM "sales"' in scaler.to_sql("sales")
        True
        """
        from streamscale.backends.sql import to_sql

        return to_sql(self._fit.graph, self._fit.schema, table, dialect)

    @needs_threads
    def to_onnx(self, *, matrix: bool = False) -> Any:
        """Return the transform as an `onnx.ModelProto`, with a tensor for each column.

        Args:
            matrix: Whether the model has one output, a matrix of the `output_columns`.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> [output.name for output in scaler.to_onnx(matrix=True).graph.output]
        ['features']
        """
        from streamscale.backends.onnx import to_onnx

        dtype = self._matrices.dtype if options.flag("matrix", matrix) else None
        return to_onnx(self._fit.features, self.input_columns, dtype)

    def to_torch(self) -> Any:
        """Return the numeric steps as a `torch.nn.Module`, whose buffers are the parameters.

        It takes a tensor, or a dict with one for each column, and its `inverse` undoes it.

        >>> import numpy as np, streamscale as ss
        >>> scaler = ss.fit(np.arange(24).reshape(2, 3, 4), ss.MaxAbs(axis=1))
        >>> scaler.to_torch().state_dict()["steps.0.scale"].tolist()  # doctest: +SKIP
        [[15.0], [19.0], [23.0]]
        """
        from streamscale.backends.torch import Transform

        return Transform(self._fit.features, self._orders, self._fit.settings.dtype)

    @needs_threads
    def save(
        self,
        path: PathLike,
        *,
        metadata: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write the scaler to one file, atomically. It refuses to undo another job's update.

        Args:
            path: The file's path or URL. It never replaces a data file.
            metadata: Names with values that JSON can hold, to save in place of the scaler's own.
            storage_options: Options for fsspec, such as credentials.

        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.MinMax("x"))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     scaler.save(f"{folder}/x.scaler")
        """
        state = self._state
        if metadata is not None:
            state = replace(state, metadata=saved.metadata_text(metadata))
        saved.save(state, Location.of(path, storage_options), self._lineage)

    def __repr__(self) -> str:
        columns = f"{len(self.input_columns):,} columns in, {len(self.output_columns):,} out"
        return f"<Scaler: {columns}, fitted on {counted(self.rows, 'row')}>"

    @needs_threads
    def _repr_html_(self) -> str:
        from streamscale.reports.html import fragment

        return fragment(self._fit)

    @cached_property
    def _plan(self) -> Plan:
        targets = Targets(self._fit.targets, partial(folds.audit, self._fit))
        return Plan(self._fit.graph, targets=targets)

    @cached_property
    def _packed_plan(self) -> Plan:
        return Plan(self._state.graph)

    @cached_property
    def _row(self) -> Callable[[Mapping[str, Any], bool | None], dict[str, Any]]:
        return row_function(self._plan)

    @cached_property
    def _matrices(self) -> Matrices:
        return Matrices(self._plan, self._fit.settings.dtype, self._orders, self._fit.fields)

    @cached_property
    def _orders(self) -> list[list[str]]:
        """The lists of names that an array's columns may have. The array's width picks one."""
        unweighted = [name for name in self._fit.schema if name != self._fit.weight]
        with_targets = [name for name in self._fit.schema if name in self._fit.graph.inputs]
        return [self.input_columns, with_targets, unweighted, list(self._fit.schema)]

    def _plan_for(self, names: Collection[str], training: bool | None) -> Plan:
        return self._plan.for_data(names, _checked_training(training))

    def _check_width(self, source: Any, columns: Sequence[str] | None) -> None:
        """Refuse to make a wide sparse matrix dense, before the slow work of naming its columns."""
        first = source[0] if isinstance(source, list | tuple) and source else source
        if is_sparse(first) and columns is None:
            check_dense_width(first.shape[-1])

    def _start(self, history: History | None, data: object = None) -> Start | None:
        """Return the rows that come before the data. Without windows or lags, none count."""
        history = _checked_history(history)
        if self._state.clock is None or (stage := self._plan.stage) is None:
            return None
        if history is not None:
            return history._snapshot(stage)
        if _is_one_row(data):
            warn(
                "The data has one row and no history, so its windows are empty and its lags are "
                "missing. To serve it, pass history=scaler.history(log)."
            )
            return None
        return self._no_history

    @cached_property
    def _no_history(self) -> NoHistory | None:
        last = watch.last_period(self._fit)
        return None if last is None else NoHistory(last)

    def _with_past(
        self, records: Sequence[Mapping[str, Any]], history: History | None
    ) -> Sequence[Mapping[str, Any]]:
        history = _checked_history(history)
        if (stage := self._plan.stage) is None:
            return records
        if history is None:
            raise UsageError(
                "A record's windows and lags come from earlier rows. Pass them as "
                "history=scaler.history(log), and let that observe each new row."
            )
        return history._with_features(stage, records)

    def _check_source(self, source: Source) -> None:
        """Refuse a source whose time zones or array axes do not suit the fit."""
        check_clocks(self._fit.graph, source.hidden_zone)
        check_axes(self._fit.graph, source.schema, source.dimensions)

    def _child(self, state: Fit, lineage: Lineage) -> Self:
        return type(self)(replace(state, metadata=self._state.metadata))._with_lineage(lineage)

    def _with_lineage(self, lineage: Lineage) -> Self:
        """Record the files that a new scaler descends from, before any caller sees it."""
        vars(self)["_lineage"] = lineage
        return self


def _checked_training(training: bool | None) -> bool | None:
    return None if training is None else options.flag("training", training)


def _checked_history(history: object) -> History | None:
    if not isinstance(history, History | None):
        raise UsageError(
            f"history takes a History, as from scaler.history(source), not a "
            f"{type(history).__name__}."
        )
    return history


def _is_one_row(data: object) -> bool:
    if is_spark(data) or is_duckdb(data):  # Their rows could be counted only by a query.
        return False
    shape: Sequence[object] = getattr(data, "shape", ())
    return len(shape) == 2 and isinstance(shape[0], int) and shape[0] == 1


def _names(columns: str | Sequence[str] | None) -> list[str] | None:
    return None if columns is None else [columns] if isinstance(columns, str) else list(columns)
