"""Filtering and transforming a source's batches, which `write`, `batches` and pipes all share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.backends.eager import UnknownLog
from streamscale.backends.plan import Plan
from streamscale.base.arrow import empty_table, filtered, to_polars
from streamscale.base.columns import require
from streamscale.base.options import expand
from streamscale.errors import UsageError, counted, listing, warn
from streamscale.graph import Graph, Lookup
from streamscale.io.filter import Where
from streamscale.io.reading import Reading
from streamscale.io.schemas import conform
from streamscale.io.source import Source
from streamscale.io.spark.types import zoned
from streamscale.io.stage import staged

_WORKING_CELLS = 12  # For each row, in a kernel that looks up a category or a group.
_NOTABLE_SHARE = 0.01  # Fewer unseen categories than this get no warning.


@dataclass(frozen=True, eq=False)
class Projection:
    """A function that filters and transforms a table of the columns `reads`, to give `schema`.

    `forward` is the graph that `plan` runs, or that it undoes.
    """

    plan: Plan
    forward: Graph
    where: Where | None
    filtered_by: list[str]
    reads: list[str]
    schema: pa.Schema

    @classmethod
    def of(
        cls,
        plan: Plan,
        reading: Reading,
        columns: Sequence[str] | None,
        *,
        inverse: bool,
        is_live: bool = False,
    ) -> tuple[Self, Reading]:
        """Bind a plan to a source. `columns` are named as they were before the transform.

        The reading that is returned also has any windows and lags. `is_live` is as in `staged`.
        """
        own, where, absent = reading.source.schema, reading.where, plan.absent
        names = own.names()
        plan, chosen = narrowed(plan, columns, names, inverse=inverse)
        forward, plan = plan.unchecked, plan.inverse if inverse else plan.for_job()
        reading, _ = staged(reading, plan.graph, absent, is_live=is_live)
        plan, source = plan.after_stage, reading.source
        needed = list(plan.graph.inputs)
        require(needed, source.schema)
        source.csv.check_beyond_doubt(plan.graph.encoded)
        source.warn_of_absent(plan.graph.encoded)
        filtered_by = [] if where is None else where.columns(own)
        dropped = {name for name, place in plan.graph.places.items() if not place}
        wanted = {*({*(chosen or names)} - dropped), *needed, *filtered_by}
        reads = [name for name in source.schema if name in wanted]

        made = plan.table(empty_table(pa.schema(map(source.arrow_schema.field, reads)))).schema
        if chosen is not None:
            outputs = chosen if inverse else chosen | {column.name for column in forward.outputs}
            made = pa.schema([x for x in made if x.name in outputs])
        return cls(plan, forward, where, filtered_by, reads, made), reading

    @property
    def untouched(self) -> set[str]:
        """The columns that only pass through: no step or filter looks at them."""
        graph = self.plan.graph
        return set(self.reads) - {*graph.inputs, *graph.places, *self.filtered_by}

    @property
    def looked_up(self) -> set[str]:
        """The columns that a step takes as categories, and whose text does not also go out."""
        graph = self.plan.graph
        taken = (node.inputs[0] for node in graph.nodes if isinstance(node.operation, Lookup))
        replaced = {x.name for x in taken if x.is_raw and x not in graph.places.get(x.name, [x])}
        return replaced - set(self.filtered_by)

    def narrowed(self, outputs: Sequence[str], source: Source) -> Self:
        """Keep just these outputs, with untouched columns in whatever type `source` gives them."""
        untouched, stored = self.untouched, source.arrow_schema
        fields = [zoned((stored if n in untouched else self.schema).field(n)) for n in outputs]
        # A partition key that files hold too is still read, to check it against their folders.
        unneeded = (untouched & source.keys_in_folders_alone) - set(outputs)
        reads = [name for name in self.reads if name not in unneeded]
        return replace(self, reads=reads, schema=pa.schema(fields))

    def cells(self, source: Source) -> int:
        """Return the size of a row on its way in or out, where indicators take a byte each."""
        added = max(len(self.schema) - len(self.reads), 0)
        indicators = min(added, self.schema.types.count(pa.uint8()))
        return source.row_cells(self.reads) + added - indicators + indicators // 4

    def working_bytes(self, source: Source, rows: int) -> int:
        """Estimate the memory that it takes to transform a batch."""
        return 8 * rows * (2 * self.cells(source) + _WORKING_CELLS)

    def __call__(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        return self.transformed(self.kept(table), unknown)

    def kept(self, table: pa.Table) -> pa.Table:
        """Return the rows that pass the filter."""
        if self.where is None:
            return table
        mask = self.where.mask(to_polars(table.select(self.filtered_by)))
        return table if mask.all() else filtered(table, mask.to_arrow())

    def transformed(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        return conform(self.plan.table(table, unknown), self.schema, "a batch")


def narrowed(
    plan: Plan, columns: Sequence[str] | None, names: list[str], *, inverse: bool
) -> tuple[Plan, set[str] | None]:
    """Return the plan for just the `columns` that a write was given, and their names."""
    chosen = None
    if columns is not None:
        chosen = chosen_columns(columns, plan.graph, names, inverse=inverse)
        # Going back, a group key may itself have to be decoded before it can be used.
        plan = plan.only({*chosen, *plan.only(chosen).graph.inputs} if inverse else chosen)
    if not inverse:
        plan.check_folds(names if chosen is None else chosen)
    return plan, chosen


def chosen_columns(
    columns: Sequence[str], graph: Graph, names: list[str], *, inverse: bool = False
) -> set[str]:
    """Return the names that the option `columns` picks. A step's output is refused."""
    schema = pl.Schema(dict.fromkeys([*names, *graph.places] if inverse else names, pl.Null()))
    wanted = {item for item in columns if isinstance(item, str)}
    for column in graph.outputs:
        if column.name in wanted and column.name not in schema:
            raise UsageError(
                f"columns takes input columns, and {column.name!r} is an output. Give "
                f"{listing(graph.roots([column]))}."
            )
    chosen = {name for item in columns for name in expand(item, schema)}
    if not chosen:
        raise UsageError("columns matches no column. Leave it out to keep them all.")
    return chosen


@dataclass(frozen=True)
class Unseen:
    """Counts of the categories and groups that the fit never saw, for a warning.

    `strangers` gives, for some group keys, the first file in which most groups were new.
    """

    counts: UnknownLog = field(default_factory=UnknownLog)
    strangers: dict[tuple[str, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, counts: UnknownLog, rows: int, file: str | None) -> Self:
        mostly = [keys for (_, keys), count in counts.items() if keys and count > rows / 2]
        return cls(counts, dict.fromkeys(mostly, file) if file else {})

    def __add__(self, later: Self) -> Self:
        return type(self)(self.counts + later.counts, later.strangers | self.strangers)

    def tell(self, rows: int) -> None:
        overall = self.of(self.counts, rows, "the data").strangers
        for keys, place in (overall | self.strangers).items():
            warn(
                f"Most rows of {place} have values of {listing(keys)} that the fit never saw, so "
                "they got the overall parameters. Check their spelling and type, or update the "
                "scaler."
            )
        for (column, keys), count in self.counts.items():
            if not keys and count >= _NOTABLE_SHARE * rows > 0:
                warn(
                    f"{count / rows:.1%} of the values in {column!r} ({counted(count, 'row')}) are "
                    "categories that the fit never saw. Check their spelling and type, or update "
                    "the scaler."
                )
