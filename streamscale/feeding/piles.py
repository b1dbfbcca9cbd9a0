"""The piles onto which a shuffle deals rows. They are kept in memory, and then on disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from threading import Lock, get_ident
from typing import IO, Any, NamedTuple, TypeAlias
from weakref import finalize

import numpy as np
import pyarrow as pa

from streamscale.core.errors import WriteError, first_line
from streamscale.core.loops import take_rows
from streamscale.core.nesting import without_views
from streamscale.core.segments import Array, offsets_of
from streamscale.feeding.rows import Rows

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
