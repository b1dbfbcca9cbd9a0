"""The backend for SciPy's sparse matrices, which runs the eager kernels on the stored values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager import Kernels
from streamscale.backends.eager.arithmetic import normalize_lists
from streamscale.backends.eager.values import as_series
from streamscale.base.arrays import Array, owners, ranges
from streamscale.base.columns import element_type, is_sequence
from streamscale.errors import UsageError


@np.errstate(all="ignore")
def apply(graph: op.Graph, kernels: Kernels, matrix: Any, names: Sequence[str] | None) -> Any:
    """Return a transformed copy of a canonical matrix, or refuse a node that would fill zeros.

    With `names` for its columns, the matrix is CSC. Without, it is the graph's one array column.
    """
    values, starts = matrix.data.astype(np.float64), matrix.indptr
    places = {name: place for place, name in enumerate(names or ())}
    for node in graph.nodes:
        _check_in_place(node)
        if isinstance(node.operation, op.Round):
            continue
        own: Any = slice(None)
        if names is not None:
            chosen = np.array([places[x.name] for x in node.inputs])
            own = ranges(starts[chosen], starts[chosen + 1] - starts[chosen])
        values[own] = _run(node, kernels, matrix, values[own], own)
    if changed := [name for name, made in graph.places.items() if [x.name for x in made] != [name]]:
        raise UsageError(
            f"The scaler drops or adds to {changed[0]!r}, which a sparse matrix cannot."
        )
    is_narrow = {element_type(x.dtype) for x in graph.outputs} == {pl.Float32()}
    is_narrow &= len(graph.outputs) >= len(places) or matrix.dtype == np.float32
    values = values.astype(np.float32) if is_narrow else values
    return type(matrix)((values, matrix.indices.copy(), starts.copy()), matrix.shape)


def _run(node: op.Node, kernels: Kernels, matrix: Any, values: Array, own: Any) -> Array:
    """Return the node's results for `values`, which are those stored at the positions `own`."""

    def along(layout: str) -> Array:
        return (matrix.indices if matrix.format == layout else owners(matrix.indptr))[own]  # type: ignore[no-any-return]

    if isinstance(node.operation, op.RowNorm):
        rows = np.append(along("csc"), matrix.shape[0])  # The last must be the greatest.
        return normalize_lists(node.operation.norm, np.append(values, 0.0), None, rows)[:-1]
    if table := op.ByPosition.of(node.operation):
        if table.kind != "scale" or table.parameters[0].any():
            raise _filling(node)
        scales = table.parameters[1].take(along("csr"))
        combine = np.multiply if isinstance(node.operation, op.Undo) else np.divide
        return np.asarray(combine(values, scales, out=scales))
    if len(node.inputs) > 1:
        raise _filling(node)
    if is_sequence(node.inputs[0].dtype):  # The stored values are not in cells.
        flat = (replace(node.inputs[0], dtype=pl.Float64()),)
        node, kernels = replace(node, inputs=flat, outputs=flat), Kernels()
    made = kernels[node](pl.Series(np.append(values, 0.0)))
    results = as_series(made[0] if isinstance(made, list) else made).to_numpy()
    if results[-1] != 0:
        raise _filling(node)
    return results[:-1]


def _check_in_place(node: op.Node) -> None:
    is_renamed = [x.name for x in node.inputs] != [x.name for x in node.outputs]
    are_numbers = all(
        element_type(x.dtype).is_numeric() and x.role == "value" for x in node.outputs
    )
    if node.keys or is_renamed or not are_numbers:
        raise _filling(node)


def _filling(node: op.Node) -> UsageError:
    return UsageError(
        f"{node.subject} would not keep the zeros of a sparse matrix, as centring does not. Use "
        "MaxAbs, Standard(center=False), Robust(center=False) or Normalize, or make it dense."
    )
