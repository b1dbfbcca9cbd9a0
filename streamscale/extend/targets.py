"""Running a scaler's exports on a small frame, so that `check_step` can compare their results."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import polars as pl

from streamscale.core.columns import is_sequence
from streamscale.core.errors import UsageError
from streamscale.scaler import Scaler

_TENSOR_TYPES = {"double": "f8", "float": "f4", "int64": "i8", "uint64": "u8"}


def in_sqlite(scaler: Scaler, data: pl.DataFrame) -> list[Sequence[Any]]:
    """The output columns."""
    scaler = scaler.select(scaler.input_columns)
    query, read = scaler.to_sql("data", "sqlite"), data[scaler.input_columns]
    read = read.cast({pl.Decimal: pl.Float64, pl.Date: pl.String})
    names = ", ".join('"' + name.replace('"', '""') + '"' for name in read.columns)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE data ({names})")
        connection.executemany(
            f"INSERT INTO data VALUES ({', '.join('?' * read.width)})", read.rows()
        )
        cursor = connection.execute(query)
        columns = zip(*cursor.fetchall(), strict=True)
        found = {
            about[0]: column for about, column in zip(cursor.description, columns, strict=True)
        }
    return [found[name] for name in scaler.output_columns]


def in_onnx(scaler: Scaler, data: pl.DataFrame) -> list[Sequence[Any]]:
    """The output columns."""
    from onnxruntime import InferenceSession

    session = InferenceSession(scaler.to_onnx().SerializeToString())
    if any(is_sequence(data.schema[name]) for name in scaler.input_columns):
        raise UsageError("A tensor has no place for a list that is null.")
    feed = {given.name: _tensor(data[given.name], given.type) for given in session.get_inputs()}
    return list(session.run(None, feed))


def _tensor(column: pl.Series, kind: str) -> np.ndarray:
    element = kind.removeprefix("tensor(").removesuffix(")")
    if element == "string":
        return column.cast(pl.String).fill_null("").to_numpy()
    numbers = column.to_physical() if column.dtype == pl.Date else column
    numbers = numbers.cast(pl.Float64) if element in ("double", "float") else numbers
    return numbers.to_numpy().astype(_TENSOR_TYPES[element])
