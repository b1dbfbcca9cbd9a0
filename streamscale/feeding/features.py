"""Which of a graph's outputs are features, given the columns and the label that were asked for."""

from collections.abc import Callable, Collection
from dataclasses import replace

from streamscale.core.errors import UsageError, listing
from streamscale.operations import Column, Graph, Indicators


def narrowed(graph: Graph, chosen: Collection[str] | None, label: str | None) -> Graph:
    """What is made from the `chosen` columns of the data, and the label."""
    if chosen is None:
        return graph if label is None else _with_label_apart(graph, label)
    if label is None:
        return graph.only(chosen)
    made = [column for column in graph.outputs if column.name == label]
    graph = _with_label_apart(graph.only({*chosen, *graph.roots(made or [Column(label)])}), label)
    return keeping(graph, lambda home, column: home in chosen or column.name == label)


def keeping(graph: Graph, is_kept: Callable[[str, Column], bool]) -> Graph:
    """The outputs that pass a test, which is also given the column in whose place they stand."""
    places = {
        home: tuple(column for column in place if is_kept(home, column))
        for home, place in graph.places.items()
    }
    return replace(graph, places=places)


def _with_label_apart(graph: Graph, label: str) -> Graph:
    """The label comes out as the steps leave it or, if they replace it, as it is in the data.

    What is made from it alone, such as its indicators, does not come out.
    """
    alone, mixed = {Column(label)}, set[Column]()
    for node in graph.nodes:
        named = [column for column in node.outputs if column.name == label]
        if alone.issuperset(node.inputs) or (named and isinstance(node.operation, Indicators)):
            alone.update(node.outputs)
        elif not (alone.isdisjoint(node.inputs) and mixed.isdisjoint(node.inputs)):
            mixed.update(node.outputs)
        alone.update(named)
    if leaks := [x.name for x in graph.outputs if x in mixed and x not in alone]:
        raise UsageError(
            f"The label {label!r} goes into {listing(leaks)}, which would give it away to the "
            "model. Fit steps that leave it out."
        )
    graph = keeping(graph, lambda _, column: column.name == label or column not in alone)
    is_placed = any(x.name == label for place in graph.places.values() for x in place)
    if is_placed or label not in graph.places:
        return graph
    return replace(graph, places={**graph.places, label: (Column(label), *graph.places[label])})
