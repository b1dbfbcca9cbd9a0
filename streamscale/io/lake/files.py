"""One data file of any format: how it is known again, and how its row groups are read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, Self

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import to_polars
from streamscale.base.columns import unnamed
from streamscale.base.storage import Location
from streamscale.errors import DataError, SourceError, StreamscaleError
from streamscale.io.lake import hive
from streamscale.io.parquet.chunks import Repeats, widest_among
from streamscale.io.schemas import conform
from streamscale.runtime.tuning import TUNING

# These are fsspec's names for a file's ETag and its time, with the most reliable first.
_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "last_modified", "modificationTime", "updated", "created")
_TAGGED = "etag:"
_CHANGED = " changed:"
REMEDY = "Replace the file, or move it out of the source."


@dataclass(frozen=True)
class Entry:
    """A data file as a listing gives it. `name` is its path below the lake's root."""

    location: Location
    name: str
    size: int
    format: str


class Identity(NamedTuple):
    """What shows, without reading a file, whether it is still the one that was seen before.

    `revision` is the ETag or the file's times, or None if the filesystem gives neither. Only a
    local file has an `inode`. A change to a file gives it another identity. So may a copy, a chmod
    or a new hard link, though the bytes stay the same.
    """

    size: int
    revision: str | None
    inode: int | None = None

    @classmethod
    def of(cls, file: Location) -> Self:
        """Return a file's identity. To save a request, it may come from fsspec's last listing."""
        if file.remote is None:
            status = os.stat(file.path)
            revision = _revision(status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            return cls(status.st_size, revision, status.st_ino)
        return cls.described(file.remote.info(file.path))

    @classmethod
    def described(cls, info: Mapping[str, Any]) -> Self:
        """Return the identity in fsspec's description of a file."""
        if tag := next(filter(None, map(info.get, _TAGS)), None):
            return cls(info["size"], _TAGGED + tag.strip('"'))
        time = time_in(info)
        if {"ino", "created"} <= info.keys():  # On a local disk, `created` is the change time.
            return cls(info["size"], _revision(time, info["created"], info["ino"]), info["ino"])
        return cls(info["size"], None if time is None else str(time))

    @classmethod
    def now(cls, file: Location) -> Self:
        """Return a file's identity at this moment, ignoring fsspec's cache."""
        if file.remote is not None:
            file.remote.invalidate_cache(file.path)
        return cls.of(file)

    @property
    def survives_copying(self) -> bool:
        return self.revision is not None and self.revision.startswith(_TAGGED)

    def differs_only_in_status(self, other: Self) -> bool:
        """Return whether only the change time differs, as after a chmod or a new hard link."""
        ours, theirs = ((x.size, modified(x.revision), x.inode) for x in (self, other))
        return ours == theirs


def modified(revision: str | None) -> str | None:
    """Return the part of a revision that is the modification time or the ETag."""
    return revision and revision.partition(_CHANGED)[0]


def time_in(info: Mapping[str, Any]) -> Any:
    """Return when a file was last changed, from fsspec's description of it."""
    time = next(filter(None, map(info.get, _TIMES)), None)
    return time.timestamp() if isinstance(time, datetime) else time


@dataclass(frozen=True, eq=False)
class Footer:
    """What is known of a file of any format before its rows are read.

    Attributes:
        schema: Its columns. Files with equal schemas mostly share this object.
        groups: The rows of each row group, or of whatever else the format can read on its own.
        fingerprint: A hash that tells it from other files.
        sizes: The bytes a row that text and nested columns store, where that is known.
        hidden: The bytes a row of long values that `sizes` misses.
        repeats: The columns in which decoding may add yet more.
        row_bytes: The size of a whole row, in a format that gives no size for a column.
        plain: The columns that Polars can read from the file just as PyArrow does.
        has_checksums: Whether its pages have checksums, which only PyArrow verifies.
        narrow_keys: The partition keys that its writer had as Int32.
        reading: All that decides its values, besides its bytes.
        details: Whatever else the format's reader needs.
    """

    schema: pa.Schema
    groups: tuple[int, ...]
    fingerprint: str
    sizes: Mapping[str, int] = field(default_factory=dict)
    hidden: Mapping[str, int] = field(default_factory=dict)
    repeats: Repeats | None = None
    row_bytes: int = 0
    plain: frozenset[str] = frozenset()
    has_checksums: bool = False
    narrow_keys: tuple[str, ...] = ()
    reading: object = ()
    details: Any = None

    def cells(self, column: str) -> int:
        """Estimate the cells that the column takes in a row of this file."""
        hidden = self.hidden.get(column, 0) + widest_among([self.repeats], column)
        return max(self.sizes.get(column, 0) // 8, 1) + hidden // 8


class FileFormat(Protocol):
    """The reader of one format, such as Parquet or CSV."""

    def inspect(self, entry: Entry) -> Footer: ...

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        """Yield tables of at most about `rows` rows, in the wanted types or the file's own."""


def fingerprint(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()[:32]


def fingerprint_of_ends(entry: Entry) -> str:
    """Hash a file's two ends, for formats that have no footer to describe the values."""
    with entry.location.open(cache_type="none") as file:
        head = file.read(TUNING.fingerprint_bytes)
        file.seek(max(entry.size - TUNING.fingerprint_bytes, 0))
        return fingerprint(head, file.read())


@dataclass(frozen=True, eq=False)
class File:
    """A file of an open lake. `number` is its place there, and `keys` has its partition values.

    `identity` was taken just before the footer was read. The columns in `blank` hold no value here,
    and are read as if they had no type either.
    """

    number: int
    entry: Entry
    identity: Identity
    footer: Footer
    format: FileFormat
    keys: dict[str, object]
    blank: frozenset[str] = frozenset()

    @property
    def schema(self) -> pa.Schema:
        stored = self.footer.schema
        return pa.schema(pa.field(f.name, pa.null()) if f.name in self.blank else f for f in stored)

    @property
    def rows(self) -> int:
        return sum(self.footer.groups)

    @property
    def signature(self) -> object:
        """A value that two files share only if they give equal rows."""
        footer, identity = self.footer, (self.identity.size, self.identity.revision)
        return self.entry.location.url, identity, footer.fingerprint, footer.reading, self.keys

    @property
    def is_fingerprinted_whole(self) -> bool:
        """Whether it is so small that no change can escape its footer's fingerprint."""
        return self.identity.size <= TUNING.fingerprint_bytes

    @property
    def folder_keys(self) -> dict[str, object]:
        """Its partition values, with those of folders that the user named, as in `lake/day=1`."""
        return {**hive.innermost(self.entry.location.path.rpartition("/")[0]), **self.keys}

    def stores(self, column: str) -> bool:
        return bool(self.footer.schema.get_field_index(column) >= 0)

    def may_vary_in(self, key: str) -> bool:
        """Return whether the file stores a partition key for which its folder gives no value."""
        return self.keys[key] is None and key in self.footer.schema.names

    def check_unchanged(self) -> None:
        """Refuse to go on if the file has changed since its footer was read."""
        place = self.entry.location
        with place.reporting(SourceError, "read"):
            now = Identity.now(place)
            is_same = now[:2] == self.identity[:2] or (
                now.differs_only_in_status(self.identity)
                and _fingerprint(self, now) == self.footer.fingerprint
            )
        if not is_same:
            raise SourceError(
                f"{place} changed while the job was running. Run it again once nothing is writing "
                "to the source."
            )

    def spans(self, rows: int) -> Iterator["Span"]:
        """Divide the file into spans of at most `rows` rows, unless a row group has more."""
        whole = Span(self, range(len(self.footer.groups)), 0, self.rows)
        return iter([whole]) if whole.rows <= rows else whole.cut(rows)


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive row groups of one file. `start` is the number of their first row."""

    file: File
    groups: range
    start: int
    rows: int

    def cut(self, rows: int) -> Iterator["Span"]:
        """Divide it into spans of at most `rows` rows, unless a row group has more."""
        first, start, held = self.groups.start, self.start, 0
        for group in self.groups:
            size = self.file.footer.groups[group]
            if held and held + size > rows:
                yield Span(self.file, range(first, group), start, held)
                first, start, held = group, start + held, 0
            held += size
        yield Span(self.file, range(first, self.groups.stop), start, held)

    def tables(self, schema: pa.Schema, rows: int) -> Iterator[pa.Table]:
        """Read its rows in the lake's types, with the file's partition keys as columns."""
        if not self.rows:
            return
        file, place, seen = self.file, self.file.entry.location, 0
        stored = set(file.footer.schema.names) - file.blank
        # If the file has none of the columns, any one of its own still gives the rows.
        own = [column for column in schema if column.name in stored]
        wanted = pa.schema(own or [file.footer.schema.field(0)])
        with _unchanged(file), place.reporting(SourceError, "read", REMEDY):
            for table in self.stored_tables(wanted, rows):
                seen += len(table)
                values = table if own else table.select([])
                yield self._with_keys(conform(values, schema, place), stored)
                del table, values  # They would keep their row group alive during the next.
        if seen != self.rows:
            raise SourceError(
                f"{place} gave {seen:,} rows in place of {self.rows:,}: it is damaged, or changed "
                "while it was read."
            )

    def stored_tables(self, wanted: pa.Schema, rows: int) -> Iterator[pa.Table]:
        return self.file.format.read(self.file.entry, self.file.footer, self.groups, wanted, rows)

    def _with_keys(self, table: pa.Table, stored: set[str]) -> pa.Table:
        place = self.file.entry.location
        for name, value in self.file.keys.items():
            if value is None or (position := table.schema.get_field_index(name)) < 0:
                continue
            column = table.schema.field(position)
            key = conform(pl.DataFrame({name: [value]}).to_arrow(), pa.schema([column]), place)
            if name in stored:
                own = unnamed(to_polars(table.select([name])).to_series())
                if (own != to_polars(key).item()).any():
                    raise DataError(
                        f"Column {name!r} in {place} disagrees with the folder's {name}={value}. "
                        "Rename the column or the folder."
                    )
            table = table.set_column(position, column, pa.repeat(key.column(0)[0], len(table)))
        return table


def bundled(spans: Iterable[Span], rows: int) -> Iterator[tuple[Span, ...]]:
    """Group neighbouring spans, up to `rows` rows at a time."""
    bundle: list[Span] = []
    held = 0
    for span in spans:
        if bundle and (held + span.rows > rows or len(bundle) == TUNING.files_a_piece):
            yield tuple(bundle)
            bundle, held = [], 0
        bundle.append(span)
        held += span.rows
    if bundle:
        yield tuple(bundle)


def by_schema(files: Iterable[File]) -> list[list[File]]:
    """Group the files that share one schema object, as most do, so that one can stand for all."""
    groups: dict[int, list[File]] = {}
    for file in files:
        groups.setdefault(id(file.footer.schema), []).append(file)
    return list(groups.values())


@lru_cache(maxsize=64)
def _fingerprint(file: File, identity: Identity) -> str:
    """Inspect a file again. `identity` is in the cache's key, so that happens once a change."""
    return file.format.inspect(file.entry).fingerprint


@contextmanager
def _unchanged(file: File) -> Iterator[None]:
    """Check a file before and after a read, whose rows and errors mean nothing if it changed."""
    file.check_unchanged()
    try:
        yield
    except StreamscaleError:
        file.check_unchanged()
        raise
    file.check_unchanged()


def _revision(written: float, changed: float, inode: int) -> str:
    """Describe a local file's times. A program can set the first, but not the change time.

    Where the two are equal, the modification time can be trusted alone. That keeps the revision
    steady on mounted buckets, which have one time and make up new inodes at each mount.
    """
    return str(written) if changed == written else f"{written}{_CHANGED}{changed} inode:{inode}"
