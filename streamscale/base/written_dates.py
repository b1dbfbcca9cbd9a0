"""The reading of dates, times and durations as people write them.

A `DateFormat` reads just what its format spells. Folds and casts depend on that, so it never reads
more. A `DateReader` tries it first, and then a loose form of it on the texts that are left.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamscale.base.dates import (
    DAY,
    FIELDS,
    HOUR,
    KNOWN_FORMATS,
    LAST_YEAR,
    MINUTE,
    SECOND,
    SPACE,
    TIME_OF_DAY,
    WORDS,
    DateFormat,
    WallTime,
    clock_from,
    format_named,
    parts_of,
    pattern_fragments,
)
from streamscale.base.gaps import are_gaps, is_gap

DURATION = "duration"
FORMATS = (*KNOWN_FORMATS, DURATION)

# Hours ahead of UTC. The American names mean what they do in RFC 5322. Other names that several
# zones share, such as IST, give no offset.
_ZONES = {
    **dict.fromkeys(("z", "ut", "utc", "gmt", "wet"), 0),
    "est": -5,
    "edt": -4,
    "cst": -6,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
    "akst": -9,
    "akdt": -8,
    "hst": -10,
    "adt": -3,
    "nst": -3.5,
    "ndt": -2.5,
    "brt": -3,
    "bst": 1,
    "west": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "msk": 3,
    "wat": 1,
    "cat": 2,
    "sast": 2,
    "eat": 3,
    "pkt": 5,
    "wib": 7,
    "hkt": 8,
    "sgt": 8,
    "jst": 9,
    "kst": 9,
    "awst": 8,
    "acst": 9.5,
    "acdt": 10.5,
    "aest": 10,
    "aedt": 11,
    "nzst": 12,
    "nzdt": 13,
}
_NAME = "(?-i:[A-Z]{3,5})|[a-z]+/[a-z_/]+"
_LOOSE = FIELDS | {
    **dict.fromkeys("Hk", "(?P<hour>2[0-4]|1[0-9]|~[0-9])"),
    **dict.fromkeys("de", FIELDS["d"] + "(?:st|nd|rd|th)?"),
    **dict.fromkeys("pP", r"(?P<half>[ap])\.?m\.?"),
    **dict.fromkeys(
        "zZ",
        "(?:(?:utc|gmt)? ?(?P<sign>[+-])(?P<offset_hour>[01]?[0-9])"
        rf"(?::?(?P<offset_minute>[0-5][0-9]))?(?: ?(?:{_NAME}|[(\[][a-z_/ ]+[)\]]))?"
        rf"|\(?(?P<zone>{'|'.join(_ZONES)}|{_NAME})\)?)",
    ),
    "s": r"(?P<minus>-?)(?P<epoch>[0-9]{1,11})\.(?P<fraction>[0-9]+)",
}
# A field that is absent counts as 0, so a zone's minutes are stored with a day added.
_LOOSE_WORDS = WORDS | {
    "half": {"a": 1, "p": 2},
    "minus": {"-": 1},
    "zone": {name: int(hours * 60) + 1_440 for name, hours in _ZONES.items()},
}
_TIME = "{H}(?:[:.h]{M}(?:[:.]{S}{0})?)?(?:{1}*{p})?(?:{1}*{z})?".format(
    FIELDS[".f"], SPACE, **_LOOSE
)
_BETWEEN = f"(?:{SPACE}|[,./'-]|of )"
_IS_TIME = r"(?i)[:h][0-9]{2}|[ap]\.?m"  # With no date, 11.35 is a number.
_NO_DATE = r"^0+[-/.]0+[-/.]0+[ T0:.]*$"  # MySQL writes this for a gap.
_WIDTHS = {"Y": 4, "j": 3}

_AMOUNT = r"[0-9]{1,7}(?:\.[0-9]+)?"
_LENGTH = (
    rf"(?i)^(?P<minus>-?)P?(?:(?P<days>{_AMOUNT}) ?d(?:ays?)?,? ?\+?)?(?:"
    r"(?:(?P<clock_hours>[0-9]{1,7}):)?(?P<clock_minutes>[0-9]{1,7}):"
    r"(?P<clock_seconds>[0-5][0-9](?:\.[0-9]+)?)|T?"
    rf"(?:(?P<hours>{_AMOUNT}) ?h(?:rs?|ours?)?,? ?)?"
    rf"(?:(?P<minutes>{_AMOUNT}) ?(?:(?-i:m)|mins?|minutes?),? ?)?"
    rf"(?:(?P<iso_minutes>{_AMOUNT})M)?"
    rf"(?:(?P<seconds>{_AMOUNT}) ?s(?:ecs?|econds?)?)?)$"
)
# A capital M is a month or a million, except after ISO's T. Days go with a clock of three parts.
_NO_LENGTH = r"^[^0-9]*$|^[^Tt]*[0-9]M(?:[^Ii]|$)|[dD][^:]*:[^:]*$"

_BIRTH = re.compile(r"(?i:birth)|(?<![A-Za-z])(?i:dob|born|bday)(?![a-z])|DOB|Dob|Born")
_PLANNED_YEARS = 10
_FIRST_FEW = 16


class _LooseFormat(DateFormat):
    """A format in which much may vary: a weekday, marks beside a month's name, the time and zone.

    A format of digits alone also takes a number that has lost its leading zeros.
    """

    def __init__(self, text: str, last_year: int) -> None:
        pattern = _TIME if text == TIME_OF_DAY else "".join(pattern_fragments(text, _LOOSE))
        if re.fullmatch("%[dbYy]( %[dbYy])+", text):  # Only two numbers need a mark between them.
            pattern = _LOOSE[text[1]]
            for before, code in zip(text[1::3], text[4::3], strict=False):
                pattern += _BETWEEN + ("*" if "b" in (before, code) else "+") + _LOOSE[code]
        elif re.fullmatch(r"%.\.%.\.%.", text):
            pattern = pattern.replace(r"\x2e", r"\. ?") + r"\.?"
        if "<day>" in pattern and "<hour>" not in pattern and "<sign>" not in pattern:
            gap = f"[T:_]|,?{SPACE}+(?:(?:at|-|@){SPACE}+)?"
            pattern = f"(?:{FIELDS['a']}[.,]*{SPACE}+)?{pattern}(?:(?:{gap}){_TIME})?"
        self.text, self.last_year = text, last_year
        self.pattern = f"(?i)^{pattern.replace('~', '0?')}$"
        self._regex = re.compile(self.pattern, re.ASCII)
        is_digits = re.fullmatch("(%[HMSdmyj])+(%Y)?", text)
        self._width = sum(_WIDTHS.get(code, 2) for code in text[1::2]) if is_digits else 0

    def read_one(self, text: str) -> WallTime | None:
        if self.text == TIME_OF_DAY and not re.search(_IS_TIME, text):
            return None
        return super().read_one(text.rjust(self._width, "0"))

    def read(self, texts: pl.Series) -> tuple[WallTime, np.ndarray]:
        clock, is_read = super().read(texts.str.pad_start(self._width, "0"))
        if self.text == TIME_OF_DAY:
            is_read = is_read & texts.str.contains(_IS_TIME).fill_null(False).to_numpy()
        return clock, is_read

    def _cut_alike(self, texts: pl.Series) -> None:
        return None

    @property
    def _words(self) -> Mapping[str, Mapping[str, int]]:
        return _LOOSE_WORDS

    def _clock(self, fields: Mapping[str, Any]) -> tuple[WallTime, Any]:
        (shown, offset, has_offset), is_real = clock_from(fields, self.last_year)
        beyond = sum(fields.get(name, 0) for name in ("minute", "second", "fraction"))
        is_real = is_real & ((fields.get("hour", 0) < 24) | (beyond == 0))
        zone, sign = fields.get("zone", 0), 1 - 2 * fields.get("minus", 0)
        offset = offset + (zone > 0) * (zone - 1_440) * MINUTE
        return WallTime(shown * sign, offset, has_offset | (zone > 0)), is_real


class _Lengths:
    """A reader of durations such as `26:10:05`, `4:35`, `2h 50m`, `1 day, 2:00:00` and `PT90M`."""

    def read_one(self, text: str) -> WallTime | None:
        if re.search(_NO_LENGTH, text) or not (match := re.fullmatch(_LENGTH, text, re.ASCII)):
            return None
        parts = match.groupdict()
        is_negative = bool(parts.pop("minus"))
        fields = {name: float(part or 0) for name, part in parts.items()}
        return WallTime(int(self._microseconds(fields, is_negative)), 0, False)

    def read(self, texts: pl.Series) -> tuple[WallTime, np.ndarray]:
        parts = texts.str.extract_groups(_LENGTH).struct.unnest()
        minus = parts.drop_in_place("minus")
        fields = {x.name: x.cast(pl.Float64).fill_null(0).to_numpy() for x in parts}
        shown = self._microseconds(fields, minus.eq_missing("-").to_numpy()).astype(np.int64)
        is_read = (minus.is_not_null() & ~texts.str.contains(_NO_LENGTH)).fill_null(False)
        return WallTime(shown, np.zeros_like(shown), np.zeros(len(shown), bool)), is_read.to_numpy()

    def _microseconds(self, fields: Mapping[str, Any], is_negative: Any) -> Any:
        units = {"days": DAY, "hours": HOUR, "minutes": MINUTE, "seconds": SECOND}
        sizes = {name: np.rint(x * units[name.rpartition("_")[2]]) for name, x in fields.items()}
        clock = sum(size for name, size in sizes.items() if name.startswith("clock"))
        # As Python prints it, `-1 day, 23:00:00` is minus one hour: only the days have the sign.
        total = sum(sizes.values())
        return np.where(is_negative, 2 * clock * (fields["days"] > 0) - total, total)


class DateReader:
    """A reader of text in any of some formats. A year of two digits is at most `last_year`."""

    def __init__(self, formats: tuple[str, ...], last_year: int = LAST_YEAR) -> None:
        self._layouts: list[DateFormat | _Lengths] = []
        for text in formats:
            if text == DURATION:
                self._layouts.append(_Lengths())
            else:
                self._layouts += [DateFormat(text, last_year), _LooseFormat(text, last_year)]

    def read_one(self, text: str) -> WallTime | None:
        return next(filter(None, (layout.read_one(text) for layout in self._layouts)), None)

    def read(self, texts: pl.Series) -> tuple[WallTime, np.ndarray]:
        """Return the times, and which of the texts were read. `texts` must be `trimmed`."""
        clock, is_read = self._layouts[0].read(texts)
        for layout in self._layouts[1:]:
            if not len(rows := np.flatnonzero(~is_read & texts.is_not_null().to_numpy())):
                break
            clock, is_read = WallTime(*map(np.array, clock)), is_read.copy()
            more, is_read[rows] = layout.read(texts[rows])
            for whole, part in zip(clock, more, strict=True):
                whole[rows] = part
        return clock, is_read


reader_of = lru_cache(maxsize=256)(DateReader)


def is_undated(text: str) -> bool:
    """Return whether a trimmed text stands for a missing date."""
    return is_gap(text) or bool(re.fullmatch(_NO_DATE, text))


def are_undated(texts: pl.Series) -> pl.Series:
    return are_gaps(texts) | texts.str.contains(_NO_DATE)


class Readings(NamedTuple):
    """The formats that read every text, and a text that the last of the others could not read."""

    clocks: dict[str, WallTime]
    misfit: str | None


def try_formats(texts: pl.Series, formats: Sequence[str]) -> Readings:
    """Try each of the formats on `texts`, which must be `trimmed` and hold no gap.

    The first few texts are tried one by one, to rule most formats out cheaply.
    """
    clocks, misfit, reached = {}, None, -1
    first = texts.head(_FIRST_FEW).to_list()
    for layout in formats:
        reader = reader_of((layout,))
        place = next((n for n, text in enumerate(first) if not reader.read_one(text)), None)
        if place is None:
            clock, is_read = reader.read(texts)
            if is_read.all():
                clocks[layout] = clock
                continue
            place = int(is_read.argmin())
        if place > reached:
            misfit, reached = texts[place], place
    return Readings(clocks, misfit)


def order_of(layout: str) -> str:
    """Return the codes of a format's day, month and year. Formats of one order agree on a text."""
    return "".join(re.findall("(?<=%)[dmbYy]", layout))


def distinct_formats(formats: Iterable[str], example: str) -> list[str]:
    """Return one format of each order. If there are several, the dates are ambiguous."""
    kept: dict[str, str] = {}
    for layout in formats:
        is_exact = layout != DURATION and format_named(layout).read_one(example)
        if order_of(layout) not in kept or is_exact:
            kept[order_of(layout)] = layout
    return list(kept.values())


def has_short_year(layout: str) -> bool:
    return re.search("%-?[yD]", layout) is not None


def short_years(layout: str, shown: np.ndarray) -> tuple[int, ...]:
    """Return the years that were written, if the format gives them two digits."""
    if not has_short_year(layout):
        return ()
    return tuple(np.unique(parts_of(shown // MINUTE, ("year",))["year"] % 100).tolist())


def last_year_of(column: str, years: Sequence[int] = ()) -> tuple[int, bool]:
    """Return the latest year that two digits stand for in a column, and whether that is a guess.

    Nobody was born in the future. Other years are taken to lie close together, in the latest
    century in which they do not all lie far ahead.
    """
    today = date.today().year
    if _BIRTH.search(column):
        return today, False
    if not years:
        return LAST_YEAR, False
    gaps = np.diff([*years, years[0] + 100])
    span, last = 100 - int(gaps.max()), LAST_YEAR - (LAST_YEAR - years[int(gaps.argmax())]) % 100
    if span >= 90:
        return LAST_YEAR, True
    last -= 100 * (last - span > today + _PLANNED_YEARS)
    if last - span > LAST_YEAR - 100:
        return LAST_YEAR, last > today + _PLANNED_YEARS
    return int(np.clip(today + _PLANNED_YEARS, last, last - span + 99)), True
