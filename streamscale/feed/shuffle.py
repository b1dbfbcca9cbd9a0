"""Shuffling in bounded memory, in an order that is the same on every machine.

NumPy keeps a bit generator's stream from one version to the next, but not what its methods make
of it. Ranks that disagreed would lose rows, so orders are made here from the raw bits.

Each row of a *window* is dealt at random onto a pile, and then each pile is shuffled. That mixes
the whole window, and any thread can take any step. A window is the whole source, unless that is
very large or has no end. Then one window's piles are used up while those of the next are dealt.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from threading import Lock, get_ident
from typing import IO, Any, NamedTuple, TypeAlias
from weakref import WeakSet, finalize

import numpy as np
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.arrow import without_views
from streamscale.base.loops import take_rows
from streamscale.errors import WriteError, first_line
from streamscale.feed.matrix import Rows
from streamscale.feed.workers import Prefetcher
from streamscale.runtime.tuning import TUNING

_SHARED_LENGTHS = range(1 << 15, 1 << 18)


@dataclass(frozen=True)
class RandomStream:
    """A place in a tree of independent streams, so that no draw depends on another's timing."""

    seed: int
    path: tuple[int, ...] = ()

    def __truediv__(self, branch: int) -> "RandomStream":
        return RandomStream(self.seed, (*self.path, branch))

    def bits(self, count: int) -> Array:
        start = np.random.SeedSequence(self.seed, spawn_key=self.path)
        return np.random.PCG64(start).random_raw(count)

    def order(self, count: int) -> Array:
        """A permutation, of which every one is equally likely.

        Sorting random keys is slow, so the long orders of a seed start from a few shared ones, and
        each adds its own random number to every place.
        """
        if count not in _SHARED_LENGTHS:
            return _sorted_order(self, count)
        step = 1 << (count.bit_length() - 4)
        length = -(-count // step) * step
        order = _shared_order(self.seed, length) - np.int32(int(self.bits(1)[0]) % length)
        order += (order >> 31) & length  # Wraps round without a branch or a division.
        return order[order < count].astype(np.int64)

    def hands(self, cards: int, count: int) -> Sequence[Sequence[int]]:
        """The numbers below `cards`, dealt so that a hand has one of every `count` neighbours."""
        rounds = -(-cards // count)
        keys = self.bits(rounds * count).reshape(rounds, count)
        dealt = keys.argsort(kind="stable") + count * np.arange(rounds)[:, None]
        return [hand[hand < cards].tolist() for hand in dealt.T]


def _sorted_order(chance: RandomStream, count: int) -> Array:
    """Each key ends in its own place, so that no two tie."""
    width = count.bit_length()
    keys = chance.bits(count)
    keys <<= np.uint64(width)
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    keys &= np.uint64((1 << width) - 1)
    return keys.view(np.int64)


@lru_cache(16)
def _shared_order(seed: int, length: int) -> Array:
    return _sorted_order(RandomStream(seed, (2**32 - 1, length)), length).astype(np.int32)


_TILE_BYTES = 1 << 20
_ALIGNMENT = 1 << 18  # Linux caches writes that start at such offsets in half the time.


class _Spilled(NamedTuple):
    """A chunk in a file. Each array holds the offset of each pile's part, and then the end."""

    file: IO[bytes]
    numbers: Array
    tables: Array


_Held: TypeAlias = dict[int, Rows]  # The part of each pile.


class Piles:
    """The first `room` bytes are held in memory, and the rest go to temporary files.

    Any thread may add chunks. Once all are added, any thread may take a pile.
    """

    def __init__(self, count: int, room: int) -> None:
        self.sizes = np.zeros(count, np.int64)
        self._chunks: dict[tuple[int, int], tuple[Array, _Held | _Spilled]] = {}
        self._room = room
        self._codec: _Codec  # The first chunk shows what all are like.
        self._lock = Lock()
        self._files: dict[int, IO[bytes]] = {}  # Threads that shared one would wait for each other.
        self.close = finalize(self, _discard, self._files)

    def add(self, key: tuple[int, int], rows: Rows, order: Array, bounds: Array) -> None:
        """Pile `n` gets the rows `order[bounds[n] : bounds[n + 1]]`. Chunks are sorted by `key`."""
        with self._lock:
            if not self.sizes.any():
                self._codec = _Codec(rows.table.schema)
                self._empty = rows.numbers[:0].copy()
            self.sizes += (sizes := np.diff(bounds))
            self._room -= rows.numbers.nbytes + rows.table.nbytes
            is_held = self._room >= 0
        rows = Rows(rows.numbers, self._codec.plain(rows.table))
        chunk: _Held | _Spilled
        if is_held:
            spans = enumerate(pairwise(bounds.tolist()))
            chunk = {n: rows.take(order[start:stop]) for n, (start, stop) in spans if start < stop}
        else:
            chunk = self._spill(rows, order, bounds)
        self._chunks[key] = sizes, chunk

    def take(self, pile: int, rows: int) -> Iterator[Rows]:
        """Gives a pile about `rows` at a time, in an order that no thread's timing changes."""
        run: list[tuple[int, _Held | _Spilled]] = []
        total = 0
        for key in sorted(self._chunks):
            sizes, chunk = self._chunks[key]
            if size := int(sizes[pile]):
                run.append((size, chunk))
                total += size
            if total >= rows:
                yield self._joined(pile, run, total)
                run, total = [], 0
        if run:
            yield self._joined(pile, run, total)

    def _spill(self, rows: Rows, order: Array, bounds: Array) -> _Spilled:
        tables = self._codec.encode(rows.table, order, bounds)
        row_bytes = rows.numbers[0].nbytes
        # The numbers are gathered a tile at a time, which is written while it is in the cache.
        step = 1 << (_TILE_BYTES // max(row_bytes, 1)).bit_length()
        tiles = (order[start : start + step] for start in range(0, len(order), step))
        with _explaining_disk():
            if (file := self._files.get(get_ident())) is None:
                file = self._files[get_ident()] = TemporaryFile(prefix="streamscale-")  # noqa: SIM115
            if rows.numbers.nbytes >= 16 * _ALIGNMENT:
                file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            numbers = file.tell() + bounds * row_bytes
            file.writelines(take_rows(rows.numbers, tile).ravel().data for tile in tiles)
            file.writelines(tables)
            file.flush()
        return _Spilled(file, numbers, numbers[-1] + offsets_of(np.array([*map(len, tables)], int)))

    def _joined(self, pile: int, run: Sequence[tuple[int, _Held | _Spilled]], rows: int) -> Rows:
        numbers = np.empty((rows, self._empty.shape[1]), self._empty.dtype)
        batches, start = [], 0
        with _explaining_disk():
            for size, chunk in run:
                into, start = numbers[start : start + size], start + size
                if isinstance(chunk, dict):
                    part = chunk.pop(pile)
                    into[:] = part.numbers
                    batches += part.table.to_batches()
                    continue
                if into.size:
                    self._read(chunk.file, chunk.numbers[pile], into)
                if len(chunk.tables) > 1:
                    first, last = chunk.tables[pile : pile + 2].tolist()
                    self._read(chunk.file, first, encoded := pa.allocate_buffer(last - first))
                    batches.append(self._codec.decode(encoded))
        return Rows(numbers, self._codec.table(batches))

    def _read(self, file: Any, offset: int, into: Any) -> None:
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [into], offset)
        else:
            with self._lock:
                file.seek(offset)
                count = file.readinto(into)
        if count != memoryview(into).nbytes:
            raise OSError("a temporary file is cut short")


class _Codec:
    """Turns slices of tables of one schema into Arrow's IPC format, and back."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        # A slice of views would be written with all the text of its table.
        self._plain = pa.schema(map(without_views, schema), schema.metadata)
        # A bare batch is much quicker to write than a stream, but cannot hold a dictionary.
        self._is_bare = not any(map(_has_dictionary, schema.types))

    def plain(self, table: pa.Table) -> pa.Table:
        return table if self._plain == self._schema else table.cast(self._plain)

    def encode(self, table: pa.Table, order: Array, bounds: Array) -> list[pa.Buffer]:
        if not table.num_columns:
            return []
        (batch,) = table.take(order).combine_chunks().to_batches()
        parts = (batch.slice(start, stop - start) for start, stop in pairwise(bounds.tolist()))
        encode = pa.RecordBatch.serialize if self._is_bare else _as_stream
        return [encode(part) if len(part) else pa.py_buffer(b"") for part in parts]

    def decode(self, encoded: pa.Buffer) -> pa.RecordBatch:
        if self._is_bare:
            return pa.ipc.read_record_batch(encoded, self._plain)
        return pa.ipc.open_stream(encoded).read_next_batch()

    def table(self, batches: Sequence[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(batches, self._plain).combine_chunks()
        return table if self._plain == self._schema else table.cast(self._schema)


def _has_dictionary(dtype: pa.DataType) -> bool:
    dtype = getattr(dtype, "storage_type", dtype)
    inner = (dtype.field(number).type for number in range(dtype.num_fields))
    return pa.types.is_dictionary(dtype) or any(map(_has_dictionary, inner))


def _as_stream(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(pa.record_batch([*map(_trimmed, batch.columns)], schema=batch.schema))
    return sink.getvalue()


def _trimmed(column: pa.Array) -> pa.Array:
    """Drops the unused words of a large dictionary, which each pile would otherwise repeat."""
    is_free = pa.types.is_dictionary(column.type) and not column.type.ordered
    if not is_free or len(column.dictionary) <= max(len(column), 256):
        return column
    used = column.indices.dictionary_encode()
    words = column.dictionary.take(used.dictionary)
    return pa.DictionaryArray.from_arrays(used.indices.cast(column.type.index_type), words)


def _discard(files: dict[int, IO[bytes]]) -> None:
    for file in files.values():
        with suppress(OSError):  # If the disk is full, closing tries the failed write again.
            file.close()


@contextmanager
def _explaining_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"The shuffle cannot keep rows in {gettempdir()}: {first_line(error)}. Set TMPDIR to a "
            "folder with room, raise buffer_rows or memory, or take the epoch as several shards, "
            "one after another."
        ) from error


Job: TypeAlias = Iterator[Rows]


class Window(NamedTuple):
    jobs: Iterable[Job]
    rows: int | None  # At most.


@dataclass(frozen=True)
class Shuffle:
    """`pile_rows` is the length to aim for. `held_bytes` only decides what waits on disk."""

    ahead: Prefetcher
    held_bytes: int
    pile_rows: int
    _live: WeakSet[Piles] = field(default_factory=WeakSet)

    def close(self) -> None:
        """Only once no thread is at work."""
        for piles in self._live:
            piles.close()

    def __call__(self, windows: Iterable[Window], chance: RandomStream) -> Iterator[Rows]:
        return self.ahead.run(job for job, _ in self._mixings(windows, chance, self.held_bytes))

    def _mixings(
        self, windows: Iterable[Window], chance: RandomStream, room: int
    ) -> Iterator[tuple[Job, int]]:
        """Jobs that each give one shuffled pile, with its length."""
        earlier: Iterator[tuple[Job, int]] = iter(())
        for number, window in enumerate(windows):
            count = -(-window.rows // self.pile_rows) if window.rows else TUNING.piles
            piles, own, owed = Piles(min(count, TUNING.piles), room), chance / number, 0
            self._live.add(piles)
            deals = (_dealt(piles, job, n, own / 0 / n) for n, job in enumerate(window.jobs))
            for dealt in self.ahead.run(deals, in_order=False):
                owed += dealt
                while owed > 0 and (mixing := next(earlier, None)):
                    owed -= mixing[1]
                    yield mixing
            yield from earlier
            earlier = self._emptying(piles, own / 1)
        yield from earlier

    def _emptying(self, piles: Piles, chance: RandomStream) -> Iterator[tuple[Job, int]]:
        for pile, rows in enumerate(piles.sizes.tolist()):
            if rows > 3 * self.pile_rows:  # Too long to shuffle at once, so it is dealt again.
                window = Window([piles.take(pile, self.pile_rows)], rows)
                yield from self._mixings([window], chance / pile, self.held_bytes // 4)
            elif rows:
                yield _mixed(piles.take(pile, rows), chance / pile), rows


def _dealt(piles: Piles, job: Job, number: int, chance: RandomStream) -> Iterator[int]:
    """A job that deals the rows of another, and tells how many."""
    count = len(piles.sizes)
    for turn, rows in enumerate(filter(len, job)):
        dealt = len(rows)
        # The rows that do not divide evenly go to piles that are drawn anew for each chunk.
        sizes = dealt // count + ((chance / turn / 0).order(count) < dealt % count)
        piles.add((number, turn), rows, (chance / turn).order(dealt), offsets_of(sizes))
        del rows
        yield dealt


def _mixed(pile: Iterator[Rows], chance: RandomStream) -> Job:
    (rows,) = pile
    rows = rows.take(chance.order(len(rows)))
    yield rows
