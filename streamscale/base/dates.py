"""The calendar, the parsing of dates and times from text, and time zones.

Days count from 1970-01-01. In the arithmetic, years start in March, which puts the leap day last.

A format becomes one regular expression, which Polars runs on a column and Python on a record.
Polars' own parser would read `1/2/24` as the year 24, and forget the hour that an offset came with.

Polars holds just one named time zone for a column. A column's *hidden zone* is what it loses that
way: a fixed offset such as `+05:30`, or `SEVERAL`, or None if nothing is lost.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.columns import is_text, unnamed
from streamscale.errors import DataError, UsageError

SECOND = 1_000_000  # Times are in microseconds.
MINUTE, HOUR, DAY = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND

_DAYS_TO_1970 = 719_468  # From 0000-03-01.
_DAYS_IN_400_YEARS, _DAYS_IN_4_YEARS = 146_097, 1_461

ISO_DATE, TIME_OF_DAY = "%Y-%m-%d", "%H:%M:%S"
KNOWN_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in ("-", "/", ".", "")),
    *(
        mark.join([*order, year])
        for mark in "/-."
        for year in ("%Y", "%y")
        for order in (("%d", "%m"), ("%m", "%d"))
    ),
    *("%y-%m-%d", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%d%b%Y", "%Y-%b-%d"),
    *("%b %d, %Y", "%b %d %Y", "%a, %d %b %Y", "%a, %b %d, %Y", "%a %b %d %H:%M:%S %Y"),
    *("%a %b %d %H:%M:%S %z %Y", "%Y%m%dT%H%M%S", "%Y-%m", "%m/%Y", "%b %Y", "%b-%Y", TIME_OF_DAY),
    *(
        "%d %b %y",
        "%b %d %y",
        "%Y %b %d",
        "%Y %b",
        "%b-%y",
        "%Y/%m",
        "%Y%m%d%H%M%S",
        "%Y年%m月%d日",
        "%H:%M:%S %d %b %Y",
    ),
)
LAST_YEAR = 2068  # As in POSIX, this is the latest that a year of two digits stands for.

_BLANKS = " \t\r\n"
SPACE = "[ \u00a0\u202f]"
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
WORDS = {
    "month_name": {name: n for n, month in enumerate(_MONTHS, 1) for name in (month, month[:3])}
    | {"sept": 9},
    "half": {"am": 1, "pm": 2},
    "sign": {"+": 1, "-": -1, "z": 1, "utc": 1, "gmt": 1},
}
# A `~` is a leading zero, which may be left out unless another field comes just before.
FIELDS = {
    "Y": "(?P<year>[0-9]{4})",
    "y": "(?P<short_year>[0-9]{2})",
    "m": "(?P<month>1[0-2]|~[1-9])",
    "b": f"(?P<month_name>{'|'.join(sorted(WORDS['month_name'], key=len, reverse=True))})",
    "d": "(?P<day>3[01]|[12][0-9]|~[1-9])",
    "j": "(?P<dayofyear>[1-3][0-9]{2}|~[1-9][0-9]|~~[1-9])",
    "a": "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*",
    "H": "(?P<hour>2[0-3]|1[0-9]|~[0-9])",
    "M": "(?P<minute>[0-5][0-9])",
    "S": "(?P<second>[0-5][0-9]|60)",
    "f": "(?P<fraction>[0-9]{1,9})",
    "p": "(?P<half>[ap]m)",
    "z": "(?P<sign>z|utc|gmt|[+-])(?:(?P<offset_hour>[01][0-9]):?(?P<offset_minute>[0-5][0-9])?)?",
    "s": "(?P<epoch>-?[0-9]{1,11})",
    "%": "%",
}
FIELDS |= {alias: FIELDS[code] for alias, code in zip("BheAIklPZ", "bbdaHHHpz", strict=True)}
FIELDS[".f"] = f"(?:[.,]{FIELDS['f']})?"
_SHORTHANDS = {"%F": ISO_DATE, "%T": TIME_OF_DAY, "%D": "%m/%d/%y", "%R": "%H:%M"}
_TIME = "{H}:{M}(?::{S}{0})?(?:{1}*{p})?(?:{1}*{z})?".format(FIELDS[".f"], SPACE, **FIELDS)
_DEFAULTS = {"year": 1970, "month": 1, "day": 1}
_FIRST_FEW = 16

SEVERAL = "several"

_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")
_UTC = re.compile(r"(Etc/)?(UTC|GMT)|Z|tzutc\(\)|(UTC)?[+-]00:?00")


def days_of(year: Any, month: Any, day: Any) -> Any:
    """Return the days since 1970. Month 13 is January of the next year.

    >>> days_of(1970, 2, 1)
    31
    """
    months = year * 12 + month - 3
    years = months // 12
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365 + leap_days + (_rest(months, 12) * 153 + 2) // 5 + day - (_DAYS_TO_1970 + 1)


def date_of(days: Any) -> tuple[Any, Any, Any]:
    """Return the year, month and day.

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
    """Return those `parts` that a clock and calendar show, this many minutes after 1970 began."""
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


class WallTime(NamedTuple):
    """The time that a clock showed, and how far it was ahead of UTC, if the value said so.

    Each is a number or an array of them, in microseconds.
    """

    shown: Any
    offset: Any
    has_offset: Any


class DateFormat:
    """A parser for one format in `strptime` codes.

    A format with no time in it also reads a time that follows the date.
    """

    def __init__(self, text: str, last_year: int = LAST_YEAR) -> None:
        self.text, self.last_year = text, last_year
        pattern = _TIME if text == TIME_OF_DAY else "".join(pattern_fragments(text, FIELDS))
        if "<day>" in pattern and "<hour>" not in pattern and "<sign>" not in pattern:
            pattern += f"(?:(?:[T:_]|,?{SPACE}+){_TIME})?"
        self.pattern = f"(?i)^{pattern.replace('~', '0?')}$"
        try:
            self._regex = re.compile(self.pattern, re.ASCII)
        except re.error as error:
            raise UsageError(f"format={text!r} has the same field twice.") from error
        fields = set(self._regex.groupindex)
        self.has_date = not fields.isdisjoint({"year", "short_year", "epoch"})
        is_time = "hour" in fields and fields.isdisjoint({"month", "month_name", "day"})
        if not (self.has_date or is_time) or ("epoch" in fields and len(fields) > 1):
            raise UsageError(
                f"format={text!r} must have a year, as '%d/%m/%Y' does, or be a time of day, such "
                "as '%H:%M', or be '%s' alone."
            )
        if re.search("%-?[Il]", text) and "half" not in fields:
            raise UsageError(f"format={text!r} has a 12-hour clock, so it needs %p for AM or PM.")

    def read_one(self, text: str) -> WallTime | None:
        if not (match := self._regex.fullmatch(text.strip(_BLANKS))):
            return None
        fields = {name: self._number(name, x) for name, x in match.groupdict().items() if x}
        clock, is_real = self._clock(fields)
        return clock if is_real else None

    def read(self, texts: pl.Series) -> tuple[WallTime, np.ndarray]:
        """Return the times, and which of the texts were read. `texts` must be `trimmed`."""
        groups = self._cut_alike(texts)  # Where it applies, this saves 44%.
        if groups is None:
            groups = texts.str.extract_groups(self.pattern).struct.unnest()
        names = [field.name for field in groups if field.null_count() < len(texts)]
        fields = {
            field.name: field.to_numpy() for field in groups.select(map(self._numbers, names))
        }
        clock, is_real = self._clock(fields)
        is_read = groups.to_series().is_not_null().to_numpy() & is_real
        return WallTime(*(np.broadcast_to(part, len(texts)) for part in clock)), is_read

    def _cut_alike(self, texts: pl.Series) -> pl.DataFrame | None:
        """Return the fields by position if the texts differ only in digits, or else None."""
        first = texts.first(ignore_nulls=True)
        if not (isinstance(first, str) and (match := self._regex.fullmatch(first))):
            return None
        shape = "".join("[0-9]" if mark.isdigit() else _escaped(mark) for mark in first)
        if not all(texts.str.contains(pattern).all() for pattern in (f"^{shape}$", self.pattern)):
            return None
        spans = {name: match.span(name) for name, found in match.groupdict().items() if found}
        return pl.DataFrame({name: texts.str.slice(a, b - a) for name, (a, b) in spans.items()})

    @property
    def _words(self) -> Mapping[str, Mapping[str, int]]:
        """The number for each word, in the fields that hold words. Any other word is 0."""
        return WORDS

    def _number(self, field: str, text: str) -> int:
        if words := self._words.get(field):
            return words.get(text.lower(), 0)
        return int(text[:6].ljust(6, "0") if field == "fraction" else text)

    def _numbers(self, field: str) -> pl.Expr:
        text = pl.col(field)
        if words := self._words.get(field):
            text = text.str.to_lowercase().replace_strict(words, default=None)
        elif field == "fraction":
            text = text.str.head(6).str.pad_end(6, "0")
        return text.cast(pl.Int64).fill_null(0)

    def _clock(self, fields: Mapping[str, Any]) -> tuple[WallTime, Any]:
        return clock_from(fields, self.last_year)


format_named = lru_cache(maxsize=256)(DateFormat)


def trimmed(values: pl.Series) -> pl.Series:
    """Return values as text, with null for a blank. A reader may take 20240131 for a number."""
    values = unnamed(values)
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return values.cast(pl.String).str.strip_chars(_BLANKS).replace("", None)


def trimmed_one(value: object) -> str:
    return str(value).strip(_BLANKS) if isinstance(value, str) else str(value).removesuffix(".0")


def formats_of(texts: pl.Series) -> list[str]:
    """Return the formats that read every text. If there are several, the dates are ambiguous.

    >>> formats_of(pl.Series(["01/02/2024", None, "13/02/2024 08:30"]))
    ['%d/%m/%Y']
    """
    present = trimmed(texts).drop_nulls() if is_text(texts.dtype) else texts.clear()
    first = present.head(_FIRST_FEW).to_list()  # These rule most formats out cheaply.
    likely = (x for x in map(format_named, KNOWN_FORMATS) if first and all(map(x.read_one, first)))
    return [layout.text for layout in likely if layout.read(present)[1].all()]


def offset_of(zone: str | None) -> int | None:
    """Return a zone's offset in microseconds, or None if it is not a fixed offset.

    >>> offset_of("-00:01"), offset_of("Europe/Berlin")
    (-60000000, None)
    """
    if not (match := _OFFSET.fullmatch(zone or "")):
        return None
    return int(f"{match[1]}1") * (int(match[2]) * HOUR + int(match[3]) * MINUTE)


def hidden_in_types(dtypes: Iterable[pa.DataType]) -> str | None:
    """Return the hidden zone of a column that has these types in its files or batches."""
    plain = (dtype.value_type if pa.types.is_dictionary(dtype) else dtype for dtype in dtypes)
    zones = _distinct(dtype.tz for dtype in plain if pa.types.is_timestamp(dtype) and dtype.tz)
    if len(zones) > 1:
        return SEVERAL
    return next(filter(offset_of, zones), None)


def hidden_in_pandas(column: Any) -> str | None:
    """Return a pandas column's hidden zone. Arrow gives all datetimes the zone of the first."""
    from pandas.api.types import infer_dtype

    if column.dtype == object:
        if infer_dtype(column, skipna=True) != "datetime":
            return None
        column = column.dropna()
        if len(_distinct(map(str, map(attrgetter("tzinfo"), column.to_numpy())))) > 1:
            return SEVERAL
    return hidden_in_types([pa.array(column.iloc[:1], from_pandas=True).type])


def lost_zone(column: str, hidden: str, reader: str) -> DataError:
    held = "values in several time zones" if hidden == SEVERAL else f"the fixed offset {hidden}"
    return DataError(
        f"Column {column!r} has {held}, so {reader} would not see the times that its clocks show. "
        "Convert it to one named zone (pandas: pd.to_datetime(column, utc=True).dt.tz_convert"
        "('Asia/Kolkata')), or give Dates the values as text with their offsets (astype(str))."
    )


def _rest(number: Any, divisor: int) -> Any:
    return number - number // divisor * divisor


def pattern_fragments(text: str, fields: Mapping[str, str]) -> Iterator[str]:
    spelled = re.sub("%.", lambda code: _SHORTHANDS.get(code[0], code[0]), text)
    follows_field = False
    for code, literal in re.findall(r"%[-:#]?(\.?[369]?.?)|( +|.)", spelled, re.DOTALL):
        if literal:
            yield f"{SPACE}+" if literal[0] == " " else _escaped(literal)
        elif field := fields.get(re.sub("[369]", "", code)):
            yield field.replace("~", "0") if follows_field else field
        else:
            known = " ".join(f"%{code}" for code in "YymbdjaHIMSfpzs")
            raise UsageError(f"format={text!r} has %{code}, which is not among {known}.")
        follows_field = not literal


def _escaped(character: str) -> str:
    return rf"\x{ord(character):02x}" if character.isascii() else character


def clock_from(fields: Mapping[str, Any], last_year: int) -> tuple[WallTime, Any]:
    """Return the time of some fields, and whether it exists. Fields are numbers or arrays."""

    def field(name: str) -> Any:
        return fields.get(name, _DEFAULTS.get(name, 0))

    year = (
        last_year - (last_year - field("short_year")) % 100
        if "short_year" in fields
        else field("year")
    )
    month = fields.get("month_name", field("month"))
    days = days_of(year, month, fields.get("dayofyear", field("day")))
    is_real = days < days_of(year, 13 if "dayofyear" in fields else month + 1, 1)
    hour, half = field("hour"), field("half")
    if "half" in fields:
        is_real &= (half == 0) | (hour <= 12)
        hour = hour + 12 * ((half == 2) & (hour < 12)) - 12 * ((half == 1) & (hour == 12))
    seconds = field("second") + field("epoch")
    shown = days * DAY + hour * HOUR + field("minute") * MINUTE + seconds * SECOND
    offset = field("sign") * (field("offset_hour") * HOUR + field("offset_minute") * MINUTE)
    return WallTime(shown + field("fraction"), offset, field("sign") != 0), is_real


def _distinct(zones: Iterable[str]) -> set[str]:
    return {"UTC" if _UTC.fullmatch(zone) else zone for zone in set(zones)}
