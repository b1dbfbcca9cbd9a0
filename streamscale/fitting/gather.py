"""One pass over a source, which answers any number of requests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from streamscale.accumulators.summary import Summary
from streamscale.core.errors import DataError, listing
from streamscale.executors import merge_in_tree
from streamscale.fitting.request import Request
from streamscale.fitting.strips import Strip, strips_for
from streamscale.fitting.summariser import Groupings, Summariser
from streamscale.reading import Reading
from streamscale.sources import Piece, Where

MOST_GROUPS = 5_000_000
MOST_GROUPS_WITH_QUANTILES = 250_000


@dataclass(frozen=True, eq=False)
class Gathered:
    """Summaries by the number of their request; rows taken in all, and from each file."""

    summaries: dict[int, Summary] = field(default_factory=dict)
    rows: int = 0
    taken: Counter[int] = field(default_factory=Counter)


def gather(reading: Reading, requests: Sequence[Request], label: str) -> Gathered:
    source, where = reading.source, reading.where
    filtered_by = [] if where is None else where.columns(source.schema)
    counted = {r.column for r in requests if r.counting and not r.operations}
    source = source.keeping_codes(counted - set(filtered_by))
    strips = strips_for(requests, source, filtered_by)
    job = _Gathering(tuple(requests), strips, where)
    tasks = (
        ((piece, number), (piece.rows or 0) / len(strips))
        for number, strip in enumerate(strips)
        for piece in source.pieces(strip.columns, strip.piece_rows)
    )
    return reading.fold(job, tasks, label, source.rows) or Gathered()


@dataclass(eq=False)
class _Gathering:
    requests: tuple[Request, ...]
    strips: list[Strip]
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

    def _batches(self, piece: Piece, strip: Strip, *, counts_rows: bool) -> Iterator[Gathered]:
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

    def _summarise(self, frame: pl.DataFrame, strip: Strip) -> dict[int, Summary]:
        groupings: Groupings = {}
        found = {n: self._summarisers[n](frame, groupings) for n in strip.requests}
        return {n: _within_limits(self.requests[n], summary) for n, summary in found.items()}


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
    refusal = request.counting and request.counting.refusal
    if refusal and summary.vocabulary and summary.vocabulary.error:
        raise DataError(refusal)
    most = MOST_GROUPS if summary.digest is None else MOST_GROUPS_WITH_QUANTILES
    if summary.keys is not None and len(summary.keys) > most:
        raise DataError(
            f"Column {request.column!r} has more than {most:,} groups of "
            f"{listing(summary.keys.columns)}, the limit for this step. Group by something "
            "coarser, or fit each part of the lake apart."
        )
    return summary
