"""Which of a source's rows belong to one shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from streamscale.core.errors import SourceError
from streamscale.core.picking import taken
from streamscale.feeding.chance import Chance
from streamscale.sinks.projection import Projection
from streamscale.sources import Piece, Where
from streamscale.sources.base import recut
from streamscale.sources.files import FilePiece


class Shard(NamedTuple):
    """With `is_even`, all shards are of one length, and the few rows left over are in none."""

    number: int
    among: int
    is_even: bool

    def share_of(self, rows: int) -> range:
        rows -= rows % self.among if self.is_even else 0
        return range(rows * self.number // self.among, rows * (self.number + 1) // self.among)


@dataclass(frozen=True)
class Excerpt:
    """The rows of a piece that pass the filter, or just those of them that are `within` a range."""

    piece: Piece
    within: range | None = None
    passing: int | None = None  # How many were found to pass, when the shares were settled.

    @property
    def rows(self) -> int | None:
        """At most."""
        return self.piece.rows if self.within is None else len(self.within)


@dataclass(frozen=True)
class Reader:
    """Reads what a projection needs, `rows` at a time, and applies its filter."""

    projection: Projection
    rows: int

    def tables(self, excerpt: Excerpt) -> Iterator[pa.Table]:
        within, seen = excerpt.within, 0
        tables = excerpt.piece.tables(self.projection.reads, self.rows)
        for table in map(self.projection.kept, tables):
            start, seen = seen, seen + len(table)
            if within is None:
                yield table
                continue
            yield table[max(within.start - start, 0) : within.stop - start]
            if within.stop <= seen and within.stop != excerpt.passing:
                return
        if excerpt.passing not in (None, seen):
            raise SourceError(
                f"Part of the source gave {seen:,} rows, after {excerpt.passing:,} a moment ago. "
                "Shards need a source and a filter that give the same rows each time."
            )

    def count(self, piece: Piece) -> Iterator[int]:
        """A job that gives how many rows pass. It reads the filter's columns alone, if any."""
        where, columns = self.projection.where, self.projection.filtered_by
        if piece.rows is not None and (where is None or _passes_whole(piece, where, columns)):
            yield piece.rows
            return
        frames = piece.frames(columns or self.projection.reads[:1], self.rows)
        yield sum(len(x) if where is None else int(where.mask(x).sum()) for x in frames)


def share_of_pieces(
    pieces: Sequence[Piece], counts: Sequence[int], shard: Shard, chance: Chance | None
) -> list[Excerpt]:
    """The pieces are laid end to end and cut by rows, so at most two are shared with others."""
    own, start, found = shard.share_of(sum(counts)), 0, {}
    hands = [range(len(pieces))] if chance is None else chance.hands(len(pieces), shard.among)
    for place in chain.from_iterable(hands):
        if within := range(max(own.start - start, 0), min(own.stop - start, counts[place])):
            found[place] = Excerpt(pieces[place], within, counts[place])
        start += counts[place]
    return [found[place] for place in sorted(found)]


def share_of_stream(
    tables: Iterator[pa.Table], rows: int, shard: Shard, chance: Chance | None
) -> Iterator[pa.Table]:
    """For a source that can only be read from its start: every shard takes part of each table."""
    for number, table in enumerate(recut(tables, -(-rows // shard.among) * shard.among)):
        own = shard.share_of(len(table))
        if chance is None:
            yield table[own.start : own.stop]
        else:
            yield taken(table, (chance / number).order(len(table))[own.start : own.stop])


def _passes_whole(piece: Piece, where: Where, columns: list[str]) -> bool:
    """Whether the files' partition keys show that every row passes."""
    if not isinstance(piece, FilePiece):
        return False
    keys = [{name: span.file.keys.get(name) for name in columns} for span in piece.spans]
    if any(None in own.values() for own in keys):
        return False
    return all(left is True for left in where.remainders(pl.DataFrame(keys)))
