"""The interface of every source: one schema, and an ordered series of pieces that yield batches."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import to_polars
from streamscale.base.columns import element_type
from streamscale.base.dates import hidden_in_types
from streamscale.base.fields import Fields
from streamscale.base.shapes import Dimensions, Tile
from streamscale.base.storage import Location
from streamscale.errors import DataError, counted, listing, warn
from streamscale.io.lake.files import File, Span, by_schema
from streamscale.io.parquet.chunks import LONG_BYTES
from streamscale.io.schemas import common_order
from streamscale.io.sparse import SparseRows
from streamscale.runtime.executor import Job, Result
from streamscale.runtime.tuning import even_size

Batch: TypeAlias = Any  # Rows in memory, as an Arrow table or a Polars frame.
TextUse: TypeAlias = Literal[
    "copied", "counted", "looked up"
]  # What a job does with a text column.

DECODED_CELL_BYTES = 10  # A cell's 8 bytes, and its share of the pages that it comes from.

# The types that the caller expects, for sources whose types are inferred from text.
Hints: TypeAlias = Mapping[str, pl.DataType]

HEAD_ROWS = 1_024


class CleanedHints(dict[str, pl.DataType]):
    """Hints that also tell a CSV reader which texts mean missing.

    `stand_ins` takes a file's column names and returns those texts for each. `decimal_comma` is
    used if the source's own numbers do not show their decimal mark. `fields` says which structs
    are unnested, in a source of any kind.
    """

    def __init__(
        self,
        types: Hints,
        stand_ins: Callable[[Sequence[str]], Mapping[str, tuple[str, ...]]],
        *,
        fields: Fields,
        decimal_comma: bool | None = None,
    ) -> None:
        super().__init__(types)
        self.stand_ins, self.fields, self.decimal_comma = stand_ins, fields, decimal_comma


def with_hint(hints: Hints, column: str, dtype: pl.DataType) -> Hints:
    """Return the hints with one more column's type."""
    types = {**hints, column: dtype}
    if not isinstance(hints, CleanedHints):
        return types
    fields = replace(hints.fields, named=[*hints.fields.named, column])
    return CleanedHints(types, hints.stand_ins, fields=fields)


def fields_for(hints: Hints) -> Fields:
    return hints.fields if isinstance(hints, CleanedHints) else Fields(hints)


class UnusedText(pl.DataType):
    """The hint for a column that a fit saw as text in a CSV file, and that no step reads."""


@dataclass(frozen=True)
class CsvFacts:
    """What type inference found out about the columns of CSV files. Other sources have none.

    `doubts` says, for each text column that looks numeric, why it is not. `examples` describes one
    cell of each other text column. `texts` names the columns whose first rows hold text.
    `decimal_comma` is None unless the files showed, or were given, one decimal mark. `declared`
    names the columns whose type the user gave, and `unmarked` the doubts that are only of the mark.
    """

    doubts: Mapping[str, str] = field(default_factory=dict)
    examples: Mapping[str, str] = field(default_factory=dict)
    texts: tuple[str, ...] = ()
    decimal_comma: bool | None = None
    declared: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()

    def check_beyond_doubt(self, columns: Iterable[str]) -> None:
        """Refuse the columns that look numeric but were read as text."""
        if doubts := [self.doubts[name] for name in dict.fromkeys(columns) if name in self.doubts]:
            raise DataError("\n".join(doubts))

    def warn_of_doubts(self, written: Collection[str]) -> None:
        """Warn of the columns that look numeric but were written as text."""
        for name, doubt in self.doubts.items():
            if name in written:
                warn(f"{doubt} It was written as text.")


@dataclass(frozen=True)
class TableVersion:
    """One version of a Delta or Iceberg table.

    `id` is the same in all of a table's versions. An Iceberg table's `version` is the id of a
    snapshot, or None if it has none yet.
    """

    format: str
    name: str
    id: str
    version: int | None


class Piece(Protocol):
    """The consecutive rows that one task reads. Only the arguments decide how batches are cut."""

    @property
    def rows(self) -> int | None: ...

    @property
    def spans(self) -> Sequence[Span]:
        """The row groups of the source's files that the rows come from, if it has files."""

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]: ...

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]: ...


class FilePiece(Piece, Protocol):
    """A piece of a source that has files. Its length is known before it is read."""

    @property
    def rows(self) -> int: ...

    def cut(self, rows: int) -> Iterator["FilePiece"]:
        """Divide it, between row groups, into pieces of about `rows` rows."""


class Workers(Protocol):
    """The part of an executor that is needed to open a source."""

    def near(self, footers: int) -> "Workers": ...

    def map(self, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]: ...

    def check_visible(self, place: Location) -> None: ...


class Source(ABC):
    """Rows with one schema, as an ordered series of pieces.

    Code outside the readers uses only this interface. So a source that wraps another, and passes
    these members on, keeps its ledger, its cache and its partition folders. The defaults describe
    a source with no files.
    """

    schema: pl.Schema
    rows: int | None = None  # None if only a read could tell.
    one_shot = False  # Whether it can be read only once.
    is_graph = False  # Whether the pieces hold dask tasks, which a cluster must be given together.
    is_remote = False  # Whether another engine holds the rows, so that `reduce` should go to them.
    carries_rows = False  # Whether a piece takes rows with it when it is sent to a cluster.
    csv = CsvFacts()
    sparse: SparseRows | None = None  # The same rows, if they are held as sparse matrices.
    holds_arrays = False  # Whether its columns come from arrays, and not from a table.
    has_tiles = False  # Whether `tiles` can give parts of cells.
    coordinates: frozenset[str] = frozenset()  # Columns that label the rows of arrays.

    places: Sequence[Location] = ()  # The paths, folders and globs that the user gave.
    root: Location | None = None  # Folder names below it are partition keys.
    files: Sequence[File] = ()  # Without those that the filter rules out.
    file_names: frozenset[str] = frozenset()  # With those that the filter rules out.
    table: TableVersion | None = None  # Set if a table's log lists the files.
    partition_keys: tuple[str, ...] = ()
    keys_in_folders_alone: frozenset[str] = frozenset()

    @property
    @abstractmethod
    def arrow_schema(self) -> pa.Schema: ...

    @abstractmethod
    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        """Yield pieces of about `rows` rows, which can give any of `columns`."""

    def tiles(self, columns: Sequence[str], rows: int) -> Iterator[tuple[Piece, Tile | None]]:
        """Yield pieces as `pieces` does, for a job that can take a part of each cell at a time.

        The array columns of a piece with a tile hold just that box. Its other columns are whole.
        """
        return ((piece, None) for piece in self.pieces(columns, rows))

    def reduce(
        self, job: Job[Result], task: Callable[[Piece], Any], columns: Sequence[str], rows: int
    ) -> Result | None:
        """Run a job where the rows are, on the `task` of each piece, and merge the results."""
        raise NotImplementedError("The source is not remote.")

    @property
    def is_sequential(self) -> bool:
        """Whether its pieces can be found only by reading it from the start."""
        return False

    def head(self, columns: Sequence[str]) -> Iterator[pl.Series]:
        """Yield the first values of these columns, if they can be had without a job."""
        pieces = () if self.is_graph else self.pieces(columns, HEAD_ROWS)
        frames = (frame for piece in pieces for frame in piece.frames(columns, HEAD_ROWS))
        yield from next(filter(len, frames), pl.DataFrame()).head(HEAD_ROWS)

    def keeping_codes(self, columns: Collection[str], use: TextUse) -> "Source":
        """Return the same rows, with the text of these columns as dictionary codes if that pays."""
        return self

    # Files.

    @property
    def has_files(self) -> bool:
        """Whether it is made of files. `files` may still be empty, as in an empty table."""
        return self.root is not None

    @property
    def tables(self) -> tuple[TableVersion, ...]:
        """The table versions that a fit of it records."""
        return () if self.table is None else (self.table,)

    def only(self, files: Sequence[File]) -> "Source":
        """Return the source with just these of its files."""
        raise NotImplementedError("The source has no files.")

    def piece_of(self, spans: Sequence[Span]) -> FilePiece:
        """Return the piece that reads these row groups of its files."""
        raise NotImplementedError("The source has no files.")

    def past_mark(self, spans: Sequence[Span]) -> str:
        """Return a hash of what these rows take from other rows, or "" if they take nothing."""
        return ""

    def fixed_keys(self, files: Sequence[File]) -> pl.DataFrame:
        """Return a row of partition keys for each file, without keys that vary within a file."""
        keys = {
            name: pl.Series([file.keys[name] for file in files]).cast(self.schema[name])
            for name in self.partition_keys
            if not any(file.may_vary_in(name) for file in files)
        }
        return pl.DataFrame(keys or {"": [None] * len(files)})

    def warn_of_absent(self, columns: Iterable[str]) -> None:
        """Warn of fitted columns that some files lack, once for each set of such files."""
        groups = by_schema(file for file in self.files if file.rows)
        absent: dict[tuple[int, ...], list[str]] = {}
        for name in (name for name in columns if name not in self.partition_keys):
            if lacking := tuple(n for n, alike in enumerate(groups) if not alike[0].stores(name)):
                absent.setdefault(lacking, []).append(name)
        for lacking, names in absent.items():
            count, first = sum(len(groups[n]) for n in lacking), groups[lacking[0]][0]
            warn(
                f"The fitted column {listing(names)} is absent from {counted(count, 'file')}, such "
                f"as {first.entry.location}, so it counts as missing there. If it was renamed, "
                "give it one name in all the files."
            )

    # What a column declares beyond its Polars type. Batches come without it, so that files which
    # differ in it can be read as one.

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        """Yield each order of the column's levels that is declared, after where it was found."""
        return iter(())

    def declared_order(self, columns: Sequence[str]) -> pl.Series:
        """Return the one order of levels that all these columns declare, or refuse."""
        return common_order(
            {x: self.declared_levels(x) if x in self.schema else () for x in columns}
        )

    def dimensions(self, column: str) -> Dimensions | None:
        """Return the names and coordinates of an array column's axes, if it has any."""
        return None

    def hidden_zone(self, column: str) -> str | None:
        """Return the time zone that Polars' type does not show. See `base.dates`."""
        if not isinstance(self.schema.get(column), pl.Datetime):
            return None
        return hidden_in_types([self.arrow_schema.field(column).type])

    # Sizes. A cell is 8 bytes.

    def row_cells(self, columns: Collection[str]) -> int:
        """Estimate the cells that these columns take in a row. This sizes every batch."""
        return self.stored_cells(columns) + self.hidden_cells(columns)

    def stored_cells(self, columns: Collection[str]) -> int:
        """Return the part of `row_cells` that types and footers show, without reading a value."""
        return sum(cells_of(self.schema[name]) for name in columns)

    def hidden_cells(self, columns: Collection[str]) -> int:
        """Return the rest of `row_cells`, which long values take. It is 0 for ordinary data."""
        return 0

    def long_text_cells(self, columns: Collection[str]) -> int:
        """Return the part of `row_cells` that is long text."""

        def is_long(name: str) -> bool:
            # The cells of a list are a guess, unless it was measured and found to be long.
            cells = self.hidden_cells if self.schema[name].is_nested() else self.row_cells
            return 8 * cells([name]) >= LONG_BYTES

        return self.row_cells(list(filter(is_long, text_columns(self.schema, columns))))

    def unmeasured_bytes(self, columns: Collection[str]) -> int:
        """Return the most bytes by which a row may exceed `row_cells`, where that is known."""
        return 0

    def rows_read_together(self, wanted: int) -> int | None:
        """Return how many rows one read brings, if columns can be read apart at no extra cost."""
        return None

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        """Estimate the memory of a task that reads batches of `rows`.

        `piece_rows` is the length of its piece, if that may be decoded at once.
        """
        longest = max(rows, piece_rows)
        return DECODED_CELL_BYTES * self.row_cells(columns) * min(longest, self.rows or longest)


def cells_of(dtype: pl.DataType) -> int:
    """Guess the cells of one value from its type."""
    if isinstance(dtype, pl.Array):
        return dtype.size
    return 64 if isinstance(dtype, pl.List) else 2 if dtype == pl.String else 1


def text_columns(schema: pl.Schema, columns: Iterable[str]) -> list[str]:
    """Return those of the columns that hold text or bytes, alone or in lists."""
    return [name for name in columns if element_type(schema[name]) in (pl.String, pl.Binary)]


@dataclass(frozen=True, eq=False)
class HeldPiece:
    """A piece whose rows are already in memory."""

    batch: Batch
    spans = ()

    @property
    def rows(self) -> int:
        return len(self.batch)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        batch = selected(self.batch, columns)
        frame = batch if isinstance(batch, pl.DataFrame) else to_polars(batch)
        return recut([frame], even_size(self.rows, rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return map(as_arrow, recut([selected(self.batch, columns)], even_size(self.rows, rows)))


def is_instance(value: object, module: str, name: str) -> bool:
    """Return `isinstance(value, module.name)`, without importing a module that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_spark(data: object) -> bool:
    """Return whether it is a Spark DataFrame. That of Spark Connect is a subclass."""
    return is_instance(data, "pyspark.sql", "DataFrame")


def is_duckdb(data: object) -> bool:
    return is_instance(data, "duckdb", "DuckDBPyRelation")


def from_torch(tensor: Any) -> Any:
    """Return a tensor as a NumPy array. NumPy has no bfloat16, which float32 holds exactly."""
    is_brain = tensor.dtype == sys.modules["torch"].bfloat16
    return (tensor.float() if is_brain else tensor).numpy(force=True)


def check_distinct(names: Sequence[str], where: object) -> None:
    """Refuse column names that occur twice."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"More than one column of {where} is named {listing(twice)}. Rename them.")


def recut(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Yield the same rows in batches of `rows`, the last perhaps shorter. Nothing is copied."""
    held: list[Batch] = []
    room = rows
    for batch in batches:
        start = 0
        while len(batch) - start >= room:
            held.append(batch.slice(start, room))
            start, room = start + room, rows
            yield _drain(held)
        if start < len(batch):
            held.append(batch.slice(start))
            room -= len(batch) - start
        del batch
    if held:
        yield _drain(held)


def _drain(batches: list[Batch]) -> Batch:
    """Join batches and forget them, so that a waiting generator does not keep them alive."""
    if len(batches) == 1:
        return batches.pop()
    joined: Batch
    if isinstance(batches[0], pl.DataFrame):
        joined = pl.concat(batches, rechunk=False)
    else:
        joined = pa.concat_tables(batches, promote_options="permissive")
    batches.clear()
    return joined


def as_arrow(batch: Batch) -> pa.Table:
    """Return a batch as an Arrow table, or refuse a type that Arrow lacks."""
    if not isinstance(batch, pl.DataFrame):
        return batch
    for name, dtype in batch.schema.items():
        if dtype in (pl.Object, pl.Int128, pl.UInt128):
            raise DataError(
                f"Column {name!r} holds {dtype}, which Arrow and Parquet cannot. Cast or drop it."
            )
    return batch.to_arrow(compat_level=pl.CompatLevel.oldest())


def names_of(batch: Batch) -> list[str]:
    return list(batch.columns if isinstance(batch, pl.DataFrame) else batch.column_names)


def selected(batch: Batch, columns: Sequence[str]) -> Batch:
    return batch[list(columns)] if isinstance(batch, pl.DataFrame) else batch.select(columns)
