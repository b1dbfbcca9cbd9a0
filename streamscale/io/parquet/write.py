"""Writing a part as a Parquet file, which appears only when whole and records its origin."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.arrow import empty_table, without_views
from streamscale.base.storage import Location
from streamscale.errors import UsageError, WriteError, suggest
from streamscale.io.claims import displaced
from streamscale.io.parquet.read import FOOTER_KEY, NARROW_KEYS
from streamscale.io.source import Source
from streamscale.io.spark.types import footer_for, without_notes
from streamscale.io.writer.origins import origin_of
from streamscale.io.writer.sink import Part
from streamscale.runtime.executor import hand_over
from streamscale.runtime.tuning import TUNING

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
        "dictionary_pagesize_limit": TUNING.dictionary_bytes,
        "write_batch_size": TUNING.encoded_rows,
        "max_rows_per_page": TUNING.page_rows,
    }
    types = first.schema.types
    if any(dtype.num_fields for dtype in types):  # Leaves have names of their own.
        return options
    # In a short table, looking at the values would take longer than writing them.
    is_short = len(first) < TUNING.glimpse_rows * (4 if len(types) > TUNING.many_columns else 1)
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
    glimpse = column.slice(0, TUNING.glimpse_rows)
    if (dtype == pa.int64() or pa.types.is_timestamp(dtype)) and _rises(glimpse):
        return "delta"
    distinct = _distinct_values(glimpse)
    if dtype == pa.int32() and _are_many_codes(glimpse, distinct):
        return "delta"
    return "dictionary" if distinct <= TUNING.dictionary_bytes // 8 else "plain"


def _are_many_codes(glimpse: pa.ChunkedArray, distinct: float) -> bool:
    """Packing their bits takes half the time of a dictionary, and about the same room."""
    import pyarrow.compute as pc

    if distinct < TUNING.glimpse_rows // 2:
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


class WrittenFile(NamedTuple):
    name: str
    rows: int


@dataclass(frozen=True, eq=False)
class ParquetFiles:
    """Writes only while the file `permit` exists, since workers can outlive their job."""

    folder: Location
    permit: Location
    schema: pa.Schema
    stamp: dict[str, object]
    compression: Compression

    def write(self, part: Part, tables: Iterable[pa.Table]) -> WrittenFile:
        self.check_permit()
        with creating(self.folder / part.name, self.check_permit) as file:
            coded, notes = map(self._with_one_dictionary, tables), partial(self._footer, part)
            footer = encode(file, coded, self.schema, self.compression, notes)
        return WrittenFile(part.name, footer.num_rows)

    def check_permit(self) -> None:
        with self.folder.reporting(WriteError, "write to"):
            try:
                self.permit.fs.cat_file(self.permit.path)  # `exists` may answer from a cache.
            except FileNotFoundError:
                raise displaced(self.folder) from None

    def _with_one_dictionary(self, table: pa.Table) -> pa.Table:
        """At a second dictionary in a row group, PyArrow would spell the codes out."""
        if table.schema.equals(self.schema):
            return table
        for place, (column, declared) in enumerate(zip(table.columns, self.schema, strict=True)):
            is_coded = column.type != declared.type
            if is_coded and column.num_chunks > 1:
                table = table.set_column(place, table.field(place), column.unify_dictionaries())
        return table

    def _footer(self, part: Part) -> dict[bytes, str | bytes]:
        # Readers reject side files, so what resuming needs goes in each file's own footer.
        return {FOOTER_KEY: json.dumps(self.stamp | origin_of(part)), **self._schema_notes}

    @cached_property
    def _schema_notes(self) -> dict[bytes, str | bytes]:
        return {
            # Text that passed through as dictionary codes is declared as the text that it was.
            b"ARROW:schema": b64encode(without_notes(self.schema).serialize().to_pybytes()),
            **footer_for(self.schema),
        }


def encode(
    file: IO[bytes],
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    compression: Compression,
    notes: Callable[[], dict[bytes, str | bytes]],
) -> pq.FileMetaData:
    """Write the tables as Parquet, and then `notes` in its footer, which is given back."""
    footers: list[pq.FileMetaData] = []

    def start(first: pa.Table) -> pq.ParquetWriter:
        options = page_options(first, compression) | {"metadata_collector": footers}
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


def _writable(table: pa.Table) -> pa.Table:
    """PyArrow cannot write views of text that are nested."""
    for place in [place for place, dtype in enumerate(table.schema.types) if dtype.num_fields]:
        if (plain := without_views(table.field(place))) != table.field(place):
            table = table.set_column(place, plain, table.column(place).cast(plain.type))
    return table


def note_on_keys(source: Source, written: pa.Schema) -> dict[str, object]:
    """For the stamp: a folder's name does not tell an integer's width."""
    in_folders = [key for key in source.partition_keys if key not in written.names]
    narrow = [key for key in in_folders if source.schema[key] == pl.Int32]
    return {NARROW_KEYS: narrow} if narrow else {}


@contextmanager
def creating(place: Location, last_check: Callable[[], None] = lambda: None) -> Iterator[IO[bytes]]:
    """A local file is synced and named as an errand: that wait is a fifth of a write's time."""
    with ExitStack() as stack:
        stack.enter_context(place.reporting(WriteError, "write"))
        yield stack.enter_context(place.create(_open_natively, last_check=last_check))
        if place.remote is None:  # An upload would hold on to its buffer.
            hand_over(stack.pop_all().close)


def _open_natively(path: str) -> Any:
    """Through a Python file, every page would be copied under the GIL."""
    return pa.OSFile(path, "wb")
