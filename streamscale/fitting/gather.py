"""One pass over a source, which answers any number of requests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from streamscale.accumulators.summary import Summary
from streamscale.errors import DataError, listing
from streamscale.executors import Executor, merge_in_tree
from streamscale.fitting.request import Groupings, Request, Summariser
from streamscale.progress import tracking
from streamscale.sources import Piece, Source, Where

MOST_GROUPS = 5_000_000
MOST_GROUPS_WITH_QUANTILES = 250_000

# Sizes are counted in 8-byte cells and depend only on the data's layout and the requests.
_PIECE_CELLS = 5_300_000
_PIECE_ROWS = 1 << 20
_SORTED_ROWS = 1 << 18  # A column of this length is sorted within the processor's cache.
_SMALL_FILE_ROWS = 1 << 12  # Below this, opening a file again costs more than reading it.
_BULK_ROWS = 1 << 22  # Keyed digests and large vocabularies only shrink once values repeat.


@dataclass(frozen=True, eq=False)
class Gathered:
    """Summaries by the number of their request; rows taken in all, and from each file."""

    summaries: dict[int, Summary] = field(default_factory=dict)
    rows: int = 0
    taken: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Strip:
    """Requests whose columns are read together. Narrow strips keep wide tables in memory bounds."""

    requests: tuple[int, ...]
    columns: tuple[str, ...]
    piece_rows: int
    batch_rows: int


@dataclass(frozen=True)
class Reading:
    """A source, which of its rows count, and where the work is done."""

    source: Source
    where: Where | None
    executor: Executor
    progress: bool | None

    def gather(self, requests: Sequence[Request], label: str) -> Gathered:
        source = self.source
        filtered_by = [] if self.where is None else self.where.columns(source.schema)
        counted = {r.column for r in requests if r.counting and not r.operations}
        source = source.keeping_codes(counted - set(filtered_by))
        strips = _strips(requests, source, filtered_by)
        job = _Gathering(tuple(requests), strips, self.where)
        tasks = (
            ((piece, number), (piece.rows or 0) / len(strips))
            for number, strip in enumerate(strips)
            for piece in source.pieces(strip.columns, strip.piece_rows)
        )
        with tracking(label, source.rows, self.progress) as advance:
            return self.executor.fold(job, tasks, advance, is_graph=source.is_graph) or Gathered()


def _is_bulky(request: Request) -> bool:
    """Whether its summary of a batch is nearly as large as the batch, unless that is long."""
    is_vocabulary = request.counting is not None and request.counting.capacity >= _BULK_ROWS
    return is_vocabulary or (bool(request.by) and request.digest_limit is not None)


def _strips(requests: Sequence[Request], source: Source, filtered_by: list[str]) -> list[_Strip]:
    together = source.rows_read_together(_PIECE_ROWS)
    if together is None or not requests:
        return [_strip(dict(enumerate(requests)), source, filtered_by)]
    by_column: dict[str, dict[int, Request]] = {}
    for number, request in enumerate(requests):
        by_column.setdefault(request.column, {})[number] = request
    groups: list[dict[int, Request]] = []
    room = 0
    for column, own in by_column.items():
        is_coded = source.schema[column] == pl.Categorical  # It takes the other decoder.
        is_alone = together >= _SMALL_FILE_ROWS and (is_coded or any(map(_is_bulky, own.values())))
        size = _PIECE_CELLS if is_alone else source.cells(column) * together
        if size > room:
            groups.append({})
            room = _PIECE_CELLS
        groups[-1] |= own
        room -= size
    return [_strip(group, source, filtered_by) for group in groups]


def _strip(requests: dict[int, Request], source: Source, filtered_by: list[str]) -> _Strip:
    read = [name for request in requests.values() for name in request.reads]
    columns = tuple(dict.fromkeys([*read, *filtered_by])) or tuple(source.schema)[:1]
    is_bulky = any(map(_is_bulky, requests.values()))
    rows, cells = (_BULK_ROWS, 2 * _PIECE_CELLS) if is_bulky else (_PIECE_ROWS, _PIECE_CELLS)
    rows = max(min(rows, cells // sum(map(source.cells, columns))), 256)
    sorts = any(request.sorts for request in requests.values())
    is_keyed = any(request.is_keyed for request in requests.values())
    batch_rows = min(rows, _SORTED_ROWS) if sorts and not is_keyed else rows
    return _Strip(tuple(requests), columns, rows, batch_rows)


@dataclass(eq=False)
class _Gathering:
    requests: tuple[Request, ...]
    strips: list[_Strip]
    where: Where | None
    name = "fit"

    @property
    def fan_in(self) -> int:
        """Keyed summaries are large, so fewer of them wait to be merged."""
        return 2 if any(request.by for request in self.requests) else 8

    @cached_property
    def _summarisers(self) -> list[Summariser]:
        return [Summariser(request) for request in self.requests]

    def run(self, task: tuple[Piece, int]) -> Gathered:
        piece, number = task
        batches = self._batches(piece, self.strips[number], counts_rows=number == 0)
        return merge_in_tree(batches, self.merge, self.fan_in) or Gathered()

    def merge(self, results: Sequence[Gathered]) -> Gathered:
        parts: dict[int, list[Summary]] = {}
        taken: Counter[int] = Counter()
        for result in results:
            taken.update(result.taken)
            for number, summary in result.summaries.items():
                parts.setdefault(number, []).append(summary)
        merged = {
            number: merge_summaries(self.requests[number], found) for number, found in parts.items()
        }
        return Gathered(merged, sum(result.rows for result in results), taken)

    def _batches(self, piece: Piece, strip: _Strip, *, counts_rows: bool) -> Iterator[Gathered]:
        files = [number for number, _ in piece.file_rows]
        bounds = np.cumsum([0, *(rows for _, rows in piece.file_rows)])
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
            summaries = self._summarise(frame, strip) if len(frame) else {}
            yield Gathered(summaries, len(frame), taken) if counts_rows else Gathered(summaries)

    def _summarise(self, frame: pl.DataFrame, strip: _Strip) -> dict[int, Summary]:
        groupings: Groupings = {}
        return {
            number: _within_limits(
                self.requests[number], self._summarisers[number](frame, groupings)
            )
            for number in strip.requests
        }


def merge_summaries(request: Request, summaries: Sequence[Summary]) -> Summary:
    first, *rest = summaries
    try:
        merged = first.merge(*rest) if rest else first
    except DataError as error:
        raise DataError(
            f"Column {listing(request.reads)} changes type: {error} Cast it first."
        ) from error
    return _within_limits(request, merged)


def _within_limits(request: Request, summary: Summary) -> Summary:
    if (
        request.counting
        and request.counting.refusal
        and summary.vocabulary
        and summary.vocabulary.error
    ):
        raise DataError(request.counting.refusal)
    most = MOST_GROUPS if summary.digest is None else MOST_GROUPS_WITH_QUANTILES
    if summary.keys is not None and len(summary.keys) > most:
        raise DataError(
            f"Column {request.column!r} has more than {most:,} groups of "
            f"{listing(summary.keys.columns)}, the limit for this step. Group by something "
            "coarser, or fit each part of the lake apart."
        )
    return summary
