"""Checks on the arguments of steps and calls.

Each check of an option returns it in its plainest form. Columns are selected by names, by wildcard
patterns or by Polars selectors.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar, cast

import polars as pl
import polars.selectors as cs

from streamscale.base.columns import require
from streamscale.errors import UsageError, first_line, shown, suggest

Choice = TypeVar("Choice")
GroupBy: TypeAlias = str | Sequence[str] | None
Axis: TypeAlias = int | str | Sequence[int | str] | None

Selection: TypeAlias = str | pl.Expr
Columns: TypeAlias = Selection | Iterable[Selection]


def one_of(option: str, value: Choice, *choices: object) -> Choice:
    if not isinstance(value, str | None) or value not in choices:
        names = [choice for choice in choices if isinstance(choice, str)]
        raise UsageError(f"{option}={value!r} is not known. {suggest(value, names)}")
    return value


def flag(option: str, value: Any) -> bool:
    if not (isinstance(value, Real) or hasattr(value, "dtype")) or value not in (True, False):
        raise UsageError(f"{option} must be true or false, not {value!r}.")
    return bool(value)


def whole(option: str, value: Any, least: int = -(2**30), most: int = 2**30) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        raise UsageError(
            f"{option} must be a whole number from {least:,} to {most:,}, not {value!r}."
        )
    return int(value)


def share_or_whole(option: str, value: Any, most: int) -> float | int | None:
    if isinstance(value, float) and 0 < value < 1:
        return float(value)
    return None if value is None else whole(f"{option} (unless a share below 1)", value, 1, most)


def number(option: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and abs(value) <= sys.float_info.max):
        raise UsageError(f"{option} must be a finite number, not {value!r}.")
    return float(value)


def interval(
    option: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != 2:
        raise UsageError(f"{option} must be a pair of numbers, not {value!r}.")
    low, high = (number(option, end) for end in value)
    if not least <= low < high <= most or not math.isfinite(high - low):
        bounds = f", within {least:g} to {most:g}" if math.isfinite(most) else ""
        raise UsageError(f"{option} must run from low to high{bounds}, not {value!r}.")
    return low, high


def group_keys(by: GroupBy, option: str = "by") -> tuple[str, ...] | None:
    keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if not all(isinstance(key, str) for key in keys):
        raise UsageError(f"{option} takes a column's name or a list of names, not {by!r}.")
    return tuple(dict.fromkeys(map(str, keys))) or None


def axes(axis: Axis) -> int | str | tuple[int | str, ...] | None:
    listed: list[Any]
    listed = list(axis) if isinstance(axis, list | tuple) else [] if axis is None else [axis]
    if not all(isinstance(a, str | Integral) and not isinstance(a, bool) for a in listed):
        raise UsageError(f"axis takes a number, a dimension's name or a tuple, not {axis!r}.")
    if 0 in listed:
        raise UsageError(
            "Axis 0 is the rows, which cannot keep their own parameters. axis names the axes that "
            "do, such as 1 for the channels of (rows, channels, height, width)."
        )
    plain = tuple(str(a) if isinstance(a, str) else int(a) for a in listed)
    return plain[0] if len(plain) == 1 else plain or None


def doubts_of_percentages(quantile_range: tuple[float, float]) -> tuple[str, ...]:
    if quantile_range[1] > 1:
        return ()
    low, high = (f"{100 * end:g}" for end in quantile_range)
    return (
        f"quantile_range is in percent, so {quantile_range} lies within the lowest 1% of the "
        f"values. Did you mean ({low}, {high})?",
    )


class Pattern(str):
    """Text from the command line or a recipe: a column's name or, failing that, a wildcard."""

    __slots__ = ()


def flatten(items: Iterable[Columns]) -> Iterator[Selection]:
    for item in items:
        is_single = isinstance(item, str | pl.Expr) or not isinstance(item, Iterable)
        for one in cast(Iterable[Any], [item] if is_single else item):
            if isinstance(item, tuple) and isinstance(one, Iterable):  # A step's own `*columns`.
                yield from flatten([one])
            elif isinstance(one, str) or (
                isinstance(one, pl.Expr) and one.meta.is_column_selection()
            ):
                yield one
            else:
                raise UsageError(
                    f"Columns are given as names or Polars selectors, not as {shown(one)}."
                )


def is_name(item: Selection, schema: pl.Schema) -> bool:
    if isinstance(item, Pattern):
        return item in schema or not any(wildcard in item for wildcard in "*?[")
    return isinstance(item, str)


def expand(item: Selection, schema: pl.Schema) -> list[str]:
    """Return the columns meant. A name must exist, but a pattern or selector may match nothing."""
    if isinstance(item, str):
        if not is_name(item, schema):
            return [name for name in schema if fnmatchcase(name, item)]
        require([str(item)], schema)
        return [str(item)]
    try:
        return list(cs.expand_selector(schema, item, strict=False))
    except pl.exceptions.ColumnNotFoundError as error:
        require(re.findall(r'"(.*?)"', first_line(error))[:1], schema)  # Polars quotes the name.
        raise UsageError(f"The selector {item} names a column that the data lacks.") from error
