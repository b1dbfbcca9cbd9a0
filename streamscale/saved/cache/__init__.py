"""The cache, which keeps accumulators between fits so that a fit reads only what is new.

A lake is cut into *cached pieces* that do not depend on each other. An entry holds the results of
some statistics for one such piece. A pass merges stored results, and reads only what they lack.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from streamscale.base.hashing import content_hash
from streamscale.base.storage import Location
from streamscale.errors import counted, listing, warn
from streamscale.fitting.scan import Gathered, Gathering, Partial
from streamscale.graph import Graph
from streamscale.io.reading import Reading
from streamscale.io.source import FilePiece, Source
from streamscale.io.stage import staged
from streamscale.runtime.executor import merge_in_tree
from streamscale.saved.cache.entries import (
    CacheEntry,
    CacheFolder,
    DamagedEntryError,
    Tiles,
    cached_pieces,
    entry_name,
    piece_key,
    row_keys,
    statistic_keys,
    tiles_of,
)
from streamscale.stats.statistic import Statistic

_FAN_IN = 4  # A piece's batches merge so many at a time. This decides the bits that are stored.
_FEW = 0.5  # If fewer than this share of the tasks are new, they are read first.


class Cache:
    """The passes of one fit, which read only what the folder `place` lacks. See `can_serve`."""

    def __init__(self, place: Location) -> None:
        self._folder = CacheFolder(place)
        self._contents: dict[str, frozenset[str]] = {}
        self._read: set[int] = set()

    @property
    def files_read(self) -> int:
        """The number of files that any of the passes read."""
        return len(self._read)

    def gather(
        self, reading: Reading, statistics: Sequence[Statistic], probe: Graph, label: str
    ) -> Gathered:
        reading, probe = staged(reading, probe)
        whole = reading.source
        longest = max((piece.rows for piece in cached_pieces(whole)), default=1)
        gathering, lake = Gathering.of(reading, statistics, probe, steady_rows=longest)
        job = _Reusing(gathering, statistic_keys(statistics, probe, whole), self._folder)
        pieces = list(cached_pieces(lake))
        tasks = list(self._tasks(job, lake, pieces, row_keys(reading, whole, pieces)))
        used = self._folder.note_use({name for task in tasks for name in task.entries})
        reading.executor.check_visible(used)
        # Results are taken in order, so a read among many quick loads would run on its own.
        new = [task for task in tasks if task.rows_key and not task.helpful]
        if 0 < len(new) < len(tasks) * _FEW:
            self._run(reading, replace(job, only_stores=True), new, f"{label} new files")
            tasks = [task._replace(helpful=task.helpful or [task.contents]) for task in tasks]
        return gathering.finished(self._run(reading, job, tasks, label))

    def _run(self, reading: Reading, job: "_Reusing", tasks: list["_Task"], label: str) -> Partial:
        shares = [task.piece.rows / len(job.gathering.column_groups) for task in tasks]
        found = reading.map_reduce(
            job, zip(tasks, shares, strict=True), label, round(sum(shares)), job.gathering.estimate
        )
        if found is None:
            return Partial()
        self._read |= found.read
        if found.damaged:
            warn(
                f"{counted(len(found.damaged), 'file')} in the cache {job.folder.place} could "
                f"not be used, being damaged or from elsewhere: {listing(found.damaged, most=1)}. "
                "The data was read again."
            )
        return found.partial

    def _tasks(
        self, job: "_Reusing", lake: Source, pieces: list[FilePiece], rows: list[str | None]
    ) -> Iterator["_Task"]:
        index = job.folder.index()
        for number, group in enumerate(job.gathering.column_groups):
            wanted = {job.keys[n] for n in group.statistics}
            contents = content_hash(sorted(wanted))
            for piece, key, tiles in zip(pieces, rows, tiles_of(lake, pieces, group), strict=True):
                rows_key = piece_key(key, piece, group, tiles) if key else ""
                helpful = [contents]
                if contents not in (stored := index.get(rows_key, [])):
                    helpful = self._cover(job.folder, wanted, rows_key, stored)
                yield _Task(piece, number, rows_key, contents, helpful, tiles)

    def _cover(
        self, folder: CacheFolder, wanted: set[str], rows_key: str, stored: list[str]
    ) -> list[str]:
        """Return those entries of other fits that hold some of the `wanted` statistics."""
        helpful: list[str] = []
        for contents in stored:
            if not self._contents.get(contents):
                self._contents[contents] = folder.keys_in(entry_name(rows_key, contents))
            if wanted & self._contents[contents] or not (wanted or helpful):
                helpful.append(contents)
                wanted = wanted - self._contents[contents]
        return helpful


def can_serve(reading: Reading) -> bool:
    """Return whether a cache can serve these rows, and warn if it cannot."""
    if not reading.source.has_files:
        warn("The cache is not used, because the source is neither files nor a table.")
    elif reading.where is not None and reading.where.is_opaque:
        warn(
            "The cache is not used, because the filter calls Python or a plugin, or draws at "
            "random, so the rows that it keeps may change unseen."
        )
    else:
        return True
    return False


class _Task(NamedTuple):
    """One cached piece and one column group.

    `contents` is the hash of the group's statistics. `helpful` has those of the entries to open.
    """

    piece: FilePiece
    group: int
    rows_key: str  # This is empty if the result cannot be stored.
    contents: str
    helpful: list[str]
    tiles: Tiles

    @property
    def entries(self) -> list[str]:
        return [entry_name(self.rows_key, one) for one in (self.contents, *self.helpful)]


@dataclass(frozen=True, eq=False)
class _Result:
    partial: Partial
    read: frozenset[int] = frozenset()
    damaged: list[str] = field(default_factory=list)

    @property
    def answers(self) -> dict[int, Any]:
        return self.partial.answers


@dataclass(frozen=True, eq=False)
class _Reusing:
    """A job that wraps `Gathering`: it loads what the cache holds, and stores what it reads."""

    gathering: Gathering
    keys: list[str]
    folder: CacheFolder
    only_stores: bool = False
    name = "fit"

    @property
    def fan_in(self) -> int:
        return self.gathering.fan_in

    def run(self, task: _Task) -> _Result:
        group = self.gathering.column_groups[task.group]
        files = list(dict.fromkeys(span.file.number for span in task.piece.spans))
        known, damaged = self._stored(task, files)
        lacking = [n for n in group.statistics if known is None or n not in known.answers]
        if must_read := known is None or bool(lacking and known.rows):
            narrow = self.gathering.narrowed(group, lacking)
            parts = task.tiles or ((piece, None) for piece in task.piece.cut(group.piece_rows))
            batches = chain.from_iterable(self.gathering.batches(p, narrow, t) for p, t in parts)
            fresh = merge_in_tree(batches, self.gathering.merge, _FAN_IN) or Partial()
            known = replace(fresh, answers=fresh.answers | (known.answers if known else {}))
            if task.rows_key:
                answers = {self.keys[n]: known.answers[n] for n in sorted(known.answers)}
                taken = tuple(known.taken[file] for file in files)
                entry = CacheEntry(task.rows_key, known.rows, taken, known.weights, answers)
                self.folder.write(entry, task.contents)
        assert known is not None
        partial = known if task.group == 0 else Partial(known.answers)
        read = frozenset(files if must_read else ())
        return _Result(Partial() if self.only_stores else partial, read, damaged)

    def merge(self, results: Sequence[_Result]) -> _Result:
        return _Result(
            self.gathering.merge([result.partial for result in results]),
            frozenset().union(*(result.read for result in results)),
            [name for result in results for name in result.damaged],
        )

    def _stored(self, task: _Task, files: list[int]) -> tuple[Partial | None, list[str]]:
        known, damaged = None, []
        answers: dict[int, Any] = {}
        for contents in task.helpful:
            try:
                entry = self.folder.read(task.rows_key, contents)
            except DamagedEntryError:
                damaged.append(entry_name(task.rows_key, contents))
                continue
            if entry is None:
                continue
            for number in self.gathering.column_groups[task.group].statistics:
                stored = entry.answers.get(self.keys[number])
                if (answer := self.gathering.statistics[number].from_cache(stored)) is not None:
                    answers[number] = answer
            taken = Counter(dict(zip(files, entry.taken, strict=True)))
            known = Partial(answers, entry.rows, taken, entry.weights)
        return known, damaged
