"""Whether a decoded state holds together, so that a damaged file fails on load and not later."""

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.accumulators import TDigest
from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.summary import Summary
from streamscale.backends.polars import Plan
from streamscale.core.columns import element_type, holds_numbers, is_plain, is_sequence
from streamscale.fitting.request import Request
from streamscale.fitting.schedule import requests_for, segments
from streamscale.fitting.state import FittedColumn, Stage, State


def check_consistent(state: State) -> None:
    known = set(state.schema)
    _check(len(known) == len(state.schema) and state.rows > 0 and state.passes > 0, "its counts")
    for column in state.columns:
        _check({column.name, *column.track.group_keys} <= known and column.stages, "its columns")
        _check_column(column)
    tracks = state.tracks
    keys = {name: dtype for track in tracks for name, dtype in track.group_keys.items()}
    empty = pl.LazyFrame(schema=keys | {track.column: track.dtype for track in tracks})
    Plan(tracks).apply(empty).collect_schema()


def _check(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} do not fit together")


def _check_column(column: FittedColumn) -> None:
    operations, what = column.track.operations, f"the parts of column {column.name!r}"
    _check(bool(operations) == bool(column.taps), what)
    _check(column.rounding in (None, pl.Float32, pl.Float64), what)
    for place, operation in enumerate(operations):
        if isinstance(operation, op.Indicators):
            lookup = operations[place - 1]
            _check(place == len(operations) - 1 and column.rounding is None, what)
            codes = len(lookup.categories) if isinstance(lookup, op.Lookup) else None
            _check(codes == len(operation.names), what)
        elif isinstance(operation, op.Lookup):
            _check(is_plain(operation.categories.dtype) and operation.holds_places(), what)
        elif isinstance(operation, op.Affine) and operation.keyed and operation.keyed.keys is None:
            _check(is_sequence(column.dtype), what)
    for stage in column.stages:
        _check(_has_its_slots(stage), what)
    if column.taps:
        _check(_gathered_what_it_needs(column), what)
    for tap in column.taps:
        request, summary = tap.request, tap.summary
        _check((request.column, request.dtype) == (column.name, column.dtype), what)
        _check(request.is_keyed == (summary.keys is not None), what)
        _check(request.numbers == (summary.extrema is not None), what)
        _check(not request.numbers or summary.moments or summary.digest, what)
        _check(not request.numbers or holds_numbers(element_type(column.dtype)), what)
        _check(_has_one_shape(summary), what)


def _gathered_what_it_needs(column: FittedColumn) -> bool:
    base = Request(column.name, column.dtype)
    held = {tap.request.identity: tap for tap in column.taps}
    for needed in requests_for(next(segments(column.chain)), base, 1, is_first=True, profile=False):
        if (tap := held.get(needed.identity)) is None:
            return False
        asked, found = tap.request, tap.summary
        parts = [
            (needed.numbers, asked.numbers and found.extrema),
            (needed.moments, asked.has_moments and found.moments),
            (needed.digest_limit, (asked.digest_limit or 0) >= 4 and found.digest),
            (needed.counting, asked.counting and asked.counting.capacity > 0 and found.vocabulary),
        ]
        if any(is_needed and not part for is_needed, part in parts):
            return False
    return True


def _has_its_slots(stage: Stage) -> bool:
    keyed = next((o.keyed for o in stage.operations if isinstance(o, op.Affine) and o.keyed), None)
    if keyed is None:
        counts = vars(stage.tally).values() if stage.tally else ()
        return not np.ndim(stage.rank_error) and all(isinstance(n, np.int64) for n in counts)
    statistics = [
        *vars(stage.tally).values(),
        keyed.centers if stage.rank_error is None else stage.rank_error,
    ]
    return (
        all(s is not None for s in statistics)
        and "min_group_size" in stage.step.options
        and all(np.shape(s) == keyed.centers.shape for s in statistics)
    )


def _has_one_shape(summary: Summary) -> bool:
    shape = () if summary.keys is None else (len(summary.keys),)
    parts = [part for part in (summary.tally, summary.moments, summary.extrema) if part]
    statistics = [statistic for part in parts for statistic in vars(part).values()]
    if summary.digest and not _is_whole(summary.digest, summary.tally.count):
        return False
    return all(statistic is not None and statistic.shape == shape for statistic in statistics)


def _is_whole(digest: TDigest, count: PerSlot) -> bool:
    centroids = digest.centroids
    arrays = (centroids.means, centroids.weights, centroids.lows, centroids.highs)
    offsets = centroids.offsets
    return bool(
        {array.shape for array in arrays} == {(offsets[-1],)}
        and offsets[0] == 0
        and (np.diff(offsets) >= 0).all()
        and digest.limit >= 4
        and np.array_equal(digest.count, count)
    )
