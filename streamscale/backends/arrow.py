"""A plan over an Arrow table. Columns that only pass through are left as they are."""

from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.polars import Plan, UnknownLog
from streamscale.core.interop import to_polars
from streamscale.operations import Affine, Track

_BLOCK = 1 << 15


class ArrowPlan:
    """Plain scaling, which is most of any write, runs in NumPy; all else in the Polars plan.

    Both round alike. NumPy divides in place, where Polars needs three new columns to divide
    truly, and it has no query to plan for each batch.
    """

    def __init__(self, plan: Plan, *, inverse: bool) -> None:
        self.plan, self.inverse = plan, inverse
        self._direct = {} if inverse else {t.column: t for t in plan.tracks if _is_plain_scaling(t)}

    @cached_property
    def _rest(self) -> Plan:
        return self.plan.only([t.column for t in self.plan.tracks if t.column not in self._direct])

    def __call__(self, table: pa.Table, unknown: UnknownLog | None = None) -> pa.Table:
        layout = self.plan.layout(table.column_names, inverse=self.inverse)
        given = dict(zip(table.column_names, table.columns, strict=True))
        is_direct = all(_numpy_type(given[name].type) for name in self._direct)
        plan, computed = self._rest if is_direct else self.plan, {}
        if plan.tracks:
            read = to_polars(table.select(plan.reads(inverse=self.inverse))).lazy()
            query = plan.apply(read, inverse=self.inverse, unknown=unknown)
            arrow = query.collect(engine="in-memory").to_arrow(compat_level=pl.CompatLevel.oldest())
            computed = dict(zip(arrow.column_names, arrow.columns, strict=True))
        if is_direct:
            computed |= {name: _scale(given[name], track) for name, track in self._direct.items()}
        schema = table.schema
        fields = [
            pa.field(name, computed[name].type) if new else schema.field(name)
            for name, new in layout
        ]
        columns = [(computed if new else given)[name] for name, new in layout]
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _is_plain_scaling(track: Track) -> bool:
    first, *rest = track.operations
    return isinstance(first, Affine) and not (first.keyed or rest) and track.dtype.is_numeric()


def _numpy_type(dtype: pa.DataType) -> str | None:
    if pa.types.is_floating(dtype):
        return f"f{dtype.byte_width}"
    if pa.types.is_integer(dtype):
        return f"{'i' if pa.types.is_signed_integer(dtype) else 'u'}{dtype.byte_width}"
    return None


@np.errstate(all="ignore")
def _scale(column: pa.ChunkedArray, track: Track) -> pa.ChunkedArray:
    affine = track.operations[0]
    dtype = pa.float32() if track.rounding == pl.Float32 else pa.float64()
    assert isinstance(affine, Affine)
    chunks, scratch = [], np.empty(min(len(column), _BLOCK))
    for chunk in filter(len, column.chunks):
        # The validity bitmap is shared. It can only be sliced by bytes, hence the few extra slots.
        validity, data = chunk.buffers()
        skipped, lead = divmod(chunk.offset, 8)
        stored = np.frombuffer(data, _numpy_type(chunk.type), chunk.offset + len(chunk))
        values = stored[chunk.offset :]
        buffer = pa.allocate_buffer((lead + len(chunk)) * dtype.byte_width)
        result = np.frombuffer(buffer, _numpy_type(dtype))[lead:]
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            centred = np.subtract(block, affine.center, out=scratch[: len(block)], dtype=np.float64)
            np.divide(centred, affine.scale, out=result[start : start + _BLOCK], dtype=np.float64)
        buffers = [validity and validity.slice(skipped), buffer]
        chunks.append(pa.Array.from_buffers(dtype, len(chunk), buffers, chunk.null_count, lead))
    return pa.chunked_array(chunks, dtype)
