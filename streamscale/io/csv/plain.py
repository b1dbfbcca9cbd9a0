"""Checking and reading CSV text in C, where its cells have only the commonest spellings.

Both functions decline any other text, and all text where there is no C. Polars then does the work.
"""

from collections.abc import Sequence
from ctypes import byref, c_bool, c_int, c_int64, c_void_p

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base import compiled

CELL_KINDS = {"whole": 1, "point": 2, "text": 4, "marker": 8, "empty": 16}  # As in csv.c.
_TYPES: dict[pl.DataType | None, tuple[int, pa.DataType, int]] = {  # A kind, a type and its size.
    pl.Int64(): (CELL_KINDS["whole"], pa.int64(), 8),
    pl.Float64(): (CELL_KINDS["point"], pa.float64(), 8),
    pl.String(): (CELL_KINDS["text"], pa.binary_view(), 16),
    None: (0, pa.null(), 0),
}
_BLOCK: list[type] = [c_void_p, c_int64, c_void_p, c_int64, c_int]
_C = compiled.load(
    {
        "plain_rows": (c_int64, [*_BLOCK, c_void_p]),
        "read_rows": (c_bool, [*_BLOCK, c_int64, c_void_p, c_void_p]),
    }
)


def plain_rows(block: bytes, kinds: bytes, separator: str) -> tuple[int, int]:
    """Count the rows, and the line ends within cells, or give no rows unless all cells are plain.

    `kinds` has a sum of `CELL_KINDS` for each column.
    """
    if _C is None or not kinds:
        return 0, 0
    breaks = c_int64()
    rows = _C.plain_rows(block, len(block), kinds, len(kinds), ord(separator), byref(breaks))
    return rows, breaks.value


def plain_columns(
    block: bytes, types: Sequence[pl.DataType | None], separator: str, rows: int
) -> dict[int, pl.Series] | None:
    """Return the columns of a regular block that have a type, by their places.

    This saves a fifth of the time of a fit, beside parsing with Polars.
    """
    if _C is None or separator not in ",;\t|":
        return None
    kinds, arrow_types, sizes = zip(*(_TYPES[dtype] for dtype in types), strict=True)
    values = [pa.allocate_buffer(rows * size) for size in sizes]
    present = [pa.py_buffer(np.zeros((rows + 7) // 8 if kind else 0, np.uint8)) for kind in kinds]
    addresses = [np.array([x.address for x in own], np.uintp) for own in (values, present)]
    text = block, len(block), bytes(kinds), len(kinds), ord(separator), rows
    if not _C.read_rows(*text, *(x.ctypes.data for x in addresses)):
        return None
    columns = {}
    for place, dtype in enumerate(types):
        if dtype is not None:
            buffers = [present[place], values[place], *[pa.py_buffer(block)] * (dtype == pl.String)]
            array = pa.Array.from_buffers(arrow_types[place], rows, buffers)
            columns[place] = pl.Series(array).cast(dtype)
    return columns
