"""A first fit: passes over the data, until the planner wants no more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from streamscale.accumulators import Extrema
from streamscale.accumulators.tally import Tally
from streamscale.core.columns import alike_but_for_case, element_type, is_plain
from streamscale.core.errors import DataError, UsageError, listing, warn
from streamscale.fitting.assembly import assemble, rounded, usual_types, without_idle_cleaning
from streamscale.fitting.cleaning import (
    Cleaning,
    cleaned_columns,
    warn_of_numbers_as_text,
)
from streamscale.fitting.codes import KeptCodes
from streamscale.fitting.fitted import Fit, FittedUse, Settings, serving
from streamscale.fitting.folds import FoldColumns
from streamscale.fitting.gather import Gathered
from streamscale.fitting.ledger import Ledger
from streamscale.fitting.passes import Answers
from streamscale.fitting.planner import Planner
from streamscale.fitting.survey import with_survey
from streamscale.fitting.uses import excluded_columns, type_hints, uses_of
from streamscale.operations import Column, Graph
from streamscale.operations.labels import check_targets
from streamscale.reading import Reading
from streamscale.sources.base import CleanedHints, Hints
from streamscale.sources.zones import hidden_zone
from streamscale.stats.base import Statistic, largest
from streamscale.stats.kinds import ExtremaOf, TallyOf
from streamscale.stats.ranks import changed_between_passes
from streamscale.stats.specimen import SpecimenOf
from streamscale.steps import Step
from streamscale.steps.auto import Leave
from streamscale.steps.ready.parts import Drop
from streamscale.steps.selection import Selection

WHY_SEVERAL = "exact=True, Auto with a model, or a step that learns from another's output"


def hints_for(steps: Sequence[Step], exclude: Sequence[Selection], codes: KeptCodes) -> Hints:
    return CleanedHints({**codes.hints, **type_hints(steps)}, Cleaning(steps, exclude))


def fit(
    reading: Reading,
    steps: Sequence[Step],
    exclude: Sequence[Selection],
    settings: Settings,
    codes: KeptCodes,
    gather: Callable[[Reading, Sequence[Statistic], Graph, str], Gathered],
) -> Fit:
    source = reading.source
    steps = Cleaning(steps, exclude).parsing(type_hints(steps), source)
    uses = uses_of(steps, source, exclude, reading.weight)
    folds = FoldColumns(
        uses, excluded_columns(steps, source, exclude), may_reread=not source.one_shot
    )
    plan = partial(Planner, is_exact=settings.exact, codes=codes, memory=own_budget(reading))
    plan = partial(plan, hidden_zone=partial(hidden_zone, source))
    planner = plan(folds.uses)
    asked = planner.advance()
    if source.one_shot and (slow := planner.slow_columns()):
        raise UsageError(
            f"Fitting {listing(slow)} takes several passes ({WHY_SEVERAL}), but this stream can "
            "be read only once. Write it to a file first."
        )
    limit = planner.accuracy.digest
    asked = with_survey(asked, planner.uses, profile=settings.profile, digest_limit=limit)
    probe = planner.probe(asked)
    first = gathered = gather(reading, asked, probe, "Fitting")
    if not first.rows:
        raise DataError(f"The source has no {reading.wanted_rows}, so there is nothing to fit.")
    passes = 1
    while True:
        asked = planner.advance(gathered.answers)
        while folds.reconsider(planner, first.weights):
            planner = plan(folds.uses, known=planner.answers)
            asked = planner.advance()
        if not (asked := largest(asked)):
            break
        passes += 1
        gathered = gather(reading.repeated(), asked, planner.probe(asked), f"Pass {passes}")
        if gathered.rows != first.rows:
            raise changed_between_passes(asked[0].columns[0].name)
    warn_of_numbers_as_text(planner.uses, first.answers)
    ledger = Ledger.of(source, reading.where, first.taken)
    answers = {s: found for s, found in first.answers.items() if not isinstance(s, SpecimenOf)}
    completing = [step for step in steps if step.completes]
    if completing:  # Once its choices are made, an update may need just one pass.
        answers = planner.answers_for(planner.result()[0]) | answers
    if made := {column for node in planner.held_out for column in node.outputs}:
        # What was found by fold is kept from any pass, to check the folds of later data.
        answers |= {s: found for s, found in planner.answers.items() if made.intersection(s.by)}
        answers = {s: found for s, found in answers.items() if planner.can_make(s.reads)}
    if completing or made:
        probe = planner.probe(answers)
    target = next((name for step in completing for name in step.keys), None)
    nothing = Graph(schema=tuple(source.schema), last=target)
    start = Fit(
        settings, first.rows, passes, nothing, (), probe, {}, ledger, texts=tuple(source.texts)
    )
    start = replace(start, weights=first.weights, decimal_comma=source.decimal_comma)
    result = finished(replace(start, tables=source.tables), planner, answers)
    codes.check(result)
    return result


def finished(start: Fit, planner: Planner, answers: Answers) -> Fit:
    """`start`, with what the planner built. `answers` are those of the first pass."""
    uses, nodes = without_idle_cleaning(*planner.result())
    graph = assemble(uses, nodes, start.schema)
    graph = replace(graph, last=start.graph.last, held_out=planner.held_out)
    types = usual_types(graph, start.settings.dtype)
    floats = set(graph.roots(types))
    cleaned = set(cleaned_columns(uses).values())
    # Nothing is kept about a column that is left alone.
    left = {use.inputs[0].name for use in uses if isinstance(use.step, Leave)}
    active = [use for use in uses if not isinstance(use.step, Leave | Drop)]
    active = [use for use in active if not (use.step.cleans and use.inputs[0].name in left)]
    kept = serving(active, list(answers))
    result = replace(
        start,
        graph=rounded(graph, types),
        uses=tuple(_annotated(use, floats, cleaned, answers) for use in uses),
        probe=start.probe.upstream(column for statistic in kept for column in statistic.reads),
        gathered={statistic: answers[statistic] for statistic in kept},
        knows_classes=True,
    )
    check_targets(result.graph, result.targets)
    _warn(result)
    return result


def own_budget(reading: Reading) -> int | None:
    """Return the budget of this process. On a cluster, the one that was given is each worker's."""
    return reading.executor.memory if reading.executor.shares_memory else None


def _annotated(
    use: FittedUse, floats: set[str], cleaned: set[Column], answers: Answers
) -> FittedUse:
    first = use.inputs[0]
    if isinstance(use.step, Leave | Drop) and first.is_raw and not is_plain(first.dtype):
        unknown = (Column(first.name, pl.Null()),)  # A saved file cannot name every nested type.
        return replace(use, inputs=unknown, outputs=unknown[: len(use.outputs)])
    doubts = [
        f"Column {x.name!r} holds whole numbers beyond 2**53, which float64 cannot tell apart. "
        "Subtract an offset first or, if they are ids, exclude the column."
        for x in use.inputs
        if (x.is_raw or x in cleaned) and x.name in floats and element_type(x.dtype).is_integer()
        if isinstance(ends := answers.get(ExtremaOf((x,))), Extrema) and ends.max_abs >= 2**53
    ]
    return replace(use, warnings=(*use.warnings, *doubts)) if doubts else use


def _warn(result: Fit) -> None:
    for message in dict.fromkeys(message for use in result.uses for message in use.warnings):
        warn(message)
    names = [column.name for column in result.graph.layout(result.schema)]
    if alike := [same for same in alike_but_for_case(names) if not set(same) <= {*result.schema}]:
        warn(
            f"The output columns {listing(name for same in alike for name in same)} differ only by "
            "case, which Spark and most databases cannot tell apart. Give the categories one "
            "spelling, or use Ordinal."
        )
    surveyed = result.taken | cleaned_columns(result.uses)
    tallies = {name: result.gathered.get(TallyOf((x,))) for name, x in surveyed.items()}
    counts = {name: int(t.infinite) for name, t in tallies.items() if isinstance(t, Tally)}
    if infinite := [name for name, count in counts.items() if count]:
        warn(
            f"The fit skipped {sum(counts.values()):,} infinite values in {listing(infinite)}. "
            "Scaling passes them through; put Clip with fixed bounds first to bound them."
        )
