"""Shuffling in bounded memory, in an order that is the same on every machine.

Each row of a *window* is dealt onto a random *pile*, and then each pile is shuffled. That mixes the
whole window, and any thread can take any step. A window is the whole source, unless that is very
large or has no end. Then one window's piles are used up while those of the next are dealt.

A *batch* in this module is a table that a job yields. The caller's batches are cut later.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, pairwise
from tempfile import TemporaryFile, gettempdir
from threading import Lock, get_ident
from typing import IO, Any, NamedTuple, TypeAlias
from weakref import WeakSet, finalize

import numpy as np
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.arrow import without_views
from streamscale.errors import WriteError, first_line
from streamscale.feed.matrix import Rows
from streamscale.feed.workers import Prefetcher
from streamscale.runtime.tuning import TUNING

_SHARED_LENGTHS = range(1 << 15, 1 << 18)
_ALIGNMENT = 1 << 18  # Linux caches writes that start at such offsets in half the time.

# A `_Pack` takes a batch and the pile of each row, and returns the rows sorted by pile.
_Pack: TypeAlias = Callable[[Any, Array], Rows]
_Mixing: TypeAlias = tuple[Iterator[Rows], int]  # A job that shuffles a pile, and its length.


@dataclass(frozen=True)
class RandomStream:
    """One of a tree of independent random streams, so that no draw depends on another's timing.

    NumPy keeps a bit generator's stream from one version to the next, but not what its methods make
    of it. Ranks that disagreed would lose rows, so all draws are made here from the raw bits.
    """

    seed: int
    path: tuple[int, ...] = ()

    def child(self, *path: int) -> "RandomStream":
        return RandomStream(self.seed, (*self.path, *path))

    def choices(self, length: int, options: int) -> Array:
        """Return `length` random bytes below `options`."""
        words = self._bits(-(-length // 4)).astype("<u8", copy=False).view("<u2")[:length]
        return (words.astype(np.uint32) * options >> 16).astype(np.uint8)

    def permutation(self, length: int) -> Array:
        """Return the numbers below `length`, in a random order.

        A permutation is made by sorting random keys, which takes six times as long as shifting one
        that exists. For `_SHARED_LENGTHS`, each stream therefore takes a cached permutation of its
        seed, of a length that is rounded up. It adds its own random number to every entry, modulo
        that length, and drops the entries that are too large.
        """
        if length not in _SHARED_LENGTHS:
            return self._sorted_permutation(length)
        step = 1 << (length.bit_length() - 4)
        shared = -(-length // step) * step
        order = _shared_permutation(self.seed, shared) - np.int32(int(self._bits(1)[0]) % shared)
        order += (order >> 31) & shared  # This wraps round without a branch or a division.
        return order[order < length].astype(np.int64)

    def stratified(self, length: int, groups: int) -> Sequence[Sequence[int]]:
        """Split the numbers below `length`, so that a group has one of each `groups` neighbours."""
        rounds = -(-length // groups)
        keys = self._bits(rounds * groups).reshape(rounds, groups)
        dealt = keys.argsort(kind="stable") + groups * np.arange(rounds)[:, None]
        return [group[group < length].tolist() for group in dealt.T]

    def _bits(self, words: int) -> Array:
        start = np.random.SeedSequence(self.seed, spawn_key=self.path)
        return np.random.PCG64(start).random_raw(words)

    def _sorted_permutation(self, length: int) -> Array:
        width = length.bit_length()
        keys = self._bits(length)
        keys <<= np.uint64(width)
        keys |= np.arange(length, dtype=np.uint64)  # Each key ends in its place, so no two tie.
        keys.sort()
        keys &= np.uint64((1 << width) - 1)
        return keys.view(np.int64)


@lru_cache(16)
def _shared_permutation(seed: int, length: int) -> Array:
    return RandomStream(seed, (2**32 - 1, length))._sorted_permutation(length).astype(np.int32)


class Window(NamedTuple):
    """The jobs whose batches are mixed together, and the most rows that they give, if known."""

    jobs: Iterable[Iterator[Any]]
    rows: int | None


@dataclass(frozen=True)
class Shuffle:
    """A shuffle mixes each window in piles of about `pile_rows` rows.

    `held_bytes` decides only which rows wait on disk, and never their order.
    """

    prefetcher: Prefetcher
    held_bytes: int
    pile_rows: int
    _live: WeakSet["_Piles"] = field(default_factory=WeakSet)

    def __call__(
        self, windows: Iterable[Window], pack: _Pack, random: RandomStream
    ) -> Iterator[Rows]:
        mixings = self._mixings(windows, pack, random, self.held_bytes)
        return self.prefetcher.run(job for job, _ in mixings)

    def close(self) -> None:
        """Delete the temporary files. Call it only once no thread is at work."""
        for piles in self._live:
            piles.close()

    def _mixings(
        self, windows: Iterable[Window], pack: _Pack, random: RandomStream, room: int
    ) -> Iterator[_Mixing]:
        """Deal each window onto piles, and yield a job that shuffles each pile.

        While a window is dealt, the piles of the one before are yielded at the same pace. `owed`
        counts the rows that have been dealt, less those that have been yielded meanwhile.
        """
        earlier: Iterator[_Mixing] = iter(())
        for number, window in enumerate(windows):
            wanted = -(-window.rows // self.pile_rows) if window.rows else TUNING.piles
            piles, owed = _Piles(min(wanted, TUNING.piles), room), 0
            self._live.add(piles)
            dealing, mixing = random.child(number, 0), random.child(number, 1)
            jobs = (piles.deal(job, n, pack, dealing) for n, job in enumerate(window.jobs))
            for dealt in self.prefetcher.run(jobs, in_order=False):
                owed += dealt
                while owed > 0 and (pile := next(earlier, None)):
                    owed -= pile[1]
                    yield pile
            yield from earlier
            earlier = self._emptying(piles, mixing)
        yield from earlier

    def _emptying(self, piles: "_Piles", random: RandomStream) -> Iterator[_Mixing]:
        for pile, rows in enumerate(piles.sizes.tolist()):
            own = random.child(pile)
            if rows > 3 * self.pile_rows:  # It is too long to shuffle at once, so is dealt again.
                window = Window([piles.take(pile, self.pile_rows)], rows)
                yield from self._mixings([window], Rows.by_pile, own, self.held_bytes // 4)
            elif rows:
                yield _shuffled(piles.take(pile, rows), own), rows


def _shuffled(pile: Iterator[Rows], random: RandomStream) -> Iterator[Rows]:
    (rows,) = pile
    rows = rows.take(random.permutation(len(rows)))
    yield rows


class _Spilled(NamedTuple):
    """A batch in a file. Each array holds the offset of each pile's rows, and then the end."""

    file: IO[bytes]
    numbers: Array
    tables: Array


_Stored: TypeAlias = dict[int, Rows] | _Spilled  # The dict holds each pile's rows in memory.


class _Piles:
    """The piles of one window. The first `room` bytes stay in memory, and the rest go to files.

    Any thread may deal batches. Once all are dealt, any thread may take a pile.
    """

    def __init__(self, piles: int, room: int) -> None:
        self.sizes = np.zeros(piles, np.int64)
        self._batches: dict[tuple[int, int], tuple[Array, _Stored]] = {}
        self._room = room
        self._codec: _Codec  # The first batch shows what all are like.
        self._lock = Lock()
        self._files: dict[int, IO[bytes]] = {}  # Threads that shared one would wait for each other.
        self.close = finalize(self, _discard, self._files)

    def deal(
        self, job: Iterator[Any], number: int, pack: _Pack, random: RandomStream
    ) -> Iterator[int]:
        """Return a job that deals the batches of job `number`, and yields their lengths."""

        def deal_one(turn: int, batch: Any) -> int:
            piles = random.child(number, turn).choices(len(batch), len(self.sizes))
            sizes = np.bincount(piles, minlength=len(self.sizes))
            self._batches[number, turn] = sizes, self._store(pack(batch, piles), sizes)
            return len(batch)

        return map(deal_one, count(), filter(len, job))

    def take(self, pile: int, rows: int) -> Iterator[Rows]:
        """Yield a pile about `rows` at a time, in an order that no thread's timing changes."""
        found: list[tuple[int, _Stored]] = []
        total = 0
        for key in sorted(self._batches):
            sizes, stored = self._batches[key]
            if size := sizes.item(pile):
                found.append((size, stored))
                total += size
            if total >= rows:
                yield self._joined(pile, found, total)
                found, total = [], 0
        if found:
            yield self._joined(pile, found, total)

    def _store(self, rows: Rows, sizes: Array) -> _Stored:
        with self._lock:
            if not self.sizes.any():
                self._codec = _Codec(rows.table.schema)
                self._empty = rows.numbers[:0].copy()
            self.sizes += sizes
            self._room -= rows.numbers.nbytes + rows.table.nbytes
            is_held = self._room >= 0
        rows, bounds = Rows(rows.numbers, self._codec.plain(rows.table)), offsets_of(sizes)
        if not is_held:
            return self._spill(rows, bounds)
        # These are copies, so that each pile's memory is freed as soon as it is taken.
        ends = enumerate(pairwise(bounds.tolist()))
        return {n: rows.take(np.arange(start, stop)) for n, (start, stop) in ends if start < stop}

    def _spill(self, rows: Rows, bounds: Array) -> _Spilled:
        tables = self._codec.encode(rows.table, bounds)
        with _explaining_disk():
            if (file := self._files.get(get_ident())) is None:
                file = self._files[get_ident()] = TemporaryFile(prefix="streamscale-")  # noqa: SIM115
            if rows.numbers.nbytes >= 16 * _ALIGNMENT:
                file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            numbers = file.tell() + bounds * rows.numbers[0].nbytes
            file.writelines([rows.numbers.ravel().data, *tables])
            file.flush()
        return _Spilled(file, numbers, numbers[-1] + offsets_of(np.array([*map(len, tables)], int)))

    def _joined(self, pile: int, found: Sequence[tuple[int, _Stored]], rows: int) -> Rows:
        numbers = np.empty((rows, self._empty.shape[1]), self._empty.dtype)
        batches, start = [], 0
        with _explaining_disk():
            for size, stored in found:
                into, start = numbers[start : start + size], start + size
                if isinstance(stored, dict):
                    held = stored.pop(pile)
                    into[:] = held.numbers
                    batches += held.table.to_batches()
                    continue
                if into.size:
                    self._read(stored.file, stored.numbers.item(pile), into.data)
                if len(stored.tables) > 1:
                    first, last = stored.tables[pile : pile + 2].tolist()
                    encoded = pa.allocate_buffer(last - first)
                    self._read(stored.file, first, memoryview(encoded))
                    batches.append(self._codec.decode(encoded))
        return Rows(numbers, self._codec.table(batches))

    def _read(self, file: Any, offset: int, into: memoryview) -> None:
        if hasattr(os, "preadv"):
            size = os.preadv(file.fileno(), [into], offset)
        else:
            with self._lock:
                file.seek(offset)
                size = file.readinto(into)
        if size != into.nbytes:
            raise OSError("a temporary file is cut short")


class _Codec:
    """A codec turns slices of tables of one schema into Arrow's IPC format, and back."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        # A slice of views would be written with all the text of its table.
        self._plain = pa.schema(map(without_views, schema), schema.metadata)
        # A bare batch is much quicker to write than a stream, but cannot hold a dictionary.
        self._is_bare = not any(map(_has_dictionary, schema.types))

    def plain(self, table: pa.Table) -> pa.Table:
        return table if self._plain == self._schema else table.cast(self._plain)

    def encode(self, table: pa.Table, bounds: Array) -> list[pa.Buffer]:
        if not table.num_columns:
            return []
        (batch,) = table.combine_chunks().to_batches()
        piles = (batch.slice(start, stop - start) for start, stop in pairwise(bounds.tolist()))
        encode = pa.RecordBatch.serialize if self._is_bare else _as_stream
        return [encode(pile) if len(pile) else pa.py_buffer(b"") for pile in piles]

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
    """Drop the unused words of a large dictionary, which each pile would otherwise repeat."""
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
