"""A source that this process reads from start to end, and the pieces that it is cut into."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import polars as pl
import pyarrow as pa

from streamscale.base.columns import are_comparable, is_blank, is_plain
from streamscale.errors import SourceError, StreamscaleError, first_line
from streamscale.io.parquet.chunks import LONG_BYTES
from streamscale.io.schemas import conform, levels_in
from streamscale.io.source import (
    Chunk,
    HeldPiece,
    Hints,
    Piece,
    Source,
    as_arrow,
    recut,
    text_columns,
)

_GLANCE = 1 << 12


@dataclass(eq=False)
class Stream(Source):
    """`chunks` starts a read of some columns. Its chunks may be of any size.

    `declarations` gives tables of one column, whose types or dictionaries may declare its levels.
    `bytes_a_row` estimates the size of a column's values, or is 0 where they cannot be looked at.
    """

    schema: pl.Schema
    chunks: Callable[[Sequence[str]], Iterable[Chunk]]
    arrow: Callable[[], pa.Schema]
    rows: int | None = None
    one_shot: bool = False
    declarations: Callable[[str], Iterable[pa.Table]] = lambda _: ()
    sample: Callable[[Sequence[str]], Iterable[Chunk]] = lambda _: ()
    zone_of: Callable[[str], str | None] = lambda _: None
    _text_bytes: dict[str, int] = field(default_factory=dict, init=False)

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.arrow()

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        with reading_errors():
            yield from map(HeldPiece, recut(self.chunks(columns), rows))

    @property
    def is_sequential(self) -> bool:
        return self.rows is None

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        with reading_errors():
            for table in self.declarations(column):
                yield from (("the data", levels) for levels in levels_in(table))

    def hidden_zone(self, column: str) -> str | None:
        return self.zone_of(column) if isinstance(self.schema.get(column), pl.Datetime) else None

    def hidden_cells(self, columns: Collection[str]) -> int:
        texts = text_columns(self.schema, columns)
        if unmeasured := set(texts) - self._text_bytes.keys():
            found = dict.fromkeys(unmeasured, 0)
            with reading_errors():
                for chunk in self.sample(list(columns)):
                    names = chunk.columns if isinstance(chunk, pl.DataFrame) else chunk.column_names
                    for name in unmeasured.intersection(names):
                        found[name] = max(found[name], bytes_a_row(chunk, name))
            self._text_bytes |= found
        return sum(size // 8 for name in texts if (size := self._text_bytes[name]) >= LONG_BYTES)

    def blank(self, columns: Iterable[str]) -> set[str]:
        """Those whose values are all missing, as far as can be told without using them up."""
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
        """A column of another kind than expected loses its type, if it holds no value."""
        odd = (n for n in types if not are_comparable(self.schema.get(n, types[n]), types[n]))
        if not (blank := self.blank(odd)):
            return self
        stored = self.arrow_schema
        arrow = pa.schema(pa.field(f.name, pa.null()) if f.name in blank else f for f in stored)

        def chunks(columns: Sequence[str]) -> Iterator[Chunk]:
            kept = [name for name in columns if name not in blank]
            for table in map(as_arrow, self.chunks(columns)):
                yield conform(table.select(kept), pa.schema(map(arrow.field, columns)), "the data")

        schema = pl.Schema({**self.schema, **dict.fromkeys(blank, pl.Null())})
        untyped = replace(self, schema=schema, chunks=chunks, arrow=lambda: arrow)
        untyped.partition_keys = self.partition_keys
        return untyped


def bytes_a_row(chunk: Chunk, column: str) -> int:
    """Return the mean size of a column's values in memory."""
    values = chunk[column]
    size = values.estimated_size() if isinstance(values, pl.Series) else values.nbytes
    return int(size) // max(len(chunk), 1)


@contextmanager
def reading_errors() -> Iterator[None]:
    try:
        yield
    except StreamscaleError:
        raise
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        raise SourceError(f"Cannot read the source: {first_line(error)}.") from error
