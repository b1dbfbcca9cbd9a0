"""Reading partition keys from `key=value` folder names. Nothing else parses them."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING
from urllib.parse import unquote

import polars as pl

from streamscale.base.columns import is_text
from streamscale.errors import SourceError

if TYPE_CHECKING:
    from streamscale.io.source import Hints

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# Spark, Polars, PyArrow or DuckDB may take these for a number, a time or a boolean.
_NOT_A_WORD = re.compile(
    r"(?i)\s*([+-]?([\d.]+(e[+-]?\d+)?[dfl]?|0[xb][\da-f]+|nan|inf(inity)?)|true|false"
    r"|\d+[-/]\d+[-/]\d+([ T].*)?|\d+:\d+.*)\s*"
)

# Each pair matches integers and then floats. A key is a number only if its spelling holds nothing
# that the number would lose, as `02134`, `+47` and `1.10` do. Padding to two digits is the
# exception, because that is how months and hours are written, under any name.
_PLAIN_NUMBERS = (
    r"^(0?[0-9]|-?[1-9][0-9]*)$",
    r"^(0|-?[1-9][0-9]{0,14}|-?(0|[1-9][0-9]{0,14})\.(0|[0-9]*[1-9]))$",
)
# A key that a step, a fit, a filter or a stored column takes for a number may have any spelling.
_ANY_NUMBERS = r"^[+-]?[0-9]+$", r"^[+-]?[0-9]{1,15}(\.[0-9]+)?$"
# The parts of a date are numbers however they are padded, as in `day_of_year=001`.
_CALENDAR_NAME = re.compile(
    r"(?i)(^|[\W_])(year|quarter|month|week|y?day|dayofyear|doy|hour|minute|second)$"
)


def key_of(folder: str) -> str | None:
    """Return the key in a folder's name, or None if it has none."""
    key, equals, _ = folder.partition("=")
    return unquote(key) if key and equals else None


@lru_cache(maxsize=1024)
def innermost(folder: str) -> dict[str, str | None]:
    """Return the keys of the `key=value` folders in which a path ends."""
    keyed = takewhile(key_of, reversed(folder.split("/")))
    return {key: value for name in keyed for key, value in parse(f"{name}/").items()}


def parse(relative_path: str) -> dict[str, str | None]:
    """Return the keys in the folders of a path, which must be relative to the lake's root."""
    keys: dict[str, str | None] = {}
    for folder in relative_path.split("/")[:-1]:
        if (key := key_of(folder)) is None:
            continue
        text = folder.partition("=")[2]
        try:
            value = None if text in ("", NULL_PARTITION) else unquote(text, errors="strict")
            f"{key}{value}".encode()
        except UnicodeError:
            raise SourceError(
                f"The folder {folder!r} in {relative_path!r} is not UTF-8. Rename it."
            ) from None
        if "\0" in key:
            raise SourceError(f"The folder {folder!r} cannot name a column. Rename it.")
        if keys.setdefault(key, value) != value:
            raise SourceError(
                f"The path {relative_path!r} gives the key {key!r} two values. Rename a folder."
            )
    return keys


def typed(keys: Sequence[dict[str, str | None]], hints: "Hints") -> pl.DataFrame:
    """Return a row of keys for each file, in the types that their values and the hints allow."""
    names = dict.fromkeys(name for found in keys for name in found)
    texts = {
        name: pl.Series([found.get(name) for found in keys], dtype=pl.String) for name in names
    }
    return pl.DataFrame({name: _typed(name, text, hints.get(name)) for name, text in texts.items()})


def spells(texts: Sequence[str | None], values: pl.Series) -> bool:
    """Return whether other readers, which guess a key's type, get these values from these texts."""
    if values.dtype not in (pl.String, pl.Int32, pl.Int64, pl.Date):
        return False
    if list(texts) != values.cast(pl.String).to_list() or not (known := set(texts) - {None}):
        return False
    words = {text.lower() for text in known if text and not _NOT_A_WORD.fullmatch(text)}
    return values.dtype != pl.String or (bool(words) and "null" not in words)


def _typed(name: str, text: pl.Series, hint: pl.DataType | None) -> pl.Series:
    """Convert to the first type that reads every value and keeps different folders apart."""
    if text.null_count() == len(text):
        return pl.Series([None] * len(text))
    if hint is not None and is_text(hint):
        return text
    if _CALENDAR_NAME.search(name) and text.str.contains("^[0-9]{1,4}$").all():
        return text.cast(pl.Int64)
    is_number = hint is not None and hint.is_numeric()
    whole, fractional = _ANY_NUMBERS if is_number else _PLAIN_NUMBERS
    readings: dict[str, Callable[[], pl.Series]] = {
        whole: lambda: text.cast(pl.Int64, strict=False),
        fractional: lambda: text.cast(pl.Float64, strict=False) if is_number else _floats(text),
        r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$": lambda: text.str.to_date("%Y-%m-%d", strict=False),
        r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9:.]{8,15}$": lambda: text.str.replace(
            "T", " "
        ).str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False),
        r"^(?i:true|false)$": lambda: text.str.to_lowercase() == "true",
    }
    for pattern, read in readings.items():
        if text.str.contains(pattern).all():
            values = read()
            if values.null_count() == text.null_count() and values.n_unique() == text.n_unique():
                return values
    return text


def _floats(text: pl.Series) -> pl.Series:
    """Parse floats, giving null for a value that has more digits than a float keeps."""
    exact = {
        x: float(x) for x in text.drop_nulls().unique() if Decimal(repr(float(x))) == Decimal(x)
    }
    return text.replace_strict(exact, default=None, return_dtype=pl.Float64)
