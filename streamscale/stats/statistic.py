"""A statistic: a hashable question about columns, whose answer is a mergeable accumulator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import polars as pl

from streamscale.base.keys import PerSlot, Slots, unite
from streamscale.errors import DataError, listing
from streamscale.graph import Column
from streamscale.stats.batch import BatchValues
from streamscale.stats.weights import Recount

MOST_GROUPS = 5_000_000

# The statistics of one batch share their table of keys, so a merge unites the same few tables
# over and over. This remembers the result by their identities.
Unions = dict[tuple[int, ...], tuple[pl.DataFrame, list[Slots] | None]]


class ByKey(NamedTuple):
    """`value` has one entry for each row of `keys`."""

    keys: pl.DataFrame
    value: object


def bare(answer: Any) -> Any:
    return answer.value if isinstance(answer, ByKey) else answer


@dataclass(frozen=True)
class Statistic(ABC):
    """Fields that only say how much to keep are no part of its identity: the largest serves all."""

    columns: tuple[Column, ...]
    by: tuple[Column, ...] = ()
    per_element: bool = False

    accumulator: ClassVar[type]
    can_be_filled: ClassVar[bool] = True
    keeps_groups: ClassVar[bool] = True  # Whether its answer grows with the groups of `by`.

    @abstractmethod
    def of(self, feed: BatchValues) -> Any:
        """The accumulator for one batch."""

    @abstractmethod
    def recounted(self, value: Any, recount: Recount) -> Any:
        """With its sums of weights in another unit."""

    def filled(self, value: Any, fill: pl.Series, gaps: PerSlot) -> Any:
        """As if the missing values, of which there were `gaps`, had been the one in `fill`."""
        raise NotImplementedError

    @property
    def cache_key(self) -> Self:
        """Without the options that `from_cache` can allow for."""
        return self

    def from_cache(self, answer: Any) -> Any:
        """The stored answer to a statistic of the same essence, or None if it will not do."""
        return answer if isinstance(bare(answer), self.accumulator) else None

    def check(self, value: Any) -> None:
        """Refuse an accumulator that has passed a limit."""
        return

    @property
    def size(self) -> int:
        return 0

    @property
    def most_groups(self) -> int:
        return MOST_GROUPS

    @property
    def too_many(self) -> str:
        """The refusal of more than `most_groups`."""
        return (
            f"Column {self.columns[0].name!r} has more than {self.most_groups:,} groups of "
            f"{listing(key.name for key in self.by) or 'elements'}, the limit for this step. Group "
            "by something coarser, or fit each part of the lake apart."
        )

    @property
    def is_keyed(self) -> bool:
        return bool(self.by) or self.per_element

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.columns + self.by

    @property
    def scope(self) -> tuple[tuple[Column, ...], tuple[Column, ...], bool]:
        """Statistics with the same feed read the same values, and share the work on a batch."""
        return self.columns, self.by, self.per_element

    def on(self, column: Column) -> Self:
        return replace(self, columns=(column,))

    def answer(self, feed: BatchValues) -> Any:
        self._check_groups(feed.keys)
        return self._checked(self.of(feed), feed.keys)

    def merge(self, answers: Sequence[Any], unions: Unions) -> Any:
        if len(answers) == 1:
            return answers[0]
        keys, parts = None, list(map(bare, answers))
        if isinstance(answers[0], ByKey):
            with self._blaming_types():
                keys, moves = _united([answer.keys for answer in answers], unions)
            self._check_groups(keys)  # Moving the parts takes most of the memory of a merge.
            if moves is not None:
                parts = [part.moved(to) for part, to in zip(parts, moves, strict=True)]
        with self._blaming_types():
            merged = parts[0].merge(*parts[1:])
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


def _united(tables: list[pl.DataFrame], unions: Unions) -> tuple[pl.DataFrame, list[Slots] | None]:
    if (identity := tuple(map(id, tables))) not in unions:
        are_equal = all(tables[0].equals(table) for table in tables[1:])
        unions[identity] = (tables[0], None) if are_equal else unite(tables)
    return unions[identity]


def largest(statistics: Sequence[Statistic]) -> list[Statistic]:
    """Each distinct statistic once, in its largest size."""
    kept: dict[Statistic, Statistic] = {}
    for statistic in statistics:
        if statistic.size > kept.setdefault(statistic, statistic).size:
            kept[statistic] = statistic
    return list(kept.values())
