"""Writing a part as a Parquet file, which appears only when whole and records its origin."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core import spark
from streamscale.core.claims import displaced
from streamscale.core.errands import hand_over
from streamscale.core.errors import WriteError
from streamscale.core.interop import empty_table
from streamscale.core.nesting import without_views
from streamscale.core.storage import Location
from streamscale.sinks.base import Part
from streamscale.sinks.origins import origin_of
from streamscale.sinks.pages import Compression, page_options
from streamscale.sources import Source
from streamscale.sources.parquet import FOOTER_KEY, NARROW_KEYS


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
            b"ARROW:schema": b64encode(spark.without_notes(self.schema).serialize().to_pybytes()),
            **spark.footer_for(self.schema),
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
