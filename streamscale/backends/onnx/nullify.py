"""Stand-ins in ONNX, where they become NaN or the empty string."""

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends.export import refusal
from streamscale.backends.onnx.search import position
from streamscale.backends.onnx.tensors import DOUBLE, STRING, Tensor
from streamscale.core.extras import needing_extra

with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto

_GAPS: dict[int, object] = {
    STRING: "",
    DOUBLE: np.float64("nan"),
    TensorProto.FLOAT: np.float32("nan"),
}


def nullify(node: op.Node, operation: op.Nullify, x: Tensor) -> Tensor:
    dtype = node.inputs[0].dtype
    if operation.result_type(dtype) != dtype:
        raise refusal(node, "ONNX", "it reads text as numbers. Convert the column before the fit")
    if dtype == pl.Null:
        dtype = pl.String() if x.kind == STRING else pl.Float64()
    if (held := operation.held_by(dtype)).is_empty():
        return x
    if x.kind not in _GAPS:
        reason = "whole numbers beyond 2**53 need a tensor of integers, which has no missing value"
        raise refusal(node, "ONNX", reason)
    return position(x, held.unique().sort()).test("Less", 0).choose(x, _GAPS[x.kind])
