"""The steps that only `Auto` chooses."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import ClassVar

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base.columns import is_sequence, is_text
from streamscale.base.shapes import shape_of
from streamscale.graph import (
    Affine,
    AsArray,
    ByPosition,
    Clamp,
    Column,
    Copy,
    Map,
    Node,
    PastMap,
    ReadNumber,
    SignedLog,
)
from streamscale.graph.dates import LOCAL_ZONES
from streamscale.graph.rules import Invalid
from streamscale.steps import number
from streamscale.steps.categories import Frequency
from streamscale.steps.dates import Dates
from streamscale.steps.derive import Derive
from streamscale.steps.protocol import (
    Block,
    EachColumn,
    Found,
    Outcome,
    Outputs,
    Step,
)
from streamscale.steps.reshape import Clip
from streamscale.steps.scale import Robust, Scale, Standard, is_constant
from streamscale.steps.target import Target
from streamscale.steps.timeline import Timeline

NORMAL_IQR = 1.349
LARGEST_SQUASHED = 5


class Variant(EachColumn):
    """A variant of a public step, which only `Auto` chooses. Users see it under that step's name.

    Its own `name` is the one in saved files, and must not change.
    """

    of: ClassVar[type[Step]]

    @property
    def public_name(self) -> str:
        return self.of.name

    def __repr__(self) -> str:
        arguments = super().__repr__().partition("(")[2]
        return f"Auto's variant of {self.of.__name__}({arguments}"


class Leave(EachColumn):
    """`Auto`'s choice for a column that is best left alone."""

    name = "leave"

    def outputs(self, x: Column) -> Outputs:
        return [x]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([])

    def __repr__(self) -> str:
        return self.name


class Drop(Leave):
    """`Auto`'s choice for a column that gives no feature."""

    name = "drop"

    def outputs(self, x: Column) -> Outputs:
        return []


class Duplicate(Variant):
    """Add `<column>_value`, since a partition key must stay as it is to name its folder."""

    name = "copy"
    of = Derive
    keeps_inputs = True
    ending = "_value"

    def note_on(self, column: str) -> str:
        return f"copied to {column}{self.ending}"

    def outputs(self, x: Column) -> Outputs:
        return [x, Column(x.name + self.ending, x.dtype)]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([Node(Copy(), x, x.name + self.ending)])


class Spare(Duplicate):
    """Add a copy of a column, for a step that would replace it."""

    name = "spare"

    def __init__(self, *columns: str, ending: str) -> None:
        super().__init__(*columns)
        self.ending = ending

    def build(self, x: Column, found: Found) -> Outcome:
        return replace(super().build(x, found), note="copied for another step")


class Amounts(Variant):
    """Read the numbers in text. Each unit after the first gets `<column>_<unit>`."""

    name = "amounts"
    of = number.Number

    def __init__(
        self, *columns: str, units: Sequence[str], decimal_comma: bool, invalid: Invalid
    ) -> None:
        super().__init__(*columns)
        self.units, self.decimal_comma, self.invalid = tuple(units), decimal_comma, invalid

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)

    def names(self, column: str) -> list[str]:
        return [column, *(f"{column}_{unit or 'bare'}" for unit in self.units[1:])]

    def note_on(self, column: str) -> str:
        return f"read as {' and '.join(map(number.numbers_in, self.units))}"

    def outputs(self, x: Column) -> Outputs:
        return self.names(x.name)

    def build(self, x: Column, found: Found) -> Outcome:
        # Beside several units, a bare number could be in any.
        is_mixed = len(self.units) > 1
        invalid: Invalid = "null" if is_mixed else self.invalid
        nodes = [
            Node(ReadNumber(unit, self.decimal_comma, (), invalid, is_mixed), x, name)
            for unit, name in zip(self.units, self.names(x.name), strict=True)
        ]
        return Outcome(nodes[::-1])  # The first unit's node replaces the text, so it runs last.


class LocalDates(Variant, Dates):
    """Read times with offsets, and refuse later data that has lost them."""

    name = "local_dates"
    of = Dates
    _zone_of_text = LOCAL_ZONES


class Slope(Variant):
    """Add `<column>_linear`, so that ramps need learn only how a curve leaves a straight line.

    It is half the z-score, which is the scale of an indicator, and flat outside the fitted range.
    """

    name = "slope"
    of = Scale
    keeps_inputs = True

    def note_on(self, column: str) -> str:
        return f"adds {column}_linear"

    def outputs(self, x: Column) -> Outputs:
        return [x, f"{x.name}_linear"]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.extrema(x), stats.moments(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        (ends, moments), name = found, f"{x.name}_linear"
        scaling = Affine(moments.mean, 2 * moments.std() or 1)
        return Outcome([Node(Clamp(ends.min, ends.max), x, name), Node(scaling, name)])


class FlatEnd(Variant):
    """Make a column constant over the last `share` of its range."""

    name = "flat_end"
    of = Clip

    def __init__(self, *columns: str, share: float) -> None:
        super().__init__(*columns)
        self.share = share

    def note_on(self, column: str) -> str:
        return f"flat over the last {self.share:.1%} of its range"

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.extrema(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        [ends] = found
        return Outcome([Clamp(None, float(ends.max - self.share * (ends.max - ends.min)))])


class Squash(Variant):
    """Compute a robust score whose tails are shortened by a logarithm, and then bounded."""

    name = "squash"
    of = Robust

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.quantiles(x, [0.25, 0.5, 0.75]), stats.moments(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        (low, median, high), deviation = found[0].values, found[1].std()
        # It is halved, since the logarithm would leave a normal curve with a deviation of 0.6.
        scale = ((high - low) / NORMAL_IQR or deviation or 1) / 2
        bounds = Clamp(-LARGEST_SQUASHED, LARGEST_SQUASHED)
        return Outcome([Affine(median, scale), SignedLog(), bounds], found[0].rank_error)


class FixedSize(Variant):
    """Turn lists of one length into arrays, so that the features have a known number."""

    name = "fixed_size"
    of = Derive

    def __init__(self, *columns: str, shape: Sequence[int]) -> None:
        super().__init__(*columns)
        self.shape = tuple(shape)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_sequence(dtype)

    def note_on(self, column: str) -> str:
        return f"arrays of {prod(self.shape):,} numbers"

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, pl.Array(pl.Float64, self.shape))]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([AsArray(self.shape)])


class ElementScores(Variant):
    """Compute a bounded z-score at each position of an array. A gap gets 0, which is the mean."""

    name = "element_scores"
    of = Standard

    def accepts(self, dtype: pl.DataType) -> bool:
        return isinstance(dtype, pl.Array)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        axes = tuple(range(1, len(shape_of(x.dtype)) + 1))
        return [stats.extrema(x, axis=axes), stats.moments(x, axis=axes)]

    def build(self, x: Column, found: Found) -> Outcome:
        (_, extrema), (_, moments), shape = found[0], found[1], shape_of(x.dtype)
        centers = np.where(moments.count > 0, moments.mean, 0)
        scales = np.where(is_constant(extrema), 1, moments.std())
        table = np.reshape([centers, scales], (2, 1, *shape))
        scaling = ByPosition("scale", table, tuple(range(1, len(shape) + 1)))
        bounds = Clamp(-LARGEST_SQUASHED, LARGEST_SQUASHED)
        return Outcome([scaling, ByPosition("fill", np.zeros((1, 1))), bounds])


class Popularity(Variant, Frequency):
    """Add `<column>_frequency`: the logarithm of the category's count, from 0 to 1."""

    name = "popularity"
    of = Frequency
    keeps_inputs = True

    def note_on(self, column: str) -> str:
        return f"adds {column}_frequency, on a log scale"

    def outputs(self, x: Column) -> Outputs:
        return [x, f"{x.name}_frequency"]

    def build(self, x: Column, found: Found) -> Outcome:
        [node] = (outcome := super().build(x, found)).operations
        assert isinstance(node, Node) and isinstance(node.operation, Map)
        shares = node.operation
        if self.clock:
            return replace(outcome, operations=[Node(shares, x, f"{x.name}_frequency")], note=None)
        sizes = np.log1p(shares.values * found[0].total)
        # An unseen value counts as seen once, since every training row counts itself.
        table = Map(shares.keys, sizes / sizes.max(), min(np.log1p(1) / sizes.max(), 1))
        return Outcome([Node(table, x, f"{x.name}_frequency")])

    def _past(self, timeline: Timeline) -> PastMap:
        sizes = np.log1p(timeline.counts()[0])
        return timeline.ratios(sizes, timeline.greatest(sizes), unseen=np.log1p(1))


class TargetBeside(Variant, Target):
    """Add `<column>_target`, or `<column>_target_<class>`, and keep the column."""

    name = "target_mean"
    of = Target
    keeps_inputs = True
    _ending = "_target"

    def outputs(self, x: Column) -> Outputs:
        return [x, Block(f"{x.name}{self._ending}")]
