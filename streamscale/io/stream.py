"""A source that has no files, and that this process reads from start to end."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

import polars as pl
import pyarrow as pa

from streamscale.base.columns import are_comparable, is_blank, is_plain
from streamscale.base.shapes import Dimensions
from streamscale.errors import SourceError, StreamscaleError, first_line
from streamscale.io.parquet.chunks import LONG_BYTES
from streamscale.io.schemas import conform, levels_in
from streamscale.io.source import (
    HEAD_ROWS,
    Batch,
    HeldPiece,
    Hints,
    Piece,
    Source,
    as_arrow,
    names_of,
    recut,
    text_columns,
)
from streamscale.io.sparse import SparseRows

_GLANCE = 1 << 12  # The rows that are read at once in the search for a value.


@dataclass(eq=False)
class Stream(Source):
    """A source that is defined by a few functions. `frames.py` makes one for each kind of data.

    Attributes:
        read: Starts a read of some columns. Its batches may have any length.
        arrow: Returns the Arrow schema, which not every Polars frame has.
        declarations: Gives tables of one column, whose types or dictionaries may order its levels.
        sample: Gives some rows in which to measure text, without using them up. It is told all the
            columns that the next read will want.
        zone_of: Gives the answer of `hidden_zone` for a column of times.
    """

    schema: pl.Schema
    read: Callable[[Sequence[str]], Iterable[Batch]]
    arrow: Callable[[], pa.Schema]
    rows: int | None = None
    one_shot: bool = False
    declarations: Callable[[str], Iterable[pa.Table]] = lambda _: ()
    sample: Callable[[Sequence[str]], Iterable[Batch]] = lambda _: ()
    zone_of: Callable[[str], str | None] = lambda _: None
    dimensions_of: Callable[[str], Dimensions | None] = lambda _: None
    holds_arrays: bool = False
    coordinates: frozenset[str] = frozenset()
    sparse: SparseRows | None = None
    _text_bytes: dict[str, int] = field(default_factory=dict, init=False)

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.arrow()

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        with reading_errors():
            yield from map(HeldPiece, recut(self.read(columns), rows))

    @property
    def is_sequential(self) -> bool:
        return self.rows is None

    def head(self, columns: Sequence[str]) -> Iterator[pl.Series]:
        if self.rows is not None and not self.one_shot:
            yield from super().head(columns)
            return
        with reading_errors():  # The next read goes on from a sample, if that has all its columns.
            for batch in islice(self.sample(self.schema.names()), 1):
                names = names_of(batch)
                own = [name for name in columns if name in names]
                yield from next(HeldPiece(batch[:HEAD_ROWS]).frames(own, HEAD_ROWS), ())

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        with reading_errors():
            for table in self.declarations(column):
                yield from (("the data", levels) for levels in levels_in(table))

    def hidden_zone(self, column: str) -> str | None:
        return self.zone_of(column) if isinstance(self.schema.get(column), pl.Datetime) else None

    def dimensions(self, column: str) -> Dimensions | None:
        return self.dimensions_of(column)

    def hidden_cells(self, columns: Collection[str]) -> int:
        texts = text_columns(self.schema, columns)
        if unmeasured := set(texts) - self._text_bytes.keys():
            found = dict.fromkeys(unmeasured, 0)
            with reading_errors():
                for batch in self.sample(list(columns)):
                    for name in unmeasured.intersection(names_of(batch)):
                        found[name] = max(found[name], bytes_a_row(batch, name))
            self._text_bytes |= found
        return sum(size // 8 for name in texts if (size := self._text_bytes[name]) >= LONG_BYTES)

    def blank(self, columns: Iterable[str]) -> set[str]:
        """Return the columns that hold no value. A stream that can be read only once has none."""
        names = [name for name in columns if is_plain(self.schema[name])]
        if self.one_shot or self.rows == 0 or not names:
            return set()
        blank = set(names)
        for piece in self.pieces(names, _GLANCE):
            blank -= {x.name for f in piece.frames(names, _GLANCE) for x in f if not is_blank(x)}
            if not blank:
                break
        return blank

    def expecting(self, types: Hints) -> "Stream":
        """Return the stream with no type for each blank column that is not of the expected kind."""
        odd = (n for n in types if not are_comparable(self.schema.get(n, types[n]), types[n]))
        if not (blank := self.blank(odd)):
            return self
        stored = self.arrow_schema
        arrow = pa.schema(pa.field(f.name, pa.null()) if f.name in blank else f for f in stored)

        def read(columns: Sequence[str]) -> Iterator[Batch]:
            kept = [name for name in columns if name not in blank]
            for table in map(as_arrow, self.read(columns)):
                yield conform(table.select(kept), pa.schema(map(arrow.field, columns)), "the data")

        schema = pl.Schema({**self.schema, **dict.fromkeys(blank, pl.Null())})
        untyped = replace(self, schema=schema, read=read, arrow=lambda: arrow)
        untyped.partition_keys = self.partition_keys
        return untyped


def bytes_a_row(batch: Batch, column: str) -> int:
    """Return the mean size of a column's values in memory."""
    values = batch[column]
    size = values.estimated_size() if isinstance(values, pl.Series) else values.nbytes
    return int(size) // max(len(batch), 1)


@contextmanager
def reading_errors() -> Iterator[None]:
    """Turn the errors of Polars, Arrow and the system into a `SourceError`."""
    try:
        yield
    except StreamscaleError:
        raise
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        raise SourceError(f"Cannot read the source: {first_line(error)}.") from error
