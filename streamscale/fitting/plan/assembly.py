"""From what a step builds, which names its columns loosely or not at all, to a graph's nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from streamscale import graph as op
from streamscale.base.columns import element_type, float_type, with_elements
from streamscale.errors import UsageError, listing, shown
from streamscale.fitting.fitted import FittedUse, collision
from streamscale.fitting.plan.cleaning import cleaned_columns
from streamscale.fitting.plan.outline import Use
from streamscale.graph import Column, Graph, Node, Nullify, Round
from streamscale.graph.signatures import group_keys, result_roles, result_types, takes
from streamscale.steps.auto.rules import Drop
from streamscale.steps.protocol import Block


class Wiring(NamedTuple):
    """`outputs` stand in place of the use's inputs, and include any that it keeps."""

    nodes: list[Node]
    outputs: tuple[Column, ...]


def wire(
    use: Use, built: Sequence[op.Operation | Node], declared: Sequence[Column | Block]
) -> Wiring:
    loose = [loose for item in built for loose in _named(use, item, declared)]
    last_writer = {x.name: number for number, node in enumerate(loose) for x in node.outputs}
    latest = {column.name: column for column in use.inputs}
    nodes: list[Node] = []
    for number, node in enumerate(loose):
        names = [column.name for column in node.outputs]
        inputs = _inputs(use, node, latest)
        dtypes = result_types(node.operation, [column.dtype for column in inputs])
        roles = result_roles(node.operation, inputs[0].role, len(dtypes))
        if len(names) != len(dtypes):
            raise _fault(use, f"names {listing(names)} for {len(dtypes)} outputs")
        if len(set(names)) < len(names):
            raise collision(max(names, key=names.count), inputs[0].name)
        codes = node.operation.count if isinstance(node.operation, op.HashCode) else None
        outputs = [
            Column(
                name,
                dtype,
                role,
                use.key + f".{number}" * (last_writer[name] > number),
                codes=codes,
            )
            for name, dtype, role in zip(names, dtypes, roles, strict=True)
        ]
        table = group_keys(node.operation)
        keys = [] if table is None else [_key(use, *key) for key in table.schema.items()]
        nodes.append(Node(node.operation, inputs, outputs, keys, use.step.name, use.key))
        if isinstance(node.operation, op.Indicators):
            del latest[inputs[0].name]
        latest |= dict(zip(names, outputs, strict=True))
    return Wiring(nodes, _outputs(use, nodes, latest, declared))


def _key(use: Use, name: str, dtype: pl.DataType) -> Column:
    """A key of the data takes the type of its table, with which later data is compared."""
    key = use.key_named(name)
    return Column(name, dtype) if key.is_raw else key


def _named(use: Use, item: object, declared: Sequence[Column | Block]) -> list[Node]:
    """With the names of its outputs. A bare operation on one column goes to each of them."""
    if not isinstance(item, Node):
        if not isinstance(item, op.Operation):
            raise _fault(use, f"gives {shown(item)}, which is neither an operation nor a Node")
        is_joint = isinstance(item, op.Project | op.RowNorm | op.Map) or (
            isinstance(item, op.Formula) and item.inputs > 1
        )
        groups = [use.inputs] if is_joint else [(column,) for column in use.inputs]
        return [loose for inputs in groups for loose in _named(use, Node(item, inputs), declared)]
    if item.outputs:
        return [item]
    names, taken = [column.name for column in item.inputs], {column.name for column in use.inputs}
    match item.operation:
        case op.Indicators() as indicators:
            names = [name for _, name in indicators.named()]
        case op.Fill(indicator=str(indicator)):
            names.append(indicator)
        case op.Project() | op.Formula() | op.Map():
            new = [x.name for x in declared if isinstance(x, Column) and x.name not in taken]
            names = new if new and (len(names) > 1 or len(declared) == 1) else names
    return [Node(item.operation, item.inputs, names)]


def _inputs(use: Use, node: Node, latest: dict[str, Column]) -> list[Column]:
    if unknown := [column.name for column in node.inputs if column.name not in latest]:
        raise _fault(use, f"reads {listing(unknown)}, which it neither takes nor makes")
    inputs = [latest[column.name] for column in node.inputs]
    is_ours = isinstance(node.operation, op.ForTraining | op.Round | op.Nearest | op.Undo)
    if is_ours or not takes(node.operation, [column.dtype for column in inputs]):
        types = ", ".join(str(column.dtype) for column in inputs)
        raise _fault(use, f"puts {type(node.operation).__name__} on columns of {types}")
    return inputs


def _outputs(
    use: Use, nodes: list[Node], latest: dict[str, Column], declared: Sequence[Column | Block]
) -> tuple[Column, ...]:
    read = {column for node in nodes for column in node.inputs}
    ends = [x.name for node in nodes for x in node.outputs if x not in read]
    named = {output.name for output in declared if isinstance(output, Column)}
    has_block = len(named) < len(declared)
    names: list[str] = []
    for output in declared:
        if isinstance(output, Block):
            names += [name for name in ends if name.startswith(output.prefix) and name not in named]
        elif output.name in latest:
            names.append(output.name)
        elif not has_block:
            raise _fault(use, f"lists {output.name!r} in outputs(), but does not make it")
    if strays := set(ends).difference(names):
        raise _fault(use, f"makes {listing(sorted(strays))}, but does not list it in outputs()")
    return tuple(latest[name] for name in dict.fromkeys(names))


def _fault(use: Use, what: str) -> UsageError:
    return UsageError(f"{use.subject} {what}. Correct the class {type(use.step).__name__}.")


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
