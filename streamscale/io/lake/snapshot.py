"""What is known of a lake and its files before any row is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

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
from streamscale.io.lake import hive
from streamscale.io.lake.files import Entry, FileFormat
from streamscale.io.lake.listing import find
from streamscale.io.parquet.read import Parquet
from streamscale.io.source import Hints, TableVersion
from streamscale.io.tables.ranges import Ranges, compared_with_numbers, within_ranges

AnyEntry = TypeVar("AnyEntry", bound=Entry)


class Snapshot(Protocol):
    root: Location
    version: TableVersion | None  # A folder has none.
    names: frozenset[str]  # Of all its files.
    schema: pa.Schema | None  # A table's is final: see `TableParquet`. A folder has none.
    formats: Mapping[str, FileFormat]  # The reader for each `Entry.format`.

    def files(self, where: Where | None) -> list[Entry]:
        """In a fixed order, and at least those that may hold a row that passes."""

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        """A row of partition values for each file, given the columns that the files hold."""


def pruned(
    entries: list[AnyEntry],
    keys: pl.DataFrame,
    where: Where | None,
    ranges: Callable[[str], Ranges | None] | None = None,
) -> list[AnyEntry]:
    if where is None or not entries:
        return entries
    possible = where.may_match(keys) if keys.width else pl.repeat(True, len(entries), eager=True)
    if ranges is not None:
        possible &= within_ranges(where, ranges)
    # With no match, one file still gives the schema; the filter then drops its rows.
    return [entries[number] for number in possible.arg_true().to_list() or [0]]


def keys_of(files: Sequence[Entry], entries: Sequence[Entry], keys: pl.DataFrame) -> pl.DataFrame:
    """`keys` has a row for each of `entries`, of which `files` are some."""
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    return keys[[numbers[file.name] for file in files]] if keys.width else keys


class FolderSnapshot(Snapshot):
    def __init__(self, places: Sequence[Location], hints: Hints, csv: CsvOptions | None) -> None:
        self.root, self._entries = find(places, as_csv=csv is not None)
        self.version = self.schema = None
        self.names = frozenset(entry.name for entry in self._entries)
        self.formats = {"parquet": Parquet(), "ipc": Ipc(), "csv": Csv(csv or CsvOptions())}
        self._folders = [hive.parse(entry.name) for entry in self._entries]
        self._hints, self._keys = hints, hive.typed(self._folders, hints)

    def files(self, where: Where | None) -> list[Entry]:
        if where is not None:
            self._read_as_compared(where)
        return pruned(self._entries, self._keys, where)

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        keys = self._keys
        if not set(stored.names).isdisjoint(keys.columns):  # The files know better.
            keys = hive.typed(self._folders, {**self._hints, **polars_schema(stored)})
        return keys_of(files, self._entries, keys)

    def _read_as_compared(self, where: Where) -> None:
        """A filter such as `shard <> 3` makes `shard=0003` a number, or it would let that pass."""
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
