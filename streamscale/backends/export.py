"""What SQL and ONNX alike cannot express."""

import polars as pl

from streamscale import operations as op
from streamscale.core.columns import is_sequence
from streamscale.core.errors import UsageError


def refusal(track: op.Track, step: str, target: str, reason: str) -> UsageError:
    return UsageError(
        f"The {step} step on {track.column!r} cannot be exported to {target}: {reason}."
    )


def check_exportable(track: op.Track, target: str, most_entries: int, *, holds_lists: bool) -> None:
    for step, operation in track.named_operations():
        entries, key_types = _table_of(operation)
        if is_sequence(track.dtype) and not holds_lists:
            reason = f"it works on {track.dtype}. Leave the column out with drop"
        elif isinstance(operation, op.Lookup) and operation.strict:
            reason = "it cannot raise an error on an unknown value. Fit with unknown='ignore'"
        elif entries > most_entries:
            reason = (
                f"its table has {entries:,} entries, and the limit is {most_entries:,}. Use fewer "
                "groups or quantiles, or max_categories with unknown='infrequent'"
            )
        elif odd := [dtype for dtype in key_types if not _is_portable(dtype)]:
            reason = (
                f"it looks up values of type {odd[0]}. Cast them to text or numbers before the fit"
            )
        else:
            continue
        raise refusal(track, step, target, reason)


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
    return 0, []
