"""Telling, without reading a file, whether it is still the one that was seen before."""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

from streamscale.core.storage import Location

# What fsspec's filesystems call them, the most telling first.
_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "last_modified", "modificationTime", "updated", "created")
_TAGGED = "etag:"


class Identity(NamedTuple):
    """`revision` is the ETag or the modification time; None if the filesystem gives neither.

    A change to a file gives it another identity. So may a copy, though its bytes are the same.
    """

    size: int
    revision: str | None

    @classmethod
    def of(cls, file: Location) -> Self:
        """A remote file's may come from the listing that found it, which saves a request."""
        if file.remote is None:
            status = os.stat(file.path)
            return cls(status.st_size, str(status.st_mtime_ns))
        info = file.remote.info(file.path)
        if tag := next(filter(None, map(info.get, _TAGS)), None):
            return cls(info["size"], _TAGGED + tag.strip('"'))
        time = time_in(info)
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


def time_in(info: Mapping[str, Any]) -> Any:
    """When a file was last changed, from fsspec's description of it."""
    time = next(filter(None, map(info.get, _TIMES)), None)
    return time.timestamp() if isinstance(time, datetime) else time
