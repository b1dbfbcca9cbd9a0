"""The state's records as JSON, with their bulk in Parquet tables.

Only the records listed here can be built, each field is checked against its annotation, and no
name from a file is ever imported. Their names and fields are the file format: see the docs
before changing one.
"""

import io
import json
import math
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from hashlib import sha256
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import polars as pl

from streamscale import operations
from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.centroids import Centroids
from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.fitting.ledger import Ledger
from streamscale.fitting.request import Request
from streamscale.fitting.state import FittedColumn, Settings, Stage, State, Tap
from streamscale.saved.types import decode_type, encode_type
from streamscale.steps import KINDS, Step
from streamscale.steps.auto import Leave
from streamscale.steps.base import Counting

_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in (
        *(State, Settings, FittedColumn, Stage, Tap, Request, Counting, Ledger),
        *(Summary, Tally, Moments, Extrema, TDigest, Centroids, Vocabulary),
        *(*get_args(operations.Operation), operations.Keyed, operations.Track),
    )
}
_STEPS = {**KINDS, Leave.name: Leave}
_INLINE = 32  # Arrays and series up to this long stand in the manifest.


def digest_of(value: object) -> str:
    """A short name for a value's content. Tables are named by theirs, so the JSON covers them."""
    return sha256(json.dumps(Encoder().encode(value)).encode()).hexdigest()[:32]


class Encoder:
    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic() | np.ndarray(ndim=0):
                return self.encode(value.item())
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case tuple() | list():
                return [self.encode(item) for item in value]
            case np.ndarray():
                return {"array": self._column(pl.Series(value))}
            case pl.Series():
                return {"series": self._column(value)}
            case pl.DataFrame():
                return {"table": self._table(value)}
            case pl.DataType():
                return {"dtype": encode_type(value)}
            case Step():
                options = {name: self.encode(option) for name, option in value.options.items()}
                return {"step": value.name, "options": options}
        return self._record(value)

    def _record(self, record: Any) -> dict[str, Any]:
        name = type(record).__name__
        assert name in _RECORDS, record
        # A field at its default of None is left out, which keeps the manifest short.
        kept = [
            f.name
            for f in fields(record)
            if getattr(record, f.name) is not None or f.default is not None
        ]
        return {"type": name} | {field: self.encode(getattr(record, field)) for field in kept}

    def _column(self, values: pl.Series) -> Any:
        if len(values) <= _INLINE and values.dtype in (pl.String, pl.Int64, pl.Float64, pl.Boolean):
            return {"dtype": encode_type(values.dtype), "values": self.encode(values.to_list())}
        return self._table(values.to_frame("values"))

    def _table(self, table: pl.DataFrame) -> str:
        buffer = io.BytesIO()
        table.rechunk().write_parquet(
            buffer, compression_level=1, statistics=False, row_group_size=1 << 19
        )
        content = buffer.getvalue()
        self.members[name := _name_of(content)] = content
        return name


class Decoder:
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read
        self._tables: dict[str, pl.DataFrame] = {}

    def decode(self, encoded: Any, annotation: Any) -> Any:
        value = self._value(encoded)
        if annotation is Any and type(value) in (int, float):  # A statistic of a single slot.
            value = np.int64(value) if isinstance(value, int) else np.float64(value)
        if not _conforms(value, annotation):
            raise ValueError(f"{str(encoded)[:60]} is out of place")
        return value

    def _value(self, encoded: Any) -> Any:
        match encoded:
            case list():
                return tuple(map(self._value, encoded))
            case {"type": str(name)}:
                return self._record(_RECORDS[name], encoded)
            case {"step": str(name), "options": dict(options)}:
                kind: Any = _STEPS[name]
                return kind(**{key: self._value(item) for key, item in options.items()})
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"array": column}:
                series = self._column(column)
                if series.dtype not in (pl.Int64, pl.Float64) or series.has_nulls():
                    raise ValueError("an array must hold 64-bit numbers")
                return series.to_numpy()
            case {"series": column}:
                return self._column(column)
            case {"table": str(name)}:
                return self._table(name)
            case {"dtype": dtype}:
                return decode_type(dtype)
            case dict():
                raise ValueError(f"{str(encoded)[:60]} is not known")
        return encoded

    def _record(self, record: type, encoded: dict[str, Any]) -> Any:
        annotations = _annotations(record)
        given = {key: item for key, item in encoded.items() if key != "type"}
        return record(**{key: self.decode(item, annotations[key]) for key, item in given.items()})

    def _column(self, column: Any) -> pl.Series:
        if isinstance(column, str):
            return self._table(column).to_series()
        dtype = decode_type(column["dtype"])
        if dtype.is_nested():
            raise ValueError("a series must be flat")
        return pl.Series("values", self._value(column["values"]), dtype)

    def _table(self, name: str) -> pl.DataFrame:
        if name not in self._tables:
            content = self._read(name)
            if _name_of(content) != name:
                raise ValueError(f"{name} does not match its checksum")
            self._tables[name] = pl.read_parquet(io.BytesIO(content)).rechunk()
        return self._tables[name]


def _name_of(content: bytes) -> str:
    return f"tables/{sha256(content).hexdigest()[:32]}.parquet"


@cache
def _annotations(record: type) -> dict[str, Any]:
    return get_type_hints(record)


def _conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return value is None or isinstance(value, np.generic | np.ndarray)
    if origin in (Union, UnionType):
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_conforms(item, arguments[0]) for item in value)
    if annotation in (int, float):
        return type(value) is annotation and abs(value) < (2**63 if annotation is int else math.inf)
    return isinstance(value, origin or annotation)
