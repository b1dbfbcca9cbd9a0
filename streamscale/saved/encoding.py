"""The records that a saved file may hold, and the encoder that turns them into JSON.

Long arrays and series are pooled in one Parquet table for each type. The records' names and fields
are the file format: see docs/file-format.md.
"""

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.base.columns import is_text
from streamscale.base.shapes import Dimensions
from streamscale.fitting.fitted import Fit, FittedUse, Settings
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.graph import Column
from streamscale.graph.clock import Clock
from streamscale.graph.expression.formula import Term
from streamscale.io.source import TableVersion
from streamscale.stats import ByKey
from streamscale.stats.amounts import NumberForms, NumberFormsOf
from streamscale.stats.centroids import Centroids
from streamscale.stats.comoments import Comoments, ComomentsOf
from streamscale.stats.custom import CustomAccumulator, CustomOf
from streamscale.stats.dates import DateFormats, DateFormatsOf
from streamscale.stats.elements import ElementSums, ElementSumsOf
from streamscale.stats.lengths import LengthsOf
from streamscale.stats.moments import Extrema, ExtremaOf, Moments, MomentsOf, Tally, TallyOf
from streamscale.stats.partitions import Partitions
from streamscale.stats.periods import Periods, PeriodsOf
from streamscale.stats.summaries import Summaries, SummariesOf
from streamscale.stats.tdigest import DigestOf, TDigest
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.stats.weights import Weights
from streamscale.steps import Step, protocol
from streamscale.steps.blocks import EventTime
from streamscale.steps.protocol import StoredStep

SINCE_VERSION_1: dict[str, type] = {
    "Settings": Settings,
    "Ledger": Ledger,
    "Tally": Tally,
    "Moments": Moments,
    "Extrema": Extrema,
    "TDigest": TDigest,
    "Centroids": Centroids,
    "Vocabulary": Vocabulary,
    "Affine": op.Affine,
    "Keyed": op.Keyed,
    "Stretch": op.Stretch,
    "Clamp": op.Clamp,
    "Fill": op.Fill,
    "SignedLog": op.SignedLog,
    "Interpolate": op.Interpolate,
    "Probit": op.Probit,
    "Bucket": op.Bucket,
    "Lookup": op.Lookup,
    "Indicators": op.Indicators,
}
RECORDS: dict[str, type] = SINCE_VERSION_1 | {
    "Fit": Fit,
    "Use": FittedUse,
    "Graph": op.Graph,
    "Node": op.Node,
    "Map": op.Map,
    "Project": op.Project,
    "RowNorm": op.RowNorm,
    "Formula": op.Formula,
    "Term": Term,
    "RowExpression": op.RowExpression,
    "Nullify": op.Nullify,
    "ReadNumber": op.ReadNumber,
    "NumberForms": NumberForms,
    "NumberFormsOf": NumberFormsOf,
    "HashCode": op.HashCode,
    "Join": op.Join,
    "Tokenize": op.Tokenize,
    "MeasureText": op.MeasureText,
    "Summarize": op.Summarize,
    "ElementSums": ElementSums,
    "ElementSumsOf": ElementSumsOf,
    "Copy": op.Copy,
    "AsArray": op.AsArray,
    "Fold": op.Fold,
    "FoldMap": op.FoldMap,
    "Instant": op.Instant,
    "Blocks": op.Blocks,
    "PastMap": op.PastMap,
    "EventTime": EventTime,
    "Periods": Periods,
    "PeriodsOf": PeriodsOf,
    "Partitions": Partitions,
    "Summaries": Summaries,
    "SummariesOf": SummariesOf,
    "DateParts": op.DateParts,
    "Clock": Clock,
    "Ticks": op.Ticks,
    "Rolling": op.Rolling,
    "Previous": op.Previous,
    "DateFormats": DateFormats,
    "DateFormatsOf": DateFormatsOf,
    "Bend": op.PowerTransform,
    "Groups": op.Groups,
    "ByPosition": op.ByPosition,
    "Dimensions": Dimensions,
    "Round": op.Round,
    "Comoments": Comoments,
    "Weights": Weights,
    "TableVersion": TableVersion,
    "ByKey": ByKey,
    "TallyOf": TallyOf,
    "MomentsOf": MomentsOf,
    "ExtremaOf": ExtremaOf,
    "LengthsOf": LengthsOf,
    "DigestOf": DigestOf,
    "VocabularyOf": VocabularyOf,
    "ComomentsOf": ComomentsOf,
    "CustomOf": CustomOf,
    "CustomAccumulator": CustomAccumulator,
}

_SIMPLE = {
    str(dtype): dtype
    for dtype in (
        *(pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Int128()),
        *(pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64(), pl.UInt128()),
        *(pl.Float16(), pl.Float32(), pl.Float64()),
        *(pl.Boolean(), pl.String(), pl.Binary(), pl.Date(), pl.Time(), pl.Null()),
    )
}

INLINE = 32  # Arrays and series up to this long stand in the manifest.
INLINE_TYPES = (pl.String, pl.Int64, pl.Float64, pl.Boolean)
_AS_THEY_ARE = frozenset({type(None), bool, int, str})


def encode_type(dtype: Any) -> Any:
    match dtype:
        case pl.Decimal():
            return ["Decimal", dtype.precision, dtype.scale]
        case pl.Datetime():
            return ["Datetime", dtype.time_unit, dtype.time_zone]
        case pl.Duration():
            return ["Duration", dtype.time_unit]
        case pl.List():
            return ["List", encode_type(dtype.inner)]
        case pl.Array():
            return ["Array", encode_type(dtype.inner), dtype.size]
    return str(_SIMPLE[str(dtype)])


def decode_type(encoded: Any) -> pl.DataType:
    match encoded:
        case str() if encoded in _SIMPLE:
            return _SIMPLE[encoded]
        case ["Decimal", int(precision), int(scale)] if 0 <= scale <= precision <= 38:
            return pl.Decimal(precision, scale)
        case ["Datetime", "ms" | "us" | "ns" as unit, str() | None as zone]:
            return pl.Datetime(unit, zone)
        case ["Duration", "ms" | "us" | "ns" as unit]:
            return pl.Duration(unit)
        case ["List", inner]:
            return pl.List(decode_type(inner))
        case ["Array", inner, int(size)] if 0 <= size < 2**31:
            return pl.Array(decode_type(inner), size)
    raise ValueError(f"{str(encoded)[:60]} is not a type")


class Encoder:
    """An encoder for one manifest. At the end, `finish` returns the lists of columns and pools."""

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
        # A wide scaler has a million values. The commonest go by their exact type, which is quick.
        if (kind := type(value)) in _AS_THEY_ARE:
            return value
        if kind is tuple:
            return list(map(self.encode, value))
        if kind in self._names:
            return self._record(value)
        if kind is Column:
            return self._once(value, self._column)
        match value:
            case np.generic() | np.ndarray(ndim=0):
                return self.encode(value.item())
            case np.ndarray() if value.dtype.kind in "if":
                return self._once(value, self._array)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case int() | float() | str():
                return value
            case date() | time() | timedelta() | Decimal() | bytes():
                return {"item": self._series(pl.Series([value]))}
            case tuple():
                return self.encode(tuple(value))
            case list():
                return {"list": self.encode(tuple(value))}
            case dict():
                return {"mapping": self.encode(tuple(value.items()))}
            case pl.Series() | pl.DataFrame():
                return self._once(value, self._table)
            case pl.DataType():
                return {"dtype": encode_type(value)}
            case Step():
                return self._once(value, self._step)
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def _once(self, value: Any, encode: Callable[[Any], Any]) -> Any:
        """Encode a shared value only once, such as the keys of statistics with the same groups."""
        if (seen := self._seen.get(id(value))) is None:
            seen = self._seen[id(value)] = value, encode(value)
        return seen[1]

    def _column(self, column: Column) -> dict[str, int]:
        key = column.name, column.dtype, column.role, column.made_by
        return {"column": self._columns.setdefault(key, len(self._columns))}

    def _record(self, record: Any) -> dict[str, Any]:
        encoded = {"type": self._names[type(record)]}
        kind: type = type(record)
        for name, default in _fields(kind):
            value = getattr(record, name)
            if type(value) is not type(default) or value != default:
                encoded[name] = self.encode(value)
        return encoded

    def _step(self, step: Step) -> dict[str, Any]:
        """Encode a step. An option that cannot be saved only keeps it from fitting again."""
        options, lost = {}, list(step.lost) if isinstance(step, StoredStep) else []
        for name, option in step.options.items():
            try:
                options[name] = self.encode(option)
            except (TypeError, KeyError):
                lost.append(name)
        if isinstance(step, StoredStep):
            return {"custom_step": step.kind, "options": options, "lost": lost}
        if protocol.is_built_in(type(step)):
            bound = {"context": step.context, "guessed_time": step.guessed_time}
            given = {name: self.encode(value) for name, value in bound.items() if value}
            return {"step": step.name, "options": options} | given
        return {"custom_step": protocol.kind_of(type(step)), "options": options, "lost": lost}

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        flat = np.ascontiguousarray(array, f"{array.dtype.kind}8").ravel()
        if len(flat) <= INLINE:
            name = "Int64" if flat.dtype.kind == "i" else "Float64"
            encoded = {"dtype": name, "values": self.encode(tuple(flat.tolist()))}
        else:  # Equal arrays are stored once, so that a file does not depend on what was shared.
            if (key := (flat.dtype, sha256(flat.data).digest())) not in self._seen:
                self._seen[key] = None, self._pooled(pl.Series("values", flat))
            encoded = self._seen[key][1]
        return {"array": encoded} | ({"shape": list(array.shape)} if array.ndim > 1 else {})

    def _table(self, value: pl.Series | pl.DataFrame) -> dict[str, Any]:
        if isinstance(value, pl.Series):
            return {"series": self._series(value)}
        return {"frame": [[column.name, self._series(column)] for column in value]}

    def _series(self, values: pl.Series) -> dict[str, Any]:
        values = values.cast(pl.String) if is_text(values.dtype) else values
        if len(values) <= INLINE and (dtype := values.dtype) in INLINE_TYPES:
            return {"dtype": encode_type(dtype), "values": self.encode(tuple(values.to_list()))}
        return self._pooled(values.alias("values"))

    def _pooled(self, values: pl.Series) -> dict[str, Any]:
        if (dtype := values.dtype) not in self._pools:
            encode_type(dtype)  # It refuses a type that a file may not hold.
        self._pools.setdefault(dtype, []).append(values)
        start = self._lengths.get(dtype, 0)
        self._lengths[dtype] = start + len(values)
        return {"pool": list(self._pools).index(dtype), "start": start, "length": len(values)}


def parquet_of(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.rechunk().write_parquet(
        buffer, compression_level=1, statistics=False, row_group_size=1 << 19
    )
    return buffer.getvalue()


def name_of(content: bytes) -> str:
    return f"tables/{sha256(content).hexdigest()[:32]}.parquet"


@cache
def _fields(record: Any) -> list[tuple[str, object]]:
    """Return the stored fields with their defaults. The manifest omits a field at its default."""
    if issubclass(record, tuple):
        return [(name, MISSING) for name in record._fields]
    return [(x.name, x.default) for x in fields(record) if x.metadata.get("stored", True)]
