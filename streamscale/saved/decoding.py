"""The decoder, which turns a manifest of any version into records.

Only listed records can be built, and each field is checked against its annotation. There, `Any`
means a number for each slot, and `object` means any value. No name from a file is ever imported,
and no user's class is called: see `StoredStep` and `CustomOf`.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import polars as pl

from streamscale.base.columns import frame_of
from streamscale.graph import Column
from streamscale.saved.encoding import decode_type, name_of
from streamscale.steps import Step
from streamscale.steps.blocks import EventTime
from streamscale.steps.protocol import BUILT_IN, StoredStep

_NESTED = (dict, list)
_SCALARS: dict[type, type] = {int: np.int64, float: np.float64}


class Decoder:
    """A decoder for the values of one manifest. `read` returns a member of the file."""

    def __init__(
        self, manifest: Mapping[str, Any], records: Mapping[str, type], read: Callable[[str], bytes]
    ) -> None:
        self._records, self._read = records, read
        self._pools = manifest.get("pools", [])
        self._columns = list(map(_column, manifest.get("columns", [])))
        self._tables: dict[str, pl.DataFrame] = {}
        self._pooled: dict[int, pl.Series] = {}
        self._shared: dict[str, Any] = {}

    def decode(self, encoded: Any, annotation: Any) -> Any:
        if not _test_for(annotation)(value := self._value(encoded)):
            raise _out_of_place(encoded)
        return value

    def _value(self, encoded: Any) -> Any:
        # A wide scaler has a million values. The commonest are spared the cost of a `match`.
        if type(encoded) is not dict:
            return tuple(map(self._value, encoded)) if type(encoded) is list else encoded
        if "type" in encoded:
            return self._record(encoded)
        if type(number := encoded.get("column")) is int and number >= 0 and len(encoded) == 1:
            return self._columns[number]
        match encoded:
            case {"custom_step": str(kind), "options": dict(options), "lost": list(lost)}:
                given = {key: self._value(item) for key, item in options.items()}
                return StoredStep(kind, given, tuple(map(str, lost)))
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"list": list(items)}:
                return list(map(self._value, items))
            case {"mapping": list(pairs)}:
                return dict(map(self._value, pairs))
            case {"item": column}:
                return self._series(column).item()
            case {"table": str(name)}:
                return self._table(name)
            case {"dtype": dtype}:
                return decode_type(dtype)
        # What was one object is one again, which saves memory now and work in a merge.
        if (key := repr(encoded)) not in self._shared:
            self._shared[key] = self._bulk(encoded)
        return self._shared[key]

    def _bulk(self, encoded: dict[str, Any]) -> Any:
        match encoded:
            case {"array": column}:
                numbers = self._numbers_of(column)
                return numbers.reshape(encoded.get("shape", len(numbers)))
            case {"step": str(name), "options": dict(options)}:
                step = _step(name, {key: self._value(item) for key, item in options.items()})
                step = step.guessing(self.decode(encoded.get("guessed_time"), EventTime | None))
                return step.bare(self.decode(encoded.get("context", []), tuple[Column, ...]))
            case {"series": column}:
                return self._series(column)
            case {"frame": list(columns)}:
                names, parts = zip(*columns, strict=True)
                return frame_of(names, map(self._series, parts))
        raise ValueError(f"{str(encoded)[:60]} is not known")

    def _record(self, encoded: dict[str, Any]) -> Any:
        record = self._records[encoded["type"]]
        tests, given = _tests_of(record), {}
        for field, item in encoded.items():
            if field == "type":
                continue
            test, value = tests[field], self._value(item) if type(item) in _NESTED else item
            if test is _is_per_slot and type(value) in _SCALARS:  # A statistic of a single slot.
                value = _SCALARS[type(value)](value)
            elif not test(value):
                raise _out_of_place(item)
            given[field] = value
        return record(**given)

    def _numbers_of(self, column: Any) -> np.ndarray:
        match column:
            case {"dtype": "Int64", "values": list(values)} if set(map(type, values)) <= {int}:
                return _frozen(np.array(values, np.int64))
        series = self._series(column)
        if type(series.dtype) not in (pl.Int64, pl.Float64) or series.has_nulls():
            raise ValueError("an array must hold 64-bit numbers")
        return series.to_numpy()

    def _series(self, column: Any) -> pl.Series:
        match column:
            case str():
                return self._table(column).to_series()
            case {"pool": int(pool), "start": int(start), "length": int(length)}:
                if (pooled := self._pooled.get(pool)) is None:
                    pooled = self._pooled[pool] = self._table(self._pools[pool]).to_series()
                if not 0 <= start <= start + length <= len(pooled):
                    raise ValueError("a series lies outside its pool")
                return pooled.slice(start, length)
        dtype = decode_type(column["dtype"])
        if dtype.is_nested():
            raise ValueError("a series must be flat")
        return pl.Series("values", self._value(column["values"]), dtype)

    def _table(self, name: str) -> pl.DataFrame:
        if name not in self._tables:
            content = self._read(name)
            if name_of(content) != name:
                raise ValueError(f"{name} does not match its checksum")
            self._tables[name] = pl.read_parquet(content)
        return self._tables[name]


def _column(entry: list[Any]) -> Column:
    name, dtype, role, made_by = entry
    if not (type(name) is type(made_by) is str and _tests_of(Column)["role"](role)):
        raise _out_of_place(entry)
    return Column(name, decode_type(dtype), role, made_by)


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _out_of_place(encoded: Any) -> ValueError:
    return ValueError(f"{str(encoded)[:60]} is out of place")


def _step(name: str, options: dict[str, Any]) -> Step:
    """Return one of our steps, or else a `StoredStep`.

    Version 1 did not mark users' steps. They show by a name or an option that we lack.
    """
    kind = BUILT_IN.get(name)
    if kind is None or not kind.takes_options(options):
        return StoredStep(name, options)
    step: Step = kind(**options)
    return step


@cache
def _tests_of(record: type) -> dict[str, Callable[[Any], bool]]:
    return {field: _test_for(annotation) for field, annotation in get_type_hints(record).items()}


def _is_per_slot(value: Any) -> bool:
    return value is None or isinstance(value, (np.generic, np.ndarray))


@cache
def _test_for(annotation: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if hasattr(origin or annotation, "__value__"):  # An alias, as NDArray is in newer NumPy.
        return _test_for((origin or annotation).__value__)
    if annotation is Any:
        return _is_per_slot
    if annotation is int:
        return lambda value: type(value) is int and abs(value) < 2**63
    if annotation is float:
        return lambda value: type(value) in (int, float) and abs(value) < math.inf
    if origin is Literal:
        return lambda value: isinstance(value, str) and value in arguments
    if origin in (Union, UnionType):
        if all(get_origin(kind) is None and kind not in (Any, int, float) for kind in arguments):
            return lambda value: isinstance(value, arguments)
        tests = list(map(_test_for, arguments))
        return lambda value: any(test(value) for test in tests)
    if origin is tuple:
        is_item = _test_for(arguments[0])
        return lambda value: type(value) is tuple and all(map(is_item, value))
    if origin in (dict, Mapping):
        is_key, is_item = map(_test_for, arguments)
        return lambda value: (
            isinstance(value, dict)
            and all(map(is_key, value))
            and all(map(is_item, value.values()))
        )
    return lambda value: isinstance(value, origin or annotation)
