"""A scan is one pass over a source, which gathers any number of statistics.

`gather` makes a `Gathering`, which is a job for the executor. Each task reads one group of columns
from one piece, or from one tile of its arrays. `ColumnGroupReader` turns each batch into
accumulators, and those are merged in a fixed tree, so the result does not depend on the order in
which tasks finish.

The arithmetic is in `stats`: `Statistic.answer` calls the `of` method of each statistic, such as
`stats.moments.MomentsOf`. The public `streamscale.scan` is unrelated, and is in `io.reading`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.backends.eager import Kernels, Program
from streamscale.backends.eager.folds import folds_of
from streamscale.backends.eager.values import as_series
from streamscale.base.arrays import Array
from streamscale.base.columns import Elements, element_type, holds_numbers, require
from streamscale.base.shapes import Tile, shape_of
from streamscale.errors import DataError, UsageError
from streamscale.fitting.plan import Answers
from streamscale.fitting.scan.memory import batch_result_size, estimate_memory
from streamscale.fitting.scan.sizing import (
    ColumnGroup,
    columns_for,
    fold_columns,
    group_columns,
    has_large_partials,
    without_folds,
)
from streamscale.graph import Column, Fold, Graph
from streamscale.graph.past import split
from streamscale.graph.signatures import conversion_of, conversions
from streamscale.io.filter import Where
from streamscale.io.reading import Reading
from streamscale.io.source import Piece, Source
from streamscale.io.stage import staged
from streamscale.runtime.admission import MemoryEstimate, taking
from streamscale.runtime.executor import merge_in_tree
from streamscale.runtime.progress import tracking
from streamscale.stats.batch import BatchValues, Groupings, Shared, as_numeric
from streamscale.stats.distinct import is_crowded, limit_check
from streamscale.stats.moments import MomentsOf
from streamscale.stats.statistic import ByKey, Statistic, Unions, bare
from streamscale.stats.summaries import Runs, SummariesOf, summarised
from streamscale.stats.tdigest import DigestOf, settled
from streamscale.stats.vocabulary import VocabularyOf
from streamscale.stats.weights import Recount, Weights


class Gathered(NamedTuple):
    """The result of a pass. `answers` is empty if there were no rows.

    `taken` counts the rows taken from each file. Those of weight zero count there, but not in
    `rows`.
    """

    answers: dict[Statistic, Any]
    rows: int
    taken: Counter[int]
    weights: Weights | None


def gather(reading: Reading, statistics: Sequence[Statistic], probe: Graph, label: str) -> Gathered:
    """Make one pass. `probe` makes the columns that the statistics read and the source lacks."""
    if reading.source.is_remote and split(probe) is not None:
        raise UsageError(
            "Spark reads a partition at a time, but this needs the outputs of Window or Lag, which "
            "look across partitions. Write the DataFrame to Parquet, and pass the path."
        )
    reading, probe = staged(reading, probe)
    checks = {s: check for s in statistics if (check := _limit_check(s, reading.source))}
    with suppress(_CrowdedError):
        return _gather(reading, statistics, probe, label, frozenset(checks))
    # A batch had so many distinct keys that the pass stopped. Count the keys before trying again.
    # The keys alone show whether there are too many: for 8 million, in 0.6 s in place of 7.7 s.
    distinct = {check.columns: check for check in checks.values()}
    _gather(reading, list(distinct.values()), probe, "Counting keys")
    return _gather(reading, statistics, probe, label)


@dataclass(frozen=True, eq=False)
class Partial:
    """The results for some rows and columns, with the same fields as `Gathered`.

    The keys of `answers` are positions in `Gathering.statistics`, since a number is less to send.
    """

    answers: dict[int, Any] = field(default_factory=dict)
    rows: int = 0
    taken: Counter[int] = field(default_factory=Counter)
    weights: Weights | None = None


@dataclass(eq=False)
class Gathering:
    """The job of one pass. The executor calls `run` for each task, and `merge` on the results."""

    statistics: tuple[Statistic, ...]
    probe: Graph
    column_groups: list[ColumnGroup]
    where: Where | None
    weight: str | None
    filtered_by: tuple[str, ...]
    estimate: MemoryEstimate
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
        """Return the job, and the source as the job should read it."""
        source, where = reading.source, reading.where
        raw = [x.name for statistic in statistics for x in statistic.reads if x.is_raw]
        require([*raw, *probe.inputs], source.schema)
        conversions(probe, source.schema)
        filtered_by = () if where is None else tuple(where.columns(source.schema))
        if reading.weight is not None:
            _check_weight_column(source, reading.weight, statistics)
            filtered_by += (reading.weight,)
        counted = [s.columns[0] for s in statistics if isinstance(s, VocabularyOf)]
        names = {x.name for x in counted if x.is_raw} - set(filtered_by)
        source = source.keeping_codes(names, "counted")
        column_groups = group_columns(
            statistics, probe, source, filtered_by, steady_rows, reading.weight
        )
        reading.executor.check_room(
            estimate := estimate_memory(statistics, column_groups, probe, source)
        )
        job = cls(
            tuple(statistics), probe, column_groups, where, reading.weight, filtered_by, estimate
        )
        return job, source

    @cached_property
    def fan_in(self) -> int:
        """How many results are merged at once. It is lower if they are large."""
        is_large = any(map(has_large_partials, self.statistics))
        return 2 if is_large or any(group.text_cells for group in self.column_groups) else 8

    @cached_property
    def _kernels(self) -> Kernels:
        return Kernels()

    def narrowed(self, group: ColumnGroup, numbers: Sequence[int]) -> ColumnGroup:
        """Return the column group for just some of its statistics, in the same batches."""
        wanted = columns_for([self.statistics[n] for n in numbers], self.probe, self.filtered_by)
        return replace(group, statistics=tuple(numbers), columns=wanted or group.columns[:1])

    def run(self, task: tuple[Piece, int, Tile | None]) -> Partial:
        if self._is_crowded:
            raise _CrowdedError
        piece, number, tile = task
        batches = self.batches(piece, self.column_groups[number], tile)
        found = merge_in_tree(batches, self.merge, self.fan_in) or Partial()
        return Partial(found.answers) if number else found  # Only the first group counts rows.

    def finished(self, found: Partial) -> Gathered:
        answers = {self.statistics[n]: found.answers[n] for n in sorted(found.answers)}
        if found.weights is not None:
            answers = recounted(answers, found.weights.recount())
        elif self.weight is not None:  # Every weight was zero.
            return Gathered({}, 0, found.taken, None)
        return Gathered(answers, found.rows, found.taken, found.weights)

    def merge(self, results: Sequence[Partial]) -> Partial:
        """Merge the results. A list of them is emptied, so that each answer is freed once used."""
        weights = [result.weights for result in results if result.weights is not None]
        rows, taken = sum(result.rows for result in results), Counter[int]()
        for counts in (result.taken for result in results):
            taken.update(counts)
        present = dict.fromkeys(number for result in results for number in result.answers)
        parts = {n: [x.answers[n] for x in results if n in x.answers] for n in present}
        if isinstance(results, list):
            results.clear()
        merged: dict[int, Any] = {}
        for _, numbers in groupby(present, lambda n: self.statistics[n].by):
            unions: Unions = {}  # They go by the identity of keys, so `held` keeps those alive.
            held = {n: parts.pop(n) for n in numbers}
            merged |= {n: self.statistics[n].merge(own, unions) for n, own in held.items()}
        return Partial(merged, rows, taken, Weights.merge(*weights) if weights else None)

    def batches(
        self, piece: Piece, group: ColumnGroup, tile: Tile | None = None
    ) -> Iterator[Partial]:
        """Yield a result for each batch, or one for every `group.pooled` batches."""
        if group.parts and piece.rows:
            return iter([self._by_parts(piece, group)])
        each = self._each_batch(piece, group, tile, {})
        if group.pooled == 1:
            return each
        return map(self._pooled, iter(lambda: list(islice(each, group.pooled)), []))

    def _by_parts(self, piece: Piece, group: ColumnGroup) -> Partial:
        """Find the folds of a piece's rows, and then the statistics of one part after another."""

        def whole(names: Sequence[str]) -> Iterator[pl.Series]:
            for start in range(0, len(names), group.hashed_together):
                some = names[start : start + group.hashed_together]
                yield from pl.concat(piece.frames(some, group.piece_rows), rechunk=False)

        read = (x for number in group.statistics for x in self.statistics[number].reads)
        folds: dict[Column, pl.Series] = {}
        for node in self.probe.upstream(read).nodes:
            if isinstance(fold := node.operation, Fold):
                hashed, [made] = whole([x.name for x in node.inputs]), node.outputs
                folds[made] = pl.Series(made.made_by, folds_of(hashed, fold.count, fold.precisions))
        batches = (self._each_batch(piece, part, None, folds) for part in group.parts)
        found = [merge_in_tree(own, self.merge, self.fan_in) or Partial() for own in batches]
        return replace(found[0], answers={n: x for part in found for n, x in part.answers.items()})

    def _pooled(self, results: Sequence[Partial]) -> Partial:
        found = self.merge(results)
        return replace(found, answers={n: settled(answer) for n, answer in found.answers.items()})

    def _reader(
        self, group: ColumnGroup, tile: Tile | None, folds: Collection[Column]
    ) -> "ColumnGroupReader":
        own = {number: self.statistics[number] for number in group.statistics}
        if tile is not None:  # There may be thousands, so nothing is kept for a tile.
            return ColumnGroupReader(own, self.probe, Kernels(), tile=tile)
        if (reader := self._readers.get(group.statistics)) is None:
            reader = ColumnGroupReader(
                own, self.probe, self._kernels, is_pooled=group.pooled > 1, folds=folds
            )
            self._readers[group.statistics] = reader
        return reader

    def _each_batch(
        self, piece: Piece, group: ColumnGroup, tile: Tile | None, folds: Mapping[Column, pl.Series]
    ) -> Iterator[Partial]:
        """Read, filter and weigh each batch of a piece, and yield its accumulators."""
        reader, counts_rows = self._reader(group, tile, folds), tile is None or tile.is_first
        files = [span.file.number for span in piece.spans]
        keys = [span.file.folder_keys for span in piece.spans] if reader.needs_runs else []
        # A batch may cross files. `bounds` says where each span starts and ends, counted from the
        # batch's first row, and `ends` says the same among the batch's rows that pass the filter.
        bounds = np.cumsum([0, *(span.rows for span in piece.spans)])
        frames = piece.frames(group.columns, group.rows_of(tile))
        for whole in (
            chain.from_iterable(map(reader.slices, frames)) if group.has_tokens else frames
        ):
            given_folds = [x.slice(-int(bounds[0]), len(whole)) for x in folds.values()]
            frame, ends = whole.hstack(given_folds) if folds else whole, bounds.clip(0, len(whole))
            if self.where is not None:
                mask = self.where.mask(whole)
                frame, ends = frame.filter(mask), np.searchsorted(mask.arg_true().to_numpy(), ends)
            bounds = bounds - len(whole)
            taken: Counter[int] = Counter()
            for file, rows in zip(files, np.diff(ends).tolist(), strict=True):
                taken[file] += rows
            del whole
            weights = summary = None
            if self.weight is not None:
                given = frame[self.weight]
                frame, weights, summary = _weighed(frame, self.weight)
                if len(frame) < len(given):
                    ends = np.searchsorted(np.flatnonzero(given.cast(pl.Float64)), ends)
                del given
            runs = None
            if keys:
                filled = np.flatnonzero(lengths := np.diff(ends))
                runs = Runs([keys[span] for span in filled], lengths[filled])
            answers, rows = reader(frame, weights, runs) if len(frame) else {}, len(frame)
            del frame
            if any(is_crowded(answers[number], rows) for number in self.watched & answers.keys()):
                self._is_crowded = True
                raise _CrowdedError
            if counts_rows:
                yield Partial(answers, rows, taken, summary)
            else:  # The first tile has counted the rows, but each has its own elements' weights.
                yield Partial(answers, weights=summary if isinstance(weights, pl.Series) else None)
            del answers, weights


class ColumnGroupReader:
    """A reader computes the statistics of one column group for batch after batch.

    It opens no file. `Gathering` calls it with each frame that a piece yields. Those frames
    already hold any `folds`, each named by what made it.
    """

    def __init__(
        self,
        statistics: dict[int, Statistic],
        probe: Graph,
        kernels: Kernels,
        *,
        is_pooled: bool = False,
        tile: Tile | None = None,
        folds: Collection[Column] = (),
    ) -> None:
        self._given, self._folds = list(folds), fold_columns(probe)
        self._is_pooled, self._tile = is_pooled, tile
        read = dict.fromkeys(column for s in statistics.values() for column in s.reads)
        self._made = [column for column in read if not column.is_raw]
        probe = (without_folds(probe) if folds else probe).upstream(self._made)
        self._probe = probe = probe if tile is None else probe.cropped(tile.slices)
        keys = [replace(key, dtype=pl.String()) for s in statistics.values() for key in s.by]
        measured = [column for s in statistics.values() for column in s.columns]
        self._raw = {x: None for x in [*probe.inputs.values(), *measured, *keys] if x.is_raw}
        self._inputs = [*probe.inputs.values(), *folds]
        self._program = Program(probe.nodes, self._inputs, self._made, kernels)
        self._by_scope: dict[Any, dict[int, Statistic]] = {}
        self._summaries = {n: s for n, s in statistics.items() if isinstance(s, SummariesOf)}
        self.needs_runs = any(s.partitions for s in self._summaries.values())
        others = [number for number in statistics if number not in self._summaries]
        # A digest may sort the values that the others would sum, so it comes last.
        for number in sorted(others, key=lambda n: isinstance(statistics[n], DigestOf)):
            self._by_scope.setdefault(statistics[number].scope, {})[number] = statistics[number]

    def slices(self, frame: pl.DataFrame) -> list[pl.DataFrame]:
        """Cut a frame where its texts would give too many tokens at once."""
        return [frame.slice(*run) for run in self._probe.token_slices(frame.get_column, len(frame))]

    def __call__(
        self,
        frame: pl.DataFrame,
        weights: Array | pl.Series | None = None,
        runs: Runs | None = None,
    ) -> dict[int, Any]:
        """`weights` has a number for each row, or is an array column with one for each element."""
        of_rows, of_elements = (
            (None, weights) if isinstance(weights, pl.Series) else (weights, None)
        )
        batch = {Column(series.name): series for series in frame.get_columns()}
        batch |= {fold: frame[fold.made_by] for fold in self._given}
        for column in self._raw:
            if conversion := conversion_of(batch[column].dtype, column.dtype):
                batch[column] = conversion.function(batch[column])
        if self._made:
            made = self._program([batch[column] for column in self._inputs])
            batch |= zip(self._made, map(as_series, made), strict=True)
        answers: dict[int, Any] = {}
        if self._summaries:
            found = summarised(list(self._summaries.values()), batch, of_rows, runs)
            answers |= zip(self._summaries, found, strict=True)
        groupings: Groupings = {}
        shared = Shared({}, {})
        # The histogram of each position gives that of all the values, so positions come first.
        for _, statistics in sorted(self._by_scope.items(), key=lambda pair: not pair[0][-1]):
            first = next(iter(statistics.values()))
            # Sums are taken before any sort, so that no statistic changes another's bits.
            sums = MomentsOf in map(type, statistics.values())
            values = BatchValues(
                *first.scope,
                batch,
                groupings,
                sums,
                of_rows,
                self._is_pooled,
                self._tile,
                of_elements,
                shared,
            )
            if first.by and isinstance(first.by[0].dtype, pl.List):
                values = values.by_element({x for s in statistics.values() for x in s.reads})
            # Groups that were found for an earlier scope are already in memory.
            new = [] if first.by in groupings else statistics.values()
            with taking(partial(batch_result_size, new, values, self._folds)):
                answers |= {n: statistic.answer(values) for n, statistic in statistics.items()}
        return answers


def recounted(answers: Answers, recount: Recount) -> dict[Statistic, Any]:
    """Return the results with their counts in another unit of weight."""

    def one(statistic: Statistic, answer: Any) -> Any:
        value = statistic.recounted(bare(answer), recount)
        return ByKey(answer.keys, value) if isinstance(answer, ByKey) else value

    return {statistic: one(statistic, answer) for statistic, answer in answers.items()}


def _gather(
    reading: Reading,
    statistics: Sequence[Statistic],
    probe: Graph,
    label: str,
    watched: frozenset[Statistic] = frozenset(),
) -> Gathered:
    job, source = Gathering.of(reading, statistics, probe)
    job.watched = frozenset(n for n, statistic in enumerate(statistics) if statistic in watched)

    if source.is_remote:
        [group] = job.column_groups
        with tracking(label, None, reading.progress) as advance:
            found = source.reduce(job, lambda x: (x, 0, None), group.columns, group.piece_rows)
            advance(found.rows if found else 0)
        return job.finished(found or Partial())

    def share(piece: Piece, tile: Tile | None, group: ColumnGroup) -> float:
        part = 1.0
        if tile is not None:
            whole = job.statistics[group.statistics[0]].columns[0].dtype
            part = prod(tile.shape) / prod(shape_of(whole))
        return part * (piece.rows or 0) / len(job.column_groups)

    tasks = (
        ((piece, number, tile), share(piece, tile, group))
        for number, group in enumerate(job.column_groups)
        for piece, tile in group.pieces(source)
    )
    return job.finished(
        reading.map_reduce(job, tasks, label, source.rows, job.estimate) or Partial()
    )


def _limit_check(statistic: Statistic, source: Source) -> Statistic | None:
    check = None if source.one_shot else limit_check(statistic)
    return check if check and (source.rows is None or source.rows > check.limit) else None


class _CrowdedError(DataError):
    """A batch suggests that a statistic will pass its limit of groups or categories."""

    def __str__(self) -> str:
        """Return the message, which only a dask worker's log shows."""
        return "Nearly every row has a key of its own, so the fit will count the keys first."


def _check_weight_column(source: Source, name: str, statistics: Sequence[Statistic]) -> None:
    require([name], source.schema, "the data, which should hold it as weights")
    shape = shape_of(dtype := source.schema[name])
    if not holds_numbers(element_type(dtype) if shape else dtype):
        example = f" ({source.csv.examples[name]})" if name in source.csv.examples else ""
        raise DataError(
            source.csv.doubts.get(name)
            or f"Weights must be numbers, but column {name!r} holds {dtype}{example}."
        )
    for statistic in (s for s in statistics if shape and not isinstance(s, SummariesOf)):
        if not shape_of((x := statistic.columns[0]).dtype):
            raise DataError(
                f"The weights in {name!r} are arrays, but column {x.name!r} holds {x.dtype}. Leave "
                "that column out, or fit it apart."
            )
        if not statistic.splits_cells:
            raise UsageError(
                f"The weights in {name!r} are arrays, but a step on {x.name!r} needs one weight "
                "for each row. PCA, per_element=True, drift by group and your own statistics do."
            )


def _weighed(
    frame: pl.DataFrame, name: str
) -> tuple[pl.DataFrame, Array | pl.Series, Weights | None]:
    """Return the rows that count, their weights, and a summary of those that are not zero.

    With a weight for each element, every row counts, since other tiles of it may have weight.
    """
    is_array = bool(shape_of((column := frame[name]).dtype))
    numbers = Elements(column, of_null_rows=True).values if is_array else column
    weights = as_numeric(numbers).cast(pl.Float64).to_numpy()  # Null becomes NaN.
    least = weights.min(initial=np.inf)
    if not (least >= 0 and weights.max(initial=0) < np.inf):
        fault = "a missing" if np.isnan(least) else "a negative" if least < 0 else "an infinite"
        raise DataError(
            f"Column {name!r} holds {fault} weight. Each must be a finite number from 0 up: "
            "correct them, or leave those rows out with where= (--where)."
        )
    if not least:
        frame, weights = frame if is_array else frame.filter(weights > 0), weights[weights > 0]
    summary = Weights.of(name, weights) if len(weights) else None
    return frame, column if is_array else weights, summary
