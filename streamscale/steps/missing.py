"""Stand-ins for missing values, turned into null."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale.base import options
from streamscale.base.columns import is_plain, is_text, key_type
from streamscale.base.options import Columns
from streamscale.errors import UsageError, shown
from streamscale.graph import Column, Nullify
from streamscale.graph.nullify import is_stand_in
from streamscale.steps.protocol import EachColumn, Found, Outcome, Outputs

StandIn: TypeAlias = int | float | str | date


class Missing(EachColumn):
    """Turn stand-ins such as -200 or `"?"` into null. A column ignores those it cannot hold.

    It keeps its type, unless `parse` asks for its text to be read as numbers.
    """

    name = "missing"
    regroups = True
    wants = "values of a plain type"
    prepares = cleans = True

    def __init__(
        self, *columns: Columns, values: StandIn | Iterable[StandIn], parse: bool = False
    ) -> None:
        super().__init__(*columns)
        is_single = isinstance(values, str | bytes) or not isinstance(values, Iterable)
        given: list[Any] = [values] if is_single else list(values)  # type: ignore[arg-type]
        plain = [value for value in map(_plain, given) if value is not None]
        if not plain:
            raise UsageError("values must list a stand-in, such as -200. Null and NaN are missing.")
        self.values = sorted(plain, key=repr) if isinstance(values, set) else plain
        self.parse = options.flag("parse", parse)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Numbers always do, since later data may be wider, or come as text."""
        if dtype.is_numeric() or dtype == pl.Null or (self.parse and is_text(dtype)):
            return True
        # Flags in a CSV file may have had text among them.
        kind = pl.String() if dtype == pl.Boolean else dtype
        return is_plain(dtype) and len(Nullify(tuple(self.values)).held_by(kind)) > 0

    def _operation(self, dtype: pl.DataType) -> Nullify:
        """Numbers with "?" among them may well come as text, as pandas would read them."""
        plain = Nullify(tuple(self.values))
        if (plain.texts and dtype.is_numeric()) or (self.parse and is_text(dtype)):
            return Nullify(plain.values, key_type(dtype) if dtype.is_integer() else pl.Float64())
        return plain

    def cleaned(self, x: Column) -> Column:
        return Column(x.name, self._operation(x.dtype).result_type(x.dtype), x.role)

    def outputs(self, x: Column) -> Outputs:
        return [self.cleaned(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        operation = self._operation(x.dtype)
        doubts = [
            f"Missing has the text {text!r}, which matches no number. Add {number!r} to values."
            for text in (operation.texts if x.dtype.is_numeric() else ())
            if isinstance(number := meaning_of(text), int | float) and number not in self.values
        ]
        shown_values = (repr(v) if isinstance(v, str) else str(v) for v in self.values)
        return Outcome([operation], note=f"null for {', '.join(shown_values)}", warnings=doubts)


def meaning_of(text: str) -> StandIn | None:
    """The number or the time that a text spells, if any."""
    for read in (int, float, datetime.fromisoformat):
        with suppress(ValueError):
            if is_stand_in(value := read(text)) and "_" not in text:
                return value
    return None


def _plain(value: Any) -> StandIn | None:
    """None for a value that is missing already."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, Decimal):
        value = meaning_of(format(value, "f"))
    elif isinstance(value, str):
        value = str(value)
    elif isinstance(value, datetime):
        value = datetime.combine(value.date(), value.timetz())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not is_stand_in(value):
        raise UsageError(
            f"values takes numbers, texts, dates and times with no zone, not {shown(value)}."
        )
    stand_in: StandIn = value
    return stand_in
