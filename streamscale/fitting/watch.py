"""Which columns a fit summarises for `drift`, and by which periods."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from streamscale.base.columns import is_plain, is_text
from streamscale.fitting.fitted import Fit
from streamscale.fitting.plan.outline import Use
from streamscale.graph import Column, DateParts
from streamscale.graph.clock import Clock
from streamscale.io.source import Source
from streamscale.stats.dates import DateFormatsOf
from streamscale.stats.moments import TallyOf
from streamscale.stats.partitions import Partitions
from streamscale.stats.periods import NO_TIME
from streamscale.stats.statistic import Statistic
from streamscale.stats.summaries import Summaries, SummariesOf
from streamscale.stats.vocabulary import VocabularyOf

_MANY_COLUMNS, _PERIODS_OF_MANY, _MEASURED_OF_MANY = 250, 64, 128
_MEASURED_WITHOUT_PERIODS = 4_096


def summaries(
    uses: Sequence[Use], wanted: Sequence[Statistic], source: Source, clock: Clock | None
) -> list[SummariesOf]:
    """Return the summaries to gather beside the `wanted` statistics of the first pass.

    Without periods, they are only of the columns that nothing else describes.
    """
    if source.holds_arrays or source.sparse is not None:
        return []
    like = SummariesOf((), kind="number", measured=_MEASURED_WITHOUT_PERIODS)
    found = dict.fromkeys(_undescribed(uses, wanted, source))
    if clock is not None:
        like = SummariesOf((), kind="number", ticks=clock.ticks, per_second=clock.per_second)
    elif partitions := _partitions(source):
        per_second = 1 if partitions.is_dated else None
        like = SummariesOf((), kind="number", partitions=partitions, per_second=per_second)
    if like.ticks or like.partitions:
        found = dict.fromkeys(_described(wanted)) | found
    columns = [(x, kind) for x, kind in found if clock is None or x.name != clock.name]
    columns += [(clock.ticks, "date")] if clock else []
    if len(columns) > _MANY_COLUMNS:
        like = replace(like, most=_PERIODS_OF_MANY, measured=_MEASURED_OF_MANY)
    return [replace(like, columns=(x,), kind=kind) for x, kind in columns]


def worth_keeping(
    fit: Fit, statistics: Collection[Statistic], keys: Collection[str]
) -> Iterator[SummariesOf]:
    """Yield the summaries of what a model will see, of its target, of the time and of `keys`."""
    dates = {x.inputs[0].name for x in fit.graph.nodes if isinstance(x.operation, DateParts)}
    used = {x.name for use in fit.uses if not use.is_skipped for x in use.inputs} | {*keys}
    left = {use.inputs[0].name for use in fit.uses if use.is_skipped and use.outputs}
    for s in statistics:
        if not isinstance(s, SummariesOf):
            continue
        x = s.columns[0]
        if x == s.ticks or x.name in fit.targets:
            yield s
        elif x.name in left:
            yield from [s] if x.dtype in (pl.Boolean, pl.Date, pl.Datetime) else []
        elif x.name in used and (not is_text(x.dtype) or (s.kind == "date") == (x.name in dates)):
            yield s


def readable(fit: Fit, schema: pl.Schema) -> list[Statistic]:
    """Return the fit's statistics, without the summaries of columns that new data need not have."""
    return [
        s
        for s in fit.gathered
        if not isinstance(s, SummariesOf) or all(x in schema for x in fit.probe.roots(s.reads))
    ]


def last_period(fit: Fit) -> int | None:
    """Return the first tick of the last period that the fit's time covers, if it covers several."""
    for s, found in fit.gathered.items():
        if isinstance(s, SummariesOf) and isinstance(found, Summaries) and s.ticks in s.columns:
            starts = found.starts[found.starts != NO_TIME]
            return int(starts[-1]) if len(starts) > 1 else None
    return None


def _partitions(source: Source) -> Partitions | None:
    found = (Partitions.of(file.folder_keys) for file in (*source.files[:1], *source.files[-1:]))
    return max(filter(None, found), key=lambda own: len(own.parts), default=None)


def _described(wanted: Sequence[Statistic]) -> Iterator[tuple[Column, Any]]:
    """Yield each plain column that has a tally, as it is before any step has scaled it."""
    counted = {s.columns[0].name for s in wanted if isinstance(s, VocabularyOf)}
    tallies = (s for s in wanted if isinstance(s, TallyOf) and not s.is_keyed)
    first: dict[str, TallyOf] = {}
    for tally in sorted(tallies, key=lambda s: not s.columns[0].is_raw):
        first.setdefault(tally.columns[0].name, tally)
    for tally in first.values():
        if is_plain((x := tally.columns[0]).dtype):
            is_coded = x.dtype.is_numeric() and not tally.numbers and x.name in counted
            yield x, "category" if is_coded else _kind(x)


def _undescribed(
    uses: Sequence[Use], wanted: Sequence[Statistic], source: Source
) -> Iterator[tuple[Column, Any]]:
    """Yield the targets, the booleans and the dates."""
    tallied = {s.columns[0].name for s in wanted if isinstance(s, TallyOf)}
    taken = {x.name: x for use in uses for x in use.inputs if x.is_raw}
    for x in taken.values():
        if x.dtype in (pl.Boolean, pl.Date, pl.Datetime):
            yield x, _kind(x)
    for s in wanted:
        if isinstance(s, DateFormatsOf) and is_text((x := s.columns[0]).dtype):
            yield from [(x, "date")] if x.name in tallied else []
    for name in dict.fromkeys(filter(None, (use.step.predicted for use in uses))):
        if name in source.schema and is_plain(dtype := source.schema[name]):
            x = taken.get(name) or Column(name, pl.String() if is_text(dtype) else dtype)
            yield x, _kind(x)


def _kind(x: Column) -> str:
    if isinstance(x.dtype, pl.Date | pl.Datetime):
        return "date"
    return "number" if x.dtype.is_numeric() or x.dtype in (pl.Boolean, pl.Null) else "category"
