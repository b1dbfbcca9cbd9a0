"""Telling, without reading a file, whether it is still the one that was seen before."""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

from streamscale.base.storage import Location

# What fsspec's filesystems call them, the most telling first.
_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "last_modified", "modificationTime", "updated", "created")
_TAGGED = "etag:"
_CHANGED = " changed:"


class Identity(NamedTuple):
    """`revision` is the ETag or the file's times. It is None if the filesystem gives neither.

    A change to a file gives it another identity. So may a copy, a chmod or a new hard link, though
    the bytes stay the same. Only a local file has an `inode`.
    """

    size: int
    revision: str | None
    inode: int | None = None

    @classmethod
    def of(cls, file: Location) -> Self:
        """A remote file's may come from the listing that found it, which saves a request."""
        if file.remote is None:
            status = os.stat(file.path)
            revision = _revision(status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            return cls(status.st_size, revision, status.st_ino)
        info = file.remote.info(file.path)
        if tag := next(filter(None, map(info.get, _TAGS)), None):
            return cls(info["size"], _TAGGED + tag.strip('"'))
        time = time_in(info)
        if {"ino", "created"} <= info.keys():  # fsspec's local disk calls the change time so.
            return cls(info["size"], _revision(time, info["created"], info["ino"]), info["ino"])
        return cls(info["size"], None if time is None else str(time))

    @classmethod
    def now(cls, file: Location) -> Self:
        """Whatever fsspec remembers."""
        if file.remote is not None:
            file.remote.invalidate_cache(file.path)
        return cls.of(file)

    @property
    def survives_copying(self) -> bool:
        return self.revision is not None and self.revision.startswith(_TAGGED)

    def differs_only_in_status(self, other: Self) -> bool:
        """Whether only the change time differs, as it does after a chmod or a new hard link."""
        ours, theirs = ((x.size, modified(x.revision), x.inode) for x in (self, other))
        return ours == theirs


def modified(revision: str | None) -> str | None:
    """The part of a revision that is the modification time or the ETag."""
    return revision and revision.partition(_CHANGED)[0]


def _revision(written: float, changed: float, inode: int) -> str:
    """A program can set a modification time, but it cannot set a change time.

    Where the two are equal, the modification time can be trusted alone. That keeps the revision
    steady on mounted buckets, which have one time and make up new inodes at each mount.
    """
    return str(written) if changed == written else f"{written}{_CHANGED}{changed} inode:{inode}"


def time_in(info: Mapping[str, Any]) -> Any:
    """When a file was last changed, from fsspec's description of it."""
    time = next(filter(None, map(info.get, _TIMES)), None)
    return time.timestamp() if isinstance(time, datetime) else time
