"""Stand-ins, hashes and crosses, for one record."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import mmh3
import polars as pl

from streamscale import graph as op
from streamscale.backends.row.values import Function, by_value, key_reader
from streamscale.base.category_text import spell
from streamscale.base.columns import float_type
from streamscale.graph.nullify import not_a_number


def nullify(column: op.Column, operation: op.Nullify) -> Function:
    dtype, parse_as = operation.result_type(column.dtype), operation.parse_as
    # A record's numbers have no width, and need not be of the kind that was fitted.
    floats = _held(operation, pl.Float64()) | _held(operation, float_type(dtype))
    others = {*operation.values, *(() if dtype.is_float() else _held(operation, dtype))}
    read, blanks = key_reader(column.name, dtype), set(operation.blanks)

    def cleaned(value: Any) -> Any:
        if parse_as and isinstance(value, str):
            text = value.strip()
            value = None if text in blanks else _parsed(column.name, text, parse_as)
        if (key := read(value)) is None:
            return value if isinstance(value, float) and dtype.is_float() else None
        on_the_clock = key.replace(tzinfo=None) if isinstance(key, datetime) else key
        if dtype != pl.Boolean and on_the_clock in (floats if isinstance(key, float) else others):
            return None
        return value if dtype.is_float() else key

    return cleaned


def _held(operation: op.Nullify, dtype: pl.DataType) -> set[Any]:
    return set(by_value(dict.fromkeys(x.item() for x in operation.each_in(dtype)), dtype))


def _parsed(column: str, text: str, dtype: pl.DataType) -> float:
    try:
        if text.isascii() and "_" not in text:  # Python would read more than a frame does.
            return int(re.sub(r"\.0*$", "", text)) if dtype.is_integer() else float(text)
    except ValueError:
        pass
    raise not_a_number(column, text, dtype)


def _reader(column: op.Column) -> Function:
    """One for whole numbers leaves any number as it is."""
    return key_reader(column.name, pl.Int64() if column.dtype.is_numeric() else column.dtype)


def hash_code(column: op.Column, count: int) -> Function:
    read = _reader(column)

    def code(value: Any) -> int | None:
        if (key := read(value)) is None:
            return None
        return abs(mmh3.hash(key if isinstance(key, bytes) else spell(key).encode())) % count

    return code


def join(columns: Sequence[op.Column]) -> Function:
    readers, escapes = list(map(_reader, columns)), str.maketrans(dict(op.Join.ESCAPES))

    def part(read: Function, value: Any) -> str:
        return op.Join.NULL if (key := read(value)) is None else spell(key).translate(escapes)

    return lambda *row: op.Join.BETWEEN.join(map(part, readers, row))
