"""`Ordinal` turns categories into codes, and `OneHot` into indicator columns."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, Self, TypeAlias

import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.arrow import by_ends, holds_intervals
from streamscale.base.columns import element_type, is_plain, is_sequence, with_elements
from streamscale.base.options import Columns
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Column, Indicators, Lookup
from streamscale.graph.graph import columns_of
from streamscale.stats.moments import TallyOf
from streamscale.stats.vocabulary import MOST_CATEGORIES, Vocabulary, VocabularyOf
from streamscale.steps import codebook
from streamscale.steps.codebook import Codebook, Limits
from streamscale.steps.protocol import (
    Block,
    EachColumn,
    Found,
    Levels,
    OnElements,
    Outcome,
    Outputs,
    no_values,
)

Unknown: TypeAlias = Literal["ignore", "infrequent", "error"]
Taken: TypeAlias = Column | tuple[Column, ...]  # A use takes several if they share a vocabulary.

MOST_TRACKED = 500_000  # With max_categories, the counts of more values are approximate.
MOST_INDICATORS = 1_000


class Encoding(OnElements, EachColumn):
    """The base of `OneHot` and `Ordinal`, which makes a lookup from the counts of values."""

    _takes_intervals = False

    def __init__(
        self,
        columns: tuple[Columns, ...],
        min_frequency: float | None,
        max_categories: int | None,
        unknown: Unknown,
        categories: Iterable[Any] | None,
    ) -> None:
        super().__init__(*columns)
        self.min_frequency = options.share_or_whole("min_frequency", min_frequency, 2**62)
        if max_categories is not None:
            max_categories = options.whole("max_categories", max_categories, 1, MOST_CATEGORIES)
        self.max_categories = max_categories
        self.unknown = options.one_of("unknown", unknown, "ignore", "infrequent", "error")
        self.categories = codebook.checked(categories)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(element_type(dtype))  # Arrays of categories are taken too.

    def informed(self, columns: Sequence[Column], data: pl.Schema, levels: Levels) -> Self:
        copied = copy(self)
        copied._takes_intervals = all(holds_intervals(data.get(x.name)) for x in columns)
        return copied

    def statistics(self, xs: Taken) -> Sequence[stats.Question]:
        return [asked for x in columns_of(xs) for asked in (TallyOf((x,)), self._counted(x))]

    def _counted(self, x: Column) -> VocabularyOf:
        """Return the vocabulary statistic, with a capacity that suits the options."""
        most = self.max_categories
        if self.categories and self.min_frequency is None:  # The counts then decide little.
            most = len(self.categories)
        if most is not None:
            return VocabularyOf((x,), capacity=max(MOST_TRACKED, 2 * most))
        refusal = (
            f"Column {x.name!r} has more than {MOST_CATEGORIES:,} distinct values. Give "
            "max_categories to keep the commonest in bounded memory, or exclude the column."
        )
        return VocabularyOf((x,), capacity=MOST_CATEGORIES, refusal=refusal)

    def _codebook(self, column: str, vocabulary: Vocabulary, found: Found) -> Codebook:
        """Return the categories in code order. An update keeps the earlier codes."""
        dtype, least = vocabulary.counts["value"].dtype, self.min_frequency or 0
        total = sum(tally.total for tally in found.answers[::2])
        limits = Limits(least * total if least < 1 else least, self.max_categories)
        if self.categories and not found.previous:
            book = Codebook.listed(
                codebook.as_type(self.categories, dtype, column), vocabulary, limits
            )
            return book.with_rare_place() if self.unknown == "infrequent" else book
        if not found.previous:
            return Codebook.empty(dtype).grown(vocabulary, limits, self._ordered)
        book = Codebook.recovered(found.previous[0], dtype)
        if self.categories:
            return book.with_listed(
                codebook.as_type(self.categories, book.categories.dtype, column)
            )
        if not found.may_grow:
            return book
        return book.grown(vocabulary, limits, self._ordered)

    def _ordered(self, counts: pl.DataFrame) -> pl.DataFrame:
        """Put the counts, which come sorted by value, in code order."""
        if self._takes_intervals and counts["value"].dtype == pl.String:
            return counts.sort(by_ends(pl.col("value")), nulls_last=True, maintain_order=True)
        return counts

    def _lookup(
        self, book: Codebook, vocabulary: Vocabulary, start: int, unknown_code: int | None
    ) -> Lookup:
        rare_code = None if book.rare_at is None else start + book.rare_at
        # Approximate counts have forgotten the rare values, so those look like new ones.
        forgets = vocabulary.error > 0 and not self.categories
        pooled = rare_code is not None and (self.unknown == "infrequent" or forgets)
        return Lookup(
            book.categories,
            book.rare.clear() if forgets else book.rare,
            start,
            rare_code,
            unknown_code=rare_code if pooled else unknown_code,
            strict=self.unknown == "error" and not pooled,
        )

    def _outcome(
        self, column: str, book: Codebook, vocabulary: Vocabulary, *operations: Lookup | Indicators
    ) -> Outcome:
        """Return the operations with their note, and warn of values that are not listed."""
        kept, error, seen = book.categories.count(), vocabulary.error, vocabulary.counts["value"]
        note = f"{kept:,} categor{'y' if kept == 1 else 'ies'}"
        if error and not self.categories:
            note += (
                f" and the rest infrequent; counts are approximate, low by at most {error:,.15g}"
            )
        elif len(book.rare):
            note += f" and {len(book.rare):,} infrequent"
        if not self.categories:
            warnings = () if len(seen) or error else (no_values(column, "it has no categories"),)
            return Outcome(operations, note=note, warnings=warnings)
        if (unlisted := book.lacking(seen)).is_empty():
            return Outcome(operations, note=note)
        fault = f"Column {column!r} holds {listing(unlisted.head(3))}, not among its categories."
        if self.unknown == "error":
            raise DataError(f"{fault} List every value, or fit with unknown='ignore'.")
        note += f"; {len(unlisted):,} unlisted, such as {listing(unlisted.head(1))}"
        if not self._is_surprised(len(unlisted), len(seen)):
            return Outcome(operations, note=note)
        warning = f"{fault} Such values count as unknown. Give categories that list them."
        return Outcome(operations, note=note, warnings=(warning,))

    def _is_surprised(self, unlisted: int, seen: int) -> bool:
        """Return whether to warn. Listing only some values is usual, but none is a mistake."""
        return unlisted == seen


class OneHot(Encoding):
    """Replace a column with a `UInt8` indicator `<column>_<value>` for each category.

    Infrequent values share `<column>_infrequent`. Missing ones, if the fit saw any, get
    `<column>_null`. A list gives a 1 for each of its elements.

    Args:
        columns: Names or selectors. The default is every column of text.
        min_frequency: A value is infrequent below this many rows or, if under 1, this share.
        max_categories: The most categories to keep, counting one for all the infrequent values.
        unknown: For a value that the fit never saw: "ignore", "infrequent" or "error".
        categories: The values to encode, in order. By default they are learnt.
        drop: "first" leaves out the first indicator, and "if_binary" does so if there are two.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"size": ["L", "S"]})
    >>> ss.fit(data, ss.OneHot("size")).transform_row({"size": "S"})
    {'size_L': 0, 'size_S': 1}
    """

    name = "one_hot"

    def __init__(
        self,
        *columns: Columns,
        min_frequency: float | None = None,
        max_categories: int | None = None,
        drop: Literal["first", "if_binary"] | None = None,
        unknown: Unknown = "ignore",
        categories: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(columns, min_frequency, max_categories, unknown, categories)
        self.drop = options.one_of("drop", drop, "first", "if_binary", None)

    def outputs(self, x: Column) -> Outputs:
        if self.drop and is_sequence(x.dtype):
            raise UsageError(
                f"Column {x.name!r} holds lists, so no indicator follows from the others, and "
                f"drop={self.drop!r} would lose one. Give it a OneHot without drop."
            )
        return [Block(f"{x.name}_", pl.UInt8(), "indicator")]

    def _counted(self, x: Column) -> VocabularyOf:
        if listing_step := self._listing_buckets(x):
            return listing_step._counted(x)
        if not (self.max_categories or self.min_frequency or self.categories):
            return VocabularyOf((x,), capacity=MOST_INDICATORS + 1, refusal=_too_wide(x.name))
        return super()._counted(x)

    def _listing_buckets(self, x: Column) -> Self | None:
        """Return a step that lists all a hash's buckets, as new values may reach any."""
        if not x.codes or self.max_categories or self.min_frequency or self.categories:
            return None
        if x.codes > MOST_CATEGORIES:
            raise UsageError(
                f"One-hot encoding {x.name!r} would make more than {MOST_CATEGORIES:,} columns. "
                "Lower n_buckets."
            )
        copied = copy(self)
        copied.categories = tuple(range(x.codes))
        return copied

    def build(self, x: Column, found: Found) -> Outcome:
        if listing_step := self._listing_buckets(x):
            return listing_step.build(x, found)
        book = self._codebook(x.name, vocabulary := _pooled(x, found), found)
        if vocabulary.missing and found.may_grow:
            book = book.with_missing_place()
        width = len(book.categories) - (1 if self.drop == "first" else 0)
        if width > MOST_INDICATORS and not (self.max_categories or self.categories):
            raise DataError(_too_wide(x.name))
        lookup = replace(
            self._lookup(book, vocabulary, 0, None),
            missing_code=book.missing_at,
            missing_is_unknown=book.missing_at is None,
        )
        names: list[str | None] = [f"{x.name}_{label}" for label in lookup.labels()]
        if found.previous and isinstance(earlier := found.previous[-1], Indicators):
            names[: len(earlier.names)] = earlier.names
        elif names and (self.drop == "first" or (self.drop == "if_binary" and len(names) == 2)):
            names[0] = None
        indicators = Indicators(tuple(names), multi_hot=is_sequence(x.dtype))
        return self._outcome(x.name, book, vocabulary, lookup, indicators)


class Ordinal(Encoding):
    """Replace each category by an `Int32` code. A list gives a list of codes.

    `start=2, unknown_value=0, missing_value=1` suits an embedding table.

    Args:
        columns: Names or selectors. The default is every column of text.
        min_frequency: A value is infrequent below this many rows or, if under 1, this share.
        max_categories: The most categories to keep, counting one for all the infrequent values.
        unknown: For a value that the fit never saw: "ignore", "infrequent" or "error".
        categories: The values to encode, in order. By default they are learnt.
        start: The first code.
        unknown_value: The code of an ignored unknown value, or None for null.
        missing_value: The code of a missing value, or None for null.
        order: "sorted" by value, "frequency" for the commonest first, or as "declared" by an
            ordered categorical.
        shared: Whether all the columns have one vocabulary.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"size": ["L", "M", "S"]})
    >>> ss.fit(data, ss.Ordinal("size")).transform_row({"size": "S"})
    {'size': 2}
    """

    name = "ordinal"

    def __init__(
        self,
        *columns: Columns,
        min_frequency: float | None = None,
        max_categories: int | None = None,
        unknown: Unknown = "ignore",
        start: int = 0,
        unknown_value: int | None = -1,
        missing_value: int | None = None,
        categories: Iterable[Any] | None = None,
        order: Literal["sorted", "frequency", "declared"] = "sorted",
        shared: bool = False,
    ) -> None:
        super().__init__(columns, min_frequency, max_categories, unknown, categories)
        self.start = options.whole("start", start)
        self.unknown_value = _code("unknown_value", unknown_value)
        self.missing_value = _code("missing_value", missing_value)
        self.order = options.one_of("order", order, "sorted", "frequency", "declared")
        self.shared = options.flag("shared", shared)
        if self.categories and order == "frequency":
            raise UsageError("categories and order='frequency' each set the order. Give only one.")
        if self.categories and None in self.categories:
            raise UsageError("categories lists a missing value. Give it a code by missing_value.")

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        return [tuple(columns)] if self.shared and columns else super().select(columns)

    def argument(self, columns: tuple[Column, ...]) -> Taken:
        return columns if self.shared else columns[0]

    def informed(self, columns: Sequence[Column], data: pl.Schema, levels: Levels) -> Self:
        copied = super().informed(columns, data, levels)
        if self.order == "declared" and self.categories is None:
            copied.categories = codebook.checked(levels([x.name for x in columns]))
        return copied

    def outputs(self, xs: Taken) -> Outputs:
        return [Column(x.name, with_elements(x.dtype, pl.Int32()), "code") for x in columns_of(xs)]

    def _ordered(self, counts: pl.DataFrame) -> pl.DataFrame:
        counts = super()._ordered(counts)
        if self.order == "frequency":
            return counts.sort("count", descending=True, maintain_order=True)
        return counts

    def _is_surprised(self, unlisted: int, seen: int) -> bool:
        return self.order == "declared" or super()._is_surprised(unlisted, seen)

    def build(self, xs: Taken, found: Found) -> Outcome:
        column, vocabulary = columns_of(xs)[0].name, _pooled(xs, found)
        if self.order == "declared" and self.categories is None:
            raise UsageError("A step that another step chooses cannot have order='declared'.")
        book = self._codebook(column, vocabulary, found)
        for option in ("unknown_value", "missing_value"):
            code = getattr(self, option)
            if code is not None and 0 <= code - self.start < len(book.categories):
                raise UsageError(
                    f"{option}={code} is also the code of a category of {column!r}. "
                    f"Choose one below start={self.start}, or raise start."
                )
        lookup = self._lookup(book, vocabulary, self.start, self.unknown_value)
        return self._outcome(
            column, book, vocabulary, replace(lookup, missing_code=self.missing_value)
        )


def _pooled(xs: Taken, found: Found) -> Vocabulary:
    """Return the vocabulary of all the columns together."""
    parts = (replace(one, capacity=None) for one in found.answers[1::2])
    # Were float32 first, the other columns' values would be rounded to it.
    first, *others = sorted(parts, key=lambda one: one.counts["value"].dtype == pl.Float32)
    try:
        pooled: Vocabulary = first.merge(*others) if others else first
    except DataError as error:
        names = listing(x.name for x in columns_of(xs))
        raise DataError(f"Columns {names} cannot share codes. {error} Cast them first.") from error
    return pooled.unrounded()


def _too_wide(column: str) -> str:
    return (
        f"One-hot encoding {column!r} would make more than {MOST_INDICATORS:,} columns. Give "
        "max_categories or min_frequency, use Ordinal, or exclude the column."
    )


def _code(option: str, value: int | None) -> int | None:
    return None if value is None else options.whole(option, value)
