"""Refusing data whose zones are lost before a graph could read its clocks."""

from collections.abc import Callable

from streamscale.core.zones import lost_zone
from streamscale.operations.dates import ANY_ZONE, LOCAL_ZONES, DateParts
from streamscale.operations.graph import Graph


def check_clocks(graph: Graph, hidden_zone: Callable[[str], str | None]) -> None:
    """Only a step that was fitted on text reads each value on its own clock."""
    for node in graph.nodes:
        match node.operation:
            case DateParts(parts, zone=zone) if zone in (ANY_ZONE, LOCAL_ZONES):
                name = node.inputs[0].name
                if parts != ("epoch",) and name in graph.inputs and (hidden := hidden_zone(name)):
                    raise lost_zone(name, hidden, "Dates, which was fitted on text,")
