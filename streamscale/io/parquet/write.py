"""Encoding tables as a Parquet file, with an encoding chosen for each column."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.arrays import Array
from streamscale.base.arrow import empty_table, without_views
from streamscale.base.storage import Location
from streamscale.errors import UsageError, WriteError, suggest
from streamscale.runtime.tuning import TUNING

_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")
_WIDE_NUMBERS = pa.float64(), pa.float32(), pa.int64(), pa.int32()
_LIGHTEST = -1  # At this level zstd still finds repeats, but gives no byte a shorter code.
_Encoding: TypeAlias = Literal["dictionary", "delta", "plain"]

# A `Defer` takes a function that finishes a file, and runs that function on another thread.
Defer: TypeAlias = Callable[[Callable[[], None]], None]


class Compression(NamedTuple):
    codec: str
    level: int | None

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Parse a codec, which may have a level, as in `zstd:9`."""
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


@contextmanager
def creating(
    place: Location, defer: Defer | None, last_check: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    """Open a file that appears only when whole, by way of `Location.create`.

    With `defer`, another thread syncs, checks and renames a local file. That file may therefore
    still lack its name when the block ends.
    """
    with ExitStack() as stack:
        stack.enter_context(place.reporting(WriteError, "write"))
        yield stack.enter_context(place.create(_open_natively, last_check=last_check))
        if defer and place.remote is None:  # An upload would hold on to its buffer.
            defer(stack.pop_all().close)


def encode(
    file: IO[bytes],
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    compression: Compression,
    notes: Callable[[], dict[bytes, str | bytes]],
    *,
    packs_differences: bool = True,
) -> pq.FileMetaData:
    """Write the tables as Parquet, with `notes` in the footer, and return that footer.

    `packs_differences` says whether integers may be stored as DELTA_BINARY_PACKED.
    """
    footers: list[pq.FileMetaData] = []

    def start(first: pa.Table) -> pq.ParquetWriter:
        options = _page_options(first, compression, packs_differences) | {
            "metadata_collector": footers
        }
        return pq.ParquetWriter(file, first.schema, store_schema=False, **options)

    writer = None
    try:
        for table in map(_writable, filter(len, tables)):
            writer = writer or start(table)
            writer.write_table(table)
            del table
        writer = writer or start(empty_table(schema))
        writer.add_key_value_metadata(notes())
    except BaseException:
        with suppress(Exception):  # Closing would fail too, and hide the cause.
            if writer is not None:
                writer.close()
        raise
    writer.close()
    return footers[0]


def _page_options(
    first: pa.Table, compression: Compression, packs_differences: bool
) -> dict[str, Any]:
    """Return arguments for a `ParquetWriter`, chosen on the first rows that it is to write."""
    options: dict[str, Any] = {
        "compression": compression.codec,
        "compression_level": compression.level,
        "dictionary_pagesize_limit": TUNING.dictionary_bytes,
        "write_batch_size": TUNING.encoded_rows,
        "max_rows_per_page": TUNING.page_rows,
    }
    types = first.schema.types
    # The options below go by name, and the leaves of a nested column have names of their own.
    if any(dtype.num_fields for dtype in types):
        return options
    # In a short table, looking at the values would take longer than writing them.
    is_short = len(first) < TUNING.sampled_rows * (4 if len(types) > TUNING.many_columns else 1)
    # Only zstd packs runs of plain values both as well as a dictionary does, and faster.
    packs_runs = compression.codec == "zstd"
    kinds = (
        (_by_type(dtype, packs_runs) for dtype in types)
        if is_short
        else (_by_values(column, packs_runs, packs_differences) for column in first.columns)
    )
    chosen = dict(zip(first.column_names, kinds, strict=True))
    if compression == ("zstd", 1) and not is_short:
        options["compression_level"] = {
            name: _LIGHTEST if kind == "plain" and _is_noise(column) else 1
            for (name, kind), column in zip(chosen.items(), first.columns, strict=True)
        }
    return options | {
        "use_dictionary": [name for name, kind in chosen.items() if kind == "dictionary"],
        "column_encoding": {
            name: "DELTA_BINARY_PACKED" for name, kind in chosen.items() if kind == "delta"
        },
    }


def _by_type(dtype: pa.DataType, packs_runs: bool) -> _Encoding:
    is_plain = _is_wide_number(dtype) or (packs_runs and dtype == pa.uint8())
    return "plain" if is_plain else "dictionary"


def _is_wide_number(dtype: pa.DataType) -> bool:
    return dtype in _WIDE_NUMBERS or pa.types.is_timestamp(dtype)


def _by_values(column: pa.ChunkedArray, packs_runs: bool, packs_differences: bool) -> _Encoding:
    """Choose an encoding. PyArrow would try a dictionary always, and waste time on most numbers."""
    dtype, glimpse = column.type, column.slice(0, TUNING.sampled_rows)
    if packs_runs and dtype == pa.uint8():
        return "plain" if _is_mostly_zero(glimpse) else "dictionary"
    if not (_is_wide_number(dtype) or dtype in (pa.string(), pa.large_string(), pa.string_view())):
        return "dictionary"
    is_long = dtype == pa.int64() or pa.types.is_timestamp(dtype)
    if packs_differences and is_long and _rises(glimpse):
        return "delta"
    counts = np.from_dlpack(glimpse.value_counts().field("counts"))
    if packs_runs and pa.types.is_floating(dtype) and _are_ends_or_new(counts):
        return "plain"
    distinct = _distinct_values(counts)
    if packs_differences and dtype == pa.int32() and _are_many_codes(glimpse, distinct):
        return "delta"
    return "dictionary" if distinct <= TUNING.dictionary_bytes // 8 else "plain"


def _is_noise(column: pa.ChunkedArray) -> bool:
    """Return whether these are numbers that zstd would shrink by less than an eighth.

    Sparing it that takes a seventh off the encoding of the reference lake, whose files grow by 4%.
    """
    if not _is_wide_number(column.type):
        return False
    stored = _bytes_of(column.slice(0, TUNING.sampled_rows))
    return 0 < len(stored) * 7 / 8 < len(pa.Codec("zstd", 1).compress(stored))


def _is_mostly_zero(glimpse: pa.ChunkedArray) -> bool:
    """Return whether this is like an indicator. Plain ones take a third of a dictionary's time."""
    stored = _bytes_of(glimpse)  # Arrow would give up the GIL for each of thousands of columns.
    return len(stored) - stored.count(0) <= len(glimpse) // 8


def _bytes_of(numbers: pa.ChunkedArray) -> bytes:
    """Return the bytes of the numbers that are not null."""
    width, present = numbers.type.byte_width, numbers.drop_null() if numbers.null_count else numbers
    chunks = filter(len, present.chunks)
    return b"".join(x.buffers()[1].slice(x.offset * width, len(x) * width) for x in chunks)


def _are_ends_or_new(counts: Array) -> bool:
    """Return whether the values are like a ramp's: but for its two ends, they seldom repeat.

    Such a column takes 30% less time plain than with a dictionary, and no more room.
    """
    others = np.sort(counts)[:-2]
    is_flag = len(counts) == 2
    return not is_flag and bool(others.sum() <= len(others) * 17 / 16)


def _are_many_codes(glimpse: pa.ChunkedArray, distinct: float) -> bool:
    """Return whether these are many small integers, which pack in half a dictionary's time."""
    import pyarrow.compute as pc

    if distinct < TUNING.sampled_rows // 2:
        return False
    ends = pc.min_max(glimpse).as_py()
    return bool(ends["max"] - ends["min"] < 32 * distinct)


def _rises(glimpse: pa.ChunkedArray) -> bool:
    """Return whether the values rise, as ids and times do, so that differences take few bits."""
    import pyarrow.compute as pc  # Slow to import, and most commands never need it.

    never_falls = pc.all(pc.less_equal(glimpse[:-1], glimpse[1:]), skip_nulls=False).as_py()
    return bool(never_falls) and not glimpse[0].equals(glimpse[-1])


def _distinct_values(counts: Array) -> float:
    """Estimate a column's distinct values from those seen once and twice (Chao, 1984)."""
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(len(counts) + once * (once - 1) / (2 * (twice + 1)))


def _writable(table: pa.Table) -> pa.Table:
    """Cast nested views of text, which PyArrow cannot write, to plain text."""
    for place in [place for place, dtype in enumerate(table.schema.types) if dtype.num_fields]:
        if (plain := without_views(table.field(place))) != table.field(place):
            table = table.set_column(place, plain, table.column(place).cast(plain.type))
    return table


def _open_natively(path: str) -> Any:
    """Open a file in Arrow. Through a Python file, every page would be copied under the GIL."""
    return pa.OSFile(path, "wb")
