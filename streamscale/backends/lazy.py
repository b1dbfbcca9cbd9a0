"""The backend for lazy Polars frames. Every expression is elementwise, so the query streams."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.arithmetic import Primitives, evaluate, tree_of
from streamscale.backends.eager import Kernels
from streamscale.backends.eager.cells import CellArithmetic, chains
from streamscale.backends.eager.kernels import Kernel
from streamscale.backends.eager.values import as_series
from streamscale.base.columns import col, frame_of, is_sequence, unnamed
from streamscale.graph.signatures import conversions, group_keys, result_types


class _Expression(NamedTuple):
    """A column's expression. `depth` counts the `with_columns` that must come before it."""

    expr: pl.Expr
    dtype: pl.DataType
    depth: int = 0


def apply(graph: op.Graph, kernels: Kernels, data: pl.LazyFrame | pl.DataFrame) -> pl.LazyFrame:
    """Return the query that transforms the data."""
    frame, is_held = data.lazy(), isinstance(data, pl.DataFrame)
    schema = frame.collect_schema()
    layout = graph.layout(schema.names())
    lowering = _Lowering(graph, kernels, schema, is_held)
    fused = chains(graph.nodes, lowering.readers)
    absorbed = {node for chain in fused.values() for node in chain[1:]}
    for node in graph.nodes:
        if node not in absorbed:
            lowering.lower(*fused.get(node, [node]))
    for layer in lowering.layers:
        frame = frame.with_columns(layer)
    return frame.select(
        col(column.name) if column.is_raw else lowering.values[column].expr.alias(column.name)
        for column in layout
    )


class _Lowering:
    def __init__(self, graph: op.Graph, kernels: Kernels, schema: pl.Schema, is_held: bool) -> None:
        self.kernels = kernels
        self.layers: list[list[pl.Expr]] = []
        self.values = {x: _Expression(unnamed(col(n)), schema[n]) for n, x in graph.inputs.items()}
        for name, (function, dtype) in conversions(graph, schema, may_be_blank=is_held).items():
            converted = _by_kernel(function, [col(name)], [dtype])
            self.values[op.Column(name)] = _Expression(unnamed(converted), dtype)
        self.readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.reads)])

    def lower(self, node: op.Node, *chained: op.Node) -> None:
        read = [self.values[column] for column in node.reads]
        dtypes = result_types(node.operation, [x.dtype for x in read[: len(node.inputs)]])
        for later in chained:
            dtypes = result_types(later.operation, dtypes)
        if isinstance(node.operation, op.Indicators):  # The code is found once, for all of them.
            read = [self._held(read[0])]
        depth = max(x.depth for x in read)
        exprs = _native(node.operation, read[0], dtypes[0]) if dtypes else []
        if exprs is None:
            kernel = CellArithmetic(node, *chained) if chained else self.kernels[node]
            exprs = [_by_kernel(kernel, [x.expr for x in read], dtypes)]
            if len(dtypes) > 1:
                together, _, depth = self._held(_Expression(exprs[0], pl.Null(), depth))
                exprs = [together.struct.field(str(number)) for number in range(len(dtypes))]
        for column, expr, dtype in zip((node, *chained)[-1].outputs, exprs, dtypes, strict=True):
            made = _Expression(expr, dtype, depth)
            self.values[column] = self._held(made) if self.readers[column] > 1 else made

    def _held(self, value: _Expression) -> _Expression:
        """Compute a value once, as a column, and refer to it."""
        self.layers += [[] for _ in range(len(self.layers), value.depth + 1)]
        name = f"\0held {value.depth} {len(self.layers[value.depth])}"
        self.layers[value.depth].append(value.expr.alias(name))
        return _Expression(pl.col(name), value.dtype, value.depth + 1)


def _native(
    operation: op.Operation, value: _Expression, result: pl.DataType
) -> list[pl.Expr] | None:
    """Return Polars' own expressions for an operation, or None if it needs a kernel."""
    rule = _RULES.get(type(operation))
    if rule is None or group_keys(operation) is not None:
        return None
    if is_sequence(result) and not isinstance(operation, op.Round):
        return None
    return rule(operation, value.expr, result)


def _arithmetic(operation: op.Operation, x: pl.Expr, result: pl.DataType) -> list[pl.Expr]:
    given = x.cast(result)
    # The divisor is made from the input, since a dividend that it used would be computed twice.
    primitives = {**_PRIMITIVES, "divide": lambda a, divisor: a / _beside(given, divisor)}
    return [evaluate(tree_of(operation), [given], primitives)]


def _fill(fill: op.Fill, x: pl.Expr, result: pl.DataType) -> list[pl.Expr]:
    x = x.cast(result).fill_nan(None) if result.is_float() else x.cast(result)
    filled = x.fill_null(pl.lit(fill.value).first().cast(result))
    return [filled, x.is_null().cast(pl.UInt8)] if fill.indicator else [filled]


def _indicators(indicators: op.Indicators, x: pl.Expr, result: pl.DataType) -> list[pl.Expr] | None:
    if indicators.multi_hot:
        return None
    return [x.eq_missing(code).cast(result) for code, _ in indicators.named()]


def _beside(x: pl.Expr, divisor: float) -> pl.Expr:
    """Return a column that holds `divisor` wherever the float64 `x` has a value.

    Polars divides a batch by a literal through its reciprocal, but a single row truly, and the
    last bit differs. It always divides truly by a column, and this is the cheapest to make.
    As an integer, even a NaN or an infinity gives zero.
    """
    return (x.reinterpret(dtype=pl.Int64) * 0).reinterpret(dtype=pl.Float64) + divisor


def _by_kernel(kernel: Kernel, inputs: list[pl.Expr], dtypes: list[pl.DataType]) -> pl.Expr:
    """Return an expression that calls a kernel. Several outputs come as one struct.

    Lookups come this way too, since Polars' own would rebuild their tables for each batch.
    """
    names = list(map(str, range(len(dtypes))))

    def run(batches: Sequence[pl.Series]) -> pl.Series:
        with np.errstate(all="ignore"):  # As a decorator, it could not be pickled.
            made = kernel(*batches)
        columns = list(map(as_series, made if isinstance(made, list) else [made]))
        return columns[0] if len(columns) == 1 else frame_of(names, columns).to_struct()

    result = dtypes[0] if len(dtypes) == 1 else pl.Struct(dict(zip(names, dtypes, strict=True)))
    named = [expr.alias(f"input {number}") for number, expr in enumerate(inputs)]
    return pl.map_batches(named, run, result, is_elementwise=True)


_PRIMITIVES: Primitives = {
    "number": float,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "abs": abs,
    "log1p": pl.Expr.log1p,
    "copysign": lambda size, x: x.sign() * size,
}

# Polars runs these to the same bits as the kernels, which run all the rest. Scaling a large frame
# by way of the kernels takes 48% longer.
_RULES: dict[type, Callable[[Any, pl.Expr, pl.DataType], list[pl.Expr] | None]] = {
    **dict.fromkeys([op.Affine, op.Stretch, op.SignedLog], _arithmetic),
    op.Clamp: lambda clamp, x, result: [x.cast(result).clip(clamp.lower, clamp.upper)],
    op.Fill: _fill,
    op.Indicators: _indicators,
    op.Round: lambda _, x, result: [x.cast(result)],
}
