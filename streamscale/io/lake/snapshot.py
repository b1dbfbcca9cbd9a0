"""What is known of a lake and its files before any row is read."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.base.storage import Location
from streamscale.io.filter import Where
from streamscale.io.lake.listing import Entry
from streamscale.io.parquet.chunks import Repeats, widest_among
from streamscale.io.source import TableVersion
from streamscale.io.tables.ranges import Ranges, within_ranges
from streamscale.runtime.tuning import TUNING


@dataclass(frozen=True)
class Deletes:
    """A bit for each row, compressed, since those of a whole table are held at once."""

    packed: bytes

    @classmethod
    def of(cls, is_deleted: NDArray[np.bool_]) -> Self:
        """The marks may stop after the last deleted row."""
        return cls(zlib.compress(np.packbits(is_deleted).tobytes().rstrip(b"\0"), level=1))

    def marks(self, start: int, rows: int) -> NDArray[np.bool_]:
        """Whether each of a stretch of rows is deleted."""
        first, skipped = divmod(start, 8)
        bits = np.frombuffer(zlib.decompress(self.packed), np.uint8)[first:]
        if not len(bits):  # NumPy would pad these with whatever lies in memory.
            return np.zeros(rows, np.bool_)
        return np.unpackbits(bits, count=skipped + rows)[skipped:].view(np.bool_)


@dataclass(frozen=True, eq=False)
class Footer:
    schema: pa.Schema
    groups: tuple[int, ...]  # The rows of each stretch that can be read on its own.
    fingerprint: str
    sizes: Mapping[str, int] = field(default_factory=dict)  # Stored bytes a row, where known.
    details: Any = None  # Whatever else the format's own reader needs.
    hidden: Mapping[str, int] = field(default_factory=dict)  # Bytes a row that decoding adds.
    narrow_keys: tuple[str, ...] = ()  # Keys of its folders that its writer had as Int32.
    reading: object = ()  # All that decides its values, besides its bytes.
    repeats: Repeats | None = None  # Where decoding may add yet more.

    def cells(self, column: str) -> int:
        hidden = self.hidden.get(column, 0) + widest_among([self.repeats], column)
        return max(self.sizes.get(column, 0) // 8, 1) + hidden // 8


class FileFormat(Protocol):
    def inspect(self, entry: Entry) -> Footer: ...

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        """Tables of at most about `rows` rows, in the wanted types or the file's own."""


def fingerprint(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()[:32]


def fingerprint_of_ends(entry: Entry) -> str:
    """For formats whose footer, if any, says little about the values."""
    with entry.location.open(cache_type="none") as file:
        head = file.read(TUNING.fingerprint_bytes)
        file.seek(max(entry.size - TUNING.fingerprint_bytes, 0))
        return fingerprint(head, file.read())


AnyEntry = TypeVar("AnyEntry", bound=Entry)


class Snapshot(Protocol):
    root: Location
    version: TableVersion | None  # A folder has none.
    names: frozenset[str]  # Of all its files.
    schema: pa.Schema | None  # A table's is final: see `TableParquet`. A folder has none.
    formats: Mapping[str, FileFormat]  # The reader for each `Entry.format`.

    def files(self, where: Where | None) -> list[Entry]:
        """In a fixed order, and at least those that may hold a row that passes."""

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        """A row of partition values for each file, given the columns that the files hold."""


def pruned(
    entries: list[AnyEntry],
    keys: pl.DataFrame,
    where: Where | None,
    ranges: Callable[[str], Ranges | None] | None = None,
) -> list[AnyEntry]:
    if where is None or not entries:
        return entries
    possible = where.may_match(keys) if keys.width else pl.repeat(True, len(entries), eager=True)
    if ranges is not None:
        possible &= within_ranges(where, ranges)
    # With no match, one file still gives the schema; the filter then drops its rows.
    return [entries[number] for number in possible.arg_true().to_list() or [0]]


def keys_of(files: Sequence[Entry], entries: Sequence[Entry], keys: pl.DataFrame) -> pl.DataFrame:
    """`keys` has a row for each of `entries`, of which `files` are some."""
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    return keys[[numbers[file.name] for file in files]] if keys.width else keys
