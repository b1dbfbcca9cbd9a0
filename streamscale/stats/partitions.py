"""The periods of a lake whose partition keys tell the time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, reduce
from typing import Self

from streamscale.base.columns import words_in_name
from streamscale.stats.periods import NO_TIME

PARTS = ("year", "quarter", "month", "week", "day", "hour")
EPOCH = datetime(1970, 1, 1)

_NAMES = {part: part for part in PARTS} | dict.fromkeys(["doy", "dayofyear", "yday"], "day")
_NAMES |= dict.fromkeys(["date", "dt", "ds"], "day") | {"yr": "year", "hr": "hour"}
_DATED = re.compile(r"((?:19|2\d)\d\d)([-/]?)(\d\d)(?:\2(\d\d)(?:[ T-]?(\d\d)(?::.*)?)?)?")
_DATE_PARTS = ("year", "month", "day", "hour")
_BASE = 1_000  # Every part but the first is below it.


@dataclass(frozen=True)
class Partitions:
    """The `keys` that tell a partition's time, and the `parts` of the calendar that they hold.

    If those make a date, a period's ticks are seconds since 1970. Otherwise they only keep the
    periods in order.
    """

    keys: tuple[str, ...]
    parts: tuple[str, ...]

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self | None:
        """Return them for a file's partition values, or None if those tell no time."""
        found = {key: own for key in sorted(values) if (own := _parts(key, str(values[key])))}
        parts = tuple(part for part in PARTS if any(part in own for own in found.values()))
        if {"year", "month", "day"} <= set(parts):
            parts = tuple(part for part in parts if part in _DATE_PARTS)
        return cls(tuple(found), parts) if set(parts) - {"hour"} else None

    @property
    def is_dated(self) -> bool:
        return self.parts[:3] == _DATE_PARTS[:3]

    def ticks(self, values: Mapping[str, object]) -> int:
        found: dict[str, int] = {}
        for key in self.keys:
            found |= _parts(key, str(values.get(key)))
        with suppress(KeyError, ValueError, OverflowError):
            numbers = [found[part] for part in self.parts]
            if self.is_dated:
                return (datetime(*numbers) - EPOCH) // timedelta(seconds=1)  # type: ignore[arg-type]
            return min(reduce(lambda high, low: high * _BASE + low, numbers), NO_TIME)
        return NO_TIME

    def label(self, ticks: int) -> str:
        """Return the name of a period that is not dated, such as `year=2024 month=3`."""
        words = []
        for part in reversed(self.parts[1:]):
            ticks, number = divmod(ticks, _BASE)
            words.append(f"{part}={number}")
        return " ".join([f"{self.parts[0]}={ticks}", *reversed(words)])


@lru_cache(maxsize=1024)
def part_named(name: str) -> str | None:
    """Return the part of the calendar that a name such as `sale_month` speaks of."""
    words = words_in_name(name)
    return _NAMES.get("".join(words)) or _NAMES.get("".join(words[-1:]))


@lru_cache(maxsize=4096)
def _parts(key: str, text: str) -> dict[str, int]:
    part = part_named(key)
    if (dated := _DATED.fullmatch(text)) and (part or (dated[2] and dated[4])):
        numbers = zip(_DATE_PARTS, dated.group(1, 3, 4, 5), strict=True)
        found = {name: int(number) for name, number in numbers if number}
        if part == "week" and len(found) == 2:
            return {"year": found["year"], "week": found["month"]}
        if 1 <= found["month"] <= 12:
            return found
    return {part: int(text)} if part and text.isdecimal() and len(text) < 16 else {}
