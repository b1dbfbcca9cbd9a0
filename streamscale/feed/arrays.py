"""`transform` for arrays. NumPy's are computed at once, and all others lazily, by dask."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from streamscale.backends.plan import Plan
from streamscale.base.arrays import Array
from streamscale.io.arrays.layout import BARE
from streamscale.io.arrays.scaled import FEATURE, Decoded, as_dask, boxes, steps_of
from streamscale.io.arrays.view import View
from streamscale.io.reading import ArraySource
from streamscale.io.source import is_instance
from streamscale.runtime.tuning import TUNING

Matrix = Callable[[Array], Array]


def transformed(given: Any, plan: Plan, training: bool | None, matrix: Matrix) -> Any:
    """Return the same kind of arrays as those given. `matrix` transforms a table's rows."""
    data = given.source if isinstance(given, ArraySource) else given
    if (view := View.of(given, None, None)) is None:
        return matrix(data)
    plan = plan.for_data(view.variables, training)
    if is_instance(data, "xarray", "DataArray"):
        return _data_array(view, data, plan)
    if view.dataset is not None:
        return view.assembled(view.each(plan))
    is_held = isinstance(data, np.ndarray)
    if view.is_matrix(plan.graph):
        return _held_matrix(data, view, matrix) if is_held else _lazy_matrix(view, matrix)
    result: Any
    if is_held:
        scaled = view.one(plan)
        result = np.empty(scaled.shape, scaled.dtype)
        for box in boxes(scaled.shape, scaled.steps):
            result[box] = scaled[box]
    else:
        result = view.one(plan).lazy()
    if isinstance(getattr(data, "_meta", data), np.ma.MaskedArray):
        return _masked(result) if is_held else result.map_blocks(_masked)
    return result


def _data_array(view: View, data: Any, plan: Plan) -> Any:
    if FEATURE in data.indexes and set(data.indexes[FEATURE]) == set(plan.graph.inputs):
        # These are outputs that were stacked, on their way back.
        apart = transformed(data.to_dataset(FEATURE), plan, None, np.asarray)
        return apart[next(iter(apart))] if len(apart) == 1 else apart.to_dataarray(FEATURE)
    [name] = view.dataset.data_vars
    scaled = view.one(plan, str(name))
    result = view.assembled({str(name): scaled})[name]
    if FEATURE in scaled.kernel.added:
        names = [column.name for column in scaled.kernel.plan.graph.outputs]
        result = result.assign_coords({FEATURE: names})
    result.name = data.name
    return result


def _masked(array: Array) -> Array:
    return np.ma.masked_array(array, array != array)


def _held_matrix(data: Array, view: View, matrix: Matrix) -> Array:
    """Transform a block of rows at a time. A gap in any makes a column of integers floats."""
    axis = view.variables[BARE].dims.index(view.rows)
    rows, values = np.moveaxis(data, axis, 0), Decoded([view.variables[BARE]])
    if data.ndim < 2 or not data.size:
        return matrix(rows.astype(values.dtype))
    step, result = max(TUNING.batch_cells // rows.shape[1], 1), None
    for start in range(0, len(rows), step):
        cut = slice(start, start + step)
        block = matrix(values[:, cut].T if axis else values[cut, :])
        if result is None:
            result = np.empty((len(rows), block.shape[1]), block.dtype)
        result = result.astype(np.result_type(result, block), copy=False)
        result[cut] = block
    assert result is not None
    return np.moveaxis(result, 0, axis)


def _lazy_matrix(view: View, matrix: Matrix) -> Any:
    """Return floats throughout, since only the rows could show that integers have no gaps."""
    import dask.array as da

    variable = view.variables[BARE]
    axis, across = variable.dims.index(view.rows), tuple(set(variable.dims) - {view.rows})
    array = as_dask(variable, steps_of(variable, across))
    rows = da.moveaxis(array, axis, 0).rechunk({1: -1}) if across else array[:, None]
    empty = matrix(np.empty((0, rows.shape[1]), rows.dtype))
    meta = empty.astype(np.result_type(empty, np.float32))
    result = rows.map_blocks(
        partial(_as_type, matrix, meta.dtype),
        name=f"streamscale-{uuid4().hex}",
        chunks=(rows.chunks[0], *meta.shape[1:]),
        meta=meta,
    )
    return da.moveaxis(result, 0, axis) if across or meta.shape[1] > 1 else result[:, 0]


def _as_type(matrix: Matrix, dtype: np.dtype[Any], block: Array) -> Array:
    return matrix(block).astype(dtype, copy=False)
