"""From a source to the items of `batches`: shard, read, shuffle and cut."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

import pyarrow as pa

from streamscale.base.options import flag, whole
from streamscale.errors import UsageError, shown
from streamscale.feed.formats import Format
from streamscale.feed.matrix import Rows
from streamscale.feed.shards import PieceRows, Reader, Shard, share_of_pieces, share_of_stream
from streamscale.feed.shuffle import Job, RandomStream, Shuffle, Window
from streamscale.feed.workers import Prefetcher
from streamscale.io.source import Source
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit
from streamscale.runtime.executor import Threads
from streamscale.runtime.memory import allowed
from streamscale.runtime.tuning import TUNING

_SHARES, _WINDOWS, _ROWS = range(3)  # What each branch of the chance decides.
_CHUNKS_A_THREAD = 4  # Those that it works on, and those that wait for the consumer.


@dataclass(frozen=True)
class Schedule:
    """Which rows come, in what order, and how many at a time. Without `chance`, in their own."""

    batch_size: int
    chance: RandomStream | None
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
        """Checks the options as the user gave them."""
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        if shuffle and shard is not None and seed is None:
            raise UsageError(
                "Shuffling with shard needs a seed, the same for every shard. Otherwise they would "
                "not agree on who takes which rows."
            )
        seed = secrets.randbits(64) if seed is None else whole("seed", seed, 0, 2**64 - 1)
        chance = RandomStream(seed) / whole("epoch", epoch, 0)
        return cls(
            whole("batch_size", batch_size, 1),
            chance if shuffle else None,
            _shard(shard, drop_last),
            drop_last,
            None if buffer_rows is None else whole("buffer_rows", buffer_rows, 1, 2**40),
        )


def index_and_count(given: object) -> tuple[int, int]:
    """Checks the option `shard`."""
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise UsageError(f"shard takes (index, count), such as (0, 4), not {shown(given)}.")
    count = whole("The count of shards", given[1], 1)
    return whole("The shard's index", given[0], 0, count - 1), count


def _shard(given: object, is_even: bool) -> Shard | None:
    index, count = (0, 1) if given is None else index_and_count(given)
    return Shard(index, count, is_even) if count > 1 else None


@dataclass(frozen=True)
class Feeder:
    source: Source
    form: Format
    schedule: Schedule
    threads: int | None
    memory: int | None = None

    def __iter__(self) -> Iterator[Any]:
        """A budget lessens the threads, and what a shuffle holds. No row changes its place."""
        allowance, a_thread = MemoryLimit.of(self.memory, allowed), self._thread_bytes
        row = 16 * self._held_cells  # Twice its size, since freed rows are not all reused.
        batch_rows = min(self.schedule.batch_size, self.source.rows or self._reader.rows)
        besides = a_thread + row * batch_rows  # One more job is open than there are threads.
        allowance.check(MemoryEstimate(a_thread + besides))
        # Text may be wider than it looks. That is no reason to refuse, but one to hold less.
        unseen = self.source.unmeasured_bytes(self.form.projection.reads)
        swell = _CHUNKS_A_THREAD * unseen * self._chunk_rows
        room, a_thread = max(allowance.room - besides - swell, 0), a_thread + swell
        held_rows = self.schedule.buffer_rows or _default_buffer(self._held_cells)
        buffer = 0 if self.schedule.chance is None else min(row * held_rows, room // 2)
        wanted = self.threads or min(Threads().threads, TUNING.feeding_threads)
        threads = max(min(wanted, (room - buffer) // a_thread), 1)
        return self._items(threads, min(held_rows, max(room - threads * a_thread, 0) // row))

    @property
    def _chunk_rows(self) -> int:
        return min(self._reader.rows, self.source.rows or self._reader.rows)

    @property
    def _thread_bytes(self) -> int:
        rows = self._chunk_rows
        reading = self.source.reading_bytes(self.form.projection.reads, rows)
        return reading + _CHUNKS_A_THREAD * 8 * self._held_cells * rows + 1

    def _items(self, threads: int, held_rows: int) -> Iterator[Any]:
        size, ahead = self.schedule.batch_size, Prefetcher(threads)
        shuffle = Shuffle(ahead, 8 * self._held_cells * held_rows, self._reader.rows // 2)
        with closing(shuffle), closing(ahead):
            for rows in _in_whole_batches(self._rows(ahead, shuffle), size):
                if len(rows) >= size or not self.schedule.drop_last:
                    yield from self.form.items(rows, size)

    @cached_property
    def _held_cells(self) -> int:
        return max(self.source.row_cells(self.form.projection.reads), self.form.cells)

    @cached_property
    def _cells(self) -> int:
        """Of a row. A narrow source counts whole, so that its order is one for every format."""
        stored = self.source.stored_cells(self.source.schema)
        return max(self._held_cells, min(stored, TUNING.narrow_cells))

    @cached_property
    def _buffer_rows(self) -> int:
        return self.schedule.buffer_rows or _default_buffer(self._cells)

    @cached_property
    def _reader(self) -> Reader:
        rows = min(TUNING.dealt_cells // self._cells, TUNING.dealt_rows)
        return Reader(self.form.projection, max(rows, TUNING.fewest_rows))

    @cached_property
    def _piece_rows(self) -> int:
        shard, rows = self.schedule.shard, self.source.rows
        if shard is None or rows is None or self.schedule.chance is not None:
            return self._reader.rows
        short = rows // (shard.among * TUNING.pieces_a_shard)
        return min(self._reader.rows, max(short, TUNING.fewest_rows))

    @cached_property
    def _stream_rows(self) -> int:
        """Its pieces are neighbours, so more of them would mix no better. They fill a buffer."""
        if self.schedule.chance is None or not self.source.one_shot:
            return self._reader.rows
        pieces = -(-self._buffer_rows // self._reader.rows)
        return max(self._buffer_rows // pieces, TUNING.fewest_rows)

    def _rows(self, ahead: Prefetcher, shuffle: Shuffle) -> Iterator[Rows]:
        is_sequence = self.source.is_sequential
        if (chance := self.schedule.chance) is None:
            return ahead.run(self._in_sequence() if is_sequence else self._in_order(ahead))
        windows = self._of_sequence() if is_sequence else self._from_all_over(ahead, chance)
        return shuffle(windows, self._own(chance / _ROWS))

    def _in_order(self, ahead: Prefetcher) -> Iterator[Job]:
        return map(self._job, self._excerpts(ahead))

    def _from_all_over(self, ahead: Prefetcher, chance: RandomStream) -> Iterator[Window]:
        excerpts = list(self._excerpts(ahead))
        sizes = [excerpt.rows for excerpt in excerpts]
        guess = _default_buffer(self._cells)  # For a dask partition, whose length is not known.
        count = count_of_windows([guess if size is None else size for size in sizes], self._cells)
        for places in self._own(chance / _WINDOWS).hands(len(sizes), count):
            jobs = [self._job(excerpts[place]) for place in places]
            yield Window(jobs, sum(sizes[place] or 0 for place in places) or None)

    def _excerpts(self, ahead: Prefetcher) -> Iterable[PieceRows]:
        pieces = self.source.pieces(self.form.projection.reads, self._piece_rows)
        if (shard := self.schedule.shard) is None:
            return map(PieceRows, pieces)
        listed = list(pieces)
        counts = list(ahead.run(map(self._reader.count, listed)))
        return share_of_pieces(listed, counts, shard, self._shared_chance)

    def _in_sequence(self) -> Iterator[Job]:
        """A stream is read on the consumer's thread, to which it may be bound."""
        rows = self._stream_rows
        excerpts = map(PieceRows, self.source.pieces(self.form.projection.reads, rows))
        if (shard := self.schedule.shard) is None:
            return map(self._job, excerpts)
        tables = chain.from_iterable(map(self._reader.tables, excerpts))
        own = share_of_stream(tables, rows, shard, self._shared_chance)
        return (map(self._packed, [table]) for table in own)

    def _of_sequence(self) -> Iterator[Window]:
        """One window for it all. A stream that may never end is mixed a buffer at a time."""
        jobs = self._in_sequence()
        if not self.source.one_shot:
            yield Window(jobs, None)
            return
        among = 1 if self.schedule.shard is None else self.schedule.shard.among
        more = max(self._buffer_rows * among // self._stream_rows - 1, 0)
        for first in jobs:
            yield Window(chain([first], islice(jobs, more)), self._buffer_rows)

    def _job(self, excerpt: PieceRows) -> Job:
        return map(self._packed, self._reader.tables(excerpt))

    def _packed(self, table: pa.Table) -> Rows:
        return self.form.pack(self.form.projection.transformed(table))

    @property
    def _shared_chance(self) -> RandomStream | None:
        return None if self.schedule.chance is None else self.schedule.chance / _SHARES

    def _own(self, chance: RandomStream) -> RandomStream:
        return chance / (0 if self.schedule.shard is None else self.schedule.shard.number)


def count_of_windows(sizes: list[int], cells: int) -> int:
    """One, unless each window would be vast and still have room for many of the longest piece.

    The values are not consulted, since pieces can differ in ways that no statistic or sample shows.
    """
    by_size = -(-sum(sizes) * cells // TUNING.window_cells)
    by_pieces = sum(sizes) // (TUNING.mixed_pieces * max([1, *sizes]))
    return max(min(by_size, by_pieces), 1)


def _default_buffer(cells: int) -> int:
    return max(TUNING.shuffled_cells // cells, TUNING.fewest_rows)


def _in_whole_batches(chunks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Runs of whole batches, and then what is left. Only a batch that spans chunks is copied."""
    begun: list[Rows] = []
    held = 0
    for chunk in filter(len, chunks):
        start = min(-held % size, len(chunk))
        stop = len(chunk) - (len(chunk) - start) % size
        if start:
            begun.append(chunk[:start])
            held += start
        if held == size:
            yield Rows.joined(begun)
            begun, held = [], 0
        if start < stop:
            yield chunk[start:stop]
        if stop < len(chunk):
            begun, held = [chunk[stop:]], len(chunk) - stop
    if begun:
        yield Rows.joined(begun)
