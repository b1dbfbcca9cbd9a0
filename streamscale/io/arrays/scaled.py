"""Transformed arrays, which are computed a box at a time from the same box of their inputs.

Axes are matched with the fit by name and coordinate where both have them, and else by position.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.plan import Plan
from streamscale.base.arrays import Array
from streamscale.base.columns import is_sequence
from streamscale.base.shapes import shape_of, to_numpy
from streamscale.errors import DataError, listing
from streamscale.graph import Column, Graph
from streamscale.graph.axes import by_position, positions_in
from streamscale.io.arrays.layout import as_column
from streamscale.io.arrays.variables import Box, Variable, is_dask
from streamscale.runtime.tuning import TUNING

Dims = tuple[Any, ...]
FEATURE = "feature"  # The dimension along which several outputs are stacked.


def steps_of(variable: Variable, whole: Dims = ()) -> tuple[int, ...]:
    """Return the shape of a box of whole chunks that repays a task. It spans the axes `whole`."""
    steps = [max(x) if isinstance(x, tuple) else x for x in variable.chunks]
    return _grown(variable.shape, steps, [dim in whole for dim in variable.dims])


def _grown(shape: Sequence[int], steps: Sequence[int], whole: Sequence[bool]) -> tuple[int, ...]:
    chunk = [max(min(step, n), 1) for step, n in zip(steps, shape, strict=True)]
    box = [max(n, 1) if spans else step for n, step, spans in zip(shape, chunk, whole, strict=True)]
    most = max(TUNING.box_values, prod(chunk))
    for axis in (axis for axis in range(len(box)) if not whole[axis]):
        box[axis] = max(min(box[axis], most * box[axis] // prod(box)), 1)
    for axis in reversed(range(len(box))):
        box[axis] = max(min(shape[axis], box[axis] * max(TUNING.box_values // prod(box), 1)), 1)
    return tuple(box)


def boxes(shape: Sequence[int], steps: Sequence[int]) -> Iterator[Box]:
    cuts = (
        [slice(start, min(start + step, n)) for start in range(0, n, step)]
        for n, step in zip(shape, steps, strict=True)
    )
    return product(*cuts)


@dataclass(frozen=True, eq=False)
class Decoded:
    """The decoded values of variables that follow one another along `axis`."""

    parts: Sequence[Variable]
    axis: int = 0

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shapes = np.array([part.shape for part in self.parts], int).T
        return tuple(int(x.sum() if n == self.axis else x[0]) for n, x in enumerate(shapes))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(x.decoded(np.empty(0, x.values.dtype)) for x in self.parts))

    def __getitem__(self, box: Box) -> Array:
        if len(self.parts) == 1:
            return self.parts[0].decoded(self.parts[0].values[box])
        blocks, (start, stop, _) = [], box[self.axis].indices(self.shape[self.axis])
        for part in self.parts:
            if start < (length := part.shape[self.axis]) and stop > 0:
                rows = slice(max(start, 0), min(stop, length))
                own = (*box[: self.axis], rows, *box[self.axis + 1 :])
                blocks.append(part.decoded(part.values[own]))
            start, stop = start - length, stop - length
        return np.concatenate(blocks, self.axis, dtype=self.dtype)


def as_dask(variable: Variable, steps: Sequence[int]) -> Any:
    """Return the decoded values as a dask array. One that is not dask's yet is cut by `steps`."""
    import dask.array as da

    values = Decoded([variable])
    meta = np.empty((0,) * len(variable.shape), values.dtype)
    if is_dask(variable.values):
        return variable.values.map_blocks(replace(variable, values=None).decoded, meta=meta)
    return da.from_array(values, tuple(steps), name=False, fancy=False, meta=meta)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function from one block of each input to the same block of the result.

    Attributes:
        inputs: The dimensions of each input, by its column's name.
        rows: The dimensions that are flattened into rows.
        cell: The data's dimension for each axis of a fitted cell. It need not have them all.
        kept: Those that have parameters for each position.
        dims: The result's dimensions. `added` has the lengths of those that no input has.
    """

    plan: Plan
    inputs: Mapping[str, Dims]
    rows: Dims
    cell: Dims
    kept: Dims
    dims: Dims
    added: Mapping[Any, int]
    dtype: np.dtype[Any]

    @property
    def whole(self) -> Dims:
        """The dimensions that may not be cut."""
        return (*(self.cell if self.plan.graph.needs_whole_cells else ()), *self.added)

    def __call__(self, *given: Array) -> Array:
        """Take the blocks, and then their positions in the fit along each of `kept`."""
        blocks = dict(zip(self.inputs, given, strict=False))
        positions = dict(zip(self.kept, given[len(blocks) :], strict=True))
        sizes = dict(self.added)
        for name, block in blocks.items():
            sizes |= zip(self.inputs[name], block.shape, strict=True)
        result = np.empty([sizes[dim] for dim in self.dims], self.dtype)
        steps = _grown(list(sizes.values()), [1] * len(sizes), [dim in self.whole for dim in sizes])
        for box in boxes(list(sizes.values()), steps):
            cuts = dict(zip(sizes, box, strict=True))
            parts = {k: x[(*map(cuts.get, self.inputs[k]), ...)] for k, x in blocks.items()}
            picks = {dim: x[cuts.get(dim, slice(None))] for dim, x in positions.items()}
            lengths = {dim: cut.stop - cut.start for dim, cut in cuts.items()}
            result[tuple(map(cuts.get, self.dims))] = self._computed(parts, picks, lengths)
        return result

    def _computed(
        self, blocks: Mapping[str, Array], picks: Mapping[Any, Array], sizes: Mapping[Any, int]
    ) -> Array:
        plan, graph, columns = self.plan, self.plan.graph, {}
        for name, given in blocks.items():
            cell = self.cell if is_sequence(graph.inputs[name].dtype) else ()
            shape = [sizes.get(dim, 1) for dim in (*self.rows, *cell)]
            block = np.broadcast_to(_arranged(given, self.inputs[name], (*self.rows, *cell)), shape)
            columns[name] = as_column(block.reshape(-1, *shape[len(self.rows) :]))
        if picks:
            plan = Plan(graph.cropped([picks.get(dim, slice(None)) for dim in self.cell]))
        made = list(map(to_numpy, plan.table(pa.table(columns)).columns))
        values = made[0] if len(made) == 1 else np.stack(made, axis=1)
        if values.dtype.kind == "f" and self.dtype.kind in "biu":
            raise DataError(
                f"{graph.outputs[0].name!r} has missing values, which an array of {self.dtype} "
                "cannot hold. Fill them first, or transform a frame."
            )
        order = [*self.rows, *(dim for dim in self.cell if dim in self.dims), *self.added]
        return _arranged(values.reshape([sizes[dim] for dim in order]), order, self.dims)


def _arranged(block: Array, dims: Sequence[Any], order: Sequence[Any]) -> Array:
    """Return a view with its axes in this order, and a length of 1 along those that it lacks."""
    moved = block.transpose([dims.index(dim) for dim in order if dim in dims])
    return np.expand_dims(moved, [axis for axis, dim in enumerate(order) if dim not in dims])


@dataclass(frozen=True, eq=False)
class Scaled:
    """The values of a result. `inputs` are the kernel's arguments, and `lead` is the widest."""

    kernel: Kernel
    inputs: Sequence[Variable]
    lead: Variable

    @classmethod
    def of(
        cls,
        plan: Plan,
        outputs: Sequence[Column],
        variables: Mapping[str, Variable],
        rows: Any,
        *,
        stacks: bool = False,
    ) -> "Scaled":
        """Align some variables with the fit. With `stacks`, plain outputs make up a matrix."""
        needed = plan.graph.upstream(outputs)
        places = dict.fromkeys(needed.inputs, ()) | {next(iter(needed.inputs)): tuple(outputs)}
        graph = replace(plan.graph, nodes=needed.nodes, places=places, reorders=False, last=None)
        own = {name: variables[name] for name in graph.inputs}
        arrays = [name for name in own if is_sequence(graph.inputs[name].dtype)]
        lead = own[name := max(arrays or own, key=lambda name: len(own[name].shape))]
        cell = _cell_dims(graph, name, lead, rows) if arrays else ()
        row_dims = tuple(dim for dim in lead.dims if dim not in cell)
        for other, variable in own.items():
            if extra := set(variable.dims) - set(lead.dims if other in arrays else row_dims):
                raise DataError(
                    f"{other!r} varies along {listing(extra)}, but a step takes one value of it "
                    f"for each row of {name!r}."
                )
        positions = _positions(graph, name, lead, cell, variables)
        shape, added = shape_of(outputs[0].dtype), {}
        is_cell = bool(arrays) and is_sequence(outputs[0].dtype)
        if shape and not arrays:
            names = _fitted_names(graph, outputs[0].name, len(shape))
            added = {x or f"dim_{n}": shape[n - 1] for n, x in enumerate(names) if n}
        elif stacks and arrays and not is_cell:
            added = {FEATURE: len(outputs)}
        dims = (*(lead.dims if is_cell else row_dims), *added)
        dtype = np.result_type(*(_numpy_type(column.dtype) for column in outputs))
        given = {name: variable.dims for name, variable in own.items()}
        kernel = Kernel(Plan(graph), given, row_dims, cell, tuple(positions), dims, added, dtype)
        return cls(kernel, [*own.values(), *positions.values()], lead)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kernel.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._along(self.lead.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        return self._along(steps_of(self.lead, self.kernel.whole))

    def __getitem__(self, box: Box) -> Array:
        cuts = dict(zip(self.kernel.dims, box, strict=True))
        wanted = ((x, tuple(cuts.get(dim, slice(None)) for dim in x.dims)) for x in self.inputs)
        return self.kernel(*(Decoded([variable])[own] for variable, own in wanted))

    def lazy(self) -> Any:
        """Return the values as a dask array, with the input's chunks if those will do."""
        import dask.array as da

        kernel, lead, arguments = self.kernel, self.lead, []
        steps = dict(zip(lead.dims, steps_of(lead, kernel.whole), strict=True))
        for variable in self.inputs:
            sizes = zip(variable.dims, variable.shape, strict=True)
            own = [n if is_dask(lead.values) else steps.get(dim, n) for dim, n in sizes]
            array = as_dask(variable, own)
            cuts = zip(variable.dims, array.numblocks, strict=True)
            if any(count > 1 and dim in kernel.whole for dim, count in cuts):
                array = array.rechunk(tuple(map(steps.get, variable.dims)))
            arguments += [array, variable.dims]
        return da.blockwise(
            *(kernel, kernel.dims, *arguments),
            name=f"streamscale-{uuid4().hex}",
            new_axes=dict(kernel.added),
            concatenate=True,
            meta=np.empty((0,) * len(kernel.dims), self.dtype),
        )

    def _along(self, lengths: Sequence[int]) -> tuple[int, ...]:
        sizes = dict(zip(self.lead.dims, lengths, strict=True)) | dict(self.kernel.added)
        return tuple(sizes[dim] for dim in self.kernel.dims)


def _numpy_type(dtype: pl.DataType) -> np.dtype[Any]:
    leaf = dtype.inner if isinstance(dtype, pl.List) else dtype
    return to_numpy(pl.Series(dtype=leaf)).dtype


def _fitted_names(graph: Graph, column: str, axes: int) -> Dims:
    fitted = (graph.dimensions or {}).get(column)
    return fitted.names if fitted else (None,) * (axes + 1)


def _cell_dims(graph: Graph, column: str, variable: Variable, rows: Any) -> Dims:
    """Return the variable's dimension for each axis of a fitted cell."""
    fitted = shape_of(graph.inputs[column].dtype)
    names, dims = _fitted_names(graph, column, len(fitted) or 1), variable.dims
    has_names = not all(re.search(r"dim_\d+$", str(dim)) for dim in dims)
    if all(names[1:]) and (has_names or set(names) & set(dims) or not dims):
        return names[1:]
    if len(dims) == len(names):
        return tuple(dim for dim in dims if dim != (rows if rows in dims else dims[0]))
    if fitted and variable.shape == fitted:  # It is one cell.
        return dims
    raise DataError(
        f"The array has the shape {variable.shape}, but {column!r} was fitted on rows of the shape "
        f"{fitted or '(any,)'}. Give it one axis for the rows, and then those."
    )


def _positions(
    graph: Graph, column: str, lead: Variable, cell: Dims, variables: Mapping[str, Variable]
) -> dict[Any, Variable]:
    """Return where in the fit each position lies, for the dimensions that keep their parameters."""
    tables, sizes = by_position(graph.nodes), dict(zip(lead.dims, lead.shape, strict=True))
    lengths = {axis: table.shape[axis - 1] for _, table in tables for axis in table.axis}
    if graph.needs_whole_cells:
        lengths = dict(enumerate(shape_of(graph.inputs[column].dtype), 1)) | lengths
    fitted, found = (graph.dimensions or {}).get(column), {}
    for axis, length in sorted(lengths.items()):
        dim, known = cell[axis - 1], fitted.coordinates[axis] if fitted else None
        labels, dims = variables.get(dim), (dim,) if dim in sizes else ()
        if known is not None and labels is not None and labels.dims == dims:
            given = np.atleast_1d(Decoded([labels])[(slice(None),) * len(dims)])
            places = positions_in(known, pl.Series(as_column(given)), f"{dim!r} in {column!r}")
        elif sizes.get(dim) == length:
            places = np.arange(length)
        elif dims:
            raise DataError(
                f"The array has the shape {lead.shape}, but {column!r} was fitted with {length} "
                f"positions along axis {axis}, not {sizes[dim]}. Are its axes in another order?"
            )
        else:
            raise DataError(
                f"{column!r} was fitted along {dim!r}, but has only {listing(lead.dims)} here. "
                "Rename that dimension, or give it as a coordinate."
            )
        if graph.needs_whole_cells and not np.array_equal(places, np.arange(length)):
            raise DataError(
                f"A step takes whole cells of {column!r}, so {dim!r} must have all the fit's "
                "coordinates, in their order."
            )
        if not graph.needs_whole_cells:
            found[dim] = Variable(places, (dim,), places.shape)
    return found
