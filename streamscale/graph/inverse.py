"""The inverse of a graph, which is a graph too."""

from dataclasses import replace

import numpy as np
import polars as pl

from streamscale.base.columns import float_type, is_sequence, with_elements
from streamscale.errors import UsageError, listing
from streamscale.graph import operations as op
from streamscale.graph.amounts import ReadNumber
from streamscale.graph.dates import DateParts
from streamscale.graph.expression import RowExpression
from streamscale.graph.expression.formula import Formula
from streamscale.graph.graph import Column, Graph, Node
from streamscale.graph.lookups import Indicators, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.operations import HashCode, Join
from streamscale.graph.past import past_nodes
from streamscale.graph.signatures import group_keys, result_types
from streamscale.graph.text import MeasureText, Summarize, Tokenize
from streamscale.graph.time import Ticks

# Undoing these involves no arithmetic.
_EXACT = op.Fill | Lookup | Indicators | op.Round | op.Copy | Nullify


def inverse(graph: Graph) -> Graph:
    """Return the graph that restores the data from the outputs, or raise `UsageError`."""
    graph = _without_past(graph)
    builder = _InverseBuilder(graph)
    # Group keys are needed as they first were, so they are undone before all else.
    of_keys = _downstream(graph, {key for node in graph.nodes for key in node.keys})
    backwards = graph.nodes[::-1]
    for node in sorted(backwards, key=lambda node: node not in of_keys):
        builder.undo(node, gives_key=node in of_keys)

    places: dict[str, tuple[Column, ...]] = {column.name: () for column in graph.outputs}
    read = Graph(tuple(builder.nodes)).inputs
    is_in_order = True
    for name, place in graph.places.items():
        if name in graph.inputs and Column(name) not in place:
            own = [column.name for column in place if column.name in read]
            is_in_order = is_in_order and bool(own)
            anchor = own[0] if own else next(output for output in places if output in read)
            places[anchor] += (builder.restored(graph.inputs[name]),)
    undone = Graph(tuple(builder.nodes), places, graph.schema, reorders=not is_in_order)
    return replace(undone, dimensions=graph.dimensions)


def _without_past(graph: Graph) -> Graph:
    """Return the graph without the nodes that give only features of the past, which are dropped."""
    uses = {node.use for node in past_nodes(graph)}
    added: set[Column] = set()
    nodes = []
    for node in graph.nodes:
        if node.use in uses or isinstance(node.operation, Ticks) or added.issuperset(node.inputs):
            added.update(node.outputs)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _downstream(graph: Graph, columns: set[Column]) -> set[Node]:
    reached, nodes = set(columns), set()
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.add(node)
    return nodes


class _InverseBuilder:
    """The inverse's nodes so far. `known` maps a forward column to its inverse column."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.known = {column: replace(column, made_by="") for column in graph.outputs}
        for name, column in graph.inputs.items():
            if column in graph.places.get(name, [column]):
                self.known[column] = column
        self.computed: set[Column] = set()

    def undo(self, node: Node, *, gives_key: bool) -> None:
        if all(column in self.known for column in node.inputs):  # The node's inputs are kept.
            return
        if fault := _fault(node, gives_key=gives_key) or self._lacking(node):
            roots = listing(self.graph.roots(node.inputs))
            hint = ", or fit it with indicator=True" if "forgets" in fault else ""
            raise UsageError(
                f"{node.subject} {fault}, so it has no inverse. Leave the column out with "
                f"scaler.drop({roots}){hint}."
            )
        given = [self.known[column] for column in node.outputs]
        is_computed = not isinstance(node.operation, _EXACT) or (
            isinstance(node.operation, op.Fill | Nullify) and given[0] in self.computed
        )
        for column, found in zip(node.inputs, self._inputs(node, given), strict=True):
            is_inexact = is_computed and column.role == "indicator"
            [self.known[column]] = self._add(op.Nearest(), [found]) if is_inexact else [found]
            if is_computed:
                self.computed.add(self.known[column])

    def restored(self, raw: Column) -> Column:
        found = self.known[raw]
        if found not in self.computed:
            return found
        dtype = float_type(raw.dtype, narrows=raw.name in self.graph.narrows)
        return self._add(op.Round(dtype), [found])[0]

    def _lacking(self, node: Node) -> str | None:
        has_all = all(column in self.known for column in node.outputs + node.keys)
        return None if has_all else "makes a column that is not among the outputs"

    def _inputs(self, node: Node, given: list[Column]) -> list[Column]:
        match operation := node.operation:
            case op.Round() | op.Copy() | op.AsArray():
                return given
            case Nullify() | ReadNumber():  # What was missing stays missing, and no text returns.
                return self._add(Nullify(()), given, node)
            case op.ByPosition("fill", indicator=indicator):
                return self._add(op.Undo(op.Fill(pl.Series([0.0]), indicator)), given, node)
            case op.Clamp():
                return self._add(op.Clamp(None, None), given, node)
            case op.Affine(center, scale, None):
                return self._add(op.Stretch(scale, center), given, node)
            case op.Stretch(width, start):
                return self._add(op.Affine(start, width), given, node)
            case op.Project(center, axes) if is_sequence(dtype := node.inputs[0].dtype):
                cell = with_elements(dtype, pl.Float64())
                return self._add(op.Unproject(center, np.linalg.pinv(axes), cell), given, node)
            case op.Project(center, axes):
                back = op.Project(np.zeros(len(axes)), np.linalg.pinv(axes))
                pairs = zip(self._add(back, given, node), center, strict=True)
                return [self._add(op.Stretch(1, middle), [column])[0] for column, middle in pairs]
        return self._add(op.Undo(operation), given, node)  # type: ignore[arg-type]

    def _add(
        self, operation: op.Operation, inputs: list[Column], undone: Node | None = None
    ) -> list[Column]:
        """Add a node. Its outputs are named after the inputs of `undone`, or its own."""
        named = undone.inputs if undone else tuple(inputs)
        keys = undone.keys if undone and group_keys(operation) is not None else ()
        dtypes = result_types(operation, [column.dtype for column in inputs])
        outputs = [
            Column(column.name, dtype, made_by=f"undo {len(self.nodes)}")
            for column, dtype in zip(named, dtypes, strict=True)
        ]
        self.nodes.append(Node(operation, inputs, outputs, [self.known[key] for key in keys]))
        return outputs


def _fault(node: Node, *, gives_key: bool) -> str | None:
    """Return why a node has no inverse, as the predicate of a sentence, or None."""
    match node.operation:
        case op.Fill(indicator=None) | op.ByPosition("fill", indicator=None):
            return "forgets which values were missing"
        case op.Clamp(guard=False) | op.Bucket() | op.RowNorm() | Map() | HashCode():
            return "discards information"
        case op.ByPosition("clamp") | Tokenize() | MeasureText() | Summarize():
            return "discards information"
        case Join():
            return "is not taken apart again"
        case DateParts():
            return "takes a date apart"
        case Formula() | RowExpression():
            return "is a formula"
        case Indicators() if not node.outputs:
            return "leaves no column"
        case Lookup(rare_code=None) | Indicators() | op.Fill() | op.Round():
            return None
    return "does not give back the exact group keys that another step needs" if gives_key else None
