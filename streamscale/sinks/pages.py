"""How the values in a Parquet file's pages are encoded and compressed."""

from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from streamscale.core.budget import BUDGET
from streamscale.core.errors import UsageError, suggest

_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")
_WIDE_NUMBERS = pa.float64(), pa.float32(), pa.int64(), pa.int32()
_Encoding: TypeAlias = Literal["dictionary", "delta", "plain"]


class Compression(NamedTuple):
    codec: str
    level: int | None

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """A codec, perhaps with a level, as in `zstd:9`."""
        name, _, level = str(text).lower().partition(":")
        name = "uncompressed" if name == "none" else name
        if name not in _CODECS:
            raise UsageError(f"The compression {text!r} is not known. {suggest(name, _CODECS)}")
        if not level:  # zstd's level 1 is a quarter faster than its default, for files 4% larger.
            return cls("none" if name == "uncompressed" else name, 1 if name == "zstd" else None)
        has_levels = name != "uncompressed" and pa.Codec.supports_compression_level(name)
        highest = pa.Codec.maximum_compression_level(name) if has_levels else 0
        if not (level.isdecimal() and 1 <= int(level) <= highest):
            raise UsageError(f"The compression {name} has no level {level!r}.")
        return cls(name, int(level))


def page_options(first: pa.Table, compression: Compression) -> dict[str, Any]:
    """Arguments for a `ParquetWriter`, chosen on the first rows that it is to write."""
    options = {
        "compression": compression.codec,
        "compression_level": compression.level,
        "dictionary_pagesize_limit": BUDGET.dictionary_bytes,
        "write_batch_size": BUDGET.encoded_rows,
        "max_rows_per_page": BUDGET.page_rows,
    }
    types = first.schema.types
    if any(dtype.num_fields for dtype in types):  # Leaves have names of their own.
        return options
    # In a short table, looking at the values would take longer than writing them.
    is_short = len(first) < BUDGET.glimpse_rows * (4 if len(types) > BUDGET.many_columns else 1)
    kinds = map(_by_type, types) if is_short else map(_by_values, first.columns)
    chosen = dict(zip(first.column_names, kinds, strict=True))
    return options | {
        "use_dictionary": [name for name, kind in chosen.items() if kind == "dictionary"],
        "column_encoding": {
            name: "DELTA_BINARY_PACKED" for name, kind in chosen.items() if kind == "delta"
        },
    }


def _by_type(dtype: pa.DataType) -> _Encoding:
    return "plain" if _is_wide_number(dtype) else "dictionary"


def _is_wide_number(dtype: pa.DataType) -> bool:
    return dtype in _WIDE_NUMBERS or pa.types.is_timestamp(dtype)


def _by_values(column: pa.ChunkedArray) -> _Encoding:
    """PyArrow would try a dictionary on every column, which wastes time on most numbers."""
    dtype = column.type
    if not (_is_wide_number(dtype) or dtype in (pa.string(), pa.large_string(), pa.string_view())):
        return "dictionary"
    glimpse = column.slice(0, BUDGET.glimpse_rows)
    if (dtype == pa.int64() or pa.types.is_timestamp(dtype)) and _rises(glimpse):
        return "delta"
    distinct = _distinct_values(glimpse)
    if dtype == pa.int32() and _are_many_codes(glimpse, distinct):
        return "delta"
    return "dictionary" if distinct <= BUDGET.dictionary_bytes // 8 else "plain"


def _are_many_codes(glimpse: pa.ChunkedArray, distinct: float) -> bool:
    """Packing their bits takes half the time of a dictionary, and about the same room."""
    import pyarrow.compute as pc

    if distinct < BUDGET.glimpse_rows // 2:
        return False
    ends = pc.min_max(glimpse).as_py()
    return bool(ends["max"] - ends["min"] < 32 * distinct)


def _rises(glimpse: pa.ChunkedArray) -> bool:
    """As ids and times do, whose differences take a few bits each."""
    import pyarrow.compute as pc  # Slow to import, and most commands never need it.

    never_falls = pc.all(pc.less_equal(glimpse[:-1], glimpse[1:]), skip_nulls=False).as_py()
    return bool(never_falls) and not glimpse[0].equals(glimpse[-1])


def _distinct_values(glimpse: pa.ChunkedArray) -> float:
    """Of the whole column, by Chao's estimate from the values seen once and twice (1984)."""
    counts = np.from_dlpack(glimpse.value_counts().field("counts"))
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(len(counts) + once * (once - 1) / (2 * (twice + 1)))
