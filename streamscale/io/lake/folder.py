"""The snapshot of plain paths: the files found there, keyed by their folders' names."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import polars_schema
from streamscale.base.columns import is_text
from streamscale.base.storage import Location
from streamscale.errors import UsageError
from streamscale.io.csv import Csv, CsvOptions
from streamscale.io.filter import Where
from streamscale.io.ipc import Ipc
from streamscale.io.lake import hive
from streamscale.io.lake.listing import Entry, find
from streamscale.io.lake.snapshot import Snapshot, keys_of, pruned
from streamscale.io.parquet.read import Parquet
from streamscale.io.source import Hints
from streamscale.io.tables.ranges import compared_with_numbers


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
