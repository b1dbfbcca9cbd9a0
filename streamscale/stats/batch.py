"""The values of one batch, prepared once for all the statistics that read them.

`BatchValues` is what a statistic is given. Its `sample` holds the finite numbers, their extremes,
and counts of what was skipped. A sample is plain, grouped into slots, a matrix with a row for each
position, or weighted. It holds every finite value of the batch: nothing is drawn at random.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import DTypeLike

from streamscale.base.arrays import Array, blocks_of, offsets_of
from streamscale.base.arrow import contiguous
from streamscale.base.columns import Elements, frame_of, holds_numbers, is_sequence, unnamed
from streamscale.base.keys import PerSlot, Slots, factorize, unlocked_property
from streamscale.base.loops import (
    copy_runs,
    count_levels,
    deal,
    measure_slots,
    sum_and_extremes,
    sum_rows,
)
from streamscale.base.shapes import Tile, shape_of
from streamscale.errors import DataError
from streamscale.graph import Column
from streamscale.runtime.tuning import even_size
from streamscale.stats.centroids import Centroids
from streamscale.stats.positions import ELEMENT, Positions

# A block fits the processor's cache. Smaller ones lose more to the GIL than they gain.
_BLOCK = 1 << 18
_VALUES_A_LEVEL = 4  # With fewer, a histogram is too empty to pay.
_EXACT_DIGITS = 15  # Whole numbers of so many digits fit a float64.

_NUMPY_TYPES = {
    *(pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Float32(), pl.Float64()),
    *(pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64()),
}

_LEVELS: dict[pl.DataType, int]
_LEVELS = {pl.Int8(): 1 << 8, pl.UInt8(): 1 << 8, pl.Int16(): 1 << 16, pl.UInt16(): 1 << 16}

Groupings = dict[tuple[Column, ...], tuple[pl.DataFrame, Slots]]


class Shared(NamedTuple):
    """What the scopes of a batch have made of its arrays. Reuse saves 40% of the time on bytes."""

    elements: dict[Column, Elements]
    histograms: dict[Column, Array]


class Deviations(NamedTuple):
    """The extremes and spread of some values. `offset` is the mean's distance from `origin`."""

    low: np.float64
    high: np.float64
    origin: np.float64
    offset: np.float64
    variance: np.float64

    @classmethod
    @np.errstate(all="ignore")  # Whoever reads the spread checks the values' range first.
    def of(cls, blocks: Sequence[Array], origin: np.float64 | None = None) -> Self:
        """Measure the values from `origin`, which defaults to the median of a few of them."""
        count = sum(map(len, blocks))
        if origin is None:
            few = np.sort(np.concatenate([block[:: count // 64 + 1] for block in blocks]))
            origin = np.float64(few[len(few) // 2] if len(few) else 0)
        found = [sum_and_extremes(block, origin) for block in blocks if len(block)]
        lows, highs, firsts, seconds = np.array([(np.inf, -np.inf, 0, 0), *found]).T
        offset, square = (sums.cumsum()[-1] / max(count, 1) for sums in (firsts, seconds))
        return cls(lows.min(), highs.max(), origin, offset, square - offset * offset)


def sort_runs(values: Array, offsets: Array) -> None:
    """Sort each run of finite values, in place."""
    for runs in blocks_of(offsets):
        own = offsets[runs.start : runs.stop + 1]
        _sort_block(values, own[:-1], np.diff(own))


class PlainSample:
    """The finite values of a column, with no groups and no weights.

    Its `blocks` are arrays that fit the processor's cache. They are cut by position alone, and are
    views of the column where they can be.

    With `will_sum`, the loop that finds the extremes also sums the deviations, which saves 43% of
    the time that moments take.
    """

    def __init__(self, column: pl.Series, *, will_sum: bool = False) -> None:
        self.missing, self.infinite = np.int64(column.null_count()), np.int64(0)
        self.blocks, self._is_sorted = _blocks(as_numeric(column)), False

        # The extremes are needed anyway, and they show whether anything is not finite.
        self._measure(will_sum)
        if not (self.low > -np.inf and self.high < np.inf):  # NaN fails both; no values pass.
            self.missing += sum(np.count_nonzero(np.isnan(block)) for block in self.blocks)
            self.infinite += sum(np.count_nonzero(np.isinf(block)) for block in self.blocks)
            self.blocks = [block[np.isfinite(block)] for block in self.blocks]
            self._measure(will_sum)
        self.count = np.int64(sum(map(len, self.blocks)))

    @classmethod
    def of(cls, values: Any) -> Self:
        if isinstance(values, list | tuple) and any(isinstance(v, float) for v in values):
            return cls(pl.Series(np.array(values, np.float64)))
        return cls(values if isinstance(values, pl.Series) else pl.Series(values))

    def sorted(self) -> tuple[Array, Array]:
        """Return the sorted values and the offsets of their one slot. They replace `blocks`."""
        if not self._is_sorted:
            values = np.concatenate(self.blocks, dtype=self._sort_type(), casting="unsafe")
            if not _is_in_order(values):  # On ordered values, asking first saves 88%.
                values.sort()
            self.blocks, self._is_sorted = [values], True
        return self.blocks[0], np.array([0, self.count])

    def _sort_type(self) -> DTypeLike:
        """Return the narrowest type that holds the values and has a vectorised sort."""
        if self.blocks[0].dtype.kind == "f":
            return self.blocks[0].dtype
        return np.int32 if -(2**31) <= self.low <= self.high < 2**31 else np.float64

    def _measure(self, will_sum: bool) -> None:
        self.deviations = Deviations.of(self.blocks) if will_sum else None
        if self.deviations is not None:
            self.low, self.high = self.deviations.low, self.deviations.high
            return
        ends = [(block.min(), block.max()) for block in self.blocks if len(block)]
        lows, highs = np.array([(np.inf, -np.inf), *ends], np.float64).T
        self.low, self.high = lows.min(), highs.max()  # A NaN spreads to these.


class SlottedSample:
    """The finite values of a column in groups. Counts, sums and extremes are by slot."""

    def __init__(self, column: pl.Series, slots: Slots) -> None:
        values = contiguous(as_numeric(column), np.float64)  # Null becomes NaN.
        self.missing = self.infinite = np.zeros(slots.size, np.int64)
        if not (finite := np.isfinite(values)).all():
            self.missing = slots.count(np.isnan(values))
            self.infinite = slots.count(np.isinf(values))
            values, slots = values[finite], Slots(slots.index[finite], slots.size)
        self.values, self.slots, self._is_sorted = values, slots, False
        self.count, self.sums, self.low, self.high = measure_slots(values, slots.index, slots.size)

    @unlocked_property
    def gathered(self) -> tuple[Array, Array]:
        """The values in order of slot, and the offset at which each slot starts."""
        offsets = offsets_of(self.count)
        return deal(self.values, self.slots.index, offsets), offsets

    def sorted(self) -> tuple[Array, Array]:
        """Return the gathered values, with those of each slot in order."""
        if not self._is_sorted:
            sort_runs(*self.gathered)
            self._is_sorted = True
        return self.gathered


class MatrixSample:
    """The values of an array column, as a matrix with a row for each position.

    No value needs the number of its slot, which saves 90% of the time of a `SlottedSample`.
    `gaps` marks the values that are not finite, if there are any.
    """

    def __init__(self, arranged: Array) -> None:
        dtype = np.promote_types(arranged.dtype, np.float32)
        rows = np.ascontiguousarray(arranged.swapaxes(0, 1), dtype)
        self.matrix = matrix = rows.reshape(len(rows), -1)
        self.missing = self.infinite = np.zeros(len(matrix), np.int64)
        self.gaps: Array | None = None
        self.origins = matrix[:, 0]
        self.low, self.high, self.sums, _ = sum_rows(matrix, self.origins)
        if not np.isfinite(self.sums).all():
            self.gaps = gaps = ~np.isfinite(matrix)
            self.missing = np.count_nonzero(np.isnan(matrix), axis=1)
            self.infinite = np.count_nonzero(gaps, axis=1) - self.missing
            firsts = matrix[np.arange(len(matrix)), gaps.argmin(axis=1)]
            self.origins = np.where(is_held := np.isfinite(firsts), firsts, 0)
            low, high, self.sums, _ = sum_rows(self.filled(self.origins), self.origins)
            self.low, self.high = np.where(is_held, low, np.inf), np.where(is_held, high, -np.inf)
        self.count = matrix.shape[1] - self.missing - self.infinite

    def filled(self, fills: Array) -> Array:
        """Return the matrix with each row's gaps filled. Filled with its origin, a gap adds 0."""
        if self.gaps is None:
            return self.matrix
        return np.where(self.gaps, fills[:, None], self.matrix)

    def sorted(self) -> tuple[Array, Array]:
        """Return the values in order of position and then size, and the offset of each position."""
        return self._sorted, offsets_of(self.count)

    @unlocked_property
    def _sorted(self) -> Array:
        ordered = np.sort(self.matrix, axis=1).ravel()
        return ordered if self.gaps is None else ordered[np.isfinite(ordered)]


class WeightedSample:
    """The finite values of a column with their weights, none of which is zero.

    Its counts are sums of weights. Without `slots`, all the values are one group.
    """

    def __init__(self, column: pl.Series, slots: Slots | None, weights: Array) -> None:
        values = contiguous(as_numeric(column), np.float64)  # Null becomes NaN.
        self.slots, self.weights = slots, weights
        self.missing = self.infinite = np.zeros(() if slots is None else slots.size)[()]
        if not (finite := np.isfinite(values)).all():
            self.missing = self.total(weights * np.isnan(values))
            self.infinite = self.total(weights * np.isinf(values))
            values, self.weights = values[finite], weights[finite]
            self.slots = slots = slots and Slots(slots.index[finite], slots.size)
        self.values, self.count = values, self.total(self.weights)
        if slots is None:
            self.low, self.high = values.min(initial=np.inf), values.max(initial=-np.inf)
        else:
            self.low, self.high = measure_slots(values, slots.index, slots.size)[2:]

    @classmethod
    def of_levels(cls, counts: Array, dtype: DTypeLike, *, is_slotted: bool) -> Self:
        """Return integers of one or two bytes from their histogram, with counts as weights.

        On bytes by channel, this saves 70% of the time of moments, and 90% of that of quantiles.
        """
        slots, levels = np.nonzero(counts)
        values, weights = pl.Series(levels.astype(dtype)), counts[slots, levels]
        sample = cls(values, Slots(slots, len(counts)) if is_slotted else None, weights)
        sample.count = counts.sum(axis=1 if is_slotted else None)
        sample.missing = sample.infinite = sample.count * 0
        return sample

    def total(self, terms: Array) -> PerSlot:
        """Return each slot's sum of `terms`, which has a number for each value."""
        return terms.sum() if self.slots is None else self.slots.total(terms).astype(np.float64)

    def for_each_value(self, statistic: PerSlot) -> PerSlot:
        return statistic if self.slots is None else statistic.take(self.slots.index)

    def sorted(self) -> tuple[Array, Array]:
        """Return the values in order of slot and then size, and the offset of each slot."""
        points = self.points
        return points.means, points.offsets

    @unlocked_property
    def points(self) -> Centroids:
        """The values in order, each as a centroid with its weight."""
        order, sizes = np.argsort(self.values), np.array([len(self.values)])
        if self.slots is not None:
            narrow = self.slots.index.astype(np.min_scalar_type(self.slots.size))  # Sorts by radix.
            order, sizes = order.take(narrow.take(order).argsort(kind="stable")), self.slots.sizes
        values = self.values.take(order) + 0.0  # Adding zero turns -0.0 into 0.0.
        return Centroids.of_points(values, self.weights.take(order), offsets_of(sizes))


Sample: TypeAlias = PlainSample | SlottedSample | MatrixSample | WeightedSample


def sample_of(column: pl.Series, slots: Slots | None, weights: Array | None) -> Sample:
    if weights is not None:
        return WeightedSample(column, slots, weights)
    return PlainSample(column) if slots is None else SlottedSample(column, slots)


def as_numeric(column: pl.Series) -> pl.Series:
    if column.dtype in _NUMPY_TYPES:
        return column
    if not holds_numbers(column.dtype):
        raise DataError(f"Column {column.name!r} holds {column.dtype}, not numbers.")
    if isinstance(dtype := column.dtype, pl.Decimal) and dtype.precision <= _EXACT_DIGITS:
        # Both operands are exact, so this rounds as the cast does, in a third of the time.
        units = column.to_physical().cast(pl.Int64, wrap_numerical=True).to_numpy()
        return pl.Series(units / 10.0**dtype.scale, nan_to_null=column.has_nulls())
    return column.cast(pl.Float32 if column.dtype == pl.Float16 else pl.Float64)


@dataclass(eq=False)
class BatchValues:
    """The columns of one batch, as the statistics of one scope read them.

    A *scope* is the first four fields: the columns, the keys that group them, whether each
    element of a list counts apart, and the axes of an array whose positions do. With a `tile`, the
    arrays of the batch hold just that part of each cell. `element_weights` is an array column
    that stands in for `row_weights`, and may hold zeros.

    `groupings` lets all the scopes of a batch share the work of finding its groups. With
    `is_pooled`, results are merged with those of the next few batches and then `settled`.
    """

    columns: Sequence[Column]
    by: tuple[Column, ...]
    per_element: bool
    axis: tuple[int, ...]
    batch: Mapping[Column, pl.Series]
    groupings: Groupings
    will_sum: bool = False
    row_weights: Array | None = None
    is_pooled: bool = False
    tile: Tile | None = None
    element_weights: pl.Series | None = None
    shared: Shared = field(default_factory=lambda: Shared({}, {}))

    @unlocked_property
    def values(self) -> pl.Series:
        """The values of the first column, or the elements of its lists."""
        if self.elements is None:
            return self.series(self.columns[0])
        values = self.elements.values
        return values if self._counted is None else values.filter(pl.Series(self._counted))

    @unlocked_property
    def elements(self) -> Elements | None:
        """The first column taken apart. With `axis`, a null cell is missing at each position."""
        if not is_sequence((column := self.columns[0]).dtype):
            return None
        if (cells := self.batch[column]).has_nulls() or not shape_of(cells.dtype):
            return Elements(self.series(column), of_null_rows=bool(self.axis))
        if column not in self.shared.elements:
            self.shared.elements[column] = Elements(cells)
        return self.shared.elements[column]

    @unlocked_property
    def weights(self) -> Array | None:
        """A weight for each of `values`, if the fit is weighted. None of them is zero."""
        if (weights := self._all_element_weights) is not None:
            return weights if self._counted is None else weights[self._counted]
        if self.row_weights is None or self.elements is None:
            return self.row_weights
        return np.repeat(self.row_weights, self.elements.lengths)

    @unlocked_property
    def _all_element_weights(self) -> Array | None:
        if (weights := self.element_weights) is None:
            return None
        cells = self.series(self.columns[0])
        if (shape := shape_of(cells.dtype)) != shape_of(weights.dtype):
            raise DataError(
                f"The weights in {weights.name!r} have the shape {shape_of(weights.dtype)} in each "
                f"row, but column {cells.name!r} has {shape or 'no fixed shape'}. Leave that "
                "column out, or fit it apart."
            )
        if cells.has_nulls() and not self.axis:
            weights = weights.filter(unnamed(cells).is_not_null())
        return contiguous(as_numeric(Elements(weights).values), np.float64)

    @unlocked_property
    def _counted(self) -> Array | None:
        """Which elements have a weight above zero, unless all do."""
        weights = self._all_element_weights
        return None if weights is None or weights.all() else weights > 0

    @unlocked_property
    def positions(self) -> Positions:
        column = self.columns[0]
        whole, found = shape_of(column.dtype), self.series(column).dtype
        tile = self.tile or Tile((0,) * len(whole), whole)
        if shape_of(found) != tile.shape:
            raise DataError(
                f"Column {column.name!r} holds {found}, but held {column.dtype} before."
            )
        return Positions(whole, self.axis, tile)

    @unlocked_property
    def keys(self) -> pl.DataFrame | None:
        if self.per_element and self.elements is not None:
            return pl.DataFrame({ELEMENT: np.arange(self.elements.lengths.max(initial=0))})
        groups = self._groups[0] if self.by else None
        return self.positions.keys(groups) if self.axis else groups

    @unlocked_property
    def slots(self) -> Slots | None:
        if self.per_element and self.elements is not None:
            width = int(self.elements.lengths.max(initial=0))
            return Slots(self.elements.positions(self.columns[0].name), width)
        if not self.axis:
            return self.for_each_value(self._groups[1]) if self.by else None
        rows = len(self.batch[self.columns[0]])
        groups = self._groups[1] if self.by else Slots(np.zeros(rows, np.int64), 1)
        return self._only_counted(self.positions.slots(groups))

    @unlocked_property
    def sample(self) -> Sample:
        return self.sample_of(self.values)

    def sample_of(self, values: pl.Series) -> Sample:
        """Return the sample of `values`, or of other numbers in their places."""
        if self.weights is not None:
            return WeightedSample(values, self.slots, self.weights)
        if not (self.by or self.per_element) and (sample := self._array_sample(values)):
            return sample
        if self.slots is not None:
            return SlottedSample(values, self.slots)
        return PlainSample(values, will_sum=self.will_sum)

    def _array_sample(self, values: pl.Series) -> Sample | None:
        levels = 0 if values.has_nulls() else _LEVELS.get(values.dtype, 0)
        if not (len(values) and self.elements and self.elements.shape):
            return None
        slots = self.positions.size if self.axis else 1
        is_counted = 0 < _VALUES_A_LEVEL * levels * slots <= len(values)
        if not (is_counted or self.axis):
            return None
        numbers = as_numeric(values).rechunk().to_numpy()  # Null becomes NaN.
        arranged = self.positions.arranged(numbers) if self.axis else numbers.reshape(1, 1, -1)
        if not is_counted:
            return MatrixSample(arranged)
        known = self.shared.histograms if values is self.values else {}
        if (column := self.columns[0]) not in known or self.axis:
            counts = known[column] = count_levels(arranged)
        else:
            counts = known[column].sum(axis=0, keepdims=True)
        return WeightedSample.of_levels(counts, arranged.dtype, is_slotted=bool(self.axis))

    def series(self, column: Column) -> pl.Series:
        found = self.batch[column].alias(column.name)
        if is_sequence(found.dtype) == is_sequence(column.dtype):
            return found
        if found.dtype == pl.Null:
            return found.cast(column.dtype)
        raise DataError(
            f"Column {column.name!r} holds {found.dtype}, but held {column.dtype} before."
        )

    def by_element(self, read: Collection[Column]) -> Self:
        """Return these columns with a row for each element of the first key, which holds lists."""
        elements = Elements(self.series(key := self.by[0]))
        rows = elements.rows()
        batch = {x: elements.values if x == key else self.batch[x][rows] for x in read}
        weights = None if self.row_weights is None else self.row_weights[rows]
        return replace(self, batch=batch, groupings={}, row_weights=weights)

    def for_each_value(self, slots: Slots) -> Slots:
        """Return the slot of each of `values`, given the slot of each row."""
        if self.elements is None:
            return slots
        return self._only_counted(Slots(slots.index.repeat(self.elements.lengths), slots.size))

    def _only_counted(self, slots: Slots) -> Slots:
        return slots if self._counted is None else Slots(slots.index[self._counted], slots.size)

    @property
    def _groups(self) -> tuple[pl.DataFrame, Slots]:
        if self.by not in self.groupings:
            table = frame_of((key.name for key in self.by), (self.batch[key] for key in self.by))
            self.groupings[self.by] = factorize(table)
        return self.groupings[self.by]


def _sort_block(values: Array, starts: Array, sizes: Array) -> None:
    """Sort runs of similar length as the padded rows of one matrix.

    NumPy sorts that five times as fast as it finds the permutation of a two-key sort.
    """
    size_class = np.frexp(sizes)[1]
    for alike in np.unique(size_class[sizes > 1]):
        own, lengths = starts[size_class == alike], sizes[size_class == alike]
        matrix = np.full((len(lengths), lengths.max()), np.inf, values.dtype)
        rows = np.arange(0, matrix.size, matrix.shape[1])
        copy_runs(values, own, matrix.ravel(), rows, lengths)
        matrix.sort(axis=1)
        copy_runs(matrix.ravel(), rows, values, own, lengths)


def _blocks(column: pl.Series) -> list[Array]:
    """Return the values that are not null. Blocks of equal size seldom straddle two row groups."""
    size = even_size(len(column), _BLOCK)
    starts = range(0, max(len(column), 1), size)
    blocks = [column.slice(start, size) for start in starts]
    if column.has_nulls():
        present = unnamed(column).is_not_null()
        blocks = [b.filter(present.slice(s, size)) for s, b in zip(starts, blocks, strict=True)]
    return [block.to_numpy() for block in blocks]


def _is_in_order(values: Array) -> bool:
    """Return whether the values are sorted already, as times and ids often are."""
    few = values[:: len(values) // 64 + 1]
    return bool((few[1:] >= few[:-1]).all() and (values[1:] >= values[:-1]).all())
