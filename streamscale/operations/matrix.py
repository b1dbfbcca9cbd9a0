"""Whether some columns can share one matrix, and of what type."""

from collections.abc import Mapping, Sequence

import polars as pl

from streamscale.core.columns import holds_numbers, is_sequence
from streamscale.core.errors import UsageError, listing
from streamscale.operations.codes import Codes
from streamscale.operations.nodes import Column

_EXACT_IN_FLOAT32 = 2**24


def matrix_type(
    columns: Sequence[Column], codes: Mapping[str, Codes], asked: pl.DataType | None
) -> pl.DataType:
    """The type `asked` for at the fit, or else float64 unless every value is float32."""
    if not columns:
        raise UsageError(
            "A matrix holds the columns that the steps produce, and here there are none. Fit a "
            "step on each feature."
        )
    if lists := [x.name for x in columns if is_sequence(x.dtype)]:
        raise UsageError(
            f"A matrix cannot hold the lists in {listing(lists)}. Leave them out, encode them "
            "with OneHot, or take batches with format='dict'."
        )
    others = [x for x in columns if not (holds_numbers(x.dtype) or x.dtype == pl.Boolean)]
    if others:
        raise UsageError(
            f"A matrix holds only numbers, but {others[0].name!r} comes out as {others[0].dtype}. "
            "Add a step that encodes it, or leave it out."
        )
    large = [name for name, x in codes.items() if max(x.highest, -x.lowest) > _EXACT_IN_FLOAT32]
    if large and asked == pl.Float32:
        raise UsageError(
            f"The codes of {listing(large)} go beyond {_EXACT_IN_FLOAT32:,}, so float32 would "
            "merge some. Fit with dtype='float64', or take batches with format='dict'."
        )
    values = {x.dtype for x in columns if x.role == "value"}
    return asked or (pl.Float32() if values == {pl.Float32()} and not large else pl.Float64())
