"""Checking the types of new data against those of the fit, and mending harmless differences."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import polars as pl

from streamscale.base.arrow import as_stored, as_text
from streamscale.base.columns import is_blank, is_sequence, is_text, with_elements
from streamscale.base.dates import lost_zone
from streamscale.errors import DataError
from streamscale.graph import operations as op
from streamscale.graph.dates import ANY_ZONE, LOCAL_ZONES, DateParts
from streamscale.graph.graph import Column, Graph
from streamscale.graph.nullify import Nullify
from streamscale.graph.signatures import fits, key_types


class Conversion(NamedTuple):
    """What makes a column of the data fit to read, and the type that it then has."""

    function: Callable[[pl.Series], pl.Series]
    dtype: pl.DataType


def conversions(
    graph: Graph, types: Mapping[str, pl.DataType], *, may_be_blank: bool = False
) -> dict[str, Conversion]:
    """Refuses data whose columns are of another kind than in the fit.

    If they `may_be_blank`, that waits until a value shows that the type is meant.
    """
    found = {}
    for name, column in graph.inputs.items():
        if conversion := conversion_of(types[name], column.dtype):
            found[name] = conversion
    for node in graph.nodes:
        if isinstance(node.operation, op.Copy) and _is_only_taken_apart(graph, node.outputs[0]):
            continue
        dtypes = [column.dtype for column in node.inputs]
        keys = [*key_types(node.operation, dtypes), *(key.dtype for key in node.keys)]
        for column, key in zip(node.reads, keys, strict=True):
            if column.is_raw:
                dtype = found[column.name].dtype if column.name in found else types[column.name]
                if _parses(node.operation, dtype) or not (fault := _type_fault(column, dtype, key)):
                    continue
                if not may_be_blank:
                    raise DataError(fault)
                found[column.name] = Conversion(partial(_blank, column.dtype, fault), column.dtype)
    return found


def _is_only_taken_apart(graph: Graph, column: Column) -> bool:
    """The parts of a date come from any form of it, as pandas gives a partition key as text."""
    if not (column.dtype.is_temporal() or is_text(column.dtype)) or column in graph.outputs:
        return False
    return all(isinstance(n.operation, DateParts) for n in graph.nodes if column in n.reads)


def _parses(operation: op.Operation, dtype: pl.DataType) -> bool:
    """Numbers and their text are then as good as each other."""
    reads_text = isinstance(operation, Nullify) and operation.parse_as is not None
    return reads_text and (is_text(dtype) or dtype.is_numeric())


def conversion_of(dtype: pl.DataType, fitted: pl.DataType) -> Conversion | None:
    if isinstance(dtype, pl.BaseExtension):
        if is_text(fitted):
            return Conversion(as_text, pl.String())
        return Conversion(as_stored, dtype.ext_storage())  # type: ignore[arg-type]
    if dtype == pl.Null and is_sequence(fitted):  # Lists must keep their shape.
        return Conversion(partial(pl.Series.cast, dtype=fitted), fitted)
    return None


def _blank(dtype: pl.DataType, fault: str, values: pl.Series) -> pl.Series:
    if not is_blank(values):
        raise DataError(fault)
    return pl.Series(dtype=dtype).clear(len(values))


def _type_fault(column: Column, dtype: pl.DataType, key: pl.DataType | None) -> str | None:
    if dtype == pl.Null or (fits(dtype, key) and is_sequence(dtype) == is_sequence(column.dtype)):
        return None
    if column.role == "code":
        return f"Column {column.name!r} holds {dtype}, not codes. Is it transformed?"
    fitted = with_elements(column.dtype, key) if key else column.dtype
    return f"Column {column.name!r} holds {dtype}, but held {fitted} in the fit. Cast it first."


def check_clocks(graph: Graph, hidden_zone: Callable[[str], str | None]) -> None:
    """Only a step that was fitted on text reads each value on its own clock."""
    for node in graph.nodes:
        match node.operation:
            case DateParts(parts, zone=zone) if zone in (ANY_ZONE, LOCAL_ZONES):
                name = node.inputs[0].name
                if parts != ("epoch",) and name in graph.inputs and (hidden := hidden_zone(name)):
                    raise lost_zone(name, hidden, "Dates, which was fitted on text,")
