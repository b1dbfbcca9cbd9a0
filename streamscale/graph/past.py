"""`split` takes the nodes that read other rows out of a graph, to run as a stage before it.

In a graph, such a node has one input, and its keys are the ticks and then the columns of `by`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from streamscale.graph.graph import Column, Graph, Node
from streamscale.graph.operations import Copy
from streamscale.graph.time import OfPast, Previous, Rolling

__all__ = ["Previous", "Rolling", "Stage", "hidden", "past_nodes", "split"]


class Stage(NamedTuple):
    """A graph in three parts, which hand on columns under `hidden` names.

    Attributes:
        before: The row-wise graph whose outputs are all that `nodes` read. It drops its inputs.
        nodes: Each has the inputs `(x, ticks)`, and the keys of `by`. All their columns are raw.
        after: The rest of the graph. It reads the outputs of `nodes`, which never pass through.
    """

    before: Graph
    nodes: tuple[Node, ...]
    after: Graph


def past_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.operation, OfPast)]


def hidden(column: Column) -> Column:
    """Return the raw column that carries a graph's column from one part of a stage to the next."""
    return Column(f"__past {column.made_by}: {column.name}", column.dtype, column.role)


def split(graph: Graph) -> Stage | None:
    """Return the graph's stage, or None if every node is row-wise."""
    if not (nodes := past_nodes(graph)):
        return None
    apart = tuple(
        replace(
            node,
            inputs=_all_hidden([*node.inputs, node.keys[0]]),
            outputs=_all_hidden(node.outputs),
            keys=_all_hidden(node.keys[1:]),
        )
        for node in nodes
    )
    return Stage(_before(graph, nodes), apart, _after(graph, nodes))


def _all_hidden(columns: Iterable[Column]) -> tuple[Column, ...]:
    return tuple(map(hidden, columns))


def _before(graph: Graph, nodes: list[Node]) -> Graph:
    readers = {column: node for node in nodes for column in node.reads}
    copies = [
        Node(Copy(), column, replace(hidden(column), made_by="past"), step=node.step)
        for column, node in readers.items()
    ]
    made = Graph((*graph.upstream(readers).nodes, *copies))
    [time] = graph.roots(nodes[0].keys[:1])
    places = dict.fromkeys(made.inputs, ()) | {time: tuple(x.outputs[0] for x in copies)}
    return replace(made, places=places)


def _after(graph: Graph, nodes: list[Node]) -> Graph:
    """Return the graph with a copy of a hidden column for each output of `nodes`."""

    def fed(node: Node) -> list[Node]:
        if node not in nodes:
            return [node]
        return [Node(Copy(), hidden(x), x, step=node.step, use=node.use) for x in node.outputs]

    rest = [new for node in graph.nodes for new in fed(node)]
    # What only the stage read is left out, so that data may lack a target whose past is a feature.
    # A probe has no places, and a statistic may read any of its columns.
    staged = set(graph.upstream(x for node in nodes for x in node.reads if graph.places).nodes)
    read = [x for node in (*rest, *graph.held_out) if node not in staged for x in node.reads]
    needed = Graph(tuple(rest)).upstream([*read, *graph.outputs]).makers.keys()
    kept = tuple(n for n in rest if n not in staged or not needed.isdisjoint(n.outputs))
    dropped = {hidden(x).name: () for node in nodes for x in node.outputs}
    return replace(graph, nodes=kept, places={**graph.places, **dropped})
