"""What a table records of each column in a file, by which its readers skip the file."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.nesting import children

_MOST_COLUMNS = 100  # Every reader parses the statistics of every file, so they are kept short.
_LONGEST_TEXT = 32
_LAST_CHARACTER = "\U0010ffff"


class ColumnStatistics(NamedTuple):
    """`bounds` hold every value but nulls and NaNs. Dates and times are in their integers."""

    nulls: int
    nans: int
    bounds: tuple[Any, Any] | None


def count_nans(table: pa.Table) -> Counter[str]:
    """Parquet's own statistics pass over them."""
    import pyarrow.compute as pc  # Slow to import, and most commands never need it.

    floats = [field.name for field in _described(table.schema) if pa.types.is_floating(field.type)]
    return Counter(
        {name: sum(chunk.true_count for chunk in pc.is_nan(table[name]).chunks) for name in floats}
    )


def statistics_of(
    footer: pq.FileMetaData, schema: pa.Schema, nans: Mapping[str, int]
) -> dict[str, ColumnStatistics]:
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    wanted = {field.name for field in _described(schema)}
    found, leaf = {}, 0
    for field in schema:
        if field.name in wanted:
            chunks = [group.column(leaf).statistics for group in groups]
            if all(chunk is not None and chunk.has_null_count for chunk in chunks):
                nulls = sum(chunk.null_count for chunk in chunks)
                bounds = _bounds([chunk for chunk in chunks if chunk.num_values], field.type)
                found[field.name] = ColumnStatistics(nulls, nans.get(field.name, 0), bounds)
        leaf += _leaves(field.type)
    return found


def _described(schema: pa.Schema) -> list[pa.Field]:
    return [field for field in schema if not field.type.num_fields][:_MOST_COLUMNS]


def _leaves(dtype: pa.DataType) -> int:
    return sum(_leaves(child.type) for child in children(dtype)) or 1


def _bounds(chunks: list[pq.Statistics], dtype: pa.DataType) -> tuple[Any, Any] | None:
    if not chunks or dtype == pa.large_binary() or not all(c.has_min_max for c in chunks):
        return None
    if pa.types.is_temporal(dtype):  # Python's own types stop at the year 9999.
        return min(chunk.min_raw for chunk in chunks), max(chunk.max_raw for chunk in chunks)
    low: str | float | Decimal = min(chunk.min for chunk in chunks)
    high: str | float | Decimal = max(chunk.max for chunk in chunks)
    if not (isinstance(low, str) and isinstance(high, str)):
        return low, high
    above = high[:_LONGEST_TEXT] + _LAST_CHARACTER
    return low[:_LONGEST_TEXT], above if len(high) > _LONGEST_TEXT and above > high else high
