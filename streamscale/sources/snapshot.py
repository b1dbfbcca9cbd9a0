"""What a lake is opened from: a folder, or one version of a table."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import polars as pl
import pyarrow as pa

from streamscale.core.storage import Location
from streamscale.sources.footer import Format
from streamscale.sources.listing import Entry
from streamscale.sources.where import Where


class Snapshot(Protocol):
    root: Location
    identity: str | None  # Of a table, the same in all its versions. A folder has none.
    schema: pa.Schema | None  # A table's is final: see `TableParquet`. A folder has none.
    formats: Mapping[str, Format]  # The reader for each `Entry.format`.

    def files(self, where: Where | None) -> list[Entry]:
        """In a fixed order, and at least those that may hold a row that passes."""

    def keys(self, files: Sequence[Entry], stored: pa.Schema) -> pl.DataFrame:
        """A row of partition values for each file, given the columns that the files hold."""


def pruned(entries: list[Entry], keys: pl.DataFrame, where: Where | None) -> list[Entry]:
    if where is None or not len(keys):
        return entries
    # With no match, one file still gives the schema; the filter then drops its rows.
    return [entries[number] for number in where.may_match(keys).arg_true().to_list() or [0]]


def keys_of(files: Sequence[Entry], entries: list[Entry], keys: pl.DataFrame) -> pl.DataFrame:
    """`keys` has a row for each of `entries`, of which `files` are some."""
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    return keys[[numbers[file.name] for file in files]] if keys.width else keys
