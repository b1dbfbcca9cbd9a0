"""A first fit, from the steps and the source to a `Fit`. Start reading at `fit`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from streamscale import stats
from streamscale.base.columns import element_type, is_plain, is_short, is_text
from streamscale.base.fields import Fields
from streamscale.base.options import Selection
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, UsageError, listing, warn
from streamscale.fitting import scan, watch
from streamscale.fitting.clock import Timing, clock_of, with_targets
from streamscale.fitting.fitted import Fit, Settings
from streamscale.fitting.incremental.codes import KeptCodes
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.fitting.plan import Answers
from streamscale.fitting.plan.assembly import finished
from streamscale.fitting.plan.folds import FoldColumns, with_event_time
from streamscale.fitting.plan.outline import (
    Use,
    cleaned_columns,
    declared_outputs,
    leading_cleaners,
)
from streamscale.fitting.plan.planner import Planner
from streamscale.fitting.plan.uses import (
    excluded_columns,
    stand_in_texts,
    text_facts,
    type_hints,
    uses_of,
)
from streamscale.fitting.scan import Gathered
from streamscale.graph import Column, DateParts, Graph, ReadNumber
from streamscale.io.reading import Reading
from streamscale.io.source import CleanedHints, Hints, Source
from streamscale.stats.amounts import NumberForms
from streamscale.stats.distinct import DistinctCountOf
from streamscale.stats.moments import ExtremaOf, MomentsOf, TallyOf
from streamscale.stats.periods import PeriodsOf
from streamscale.stats.quantiles import changed_between_passes
from streamscale.stats.specimen import RowSampleOf
from streamscale.stats.statistic import Statistic, largest
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.steps.protocol import Chooser, Step, takes_all, takes_remainder
from streamscale.steps.readers import Readers

Gather: TypeAlias = Callable[[Reading, Sequence[Statistic], Graph, str], Gathered]

WHY_SEVERAL = "exact=True, Auto with a model, or a step that learns from another's output"
_PROFILED_VALUES = 20_000


def fit(
    reading: Reading,
    steps: Sequence[Step],
    exclude: Sequence[Selection],
    settings: Settings,
    codes: KeptCodes | None,
    gather: Gather = scan.gather,
    timing: Timing | None = None,
) -> Fit:
    """Fit the steps to the rows of `reading`. `gather` makes one pass, and a cache has its own."""
    source, passes = reading.source, 1

    def of_times(statistic: Statistic) -> Any:
        nonlocal passes
        if source.one_shot:
            return None
        passes += 1
        found = scan.gather(reading.repeated(), [statistic], Graph(), "Reading times")
        return found.answers.get(statistic)

    # Times that are text or numbers are read first, for their format or their unit.
    clock = timing and clock_of(timing, source.schema, steps, of_times)

    readers = Readers(steps, text_facts(steps, source, exclude))
    asked = readers.questions
    heads = source.head(list(asked)) if asked else ()
    forms = {x.name: NumberForms.of(x, asked[x.name].missing) for x in heads}
    steps = readers.steps(forms)
    new_planner = partial(
        Planner,
        is_exact=settings.exact,
        codes=codes,
        # On a cluster, the budget is each worker's, and this process has none.
        memory=reading.executor.memory if reading.executor.shares_memory else None,
        hidden_zone=source.hidden_zone,
    )
    for scanned in (reading, None):  # There is a second round only if the first rows misled.
        # 1. Decide which columns each step takes. This reads no rows.
        uses = uses_of([step.timed(clock) for step in steps], source, exclude, reading.weight)
        if clock:
            clock = with_targets(clock, uses, source.schema)
            uses = [replace(use, step=use.step.timed(clock)) for use in uses]
        folds = None
        if any(step.predicted is not None for step in steps):  # Only target encoders have folds.
            excluded = excluded_columns(steps, source, exclude)
            uses = uses if clock else with_event_time(uses, source)
            folds = FoldColumns(uses, excluded, may_reread=not source.one_shot)

        # 2. Ask the steps which statistics they need, and gather those in one pass.
        planner = new_planner(folds.uses if folds else uses)
        wanted = _first_statistics(planner, source, profile=settings.profile)
        wanted += watch.summaries(planner.uses, wanted, source, clock)
        probe = planner.probe(wanted)
        checks = [s for s in asked.values() if scanned and s not in wanted]
        gathered = gather(scanned or reading.repeated(), wanted + checks, probe, "Fitting")
        if not gathered.rows:
            raise DataError(f"The source has no {reading.wanted_rows}, so there is nothing to fit.")
        first = gathered._replace(
            answers={s: x for s, x in gathered.answers.items() if s not in checks}
        )
        if not (asked and scanned):
            break
        forms = {name: gathered.answers[statistic] for name, statistic in asked.items()}
        readers.check(forms)
        if (better := readers.steps(forms)) == steps:
            break
        if source.one_shot:
            raise DataError(
                "The first rows of this stream misled the fit about how to read its text, and it "
                f"can be read only once. Write it to a file first, or fit the steps {better!r}."
            )
        steps, passes = better, passes + 1

    # 3. Build each step that has its answers. Most fits are then done, and leave this loop at once.
    while True:
        wanted = planner.advance(gathered.answers)
        while folds and folds.reconsider(planner, first.weights):
            planner = new_planner(folds.uses, known=planner.answers)
            wanted = planner.advance()
        if not (wanted := largest(wanted)):
            break
        passes += 1
        gathered = gather(reading.repeated(), wanted, planner.probe(wanted), f"Pass {passes}")
        if gathered.rows != first.rows:
            raise changed_between_passes(wanted[0].columns[0].name)
    _warn_of_false_categories(planner.uses, first.answers)
    if lost := ", ".join(f"{name!r} ({reason})" for name, reason in planner.lost.items()):
        warn(f"Auto makes no feature of {lost}. Prepare them with a step, or exclude them.")

    # 4. Assemble the graph, and keep what an update will need.
    # `finished` fills in the nodes, the uses and the answers, which `unfinished` leaves empty.
    answers, probe = _kept_answers(planner, steps, first.answers, probe)
    target = next((step.predicted for step in steps if takes_remainder(step) and step.keys), None)
    inputs = {x.name: x.dtype for use in uses for x in use.inputs if x.is_raw}
    arrays = {n: dtype for n, dtype in inputs.items() if source.holds_arrays or shape_of(dtype)}
    unfinished = Fit(
        settings=settings,
        rows=first.rows,
        passes=passes,
        graph=Graph(
            schema=tuple(source.schema),
            last=target,
            dimensions={name: found for name in arrays if (found := source.dimensions(name))},
            narrows=tuple(name for name, dtype in arrays.items() if is_short(dtype)),
        ),
        uses=(),
        probe=probe,
        gathered={},
        ledger=Ledger.of(source, reading.where, first.taken),
        texts=source.csv.texts,
        weights=first.weights,
        decimal_comma=source.csv.decimal_comma,
        tables=source.tables,
        is_packed=source.sparse is not None and any(map(shape_of, arrays.values())),
        clock=clock,
    )
    result = finished(unfinished, planner.result(), answers)
    if codes is not None:
        codes.check(result)
    return result


def hints_for(
    steps: Sequence[Step],
    exclude: Sequence[Selection],
    codes: KeptCodes | None,
    time: str | None = None,
) -> Hints:
    """Return what a reader should know of the columns before it settles their names and types."""
    types = {**(codes.hints if codes else {}), **type_hints(steps)}
    items = [time, *exclude, *(item for step in steps for item in (*step.columns, *step.keys))]
    choosers = [step for step in steps if isinstance(step, Chooser)]
    fields = Fields(
        [name for item in items if item is not None for name in _names_in(item)],
        offered=[item for step in choosers for item in step.columns if isinstance(item, str)],
        takes_all=any(map(takes_all, choosers)),
        excluded=exclude,
    )
    return CleanedHints(types, partial(stand_in_texts, steps, exclude), fields=fields)


def _names_in(item: Selection) -> list[str]:
    return [item] if isinstance(item, str) else item.meta.root_names()


def _first_statistics(planner: Planner, source: Source, *, profile: bool) -> list[Statistic]:
    """Return what the steps want from the first pass, and what the report and `drift` want."""
    wanted = {statistic: statistic for statistic in largest(planner.advance())}
    if source.one_shot and (slow := planner.slow_columns()):
        raise UsageError(
            f"Fitting {listing(slow)} takes several passes ({WHY_SEVERAL}), but this stream can "
            "be read only once. Write it to a file first."
        )
    uses, cleaned = planner.uses, cleaned_columns(planner.uses)
    taken = {x.name: cleaned.get(x.name, x) for use in uses for x in use.inputs if x.is_raw}
    of_columns = _column_profiles(uses, wanted, taken, planner.accuracy.digest, profile=profile)
    return largest([*of_columns, *wanted, *_group_profiles(uses, wanted, taken, profile=profile)])


def _column_profiles(
    uses: Sequence[Use],
    wanted: Mapping[Statistic, Statistic],
    taken: Mapping[str, Column],
    digest_limit: int,
    *,
    profile: bool,
) -> Iterator[Statistic]:
    """Yield the statistics that describe each column: cheap ones, or with `profile` all of them."""
    encoded = {s.columns[0].name for s in wanted if isinstance(s, VocabularyOf)}
    outputs = (x for use in uses for x in declared_outputs(use.step, use.inputs))
    categories = encoded | {x.name for x in outputs if isinstance(x, Column) and x.codes}
    # A column that a chooser leaves alone for its type or its name is not read at all.
    read = {x.name for use in uses for x in use.inputs if not isinstance(use.step, Chooser)}
    for x in taken.values():
        is_numeric, tally = element_type(x.dtype).is_numeric(), wanted.get(TallyOf((x,)))
        if tally is None and x.name not in read:
            continue
        as_numbers = is_numeric and (profile or x.name not in categories)
        yield TallyOf((x,), numbers=as_numbers)
        if as_numbers or (tally and tally.size):
            yield stats.extrema(x)
            if profile or stats.digest(x) not in wanted:  # A digest's mean is near enough.
                yield stats.moments(x)
        if profile and is_numeric:
            yield replace(stats.digest(x), limit=digest_limit)
        elif profile and is_plain(x.dtype) and x.name not in encoded:
            yield VocabularyOf((x,), capacity=_PROFILED_VALUES, glance=True)


def _group_profiles(
    uses: Sequence[Use],
    wanted: Collection[Statistic],
    taken: Mapping[str, Column],
    *,
    profile: bool,
) -> Iterator[Statistic]:
    """Yield the statistics by which `drift` compares the groups and the positions of steps.

    If the step waits for a later pass, they are of the column as it is in the data.
    """
    asked = {(s.columns[0].name, s.by): s.columns[0] for s in wanted if not s.axis}
    for s in wanted if profile else ():
        if s.axis and not s.by:
            yield from (ask(s.columns[0], axis=s.axis) for ask in (stats.extrema, stats.moments))
    for use in uses:
        name, by = use.inputs[0].name, tuple(map(use.key_named, use.step.by_names))
        if not by:
            continue
        if (x := asked.get((name, by))) is not None:
            ends, moments = stats.extrema(x, by=by), stats.moments(x, by=by)
            if moments in wanted or (profile and ends in wanted):
                yield from (ends, moments)
        elif not use.made_keys and (x := taken.get(name)) and element_type(x.dtype).is_numeric():
            yield from (ask(x, by=by) for ask in (stats.counts, stats.extrema, stats.moments))


def _kept_answers(
    planner: Planner, steps: Sequence[Step], first: Answers, probe: Graph
) -> tuple[Answers, Graph]:
    """Return the answers to save, and the graph that makes the columns which they describe.

    Usually those are the `first` pass's answers and its `probe`. Samples of rows are never saved.
    """
    answers: dict[Statistic, Any] = {
        s: x for s, x in first.items() if not isinstance(s, RowSampleOf | DistinctCountOf)
    }
    has_choices = any(map(takes_remainder, steps))
    if has_choices:  # Once the choices are made, an update may need just one pass.
        built = planner.result()
        answers = planner.answers_for(built.uses) | answers
        # `drift` compares the numbers that were read from text, and counts the dates. A later pass
        # described them.
        numbers = {n.outputs for n in built.nodes if isinstance(n.operation, ReadNumber)}
        parts = (n for n in built.nodes if isinstance(n.operation, DateParts))
        dates = {n.outputs[:1] for n in parts if is_text(n.inputs[0].dtype)}
        for read, kinds in (
            (numbers, (TallyOf, ExtremaOf, MomentsOf, DigestOf)),
            (dates, (TallyOf,)),
        ):
            answers |= {
                s: x for s, x in planner.answers.items() if s.reads in read and isinstance(s, kinds)
            }
    by_period: Answers = {s: x for s, x in planner.answers.items() if isinstance(s, PeriodsOf)}
    answers |= by_period
    if held_out := {column for node in planner.held_out for column in node.outputs}:
        # Answers by fold are kept from any pass, to check the folds of later data.
        answers |= {s: x for s, x in planner.answers.items() if held_out.intersection(s.by)}
        answers = {s: x for s, x in answers.items() if planner.can_make(s.reads)}
    return answers, planner.probe(answers) if has_choices or held_out or by_period else probe


def _warn_of_false_categories(uses: Sequence[Use], answers: Answers) -> None:
    """Give each cleaner's warning about text that a chooser has taken for categories."""
    offered = {
        use.inputs[0]
        for use in uses
        if isinstance(use.step, Chooser) and not takes_remainder(use.step)
    }
    cleaners = {x: step for step, x in leading_cleaners(uses) if x in offered and is_text(x.dtype)}
    values = {s.columns[0]: x for s, x in answers.items() if isinstance(x, Vocabulary)}
    for x, cleaner in cleaners.items():
        if x in values and (doubt := cleaner.doubt_as_categories(x.name, values[x])):
            warn(doubt)
