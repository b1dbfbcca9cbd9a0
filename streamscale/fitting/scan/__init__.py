"""One pass over a source."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.backends.eager import Kernels, Program
from streamscale.backends.eager.values import as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import holds_numbers, require
from streamscale.errors import DataError
from streamscale.fitting.plan import Answers
from streamscale.fitting.scan.sizing import (
    ColumnGroup,
    bulk_of,
    column_groups,
    columns_for,
    estimate_memory,
    fold_columns,
)
from streamscale.graph import Column, Graph
from streamscale.graph.signatures import conversion_of, conversions
from streamscale.io.filter import Where
from streamscale.io.reading import Reading
from streamscale.io.source import Piece, Source
from streamscale.runtime.admission import MemoryEstimate, taking
from streamscale.runtime.executor import merge_in_tree
from streamscale.stats.batch import BatchValues, Groupings, as_numeric
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.distinct import is_crowded, limit_check
from streamscale.stats.moments import MomentsOf
from streamscale.stats.statistic import ByKey, Statistic, Unions, bare
from streamscale.stats.tdigest import DigestOf, settled
from streamscale.stats.vocabulary import VocabularyOf
from streamscale.stats.weights import Recount, Weights


def check_weight_column(source: Source, name: str) -> None:
    require([name], source.schema, "the data, which should hold it as weights")
    if not holds_numbers(dtype := source.schema[name]):
        example = f" ({source.csv.examples[name]})" if name in source.csv.examples else ""
        raise DataError(
            source.csv.doubts.get(name)
            or f"Weights must be numbers, but column {name!r} holds {dtype}{example}."
        )


def weighed(frame: pl.DataFrame, name: str) -> tuple[pl.DataFrame, Array]:
    """The rows that count, and their weights."""
    weights = as_numeric(frame[name]).cast(pl.Float64).to_numpy()  # Null becomes NaN.
    least = weights.min(initial=np.inf)
    if not (least >= 0 and weights.max(initial=0) < np.inf):
        fault = "a missing" if np.isnan(least) else "a negative" if least < 0 else "an infinite"
        raise DataError(
            f"Column {name!r} holds {fault} weight. Each must be a finite number from 0 up: "
            "correct them, or leave those rows out with where= (--where)."
        )
    return (frame, weights) if least else (frame.filter(weights > 0), weights[weights > 0])


def recounted(answers: Answers, recount: Recount) -> dict[Statistic, Any]:
    def one(statistic: Statistic, answer: Any) -> Any:
        value = statistic.recounted(bare(answer), recount)
        return ByKey(answer.keys, value) if isinstance(answer, ByKey) else value

    return {statistic: one(statistic, answer) for statistic, answer in answers.items()}


class Gathered(NamedTuple):
    """The answers, if there were any rows; the rows taken in all, and from each file.

    A row of weight zero is taken from its file, but is not among `rows`.
    """

    answers: dict[Statistic, Any]
    rows: int
    taken: Counter[int]
    weights: Weights | None


def gather(reading: Reading, statistics: Sequence[Statistic], probe: Graph, label: str) -> Gathered:
    """`probe` makes those columns that the statistics read and the source lacks."""
    checks = {s: check for s in statistics if (check := _limit_check(s, reading.source))}
    with suppress(_CrowdedError):
        return _gather(reading, statistics, probe, label, frozenset(checks))
    # The keys alone show whether there are too many, in a small part of the time and memory.
    distinct = {check.columns: check for check in checks.values()}
    _gather(reading, list(distinct.values()), probe, "Counting keys")
    return _gather(reading, statistics, probe, label)


def _limit_check(statistic: Statistic, source: Source) -> Statistic | None:
    check = None if source.one_shot else limit_check(statistic)
    return check if check and (source.rows is None or source.rows > check.limit) else None


class _CrowdedError(DataError):
    """A batch suggests that a statistic will pass its limit of groups or categories."""

    def __str__(self) -> str:
        """A dask worker logs it."""
        return "Nearly every row has a key of its own, so the fit will count the keys first."


def _gather(
    reading: Reading,
    statistics: Sequence[Statistic],
    probe: Graph,
    label: str,
    watched: frozenset[Statistic] = frozenset(),
) -> Gathered:
    job, source = Gathering.of(reading, statistics, probe)
    job.watched = frozenset(n for n, statistic in enumerate(statistics) if statistic in watched)
    tasks = (
        ((piece, number), (piece.rows or 0) / len(job.strips))
        for number, strip in enumerate(job.strips)
        for piece in source.pieces(strip.columns, strip.piece_rows)
    )
    return job.finished(reading.map_reduce(job, tasks, label, source.rows, job.demand) or Partial())


@dataclass(frozen=True, eq=False)
class Partial:
    """For some of the rows and strips. Statistics go by number, which is less to send."""

    answers: dict[int, Any] = field(default_factory=dict)
    rows: int = 0
    taken: Counter[int] = field(default_factory=Counter)
    weights: Weights | None = None


@dataclass(eq=False)
class Gathering:
    statistics: tuple[Statistic, ...]
    probe: Graph
    strips: list[ColumnGroup]
    where: Where | None
    weight: str | None
    filtered_by: tuple[str, ...]
    demand: MemoryEstimate
    watched: frozenset[int] = frozenset()  # The statistics that may raise `_CrowdedError`.
    _is_crowded: bool = False
    _readers: dict[tuple[int, ...], "ColumnGroupReader"] = field(default_factory=dict)
    name = "fit"

    @classmethod
    def of(
        cls,
        reading: Reading,
        statistics: Sequence[Statistic],
        probe: Graph,
        steady_rows: int | None = None,
    ) -> tuple[Self, Source]:
        """With the source as the job should read it."""
        source, where = reading.source, reading.where
        raw = [x.name for statistic in statistics for x in statistic.reads if x.is_raw]
        require([*raw, *probe.inputs], source.schema)
        conversions(probe, source.schema)
        filtered_by = () if where is None else tuple(where.columns(source.schema))
        if reading.weight is not None:
            check_weight_column(source, reading.weight)
            filtered_by += (reading.weight,)
        counted = [s.columns[0] for s in statistics if isinstance(s, VocabularyOf)]
        names = {x.name for x in counted if x.is_raw} - set(filtered_by)
        source = source.keeping_codes(names, "counted")
        strips = column_groups(statistics, probe, source, filtered_by, steady_rows)
        reading.executor.check_room(demand := estimate_memory(statistics, strips, probe, source))
        job = cls(tuple(statistics), probe, strips, where, reading.weight, filtered_by, demand)
        return job, source

    @cached_property
    def fan_in(self) -> int:
        """Groups, matrices and long texts are large, so fewer of them wait to be merged."""
        is_large = any(s.by or isinstance(s, ComomentsOf) for s in self.statistics)
        return 2 if is_large or any(strip.text_cells for strip in self.strips) else 8

    @cached_property
    def _kernels(self) -> Kernels:
        return Kernels()

    def narrowed(self, strip: ColumnGroup, numbers: Sequence[int]) -> ColumnGroup:
        """For just some of its statistics, in the same batches."""
        wanted = columns_for([self.statistics[n] for n in numbers], self.probe, self.filtered_by)
        return replace(strip, statistics=tuple(numbers), columns=wanted or strip.columns[:1])

    def run(self, task: tuple[Piece, int]) -> Partial:
        if self._is_crowded:
            raise _CrowdedError
        piece, number = task
        batches = self.batches(piece, self.strips[number])
        found = merge_in_tree(batches, self.merge, self.fan_in) or Partial()
        return Partial(found.answers) if number else found  # Each row is counted once.

    def finished(self, found: Partial) -> Gathered:
        answers = {self.statistics[n]: found.answers[n] for n in sorted(found.answers)}
        if found.weights is not None:
            answers = recounted(answers, found.weights.recount())
        return Gathered(answers, found.rows, found.taken, found.weights)

    def merge(self, results: Sequence[Partial]) -> Partial:
        parts: dict[int, list[Any]] = {}
        taken: Counter[int] = Counter()
        for result in results:
            taken.update(result.taken)
            for number, answer in result.answers.items():
                parts.setdefault(number, []).append(answer)
        unions: Unions = {}
        merged = {n: self.statistics[n].merge(answers, unions) for n, answers in parts.items()}
        weights = [result.weights for result in results if result.weights is not None]
        rows = sum(result.rows for result in results)
        return Partial(merged, rows, taken, Weights.merge(*weights) if weights else None)

    def batches(self, piece: Piece, strip: ColumnGroup) -> Iterator[Partial]:
        """The answers for each batch, or for as many together as the strip pools."""
        each = self._each_batch(piece, strip)
        if strip.pooled == 1:
            return each
        return map(self._pooled, iter(lambda: list(islice(each, strip.pooled)), []))

    def _pooled(self, results: Sequence[Partial]) -> Partial:
        found = self.merge(results)
        return replace(found, answers={n: settled(answer) for n, answer in found.answers.items()})

    def _each_batch(self, piece: Piece, strip: ColumnGroup) -> Iterator[Partial]:
        if (reader := self._readers.get(strip.statistics)) is None:
            own = {number: self.statistics[number] for number in strip.statistics}
            reader = ColumnGroupReader(own, self.probe, self._kernels, is_pooled=strip.pooled > 1)
            self._readers[strip.statistics] = reader
        files = [span.file.number for span in piece.spans]
        bounds = np.cumsum([0, *(span.rows for span in piece.spans)])
        for whole in piece.frames(strip.columns, strip.batch_rows):
            frame, ends = whole, bounds.clip(0, len(whole))
            if self.where is not None:
                mask = self.where.mask(whole)
                frame, ends = whole.filter(mask), np.searchsorted(mask.arg_true().to_numpy(), ends)
            bounds = bounds - len(whole)
            taken: Counter[int] = Counter()
            for file, rows in zip(files, np.diff(ends).tolist(), strict=True):
                taken[file] += rows
            del whole
            weights = summary = None
            if self.weight is not None:
                frame, weights = weighed(frame, self.weight)
                summary = Weights.of(self.weight, weights) if len(frame) else None
            answers, rows = reader(frame, weights) if len(frame) else {}, len(frame)
            del frame
            if any(is_crowded(answers[number], rows) for number in self.watched & answers.keys()):
                self._is_crowded = True
                raise _CrowdedError
            yield Partial(answers, rows, taken, summary)
            del answers


class ColumnGroupReader:
    """Answers some numbered statistics for batch after batch."""

    def __init__(
        self,
        statistics: dict[int, Statistic],
        probe: Graph,
        kernels: Kernels,
        *,
        is_pooled: bool = False,
    ) -> None:
        self._is_pooled = is_pooled
        read = dict.fromkeys(column for s in statistics.values() for column in s.reads)
        self._made = [column for column in read if not column.is_raw]
        self._probe = probe = probe.upstream(self._made)
        self._folds = fold_columns(probe)
        keys = [replace(key, dtype=pl.String()) for s in statistics.values() for key in s.by]
        values = [column for s in statistics.values() for column in s.columns]
        self._raw = {x: None for x in [*probe.inputs.values(), *values, *keys] if x.is_raw}
        self._program = Program(probe.nodes, list(probe.inputs.values()), self._made, kernels)
        self._feeds: dict[Any, dict[int, Statistic]] = {}
        # A digest may sort the values that the others would sum, so it comes last.
        for number in sorted(statistics, key=lambda n: isinstance(statistics[n], DigestOf)):
            self._feeds.setdefault(statistics[number].scope, {})[number] = statistics[number]

    def __call__(self, frame: pl.DataFrame, weights: Array | None = None) -> dict[int, Any]:
        batch = {Column(series.name): series for series in frame.get_columns()}
        for column in self._raw:
            if conversion := conversion_of(batch[column].dtype, column.dtype):
                batch[column] = conversion.function(batch[column])
        if self._made:
            made = self._program([batch[column] for column in self._probe.inputs.values()])
            batch |= zip(self._made, map(as_series, made), strict=True)
        answers: dict[int, Any] = {}
        groupings: Groupings = {}
        for statistics in self._feeds.values():
            kinds, first = set(map(type, statistics.values())), next(iter(statistics.values()))
            # Sums are taken before any sort, so that no statistic changes another's bits.
            sums = MomentsOf in kinds
            sorts = DigestOf in kinds and not sums
            feed = BatchValues(
                *first.scope, batch, groupings, sorts, sums, weights, self._is_pooled
            )
            # Groups that an earlier feed has found are already in memory.
            new = [] if first.by in groupings else statistics.values()
            with taking(partial(bulk_of, new, feed, self._folds)):
                answers |= {n: statistic.answer(feed) for n, statistic in statistics.items()}
        return answers
