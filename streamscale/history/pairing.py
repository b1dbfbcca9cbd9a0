"""A history serves any scaler whose windows and lags are among its own, as after a refit."""

from dataclasses import replace
from typing import NamedTuple

from streamscale.base.hashing import content_hash
from streamscale.errors import UsageError, listing
from streamscale.graph import Column, Copy, Node
from streamscale.graph.past import Stage
from streamscale.saved.history import Outline


class Pairing(NamedTuple):
    """A history's `nodes` under a scaler's names, and the scaler's name for each output it uses."""

    nodes: tuple[Node, ...]
    outputs: dict[str, str]

    @classmethod
    def of(cls, outline: Outline, stage: Stage) -> "Pairing":
        spare: dict[str, list[Node]] = {}
        for node, meaning in zip(outline.nodes, _meanings(outline), strict=True):
            spare.setdefault(meaning, []).append(node)
        names: dict[str, str] = {}
        for node, meaning in zip(stage.nodes, _meanings(stage), strict=True):
            if not spare.get(meaning):
                features = listing(x.name.partition(": ")[2] for x in node.outputs)
                raise UsageError(
                    f"The history cannot give {features}. It was made for other windows or lags, "
                    "or the steps before them have other parameters. Make it with this scaler."
                )
            own = spare[meaning].pop(0)
            pairs = zip(own.reads + own.outputs, node.reads + node.outputs, strict=True)
            names |= {one.name: other.name for one, other in pairs}

        def named(columns: tuple[Column, ...]) -> tuple[Column, ...]:
            return tuple(replace(x, name=names.get(x.name, f"{x.name} unused")) for x in columns)

        nodes = tuple(
            replace(x, inputs=named(x.inputs), outputs=named(x.outputs), keys=named(x.keys))
            for x in outline.nodes
        )
        made = (column.name for node in outline.nodes for column in node.outputs)
        return cls(nodes, {name: names[name] for name in made if name in names})


def _meanings(stage: Stage | Outline) -> list[str]:
    """Return a hash of how each node computes its outputs from the data, whatever their names."""
    made: dict[Column, str] = {}
    for node in stage.before.nodes:
        reads = [made.get(column, column.name) for column in node.reads]
        for place, column in enumerate(node.outputs):
            is_copy = isinstance(node.operation, Copy)
            made[column] = reads[0] if is_copy else content_hash([node.operation, reads, place])
    inputs = {column.name: made[column] for column in stage.before.outputs}
    return [content_hash([x.operation, [inputs[y.name] for y in x.reads]]) for x in stage.nodes]
