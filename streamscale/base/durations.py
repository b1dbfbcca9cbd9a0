"""Lengths of time as users give them: text such as "1d12h", a timedelta, or a bare number."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from streamscale.errors import UsageError, shown

Duration: TypeAlias = str | timedelta | float

_UNITS: dict[str, Fraction] = {
    name: Fraction(seconds)
    for names, seconds in {
        "w week weeks": "604800",
        "d day days": "86400",
        "h hr hour hours": "3600",
        "m min mins minute minutes": "60",
        "s sec secs second seconds": "1",
        "ms": "1e-3",
        "us": "1e-6",
        "ns": "1e-9",
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_TERM = re.compile(rf" *({_NUMBER}) *([A-Za-z]+) *")
_UNEVEN = re.compile(r"MS?|ME|(?i:mos?|mon|months?|q|quarters?|y|yrs?|years?)")


def checked(option: str, value: Any) -> str | int | float:
    """Return a duration as text or as a number, which is how a column's name spells it.

    >>> checked("over", timedelta(hours=36)), checked("over", "7")
    ('1d12h', 7)
    """
    if isinstance(value, np.timedelta64) and isinstance(item := value.item(), timedelta):
        value = item
    if isinstance(value, timedelta) and value >= timedelta(0):
        return spelled(Fraction(value // timedelta(microseconds=1), 10**6))
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        return float(value) if "." in value else int(value)
    if isinstance(value, str):
        seconds(option, value)
        return str(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)
    if not (is_number and 0 <= value < math.inf):
        raise _unknown(option, value)
    return int(value) if isinstance(value, Integral) else float(value)


def seconds(option: str, text: str) -> Fraction:
    """Return the exact length of a duration's text.

    >>> int(seconds("over", "1h30min"))
    5400
    """
    terms = _TERM.findall(text)
    if any(_UNEVEN.fullmatch(unit) for _, unit in terms):
        raise UsageError(
            f"{option}={text!r} counts months or years, whose lengths vary. Give days or weeks, "
            "such as '30d' or '52w'. Minutes are 'min'."
        )
    if not terms or _TERM.sub("", text) or any(unit.lower() not in _UNITS for _, unit in terms):
        raise _unknown(option, text)
    return sum((Fraction(count) * _UNITS[unit.lower()] for count, unit in terms), Fraction())


def spelled(length: Fraction) -> str:
    """Return the text for a number of seconds."""
    rest, text = length, ""
    for unit in ("d", "h", "min", "s", "ms", "us", "ns"):
        count, rest = divmod(rest, _UNITS[unit])
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def _unknown(option: str, value: object) -> UsageError:
    return UsageError(
        f"{option} takes a length of time that is not negative, such as '7d', '1d12h' or '90min', "
        f"a timedelta, or a number if the time is one; not {shown(value)}."
    )
