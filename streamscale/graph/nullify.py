"""The operation that turns stand-ins, such as -200 or "?", into null."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import polars as pl

from streamscale.base.columns import is_text
from streamscale.base.keys import with_roundings
from streamscale.errors import DataError
from streamscale.graph.rules import check


@dataclass(frozen=True)
class Nullify:
    """A replacement of the stand-ins in `values` by null. The column keeps its type.

    With `parse_as`, text is instead trimmed and read as numbers of that type.
    """

    values: tuple[object, ...]
    parse_as: pl.DataType | None = None

    def __post_init__(self) -> None:
        check(all(map(is_stand_in, self.values)), "numbers, texts or dates as stand-ins")
        check(self.parse_as is None or self.parse_as.is_numeric(), "a type of numbers")

    @property
    def texts(self) -> list[str]:
        return [value for value in self.values if isinstance(value, str)]

    @property
    def blanks(self) -> list[str]:
        """The trimmed texts that `parse_as` reads as null."""
        return ["", *map(str.strip, self.texts)]

    def result_type(self, dtype: pl.DataType) -> pl.DataType:
        return self.parse_as if self.parse_as and is_text(dtype) else dtype

    def held_by(self, dtype: pl.DataType) -> pl.Series:
        """Return the stand-ins that a column of this type can hold. Times have no zone."""
        if is_text(dtype):
            return pl.Series("value", self.texts, pl.String)
        held = pl.concat([pl.Series("value", dtype=_on_the_clock(dtype)), *self.each_in(dtype)])
        return with_roundings(held.to_frame())[0].to_series() if dtype == pl.Float64 else held

    def each_in(self, dtype: pl.DataType) -> Iterator[pl.Series]:
        """Yield each number or date that this type can hold, as a series of one value."""
        dtype = _on_the_clock(dtype)
        for value in self.values:
            if (exact := _of_kind(value, dtype)) is None:
                continue
            given = str(exact) if dtype.is_integer() or dtype.is_decimal() else exact
            held = pl.Series("value", [given]).cast(dtype, strict=False)
            # A narrow float holds the nearest that it can, but that must not be zero or infinite.
            if held[0] == exact or (dtype.is_float() and 0 < abs(held[0]) < math.inf):
                yield held


def _on_the_clock(dtype: pl.DataType) -> pl.DataType:
    return pl.Datetime(dtype.time_unit) if isinstance(dtype, pl.Datetime) else dtype


def _of_kind(value: Any, dtype: pl.DataType) -> object:
    """Return the value as a column of this type would hold it, or None if it cannot."""
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        if dtype == pl.Date and moment.time() == time():
            return moment.date()
        return moment if dtype == pl.Datetime else None
    if isinstance(value, str) or not dtype.is_numeric():
        return None
    if dtype.is_float():
        return float(value)
    if dtype.is_decimal():
        return Decimal(repr(value))
    return int(value) if value % 1 == 0 else None


def is_stand_in(value: object) -> bool:
    if type(value) is datetime:
        return value.tzinfo is None
    if type(value) is int:
        return abs(value) < 2**128
    return type(value) in (str, date) or (type(value) is float and not math.isnan(value))


def not_a_number(column: str, text: str, dtype: pl.DataType) -> DataError:
    kind = "whole numbers" if dtype.is_integer() else "numbers"
    return DataError(
        f"Column {column!r} is read as {kind}, but holds {text!r}. Correct it, or add it to the "
        "values of Missing (--missing-values)."
    )
