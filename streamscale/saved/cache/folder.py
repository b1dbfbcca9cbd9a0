"""A cache's files. Each appears whole or not at all, so fits can share them without a lock."""

import json
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from streamscale.base import options
from streamscale.base.hashing import content_hash
from streamscale.base.storage import UNFINISHED, Location, PathLike, StorageOptions
from streamscale.errors import UsageError, WriteError
from streamscale.io.lake.identity import time_in
from streamscale.saved.cache import entries
from streamscale.saved.cache.entries import CacheEntry

_ENTRY = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})\.entry")
_USE = re.compile(r"[0-9a-f]{32}\.used")
_LEFT_OVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(UNFINISHED)}")
_DAY = 86_400

# Whatever a file that is not ours may make the decoders raise.
_DAMAGE = (Exception, pl.exceptions.PanicException)


class DamagedEntryError(Exception):
    pass


def entry_name(portion: str, contents: str) -> str:
    return f"{portion}-{contents}.entry"


@dataclass(frozen=True)
class CacheFolder:
    place: Location

    def index(self) -> dict[str, list[str]]:
        """For each portion, the digests of the sets of statistics that its entries hold."""
        index: dict[str, list[str]] = {}
        for match in filter(None, map(_ENTRY.fullmatch, sorted(self._listing(detail=False)))):
            index.setdefault(match[1], []).append(match[2])
        return index

    def keys_in(self, name: str) -> frozenset[str]:
        """Nothing if the entry is damaged, or has just been pruned."""
        with suppress(*_DAMAGE), (self.place / name).open() as file:
            return entries.keys_in(file)
        return frozenset()

    def read(self, portion: str, contents: str) -> CacheEntry | None:
        file = self.place / entry_name(portion, contents)
        try:
            entry = entries.unpacked(file.fs.cat_file(file.path))
        except FileNotFoundError:
            return None
        except MemoryError:
            raise
        except _DAMAGE as error:
            raise DamagedEntryError from error
        is_as_named = content_hash(sorted(entry.answers)) == contents or not entry.rows
        if entry.portion != portion or not is_as_named:
            raise DamagedEntryError
        return entry

    def write(self, entry: CacheEntry, contents: str) -> None:
        self._put(entry_name(entry.portion, contents), entries.packed(entry))

    def note_use(self, names: Collection[str]) -> Location:
        """An object store cannot touch a file, so each pass lists the entries that it wants."""
        listed = sorted(names)
        return self._put(f"{content_hash(listed)}.used", json.dumps(listed).encode())

    def prune(self, before: float) -> int:
        files = self._listing(detail=True)
        old = {name for name, info in files.items() if (time_in(info) or before) < before}
        with self.place.reporting(WriteError, "prune"):
            for name in filter(_USE.fullmatch, files.keys() - old):
                with suppress(FileNotFoundError, ValueError, TypeError):
                    old -= set(json.loads(self.place.fs.cat_file((self.place / name).path)))
            ours = [n for n in old if any(p.fullmatch(n) for p in (_ENTRY, _USE, _LEFT_OVER))]
            for name in ours:
                with suppress(FileNotFoundError):
                    self.place.fs.rm_file((self.place / name).path)
        return len(list(filter(_ENTRY.fullmatch, ours)))

    def _listing(self, *, detail: bool) -> dict[str, Any]:
        place = self.place
        with place.reporting(WriteError, "list the cache"), suppress(FileNotFoundError):
            place.fs.invalidate_cache()
            if place.fs.isfile(place.path):
                raise UsageError(f"A cache is a folder, but {place} is a file.")
            found = place.fs.ls(place.path, detail=detail)
            return {place.at(item["name"] if detail else item).name: item for item in found}
        return {}

    def _put(self, name: str, content: bytes) -> Location:
        """Nothing is synced: what a power cut damages fails its checksum, and is computed again."""
        place = self.place / name
        with self.place.reporting(WriteError, "write to the cache"), place.create(syncs=False) as f:
            f.write(content)
        return place


def prune_cache(
    folder: PathLike, days: float = 7, *, storage_options: StorageOptions = None
) -> int:
    """Remove the entries of a cache that no fit has used in `days`, and say how many there were."""
    if options.number("days", days) < 0:
        raise UsageError(f"days must be at least 0, not {days!r}.")
    place = Location.of(folder, storage_options)
    with place.reporting(WriteError, "prune"):
        if not place.fs.exists(place.path):
            raise UsageError(f"There is no cache at {place}.")
    return CacheFolder(place).prune(time.time() - days * _DAY)
