"""This module picks the columns whose hash is a row's fold, and builds the check of those folds.

A model can read a row's fold from its encoded value. If few rows differ in the hashed columns, the
fold then tells the model something of each of them. So folds hash the columns that the model sees
anyway. Excluded and dropped columns join in only if the others cannot split a category's rows, and
only if the folds that result say nothing of the target. Columns that only pass through are left out
if the folds say much of the target with them, and the others can split the rows.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale.backends.plan import FoldAudit
from streamscale.fitting.fitted import Fit
from streamscale.fitting.plan.outline import Use
from streamscale.fitting.plan.planner import Planner
from streamscale.graph import Column, LeakCheck, Node
from streamscale.stats import ByKey
from streamscale.stats.moments import MomentsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Weights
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
        self._hashed = {x.name for use in uses if _has_default(use) for x in use.step.context[1:]}
        self._taken = {column.name for use in uses for column in use.inputs}
        self._left_out = self._excluded & self._hashed
        self._choice: _Choice = "given"
        self._may_try = may_reread  # Only one other choice is ever tried.

    @property
    def uses(self) -> list[Use]:
        return [self._narrowed(use) if _has_default(use) else use for use in self._uses]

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


def audit(fit: Fit, encoded: Collection[Column]) -> FoldAudit | None:
    """Return the checks for the `encoded` column with the most cells, which shows a leak best."""
    encoders = {node.inputs: node for node in fit.graph.held_out if node.outputs[0] in encoded}
    kept: Mapping[Statistic, Any] = fit.gathered
    by_fold = [
        s for s in kept if s.by[:2] in encoders and (isinstance(s, MomentsOf) or len(s.by) > 2)
    ]
    if not by_fold:
        return None
    statistic = max(by_fold, key=lambda s: len(kept[s].keys))
    encoder, (category, fold) = encoders[statistic.by[:2]], statistic.by[:2]
    folding: Any = next(node for node in fit.graph.held_out if node.outputs == (fold,))
    grid = Grid.of(_first_categories(kept[statistic]), folding.operation.count)
    classes = None if isinstance(statistic, MomentsOf) else grid.classes.gather_every(2)
    cells = grid.of_numbers() if classes is None else grid.of_classes(classes)

    pooled = [cells.pooled(left_out) for left_out in (*range(grid.folds), None)]
    counts, means, squares = (np.stack(parts, axis=1) for parts in zip(*pooled, strict=True))
    # With the lightest row as 1, no count is below that of the rows, so no alarm is false.
    lightest = 1 if fit.weights is None else fit.weights.least / fit.weights.unit
    hashed = tuple(column.name for column in folding.inputs)
    check = LeakCheck(
        grid.categories, counts / lightest, means, squares / lightest, cells.unit, classes, hashed
    )
    target = replace(y, dtype=pl.Null()) if (y := statistic.columns[0]).is_raw else y
    node = Node(check, (*encoder.outputs, category, target, fold), encoder.outputs)
    use = next(use for use in fit.uses if use.key == encoder.use)
    are_telling = cells.scores().dependence > _limit(_VERY_DEPENDENT, fit.weights)
    return FoldAudit(node, fit.probe.upstream([target]), are_telling and _has_default(use))


def _has_default(use: Use) -> bool:
    """Return whether the step leaves its folds' columns open: its only key is its target."""
    return use.step.predicted is not None and use.step.keys == (use.step.predicted,)


def _limit(dependence: float, weights: Weights | None) -> float:
    """Return the limit on dependence. A heavy row counts as many that agree, so it is raised."""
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
