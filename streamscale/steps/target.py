"""Target encoding, with values for training that have not seen their own row's target.

The smoothing is that of Micci-Barreca, "A preprocessing scheme for high-cardinality categorical
attributes" (2001), as scikit-learn applies it.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.core.columns import is_plain, key_type, require
from streamscale.core.errors import DataError, UsageError
from streamscale.core.hashing import digest_of
from streamscale.operations import Column, Fold, Map, Node
from streamscale.stats.kinds import TallyOf
from streamscale.steps import options
from streamscale.steps.base import EachColumn, OnCategories
from streamscale.steps.cells import Cells, by_class, of_numbers
from streamscale.steps.options import GroupBy
from streamscale.steps.outcome import Block, Found, Outcome, Outputs
from streamscale.steps.selection import Columns

TargetType: TypeAlias = Literal["auto", "continuous", "binary", "multiclass"]

MOST_FOLDS = 100
_FREQUENT = 20  # Chance puts so many rows in one of two folds twice in a million.
_NOTABLE_SHARE = 0.01


def target_options(target: object, target_type: TargetType) -> tuple[str, TargetType]:
    if not isinstance(target, str):
        raise UsageError(f"target takes the name of a column, not {target!r}.")
    kinds = ("auto", "continuous", "binary", "multiclass")
    return str(target), options.one_of("target_type", target_type, *kinds)


def target_and_hashed(
    data: pl.Schema, target: str, fold_by: Sequence[str] | None
) -> tuple[Column, ...]:
    """The columns that folds hash may come in any type, and have an order of their own."""
    require([target], data)
    usable = (name for name, dtype in data.items() if is_plain(dtype) and name != target)
    # A pandas index is a column in a file, but not in the frame that it was saved from.
    hashed = fold_by or [name for name in usable if not name.startswith("__index_level_")]
    dtype = key_type(data[target]) if is_plain(data[target]) else pl.String()
    return Column(target, dtype), *(Column(name, pl.Null()) for name in sorted(hashed))


class Target(OnCategories, EachColumn):
    """Replace each category by the mean target of its rows, shrunk towards that of all rows.

    Train on the result of `training=True`, where each row's value comes from the other `folds`.
    A row's fold is a hash of `fold_by` or, by default, of all its columns but the target.
    `standardize` subtracts the target's mean and divides by its deviation.
    """

    name = "target"
    _ending = ""

    def __init__(
        self,
        *columns: Columns,
        target: str,
        target_type: TargetType = "auto",
        smooth: float | Literal["auto"] = "auto",
        folds: int = 5,
        fold_by: GroupBy = None,
        standardize: bool = False,
    ) -> None:
        super().__init__(*columns)
        self.target, self.target_type = target_options(target, target_type)
        self.smooth = smooth if smooth == "auto" else options.number("smooth", smooth)
        if not isinstance(self.smooth, str) and self.smooth < 0:
            raise UsageError(f"smooth must be 'auto' or at least 0, not {smooth!r}.")
        self.folds = options.whole("folds", folds, 2, MOST_FOLDS)
        self.fold_by = options.group_keys(fold_by, "fold_by")
        self.standardize = options.flag("standardize", standardize)
        if self.target in (*(self.fold_by or ()), *(c for c in self.columns if isinstance(c, str))):
            raise UsageError(
                f"The target {target!r} can be neither encoded nor in fold_by: it would leak."
            )

    @property
    def keys(self) -> tuple[str, ...]:
        return self.target, *(self.fold_by or ())

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        return target_and_hashed(data, self.target, self.fold_by)

    @property
    def fold(self) -> Node:
        hashed = self.context[1:]
        if not hashed:
            raise DataError(f"{self!r} has no column to make folds from. Name some in fold_by.")
        made_by = f"folds {digest_of((self.folds, [column.name for column in hashed]))}"
        fold = Column(f"fold for {self.target}", pl.Int32(), "code", made_by)
        return Node(Fold(self.folds), hashed, fold, step=self.name)

    @property
    def _counts_classes(self) -> bool:
        """Numbers that are not said to be classes are summed, even if there are just two."""
        target = self.context[0]
        if self.target_type == "continuous" and not target.dtype.is_numeric():
            raise DataError(f"The target {target.name!r} holds {target.dtype}, not numbers.")
        return self.target_type in ("binary", "multiclass") or not target.dtype.is_numeric()

    def outputs(self, x: Column) -> Outputs:
        classes = Block(f"{x.name}_")
        if self.target_type == "multiclass":
            return [classes]
        is_open = self.target_type == "auto" and self._counts_classes
        return [x.name, classes] if is_open else [x.name]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        y, [fold] = self.context[0], self.fold.outputs
        seen = [TallyOf((x,)), stats.vocabulary(x)]  # For `params`, the report and `drift`.
        if self._counts_classes:
            return [TallyOf((y,), (x, fold, y)), *seen]
        return [stats.moments(y, by=(x, fold)), stats.digest(y), *seen]

    def build(self, x: Column, found: Found) -> Outcome:
        if self._counts_classes:
            cells = by_class(found[0], self.folds, self.target_type)
        else:
            may_be_binary = self.target_type == "auto"
            cells = of_numbers(found[0], self.folds, found[1] if may_be_binary else None)
        stem = x.name + self._ending
        names = [stem if suffix is None else f"{stem}_{suffix}" for suffix in cells]
        first = next(iter(cells.values()))
        if not first.weights.any():
            raise DataError(f"The target {self.target!r} has no values to learn from.")
        if not found.may_grow and len(cells) != len(found.previous):
            raise DataError(
                f"The target {self.target!r} has new classes, which would change the output "
                "columns. Update with new_categories='append', or fit again."
            )
        served, held_out = zip(*map(self._maps, cells.values()), strict=True)
        return Outcome(
            [Node(table, x, name) for table, name in zip(served, names, strict=True)],
            note=f"{len(first.categories):,} categories, by the mean of {self.target!r}",
            warnings=self._doubts(x, first),
            outputs=[*[x] * self.adds, *names],
            held_out=held_out,
        )

    def _maps(self, cells: Cells) -> tuple[Map, Map]:
        """For serving, by category; and for training, by category and fold."""
        folds = np.arange(self.folds)
        whole, prior, deviation = cells.encoded(folds >= 0, self.smooth)
        others = np.stack([cells.encoded(folds != fold, self.smooth)[0] for fold in folds], axis=1)
        center, scale = (prior, deviation or 1.0) if self.standardize else (0.0, 1.0)
        category, fold = np.divmod(np.arange(others.size), self.folds)
        pairs = pl.DataFrame({"value": cells.categories.gather(category), "fold": fold})
        unseen = (prior - center) / scale
        return (
            Map(cells.categories.to_frame("value"), (whole - center) / scale, unseen),
            Map(pairs, (others.ravel() - center) / scale, unseen),
        )

    def _doubts(self, x: Column, cells: Cells) -> list[str]:
        sizes = cells.weights.sum(axis=1)
        is_alone = (sizes >= _FREQUENT) & (np.count_nonzero(cells.weights, axis=1) == 1)
        if (share := sizes[is_alone].sum() / sizes.sum()) < _NOTABLE_SHARE:
            return []
        return [
            f"{share:.0%} of the rows have a frequent category of {x.name!r} that lies in one "
            "fold, so training=True gives them only the overall mean. Give fold_by a column that "
            "tells rows apart, such as an id."
        ]
