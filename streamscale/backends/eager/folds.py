"""The hash that puts each row in a fold, and the kernels that use folds or times in their place.

The hash goes by what a value means, so a row keeps its fold when another reader gives its columns
other types: numbers of any width, and numbers, booleans and dates that are held as text. Saved
scalers depend on it, so it must never change.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from itertools import zip_longest
from numbers import Number
from typing import Any, TypeAlias

import mmh3
import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.backends.eager.tables import shared_index
from streamscale.backends.eager.values import Numbers, Value, as_numbers, as_series
from streamscale.base.arrays import Array
from streamscale.base.arrow import contiguous
from streamscale.base.category_text import murmur3
from streamscale.base.columns import is_text, unnamed
from streamscale.base.dates import DAY, ISO_DATE, SECOND, date_of, days_of, format_named, trimmed
from streamscale.base.keys import RowIndex, dense_codes, words_of
from streamscale.base.loops import mix_bits

_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_WORDS = {
    **dict.fromkeys(("false", "False", "FALSE"), 0.0),
    **dict.fromkeys(("true", "True", "TRUE"), 1.0),
    # pandas reads these as missing, even among other text.
    **dict.fromkeys(("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"), np.nan),
}
_MAY_BE_DATE = r"^([0-9]{1,4}[-/. ][0-9A-Za-z]+[-/. ]|[A-Za-z]{3,9} [0-9]{1,2},? )[0-9]"
_DATE_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(
        mark.join([*order, year])
        for mark in "/-."
        for year in ("%Y", "%y")
        for order in (("%d", "%m"), ("%m", "%d"))
    ),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y"),
)
_MICROSECOND = timedelta(microseconds=1)
FARTHEST_INSTANT = 2**62

# The bits of each row; or of each distinct value, with each row's place among those.
_Bits: TypeAlias = tuple[Array, Array | None]


def folds_of(
    columns: Iterable[pl.Series], count: int, precisions: Sequence[pl.DataType] = ()
) -> Array:
    """Return each row's fold. A column's numbers are first rounded to its type in `precisions`.

    Scalers in the first two formats have no `precisions`, and hash each value as its type has it.
    """
    pairs = zip_longest(columns, precisions)
    return _mixed((_column_bits(unnamed(x), precision) for x, precision in pairs), count)


def fold_of(values: Sequence[object], count: int, precisions: Sequence[pl.DataType] = ()) -> int:
    """Return the fold that `folds_of` gives one row, with no call to Polars. None is missing."""
    bits = np.array([_value_bits(*pair) for pair in zip_longest(values, precisions)], np.uint64)
    return int(_mixed(((own, None) for own in bits[:, None]), count)[0])


def fold(operation: op.Fold, *values: Value) -> Numbers:
    return Numbers(folds_of(list(map(as_series, values)), operation.count, operation.precisions))


class FoldMapper:
    """The kernel of `FoldMap`."""

    def __init__(self, operation: op.FoldMap) -> None:
        self.operation = operation

    @cached_property
    def _index(self) -> RowIndex:
        return shared_index(self.operation.keys)

    def __call__(self, category: Value, fold: Value) -> Numbers:
        slots = self._index.find([as_series(category)])
        found = self.operation.values[slots, as_numbers(fold).values]
        return Numbers(np.where(slots < 0, self.operation.default, found))


class PastMapper:
    """The kernel of `PastMap`."""

    def __init__(self, operation: op.PastMap) -> None:
        self.operation = operation

    @cached_property
    def _index(self) -> RowIndex:
        return shared_index(self.operation.keys)

    def __call__(self, category: Value, ticks: Value) -> Numbers:
        times = as_series(ticks)
        known = self.operation.known_at(times.fill_null(0).to_numpy())
        known[times.is_null().to_numpy()] = 0
        found = self.operation.at(self._index.find([as_series(category)]), known)
        return Numbers(found, nulls if (nulls := np.isnan(found)).any() else None)


def blocks(operation: op.Blocks, instants: Value) -> Numbers:
    times = as_series(instants).fill_null(operation.lasts[0]).to_numpy()
    return Numbers(np.searchsorted(operation.lasts, times).astype(np.int32))


def instant(operation: op.Instant, value: Value) -> pl.Series:
    values = unnamed(as_series(value))
    if values.dtype in (pl.Date, pl.Datetime):
        return values.dt.epoch("us") // SECOND
    found, is_read = np.zeros(len(values), np.int64), np.zeros(len(values), bool)
    if not (is_text(values.dtype) or values.dtype.is_numeric()):
        return pl.Series(dtype=pl.Int64).clear(len(values))
    if operation.format is None:
        numbers = values if values.dtype.is_numeric() else trimmed(values)
        floats = numbers.cast(pl.Float64, strict=False).to_numpy()
        is_read = abs(floats) < FARTHEST_INSTANT
        found[is_read] = np.floor(floats[is_read])
    else:
        texts = trimmed(values)
        for layout in map(format_named, dict.fromkeys([operation.format, ISO_DATE])):
            if len(rows := np.flatnonzero(texts.is_not_null().to_numpy() & ~is_read)):
                clock, is_read[rows] = layout.read(texts[rows])
                found[rows] = (clock.shown - clock.offset) // SECOND
    return pl.Series(found).set(pl.Series(~is_read), None)


def _mixed(columns: Iterable[_Bits], count: int) -> Array:
    state: Any = None
    for bits, places in columns:
        if state is None:
            state = np.zeros(len(bits if places is None else places), np.uint64)
        mix_bits(state, bits, places)
    folds: Array = (((state >> 32) * np.uint64(count)) >> 32).astype(np.int32)
    return folds


def _column_bits(values: pl.Series, precision: pl.DataType | None) -> _Bits:
    if is_text(values.dtype) and precision is not None:
        words, places = words_of(values)
        return _text_bits(words, precision), places
    if values.dtype.is_integer() and (dense := dense_codes(values)):
        return _plain_bits(dense[0], precision), dense[1]
    return _plain_bits(values, precision), None


def _plain_bits(values: pl.Series, precision: pl.DataType | None) -> Array:
    """Return 64 bits for each value. A missing value of any type gives 0."""
    dtype = values.dtype
    if is_text(dtype) or dtype == pl.Binary:
        return murmur3(values).view(np.uint32).astype(np.uint64)
    if dtype in (pl.Date, pl.Datetime):
        instants = values.dt.epoch("us")
        bits = _instant_bits(instants.fill_null(0).to_numpy(), precision)
        return bits * instants.is_not_null().to_numpy() if instants.has_nulls() else bits
    if dtype.is_temporal():
        values, precision = values.cast(pl.Duration("us")).to_physical(), None
    return _number_bits(contiguous(values.cast(pl.Float64), np.float64), precision)


def _text_bits(texts: pl.Series, precision: pl.DataType) -> Array:
    bits = murmur3(texts).view(np.uint32).astype(np.uint64)
    if len(rows := texts.str.contains(_NUMBER).arg_true()):
        bits[rows] = _number_bits(texts[rows].cast(pl.Float64).to_numpy(), precision)
    if len(rows := texts.is_in(list(_WORDS)).arg_true()):
        bits[rows] = _number_bits(texts[rows].replace_strict(_WORDS).to_numpy(), precision)
    rows = texts.str.contains(_MAY_BE_DATE).arg_true()
    for layout in map(format_named, _DATE_FORMATS):
        if rows.is_empty():
            break
        if len(matched := rows.filter(texts[rows].str.contains(layout.pattern))):
            clock, is_read = layout.read(texts[matched])
            read = matched.to_numpy()[is_read]
            bits[read] = _instant_bits((clock.shown - clock.offset)[is_read], precision)
            rows = pl.Series(np.setdiff1d(rows, read, assume_unique=True))
    return bits


def _value_bits(value: Any, precision: pl.DataType | None) -> Any:
    match value:
        case None:
            return 0
        case str() if precision is not None and (meant := _meaning(value)) is not None:
            return _value_bits(meant, precision)
        case str() | bytes():
            return mmh3.hash(value, signed=False)
        case datetime():
            start = datetime(1970, 1, 1, tzinfo=None if value.utcoffset() is None else UTC)
            return _instant_bits((value - start) // _MICROSECOND, precision)
        case date():
            return _instant_bits(days_of(value.year, value.month, value.day) * DAY, precision)
        case np.datetime64():
            return _instant_bits(value.astype("M8[us]").astype(np.int64), precision)
        case time():
            value = datetime.combine(date.min, value, None) - datetime.min
            return _value_bits(value, precision)
        case timedelta() | np.timedelta64():
            return _number_bits(value // _MICROSECOND, None)
        case Number() | np.bool_():
            return _number_bits(float(value), precision)  # type: ignore[arg-type]
    return _value_bits(str(value), precision)


def _meaning(text: str) -> float | np.datetime64 | None:
    """Return the number or the instant that a text spells, if it spells one."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.match(_MAY_BE_DATE, text) and text == text.rstrip():
        for layout in map(format_named, _DATE_FORMATS):
            if clock := layout.read_one(text):
                return np.datetime64(clock.shown - clock.offset, "us")
    return _WORDS.get(text)


def _instant_bits(microseconds: Any, precision: pl.DataType | None) -> Array:
    """Return the bits of instants, without their fractions of a second.

    The day and the month may be swapped, since text does not always tell which is which.
    """
    if precision is None:
        return _number_bits(microseconds, None)
    year, month, day = date_of(microseconds // DAY)
    days = (year * 32 + np.minimum(month, day)) * 32 + np.maximum(month, day)
    return _number_bits(days * (DAY // SECOND) + microseconds % DAY // SECOND, None)


@np.errstate(over="ignore", invalid="ignore")
def _number_bits(numbers: Any, precision: pl.DataType | None) -> Array:
    numbers = np.asarray(numbers, np.float64)
    if precision == pl.Float32:
        numbers = numbers.astype(np.float32).astype(np.float64)
    return np.where(np.isnan(numbers), np.uint64(0), ~(numbers + 0.0).view(np.uint64))
