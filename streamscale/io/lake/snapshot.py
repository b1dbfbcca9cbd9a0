"""Which files a lake has, and which of them a filter rules out before any is opened."""

from collections.abc import Callable, Mapping, Sequence

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import polars_schema
from streamscale.base.columns import is_text
from streamscale.base.storage import Location
from streamscale.errors import UsageError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.read import Csv
from streamscale.io.filter import Where
from streamscale.io.ipc import Ipc
from streamscale.io.jsonl import JsonLines
from streamscale.io.lake import hive
from streamscale.io.lake.files import Entry, FileFormat
from streamscale.io.lake.listing import ARRAY_FORMATS, find
from streamscale.io.parquet.read import Parquet
from streamscale.io.source import Hints, TableVersion
from streamscale.io.tables.ranges import Ranges, compared_with_numbers, within_ranges


class Snapshot:
    """The files of a lake at one moment, with their partition keys. A subclass lists them."""

    root: Location
    version: TableVersion | None = None  # A folder has none.
    schema: pa.Schema | None = None  # A table's is final: see `TableParquet`. A folder has none.
    formats: Mapping[str, FileFormat]  # The reader for each `Entry.format`.
    _entries: Sequence[Entry]
    _keys: pl.DataFrame  # A row of partition values for each entry.
    _ranges: Callable[[str], Ranges | None] | None = None  # The bounds of a column, if logged.

    @property
    def names(self) -> frozenset[str]:
        return frozenset(entry.name for entry in self._entries)

    def files(self, where: Where | None) -> list[Entry]:
        """Return, in a fixed order, at least the files that may hold a row that passes."""
        entries, keys = self._entries, self._keys
        if where is None or not entries:
            return list(entries)
        possible = (
            where.may_match(keys) if keys.width else pl.repeat(True, len(entries), eager=True)
        )
        if self._ranges is not None:
            possible &= within_ranges(where, self._ranges)
        # With no match, one file still gives the schema; the filter then drops its rows.
        return [entries[number] for number in possible.arg_true().to_list() or [0]]

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        """Return a row of partition values for each file, given the columns that the files hold."""
        numbers = {entry.name: number for number, entry in enumerate(self._entries)}
        keys = self._keys
        return keys[[numbers[file.name] for file in files]] if keys.width else keys


class FolderSnapshot(Snapshot):
    """The files that plain paths lead to, with partition keys from their folders' names."""

    def __init__(self, places: Sequence[Location], hints: Hints, csv: CsvOptions | None) -> None:
        self.root, self._entries = find(places, as_csv=csv is not None)
        self.formats = {
            "parquet": Parquet(),
            "ipc": Ipc(),
            "jsonl": JsonLines(),
            "csv": Csv(csv or CsvOptions()),
        }
        self._folders = [hive.parse(entry.name) for entry in self._entries]
        self._hints, self._keys = hints, hive.typed(self._folders, hints)
        self.holds_arrays = self._entries[0].format in ARRAY_FORMATS

    def files(self, where: Where | None) -> list[Entry]:
        if where is not None:
            self._read_as_compared(where)
        return super().files(where)

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        # A key that the files also store takes its type from them.
        if not set(stored.names).isdisjoint(self._keys.columns):
            self._keys = hive.typed(self._folders, {**self._hints, **polars_schema(stored)})
        return super().keys(files, stored)

    def _read_as_compared(self, where: Where) -> None:
        """Read as numbers the keys that the filter compares with one.

        Otherwise `shard <> 3` would let the folder `shard=0003` pass.
        """
        texts = {key.name for key in self._keys if key.dtype == pl.String}
        if not (texts and (names := texts & compared_with_numbers(where.expression()))):
            return
        numbers = dict.fromkeys(names, pl.Float64())
        keys = hive.typed(self._folders, {**self._hints, **numbers})
        for name in sorted(names):
            if keys.schema[name].is_numeric() and is_text(self._hints.get(name, pl.Null())):
                raise UsageError(
                    f"The filter compares {name!r} with a number, but it was fitted as text. "
                    f"Quote the value, as in {name} = '{self._keys[name].drop_nulls()[0]}'."
                )
        self._hints, self._keys = {**self._hints, **numbers}, keys
