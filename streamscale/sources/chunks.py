"""Parquet's column chunks, each of which is one column of one row group."""

from collections.abc import Collection, Iterator

import pyarrow.parquet as pq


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


def readable_as_codes(columns: list[str], metadata: pq.FileMetaData, groups: range) -> list[str]:
    chunks = chunks_of(metadata, groups, columns)
    spelled = {chunk.path_in_schema for chunk in chunks if not can_give_codes(chunk)}
    return [name for name in columns if name not in spelled]
