"""Cutting a chain of steps into passes, and saying what each pass must gather."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from streamscale.core.columns import element_type, is_plain
from streamscale.fitting.chains import Chain, Link, result_type
from streamscale.fitting.request import Request
from streamscale.fitting.state import Settings
from streamscale.steps.base import UNREAD, Counting, Evidence, Needs

_PROFILED = Counting(20_000, glance=True)


@dataclass(frozen=True)
class Visit:
    """A link, with the type that reaches it and what it needs."""

    link: Link
    dtype: pl.DataType
    needs: Needs | None

    @property
    def is_barrier(self) -> bool:
        """Whether what it does to present values is unknown until it is fitted."""
        return self.needs is not None and not self.link.step.fills


def segments(chain: Chain) -> Iterator[list[Visit]]:
    """The chain, cut before each step that needs statistics from beyond a barrier."""
    segment: list[Visit] = []
    dtype = chain.dtype
    for link in chain.links:
        visit = Visit(link, dtype, link.step.needs(chain.column, dtype))
        if visit.needs is not None and any(earlier.is_barrier for earlier in segment):
            yield segment
            segment = []
        segment.append(visit)
        dtype = result_type(link.step, dtype)
    yield segment


def takes_several_passes(chain: Chain, settings: Settings) -> bool:
    first, *rest = segments(chain)
    has_quantiles = any(visit.needs and visit.needs.reads_digest for visit in first)
    return bool(rest) or (settings.exact and has_quantiles)


def requests_for(
    segment: list[Visit], base: Request, digest_limit: int, *, is_first: bool, profile: bool
) -> list[Request]:
    """One request for each distinct stream of values, asking for all that its steps need.

    `base` reads the column as earlier segments leave it. Fills are left out of the streams: they
    change no present value, and their one point is added to the summaries afterwards.
    """
    wanted: dict[object, Request] = {}

    def ask(stream: Request, needs: Needs, *, numbers: bool = True) -> None:
        request = wanted.get(stream.identity, stream)
        countings = [counting for counting in (request.counting, needs.counting) if counting]
        # With room for a value at each quantile, a digest is exact on fewer rows than quantiles.
        limit = max(digest_limit, request.digest_limit or 0, len(needs.quantiles))
        wanted[stream.identity] = replace(
            request,
            numbers=request.numbers or (numbers and needs.counting is None),
            moments=request.moments or needs.moments,
            digest_limit=limit if needs.reads_digest else request.digest_limit,
            counting=max(countings, key=lambda counting: counting.capacity, default=None),
        )

    is_left_unread = all(visit.link.step.chooses and visit.needs is None for visit in segment)
    if is_first and not is_left_unread:  # Drift and the report want the column as it came.
        is_encoded = any(visit.needs and visit.needs.counting for visit in segment)
        is_numeric = element_type(base.dtype).is_numeric()
        ask(base, Needs(), numbers=is_numeric and not is_encoded)
        if profile and is_numeric:
            ask(base, Needs(quantiles=(0.5,), moments=True))
        elif profile and is_plain(base.dtype) and not is_encoded:
            ask(base, Needs(counting=_PROFILED))

    for visit in segment:
        step, needs = visit.link.step, visit.needs
        if needs is not None:
            ask(base, needs)
            ask(replace(base, by=needs.by, per_element=needs.per_element), needs)
        elif not (step.fills or step.chooses):
            fixed = step.freeze(Evidence(base.column, visit.dtype, UNREAD)).operations
            base = replace(base, operations=base.operations + fixed)
    return list(wanted.values())
