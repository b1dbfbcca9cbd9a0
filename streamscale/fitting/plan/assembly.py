"""The finished graph: where each use's outputs stand, and to what type they are rounded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from streamscale.base.columns import element_type, float_type, with_elements
from streamscale.fitting.fitted import FittedUse
from streamscale.fitting.plan.cleaning import cleaned_columns
from streamscale.graph import Column, Graph, Node, Nullify, Round
from streamscale.steps.auto.parts import Drop


def assemble(uses: Sequence[FittedUse], nodes: Sequence[Node], schema: Sequence[str]) -> Graph:
    """An output that keeps an input's name keeps its place. The others go where the first input
    that is replaced stood or, if none is, after the last.
    """
    places: dict[str, list[Column]] = {}
    homes: dict[Column, str] = {}
    for use in uses:
        names = {column.name for column in use.inputs}
        same = {column.name: column for column in use.outputs if column.name in names}
        new = [column for column in use.outputs if column.name not in names]
        anchor = next((x for x in use.inputs if x.name not in same), use.inputs[-1])
        for column in use.inputs:
            home = homes.get(column, column.name)
            place = places.setdefault(home, [column])
            becomes = [same[column.name]] if column.name in same else []
            becomes += new if column is anchor else []
            place[(at := place.index(column)) : at + 1] = becomes
            homes |= dict.fromkeys(becomes, home)
    changed = [name for name in schema if places.get(name, [Column(name)]) != [Column(name)]]
    return Graph(tuple(nodes), {name: tuple(places[name]) for name in changed}, tuple(schema))


def without_idle_cleaning(
    uses: Sequence[FittedUse], nodes: Sequence[Node]
) -> tuple[list[FittedUse], list[Node]]:
    """A column that is cleaned only to be dropped need not be in later data."""
    read = {column for node in nodes for column in node.reads}
    dropped = {use.inputs[0] for use in uses if isinstance(use.step, Drop)} - read
    idle = {name for name, cleaned in cleaned_columns(uses).items() if cleaned in dropped}
    skipped = [use for use in uses if use.step.cleans and use.inputs[0].name in idle]
    raw = {use.inputs[0].name: use.inputs for use in reversed(skipped)}
    keys = {use.key for use in skipped}
    kept = [
        replace(use, inputs=raw.get(use.inputs[0].name, use.inputs))
        if isinstance(use.step, Drop)
        else use
        for use in uses
        if use.key not in keys
    ]
    return kept, [node for node in nodes if node.use not in keys]


def usual_types(graph: Graph, dtype: pl.DataType | None) -> dict[Column, pl.DataType]:
    """Numbers come out as `dtype` or else as float64, unless all that went in was narrower.

    Those that have only lost their stand-ins keep their type.
    """
    cleaned: set[Column] = set()
    narrow = {x for x in graph.inputs.values() if float_type(x.dtype) == pl.Float32}
    for node in graph.nodes:
        if isinstance(node.operation, Nullify) and ((x := node.inputs[0]).is_raw or x in cleaned):
            cleaned.update(node.outputs)
        if narrow.issuperset(node.inputs):
            narrow.update(column for column in node.outputs if column.role != "indicator")
    return {
        column: dtype or (pl.Float32() if column in narrow else pl.Float64())
        for column in graph.outputs
        if column.role == "value" and element_type(column.dtype).is_numeric()
        if column not in cleaned
    }


def rounded(graph: Graph, types: Mapping[Column, pl.DataType]) -> Graph:
    """Rounding comes last and once, so that no step learns from or works on rounded values."""
    ends = {
        x: Column(x.name, with_elements(x.dtype, dtype), made_by="rounding")
        for x, dtype in types.items()
    }
    nodes = [
        Node(Round(types[x]), x, end, step=graph.nodes[graph.makers[x]].step)
        for x, end in ends.items()
    ]
    places = {name: tuple(ends.get(x, x) for x in place) for name, place in graph.places.items()}
    return replace(graph, nodes=(*graph.nodes, *nodes), places=places)
