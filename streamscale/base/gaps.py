"""The texts that stand for a missing value among numbers or dates.

They have no letter or digit, as `..` and `$ -` have none, or they are one of a few words. Among
other text they may mean something: NA is Namibia, and None may be an answer.
"""

import re

import polars as pl

BLANKS = " \t\r\n\u00a0\u202f"
WORDS = (
    *("na", "n/a", "n.a.", "n.a", "#n/a", "<na>", "nan", "nat", "null", "(null)", "none", "nil"),
    *("\\n", "missing", "unknown", "#div/0!", "#value!", "#num!", "#ref!", "#null!"),
)
# Python and Polars differ on what a letter is, so these are ASCII's marks, dashes and currencies.
_WORDLESS = "[ -/:-@\\[-`{-~\u00a0-\u00a5\u2010-\u2027\u20a0-\u20c0\u2212]*"
_wordless = re.compile(_WORDLESS).fullmatch


def is_gap(text: str) -> bool:
    """Return whether a trimmed text stands for a missing value.

    >>> is_gap(".."), is_gap("N/A"), is_gap("soon")
    (True, True, False)
    """
    return bool(_wordless(text)) or text.lower() in WORDS


def are_gaps(texts: pl.Series) -> pl.Series:
    """Do as `is_gap` for each text. Null is a gap too."""
    found = texts.str.contains(f"^{_WORDLESS}$") | texts.str.to_lowercase().is_in(WORDS)
    return found.fill_null(True)
