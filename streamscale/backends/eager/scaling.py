"""Plain scaling and its rounding as one kernel, since that is most of any transform."""

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale import operations as op
from streamscale.backends.eager.values import Value, as_numbers

_FEW_ROWS = 2048  # Up to here, crossing to NumPy and back costs more than the arithmetic.
_BLOCK = 1 << 15  # Values that stay in the processor's cache.


class RoundedScaling:
    def __init__(self, affine: op.Affine, rounding: op.Round) -> None:
        self.center, self.scale, self.dtype = affine.center, affine.scale, rounding.dtype
        self._result = np.dtype("f4" if rounding.dtype == pl.Float32 else "f8")
        self._constants: tuple[pl.Series, pl.Series] | None = None

    def __call__(self, value: Value) -> Value:
        if isinstance(value, pl.Series) and (rows := len(value)) <= _FEW_ROWS:
            # By a single number, Polars would multiply with the reciprocal, which rounds otherwise.
            if (constants := self._constants) is None or len(constants[0]) != rows:
                center, scale = (pl.Series(np.full(rows, x)) for x in (self.center, self.scale))
                constants = self._constants = center, scale
            scaled = (value.cast(pl.Float64) - constants[0]) / constants[1]
            return scaled if self._result.itemsize == 8 else scaled.cast(self.dtype)

        numbers = as_numbers(value)
        values, scratch = numbers.values, np.empty(min(len(numbers.values), _BLOCK))
        # Arrow's pool keeps its pages, where NumPy's would be faulted in for every batch.
        result = np.frombuffer(
            pa.allocate_buffer(len(values) * self._result.itemsize), self._result
        )
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            centred = np.subtract(block, self.center, out=scratch[: len(block)], dtype=np.float64)
            np.divide(centred, self.scale, out=result[start : start + _BLOCK], dtype=np.float64)
        return numbers.holding(result)
