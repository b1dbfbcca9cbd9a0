"""The types that each operation takes and gives, and the checks of new data against them.

Types are checked once, here, so that no backend has to check them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import polars as pl

from streamscale.base.arrow import as_stored, as_text, stored_type
from streamscale.base.columns import (
    are_comparable,
    element_type,
    holds_numbers,
    is_blank,
    is_categorical,
    is_plain,
    is_sequence,
    is_text,
    with_elements,
)
from streamscale.base.dates import lost_zone
from streamscale.base.shapes import flattened, nested, shape_of
from streamscale.base.words import MEASURES
from streamscale.errors import DataError
from streamscale.graph import operations as op
from streamscale.graph.amounts import ReadNumber
from streamscale.graph.dates import ANY_ZONE, LOCAL_ZONES, DateParts
from streamscale.graph.expression import RowExpression
from streamscale.graph.expression.formula import Formula
from streamscale.graph.graph import Column, Graph, Role
from streamscale.graph.lookups import Fold, FoldMap, Indicators, LeakCheck, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.operations import HashCode, Join
from streamscale.graph.periods import Blocks, Instant, PastMap
from streamscale.graph.text import MeasureText, Summarize, Tokenize
from streamscale.graph.time import Previous, Rolling, Ticks

_FLOAT, _CODE, _FLAG = pl.Float64(), pl.Int32(), pl.UInt8()


class Conversion(NamedTuple):
    """A function that makes a column of the data readable, and the type that it gives."""

    function: Callable[[pl.Series], pl.Series]
    dtype: pl.DataType


def group_keys(operation: op.Operation) -> pl.DataFrame | None:
    """Return the table of keys, if the operation's parameters depend on the row's group."""
    match operation:
        case op.Undo(op.Affine() | op.ByPosition() as undone):
            return group_keys(undone)
        case op.Affine(keyed=op.Keyed(keys=keys)) | op.ByPosition(keys=keys):
            return keys
        case op.Fill(groups=groups) | op.Clamp(groups=groups) if groups:
            return groups.keys
    return None


def takes(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    """Return whether the operation can work on inputs of these types."""
    if not _has_shape(operation, dtypes):
        return False
    pairs = zip(dtypes, key_types(operation, dtypes), strict=True)
    return all(fits(dtype, key) for dtype, key in pairs)


def key_types(
    operation: op.Operation, dtypes: Sequence[pl.DataType]
) -> Iterator[pl.DataType | None]:
    """Yield the type that each input is compared with, or None if it is read as a number."""
    match operation:
        case Lookup(table) | op.Fill(table):
            yield table.dtype
        case op.Undo(op.Fill(table)):
            yield from (table.dtype, None)
        case DateParts() | Ticks():  # Their kernels tell dates from text, and refuse the rest.
            yield pl.Null()
        case RowExpression(dtypes=fitted):
            yield from (pl.Null() if dtype.is_temporal() else dtype for dtype in fitted)
        case Tokenize() | MeasureText():
            yield pl.String()
        case Map(keys):
            yield from keys.dtypes
        case FoldMap(keys) | PastMap(keys):
            yield from (*keys.dtypes, None)
        case Fold() | LeakCheck() | Instant():
            yield from [pl.Null()] * len(dtypes)
        case HashCode():
            yield element_type(dtypes[0])
        case op.Copy() | Nullify() | Join() | Previous() | Rolling(stats=("count",)):
            yield from dtypes
        case ReadNumber():
            yield pl.String() if is_text(dtypes[0]) else None
        case Rolling() if dtypes[0] == pl.Boolean:
            yield from dtypes
        case _:
            yield from [None] * len(dtypes)


def fits(dtype: pl.DataType, key: pl.DataType | None) -> bool:
    """Return whether a column can be compared with keys of a type or, for None, holds numbers."""
    element = element_type(dtype)
    return holds_numbers(element) if key is None else are_comparable(element, key)


def result_types(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> list[pl.DataType]:
    """Return the type of each output, given those of the inputs."""
    first = dtypes[0]
    match operation:
        case op.Fill(value, indicator):
            # Widen a whole fill, rather than cut the fractions of the column that it goes into.
            is_cut = value.dtype.is_integer() and not (first.is_integer() or first == pl.Null)
            return [_FLOAT if is_cut else value.dtype, *[_FLAG] * bool(indicator)]
        case op.ByPosition(indicator=str()):
            return [with_elements(first, _FLOAT), with_elements(first, _FLAG)]
        case Lookup() | HashCode():
            return [with_elements(first, _CODE)]
        case Tokenize():
            return [pl.List(pl.String)]
        case MeasureText():
            return [_FLOAT] * len(MEASURES)
        case Summarize():
            return [_FLOAT] * 3
        case op.Undo(Indicators(multi_hot=True)):
            return [pl.List(_CODE)]
        case op.Bucket() | Fold() | Blocks() | op.Undo(Indicators()):
            return [_CODE]
        case Instant():
            return [pl.Int64()]
        case Indicators():
            return [_FLAG] * len(operation.named())
        case DateParts(parts):
            return [_FLOAT] * len(parts)
        case Ticks():
            return [pl.Int64()]
        case Rolling(stats=stats):
            return [_FLOAT] * len(stats)
        case RowExpression():
            return [operation.result]
        case op.Project(axes=axes):
            return [_FLOAT] * len(axes)
        case op.Unproject():
            return [operation.dtype]
        case op.AsArray(shape):
            return [pl.Array(_FLOAT, shape)]
        case op.RowNorm():
            return [with_elements(dtype, _FLOAT) for dtype in dtypes]
        case op.Round(dtype):
            return [with_elements(first, dtype)]
        case op.Undo(Lookup(categories)):
            return [with_elements(first, categories.dtype)]
        case op.Copy() | Previous(per_second=None):
            return [pl.String() if is_text(first) else first]
        case Nullify():
            return [operation.result_type(first)]
        case Join():
            return [pl.String()]
        case op.Undo(op.Fill()):
            return [first]
    return [with_elements(first, _FLOAT)]


def result_roles(operation: op.Operation, first: Role, count: int) -> list[Role]:
    match operation:
        case op.Fill() | op.ByPosition("fill") | op.Copy() | Nullify() | Previous():
            roles: list[Role] = [first, "indicator"]
            return roles[:count]
        case Lookup() | op.Bucket() | HashCode():
            return ["code"]
        case Indicators():
            return ["indicator"] * count
    return ["value"] * count


def conversions(
    graph: Graph, types: Mapping[str, pl.DataType], *, may_be_blank: bool = False
) -> dict[str, Conversion]:
    """Return the conversions that new data needs, or refuse a column of the wrong kind.

    With `may_be_blank`, the refusal waits until the column is seen to hold a value.
    """
    found = {}
    for name, column in graph.inputs.items():
        if conversion := conversion_of(types[name], column.dtype):
            found[name] = conversion
        if takes_flat(graph, name, types[name]):
            stored = element_type(conversion.dtype if conversion else types[name])
            found[name] = Conversion(_flat, pl.Array(stored, shape_of(column.dtype)))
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


def conversion_of(dtype: pl.DataType, fitted: pl.DataType) -> Conversion | None:
    if isinstance(dtype, pl.BaseExtension):
        if is_text(fitted):
            return Conversion(as_text, pl.String())
        stored: pl.DataType = dtype.ext_storage()  # type: ignore[assignment]
        if shape_of(stored) and shape_of(stored) == shape_of(fitted):  # It was fitted flat.
            return Conversion(_flat, stored)
        return Conversion(as_stored, stored_type(dtype))
    if dtype == pl.Null and is_sequence(fitted):  # Lists must keep their shape.
        return Conversion(partial(pl.Series.cast, dtype=fitted), fitted)
    return None


def takes_flat(graph: Graph, name: str, dtype: pl.DataType) -> bool:
    """Return whether to flatten a column's cells, as tensors were for older scalers."""
    shape = shape_of(stored_type(dtype) if isinstance(dtype, pl.BaseExtension) else dtype)
    if len(shape) < 2 or name not in graph.inputs:
        return False
    has_axes = any(isinstance(node.operation, op.ByPosition) for node in graph.nodes)
    return not has_axes and shape_of(graph.inputs[name].dtype) == (prod(shape),)


def _flat(column: pl.Series) -> pl.Series:
    if isinstance(column.dtype, pl.BaseExtension):
        return column.alias("value").ext.storage()
    (values, absent), size = flattened(column), prod(shape_of(column.dtype))
    return pl.Series(nested(values.rechunk().to_arrow(), (len(column), size), absent[:1]))


def check_clocks(graph: Graph, hidden_zone: Callable[[str], str | None]) -> None:
    """Refuse a column whose zone was lost in reading, if a step needs its local time.

    Only a step that was fitted on text reads each value in its own local time.
    """
    for node in graph.nodes:
        match node.operation:
            case DateParts(parts, zone=zone) if zone in (ANY_ZONE, LOCAL_ZONES):
                name = node.inputs[0].name
                if parts != ("epoch",) and name in graph.inputs and (hidden := hidden_zone(name)):
                    raise lost_zone(name, hidden, "Dates, which was fitted on text,")


def _has_shape(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    count, has_lists = len(dtypes), any(map(is_sequence, dtypes))
    match operation:
        case op.RowNorm():
            return count == 1 or (count > 1 and not has_lists)
        case HashCode():
            return count == 1 and is_categorical(dtypes[0])
        case Summarize():
            return count == 1 and isinstance(dtypes[0], pl.List)
        case Tokenize() | MeasureText() | Nullify() | Ticks() | Rolling() | Previous():
            return count == 1 and is_plain(dtypes[0])
        case Join():
            return count > 0 and all(map(is_plain, dtypes))
        case Fold(precisions=precisions):
            return count > 0 and len(precisions) in (0, count) and not has_lists
        case FoldMap() | PastMap():
            return count == 2 and is_categorical(dtypes[0]) and is_plain(dtypes[1])
        case RowExpression(dtypes=fitted):
            return tuple(dtypes) == fitted
        case Formula():
            return count == operation.inputs and (count == 1 or not has_lists)
        case Map(keys):
            return count == keys.width and (
                is_categorical(dtypes[0]) if count == 1 else not has_lists
            )
        case op.Project(center):
            return count == (1 if has_lists else len(center))
        case op.AsArray():
            return count == 1 and has_lists
        case Indicators(multi_hot=multi_hot):
            return count == 1 and has_lists == multi_hot
        case op.Fill() | op.Bucket() | Instant() | Blocks() | DateParts() | ReadNumber():
            return count == 1 and not has_lists
        case op.Affine(keyed=op.Keyed(keys=None)) | op.ByPosition():
            return count == 1 and has_lists
    return count == 1


def _is_only_taken_apart(graph: Graph, column: Column) -> bool:
    """Return whether only `DateParts` reads a column.

    It takes a date in any form, which matters since pandas gives a partition key as text.
    """
    if not (column.dtype.is_temporal() or is_text(column.dtype)) or column in graph.outputs:
        return False
    return all(isinstance(n.operation, DateParts) for n in graph.nodes if column in n.reads)


def _parses(operation: op.Operation, dtype: pl.DataType) -> bool:
    """Return whether the operation parses numbers, and so takes both them and their text."""
    reads_text = isinstance(operation, Nullify) and operation.parse_as is not None
    reads_text = reads_text or isinstance(operation, ReadNumber)
    return reads_text and (is_text(dtype) or dtype.is_numeric())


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
