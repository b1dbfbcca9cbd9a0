"""Records from a manifest of any version.

Only listed records can be built, each field is checked against its annotation, and no name from a
file is ever imported. Nor is a user's class called: see `StoredStep`.
"""

import io
import math
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import polars as pl

from streamscale.core.columns import frame_of
from streamscale.operations import Column
from streamscale.saved.encoding import name_of
from streamscale.saved.types import decode_type
from streamscale.steps import Step
from streamscale.steps.derive import Derive
from streamscale.steps.registry import BUILT_IN
from streamscale.steps.stored import StoredStep


class Decoder:
    """`read` gives a member of the file."""

    def __init__(
        self, manifest: Mapping[str, Any], records: Mapping[str, type], read: Callable[[str], bytes]
    ) -> None:
        self._records, self._read = records, read
        self._pools = manifest.get("pools", [])
        self._columns = [
            self._build(
                Column, {"name": name, "dtype": {"dtype": dtype}, "role": role, "made_by": by}
            )
            for name, dtype, role, by in manifest.get("columns", [])
        ]
        self._tables: dict[str, pl.DataFrame] = {}
        self._shared: dict[str, Any] = {}

    def decode(self, encoded: Any, annotation: Any) -> Any:
        value = self._value(encoded)
        if annotation is Any and type(value) in (int, float):  # A statistic of a single slot.
            value = np.int64(value) if isinstance(value, int) else np.float64(value)
        if not _test_for(annotation)(value):
            raise ValueError(f"{str(encoded)[:60]} is out of place")
        return value

    def _value(self, encoded: Any) -> Any:
        if not isinstance(encoded, list | dict):
            return encoded
        match encoded:
            case list():
                return tuple(map(self._value, encoded))
            case {"column": int(number)} if len(encoded) == 1 and number >= 0:
                return self._columns[number]
            case {"type": str(name)}:
                given = {field: item for field, item in encoded.items() if field != "type"}
                return self._build(self._records[name], given)
            case {"step": str(name), "options": dict(options)}:
                step = _step(name, {key: self._value(item) for key, item in options.items()})
                return step.bare(self.decode(encoded.get("context", []), tuple[Column, ...]))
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
                series = self._series(column)
                if series.dtype not in (pl.Int64, pl.Float64) or series.has_nulls():
                    raise ValueError("an array must hold 64-bit numbers")
                return series.to_numpy().reshape(encoded.get("shape", len(series)))
            case {"series": column}:
                return self._series(column)
            case {"frame": list(columns)}:
                names, parts = zip(*columns, strict=True)
                return frame_of(names, map(self._series, parts))
        raise ValueError(f"{str(encoded)[:60]} is not known")

    def _build(self, record: type, given: dict[str, Any]) -> Any:
        annotations = _annotations(record)
        return record(**{key: self.decode(item, annotations[key]) for key, item in given.items()})

    def _series(self, column: Any) -> pl.Series:
        match column:
            case str():
                return self._table(column).to_series()
            case {"pool": int(pool), "start": int(start), "length": int(length)}:
                pooled = self._table(self._pools[pool]).to_series()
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
            self._tables[name] = pl.read_parquet(io.BytesIO(content)).rechunk()
        return self._tables[name]


def _step(name: str, options: dict[str, Any]) -> Step:
    """Version 1 did not mark users' steps. They show by a name or an option that we lack."""
    kind = BUILT_IN.get(name)
    if kind is None or (kind is not Derive and options.keys() - kind.defaults().keys()):
        return StoredStep(name, options)
    step: Step = kind(**options)
    return step


@cache
def _annotations(record: type) -> dict[str, Any]:
    return get_type_hints(record)


@cache
def _test_for(annotation: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda value: value is None or isinstance(value, np.generic | np.ndarray)
    if annotation is int:
        return lambda value: type(value) is int and abs(value) < 2**63
    if annotation is float:
        return lambda value: type(value) in (int, float) and abs(value) < math.inf
    if origin is Literal:
        return lambda value: isinstance(value, str) and value in arguments
    if origin in (Union, UnionType):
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
