"""Long values that a Parquet file stores once and repeats, so that its size belies theirs."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.budget import BUDGET
from streamscale.sources.chunks import can_give_codes

LONG_BYTES = 256  # Shorter values cannot swell a batch by much. This decides cuts: see `Budget`.
_CUT_STATISTICS = (
    64  # Writers cut the least and the greatest value to no fewer bytes, or omit them.
)


def shortest(rows: int) -> int:
    """The bytes of a value that, repeated in so many rows, would fill a batch."""
    return max(LONG_BYTES, 8 * BUDGET.batch_cells // max(rows, 1))


def suspects(metadata: pq.FileMetaData) -> dict[int, int]:
    """For each leaf column that may hold such values, the row group with most room for them."""
    least = shortest(metadata.num_rows)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    roomy = [(n, group) for n, group in enumerate(groups) if group.total_byte_size >= least]
    found = {}
    for leaf in range(metadata.num_columns) if roomy else ():
        if metadata.schema.column(leaf).physical_type == "BYTE_ARRAY":
            room, number = max((_room(group.column(leaf)), n) for n, group in roomy)
            if room >= least:
                found[leaf] = number
    return found


def decoded_bytes(opened: Any, metadata: pq.FileMetaData, leaf: int, group: int) -> int:
    """A row's bytes in the widest stretch of a group, or 0 if they are ordinary.

    Only codes are read, and if the dictionary has no long value, only the first few.
    """
    chunk, widest = metadata.row_group(group).column(leaf), 0
    stored = chunk.total_uncompressed_size // max(metadata.row_group(group).num_rows, 1)
    file = pq.ParquetFile(
        opened,
        metadata=metadata,
        read_dictionary=[chunk.path_in_schema],
        buffer_size=BUDGET.local_buffer_bytes,
        pre_buffer=False,
    )
    rows = min(BUDGET.batch_cells // (stored + 1) + 1, BUDGET.encoded_rows)
    words = 0
    for batch in file.reader.iter_batches(rows, [group], [leaf], use_threads=False):
        if not pa.types.is_dictionary((codes := _leaf_of(batch.column(0))).type):
            break
        lengths = _lengths(codes.dictionary)
        # A dictionary grows once the file spells its values out, and those hide nothing.
        if len(lengths) > 0 and (lengths.max() < LONG_BYTES or 0 < words < len(lengths)):
            break
        words = len(lengths)
        widest = max(widest, int(lengths[codes.indices.drop_null().to_numpy()].sum()) // len(batch))
    return widest if widest >= max(LONG_BYTES, 4 * stored) else 0


def _room(chunk: pq.ColumnChunkMetaData) -> int:
    """The most bytes that a value in the chunk's dictionary can have; 0 if they look short."""
    if not (any("DICTIONARY" in name for name in chunk.encodings) and can_give_codes(chunk)):
        return 0
    known = chunk.statistics
    if (
        known
        and known.has_min_max
        and max(map(len, (known.min_raw, known.max_raw))) < _CUT_STATISTICS
    ):
        return 0
    return int(chunk.total_uncompressed_size)


def _leaf_of(array: Any) -> Any:
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array


def _lengths(values: pa.Array) -> np.ndarray:
    import pyarrow.compute as pc  # Slow to import, and most commands never need it.

    return np.asarray(pc.binary_length(values))
