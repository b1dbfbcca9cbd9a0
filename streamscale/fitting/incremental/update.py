"""An update or a merge adds to a fit's accumulators, and then builds every step again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from streamscale.base.columns import are_comparable, element_type, with_elements
from streamscale.base.hashing import are_close
from streamscale.errors import DataError, UsageError, listing
from streamscale.fitting import sparse
from streamscale.fitting.fitted import Fit, FittedUse
from streamscale.fitting.incremental.files import are_same_rows, in_partitions_of
from streamscale.fitting.incremental.ledger import Ledger, Unseen, warn_of_touched
from streamscale.fitting.plan import Answers
from streamscale.fitting.plan.assembly import BuiltUses, finished
from streamscale.fitting.plan.planner import Planner
from streamscale.fitting.run import WHY_SEVERAL
from streamscale.fitting.scan import Gathered, gather, recounted
from streamscale.fitting.watch import readable
from streamscale.graph import Column
from streamscale.graph.axes import check_axes
from streamscale.graph.clock import Clock
from streamscale.io.reading import Reading
from streamscale.io.source import TableVersion
from streamscale.stats.custom import with_definitions
from streamscale.stats.statistic import Statistic, Unions
from streamscale.stats.summaries import Summaries
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.stats.weights import Weights
from streamscale.steps.protocol import is_built_in, live


def extensible(fit: Fit) -> Fit:
    """Return the fit with its steps' classes found again, or refuse if it cannot take data."""
    fit = replace(fit, uses=tuple(_open(use, fit) for use in fit.uses))
    learnt_by = {x for use in fit.uses for x in (*use.made_keys, *use.step.context) if not x.is_raw}
    if lost := sorted(x.name for x in learnt_by - {x for use in fit.uses for x in use.outputs}):
        raise UsageError(
            f"This scaler cannot be updated or merged without the steps that made {listing(lost)}. "
            "Update the whole scaler, and then call select or drop."
        )
    planner = Planner(fit.uses, is_exact=fit.settings.exact, previous=fit.operations)
    fit = replace(fit, gathered=with_definitions(fit.gathered, planner.advance()))
    if slow := planner.slow_columns():
        raise UsageError(
            f"This scaler cannot be updated or merged, because fitting {listing(slow)} takes "
            f"several passes ({WHY_SEVERAL}). Fit again on all the data."
        )
    if not (fit.knows_classes and all(is_built_in(type(use.step)) for use in fit.uses)):
        _check_same_classes(fit)
    return fit


def update(fit: Fit, reading: Reading, *, may_grow: bool) -> Fit:
    """Return the fit with the source's new rows added. `fit` must come from `extensible`."""
    check_axes(fit.graph, reading.source.schema, reading.source.dimensions)
    found = fit.ledger.unseen(reading.source, reading.where, fit.rows)
    fit = replace(fit, ledger=found.ledger)
    if found.touched or found.refiltered:
        fit = _read_again(fit, reading, found, may_grow=may_grow)
    source = found.fresh
    if source.has_files and not source.rows:
        return fit
    wanted = readable(fit, source.schema)
    more = gather_again(fit, replace(reading, source=source), wanted, "Updating")
    if not more.rows:
        return fit
    ledger = Ledger.of(source, reading.where, more.taken)
    if found.known is None:
        _check_other_rows(fit, more.answers, ledger)
    fit = _with_tables(_with_mark(fit, source.csv.decimal_comma), source.tables)
    return _extended(fit, more.answers, more.rows, more.weights, ledger, may_grow=may_grow)


def gather_again(
    fit: Fit, reading: Reading, statistics: Sequence[Statistic], label: str
) -> Gathered:
    """Gather statistics of a fit's columns from other data."""
    read = [column for statistic in statistics for column in statistic.reads]
    probe = fit.probe.upstream(read)
    reading.source.csv.check_beyond_doubt([*(x.name for x in read if x.is_raw), *probe.inputs])
    return (sparse.gather if fit.is_packed else gather)(reading, statistics, probe, label)


def merge(left: Fit, right: Fit) -> Fit:
    """Return the fit of both fits' rows. The codes of `left` stay as they are."""
    left, right = extensible(left), extensible(right)
    versions = Counter(
        table.id for table in {replace(t, name="") for t in left.tables + right.tables}
    )
    left.ledger.check_apart_from(right.ledger, versions)
    if left.weight != right.weight:
        one, other = (f"weight={fit.weight!r}" if fit.weights else "none" for fit in (left, right))
        raise UsageError(
            f"The scalers cannot be merged, because their weights differ: one has {one} and the "
            f"other {other}. Fit both with the same weight column."
        )
    _check_same_clocks(left.clock, right.clock)
    ours, theirs = _by_column(left), _by_column(right)
    for name in ours | theirs:
        if not _are_alike(ours.get(name, []), theirs.get(name, []), left, right):
            raise UsageError(
                f"The scalers cannot be merged, because their steps differ: column {name!r} has "
                f"{_described(ours.get(name))} in one and {_described(theirs.get(name))} in the "
                "other."
            )
    check_axes(left.graph, {n: x.dtype for n, x in right.taken.items()}, right.dimensions.get)
    if left.settings.dtype != right.settings.dtype:
        raise UsageError("The scalers cannot be merged: they were fitted with different dtype.")
    _check_other_rows(left, right.gathered, right.ledger)
    profile = left.settings.profile and right.settings.profile
    texts = tuple(dict.fromkeys(left.texts + right.texts))
    left = replace(left, settings=replace(left.settings, profile=profile), texts=texts)
    dimensions = {**right.dimensions, **left.dimensions}
    left = _with_tables(
        replace(left, graph=replace(left.graph, dimensions=dimensions)), right.tables
    )
    left = _with_shared_times(_with_mark(left, right.decimal_comma), right)
    return _extended(left, right.gathered, right.rows, right.weights, right.ledger, may_grow=True)


def _with_shared_times(fit: Fit, other: Fit) -> Fit:
    """Return the fit with only those guesses at the time that both fits have gathered."""
    theirs = {use.key: use.step.guessed_time for use in other.uses}

    def shared(use: FittedUse) -> FittedUse:
        ours = use.step.guessed_time
        return replace(use, step=use.step.guessing(ours and ours.shared_with(theirs.get(use.key))))

    return replace(fit, uses=tuple(map(shared, fit.uses)))


def _check_same_clocks(one: Clock | None, other: Clock | None) -> None:
    ticks = [x and (x.name, x.per_second, x.operation.scale, x.label_delay) for x in (one, other)]
    if ticks[0] != ticks[1]:
        first, second = (f"{x} on {x.column.dtype}" if x else "none" for x in (one, other))
        raise UsageError(
            f"The scalers cannot be merged, because their times differ: one has {first} and the "
            f"other {second}. Fit both with the same time, of one type, and the same label_delay."
        )


def _open(use: FittedUse, fit: Fit) -> FittedUse:
    """Return the use with its live step. A column with no categories yet may come in any type."""

    def typed(x: Column) -> Column:
        found = fit.gathered.get(VocabularyOf((x,)))
        is_unseen = isinstance(found, Vocabulary) and found.counts["value"].dtype == pl.Null
        return replace(x, dtype=with_elements(x.dtype, pl.Null())) if is_unseen and x.is_raw else x

    return replace(use, step=live(use.step).timed(fit.clock), inputs=tuple(map(typed, use.inputs)))


def _check_same_classes(fit: Fit) -> None:
    """Refuse a step whose class now builds something else from the same statistics."""
    uses, nodes, *_ = _rebuilt(fit, fit.gathered, may_grow=False)
    rebuilt: dict[str, list[object]] = {use.key: [] for use in uses}
    for node in nodes:
        rebuilt[node.use].append(node.operation)
    for use in fit.uses:
        is_sure = fit.knows_classes and is_built_in(type(use.step))
        if not (is_sure or are_close(rebuilt[use.key], fit.operations[use.key])):
            raise UsageError(
                f"{use.subject} was fitted by other code than today's {type(use.step).__name__}, "
                "perhaps a subclass, so more data would change its meaning. Fit again."
            )


def _read_again(fit: Fit, reading: Reading, found: Unseen, *, may_grow: bool) -> Fit:
    """Return the fit after reading its files again, since some may give other rows now.

    Only its rows can tell a copied file from a corrected one, or show what a filter keeps today. No
    file's share can be taken out of the statistics, so all the fitted rows are read again.
    """
    if found.known is not None:
        wanted = readable(fit, found.known.schema)
        again = gather_again(fit, replace(reading, source=found.known), wanted, "Checking")
        if again.rows == fit.rows:
            fit = replace(fit, weights=again.weights)
            return finished(fit, _rebuilt(fit, again.answers, may_grow=may_grow), again.answers)
    if found.refiltered and reading.where is not None:
        raise DataError(
            f"The scaler took some rows of {listing(found.refiltered, most=3)} under the filter "
            f"{reading.where.condition}, which may keep other rows now, since it reads the clock, "
            "calls Python or draws at random. Fit again, or leave those files out."
        )
    warn_of_touched(found.touched)
    return fit


def _check_other_rows(fit: Fit, more: Answers, ledger: Ledger) -> None:
    """Refuse the fitted rows in other files, as after a rewrite into another folder."""
    paths = fit.ledger.files["path"], ledger.files["path"]
    if are_same_rows(fit.gathered, more) and (close := in_partitions_of(*paths)):
        raise DataError(
            f"The new files have exactly the statistics of {listing(sorted(close), most=3)}, so "
            "they hold the same rows, rewritten, which would count twice. Fit again."
        )


def _with_tables(fit: Fit, more: tuple[TableVersion, ...]) -> Fit:
    return replace(fit, tables=tuple(dict.fromkeys(fit.tables + more)))


def _with_mark(fit: Fit, decimal_comma: bool | None) -> Fit:
    """Return the fit with its decimal mark, which is unknown after two different ones."""
    known = {fit.decimal_comma, decimal_comma} - {None}
    return replace(fit, decimal_comma=known.pop() if len(known) == 1 else None)


def _by_column(fit: Fit) -> dict[str, list[FittedUse]]:
    uses: dict[str, list[FittedUse]] = {}
    for use in fit.uses:
        for column in use.inputs:
            uses.setdefault(column.name, []).append(use)
    return uses


def _are_alike(ours: list[FittedUse], theirs: list[FittedUse], left: Fit, right: Fit) -> bool:
    """Return whether a column's uses match. `Auto` may differ, if it gathered the same."""
    asked = [
        [(u.step if u.reason is None else None, u.inputs) for u in uses] for uses in (ours, theirs)
    ]
    if asked[0] != asked[1]:
        return False
    if not any(left.operations[use.key] for use in ours):
        return True
    is_dropped = ours[-1].reason and not any(right.operations[use.key] for use in theirs)
    pairs = zip(ours[0].inputs, theirs[0].inputs, strict=True)
    return not is_dropped and all(
        are_comparable(element_type(one.dtype), element_type(other.dtype)) for one, other in pairs
    )


def _described(uses: list[FittedUse] | None) -> str:
    if uses is None:
        return "no step"
    first = uses[0].inputs
    taken = first[0].dtype if len(first) == 1 else listing(column.name for column in first)
    return f"{', '.join(repr(use.step) for use in uses)} on {taken}"


def _extended(
    fit: Fit, more: Answers, rows: int, weights: Weights | None, ledger: Ledger, *, may_grow: bool
) -> Fit:
    """Return the fit with `more` merged in. A statistic that only one side has is lost.

    The fit's summaries are kept even so, since they still describe its own periods.
    """
    if fit.weights is not None and weights is not None:
        both = fit.weights.merge(weights)
        more = recounted(more, both.recount(held_in=weights.unit))
        earlier = recounted(fit.gathered, both.recount(held_in=fit.weights.unit))
        fit = replace(fit, gathered=earlier, weights=both)
    unions: Unions = {}
    merged = {s: s.merge([old, more[s]], unions) for s, old in fit.gathered.items() if s in more}
    merged |= {s: x for s, x in fit.gathered.items() if isinstance(x, Summaries) and s not in more}
    grown = replace(fit, rows=fit.rows + rows, ledger=fit.ledger + ledger)
    return finished(grown, _rebuilt(fit, merged, may_grow=may_grow), merged)


def _rebuilt(fit: Fit, answers: Answers, *, may_grow: bool) -> BuiltUses:
    planner = Planner(fit.uses, is_exact=False, previous=fit.operations, may_grow=may_grow)
    lacking = [statistic for statistic in planner.advance() if statistic not in answers]
    if lacking or (lacking := planner.advance(answers)):
        raise UsageError(
            f"The steps on {lacking[0].columns[0].name!r} need statistics that this scaler did not "
            "keep. Fit again on all the data."
        )
    return planner.result()
