"""A first fit: passes over the data, until the planner wants no more."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from streamscale import stats
from streamscale.base.columns import alike_but_for_case, element_type, is_plain
from streamscale.base.options import Selection
from streamscale.errors import DataError, UsageError, listing, warn
from streamscale.fitting.fitted import Fit, FittedUse, Settings, serving
from streamscale.fitting.incremental.codes import KeptCodes
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.fitting.plan import Answers
from streamscale.fitting.plan.assembly import assemble, rounded, usual_types, without_idle_cleaning
from streamscale.fitting.plan.cleaning import Cleaning, cleaned_columns, warn_of_numbers_as_text
from streamscale.fitting.plan.folds import FoldColumns
from streamscale.fitting.plan.outline import Use
from streamscale.fitting.plan.planner import Planner
from streamscale.fitting.plan.uses import excluded_columns, type_hints, uses_of
from streamscale.fitting.scan import Gathered
from streamscale.graph import Column, Graph
from streamscale.graph.labels import check_targets
from streamscale.io.reading import Reading
from streamscale.io.source import CleanedHints, Hints
from streamscale.stats.moments import Extrema, ExtremaOf, Tally, TallyOf
from streamscale.stats.quantiles import changed_between_passes
from streamscale.stats.specimen import RowSampleOf
from streamscale.stats.statistic import Statistic, largest
from streamscale.stats.vocabulary import VocabularyOf
from streamscale.steps import Clip, Hash, Impute, Step
from streamscale.steps.auto import Leave
from streamscale.steps.auto.rules import Drop
from streamscale.steps.scale import Scaling

_PROFILED_VALUES = 20_000


def with_profile(
    asked: Sequence[Statistic], uses: Sequence[Use], *, profile: bool, digest_limit: int
) -> list[Statistic]:
    wanted = {statistic: statistic for statistic in largest(asked)}
    encoded = {s.columns[0].name for s in wanted if isinstance(s, VocabularyOf)}
    hashed = {use.inputs[0].name for use in uses if isinstance(use.step, Hash)}
    # A column that `Auto` leaves at a glance is not read at all.
    touched = {x.name for use in uses for x in use.inputs if not use.step.chooses}

    def survey(x: Column) -> Iterator[Statistic]:
        is_numeric, tally = element_type(x.dtype).is_numeric(), wanted.get(TallyOf((x,)))
        if tally is None and x.name not in touched:
            return
        as_numbers = is_numeric and (profile or not (x.name in encoded or x.name in hashed))
        yield TallyOf((x,), numbers=as_numbers)
        if as_numbers or (tally and tally.size):
            yield stats.extrema(x)
            if profile or stats.digest(x) not in wanted:  # A digest's mean is near enough.
                yield stats.moments(x)
        if profile and is_numeric:
            yield replace(stats.digest(x), limit=digest_limit)
        elif profile and is_plain(x.dtype) and x.name not in encoded:
            yield VocabularyOf((x,), capacity=_PROFILED_VALUES, glance=True)

    raw = dict.fromkeys(x for use in uses for x in use.inputs if x.is_raw)
    cleaned = cleaned_columns(uses)
    given = {x.name: cleaned.get(x.name, x) for x in raw}
    surveyed = (statistic for x in given.values() for statistic in survey(x))
    return largest([*surveyed, *wanted.values(), *_of_groups(uses, wanted, given, profile=profile)])


def _of_groups(
    uses: Sequence[Use], wanted: Collection[Statistic], given: dict[str, Column], *, profile: bool
) -> Iterator[Statistic]:
    """Drift needs each group's range. A step that waits for a later pass leaves it nothing."""
    asked = {(s.columns[0].name, s.by): s.columns[0] for s in wanted}
    for use in uses:
        if not isinstance(use.step, Scaling | Clip | Impute) or not use.step.by:
            continue
        name, by = use.inputs[0].name, tuple(map(use.key_named, use.step.by))
        if (x := asked.get((name, by))) is not None:
            ends, moments = stats.extrema(x, by=by), stats.moments(x, by=by)
            if moments in wanted or (profile and ends in wanted):
                yield from (ends, moments)
        elif not use.made_keys and (x := given.get(name)) and element_type(x.dtype).is_numeric():
            yield from (ask(x, by=by) for ask in (stats.counts, stats.extrema, stats.moments))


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
    plan = partial(plan, hidden_zone=source.hidden_zone)
    planner = plan(folds.uses)
    asked = planner.advance()
    if source.one_shot and (slow := planner.slow_columns()):
        raise UsageError(
            f"Fitting {listing(slow)} takes several passes ({WHY_SEVERAL}), but this stream can "
            "be read only once. Write it to a file first."
        )
    limit = planner.accuracy.digest
    asked = with_profile(asked, planner.uses, profile=settings.profile, digest_limit=limit)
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
    answers = {s: found for s, found in first.answers.items() if not isinstance(s, RowSampleOf)}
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
        settings, first.rows, passes, nothing, (), probe, {}, ledger, texts=source.csv.texts
    )
    start = replace(start, weights=first.weights, decimal_comma=source.csv.decimal_comma)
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
