"""The ledger's record of one file, and the tests that tell compacted files from expired ones.

A folder keeps no log, and the rows of the old files can no longer be read. New files are therefore
taken to hold the old rows, unless their names or ages show otherwise and their lengths agree.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import polars as pl
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamscale.fitting.plan import Answers
from streamscale.io.lake import hive
from streamscale.io.lake.files import File, modified
from streamscale.io.source import Source
from streamscale.stats.moments import Moments
from streamscale.stats.tdigest import TDigest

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
# A random id has at least eight hex digits, with a letter among them.
_FIELD = re.compile(
    r"(?i)([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{8,}|\d+)"
)
_MUCH_LONGER = 1.5
_FEWEST_VALUES = 30  # Fewer round numbers may have the same mean and deviation by chance.


class Record(NamedTuple):
    """A record identifies one file that gave rows to a fit.

    `filter` is None for a file taken whole, and otherwise identifies the filter that chose its
    rows. `rows` counts all the file's rows. `home` is its table's id, or a hash of its folder
    without the partition folders. `named` says that the user named the file itself. Earlier
    releases recorded none of those three, and version 1 recorded no `revision` either.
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
        """A key for the file's rows. Equal bytes in different partitions are different rows."""
        return _keys(self.path.rpartition("/")[0]), self.size, self.fingerprint

    @property
    def address(self) -> int:
        return address(self.home, self.path)


def address(home: str | None, path: str) -> int:
    """Return a hash of a file's place, which is the same by any route and hides the path."""
    folder, _, name = path.rpartition("/")
    return xxh3_64_intdigest(repr((home, _keys(folder), name)).encode()) >> 1


class Site:
    """A site gives the files of a source the paths and homes that a ledger knows them by."""

    def __init__(self, lake: Source) -> None:
        assert lake.root is not None
        self.lake, self.root, self.is_table = lake, lake.root, lake.table is not None
        # `lake/day=1` and `lake` must agree on what their common files are called.
        keyed = list(takewhile(hive.key_of, reversed(lake.root.path.split("/"))))
        folders = reversed(keyed) if lake.table is None else [lake.table.id]
        self.above = "".join(f"{folder}/" for folder in folders)
        self.is_whole = list(lake.places) == [lake.root]
        self.paths = {self.above + name for name in lake.file_names}
        self._named = {place.path for place in lake.places}
        self._root, self._home_of = lake.root.real, cache(self._find_home)

    def record(self, file: File, filter: str | None = None) -> Record:
        path, entry = self.above + file.entry.name, file.entry
        content = entry.size, file.footer.fingerprint, filter, file.identity.revision, file.rows
        return Record(path, *content, self.home(path), entry.location.path in self._named)

    def home(self, path: str) -> str:
        if self.lake.table is not None:
            return self.lake.table.id
        return self._home_of(path.removeprefix(self.above).rpartition("/")[0])

    def listing(self, near: Sequence[Record]) -> set[int]:
        """Return the addresses of all files now in the partitions of `near`, taken or not.

        A glob or a list of files leaves out some of their neighbours, so the folders of `near` are
        listed. If one cannot be, its files are presumed to be there still.
        """
        paths = set(self.paths)
        if not self.is_whole:
            folders = sorted({posixpath.dirname(record.path) for record in near})
            asked = folders[-_MOST_REQUESTS:] if self.root.remote else folders
            found = {folder: self._paths_in(folder) for folder in asked}
            paths.update(*filter(None, found.values()))
            paths.update(x.path for x in near if found.get(posixpath.dirname(x.path)) is None)
        close = in_partitions_of(paths, (record.path for record in near))
        return {address(self.home(path), path) for path in close}

    def _paths_in(self, folder: str) -> list[str] | None:
        place = self.root / f"{folder}/".removeprefix(self.above).strip("/")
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
    """Return those of `paths` that may share a partition with one of `others`.

    A lake's keys can change, so two partitions are apart only if a key of both tells them apart.
    """
    paths, others = set(paths), set(others)
    if paths <= others:  # As after the fit of a whole lake.
        return paths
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
    """Return the records of both sides, for each partition that the two may share."""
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


def is_retention(gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]) -> bool:
    """Return whether the files that are `gone` expired, so the `new` ones hold other rows."""
    if is_joined(gone, new, stayed):
        return False
    if all(record.named for record in new) or _continues_series(gone, new, stayed):
        return True
    return _were_oldest(gone, stayed) and _rows(gone) != _rows(new)


def is_repacked(old: Sequence[Record], new: Sequence[Record], rows: int | None = None) -> bool:
    """Return whether fewer files hold as many rows. Pass `rows` if old records lack them."""
    return 0 < len(new) < len(old) and _rows(new) == (_rows(old) or rows)


def are_same_rows(one: Answers, other: Answers) -> bool:
    """Return whether all summaries agree, and some are of floats too varied for chance."""
    is_telling = False
    for statistic in one.keys() & other.keys():
        if statistic.is_keyed:
            continue
        ours, theirs = _summary(one[statistic]), _summary(other[statistic])
        if ours is None or theirs is None:
            continue
        count, _, spread = ours
        if not np.allclose(ours, theirs, rtol=1e-12, atol=1e-12 * spread):
            return False
        is_varied = count >= _FEWEST_VALUES and spread > 0
        is_telling |= is_varied and statistic.columns[0].dtype.is_float()
    return is_telling


def is_joined(gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]) -> bool:
    """Return whether a new file is as long as several old ones together."""
    if len(gone) < 2:
        return False
    if (total := _rows(gone)) is None:
        return max(x.size for x in new) > _MUCH_LONGER * max(x.size for x in (*gone, *stayed))
    ends = {end: place for place, end in enumerate(accumulate([0, *(x.rows or 0 for x in gone)]))}
    lengths = {record.rows or 0 for record in new}
    if any(ends.get(end + n, 0) >= place + 2 for n in lengths for end, place in ends.items()):
        return True
    usual = max(record.rows or 0 for record in (*gone, *stayed))
    is_outsize = max(lengths) > _MUCH_LONGER * usual and (_rows(new) or 0) >= total
    return is_outsize or is_repacked(gone, new)


@lru_cache(maxsize=1024)
def _keys(folder: str) -> tuple[tuple[str, str | None], ...]:
    return tuple(sorted(hive.parse(f"{folder}/").items()))


def _narrowed(keys: Mapping[str, object], spec: frozenset[str]) -> object:
    return frozenset((key, keys[key]) for key in spec & keys.keys())


def _summary(answer: object) -> tuple[float, float, float] | None:
    """Return the count, the mean and a spread, none of which depends on the order of the rows."""
    if isinstance(answer, Moments):
        return float(answer.count), float(answer.origin + answer.offset), float(answer.deviation)
    if isinstance(answer, TDigest) and (count := float(answer.centroids.weights.sum())):
        centroids = answer.centroids
        mean = (centroids.means * (centroids.weights / count)).sum()
        return count, float(mean), float(centroids.highs.max()) - float(centroids.lows.min())
    return None


def _rows(records: Sequence[Record]) -> int | None:
    counts = [record.rows for record in records if record.rows is not None]
    return sum(counts) if len(counts) == len(records) else None


def _continues_series(
    gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]
) -> bool:
    """Return whether the new names are the old with a later date or a higher number."""
    last: dict[object, list[int]] = {}
    for pattern, numbers in map(_parsed, (*gone, *stayed)):
        last[pattern] = max(numbers, last.get(pattern, []))
    return all(numbers > last.get(pattern, numbers) for pattern, numbers in map(_parsed, new))


def _parsed(record: Record) -> tuple[object, list[int]]:
    """Return the fixed parts of a path, and the numbers in it that are not random ids."""
    parts = _FIELD.split(record.path)
    return tuple(parts[::2]), [int(field) for field in parts[1::2] if field.isdecimal()]


def _were_oldest(gone: Sequence[Record], stayed: Sequence[Record]) -> bool:
    try:
        old, young = ([float(modified(x.revision) or "") for x in side] for side in (gone, stayed))
    except ValueError:  # An ETag tells no age.
        return False
    return bool(young) and max(old) <= min(young)
