"""How a batch answers a request."""

from functools import cached_property

import numpy as np
import polars as pl

from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.keys import factorize
from streamscale.accumulators.sample import PlainSample, Sample, SlottedSample
from streamscale.accumulators.slots import Slots
from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.accumulators.windows import Distances, Windows
from streamscale.backends.key_index import RowIndex
from streamscale.backends.polars import Plan
from streamscale.core.columns import is_sequence, unnamed
from streamscale.core.errors import DataError
from streamscale.core.sequences import Elements
from streamscale.fitting.request import CloseLook, Request, changed_between_passes

Groupings = dict[tuple[str, ...], tuple[pl.DataFrame, Slots]]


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
        request, column = self.request, self._column(frame)
        keys, slots = self._groups(frame, groupings) if request.by else (None, None)
        if is_sequence(request.dtype):
            elements = Elements(column, request.column)
            column = elements.values
            if request.per_element:
                keys, slots = self._positions(elements)
            elif slots is not None:
                slots = Slots(slots.index[elements.rows()], slots.size)
        if request.close_look is not None:
            return _look_closely(column, slots, request.close_look)
        return self._summarise(column, slots, keys)

    def _column(self, frame: pl.DataFrame) -> pl.Series:
        request = self.request
        if request.operations:
            frame = self._plan.apply(frame[request.reads].lazy()).collect(engine="in-memory")
        column = frame.get_column(request.column)
        if is_sequence(column.dtype) == is_sequence(request.dtype):
            return column
        if column.dtype == pl.Null:
            return column.cast(request.dtype)
        raise DataError(
            f"Column {request.column!r} holds {column.dtype}, but held {request.dtype} before."
        )

    def _positions(self, elements: Elements) -> tuple[pl.DataFrame, Slots]:
        look = self.request.close_look
        width = len(look.brackets.lows) if look else int(elements.lengths.max(initial=0))
        return pl.DataFrame({"element": np.arange(width)}), Slots(elements.positions(), width)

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
        request, vocabulary, digest = self.request, None, None
        if (counting := request.counting) is not None:
            count = Vocabulary.glance if counting.glance else Vocabulary.of
            vocabulary = count(column, counting.capacity)
        if not request.numbers:
            missing = np.int64(column.null_count() if vocabulary is None else vocabulary.missing)
            tally = Tally(len(column) - missing, missing, np.int64(0))
            return Summary(tally, vocabulary=vocabulary)
        sample = _sample(column, slots, will_sort=request.has_digest, will_sum=request.has_moments)
        moments = Moments.of_sample(sample) if request.has_moments else None
        if request.digest_limit is not None:
            digest = TDigest.of_sample(sample, request.digest_limit)
        extrema = Extrema.of_sample(sample)
        return Summary(_tally(sample), moments, extrema, digest, vocabulary, keys=keys)


def _look_closely(column: pl.Series, slots: Slots | None, look: CloseLook) -> Summary:
    if look.of_magnitudes:
        column = unnamed(column).cast(pl.Float64).abs().replace(0.0, None)
    sample = _sample(column, slots)
    windows = Windows.of_sample(sample, look.brackets)
    distances = Distances.of_sample(sample, look.brackets) if look.distances else None
    return Summary(_tally(sample), windows=windows, distances=distances)


def _sample(column: pl.Series, slots: Slots | None, **hints: bool) -> Sample:
    if slots is None:
        return PlainSample(column, **hints)
    return SlottedSample(column, slots)


def _tally(sample: Sample) -> Tally:
    return Tally(sample.count, sample.missing, sample.infinite)
