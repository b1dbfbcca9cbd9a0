"""The kernel for arithmetic on the elements of lists and arrays.

It broadcasts parameters over a few rows at a time, and takes those rows through a whole chain of
operations. So a batch of images is never held as float64.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale import graph as op
from streamscale.backends.arithmetic import DEFINITIONS
from streamscale.backends.eager.arithmetic import function_of
from streamscale.backends.eager.tables import ByGroup, UnknownLog
from streamscale.backends.eager.values import Numbers, Value, as_numbers, as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, element_type, is_sequence

_BLOCK = 1 << 15  # This many values stay in the processor's cache.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scale": lambda x, center, scale: (x - center) / scale,
    "unscale": lambda x, center, scale: x * scale + center,
    "clamp": lambda x, lower, upper: np.where(x < lower, lower, np.where(upper < x, upper, x)),
    "fill": lambda x, value: np.where(np.isnan(x), value, x),
}


def is_on_cells(node: op.Node) -> bool:
    """Return whether `CellArithmetic` runs a node."""
    is_arithmetic = isinstance(node.operation, (*DEFINITIONS, op.Round, op.ByPosition))
    is_arithmetic |= isinstance(node.operation, op.Undo) and bool(op.ByPosition.of(node.operation))
    return is_arithmetic and is_sequence(node.inputs[0].dtype)


def chains(
    nodes: Sequence[op.Node], readers: Mapping[op.Column, int]
) -> dict[op.Node, list[op.Node]]:
    """Return the runs of nodes that can share one `CellArithmetic`, by the first of each."""
    found: dict[op.Node, list[op.Node]] = {}
    ends: dict[op.Column, list[op.Node]] = {}
    for node in filter(is_on_cells, nodes):
        if (chain := ends.get(node.inputs[0])) is None or op.ByPosition.of(node.operation):
            chain = found[node] = []
        chain.append(node)
        is_rounded = isinstance(node.operation, op.Round)
        if len(node.outputs) == readers[node.outputs[0]] == 1 and not is_rounded:
            ends[node.outputs[0]] = chain
    return {first: chain for first, chain in found.items() if len(chain) > 1}


class CellArithmetic(ByGroup):
    """The kernel of a chain of nodes. Only the first may have parameters by group or position."""

    def __init__(self, *nodes: op.Node) -> None:
        first = nodes[0]
        self.name, self.table = first.inputs[0].name, op.ByPosition.of(first.operation)
        self.kind = self.table and (
            "unscale" if isinstance(first.operation, op.Undo) else self.table.kind
        )
        logged = self.name if self.kind in ("scale", "unscale") else first.use
        super().__init__(logged, self.table.keys if self.table else None)
        rest = [node.operation for node in nodes[bool(self.table) :]]
        self.rest = [function_of(x, 1) for x in rest if not isinstance(x, op.Round)]
        is_narrow = element_type(nodes[-1].outputs[0].dtype) == pl.Float32
        self.result = np.dtype("f4" if is_narrow else "f8")

    def __call__(self, value: Value, *keys: Value, log: UnknownLog | None = None) -> list[Value]:
        if self.kind == "fill":
            elements = Elements(as_series(value), of_null_rows=True)
            numbers = as_numbers(elements.values)
            gaps, numbers = numbers.missing, Numbers(numbers.values, None, elements.filled())
            if elements.values.has_nulls():
                numbers = numbers.holding(np.where(gaps, np.nan, numbers.values))
        else:
            numbers = as_numbers(value)
        made: list[Value] = [numbers.holding(self._computed(numbers, keys, log))]
        if self.table and self.table.indicator:
            made.append(numbers.holding(gaps.view(np.uint8)))
        return made

    def _computed(self, numbers: Numbers, keys: Sequence[Value], log: UnknownLog | None) -> Array:
        assert numbers.elements is not None
        values, elements, table, slots = numbers.values, numbers.elements, self.table, None
        shape = self._cell_shape(elements)
        if keys:
            slots = self.slots(keys, log)
            slots = slots[elements.lengths > 0] if shape else slots[elements.rows()]
        if table:
            parameters = self._parameters(shape)
        # Arrow's pool keeps its pages, where NumPy's would be faulted in for every batch.
        result = np.frombuffer(pa.allocate_buffer(len(values) * self.result.itemsize), self.result)
        width = prod(shape) or 1
        rows = max(_BLOCK // width, 1)
        for row in range(0, len(values) // width, rows):
            run = slice(row * width, (row + rows) * width)
            x = values[run].astype(np.float64, copy=False)
            if self.kind:
                own = (
                    parameters[:, -1:] if slots is None else parameters[:, slots[row : row + rows]]
                )
                x = _FUNCTIONS[self.kind](x.reshape(-1, *shape), *own).ravel()
            for function in self.rest:
                x = function(x)
            result[run] = x
        return result

    def _cell_shape(self, elements: Elements) -> tuple[int, ...]:
        """Return the shape over which parameters are broadcast. It is empty for single values."""
        if self.table is None or not self.table.axis:
            return (prod(elements.shape),) if elements.shape and self.keys is not None else ()
        if elements.shape:
            self.table.check_shape(self.name, elements.shape)
            return elements.shape
        for length in np.unique(elements.lengths[elements.lengths > 0]).tolist():
            self.table.check_shape(self.name, (length,))
        return self.table.shape

    def _parameters(self, shape: tuple[int, ...]) -> Array:
        assert self.table is not None
        parameters = self.table.parameters
        if not self.table.axis:
            return parameters[..., None] if shape else parameters
        if self.keys is None and len(shape) > 1 and len(shape) in self.table.axis:
            # With channels last, NumPy would take twice as long over runs of three values.
            return np.broadcast_to(parameters, (*parameters.shape[:-2], *shape[-2:])).copy()
        return parameters
