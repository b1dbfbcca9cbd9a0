"""Steps that only `Auto` chooses. Saved files know them by these names."""

from collections.abc import Sequence

import numpy as np

from streamscale import stats
from streamscale.graph import Affine, Clamp, Column, Copy, Map, Node, SignedLog
from streamscale.steps.categories import Frequency
from streamscale.steps.protocol import Block, EachColumn, Found, Outcome, Outputs
from streamscale.steps.target import Target

NORMAL_IQR = 1.349
_LARGEST_SQUASHED = 5


class Drop(EachColumn):
    name = "drop"
    is_internal = True

    def outputs(self, x: Column) -> Outputs:
        return []

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([])


class Duplicate(EachColumn):
    """Adds `<column>_value`, since a partition key must stay as it is to name its folder."""

    name = "copy"
    adds = is_internal = True

    def outputs(self, x: Column) -> Outputs:
        return [x, Column(f"{x.name}_value", x.dtype)]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([Node(Copy(), x, f"{x.name}_value")])


class Slope(EachColumn):
    """Adds `<column>_linear`, so that ramps need learn only how a curve leaves a straight line.

    It is half the z-score, which is the scale of an indicator, and flat outside the fitted range.
    """

    name = "slope"
    adds = is_internal = True

    def outputs(self, x: Column) -> Outputs:
        return [x, f"{x.name}_linear"]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.extrema(x), stats.moments(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        (ends, moments), name = found, f"{x.name}_linear"
        scaling = Affine(moments.mean, 2 * moments.std() or 1)
        return Outcome([Node(Clamp(ends.min, ends.max), x, name), Node(scaling, name)])


class Squash(EachColumn):
    """A robust score whose tails are shortened by a logarithm, and then bounded."""

    name = "squash"
    is_internal = True

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.quantiles(x, [0.25, 0.5, 0.75]), stats.moments(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        (low, median, high), deviation = found[0].values, found[1].std()
        # Half of it, since the logarithm would leave a normal curve with a deviation of 0.6.
        scale = ((high - low) / NORMAL_IQR or deviation or 1) / 2
        bounds = Clamp(-_LARGEST_SQUASHED, _LARGEST_SQUASHED)
        return Outcome([Affine(median, scale), SignedLog(), bounds], found[0].rank_error)


class Popularity(Frequency):
    """Adds `<column>_frequency`: the logarithm of the category's count, from 0 to 1."""

    name = "popularity"
    adds = is_internal = True

    def outputs(self, x: Column) -> Outputs:
        return [x, f"{x.name}_frequency"]

    def build(self, x: Column, found: Found) -> Outcome:
        [shares] = super().build(x, found).operations
        assert isinstance(shares, Map)
        sizes = np.log1p(shares.values * found[0].total)
        # A new value is like one that the fit saw once, in the row that holds it.
        table = Map(shares.keys, sizes / sizes.max(), min(np.log1p(1) / sizes.max(), 1))
        return Outcome([Node(table, x, f"{x.name}_frequency")])


class TargetBeside(Target):
    """Adds `<column>_target`, or `<column>_target_<class>`."""

    name = "target_mean"
    adds = is_internal = True
    _ending = "_target"

    def outputs(self, x: Column) -> Outputs:
        return [x, Block(f"{x.name}{self._ending}")]
