"""Columns, the nodes that apply an operation to them, and the graph of those nodes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_sequence, is_text, require, unnamed
from streamscale.base.shapes import Dimensions
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import operations as op
from streamscale.graph.lookups import Fold, Indicators, LeakCheck
from streamscale.graph.operations import Copy
from streamscale.graph.periods import Blocks, Instant, PastMap
from streamscale.graph.text import Summarize, Tokenize
from streamscale.graph.time import Ticks
from streamscale.runtime.tuning import TUNING

Role: TypeAlias = Literal["value", "code", "indicator"]

_FLOAT = pl.Float64()
_SPLITTING = Fold, Instant, Blocks, Ticks  # These tell which rows a row may learn from.


@dataclass(frozen=True)
class Column:
    """A column at one point of a graph.

    Args:
        name: The column's name.
        dtype: Its Polars type.
        role: Codes and indicators are not rounded to floats, and later steps take them only by
            name. All else is a value.
        made_by: What tells it from others of the same name. It is empty for a column of the data.
        codes: The number of buckets of a hash. It is known only during a fit.

    >>> Column("fare").is_raw
    True
    """

    name: str
    dtype: pl.DataType = field(default=_FLOAT, compare=False)
    role: Role = field(default="value", compare=False)
    made_by: str = ""
    codes: int | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def is_raw(self) -> bool:
        return not self.made_by


Named: TypeAlias = Column | str | Iterable[Column | str]


def columns_of(named: Named) -> tuple[Column, ...]:
    items = [named] if isinstance(named, Column | str) else named
    return tuple(Column(item) if isinstance(item, str) else item for item in items)


@dataclass(frozen=True, eq=False, init=False)
class Node:
    """An operation with the columns that it reads and makes.

    A step gives at most the first three arguments, and the fit adds the rest.

    Args:
        operation: What the node computes.
        inputs: The columns that it reads, or their names.
        outputs: The columns that it makes. By default they keep the inputs' names.
        keys: The columns that pick a grouped operation's parameters for each row.
        step: The step's name, for messages.
        use: The key of the use that made the node.

    >>> Node(op.SignedLog(), "fare", "log_fare").outputs[0].name
    'log_fare'
    """

    operation: op.Operation
    inputs: tuple[Column, ...]
    outputs: tuple[Column, ...]
    keys: tuple[Column, ...]
    step: str
    use: str

    def __init__(
        self,
        operation: op.Operation,
        inputs: Named,
        outputs: Named = (),
        keys: Named = (),
        step: str = "",
        use: str = "",
    ) -> None:
        vars(self).update(
            operation=operation,
            inputs=columns_of(inputs),
            outputs=columns_of(outputs),
            keys=columns_of(keys),
            step=step,
            use=use,
        )

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.inputs + self.keys

    @property
    def subject(self) -> str:
        """The words that name the node in a message."""
        return f"The {self.step} step on {self.inputs[0].name!r}"

    @property
    def mixes_elements(self) -> bool:
        """Whether an output depends on several elements of a list or an array."""
        is_joint = isinstance(
            self.operation, op.RowNorm | op.Project | op.AsArray | Indicators | Summarize
        )
        return is_joint and any(is_sequence(x.dtype) for x in self.inputs)

    def making(self, wanted: set[Column]) -> "Node":
        """Return the node without its unwanted outputs, where that saves work."""
        outputs = [column for column in self.outputs if column in wanted]
        if len(outputs) < len(self.outputs):
            match self.operation:
                case Indicators(names, multi_hot):
                    kept = {column.name for column in outputs}
                    few = Indicators(tuple(n if n in kept else None for n in names), multi_hot)
                    return replace(self, operation=few, outputs=tuple(outputs))
                case op.Project(center, axes):
                    rows = axes[[column in wanted for column in self.outputs]]
                    return replace(self, operation=op.Project(center, rows), outputs=tuple(outputs))
        return self


@dataclass(frozen=True, eq=False)
class Graph:
    """A list of nodes in which each column is made once, before any node reads it.

    `places` maps a column of the data to the columns that come out in its place. Any other passes
    through. An empty place drops its column, which the data then need not have. `schema` names the
    columns of the fitted data. If `reorders` is set, the outputs that `schema` names come out in
    its order, as an inverse may need. The column named `last` comes out last.

    `held_out` has the out-of-fold versions of some nodes, and the folds that they read. In
    training, each replaces the node with the same outputs. `in_time` has the like for data that
    holds the column `time`, and they come before those of `held_out`.

    `dimensions` has the names of the array columns' axes, and the coordinates of those that are
    kept. `narrows` names the inputs, from arrays of 8 or 16 bits, that come out as float32.
    """

    nodes: tuple[Node, ...] = ()
    places: Mapping[str, tuple[Column, ...]] = field(default_factory=dict)
    schema: tuple[str, ...] = ()
    reorders: bool = False
    last: str | None = None
    held_out: tuple[Node, ...] = ()
    dimensions: Mapping[str, Dimensions] | None = None
    narrows: tuple[str, ...] = ()
    in_time: tuple[Node, ...] = ()

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """The columns of the data that the graph reads. A mere key has its table's type."""
        keys = {key.name: key for node in self.nodes for key in node.keys if key.is_raw}
        read = [x for node in self.nodes for x in node.inputs if x.is_raw]
        # A fold takes any type, which must not hide the one that another node needs.
        own = {x.name: x for x in read} | {x.name: x for x in read if x.dtype != pl.Null}
        return own | {name: key for name, key in keys.items() if name not in own}

    @cached_property
    def encoded(self) -> list[str]:
        """The names of the inputs, without those that only folds and leak checks read."""
        nodes = (n for n in self.nodes if not isinstance(n.operation, Fold | Instant | LeakCheck))
        return list(Graph(tuple(nodes)).inputs)

    @cached_property
    def outputs(self) -> list[Column]:
        """The columns that the graph makes, in order."""
        return [column for place in self.places.values() for column in place if not column.is_raw]

    @cached_property
    def makers(self) -> dict[Column, int]:
        return {column: number for number, node in enumerate(self.nodes) for column in node.outputs}

    @cached_property
    def _unread_homes(self) -> list[str]:
        """The columns that have outputs in their place though data may lack them.

        A target is one, once a stage has taken over the features of its past.
        """
        homes = {name for name, place in self.places.items() if not all(x.is_raw for x in place)}
        return [name for name in self.schema if name in homes and name not in self.inputs]

    def layout(self, names: Sequence[str]) -> list[Column]:
        """Return the columns that come out of data with these names. Raw ones pass through."""
        require(self.inputs, dict.fromkeys(names))
        layout = [column for name in names for column in self.places.get(name, [Column(name)])]
        for name in (name for name in self._unread_homes if name not in names):
            earlier = self.schema[: self.schema.index(name)]
            ahead = {x for home in earlier for x in self.places.get(home, [Column(home)])}
            at = max((number for number, x in enumerate(layout, 1) if x in ahead), default=0)
            layout[at:at] = [column for column in self.places[name] if not column.is_raw]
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
        """Return the graph of just the nodes that these columns need."""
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
        """Return the columns of the data that these are made from, without group keys."""
        given = list(columns)
        read = [x for node in self.upstream(given).nodes for x in node.inputs]
        return list(dict.fromkeys(column.name for column in given + read if column.is_raw))

    def only(self, names: Collection[str]) -> Self:
        """Return the graph for some of the data's columns."""
        places = {name: place for name, place in self.places.items() if name in names}
        # The ticks are kept only as a key, for the nodes that still read them.
        own = [n for n in within(self.nodes, names) if not isinstance(n.operation, Ticks)]
        for_keys = self.upstream(key for node in own for key in node.keys).makers.keys()
        kept = {*own, *(node for node in self.nodes if not for_keys.isdisjoint(node.outputs))}
        nodes = tuple(node for node in self.nodes if node in kept)
        return replace(self._with_nodes(nodes), places=places, reorders=False)

    def pruned(self) -> Self:
        """Return the graph without the nodes that no output needs."""
        needed = {column for node in self.upstream(self.outputs).nodes for column in node.outputs}
        nodes = tuple(node for node in self.nodes if not needed.isdisjoint(node.outputs))
        return self._with_nodes(nodes)

    def _with_nodes(self, nodes: tuple[Node, ...]) -> Self:
        held_out, in_time = (_training_nodes(x, nodes) for x in (self.held_out, self.in_time))
        return replace(self, nodes=nodes, held_out=held_out, in_time=in_time)

    @cached_property
    def growth(self) -> dict[str, int]:
        """For each column of the data that is taken apart, the tokens that 8 bytes may give."""
        found: dict[str, int] = {}
        for node in self.nodes:
            if isinstance(node.operation, Tokenize):
                for name in (x for x in self.roots(node.inputs) if is_text(self.inputs[x].dtype)):
                    found[name] = found.get(name, 0) + node.operation.growth
        return found

    def token_slices(self, column: Callable[[str], pl.Series], rows: int) -> list[tuple[int, int]]:
        """Return the start and the length of runs of rows whose tokens can be held at once."""
        if not (self.growth and rows):
            return [(0, rows)]
        tokens = sum(
            unnamed(column(name)).cast(pl.String).str.len_bytes().fill_null(0).to_numpy()
            * (each / 8)
            for name, each in self.growth.items()
        )
        starts = np.flatnonzero(np.diff(np.cumsum(tokens) // TUNING.batch_tokens, prepend=-1))
        return list(zip(starts.tolist(), np.diff(starts, append=rows).tolist(), strict=True))

    @property
    def needs_whole_cells(self) -> bool:
        """Whether a node mixes the elements of a cell, so that `cropped` would refuse."""
        return any(node.mixes_elements for node in self.nodes)

    def cropped(self, cuts: Sequence[slice | Array]) -> Self:
        """Return the graph for cells that have just these of the fitted positions on each axis."""

        def crop(node: Node) -> Node:
            if node.mixes_elements:
                raise UsageError(f"{node.subject} needs whole cells, but they are read in tiles.")
            if not (table := op.ByPosition.of(node.operation)) or not table.axis:
                return node
            cut, is_undone = table.cropped(cuts), isinstance(node.operation, op.Undo)
            return replace(node, operation=op.Undo(cut) if is_undone else cut)

        return replace(self, nodes=tuple(map(crop, self.nodes)), dimensions=None)

    @cached_property
    def hashed(self) -> set[str]:
        """The columns of the data that give a row's fold."""
        splitting = [node for node in self.held_out if isinstance(node.operation, _SPLITTING)]
        return set(Graph(tuple(splitting)).inputs)

    @cached_property
    def time(self) -> str | None:
        """The column of the data that `in_time` goes by."""
        return self.in_time[0].inputs[0].name if self.in_time else None

    @cached_property
    def learns_from_past(self) -> bool:
        """Whether `in_time` is by a fit's `time`. If not, it only has other folds."""
        return any(isinstance(node.operation, PastMap) for node in self.in_time)

    def given(self, names: Collection[str]) -> Self:
        """Return the graph whose `held_out` nodes are those for data with these columns."""
        if self.time is None or self.time not in names:
            return self
        chosen = {node.outputs: node for node in (*self.held_out, *self.in_time)}.values()
        return replace(self, held_out=_training_nodes(tuple(chosen), self.nodes), in_time=())

    def checked(self, check: Node, before: Sequence[Node]) -> Self:
        """Return the graph with a leak check on one column, and the nodes `before` it."""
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
        """Return the graph with its out-of-fold nodes in use."""
        replacements = {node.outputs: node for node in self.held_out}
        first = {x.outputs: x for x in self.held_out if isinstance(x.operation, _SPLITTING)}
        rest = (replacements.get(x.outputs, x) for x in self.nodes if x.outputs not in first)
        return replace(self, nodes=(*first.values(), *rest), held_out=(), in_time=())


def _training_nodes(held_out: Sequence[Node], nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Return the training versions of these nodes, and the fold nodes that they need."""
    made = {node.outputs for node in nodes}
    splitting = Graph(tuple(node for node in held_out if isinstance(node.operation, _SPLITTING)))
    kept = [n for n in held_out if n.outputs in made and not isinstance(n.operation, _SPLITTING)]
    needed = {*kept, *splitting.upstream(x for node in kept for x in node.inputs).nodes}
    return tuple(node for node in held_out if node in needed)


class _HasColumns(Protocol):
    @property
    def inputs(self) -> tuple[Column, ...]: ...
    @property
    def outputs(self) -> tuple[Column, ...]: ...
    @property
    def subject(self) -> str: ...


Link = TypeVar("Link", bound=_HasColumns)


def within(links: Iterable[Link], names: Collection[str]) -> list[Link]:
    """Return the nodes or uses that descend from the named columns of the data.

    It is an error if one of them also descends from another column.
    """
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


def compacted(graph: Graph, spared: str | None = None) -> tuple[Graph, list[Node]]:
    """Return the graph with codes in place of indicators, and the nodes that expand the codes.

    The codes of a block take the name and the place of its first indicator. An indicator that a
    later step reads is still made for that step, and the one named `spared` still comes out.
    """
    outputs = {column for column in graph.outputs if column.name != spared}
    read = {x for node in (*graph.nodes, *graph.held_out) for x in node.reads}
    read.update(column for column in graph.outputs if column.name == spared)
    nodes, blocks = [], []
    becomes: dict[Column, Sequence[Column]] = {}
    for node in graph.nodes:
        if not isinstance(node.operation, Indicators):
            nodes.append(node)
            continue
        if (needed := node.making(read)).outputs:
            nodes.append(needed)
        if (block := node.making(outputs)).outputs:
            first = block.outputs[0]
            codes = Column(first.name, node.inputs[0].dtype, "code", "compacting")
            nodes.append(Node(Copy(), node.inputs, codes, step=node.step))
            blocks.append(replace(block, inputs=(replace(codes, made_by=""),)))
            becomes |= dict.fromkeys(block.outputs, ()) | {first: [codes]}
    places = {
        name: tuple(kept for column in place for kept in becomes.get(column, [column]))
        for name, place in graph.places.items()
    }
    return replace(graph, nodes=tuple(nodes), places=places), blocks
