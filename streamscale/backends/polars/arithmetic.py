"""Operations on numbers as elementwise Polars expressions, in both directions."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends import normal
from streamscale.core.segments import Array

_FLOAT = pl.Float64()


def each(value: pl.Expr, dtype: pl.DataType, function: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    if isinstance(dtype, pl.Array):
        return value.arr.eval(function(pl.element()))
    if isinstance(dtype, pl.List):
        return value.list.eval(function(pl.element()))
    return function(value)


def forward(operation: op.Operation) -> Callable[[pl.Expr], pl.Expr]:
    match operation:
        case op.Affine(center, scale):
            return lambda x: _divide(x - center, scale)
        case op.Stretch(width, start):
            return lambda x: x * width + start
        case op.Clamp(lower, upper):
            return lambda x: x.clip(lower, upper)
        case op.SignedLog():
            return lambda x: x.sign() * x.abs().log1p()
        case op.Interpolate():
            segments = operation.segments()
            return lambda x: _in_numpy(x, lambda values: _interpolate(values, *segments))
        case op.Probit():
            return lambda x: pl.when(x.is_finite()).then(_probit(x)).otherwise(x)
        case op.Bucket(edges):
            return lambda x: (
                _in_numpy(x, lambda values: _bucket(values, edges)).fill_nan(None).cast(pl.Int32)
            )
    raise AssertionError(operation)


def backward(operation: op.Operation) -> Callable[[pl.Expr], pl.Expr]:
    match operation:
        case op.Affine(center, scale):
            return lambda y: y * scale + center
        case op.Stretch(width, start):
            return lambda y: _divide(y - start, width)
        case op.Clamp():
            return lambda y: y
        case op.SignedLog():
            return lambda y: _in_numpy(y, lambda values: np.copysign(np.expm1(abs(values)), values))
        case op.Interpolate(knots):
            levels = operation.levels
            return lambda y: _in_numpy(
                y, lambda v: np.where(np.isinf(v), v, np.interp(v, levels, knots))
            )
        case op.Probit():
            return _normal_level
    raise AssertionError(operation)


def _divide(x: pl.Expr, divisor: float) -> pl.Expr:
    # Polars divides a batch by a literal through its reciprocal, but a single row truly, and
    # the last bit differs. Clipping makes the divisor a column, which is always truly divided.
    return x if divisor == 1 else x / x.clip(divisor, divisor)


def _in_numpy(x: pl.Expr, function: Callable[[Array], Array]) -> pl.Expr:
    """For what Polars has no streaming expression."""

    def run(batch: pl.Series) -> pl.Series:
        with np.errstate(all="ignore"):
            return with_nulls_of(batch, function(batch.to_numpy()))

    return x.map_batches(run, _FLOAT, is_elementwise=True)


def with_nulls_of(original: pl.Series, values: Array) -> pl.Series:
    result = pl.Series(values, dtype=_FLOAT)
    return result.scatter(original.is_null().arg_true(), None) if original.has_nulls() else result


def _interpolate(values: Array, knots: Array, at: Array, after: Array, slopes: Array) -> Array:
    held = values.clip(knots[0], knots[-1])
    knot = np.searchsorted(knots, held, "right") - 1
    beyond = held - knots[knot]
    levels = np.where(beyond == 0, at[knot], after[knot] + beyond * slopes[knot])
    levels[values > knots[-1]] = 1
    return np.where(np.isfinite(values), levels, values)


def _bucket(values: Array, edges: Array) -> Array:
    return np.where(np.isnan(values), np.nan, np.searchsorted(edges, values, "right"))


def _probit(level: pl.Expr) -> pl.Expr:
    def run(batch: pl.Series) -> pl.Series:
        held = batch.clip(op.Probit.MARGIN, 1 - op.Probit.MARGIN).to_numpy()
        q = held - 0.5
        # Polars' logarithm is the C library's, as Python's is; NumPy's differs in the last bit.
        depth = np.sqrt(-pl.Series(np.minimum(held, 1 - held)).log().to_numpy())
        inner = abs(q) <= normal.CENTRAL_REACH
        return pl.Series(np.where(inner, normal.central(q), np.copysign(normal.tail(depth), q)))

    return level.map_batches(run, _FLOAT, is_elementwise=True)


def _normal_level(z: pl.Expr) -> pl.Expr:
    level = (z * -math.sqrt(0.5)).erfc() * 0.5
    edge = op.Probit.MARGIN * 1.0001  # The ends were held at the margin, then perhaps rounded.
    snapped = pl.when(level < edge).then(0.0).when(level > 1 - edge).then(1.0).otherwise(level)
    return pl.when(z.is_finite()).then(snapped).otherwise(z)
