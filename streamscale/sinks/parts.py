"""Writing the files themselves: the part of a write that runs on threads or workers."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import IO, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.backends.polars import UnknownLog
from streamscale.core.errors import WriteError
from streamscale.core.interop import empty_table
from streamscale.core.storage import Location
from streamscale.sinks.pages import Compression, page_options
from streamscale.sinks.projection import Projection
from streamscale.sources import Piece
from streamscale.sources.base import recut

FOOTER_KEY = b"streamscale"


@dataclass(frozen=True)
class Part:
    """An output file. `version` changes when its content would; `number` is within a piece."""

    name: str
    input: str | None = None
    version: str | None = None
    number: int = 0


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
    files: int = 0
    rows: int = 0
    unknown: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, eq=False)
class Writing:
    """Running an assignment twice does no harm: each file is replaced whole, by the same rows."""

    projection: Projection
    schema: pa.Schema
    folder: Location
    stamp: dict[str, str]
    compression: Compression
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
        unknown = sum((receipt.unknown for receipt in results), Counter[str]())
        return Receipt(sum(r.files for r in results), sum(r.rows for r in results), unknown)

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
        place, rows = self.folder / part.name, 0
        log: UnknownLog = []
        with (
            place.reporting(WriteError, "write"),
            place.create(_open_natively) as file,
            ExitStack() as stack,
        ):
            writer = None
            for table in tables:
                result = self.projection(table, log)
                del table
                if len(result):
                    writer = writer or stack.enter_context(self._writer(file, result))
                    writer.write_table(self._with_one_dictionary(result))
                rows += len(result)
                del result
            writer = writer or stack.enter_context(self._writer(file, empty_table(self.schema)))
            writer.add_key_value_metadata(self._footer(part))
        unknown: Counter[str] = Counter()
        for column, count in log:
            unknown[column] += count
        return Receipt(1, rows, unknown)

    def _with_one_dictionary(self, table: pa.Table) -> pa.Table:
        """At a second dictionary in a row group, PyArrow would spell the codes out."""
        for place, (column, declared) in enumerate(zip(table.columns, self.schema, strict=True)):
            is_coded = column.type != declared.type
            if is_coded and column.num_chunks > 1:
                table = table.set_column(place, table.field(place), column.unify_dictionaries())
        return table

    def _writer(self, file: IO[bytes], first: pa.Table) -> pq.ParquetWriter:
        options = page_options(first, self.compression)
        return pq.ParquetWriter(file, first.schema, store_schema=False, **options)

    def _footer(self, part: Part) -> dict[bytes, str | bytes]:
        return {
            # Readers reject side files, so what resuming needs goes in each file's own footer.
            FOOTER_KEY: json.dumps(self.stamp | {"input": part.input, "version": part.version}),
            # Text that passed through as dictionary codes is declared as the text that it was.
            b"ARROW:schema": b64encode(self.schema.serialize().to_pybytes()),
        }


def _open_natively(path: str) -> Any:
    """Through a Python file, every page would be copied under the GIL."""
    return pa.OSFile(path, "wb")
