"""Records as JSON, with their bulk pooled in one Parquet table for each type."""

import io
import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl

from streamscale.core.columns import is_text
from streamscale.operations import Column
from streamscale.saved.records import RECORDS
from streamscale.saved.types import encode_type
from streamscale.steps import Step, registry
from streamscale.steps.stored import StoredStep

INLINE = 32  # Arrays and series up to this long stand in the manifest.
INLINE_TYPES = (pl.String, pl.Int64, pl.Float64, pl.Boolean)


class Encoder:
    """After encoding, `finish` gives the lists that the result refers to by number."""

    def __init__(self, records: Mapping[str, type] = RECORDS) -> None:
        self._names = {record: name for name, record in records.items()}
        self.members: dict[str, bytes] = {}
        self._columns: dict[tuple[Any, ...], int] = {}
        self._pools: dict[pl.DataType, list[pl.Series]] = {}
        self._lengths: dict[pl.DataType, int] = {}
        self._seen: dict[object, tuple[object, Any]] = {}

    def finish(self) -> dict[str, Any]:
        pools = [parquet_of(pl.concat(parts).to_frame()) for parts in self._pools.values()]
        names = list(map(name_of, pools))
        self.members = dict(zip(names, pools, strict=True))
        columns = [[name, encode_type(dtype), *rest] for name, dtype, *rest in self._columns]
        return {"columns": columns, "pools": names}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic() | np.ndarray(ndim=0):
                return self.encode(value.item())
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case date() | time() | timedelta() | Decimal() | bytes():
                return {"item": self._series(pl.Series([value]))}
            case Column(name, dtype, role, made_by):
                key = name, dtype, role, made_by
                return {"column": self._columns.setdefault(key, len(self._columns))}
            case _ if type(value) in self._names:
                return self._record(value)
            case tuple():
                return [self.encode(item) for item in value]
            case list():
                return {"list": self.encode(tuple(value))}
            case dict():
                return {"mapping": self.encode(tuple(value.items()))}
            case np.ndarray() if value.dtype.kind in "if":
                return self._array(value)
            case pl.Series() | pl.DataFrame():
                return self._shared(value)
            case pl.DataType():
                return {"dtype": encode_type(value)}
            case Step():
                return self._step(value)
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def _record(self, record: Any) -> dict[str, Any]:
        encoded = {"type": self._names[type(record)]}
        kind: type = type(record)
        for name, default in _fields(kind):
            value = getattr(record, name)
            if type(value) is not type(default) or value != default:
                encoded[name] = self.encode(value)
        return encoded

    def _step(self, step: Step) -> dict[str, Any]:
        """An option that cannot be saved keeps a user's step from fitting again, and no more."""
        options, lost = {}, list(step.lost) if isinstance(step, StoredStep) else []
        for name, option in step.options.items():
            try:
                options[name] = self.encode(option)
            except (TypeError, KeyError):
                lost.append(name)
        if isinstance(step, StoredStep):
            return {"custom_step": step.kind, "options": options, "lost": lost}
        if registry.is_built_in(type(step)):
            context = {"context": self.encode(step.context)} if step.context else {}
            return {"step": step.name, "options": options} | context
        return {"custom_step": registry.kind_of(type(step)), "options": options, "lost": lost}

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        flat = np.ascontiguousarray(array, f"{array.dtype.kind}8").ravel()
        if len(flat) <= INLINE:
            encoded = self._series(pl.Series(flat))
        else:  # A digest of ties holds the same array three times.
            if (key := (flat.dtype, sha256(flat.data).digest())) not in self._seen:
                self._seen[key] = None, self._series(pl.Series(flat))
            encoded = self._seen[key][1]
        return {"array": encoded} | ({"shape": list(array.shape)} if array.ndim > 1 else {})

    def _shared(self, value: pl.Series | pl.DataFrame) -> Any:
        """All that is grouped alike holds one table of keys."""
        if id(value) not in self._seen:
            if isinstance(value, pl.Series):
                encoded: Any = {"series": self._series(value)}
            else:
                encoded = {"frame": [[column.name, self._series(column)] for column in value]}
            self._seen[id(value)] = value, encoded
        return self._seen[id(value)][1]

    def _series(self, values: pl.Series) -> dict[str, Any]:
        values = values.cast(pl.String) if is_text(values.dtype) else values
        dtype, name = values.dtype, encode_type(values.dtype)
        if len(values) <= INLINE and dtype in INLINE_TYPES:
            return {"dtype": name, "values": self.encode(tuple(values.to_list()))}
        self._pools.setdefault(dtype, []).append(values.alias("values"))
        start = self._lengths.get(dtype, 0)
        self._lengths[dtype] = start + len(values)
        return {"pool": list(self._pools).index(dtype), "start": start, "length": len(values)}


@cache
def _fields(record: Any) -> list[tuple[str, object]]:
    """With their defaults. A field that has its default is left out of the manifest."""
    if issubclass(record, tuple):
        return [(name, MISSING) for name in record._fields]
    return [(field.name, field.default) for field in fields(record)]


def parquet_of(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.rechunk().write_parquet(
        buffer, compression_level=1, statistics=False, row_group_size=1 << 19
    )
    return buffer.getvalue()


def name_of(content: bytes) -> str:
    return f"tables/{sha256(content).hexdigest()[:32]}.parquet"
