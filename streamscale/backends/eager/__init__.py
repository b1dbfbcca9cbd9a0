"""The NumPy backend, which runs a graph on a batch in memory with no query to plan.

Its kernels define the bits of every operation. The lazy backend calls them too, for all but the
simplest operations.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager.arithmetic import RoundedScaling
from streamscale.backends.eager.cells import CellArithmetic, chains
from streamscale.backends.eager.kernels import Kernel, Kernels
from streamscale.backends.eager.tables import ByGroup, CategoryCoder, UnknownLog, unknown_category
from streamscale.backends.eager.values import Value, as_series
from streamscale.base.columns import is_sequence
from streamscale.graph.signatures import result_types

__all__ = ["Kernels", "Program", "UnknownLog", "through", "unknown_category"]


class Program:
    """A list of kernels that makes the `wanted` columns from the `given` ones."""

    def __init__(
        self,
        nodes: Sequence[op.Node],
        given: Sequence[op.Column],
        wanted: Sequence[op.Column],
        kernels: Kernels | None = None,
    ) -> None:
        calls = _calls(nodes, wanted, Kernels() if kernels is None else kernels)
        columns = [*given, *(column for call in calls for column in call.outputs)]
        slots = {column: slot for slot, column in enumerate(columns)}
        last_reader = {column: call for call in calls for column in call.reads}
        for column in wanted:
            last_reader.pop(column, None)
        self._wanted = [slots[column] for column in wanted]
        self._calls = [
            (
                call.kernel,
                [slots[column] for column in call.reads],
                [slots[column] for column in call.reads if last_reader.get(column) is call],
            )
            for call in calls
        ]

    @np.errstate(all="ignore")
    def __call__(self, given: Sequence[Value], unknown: UnknownLog | None = None) -> list[Value]:
        """Run the kernels, and add the counts of unknown categories and groups to `unknown`."""
        values: list[Value] = list(given)
        take = values.__getitem__
        for kernel, read, spent in self._calls:
            if unknown is not None and isinstance(kernel, CategoryCoder | ByGroup):
                made: Value | list[Value] = kernel(*map(take, read), log=unknown)
            else:
                made = kernel(*map(take, read))
            if isinstance(made, list):
                values += made
            else:
                values.append(made)
            for slot in spent:
                values[slot] = None  # type: ignore[call-overload]
        return list(map(take, self._wanted))


def through(operations: Sequence[op.Operation], values: pl.Series) -> pl.Series:
    """Put a few values through operations of one input, each taking the last one's first output."""
    first = column = op.Column("", values.dtype)
    nodes: list[op.Node] = []
    for operation in operations:
        dtypes = enumerate(result_types(operation, [column.dtype]))
        outputs = [op.Column(str(n), dtype, made_by=str(len(nodes))) for n, dtype in dtypes]
        nodes.append(op.Node(operation, column, outputs))
        column = outputs[0]
    return as_series(Program(nodes, [first], [column])([values])[0])


class _Call(NamedTuple):
    kernel: Kernel
    reads: tuple[op.Column, ...]
    outputs: tuple[op.Column, ...]


def _calls(nodes: Sequence[op.Node], wanted: Sequence[op.Column], kernels: Kernels) -> list[_Call]:
    """Return a call for each node, but one for each chain of nodes that has a fused kernel."""
    readers = Counter([*wanted, *(column for node in nodes for column in node.reads)])
    fused: list[tuple[Sequence[op.Node], Kernel]] = [
        *((chain, CellArithmetic(*chain)) for chain in chains(nodes, readers).values()),
        *_scalings(nodes, readers),
    ]
    calls = {chain[0]: _Call(kernel, chain[0].reads, chain[-1].outputs) for chain, kernel in fused}
    absorbed = {node for chain, _ in fused for node in chain[1:]}
    return [
        calls.get(node) or _Call(kernels[node], node.reads, node.outputs)
        for node in nodes
        if node not in absorbed
    ]


def _scalings(
    nodes: Sequence[op.Node], readers: Counter[op.Column]
) -> Iterator[tuple[Sequence[op.Node], Kernel]]:
    """Yield each chain of nodes that is a `RoundedScaling`, with that kernel."""
    makers = {
        x: node
        for node in nodes
        for x in node.outputs
        if readers[x] == 1 and not is_sequence(x.dtype)
    }
    for end in nodes:
        if not isinstance(rounding := end.operation, op.Round):
            continue
        match makers.get(end.inputs[0]):
            case op.Node(op.Affine(keyed=None) as affine, [given]) as middle:
                match makers.get(given):
                    case op.Node(op.Clamp(groups=None) as clamp) as start:
                        yield (start, middle, end), RoundedScaling(affine, rounding, clamp)
                    case _:
                        yield (middle, end), RoundedScaling(affine, rounding, None)
