"""Which rows and columns of a source go out, and what becomes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.backends.arrow import ArrowPlan
from streamscale.backends.polars import Plan, UnknownLog
from streamscale.core.columns import require
from streamscale.core.errors import UsageError
from streamscale.core.interop import empty_table, to_polars
from streamscale.core.sizes import streamed_rows
from streamscale.operations import Track
from streamscale.sources import Source, Where
from streamscale.sources.schemas import conform
from streamscale.steps.selection import expand


@dataclass(frozen=True, eq=False)
class Projection:
    """`reads` are the source's columns that it takes; `schema` is what comes out."""

    apply: ArrowPlan
    where: Where | None
    filtered_by: list[str]
    reads: list[str]
    schema: pa.Schema

    @classmethod
    def of(
        cls,
        plan: Plan,
        source: Source,
        where: Where | None,
        columns: Sequence[str] | None,
        *,
        inverse: bool,
    ) -> Self:
        """`columns` are named as they were before the transform."""
        names = source.schema.names()
        chosen = None if columns is None else _chosen(columns, plan, names, inverse=inverse)
        if chosen is not None:
            # Going back, a group key may itself have to be decoded before it can be used.
            keys = [key for track in plan.only(chosen).tracks for key in track.group_keys]
            plan = plan.only([*chosen, *keys] if inverse else chosen)
        needed = plan.reads(inverse=inverse)
        require(needed, source.schema)
        source.check_beyond_doubt(needed)
        filtered_by = [] if where is None else where.columns(source.schema)
        wanted = {*(chosen or names), *needed, *filtered_by}
        reads = [name for name in names if name in wanted]

        apply, stored = ArrowPlan(plan, inverse=inverse), source.arrow_schema
        made = apply(empty_table(pa.schema(map(stored.field, reads)))).schema
        if chosen is not None:
            outputs = chosen if inverse else chosen.union(*(track.outputs for track in plan.tracks))
            made = pa.schema([field for field in made if field.name in outputs])
        return cls(apply, where, filtered_by, reads, made)

    @property
    def tracks(self) -> tuple[Track, ...]:
        return self.apply.plan.tracks

    @property
    def untouched(self) -> set[str]:
        """The columns that only pass through: no step or filter looks at them."""
        read = self.apply.plan.reads(inverse=self.apply.inverse)
        return set(self.reads) - {*read, *self.filtered_by}

    def narrowed(self, outputs: Sequence[str], source: Source) -> Self:
        """Just these outputs, with untouched columns in whatever type `source` gives them."""
        untouched, stored = self.untouched, source.arrow_schema
        fields = [(stored if name in untouched else self.schema).field(name) for name in outputs]
        # A partition key that files hold too is still read, to check it against their folders.
        unneeded = (untouched & source.keys_in_folders_alone) - set(outputs)
        reads = [name for name in self.reads if name not in unneeded]
        return replace(self, reads=reads, schema=pa.schema(fields))

    def cells(self, source: Source) -> int:
        """The size of a row on its way in or on its way out, where indicators take a byte each."""
        return sum(map(source.cells, self.reads)) + max(len(self.schema) - len(self.reads), 0) // 4

    def stream(self, source: Source) -> Iterator[pa.Table]:
        """The result as tables, in order: for a training loop, or a pipe."""
        rows = streamed_rows(self.cells(source))
        for piece in source.pieces(self.reads, rows):
            yield from map(self, piece.tables(self.reads, rows))

    def __call__(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        if self.where is not None:
            mask = self.where.mask(to_polars(table.select(self.filtered_by)))
            table = table.filter(mask.to_arrow())
        return conform(self.apply(table, unknown), self.schema, "a batch")


def _chosen(columns: Sequence[str], plan: Plan, names: list[str], *, inverse: bool) -> set[str]:
    known = [*names, *(track.column for track in plan.tracks)] if inverse else names
    schema = pl.Schema(dict.fromkeys(known, pl.Null()))
    wanted = {item for item in columns if isinstance(item, str)}
    for track in plan.tracks:
        if made := [name for name in track.outputs if name in wanted and name not in schema]:
            raise UsageError(
                f"columns takes input columns, and {made[0]!r} is an output. Give {track.column!r}."
            )
    chosen = {name for item in columns for name in expand(item, schema)}
    if not chosen:
        raise UsageError("columns matches no column. Leave it out to keep them all.")
    return chosen
