"""Which rows and columns of a source go out, and what becomes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl
import pyarrow as pa

from streamscale.backends import arrow
from streamscale.backends.polars import Plan, UnknownLog
from streamscale.columns import require
from streamscale.errors import UsageError
from streamscale.interop import empty_table, to_polars
from streamscale.sources import Source, Where
from streamscale.sources.schemas import conform
from streamscale.steps.selection import expand

_STREAMED_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class Projection:
    """`reads` are the source's columns that it takes; `schema` is what comes out."""

    plan: Plan
    inverse: bool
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
        kept = set(names)
        if columns is not None:
            tracks = {track.column: track for track in plan.tracks}
            known = pl.Schema(dict.fromkeys([*names, *tracks] if inverse else names, pl.Null()))
            columns = [name for item in columns for name in expand(item, known)]
            if not columns:
                raise UsageError("columns matches no column. Leave it out to keep them all.")
            kept = {*columns} - tracks.keys() | {
                name
                for c in columns
                if c in tracks
                for name in (tracks[c].outputs if inverse else [c])
            }
            # Going back, a group key may itself have to be decoded before it can be used.
            keys = (
                {key for column in columns if column in tracks for key in tracks[column].group_keys}
                if inverse
                else set()
            )
            plan = Plan(
                [track for track in plan.tracks if track.column in columns or track.column in keys]
            )
        needed = plan.reads(inverse=inverse)
        require(needed, source.schema)
        source.check_beyond_doubt(needed)
        filtered_by = [] if where is None else where.columns(source.schema)
        wanted = {*kept, *needed, *filtered_by}
        reads = [name for name in names if name in wanted]

        fields = {field.name: field for field in source.arrow_schema}
        made = arrow.apply(
            plan, empty_table(pa.schema([fields[name] for name in reads])), inverse=inverse
        ).schema
        if columns is not None:
            outputs = (
                {*columns}
                if inverse
                else {*columns} | {name for track in plan.tracks for name in track.outputs}
            )
            made = pa.schema([field for field in made if field.name in outputs])
        return cls(plan, inverse, where, filtered_by, reads, made)

    def cells(self, source: Source) -> int:
        """The size of a row on its way in or on its way out, where indicators take a byte each."""
        return sum(map(source.cells, self.reads)) + max(len(self.schema) - len(self.reads), 0) // 4

    def stream(self, source: Source) -> Iterator[pa.Table]:
        """The result as tables, in order: for a training loop, or a pipe."""
        rows = max(_STREAMED_CELLS // self.cells(source), 64)
        for piece in source.pieces(self.reads, rows):
            for table in piece.tables(self.reads, rows):
                yield self(table)

    def __call__(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        if self.where is not None:
            table = table.filter(
                self.where.mask(to_polars(table.select(self.filtered_by))).to_arrow()
            )
        return conform(
            arrow.apply(self.plan, table, inverse=self.inverse, unknown=unknown),
            self.schema,
            "a batch",
        )
