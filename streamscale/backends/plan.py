"""A graph that is ready to run on Polars frames and Arrow tables."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from streamscale.backends import lazy
from streamscale.backends.eager import Kernels, Program, UnknownLog
from streamscale.backends.eager.values import (
    Coded,
    Value,
    all_as_series,
    as_arrow,
    as_series,
    from_arrow,
    is_coded_text,
    is_plain_number,
)
from streamscale.base.arrow import extension_of, polars_schema, to_polars
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Graph, LeakCheck, Node
from streamscale.graph.inverse import inverse
from streamscale.graph.labels import without_targets
from streamscale.graph.past import Stage, split
from streamscale.graph.signatures import Conversion, conversions

_THREADED_ROWS = 1 << 16  # With this many rows, Polars' threads repay planning a query.


class _Variant(NamedTuple):
    """The facts about the data and the call that decide how a graph with targets runs."""

    absent: frozenset[str]  # The data lacks these targets.
    is_out_of_fold: bool
    is_checked: bool
    time: str | None = None  # The data has this column, so the nodes `in_time` serve it.


class _Binding(NamedTuple):
    """A graph's positions in one schema. Those past its last column are the graph's outputs."""

    schema: object
    reads: list[int]
    conversions: dict[int, Conversion]
    layout: list[int]
    # These columns of a table are read straight from their buffers, which is 2.6 times as fast.
    bare: Collection[int] = ()


class FoldAudit(NamedTuple):
    """A `LeakCheck` node, the graph of its target, and whether the folds reveal the target."""

    check: Node
    target: Graph
    are_telling: bool


class Targets(NamedTuple):
    """The columns of the data that make a target. `audit` takes the graph that is to be run."""

    names: frozenset[str] = frozenset()
    audit: Callable[[Graph], FoldAudit | None] = lambda _: None


_NO_TARGETS = Targets()


class Plan:
    """A graph with its kernels, which transforms frames and tables.

    Columns that only pass through are never converted, so they keep their types. `unchecked` is
    `graph` without any `LeakCheck`, and `served` is that without any fold.
    """

    absent: frozenset[str] = frozenset()  # The targets that the data lacks.

    def __init__(
        self, graph: Graph, kernels: Kernels | None = None, targets: Targets = _NO_TARGETS
    ) -> None:
        self.graph = self.unchecked = self.served = graph
        self.targets = targets
        self._variants: dict[_Variant, Plan] = {}
        self._kernels = Kernels() if kernels is None else kernels
        self._latest = _Binding(None, [], {}, [])

    def __reduce__(self) -> tuple[type["Plan"], tuple[Graph]]:
        return Plan, (self.graph,)

    def only(self, names: Collection[str]) -> "Plan":
        """Return a plan for some of the data's columns, which shares this one's kernels."""
        return self.with_graph(self.graph.only(names))

    def with_graph(self, graph: Graph) -> "Plan":
        return Plan(graph, self._kernels, self.targets)

    def running(self, graph: Graph) -> "Plan":
        """Return the same plan with another graph to run, as for what is left after a stage."""
        plan = Plan(graph, self._kernels)
        plan.unchecked, plan.served = self.unchecked, self.served
        return plan

    @cached_property
    def stage(self) -> Stage | None:
        """The windows and lags, which `io.stage` must make before any backend can run the rest."""
        return split(self.graph)

    @cached_property
    def after_stage(self) -> "Plan":
        return self if self.stage is None else self.running(self.stage.after)

    @cached_property
    def inverse(self) -> "Plan":
        return Plan(inverse(self.graph))

    def for_data(
        self, names: Collection[str], training: bool | None = None, *, checked: bool = True
    ) -> "Plan":
        """Return the plan for data with these columns.

        Data that holds a target gets out-of-fold values, unless `training` says otherwise or the
        data lacks a hashed column. Data need not hold a target, even one that a step transforms.
        After a fit with a time, data that holds the time gets what was known then, target or not.
        """
        if not self.depends_on_columns:
            return self
        graph, targets = self.graph, self.targets.names
        absent = frozenset(name for name in targets if name not in names)
        may_leak = training is not False and absent != targets
        time = graph.time if graph.time is not None and graph.time in names else None
        if time is None and graph.learns_from_past and (training or may_leak):
            raise DataError(
                f"The data lacks {graph.time!r}, so its rows would be encoded by later targets "
                "and their own. Keep that column or, for the served values, pass training=False "
                "(--no-training)."
            )
        if graph.learns_from_past:
            has_folds = time is not None and training is not False
        else:
            hashed = self._hashed_in_time if time is not None else graph.hashed
            has_folds = training or (may_leak and all(name in names for name in hashed))
            if may_leak and not has_folds and self._encodes_lists:  # No `LeakCheck` guards those.
                raise DataError(
                    f"The data lacks {listing(sorted(hashed.difference(names)))}, so fitted rows "
                    "would be encoded by their own target. Keep the columns that the folds come "
                    "from or, for other rows, pass training=False (--no-training)."
                )
        variant = _Variant(absent, bool(has_folds), may_leak and checked, time)
        if variant not in self._variants:
            self._variants[variant] = _DataPlan(self, variant)
        return self._variants[variant]

    @property
    def depends_on_columns(self) -> bool:
        """Whether `for_data` may return another plan."""
        return bool(self.targets.names or self.graph.in_time)

    @cached_property
    def _encodes_lists(self) -> bool:
        return any(isinstance(x.dtype, pl.List) for n in self.graph.held_out for x in n.outputs)

    @cached_property
    def _hashed_in_time(self) -> set[str]:
        return self.graph.given([self.graph.time or ""]).hashed

    def for_job(self) -> "Plan":
        """Return the plan for one pass over a source, whose batches are checked together."""
        return self

    def check_folds(self, passing: Collection[str] = ()) -> None:
        """Refuse folds that reveal the target through a column that the model is not given.

        The model is given the outputs, and the columns that are `passing` through.
        """

    def lazy(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return lazy.apply(self.for_job().graph, self._kernels, frame)

    def frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        if (rows := frame.height) >= _THREADED_ROWS:
            return lazy.apply(self.for_job().graph, self._kernels, frame).collect()
        binding, schema = self._latest, (frame.columns, frame.dtypes)
        if binding.schema != schema:
            binding = self._bind(schema, schema[0], frame.schema)
        columns = frame.get_columns()
        made = self._run(binding, [columns[place] for place in binding.reads], None)
        columns += map(pl.Series.alias, all_as_series(made, rows), self._names)
        chosen = [columns[place] for place in binding.layout]
        return chosen[0].to_frame().hstack(chosen[1:]) if chosen else frame.drop(frame.columns)

    def table(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        """Transform a table, and add each column's count of unknown categories to `unknown`."""
        if not (self.graph.growth and self.graph.growth.keys() <= set(table.column_names)):
            return self._table(table, unknown)
        runs = self.graph.token_slices(lambda x: to_polars(table.select([x]))[:, 0], len(table))
        return pa.concat_tables(self._table(table.slice(*run), unknown) for run in runs)

    def _table(self, table: pa.Table, unknown: UnknownLog | None) -> pa.Table:
        binding, schema, columns = self._latest, table.schema, table.columns
        if not (isinstance(binding.schema, pa.Schema) and schema.equals(binding.schema, True)):
            read = pa.schema([field for field in schema if field.name in self.graph.inputs])
            bare = {place for place, field in enumerate(schema) if _is_bare_number(field)}
            binding = self._bind(schema, schema.names, polars_schema(read), bare)
        given = [
            from_arrow(chunks)
            if place in binding.bare and (chunks := columns[place].chunks)
            else _from_arrow(schema.field(place), columns[place])
            for place in binding.reads
        ]
        width = len(columns)
        columns += map(as_arrow, self._run(binding, given, unknown))
        fields = [
            schema.field(place)
            if place < width
            else (self._names[place - width], columns[place].type)
            for place in binding.layout
        ]
        chosen = [columns[place] for place in binding.layout]
        return pa.Table.from_arrays(chosen, schema=pa.schema(fields))

    @cached_property
    def _program(self) -> Program:
        graph = self.graph
        return Program(graph.nodes, list(graph.inputs.values()), graph.outputs, self._kernels)

    @cached_property
    def _names(self) -> list[str]:
        return [column.name for column in self.graph.outputs]

    def _bind(
        self, schema: object, names: list[str], types: pl.Schema, bare: Collection[int] = ()
    ) -> _Binding:
        graph, layout = self.graph, self.graph.layout(names)
        given = {name: place for place, name in enumerate(names)}
        made = {column: place for place, column in enumerate(graph.outputs, len(names))}
        needed = conversions(graph, types, may_be_blank=True)
        self._latest = binding = _Binding(
            schema,
            [given[name] for name in graph.inputs],
            {slot: needed[name] for slot, name in enumerate(graph.inputs) if name in needed},
            [given[column.name] if column.is_raw else made[column] for column in layout],
            bare,
        )
        return binding

    def _run(
        self, binding: _Binding, given: list[Value], unknown: UnknownLog | None
    ) -> list[Value]:
        for slot, conversion in binding.conversions.items():
            given[slot] = conversion.function(as_series(given[slot]))
        return self._program(given, unknown)


class _DataPlan(Plan):
    """A plan for data with certain columns. `only` and `inverse` start from the serving plan."""

    def __init__(self, serving: Plan, variant: _Variant) -> None:
        self._serving, self._variant = serving, variant
        served = graph = without_targets(serving.graph, serving.targets.names, variant.absent)
        graph = graph if variant.time is None else graph.given([variant.time])
        audit = serving.targets.audit(graph) if variant.is_checked else None
        self._hashed = graph.hashed
        self._are_telling = variant.is_out_of_fold and audit is not None and audit.are_telling
        unchecked = graph = graph.for_training() if variant.is_out_of_fold else graph
        if audit and variant.absent.isdisjoint(audit.target.roots(audit.check.inputs[2:3])):
            inputs = audit.check.inputs if variant.is_out_of_fold else audit.check.inputs[:-1]
            graph = graph.checked(replace(audit.check, inputs=inputs), audit.target.nodes)
        super().__init__(graph, serving._kernels)
        self.absent = variant.absent
        self.unchecked, self.served = unchecked, served

    def only(self, names: Collection[str]) -> Plan:
        return _DataPlan(self._serving.only(names), self._variant)

    def for_job(self) -> Plan:
        nodes = tuple(
            replace(node, operation=replace(node.operation, is_cumulative=True))
            if isinstance(node.operation, LeakCheck)
            else node
            for node in self.graph.nodes
        )
        return self.running(replace(self.graph, nodes=nodes))

    @cached_property
    def inverse(self) -> Plan:
        return Plan(inverse(self.served))

    def check_folds(self, passing: Collection[str] = ()) -> None:
        hidden = sorted(self._hashed - {*self.served.inputs, *passing})
        if self._are_telling and hidden:
            raise UsageError(
                f"The rows' folds come from {listing(hidden)} too, which the model is not given. "
                "Few rows differ in the hashed columns, so the encoded values would tell the model "
                "of the target. Fit with those columns in exclude, or with fold_by as a row's id."
            )


def _is_bare_number(field: pa.Field) -> bool:
    return is_plain_number(field.type) and not extension_of(field)


def _from_arrow(field: pa.Field, column: pa.ChunkedArray) -> Value:
    if is_coded_text(column) and not extension_of(field):
        return Coded.from_arrow(column)
    return to_polars(pa.table([column], schema=pa.schema([field.with_name("value")]))).to_series()
