"""A codebook says which values of an encoded column get a code, and in what order."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Self

import numpy as np
import polars as pl

from streamscale.base.arrow import text_of
from streamscale.base.columns import are_comparable, as_keys, common_key_type
from streamscale.base.keys import RowIndex
from streamscale.errors import DataError, UsageError, shown
from streamscale.graph import Lookup
from streamscale.stats.vocabulary import Vocabulary

# The order matters, since a bool is also an int, and a datetime a date.
_KINDS: tuple[Any, ...] = (bool, int | float, Decimal, str, bytes, datetime, date, time, timedelta)


@dataclass(frozen=True)
class Limits:
    """As in scikit-learn, a category must occur `least` times, and there are `most` codes."""

    least: float
    most: int | None

    def frequent(self, counts: pl.Series, taken: int = 0) -> pl.Series:
        """Return which of the counts earn a code, when `taken` codes are in use already."""
        frequent = counts >= self.least
        if self.most is None:
            return frequent
        # One of the places is kept for the rare values, whether or not there are any yet.
        room = max(self.most - 1 - taken, 0)
        if frequent.sum() <= room:
            return frequent
        # Among equal counts, the later value wins.
        return frequent & (counts.rank("ordinal") > len(counts) - room)


@dataclass(frozen=True, eq=False)
class Codebook:
    """The categories in code order. A null holds the place of the rare or the missing values."""

    categories: pl.Series
    rare: pl.Series
    rare_at: int | None = None
    missing_at: int | None = None

    @classmethod
    def empty(cls, dtype: pl.DataType) -> Self:
        return cls(pl.Series("value", dtype=dtype), pl.Series("value", dtype=dtype))

    @classmethod
    def recovered(cls, lookup: object, dtype: pl.DataType) -> Self:
        """Return an earlier fit's codebook, in a type that also holds `dtype`."""
        assert isinstance(lookup, Lookup)
        dtype = common_key_type(lookup.categories.dtype, dtype)
        rare_at = None if lookup.rare_code is None else lookup.rare_code - lookup.start
        others = (place for place in lookup.categories.is_null().arg_true() if place != rare_at)
        return cls(
            lookup.categories.cast(dtype), lookup.rare.cast(dtype), rare_at, next(others, None)
        )

    @classmethod
    def listed(cls, values: pl.Series, vocabulary: Vocabulary, limits: Limits) -> Self:
        """Return a codebook of these values in order, less the rare ones.

        A null among them is the place of the missing values.
        """
        known, is_kept = values.drop_nulls(), values.is_null()
        places = places_among(known, vocabulary.counts["value"])
        counts = np.bincount(places + 1, vocabulary.counts["count"], len(known) + 1)[1:]
        frequent = limits.frequent(pl.Series(counts))
        kept = values.filter(is_kept.scatter(values.is_not_null().arg_true(), frequent))
        book = cls(kept, known.filter(~frequent), None, next(iter(kept.is_null().arg_true()), None))
        return book.with_rare_place() if len(book.rare) else book

    def grown(
        self,
        vocabulary: Vocabulary,
        limits: Limits,
        ordered: Callable[[pl.DataFrame], pl.DataFrame],
    ) -> Self:
        """Return the codebook with the frequent values that it lacked at its end.

        `ordered` puts their counts, which it is given sorted by value, in code order.
        """
        counts = vocabulary.counts.cast({"value": self.categories.dtype})
        if len(self.categories):
            counts = counts.join(self.categories.to_frame("value"), on="value", how="anti")
        # Most values may be rare, and without their counts they sort in a third of the time.
        is_scarce = counts["count"] < limits.least
        scarce, counts = counts["value"].filter(is_scarce), counts.filter(~is_scarce).sort("value")
        frequent = limits.frequent(counts["count"], self.categories.count())
        categories = pl.concat([self.categories, ordered(counts.filter(frequent))["value"]])
        rare = pl.concat([scarce, counts["value"].filter(~frequent)]).sort()
        book = replace(self, categories=categories, rare=rare)
        has_room = limits.most is None or categories.count() < limits.most
        if (len(book.rare) or vocabulary.error) and has_room:
            book = book.with_rare_place()
        return book if book.rare_at is not None else replace(book, rare=book.rare.clear())

    def with_listed(self, values: pl.Series) -> Self:
        """Return the codebook with those of the values that it lacked at its end."""
        values = values.drop_nulls()
        new = values.filter(self._lacks(values)).cast(self.categories.dtype)
        return replace(self, categories=pl.concat([self.categories, new]))

    def with_rare_place(self) -> Self:
        if self.rare_at is not None:
            return self
        return replace(self, categories=self._longer(), rare_at=len(self.categories))

    def with_missing_place(self) -> Self:
        if self.missing_at is not None:
            return self
        return replace(self, categories=self._longer(), missing_at=len(self.categories))

    def lacking(self, values: pl.Series) -> pl.Series:
        """Return those of the values that are neither categories nor rare, sorted."""
        return values.filter(self._lacks(values)).sort()

    def _lacks(self, values: pl.Series) -> np.ndarray:
        return places_among(pl.concat([self.categories.drop_nulls(), self.rare]), values) < 0

    def _longer(self) -> pl.Series:
        return self.categories.extend_constant(None, 1)


def checked(categories: Any) -> tuple[Any, ...] | None:
    """Return the option `categories` as plain Python values, with None for a missing one."""
    if categories is None:
        return None
    is_list = not isinstance(categories, str | bytes | set | frozenset | Mapping)
    if not (is_list and isinstance(categories, Iterable)):
        raise UsageError(f"categories takes a list of values in order, not {shown(categories)}.")
    values = tuple(map(_plain, categories))
    present = [value for value in values if value is not None]
    examples = {next((k for k in _KINDS if isinstance(v, k)), None): v for v in present}
    if None in examples:
        raise UsageError(
            f"categories takes one flat list of text, numbers or dates, but holds "
            f"{shown(examples[None])}. For columns with different categories, use a step for each."
        )
    if len(examples) != 1:
        found = " and ".join(map(shown, examples.values())) or "none"
        raise UsageError(f"categories needs values of one type, but has {found}.")
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise UsageError(f"categories lists {shown(repeated[0])} more than once.")
    return values


def as_type(categories: tuple[Any, ...], dtype: pl.DataType, column: str) -> pl.Series:
    """Return the categories in the column's type, or a wider one if that would change any."""
    given = pl.Series("value", categories, strict=False)
    given = as_keys(given, given.dtype)
    if dtype == pl.Null:
        return given
    found = _converted(given, dtype)
    if found is None or found.null_count() > categories.count(None):
        example = next(value for value in categories if value is not None)
        raise DataError(
            f"Column {column!r} holds {dtype}, but categories lists values such as "
            f"{shown(example)}. List them in the column's type, or cast the column."
        )
    if found.is_duplicated().any():
        repeated = found.filter(found.is_duplicated())[0]
        raise DataError(f"As {dtype}, the type of {column!r}, categories lists {repeated} twice.")
    return found


def places_among(known: pl.Series, values: pl.Series) -> np.ndarray:
    """Return each value's index in `known`, or -1, just as a transform will find it."""
    return RowIndex(known.to_frame()).find([values])


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return pl.Series(np.array([value])).item()
    value = value.item() if isinstance(value, np.generic) else value
    if type(value).__name__ == "NAType" or (isinstance(value, float | datetime) and value != value):
        return None
    if isinstance(value, datetime | timedelta):  # Use the value that a saved file gives back.
        return pl.Series([value]).item()
    if isinstance(value, str):
        return "".join(value)  # A member of a `StrEnum` becomes its text.
    return text_of(value) or value


def _converted(given: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """Return the values in `dtype` or a wider type, or None if they do not compare with it.

    Dates may be listed as text, and a CSV file holds them as text.
    """
    if given.dtype == pl.Date and dtype == pl.String:
        return given.cast(dtype)
    if given.dtype == pl.String and dtype in (pl.Date, pl.Datetime):
        given = given.str.to_date("%F", strict=False)
    if given.dtype == pl.Date and isinstance(dtype, pl.Datetime):
        given = given.cast(pl.Datetime).dt.replace_time_zone(dtype.time_zone, non_existent="null")
    if not are_comparable(given.dtype, dtype):
        return None
    cast = given.cast(dtype, strict=False)
    if dtype.is_float() or cast.cast(given.dtype, strict=False).equals(given):
        return cast
    return given.cast(common_key_type(dtype, given.dtype) if dtype.is_integer() else given.dtype)
