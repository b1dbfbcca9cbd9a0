"""What the column chunks of a Parquet file allow, and how large their values are once decoded.

A dictionary can hide a long value that is often repeated. A footer shows only that a column has
room for one. Finding out takes a read of the column, so that waits until a job needs its size.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.storage import Location
from streamscale.errors import SourceError
from streamscale.runtime.tuning import TUNING

LONG_BYTES = 256  # Shorter values cannot swell a batch by much. This decides cuts: see `Tuning`.
_HEAVY_BYTES = 1 << 22
_PAGE_OVERHEAD = 1000  # Compression adds at most about one byte for so many values.
_MEASURING_THREADS = 4
_MEASURED_ALONE = 8  # After so many columns of a file, the rest are measured together.
_FEWEST_DECODED = 256  # So many values are decoded at once if they cannot come as codes.
# A dictionary page starts with its type, its size and its stored size, in Thrift's compact form.
_DICTIONARY_HEADER = re.compile(rb"\x15\x04" + 2 * rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])")
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI")


def chunks_of(
    metadata: pq.FileMetaData, groups: range, columns: Collection[str]
) -> Iterator[pq.ColumnChunkMetaData]:
    """Yield the chunks of some columns that are not nested."""
    schema, wanted = metadata.schema, set(columns)
    leaves = [leaf for leaf in range(len(schema)) if schema.column(leaf).path in wanted]
    return (metadata.row_group(group).column(leaf) for group in groups for leaf in leaves)


def refused_by_pyarrow(
    metadata: pq.FileMetaData, groups: range, columns: Collection[str]
) -> list[str]:
    """Return the 32-bit integers whose differences DuckDB may have stored in 33 bits."""
    if not metadata.created_by.startswith("DuckDB"):
        return []
    chunks = chunks_of(metadata, groups, columns)
    return sorted({chunk.path_in_schema for chunk in chunks if _may_need_33_bits(chunk)})


def readable_as_codes(columns: list[str], metadata: pq.FileMetaData, groups: range) -> list[str]:
    """Return those of the columns that PyArrow can cheaply give as dictionary codes."""
    chunks = chunks_of(metadata, groups, columns)
    as_text = {x.path_in_schema for x in chunks if _is_heavy(x) or not _can_give_codes(x)}
    return [name for name in columns if name not in as_text]


@dataclass(frozen=True)
class Repeats:
    """The columns of one file that may repeat a long value.

    `columns` maps the names that readers use to those in the file. `most` is the most bytes that
    decoding can add to the whole file.
    """

    location: Location
    columns: Mapping[str, str]
    most: int
    _measured: dict[str, int] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, location: Location, file: pq.ParquetFile, *, is_tiny: bool) -> Self | None:
        """Find such columns. A tiny file is judged by its schema and size, as a template would."""
        metadata, paths = file.metadata, file.reader.column_paths
        leaves = _text_leaves(metadata)
        if is_tiny:
            rooms = dict.fromkeys(leaves, metadata.row_group(0).total_byte_size)
        else:
            rooms = {leaf: room for room, leaf, _ in sorted(_suspects(metadata, leaves))}
        columns = {paths[leaf][0]: paths[leaf][0] for leaf in rooms}
        return cls(location, columns, metadata.num_rows * max(rooms.values())) if rooms else None

    def of_like_file(self, location: Location, rows: int, stored: int) -> Self:
        """Return the same for another tiny file with this schema."""
        return type(self)(location, self.columns, rows * stored)

    def renamed(self, origins: Mapping[str, pa.Field]) -> Self:
        """Return the same under a table's names for the columns."""
        columns = {name: x.name for name, x in origins.items() if x.name in self.columns}
        return replace(self, columns=columns)

    def bytes_a_row(self, column: str) -> int:
        """Return what decoding adds to a row, in the column's widest batch."""
        if (name := self.columns[column]) not in self._measured:
            # Each look parses the footer, so a job that asks for many gets the rest at once.
            is_alone = len(self._measured) < _MEASURED_ALONE
            names = {name} if is_alone else {*self.columns.values()} - {*self._measured}
            with self.location.reporting(SourceError, "read"), open_file(self.location) as opened:
                self._measured.update(_measure(opened, names))
        return self._measured[name]


def widest_among(files: Iterable[Repeats | None], column: str) -> int:
    """Return the most that decoding adds to a row of the column, in any of a lake's files.

    Small files can swell a batch only together, so one is measured for each batch they could fill.
    """
    measured, most = [], 0
    for file in files:
        if file and column in file.columns and (most := most + file.most) >= 8 * TUNING.batch_cells:
            measured.append(file)
            most = 0
    if len(measured) < 2:
        return sum(file.bytes_a_row(column) for file in measured)
    with ThreadPoolExecutor(_MEASURING_THREADS) as pool:
        return max(pool.map(Repeats.bytes_a_row, measured, repeat(column)))


def open_file(location: Location) -> Any:
    """Open a file without fsspec's read-ahead, which would fetch columns that are not needed."""
    return pa.OSFile(location.path) if location.remote is None else location.open(cache_type="none")


def shortest(rows: int) -> int:
    """Return the bytes of a value that, repeated in so many rows, would fill a batch."""
    return max(LONG_BYTES, 8 * TUNING.batch_cells // max(rows, 1))


def _measure(opened: Any, names: set[str]) -> dict[str, int]:
    file, widest = pq.ParquetFile(opened), Counter[int]()
    metadata, paths = file.metadata, file.reader.column_paths
    leaves = [leaf for leaf in _text_leaves(metadata) if paths[leaf][0] in names]
    for _, leaf, group in _suspects(metadata, leaves):
        is_text = metadata.schema.column(leaf).logical_type.type == "STRING"
        if not (is_text and _has_only_short_words(opened, metadata.row_group(group).column(leaf))):
            widest[leaf] = max(widest[leaf], _widest(opened, metadata, leaf, group))
    found = dict.fromkeys(names, 0)
    for leaf, size in widest.items():
        found[paths[leaf][0]] += size
    return found


def _text_leaves(metadata: pq.FileMetaData) -> list[int]:
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    return [number for number, leaf in enumerate(leaves) if leaf.physical_type == "BYTE_ARRAY"]


def _suspects(metadata: pq.FileMetaData, leaves: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the room, leaf and row group of each chunk that may hold a long repeated value."""
    for number in range(metadata.num_row_groups) if leaves else ():
        group = metadata.row_group(number)
        for leaf in leaves if group.num_rows else ():
            if (room := _room(group.column(leaf))) >= LONG_BYTES:
                yield room, leaf, number


def _room(chunk: pq.ColumnChunkMetaData) -> int:
    """Estimate the most bytes that a repeated value can have.

    The least and the greatest value are no guide, since a long one may lie between them.
    """
    whole = int(chunk.total_uncompressed_size)
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value repeats the start of the one before.
        return whole
    if not any("DICTIONARY" in name for name in chunk.encodings):
        return 0
    dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    if dictionary <= 0:  # The writer did not say where it ends.
        return whole
    codes = chunk.total_compressed_size - dictionary - chunk.num_values // _PAGE_OVERHEAD
    return whole - max(int(codes), 0)


def _has_only_short_words(opened: Any, chunk: pq.ColumnChunkMetaData) -> bool:
    """Return True if the bytes of a chunk's dictionary show that it holds no long text.

    Each word follows its length, which has zero bytes, and text has none. PyArrow would hash every
    word to give us the dictionary, which adds 30% to the time of a fit of a click log.
    """
    start = chunk.dictionary_page_offset
    if not (start and start < chunk.data_page_offset and _can_give_codes(chunk)):
        return False
    opened.seek(start)
    page = opened.read(chunk.data_page_offset - start)
    if not (header := _DICTIONARY_HEADER.match(page)) or chunk.compression not in _CODECS:
        return False
    size, stored = map(_thrift_integer, header.groups())
    words = page[-stored:]
    if chunk.compression != "UNCOMPRESSED":
        words = pa.decompress(words, size, chunk.compression)
    block = LONG_BYTES // 2  # Any long word covers a whole block.
    blocks = np.frombuffer(words, np.uint8, len(words) // block * block).reshape(-1, block)
    return not blocks.min(axis=1).any()


def _thrift_integer(encoded: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(encoded)) >> 1


def _widest(opened: Any, metadata: pq.FileMetaData, leaf: int, group: int) -> int:
    """Return the bytes a row in a chunk's widest batch, or 0 if they are ordinary.

    Only codes are read, and if the dictionary has no long value, only the first few.
    """
    chunk, widest = metadata.row_group(group).column(leaf), 0
    stored = chunk.total_uncompressed_size // metadata.row_group(group).num_rows
    has_codes = _can_give_codes(chunk)
    file = pq.ParquetFile(
        opened,
        metadata=metadata,
        read_dictionary=[chunk.path_in_schema] if has_codes else None,
        buffer_size=TUNING.local_buffer_bytes,
        pre_buffer=False,
    )
    rows = TUNING.batch_cells // (stored + 1) + 1
    if not has_codes:
        rows = min(rows, max(8 * TUNING.batch_cells // _room(chunk), _FEWEST_DECODED))
    words = 0
    for batch in file.reader.iter_batches(
        min(rows, TUNING.encoded_rows), [group], [leaf], use_threads=False
    ):
        if not pa.types.is_dictionary((codes := _leaf_of(batch.column(0))).type):
            widest = max(widest, codes.nbytes // len(batch))
            continue
        lengths = _lengths(codes.dictionary)
        # A dictionary grows only if the file stores values in full, and those hide nothing.
        if len(lengths) > 0 and (lengths.max() < LONG_BYTES or 0 < words < len(lengths)):
            break
        words = len(lengths)
        widest = max(widest, int(lengths[codes.indices.drop_null().to_numpy()].sum()) // len(batch))
    return widest if widest >= max(LONG_BYTES, 4 * stored) else 0


def _leaf_of(array: Any) -> Any:
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array


def _lengths(values: pa.Array) -> np.ndarray:
    import pyarrow.compute as pc  # It is slow to import, and most commands never need it.

    return np.asarray(pc.binary_length(values))


def _can_give_codes(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return False for text that is stored as differences, which PyArrow gives only in full."""
    return {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def _may_need_33_bits(chunk: pq.ColumnChunkMetaData) -> bool:
    if chunk.physical_type != "INT32" or "DELTA_BINARY_PACKED" not in chunk.encodings:
        return False
    ends = chunk.statistics
    if not (ends and ends.has_min_max):
        return True
    # Unsigned numbers are stored as signed ones, so their ends may come in the wrong order.
    return not 0 <= ends.max_raw - ends.min_raw < 2**31


def _is_heavy(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether a chunk is too large for codes. PyArrow would hold every distinct value."""
    return bool(chunk.total_uncompressed_size > max(8 * chunk.num_values, _HEAVY_BYTES))
