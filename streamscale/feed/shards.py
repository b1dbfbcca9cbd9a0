"""This module picks the rows of a source that belong to one shard, and reads them.

`Reader` reads for every call of `batches`, with or without a shard.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.arrow import taken
from streamscale.base.columns import element_type
from streamscale.errors import SourceError, UsageError
from streamscale.feed.shuffle import RandomStream
from streamscale.io.duckdb import keeps_order
from streamscale.io.filter import Where
from streamscale.io.projection import Projection
from streamscale.io.source import Piece, is_duckdb, is_spark, recut
from streamscale.runtime.tuning import TUNING

# The values of `maintain_order` that fix a join's order. With "left", the matches of a row may not.
_ORDERED_JOINS = "left_right", "right_left"


class Shard(NamedTuple):
    """One share of the rows. With `is_even`, all have one length, and a few rows may be in none."""

    number: int
    among: int
    is_even: bool

    def share_of(self, rows: int) -> range:
        rows -= rows % self.among if self.is_even else 0
        return range(rows * self.number // self.among, rows * (self.number + 1) // self.among)


@dataclass(frozen=True)
class PieceRows:
    """The rows of a piece that pass the filter, or just those whose ranks are `within` some ranges.

    A row's rank is its place among those rows. With `random`, the ranks are a random order of them.
    """

    piece: Piece
    within: Sequence[range] | None = None
    passing: int = 0  # How many were found to pass, when the shares were settled.
    random: RandomStream | None = None

    @property
    def rows(self) -> int | None:
        """The most rows that it can give, if that is known."""
        return self.piece.rows if self.within is None else sum(map(len, self.within))

    def pick(self, table: pa.Table, start: int) -> pa.Table:
        """Return its own rows of a table that begins at row `start` of those that pass."""
        if self.within is None or self.rows == self.passing:
            return table
        if self.random is None:
            (own,) = self.within
            return table[max(own.start - start, 0) : own.stop - start]
        ranks = _random_ranks(self.random, self.passing, range(start, start + len(table)))
        is_own = np.any([(own.start <= ranks) & (ranks < own.stop) for own in self.within], axis=0)
        return taken(table, np.flatnonzero(is_own))

    def ends_by(self, row: int) -> bool:
        """Return whether the piece goes on after `row`, but with no row that is wanted."""
        if self.within is None or self.random is not None:
            return False
        return self.within[-1].stop <= min(row, self.passing - 1)


@dataclass(frozen=True)
class Reader:
    """A reader reads what a projection needs, `rows` at a time, and applies its filter."""

    projection: Projection
    rows: int

    def tables(self, own: PieceRows) -> Iterator[pa.Table]:
        seen = 0
        tables = own.piece.tables(self.projection.reads, self.rows)
        for table in map(self.projection.kept, tables):
            start, seen = seen, seen + len(table)
            yield own.pick(table, start)
            if own.ends_by(seen):
                return
        if own.within is not None and seen != own.passing:
            raise SourceError(
                f"Part of the source gave {seen:,} rows, after {own.passing:,} a moment ago. "
                "Shards need a source and a filter that give the same rows each time."
            )

    def count(self, piece: Piece) -> Iterator[int]:
        """Yield how many rows pass, as a job. It reads the filter's columns alone, if any."""
        where, columns = self.projection.where, self.projection.filtered_by
        if piece.rows is not None and (where is None or _passes_whole(piece, where, columns)):
            yield piece.rows
            return
        frames = piece.frames(columns or self.projection.reads[:1], self.rows)
        yield sum(len(x) if where is None else int(where.mask(x).sum()) for x in frames)


def share_of_pieces(
    pieces: Sequence[Piece], counts: Sequence[int], shard: Shard, random: RandomStream | None
) -> list[PieceRows]:
    """Return a shard's rows of the pieces, of which `counts` rows pass the filter.

    The pieces, or with `random` samples of them, are laid end to end and cut into equal shares.
    """
    samples = [(place, range(count)) for place, count in enumerate(counts) if count]
    if random is not None:
        samples = list(_split(samples, shard.among))
        groups = random.child(0).stratified(len(samples), shard.among)
        samples = [samples[number] for number in chain.from_iterable(groups)]
    own, start, found = shard.share_of(sum(counts)), 0, defaultdict(list)
    for place, ranks in samples:
        if within := ranks[max(own.start - start, 0) : max(own.stop - start, 0)]:
            found[place].append(within)
        start += len(ranks)
    return [
        PieceRows(pieces[place], found[place], counts[place], random and random.child(1, place))
        for place in sorted(found)
    ]


def _split(samples: Sequence[tuple[int, range]], shards: int) -> Iterator[tuple[int, range]]:
    """Split pieces until each shard can have rows of all, or of `mixed_pieces` of them.

    A shard of a few whole pieces of a sorted source would see only a few of its labels.
    """
    rows = sum(len(ranks) for _, ranks in samples)
    for place, ranks in samples:
        weight = max(len(ranks), rows // len(samples))
        ways = min(-(-weight * shards * TUNING.mixed_pieces // rows), shards)
        for start, stop in pairwise(len(ranks) * way // ways for way in range(ways + 1)):
            yield place, ranks[start:stop]


def _random_ranks(random: RandomStream, count: int, rows: range) -> Array:
    """Return some `rows` of a permutation of `count`, made a block at a time to bound memory.

    Block `n` has the ranks that leave `n` when divided by the number of blocks. Any range of ranks
    is therefore spread evenly over the blocks.
    """
    blocks = -(-count // TUNING.shared_rows)
    starts = offsets_of((count - np.arange(blocks) + blocks - 1) // blocks)
    ranks = [np.empty(0, np.int64)]
    for block in np.flatnonzero((starts[:-1] < rows.stop) & (rows.start < starts[1:])).tolist():
        start, stop = starts[block : block + 2]
        order = random.child(block).permutation(int(stop - start))
        ranks.append(order[max(rows.start - start, 0) : rows.stop - start] * blocks + block)
    return np.concatenate(ranks)


def share_of_stream(
    tables: Iterator[pa.Table], rows: int, shard: Shard, random: RandomStream | None
) -> Iterator[pa.Table]:
    """Yield a shard's rows of each table, for a source that can only be read from its start."""
    for number, table in enumerate(recut(tables, -(-rows // shard.among) * shard.among)):
        own = shard.share_of(len(table))
        if random is None:
            yield table[own.start : own.stop]
        else:
            yield taken(table, random.child(number).permutation(len(table))[own.start : own.stop])


def _passes_whole(piece: Piece, where: Where, columns: list[str]) -> bool:
    """Return whether the files' partition keys show that every row passes."""
    if not piece.spans:
        return False
    keys = [{name: span.file.keys.get(name) for name in columns} for span in piece.spans]
    if any(None in own.values() for own in keys):
        return False
    return all(left is True for left in where.remainders(pl.DataFrame(keys)))


def in_fixed_order(source: Any, *, is_shuffled: bool) -> Any:
    """Return the source, with each `LazyFrame` made to give its rows in one order every time.

    Shards count rows from the start, so they would lose or repeat rows whose order varied.
    """
    fixed = partial(in_fixed_order, is_shuffled=is_shuffled)
    if isinstance(source, list | tuple) and any(isinstance(x, pl.LazyFrame) for x in source):
        return list(map(fixed, source))
    if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
        return map(fixed, source)
    if is_spark(source) or (is_duckdb(source) and not keeps_order(source)):
        raise UsageError(
            "The query may give its rows in another order each time, so shards would lose or "
            "repeat some. Write it to Parquet, and pass the path."
        )
    if not isinstance(source, pl.LazyFrame):
        return source
    try:
        plan, schema = source._ldf.visit(), source.collect_schema()
    except pl.exceptions.PolarsError:
        return source  # Reading it raises the same error, with an explanation.
    if not _is_unordered(plan, root := plan.get_node()):
        return source
    keys = _sort_keys(plan, root)
    kept = [key for key in keys or () if key is not None and key in schema]
    if keys is None or (kept != keys and not is_shuffled):
        raise UsageError(
            "The LazyFrame may give its rows in another order each time, so shards would lose or "
            "repeat some. Pass maintain_order='left_right' to each join, and maintain_order=True "
            "to each group_by, unique and sort. Or write it to Parquet, and pass the path."
        )
    # Polars holds all its rows anyway. Floats come last, since a sum's last bits can vary.
    names = [name for name, dtype in schema.items() if dtype != pl.Object]
    names.sort(key=lambda name: element_type(schema[name]).is_float())
    if not kept:
        return source.sort(pl.selectors.by_name(names))
    # The runs of ties are numbered in a column, or Polars would drop the first sort as needless.
    runs = max(schema, key=len) + "_"
    numbered = source.with_columns(pl.struct(pl.selectors.by_name(kept)).rle_id().alias(runs))
    return numbered.sort(pl.selectors.by_name(runs, *names)).drop(pl.selectors.by_name(runs))


def _visit(plan: Any, place: int) -> tuple[str, Any, list[int]]:
    """Return the kind of a node in Polars' optimised plan, the node, and its inputs."""
    plan.set_node(place)
    try:
        node = plan.view_current_node()
    except NotImplementedError:  # Such as a Python function, which is taken to keep the order.
        node = None
    return type(node).__name__, node, plan.get_inputs()


def _is_unordered(plan: Any, place: int) -> bool:
    """Return whether the order of a node's rows can differ from run to run."""
    kind, node, inputs = _visit(plan, place)
    if kind == "Join":
        how, order = node.options[0], node.options[5]
        if how in ("Semi", "Anti") and order.startswith("left"):
            return _is_unordered(plan, inputs[0])
        if how[0] != "AsOf" and order not in _ORDERED_JOINS:
            return True
    return not _keeps_order(kind, node) or any(_is_unordered(plan, one) for one in inputs)


def _keeps_order(kind: str, node: Any) -> bool:
    match kind:
        case "Sort":
            return bool(node.sort_options[0])
        case "Distinct":
            return bool(node.options[2])
    return bool(getattr(node, "maintain_order", True))


def _sort_keys(plan: Any, place: int) -> list[str | None] | None:
    """Return the keys of the last sort, with None for an expression. A grouping has no keys.

    The result is None if a further sort is no cure. It would hold in memory a join that streams,
    and could not mend a `head` that had kept other rows.
    """
    kind, node, inputs = _visit(plan, place)
    if kind == "Sort":
        keys = [plan.view_expression(key.node) for key in node.by_column]
        names = [key.name if type(key).__name__ == "Column" else None for key in keys]
        return None if node.slice else names
    if kind == "GroupBy" and not _keeps_order(kind, node):
        return None if node.options.slice else []
    if kind == "Distinct" and not _keeps_order(kind, node):
        return None if node.options[3] else []
    return _sort_keys(plan, inputs[0]) if len(inputs) == 1 and kind != "Slice" else None
