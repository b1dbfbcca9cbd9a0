"""Assembly turns what the steps built into a graph, and the graph into a finished `Fit`.

`wire` gives one use's operations their columns. `finished` puts the outputs of all uses in order,
and rounds them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from streamscale import graph as op
from streamscale.base.columns import (
    alike_but_for_case,
    element_type,
    float_type,
    is_plain,
    with_elements,
)
from streamscale.base.shapes import Dimensions
from streamscale.errors import UsageError, listing, shown, warn
from streamscale.fitting.fitted import Fit, FittedUse, collision, serving
from streamscale.fitting.packed import reworded
from streamscale.fitting.plan import Answers
from streamscale.fitting.plan.outline import Use, cleaned_columns
from streamscale.fitting.watch import worth_keeping
from streamscale.graph import Column, Graph, Node, Nullify, Round
from streamscale.graph.axes import by_position
from streamscale.graph.labels import check_targets
from streamscale.graph.past import past_nodes
from streamscale.graph.signatures import group_keys, result_roles, result_types, takes
from streamscale.graph.time import OfPast, Previous, Rolling
from streamscale.stats.moments import Extrema, ExtremaOf, Tally, TallyOf
from streamscale.stats.summaries import SummariesOf
from streamscale.steps.protocol import Block, Cleaner, is_built_in


class BuiltUses(NamedTuple):
    """All that a planner built. See `Graph` for the nodes `held_out` and `in_time`."""

    uses: list[FittedUse]
    nodes: list[Node]
    held_out: tuple[Node, ...]
    in_time: tuple[Node, ...] = ()


class Wiring(NamedTuple):
    """One use's nodes. `outputs` replace the use's inputs, and include any that it keeps."""

    nodes: list[Node]
    outputs: tuple[Column, ...]


def finished(start: Fit, built: BuiltUses, answers: Answers) -> Fit:
    """Return `start` with the uses and the graph that were built, and give the fit's warnings.

    Of the `answers`, the fit keeps those that an update or a drift check may need.
    """
    uses, nodes = _without_idle_cleaning(built.uses, built.nodes)
    if start.clock and any(start.clock.ticks in node.reads for node in nodes):
        nodes = [start.clock.node, *nodes]
    graph = assemble(uses, nodes, start.schema)
    graph = replace(graph, last=start.graph.last, held_out=built.held_out, in_time=built.in_time)
    graph = replace(graph, dimensions=_kept(start.dimensions, graph), narrows=start.graph.narrows)
    types = usual_types(graph, start.settings.dtype)
    floats = set(graph.roots(types))
    cleaned = set(cleaned_columns(uses).values())
    # No statistics are kept of a column that is left alone, even if it was cleaned first.
    left = {use.inputs[0].name for use in uses if use.is_skipped and use.outputs}
    active = [
        use
        for use in uses
        if not (use.is_skipped or (isinstance(use.step, Cleaner) and use.inputs[0].name in left))
    ]
    # A key of the past may be no feature itself, but `drift` must see it change.
    keys = graph.roots(key for node in past_nodes(graph) for key in node.keys[1:])
    active += [use for use in uses if use.is_skipped and use.inputs[0].name in keys]
    kept = serving(active, [s for s in answers if not isinstance(s, SummariesOf)])
    kept += worth_keeping(replace(start, graph=graph, uses=tuple(uses)), answers, keys)
    result = replace(
        start,
        graph=rounded(graph, types),
        uses=tuple(_annotated(use, floats, cleaned, answers) for use in uses),
        probe=start.probe.upstream(column for statistic in kept for column in statistic.reads),
        gathered={statistic: answers[statistic] for statistic in kept},
        knows_classes=True,
    )
    if result.is_packed:
        result = replace(result, uses=tuple(map(reworded, result.uses)))
    check_targets(result.graph, result.targets)
    _warn(result)
    return result


def wire(
    use: Use, built: Sequence[op.Operation | Node], declared: Sequence[Column | Block]
) -> Wiring:
    """Return nodes for what a step built, which names its columns loosely or not at all.

    Refuse operations that do not suit their inputs, or that make other outputs than were
    `declared`.
    """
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
        # A column that a later node overwrites is told from the final one by this node's number.
        makers = [f"{use.key}.{number}" if last_writer[n] > number else use.key for n in names]
        outputs = [
            Column(name, dtype, role, made_by, codes=codes)
            for name, dtype, role, made_by in zip(names, dtypes, roles, makers, strict=True)
        ]
        table = group_keys(node.operation)
        keys = [] if table is None else [_key(use, *key) for key in table.schema.items()]
        if isinstance(node.operation, OfPast):
            if (clock := use.step.clock) is None:
                raise _fault(use, "reads earlier rows, but the fit has no time")
            keys = [clock.ticks, *(_key(use, key.name, key.dtype) for key in node.keys)]
            match node.operation:  # The ticks are the same whether a time comes typed or as text.
                case Previous(per_second=unit) if unit:
                    inputs = [clock.ticks]
                case Rolling(stats=("count",)) if inputs[0].is_raw and inputs[0].name == clock.name:
                    inputs = [clock.ticks]
        nodes.append(Node(node.operation, inputs, outputs, keys, use.step.name, use.key))
        if isinstance(node.operation, op.Indicators):
            del latest[inputs[0].name]
        latest |= dict(zip(names, outputs, strict=True))
    return Wiring(nodes, _outputs(use, nodes, latest, declared))


def assemble(uses: Sequence[FittedUse], nodes: Sequence[Node], schema: Sequence[str]) -> Graph:
    """Return the graph of the nodes, with a place for each output.

    An output that keeps an input's name keeps its place. The others go where the first replaced
    input stood or, if none is replaced, after the last.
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
            if column in place:
                place[(at := place.index(column)) : at + 1] = becomes
            else:  # It only adds to a column that another use has replaced.
                place += [x for x in becomes if x in new]
            homes |= dict.fromkeys(becomes, home)
    changed = [name for name in schema if places.get(name, [Column(name)]) != [Column(name)]]
    return Graph(tuple(nodes), {name: tuple(places[name]) for name in changed}, tuple(schema))


def usual_types(graph: Graph, dtype: pl.DataType | None) -> dict[Column, pl.DataType]:
    """Return each numeric output's type: `dtype`, or float64 unless all inputs were narrower.

    Columns that have only lost their stand-ins keep their type, and are left out.
    """
    cleaned: set[Column] = set()
    short, inputs = set(graph.narrows), graph.inputs.values()
    narrow = {x for x in inputs if float_type(x.dtype, narrows=x.name in short) == pl.Float32}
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
    """Return the graph with its outputs rounded last, so that no step sees rounded values."""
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


def _kept(dimensions: Mapping[str, Dimensions], graph: Graph) -> dict[str, Dimensions] | None:
    """Return the dimensions without the coordinates of the axes that are pooled."""
    if not dimensions:
        return None
    kept = {(name, axis) for name, table in by_position(graph.nodes) for axis in table.axis}
    return {
        name: Dimensions(
            found.names,
            tuple(x if (name, axis) in kept else None for axis, x in enumerate(found.coordinates)),
        )
        for name, found in dimensions.items()
    }


def _key(use: Use, name: str, dtype: pl.DataType) -> Column:
    """Return a group key's column. One of the data takes the type of the fitted keys."""
    key = use.key_named(name)
    return Column(name, dtype) if key.is_raw else key


def _named(use: Use, item: object, declared: Sequence[Column | Block]) -> list[Node]:
    """Return nodes with named outputs. A bare operation on one column goes to each of the use's."""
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
        case op.Fill(indicator=str(indicator)) | op.ByPosition(indicator=str(indicator)):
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
    is_ours &= not is_built_in(type(use.step))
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


def _drops(use: FittedUse) -> bool:
    return use.is_skipped and not use.outputs


def _without_idle_cleaning(
    uses: Sequence[FittedUse], nodes: Sequence[Node]
) -> tuple[list[FittedUse], list[Node]]:
    """Remove the cleaning of columns that are then dropped, as data may lack them."""
    read = {column for node in nodes for column in node.reads}
    dropped = {use.inputs[0] for use in uses if _drops(use)} - read
    idle = {name for name, cleaned in cleaned_columns(uses).items() if cleaned in dropped}
    skipped = [use for use in uses if isinstance(use.step, Cleaner) and use.inputs[0].name in idle]
    raw = {use.inputs[0].name: use.inputs for use in reversed(skipped)}
    keys = {use.key for use in skipped}
    kept = [
        replace(use, inputs=raw.get(use.inputs[0].name, use.inputs)) if _drops(use) else use
        for use in uses
        if use.key not in keys
    ]
    return kept, [node for node in nodes if node.use not in keys]


def _annotated(
    use: FittedUse, floats: set[str], cleaned: set[Column], answers: Answers
) -> FittedUse:
    """Return the use as it is saved, with a warning of integers that float64 would merge."""
    first = use.inputs[0]
    if use.is_skipped and first.is_raw and not is_plain(first.dtype):
        unknown = (Column(first.name, pl.Null()),)  # A saved file cannot name every nested type.
        return replace(use, inputs=unknown, outputs=unknown[: len(use.outputs)])
    doubts = [
        f"Column {x.name!r} holds whole numbers beyond 2**53, which float64 cannot tell apart. "
        "Subtract an offset first or, if they are ids, exclude the column."
        for x in use.inputs
        if (x.is_raw or x in cleaned) and x.name in floats and element_type(x.dtype).is_integer()
        if isinstance(ends := answers.get(ExtremaOf((x,))), Extrema) and ends.max_abs >= 2**53
    ]
    return replace(use, warnings=(*use.warnings, *doubts)) if doubts else use


def _warn(result: Fit) -> None:
    for message in dict.fromkeys(message for use in result.uses for message in use.warnings):
        warn(message)
    names = [column.name for column in result.graph.layout(result.schema)]
    if alike := [same for same in alike_but_for_case(names) if not set(same) <= {*result.schema}]:
        warn(
            f"The output columns {listing(name for same in alike for name in same)} differ only by "
            "case, which Spark and most databases cannot tell apart. Give the categories one "
            "spelling, or use Ordinal."
        )
    profiled = result.taken | cleaned_columns(result.uses)
    tallies = {name: result.gathered.get(TallyOf((x,))) for name, x in profiled.items()}
    counts = {name: int(t.infinite) for name, t in tallies.items() if isinstance(t, Tally)}
    if infinite := [name for name, count in counts.items() if count]:
        warn(
            f"The fit skipped {sum(counts.values()):,} infinite values in {listing(infinite)}. "
            "Scaling passes them through; put Clip with fixed bounds first to bound them."
        )
