"""Operations as an ONNX graph.

Tensors have no null. A missing number, code or date is NaN, and missing text is the empty string.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends import normal
from streamscale.backends.export import check_exportable, refusal
from streamscale.backends.onnx.graph import DOUBLE, INT64, STRING, Graph, Tensor
from streamscale.backends.onnx.search import code_of, count_up_to, group_of
from streamscale.core.columns import element_type, unnamed
from streamscale.core.extras import needing_extra
from streamscale.version import __version__

with needing_extra("onnx", "Writing ONNX"):
    from onnx import ModelProto, TensorProto, helper

MOST_ENTRIES = 1_000_000

_OPSETS = {"": 17, "ai.onnx.ml": 3}


def to_onnx(tracks: Sequence[op.Track], inputs: Sequence[str]) -> ModelProto:
    graph = Graph([*inputs, *(name for track in tracks for name in track.outputs)])
    types = {name: dtype for track in tracks for name, dtype in track.group_keys.items()}
    types |= {track.column: element_type(track.dtype) for track in tracks}
    widths = {track.column: _width(track) for track in tracks}
    for track in tracks:
        check_exportable(track, "ONNX", MOST_ENTRIES, holds_lists=widths[track.column] is not None)
        if not track.column:
            raise refusal(track, track.steps[0], "ONNX", "a tensor needs a name. Rename the column")
    tables = [(name, keys) for track in tracks for name, keys in _key_columns(track)]
    values = {}
    for name in inputs:
        kind = _input_type(types[name], [keys for column, keys in tables if column == name])
        values[name] = graph.input(name, kind, widths.get(name))
    for track in tracks:
        for name, value in _lower(track, values).items():
            # A graph's names are unique, so a column that keeps its name needs another.
            graph.output(name, value, widths[track.column], taken=values.keys())
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    body = helper.make_graph(
        graph.nodes, "streamscale", graph.inputs, graph.outputs, graph.constants
    )
    return helper.make_model(
        body,
        opset_imports=opsets,
        ir_version=8,
        producer_name="streamscale",
        producer_version=__version__,
    )


def _width(track: op.Track) -> int | None:
    """The length of every row of a list or array column, if they have one."""
    if isinstance(track.dtype, pl.Array):
        return track.dtype.size
    keyed = (o.keyed for o in track.operations if isinstance(o, op.Affine) and o.keyed)
    return next((len(table.centers) for table in keyed if table.keys is None), None)


def _key_columns(track: op.Track) -> list[tuple[str, pl.Series]]:
    found = []
    for operation in track.operations:
        match operation:
            case op.Lookup():
                found.append((track.column, operation.table()[0]))
            case op.Fill(value):
                found.append((track.column, value))
            case op.Affine(keyed=op.Keyed(keys=pl.DataFrame() as keys)):
                found += [(column.name, unnamed(column)) for column in keys]
    return found


def _input_type(dtype: pl.DataType, tables: list[pl.Series]) -> int:
    """Doubles leave room for NaN, but cannot tell long ids apart."""
    if dtype == pl.String or any(keys.dtype == pl.String for keys in tables):
        return STRING
    whole = [keys.cast(pl.Float64) for keys in tables if keys.dtype.is_integer()]
    if any((keys.abs() >= 2**53).any() for keys in whole):
        return TensorProto.UINT64 if dtype == pl.UInt64 else INT64
    return TensorProto.FLOAT if dtype in (pl.Float32, pl.Float16) else DOUBLE


def _lower(track: op.Track, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, is_whole = inputs[track.column], False
    flags: dict[str, Tensor] = {}
    for operation in track.operations:
        match operation:
            case op.Indicators():
                return {
                    name: x.test("Equal", float(code)).cast(TensorProto.UINT8)
                    for code, name in operation.named()
                } | flags
            case op.Lookup():
                x = code_of(x, operation.essential())
                is_whole = None not in (operation.missing_code, operation.unknown_code)
            case op.Fill(value, indicator):
                missing = x.is_missing()
                if indicator:
                    flags[indicator] = missing.cast(TensorProto.UINT8)
                if x.kind == STRING:
                    x = missing.choose(value.item(), x)
                elif x.kind in (DOUBLE, TensorProto.FLOAT):
                    x = missing.choose(float(value.item()), x.cast(DOUBLE))
            case _:
                is_matrix, is_whole = _width(track) is not None, False
                x = _arithmetic(x.cast(DOUBLE), operation, inputs, is_matrix=is_matrix)
    if track.rounding is not None:
        x = x.cast(TensorProto.FLOAT if track.rounding == pl.Float32 else DOUBLE)
    return {track.column: x.cast(INT64) if is_whole else x} | flags


def _arithmetic(
    x: Tensor, operation: op.Operation, inputs: dict[str, Tensor], *, is_matrix: bool
) -> Tensor:
    match operation:
        case op.Affine(center, scale, None):
            return (x - center) / scale
        case op.Affine(keyed=op.Keyed(centers, scales, None)):
            return (x - centers) / scales
        case op.Affine(center, scale, op.Keyed(centers, scales, pl.DataFrame() as keys)):
            slot = group_of(keys, inputs)
            slot = slot.apply("Unsqueeze", np.array([1])) if is_matrix else slot
            return (x - slot.pick(np.append(centers, center))) / slot.pick(np.append(scales, scale))
        case op.Stretch(width, start):
            return x * width + start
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
            q, number = level - 0.5, x.graph.constant
            is_low = q.test("Less", 0.0)
            depth = (is_low.choose(level, number(1.0) - level).apply("Log") * -1.0).apply("Sqrt")
            tail = normal.tail(depth, number) * is_low.choose(-1.0, 1.0)
            is_central = q.apply("Abs").test("LessOrEqual", normal.CENTRAL_REACH)
            return x.is_finite().choose(is_central.choose(normal.central(q, number), tail), x)
        case op.Bucket(edges):
            return x.is_missing().choose(np.nan, count_up_to(x, edges).cast(DOUBLE))
    raise AssertionError(operation)
