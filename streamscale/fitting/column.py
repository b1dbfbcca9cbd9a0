"""Fitting one column's chain of steps, in as few passes as it allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.backends.polars import Plan
from streamscale.columns import element_type, float_type, is_plain, is_text
from streamscale.fitting import exact
from streamscale.fitting.passes import Passes, together
from streamscale.fitting.plan import Chain, Link, result_type
from streamscale.fitting.request import Request
from streamscale.fitting.state import FittedColumn, Settings, Stage, Tap
from streamscale.operations import Fill, Operation, Track
from streamscale.sequences import uneven_lengths
from streamscale.steps.base import NOT_NEEDED, Counting, Evidence, Needs, Statistics

_PROFILED = Counting(20_000, glance=True)
_OVERALL: tuple[tuple[str, ...], bool] = ((), False)
_UNREAD = Statistics(Summary(Tally(np.int64(0), np.int64(0), np.int64(0))))


@dataclass(frozen=True)
class Budget:
    """Each column's share of memory, in centroids."""

    digest: int
    exact: int


@dataclass(frozen=True)
class _Visit:
    """A link, with the type that reaches it and what it needs."""

    link: Link
    dtype: pl.DataType
    needs: Needs | None

    @property
    def is_barrier(self) -> bool:
        """Whether what it does to present values is unknown until it is fitted."""
        return self.needs is not None and not self.link.step.fills


def _segments(chain: Chain) -> Iterator[list[_Visit]]:
    """The chain, cut before each step that needs statistics from beyond a barrier."""
    segment: list[_Visit] = []
    dtype = chain.dtype
    for link in chain.links:
        visit = _Visit(link, dtype, link.step.needs(chain.column, dtype))
        if visit.needs is not None and any(earlier.is_barrier for earlier in segment):
            yield segment
            segment = []
        segment.append(visit)
        dtype = result_type(link.step, dtype)
    yield segment


def takes_several_passes(chain: Chain, settings: Settings) -> bool:
    first, *rest = _segments(chain)
    needs = [visit.needs for visit in first if visit.needs is not None]
    return bool(rest) or (
        settings.exact and any(need.quantiles or need.magnitudes for need in needs)
    )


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
        taps: list[Tap] = []
        for number, segment in enumerate(_segments(self.chain)):
            requests = (
                [tap.request for tap in self.earlier.taps]
                if self.earlier
                else self._requests(segment, is_first=number == 0)
            )
            found = [Tap(*pair) for pair in zip(requests, (yield requests), strict=True)]
            taps = taps if number else found
            yield from self._fit_segment(segment, found)
        return self._finished(taps)

    def _operations(self, start: int = 0) -> tuple[Operation, ...]:
        return tuple(operation for stage in self.stages[start:] for operation in stage.operations)

    def _requests(self, segment: list[_Visit], *, is_first: bool) -> list[Request]:
        """One request for each distinct stream of values, asking for all that its steps need.

        Fills are left out: they change no present value, and `_filled` adds them afterwards.
        """
        chain, operations = self.chain, self._operations()
        wanted: dict[object, Request] = {}

        def ask(
            needs: Needs,
            by: tuple[str, ...] = (),
            *,
            per_element: bool = False,
            numbers: bool = True,
        ) -> None:
            key = (len(operations), by, per_element)
            request = wanted.get(key) or Request(
                chain.column, chain.dtype, operations, by, per_element
            )
            countings = [counting for counting in (request.counting, needs.counting) if counting]
            wanted[key] = replace(
                request,
                numbers=request.numbers or (numbers and needs.counting is None),
                moments=request.moments or needs.moments,
                digest_limit=self.budget.digest
                if needs.quantiles or needs.magnitudes
                else request.digest_limit,
                counting=max(countings, key=lambda counting: counting.capacity, default=None),
            )

        if is_first and not all(
            visit.link.step.chooses and visit.needs is None for visit in segment
        ):
            is_encoded = any(visit.needs and visit.needs.counting for visit in segment)
            is_numeric = element_type(chain.dtype).is_numeric()
            ask(Needs(), numbers=is_numeric and not is_encoded)
            if self.settings.profile and is_numeric:
                ask(Needs(quantiles=(0.5,)))
            elif self.settings.profile and is_plain(chain.dtype) and not is_encoded:
                ask(Needs(counting=_PROFILED))
        for visit in segment:
            if visit.needs is not None:
                ask(visit.needs)
                if visit.needs.by or visit.needs.per_element:
                    ask(visit.needs, visit.needs.by, per_element=visit.needs.per_element)
            elif not (visit.link.step.fills or visit.link.step.chooses):
                operations += visit.link.step.fit(
                    Evidence(chain.column, visit.dtype, _UNREAD)
                ).operations
        return list(wanted.values())

    def _fit_segment(self, segment: list[_Visit], taps: list[Tap]) -> Passes[None]:
        start, depth = len(self.stages), len(self._operations())
        for visit in segment:
            column, link = self.chain.column, visit.link
            here = {
                (tap.request.by, tap.request.per_element): tap
                for tap in taps
                if len(tap.request.operations) == depth
            }
            here = {
                key: Tap(tap.request, self._filled(tap.summary, start)) for key, tap in here.items()
            }
            overall = Statistics(here[_OVERALL].summary) if here else _UNREAD
            step, reason = link.step.choose(Evidence(column, visit.dtype, overall))

            needs = step.needs(column, visit.dtype) or Needs()
            chosen = [
                here[key]
                for key in dict.fromkeys([_OVERALL, (needs.by, needs.per_element)])
                if key in here
            ]
            found = yield from together([self._statistics(tap, needs) for tap in chosen])
            overall, keyed = found[0] if found else _UNREAD, found[1] if len(found) > 1 else None
            previous = self.earlier.stages[len(self.stages)].operations if self.earlier else ()
            outcome = step.fit(
                Evidence(column, visit.dtype, overall, keyed, previous, self.may_grow)
            )
            tally = found[-1].summary.tally if found else None
            self.stages.append(
                Stage(
                    link.position,
                    step,
                    reason or link.reason,
                    outcome.operations,
                    tally,
                    outcome.rank_error,
                    outcome.note,
                    outcome.warnings,
                )
            )

            depth += 0 if step.fills else len(outcome.operations)
            taps = [] if visit.is_barrier else taps

    def _filled(self, summary: Summary, start: int) -> Summary:
        """Add the point that an earlier fill puts in place of the missing values."""
        operations = self._operations(start)
        for place, operation in enumerate(operations):
            if isinstance(operation, Fill):
                later = tuple(op for op in operations[place + 1 :] if not isinstance(op, Fill))
                point = operation.value.to_frame("fill")
                if later:
                    point = (
                        Plan([Track("fill", point.dtypes[0], later, ("",) * len(later))])
                        .apply(point.lazy())
                        .collect()
                    )
                return summary.filled(point.to_series())
        return summary

    def _statistics(self, tap: Tap, needs: Needs) -> Passes[Statistics]:
        request, summary = tap.request, tap.summary
        if request.per_element and len(lengths := np.flatnonzero(np.diff(summary.tally.total))):
            raise uneven_lengths(request.column, lengths[0] + 1, len(summary.tally.total))
        if summary.digest is None:
            return Statistics(summary)
        request = replace(request, operations=self._operations())
        plain = exact.Question(
            request, summary.keys, summary.digest, needs.quantiles, distance=needs.distance
        )
        sizes = replace(plain, quantiles=needs.magnitudes, of_magnitudes=True, distance=False)
        (quantiles, distance), (magnitudes, _) = yield from together(
            [self._answer(plain), self._answer(sizes)]
        )
        return Statistics(summary, quantiles, magnitudes, distance)

    def _answer(self, question: exact.Question) -> Passes[exact.Answer]:
        if not question.quantiles:
            return NOT_NEEDED, None
        if question.of_magnitudes:
            question = replace(question, digest=question.digest.magnitudes())
        if self.settings.exact:
            return (yield from exact.settle(question, self.budget.exact))
        estimate = question.digest.estimate(question.quantiles)
        return estimate, question.digest.mean_distance(
            estimate.values[..., 0]
        ) if question.distance else None

    def _finished(self, taps: Sequence[Tap]) -> FittedColumn:
        chain, stages = self.chain, self.stages
        dtype, is_code = chain.dtype, False
        for stage in stages:
            if stage.operations:
                dtype = result_type(stage.step, dtype)
                is_code = stage.step.encodes or (is_code and stage.step.fills)
        if not self._operations():
            is_storable = (
                chain.dtype.is_numeric()
                or chain.dtype.is_temporal()
                or is_text(chain.dtype)
                or chain.dtype == pl.Boolean
            )
            return FittedColumn(
                chain.column, chain.dtype if is_storable else pl.Null(), tuple(stages), (), None
            )
        is_rounded = element_type(dtype).is_numeric() and not is_code
        extrema = taps[0].summary.extrema
        if (
            is_rounded
            and element_type(chain.dtype).is_integer()
            and extrema
            and extrema.max_abs >= 2**53
        ):
            doubt = (
                f"Column {chain.column!r} holds whole numbers beyond 2**53, which float64 cannot "
                "tell apart. Subtract an offset first or, if they are ids, exclude the column."
            )
            stages[0] = replace(stages[0], warnings=(*stages[0].warnings, doubt))
        rounding = (self.settings.dtype or float_type(chain.dtype)) if is_rounded else None
        return FittedColumn(chain.column, chain.dtype, tuple(stages), tuple(taps), rounding)
