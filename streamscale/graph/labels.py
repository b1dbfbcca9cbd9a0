"""The functions that keep a label and its features from sharing any column of the data."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from streamscale.errors import UsageError, listing
from streamscale.graph.graph import Column, Graph, Node
from streamscale.graph.lookups import Lookup, Map
from streamscale.graph.operations import HashCode, Join
from streamscale.graph.periods import PastMap
from streamscale.graph.time import OfPast, Ticks


def keeping(graph: Graph, is_kept: Callable[[str, Column], bool]) -> Graph:
    """Return the graph for the outputs that pass a test of their place's name and themselves."""
    places = {
        home: tuple(column for column in place if is_kept(home, column))
        for home, place in graph.places.items()
    }
    return replace(graph, places=places).pruned()


def made_only_from(graph: Graph, columns: Iterable[Column]) -> set[Column]:
    """Return these columns, and all that is made from their values in the same row alone."""
    found = set(columns)
    for node in graph.nodes:
        if found.issuperset(node.inputs) and not isinstance(node.operation, OfPast):
            found.update(node.outputs)
    return found


def without_targets(
    graph: Graph,
    targets: Collection[str],
    absent: Collection[str] | None = None,
    spared: str | None = None,
) -> Graph:
    """Return the graph without what it makes from `targets` alone, but for the output `spared`.

    With `absent`, only what needs one of those columns goes. A graph that makes nothing else is for
    the targets themselves, and stays as it is.
    """
    if graph.inputs.keys().isdisjoint(absent := targets if absent is None else absent):
        return graph
    labels = made_only_from(graph, map(Column, targets))
    if labels.issuperset(graph.outputs):
        return graph
    labels &= _reached_from(graph, absent)
    return keeping(graph, lambda _, column: column.name == spared or column not in labels)


def with_label_apart(graph: Graph, label: str) -> Graph:
    """Return the graph for `label`, which names a column or an output, and for its features.

    The label comes out as the steps leave it or, if they replace it, as it is in the data. Other
    forms of it are left out, and so are the columns that it was made from.
    """
    named = [x for node in graph.nodes for x in node.outputs if x.name == label]
    sources = graph.roots([x for x in graph.outputs if x.name == label] or [Column(label)])
    forms = made_only_from(graph, named if len(sources) > 1 else [Column(sources[0])])
    _check_apart(graph, f"label {label!r}", sources, forms)
    hidden = forms | set(map(Column, sources))
    places = {name: (Column(name),) for name in sources} | dict(graph.places)
    if not any(x.name == label for place in places.values() for x in place):
        places[label] = (Column(label), *places[label])
    graph = replace(graph, places=places)
    return keeping(graph, lambda _, column: column.name == label or column not in hidden)


def check_targets(graph: Graph, targets: Collection[str]) -> None:
    """Refuse a fit in which a feature reads a target, or a target's mean is taken as a category."""
    for target in targets:
        forms = made_only_from(graph, map(Column, targets))
        _check_apart(graph, f"target {target!r}", [target], forms)
    # A mean is another number in each fold, so the categories of training never come in serving.
    shifting = [*graph.held_out, *(n for n in graph.in_time if isinstance(n.operation, PastMap))]
    means = {x for node in shifting for x in node.outputs if x.role == "value"}
    for node in graph.nodes if means else ():
        if means.isdisjoint(node.inputs):
            continue
        if isinstance(node.operation, Lookup | Map | HashCode | Join):
            name = node.inputs[0].name
            raise UsageError(
                f"{node.subject} would take the means of a target for categories. To encode a "
                f"column twice, put Derive({name}_2={name!r}) first, and encode each copy once."
            )
        means.update(x for x in node.outputs if x.role == "value")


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


def _reached_from(graph: Graph, names: Iterable[str]) -> set[Column]:
    """Return these columns of the data, and all that read them, even as group keys.

    The values of earlier rows do not count, once `label_delay` has passed.
    """
    reached, hasty = set(map(Column, names)), _hasty(graph)
    for node in graph.nodes:
        waits = isinstance(node.operation, OfPast) and node not in hasty
        if not reached.isdisjoint(node.keys if waits else node.reads):
            reached.update(node.outputs)
    return reached


def _hasty(graph: Graph) -> list[Node]:
    """Return the nodes that read earlier rows before those rows' labels are known."""
    delays = (n.operation.label_delay for n in graph.nodes if isinstance(n.operation, Ticks))
    least = max(delays, default=0)
    return [n for n in graph.nodes if isinstance(n.operation, OfPast) and n.operation.delay < least]


def _check_apart(graph: Graph, subject: str, sources: list[str], forms: set[Column]) -> None:
    """Refuse outputs that read `sources` and are not among `forms`."""
    reached = _reached_from(graph, sources)
    if leaks := [x.name for x in graph.outputs if x in reached and x not in forms]:
        origin = "" if repr(sources[0]) in subject else f", which is made from {listing(sources)},"
        advice = f"Fit steps whose features neither read {listing(sources)} nor group by it."
        if any(node.inputs[0] in reached for node in _hasty(graph)):
            advice = "Give its windows and lags a delay of at least the fit's label_delay."
        raise UsageError(
            f"The {subject}{origin} would leak into {listing(leaks)}, and so be given away to the "
            f"model. {advice}"
        )
