"""A graph in which each block of indicators stays one column of codes."""

from collections.abc import Sequence
from dataclasses import replace

from streamscale.operations.graph import Graph
from streamscale.operations.kinds import Copy
from streamscale.operations.lookups import Indicators
from streamscale.operations.nodes import Column, Node


def compacted(graph: Graph, spared: str | None = None) -> tuple[Graph, list[Node]]:
    """The graph, and the nodes that turn its codes into the indicators that it left out.

    The codes of a block take the name and the place of its first indicator. An indicator that a
    later step reads is still made for that step, and the one named `spared` still comes out.
    """
    outputs = {column for column in graph.outputs if column.name != spared}
    read = {x for node in (*graph.nodes, *graph.held_out) for x in node.reads}
    read.update(column for column in graph.outputs if column.name == spared)
    nodes, blocks = [], []
    becomes: dict[Column, Sequence[Column]] = {}
    for node in graph.nodes:
        if not isinstance(node.operation, Indicators):
            nodes.append(node)
            continue
        if (needed := node.making(read)).outputs:
            nodes.append(needed)
        if (block := node.making(outputs)).outputs:
            first = block.outputs[0]
            codes = Column(first.name, node.inputs[0].dtype, "code", "compacting")
            nodes.append(Node(Copy(), node.inputs, codes, step=node.step))
            blocks.append(replace(block, inputs=(replace(codes, made_by=""),)))
            becomes |= dict.fromkeys(block.outputs, ()) | {first: [codes]}
    places = {
        name: tuple(kept for column in place for kept in becomes.get(column, [column]))
        for name, place in graph.places.items()
    }
    return replace(graph, nodes=tuple(nodes), places=places), blocks
