"""The Gregorian calendar as arithmetic, so that numbers, arrays and tensors share one definition.

Days count from 1970-01-01. Inside, years start in March, which puts the leap day last.
"""

from typing import Any

SECOND = 1_000_000  # Times are in microseconds.
MINUTE, HOUR, DAY = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND

_DAYS_TO_1970 = 719_468  # From 0000-03-01.
_DAYS_IN_400_YEARS, _DAYS_IN_4_YEARS = 146_097, 1_461


def days_of(year: Any, month: Any, day: Any) -> Any:
    """Month 13 is January of the next year.

    >>> days_of(1970, 2, 1)
    31
    """
    months = year * 12 + month - 3
    years = months // 12
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365 + leap_days + (_rest(months, 12) * 153 + 2) // 5 + day - (_DAYS_TO_1970 + 1)


def date_of(days: Any) -> tuple[Any, Any, Any]:
    """The year, month and day.

    >>> date_of(31)
    (1970, 2, 1)
    """
    quarter_days = (days + _DAYS_TO_1970) * 4 + 3
    centuries = quarter_days // _DAYS_IN_400_YEARS
    in_century = _rest(quarter_days, _DAYS_IN_400_YEARS) // 4 * 4 + 3
    fifth_days = _rest(in_century, _DAYS_IN_4_YEARS) // 4 * 5 + 2
    months = fifth_days // 153 + 2  # Since the January before that March.
    year = centuries * 100 + in_century // _DAYS_IN_4_YEARS + months // 12
    return year, _rest(months, 12) + 1, _rest(fifth_days, 153) // 5 + 1


def parts_of(minutes: Any, parts: tuple[str, ...]) -> dict[str, Any]:
    """Those of the `parts` that a clock and calendar show, this many minutes after 1970 began."""
    days, found = minutes // 1_440, {}
    if not {"year", "month", "day", "dayofyear"}.isdisjoint(parts):
        found["year"], found["month"], found["day"] = date_of(days)
    if "dayofyear" in parts:
        found["dayofyear"] = days - days_of(found["year"], 1, 0)
    if "weekday" in parts:
        found["weekday"] = _rest(days + 3, 7) + 1
    if "hour" in parts:
        found["hour"] = _rest(minutes // 60, 24)
    if "minute" in parts:
        found["minute"] = _rest(minutes, 60)
    return found


def _rest(number: Any, divisor: int) -> Any:
    return number - number // divisor * divisor
