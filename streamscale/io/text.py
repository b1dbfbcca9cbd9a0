"""Opening a file of text, which may be compressed or in another encoding than UTF-8."""

import io
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from zipfile import ZipFile

import pyarrow as pa

from streamscale.errors import SourceError
from streamscale.io.lake.files import REMEDY, Entry
from streamscale.runtime.tuning import TUNING

_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": None, "zip": None}


def is_packed(entry: Entry) -> bool:
    """Return whether a file is compressed, and so can be read only from its start."""
    return _ending(entry) in _COMPRESSIONS


@contextmanager
def open_text(entry: Entry, start: int = 0, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Open a file at `start`. It gives bytes or, with an encoding, characters."""
    place, buffer = entry.location, TUNING.remote_buffer_bytes
    with place.reporting(SourceError, "read", REMEDY), ExitStack() as stack:
        stream = _unpacked(stack.enter_context(place.open(block_size=buffer)), entry)
        if is_packed(entry) and entry.size > TUNING.csv_block_bytes:
            ahead = _ReadAhead(stream, stack.enter_context(ThreadPoolExecutor(1)))
            stream = io.BufferedReader(ahead)
        if encoding is not None:
            stream = io.TextIOWrapper(stream, encoding, newline="")
        elif not isinstance(stream, io.BufferedReader):
            stream = io.BufferedReader(stream)
        if encoding is None and not is_packed(entry):
            stream.seek(start)
        else:
            stream.read(start)
        yield stream


class _ReadAhead(io.RawIOBase):
    """Inflates the next block while the caller parses, which saves 30% of a fit of one file."""

    def __init__(self, stream: IO[bytes], pool: Executor) -> None:
        self._stream, self._pool = stream, pool
        self._held, self._next = io.BytesIO(), self._ask()

    def _ask(self) -> Future[bytes]:
        return self._pool.submit(self._stream.read, TUNING.csv_block_bytes)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size := self._held.readinto(buffer)):
            self._held, self._next = io.BytesIO(self._next.result()), self._ask()
        return size or self._held.readinto(buffer)


def _ending(entry: Entry) -> str:
    return entry.name.rpartition(".")[2].lower()


def _unpacked(file: IO[bytes], entry: Entry) -> Any:
    from fsspec.compression import compr

    ending = _ending(entry)
    if ending == "zip":
        archive = ZipFile(file)
        members = [m for m in archive.namelist() if m[-1] != "/" and not m.startswith("__MACOSX/")]
        if len(members) != 1:
            raise SourceError(f"{entry.name} holds {len(members)} files, not one. Unpack it.")
        return archive.open(members[0])
    if ending == "zst":
        return pa.CompressedInputStream(file, "zstd")
    return compr[_COMPRESSIONS.get(ending)](file, mode="r")
