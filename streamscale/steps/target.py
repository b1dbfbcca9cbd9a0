"""`Target` encodes by the target's mean, with training values that leave out their own row.

The smoothing is that of Micci-Barreca, "A preprocessing scheme for high-cardinality categorical
attributes" (2001), as scikit-learn applies it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import (
    is_pandas_index,
    is_plain,
    is_sequence,
    key_type,
    label,
    require,
)
from streamscale.base.hashing import content_hash
from streamscale.base.options import Columns, GroupBy
from streamscale.errors import DataError, UsageError, counted
from streamscale.graph import Column, Fold, FoldMap, Map, Node, Summarize
from streamscale.graph.clock import Clock
from streamscale.stats.elements import ElementSumsOf
from streamscale.stats.moments import TallyOf
from streamscale.stats.periods import PeriodsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import TDigest
from streamscale.steps.categories import is_named_like_id
from streamscale.steps.cells import Cells, ElementGrid, Grid
from streamscale.steps.protocol import Block, EachColumn, Found, OnElements, Outcome, Outputs
from streamscale.steps.timeline import Timeline, served_by

TargetType: TypeAlias = Literal["auto", "continuous", "binary", "multiclass"]

MOST_FOLDS, MOST_CLASSES = 100, 1_000
_WORKING_ARRAYS = 12  # Each has a number for every cell, while one class is encoded.
_FREQUENT = 20  # So many rows fall into one of two folds by chance twice in a million times.
_NOTABLE_SHARE = 0.01
_NOTABLE_SHARE_IN_BLOCKS = 0.25  # Categories come and go, so it is usual for some to lie in one.
_ELEMENT_SMOOTH = 10.0  # Most tokens are too rare to show a variance of their own.
_SUMMARY = Summarize("sum")


class Target(OnElements, EachColumn):
    """Replace each category by the mean target of its rows, shrunk towards that of all rows.

    In data that holds the target, each row's value comes from the folds that the row is not in.
    If the fit has a `time`, it comes from the rows whose targets were known by then.

    A list gives `<column>_sum`, `_min` and `_max`, of how far its elements' means lie from the
    overall mean. The sum is divided by the square root of their number.

    Args:
        columns: Names or selectors. The default is every column of text.
        target: The column that a model will predict.
        target_type: "continuous", "binary" or "multiclass". "auto" goes by the target's values.
        smooth: The weight of the overall mean, in rows. "auto" estimates it from the variances,
            but is 10 for lists.
        folds: The number of folds.
        fold_by: The columns whose hash is a row's fold. By default folds are blocks of time, if
            the data has an event time, and else a hash of the columns that the model is given.
        standardize: Whether to subtract the target's mean and divide by its deviation.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"city": ["Oslo", "Oslo", "Rome"], "y": [10, 20, 60]})
    >>> scaler = ss.fit(data, ss.Target("city", target="y", smooth=1))
    >>> round(scaler.transform_row({"city": "Oslo"})["city"], 6)
    20.0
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

    @property
    def predicted(self) -> str:
        return self.target

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        return target_and_hashed(data, self.target, self.fold_by)

    @property
    def fold(self) -> Node | None:
        if self.clock:
            return None
        hashed = self.context[1:]
        if not hashed:
            raise DataError(f"{self!r} has no column to make folds from. Name some in fold_by.")
        # The first two file formats gave these columns no type, and their scalers keep their folds.
        precisions = tuple(column.dtype for column in hashed if column.dtype != pl.Null)
        names = [column.name for column in hashed]
        made_by = f"folds {content_hash((self.folds, names, *precisions))}"
        fold = Column(f"fold for {self.target}", pl.Int32(), "code", made_by)
        inputs = [Column(name, pl.Null()) for name in names]
        return Node(Fold(self.folds, precisions), inputs, fold, step=self.name)

    @property
    def _counts_classes(self) -> bool:
        """Whether the target is taken as classes. Numbers are only if so declared."""
        target = self.context[0]
        if self.target_type == "continuous" and not target.dtype.is_numeric():
            raise DataError(f"The target {target.name!r} holds {target.dtype}, not numbers.")
        return not is_numeric_target(target.dtype, self.target_type)

    def outputs(self, x: Column) -> Outputs:
        classes = Block(f"{x.name}_")
        if self.target_type == "multiclass":
            return [classes]
        is_open = self.target_type == "auto" and self._counts_classes
        if is_sequence(x.dtype):
            return [classes] if is_open else _SUMMARY.names(x.name)
        return [x.name, classes] if is_open else [x.name]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return self._statistics(x, *(fold.outputs if (fold := self.fold) else ()))

    def _statistics(self, x: Column, *fold: Column) -> list[stats.Question]:
        """Return the target's statistic in each kind of cell, and then some of whole columns."""
        y, counts = self.context[0], self._counts_classes
        cells: list[stats.Question] = [self._by(x, *fold)]
        if clock := self.clock:
            cells = [PeriodsOf.around(self._by(x), clock.ticks, clock.per_second)]
        elif is_sequence(x.dtype):
            sums = ElementSumsOf(
                (x,), target=y, fold=fold[0], folds=self.folds, counts_classes=counts
            )
            cells = [sums] if counts else [sums, stats.moments(y)]
        elif self.guessed_time:
            cells += self.guessed_time.questions(self._by(x), self.folds)
        # The last two serve `params`, the report and `drift`.
        return [*cells, *([] if counts else [stats.digest(y)]), TallyOf((x,)), stats.vocabulary(x)]

    def _by(self, *keys: Column) -> Statistic:
        y = self.context[0]
        return TallyOf((y,), (*keys, y)) if self._counts_classes else stats.moments(y, by=keys)

    def build(self, x: Column, found: Found) -> Outcome:
        if self.clock:
            return self._from_past(x, found, self.clock)
        if is_sequence(x.dtype):
            return self._of_elements(x, found)
        grid = Grid.of(found[0], self.folds)
        suffixes, cells = self._checked_cells(x, grid, found)
        served, held_out, scores = zip(
            *((*self._maps(grid.categories, each), each.scores()) for each in cells), strict=True
        )
        hashed = replace(self._outcome(x, suffixes, served), held_out=held_out)
        return self._in_blocks(x, found, served, hashed) or replace(
            hashed,
            warnings=self._doubts(x, grid, "one fold", _NOTABLE_SHARE),
            fold_scores=max(scores, key=lambda score: score.dependence),
        )

    def _of_elements(self, x: Column, found: Found) -> Outcome:
        grid = ElementGrid(found[0])
        suffixes, cells = self._checked_cells(x, grid, found)
        served, held_out = [], []
        for each in cells:
            *others, (whole, prior, _) = (
                each.encoded(n, self._smooth(x)) for n in (*range(self.folds), None)
            )
            scale = 1.0
            if self.standardize:
                scale = (
                    np.sqrt(prior * (1 - prior))
                    if self._counts_classes
                    else found[1].std() / grid.span(self._digest(found))
                )
            served.append(Map(grid.categories, (whole - prior) / (scale or 1), 0))
            gains = np.stack([values - own for values, own, _ in others], 1)
            held_out.append(FoldMap(served[-1].keys, gains / (scale or 1), 0))
        return replace(self._outcome(x, suffixes, served), held_out=held_out)

    def _smooth(self, x: Column) -> float | str:
        return _ELEMENT_SMOOTH if self.smooth == "auto" and is_sequence(x.dtype) else self.smooth

    def _digest(self, found: Found) -> TDigest | None:
        """Return what tells whether a target of numbers has two values, unless it is declared."""
        return found[-3] if self.target_type == "auto" else None

    def _from_past(self, x: Column, found: Found, clock: Clock) -> Outcome:
        timeline = Timeline.of(found[0], clock.name)
        suffixes, cells = self._checked_cells(x, timeline.grid, found)
        means = partial(timeline.means, standardize=self.standardize)
        tables = [means(each, self._smooth(x), clock.label_delay) for each in cells]
        if is_sequence(x.dtype):
            tables = [replace(table, bases=np.zeros_like(table.bases)) for table in tables]
        outcome = self._outcome(x, suffixes, list(map(served_by, tables)))
        delay = f" less {clock.spelled(clock.label_delay)}" if clock.label_delay else ""
        note = f"{outcome.note} in the rows before {clock.name!r}{delay}"
        return replace(outcome, note=note, in_time=tables, when=clock.node)

    def _in_blocks(
        self, x: Column, found: Found, served: Sequence[Map], hashed: Outcome
    ) -> Outcome | None:
        """Return the outcome with blocks of time for folds too, if the data has a time for them."""
        if (time := self.guessed_time) is None:
            return None
        if (blocks := time.blocks(found[1 : 1 + len(time.formats)], self.folds)) is None:
            return None
        node, count, by_block = blocks
        grid, tables = Grid.of(by_block, count + 1), []
        for cells, whole in zip(self._checked_cells(x, grid, found)[1], served, strict=True):
            if not time.suits(cells):
                return None
            tables.append(self._maps(grid.categories, cells)[1])
            tables[-1].values[:, -1] = whole.values  # Later rows get these to the last bit.
        note = f"{hashed.note}; folds are {count} blocks of {time.name!r}"
        warnings = self._doubts(x, grid, f"one block of {time.name!r}", _NOTABLE_SHARE_IN_BLOCKS)
        return replace(hashed, note=note, warnings=warnings, in_time=tables, when=node)

    def _outcome(self, x: Column, suffixes: list[str], served: Sequence[Map]) -> Outcome:
        names = [x.name + self._ending + suffix for suffix in suffixes]
        nodes = [Node(table, x, name) for table, name in zip(served, names, strict=True)]
        if is_sequence(x.dtype):
            nodes += [Node(_SUMMARY, name, _SUMMARY.names(name)) for name in names]
            names = [made for name in names for made in _SUMMARY.names(name)]
        return Outcome(
            nodes,
            note=f"{len(served[0].keys):,} categories, by the mean of {self.target!r}",
            outputs=[x, *names] if self.keeps_inputs else names,
        )

    def _checked_cells(
        self, x: Column, grid: Grid | ElementGrid, found: Found
    ) -> tuple[list[str], Iterable[Cells]]:
        """Return what `_cells` does, if there is a target to learn from and room for its tables."""
        if not grid.weights.any():
            beside = f" in a row whose list {x.name!r} has an element" * is_sequence(x.dtype)
            raise DataError(f"The target {self.target!r} has no values to learn from{beside}.")
        suffixes, cells = self._cells(grid, found)
        if not found.may_grow and len(suffixes) != sum(
            isinstance(o, Map | FoldMap) for o in found.previous
        ):
            raise DataError(
                f"The target {self.target!r} has new classes, which would change the output "
                "columns. Update with new_categories='append', or fit again."
            )
        rows, outputs = len(grid.categories), counted(len(suffixes), "output")
        numbers, parts = grid.folds + 1, f"categories of {x.name!r}, in {self.folds} folds and"
        remedy = "Give Target fewer folds, or put Hash first."
        if self.clock:
            numbers, parts = 3, f"pairs of a period and a category of {x.name!r}, in"
            remedy = "Put Hash first."
        found.reserve(
            8 * rows * numbers * len(suffixes) + _WORKING_ARRAYS * grid.weights.nbytes,
            f"The largest part is the means of {self.target!r} for {rows:,} {parts} {outputs}. "
            f"{remedy}",
        )
        return suffixes, cells

    def _cells(self, grid: Grid | ElementGrid, found: Found) -> tuple[list[str], Iterable[Cells]]:
        """Return the ending of each output's name, and its cells."""
        if not self._counts_classes:
            return [""], [grid.of_numbers(self._digest(found))]
        classes, most = grid.classes, 2 if self.target_type == "binary" else MOST_CLASSES
        if len(classes) > most:
            raise DataError(
                f"The target {self.target!r} has {len(classes):,} classes, but may have {most:,}. "
                "Check target_type, and that a target of numbers is not held as text."
            )
        if len(classes) <= 2 and self.target_type != "multiclass":
            return [""], [grid.of_classes(classes.tail(1))]
        return [f"_{label(value, classes.dtype)}" for value in classes], grid.of_each_class()

    def _maps(self, categories: pl.DataFrame, cells: Cells) -> tuple[Map, FoldMap]:
        """Return the table for serving, and the one for training."""
        whole, prior, deviation = cells.encoded(None, self.smooth)
        folds = range(cells.weights.shape[1])
        others = np.stack([cells.encoded(fold, self.smooth)[0] for fold in folds], 1)
        center, scale = (prior, deviation or 1.0) if self.standardize else (0.0, 1.0)
        unseen = (prior - center) / scale
        served = Map(categories, (whole - center) / scale, unseen)
        return served, FoldMap(served.keys, (others - center) / scale, unseen)

    def _doubts(self, x: Column, grid: Grid, fold: str, notable: float) -> list[str]:
        """Warn if many rows have a frequent category that lies in a single fold."""
        sizes = grid.weights.sum(axis=1)
        is_alone = (sizes >= _FREQUENT) & (np.count_nonzero(grid.weights, axis=1) == 1)
        if (share := sizes[is_alone].sum() / sizes.sum()) < notable:
            return []
        return [
            f"{share:.0%} of the rows have a frequent category of {x.name!r} that lies in "
            f"{fold}, so in training they get only the overall mean. Give fold_by a column that "
            "tells rows apart, such as an id."
        ]


def target_options(target: object, target_type: TargetType) -> tuple[str, TargetType]:
    if not isinstance(target, str):
        raise UsageError(f"target takes the name of a column, not {target!r}.")
    kinds = ("auto", "continuous", "binary", "multiclass")
    return str(target), options.one_of("target_type", target_type, *kinds)


def is_numeric_target(dtype: pl.DataType, target_type: TargetType) -> bool:
    """Return whether a target is taken as numbers, and not as classes."""
    return dtype.is_numeric() and target_type in ("auto", "continuous")


def target_and_hashed(
    data: pl.Schema, target: str, fold_by: Sequence[str] | None
) -> tuple[Column, ...]:
    """Return the target, and then the columns that folds hash, in the order of their names.

    Those may come in any type. Each is given the float type that its numbers are hashed as. That is
    float32, so that a cast changes no fold, except for ids, which float32 could not tell apart.
    """
    require([target], data)
    usable = (name for name, dtype in data.items() if is_plain(dtype) and name != target)
    # A pandas index is a column in a file, but not in the frame that it was saved from.
    hashed = fold_by or [name for name in usable if not is_pandas_index(name)]
    dtype = key_type(data[target]) if is_plain(data[target]) else pl.String()
    return Column(target, dtype), *(
        Column(name, pl.Float64() if fold_by or is_named_like_id(name) else pl.Float32())
        for name in sorted(hashed)
    )
