"""Transformed rows for the caller. This module makes `batches`; `frames` serves the other calls.

A row takes these steps on its way to a batch:

1. `shards` picks this shard's rows of the source's pieces, and reads and filters them.
2. The `Projection` of a `formats.Format` transforms them, and the format packs them as `Rows`.
3. `shuffle` mixes them, if it was asked to.
4. `Feeder` regroups them into multiples of the batch size, which `Format.items` unpacks and cuts.

Steps 1 to 3 are *jobs*: lazy iterators, which the threads of a `workers.Prefetcher` advance. They
are unrelated to the `Job` of `runtime.executor`. Step 4 runs on the caller's thread.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from math import prod
from time import monotonic
from typing import Any, Self

import pyarrow as pa

from streamscale.base.options import flag, whole
from streamscale.base.shapes import shape_of
from streamscale.errors import UsageError, shown
from streamscale.feed.formats import Format
from streamscale.feed.matrix import Rows
from streamscale.feed.shards import PieceRows, Reader, Shard, share_of_pieces, share_of_stream
from streamscale.feed.shuffle import RandomStream, Shuffle, Window
from streamscale.feed.workers import Prefetcher
from streamscale.io.source import Source
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit
from streamscale.runtime.executor import Threads
from streamscale.runtime.memory import allowed
from streamscale.runtime.progress import log
from streamscale.runtime.tuning import TUNING

_SHARES, _WINDOWS, _ROWS = range(3)  # Each decision has its own child of the random stream.
_TABLES_A_THREAD = 4  # Those that it works on, and those that wait for the consumer.


@dataclass(frozen=True)
class Schedule:
    """Which rows come, in what order, and how many at a time. `random` is None with no shuffle."""

    batch_size: int
    random: RandomStream | None
    shard: Shard | None
    drop_last: bool
    buffer_rows: int | None

    @classmethod
    def of(
        cls,
        batch_size: int,
        shuffle: bool,
        seed: int | None,
        epoch: int,
        shard: tuple[int, int] | None,
        drop_last: bool,
        buffer_rows: int | None,
    ) -> Self:
        """Check the options as the user gave them."""
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        if shuffle and shard is not None and seed is None:
            raise UsageError(
                "Shuffling with shard needs a seed, the same for every shard. Otherwise they would "
                "not agree on who takes which rows."
            )
        seed = secrets.randbits(64) if seed is None else whole("seed", seed, 0, 2**64 - 1)
        random = RandomStream(seed).child(whole("epoch", epoch, 0))
        index, count = (0, 1) if shard is None else index_and_count(shard)
        return cls(
            whole("batch_size", batch_size, 1),
            random if shuffle else None,
            Shard(index, count, drop_last) if count > 1 else None,
            drop_last,
            None if buffer_rows is None else whole("buffer_rows", buffer_rows, 1, 2**40),
        )


def index_and_count(given: object) -> tuple[int, int]:
    """Check the option `shard`."""
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise UsageError(f"shard takes (index, count), such as (0, 4), not {shown(given)}.")
    count = whole("The count of shards", given[1], 1)
    return whole("The shard's index", given[0], 0, count - 1), count


class Feeder:
    """One epoch of a source's batches."""

    def __init__(self, source: Source, form: Format, schedule: Schedule) -> None:
        self._source, self._form, self._schedule = source, form, schedule
        self._reads, self._shard = form.projection.reads, schedule.shard
        self._held_cells = max(source.row_cells(self._reads), form.cells)
        # `_cells` sets how many rows are read at once, and so the order of a shuffle. A narrow row
        # counts with all its columns, read or not, so that all formats get one order.
        stored = min(source.stored_cells(source.schema), TUNING.narrow_cells)
        self._cells = max(self._held_cells, stored)
        rows = min(TUNING.dealt_cells // self._cells, TUNING.dealt_rows)
        # Many columns need some rows to repay the cost of each. A large array needs no others.
        elements = sum(prod(shape_of(source.schema[name])) - 1 for name in self._reads)
        self._fewest_rows = min(TUNING.fewest_rows, TUNING.dealt_cells // max(elements, 1)) or 1
        self._reader = Reader(form.projection, max(rows, self._fewest_rows))
        self._shared_random = schedule.random and schedule.random.child(_SHARES)

    def items(self, threads: int | None, memory: int | None) -> Iterator[Any]:
        """Return the batches. A budget that is too small is refused here, before the first."""
        wanted = threads or min(Threads().threads, TUNING.feeding_threads)
        return self._items(*self._threads_and_buffer(wanted, MemoryLimit.of(memory, allowed)))

    def _threads_and_buffer(self, threads: int, limit: MemoryLimit) -> tuple[int, int]:
        """Return how many threads, and how many rows of a shuffle's buffer, fit the limit.

        Neither number changes the order of the rows.
        """
        source = self._source
        rows = min(self._reader.rows, source.rows or self._reader.rows)
        row_bytes = 16 * self._held_cells  # Twice its size, since freed rows are not all reused.
        thread_bytes = source.reading_bytes(self._reads, rows) + 1
        thread_bytes += _TABLES_A_THREAD * 8 * self._held_cells * rows
        batch_bytes = row_bytes * min(self._schedule.batch_size, source.rows or self._reader.rows)
        # One more job is open than there are threads, so even one thread needs room for two.
        limit.check(MemoryEstimate(2 * thread_bytes + batch_bytes))
        # Text may be wider than it looks. That is no reason to refuse, but one to hold less.
        thread_bytes += _TABLES_A_THREAD * source.unmeasured_bytes(self._reads) * rows
        room = max(limit.room - thread_bytes - batch_bytes, 0)

        buffer_rows = self._schedule.buffer_rows or self._default_buffer(self._held_cells)
        reserved = min(row_bytes * buffer_rows, room // 2) if self._schedule.random else 0
        threads = max(min(threads, (room - reserved) // thread_bytes), 1)
        return threads, min(buffer_rows, max(room - threads * thread_bytes, 0) // row_bytes)

    def _default_buffer(self, cells: int) -> int:
        return max(TUNING.shuffled_cells // cells, self._fewest_rows)

    def _items(self, threads: int, buffer_rows: int) -> Iterator[Any]:
        size, prefetcher = self._schedule.batch_size, Prefetcher(threads)
        pile_rows = max(self._reader.rows // 2, 1)
        shuffle = Shuffle(prefetcher, 8 * self._held_cells * buffer_rows, pile_rows)
        started, fed = monotonic(), 0
        with closing(shuffle), closing(prefetcher):
            for rows in _in_whole_batches(self._rows(prefetcher, shuffle), size):
                if len(rows) >= size or not self._schedule.drop_last:
                    fed += len(rows)
                    yield from self._form.items(rows, size)
        log("Fed batches", started, files=len(self._source.files) or None, rows=fed)

    def _rows(self, prefetcher: Prefetcher, shuffle: Shuffle) -> Iterator[Rows]:
        """Return the epoch's packed rows in their final order, in runs of any length."""
        is_sequential = self._source.is_sequential
        if (random := self._schedule.random) is None:
            if is_sequential:
                jobs = self._jobs_of_stream(self._reader.rows)
            else:
                jobs = map(self._job, self._own_pieces(prefetcher))
            return prefetcher.run(map(self._form.pack, job) for job in jobs)
        index = self._shard.number if self._shard else 0
        if is_sequential:
            windows = self._windows_of_stream()
        else:
            windows = self._windows_of_pieces(prefetcher, random.child(_WINDOWS, index))
        return shuffle(windows, self._form.pack, random.child(_ROWS, index))

    def _job(self, piece: PieceRows) -> Iterator[pa.Table]:
        """Return a job that reads, filters and transforms a piece as it is advanced."""
        return map(self._form.projection.transformed, self._reader.tables(piece))

    def _own_pieces(self, prefetcher: Prefetcher) -> Iterable[PieceRows]:
        rows, shard = self._reader.rows, self._shard
        if shard is None:
            return map(PieceRows, self._source.pieces(self._reads, rows))
        if self._source.rows is not None and self._schedule.random is None:
            short = self._source.rows // (shard.among * TUNING.pieces_a_shard)
            rows = min(rows, max(short, self._fewest_rows))
        pieces = list(self._source.pieces(self._reads, rows))
        counts = list(prefetcher.run(map(self._reader.count, pieces)))
        return share_of_pieces(pieces, counts, shard, self._shared_random)

    def _windows_of_pieces(self, prefetcher: Prefetcher, random: RandomStream) -> Iterator[Window]:
        """Yield windows that each take their pieces from all over the source."""
        pieces = list(self._own_pieces(prefetcher))
        sizes = [piece.rows for piece in pieces]
        guess = self._default_buffer(self._cells)  # For a dask partition of unknown length.
        count = count_of_windows([guess if size is None else size for size in sizes], self._cells)
        for places in random.stratified(len(sizes), count):
            jobs = [self._job(pieces[place]) for place in places]
            yield Window(jobs, sum(sizes[place] or 0 for place in places) or None)

    def _jobs_of_stream(self, rows: int) -> Iterator[Iterator[pa.Table]]:
        """Return a job for each `rows` of a stream, which is read on the consumer's own thread.

        A stream may be bound to that thread, as a database cursor is.
        """
        pieces = map(PieceRows, self._source.pieces(self._reads, rows))
        if self._shard is None:
            return map(self._job, pieces)
        tables = chain.from_iterable(map(self._reader.tables, pieces))
        own = share_of_stream(tables, rows, self._shard, self._shared_random)
        return (map(self._form.projection.transformed, [table]) for table in own)

    def _windows_of_stream(self) -> Iterator[Window]:
        """Yield one window or, for a stream that may never end, one for each buffer of rows."""
        if not self._source.one_shot:
            yield Window(self._jobs_of_stream(self._reader.rows), None)
            return
        buffer_rows = self._schedule.buffer_rows or self._default_buffer(self._cells)
        # The pieces are neighbours, so shorter ones would mix no better. They just fill a buffer.
        rows = max(buffer_rows // -(-buffer_rows // self._reader.rows), self._fewest_rows)
        shards = self._shard.among if self._shard else 1
        jobs, more = self._jobs_of_stream(rows), max(buffer_rows * shards // rows - 1, 0)
        for first in jobs:
            yield Window(chain([first], islice(jobs, more)), buffer_rows)


def count_of_windows(sizes: list[int], cells: int) -> int:
    """Return the number of windows in which pieces of these lengths are shuffled.

    It is 1 unless the pieces exceed `TUNING.window_cells`. Even then, each window must have as many
    rows as `TUNING.mixed_pieces` of the longest piece.

    The values are not consulted, since pieces can differ in ways that no statistic or sample shows.
    """
    by_size = -(-sum(sizes) * cells // TUNING.window_cells)
    by_pieces = sum(sizes) // (TUNING.mixed_pieces * max([1, *sizes]))
    return max(min(by_size, by_pieces), 1)


def _in_whole_batches(packed: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Yield multiples of `size` rows, and then the rest.

    A batch that takes rows from several items of `packed` is copied. The other batches are views.
    """
    begun: list[Rows] = []
    held = 0
    for rows in filter(len, packed):
        start = min(-held % size, len(rows))
        stop = len(rows) - (len(rows) - start) % size
        if start:
            begun.append(rows[:start])
            held += start
        if held == size:
            yield Rows.joined(begun)
            begun, held = [], 0
        if start < stop:
            yield rows[start:stop]
        if stop < len(rows):
            begun, held = [rows[stop:]], len(rows) - stop
    if begun:
        yield Rows.joined(begun)
