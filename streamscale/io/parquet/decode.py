"""Choosing how to decode a Parquet file's row groups, and decoding them.

PyArrow is the reference, and can stream a row group of any size. Polars decodes the short pieces
of a fit, which wants Polars frames, the numbers of a row group that is read whole, and the 33-bit
integers that PyArrow refuses. It ignores checksums, so it gets no file that has them.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from tempfile import TemporaryFile
from typing import Any, Literal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.arrow import extension_of, polars_can_hold, to_polars
from streamscale.base.storage import Location
from streamscale.io.lake.files import Footer, Span
from streamscale.io.parquet.chunks import chunks_of, readable_as_codes, refused_by_pyarrow
from streamscale.io.schemas import conform
from streamscale.io.source import DECODED_CELL_BYTES, recut
from streamscale.runtime.tuning import TUNING, buffers

READING = {
    "pre_buffer": False,  # It would keep all that it has read.
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's far dates silently wrap round.
    "page_checksum_verification": True,
}

_PLAIN_TYPES = re.compile(r"u?int\d+|float|double|bool|(large_)?string|date32\[day\]|decimal128.*")
_OPEN_COLUMN_BYTES = 1 << 21  # An open column holds a page and a dictionary.
_LARGE_DICTIONARY_BYTES = 2  # A coded column that stores this much a row has a large dictionary.
_SPILL_BUFFER = 1 << 18  # Without it, each column of a short batch would take a system call.


@dataclass(frozen=True)
class Decoding:
    """A way to decode some columns, and about how many bytes of `memory` it takes.

    The `decoder` is Polars, or PyArrow reading a row group whole, streaming it, or streaming a few
    columns at a time to a temporary file. The columns in `one_by_one` are decoded apart from that.
    """

    decoder: Literal["polars", "whole", "streamed", "spilled"]
    memory: int
    one_by_one: Sequence[str] = ()


def choose_decoding(
    *,
    cells: int,
    columns: int,
    coded: Mapping[str, int],
    group_rows: int,
    batch_rows: int,
    is_local: bool,
    scan_rows: int = 0,
) -> Decoding:
    """Choose the decoder. The readers and the estimate of their memory all ask here.

    Args:
        cells: The size of a row of the wanted columns.
        columns: The number of those columns.
        coded: The stored bytes a row of each that is wanted as dictionary codes.
        group_rows: The length of the longest row group.
        batch_rows: The length of the batches that the caller takes.
        is_local: Whether the files are on this machine.
        scan_rows: The rows that Polars would decode at once, or 0 if Polars cannot be used.
    """
    sizes, row_bytes = buffers(), DECODED_CELL_BYTES * cells
    # Polars saves 29% to 36% of the processor time of a standard fit, 15% of a robust one, and 66%
    # of a fit of 2,000 tiny files.
    if scan_rows and is_local and cells * max(group_rows, scan_rows) <= sizes.whole_span_cells:
        return Decoding("polars", row_bytes * max(group_rows, scan_rows, batch_rows))
    # An open column with a large dictionary holds far more than all of its codes. Decoding such
    # columns one by one takes the peak of encoding a click log from 540 MB to 465 MB.
    large = []
    if group_rows <= sizes.whole_code_rows and columns <= sizes.open_columns:
        large = [name for name, size in coded.items() if size >= _LARGE_DICTIONARY_BYTES]
    if cells * group_rows <= sizes.whole_group_cells:
        return Decoding("whole", row_bytes * max(group_rows, batch_rows), large)
    a_column = min(_buffer_bytes(is_local) + _OPEN_COLUMN_BYTES, row_bytes * group_rows // columns)
    codes = group_rows * sum(4 + coded[name] for name in large)
    memory = row_bytes * batch_rows + max(a_column * min(columns, sizes.open_columns), codes)
    return Decoding("spilled" if columns > sizes.open_columns else "streamed", memory, large)


def read_groups(
    opened: Any, location: Location, footer: Footer, groups: range, wanted: pa.Schema, rows: int
) -> Iterator[pa.Table]:
    """Decode some columns of an open file's row groups, as tables of at most `rows` rows."""
    is_local, metadata = location.remote is None, None
    # PyArrow takes these names as paths, in which a dot has a meaning.
    coded = [f.name for f in wanted if pa.types.is_dictionary(f.type) and "." not in f.name]
    if coded:
        metadata = pq.ParquetFile(opened, **READING).metadata
        coded = readable_as_codes(coded, metadata, groups)
    cells = {name: footer.cells(name) for name in wanted.names}
    group_rows = max(footer.groups[groups.start : groups.stop])
    chosen = choose_decoding(
        cells=sum(cells.values()),
        columns=len(cells),
        coded={name: footer.sizes.get(name, 0) for name in coded if name in footer.plain},
        group_rows=group_rows,
        batch_rows=rows,
        is_local=is_local,
    )
    buffer = 0 if chosen.decoder == "whole" else _buffer_bytes(is_local)
    file = pq.ParquetFile(
        opened, metadata=metadata, buffer_size=buffer, read_dictionary=coded, **READING
    )
    plain = [name for name in cells if is_local and name in footer.plain]
    plain = [] if footer.has_checksums else plain
    if chosen.decoder == "whole" and group_rows >= TUNING.long_group_rows:
        # On ten columns of numbers, Polars saves `batches` 17% of its processor time and 80 MB.
        by_polars = [x for x in plain if pa.types.is_primitive(footer.schema.field(x).type)]
    else:
        by_polars = refused_by_pyarrow(file.metadata, groups, {*plain})
    readers = []
    if by_polars:
        readers.append(_with_polars(file, opened, location.path, groups, by_polars, rows))
    if chosen.one_by_one:
        readers.append(_one_by_one(file, groups, chosen.one_by_one))
    for name in (*by_polars, *chosen.one_by_one):
        del cells[name]
    if cells and chosen.decoder == "spilled":
        readers.insert(0, _spilled(file, groups, cells, rows))
    elif cells:
        readers.insert(0, _streamed(file, groups, list(cells), rows))
    return readers[0] if len(readers) == 1 and cells else _side_by_side(readers, rows)


def scan_spans(spans: Sequence[Span], schema: pa.Schema) -> pl.DataFrame | None:
    """Decode consecutive spans of like files with Polars, and add their partition keys.

    Returns None if Polars does not suit them or fails, and so leaves them to PyArrow.
    """
    file, lengths = spans[0].file, [span.rows for span in spans]
    stored = [field for field in schema if field.name not in file.keys]
    keys = pa.schema([field for field in schema if field.name in file.keys])
    footer, names = file.footer, [field.name for field in stored]
    is_plain = all(
        field.name in footer.plain and footer.schema.field(field.name).type == field.type
        for field in stored
    )
    if not (stored and is_plain) or any(map(file.stores, keys.names)):
        return None
    if any(span.file.footer.has_checksums for span in spans):
        return None
    chosen = choose_decoding(
        cells=sum(map(footer.cells, names)),
        columns=len(names),
        coded={},
        group_rows=0,  # A span holds whole row groups.
        batch_rows=0,
        is_local=file.entry.location.remote is None,
        scan_rows=sum(lengths),
    )
    if chosen.decoder != "polars":
        return None
    for span in spans:
        if span.rows >= TUNING.long_group_rows:
            prefetch(span.file.entry.location.path, span.groups, names)
    paths = list(dict.fromkeys(span.file.entry.location.path for span in spans))
    are_whole = all(span.rows == span.file.rows for span in spans)
    frame = _scan(paths, names, None if are_whole else spans[0].start, sum(lengths))
    for span in spans:
        span.file.check_unchanged()
    if frame is None or not keys.names:
        return frame
    values = pl.DataFrame({name: [span.file.keys[name] for span in spans] for name in keys.names})
    values = to_polars(conform(values.to_arrow(), keys, file.entry.location))
    owners = np.repeat(np.arange(len(spans), dtype=np.uint32), lengths)
    return frame.hstack(values[owners]).select(pl.selectors.by_name(schema.names))


def plain_columns(schema: pa.Schema) -> frozenset[str]:
    """Return the columns that Polars reads just as PyArrow does."""
    if any(polars_can_hold(field.type) != field.type or extension_of(field) for field in schema):
        return frozenset()
    return frozenset(field.name for field in schema if _PLAIN_TYPES.fullmatch(str(field.type)))


def prefetch(path: str, groups: range, columns: Collection[str]) -> None:
    """Bring the bytes of some columns into the page cache, before Polars reads them.

    Polars starts a thread for each read that misses the cache, and its allocator keeps memory for
    each thread. This takes the peak of a fit of uncached files from 360 MB to 240 MB. Any error is
    left for the decoder to meet and explain.
    """
    if sys.platform != "linux":
        return
    with suppress(OSError, pa.ArrowException, IndexError), open(path, "rb", buffering=0) as file:
        source = file.fileno()
        if _seems_cached(source, 0, os.fstat(source).st_size, probes=16):
            return
        chunks = chunks_of(pq.ParquetFile(file).metadata, groups, columns)
        ranges = [r for r in map(_extent, chunks) if not _seems_cached(source, *r, probes=2)]
        for start, size in ranges:  # The disk can then work on them all at once.
            os.posix_fadvise(source, start, size, os.POSIX_FADV_WILLNEED)
        with open(os.devnull, "wb", buffering=0) as nowhere:
            for start, size in ranges:  # This waits for the pages, but does not copy them.
                os.sendfile(nowhere.fileno(), source, start, size)


def _seems_cached(descriptor: int, start: int, size: int, *, probes: int) -> bool:
    if not hasattr(os, "RWF_NOWAIT"):  # Python lacks it if built for an old Linux, as conda's is.
        return False
    try:
        for probe in range(probes):
            place = start + int(size * (probe + 0.5) / probes)
            os.preadv(descriptor, [bytearray(1)], place, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    return True


def _extent(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def _scan(
    paths: list[str], columns: Sequence[str], start: int | None, rows: int
) -> pl.DataFrame | None:
    """Read plain columns of local files with Polars. Returns None to let PyArrow judge a failure.

    With no `start`, all rows are read, which lets Polars open the files at the same time.
    """
    scan = pl.scan_parquet(paths, glob=False, hive_partitioning=False, credential_provider=None)
    scan = scan.select(pl.selectors.by_name(columns))
    try:
        frame = (scan if start is None else scan.slice(start, rows)).collect(engine="in-memory")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return None
    return frame if len(frame) == rows else None


def _with_polars(
    file: pq.ParquetFile, opened: Any, path: str, groups: range, columns: Sequence[str], rows: int
) -> Iterator[pa.Table]:
    """Decode a row group at a time with Polars."""
    sizes = (file.metadata.row_group(group).num_rows for group in range(groups.stop))
    starts = list(accumulate(sizes, initial=0))
    for group in groups:
        frame = _scan([path], columns, starts[group], starts[group + 1] - starts[group])
        # Polars opens the path anew for each group, by when it may lead to another file.
        is_same = os.path.exists(path) and os.path.samestat(
            os.stat(path), os.fstat(opened.fileno())
        )
        if frame is not None and is_same:
            yield frame.to_arrow()
        else:
            yield from _streamed(file, [group], columns, rows)
        del frame


def _buffer_bytes(is_local: bool) -> int:
    return buffers().local_buffer_bytes if is_local else buffers().remote_buffer_bytes


def _streamed(
    file: pq.ParquetFile,
    groups: Sequence[int],
    columns: Sequence[str],
    rows: int,
    *,
    use_threads: bool = False,
) -> Iterator[pa.Table]:
    leaves = _leaves(file, columns)
    for group in groups:  # Each row group has its own dictionaries, so it is read alone.
        for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=use_threads):
            yield pa.Table.from_batches([batch])


def _one_by_one(file: pq.ParquetFile, groups: range, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Decode whole row groups, with one column open at a time."""
    leaves, read = _leaves(file, columns), partial(file.reader.read_row_group, use_threads=False)
    for group in groups:
        tables = [read(group, [leaf]) for leaf in leaves]
        yield pa.Table.from_arrays(_columns_of(tables), schema=_schema_of(tables))
        del tables


def _spilled(
    file: pq.ParquetFile, groups: range, cells: Mapping[str, int], rows: int
) -> Iterator[pa.Table]:
    """Decode a very wide file to disk some columns at a time, and then put its rows together.

    `cells` gives the size of each wanted column.
    """
    columns, whole = list(cells), sum(cells.values())
    width = max(buffers().open_columns // 4, len(columns) // 200)  # Open files have a limit.
    with ExitStack() as stack:
        readers = []
        for start in range(0, len(columns), width):
            names = columns[start : start + width]
            # These columns may hold as much as a whole batch. Short batches take 4 times as long.
            long = rows * (whole // sum(cells[name] for name in names))
            spill, writer = stack.enter_context(TemporaryFile(buffering=_SPILL_BUFFER)), None
            # Until the last column is on disk, there is nothing else for the cores to do.
            for table in recut(_streamed(file, groups, names, long, use_threads=True), rows):
                writer = writer or pa.ipc.new_stream(spill, table.schema)
                writer.write_table(table)
            assert writer is not None
            writer.close()
            spill.seek(0)
            batches = pa.ipc.open_stream(spill)
            readers.append(pa.Table.from_batches([batch]) for batch in batches)
        yield from _side_by_side(readers, rows)


def _side_by_side(readers: Sequence[Iterator[pa.Table]], rows: int) -> Iterator[pa.Table]:
    """Join the columns that several readers give, in tables of `rows` rows.

    `zip` would hold the last slices, and so their row groups, while the next were decoded.
    """
    cut, known, schema = [recut(reader, rows) for reader in readers], None, None
    while tables := [table for reader in cut for table in islice(reader, 1)]:
        if len(tables) < len(cut):
            raise ValueError("its columns differ in length")
        if (schemas := [table.schema for table in tables]) != known:  # Joining wide ones is slow.
            known, schema = schemas, _schema_of(tables)
        yield pa.Table.from_arrays(_columns_of(tables), schema=schema)
        del tables


def _schema_of(tables: Sequence[pa.Table]) -> pa.Schema:
    return pa.schema([field for table in tables for field in table.schema])


def _columns_of(tables: Sequence[pa.Table]) -> list[pa.ChunkedArray]:
    return [column for table in tables for column in table.columns]


def _leaves(file: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """Return the positions of the columns' leaves. The name "a.b" would also match a's field b."""
    wanted = set(columns)
    return [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]
