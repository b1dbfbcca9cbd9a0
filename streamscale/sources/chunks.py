"""Parquet's column chunks, each of which is one column of one row group."""

from collections.abc import Collection, Iterator

import pyarrow.parquet as pq

_HEAVY_BYTES = 1 << 22


def chunks_of(
    metadata: pq.FileMetaData, groups: range, columns: Collection[str]
) -> Iterator[pq.ColumnChunkMetaData]:
    """Of columns that are not nested."""
    schema, wanted = metadata.schema, set(columns)
    leaves = [leaf for leaf in range(len(schema)) if schema.column(leaf).path in wanted]
    return (metadata.row_group(group).column(leaf) for group in groups for leaf in leaves)


def can_give_codes(chunk: pq.ColumnChunkMetaData) -> bool:
    """PyArrow cannot if text is stored as differences, as Parquet's version 2 allows."""
    return {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def may_need_33_bits(chunk: pq.ColumnChunkMetaData) -> bool:
    """DuckDB lets the differences between 32-bit integers outgrow them, which PyArrow refuses."""
    if chunk.physical_type != "INT32" or "DELTA_BINARY_PACKED" not in chunk.encodings:
        return False
    ends = chunk.statistics
    if not (ends and ends.has_min_max):
        return True
    # Unsigned numbers are stored as signed ones, so their ends may come in the wrong order.
    return not 0 <= ends.max_raw - ends.min_raw < 2**31


def readable_as_codes(columns: list[str], metadata: pq.FileMetaData, groups: range) -> list[str]:
    chunks = chunks_of(metadata, groups, columns)
    spelled = {x.path_in_schema for x in chunks if _is_heavy(x) or not can_give_codes(x)}
    return [name for name in columns if name not in spelled]


def _is_heavy(chunk: pq.ColumnChunkMetaData) -> bool:
    """To give codes, PyArrow holds every distinct value of a chunk."""
    return bool(chunk.total_uncompressed_size > max(8 * chunk.num_values, _HEAVY_BYTES))
