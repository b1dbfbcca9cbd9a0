"""Ramps between quantiles, with which a linear model can fit a curve."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from streamscale import stats
from streamscale.operations import Affine, Clamp, Column, Node
from streamscale.steps import options
from streamscale.steps.base import EachColumn
from streamscale.steps.outcome import Block, Found, Outcome, Outputs, no_values
from streamscale.steps.selection import Columns

MOST_KNOTS = 1_000
_USUAL_KNOTS = range(2, 13)


class Piecewise(EachColumn):
    """Replace a column with `<column>_0`, `<column>_1`, ..., each from 0 to 1 between two knots.

    The knots are evenly spaced quantiles, less any that repeat. By default there are about a third
    of the cube root of the number of values, from 2 to 12.
    """

    name = "piecewise"

    def __init__(
        self,
        *columns: Columns,
        n_knots: int | None = None,
        quantile_range: tuple[float, float] = (0.1, 99.9),
    ) -> None:
        super().__init__(*columns)
        self.n_knots = None if n_knots is None else options.whole("n_knots", n_knots, 2, MOST_KNOTS)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)

    @property
    def _sizes(self) -> Sequence[int]:
        """The numbers of knots to ask for, since the rows have yet to be counted."""
        return _USUAL_KNOTS if self.n_knots is None else [self.n_knots]

    def outputs(self, x: Column) -> Outputs:
        return [Block(f"{x.name}_")]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        levels = np.concatenate([np.linspace(*self.quantile_range, size) for size in self._sizes])
        return [stats.counts(x), stats.extrema(x), stats.quantiles(x, levels / 100)]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, _, quantiles = found
        if not tally.count:
            return Outcome(_ramps(x, [0, 0]), warnings=[no_values(x.name, "it gives one column")])
        knots = self._knots(found, round(np.cbrt(tally.count) / 3))
        if not found.may_grow:
            spans = [span for span in found.previous if isinstance(span, Clamp)]
            earlier = [spans[0].lower or 0.0, *(span.upper or 0.0 for span in spans)]
            choices = (knots, self._knots(found, len(earlier)), earlier)
            knots = next(choice for choice in choices if len(choice) == len(earlier))
        shown = ", ".join(f"{knot:.6g}" for knot in knots[:12]) + ", ..." * (len(knots) > 12)
        doubts = options.doubts_of_percentages(self.quantile_range)
        return Outcome(_ramps(x, knots), quantiles.rank_error, f"knots at {shown}", doubts)

    def _knots(self, found: Found, wanted: int) -> list[float]:
        _, extrema, quantiles = found
        size = min(max(wanted, self._sizes[0]), self._sizes[-1])
        start = sum(smaller for smaller in self._sizes if smaller < size)
        knots: list[float] = np.unique(quantiles.values[start : start + size] + 0.0).tolist()
        return knots if len(knots) > 1 else [float(extrema.min), float(extrema.max)]


def _ramps(x: Column, knots: Sequence[float]) -> list[Node]:
    nodes = []
    for number, (low, high) in enumerate(pairwise(knots)):
        name = f"{x.name}_{number}"
        nodes += [Node(Clamp(low, high), x, name), Node(Affine(low, high - low or 1), name, name)]
    return nodes
