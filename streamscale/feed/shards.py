"""Which of a source's rows belong to one shard."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.arrow import taken
from streamscale.errors import SourceError
from streamscale.feed.shuffle import RandomStream
from streamscale.io.filter import Where
from streamscale.io.source import Piece, recut
from streamscale.io.writer.projection import Projection
from streamscale.runtime.tuning import TUNING


class Shard(NamedTuple):
    """With `is_even`, all shards are of one length, and the few rows left over are in none."""

    number: int
    among: int
    is_even: bool

    def share_of(self, rows: int) -> range:
        rows -= rows % self.among if self.is_even else 0
        return range(rows * self.number // self.among, rows * (self.number + 1) // self.among)


@dataclass(frozen=True)
class PieceRows:
    """The rows of a piece that pass the filter, or just those whose ranks are `within` some ranges.

    A row's rank is its place among those rows. With `chance`, the ranks are a random order of them.
    """

    piece: Piece
    within: Sequence[range] | None = None
    passing: int = 0  # How many were found to pass, when the shares were settled.
    chance: RandomStream | None = None

    @property
    def rows(self) -> int | None:
        """At most."""
        return self.piece.rows if self.within is None else sum(map(len, self.within))

    def pick(self, table: pa.Table, start: int) -> pa.Table:
        """Its own rows of a table that begins at row `start` of those that pass."""
        if self.within is None or self.rows == self.passing:
            return table
        if self.chance is None:
            (own,) = self.within
            return table[max(own.start - start, 0) : own.stop - start]
        ranks = _random_ranks(self.chance, self.passing, range(start, start + len(table)))
        is_own = np.any([(own.start <= ranks) & (ranks < own.stop) for own in self.within], axis=0)
        return taken(table, np.flatnonzero(is_own))

    def ends_by(self, row: int) -> bool:
        """Whether the piece has more rows than these, but none that it needs."""
        if self.within is None or self.chance is not None:
            return False
        return self.within[-1].stop <= min(row, self.passing - 1)


@dataclass(frozen=True)
class Reader:
    """Reads what a projection needs, `rows` at a time, and applies its filter."""

    projection: Projection
    rows: int

    def tables(self, excerpt: PieceRows) -> Iterator[pa.Table]:
        seen = 0
        tables = excerpt.piece.tables(self.projection.reads, self.rows)
        for table in map(self.projection.kept, tables):
            start, seen = seen, seen + len(table)
            yield excerpt.pick(table, start)
            if excerpt.ends_by(seen):
                return
        if excerpt.within is not None and seen != excerpt.passing:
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
    pieces: Sequence[Piece], counts: Sequence[int], shard: Shard, chance: RandomStream | None
) -> list[PieceRows]:
    """The pieces, or with `chance` random parts of them, are laid end to end and cut by rows."""
    parts = [(place, range(count)) for place, count in enumerate(counts) if count]
    if chance is not None:
        parts = list(_split(parts, shard.among))
        hands = (chance / 0).hands(len(parts), shard.among)
        parts = [parts[number] for number in chain.from_iterable(hands)]
    own, start, found = shard.share_of(sum(counts)), 0, defaultdict(list)
    for place, ranks in parts:
        if within := ranks[max(own.start - start, 0) : max(own.stop - start, 0)]:
            found[place].append(within)
        start += len(ranks)
    return [
        PieceRows(pieces[place], found[place], counts[place], chance and chance / 1 / place)
        for place in sorted(found)
    ]


def _split(parts: Sequence[tuple[int, range]], shards: int) -> Iterator[tuple[int, range]]:
    """Splits pieces until each shard can have rows of all, or of `mixed_pieces` of them.

    A shard of a few whole pieces of a sorted source would see only a few of its labels.
    """
    rows = sum(len(ranks) for _, ranks in parts)
    for place, ranks in parts:
        weight = max(len(ranks), rows // len(parts))
        ways = min(-(-weight * shards * TUNING.mixed_pieces // rows), shards)
        for start, stop in pairwise(len(ranks) * way // ways for way in range(ways + 1)):
            yield place, ranks[start:stop]


def _random_ranks(chance: RandomStream, count: int, rows: range) -> Array:
    """Some `rows` of a permutation of `count`, which is made a block at a time to bound memory.

    Block `n` has the ranks that leave `n` when divided by the number of blocks. Any range of ranks
    is therefore spread evenly over the blocks.
    """
    blocks = -(-count // TUNING.shared_rows)
    starts = offsets_of((count - np.arange(blocks) + blocks - 1) // blocks)
    ranks = [np.empty(0, np.int64)]
    for block in np.flatnonzero((starts[:-1] < rows.stop) & (rows.start < starts[1:])).tolist():
        start, stop = starts[block : block + 2]
        order = (chance / block).order(int(stop - start))
        ranks.append(order[max(rows.start - start, 0) : rows.stop - start] * blocks + block)
    return np.concatenate(ranks)


def share_of_stream(
    tables: Iterator[pa.Table], rows: int, shard: Shard, chance: RandomStream | None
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
    if not piece.spans:
        return False
    keys = [{name: span.file.keys.get(name) for name in columns} for span in piece.spans]
    if any(None in own.values() for own in keys):
        return False
    return all(left is True for left in where.remainders(pl.DataFrame(keys)))
