"""Categories to codes, and codes to indicator columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import polars as pl

from streamscale import stats
from streamscale.accumulators import Vocabulary
from streamscale.core.columns import common_key_type, is_plain, is_text
from streamscale.core.errors import DataError, UsageError
from streamscale.operations import Column, Indicators, Lookup
from streamscale.stats.kinds import TallyOf, VocabularyOf
from streamscale.steps import options
from streamscale.steps.base import EachColumn
from streamscale.steps.outcome import Block, Found, Outcome, Outputs, no_values
from streamscale.steps.selection import Columns

Unknown: TypeAlias = Literal["ignore", "infrequent", "error"]

MOST_CATEGORIES = 10_000_000  # Counted exactly; more are refused unless max_categories is given.
MOST_TRACKED = 500_000  # With max_categories, counted exactly; more become heavy hitters.
MOST_INDICATORS = 1_000


@dataclass(frozen=True, eq=False)
class _Order:
    """Categories in code order. A null keeps the place of the rare or the missing values."""

    categories: pl.Series
    rare: pl.Series
    rare_at: int | None = None
    missing_at: int | None = None

    def with_place(self) -> tuple[pl.Series, int]:
        return self.categories.extend_constant(None, 1), len(self.categories)


class Encoding(EachColumn):
    """Which values get a code of their own, by scikit-learn's rules."""

    wants = "values of a plain type"

    def __init__(
        self,
        columns: tuple[Columns, ...],
        min_frequency: float | None,
        max_categories: int | None,
        unknown: Unknown,
    ) -> None:
        super().__init__(*columns)
        self.min_frequency = options.share_or_whole("min_frequency", min_frequency, 2**62)
        if max_categories is not None:
            max_categories = options.whole("max_categories", max_categories, 1, MOST_CATEGORIES)
        self.max_categories = max_categories
        self.unknown = options.one_of("unknown", unknown, "ignore", "infrequent", "error")

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [TallyOf((x,)), self._counted(x)]

    def _counted(self, x: Column) -> VocabularyOf:
        if self.max_categories is not None:
            return VocabularyOf((x,), capacity=max(MOST_TRACKED, 2 * self.max_categories))
        refusal = (
            f"Column {x.name!r} has more than {MOST_CATEGORIES:,} distinct values. Give "
            "max_categories to keep the commonest in bounded memory, or exclude the column."
        )
        return VocabularyOf((x,), capacity=MOST_CATEGORIES, refusal=refusal)

    def _order(self, found: Found) -> _Order:
        tally, vocabulary = found[0], found[1].unrounded().sorted()
        counts = vocabulary.counts
        order = _Order(counts["value"].clear(), counts["value"].clear())
        if found.previous:
            order = _recovered(found.previous[0], counts["value"].dtype)
            counts = counts.cast({"value": order.categories.dtype})
            counts = counts.join(
                order.categories.to_frame("value"), on="value", how="anti", maintain_order="left"
            )
            if not found.may_grow:
                return order

        frequent = self._frequent(counts, order, tally.total.item())
        rare = counts["value"].filter(~frequent)
        order = replace(
            order,
            categories=pl.concat([order.categories, counts["value"].filter(frequent)]),
            rare=rare,
        )
        has_room = self.max_categories is None or order.categories.count() < self.max_categories
        if order.rare_at is None and (len(rare) or vocabulary.error) and has_room:
            categories, place = order.with_place()
            order = replace(order, categories=categories, rare_at=place)
        return order if order.rare_at is not None else replace(order, rare=rare.clear())

    def _frequent(self, counts: pl.DataFrame, order: _Order, rows: float) -> pl.Series:
        least = self.min_frequency or 0
        frequent = counts["count"] >= (least * rows if least < 1 else least)
        if self.max_categories is None:
            return frequent
        # One of the places is kept for the rare values, whether or not there are any yet.
        room = max(self.max_categories - 1 - order.categories.count(), 0)
        if frequent.sum() <= room:
            return frequent
        # Among equal counts, the later value wins.
        return frequent & (counts["count"].rank("ordinal") > len(counts) - room)

    def _lookup(
        self, order: _Order, vocabulary: Vocabulary, start: int, unknown_code: int | None
    ) -> Lookup:
        rare_code = None if order.rare_at is None else start + order.rare_at
        # Heavy hitters have forgotten the rare values, which can then not be told from new ones.
        pooled = rare_code is not None and (self.unknown == "infrequent" or vocabulary.error > 0)
        return Lookup(
            order.categories,
            order.rare.clear() if vocabulary.error else order.rare,
            start,
            rare_code,
            unknown_code=rare_code if pooled else unknown_code,
            strict=self.unknown == "error" and not pooled,
        )

    def _outcome(
        self, x: Column, found: Found, order: _Order, *operations: Lookup | Indicators
    ) -> Outcome:
        tally, vocabulary = found
        kept, error = order.categories.count(), vocabulary.error
        note = f"{kept:,} categor{'y' if kept == 1 else 'ies'}"
        if error:
            note += (
                f" and the rest infrequent; counts are approximate, low by at most {error:,.15g}"
            )
        elif len(order.rare):
            note += f" and {len(order.rare):,} infrequent"
        if not tally.count:
            warning = no_values(x.name, "it has no categories")
            return Outcome(operations, note=note, warnings=(warning,))
        return Outcome(operations, note=note)


def _recovered(lookup: object, dtype: pl.DataType) -> _Order:
    assert isinstance(lookup, Lookup)
    dtype = common_key_type(lookup.categories.dtype, dtype)
    rare_at = None if lookup.rare_code is None else lookup.rare_code - lookup.start
    others = [place for place in lookup.categories.is_null().arg_true() if place != rare_at]
    return _Order(
        lookup.categories.cast(dtype), lookup.rare.cast(dtype), rare_at, next(iter(others), None)
    )


class OneHot(Encoding):
    """A `UInt8` column `<column>_<value>` for each category, in the column's place.

    Rare values share `<column>_infrequent`; missing ones, if the fit saw any, get `<column>_null`.
    """

    name = "one_hot"

    def __init__(
        self,
        *columns: Columns,
        min_frequency: float | None = None,
        max_categories: int | None = None,
        drop: Literal["first", "if_binary"] | None = None,
        unknown: Unknown = "ignore",
    ) -> None:
        super().__init__(columns, min_frequency, max_categories, unknown)
        self.drop = options.one_of("drop", drop, "first", "if_binary", None)

    def outputs(self, x: Column) -> Outputs:
        return [Block(f"{x.name}_", pl.UInt8(), "indicator")]

    def _counted(self, x: Column) -> VocabularyOf:
        if self.max_categories is None and self.min_frequency is None:
            return VocabularyOf((x,), capacity=MOST_INDICATORS + 1, refusal=_too_wide(x.name))
        return super()._counted(x)

    def build(self, x: Column, found: Found) -> Outcome:
        vocabulary, order = found[1], self._order(found)
        if vocabulary.missing and order.missing_at is None and found.may_grow:
            categories, place = order.with_place()
            order = replace(order, categories=categories, missing_at=place)
        width = len(order.categories) - (self.drop == "first")
        if self.max_categories is None and width > MOST_INDICATORS:
            raise DataError(_too_wide(x.name))
        lookup = replace(
            self._lookup(order, vocabulary, 0, None),
            missing_code=order.missing_at,
            missing_is_unknown=order.missing_at is None,
        )
        names: list[str | None] = [f"{x.name}_{label}" for label in lookup.labels()]
        if found.previous and isinstance(earlier := found.previous[-1], Indicators):
            names[: len(earlier.names)] = earlier.names
        elif names and (self.drop == "first" or (self.drop == "if_binary" and len(names) == 2)):
            names[0] = None
        return self._outcome(x, found, order, lookup, Indicators(tuple(names)))


def _too_wide(column: str) -> str:
    return (
        f"One-hot encoding {column!r} would make more than {MOST_INDICATORS:,} columns. Give "
        "max_categories or min_frequency, use Ordinal, or exclude the column."
    )


class Ordinal(Encoding):
    """An `Int32` code for each category, from `start`. Missing stays missing unless given a code.

    `start=2, unknown_value=0, missing_value=1` suits an embedding table.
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
    ) -> None:
        super().__init__(columns, min_frequency, max_categories, unknown)
        self.start = options.whole("start", start)
        self.unknown_value = _code("unknown_value", unknown_value)
        self.missing_value = _code("missing_value", missing_value)

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, pl.Int32(), "code")]

    def build(self, x: Column, found: Found) -> Outcome:
        order = self._order(found)
        for option in ("unknown_value", "missing_value"):
            code = getattr(self, option)
            if code is not None and 0 <= code - self.start < len(order.categories):
                raise UsageError(
                    f"{option}={code} is also the code of a category of {x.name!r}. "
                    f"Choose one below start={self.start}, or raise start."
                )
        lookup = self._lookup(order, found[1], self.start, self.unknown_value)
        return self._outcome(x, found, order, replace(lookup, missing_code=self.missing_value))


def _code(option: str, value: int | None) -> int | None:
    return None if value is None else options.whole(option, value)
