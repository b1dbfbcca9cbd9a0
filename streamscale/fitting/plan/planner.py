"""The planner builds each use as soon as its statistics are known, and says which to gather next.

Every use runs as a generator, `Planner._fit`. It waits, by yielding no statistics, until earlier
uses have made its inputs. Then it yields its own, and builds its nodes from the results. The uses
run in order, so each pass serves all that can be served.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.base.columns import is_sequence, require
from streamscale.errors import DataError, UsageError, shown
from streamscale.fitting.fitted import FittedUse
from streamscale.fitting.incremental.codes import KeptCodes
from streamscale.fitting.plan import Answers, Passes, exact, together
from streamscale.fitting.plan.assembly import BuiltUses, Wiring, wire
from streamscale.fitting.plan.outline import Use, chosen_uses, declared_outputs, spelled_out
from streamscale.fitting.plan.unfilled import UnimputedColumns
from streamscale.fitting.scan.memory import reserve
from streamscale.graph import Column, Graph, Node
from streamscale.graph.clock import Clock
from streamscale.graph.past import past_nodes
from streamscale.graph.rules import BrokenRuleError
from streamscale.graph.time import OfPast
from streamscale.stats import ByKey, Question, Ranked, custom
from streamscale.stats.amounts import NumberFormsOf
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.custom import CustomOf
from streamscale.stats.dates import DateFormatsOf
from streamscale.stats.distinct import DistinctCountOf
from streamscale.stats.elements import ElementSumsOf
from streamscale.stats.moments import MomentsOf, Tally, TallyOf
from streamscale.stats.periods import PeriodsOf
from streamscale.stats.quantiles import BracketCountsOf, QuantilesOf
from streamscale.stats.specimen import RowSampleOf
from streamscale.stats.statistic import Statistic, bare
from streamscale.stats.tdigest import DEFAULT_LIMIT, DigestOf
from streamscale.stats.vocabulary import VocabularyOf
from streamscale.steps.cells import FoldScores
from streamscale.steps.protocol import Choice, Chooser, Found, Outcome, takes_remainder

_MANY_COLUMNS = 250
_EXACT_VALUES = 4_000_000  # The values that a pass for exact quantiles keeps, over all columns.


@dataclass(frozen=True)
class Accuracy:
    """The centroids of each column's t-digest, and the values kept for its exact quantiles."""

    digest: int
    exact: int

    @classmethod
    def among(cls, columns: int) -> Self:
        digest = DEFAULT_LIMIT if columns <= _MANY_COLUMNS else DEFAULT_LIMIT // 2
        return cls(digest, _EXACT_VALUES // max(columns, 4))


class Planner:
    """A planner fits some uses. Call `advance` with each pass's results until it wants no more.

    Args:
        uses: The uses to fit, in order.
        is_exact: Whether to spend further passes on exact quantiles.
        previous: In an update, the operations that each use built before.
        may_grow: Whether an update may add categories and columns.
        codes: An earlier scaler's codes, which are to be kept.
        known: The results of earlier passes.
        memory: The budget of this process, if it has one.
        hidden_zone: Returns a column's time zone, if its type does not show it.
    """

    def __init__(
        self,
        uses: Sequence[Use],
        *,
        is_exact: bool,
        previous: Mapping[str, tuple[op.Operation, ...]] | None = None,
        may_grow: bool = True,
        codes: KeptCodes | None = None,
        known: Answers | None = None,
        memory: int | None = None,
        hidden_zone: Callable[[str], str | None] = lambda column: None,
    ) -> None:
        self._hidden_zone = hidden_zone
        self._reserve = partial(reserve, memory)
        self.dropped: set[str] = set()  # The columns of which a choice makes no feature.
        self.lost: dict[str, str] = {}  # Of those, the ones that may be of use, with the reason.
        self.fold_scores: list[FoldScores] = []
        self._codes = codes
        self.uses, self.is_exact = uses, is_exact
        self.previous, self.may_grow = previous or {}, may_grow
        self.accuracy = Accuracy.among(len({x.name for use in uses for x in use.inputs}))
        self._answers: dict[Statistic, Any] = dict(known or {})
        self._made: dict[str, dict[str, Column]] = {}  # Each use's outputs, once they are known.
        self._built: dict[str, list[Node]] = {}  # Each use's nodes, once they can be run.
        self._runnable: list[Node] = []  # The nodes that the next pass can run.
        self._ready: set[Column] = set()  # The outputs of those.
        self._unimputed = UnimputedColumns()
        self._have_asked: set[str] = set()  # The uses that have requested their statistics.
        self._held_out: dict[tuple[Column, ...], Node] = {}  # Nodes for training, by outputs.
        self._in_time: dict[tuple[Column, ...], Node] = {}  # Those for data that has a time.
        clocks = [use.step.clock for use in uses if isinstance(use.step.clock, Clock)]
        self._run([clock.node for clock in clocks[:1]])
        self._fitting = together([self._fit(use) for use in uses])
        self._fitted: list[FittedUse] | None = None

    def advance(self, answers: Answers | None = None) -> list[Statistic]:
        """Build all that these results allow, and return what the next pass must gather."""
        self._answers |= {
            s: v for s, v in (answers or {}).items() if not isinstance(s, BracketCountsOf)
        }
        try:
            return [] if self._fitted is not None else self._fitting.send(answers)  # type: ignore[arg-type]
        except StopIteration as stop:
            self._fitted = [use for uses in stop.value for use in uses]
            return []

    def slow_columns(self) -> list[str]:
        """Return the columns that need more than one pass. Call `advance` once first."""
        slow = []
        for use in self.uses:
            asked = _questions(use)
            ranks = (QuantilesOf, DigestOf) if isinstance(use.step, Chooser) else QuantilesOf
            has_ranks = any(isinstance(question, ranks) for question in asked)
            waits = (asked and use.key not in self._have_asked) or takes_remainder(use.step)
            if waits or (self.is_exact and has_ranks):
                slow += [column.name for column in use.inputs]
        return list(dict.fromkeys(slow))

    def probe(self, statistics: Iterable[Statistic]) -> Graph:
        """Return the graph that makes the columns which these statistics read."""
        return Graph(tuple(self._runnable)).upstream(x for s in statistics for x in s.reads)

    def answers_for(self, uses: Sequence[Use]) -> dict[Statistic, Any]:
        """Return the known results that a fit of these uses would want from one pass."""
        wanted = Planner(uses, is_exact=False).advance()
        return {s: self._answers[s] for s in wanted if s in self._answers}

    @property
    def answers(self) -> Answers:
        return self._answers

    def can_make(self, columns: Iterable[Column]) -> bool:
        return all(column.is_raw or column in self._ready for column in columns)

    @property
    def held_out(self) -> tuple[Node, ...]:
        return tuple(self._held_out.values())

    def result(self) -> BuiltUses:
        assert self._fitted is not None
        uses = [replace(use, tallies=self._tallies(use)) for use in self._fitted]
        nodes = [node for use in uses for node in self._built[use.key]]
        return BuiltUses(uses, nodes, self.held_out, tuple(self._in_time.values()))

    def _fit(self, use: Use) -> Passes[list[FittedUse]]:
        """Wait for a use's inputs, and then fit it or the steps that it chooses."""
        inputs = yield from together([self._actual(column) for column in use.inputs])
        use = replace(use, inputs=tuple(inputs))
        if use.made_keys or not all(column.is_raw for column in use.step.context):
            keys = yield from together(list(map(self._actual, use.made_keys)))
            context = yield from together(list(map(self._actual, use.step.context)))
            use = replace(use, made_keys=tuple(keys), step=use.step.bare(tuple(context)))
        if isinstance(use.step, Chooser):
            answers = yield from self._answer_all(use, _questions(use))
            choice = use.step.pick(use.step.argument(use.inputs), Found(answers))
            if isinstance(choice, Choice):
                return (yield from self._fit_chosen(use, choice))
            use = replace(use, step=choice[0], reason=choice[1])
        return [(yield from self._fit_one(self._codes.restored(use) if self._codes else use))]

    def _fit_chosen(self, chooser: Use, choice: Choice) -> Passes[list[FittedUse]]:
        self.dropped.update(column.name for column in chooser.inputs if choice.drops)
        self.lost |= {column.name: choice.reason for column in chooser.inputs if choice.is_loss}
        if not choice.steps:
            return []
        found = yield from together(list(map(self._fit, chosen_uses(chooser, choice))))
        first, *rest = fitted = [use for uses in found for use in uses]
        self._made[chooser.key] = {x.name: x for use in fitted for x in use.outputs}
        self._built[chooser.key] = []
        return [replace(first, warnings=(*choice.warnings, *first.warnings)), *rest]

    def _fit_one(self, use: Use) -> Passes[FittedUse]:
        """Get the statistics of a use that chooses nothing, and build its nodes."""
        # No tally counts the elements of a null array, which are filled too.
        if use.step.fills_gaps and not is_sequence(use.inputs[0].dtype):
            self._announce_fill(use)
        if use.step.keeps_inputs:
            self._made[use.key] = {column.name: column for column in use.inputs}
        if (fold := use.step.fold) and fold.outputs not in self._held_out:
            self._held_out[fold.outputs] = fold
            self._run([fold])
        self._run_once(use.step.guessed_time.nodes if use.step.guessed_time else [])
        if draft := use.step.draft(use.step.argument(use.inputs)):
            drafted = wire(use, draft, declared_outputs(use.step, use.inputs))
            yield from self._until_ready(use.inputs)
            self._run(drafted.nodes)
            self._made[use.key] = {column.name: column for column in drafted.outputs}
        answers = yield from self._answer_all(use, asked := _questions(use))
        outcome, wiring = self._build(use, answers)
        self.fold_scores += [outcome.fold_scores] if outcome.fold_scores else []

        made = {column.name: column for column in wiring.outputs}
        if not asked:
            # Run the step on the unimputed column too, so later statistics need no second pass.
            self._run(self._unimputed.follow(wiring.nodes))
            early = {name: x for name, x in made.items() if x in self._unimputed}
            self._made[use.key] = self._made[use.key] | early if use.step.keeps_inputs else early
        yield from self._until_ready(use.inputs + use.made_keys)
        if use.step.reads_past:
            nodes = [self._waiting(use, node) for node in wiring.nodes]
            if nodes != wiring.nodes:
                outcome = replace(outcome, note=f"{outcome.note}; waits for label_delay")
            wiring = wiring._replace(nodes=nodes)
        training = _versions(wiring.nodes, outcome.held_out, fold)
        self._held_out |= {node.outputs: node for node in training}
        if outcome.when:
            self._run_once([outcome.when])
            timing = Graph(tuple(self._runnable)).upstream(outcome.when.outputs).nodes
            training = _versions(wiring.nodes, outcome.in_time, outcome.when)
            self._in_time |= {node.outputs: node for node in (*timing, *training)}
        # Later steps learn from the values that training will see.
        self._run([] if draft else training + wiring.nodes[len(training) :])
        self._unimputed.carry(wiring.nodes)
        self._made[use.key], self._built[use.key] = made, wiring.nodes

        read = {column.name for question in asked for column in _statistic(question).columns}
        read |= {column.name for column in fold.outputs} if fold else set()
        read |= {question.ticks.name for question in asked if isinstance(question, PeriodsOf)}
        return FittedUse(
            **{field.name: getattr(use, field.name) for field in fields(Use)},
            outputs=wiring.outputs,
            tallies=(),
            rank_error=outcome.rank_error,
            note=outcome.note,
            warnings=tuple(outcome.warnings),
            details=outcome.details,
            consulted=tuple(sorted(read - {column.name for column in use.inputs})),
        )

    def _waiting(self, use: Use, node: Node) -> Node:
        """Return the node, made to wait for `label_delay` if it reads the past of a target."""
        if not (isinstance(node.operation, OfPast) and (clock := use.step.clock)):
            return node
        earlier = Graph(tuple(self._runnable)).upstream(node.reads)
        encoded = [x for x in earlier.nodes if isinstance(x.operation, op.ForTraining)]
        if changing := past_nodes(earlier) + encoded:
            raise UsageError(
                f"{use.subject} reads what the {changing[0].step} step makes from other rows, "
                "which has no past of its own. Give it a column of the data, and put it first."
            )
        read = {*earlier.inputs, *(x.name for x in node.inputs if x.is_raw)}
        if read.isdisjoint(clock.targets) or node.operation.delay >= clock.label_delay:
            return node
        return replace(node, operation=replace(node.operation, delay=clock.label_delay))

    def _actual(self, expected: Column) -> Passes[Column]:
        """Wait until a declared output is known, and return it with its true type."""
        if expected.is_raw:
            return expected
        while expected.name not in (made := self._made.get(expected.made_by, {})):
            if expected.made_by in self._built:
                require([expected.name], made, "the data, or among those that the steps made")
            yield []
        return made[expected.name]

    def _announce_fill(self, use: Use) -> None:
        """Let later steps take a filled column before the value to fill with is known."""
        declared = declared_outputs(use.step, use.inputs)[0]
        assert isinstance(declared, Column)
        filled = replace(declared, made_by=use.key)
        self._unimputed.skip(use.inputs[0], filled, tuple(map(use.key_named, use.step.by_names)))
        self._made[use.key] = {filled.name: filled}

    def _answer_all(self, use: Use, questions: Sequence[Question]) -> Passes[list[Any]]:
        """Request the statistics behind these questions, and return their answers."""
        if not questions:
            return []
        statistics = list(map(_statistic, questions))
        proxies = list(map(self._unimputed.proxy, statistics))
        yield from self._until_ready([column for s in proxies for column in s.reads])
        self._have_asked.add(use.key)
        wanted: list[Statistic] = []
        for statistic, proxy in zip(statistics, proxies, strict=True):
            # Nothing shows the tally of a target in each cell, which is a third of their memory.
            is_of_target = proxy is statistic and statistic.columns[0] not in use.inputs
            is_in_cells = is_of_target and proxy.by and isinstance(proxy, MomentsOf)
            wanted += map(self._sized, [proxy] if is_in_cells else _with_tally(proxy))
        wanted += [
            tally for statistic in statistics for tally in self._unimputed.gaps_of(statistic)
        ]
        if lacking := [statistic for statistic in wanted if statistic not in self._answers]:
            yield lacking
        yield from self._until_ready([column for s in statistics for column in s.reads])
        found = {
            s: self._unimputed.answer(self._sized(s), self._answers)
            for s in dict.fromkeys(statistics)
        }
        pairs = zip(questions, statistics, strict=True)
        return (yield from together([self._answer(q, found[s]) for q, s in pairs]))

    def _answer(self, question: Question, found: Any) -> Passes[Any]:
        """Turn an accumulator into what the step asked for, such as a digest into quantiles."""
        if isinstance(question, CustomOf):
            return question.unpacked(found)
        if not isinstance(question, QuantilesOf):
            return found
        digest = bare(found).magnitudes() if question.of_magnitudes else bare(found)
        keys = found.keys if isinstance(found, ByKey) else None
        if self.is_exact:
            ranked = yield from exact.settle(question, digest, keys, self.accuracy.exact)
        else:
            values, errors = digest.estimate(question.levels)
            distance = digest.mean_distance(values[..., 0]) if question.distance else None
            ranked = Ranked(values, errors, distance)
        return ranked if keys is None else ByKey(keys, ranked)

    def _sized(self, statistic: Statistic) -> Statistic:
        if isinstance(statistic, DigestOf) and statistic.limit < self.accuracy.digest:
            return replace(statistic, limit=self.accuracy.digest)
        return statistic

    def _build(self, use: Use, answers: list[Any]) -> tuple[Outcome, Wiring]:
        previous = self._codes.built_before(use) if self._codes else self.previous.get(use.key, ())
        listed = use.step.statistics(use.step.argument(use.inputs))
        found = Found(answers, previous, self.may_grow, self._reserve, self._hidden_zone, listed)
        try:
            outcome = use.step.build(use.step.argument(use.inputs), found)
        except BrokenRuleError as error:
            raise DataError(
                f"{use.subject} cannot be fitted, since {error}. Is the column constant or empty?"
            ) from error
        if isinstance(outcome, list | tuple):
            errors = [a.rank_error for a in map(bare, answers) if isinstance(a, Ranked)]
            worst = max((np.max(error, initial=0) for error in errors), default=None)
            outcome = Outcome(outcome, worst)
        if not isinstance(outcome, Outcome):
            raise UsageError(
                f"{type(use.step).__name__}.build must return a list of operations, not "
                f"{shown(outcome)}."
            )
        declared = spelled_out(outcome.outputs or declared_outputs(use.step, use.inputs))
        return outcome, wire(use, outcome.operations, declared)

    def _run(self, nodes: list[Node]) -> None:
        """Let later passes run these nodes."""
        self._runnable += nodes
        self._ready.update(column for node in nodes for column in node.outputs)

    def _run_once(self, nodes: list[Node]) -> None:
        self._run([node for node in nodes if not self.can_make(node.outputs)])

    def _until_ready(self, columns: Sequence[Column]) -> Passes[None]:
        while not self.can_make(columns):
            yield []

    def _tallies(self, use: FittedUse) -> tuple[Tally | None, ...]:
        keyed: dict[str, tuple[Any, ...]] = {}
        for node in self._built[use.key]:
            match node.operation, (x := node.inputs[0]).dtype:
                case op.ByPosition(axis=axis), pl.Array():
                    keyed[x.name] = node.keys, False, axis
                case ((op.ByPosition(axis=[_]) | op.Affine(keyed=op.Keyed(keys=None))), _):
                    keyed[x.name] = (), True
                case _ if node.keys:
                    keyed[x.name] = (node.keys,)
        tallies = (TallyOf((x,), *keyed.get(x.name, ())) for x in use.inputs)
        return tuple(bare(self._unimputed.answer(tally, self._answers)) for tally in tallies)


def _versions(
    nodes: Sequence[Node], operations: Sequence[op.Operation], split: Node | None
) -> list[Node]:
    """Return the first nodes with other operations, which also read what `split` makes."""
    return [
        replace(node, operation=operation, inputs=node.inputs + split.outputs)
        for node, operation in zip(nodes, operations, strict=False)
        if split
    ]


def _questions(use: Use) -> Sequence[Question]:
    questions = use.step.statistics(use.step.argument(use.inputs))
    if not isinstance(questions, list | tuple) or not all(
        isinstance(q, Question) for q in questions
    ):
        raise UsageError(
            f"{type(use.step).__name__}.statistics must return a list of those in "
            f"streamscale.extend.stats, not {shown(questions)}."
        )
    questions = [CustomOf.adapting(q) if isinstance(q, custom.Statistic) else q for q in questions]
    return [_by_made_keys(question, use) for question in questions] if use.made_keys else questions


def _by_made_keys(question: Any, use: Use) -> Any:
    """Return the question with each key's name resolved to the column that a step made."""
    if isinstance(question, QuantilesOf):
        return replace(question, digest=_by_made_keys(question.digest, use))
    made = {Column(key.name): key for key in use.made_keys}
    return replace(question, by=tuple(made.get(key, key) for key in question.by))


def _statistic(question: Question) -> Statistic:
    if isinstance(question, QuantilesOf):
        return question.statistic
    assert isinstance(question, Statistic)
    return question


def _with_tally(statistic: Statistic) -> list[Statistic]:
    """Add the column's tally, which `params` shows and which counts the gaps to be filled."""
    needs_none = isinstance(
        statistic, TallyOf | ComomentsOf | RowSampleOf | PeriodsOf | ElementSumsOf | NumberFormsOf
    )
    if needs_none or len(statistic.columns) > 1:
        return [statistic]
    reads_numbers = not isinstance(
        statistic, CustomOf | DateFormatsOf | VocabularyOf | DistinctCountOf
    )
    return [TallyOf(*statistic.scope, reads_numbers), statistic]
