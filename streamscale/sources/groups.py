"""Which decoder reads which columns of a Parquet file's row groups."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.budget import BUDGET
from streamscale.core.buffers import buffers
from streamscale.core.storage import Location
from streamscale.sources import decoders
from streamscale.sources.chunks import readable_as_codes
from streamscale.sources.footer import Footer

_WORDY_BYTES = 2  # Stored for each row.
READING = {
    "pre_buffer": False,  # It would keep all that it has read.
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's far dates silently wrap round.
}


class GroupReader:
    def __init__(self, opened: Any, location: Location, footer: Footer, groups: range) -> None:
        self.opened, self.location, self.footer, self.groups = opened, location, footer, groups
        self.longest = max(footer.groups[groups.start : groups.stop])
        self.sizes = buffers()

    def tables(self, wanted: pa.Schema, rows: int) -> Iterator[pa.Table]:
        footer, sizes = self.footer, self.sizes
        coded = [f.name for f in wanted if pa.types.is_dictionary(f.type) and f.name.isidentifier()]
        metadata = pq.ParquetFile(self.opened, **READING).metadata if coded else None
        coded = coded and readable_as_codes(coded, metadata, self.groups)
        wordy = self._wordy(coded) if len(wanted) <= sizes.open_columns else []
        rest = [name for name in wanted.names if name not in wordy]
        is_small = self.longest * sum(map(footer.cells, wanted.names)) <= sizes.whole_group_cells
        is_local = self.location.remote is None
        streaming = sizes.local_buffer_bytes if is_local else sizes.remote_buffer_bytes
        options = {"buffer_size": 0 if is_small else streaming, "read_dictionary": coded}
        file = pq.ParquetFile(self.opened, metadata=metadata, **options, **READING)
        strips = [self._decoded(file, rest, rows, is_small=is_small)] if rest else []
        if not wordy:
            return strips[0]
        return decoders.side_by_side([*strips, decoders.in_turn(file, self.groups, wordy)], rows)

    def _wordy(self, coded: list[str]) -> list[str]:
        """While it is open, a column with a large dictionary holds far more than all its codes."""
        if self.longest > BUDGET.whole_code_rows:
            return []
        plain = [name for name in coded if name in self.footer.details]
        return [name for name in plain if self.footer.sizes.get(name, 0) >= _WORDY_BYTES]

    def _decoded(
        self, file: pq.ParquetFile, columns: list[str], rows: int, *, is_small: bool
    ) -> Iterator[pa.Table]:
        footer, path, is_local = self.footer, self.location.path, self.location.remote is None
        # Text stays with PyArrow, since Polars lays it out in another way.
        plain = [name for name in columns if name in footer.details]
        numbers = [name for name in plain if pa.types.is_primitive(footer.schema.field(name).type)]
        if is_small and is_local and numbers and self.longest >= BUDGET.long_group_rows:
            scan = decoders.PlainScan([path], numbers)
            is_same = partial(_leads_to, path, self.opened.fileno())
            return decoders.with_polars(file, self.groups, columns, rows, scan, is_same)
        if not is_small and len(columns) > self.sizes.open_columns:
            cells = {name: footer.cells(name) for name in columns}
            return decoders.by_way_of_disk(file, self.groups, cells, rows)
        return decoders.streamed(file, self.groups, columns, rows)


def _leads_to(path: str, descriptor: int) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))
