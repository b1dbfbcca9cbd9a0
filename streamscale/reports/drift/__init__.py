"""Does new data look like what was fitted? A change must be both large and beyond chance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from streamscale.errors import DataError, UsageError, listing, warn
from streamscale.fitting.fitted import Fit
from streamscale.fitting.incremental.update import gather_again
from streamscale.fitting.plan import Answers
from streamscale.fitting.scan import recounted
from streamscale.graph import DateParts, Join, ReadNumber
from streamscale.io.reading import Reading
from streamscale.reports.drift import columns, positions
from streamscale.reports.drift.groups import Grouping, grouped_by, groupings
from streamscale.reports.drift.verdicts import GroupVerdict, judge
from streamscale.reports.profiles import Profile, profiles
from streamscale.stats.custom import CustomOf
from streamscale.stats.dates import DateFormatsOf
from streamscale.stats.moments import TallyOf
from streamscale.stats.statistic import largest
from streamscale.stats.weights import Weights

_WHATEVER_THE_GROUPS = ("outside_range", "unseen_share")  # The fitted rows never show these.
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


def measure(fit: Fit, reading: Reading, threshold: float, *, new_only: bool) -> pl.DataFrame:
    if threshold <= 0:
        raise UsageError(f"threshold must be above 0, not {threshold}.")
    _warn_of_filters(fit, reading)
    if fit.weight in reading.source.schema:
        reading = replace(reading, weight=fit.weight)
    if new_only:
        reading = replace(reading, source=fit.ledger.news(reading.source))
        if not reading.source.rows:
            return _nothing_new()
    fitted = _profiles(_steady(fit), fit.weights)
    absent = fit.targets.difference(reading.source.schema)  # New rows may have no target yet.
    old = [
        fitted[name]
        for name in _compared(fit)
        if name in fitted and (not absent or absent.isdisjoint(_sources(fit, name)))
    ]
    grouped = _groupings(fit, reading)
    asked = [s for profile in old for s in columns.questions(profile)]
    asked += [grouping.question for grouping in grouped]
    along = positions.questions(fit, reading.source.schema)
    asked += [statistic for statistics in along for statistic in statistics]
    gathered = gather_again(fit, reading, largest(asked), "Comparing")
    if not gathered.rows:
        if new_only:
            return _nothing_new()
        raise DataError(f"The source has no {reading.wanted_rows}, so there is nothing to compare.")
    new = _profiles(gathered.answers, gathered.weights)
    verdicts: dict[str, list[GroupVerdict]] = {}
    for grouping in grouped:
        verdict = judge(grouping, gathered.answers[grouping.question], threshold)
        verdicts.setdefault(grouping.name, []).append(verdict)
    for statistics in along:
        verdict = positions.judge(fit, gathered, statistics, threshold)
        verdicts.setdefault(statistics[0].columns[0].name, []).append(verdict)
    scaled_overall, rows, swamped = _scaled_overall(fit), [], []
    for before in old:
        now, groups = new[before.name], verdicts.get(before.name, [])
        is_overall = not groups or before.name in scaled_overall
        is_overall |= any(verdict.borrowing > 0.5 for verdict in groups)
        is_overall |= not now.tally.total  # Lists with no elements leave the groups nothing.
        rows.append(_row(before, now, groups, threshold, is_overall=is_overall))
        if is_overall and not rows[-1]["drifted"] and columns.is_swamped(before, now):
            swamped.append(before.name)
    if swamped:
        warn(
            f"A few outliers swamp the spread of {listing(swamped)}, so a change in the ordinary "
            "values may go unseen. Fit with profile=True (--profile) to compare distributions."
        )
    return pl.DataFrame(rows, _SCHEMA)


def _row(
    old: Profile,
    new: Profile,
    groups: Sequence[GroupVerdict],
    threshold: float,
    *,
    is_overall: bool,
) -> dict[str, Any]:
    """A change in the groups' sizes moves the whole column, but not the scaler's output."""
    measures = sorted(columns.compare(old, new), key=lambda measure: -measure.size)
    judged = [m for m in measures if is_overall or m.name in _WHATEVER_THE_GROUPS]
    reasons = [reason for verdict in groups for reason in verdict.reasons]
    reasons += [m.phrase for m in judged if m.exceeds(threshold)]
    row = {"column": old.name, "drifted": bool(reasons), "reason": "; ".join(reasons) or None}
    if groups:
        row["drifted_groups"] = sum(verdict.drifted for verdict in groups)
        row["worst_groups"] = "; ".join(name for v in groups for name in v.worst) or None
        row["unseen_group_share"] = max(verdict.unseen for verdict in groups)
    return row | {m.name: m.value for m in measures}


def _steady(fit: Fit) -> Answers:
    """Return the fitted answers to compare. Of dates, those are only the gaps and the format."""
    dates = {x.inputs[0].name for x in fit.graph.nodes if isinstance(x.operation, DateParts)}
    # Of text that is read as numbers, it is the numbers that are compared.
    texts = {x.inputs[0] for x in fit.graph.nodes if isinstance(x.operation, ReadNumber)}
    return {
        statistic: found
        for statistic, found in fit.gathered.items()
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
    return [name, *fit.probe.roots(made)]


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


def _nothing_new() -> pl.DataFrame:
    warn("The source has no rows in files that the fit has not seen, so nothing was compared.")
    return pl.DataFrame(schema=_SCHEMA)


def _profiles(answers: Answers, weights: Weights | None) -> dict[str, Profile]:
    """Chance depends on how many rows were read, however much they weigh."""
    plain = {statistic: found for statistic, found in answers.items() if not statistic.is_keyed}
    return profiles(plain if weights is None else recounted(plain, weights.recount_evenly()))
