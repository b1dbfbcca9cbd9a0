"""A request for a summary of one column, and how a batch answers it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.keys import factorize
from streamscale.accumulators.sample import PlainSample, Sample, SlottedSample
from streamscale.accumulators.slots import Slots
from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.accumulators.windows import Brackets, Distances, Windows
from streamscale.backends.key_index import RowIndex
from streamscale.backends.polars import Plan
from streamscale.columns import is_sequence, unnamed
from streamscale.errors import DataError, SourceError
from streamscale.operations import Operation, Track
from streamscale.sequences import Elements
from streamscale.steps.base import Counting

Groupings = dict[tuple[str, ...], tuple[pl.DataFrame, Slots]]


@dataclass(frozen=True, eq=False)
class CloseLook:
    """Asks for `Windows` in place of the usual accumulators. `keys` fixes the order of slots."""

    brackets: Brackets
    keys: pl.DataFrame | None
    of_magnitudes: bool
    distances: bool


@dataclass(frozen=True, eq=False)
class Request:
    """Summarise `column`, as `operations` leave it: overall, for each group or for each element."""

    column: str
    dtype: pl.DataType
    operations: tuple[Operation, ...] = ()
    by: tuple[str, ...] = ()
    per_element: bool = False
    numbers: bool = False
    moments: bool = False
    digest_limit: int | None = None
    counting: Counting | None = None
    close_look: CloseLook | None = None

    @property
    def is_keyed(self) -> bool:
        return bool(self.by) or self.per_element

    @property
    def identity(self) -> tuple[int, tuple[str, ...], bool]:
        """Which of its column's streams of values it reads."""
        return len(self.operations), self.by, self.per_element

    @property
    def has_moments(self) -> bool:
        """Drift needs a mean and a deviation too, but those of a digest are near enough."""
        return self.numbers and (self.moments or self.digest_limit is None)

    @property
    def sorts(self) -> bool:
        return self.digest_limit is not None and self.close_look is None

    @property
    def track(self) -> Track:
        return Track(self.column, self.dtype, self.operations, ("",) * len(self.operations))

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys([self.column, *self.by, *self.track.group_keys]))


class Summariser:
    """Answers one request for batch after batch, keeping the tables that it needs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._plan = Plan([request.track])

    @cached_property
    def _known_keys(self) -> RowIndex:
        assert self.request.close_look is not None and self.request.close_look.keys is not None
        return RowIndex(self.request.close_look.keys)

    def __call__(self, frame: pl.DataFrame, groupings: Groupings) -> Summary:
        """`groupings` lets the requests for one batch share the work of finding its groups."""
        request = self.request
        if request.operations:
            column = self._plan.apply(frame[request.reads].lazy()).collect(engine="in-memory")[
                request.column
            ]
        else:
            column = frame.get_column(request.column)
        if is_sequence(column.dtype) != is_sequence(request.dtype) and column.dtype != pl.Null:
            raise DataError(
                f"Column {request.column!r} holds {column.dtype}, but held {request.dtype} before."
            )
        keys, slots = self._groups(frame, groupings) if request.by else (None, None)
        if is_sequence(request.dtype):
            elements = Elements(
                column.cast(request.dtype) if column.dtype == pl.Null else column, request.column
            )
            column = elements.values
            if request.per_element:
                look = request.close_look
                width = len(look.brackets.lows) if look else int(elements.lengths.max(initial=0))
                keys, slots = (
                    pl.DataFrame({"element": np.arange(width)}),
                    Slots(elements.positions(), width),
                )
            elif slots is not None:
                slots = Slots(slots.index[elements.rows()], slots.size)
        if request.close_look is not None:
            return _look_closely(column, slots, request.close_look)
        return self._summarise(column, slots, keys)

    def _groups(
        self, frame: pl.DataFrame, groupings: Groupings
    ) -> tuple[pl.DataFrame | None, Slots]:
        by, look = self.request.by, self.request.close_look
        if look is None:
            if by not in groupings:
                groupings[by] = factorize(frame[list(by)])
            return groupings[by]
        index = self._known_keys.find(frame[list(by)].get_columns())
        if (index < 0).any():
            raise changed_between_passes(self.request.column)
        return None, Slots(index, len(look.brackets.lows))

    def _summarise(
        self, column: pl.Series, slots: Slots | None, keys: pl.DataFrame | None
    ) -> Summary:
        request, vocabulary = self.request, None
        if (counting := request.counting) is not None:
            vocabulary = (Vocabulary.glance if counting.glance else Vocabulary.of)(
                column, counting.capacity
            )
        if not request.numbers:
            missing = np.int64(column.null_count() if vocabulary is None else vocabulary.missing)
            return Summary(
                Tally(len(column) - missing, missing, np.int64(0)), vocabulary=vocabulary
            )
        sample = _sample(column, slots, will_sort=request.sorts, will_sum=request.has_moments)
        moments = Moments.of_sample(sample) if request.has_moments else None
        digest = (
            None
            if request.digest_limit is None
            else TDigest.of_sample(sample, request.digest_limit)
        )
        return Summary(
            _tally(sample),
            moments,
            Extrema.of_sample(sample),
            digest,
            vocabulary,
            keys=keys,
        )


def _look_closely(column: pl.Series, slots: Slots | None, look: CloseLook) -> Summary:
    if look.of_magnitudes:
        column = unnamed(column).cast(pl.Float64).abs().replace(0.0, None)
    sample = _sample(column, slots)
    distances = Distances.of_sample(sample, look.brackets) if look.distances else None
    return Summary(
        _tally(sample), windows=Windows.of_sample(sample, look.brackets), distances=distances
    )


def _sample(column: pl.Series, slots: Slots | None, **hints: bool) -> Sample:
    if slots is None:
        return PlainSample(column, **hints)
    return SlottedSample(column, slots)


def _tally(sample: Sample) -> Tally:
    return Tally(sample.count, sample.missing, sample.infinite)


def changed_between_passes(column: str) -> SourceError:
    return SourceError(
        f"Column {column!r} changed between two passes. Fit on data that holds still."
    )
