"""Which of a graph's outputs are features, given the columns and the label that were asked for."""

from collections.abc import Collection

from streamscale.operations import Column, Graph
from streamscale.operations.labels import keeping, with_label_apart, without_targets


def narrowed(
    graph: Graph, chosen: Collection[str] | None, label: str | None, targets: Collection[str]
) -> Graph:
    """Return the graph for the label, and for the features that the `chosen` columns give."""
    if chosen is not None:
        made = [column for column in graph.outputs if column.name == label]
        sources = [] if label is None else graph.roots(made or [Column(label)])
        graph = graph.only({*chosen, *sources})
        graph = keeping(graph, lambda home, column: home in chosen or column.name == label)
    graph = without_targets(graph, targets, spared=label)
    return graph if label is None else with_label_apart(graph, label)
