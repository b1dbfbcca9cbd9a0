"""Operations as plain Python functions, for one record at a time."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_float
from decimal import Decimal
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends import normal
from streamscale.backends.polars import name_clash, unknown_category
from streamscale.core.columns import is_sequence, require
from streamscale.core.errors import DataError, UsageError, shown
from streamscale.core.sequences import uneven_lengths

Record: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[[Any], Any]
Stage: TypeAlias = Callable[[Any, Record], Any]  # Of a value, and the record that it is in.
Writer: TypeAlias = Callable[[Any, Record, dict[str, Any]], None]


def compile_tracks(tracks: Sequence[op.Track]) -> Callable[[Record], dict[str, Any]]:
    writers = {track.column: _writer(track) for track in tracks}
    needed = frozenset([*writers, *(key for track in tracks for key in track.group_keys)])
    made = {name for track in tracks for name in track.outputs} - writers.keys()

    def transform(record: Record) -> dict[str, Any]:
        if not hasattr(record, "keys"):
            raise UsageError(
                f"transform_row takes a mapping from names to values, not {shown(record)}."
            )
        if not needed.issubset(record.keys()):
            require(sorted(needed), list(map(str, record.keys())), "the record")
        if made and not made.isdisjoint(record.keys()):
            raise name_clash(sorted(made.intersection(record.keys())))
        result: dict[str, Any] = {}
        for name, value in record.items():
            if name in writers:
                writers[name](value, record, result)
            else:
                result[name] = value
        return result

    return transform


def _writer(track: op.Track) -> Writer:
    name, last = track.column, track.operations[-1]
    stages: list[tuple[Stage, str | None]] = []
    for number, operation in enumerate(track.operations):
        before = track.operations[number - 1] if number else None
        may_be_no_float = isinstance(before, op.Fill | op.Lookup | op.Bucket | None)
        if isinstance(operation, op.Fill):
            stages.append((_fill(name, operation), operation.indicator))
        elif isinstance(operation, op.Lookup):
            stages.append((_lookup(name, operation), None))
        elif not isinstance(operation, op.Indicators):
            stages.append((_arithmetic(track, operation, converts=may_be_no_float), None))
    if track.rounding is not None and (track.rounding == pl.Float32 or isinstance(last, op.Fill)):
        stages.append((_over(track, _to_float32 if track.rounding == pl.Float32 else float), None))
    hot = dict(last.named()) if isinstance(last, op.Indicators) else None
    zeros = dict.fromkeys((hot or {}).values(), 0)

    def write(value: Any, record: Record, result: dict[str, Any]) -> None:
        flag = None
        for stage, indicator in stages:
            if indicator:
                flag = {indicator: int(_is_missing(value))}
            value = stage(value, record)
        if hot is None:
            result[name] = value
        else:
            result.update(zeros)
            if value in hot:
                result[hot[value]] = 1
        if flag:
            result.update(flag)

    return write


def _is_missing(value: Any) -> bool:
    try:
        return bool(value is None or value != value)
    except TypeError:  # pandas' NA will not say whether it equals itself.
        return True


def _to_float32(value: float) -> float:
    return c_float(value).value


def _to_float(column: str, value: Any) -> float | None:
    if type(value) is int or (isinstance(value, Number) and not isinstance(value, bool | complex)):
        try:
            return float(value)  # type: ignore[arg-type]
        except OverflowError:
            pass
    elif value is None or (not isinstance(value, Iterable) and _is_missing(value)):
        return None
    raise DataError(f"Column {column!r} needs a number, not {value!r}. Convert it first.")


def _over(track: op.Track, function: Function) -> Stage:
    """Apply to a value, or to each element; None stays None."""
    if is_sequence(track.dtype):
        return lambda row, _: (
            None if row is None else [None if x is None else function(x) for x in row]
        )
    return lambda x, _: None if x is None else function(x)


def _arithmetic(track: op.Track, operation: op.Operation, *, converts: bool) -> Stage:
    column = track.column
    if isinstance(operation, op.Affine) and operation.keyed is not None:
        stage = _keyed(track, operation)
    else:
        stage = _over(track, _function(operation))
    if not converts:
        return stage
    if not is_sequence(track.dtype):
        return lambda x, record: stage(x if type(x) is float else _to_float(column, x), record)

    def of_list(row: Any, record: Record) -> Any:
        if row is not None and (isinstance(row, str | bytes) or not isinstance(row, Iterable)):
            raise DataError(f"Column {column!r} needs a list of numbers, not {row!r}.")
        return None if row is None else stage([_to_float(column, x) for x in row], record)

    return of_list


def _function(operation: op.Operation) -> Function:
    match operation:
        case op.Affine(center, scale):
            return lambda x: (x - center) / scale
        case op.Stretch(width, start):
            return lambda x: x * width + start
        case op.Clamp(lower, upper):
            low, high = -math.inf if lower is None else lower, math.inf if upper is None else upper
            return lambda x: low if x < low else high if x > high else x
        case op.SignedLog():
            return lambda x: math.copysign(math.log1p(abs(x)), x)
        case op.Interpolate():
            return _interpolation(*(part.tolist() for part in operation.segments()))
        case op.Probit():
            return _probit
        case op.Bucket():
            edges = operation.edges.tolist()
            return lambda x: None if math.isnan(x) else bisect_right(edges, x)
    raise AssertionError(operation)


def _interpolation(
    knots: list[float], at: list[float], after: list[float], slopes: list[float]
) -> Function:
    def level(x: float) -> float:
        if not math.isfinite(x):
            return x
        if not knots[0] < x <= knots[-1]:
            return float(x > knots[-1])
        knot = bisect_right(knots, x) - 1
        return at[knot] if x == knots[knot] else after[knot] + (x - knots[knot]) * slopes[knot]

    return level


def _probit(level: float) -> float:
    if not math.isfinite(level):
        return level
    held = min(max(level, op.Probit.MARGIN), 1 - op.Probit.MARGIN)
    q = held - 0.5
    if abs(q) <= normal.CENTRAL_REACH:
        return float(normal.central(q))
    return math.copysign(normal.tail(math.sqrt(-math.log(min(held, 1 - held)))), q)


def _keyed(track: op.Track, affine: op.Affine) -> Stage:
    keyed = affine.keyed
    assert keyed is not None
    pairs = list(zip(keyed.centers.tolist(), keyed.scales.tolist(), strict=True))
    if keyed.keys is None:

        def by_position(row: Any, _: Record) -> Any:
            if row and len(row) != len(pairs):
                raise uneven_lengths(track.column, len(row), len(pairs))
            return row and [
                None if x is None else (x - center) / scale
                for x, (center, scale) in zip(row, pairs, strict=True)
            ]

        return by_position

    table, overall = dict(zip(keyed.keys.rows(), pairs, strict=True)), (affine.center, affine.scale)
    readers = [(name, _key_reader(name, dtype)) for name, dtype in keyed.keys.schema.items()]
    is_list = is_sequence(track.dtype)

    def by_group(value: Any, record: Record) -> Any:
        center, scale = table.get(tuple([read(record[name]) for name, read in readers]), overall)
        if is_list and value is not None:
            return [None if x is None else (x - center) / scale for x in value]
        return None if value is None else (value - center) / scale

    return by_group


def _key_reader(column: str, dtype: pl.DataType) -> Function:
    """A value as the key that Polars would compare, or None if it is missing."""
    kind = float if dtype.is_float() else dtype.to_python()
    is_numeric, is_float32 = dtype.is_numeric(), dtype == pl.Float32

    def read(value: Any) -> Any:
        if type(value) is kind and kind is not float:
            return value
        if isinstance(value, np.generic):
            value = pl.Series(np.array([value])).item()
        if not isinstance(value, list | dict | np.ndarray) and _is_missing(value):
            return None
        if is_numeric and isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            if kind is float:
                return _to_float32(float(value)) if is_float32 else float(value)
            return Decimal(repr(value)) if kind is Decimal and isinstance(value, float) else value
        if dtype == pl.Null or (not is_numeric and isinstance(value, kind) and dtype != pl.Date):
            return value
        raise DataError(
            f"Column {column!r} held {dtype} in the fit, not values such as {value!r}. Convert it "
            "first."
        )

    return read


def _fill(column: str, fill: op.Fill) -> Stage:
    value, dtype = fill.value.item(), fill.value.dtype
    read = _key_reader(column, dtype)
    return lambda x, _: value if (key := read(x)) is None else key


def _lookup(column: str, lookup: op.Lookup) -> Stage:
    known, codes = lookup.table()
    table = dict(zip(known.to_list(), codes.to_list(), strict=True))
    read = _key_reader(column, known.dtype)

    def code(value: Any, _: Record) -> int | None:
        key = read(value)
        found: int | None = table.get(key)
        if found is not None:
            return found
        if key is None and not lookup.missing_is_unknown:
            return lookup.missing_code
        if lookup.strict:
            raise unknown_category(column, value)
        return lookup.unknown_code

    return code
