"""What every source is: one schema, and an ordered series of pieces that yield batches."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import polars as pl
import pyarrow as pa

from streamscale.base.storage import Location
from streamscale.errors import DataError, listing, warn

Chunk: TypeAlias = Any  # An Arrow table or a Polars frame.
TextUse: TypeAlias = Literal["copied", "counted", "looked up"]

# The types that the caller expects, for sources whose types are inferred from text.
Hints: TypeAlias = Mapping[str, pl.DataType]


class CleanedHints(dict[str, pl.DataType]):
    """Hints that also give, for a file's column names, the texts that mean missing in each.

    `decimal_comma` is for a source whose own numbers do not show their mark.
    """

    def __init__(
        self,
        types: Hints,
        stand_ins: Callable[[Sequence[str]], Mapping[str, tuple[str, ...]]],
        *,
        decimal_comma: bool | None = None,
    ) -> None:
        super().__init__(types)
        self.stand_ins, self.decimal_comma = stand_ins, decimal_comma


def with_hint(hints: Hints, column: str, dtype: pl.DataType) -> Hints:
    types = {**hints, column: dtype}
    return CleanedHints(types, hints.stand_ins) if isinstance(hints, CleanedHints) else types


class UnusedText(pl.DataType):
    """The hint for a column that a fit saw as text in a CSV file, and that no step reads."""


class Remarks(NamedTuple):
    """What the survey of CSV files has to say of their columns. See `Source`."""

    doubts: dict[str, str]
    examples: dict[str, str]
    texts: list[str]
    decimal_comma: bool | None = None


@dataclass(frozen=True)
class TableVersion:
    """`id` is the same in all of a table's versions. An Iceberg table's `version` is the id of a
    snapshot, or None if it has none yet.
    """

    format: str
    name: str
    id: str
    version: int | None


class Piece(Protocol):
    """Consecutive rows. How they are cut into batches depends on nothing but the arguments."""

    @property
    def rows(self) -> int | None: ...

    @property
    def file_rows(self) -> Sequence[tuple[int, int]]:
        """Which of the source's files the rows come from, and how many from each."""

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]: ...

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]: ...


class Workers(Protocol):
    """Wherever the work is being done."""

    def near(self, footers: int) -> "Workers": ...

    def map(self, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]: ...

    def check_visible(self, place: Location) -> None: ...


class Source(ABC):
    schema: pl.Schema
    rows: int | None = None
    partition_keys: tuple[str, ...] = ()
    keys_in_folders_alone: frozenset[str] = frozenset()
    doubts: Mapping[str, str] = {}  # For a text column that may be numbers, what is in the way.
    examples: Mapping[str, str] = {}  # For any other text column of a CSV file, one of its cells.
    texts: Sequence[str] = ()  # The columns of CSV files that are text in their first rows.
    decimal_comma: bool | None = None  # Whether CSV files showed, or were given, that one mark.
    tables: tuple[TableVersion, ...] = ()  # The version that is read, if it is a table.
    one_shot = False
    is_graph = False  # Whether the pieces hold dask tasks, which a cluster must be given together.

    @property
    @abstractmethod
    def arrow_schema(self) -> pa.Schema: ...

    @abstractmethod
    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        """Pieces of about `rows` rows, able to give any of `columns`."""

    def rows_read_together(self, wanted: int) -> int | None:
        """How many rows one read brings, if columns can be read apart at no extra cost."""
        return None

    def check_beyond_doubt(self, columns: Iterable[str]) -> None:
        if doubts := [self.doubts[name] for name in dict.fromkeys(columns) if name in self.doubts]:
            raise DataError("\n".join(doubts))

    def warn_of_doubts(self, written: Collection[str]) -> None:
        for name, doubt in self.doubts.items():
            if name in written:
                warn(f"{doubt} It was written as text.")

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> "Source":
        """The same rows, but text in these columns may come as dictionary codes."""
        return self

    def cells(self, column: str) -> int:
        """Roughly how many 8-byte cells one row of the column takes."""
        dtype = self.schema[column]
        if isinstance(dtype, pl.Array):
            return dtype.size
        return 64 if isinstance(dtype, pl.List) else 2 if dtype == pl.String else 1

    def stored_cells(self, column: str) -> int:
        """As `cells`, but it reads no values, and so may be too few."""
        return self.cells(column)


def check_distinct(names: Sequence[str], where: object) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"More than one column of {where} is named {listing(twice)}. Rename them.")


def recut(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """The same rows in chunks of `rows`, the last perhaps shorter. Nothing is copied."""
    held: list[Chunk] = []
    room = rows
    for chunk in chunks:
        start = 0
        while len(chunk) - start >= room:
            held.append(chunk.slice(start, room))
            start, room = start + room, rows
            yield _drain(held)
        if start < len(chunk):
            held.append(chunk.slice(start))
            room -= len(chunk) - start
        del chunk
    if held:
        yield _drain(held)


def _drain(chunks: list[Chunk]) -> Chunk:
    """Join chunks and forget them, so that a waiting generator does not keep them alive."""
    if len(chunks) == 1:
        return chunks.pop()
    joined: Chunk
    if isinstance(chunks[0], pl.DataFrame):
        joined = pl.concat(chunks, rechunk=False)
    else:
        joined = pa.concat_tables(chunks, promote_options="permissive")
    chunks.clear()
    return joined
