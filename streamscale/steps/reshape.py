"""Steps that change the shape of a distribution and keep its order."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.options import Axis, Columns, GroupBy
from streamscale.errors import UsageError
from streamscale.graph import (
    Affine,
    Bucket,
    Clamp,
    Column,
    Groups,
    Interpolate,
    Node,
    Probit,
    SignedLog,
)
from streamscale.steps.axes import AlongAxes, Learnt, empty_positions
from streamscale.steps.protocol import (
    Block,
    EachColumn,
    Found,
    Outcome,
    Outputs,
    holds_numeric_elements,
    no_values,
)

MOST_QUANTILES = 100_000
MOST_KNOTS = 1_000
_USUAL_KNOTS = range(2, 13)


class Clip(AlongAxes):
    """Hold values within fixed bounds, if either is given, or else within two quantiles.

    Args:
        columns: Names or selectors. The default is every numeric column.
        quantile_range: The two percentiles that are the bounds.
        lower: A fixed lower bound.
        upper: A fixed upper bound.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": range(101)})
    >>> ss.fit(data, ss.Clip("x", quantile_range=(10, 90))).transform_row({"x": 500})
    {'x': 90.0}
    """

    name = "clip"
    merges_values = True
    leaves_unscaled = True

    def __init__(
        self,
        *columns: Columns,
        quantile_range: tuple[float, float] = (1, 99),
        lower: float | None = None,
        upper: float | None = None,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.lower = None if lower is None else options.number("lower", lower)
        self.upper = None if upper is None else options.number("upper", upper)
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            raise UsageError(f"lower={lower} is above upper={upper}.")

    @property
    def _is_fixed(self) -> bool:
        return self.lower is not None or self.upper is not None

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        levels = [end / 100 for end in self.quantile_range]
        scopes = [] if self._is_fixed else self.scopes(x)
        return [q for s in scopes for q in (stats.counts(x, **s), stats.quantiles(x, levels, **s))]

    def build(self, x: Column, found: Found) -> Outcome:
        lower, upper, rank_error, groups = self.lower, self.upper, None, None
        doubts = () if self._is_fixed else options.doubts_of_percentages(self.quantile_range)
        if self.axes and not self._is_fixed:
            pairs = zip(found[::2], found[1::2], strict=True)
            learnt = [Learnt(tally, r.values.T, r.rank_error) for tally, (_, r) in pairs]
            table, rank_error = self.by_position(x, "clamp", learnt, (-np.inf, np.inf))
            doubts += (*empty_positions(x, found[0], "nothing is clipped"),)
            return Outcome([table], rank_error, warnings=doubts)
        if not self._is_fixed:
            tally, ends, *by_group = found
            if not tally.count:
                return Outcome.on_no_values(Clamp(None, None), x.name, "nothing is clipped")
            (lower, upper), rank_error = ends.values.tolist(), ends.rank_error
            if by_group:
                (keys, tallies), (_, own) = by_group
                is_small = tallies.count < self.min_group_size
                tables = (
                    pl.DataFrame(np.atleast_2d(r.values), ["lower", "upper"], orient="row")
                    for r in (own, ends)
                )
                groups = Groups.of(keys, is_small, *tables)
                rank_error = np.where(is_small, rank_error, own.rank_error)
        bounds = [
            f"{word} {bound:.6g}"
            for word, bound in (("from", lower), ("up to", upper))
            if bound is not None
        ]
        return Outcome((Clamp(lower, upper, groups=groups),), rank_error, " ".join(bounds), doubts)


class Log(EachColumn):
    """Compute `sign(x) * log1p(abs(x))`, which shortens long tails and keeps zero and the sign.

    Args:
        columns: Names or selectors. The default is every numeric column.

    >>> import polars as pl, streamscale as ss
    >>> scaler = ss.fit(pl.DataFrame({"x": [0, 999]}), ss.Log("x"))
    >>> round(scaler.transform_row({"x": -99})["x"], 3)
    -4.605
    """

    name = "log"
    leaves_unscaled = True

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([SignedLog()])


class Quantile(EachColumn):
    """Replace each value by its rank in the training data.

    Args:
        columns: Names or selectors. The default is every numeric column.
        output: "uniform" gives ranks from 0 to 1, and "normal" gives standard normal scores.
        n_quantiles: How many quantiles to interpolate between.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, 2, 10, 100, 1000]})
    >>> ss.fit(data, ss.Quantile("x")).transform_row({"x": 100})
    {'x': 0.75}
    """

    name = "quantile"

    def __init__(
        self,
        *columns: Columns,
        output: Literal["uniform", "normal"] = "uniform",
        n_quantiles: int = 1000,
    ) -> None:
        super().__init__(*columns)
        self.output = options.one_of("output", output, "uniform", "normal")
        self.n_quantiles = options.whole("n_quantiles", n_quantiles, 2, MOST_QUANTILES)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [stats.counts(x), stats.digest(x), stats.quantiles(x, _levels(self.n_quantiles))]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, digest, quantiles = found
        if not tally.count:
            return Outcome.on_no_values(Affine(0, 1), x.name, "it is left as it is")
        knots, rows = quantiles.values, round(tally.total)
        if rows < self.n_quantiles:  # As in scikit-learn, there are no more knots than rows.
            knots = digest.quantile(_levels(rows))
        # Interpolating between equal neighbours can slip by a last bit.
        ranks = Interpolate(np.maximum.accumulate(knots))
        operations = (ranks, Probit()) if self.output == "normal" else (ranks,)
        return Outcome(operations, quantiles.rank_error, f"{len(knots):,} quantiles, {self.output}")


class Bins(EachColumn):
    """Replace each value by the `Int32` index of its bin. A value on an edge goes up.

    Args:
        columns: Names or selectors. The default is every numeric column.
        n_bins: The number of bins.
        strategy: "quantile" gives bins of equal counts, and "uniform" bins of equal widths.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": range(100)})
    >>> ss.fit(data, ss.Bins("x", n_bins=4)).transform_row({"x": 60})
    {'x': 2}
    """

    name = "bins"
    merges_values = True

    def __init__(
        self,
        *columns: Columns,
        n_bins: int = 5,
        strategy: Literal["quantile", "uniform"] = "quantile",
    ) -> None:
        super().__init__(*columns)
        self.n_bins = options.whole("n_bins", n_bins, 2, MOST_QUANTILES)
        self.strategy = options.one_of("strategy", strategy, "quantile", "uniform")

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, pl.Int32(), "code")]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        if self.strategy == "uniform":
            return [stats.counts(x), stats.extrema(x)]
        return [stats.counts(x), stats.quantiles(x, np.linspace(0, 100, self.n_bins + 1) / 100)]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, spread = found
        if not tally.count:
            return Outcome.on_no_values(Bucket(np.empty(0)), x.name, "it has one bin")
        if self.strategy == "uniform":
            edges = np.linspace(spread.min / 2, spread.max / 2, self.n_bins + 1) * 2
            rank_error = None
        else:
            edges, rank_error = spread.values, spread.rank_error
        edges = np.unique(edges + 0.0)
        bins = max(len(edges) - 1, 1)
        fewer = (
            f"Column {x.name!r} has so many equal values that only {bins} of its "
            f"{self.n_bins} bins remain. Lower n_bins, or use OneHot or Ordinal."
        )
        note = (
            f"{bins} bins, split at {_first_few(edges[1:-1].tolist(), 9)}" if bins > 1 else "1 bin"
        )
        warnings = (fewer,) if bins < self.n_bins else ()
        return Outcome((Bucket(edges[1:-1]),), rank_error, note, warnings)


class Piecewise(EachColumn):
    """Replace a column with `<column>_0`, `<column>_1`, ..., each from 0 to 1 between two knots.

    The knots are evenly spaced quantiles, less any that repeat.

    Args:
        columns: Names or selectors. The default is every numeric column.
        n_knots: The number of knots. The default is about a third of the cube root of the number of
            values, from 2 to 12.
        quantile_range: The percentiles of the first knot and the last.

    >>> import polars as pl, streamscale as ss
    >>> step = ss.Piecewise("x", n_knots=3, quantile_range=(0, 100))
    >>> ss.fit(pl.DataFrame({"x": range(101)}), step).transform_row({"x": 75})
    {'x_0': 1.0, 'x_1': 0.5}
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
        """The numbers of knots to get quantiles for, before the rows have been counted."""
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
            ramps = [built for built in found.previous if isinstance(built, Clamp)]
            earlier = [ramps[0].lower or 0.0, *(ramp.upper or 0.0 for ramp in ramps)]
            choices = (knots, self._knots(found, len(earlier)), earlier)
            knots = next(choice for choice in choices if len(choice) == len(earlier))
        note = f"knots at {_first_few(knots, 12)}"
        doubts = options.doubts_of_percentages(self.quantile_range)
        return Outcome(_ramps(x, knots), quantiles.rank_error, note, doubts)

    def _knots(self, found: Found, wanted: int) -> list[float]:
        """Return about `wanted` knots, or the minimum and maximum if all coincide."""
        _, extrema, quantiles = found
        size = min(max(wanted, self._sizes[0]), self._sizes[-1])
        start = sum(smaller for smaller in self._sizes if smaller < size)
        knots: list[float] = np.unique(quantiles.values[start : start + size] + 0.0).tolist()
        return knots if len(knots) > 1 else [float(extrema.min), float(extrema.max)]


def _ramps(x: Column, knots: Sequence[float]) -> list[Node]:
    """Return the nodes that make a column for each pair of neighbouring knots."""
    nodes = []
    for number, (low, high) in enumerate(pairwise(knots)):
        name = f"{x.name}_{number}"
        nodes += [Node(Clamp(low, high), x, name), Node(Affine(low, high - low or 1), name, name)]
    return nodes


def _levels(count: int) -> tuple[float, ...]:
    """Return evenly spaced levels from 0 to 1."""
    # They go by way of percentages, as in scikit-learn, so that knots agree to the last bit.
    return tuple((np.linspace(0, 1, count) * 100 / 100).tolist())


def _first_few(numbers: Sequence[float], most: int) -> str:
    shown = ", ".join(f"{number:.6g}" for number in numbers[:most])
    return f"{shown}, ..." if len(numbers) > most else shown
