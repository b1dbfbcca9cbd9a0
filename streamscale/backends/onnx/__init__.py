"""The export of a graph as an ONNX model.

Tensors have no null. A missing number, code or date is NaN, and missing text is the empty string.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends import check_exportable, check_row_wise, refusal
from streamscale.backends.onnx.lowering import lower
from streamscale.backends.onnx.tensors import DOUBLE, INT64, STRING, Builder, Tensor
from streamscale.base.columns import element_type, is_sequence, unnamed
from streamscale.base.shapes import shape_of
from streamscale.errors import needing_extra
from streamscale.graph.axes import by_position
from streamscale.graph.graph import compacted
from streamscale.graph.signatures import group_keys
from streamscale.version import __version__

with needing_extra("onnx", "Writing ONNX"):
    from onnx import ModelProto, TensorProto, helper

MOST_ENTRIES = 1_000_000

_MATRIX = "features"
_OPSETS = {"": 17, "ai.onnx.ml": 3}


def to_onnx(
    graph: op.Graph, inputs: Sequence[str], matrix: pl.DataType | None = None
) -> ModelProto:
    """Return the model. With `matrix`, the outputs are the columns of one tensor of that type."""
    check_row_wise(graph, "ONNX")
    names = [column.name for column in graph.outputs]
    builder = Builder([*inputs, *(names if matrix is None else [_MATRIX])])
    graph, blocks = (graph, []) if matrix is None else compacted(graph)
    shapes = dict(_shapes(graph))
    for node in graph.nodes:
        check_exportable(node, "ONNX", MOST_ENTRIES, holds_lists=node.inputs[0].name in shapes)
        if not all(column.name for column in node.reads):
            raise refusal(node, "ONNX", "a tensor needs a name. Rename the column")
    tables, values = _tables(graph), {}
    for name in inputs:
        kind = _input_type(element_type(graph.inputs[name].dtype), tables.get(name, []))
        values[graph.inputs[name]] = builder.input(name, kind, shapes.get(name, ()))
    whole: set[op.Column] = set()
    for node in graph.nodes:
        values |= zip(node.outputs, lower(node, [values[x] for x in node.reads]), strict=True)
        if _gives_whole_codes(node, whole):
            whole.add(node.outputs[0])
        if is_sequence(node.outputs[0].dtype) and (shape := shapes.get(node.inputs[0].name)):
            shapes |= {column.name: shape for column in node.outputs}
    if matrix is None:
        for column in graph.outputs:
            value = values[column].cast(INT64) if column in whole else values[column]
            # A graph's names are unique, so a column that keeps its name needs another.
            builder.output(column.name, value, shapes.get(column.name, ()), taken=graph.inputs)
    else:
        made = {column.name: values[column] for column in graph.outputs}
        shapes = {x.name: shapes[x.name] for x in graph.outputs if is_sequence(x.dtype)}
        kind = TensorProto.FLOAT if matrix == pl.Float32 else DOUBLE
        joined = _side_by_side(made, blocks, names, shapes, kind)
        width = sum(prod(shapes.get(name, ())) for name in names)
        builder.output(_MATRIX, joined, [width], graph.inputs)
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    body = helper.make_graph(
        builder.nodes, "streamscale", builder.inputs, builder.outputs, builder.constants
    )
    return helper.make_model(
        body,
        opset_imports=opsets,
        ir_version=8,
        producer_name="streamscale",
        producer_version=__version__,
    )


def _side_by_side(
    made: dict[str, Tensor],
    blocks: list[op.Node],
    names: list[str],
    shapes: dict[str, tuple[int, ...]],
    kind: int,
) -> Tensor:
    """Return the outputs as a matrix. One comparison makes all of a code's indicators."""
    by_name = {block.inputs[0].name: block for block in blocks}
    parts, order = [], []
    for name, value in made.items():
        part = value.apply("Flatten") if name in shapes else value.apply("Unsqueeze", np.array([1]))
        if (block := by_name.get(name)) and isinstance(block.operation, op.Indicators):
            codes = [code for code, _ in block.operation.named()]
            part = part.cast(DOUBLE).test("Equal", np.array(codes, np.float64))
            order += [column.name for column in block.outputs]
        else:
            order.append(name)
        parts.append(part.cast(kind))
    builder = parts[0].builder
    matrix = builder.node("Concat", *parts, axis=1)
    if order == names:
        return matrix
    ranks = {name: rank for rank, name in enumerate(names)}
    owners = np.repeat([ranks[x] for x in order], [prod(shapes.get(x, ())) for x in order])
    return builder.node("Gather", matrix, np.argsort(owners, kind="stable"), kind=kind, axis=1)


def _gives_whole_codes(node: op.Node, whole: set[op.Column]) -> bool:
    """Return whether a node gives codes that are never null, and so can be integers."""
    if isinstance(lookup := node.operation, op.Lookup):
        return None not in (lookup.missing_code, lookup.unknown_code)
    return isinstance(node.operation, op.Fill) and node.inputs[0] in whole


def _shapes(graph: op.Graph) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and the shape of each list or array column whose cells have one shape."""
    yield from ((name, table.shape) for name, table in by_position(graph.nodes))
    for node in graph.nodes:
        if shape := shape_of(node.inputs[0].dtype):
            yield node.inputs[0].name, shape


def _tables(graph: op.Graph) -> dict[str, list[pl.Series]]:
    """Return, for each column, the values that it or a copy of it is compared with."""
    tables: dict[str, list[pl.Series]] = {}
    originals: dict[str, str] = {}

    def name_of(x: op.Column) -> str:
        return x.name if x.is_raw else originals.get(x.name, x.name)

    for node in graph.nodes:
        if isinstance(node.operation, op.Copy):
            originals[node.outputs[0].name] = name_of(node.inputs[0])
        for column, keys in _key_columns(node):
            tables.setdefault(name_of(column), []).append(unnamed(keys))
    return tables


def _key_columns(node: op.Node) -> Iterator[tuple[op.Column, pl.Series]]:
    match operation := node.operation:
        case op.Lookup():
            yield node.inputs[0], operation.table()[0]
        case op.Fill(value):
            yield node.inputs[0], value
        case op.Nullify():
            yield node.inputs[0], operation.held_by(node.inputs[0].dtype)
        case op.Map(keys):
            yield from zip(node.inputs, keys, strict=True)
    if (table := group_keys(operation)) is not None:
        yield from zip(node.keys, table, strict=True)


def _input_type(dtype: pl.DataType, tables: list[pl.Series]) -> int:
    """Return an input's type. Doubles can hold NaN, but cannot tell long ids apart."""
    if dtype == pl.String or any(keys.dtype == pl.String for keys in tables):
        return STRING
    whole = [keys.cast(pl.Float64) for keys in tables if keys.dtype.is_integer()]
    if any((keys.abs() >= 2**53).any() for keys in whole):
        return TensorProto.UINT64 if dtype == pl.UInt64 else INT64
    return TensorProto.FLOAT if dtype in (pl.Float32, pl.Float16) else DOUBLE
