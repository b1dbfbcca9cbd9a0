"""This module picks the columns whose hash is a row's fold, and builds the check of those folds.

A model can read a row's fold from its encoded value. If few rows differ in the hashed columns, the
fold then tells the model something of each of them. So folds hash the columns that the model sees
anyway. Excluded and dropped columns join in only if the others cannot split a category's rows, and
only if the folds that result say nothing of the target. Columns that only pass through are left out
if the folds say much of the target with them, and the others can split the rows.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale.backends.plan import FoldAudit
from streamscale.fitting.fitted import Fit
from streamscale.fitting.plan.outline import Use
from streamscale.fitting.plan.planner import Planner
from streamscale.graph import Blocks, Column, FoldMap, Graph, LeakCheck, Node
from streamscale.io.source import Source
from streamscale.stats import ByKey
from streamscale.stats.moments import MomentsOf
from streamscale.stats.periods import Periods, PeriodsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Weights
from streamscale.steps.blocks import by_block, event_time
from streamscale.steps.cells import Grid

# Folds hash all the columns, those that the model is given, or just those that steps take.
_Choice: TypeAlias = Literal["all", "given", "taken"]

_CONFINED = 0.2  # A category's rows then have about five different hashes.
_DEPENDENT, _VERY_DEPENDENT = 1.15, 2.5  # See `FoldScores.dependence`.
_AUDITED_CELLS = 1_000_000


class FoldColumns:
    """This settles, pass by pass, the hashed columns of the steps that name none."""

    def __init__(self, uses: Sequence[Use], excluded: Collection[str], *, may_reread: bool) -> None:
        self._uses, self._excluded = uses, set(excluded)
        self._hashed = {
            x.name for use in uses if use.step.leaves_folds_open for x in use.step.context[1:]
        }
        self._taken = {column.name for use in uses for column in use.inputs}
        self._left_out = self._excluded & self._hashed
        self._choice: _Choice = "given"
        self._may_try = may_reread  # Only one other choice is ever tried.

    @property
    def uses(self) -> list[Use]:
        return [self._narrowed(use) if use.step.leaves_folds_open else use for use in self._uses]

    def reconsider(self, planner: Planner, weights: Weights | None) -> bool:
        """Return whether the planner's findings have changed `uses`."""
        if not planner.held_out:
            return False
        is_confined = any(score.confinement > _CONFINED for score in planner.fold_scores)
        dependence = max((score.dependence for score in planner.fold_scores), default=1)
        hidden = (self._excluded | planner.dropped) & self._hashed
        is_dependent = dependence > _limit(_DEPENDENT, weights)
        if (self._choice == "all" and is_dependent) or (self._choice == "taken" and is_confined):
            self._choice = "given"
        elif self._may_try and is_confined and hidden:
            self._choice, self._may_try = "all", False
        elif self._may_try and dependence > _limit(_VERY_DEPENDENT, weights):
            self._choice, self._may_try = "taken", False
        left_out = {"all": set(), "given": hidden, "taken": hidden | (self._hashed - self._taken)}
        before, self._left_out = self._left_out, left_out[self._choice]
        return before != self._left_out

    def _narrowed(self, use: Use) -> Use:
        target, *hashed = use.step.context
        kept = [column for column in hashed if column.name not in self._left_out]
        return replace(use, step=use.step.bare((target, *(kept or hashed))))


def with_event_time(uses: Sequence[Use], source: Source) -> list[Use]:
    """Return the uses with the column that may serve for blocks of time, if the data has one."""
    hashed = {x.name for use in uses if use.step.leaves_folds_open for x in use.step.context[1:]}
    schema = pl.Schema({name: dtype for name, dtype in source.schema.items() if name in hashed})
    time = event_time(schema, source.partition_keys, source.head)
    return [replace(use, step=use.step.guessing(time)) for use in uses]


def audit(fit: Fit, graph: Graph) -> FoldAudit | None:
    """Return the checks for the graph's encoder with the most cells, which shows a leak best."""
    folded = list(_by_fold(fit.gathered, graph))
    if not folded:
        return None
    encoder, statistic, answer = max(folded, key=lambda found: len(found[2].keys))
    category, fold = encoder.inputs
    folding: Any = next(node for node in graph.held_out if node.outputs == (fold,))
    in_blocks = isinstance(answer, Periods)
    answer = by_block(answer, folding.operation) if in_blocks else answer
    grid = Grid.of(_first_categories(answer), folding.operation.count)
    classes = None if isinstance(statistic, MomentsOf) else grid.classes.gather_every(2)
    cells = grid.of_numbers() if classes is None else grid.of_classes(classes)

    pooled = [cells.pooled(left_out) for left_out in (*range(grid.folds), None)]
    counts, means, squares = (np.stack(parts, axis=1) for parts in zip(*pooled, strict=True))
    # The lightest row counts as 1, since counts below the number of rows cause false alarms.
    lightest = 1 if fit.weights is None else fit.weights.least / fit.weights.unit
    hashed = tuple(Graph(graph.held_out).roots([fold]))
    check = LeakCheck(
        grid.categories, counts / lightest, means, squares / lightest, cells.unit, classes, hashed
    )
    target = replace(y, dtype=pl.Null()) if (y := statistic.columns[0]).is_raw else y
    node = Node(check, (*encoder.outputs, category, target, fold), encoder.outputs)
    use = next(use for use in fit.uses if use.key == encoder.use)
    are_telling = cells.scores().dependence > _limit(_VERY_DEPENDENT, fit.weights)
    is_hashed = use.step.leaves_folds_open and not in_blocks
    return FoldAudit(node, fit.probe.upstream([target]), are_telling and is_hashed)


def _by_fold(kept: Mapping[Statistic, Any], graph: Graph) -> Iterator[tuple[Node, Statistic, Any]]:
    """Yield each encoder that has folds, with the target's statistic and its result."""
    times = {n.outputs[0]: n.inputs[0] for n in graph.held_out if isinstance(n.operation, Blocks)}
    encoders: dict[tuple[Column, ...], Node] = {
        (node.inputs[0], times.get(node.inputs[1], node.inputs[1])): node
        for node in graph.held_out
        if isinstance(node.operation, FoldMap)
    }
    for s, answer in kept.items():
        each, by = (
            (s.each, (*s.by[:1], s.ticks, *s.by[1:])) if isinstance(s, PeriodsOf) else (s, s.by)
        )
        if by[:2] in encoders and (isinstance(each, MomentsOf) or len(by) > 2):
            yield encoders[by[:2]], each, answer


def _limit(dependence: float, weights: Weights | None) -> float:
    """Return the limit on dependence. Weights raise it: a heavy row looks like many that agree."""
    return dependence * (1 if weights is None else 10 * weights.mean / weights.unit)


def _first_categories(found: ByKey) -> ByKey:
    """Return the first whole categories, up to `_AUDITED_CELLS` keys. Keys are sorted."""
    if len(found.keys) <= _AUDITED_CELLS:
        return found
    categories = found.keys.to_series(0).head(_AUDITED_CELLS)
    end = _AUDITED_CELLS - int(categories.eq_missing(categories.tail(1)).sum())
    value: Any = found.value
    heads = {field.name: getattr(value, field.name)[:end] for field in fields(value)}
    return ByKey(found.keys.head(end), replace(value, **heads))
