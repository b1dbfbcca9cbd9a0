"""`transform` for sparse matrices, and for a scaler that was fitted on one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from streamscale.backends.plan import Plan
from streamscale.backends.sparse import apply
from streamscale.base.shapes import shape_of
from streamscale.io.sparse import canonical, check_width, is_sparse


def transformed(plan: Plan, matrix: Any, orders: Sequence[Sequence[str]] = ()) -> Any:
    """Return a new matrix of the same class. Any layout but CSC comes out as CSR.

    Its width picks one of the `orders` of names, unless the plan takes one column of vectors.
    """
    from scipy import sparse

    shapes = [shape_of(x.dtype) for x in plan.graph.inputs.values()]
    is_packed = list(map(len, shapes)) == [1]
    layout = "csc" if matrix.format == "csc" else "csr"
    given = canonical(matrix, layout if is_packed else "csc")
    widths = list(shapes[0] if is_packed else map(len, orders))
    check_width(given.shape[1], widths)
    names = None if is_packed else orders[widths.index(given.shape[1])]
    plan = plan.for_data(names or ())
    result = apply(plan.graph, plan._kernels, given, names).asformat(layout)
    return getattr(sparse, f"{layout}_matrix")(result) if sparse.isspmatrix(matrix) else result


def through_packed(plan: Plan, otherwise: Callable[[Any], Any], data: Any) -> Any:
    """Transform matrices by a packed fit's plan. `otherwise` takes data that has named columns."""
    again = partial(through_packed, plan, otherwise)
    if is_sparse(data):
        return transformed(plan, data)
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind in "iuf":
        [(name, column)] = plan.graph.inputs.items()
        check_width(data.shape[1], shape_of(column.dtype))
        frame = pl.DataFrame({name: np.ascontiguousarray(data)})
        return plan.frame(frame).to_series().to_numpy(writable=True)
    if isinstance(data, list | tuple) and any(map(is_sparse, data)):
        return list(map(again, data))
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        return map(again, data)
    return otherwise(data)
