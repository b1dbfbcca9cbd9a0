"""What a table's format has to do for a write."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from streamscale.core.errors import WriteError
from streamscale.core.storage import Location
from streamscale.sinks.tables.files import NewFile
from streamscale.sinks.tables.widening import TypeSystem


class LiveFile(NamedTuple):
    place: Location
    size: int
    rows: int | None


class TableTarget(Protocol):
    """A table as it was when the write began, or the place for a new one."""

    types: TypeSystem
    exists: bool
    files: Mapping[str, LiveFile]  # By the table's own name for each.
    root: Location  # These three may be set as late as `prepare`.
    data_folder: Location
    is_alike: bool  # Whether it has the prepared columns and keys already.

    def has_deleted_rows(self) -> bool:
        """Whether some of `files` hold rows that no longer count."""

    def can_partition_by(self, values: pa.ChunkedArray) -> bool: ...

    def prepare(self, schema: pa.Schema, keys: Sequence[str]) -> pa.Schema:
        """Take the next version's columns and partition keys, and give the schema of its files."""

    def reserve(self, removed: Collection[str]) -> None:
        """Called before the first file is written, with those that the commit will remove."""

    def release(self) -> None:
        """Called after a write that failed, once its files are gone."""

    def has_moved_on(self) -> bool:
        """Whether another writer has committed since."""

    def commit(self, added: Sequence[NewFile], keys: pa.Table, removed: Collection[str]) -> None:
        """`keys` has a row for each added file. Unless `is_alike`, all old files are removed."""


def conflict(table: TableTarget) -> WriteError:
    return WriteError(
        f"Another writer changed {table} during the job. Its commit stands, and nothing of this "
        "job was committed. Run the job again."
    )
