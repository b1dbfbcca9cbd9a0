"""Decoding a Parquet file's row groups.

Polars starts a thread for each read that misses the cache, and its allocator keeps memory for each
thread. That would add half to the peak of a fit.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate, islice
from tempfile import TemporaryFile
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.arrow import extension_of, polars_can_hold
from streamscale.base.storage import Location
from streamscale.io.lake.files import Footer
from streamscale.io.parquet.chunks import chunks_of, may_need_33_bits, readable_as_codes
from streamscale.io.source import recut
from streamscale.runtime.tuning import TUNING, buffers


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


_SPILL_BUFFER = 1 << 18  # Or each column of a short batch would take a system call.
_PLAIN_TYPES = re.compile(r"u?int\d+|float|double|bool|(large_)?string|date32\[day\]")


def plain_columns(schema: pa.Schema) -> frozenset[str]:
    """Those that Polars reads just as PyArrow does."""
    if any(polars_can_hold(field.type) != field.type or extension_of(field) for field in schema):
        return frozenset()
    return frozenset(field.name for field in schema if _PLAIN_TYPES.fullmatch(str(field.type)))


class PlainScan:
    """Plain columns of local files with one schema. Polars holds whole row groups in memory."""

    def __init__(self, paths: Sequence[str], columns: Sequence[str]) -> None:
        self.paths, self.columns = paths, columns
        self._scan = pl.scan_parquet(
            list(paths), glob=False, hive_partitioning=False, credential_provider=None
        ).select(pl.selectors.by_name(columns))

    def read(self, start: int, rows: int, *, are_all: bool = False) -> pl.DataFrame | None:
        """None leaves the verdict to PyArrow. Without a slice, files need not wait their turn."""
        scan = self._scan if are_all else self._scan.slice(start, rows)
        try:
            frame = scan.collect(engine="in-memory")
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return None
        return frame if len(frame) == rows else None


def streamed(
    file: pq.ParquetFile,
    groups: Sequence[int],
    columns: Sequence[str],
    rows: int,
    *,
    use_threads: bool = False,
) -> Iterator[pa.Table]:
    leaves = _leaves(file, columns)
    for group in groups:  # One at a time, since dictionaries differ between them.
        for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=use_threads):
            yield pa.Table.from_batches([batch])


def in_turn(file: pq.ParquetFile, groups: range, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Whole row groups, with one column open at a time."""
    leaves, read = _leaves(file, columns), partial(file.reader.read_row_group, use_threads=False)
    for group in groups:
        tables = [read(group, [leaf]) for leaf in leaves]
        yield pa.Table.from_arrays(_columns_of(tables), schema=_schema_of(tables))
        del tables


def with_polars(
    file: pq.ParquetFile,
    groups: range,
    columns: Sequence[str],
    rows: int,
    scan: PlainScan,
    is_same_file: Callable[[], bool],
) -> Iterator[pa.Table]:
    """`scan` decodes its own columns, a group at a time, and PyArrow the rest.

    Polars opens the path anew for each group, by when it may lead to another file.
    """
    sizes = (file.metadata.row_group(group).num_rows for group in range(groups.stop))
    starts, rest = list(accumulate(sizes, initial=0)), list(set(columns) - set(scan.columns))
    for group in groups:
        warm(scan.paths[0], range(group, group + 1), scan.columns, file.metadata)
        frame = scan.read(starts[group], starts[group + 1] - starts[group])
        if frame is None or not is_same_file():
            yield from streamed(file, [group], columns, rows)
            continue
        strips = [iter([frame.to_arrow()])]
        del frame
        if rest:
            strips.append(streamed(file, [group], rest, rows))
        yield from side_by_side(strips, rows)


def by_way_of_disk(
    file: pq.ParquetFile, groups: range, cells: Mapping[str, int], rows: int
) -> Iterator[pa.Table]:
    """Decode a very wide file some columns at a time, and put its rows together afterwards.

    `cells` gives the width of each column that is wanted.
    """
    columns, whole = list(cells), sum(cells.values())
    width = max(buffers().open_columns // 4, len(columns) // 200)  # Open files have a limit.
    with ExitStack() as stack:
        strips = []
        for start in range(0, len(columns), width):
            names = columns[start : start + width]
            # A strip may hold as much as a whole batch. Short batches take four times as long.
            long = rows * (whole // sum(cells[name] for name in names))
            spill, writer = stack.enter_context(TemporaryFile(buffering=_SPILL_BUFFER)), None
            # Until the last strip is on disk, there is nothing else for the cores to do.
            for table in recut(streamed(file, groups, names, long, use_threads=True), rows):
                writer = writer or pa.ipc.new_stream(spill, table.schema)
                writer.write_table(table)
            assert writer is not None
            writer.close()
            spill.seek(0)
            batches = pa.ipc.open_stream(spill)
            strips.append(pa.Table.from_batches([batch]) for batch in batches)
        yield from side_by_side(strips, rows)


def side_by_side(strips: Sequence[Iterator[pa.Table]], rows: int) -> Iterator[pa.Table]:
    """`zip` would hold the last slices, and so their row groups, while the next were decoded."""
    cut, known, schema = [recut(strip, rows) for strip in strips], None, None
    while tables := [table for strip in cut for table in islice(strip, 1)]:
        if len(tables) < len(cut):
            raise ValueError("its columns differ in length")
        if (schemas := [table.schema for table in tables]) != known:  # Slow, if they are wide.
            known, schema = schemas, _schema_of(tables)
        yield pa.Table.from_arrays(_columns_of(tables), schema=schema)
        del tables


def _schema_of(tables: Sequence[pa.Table]) -> pa.Schema:
    return pa.schema([field for table in tables for field in table.schema])


def _columns_of(tables: Sequence[pa.Table]) -> list[pa.ChunkedArray]:
    return [column for table in tables for column in table.columns]


def _leaves(file: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """By position: by name, "a.b" would also select the field b of a struct a."""
    wanted = set(columns)
    return [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]


_WORDY_BYTES = 2  # Stored for each row. With fewer, a column has a small dictionary.
READING = {
    "pre_buffer": False,  # It would keep all that it has read.
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's far dates silently wrap round.
}


class GroupReader:
    def __init__(self, opened: Any, location: Location, footer: Footer, groups: range) -> None:
        self.opened, self.location, self.footer, self.groups = opened, location, footer, groups
        self.longest = max(footer.groups[groups.start : groups.stop])
        self.sizes, self.is_local = buffers(), location.remote is None

    def tables(self, wanted: pa.Schema, rows: int) -> Iterator[pa.Table]:
        footer, sizes = self.footer, self.sizes
        # PyArrow takes these names as paths, in which a dot has a meaning.
        coded = [f.name for f in wanted if pa.types.is_dictionary(f.type) and "." not in f.name]
        metadata = None
        if coded:
            metadata = pq.ParquetFile(self.opened, **READING).metadata
            coded = readable_as_codes(coded, metadata, self.groups)
        wordy = wordy_among(self._plain(coded), footer.sizes, self.longest, len(wanted))
        rest = [name for name in wanted.names if name not in wordy]
        is_small = self.longest * sum(map(footer.cells, wanted.names)) <= sizes.whole_group_cells
        streaming = sizes.local_buffer_bytes if self.is_local else sizes.remote_buffer_bytes
        options = {"buffer_size": 0 if is_small else streaming, "read_dictionary": coded}
        file = pq.ParquetFile(self.opened, metadata=metadata, **options, **READING)
        strips = [self._decoded(file, rest, rows, is_small=is_small)] if rest else []
        if not wordy:
            return strips[0]
        return side_by_side([*strips, in_turn(file, self.groups, wordy)], rows)

    def _plain(self, columns: list[str]) -> list[str]:
        return [name for name in columns if name in self.footer.details]

    def _decoded(
        self, file: pq.ParquetFile, columns: list[str], rows: int, *, is_small: bool
    ) -> Iterator[pa.Table]:
        if self.is_local and (numbers := self._for_polars(file, columns, is_small=is_small)):
            scan = PlainScan([self.location.path], numbers)
            is_same = partial(_leads_to, self.location.path, self.opened.fileno())
            return with_polars(file, self.groups, columns, rows, scan, is_same)
        if not is_small and len(columns) > self.sizes.open_columns:
            cells = {name: self.footer.cells(name) for name in columns}
            return by_way_of_disk(file, self.groups, cells, rows)
        return streamed(file, self.groups, columns, rows)

    def _for_polars(self, file: pq.ParquetFile, columns: list[str], *, is_small: bool) -> list[str]:
        """Text stays with PyArrow, since Polars lays it out in another way."""
        plain, schema = self._plain(columns), self.footer.schema
        if is_small and self.longest >= TUNING.long_group_rows:
            return [name for name in plain if pa.types.is_primitive(schema.field(name).type)]
        if not file.metadata.created_by.startswith("DuckDB"):
            return []
        chunks = chunks_of(file.metadata, self.groups, plain)
        return sorted({chunk.path_in_schema for chunk in chunks if may_need_33_bits(chunk)})


def wordy_among(coded: list[str], stored: Mapping[str, int], rows: int, width: int) -> list[str]:
    """Those that are read a row group at a time, of so many rows and columns.

    While it is open, a column with a large dictionary holds far more than all of its codes.
    """
    sizes = buffers()
    if rows > sizes.whole_code_rows or width > sizes.open_columns:
        return []
    return [name for name in coded if stored.get(name, 0) >= _WORDY_BYTES]


def _leads_to(path: str, descriptor: int) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))
