"""A packed fit, which takes a sparse matrix as one array column.

Planning takes 1.8 ms for each column, or 90 s for 50,000. So the matrix is *packed*: it is fitted
as one array column, with parameters for each element. `unpacked` gives the same fit with the
columns `x0`, `x1`, ..., for whatever needs them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamscale import graph as op
from streamscale.base.columns import element_type
from streamscale.base.shapes import shape_of
from streamscale.fitting.fitted import Fit, FittedUse
from streamscale.graph import Column, Graph, Node
from streamscale.stats.moments import Extrema, Moments, Tally, TallyOf
from streamscale.stats.statistic import Statistic, bare
from streamscale.stats.tdigest import TDigest
from streamscale.steps.protocol import AllColumns


def names_in(fit: Fit) -> list[str]:
    """Return the names of the columns of a packed fit's matrix."""
    return [f"x{place}" for place in range(shape_of(fit.uses[0].inputs[0].dtype)[0])]


def reworded(use: FittedUse) -> FittedUse:
    """Return a use of a packed fit with warnings that speak of the matrix, as its user does."""
    column = f"Column {use.inputs[0].name!r}"
    texts = (text.replace(column, "The sparse matrix") for text in use.warnings)
    return replace(use, warnings=tuple(t.replace("its elements", "its columns") for t in texts))


def tally_of(fit: Fit, use: FittedUse) -> Any:
    """Return the counts of each column that reaches a use of a packed fit, if a pass saw them."""
    if (tally := use.tallies[0]) is not None and np.ndim(tally.count):
        return tally
    return bare(fit.gathered.get(TallyOf(use.inputs, per_element=True)))


def unpacked(fit: Fit) -> Fit:
    """Return the fit that the dense form of the matrix would give. Any other fit stays as it is."""
    if not fit.is_packed:
        return fit
    names, counts = names_in(fit), Counter[int]()
    everywhere = range(len(names))
    makers = {key: [key] * len(names) for key in ("", "rounding")}
    groups: dict[str, list[Sequence[int]]] = {"": [[place] for place in everywhere]}
    for use in fit.uses:  # A use's key counts the uses that begin with its first column.
        groups[use.key] = [everywhere] if isinstance(use.step, AllColumns) else groups[""]
        counts.update(group[0] for group in groups[use.key])
        makers[use.key] = [f"x{g[0]}/{counts[g[0]]}" for g in groups[use.key] for _ in g]
    columns = {
        x: [
            Column(n, element_type(x.dtype), x.role, by)
            for n, by in zip(names, makers[x.made_by], strict=True)
        ]
        for x in {x for node in fit.graph.nodes for x in node.inputs + node.outputs}
    }

    def at(packed: tuple[Column, ...], group: Sequence[int]) -> tuple[Column, ...]:
        return tuple(map(columns[packed[0]].__getitem__, group))

    def nodes_of(graph: Graph) -> tuple[Node, ...]:
        return tuple(
            Node(
                _part(n.operation, g[0]),
                at(n.inputs, g),
                at(n.outputs, g),
                (),
                n.step,
                makers[n.use][g[0]],
            )
            for n in graph.nodes
            for g in groups[n.use]
        )

    uses = []
    for use in fit.uses:
        step, tally = use.step.bare(), tally_of(fit, use)
        if step.options.get("per_element"):
            vars(step)["per_element"] = False
        uses += [
            replace(
                use,
                step=step,
                key=makers[use.key][group[0]],
                inputs=at(use.inputs, group),
                outputs=at(use.outputs, group),
                tallies=tuple(_part(tally, place) for place in group),
                rank_error=_part(use.rank_error, group[0]),
                warnings=() if group[0] else use.warnings,
            )
            for group in groups[use.key]
        ]
    gathered: dict[Statistic, object] = {
        replace(s, columns=at(s.columns, [place]), per_element=False): _part(bare(found), place)
        for s, found in fit.gathered.items()
        if s.per_element
        for place in everywhere
    }
    places = {x.name: (x,) for x in columns[fit.graph.outputs[0]]}
    graph = Graph(nodes_of(fit.graph), places, (*names, *fit.schema[1:]))
    probe = Graph(nodes_of(fit.probe))
    return replace(
        fit, graph=graph, uses=tuple(uses), probe=probe, gathered=gathered, is_packed=False
    )


def _part(value: Any, place: int) -> Any:
    """Return one column's share of an operation, an accumulator or an array."""
    match value:
        case np.ndarray():
            return value[place]
        case op.Affine(keyed=op.Keyed() as keyed):
            return op.Affine(keyed.centers[place], keyed.scales[place])
        case TDigest():
            return replace(
                value, centroids=value.centroids._only(slice(place, place + 1)), slotted=False
            )
        case Tally() | Extrema() | Moments():
            return type(value)(*(numbers[place] for numbers in vars(value).values()))
    return value
