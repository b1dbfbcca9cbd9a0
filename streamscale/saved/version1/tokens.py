"""The tokens with which it stamped output files, so that its unfinished writes still resume.

One was a hash of each column's operations as its manifest spelled them. Tables stood there as
hashes of Parquet bytes, which include the version of Polars.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.operations import Graph, Round
from streamscale.saved.encoding import INLINE, INLINE_TYPES, name_of, parquet_of
from streamscale.saved.records import SINCE_VERSION_1
from streamscale.saved.types import encode_type

_POLARS_THEN = "Polars (python) version 2.2.0 (build 08b2814ce6386c0efe0fea512912353f42a8b7b6)"


def resume_tokens(
    graph: Graph, options: Sequence[object], *, filters_by_expression: bool
) -> Iterator[str | None]:
    """As the Polars of today would have written it, and as that of its own day did.

    None follows if Polars has a say in the token, since a third version may have made yet another.
    """
    if any(type(n.operation) not in (Round, *SINCE_VERSION_1.values()) for n in graph.nodes):
        return
    today, then, other = (_token(graph, options, writer) for writer in (None, _POLARS_THEN, ""))
    yield from (today, then)
    if filters_by_expression or then != other:
        yield None


def _token(graph: Graph, options: Sequence[object], writer: str | None) -> str:
    tracks = [_track(graph, name, writer) for name in graph.places]
    return sha256(json.dumps([tracks, *options]).encode()).hexdigest()[:32]


def _track(graph: Graph, name: str, writer: str | None) -> dict[str, Any]:
    nodes = graph.upstream(graph.places[name]).nodes
    roundings = [node.operation.dtype for node in nodes if isinstance(node.operation, Round)]
    nodes = tuple(node for node in nodes if not isinstance(node.operation, Round))
    track = {
        "column": name,
        "dtype": graph.inputs[name].dtype,
        "operations": [node.operation for node in nodes],
        "steps": [node.step for node in nodes],
    } | ({"rounding": roundings[0]} if roundings else {})
    return {"type": "Track"} | {field: _spelled(value, writer) for field, value in track.items()}


def _spelled(value: Any, writer: str | None) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case tuple() | list():
            return [_spelled(item, writer) for item in value]
        case np.ndarray() | pl.Series():
            series, tag = pl.Series(value), "series" if isinstance(value, pl.Series) else "array"
            if len(series) > INLINE or series.dtype not in INLINE_TYPES:
                return {tag: _table(series.to_frame("values"), writer)}
            values = _spelled(series.to_list(), writer)
            return {tag: {"dtype": encode_type(series.dtype), "values": values}}
        case pl.DataFrame():
            return {"table": _table(value, writer)}
        case pl.DataType():
            return {"dtype": encode_type(value)}
    held = {field: getattr(value, field.name) for field in fields(value)}
    return {"type": type(value).__name__} | {
        field.name: _spelled(item, writer)
        for field, item in held.items()
        if item is not None or field.default is not None
    }


def _table(table: pl.DataFrame, writer: str | None) -> str:
    content = parquet_of(table)
    if writer is None:
        return name_of(content)
    # In the footer, the name follows its length. The footer's own length stands before "PAR1".
    names = pq.read_metadata(pa.BufferReader(content)).created_by, writer
    now, then = (bytes([len(name)]) + name.encode() for name in names)
    before, _, after = content[:-8].rpartition(now)
    length = int.from_bytes(content[-8:-4], "little") + len(then) - len(now)
    return name_of(before + then + after + length.to_bytes(4, "little") + content[-4:])
