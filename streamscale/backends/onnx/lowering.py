"""The rules that turn each operation into ONNX nodes."""

import operator
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import refusal, rule_for
from streamscale.backends.arithmetic import DEFINITIONS, Primitives, evaluate, tree_of
from streamscale.backends.onnx.tensors import (
    DOUBLE,
    STRING,
    Tensor,
    code_of,
    count_up_to,
    group_of,
    position,
)
from streamscale.base.columns import is_sequence
from streamscale.base.dates import SECOND, offset_of, parts_of
from streamscale.base.shapes import shape_of
from streamscale.errors import needing_extra

with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto

_ACROSS = np.array([1])
_MISSING: dict[int, object] = {
    STRING: "",
    DOUBLE: np.float64("nan"),
    TensorProto.FLOAT: np.float32("nan"),
}


def lower(node: op.Node, read: Sequence[Tensor]) -> list[Tensor]:
    """Return a node's outputs, given its inputs and then its keys."""
    if is_sequence(node.inputs[0].dtype) and (table := op.ByPosition.of(node.operation)):
        return _by_position(node, table, *read)
    return rule_for(_RULES, node, "be exported to ONNX")(node, node.operation, *read)


def _arithmetic(node: op.Node, operation: op.Operation, *inputs: Tensor) -> list[Tensor]:
    constant = inputs[0].builder.constant
    primitives = {**_PRIMITIVES, "number": lambda value: constant(float(value))}
    return [evaluate(tree_of(operation), [x.cast(DOUBLE) for x in inputs], primitives)]


def _affine(node: op.Node, affine: op.Affine, x: Tensor, *keys: Tensor) -> list[Tensor]:
    if (keyed := affine.keyed) is None or keyed.keys is None:
        return _arithmetic(node, affine, x)
    slot = group_of(keyed.keys, keys)
    centers, scales = np.append(keyed.centers, affine.center), np.append(keyed.scales, affine.scale)
    return [(x.cast(DOUBLE) - slot.pick(centers)) / slot.pick(scales)]


def _clamp(node: op.Node, clamp: op.Clamp, x: Tensor, *keys: Tensor) -> list[Tensor]:
    bounds = map(group_of(clamp.groups.keys, keys).pick, clamp.bounds()) if clamp.groups else ()
    return _arithmetic(node, clamp, x, *bounds)


def _by_position(node: op.Node, table: op.ByPosition, x: Tensor, *keys: Tensor) -> list[Tensor]:
    shape = table.shape or (1,) * (len(shape_of(node.inputs[0].dtype)) or 1)
    parameters, x = table.parameters.reshape(len(table.names), -1, *shape), x.cast(DOUBLE)
    look_up = x.builder.constant if table.keys is None else group_of(table.keys, keys).pick
    first, *others = map(look_up, parameters)
    if table.kind == "scale":
        return [(x - first) / others[0]]
    if table.kind == "clamp":
        capped = x.test("Greater", others[0]).choose(others[0], x)
        return [x.test("Less", first).choose(first, capped)]
    missing = x.is_missing()
    filled = missing.choose(first, x)
    return [filled, missing.cast(TensorProto.UINT8)] if table.indicator else [filled]


def _bucket(_: op.Node, bucket: op.Bucket, x: Tensor) -> list[Tensor]:
    return [x.is_missing().choose(np.nan, count_up_to(x.cast(DOUBLE), bucket.edges).cast(DOUBLE))]


def _round(_: op.Node, rounding: op.Round, x: Tensor) -> list[Tensor]:
    return [x.cast(DOUBLE).cast(TensorProto.FLOAT if rounding.dtype == pl.Float32 else DOUBLE)]


def _date_parts(node: op.Node, operation: op.DateParts, x: Tensor) -> list[Tensor]:
    dtype = node.inputs[0].dtype
    if not (dtype.is_temporal() or (dtype.is_numeric() and operation.format == "%s")):
        raise refusal(node, "ONNX", "it reads text. Cast the column to dates before the fit")
    offset = offset_of(operation.zone)
    if operation.zone not in (None, "UTC") and offset is None and operation.parts != ("epoch",):
        reason = f"it needs the rules of the zone {operation.zone}. Remove the zone before the fit"
        raise refusal(node, "ONNX", reason)
    seconds = x * 86_400 if dtype == pl.Date else x
    shown = seconds + offset // SECOND if offset else seconds
    found = parts_of(shown // 60, operation.parts) | {"epoch": seconds}
    return [found[part] for part in operation.parts]


def _nullify(node: op.Node, operation: op.Nullify, x: Tensor) -> list[Tensor]:
    dtype = node.inputs[0].dtype
    if operation.result_type(dtype) != dtype:
        raise refusal(node, "ONNX", "it reads text as numbers. Convert the column before the fit")
    if dtype == pl.Null:
        dtype = pl.String() if x.kind == STRING else pl.Float64()
    if (held := operation.held_by(dtype)).is_empty():
        return [x]
    if x.kind not in _MISSING:
        reason = "whole numbers beyond 2**53 need a tensor of integers, which has no missing value"
        raise refusal(node, "ONNX", reason)
    return [position(x, held.unique().sort()).test("Less", 0).choose(x, _MISSING[x.kind])]


def _read_number(node: op.Node, _: op.ReadNumber, x: Tensor) -> list[Tensor]:
    if node.inputs[0].dtype == pl.String:
        raise refusal(node, "ONNX", "it reads text as numbers. Convert the column before the fit")
    return [x]


def _fill(_: op.Node, fill: op.Fill, x: Tensor, *keys: Tensor) -> list[Tensor]:
    missing = x.is_missing()
    if x.kind in _MISSING:  # A tensor of integers has no missing value to fill.
        values = fill.fills().cast(pl.String if x.kind == STRING else pl.Float64)
        own = group_of(fill.groups.keys, keys).pick(values.to_numpy()) if fill.groups else values[0]
        x = missing.choose(own, x if x.kind == STRING else x.cast(DOUBLE))
    return [x, missing.cast(TensorProto.UINT8)] if fill.indicator else [x]


def _indicators(_: op.Node, indicators: op.Indicators, x: Tensor) -> list[Tensor]:
    return [x.test("Equal", float(code)).cast(TensorProto.UINT8) for code, _ in indicators.named()]


def _map(_: op.Node, table: op.Map, *inputs: Tensor) -> list[Tensor]:
    return [group_of(table.keys, inputs).pick(np.append(table.values, np.float64(table.default)))]


def _project(node: op.Node, project: op.Project, *inputs: Tensor) -> list[Tensor]:
    is_cell = is_sequence(node.inputs[0].dtype)
    matrix = inputs[0].cast(DOUBLE).apply("Flatten") if is_cell else _matrix(inputs)
    centred = matrix - project.center
    return _columns(centred.apply("MatMul", project.axes.T), len(project.axes))


def _row_norm(node: op.Node, operation: op.RowNorm, *inputs: Tensor) -> list[Tensor]:
    if is_sequence(node.inputs[0].dtype):
        cells = inputs[0].cast(DOUBLE)
        normed = _normalize(cells.apply("Flatten"), operation.norm)
        shape = shape_of(node.inputs[0].dtype)
        return [normed.apply("Reshape", np.array([-1, *shape])) if shape[1:] else normed]
    return _columns(_normalize(_matrix(inputs), operation.norm), len(inputs))


def _normalize(matrix: Tensor, norm: str) -> Tensor:
    def or_one(divisor: Tensor) -> Tensor:
        return divisor.test("Greater", 0.0).choose(divisor, 1.0)

    sizes = matrix.is_finite().choose(matrix.apply("Abs"), 0.0)
    largest = or_one(sizes.builder.node("ReduceMax", sizes, axes=[1]))
    if norm == "max":
        return matrix / largest
    shares = sizes / largest
    total = (shares * shares if norm == "l2" else shares).apply("ReduceSum", _ACROSS)
    return matrix / largest / or_one(total.apply("Sqrt") if norm == "l2" else total)


def _matrix(columns: Sequence[Tensor]) -> Tensor:
    upright = (column.cast(DOUBLE).apply("Unsqueeze", _ACROSS) for column in columns)
    return columns[0].builder.node("Concat", *upright, axis=1)


def _columns(matrix: Tensor, width: int) -> list[Tensor]:
    return [matrix.builder.node("Gather", matrix, n, kind=DOUBLE, axis=1) for n in range(width)]


def _refuse_join(node: op.Node, *_: object) -> NoReturn:
    raise refusal(node, "ONNX", "it has no way to spell and join values")


def _refuse_expression(node: op.Node, operation: op.RowExpression, *_: Tensor) -> NoReturn:
    reason = f"{operation.text[:60]!r} is more than plain arithmetic. Compute it before the fit"
    raise refusal(node, "ONNX", reason)


_PRIMITIVES: Primitives = {
    **{
        name: operator.methodcaller("apply", name.title())
        for name in ("abs", "sqrt", "log", "exp", "sin", "cos", "floor")
    },
    "table": np.array,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: b.test("Equal", 0.0).choose(a * np.inf, a / b),
    "divide": operator.truediv,
    # The runtime would drop an addition of zero, so -0.0 is replaced by a test.
    "pow": lambda a, b: a.test("Equal", 0.0).choose(a.apply("Abs"), a).apply("Pow", b),
    "less": lambda a, b: a.test("Less", b),
    "equal": lambda a, b: a.test("Equal", b),
    "or": lambda a, b: a.test("Or", b),
    "is_nan": Tensor.is_missing,
    "choose": Tensor.choose,
    "search": lambda x, table: count_up_to(x, table) - 1,
    "pick": Tensor.pick,
}

_RULES: dict[type, Callable[..., list[Tensor]]] = {
    **dict.fromkeys(DEFINITIONS, _arithmetic),
    op.Affine: _affine,
    op.AsArray: lambda _, operation, x: [x.cast(DOUBLE)],
    op.Bucket: _bucket,
    op.Clamp: _clamp,
    op.Copy: lambda _, copy, x: [x],
    op.DateParts: _date_parts,
    op.Fill: _fill,
    op.Indicators: _indicators,
    op.Join: _refuse_join,
    op.Lookup: lambda _, lookup, x: [code_of(x, lookup.essential())],
    op.Map: _map,
    op.Nullify: _nullify,
    op.Project: _project,
    op.ReadNumber: _read_number,
    op.Round: _round,
    op.RowExpression: _refuse_expression,
    op.RowNorm: _row_norm,
}
