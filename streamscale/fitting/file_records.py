"""What a ledger records of each file, and how it names the file's place."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import takewhile
from typing import NamedTuple

import polars as pl
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamscale.sources import Lake, hive
from streamscale.sources.files import File

SCHEMA = pl.Schema(
    {
        "path": pl.String,
        "size": pl.Int64,
        "fingerprint": pl.String,
        "filter": pl.String,
        "revision": pl.String,
        "rows": pl.Int64,
        "home": pl.String,
        "named": pl.Boolean,
    }
)
NOWHERE = ""  # The home of a file that was found to have been deleted, and not compacted.
_MOST_REQUESTS = 64


class Record(NamedTuple):
    """`filter` is None for a file taken whole, and otherwise identifies the filter that took part.

    `rows` counts all the file's rows. `home` is its table's id, or a hash of its folder without the
    partition folders. `named` says that the user named the file itself. Earlier releases recorded
    none of those three, and version 1 recorded no `revision` either.
    """

    path: str
    size: int
    fingerprint: str
    filter: str | None
    revision: str | None
    rows: int | None
    home: str | None
    named: bool | None

    @property
    def content(self) -> object:
        """Equal bytes in different partitions are different rows."""
        return _keys(self.path.rpartition("/")[0]), self.size, self.fingerprint

    @property
    def address(self) -> int:
        return address(self.home, self.path)


def address(home: str | None, path: str) -> int:
    """It is the same by whichever route a file is reached, and it does not reveal the path."""
    folder, _, name = path.rpartition("/")
    return xxh3_64_intdigest(repr((home, _keys(folder), name)).encode()) >> 1


@lru_cache(maxsize=1024)
def _keys(folder: str) -> tuple[tuple[str, str | None], ...]:
    return tuple(sorted(hive.parse(f"{folder}/").items()))


class Site:
    """A lake's files in a ledger's terms."""

    def __init__(self, lake: Lake) -> None:
        self.lake, self.is_table = lake, lake.table_id is not None
        # `lake/day=1` and `lake` must agree on what their common files are called.
        keyed = list(takewhile(hive.key_of, reversed(lake.root.path.split("/"))))
        folders = reversed(keyed) if lake.table_id is None else [lake.table_id]
        self.above = "".join(f"{folder}/" for folder in folders)
        self.is_whole = list(lake.places) == [lake.root]
        self.paths = {self.above + name for name in lake.names}
        self._named = {place.path for place in lake.places}
        self._root, self._home_of = lake.root.real, cache(self._find_home)

    def record(self, file: File, filter: str | None = None) -> Record:
        path, entry = self.above + file.entry.name, file.entry
        content = entry.size, file.footer.fingerprint, filter, file.identity.revision, file.rows
        return Record(path, *content, self.home(path), entry.location.path in self._named)

    def home(self, path: str) -> str:
        return self.lake.table_id or self._home_of(path.removeprefix(self.above).rpartition("/")[0])

    def listing(self, near: Sequence[Record]) -> set[int]:
        """The addresses of all the files that now lie in the partitions of these, taken or not.

        A glob or a list of files leaves out some of their neighbours, so the folders of `near` are
        listed. If one cannot be, its files are presumed to be there still.
        """
        paths = set(self.paths)
        if not self.is_whole:
            folders = sorted({posixpath.dirname(record.path) for record in near})
            asked = folders[-_MOST_REQUESTS:] if self.lake.root.remote else folders
            found = {folder: self._paths_in(folder) for folder in asked}
            paths.update(*filter(None, found.values()))
            paths.update(x.path for x in near if found.get(posixpath.dirname(x.path)) is None)
        close = in_partitions_of(paths, (record.path for record in near))
        return {address(self.home(path), path) for path in close}

    def _paths_in(self, folder: str) -> list[str] | None:
        place = self.lake.root / f"{folder}/".removeprefix(self.above).strip("/")
        try:
            found = place.fs.ls(place.path, detail=False)
        except FileNotFoundError:
            return []
        except Exception:  # A store may allow reads but no listing, and each has its own error.
            return None
        return [posixpath.join(folder, posixpath.basename(path)) for path in found]

    def _find_home(self, folder: str) -> str:
        steps = str(self._root / folder).split("/")
        return xxh3_64_hexdigest(repr([s for s in steps if s and not hive.key_of(s)]).encode())


def in_partitions_of(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    """A lake's keys can change, so partitions are apart only if a key of both tells them apart."""
    places = {_keys(path.rpartition("/")[0]) for path in others}
    specs = {frozenset(dict(place)) for place in places}

    @cache
    def seen_by(spec: frozenset[str]) -> set[object]:
        return {_narrowed(dict(place), spec) for place in places}

    @cache
    def overlaps(folder: str) -> bool:
        keys = dict(_keys(folder))
        return any(_narrowed(keys, spec) in seen_by(frozenset(keys)) for spec in specs)

    return {path for path in paths if overlaps(path.rpartition("/")[0])}


def by_partition(
    ours: Sequence[Record], theirs: Sequence[Record]
) -> list[tuple[list[Record], list[Record]]]:
    """The records of both sides, for each partition that the two sides may share."""
    sides = []
    for own, other in ((ours, theirs), (theirs, ours)):
        close = in_partitions_of((x.path for x in own), (x.path for x in other))
        sides.append([(x, hive.parse(x.path)) for x in own if x.path in close])
    specs = {frozenset(keys) for side in sides for _, keys in side}
    common = frozenset.intersection(*specs) if specs else frozenset()
    groups: dict[object, tuple[list[Record], list[Record]]] = {}
    for number, side in enumerate(sides):
        for record, keys in side:
            groups.setdefault(_narrowed(keys, common), ([], []))[number].append(record)
    return list(groups.values())


def _narrowed(keys: Mapping[str, object], spec: frozenset[str]) -> object:
    return frozenset((key, keys[key]) for key in spec & keys.keys())
