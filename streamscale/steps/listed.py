"""Categories as a user lists them, and what they mean in a column of a given type."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from streamscale.core.columns import are_comparable, as_keys, common_key_type
from streamscale.core.errors import DataError, UsageError, shown
from streamscale.core.extensions import text_of

# In this order, since a bool is also an int, and a datetime a date.
_KINDS: tuple[Any, ...] = (bool, int | float, Decimal, str, bytes, datetime, date, time, timedelta)


def checked(categories: Any) -> tuple[Any, ...] | None:
    """As plain Python values, with None for a missing one."""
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


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return pl.Series(np.array([value])).item()
    value = value.item() if isinstance(value, np.generic) else value
    if type(value).__name__ == "NAType" or (isinstance(value, float | datetime) and value != value):
        return None
    if isinstance(value, datetime | timedelta):  # As a saved file will give it back.
        return pl.Series([value]).item()
    if isinstance(value, str):
        return "".join(value)  # A member of a `StrEnum` becomes its text.
    return text_of(value) or value


def as_type(categories: tuple[Any, ...], dtype: pl.DataType, column: str) -> pl.Series:
    """In the type of the column's keys, or a wider one if that would change any of them."""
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


def _converted(given: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """Days may be written as text, and a CSV file holds them as text."""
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
