"""What each operation takes and gives. Checked once, so that no backend need ask."""

from collections.abc import Iterator, Sequence

import polars as pl

from streamscale.base.columns import (
    are_comparable,
    element_type,
    holds_numbers,
    is_plain,
    is_sequence,
    is_text,
    with_elements,
)
from streamscale.graph import operations as op
from streamscale.graph.dates import DateParts
from streamscale.graph.expression.evaluation import RowExpression
from streamscale.graph.expression.formula import Formula
from streamscale.graph.folds import Fold, FoldMap, LeakCheck
from streamscale.graph.graph import Role
from streamscale.graph.lookups import Indicators, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.operations import HashCode, Join

_FLOAT, _CODE, _FLAG = pl.Float64(), pl.Int32(), pl.UInt8()


def group_keys(operation: op.Operation) -> pl.DataFrame | None:
    """The table of keys, if the operation's parameters depend on the row's group."""
    match operation:
        case op.Undo(op.Affine() as affine):
            return group_keys(affine)
        case op.Affine(keyed=op.Keyed(keys=keys)):
            return keys
        case op.Fill(groups=groups) | op.Clamp(groups=groups) if groups:
            return groups.keys
    return None


def takes(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    """Whether the operation can work on inputs of these types."""
    if not _has_shape(operation, dtypes):
        return False
    pairs = zip(dtypes, key_types(operation, dtypes), strict=True)
    return all(fits(dtype, key) for dtype, key in pairs)


def _has_shape(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> bool:
    count, has_lists = len(dtypes), any(map(is_sequence, dtypes))
    match operation:
        case op.RowNorm():
            return count == 1 or (count > 1 and not has_lists)
        case Nullify() | HashCode():
            return count == 1 and is_plain(dtypes[0])
        case Join():
            return count > 0 and all(map(is_plain, dtypes))
        case Fold(precisions=precisions):
            return count > 0 and len(precisions) in (0, count) and not has_lists
        case FoldMap():
            return count == 2 and not has_lists
        case RowExpression(dtypes=fitted):
            return tuple(dtypes) == fitted
        case Formula():
            return count == operation.inputs and (count == 1 or not has_lists)
        case Map(keys):
            return count == keys.width and not has_lists
        case op.Project(center):
            return count == len(center) and not has_lists
        case Indicators(multi_hot=multi_hot):
            return count == 1 and has_lists == multi_hot
        case op.Fill() | op.Bucket() | DateParts():
            return count == 1 and not has_lists
        case op.Affine(keyed=op.Keyed(keys=None)):
            return count == 1 and has_lists
    return count == 1


def key_types(
    operation: op.Operation, dtypes: Sequence[pl.DataType]
) -> Iterator[pl.DataType | None]:
    """For each input, the type that it is compared with; None if it is read as a number."""
    match operation:
        case Lookup(table) | op.Fill(table):
            yield table.dtype
        case op.Undo(op.Fill(table)):
            yield from (table.dtype, None)
        case DateParts():  # Its kernel tells dates from text, and refuses the rest.
            yield pl.Null()
        case RowExpression(dtypes=fitted):
            yield from (pl.Null() if dtype.is_temporal() else dtype for dtype in fitted)
        case Map(keys):
            yield from keys.dtypes
        case FoldMap(keys):
            yield from (*keys.dtypes, None)
        case Fold() | LeakCheck():
            yield from [pl.Null()] * len(dtypes)
        case op.Copy() | Nullify() | HashCode() | Join():
            yield from dtypes
        case _:
            yield from [None] * len(dtypes)


def fits(dtype: pl.DataType, key: pl.DataType | None) -> bool:
    element = element_type(dtype)
    return holds_numbers(element) if key is None else are_comparable(element, key)


def result_types(operation: op.Operation, dtypes: Sequence[pl.DataType]) -> list[pl.DataType]:
    """The type of each output, given those of the inputs."""
    first = dtypes[0]
    match operation:
        case op.Fill(value, indicator):
            # Widen a whole fill, rather than cut the fractions of the column that it goes into.
            is_cut = value.dtype.is_integer() and not (first.is_integer() or first == pl.Null)
            return [_FLOAT if is_cut else value.dtype, *[_FLAG] * bool(indicator)]
        case Lookup():
            return [with_elements(first, _CODE)]
        case op.Undo(Indicators(multi_hot=True)):
            return [pl.List(_CODE)]
        case op.Bucket() | Fold() | HashCode() | op.Undo(Indicators()):
            return [_CODE]
        case Indicators():
            return [_FLAG] * len(operation.named())
        case DateParts(parts):
            return [_FLOAT] * len(parts)
        case RowExpression():
            return [operation.result]
        case op.Project(axes=axes):
            return [_FLOAT] * len(axes)
        case op.RowNorm():
            return [with_elements(dtype, _FLOAT) for dtype in dtypes]
        case op.Round(dtype):
            return [with_elements(first, dtype)]
        case op.Undo(Lookup(categories)):
            return [with_elements(first, categories.dtype)]
        case op.Copy():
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
        case op.Fill() | op.Copy() | Nullify():
            roles: list[Role] = [first, "indicator"]
            return roles[:count]
        case Lookup() | op.Bucket() | HashCode():
            return ["code"]
        case Indicators():
            return ["indicator"] * count
    return ["value"] * count
