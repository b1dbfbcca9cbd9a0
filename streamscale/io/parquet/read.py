"""The reader of Parquet files, and what it learns from their footers."""

import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import IO, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.base.storage import Location
from streamscale.io.lake.files import Entry, Footer, fingerprint
from streamscale.io.parquet import chunks, decode
from streamscale.io.parquet.decode import READING, read_groups
from streamscale.io.spark import types
from streamscale.runtime.tuning import TUNING

_NUMBER = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# This matches the file's rows, and then one row group: its columns, bytes, rows and place.
_ONE_GROUP = re.compile(
    rb"\x00\x16(?P<rows>%b)\x19\x1c.*\x00\x16(?P<stored>%b)\x16(?P=rows)(?:[\x14\x16\x26]%b){0,3}\x00"
    % (_NUMBER, _NUMBER, _NUMBER),
    re.DOTALL,
)
# A page's header starts with its type and its two sizes. A fourth integer is its checksum.
_CHECKED_PAGE = re.compile(rb"PAR1(?:\x15%b){3}\x15" % _NUMBER)

FOOTER_KEY = b"streamscale"  # A file that streamscale wrote records its origin under this key.
NARROW_KEYS = "int32_keys"
_PAGE_HEADER_BYTES = 1 << 12  # With its statistics, a header can make a few short values look long.


class Parquet:
    """The reader of the Parquet format."""

    def inspect(self, entry: Entry) -> Footer:
        with entry.location.open(cache_type="none") as opened:
            tail, template = _tail_of(opened, entry.size), _LATEST.template
            # PyArrow decodes all remote files, so they are spared the request.
            has_checksums = entry.location.remote is None and _has_checksums(opened)
        if template and (found := template.measure(tail)) and _is_tiny(entry, *found):
            like = template.footer
            repeats = like.repeats and like.repeats.of_like_file(entry.location, *found)
            return replace(
                like,
                groups=found[:1],
                fingerprint=fingerprint(tail),
                repeats=repeats,
                has_checksums=has_checksums,
            )
        file = pq.ParquetFile(pa.BufferReader(tail), **READING)
        metadata = file.metadata
        groups = tuple(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
        serialized = file.schema_arrow.remove_metadata().serialize().to_pybytes()
        notes = metadata.metadata or {}
        described, narrow = notes.get(types.SCHEMA_KEY), _narrow_keys(notes.get(FOOTER_KEY))
        schema, plain = _interned(serialized, described, _int96_leaves(metadata.schema))
        if metadata.num_rows != sum(groups):  # Polars would trust the wrong total.
            plain = frozenset()
        is_large = entry.size > TUNING.measured_file_bytes and any(groups)
        sizes = _bytes_a_row(file, groups.index(max(groups))) if is_large else {}
        is_one_group = groups == (metadata.num_rows,)
        stored = metadata.row_group(0).total_byte_size if is_one_group else 0
        is_tiny = is_one_group and _is_tiny(entry, metadata.num_rows, stored)
        hidden = _hidden_bytes(file, groups, sizes)
        repeats = chunks.Repeats.of(entry.location, file, is_tiny=is_tiny)
        mark = fingerprint(tail)
        footer = Footer(
            schema,
            groups,
            mark,
            sizes,
            hidden,
            repeats,
            plain=plain,
            has_checksums=has_checksums,
            narrow_keys=narrow,
        )
        if is_tiny:
            _LATEST.template = FooterTemplate.of(footer, tail, stored)
        return footer

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        with chunks.open_file(entry.location) as opened:
            yield from read_groups(opened, entry.location, footer, groups, wanted, rows)


def read_tail(location: Location, size: int) -> bytes:
    """Return the footer and some of the last values, which tell apart files with equal footers."""
    with location.open(cache_type="none") as file:
        return _tail_of(file, size)


def _tail_of(file: IO[bytes], size: int) -> bytes:
    file.seek(max(size - 2 * TUNING.fingerprint_bytes, 0))
    tail = file.read()
    if tail.endswith(b"PARE"):
        raise ValueError("it is encrypted")
    if not tail.endswith(b"PAR1"):
        raise ValueError(
            "it does not end as a Parquet file does, so it is cut off or still being written"
        )
    wanted = min(int.from_bytes(tail[-8:-4], "little") + TUNING.fingerprint_bytes, size)
    if wanted > len(tail):
        file.seek(size - wanted)
        tail = file.read()
    return tail[-wanted:]


def _has_checksums(file: IO[bytes]) -> bool:
    """Judge by the first page, since a writer has one setting and the footer does not give it."""
    file.seek(0)
    return _CHECKED_PAGE.match(file.read(32)) is not None


class FooterTemplate(NamedTuple):
    """A parsed footer, which spares parsing those of like files.

    Parsing a footer takes as long as decoding a tiny file, and this saves 40% of the processor time
    of a fit of 2,000 such files. A footer holds, in Thrift's compact form, the schema, the count of
    rows, the row groups and the writer's notes. If the first and the last are the same bytes as
    `before` and `after`, and there is one row group, only two numbers are left to read.
    """

    footer: Footer
    before: bytes
    after: bytes

    @classmethod
    def of(cls, footer: Footer, tail: bytes, stored: int) -> Self | None:
        """Return a template, if PyArrow's own two numbers show beyond doubt where they lie."""
        thrift, rows = _thrift(tail), _encoded(footer.groups[0])
        marks = b"\x00\x16%b\x19\x1c" % rows, b"\x00\x16%b\x16%b" % (_encoded(stored), rows)
        if any(thrift.count(mark) != 1 for mark in marks):
            return None
        found = _ONE_GROUP.match(thrift, thrift.index(marks[0]))
        if found is None or found.start("stored") != thrift.index(marks[1]) + 2:
            return None
        return cls(footer, thrift[: found.start()], thrift[found.end() :])

    def measure(self, tail: bytes) -> tuple[int, int] | None:
        """Return the rows and uncompressed bytes of a file, or None if it does not match."""
        thrift = _thrift(tail)
        if not (thrift.startswith(self.before) and thrift.endswith(self.after)):
            return None
        found = _ONE_GROUP.fullmatch(thrift, len(self.before), len(thrift) - len(self.after))
        return found and (_decoded(found["rows"]), _decoded(found["stored"]))


class _Latest(threading.local):
    """The last template of each thread, which reads neighbouring files that are mostly alike."""

    template: FooterTemplate | None = None


_LATEST = _Latest()


def _is_tiny(entry: Entry, rows: int, stored: int) -> bool:
    """Return whether a file is too small to be measured, or to hide a batch of long values."""
    is_small, most = entry.size <= TUNING.measured_file_bytes, 8 * TUNING.batch_cells
    if stored >= chunks.LONG_BYTES * rows:  # Its rows are wide enough to hold long text.
        most //= TUNING.files_a_piece
    return is_small and rows > 0 and stored < min(chunks.shortest(rows), most)


def _narrow_keys(stamp: bytes | None) -> tuple[str, ...]:
    try:
        return tuple(map(str, json.loads(stamp)[NARROW_KEYS])) if stamp else ()
    except (ValueError, KeyError, TypeError):
        return ()


def _int96_leaves(schema: pq.ParquetSchema) -> frozenset[int]:
    if "int96" not in str(schema):  # This is much quicker than asking each column.
        return frozenset()
    return frozenset(n for n, leaf in enumerate(schema) if leaf.physical_type == "INT96")


@lru_cache(maxsize=64)
def _interned(
    serialized: bytes, described: bytes | None, instants: frozenset[int]
) -> tuple[pa.Schema, frozenset[str]]:
    """Return a schema and its plain columns. Files with equal schemas get the same objects."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    schema = types.noting_instants(schema, instants) if instants else schema
    schema = types.noting_types(schema, described) if described else schema
    return schema, decode.plain_columns(schema)


def _hidden_bytes(
    file: pq.ParquetFile, groups: tuple[int, ...], sizes: dict[str, int]
) -> dict[str, int]:
    """Return the bytes a row of the long values that `sizes` misses.

    `sizes` describes only the longest row group, and is empty for a small file.
    """
    metadata = file.metadata
    stored = [metadata.row_group(n).total_byte_size if rows else 0 for n, rows in enumerate(groups)]
    batch_bytes = 8 * TUNING.batch_cells
    is_heavy = sum(stored) > batch_bytes
    # Small files can swell a batch only together, and a piece holds a limited number of them.
    if not is_heavy and (sizes or sum(stored) <= batch_bytes // TUNING.files_a_piece):
        return {}
    heaviest = stored.index(max(stored))
    if sizes and heaviest == groups.index(max(groups)):
        return {}
    if not is_heavy and stored[heaviest] < chunks.LONG_BYTES * groups[heaviest]:
        return {}
    return {
        name: size
        for name, size in _bytes_a_row(file, heaviest, texts_only=not is_heavy).items()
        if size >= max(chunks.LONG_BYTES, 4 * sizes.get(name, 0))
        if size * groups[heaviest] > _PAGE_HEADER_BYTES
    }


def _bytes_a_row(file: pq.ParquetFile, group: int, *, texts_only: bool = False) -> dict[str, int]:
    """Return the stored bytes a row of text and nested columns, whose types give no size."""
    stored, sizes = file.metadata.row_group(group), Counter[str]()
    for leaf, path in enumerate(file.reader.column_paths):
        chunk = stored.column(leaf)
        if texts_only and chunk.physical_type != "BYTE_ARRAY":
            continue
        if len(path) > 1:
            size = max(8 * chunk.num_values, chunk.total_uncompressed_size)
            sizes[path[0]] += size // stored.num_rows
        elif chunk.physical_type == "BYTE_ARRAY":
            sizes[path[0]] += chunk.total_uncompressed_size // stored.num_rows
    return dict(sizes)


def _thrift(tail: bytes) -> bytes:
    size = int.from_bytes(tail[-8:-4], "little")
    return tail[-8 - size : -8] if size + 8 <= len(tail) else b""


def _encoded(number: int) -> bytes:
    """Encode an integer as Thrift does, with the sign in the lowest bit and seven bits a byte."""
    *more, last = (2 * number >> shift & 127 for shift in range(0, number.bit_length() + 1, 7))
    return bytes([*(digit | 128 for digit in more), last])


def _decoded(digits: bytes) -> int:
    number = sum((digit & 127) << 7 * place for place, digit in enumerate(digits))
    return (number >> 1) ^ -(number & 1)
