"""Bringing Parquet columns into the page cache before Polars reads them.

Polars starts a thread for each read that misses the cache, and its allocator keeps memory for each
thread. That would add half to the peak of a fit.
"""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.sources.chunks import chunks_of


def warm(
    path: str, groups: range, columns: Collection[str], metadata: pq.FileMetaData | None = None
) -> None:
    """Any error is left for the reader to meet, and to explain."""
    if sys.platform != "linux":
        return
    with suppress(OSError, pa.ArrowException, IndexError), open(path, "rb", buffering=0) as file:
        source = file.fileno()
        if _seems_cached(source, 0, os.fstat(source).st_size, probes=16):
            return
        chunks = chunks_of(metadata or pq.ParquetFile(file).metadata, groups, columns)
        ranges = [r for r in map(_extent, chunks) if not _seems_cached(source, *r, probes=2)]
        for start, size in ranges:  # So that the disk has them all to work on at once.
            os.posix_fadvise(source, start, size, os.POSIX_FADV_WILLNEED)
        with open(os.devnull, "wb", buffering=0) as nowhere:
            for start, size in ranges:  # This waits for the pages, but does not copy them.
                os.sendfile(nowhere.fileno(), source, start, size)


def _seems_cached(descriptor: int, start: int, size: int, *, probes: int) -> bool:
    try:
        for probe in range(probes):
            place = start + int(size * (probe + 0.5) / probes)
            os.preadv(descriptor, [bytearray(1)], place, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    return True


def _extent(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size
