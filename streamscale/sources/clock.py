"""Fixes the moment that a SQL condition means by `now()` and its like."""

import re
from functools import cache

import polars as pl

_READING = re.compile(
    r"""(?isx)
    '[^']*' | "[^"]*" | `[^`]*` | --[^\n]* | /\*.*?\*/  # These are matched only to be skipped.
    | (?<![\w.]) (?P<clock>
        now \s*\(\s*\)
        | (current_(date|timestamp|time) | local(timestamp|time)) \b (\s*\(\s*\))?
    )"""
)
_KEYWORDS: dict[type, str] = {pl.Date: "DATE", pl.Time: "TIME", pl.Datetime: "TIMESTAMP"}


def pinned(condition: str) -> str:
    """The condition with a literal in place of each reading of the clock.

    Polars reads the clock whenever it parses the text, which happens for every batch.
    """

    @cache
    def literal(reading: str) -> str:
        value = pl.select(pl.sql_expr(reading)).to_series()
        return f"{_KEYWORDS[type(value.dtype)]} '{value.item()}'"

    return _READING.sub(lambda x: literal(x[0].lower()) if x["clock"] else x[0], condition)
