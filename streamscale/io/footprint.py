"""About how much memory it takes to read a source."""

from collections.abc import Sequence

import polars as pl

from streamscale.base.columns import element_type
from streamscale.io.csv.types import Details
from streamscale.io.lake.files import File
from streamscale.io.lake.lake import Lake
from streamscale.io.parquet.chunks import LONG_BYTES
from streamscale.io.source import Source
from streamscale.io.stream import Stream
from streamscale.runtime.tuning import buffers

_A_CELL = 10  # Its 8 bytes, and the pages that it comes from.
_AN_OPEN_COLUMN = 1 << 21


def reading_bytes(source: Source, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
    """For one task, which reads batches of `rows`. A short piece may be decoded at once."""
    sizes, cells = buffers(), sum(map(source.cells, columns))
    rows, piece_rows = (min(length, source.rows or length) for length in (rows, piece_rows))
    group = source.rows_read_together(1)
    if not isinstance(source, Lake) or group is None:
        stored = sum(file.entry.size for file in source.files) if isinstance(source, Lake) else 0
        return _A_CELL * cells * max(rows, piece_rows) + 8 * min(stored, sizes.csv_block_bytes)
    whole = max(group, piece_rows)
    if whole * cells <= (sizes.whole_span_cells if piece_rows else sizes.whole_group_cells):
        return _A_CELL * cells * max(whole, rows)
    is_local = source.files[0].entry.location.remote is None
    buffer = sizes.local_buffer_bytes if is_local else sizes.remote_buffer_bytes
    a_column = min(buffer + _AN_OPEN_COLUMN, _A_CELL * group * cells // len(columns))
    held = a_column * min(len(columns), sizes.open_columns)
    return _A_CELL * cells * rows + max(held, source.whole_code_bytes(columns, group))


def unseen_bytes(source: Source, columns: Sequence[str]) -> int:
    """The most that a row can exceed its cells by, in repeated values too short to be measured."""
    texts = sum(source.schema[name] in (pl.String, pl.Binary) for name in columns)
    return LONG_BYTES * texts if source.rows_read_together(1) else 0


_A_SHORT_CELL = 24  # The bytes that a number or a word can take in a row of a CSV file.


def long_text_cells(source: Source, columns: Sequence[str]) -> int:
    """The cells that the texts among these columns take in a row, or 0 if they are all short."""
    texts = [x for x in columns if element_type(source.schema[x]) in (pl.String, pl.Binary)]
    sizes = [8 * source.cells(name) for name in texts if not source.schema[name].is_nested()]
    if texts and isinstance(source, Stream):
        sizes = [source.bytes_a_row(name) for name in texts]
    measured = sum(size for size in sizes if size >= LONG_BYTES)
    if texts and isinstance(source, Lake):
        return max(measured, max(map(_unmeasured_bytes, source.files), default=0)) // 8
    return measured // 8


def _unmeasured_bytes(file: File) -> int:
    """CSV and Arrow files tell only the size of whole rows, so any of their texts may be long."""
    if file.entry.format == "parquet" or not file.rows:
        return 0
    size = file.entry.size // file.rows
    if isinstance(details := file.footer.details, Details):
        size = max(block.size // block.rows for block in details.blocks if block.rows)
    excess = size - _A_SHORT_CELL * len(file.footer.schema)
    return excess if excess >= LONG_BYTES else 0
