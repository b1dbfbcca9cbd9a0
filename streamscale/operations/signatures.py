"""What each operation takes and gives. Checked once, so that no backend need ask."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from streamscale.core.columns import (
    are_comparable,
    element_type,
    holds_numbers,
    is_sequence,
    with_elements,
)
from streamscale.core.errors import DataError
from streamscale.operations import kinds as op
from streamscale.operations.formula import Formula
from streamscale.operations.graph import Graph
from streamscale.operations.nodes import Column, Role

_FLOAT, _CODE, _FLAG = pl.Float64(), pl.Int32(), pl.UInt8()


def group_keys(operation: op.Operation) -> pl.DataFrame | None:
    """The table of keys, if the operation's parameters depend on the row's group."""
    inner = operation.operation if isinstance(operation, op.Undo) else operation
    return inner.keyed.keys if isinstance(inner, op.Affine) and inner.keyed else None


def takes(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    """Whether the operation can work on inputs of these types."""
    if not _has_shape(operation, dtypes):
        return False
    pairs = zip(dtypes, _key_types(operation, len(dtypes)), strict=True)
    return all(_fits(dtype, key) for dtype, key in pairs)


def _has_shape(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    count, has_lists = len(dtypes), any(map(is_sequence, dtypes))
    match operation:
        case op.RowNorm():
            return count == 1 or (count > 1 and not has_lists)
        case Formula():
            return count == operation.inputs and (count == 1 or not has_lists)
        case op.Map(keys):
            return count == keys.width and not has_lists
        case op.Project(center):
            return count == len(center) and not has_lists
        case op.Fill() | op.Lookup() | op.Indicators() | op.Bucket():
            return count == 1 and not has_lists
        case op.Affine(keyed=op.Keyed(keys=None)):
            return count == 1 and has_lists
    return count == 1


def _key_types(operation: op.Operation, inputs: int) -> Iterator[pl.DataType | None]:
    """For each input, the type that it is compared with; None if it is read as a number."""
    match operation:
        case op.Lookup(table) | op.Fill(table):
            yield table.dtype
        case op.Undo(op.Fill(table)):
            yield from (table.dtype, None)
        case op.Map(keys):
            yield from keys.dtypes
        case _:
            yield from [None] * inputs


def _fits(dtype: pl.DataType, key: pl.DataType | None) -> bool:
    return holds_numbers(element_type(dtype)) if key is None else are_comparable(dtype, key)


def result_types(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> list[pl.DataType]:
    """The type of each output, given those of the inputs."""
    first = dtypes[0]
    match operation:
        case op.Fill(value, indicator):
            # Widen a whole fill, rather than cut the fractions of the column that it goes into.
            is_cut = value.dtype.is_integer() and not (first.is_integer() or first == pl.Null)
            return [_FLOAT if is_cut else value.dtype, *[_FLAG] * bool(indicator)]
        case op.Lookup() | op.Bucket() | op.Undo(op.Indicators()):
            return [_CODE]
        case op.Indicators():
            return [_FLAG] * len(operation.named())
        case op.Project(axes=axes):
            return [_FLOAT] * len(axes)
        case op.RowNorm():
            return [with_elements(dtype, _FLOAT) for dtype in dtypes]
        case op.Round(dtype):
            return [with_elements(first, dtype)]
        case op.Undo(op.Lookup(categories)):
            return [categories.dtype]
        case op.Undo(op.Fill()):
            return [first]
    return [with_elements(first, _FLOAT)]


def result_roles(operation: op.Operation, first: Role, count: int) -> list[Role]:
    match operation:
        case op.Fill():
            roles: list[Role] = [first, "indicator"]
            return roles[:count]
        case op.Lookup() | op.Bucket():
            return ["code"]
        case op.Indicators():
            return ["indicator"] * count
    return ["value"] * count


def check_types(graph: Graph, types: Mapping[str, pl.DataType]) -> None:
    """Refuse data whose columns are of another kind than in the fit."""
    for node in graph.nodes:
        keys = [*_key_types(node.operation, len(node.inputs)), *(key.dtype for key in node.keys)]
        for column, key in zip(node.reads, keys, strict=True):
            if column.is_raw and (dtype := types[column.name]) != pl.Null:
                _check_type(column, dtype, key)


def _check_type(column: Column, dtype: pl.DataType, key: pl.DataType | None) -> None:
    if _fits(dtype, key) and is_sequence(dtype) == is_sequence(column.dtype):
        return
    if column.role == "code":
        raise DataError(f"Column {column.name!r} holds {dtype}, not codes. Is it transformed?")
    raise DataError(
        f"Column {column.name!r} holds {dtype}, but held {key or column.dtype} in the fit. Cast it "
        "first."
    )


def untyped_lists(graph: Graph, types: Mapping[str, pl.DataType]) -> dict[str, pl.DataType]:
    """Columns of lists that are null throughout, and must be cast to keep their shape."""
    return {
        name: column.dtype
        for name, column in graph.inputs.items()
        if types[name] == pl.Null and is_sequence(column.dtype)
    }
