"""The base of all statistics.

A statistic is a hashable question about columns. Its result is an accumulator: a record that is
computed for each batch, and then merged with those of the other batches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import polars as pl

from streamscale.base.keys import PerSlot, Slots, unite
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues
from streamscale.stats.positions import ELEMENT
from streamscale.stats.weights import Recount

if TYPE_CHECKING:  # The standard `TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    Answer = typing_extensions.TypeVar("Answer", default=Any)
else:
    Answer = TypeVar("Answer")

MOST_GROUPS = 5_000_000

Axes = tuple[int, ...]

# The statistics of one batch share their table of keys, so a merge unites the same few tables
# over and over. This remembers each union by the identities of its tables.
Unions = dict[tuple[int, ...], tuple[pl.DataFrame, list[Slots] | None]]


class Question(Generic[Answer]):
    """Anything that a step may list in `statistics`. `found[question]` has the type `Answer`."""


class ByKey(NamedTuple):
    """The result of a grouped statistic.

    Args:
        keys: A frame with a row for each group.
        value: The accumulator, in which each number is an array with an entry for each group.

    >>> keys, counts = ByKey(pl.DataFrame({"shop": ["a", "b"]}), [3, 5])
    >>> len(keys) == len(counts)
    True
    """

    keys: pl.DataFrame
    value: object


@dataclass(frozen=True)
class Statistic(Question[Answer], ABC):
    """A statistic as a pass computes it.

    Fields that only say how much to keep do not count in equality, since the largest statistic
    can serve all that equal it.
    """

    columns: tuple[Column, ...]
    by: tuple[Column, ...] = ()
    per_element: bool = False
    axis: Axes = ()

    accumulator: ClassVar[type]
    keeps_groups: ClassVar[bool] = True  # Whether its accumulator grows with the groups of `by`.
    is_elementwise: ClassVar[bool] = False  # Whether it ignores which values share a row.

    def __post_init__(self) -> None:
        if not self.axis:
            return
        x, known = self.columns[0], range(1, len(shape_of(self.columns[0].dtype)) + 1)
        if self.per_element or self.axis != tuple(a for a in known if a in self.axis):
            raise UsageError(
                f"A statistic of {x.name!r}, which holds {x.dtype}, cannot keep the axes "
                f"{self.axis}. Give a sorted tuple of a fixed-size array's axes, counted from 1, "
                "and no per_element."
            )
        if any(key.name == ELEMENT for key in self.by):
            raise UsageError(f"With axis=, no column of by= may be named {ELEMENT!r}. Rename it.")
        if self.positions > self.most_groups:
            raise DataError(self.too_many)

    @abstractmethod
    def of(self, batch: BatchValues) -> Any:
        """Return the accumulator of one batch."""

    def recounted(self, value: Any, recount: Recount) -> Any:
        """Return the accumulator with its sums of weights, if it has any, in another unit."""
        return value

    @property
    def can_be_filled(self) -> bool:
        """Whether `filled` is defined. If not, the statistic takes another pass after `Impute`."""
        return type(self).filled is not Statistic.filled

    def filled(self, value: Any, fill: pl.Series, gaps: PerSlot) -> Any:
        """Return the accumulator as if its `gaps` missing values had been the one in `fill`."""
        raise NotImplementedError

    @property
    def cache_key(self) -> Self:
        """This statistic without the size limits that `from_cache` can adjust."""
        return self

    def from_cache(self, answer: Any) -> Any:
        """Adapt a cached result that has the same `cache_key`. Return None if it cannot serve."""
        return answer if isinstance(bare(answer), self.accumulator) else None

    def check(self, value: Any) -> None:
        """Refuse an accumulator that has passed a limit."""
        return

    @property
    def size(self) -> int:
        """How much it keeps, compared with the statistics that equal it."""
        return 0

    @property
    def most_groups(self) -> int:
        return MOST_GROUPS

    @property
    def too_many(self) -> str:
        """The error message for more than `most_groups` groups."""
        if self.axis:
            return (
                f"Column {self.columns[0].name!r} has more than {self.most_groups:,} positions "
                f"along the axes {self.axis}{' in all its groups' if self.by else ''}, the limit "
                "for this step. Keep fewer axes."
            )
        return (
            f"Column {self.columns[0].name!r} has more than {self.most_groups:,} groups of "
            f"{listing(key.name for key in self.by) or 'elements'}, the limit for this step. Group "
            "by something coarser, or fit each part of the lake apart."
        )

    @property
    def is_keyed(self) -> bool:
        return bool(self.by or self.axis) or self.per_element

    @property
    def splits_cells(self) -> bool:
        """Whether it can take an array a tile at a time, and a weight for each element."""
        return self.is_elementwise and not self.per_element

    @property
    def positions(self) -> int:
        """The number of positions along `axis`, which is 1 with none."""
        return math.prod(shape_of(self.columns[0].dtype)[a - 1] for a in self.axis)

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.by

    @property
    def scope(self) -> tuple[tuple[Column, ...], tuple[Column, ...], bool, Axes]:
        """Its columns and grouping. Statistics with the same scope share one `BatchValues`."""
        return self.columns, self.by, self.per_element, self.axis

    def on(self, column: Column) -> Self:
        """Return the same statistic of another column."""
        return replace(self, columns=(column,))

    def answer(self, batch: BatchValues) -> Any:
        """Return the checked accumulator of one batch, inside a `ByKey` if it is grouped."""
        self._check_groups(batch.keys)
        return self._checked(self.of(batch), batch.keys)

    def merge(self, answers: Sequence[Any], unions: Unions) -> Any:
        """Merge results of `answer`, whose groups may differ."""
        if len(answers) == 1:
            return answers[0]
        keys, values = None, list(map(bare, answers))
        if isinstance(answers[0], ByKey):
            with self._blaming_types():
                keys, moves = _united([answer.keys for answer in answers], unions)
            self._check_groups(keys)  # Moving the values takes most of the memory of a merge.
            if moves is not None:
                values = [value.moved(to) for value, to in zip(values, moves, strict=True)]
        with self._blaming_types():
            merged = values[0].merge(*values[1:])
        return self._checked(merged, keys)

    @contextmanager
    def _blaming_types(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            names = listing(column.name for column in self.reads)
            raise DataError(f"Column {names} changes type: {error} Cast it first.") from error

    def _checked(self, value: Any, keys: pl.DataFrame | None) -> Any:
        self.check(value)
        return value if keys is None else ByKey(keys, value)

    def _check_groups(self, keys: pl.DataFrame | None) -> None:
        if keys is not None and len(keys) > self.most_groups:
            raise DataError(self.too_many)


def bare(answer: Any) -> Any:
    """Return a result's accumulator, without its group keys."""
    return answer.value if isinstance(answer, ByKey) else answer


def largest(statistics: Sequence[Statistic]) -> list[Statistic]:
    """Return each distinct statistic once, in its largest size."""
    kept: dict[Statistic, Statistic] = {}
    for statistic in statistics:
        if statistic.size > kept.setdefault(statistic, statistic).size:
            kept[statistic] = statistic
    return list(kept.values())


def _united(tables: list[pl.DataFrame], unions: Unions) -> tuple[pl.DataFrame, list[Slots] | None]:
    if (identity := tuple(map(id, tables))) not in unions:
        are_equal = all(tables[0].equals(table) for table in tables[1:])
        unions[identity] = (tables[0], None) if are_equal else unite(tables)
    return unions[identity]
