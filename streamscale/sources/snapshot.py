"""What a lake is opened from: a folder, or one version of a table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import polars as pl
import pyarrow as pa

from streamscale.core.storage import Location
from streamscale.sources.base import TableVersion
from streamscale.sources.footer import FileFormat
from streamscale.sources.listing import Entry
from streamscale.sources.ranges import Ranges, within_ranges
from streamscale.sources.where import Where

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
