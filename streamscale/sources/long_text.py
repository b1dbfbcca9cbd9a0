"""How much room long texts take in a row, so that a fit can read fewer rows at once."""

from collections.abc import Sequence

import polars as pl

from streamscale.core.columns import element_type
from streamscale.sources.base import Source
from streamscale.sources.csv.types import Details
from streamscale.sources.files import File
from streamscale.sources.lake import Lake
from streamscale.sources.repeats import LONG_BYTES
from streamscale.sources.stream import Stream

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
