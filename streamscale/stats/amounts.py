"""The statistic that finds how a column of text writes its numbers, if it holds any."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from streamscale.base import amounts
from streamscale.base.columns import is_text, unnamed
from streamscale.base.gaps import BLANKS, are_gaps
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Statistic

FEW_TEXTS = 12
_MOST_UNITS = 32
_LONGEST = 60


@dataclass(frozen=True)
class NumberForms:
    """Counts of the ways in which cells are written.

    Attributes:
        units: The numbers in each of the commonest units. Zero needs none, and is not counted.
        marks: The numbers with each decimal mark. See `amounts.read`.
        kinds: The cells that are a "number" or a "stray", and the numbers that are "plain" or
            look like a "code".
        examples: A cell in each unit.
        strays: The first few, in sorted order, of the texts that are neither numbers nor gaps.
        texts: The same, of all that are not gaps.
        gaps: The same, of the gaps as they are spelled.
    """

    units: dict[str, int] = field(default_factory=dict)
    marks: dict[str, int] = field(default_factory=dict)
    kinds: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    strays: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: pl.Series, missing: tuple[str, ...] = ()) -> Self:
        if not is_text(values.dtype):
            return cls()
        counts = unnamed(values).cast(pl.String).drop_nulls().value_counts()
        return cls.of_counts(counts, missing)

    @classmethod
    def of_counts(cls, counts: pl.DataFrame, missing: tuple[str, ...] = ()) -> Self:
        """Return the forms of distinct texts, each a `value` with its `count`."""
        text, count, unit = pl.col("text"), pl.col("count").cast(pl.Float64).ceil(), pl.col("unit")
        cells = counts.select(count, given="value", text=pl.col("value").str.strip_chars(BLANKS))
        cells = cells.filter(~text.is_in(missing))
        is_gap = are_gaps(cells["text"])
        gaps, cells = cells["given"].filter(is_gap), cells.filter(~is_gap)
        cells = cells.hstack(amounts.read(cells["text"], decimal_comma=False))
        numbers, strays = cells.filter(unit.is_not_null()), cells.filter(unit.is_null())
        by_unit = numbers.filter((unit != "") | (pl.col("value") != 0)).group_by("unit")
        units = by_unit.agg(count.sum(), text.min()).sort(-count, unit).head(_MOST_UNITS).rows()
        kinds = {"number": numbers, "stray": strays}
        kinds |= {kind: numbers.filter(f"is_{kind}") for kind in ("plain", "code")}
        return cls(
            {name: int(rows) for name, rows, _ in units},
            {k: int(n) for k, n in numbers.group_by("mark").agg(count.sum()).sort("mark").rows()},
            {kind: int(rows["count"].sum()) for kind, rows in kinds.items()},
            {name: example for name, _, example in units},
            *(_first_few(texts) for texts in (strays["text"], cells["text"], gaps)),
        )

    def merge(self, *others: Self) -> Self:
        parts = (self, *others)
        units, marks, kinds = (
            sum((Counter(getattr(part, name)) for part in parts), Counter[str]())
            for name in ("units", "marks", "kinds")
        )
        kept = sorted(units, key=lambda unit: (-units[unit], unit))[:_MOST_UNITS]
        few = (
            tuple(sorted({x for part in parts for x in getattr(part, name)})[: FEW_TEXTS + 1])
            for name in ("strays", "texts", "gaps")
        )
        return type(self)(
            {unit: units[unit] for unit in kept},
            dict(sorted(marks.items())),
            {kind: kinds[kind] for kind in ("number", "stray", "plain", "code")},
            {x: min(part.examples[x] for part in parts if x in part.examples) for x in kept},
            *few,
        )

    def count(self, *names: str) -> int:
        """Return how many cells are of these kinds, or have these marks."""
        return sum(self.kinds.get(name, 0) + self.marks.get(name, 0) for name in names)


@dataclass(frozen=True)
class NumberFormsOf(Statistic[NumberForms]):
    """The statistic for `NumberForms`, which skips the texts in `missing`."""

    missing: tuple[str, ...] = ()

    accumulator = NumberForms

    def of(self, batch: BatchValues) -> NumberForms:
        return NumberForms.of(batch.values, self.missing)


def _first_few(texts: pl.Series) -> tuple[str, ...]:
    return tuple(texts.str.head(_LONGEST).unique().bottom_k(FEW_TEXTS + 1).sort())
