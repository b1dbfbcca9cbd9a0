"""Turning pieces into parts: the side of a write that runs on threads or workers."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from streamscale.backends.eager import UnknownLog
from streamscale.sinks.base import Part, PartWriter
from streamscale.sinks.projection import Projection
from streamscale.sinks.unseen import Unseen
from streamscale.sources import Piece
from streamscale.sources.base import recut


@dataclass(frozen=True, eq=False)
class Assignment:
    """A piece becomes one part or, with `part_rows`, a part for each so many rows."""

    piece: Piece
    parts: tuple[Part, ...]
    part_rows: int | None = None

    def without(self, done: Collection[str]) -> Self:
        return replace(self, parts=tuple(part for part in self.parts if part.name not in done))


@dataclass(frozen=True)
class Receipt:
    records: tuple[Any, ...] = ()  # One for each part, from its writer.
    rows: int = 0
    unseen: Unseen = field(default_factory=Unseen)


@dataclass(frozen=True, eq=False)
class Writing:
    """Running an assignment twice does no harm: each file is replaced whole, by the same rows."""

    projection: Projection
    writer: PartWriter
    batch_rows: int
    name = "write"
    fan_in = 8

    def run(self, task: Assignment) -> Receipt:
        if task.part_rows is None:
            return self._write(task.parts[0], self._batches(task))
        receipts = [
            self._write(part, recut([table], self.batch_rows)) for part, table in self.split(task)
        ]
        return self.merge(receipts)

    def merge(self, results: Sequence[Receipt]) -> Receipt:
        unseen = sum((receipt.unseen for receipt in results), Unseen())
        records = tuple(record for receipt in results for record in receipt.records)
        return Receipt(records, sum(receipt.rows for receipt in results), unseen)

    def split(self, task: Assignment) -> Iterator[tuple[Part, pa.Table]]:
        """The rows of each part, for a piece that becomes several."""
        assert task.part_rows is not None
        wanted = {part.number: part for part in task.parts}
        for number, table in enumerate(recut(self._batches(task), task.part_rows)):
            if number in wanted:
                yield wanted[number], table
            del table

    def _batches(self, task: Assignment) -> Iterator[pa.Table]:
        return task.piece.tables(self.projection.reads, self.batch_rows)

    def _write(self, part: Part, tables: Iterable[pa.Table]) -> Receipt:
        log = UnknownLog()
        lengths: list[int] = []

        def project(table: pa.Table) -> pa.Table:
            lengths.append(len(result := self.projection(table, log)))
            return result

        record = self.writer.write(part, map(project, tables))
        return Receipt((record,), sum(lengths), Unseen.of(log, sum(lengths), part.input))
