"""Which decoder reads which columns of a Parquet file's row groups."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.budget import BUDGET
from streamscale.core.buffers import buffers
from streamscale.core.storage import Location
from streamscale.sources import decoders
from streamscale.sources.chunks import chunks_of, may_need_33_bits, readable_as_codes
from streamscale.sources.footer import Footer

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
        return decoders.side_by_side([*strips, decoders.in_turn(file, self.groups, wordy)], rows)

    def _plain(self, columns: list[str]) -> list[str]:
        return [name for name in columns if name in self.footer.details]

    def _decoded(
        self, file: pq.ParquetFile, columns: list[str], rows: int, *, is_small: bool
    ) -> Iterator[pa.Table]:
        if self.is_local and (numbers := self._for_polars(file, columns, is_small=is_small)):
            scan = decoders.PlainScan([self.location.path], numbers)
            is_same = partial(_leads_to, self.location.path, self.opened.fileno())
            return decoders.with_polars(file, self.groups, columns, rows, scan, is_same)
        if not is_small and len(columns) > self.sizes.open_columns:
            cells = {name: self.footer.cells(name) for name in columns}
            return decoders.by_way_of_disk(file, self.groups, cells, rows)
        return decoders.streamed(file, self.groups, columns, rows)

    def _for_polars(self, file: pq.ParquetFile, columns: list[str], *, is_small: bool) -> list[str]:
        """Text stays with PyArrow, since Polars lays it out in another way."""
        plain, schema = self._plain(columns), self.footer.schema
        if is_small and self.longest >= BUDGET.long_group_rows:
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
