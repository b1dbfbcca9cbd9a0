"""Steps that take a row's values together as one vector: `Normalize` and `PCA`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from streamscale import stats
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.columns import holds_numbers, is_sequence
from streamscale.base.options import Columns
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, UsageError, counted, listing
from streamscale.graph import Affine, Column, Node, Project, RowNorm
from streamscale.stats.comoments import MOST_COLUMNS, Comoments
from streamscale.steps.protocol import (
    AllColumns,
    Block,
    Found,
    Outcome,
    Outputs,
    holds_numeric_elements,
)

_EPSILON = np.finfo(np.float64).eps


class Normalize(AllColumns):
    """Give each row norm 1, over the columns together. A list column is a vector of its own.

    Missing and infinite values are left out of the norm, and pass through. Zeros stay zeros.

    Args:
        columns: Names or selectors. The default is every numeric column.
        norm: "l1", "l2" or "max".

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"a": [1], "b": [2]})
    >>> ss.fit(data, ss.Normalize("a", "b")).transform_row({"a": 3, "b": 4})
    {'a': 0.6, 'b': 0.8}
    """

    name = "normalize"

    def __init__(self, *columns: Columns, norm: Literal["l1", "l2", "max"] = "l2") -> None:
        super().__init__(*columns)
        self.norm = options.one_of("norm", norm, "l1", "l2", "max")

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        lists = [(column,) for column in columns if is_sequence(column.dtype)]
        return [*super().select([x for x in columns if not is_sequence(x.dtype)]), *lists]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        is_lone = len(xs) == 1 and not is_sequence(xs[0].dtype)
        doubt = (
            f"Normalize works across a row, so on {xs[0].name!r} alone it keeps just the sign. To "
            "scale a column, use MinMax, MaxAbs or Standard."
        )
        warnings = [doubt] if is_lone else []
        return Outcome([RowNorm(self.norm)], note=f"{self.norm} norm", warnings=warnings)


class PCA(AllColumns):
    """Replace the columns with their principal components `pc0`, `pc1`, and so on.

    The columns are centred but not scaled, as in scikit-learn. In their place it takes the elements
    of one column of arrays, or of lists of one length.

    Args:
        columns: Names or selectors. The default is every numeric column.
        n_components: How many to keep or, below 1, the share of the variance to exceed. The default
            is all.
        whiten: Whether to give each component variance 1.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"a": [-3, 0, 3], "b": [-4, 0, 4]})
    >>> ss.fit(data, ss.PCA(n_components=1)).transform(data)["pc0"].round(6).to_list()
    [-5.0, 0.0, 5.0]
    """

    name = "pca"

    def __init__(
        self, *columns: Columns, n_components: float | None = None, whiten: bool = False
    ) -> None:
        super().__init__(*columns)
        self.n_components = options.share_or_whole("n_components", n_components, MOST_COLUMNS)
        self.whiten = options.flag("whiten", whiten)

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def matches(self, dtype: pl.DataType) -> bool:
        return holds_numbers(dtype)

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        if len(xs) > 1 and (cells := [x.name for x in xs if is_sequence(x.dtype)]):
            raise UsageError(
                f"PCA takes either columns of numbers, or one column of vectors such as "
                f"{cells[0]!r}. Name the columns that it should take."
            )
        if not isinstance(xs[0].dtype, pl.List):  # The data will show the length of lists.
            self._check_width(xs, len(xs) * math.prod(shape_of(xs[0].dtype)))
        return _names(self.n_components) if isinstance(self.n_components, int) else [Block("pc")]

    def _check_width(self, xs: tuple[Column, ...], width: int) -> None:
        kind = "element" if is_sequence(xs[0].dtype) else "column"
        if width > MOST_COLUMNS:
            raise UsageError(f"PCA takes up to {MOST_COLUMNS:,} {kind}s, not {width:,}.")
        if (self.n_components or 0) > width:
            raise UsageError(
                f"n_components={self.n_components} is more than the {counted(width, kind)} "
                f"that PCA takes: {listing(x.name for x in xs)}."
            )

    def statistics(self, xs: tuple[Column, ...]) -> Sequence[stats.Question]:
        return [stats.comoments(xs), *map(stats.counts, xs)]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        spread, *tallies = found
        if gappy := [x.name for x, tally in zip(xs, tallies, strict=True) if tally.missing]:
            raise DataError(
                f"PCA needs every value, but {listing(gappy)} has missing ones. Put Impute before "
                "it, or leave those rows out with where=."
            )
        if spread.count < (least := max(int(self.n_components or 0), 2)):
            raise DataError(
                f"{self!r} needs at least {least} rows of finite values, but has {spread.count}."
            )
        if not np.isfinite(spread.products).all():
            raise DataError(
                f"The values of {listing(x.name for x in xs)} are too far apart for float64, so "
                "PCA has no finite parameters. Scale them first."
            )
        self._check_width(xs, len(spread.origin))
        found_axes = _Axes.of(spread)
        kept = self._kept(found_axes.shares[: math.ceil(spread.count)], found)
        names, deviations = _names(kept), found_axes.deviations[:kept]
        nodes = [Node(Project(spread.mean, found_axes.directions[:kept]), xs, names)]
        scales, doubts = np.ones(kept), []
        if self.whiten:
            scales = np.where(deviations > 0, deviations, 1.0)
            nodes += [
                Node(Affine(0, scale), name) for name, scale in zip(names, scales, strict=True)
            ]
            if flat := names[np.count_nonzero(deviations) :]:
                doubts = [
                    f"The components {listing(flat)} have no variance, so they keep scale 1. Some "
                    "columns are constant or sums of others: lower n_components."
                ]
        details = {
            "column": names,
            "scale": scales,
            "count": spread.count,
            "note": [f"{share:.1%} of the variance" for share in found_axes.shares[:kept]],
            "explained_variance": deviations**2,
            "explained_variance_ratio": found_axes.shares[:kept],
        }
        note = f"{counted(kept, 'component')}, {found_axes.shares[:kept].sum():.1%} of the variance"
        return Outcome(nodes, note=note, warnings=doubts, details=pl.DataFrame(details))

    def _kept(self, shares: Array, found: Found) -> int:
        """Return how many components to keep."""
        if not found.may_grow and isinstance(earlier := found.previous[0], Project):
            return len(earlier.axes)
        if isinstance(self.n_components, float):
            enough = int(shares.cumsum().searchsorted(self.n_components, "right")) + 1
            return min(enough, len(shares))
        return self.n_components or len(shares)


def _names(count: int) -> list[str]:
    return [f"pc{number}" for number in range(count)]


@dataclass(frozen=True, eq=False)
class _Axes:
    """The principal axes: a row of `directions` for each component, with the widest first."""

    directions: Array
    deviations: Array

    @classmethod
    def of(cls, spread: Comoments) -> "_Axes":
        """Return the axes of these covariances.

        The eigenvectors of the covariance would lose the small components of columns in unlike
        units. So the correlations are factored, and the factor is scaled back and decomposed.
        """
        covariance = spread.covariance(ddof=1)
        units = np.sqrt(covariance.diagonal())
        divisors, noise = np.where(units > 0, units, 1.0), 4 * len(units) * _EPSILON
        with threadpool_limits(1):  # More threads would sum in another order.
            weights, vectors = np.linalg.eigh(covariance / divisors / divisors[:, None])
            is_real = weights > noise * weights[-1]
            factor = np.sqrt(weights * is_real + 0.0)[:, None] * vectors.T * units
            _, deviations, directions = np.linalg.svd(factor[::-1])
        deviations[np.count_nonzero(is_real) :] = 0
        # As in scikit-learn, each axis's largest weight is positive. Of equals, the first counts.
        sizes = abs(directions)
        leading = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-12)).argmax(axis=1)
        signs = np.sign(directions[np.arange(len(directions)), leading])
        return cls(directions * signs[:, None], deviations)

    @property
    def shares(self) -> Array:
        variances = (self.deviations / (self.deviations[0] or 1)) ** 2
        return np.asarray(variances / (variances.sum() or 1))
