"""Does new data look like what was fitted? A change must be both large and beyond chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import polars as pl

from streamscale.base import options
from streamscale.errors import DataError, UsageError, listing, warn
from streamscale.fitting.fitted import Fit
from streamscale.fitting.incremental.update import gather_again
from streamscale.fitting.plan import Answers
from streamscale.fitting.scan import Gathered, recounted
from streamscale.graph import DateParts, Join, Lookup, ReadNumber
from streamscale.io.reading import Reading
from streamscale.reports.drift import columns, normal, positions, readers
from streamscale.reports.drift.columns import Measure
from streamscale.reports.drift.groups import Grouping, grouped_by, groupings
from streamscale.reports.drift.normal import Finding
from streamscale.reports.drift.periods import Timeline
from streamscale.reports.drift.verdicts import GroupVerdict, judge
from streamscale.reports.drift.watched import Watch, calendar_columns
from streamscale.reports.profiles import Profile, profiles
from streamscale.stats.custom import CustomOf
from streamscale.stats.dates import DateFormatsOf
from streamscale.stats.moments import TallyOf
from streamscale.stats.statistic import Statistic, largest
from streamscale.stats.weights import Weights

DEFAULT_THRESHOLD = 0.1
ROW_COUNT, OTHERS = "(rows)", "*"

# A change in the groups' sizes moves the whole column, but not the scaler's output.
_WHATEVER_THE_GROUPS = ("outside_range", "unseen_share")  # The fitted rows never show these.
_WHATEVER_THE_TIME = ("missing_change", "format")
_BY_PERIOD = {
    "missing_change": "missing",
    "mean_shift": "mean",
    "spread_ratio": "spread",
    "unseen_share": "unseen",
}
_SCHEMA = pl.Schema(
    {
        "column": pl.String,
        "drifted": pl.Boolean,
        "reason": pl.String,
        **dict.fromkeys(columns.MEASURES, pl.Float64),
        "drifted_groups": pl.Int64,
        "worst_groups": pl.String,
        "unseen_group_share": pl.Float64,
    }
)


class Thresholds:
    """The argument `threshold`: one number, or one for each of some columns."""

    def __init__(self, given: float | Mapping[str, float]) -> None:
        named = dict(given) if isinstance(given, Mapping) else {OTHERS: given}
        self._named = {OTHERS: DEFAULT_THRESHOLD}
        for name, value in named.items():
            if value != math.inf and options.number("threshold", value) <= 0:
                raise UsageError(f"threshold must be above 0, not {value}.")
            self._named[name] = value

    def check_among(self, names: Sequence[str]) -> None:
        if unknown := [str(x) for x in self._named if x not in (*names, OTHERS, ROW_COUNT)]:
            raise UsageError(
                f"threshold names {listing(unknown)}, but the scaler has {listing(names)}."
            )

    def __getitem__(self, name: str) -> float:
        return self._named.get(name, self._named[OTHERS])


class Comparison(NamedTuple):
    """The result of `drift`, and what its rows that have periods were judged by."""

    table: pl.DataFrame
    periods: dict[str, tuple[Timeline, list[Finding]]]


def measure(fit: Fit, reading: Reading, thresholds: Thresholds, *, new_only: bool) -> Comparison:
    fit = readers.with_lenient_readers(fit)
    compared = _compared(fit)
    thresholds.check_among(list(dict.fromkeys([*fit.schema, *compared])))
    _warn_of_filters(fit, reading)
    if fit.weight in reading.source.schema:
        reading = replace(reading, weight=fit.weight)
    if new_only:
        reading = replace(reading, source=fit.ledger.news(reading.source))
        if not reading.source.rows:
            return _nothing_new()
    fitted = _profiles(_steady(fit, fit.gathered), fit.weights)
    calendar = calendar_columns(fit, reading.source)
    # New rows may have no target yet, and a partition that is named alone has no key.
    absent = (fit.targets | calendar).difference(reading.source.schema)
    old = {
        name: fitted[name]
        for name in compared
        if name in fitted and (not absent or absent.isdisjoint(_sources(fit, name)))
    }
    encoded = {x.inputs[0].name for x in fit.graph.nodes if isinstance(x.operation, Lookup)}
    grouped, watch = _groupings(fit, reading), Watch(fit, reading, old, encoded, calendar)
    asked = [s for profile in old.values() for s in columns.questions(profile)]
    asked += [grouping.question for grouping in grouped]
    read = {name: own for name, own in readers.tallies(fit).items() if name in old}
    asked += [statistic for own in read.values() for statistic in own]
    along = positions.questions(fit, reading.source.schema)
    asked += [statistic for statistics in along for statistic in statistics]
    gathered = gather_again(fit, reading, largest([*asked, *watch.asked.values()]), "Comparing")
    if not gathered.rows:
        if new_only:
            return _nothing_new()
        raise DataError(f"The source has no {reading.wanted_rows}, so there is nothing to compare.")
    judging = _Judging(fit, watch, grouped, along, read, gathered, thresholds)
    names = [name for name in compared if name in old or name in judging.timelines]
    rows = [judging.column(name) for name in dict.fromkeys([*names, *judging.timelines])]
    rows.append(judging.row_count(is_filtered=reading.where is not None, new_only=new_only))
    if judging.swamped:
        warn(
            f"A few outliers swamp the spread of {listing(judging.swamped)}, so a change in the "
            "ordinary values may go unseen. Fit with profile=True (--profile) to compare "
            "distributions."
        )
    return Comparison(pl.DataFrame(list(filter(None, rows)), _SCHEMA), judging.periods)


@dataclass(eq=False)
class _Judging:
    """Makes the rows of the result from what was gathered."""

    fit: Fit
    watch: Watch
    grouped: Sequence[Grouping]
    along: Sequence[tuple[Statistic, ...]]
    read: Mapping[str, Sequence[TallyOf]]
    gathered: Gathered
    thresholds: Thresholds

    def __post_init__(self) -> None:
        self.timelines = self.watch.timelines(self.gathered.answers)
        self.periods: dict[str, tuple[Timeline, list[Finding]]] = {}
        self.swamped: list[str] = []
        self._new = _profiles(_steady(self.fit, self.gathered.answers), self.gathered.weights)
        self._scaled_overall = _scaled_overall(self.fit)

    def column(self, name: str) -> dict[str, Any] | None:
        old, new = self.watch.profiles.get(name), self._new.get(name)
        if name in self.fit.targets and new and not new.tally.count:
            return None
        threshold, findings = self.thresholds[name], []
        is_calendar = self.watch.calendar.issuperset(sources := _sources(self.fit, name))
        if timeline := self.timelines.get(name):
            nature = self.watch.nature(timeline, is_calendar=is_calendar)
            findings = normal.judge(timeline, nature, threshold)
            self.periods |= {name: (timeline, findings)} if timeline.has_normal else {}
        has_normal = name in self.periods

        # What is not measured by period may move as far as what is, as a text's tokens follow it.
        origins = [name] if timeline else [x for x in sources if x in self.periods]
        swings = [x.swing for own in origins for x in self.periods.get(own, (None, []))[1]]
        lenient = threshold + 2 * max(swings, default=0)
        groups = self._groups(name, lenient)
        is_overall = not groups or name in self._scaled_overall
        is_overall |= any(verdict.borrowing > 0.5 for verdict in groups)
        measures = []
        if old and new:
            is_overall |= not new.tally.total  # Lists with no elements leave the groups nothing.
            measures = columns.compare(old, new, is_encoded=name in self.watch.encoded)
            measures += [self._unreadable(self.read[name])] if name in self.read else []
        moves_on = is_calendar or any(x.series.name == "earlier" for x in findings)
        judged = [m for m in measures if not moves_on or m.name in _WHATEVER_THE_TIME]
        if origins and not timeline:
            judged, threshold = [replace(m, is_unheard_of=False) for m in judged], lenient
        if not is_overall:
            judged = [m for m in judged if m.name in _WHATEVER_THE_GROUPS or m.is_unheard_of]
            findings = [x for x in findings if x.series.floor <= columns.STRICT]
        reasons = [reason for verdict in groups for reason in verdict.reasons]
        reasons += _reasons(judged, findings, threshold, lenient, has_normal=has_normal)
        if old and new and is_overall and not (reasons or has_normal or is_calendar):
            self.swamped += [name] if columns.is_swamped(old, new) else []
        return _row(name, reasons, measures, groups)

    def row_count(self, *, is_filtered: bool, new_only: bool) -> dict[str, Any] | None:
        timeline = next((x for x in self.timelines.values() if x.has_normal and x.is_dated), None)
        if timeline is None or not self.watch.keeps_periods_whole:
            return None
        threshold = self.thresholds[ROW_COUNT]
        found = normal.judge_rows(timeline, threshold, is_filtered=is_filtered, new_only=new_only)
        self.periods[ROW_COUNT] = timeline, [found]
        return _row(ROW_COUNT, [found.reason] if found.reason else [], (), ())

    def _unreadable(self, tallies: Sequence[TallyOf]) -> Measure:
        old, new = (
            list(_unweighted({s: answers[s] for s in tallies}, weights).values())
            for answers, weights in [
                (self.fit.gathered, self.fit.weights),
                (self.gathered.answers, self.gathered.weights),
            ]
        )
        return readers.unreadable(old, new)

    def _groups(self, name: str, threshold: float) -> list[GroupVerdict]:
        answers = self.gathered.answers
        found = [judge(x, answers[x.question], threshold) for x in self.grouped if x.name == name]
        along = (asked for asked in self.along if asked[0].columns[0].name == name)
        return found + [positions.judge(self.fit, self.gathered, x, threshold) for x in along]


def _reasons(
    measures: Sequence[Measure],
    findings: Sequence[Finding],
    threshold: float,
    lenient: float,
    *,
    has_normal: bool,
) -> list[str]:
    """Return why a column has drifted. Of two ways to measure one thing, only the better counts.

    That is the one by periods, if the fit has some. Else it is the one that took every row.
    """
    measures = sorted(measures, key=lambda measure: -measure.size)
    if not has_normal:
        known = {_BY_PERIOD.get(m.name) for m in measures}
        findings = [x for x in findings if x.series.name not in known]
        exact = [m.phrase for m in measures if m.exceeds(threshold)]
        return exact + [x.reason for x in findings if x.reason]
    known = {x.series.name for x in findings}
    reasons = [x.reason for x in findings if x.reason]
    rest = [m for m in measures if m.is_unheard_of or _BY_PERIOD.get(m.name) not in known]
    # A closed set that turns over with the periods is not closed.
    is_open = any(x.series.name == "unseen" and x.series.floor == 1 for x in findings)
    return reasons or [
        m.phrase
        for m in rest
        if not (is_open and m.name == "unseen_share")
        if m.exceeds(threshold if m.is_unheard_of or m.name == "format" else lenient)
    ]


def _row(
    name: str, reasons: Sequence[str], measures: Sequence[Measure], groups: Sequence[GroupVerdict]
) -> dict[str, Any]:
    row = {"column": name, "drifted": bool(reasons), "reason": "; ".join(reasons) or None}
    if groups:
        row["drifted_groups"] = sum(verdict.drifted for verdict in groups)
        row["worst_groups"] = "; ".join(name for v in groups for name in v.worst) or None
        row["unseen_group_share"] = max(verdict.unseen for verdict in groups)
    return row | {m.name: m.value for m in measures}


def _steady(fit: Fit, answers: Answers) -> Answers:
    """Return the answers to compare. Of dates, those are only the gaps and the format."""
    dates = {x.inputs[0].name for x in fit.graph.nodes if isinstance(x.operation, DateParts)}
    # Of text that is read as numbers, it is the numbers that are compared.
    texts = {x.inputs[0] for x in fit.graph.nodes if isinstance(x.operation, ReadNumber)}
    return {
        statistic: found
        for statistic, found in answers.items()
        if statistic.columns[0].name not in dates or isinstance(statistic, TallyOf | DateFormatsOf)
        if statistic.columns[0] not in texts
        if not isinstance(statistic, CustomOf)  # Nothing says how to compare a user's statistic.
    }


def _compared(fit: Fit) -> list[str]:
    """Return the names of the columns to compare: those of the data, and derived ones.

    The parts of dates change as a matter of course, and a cross only repeats its columns.
    """
    crosses = {node.use for node in fit.graph.nodes if isinstance(node.operation, Join)}
    adding = (use for use in fit.uses if use.step.keeps_inputs and use.step.leaves_unscaled)
    derived = [x.name for use in adding if use.key not in crosses for x in use.outputs]
    return list(dict.fromkeys([*fit.taken, *derived, *(name for name, _ in grouped_by(fit))]))


def _sources(fit: Fit, name: str) -> list[str]:
    made = [x for node in fit.probe.nodes for x in node.outputs if x.name == name]
    return fit.probe.roots(made) or [name]


def _scaled_overall(fit: Fit) -> set[str]:
    """The columns whose first step after filling, clipping and the like has no groups."""
    keyed = {node.use for node in fit.graph.nodes if node.keys}
    uses = [use for use in reversed(fit.uses) if not use.step.leaves_unscaled]
    first = {x.name: use.key for use in uses for x in use.inputs}
    return {name for name, key in first.items() if key not in keyed}


def _groupings(fit: Fit, reading: Reading) -> list[Grouping]:
    kept, schema = groupings(fit), reading.source.schema
    known = {(grouping.name, tuple(grouping.keys.columns)) for grouping in kept}
    if unknown := [name for name, by in grouped_by(fit) if (name, by) not in known]:
        warn(
            f"The scaler has no summaries of the groups of {listing(unknown)}, so they are "
            "not compared."
        )
    sources = [fit.probe.roots(grouping.question.by) for grouping in kept]
    keys = dict.fromkeys(key for names in sources for key in names)
    if absent := [key for key in keys if key not in schema]:
        warn(f"The data has no column {listing(absent)}, so its groups are not compared.")
    return [each for each, names in zip(kept, sources, strict=True) if {*names}.isdisjoint(absent)]


def _warn_of_filters(fit: Fit, reading: Reading) -> None:
    if fit.ledger.filtered and not fit.ledger.may_have_used(reading.where):
        own = "none" if reading.where is None else f"the filter {reading.where.condition}"
        warn(
            f"The scaler was fitted with {fit.ledger.describe_filters()}, but this comparison has "
            f"{own}. Rows that the fit would have left out may show as drift (where=, --where)."
        )


def _nothing_new() -> Comparison:
    warn("The source has no rows in files that the fit has not seen, so nothing was compared.")
    return Comparison(pl.DataFrame(schema=_SCHEMA), {})


def _profiles(answers: Answers, weights: Weights | None) -> dict[str, Profile]:
    plain = {statistic: found for statistic, found in answers.items() if not statistic.is_keyed}
    return profiles(_unweighted(plain, weights))


def _unweighted(answers: Answers, weights: Weights | None) -> Answers:
    """Chance depends on how many rows were read, however much they weigh."""
    return answers if weights is None else recounted(answers, weights.recount_evenly())
