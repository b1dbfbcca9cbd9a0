"""Operations that keep a row's own target out of its features. Only training graphs have them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_plain
from streamscale.graph.rules import check, floats, hold


@dataclass(frozen=True)
class Fold:
    """A row's fold: one of `count` codes, by a hash of the inputs.

    `precisions` gives the float type to which each input's numbers are rounded first.
    """

    count: int
    precisions: tuple[pl.DataType, ...] = ()

    def __post_init__(self) -> None:
        check(1 < self.count < 2**31, "several folds")


@dataclass(frozen=True, eq=False)
class FoldMap:
    """The number for a category and a fold, which are its two inputs.

    `values` has a row for each row of `keys`, and a column for each fold. A category that is not
    among the keys gives `default`.
    """

    keys: pl.DataFrame
    values: Array
    default: float

    def __post_init__(self) -> None:
        hold(self, values=floats(self.values), default=float(self.default))
        check(self.keys.width == 1 and is_plain(self.keys.dtypes[0]), "keys of one plain type")
        check(self.values.ndim == 2 and len(self.values) == len(self.keys), "a row for each key")
        check(np.isfinite(self.values).all() and np.isfinite(self.default), "finite parameters")


@dataclass(frozen=True, eq=False)
class LeakCheck:
    """Hands on its first input, unless the batch's rows are encoded by their own targets.

    That happens to fitted rows whose folds cannot be found again, because a hashed column has
    changed or is absent. Its other inputs are the category, the target and, if known, the fold.

    The arrays describe the fitted targets, in multiples of `unit`. They have a row for each row of
    `keys`. Column `f` leaves fold `f` out, and the last column leaves nothing out. A target of
    classes counts as 1 if it is among `classes`, and otherwise as 0. It is never saved.
    """

    keys: pl.DataFrame
    counts: Array
    means: Array
    squares: Array
    unit: float
    classes: pl.Series | None
    hashed: tuple[str, ...]
