"""Each operation as ONNX nodes."""

import operator
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import normal
from streamscale.backends.export import refusal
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
from streamscale.errors import needing_extra


def date_parts(node: op.Node, operation: op.DateParts, x: Tensor) -> list[Tensor]:
    dtype = node.inputs[0].dtype
    if not dtype.is_temporal():
        raise refusal(node, "ONNX", "it reads text. Cast the column to dates before the fit")
    offset = offset_of(operation.zone)
    if operation.zone not in (None, "UTC") and offset is None and operation.parts != ("epoch",):
        reason = f"it needs the rules of the zone {operation.zone}. Remove the zone before the fit"
        raise refusal(node, "ONNX", reason)
    seconds = x * 86_400 if dtype == pl.Date else x
    shown = seconds + offset // SECOND if offset else seconds
    found = parts_of(shown // 60, operation.parts) | {"epoch": seconds}
    return [found[part] for part in operation.parts]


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


with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto

_ACROSS = np.array([1])


def lower(node: op.Node, read: Sequence[Tensor]) -> list[Tensor]:
    x, is_matrix = read[0], is_sequence(node.inputs[0].dtype)
    match operation := node.operation:
        case op.Nullify():
            return [nullify(node, operation, x)]
        case op.Join():
            raise refusal(node, "ONNX", "it has no way to spell and join values")
        case op.Copy():
            return [x]
        case op.RowExpression(text):
            reason = f"{text[:60]!r} is more than plain arithmetic. Compute it before the fit"
            raise refusal(node, "ONNX", reason)
        case op.DateParts():
            return date_parts(node, operation, x)
        case op.Indicators():
            hot = (x.test("Equal", float(code)) for code, _ in operation.named())
            return [flags.cast(TensorProto.UINT8) for flags in hot]
        case op.Lookup():
            return [code_of(x, operation.essential())]
        case op.Fill(indicator=indicator):
            missing = x.is_missing()
            if x.kind == STRING:
                x = missing.choose(_fills(operation, pl.String(), read[1:]), x)
            elif x.kind in (DOUBLE, TensorProto.FLOAT):
                x = missing.choose(_fills(operation, pl.Float64(), read[1:]), x.cast(DOUBLE))
            return [x, missing.cast(TensorProto.UINT8)] if indicator else [x]
        case op.Map(keys, values, default):
            return [group_of(keys, read).pick(np.append(values, np.float64(default)))]

    numbers = [value.cast(DOUBLE) for value in read[: len(node.inputs)]]
    match operation:
        case op.Formula():
            return [operation.evaluate(numbers, _MEANINGS | {"number": x.builder.constant})]
        case op.Project(center, axes):
            return _columns((_matrix(numbers) - center).apply("MatMul", axes.T), len(axes))
        case op.RowNorm(norm) if is_matrix:
            return [_normalize(numbers[0], norm)]
        case op.RowNorm(norm):
            return _columns(_normalize(_matrix(numbers), norm), len(numbers))
    return [_arithmetic(numbers[0], operation, read[1:], is_matrix=is_matrix)]


def _fills(fill: op.Fill, dtype: pl.DataType, keys: Sequence[Tensor]) -> object:
    values = fill.fills().cast(dtype)
    return group_of(fill.groups.keys, keys).pick(values.to_numpy()) if fill.groups else values[0]


def _slot(table: pl.DataFrame, keys: Sequence[Tensor], *, is_matrix: bool) -> Tensor:
    slot = group_of(table, keys)
    return slot.apply("Unsqueeze", _ACROSS) if is_matrix else slot


def _if_below(a: Tensor, b: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return a.test("Less", b).choose(then, otherwise)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return b.test("Equal", 0.0).choose(a * np.inf, a / b)


_MEANINGS: dict[str, Callable[..., Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    **{
        name: operator.methodcaller("apply", name.title()) for name in ("abs", "sqrt", "log", "exp")
    },
}


def _matrix(columns: Sequence[Tensor]) -> Tensor:
    upright = (column.apply("Unsqueeze", _ACROSS) for column in columns)
    return columns[0].builder.node("Concat", *upright, axis=1)


def _columns(matrix: Tensor, width: int) -> list[Tensor]:
    return [matrix.builder.node("Gather", matrix, n, kind=DOUBLE, axis=1) for n in range(width)]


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


def _arithmetic(
    x: Tensor, operation: op.Operation, keys: Sequence[Tensor], *, is_matrix: bool
) -> Tensor:
    match operation:
        case op.Affine(center, scale, None):
            return (x - center) / scale
        case op.Affine(keyed=op.Keyed(centers, scales, None)):
            return (x - centers) / scales
        case op.Affine(center, scale, op.Keyed(centers, scales, pl.DataFrame() as table)):
            slot = _slot(table, keys, is_matrix=is_matrix)
            return (x - slot.pick(np.append(centers, center))) / slot.pick(np.append(scales, scale))
        case op.Stretch(width, start):
            return x * width + start
        case op.PowerTransform():
            meanings = _MEANINGS | {"number": x.builder.constant}
            bent: Tensor = operation.evaluate(x, meanings, _if_below)
            return bent
        case op.Clamp(groups=op.Groups(table)):
            return x.clamp(*map(_slot(table, keys, is_matrix=is_matrix).pick, operation.bounds()))
        case op.Clamp(lower, upper):
            return x.clamp(lower, upper)
        case op.SignedLog():
            size = x.apply("Abs")
            # ONNX has no log1p, and adding 1 would round a small value away.
            series = x * (size * (size * (1 / 3) - 0.5) + 1.0)
            signed = (size + 1.0).apply("Log") * x.test("Less", 0.0).choose(-1.0, 1.0)
            return size.test("Less", 1e-4).choose(series, signed)
        case op.Interpolate():
            knots, at, after, slopes = operation.segments()
            held = x.clamp(knots[0], knots[-1])
            knot = count_up_to(held, knots) - 1
            beyond = held - knot.pick(knots)
            between = knot.pick(after) + beyond * knot.pick(slopes)
            level = beyond.test("Equal", 0.0).choose(knot.pick(at), between)
            return x.is_finite().choose(x.test("Greater", knots[-1]).choose(1.0, level), x)
        case op.Probit():
            level = x.clamp(op.Probit.MARGIN, 1 - op.Probit.MARGIN)
            q, number = level - 0.5, x.builder.constant
            is_low = q.test("Less", 0.0)
            depth = (is_low.choose(level, number(1.0) - level).apply("Log") * -1.0).apply("Sqrt")
            tail = normal.tail(depth, number) * is_low.choose(-1.0, 1.0)
            is_central = q.apply("Abs").test("LessOrEqual", normal.CENTRAL_REACH)
            return x.is_finite().choose(is_central.choose(normal.central(q, number), tail), x)
        case op.Bucket(edges):
            return x.is_missing().choose(np.nan, count_up_to(x, edges).cast(DOUBLE))
        case op.Round(dtype):
            return x.cast(TensorProto.FLOAT if dtype == pl.Float32 else DOUBLE)
    raise AssertionError(operation)
