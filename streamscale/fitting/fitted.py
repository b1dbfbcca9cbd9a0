"""A `Fit` holds all that a fit has learnt. A `Scaler` is the public front for one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import polars as pl

from streamscale.base.fields import Fields
from streamscale.base.keys import PerSlot
from streamscale.base.options import Columns, expand, flatten
from streamscale.base.shapes import Dimensions
from streamscale.errors import DataError
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.fitting.plan.outline import Use, leading_cleaners
from streamscale.graph import Column, Graph, Operation
from streamscale.graph.clock import Clock
from streamscale.graph.graph import within
from streamscale.graph.labels import without_targets
from streamscale.io.source import CleanedHints, TableVersion, UnusedText
from streamscale.stats.moments import Tally
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Weights


@dataclass(frozen=True, eq=False)
class FittedUse(Use):
    """A use after fitting, with its outputs and what `params` says of it.

    `tallies` count the values that reach each input, where a pass has seen them. They and
    `rank_error` have one slot for each key of a keyed operation. `consulted` names the other
    columns whose values the step learnt from.
    """

    outputs: tuple[Column, ...]
    tallies: tuple[Tally | None, ...]
    rank_error: PerSlot = None
    note: str | None = None
    warnings: tuple[str, ...] = ()
    details: pl.DataFrame | None = None
    consulted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    """The options of `fit` that an update or a merge must keep."""

    exact: bool = False
    profile: bool = False
    dtype: pl.DataType | None = None


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of a fit. A transform needs only `graph`.

    Attributes:
        gathered: The accumulators that an update adds to. Most are from the first pass.
        probe: The graph that makes the columns which those statistics read.
        ledger: The files that gave rows.
        knows_classes: False for a file of version 1, whose steps may have been users' subclasses.
        texts: The columns that were text in the first rows of a CSV source.
        decimal_comma: The decimal mark of a CSV source, if it is known.
        tables: The versions of tables that gave rows, in the order in which they did.
        is_packed: Whether its one array column stands for a matrix. See `fitting.packed`.
        clock: What it knows of time, if it was given one.
        metadata: The user's own notes, as a JSON object.
    """

    settings: Settings
    rows: int
    passes: int
    graph: Graph
    uses: tuple[FittedUse, ...]
    probe: Graph
    gathered: dict[Statistic, object]
    ledger: Ledger
    knows_classes: bool = True
    texts: tuple[str, ...] = ()
    weights: Weights | None = None
    decimal_comma: bool | None = None
    tables: tuple[TableVersion, ...] = ()
    is_packed: bool = False
    clock: Clock | None = None
    metadata: str = "{}"

    def __post_init__(self) -> None:
        places = self.graph.places
        made = [(column.name, name) for name, place in places.items() for column in place]
        names = Counter([name for name, _ in made] + [n for n in self.schema if n not in places])
        for name, origin in made:
            if names[name] > 1 and (name != origin or len(places[origin]) > 1):
                raise collision(name, origin)

    @property
    def schema(self) -> tuple[str, ...]:
        return self.graph.schema

    @property
    def dimensions(self) -> Mapping[str, Dimensions]:
        """The names of the array columns' axes, and the coordinates of those that are kept."""
        return self.graph.dimensions or {}

    @property
    def weight(self) -> str | None:
        return None if self.weights is None else self.weights.column

    @cached_property
    def targets(self) -> frozenset[str]:
        """The columns of the data that a model predicts, or that its target is made from."""
        made = {use.step.context[0] for use in self.uses if use.step.predicted is not None}
        if self.graph.last is not None:
            last = [x for x in self.graph.outputs if x.name == self.graph.last]
            made.update(last or [Column(self.graph.last)])
        return frozenset(Graph((*self.probe.nodes, *self.graph.nodes)).roots(made))

    @cached_property
    def features(self) -> Graph:
        """The graph without what it makes from the targets."""
        return without_targets(self.graph, self.targets)

    @cached_property
    def taken(self) -> dict[str, Column]:
        """The columns of the data that some step took, in order."""
        raw = {x.name: x for use in self.uses for x in use.inputs if x.is_raw}
        return {name: raw[name] for name in self.schema if name in raw}

    @cached_property
    def operations(self) -> dict[str, tuple[Operation, ...]]:
        """The operations of each use, by its key."""
        built: dict[str, list[Operation]] = {use.key: [] for use in self.uses}
        for node in self.graph.nodes:
            built.setdefault(node.use, []).append(node.operation)
        return {key: tuple(operations) for key, operations in built.items()}

    @cached_property
    def hints(self) -> dict[str, pl.DataType]:
        """The types that were fitted, so that text sources are read the same way again."""
        used = {name: column.dtype for name, column in self.graph.inputs.items()}
        types = dict.fromkeys(self.texts, UnusedText()) | used
        stand_ins = partial(_among, _stand_in_texts(self.uses))
        return CleanedHints(types, stand_ins, fields=self.fields, decimal_comma=self.decimal_comma)

    @cached_property
    def fields(self) -> Fields:
        """What unnests later data as the fitted data was. A target that is absent stays so."""
        return Fields(self.schema, [name for name in self.schema if name not in self.targets])

    @cached_property
    def inverse_hints(self) -> dict[str, pl.DataType]:
        """The hints for transformed data, in which only inputs such as keys are unchanged."""
        inputs, places = self.graph.inputs, self.graph.places
        return {name: x.dtype for name, x in inputs.items() if x in places.get(name, [x])}

    def matching(self, columns: Sequence[Columns]) -> set[str]:
        """Return the names of the data's columns that these names or selectors mean."""
        types = {name: column.dtype for name, column in self.taken.items()}
        schema = pl.Schema({name: types.get(name, pl.Null()) for name in self.schema})
        return {name for item in flatten(columns) for name in expand(item, schema)}

    def keeping(self, names: set[str]) -> Self:
        """Return the fit of just these columns. Its schema keeps their group keys too."""
        uses, graph = within(self.uses, names), self.graph.only(names)
        gathered = {s: self.gathered[s] for s in serving(uses, list(self.gathered))}
        schema = tuple(name for name in self.schema if name in names or name in graph.inputs)
        return replace(
            self,
            graph=replace(graph, schema=schema),
            uses=tuple(uses),
            probe=self.probe.upstream(column for s in gathered for column in s.reads),
            gathered=gathered,
        )


def serving(uses: Sequence[FittedUse], statistics: Sequence[Statistic]) -> list[Statistic]:
    """Return those of the statistics that are about these uses' columns."""
    taken = {column.name for use in uses for column in use.inputs}
    known = taken | {name for use in uses for name in use.consulted}
    return [
        statistic
        for statistic in statistics
        if {column.name for column in statistic.columns} <= taken
        or {column.name for column in statistic.reads} <= known
    ]


def collision(name: str, column: str) -> DataError:
    """Return the error for an output whose name is taken."""
    return DataError(
        f"The output name {name!r}, made from column {column!r}, collides with another column or "
        "category. Rename one of them or, for a category, use Ordinal."
    )


def _stand_in_texts(uses: Sequence[Use]) -> dict[str, tuple[str, ...]]:
    """Return the texts to read as null. A key or target that was fitted uncleaned stays so."""
    made = {x.name for use in uses for x in (*use.made_keys, *use.step.context) if not x.is_raw}
    raw_keys = {key for use in uses for key in use.step.keys} - made
    found: dict[str, tuple[str, ...]] = {}
    for cleaner, x in leading_cleaners(uses):
        if x.name not in raw_keys and (texts := cleaner.texts):
            found[x.name] = found.get(x.name, ()) + texts
    return found


def _among(texts: dict[str, tuple[str, ...]], names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return {name: texts[name] for name in names if name in texts}
