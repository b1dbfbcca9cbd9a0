"""Parquet files. PyArrow is the reference reader; Polars is a faster one for plain columns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from tempfile import TemporaryFile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.interop import polars_can_hold
from streamscale.sources.base import recut
from streamscale.sources.footer import END_BYTES, Footer, fingerprint
from streamscale.sources.listing import Entry
from streamscale.storage import Location

_MOST_OPEN_COLUMNS = 200  # Each holds a page and a dictionary: up to 2 MB.
_SMALL_CELLS = 8_000_000  # A row group up to this size is read whole.
_SMALL_FILE = 1 << 20
_PLAIN_TYPES = re.compile(r"u?int\d+|float|double|bool|(large_)?string|date32\[day\]")
_READING = {
    "pre_buffer": False,  # It would keep all that it has read.
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's far dates silently wrap round.
}


def read_tail(location: Location, size: int) -> bytes:
    """The footer, and some of the last values, which tell apart files with equal footers."""
    with location.open(cache_type="none") as file:
        file.seek(max(size - 2 * END_BYTES, 0))
        tail = file.read()
        if tail.endswith(b"PARE"):
            raise ValueError("it is encrypted")
        if not tail.endswith(b"PAR1"):
            raise ValueError(
                "it does not end as a Parquet file does, so it is cut off or still being written"
            )
        wanted = min(int.from_bytes(tail[-8:-4], "little") + END_BYTES, size)
        if wanted > len(tail):
            file.seek(size - wanted)
            tail = file.read()
    return tail[-wanted:]


class Parquet:
    """A footer's `details` are the columns that Polars reads just as PyArrow does."""

    def inspect(self, entry: Entry) -> Footer:
        tail = read_tail(entry.location, entry.size)
        file = pq.ParquetFile(pa.BufferReader(tail), **_READING)
        metadata = file.metadata
        groups = tuple(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
        schema, plain = _interned(file.schema_arrow.remove_metadata().serialize().to_pybytes())
        if metadata.num_rows != sum(groups):  # Polars would believe the first.
            plain = frozenset()
        is_large = entry.size > _SMALL_FILE and any(groups)
        sizes = _bytes_a_row(file, groups.index(max(groups))) if is_large else {}
        return Footer(schema, groups, fingerprint(tail), sizes, plain)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        location, columns = entry.location, wanted.names
        cells = max(footer.groups[groups.start : groups.stop]) * sum(map(footer.cells, columns))
        # fsspec's read-ahead would fetch columns that are not needed.
        is_local = location.remote is None
        buffer = 1 << 18 if is_local else 1 << 23 if cells > _SMALL_CELLS else 0
        coded = [
            field.name
            for field in wanted
            if pa.types.is_dictionary(field.type) and field.name.isidentifier()
        ]
        with pa.OSFile(location.path) if is_local else location.open(cache_type="none") as opened:
            file = pq.ParquetFile(opened, buffer_size=buffer, read_dictionary=coded, **_READING)
            is_wide = len(columns) > _MOST_OPEN_COLUMNS and cells > _SMALL_CELLS
            yield from (_by_way_of_disk if is_wide else _read)(file, groups, columns, rows)


def read_plain(
    paths: Sequence[str], columns: Sequence[str], start: int, rows: int
) -> pl.DataFrame | None:
    """Rows of local files with one schema, through Polars. None leaves the verdict to PyArrow."""
    try:
        scan = pl.scan_parquet(
            list(paths), glob=False, hive_partitioning=False, credential_provider=None
        )
        chosen = scan.select(pl.selectors.by_name(columns)).slice(start, rows)
        frame = chosen.collect(engine="in-memory")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return None
    return frame if len(frame) == rows else None


@lru_cache(maxsize=64)
def _interned(serialized: bytes) -> tuple[pa.Schema, frozenset[str]]:
    """Files mostly share a schema, so they share its object too."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    if any(polars_can_hold(dtype) != dtype for dtype in schema.types):
        return schema, frozenset()
    return schema, frozenset(f.name for f in schema if _PLAIN_TYPES.fullmatch(str(f.type)))


def _bytes_a_row(file: pq.ParquetFile, group: int) -> dict[str, int]:
    """For text and nested columns, whose size their type does not tell."""
    stored, sizes = file.metadata.row_group(group), Counter[str]()
    for leaf, path in enumerate(file.reader.column_paths):
        chunk = stored.column(leaf)
        if len(path) > 1:
            sizes[path[0]] += (
                max(8 * chunk.num_values, chunk.total_uncompressed_size) // stored.num_rows
            )
        elif chunk.physical_type == "BYTE_ARRAY":
            sizes[path[0]] += chunk.total_uncompressed_size // stored.num_rows
    return dict(sizes)


def _read(
    file: pq.ParquetFile, groups: range, columns: Sequence[str], rows: int
) -> Iterator[pa.Table]:
    # Chosen by position: by name, "a.b" would also select the field b of a struct a.
    wanted = set(columns)
    leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]
    for group in groups:  # One at a time, since dictionaries differ between them.
        for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=False):
            yield pa.Table.from_batches([batch])


def _by_way_of_disk(
    file: pq.ParquetFile, groups: range, columns: Sequence[str], rows: int
) -> Iterator[pa.Table]:
    """Decode a very wide file some columns at a time, and put its rows together afterwards."""
    width = max(_MOST_OPEN_COLUMNS // 4, len(columns) // 200)  # Within any limit on open files.
    with ExitStack() as stack:
        strips = []
        for start in range(0, len(columns), width):
            spill, writer = stack.enter_context(TemporaryFile()), None
            for table in recut(_read(file, groups, columns[start : start + width], rows), rows):
                writer = writer or pa.ipc.new_stream(spill, table.schema)
                writer.write_table(table)
            assert writer is not None
            writer.close()
            spill.seek(0)
            strips.append(
                recut((pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(spill)), rows)
            )
        for parts in zip(*strips, strict=True):
            schema = pa.schema([field for part in parts for field in part.schema])
            yield pa.Table.from_arrays(
                [column for part in parts for column in part.columns], schema=schema
            )
