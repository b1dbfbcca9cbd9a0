"""Steps that change the shape of a distribution and keep its order."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.operations import Affine, Bucket, Column, Interpolate, Probit, SignedLog
from streamscale.steps import options
from streamscale.steps.base import EachColumn, holds_numeric_elements
from streamscale.steps.outcome import Found, Outcome, Outputs
from streamscale.steps.selection import Columns

MOST_QUANTILES = 100_000


class Log(EachColumn):
    """`sign(x) * log1p(abs(x))`: shortens long tails, and keeps zero and the sign."""

    name = "log"
    prepares = True

    def __init__(self, *columns: Columns) -> None:
        super().__init__(*columns)

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([SignedLog()])


class Quantile(EachColumn):
    """Replace each value by its rank: uniform on 0 to 1, or standard normal."""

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
    """The `Int32` index of a value's bin. A value on an edge goes up."""

    name = "bins"
    regroups = True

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
        shown = ", ".join(f"{edge:.6g}" for edge in edges[1:-1][:9]) + ", ..." * (bins > 10)
        note = f"{bins} bins, split at {shown}" if bins > 1 else "1 bin"
        warnings = (fewer,) if bins < self.n_bins else ()
        return Outcome((Bucket(edges[1:-1]),), rank_error, note, warnings)


def _levels(count: int) -> tuple[float, ...]:
    # By way of percentages, as scikit-learn goes, so that knots agree to the last bit.
    return tuple((np.linspace(0, 1, count) * 100 / 100).tolist())
