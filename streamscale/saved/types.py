"""Polars types in the manifest: a name, or a list of a name and its arguments."""

from typing import Any

import polars as pl

_SIMPLE = {
    str(dtype): dtype
    for dtype in (
        *(pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Int128()),
        *(pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64(), pl.UInt128()),
        *(pl.Float16(), pl.Float32(), pl.Float64()),
        *(pl.Boolean(), pl.String(), pl.Binary(), pl.Date(), pl.Time(), pl.Null()),
    )
}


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
