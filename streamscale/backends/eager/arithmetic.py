"""Arithmetic on float64 arrays: NumPy's primitives, and what is not written as a tree.

NumPy's logarithms, exponentials and sines can differ in the last bit from the C library's, which
Polars and Python use. So only inverses call NumPy's.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale import graph as op
from streamscale.backends.arithmetic import INFIX, compiled, tree_of
from streamscale.backends.eager.values import Value, as_numbers
from streamscale.base.arrays import Array
from streamscale.base.loops import bound_and_scale, products

_FEW_VALUES = 512  # Up to here, `math` beats a call to Polars: 7 times over, for 32 rows.
_FEW_ROWS = 2048  # Up to here, a conversion to NumPy makes a float64 frame take 30% longer.
_LISTED_LOGS = 1 << 15
_CACHED_VALUES = 1 << 15  # This many values stay in the processor's cache.


class RoundedScaling:
    """The fused kernel of a plain `Affine`, the `Round` after it, and any plain `Clamp` before it.

    It makes the ramps of `Piecewise` three times as fast as the three kernels do.
    """

    def __init__(self, affine: op.Affine, rounding: op.Round, clamp: op.Clamp | None) -> None:
        lower, upper = (None, None) if clamp is None else (clamp.lower, clamp.upper)
        self._bounds = -math.inf if lower is None else lower, math.inf if upper is None else upper
        self._is_plain = clamp is None
        self.center, self.scale, self.dtype = affine.center, affine.scale, rounding.dtype
        self._result = np.dtype("f4" if rounding.dtype == pl.Float32 else "f8")
        self._constants: tuple[int, pl.Series, pl.Series] | None = None

    def __call__(self, value: Value) -> Value:
        if self._is_plain and isinstance(value, pl.Series) and (rows := value.len()) <= _FEW_ROWS:
            # Polars divides by a single number through its reciprocal, which changes the last bit.
            if (constants := self._constants) is None or constants[0] != rows:
                center, scale = (pl.Series(np.full(rows, x)) for x in (self.center, self.scale))
                constants = self._constants = rows, center, scale
            floats = value if type(value.dtype) is pl.Float64 else value.cast(pl.Float64)
            scaled = (floats - constants[1]) / constants[2]
            return scaled if self._result.itemsize == 8 else scaled.cast(self.dtype)

        numbers = as_numbers(value)
        # Arrow's pool keeps its pages, where NumPy's would be faulted in for every batch.
        room = pa.allocate_buffer(len(numbers.values) * self._result.itemsize)
        result = np.frombuffer(room, self._result)
        bound_and_scale(numbers.values, *self._bounds, self.center, self.scale, result)
        return numbers.holding(result)


def function_of(operation: op.Operation, inputs: int) -> Callable[..., Array]:
    """Return the function of float64 arrays for an operation that is written as a tree."""
    return compiled(tree_of(operation), inputs, _PRIMITIVES)


def inverse_signed_log(y: Array) -> Array:
    return np.asarray(np.copysign(np.expm1(abs(y)), y))


def inverse_interpolation(levels: Array, knots: Array, y: Array) -> Array:
    return np.where(np.isinf(y), y, np.interp(y, levels, knots))


def inverse_power(power: op.PowerTransform, y: Array) -> Array:
    below, above = power.arms
    is_negative = (y < below.offset + above.offset) & power.signed
    start, unit, exponent, weight, offset = (
        np.where(is_negative, *pair) for pair in zip(below, above, strict=True)
    )
    curve = (y - offset) / weight
    level = np.where(exponent == 0, curve, np.log1p(exponent * curve) / exponent)
    size = start + unit * np.expm1(level) if power.signed else unit * np.exp(level)
    return np.where(np.isinf(y), y, np.where(is_negative, -size, size))


def inverse_probit(z: Array) -> Array:
    level = pl.Series(z * -math.sqrt(0.5)).erfc().to_numpy() * 0.5
    edge = op.Probit.MARGIN * 1.0001  # The ends were held at the margin, then perhaps rounded.
    return np.select([~np.isfinite(z), level < edge, level > 1 - edge], [z, 0.0, 1.0], level)


def project(operation: op.Project, columns: Sequence[Array] | Array) -> Array:
    """Return the projected rows. `matmul` would give a row other bits alone than in a batch."""
    result = np.empty((len(operation.axes), len(columns[0])))
    size = max(_CACHED_VALUES // max(operation.axes.shape), 256)
    for start in range(0, result.shape[1], size):
        run = slice(start, start + size)
        block = columns[:, run] if isinstance(columns, np.ndarray) else [x[run] for x in columns]
        centred = np.array(block, np.float64) - operation.center[:, None]
        result[:, run] = products(operation.axes.T, centred)
    return result


def normalize_rows(norm: str, columns: Sequence[Array], nulls: Sequence[Array | None]) -> Array:
    values = np.array(columns, np.float64)
    sizes = np.array(list(map(_sizes, values, nulls)))
    largest = _or_one(sizes.max(axis=0))
    values /= largest
    if norm != "max":
        sizes /= largest
        values /= _length(norm, reduce(np.add, sizes * sizes if norm == "l2" else sizes))
    return values


def normalize_lists(norm: str, values: Array, nulls: Array | None, rows: Array) -> Array:
    """Return the elements over the norms of their lists. `rows` gives each one's row."""
    sizes, largest = _sizes(values, nulls), np.zeros(rows[-1] + 1 if len(rows) else 0)
    np.maximum.at(largest, rows, sizes)
    largest = _or_one(largest).take(rows)
    if norm == "max":
        return np.asarray(values / largest)
    sizes /= largest
    totals = np.bincount(rows, sizes * sizes if norm == "l2" else sizes)
    return np.asarray(values / largest / _length(norm, totals).take(rows))


def _sizes(values: Array, nulls: Array | None) -> Array:
    counts = np.isfinite(values) if nulls is None else np.isfinite(values) & ~nulls
    return np.where(counts, abs(values), 0.0)


def _length(norm: str, total: Array) -> Array:
    return _or_one(np.sqrt(total) if norm == "l2" else total)


def _or_one(divisor: Array) -> Array:
    return np.where(divisor > 0, divisor, 1.0)


def _log1p(x: Array) -> Array:
    """Return `log1p` of values that are not negative. A table does counts 3 times as fast."""
    if len(x) <= _FEW_VALUES:
        return np.fromiter(map(math.log1p, x.tolist()), np.float64, len(x))
    if np.mean(_as_counts(x[:_FEW_VALUES]) == x[:_FEW_VALUES]) < 0.5:
        return pl.Series(x).log1p().to_numpy()
    counts = _as_counts(x)
    logs, others = _logs_of_counts().take(counts), np.flatnonzero(counts != x)
    logs[others] = _log1p(x[others])
    return logs


@np.errstate(invalid="ignore")  # Whatever a NaN or a huge value becomes, it then differs from `x`.
def _as_counts(x: Array) -> Array:
    counts: Array = x.astype(np.int64)
    return counts.clip(0, _LISTED_LOGS - 1, out=counts)


@cache
def _logs_of_counts() -> Array:
    return pl.Series(np.arange(float(_LISTED_LOGS))).log1p().to_numpy()


def _in_polars(method: str, x: Array) -> Array:
    result: pl.Series = getattr(pl.Series(np.atleast_1d(x)), method)()
    return result.to_numpy()


_PRIMITIVES: dict[str, Callable[..., object] | str] = {
    **INFIX,
    **{name: partial(_in_polars, name) for name in ("log", "exp", "sin", "cos")},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "floor", "clip", "copysign")},
    "number": np.float64,
    "table": np.array,
    "-": partial(np.subtract, dtype=np.float64),
    "/": lambda a, b: a / (b + 0.0),
    "pow": lambda a, b: np.float_power(a + 0.0, b),  # Unlike `power`, it calls the C library.
    "log1p": _log1p,
    "lesser": np.minimum,
    "is_nan": np.isnan,
    "is_finite": np.isfinite,
    "choose": np.where,
    "search": lambda x, table: table.searchsorted(x, "right") - 1,
    "pick": lambda index, table: table[index],
}
