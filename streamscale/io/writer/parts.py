"""Turning pieces into parts: the side of a write that runs on threads or workers."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from streamscale.backends.eager import UnknownLog
from streamscale.errors import counted, listing, warn
from streamscale.io.source import Piece, recut
from streamscale.io.writer.projection import Projection
from streamscale.io.writer.sink import Part, PartWriter

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Unseen:
    """`strangers` gives, for some group keys, the first file in which most were new."""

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
