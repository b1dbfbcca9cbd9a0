"""Fit, update and merge: each gets summaries from somewhere, and freezes the steps on them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from streamscale.accumulators.summary import Summary
from streamscale.core.columns import are_comparable, element_type, require
from streamscale.core.errors import DataError, UsageError, listing, warn
from streamscale.fitting.chains import chains_for
from streamscale.fitting.column import Budget, ColumnFitter
from streamscale.fitting.gather import Gathered, gather, merge_summaries
from streamscale.fitting.ledger import Ledger
from streamscale.fitting.passes import together
from streamscale.fitting.request import Request, changed_between_passes
from streamscale.fitting.schedule import takes_several_passes
from streamscale.fitting.state import FittedColumn, Settings, State, Tap
from streamscale.reading import Reading
from streamscale.sources import Lake
from streamscale.steps import Step
from streamscale.steps.selection import Selection

_WHY_SEVERAL = "exact=True, or a step that learns from another fitted step's output"


def fit(
    reading: Reading, steps: Sequence[Step], exclude: Sequence[Selection], settings: Settings
) -> State:
    source = reading.source
    chains = chains_for(steps, source, exclude)
    slow = [chain.column for chain in chains if takes_several_passes(chain, settings)]
    if source.one_shot and slow:
        raise UsageError(
            f"Fitting {listing(slow)} takes several passes ({_WHY_SEVERAL}), but this stream can "
            "be read only once. Write it to a file first."
        )
    budget = Budget.among(len(chains))
    fitting = together([ColumnFitter(chain, settings, budget).fit() for chain in chains])

    requests = next(fitting)
    first = gathered = gather(reading, requests, "Fitting")
    if not first.rows:
        reason = "" if reading.where is None else f" that pass the filter {reading.where.condition}"
        raise DataError(f"The source has no rows{reason}, so there is nothing to fit.")
    passes = 1
    while True:
        try:
            requests = fitting.send([gathered.summaries[number] for number in range(len(requests))])
        except StopIteration as stop:
            ledger = Ledger.of(source, reading.where, first.taken)
            return _with_warnings(
                State(tuple(source.schema), settings, first.rows, passes, tuple(stop.value), ledger)
            )
        passes += 1
        gathered = gather(reading, requests, f"Pass {passes}")
        if gathered.rows != first.rows:
            raise changed_between_passes(requests[0].column)


def update(state: State, reading: Reading, *, may_grow: bool) -> State:
    check_extensible(state)
    reading = replace(reading, source=state.ledger.unseen(reading.source, reading.where))
    if isinstance(reading.source, Lake) and not reading.source.rows:
        return state
    requests = [tap.request for column in state.columns for tap in column.taps]
    gathered = gather_again(reading, requests, "Updating")
    if not gathered.rows:
        return state
    fresh = [gathered.summaries[number] for number in range(len(requests))]
    ledger = Ledger.of(reading.source, reading.where, gathered.taken)
    return _extended(state, fresh, gathered.rows, ledger, may_grow=may_grow)


def gather_again(reading: Reading, requests: Sequence[Request], label: str) -> Gathered:
    """Put a fit's requests to other data."""
    names = [name for request in requests for name in request.reads]
    require(names, reading.source.schema)
    reading.source.check_beyond_doubt(names)
    return gather(reading, requests, label)


def merge(left: State, right: State) -> State:
    check_extensible(left)
    check_extensible(right)
    left.ledger.check_apart_from(right.ledger)
    ours, theirs = ({column.name: column for column in state.columns} for state in (left, right))
    for name in ours | theirs:
        if not _are_alike(ours.get(name), theirs.get(name)):
            raise UsageError(
                f"The scalers cannot be merged, because their steps differ: column {name!r} has "
                f"{_described(ours.get(name))} in one and {_described(theirs.get(name))} in the "
                "other."
            )
    if left.settings.dtype != right.settings.dtype:
        raise UsageError("The scalers cannot be merged: they were fitted with different dtype.")
    pairs = [
        list(zip(column.taps, theirs[column.name].taps, strict=False)) for column in left.columns
    ]
    if not right.settings.profile:  # What only one of them gathered is lost.
        taps = [tuple(Tap(other.request, own.summary) for own, other in found) for found in pairs]
        columns = tuple(replace(c, taps=own) for c, own in zip(left.columns, taps, strict=True))
        left = replace(left, columns=columns, settings=replace(left.settings, profile=False))
    fresh = [other.summary for found in pairs for _, other in found]
    return _extended(left, fresh, right.rows, right.ledger, may_grow=True)


def check_extensible(state: State) -> None:
    if slow := [c.name for c in state.columns if takes_several_passes(c.chain, state.settings)]:
        raise UsageError(
            f"This scaler cannot be updated or merged, because fitting {listing(slow)} takes "
            f"several passes ({_WHY_SEVERAL}). Fit again on all the data."
        )


def _are_alike(left: FittedColumn | None, right: FittedColumn | None) -> bool:
    """`Auto` may have chosen otherwise on the right, so long as it gathered the same."""
    if left is None or right is None:
        return False
    ours, theirs = ([None if s.reason else s.step for s in c.stages] for c in (left, right))
    if ours != theirs or not left.taps:
        return ours == theirs
    streams = [[tap.request.identity for tap in column.taps] for column in (left, right)]
    types = element_type(left.dtype), element_type(right.dtype)
    return streams[0] == streams[1] and are_comparable(*types)


def _described(column: FittedColumn | None) -> str:
    if column is None:
        return "no step"
    return f"{', '.join(repr(stage.step) for stage in column.stages)} on {column.dtype}"


def _extended(
    state: State, fresh: Sequence[Summary], rows: int, ledger: Ledger, *, may_grow: bool
) -> State:
    """Refit every step on its old summaries merged with `fresh`, one for each tap."""
    taps = [tap for column in state.columns for tap in column.taps]
    merged = [
        merge_summaries(tap.request, [tap.summary, summary])
        for tap, summary in zip(taps, fresh, strict=True)
    ]
    budget = Budget.among(len(state.columns))
    refit = partial(ColumnFitter, settings=state.settings, budget=budget, may_grow=may_grow)
    fitting = together([refit(column.chain, earlier=column).fit() for column in state.columns])
    next(fitting)
    try:
        fitting.send(merged)
    except StopIteration as stop:
        grown = replace(state, rows=state.rows + rows, ledger=state.ledger + ledger)
        return _with_warnings(replace(grown, columns=tuple(stop.value)))
    raise AssertionError("a fit that can be extended takes one pass")


def _with_warnings(state: State) -> State:
    stages = [stage for column in state.columns for stage in column.stages]
    for message in dict.fromkeys(message for stage in stages for message in stage.warnings):
        warn(message)
    counts = {c.name: int(c.taps[0].summary.tally.infinite) for c in state.columns if c.taps}
    if infinite := [name for name, count in counts.items() if count]:
        warn(
            f"The fit skipped {sum(counts.values()):,} infinite values in {listing(infinite)}. "
            "Scaling passes them through; put Clip with fixed bounds first to bound them."
        )
    return state
