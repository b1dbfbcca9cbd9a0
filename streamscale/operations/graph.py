"""Nodes in order, and where their results stand among the columns of the data."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self, TypeVar

import polars as pl

from streamscale.core.columns import require
from streamscale.core.errors import DataError, UsageError, listing
from streamscale.operations.folds import Fold, LeakCheck
from streamscale.operations.nodes import Column, Node


@dataclass(frozen=True, eq=False)
class Graph:
    """Each column is made once, by a node that comes before all those that read it.

    `places` gives the columns that come out in place of a column of the data. Any other passes
    through. `schema` names the columns of the fitted data. If the graph `reorders`, as an inverse
    does that must find places for columns, those named there come out in that order. The column
    named `last` comes out last. A place that is empty drops its column, which need not be given.

    In training, each node of `held_out` stands in for the one with the same outputs.
    """

    nodes: tuple[Node, ...] = ()
    places: Mapping[str, tuple[Column, ...]] = field(default_factory=dict)
    schema: tuple[str, ...] = ()
    reorders: bool = False
    last: str | None = None
    held_out: tuple[Node, ...] = ()

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """The columns of the data that it reads. One that is only a key has its table's type."""
        keys = {key.name: key for node in self.nodes for key in node.keys if key.is_raw}
        read = [x for node in self.nodes for x in node.inputs if x.is_raw]
        # A fold takes any type, which must not hide the one that another node needs.
        own = {x.name: x for x in read} | {x.name: x for x in read if x.dtype != pl.Null}
        return own | {name: key for name, key in keys.items() if name not in own}

    @cached_property
    def encoded(self) -> list[str]:
        """The `inputs`, but for those that only folds and their check read."""
        nodes = (node for node in self.nodes if not isinstance(node.operation, Fold | LeakCheck))
        return list(Graph(tuple(nodes)).inputs)

    @cached_property
    def outputs(self) -> list[Column]:
        """The columns that it makes, in order."""
        return [column for place in self.places.values() for column in place if not column.is_raw]

    @cached_property
    def makers(self) -> dict[Column, int]:
        return {column: number for number, node in enumerate(self.nodes) for column in node.outputs}

    def layout(self, names: Sequence[str]) -> list[Column]:
        """The columns that come out of data with these. A raw one passes through."""
        require(self.inputs, dict.fromkeys(names))
        layout = [column for name in names for column in self.places.get(name, [Column(name)])]
        made = {column.name for column in self.outputs}
        if clashes := [column.name for column in layout if column.is_raw and column.name in made]:
            raise name_clash(clashes)
        if self.last is not None:
            layout.sort(key=lambda column: column.name == self.last)
        if not self.reorders:
            return layout
        rank = {name: number for number, name in enumerate(self.schema)}
        ranked = iter(sorted((c for c in layout if c.name in rank), key=lambda c: rank[c.name]))
        return [next(ranked) if column.name in rank else column for column in layout]

    def upstream(self, columns: Iterable[Column]) -> "Graph":
        """Just the work that it takes to make these columns."""
        wanted, numbers = set(columns), set()
        waiting = list(wanted)
        while waiting:
            number = self.makers.get(waiting.pop())
            if number is not None and number not in numbers:
                numbers.add(number)
                wanted.update(self.nodes[number].reads)
                waiting += self.nodes[number].reads
        return Graph(tuple(self.nodes[number].making(wanted) for number in sorted(numbers)))

    def roots(self, columns: Iterable[Column]) -> list[str]:
        """The columns of the data whose values go into these. Group keys do not count."""
        given = list(columns)
        read = [x for node in self.upstream(given).nodes for x in node.inputs]
        return list(dict.fromkeys(column.name for column in given + read if column.is_raw))

    def only(self, names: Collection[str]) -> Self:
        """The graph for some of the data's columns."""
        places = {name: place for name, place in self.places.items() if name in names}
        own = within(self.nodes, names)
        for_keys = self.upstream(key for node in own for key in node.keys).makers.keys()
        kept = {*own, *(node for node in self.nodes if not for_keys.isdisjoint(node.outputs))}
        nodes = tuple(node for node in self.nodes if node in kept)
        held_out = _stand_ins(self.held_out, nodes)
        return replace(self, nodes=nodes, places=places, reorders=False, held_out=held_out)

    def pruned(self) -> Self:
        """Return the graph without the nodes that no output needs."""
        needed = {column for node in self.upstream(self.outputs).nodes for column in node.outputs}
        nodes = tuple(node for node in self.nodes if not needed.isdisjoint(node.outputs))
        return replace(self, nodes=nodes, held_out=_stand_ins(self.held_out, nodes))

    @cached_property
    def hashed(self) -> set[str]:
        """The columns of the data that its folds are a hash of."""
        return {x.name for n in self.held_out if isinstance(n.operation, Fold) for x in n.inputs}

    def checked(self, check: Node, before: Sequence[Node]) -> Self:
        """Return the graph with a node that hands on one of its columns, and those `before` it."""
        at = self.makers[column := check.outputs[0]]
        given = replace(column, made_by=f"{column.made_by} unchecked")
        nodes = (
            *self.nodes[:at],
            *(node for node in before if node.outputs[0] not in self.makers),
            replace(self.nodes[at], outputs=(given,)),
            replace(check, inputs=(given, *check.inputs[1:])),
        )
        return replace(self, nodes=nodes + self.nodes[at + 1 :])

    def for_training(self) -> Self:
        stand_ins = {node.outputs: node for node in self.held_out}
        nodes = [stand_ins.pop(node.outputs, node) for node in self.nodes]
        return replace(self, nodes=(*stand_ins.values(), *nodes), held_out=())


def _stand_ins(held_out: Sequence[Node], nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Those for these nodes, with the folds that they read."""
    made = {node.outputs for node in nodes}
    read = {column for node in held_out if node.outputs in made for column in node.inputs}
    return tuple(
        node
        for node in held_out
        if (node.outputs[0] in read if isinstance(node.operation, Fold) else node.outputs in made)
    )


class Wired(Protocol):
    @property
    def inputs(self) -> tuple[Column, ...]: ...
    @property
    def outputs(self) -> tuple[Column, ...]: ...
    @property
    def subject(self) -> str: ...


Link = TypeVar("Link", bound=Wired)


def within(links: Iterable[Link], names: Collection[str]) -> list[Link]:
    """Those that descend from the named columns of the data. None may also descend from others."""
    origins: dict[Column, str] = {}
    kept = []
    for link in links:
        sources = [origins.get(column, column.name) for column in link.inputs]
        inside = [name for name in sources if name in names]
        if inside and (outside := [name for name in sources if name not in names]):
            raise UsageError(
                f"{link.subject} ties {listing(dict.fromkeys(inside), most=3)} to "
                f"{listing(dict.fromkeys(outside), most=3)}. Keep all of them, or none."
            )
        origins |= {column: sources[0] for column in link.outputs if column not in link.inputs}
        if inside:
            kept.append(link)
    return kept


def name_clash(names: Sequence[str]) -> DataError:
    return DataError(f"The data already has the output column {listing(names)}. Rename or drop it.")
