"""`write` to a `.npy` file or a Zarr store.

Each task computes one box of one variable, and puts it in its place. The rows of a table have no
place until they are counted, so those first go to files in the staging folder.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl

from streamscale.backends.eager import UnknownLog
from streamscale.backends.plan import Plan
from streamscale.base.arrow import polars_schema, to_polars
from streamscale.base.columns import element_type
from streamscale.base.shapes import shape_of, to_numpy
from streamscale.base.storage import Location, StorageOptions, files_in, reporting
from streamscale.errors import DataError, SourceError, UsageError, listing
from streamscale.graph.axes import check_axes
from streamscale.graph.signatures import check_clocks
from streamscale.io.arrays.dataset import unpack
from streamscale.io.arrays.layout import BARE
from streamscale.io.arrays.scaled import Decoded, Scaled, boxes, steps_of
from streamscale.io.arrays.stores import NpyFile, Staging, Store, store_at
from streamscale.io.arrays.variables import Box, Strided, Variable, fetched, is_dask, runs
from streamscale.io.arrays.view import View
from streamscale.io.projection import Projection, Unseen, narrowed
from streamscale.io.reading import ArraySource, Reading, is_files, open_source
from streamscale.io.source import Piece, is_instance
from streamscale.io.writer import Receipt, Written
from streamscale.io.writer.sink import Mode, check_outside
from streamscale.runtime.admission import MemoryEstimate
from streamscale.runtime.tuning import TUNING

_EXACT = 1 << 53  # A float64 holds every integer up to this.
_BYTES_A_VALUE = 24  # A task holds its box as it is stored, decoded, scaled and compressed.


class Output(NamedTuple):
    """A variable with the chunks that it is to have, and the shape of one task's box."""

    variable: Variable
    steps: tuple[int, ...]


def write(
    data: Any,
    plan: Plan,
    reading: Reading,
    dest: Any,
    *,
    columns: Sequence[str] | None,
    inverse: bool,
    mode: Mode,
    compression: str | None,
    storage_options: StorageOptions,
) -> Written:
    """Write `data`, which `reading` has open. The arguments are those of `Scaler.write`."""
    source, store = reading.source, store_at(Location.of(dest, storage_options), mode, compression)
    check_clocks(plan.graph, source.hidden_zone)
    store.check([*source.places, *_files_behind(data)])
    check_outside(store.place, source)
    view, dataset = View.of(data, source, storage_options), None
    if view is not None and view.dataset is not None:
        view = _filtered(view, data, reading, storage_options)
        outputs, dataset = _of_dataset(plan, view, columns, store, inverse=inverse)
        if dataset is not None and not is_files(data):
            dataset = dataset.copy()  # Its encoding may be that of the first of several files.
            for variable in dataset.variables.values():
                unpack(variable)
    else:
        applied = plan.inverse if inverse else plan
        is_by_row = reading.where or columns or source.partition_keys or applied.stage
        if view is None or view.is_matrix(applied.graph) or is_by_row:
            projection, reading = Projection.of(plan, reading, columns, inverse=inverse)
            return _write_table(projection, reading, store, view)
        outputs = {BARE: _scaled(view.one(applied))}
    rows = next(
        x.shape[x.dims.index(view.rows)] for x in view.variables.values() if view.rows in x.dims
    )
    reading.executor.check_room(_estimate(outputs))
    with store.staging() as staging:
        return _copy(outputs, dataset, rows, reading, staging)


@dataclass(frozen=True, eq=False)
class Copying:
    """The job that fills the arrays. No two tasks share a chunk, and one may run twice."""

    outputs: Mapping[str, Output]
    targets: Mapping[str, Any]
    name = "write"
    fan_in = 8

    def run(self, task: tuple[str, Box]) -> None:
        name, box = task
        with reporting("the source", None, SourceError, "read"):
            block = self.outputs[name].variable.values[box]
            block = block.compute(scheduler="synchronous") if is_dask(block) else block
            block = np.asarray(block)
        self.targets[name].put(box, block)

    def merge(self, results: Sequence[None]) -> None:
        pass


def _copy(
    outputs: Mapping[str, Output], dataset: Any, rows: int, reading: Reading, staging: Staging
) -> Written:
    """Fill the arrays, and publish them."""
    store, variables = staging.store, {name: x.variable for name, x in outputs.items()}
    if not rows:
        store.check_expendable()
    share = rows / max(sum(prod(x.shape) for x in variables.values()), 1)
    tasks = (
        ((name, box), share * prod(cut.stop - cut.start for cut in box))
        for name, (variable, steps) in outputs.items()
        for box in boxes(variable.shape, steps)
    )
    with store.creating(staging, variables, dataset) as (folder, targets):
        reading.executor.check_visible(folder)
        reading.map_reduce(Copying(outputs, targets), tasks, "Writing", rows, _estimate(outputs))
    return Written(1 if isinstance(store, NpyFile) else len(files_in(store.place)), 0, rows)


def _estimate(outputs: Mapping[str, Output]) -> MemoryEstimate:
    largest = max((prod(output.steps) for output in outputs.values()), default=0)
    return MemoryEstimate(_BYTES_A_VALUE * largest)


def _scaled(scaled: Scaled, stored: Mapping[Any, int] | None = None) -> Output:
    stored = stored or dict(zip(scaled.lead.dims, scaled.lead.chunks, strict=True))
    return _output(Variable(scaled, scaled.kernel.dims, ()), scaled.steps, stored)


def _output(variable: Variable, steps: tuple[int, ...], stored: Mapping[Any, Any]) -> Output:
    """Keep the source's chunks, if it has real ones and tasks would not share them."""
    shape, own = variable.shape, (stored.get(dim, 0) for dim in variable.dims)
    chunks = tuple(min(int(np.max(x)), n) for x, n in zip(own, shape, strict=True))
    is_real = all(chunks) and chunks not in (runs(shape), runs(shape, is_fortran=True))
    fits = is_real and all(
        x % y == 0 or x == n for x, y, n in zip(steps, chunks, shape, strict=True)
    )
    return Output(replace(variable, chunks=chunks if fits else steps), steps)


def _of_dataset(
    plan: Plan, view: View, columns: Sequence[str] | None, store: Store, *, inverse: bool
) -> tuple[dict[str, Output], Any]:
    """Return the variables that tasks write, and the whole result as a lazy dataset."""
    names = list(view.variables)
    plan, chosen = narrowed(plan, columns, names, inverse=inverse)
    made = {
        name: scaled
        for name, scaled in view.each(plan.inverse if inverse else plan).items()
        if chosen is None or name in chosen or (scaled and not inverse)
    }
    dataset, outputs = view.assembled(made), {}
    for key, held in dataset.variables.items():
        if held.dtype.kind not in "biuf" or not held.ndim or key in dataset.xindexes:
            continue
        stored = view.dataset.variables.get(key, held).encoding.get("preferred_chunks")
        if scaled := made.get(name := str(key)):
            outputs[name] = _scaled(scaled, stored)
        else:
            own = view.variables[name]
            stored = stored or dict(zip(own.dims, own.chunks, strict=True))
            outputs[name] = _output(own, steps_of(own), stored)
    if not isinstance(store, NpyFile):
        return outputs, dataset
    if len(names := list(map(str, dataset.data_vars))) != 1 or names[0] not in outputs:
        raise _not_one_array(names, "write a .zarr")
    return {BARE: outputs[names[0]]}, None


def _filtered(view: View, data: Any, reading: Reading, options: StorageOptions) -> View:
    """Return the view of the rows that pass the filter."""
    if (where := reading.where) is None:
        return view
    # The view has every file, where the reading's source lacks those that the filter rules out.
    given = {"hints": {}, "storage_options": options, "workers": reading.executor}
    source = open_source(data, where=None, **given)  # type: ignore[arg-type]
    names = where.columns(source.schema) or source.schema.names()[:1]
    rows = max(TUNING.piece_cells // source.row_cells(names), 1)
    frames = (x for piece in source.pieces(names, rows) for x in piece.frames(names, rows))
    passing = np.concatenate([np.empty(0, bool), *(where.mask(x).to_numpy() for x in frames)])
    kept = View.of(view.dataset.isel({view.rows: np.flatnonzero(passing)}), None, None)
    assert kept is not None
    return replace(kept, rows=view.rows)


@dataclass(frozen=True, eq=False)
class Spooling:
    """The job that writes a table's rows as raw arrays, whose rows lie along `axis`."""

    projection: Projection
    folder: Location
    batch_rows: int
    axis: int
    name = "write"
    fan_in = 8

    def run(self, task: Piece) -> Receipt:
        log, parts, rows = UnknownLog(), [], 0
        for table in task.tables(self.projection.reads, self.batch_rows):
            if len(made := self.projection(table, log)):
                parts.append(self.spooled(to_polars(made)))
                rows += len(made)
        return Receipt(tuple(parts), rows, Unseen.of(log, rows, None))

    def merge(self, results: Sequence[Receipt]) -> Receipt:
        parts = tuple(part for receipt in results for part in receipt.records)
        unseen = sum((receipt.unseen for receipt in results), Unseen())
        return Receipt(parts, sum(receipt.rows for receipt in results), unseen)

    def spooled(self, frame: pl.DataFrame) -> Variable:
        for column in frame.select(pl.col(pl.Int64, pl.UInt64)):
            if not column.is_between(0 if column.dtype == pl.UInt64 else -_EXACT, _EXACT).all():
                raise DataError(
                    f"{column.name!r} has integers that a matrix of floats would change. Leave it "
                    "out with columns= (--columns), or write a folder of Parquet files."
                )
        first = frame.to_series()
        block = to_numpy(first) if shape_of(first.dtype) else frame.to_numpy(order="c")
        block = np.ascontiguousarray(block)
        with (place := self.folder / uuid4().hex).create(syncs=False) as file:
            file.write(block.tobytes())
        moved = np.moveaxis(block, 0, self.axis)
        values = Strided(partial(fetched, place), 0, moved.shape, moved.dtype, moved.strides)
        return Variable(values, (None,) * moved.ndim, ())


def _write_table(
    projection: Projection, reading: Reading, store: Store, view: View | None
) -> Written:
    source, schema = reading.source, polars_schema(projection.schema)
    check_axes(projection.plan.graph, source.schema, source.dimensions)
    for name, dtype in schema.items():
        leaf = element_type(dtype) if shape_of(dtype) else dtype
        if not (leaf.is_integer() or leaf.is_float() or leaf == pl.Boolean):
            raise DataError(
                f"An array holds numbers, but {name!r} is {dtype}. Leave it out with columns= "
                "(--columns), or write a folder of Parquet files."
            )
        if shape_of(dtype) and len(schema) > 1:
            raise _not_one_array(schema.names(), "write a folder of Parquet files")
    rows = max(TUNING.batch_cells // projection.cells(source), 1)
    held = min(rows, source.rows or rows)
    estimate = MemoryEstimate.of(
        lambda: (
            source.reading_bytes(projection.reads, held) + projection.working_bytes(source, held)
        )
    )
    reading.executor.check_room(estimate)
    axis = 0 if view is None else view.variables[BARE].dims.index(view.rows)
    with store.staging() as staging:
        reading.executor.check_visible(staging.folder)
        job = Spooling(projection, staging.folder, rows, axis)
        tasks = ((piece, piece.rows or 0) for piece in source.pieces(projection.reads, rows))
        receipt = reading.map_reduce(job, tasks, "Scaling", source.rows, estimate) or Receipt()
        values = Decoded(receipt.records or [job.spooled(pl.DataFrame(schema=schema))], axis)
        joined = Variable(values, tuple(map(str, range(len(values.shape)))), runs(values.shape))
        outputs = {BARE: _output(joined, steps_of(joined), {})}
        written = _copy(outputs, None, receipt.rows, reading, staging)
    receipt.unseen.tell(receipt.rows)
    return written


def _not_one_array(names: Sequence[str], otherwise: str) -> UsageError:
    return UsageError(
        f"The destination holds one array of numbers, but the result has {listing(names)}. Pick "
        f"one with columns= (--columns), or {otherwise}."
    )


def _files_behind(data: Any) -> list[Location]:
    """Return the files that an open array reads, as far as it tells."""
    data = data.source if isinstance(data, ArraySource) else data
    paths: list[Any] = []
    if isinstance(data, list | tuple):
        return [place for item in data for place in _files_behind(item)]
    if is_instance(data, "zarr", "Array") or is_instance(data, "zarr", "Group"):
        if fs := getattr(data.store, "fs", None):
            return [Location(data.store.path, fs)]
        paths = [getattr(data.store, "root", None)]
    elif isinstance(data, np.ndarray):
        paths = [getattr(x, "filename", None) for x in (data, data.base)]
    elif is_instance(data, "xarray", "Dataset") or is_instance(data, "xarray", "DataArray"):
        paths = [x.encoding.get("source") for x in (data, *getattr(data, "data_vars", {}).values())]
    found = [Location.of(path) for path in paths if path and "://" not in str(path)]
    # dask keeps an array that it wraps as the only value of a layer.
    graph = getattr(data, "__dask_graph__", lambda: None)()
    layers = (x for name, x in getattr(graph, "layers", {}).items() if name.startswith("original-"))
    return found + _files_behind([value for layer in layers for value in layer.values()])
