"""Writing the files themselves: the part of a write that runs on threads or workers."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.backends.polars import UnknownLog
from streamscale.errors import UsageError, WriteError, suggest
from streamscale.sources import Piece
from streamscale.sources.base import recut
from streamscale.storage import Location
from streamscale.writer.projection import Projection

FOOTER_KEY = b"streamscale"
_GLIMPSE = 2048
_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")


def parse_compression(compression: str | None) -> tuple[str, int | None]:
    """A codec, perhaps with a level, as in `zstd:9`."""
    name, _, level = str(compression).lower().partition(":")
    name = "uncompressed" if name == "none" else name
    if name not in _CODECS:
        raise UsageError(f"The compression {compression!r} is not known. {suggest(name, _CODECS)}")
    if not level:  # zstd's level 1 is a quarter faster than its default, for files 4% larger.
        return "none" if name == "uncompressed" else name, 1 if name == "zstd" else None
    has_levels = name != "uncompressed" and pa.Codec.supports_compression_level(name)
    if not (
        has_levels
        and level.isdecimal()
        and 1 <= int(level) <= pa.Codec.maximum_compression_level(name)
    ):
        raise UsageError(f"The compression {name} has no level {level!r}.")
    return name, int(level)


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
class Encoding:
    """Running an assignment twice does no harm: each file is replaced whole, by the same rows."""

    projection: Projection
    schema: pa.Schema
    folder: Location
    stamp: dict[str, str]
    codec: str
    level: int | None
    batch_rows: int
    name = "write"
    fan_in = 8

    def run(self, task: Assignment) -> Receipt:
        if task.part_rows is None:
            return self._write(
                task.parts[0], task.piece.tables(self.projection.reads, self.batch_rows)
            )
        wanted = {part.number: part for part in task.parts}
        stretches = enumerate(self.stretches(task))
        return self.merge(
            [
                self._write(wanted[n], recut([table], self.batch_rows))
                for n, table in stretches
                if n in wanted
            ]
        )

    def merge(self, results: Sequence[Receipt]) -> Receipt:
        unknown = sum((receipt.unknown for receipt in results), Counter[str]())
        return Receipt(sum(r.files for r in results), sum(r.rows for r in results), unknown)

    def stretches(self, task: Assignment) -> Iterator[pa.Table]:
        assert task.part_rows is not None
        return recut(task.piece.tables(self.projection.reads, self.batch_rows), task.part_rows)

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
                result = self.projection(table, log).select(self.schema.names)
                del table
                if len(result):
                    writer = writer or stack.enter_context(self._writer(file, _repetitive(result)))
                    writer.write_table(result)
                rows += len(result)
                del result
            writer = writer or stack.enter_context(self._writer(file, True))
            # Readers reject side files, so what resuming needs goes in each file's own footer.
            stamp = self.stamp | {"input": part.input, "version": part.version}
            # Text that passed through as dictionary codes is declared as the text that it was.
            declared = b64encode(self.schema.serialize().to_pybytes())
            writer.add_key_value_metadata(
                {FOOTER_KEY: json.dumps(stamp), b"ARROW:schema": declared}
            )
        unknown: Counter[str] = Counter()
        for column, count in log:
            unknown[column] += count
        return Receipt(1, rows, unknown)

    def _writer(self, file: object, dictionaries: list[str] | bool) -> pq.ParquetWriter:
        return pq.ParquetWriter(
            file,
            pa.schema(map(self.projection.schema.field, self.schema.names)),
            store_schema=False,
            compression=self.codec,
            compression_level=self.level,
            use_dictionary=dictionaries,
            dictionary_pagesize_limit=1 << 17,
            write_batch_size=1 << 13,
            max_rows_per_page=1 << 16,
        )


def _open_natively(path: str) -> Any:
    """Through a Python file, every page would be copied under the GIL."""
    return pa.OSFile(path, "wb")


def _repetitive(table: pa.Table) -> list[str] | bool:
    """The columns that may gain from a dictionary. Trying one on the others wastes time."""
    if any(dtype.num_fields for dtype in table.schema.types):  # Leaves have names of their own.
        return True
    names = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        glimpse = (
            column.slice(0, _GLIMPSE).drop_null()
            if is_number and column.type.bit_width > 16
            else None
        )
        if glimpse is None or len(glimpse.unique()) <= 0.97 * len(glimpse):
            names.append(name)
    return names
