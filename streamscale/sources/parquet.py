"""Parquet files. PyArrow is the reference reader; Polars is a faster one for plain columns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
_SMALL_CELLS = 16_000_000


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
        # In nanoseconds, Spark's INT96 dates outside 1677 to 2262 would silently wrap round.
        file = pq.ParquetFile(
            pa.BufferReader(tail), coerce_int96_timestamp_unit="us", pre_buffer=False
        )
        metadata = file.metadata
        groups = tuple(
            metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)
        )
        schema, plain = _interned(file.schema_arrow.remove_metadata().serialize().to_pybytes())
        cells = (
            _bulky_columns(file, groups.index(max(groups)))
            if entry.size > 1 << 20 and any(groups)
            else {}
        )
        is_consistent = metadata.num_rows == sum(groups)
        return Footer(
            schema, groups, fingerprint(tail), cells, plain if is_consistent else frozenset()
        )

    def read(
        self, entry: Entry, footer: Footer, groups: range, columns: Sequence[str], rows: int
    ) -> Iterator[pa.Table]:
        with _opened(entry.location) as file:
            cells = sum(footer.groups[groups.start : groups.stop]) * len(columns)
            read = (
                _by_way_of_disk
                if len(columns) > _MOST_OPEN_COLUMNS and cells > _SMALL_CELLS
                else _read
            )
            yield from read(file, groups, columns, rows)


def read_plain(
    paths: Sequence[str], columns: Sequence[str], start: int, rows: int
) -> pl.DataFrame | None:
    """Rows of local files with one schema, through Polars. None leaves the verdict to PyArrow."""
    try:
        scan = pl.scan_parquet(
            list(paths), glob=False, hive_partitioning=False, credential_provider=None
        )
        frame = (
            scan.select(pl.selectors.by_name(columns))
            .slice(start, rows)
            .collect(engine="in-memory")
        )
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return None
    return frame if len(frame) == rows else None


@lru_cache(maxsize=64)
def _interned(serialized: bytes) -> tuple[pa.Schema, frozenset[str]]:
    """Files mostly share a schema, so they share its object too."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    if any(polars_can_hold(dtype) != dtype for dtype in schema.types):
        return schema, frozenset()
    kinds = (
        pa.types.is_integer,
        pa.types.is_float32,
        pa.types.is_float64,
        pa.types.is_boolean,
        pa.types.is_string,
        pa.types.is_large_string,
        pa.types.is_date32,
    )
    return schema, frozenset(f.name for f in schema if any(is_kind(f.type) for is_kind in kinds))


def _bulky_columns(file: pq.ParquetFile, group: int) -> dict[str, int]:
    stored = file.metadata.row_group(group)
    cells: dict[str, int] = {}
    for leaf, path in enumerate(file.reader.column_paths):
        chunk = stored.column(leaf)
        size = max(chunk.num_values, chunk.total_uncompressed_size // 8) // stored.num_rows
        cells[path[0]] = cells.get(path[0], 0) + size
    return {name: size for name, size in cells.items() if size > 2}


@contextmanager
def _opened(location: Location) -> Iterator[pq.ParquetFile]:
    # fsspec's read-ahead would fetch columns that are not needed, and PyArrow's `pre_buffer`
    # would keep all that it has read.
    is_local = location.remote is None
    with pa.OSFile(location.path) if is_local else location.open(cache_type="none") as file:
        yield pq.ParquetFile(
            file,
            pre_buffer=False,
            buffer_size=1 << (18 if is_local else 23),
            coerce_int96_timestamp_unit="us",
        )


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
