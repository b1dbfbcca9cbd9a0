"""Where an Iceberg table's files are, reached with the credentials that its catalog gives."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from urllib.parse import urlsplit

from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO
from pyiceberg.table import Table

from streamscale.core.extras import needing_extra
from streamscale.core.storage import Location, secrets_in

_LOCAL = re.compile(r"^file:(//(localhost)?(?=/)|//)?")
_S3 = re.compile(r"^s3[an]://")


class Places:
    def __init__(self, table: Table) -> None:
        self._properties = table.io.properties
        self._store = cache(self._open_store)
        self.root = self._location(table.location())
        self._folders = [f"{folder.url}/" for folder in (self.root / "data", self.root)]

    def of(self, url: str) -> tuple[Location, str]:
        """A file and its name, which is its path below the table's data folder if it lies there."""
        place = self._location(url)
        inside = (place.url[len(top) :] for top in self._folders if place.url.startswith(top))
        return place, next(inside, place.path.lstrip("/"))

    def of_all(self, urls: Iterable[str]) -> list[tuple[Location, str]]:
        """Files that would share a name, as `data/a` and `a` would, go by their whole paths."""
        found = list(map(self.of, urls))
        uses = Counter(name for _, name in found)
        return [(at, name if uses[name] == 1 else at.path.lstrip("/")) for at, name in found]

    def _location(self, url: str) -> Location:
        url = _S3.sub("s3://", _LOCAL.sub("", url))
        parts = urlsplit(url)
        if parts.scheme not in SCHEME_TO_FS or not parts.scheme:
            return Location.of(url)
        store = self._store(parts.scheme, parts.hostname)
        return store.at(store.fs._strip_protocol(url))

    def _open_store(self, scheme: str, host: str | None) -> Location:
        if scheme == "s3":
            with needing_extra("s3", "Reaching S3"):
                import s3fs  # noqa: F401
        remote = FsspecFileIO(self._properties).get_fs(scheme, host)
        remote.invalidate_cache()  # Another process may have written since it was last used.
        return Location("", remote, tuple(secrets_in(self._properties)))
