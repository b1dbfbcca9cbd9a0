"""The public front: `fit`, `load` and `Scaler`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NoReturn, Self, overload

import polars as pl
import pyarrow as pa

from streamscale import saved, sinks
from streamscale.backends import row
from streamscale.backends.polars import Plan
from streamscale.core.columns import require
from streamscale.core.errors import UsageError, counted, shown
from streamscale.core.interop import to_polars
from streamscale.core.storage import Location, PathLike, StorageOptions
from streamscale.fitting import run
from streamscale.fitting.chains import type_hints
from streamscale.fitting.state import Settings, State
from streamscale.insight import drift
from streamscale.insight.params import params
from streamscale.operations import Lookup, check_invertible
from streamscale.reading import Access, Condition
from streamscale.saved.artefacts import replacing
from streamscale.serving.frames import Application
from streamscale.sinks.projection import Projection
from streamscale.sources.base import recut
from streamscale.steps import Auto, Step, options
from streamscale.steps.selection import Columns, flatten

_ROUNDINGS = {"float32": pl.Float32(), "float64": pl.Float64(), None: None}


def fit(
    source: Any,
    steps: Step | Sequence[Step] | None = None,
    *,
    where: Condition = None,
    exclude: Columns | None = None,
    exact: bool = False,
    profile: bool = False,
    dtype: Literal["float32", "float64"] | None = None,
    scheduler: Any = None,
    threads: int | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> "Scaler":
    """Learn the parameters of `steps` from the rows of `source` that pass `where`.

    With no steps, `Auto` picks one for each column. No step takes a column in `exclude`.
    `exact` spends another pass on quantiles that equal NumPy's. `profile` gathers every
    statistic, for a richer `drift` and `report`. `dtype` is the type of scaled outputs.

    >>> from streamscale import MinMax
    >>> scaler = fit(pl.DataFrame({"x": [10, 20, 30]}), MinMax("x"))
    >>> scaler.transform_row({"x": 25})
    {'x': 0.75}
    """
    chosen = _listed(steps)
    rounding = _ROUNDINGS[options.one_of("dtype", dtype, *_ROUNDINGS)]
    settings = Settings(bool(exact), bool(profile), rounding)
    excluded = [] if exclude is None else list(flatten([exclude]))
    access = Access(where, scheduler, threads, progress, storage_options)
    with access.open(source, type_hints(chosen)) as reading:
        return Scaler(run.fit(reading, chosen, excluded, settings))


def load(path: PathLike, *, storage_options: StorageOptions = None) -> "Scaler":
    """Open a saved scaler. Nothing in the file is run as code."""
    return Scaler(saved.load(Location.of(path, storage_options)))


class Scaler:
    """Frozen parameters, from `fit` or `load`. Immutable, picklable and safe across threads."""

    _state: State

    def __init__(self, state: State) -> None:
        if not isinstance(state, State):
            raise UsageError(
                "A Scaler comes from streamscale.fit(data, steps) or streamscale.load(path)."
            )
        vars(self)["_state"] = state

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            "A Scaler is immutable: update, merge, select and drop return new ones."
        )

    def __reduce__(self) -> tuple[type[Self], tuple[State]]:
        return type(self), (self._state,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def rows(self) -> int:
        """How many rows were fitted on."""
        return self._state.rows

    @property
    def passes(self) -> int:
        """How many times the fit read the data."""
        return self._state.passes

    @property
    def params(self) -> pl.DataFrame:
        """One row for each step and column, and for each group or element."""
        return params(self._state)

    @property
    def input_columns(self) -> list[str]:
        """The columns that the steps read, in the order of the fitted data."""
        read = set(self._plan.reads())
        return [name for name in self._state.schema if name in read]

    @property
    def output_columns(self) -> list[str]:
        """The columns that the steps produce, in order."""
        return [name for track in self._plan.tracks for name in track.outputs]

    def categories(self, column: str) -> list[Any]:
        """The values that have a code of their own, in code order."""
        lookups = {
            t.column: op for t in self._plan.tracks for op in t.operations if isinstance(op, Lookup)
        }
        require([column], lookups, "the scaler's encoded columns")
        return lookups[column].categories.drop_nulls().to_list()

    @overload
    def transform(
        self, data: pl.LazyFrame | PathLike, *, storage_options: StorageOptions = None
    ) -> pl.LazyFrame: ...
    @overload
    def transform(self, data: pl.DataFrame) -> pl.DataFrame: ...
    @overload
    def transform(self, data: Any, *, storage_options: StorageOptions = None) -> Any: ...
    def transform(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """Apply the parameters. The kind that came in goes out; a path gives a `LazyFrame`."""
        apply = Application(self._plan, False, self._orders, self._state.hints, storage_options)
        return apply(data)

    def inverse_transform(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """Undo `transform`. An unknown or infrequent category comes back as null."""
        check_invertible(self._plan.tracks)
        orders = [[name for name, _ in self._plan.layout(order)] for order in self._orders]
        return Application(self._plan, True, orders, {}, storage_options)(data)

    def transform_row(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Transform one record in plain Python, to the same bits as `transform`."""
        return self._row(record)

    def batches(
        self,
        source: Any,
        batch_size: int,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        storage_options: StorageOptions = None,
    ) -> Iterator[pl.DataFrame]:
        """Transformed frames of `batch_size` rows, the last perhaps shorter, in order."""
        size = options.whole("batch_size", batch_size, 1)
        _, tables = self._stream(source, where, columns, storage_options, inverse=False)
        return recut(map(to_polars, tables), size)

    def write(
        self,
        source: Any,
        dest: PathLike,
        *,
        where: Condition = None,
        columns: Sequence[str] | None = None,
        inverse: bool = False,
        mode: Literal["error", "overwrite", "resume"] = "error",
        compression: str | None = "zstd",
        scheduler: Any = None,
        threads: int | None = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> sinks.Written:
        """Write the transformed source as a Parquet lake, with the same folders and row order."""
        place, hints = Location.of(dest, storage_options), {} if inverse else self._state.hints
        access = Access(where, scheduler, threads, progress, storage_options)
        with access.open(source, hints) as reading:
            return sinks.write(
                self._plan,
                reading,
                place,
                columns=_names(columns),
                inverse=bool(inverse),
                mode=mode,
                compression=compression,
            )

    def select(self, *columns: Columns) -> Self:
        """A scaler for just these input columns."""
        return type(self)(self._state.keeping(self._state.matching(columns)))

    def drop(self, *columns: Columns) -> Self:
        """A scaler for all but these input columns."""
        others = set(self._state.schema) - self._state.matching(columns)
        return type(self)(self._state.keeping(others))

    def update(
        self,
        source: Any,
        *,
        where: Condition = None,
        new_categories: Literal["append", "ignore"] = "append",
        scheduler: Any = None,
        threads: int | None = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """A scaler that has also seen `source`. Files that it took before are not read again."""
        may_grow = options.one_of("new_categories", new_categories, "append", "ignore") == "append"
        run.check_extensible(self._state)
        access = Access(where, scheduler, threads, progress, storage_options)
        with access.open(source, self._state.hints) as reading:
            return type(self)(run.update(self._state, reading, may_grow=may_grow))

    def merge(self, other: "Scaler") -> Self:
        """A scaler for the data of both. This one's category codes stay as they are."""
        if not isinstance(other, Scaler):
            raise UsageError(f"merge takes another Scaler, not a {type(other).__name__}.")
        return type(self)(run.merge(self._state, other._state))

    def drift(
        self,
        source: Any,
        *,
        threshold: float = 0.1,
        where: Condition = None,
        scheduler: Any = None,
        threads: int | None = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> pl.DataFrame:
        """Compare new data with what was fitted, in one pass: one row a column."""
        threshold = options.number("threshold", threshold)
        access = Access(where, scheduler, threads, progress, storage_options)
        with access.open(source, self._state.hints) as reading:
            return drift.measure(self._state, reading, threshold)

    def report(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one self-contained HTML page about the fit."""
        from streamscale.insight.html import page

        with replacing(Location.of(path, storage_options), "report") as file:
            file.write(page(self._state).encode())

    def to_sql(self, table: str, dialect: str = "duckdb") -> str:
        """A `SELECT` on `table` that gives the transformed columns."""
        from streamscale.backends.sql import to_sql

        return to_sql(self._plan.tracks, self._state.schema, table, dialect)

    def to_onnx(self) -> Any:
        """An `onnx.ModelProto` with a tensor for each input and each output column."""
        from streamscale.backends.onnx import to_onnx

        return to_onnx(self._plan.tracks, self.input_columns)

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one file, atomically."""
        saved.save(self._state, Location.of(path, storage_options))

    def __repr__(self) -> str:
        columns = f"{len(self.input_columns):,} columns in, {len(self.output_columns):,} out"
        return f"<Scaler: {columns}, fitted on {counted(self.rows, 'row')}>"

    def _repr_html_(self) -> str:
        from streamscale.insight.html import fragment

        return fragment(self._state)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self._state.tracks)

    @cached_property
    def _row(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        return row.compile_tracks(self._plan.tracks)

    @cached_property
    def _orders(self) -> list[list[str]]:
        return [self.input_columns, list(self._state.schema)]

    def _stream(
        self,
        source: Any,
        where: Condition,
        columns: Sequence[str] | None,
        storage_options: StorageOptions,
        *,
        inverse: bool,
    ) -> tuple[pa.Schema, Iterator[pa.Table]]:
        hints = {} if inverse else self._state.hints
        with Access(where, storage_options=storage_options).open(source, hints) as reading:
            projection = Projection.of(
                self._plan, reading.source, reading.where, _names(columns), inverse=inverse
            )
        return projection.schema, projection.stream(reading.source)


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


def _names(columns: str | Sequence[str] | None) -> list[str] | None:
    return None if columns is None else [columns] if isinstance(columns, str) else list(columns)
