"""Fitting one column's chain of steps on the summaries that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tdigest import DEFAULT_LIMIT
from streamscale.backends.polars import through
from streamscale.core.columns import element_type, float_type, is_plain
from streamscale.core.sequences import uneven_lengths
from streamscale.fitting import exact
from streamscale.fitting.chains import Chain, result_type
from streamscale.fitting.passes import Passes, together
from streamscale.fitting.request import Request
from streamscale.fitting.schedule import Visit, requests_for, segments
from streamscale.fitting.state import FittedColumn, Settings, Stage, Tap
from streamscale.operations import Fill, Operation
from streamscale.steps.base import NOT_NEEDED, UNREAD, Evidence, Needs, Statistics

_MANY_COLUMNS = 250
_EXACT_VALUES = 4_000_000  # Kept in a pass, over all columns.


@dataclass(frozen=True)
class Budget:
    """Each column's share of memory, in centroids."""

    digest: int
    exact: int

    @classmethod
    def among(cls, columns: int) -> Self:
        digest = DEFAULT_LIMIT if columns <= _MANY_COLUMNS else DEFAULT_LIMIT // 2
        return cls(digest, _EXACT_VALUES // max(columns, 4))


class ColumnFitter:
    """With `earlier`, this refits that column on the merged summaries that it is sent."""

    def __init__(
        self,
        chain: Chain,
        settings: Settings,
        budget: Budget,
        earlier: FittedColumn | None = None,
        *,
        may_grow: bool = True,
    ) -> None:
        self.chain, self.settings, self.budget = chain, settings, budget
        self.earlier, self.may_grow = earlier, may_grow
        self.stages: list[Stage] = []

    def fit(self) -> Passes[FittedColumn]:
        passes: list[list[Tap]] = []
        for segment in segments(self.chain):
            requests = self._requests(segment)
            summaries = yield requests
            passes.append(list(map(Tap, requests, summaries)))
            yield from self._fit_segment(segment, passes[-1])
        return self._finished(passes[0])

    def _operations(self, start: int = 0) -> tuple[Operation, ...]:
        return tuple(operation for stage in self.stages[start:] for operation in stage.operations)

    def _requests(self, segment: list[Visit]) -> list[Request]:
        if self.earlier is not None:
            return [tap.request for tap in self.earlier.taps]
        base = Request(self.chain.column, self.chain.dtype, self._operations())
        return requests_for(
            segment,
            base,
            self.budget.digest,
            is_first=not self.stages,
            profile=self.settings.profile,
        )

    def _fit_segment(self, segment: list[Visit], taps: list[Tap]) -> Passes[None]:
        start, depth = len(self.stages), len(self._operations())
        for visit in segment:
            here = [tap for tap in taps if len(tap.request.operations) == depth]
            filled = [Tap(tap.request, self._filled(tap.summary, start)) for tap in here]
            stage = yield from self._fit_step(visit, filled)
            self.stages.append(stage)
            depth += 0 if stage.step.fills else len(stage.operations)
            taps = [] if visit.is_barrier else taps

    def _fit_step(self, visit: Visit, taps: list[Tap]) -> Passes[Stage]:
        """`taps` summarise the values that reach the step. It may need none, and have none."""
        column, link = self.chain.column, visit.link
        overall = [tap for tap in taps if not tap.request.is_keyed]
        glimpse = Statistics(overall[0].summary) if overall else UNREAD
        step, reason = link.step.choose(Evidence(column, visit.dtype, glimpse))

        needs = step.needs(column, visit.dtype) or Needs()
        keys = (needs.by, needs.per_element)
        keyed = [t for t in taps if t.request.is_keyed and t.request.identity[1:] == keys]
        found = yield from together([self._statistics(tap, needs) for tap in overall + keyed])
        previous = self.earlier.stages[len(self.stages)].operations if self.earlier else ()
        whole, by_key = found[0] if found else UNREAD, found[1] if keyed else None
        outcome = step.freeze(Evidence(column, visit.dtype, whole, by_key, previous, self.may_grow))
        tally = found[-1].summary.tally if found else None
        return Stage(link.position, step, reason or link.reason, tally=tally, **vars(outcome))

    def _filled(self, summary: Summary, start: int) -> Summary:
        """Add the point that an earlier fill puts in place of the missing values."""
        operations = self._operations(start)
        for place, operation in enumerate(operations):
            if isinstance(operation, Fill):
                later = [op for op in operations[place + 1 :] if not isinstance(op, Fill)]
                return summary.filled(through(later, operation.value))
        return summary

    def _statistics(self, tap: Tap, needs: Needs) -> Passes[Statistics]:
        summary, request = tap.summary, replace(tap.request, operations=self._operations())
        if request.per_element and len(lengths := np.flatnonzero(np.diff(summary.tally.total))):
            raise uneven_lengths(request.column, lengths[0] + 1, len(summary.tally.total))
        if summary.digest is None:
            return Statistics(summary)
        question = partial(exact.Question, request, summary.keys, summary.digest)
        plain = self._answer(question(needs.quantiles, distance=needs.distance))
        sizes = self._answer(question(needs.magnitudes, of_magnitudes=True))
        (quantiles, distance), (magnitudes, _) = yield from together([plain, sizes])
        return Statistics(summary, quantiles, magnitudes, distance)

    def _answer(self, question: exact.Question) -> Passes[exact.Answer]:
        if not question.quantiles:
            return NOT_NEEDED, None
        digest = question.digest.magnitudes() if question.of_magnitudes else question.digest
        if self.settings.exact:
            return (yield from exact.settle(replace(question, digest=digest), self.budget.exact))
        estimate = digest.estimate(question.quantiles)
        distance = digest.mean_distance(estimate.values[..., 0]) if question.distance else None
        return estimate, distance

    def _finished(self, taps: Sequence[Tap]) -> FittedColumn:
        column, dtype, stages = self.chain.column, self.chain.dtype, self.stages
        if not self._operations():  # Left alone: nothing more is kept about it.
            return FittedColumn(
                column, dtype if is_plain(dtype) else pl.Null(), tuple(stages), (), None
            )
        if not self._gives_numbers():
            return FittedColumn(column, dtype, tuple(stages), tuple(taps), None)
        extrema = taps[0].summary.extrema
        if element_type(dtype).is_integer() and extrema and extrema.max_abs >= 2**53:
            doubt = (
                f"Column {column!r} holds whole numbers beyond 2**53, which float64 cannot "
                "tell apart. Subtract an offset first or, if they are ids, exclude the column."
            )
            stages[0] = replace(stages[0], warnings=(*stages[0].warnings, doubt))
        rounding = self.settings.dtype or float_type(dtype)
        return FittedColumn(column, dtype, tuple(stages), tuple(taps), rounding)

    def _gives_numbers(self) -> bool:
        """As opposed to codes or text, which are not rounded."""
        dtype, is_code = self.chain.dtype, False
        for step in (stage.step for stage in self.stages if stage.operations):
            dtype, is_code = result_type(step, dtype), step.encodes or (is_code and step.fills)
        return element_type(dtype).is_numeric() and not is_code
