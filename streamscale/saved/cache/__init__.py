"""A cache keeps accumulators between fits, so that a fit reads only what is new."""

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
from streamscale.io.source import FilePiece
from streamscale.runtime.executor import merge_in_tree
from streamscale.saved.cache.entries import (
    CacheEntry,
    CacheFolder,
    DamagedEntryError,
    entry_name,
    portion_key,
    portions,
    row_keys,
    statistic_keys,
)
from streamscale.stats.statistic import Statistic

_FAN_IN = 4  # Within a portion. It is fixed, since it decides the bits of what is stored.
_FEW = 0.5


class Cache:
    """The passes of one fit, which read only what the folder `place` lacks. See `can_serve`."""

    def __init__(self, place: Location) -> None:
        self._folder = CacheFolder(place)
        self._contents: dict[str, frozenset[str]] = {}
        self._read: set[int] = set()

    @property
    def files_read(self) -> int:
        """By any of the passes."""
        return len(self._read)

    def gather(
        self, reading: Reading, statistics: Sequence[Statistic], probe: Graph, label: str
    ) -> Gathered:
        whole = reading.source
        longest = max((part.rows for part in portions(whole)), default=1)
        gathering, lake = Gathering.of(reading, statistics, probe, steady_rows=longest)
        job = _Reusing(gathering, statistic_keys(statistics, probe, whole), self._folder)
        parts = list(portions(lake))
        tasks = list(self._tasks(job, parts, row_keys(reading, whole, parts)))
        used = self._folder.note_use({name for task in tasks for name in task.entries})
        reading.executor.check_visible(used)
        # Results are taken in order, so a read among many quick loads would run on its own.
        new = [task for task in tasks if task.portion and not task.helpful]
        if 0 < len(new) < len(tasks) * _FEW:
            self._run(reading, replace(job, only_stores=True), new, f"{label} new files")
            tasks = [task._replace(helpful=task.helpful or [task.contents]) for task in tasks]
        return gathering.finished(self._run(reading, job, tasks, label))

    def _run(self, reading: Reading, job: "_Reusing", tasks: list["_Task"], label: str) -> Partial:
        demand = job.gathering.demand
        shares = [task.part.rows / len(job.gathering.strips) for task in tasks]
        found = reading.map_reduce(
            job, zip(tasks, shares, strict=True), label, round(sum(shares)), demand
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
        self, job: "_Reusing", parts: list[FilePiece], rows: list[str | None]
    ) -> Iterator["_Task"]:
        index = job.folder.index()
        for number, strip in enumerate(job.gathering.strips):
            wanted = {job.keys[n] for n in strip.statistics}
            contents = content_hash(sorted(wanted))
            for part, key in zip(parts, rows, strict=True):
                portion = portion_key(key, part, strip) if key else ""
                helpful = [contents]
                if contents not in (stored := index.get(portion, [])):
                    helpful = self._cover(job.folder, wanted, portion, stored)
                yield _Task(part, number, portion, contents, helpful)

    def _cover(
        self, folder: CacheFolder, wanted: set[str], portion: str, stored: list[str]
    ) -> list[str]:
        """Those entries of other fits that hold some of what is wanted."""
        helpful: list[str] = []
        for contents in stored:
            if not self._contents.get(contents):
                self._contents[contents] = folder.keys_in(entry_name(portion, contents))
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
    """`contents` names the strip's statistics, and `helpful` those of the entries to open."""

    part: FilePiece
    strip: int
    portion: str  # Empty if it cannot be stored.
    contents: str
    helpful: list[str]

    @property
    def entries(self) -> list[str]:
        return [entry_name(self.portion, one) for one in (self.contents, *self.helpful)]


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
    gathering: Gathering
    keys: list[str]
    folder: CacheFolder
    only_stores: bool = False
    name = "fit"

    @property
    def fan_in(self) -> int:
        return self.gathering.fan_in

    def run(self, task: _Task) -> _Result:
        strip = self.gathering.strips[task.strip]
        files = list(dict.fromkeys(span.file.number for span in task.part.spans))
        known, damaged = self._stored(task, files)
        lacking = [n for n in strip.statistics if known is None or n not in known.answers]
        if must_read := known is None or bool(lacking and known.rows):
            narrow = self.gathering.narrowed(strip, lacking)
            pieces = task.part.cut(strip.piece_rows)
            batches = chain.from_iterable(self.gathering.batches(p, narrow) for p in pieces)
            fresh = merge_in_tree(batches, self.gathering.merge, _FAN_IN) or Partial()
            known = replace(fresh, answers=fresh.answers | (known.answers if known else {}))
            if task.portion:
                answers = {self.keys[n]: known.answers[n] for n in sorted(known.answers)}
                taken = tuple(known.taken[file] for file in files)
                entry = CacheEntry(task.portion, known.rows, taken, known.weights, answers)
                self.folder.write(entry, task.contents)
        assert known is not None
        partial = known if task.strip == 0 else Partial(known.answers)
        read = frozenset(files * must_read)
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
                entry = self.folder.read(task.portion, contents)
            except DamagedEntryError:
                damaged.append(entry_name(task.portion, contents))
                continue
            if entry is None:
                continue
            for number in self.gathering.strips[task.strip].statistics:
                stored = entry.answers.get(self.keys[number])
                if (answer := self.gathering.statistics[number].from_cache(stored)) is not None:
                    answers[number] = answer
            taken = Counter(dict(zip(files, entry.taken, strict=True)))
            known = Partial(answers, entry.rows, taken, entry.weights)
        return known, damaged
