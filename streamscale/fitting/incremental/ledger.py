"""The ledger lists the files that a scaler has taken rows from, so that none counts twice."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import polars as pl

from streamscale.errors import DataError, UsageError, counted, listing, warn
from streamscale.fitting.incremental.files import (
    NOWHERE,
    SCHEMA,
    Record,
    Site,
    address,
    by_partition,
    in_partitions_of,
    is_joined,
    is_repacked,
    is_retention,
)
from streamscale.io.filter import Where
from streamscale.io.lake import hive
from streamscale.io.lake.files import File, modified
from streamscale.io.source import Source

_EARLIER_SCHEMAS = [pl.Schema(list(SCHEMA.items())[:columns]) for columns in (4, 5)]
_MOST_LISTINGS = 8


class Unseen(NamedTuple):
    """The files that an update finds in its source, sorted by whether the fit has seen them.

    Attributes:
        fresh: The source with just the new files.
        ledger: The ledger, with the known files as they now are.
        touched: The known files that may have other bytes.
        refiltered: The known files of which the filter may now keep other rows.
        known: The source with just the known files, if it holds every one of them.
    """

    fresh: Source
    ledger: "Ledger"
    touched: Sequence[str] = ()
    refiltered: Sequence[str] = ()
    known: Source | None = None


@dataclass(frozen=True, eq=False)
class Ledger:
    """A ledger has a `Record` in each row of `files`, and the filters that chose their rows.

    `filters` pairs each filter's identity and text; version 1 kept only `filtered`. Each of the
    `listings` has the addresses of files that existed at the same time, so none of those can be a
    compaction of the others.
    """

    files: pl.DataFrame = field(default_factory=lambda: _table([]))
    filtered: bool = False
    filters: tuple[tuple[str, str], ...] = ()
    listings: tuple[pl.Series, ...] = ()

    def __post_init__(self) -> None:
        if self.files.schema in _EARLIER_SCHEMAS:
            vars(self)["files"] = pl.concat([_table([]), self.files], how="diagonal")
        if self.files.schema != SCHEMA or self.files["path"].has_nulls():
            raise ValueError("the table of files has other columns than expected")
        if not all(list(map(type, pair)) == [str, str] for pair in self.filters):
            raise ValueError("the filters are not pairs of texts")
        if any(addresses.dtype != pl.Int64 for addresses in self.listings):
            raise ValueError("a listing does not hold integers")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled ledger, whose table may lack the newer columns."""
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def of(cls, source: Source, where: Where | None, taken: Mapping[int, int]) -> Self:
        """Return the ledger of one pass. `taken` counts its rows by the number of their file."""
        filters = () if where is None else ((where.identity, str(where.condition).strip()),)
        if not source.has_files:
            return cls(filtered=where is not None, filters=filters)
        site, identity = Site(source), None if where is None else where.identity
        records = [
            site.record(file, None if taken[file.number] == file.rows else identity)
            for file in source.files
            if taken.get(file.number)
        ]
        return cls(_table(records), where is not None, filters, _listed(site, records))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            pl.concat([self.files, other.files], rechunk=True),
            self.filtered or other.filtered,
            tuple(dict(self.filters + other.filters).items()),
            _latest(self.listings + other.listings),
        )

    @property
    def records(self) -> list[Record]:
        return list(map(Record._make, self.files.iter_rows()))

    @property
    def conditions(self) -> list[str]:
        """The text of each filter, oldest first."""
        return [text for _, text in self.filters]

    def describe_filters(self) -> str | None:
        if not self.filters:
            return "a filter whose text was not saved" if self.filtered else None
        *earlier, last = self.conditions
        others = f" and {counted(len(earlier), 'earlier one')}" if earlier else ""
        return f"the filter {last}{others}"

    def may_have_used(self, where: Where | None) -> bool:
        """Return whether the fit may have had this filter.

        Version 1 knew a filter only by the files of which it took some rows.
        """
        known = {*dict(self.filters), *self.files["filter"].drop_nulls()}
        return not self.filtered if where is None else not known or where.identity in known

    def check_apart_from(self, other: Self, tables: Mapping[str, int]) -> None:
        """Refuse two ledgers that may hold the same rows.

        `tables` says, by each table's id, how many of its versions the two fits read.
        """
        ours, theirs = self.records, other.records
        contents = {record.content for record in ours}
        if shared := [record.path for record in theirs if record.content in contents]:
            raise DataError(
                f"Both scalers took rows from {listing(shared, most=3)}, which would count twice. "
                "Merge only fits on separate files, or use update, which skips known files."
            )
        listings = [set(addresses) for addresses in self.listings + other.listings]
        homes, their_homes = _by_home(ours, tables), _by_home(theirs, tables)
        for home in sorted(homes.keys() & their_homes.keys()):
            for one, another in by_partition(homes[home], their_homes[home]):
                if tables.get(home) != 1:
                    _check_apart(one, another, listings, is_table=home in tables)

    def unseen(self, source: Source, where: Where | None, rows: int) -> Unseen:
        """Sort a source's files for an update, and refuse any that may repeat fitted rows.

        `rows` is how many rows were fitted.
        """
        if self.filtered and where is None:
            raise UsageError(
                "This scaler was fitted with a filter, so an update needs one too (where=, "
                "--where): without it, held-out rows would be taken in. To take all rows, give "
                "the filter 'true'."
            )
        if not source.has_files:
            return Unseen(source, self)
        match = _Match(self.records, site := Site(source))
        paths, identity = set(self.files["path"]), None if where is None else where.identity
        addresses = {record.address for record in match.records}
        for file, record in match.fresh.items():
            if record.path in paths or record.address in addresses:
                raise DataError(
                    f"{file.entry.location} has changed since the scaler took rows from it, and "
                    "those cannot be taken out. Fit again or, if it is another file of the same "
                    "name in another folder, fit it apart and merge."
                )
        for file, record in match.known.items():
            if record.filter not in (None, identity):
                raise DataError(
                    f"The scaler took some rows of {file.entry.location} under another filter, so "
                    "they might count twice. Update with the same filter, or leave that file out."
                )
        compacted, expired = match.departures(rows)
        if compacted and site.is_table:
            raise DataError(
                f"{_gone(compacted)} The table has rewritten those rows, so they would count "
                "twice. Fit again."
            )
        if compacted:
            raise DataError(
                f"{_gone(compacted)} They may hold its rows, compacted, which would count twice. "
                "Fit again or, if their rows are all new, update from polars.scan_parquet(files)."
            )
        seen = {old: site.record(file, old.filter) for file, old in match.known.items()}
        now = {  # A file that was only reached from another root keeps its path.
            old: new._replace(path=old.path) if new.address == old.address else new
            for old, new in seen.items()
        }
        now |= {old: old._replace(home=NOWHERE) for old in expired}
        records = [now.get(record, record) for record in match.records]
        listings = _latest(self.listings + _listed(site, [*seen.values(), *match.fresh.values()]))
        is_steady = where is None or where.is_steady
        return Unseen(
            source.only(list(match.fresh)),
            replace(self, files=_table(records), listings=listings),
            [file.entry.name for file in match.touched()],
            [file.entry.name for file, old in match.known.items() if old.filter and not is_steady],
            source.only(list(match.known)) if len(match.known) == len(records) else None,
        )

    def news(self, source: Source) -> Source:
        """Return the files that gave the fit no rows, and any that were corrected since."""
        if not source.has_files or self.files.is_empty():
            culprit = "this scaler was fitted on" if source.has_files else "the source is"
            raise UsageError(
                f"new_only tells files apart, but {culprit} a frame or a stream. Choose the new "
                "rows with where= (--where)."
            )
        match = _Match(self.records, Site(source))
        warn_of_touched(
            file.entry.name
            for file in match.touched()
            if modified(file.identity.revision) != modified(match.known[file].revision)
        )
        if compacted := match.departures()[0]:
            warn(f"{_gone(compacted)} If they hold its rows, those dilute the comparison.")
        return source.only(list(match.fresh))


class _Match:
    """A match sorts a source's files into the `known`, with their records, and the `fresh`."""

    def __init__(self, records: list[Record], site: Site) -> None:
        self.records, self.site = records, site
        self.known: dict[File, Record] = {}
        self.fresh: dict[File, Record] = {}
        self._absent = {record for record in records if record.path not in site.paths}
        paths, by_content = {record.path for record in records}, defaultdict(list)
        for record in records:
            by_content[record.content].append(record)
        for file in site.lake.files:
            now = site.record(file)
            same = by_content[now.content]
            # Under another name it is the same file moved, unless the first is still there.
            found = [x for x in same if x.path == now.path] or [
                x for x in same if x in self._absent
            ]
            if found:
                self.known[file] = found[0]
                self._absent.discard(found[0])
            elif file.rows or now.path in paths:
                self.fresh[file] = now

    def touched(self) -> list[File]:
        """Return the known files that may have changed where their fingerprints do not reach.

        A table never changes a file, and version 1 recorded no revisions.
        """
        return [
            file
            for file, record in self.known.items()
            if not (self.site.is_table or file.is_fingerprinted_whole)
            if record.revision not in (None, file.identity.revision)
        ]

    def departures(self, rows: int | None = None) -> tuple[list[Record], list[Record]]:
        """Return the compacted and the expired files, in partitions that have fresh ones."""
        absent = [x for x in self.records if x in self._absent and x.home != NOWHERE]
        fresh = list(self.fresh.values())
        if self.site.is_table:
            pairs = by_partition([x for x in absent if x.path.startswith(self.site.above)], fresh)
            return [record for gone, _ in pairs for record in gone], []
        compacted: list[Record] = []
        expired: list[Record] = []
        pairs, homes = by_partition(absent, fresh), {record.home for record in fresh}
        deleted = self._deleted([record for old, _ in pairs for record in old])
        beside = defaultdict(list)
        for record in self.known.values():
            beside[posixpath.dirname(record.path) + "/"].append(record)
        for old, new in pairs:
            if gone := [record for record in old if record in deleted]:
                near = in_partitions_of(beside, (record.path for record in new))
                stayed = [record for folder in sorted(near) for record in beside[folder]]
                (expired if is_retention(gone, new, stayed) else compacted).extend(gone)
            elif old[0].home is None or (hive.parse(old[0].path) and old[0].home not in homes):
                # This may be another lake, or the fitted one after a move and a compaction.
                total = rows if len(old) == len(self.records) else None
                compacted += old if is_repacked(old, new, total) else []
        return compacted, expired

    def _deleted(self, absent: list[Record]) -> set[Record]:
        """Return those that lay in this lake and no longer exist. Others may lie elsewhere."""
        if not absent:
            return set()
        site, fresh = self.site, list(self.fresh.values())
        has_moved = any(
            x.path in site.paths and x.home != site.home(x.path) for x in self.known.values()
        )
        inside = [
            record
            for record in absent
            if record.path.startswith(site.above)
            if has_moved or record.home == site.home(record.path)
        ]
        listed, folders = site.listing(fresh + inside), set(map(_folder, fresh))
        # The same folder may also have been reached from another root, by another path.
        addresses = {x: x.address for x in absent if _folder(x) in folders}
        addresses = {x: address(site.home(x.path), x.path) for x in inside} | addresses
        return {record for record, place in addresses.items() if place not in listed}


def _check_apart(
    ours: list[Record], theirs: list[Record], listings: list[set[int]], *, is_table: bool
) -> None:
    """Refuse records of one partition that may hold the same rows, changed or compacted."""
    one, other = ({record.address: record for record in side} for side in (ours, theirs))
    if shared := sorted(one[key].path for key in one.keys() & other.keys()):
        raise DataError(
            f"Both scalers took rows from {listing(shared, most=3)}, before and after it changed, "
            "and those would count twice. Fit again."
        )
    if any(one.keys() | other.keys() <= listed for listed in listings):
        return
    # Either side may be the older one.
    orders = [_departed(one, other, listings), _departed(other, one, listings)]
    is_rewritten = is_table or any(is_joined(*order) for order in orders)
    if not is_rewritten and any(is_retention(*order) for order in orders):
        return
    raise DataError(
        f"One scaler took rows from {ours[0].path!r} and the other from {theirs[0].path!r}, in the "
        "same partition, and neither saw all the other's files there. If it was compacted in "
        "between, rows would count twice. Fit again."
    )


def _departed(
    old: Mapping[int, Record], new: Mapping[int, Record], listings: list[set[int]]
) -> tuple[list[Record], list[Record], list[Record]]:
    """Return the old files that had gone when the new were listed, the new, and the other old."""
    later = next((listed for listed in listings if new.keys() <= listed), set())
    gone = [record for key, record in old.items() if key not in later]
    return gone, list(new.values()), [record for key, record in old.items() if key in later]


def _by_home(records: Iterable[Record], tables: Mapping[str, int]) -> dict[str, list[Record]]:
    """Group the records by home. A table's id begins its paths, so even old records show it."""
    homes = defaultdict(list)
    for record in records:
        top = record.path.partition("/")[0]
        if home := top if top in tables else record.home:
            homes[home].append(record._replace(home=home))
    return homes


def _folder(record: Record) -> int:
    return address(record.home, posixpath.dirname(record.path) + "/")


def _table(records: list[Record]) -> pl.DataFrame:
    return pl.DataFrame(list(map(tuple, records)), SCHEMA, orient="row")


def _listed(site: Site, records: list[Record]) -> tuple[pl.Series, ...]:
    return (pl.Series(sorted(site.listing(records)), dtype=pl.Int64),) if records else ()


def _latest(listings: tuple[pl.Series, ...]) -> tuple[pl.Series, ...]:
    """Return the last few listings, without any that a later one contains."""
    kept = [
        addresses
        for place, addresses in enumerate(listings, 1)
        if not any(addresses.is_in(later.implode()).all() for later in listings[place:])
    ]
    return tuple(kept[-_MOST_LISTINGS:])


def _gone(records: list[Record]) -> str:
    return f"The fitted file {records[0].path!r} is gone, and its partition has new ones."


def warn_of_touched(names: Iterable[str]) -> None:
    if names := list(names):
        warn(
            f"The modification time, status or ETag of {listing(names, most=3)} has changed since "
            "the scaler took rows from there, and those were not read again. After a copy or a "
            "chmod, that is as it should be. If values were corrected, the scaler holds the old "
            "ones: fit again."
        )
