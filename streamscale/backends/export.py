"""What SQL and ONNX alike cannot express."""

import polars as pl

from streamscale import graph as op
from streamscale.base.columns import is_sequence
from streamscale.errors import UsageError


def refusal(node: op.Node, target: str, reason: str) -> UsageError:
    return UsageError(f"{node.subject} cannot be exported to {target}: {reason}.")


def check_exportable(node: op.Node, target: str, most_entries: int, *, holds_lists: bool) -> None:
    operation, dtype = node.operation, node.inputs[0].dtype
    entries, key_types = _table_of(operation)
    if isinstance(operation, op.Nullify) and (entries := len(operation.held_by(dtype))):
        key_types = [dtype]
    if is_sequence(dtype) and (not holds_lists or isinstance(operation, op.Lookup)):
        reason = f"it works on {dtype}. Leave the column out with drop"
    elif isinstance(operation, op.Lookup) and operation.strict:
        reason = "it cannot raise an error on an unknown value. Fit with unknown='ignore'"
    elif isinstance(operation, op.HashCode):
        reason = (
            "it needs MurmurHash3, which is not built in there. Use Ordinal with max_categories"
        )
    elif entries > most_entries:
        reason = (
            f"its table has {entries:,} entries, and the limit is {most_entries:,}. Use fewer "
            "groups, components or quantiles, or max_categories with unknown='infrequent'"
        )
    elif odd := [dtype for dtype in key_types if not _is_portable(dtype)]:
        reason = f"it looks up values of type {odd[0]}. Cast them to text or numbers before the fit"
    else:
        return
    raise refusal(node, target, reason)


def _is_portable(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype in (pl.String, pl.Boolean, pl.Date, pl.Null)


def _table_of(operation: op.Operation) -> tuple[int, list[pl.DataType]]:
    """How many entries the operation's table has, and the types of its keys."""
    match operation:
        case op.Lookup():
            return len(operation.essential().table()[0]), [operation.categories.dtype]
        case op.Affine(keyed=op.Keyed(centers=centers, keys=keys)):
            return len(centers), [] if keys is None else keys.dtypes
        case op.Interpolate(points) | op.Bucket(points):
            return len(points), []
        case op.Map(keys) | op.Fill(groups=op.Groups(keys)) | op.Clamp(groups=op.Groups(keys)):
            return len(keys), keys.dtypes
        case op.Project(axes=axes):
            return axes.size, []
    return 0, []
