"""Whole tracks as one lazy plan."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import polars as pl

from streamscale import operations as op
from streamscale.backends.key_index import check_comparable
from streamscale.backends.polars import arithmetic
from streamscale.backends.polars.tables import Codes, Groups, UnknownLog
from streamscale.core.columns import (
    col,
    element_type,
    float_type,
    holds_numbers,
    is_sequence,
    require,
    unnamed,
    with_elements,
)
from streamscale.core.errors import DataError, listing

_FLOAT = pl.Float64()


class Plan:
    """Applies tracks to frames. Lookup tables are built on first use, and kept."""

    def __init__(self, tracks: Sequence[op.Track]) -> None:
        self.tracks = tuple(tracks)

    def __reduce__(self) -> tuple[type["Plan"], tuple[Sequence[op.Track]]]:
        return Plan, (self.tracks,)

    @cached_property
    def _lowered(self) -> dict[str, "_Lowered"]:
        return {track.column: _Lowered(track) for track in self.tracks}

    def only(self, columns: Iterable[str]) -> "Plan":
        """A plan for some of the tracks, which shares their tables with this one."""
        kept = set(columns)
        plan = Plan([track for track in self.tracks if track.column in kept])
        plan._lowered = {name: lowered for name, lowered in self._lowered.items() if name in kept}
        return plan

    def reads(self, *, inverse: bool = False) -> list[str]:
        """The columns that the plan looks at."""
        own = [name for t in self.tracks for name in (t.outputs if inverse else [t.column])]
        keys = [name for t in self.tracks for name in t.group_keys if name not in self._lowered]
        return list(dict.fromkeys(own + keys))

    def layout(self, names: Sequence[str], *, inverse: bool = False) -> list[tuple[str, bool]]:
        """The columns that come out, in order, and whether each is computed."""
        require(self.reads(inverse=inverse), dict.fromkeys(names))
        if inverse:
            becomes = {
                name: [t.column] * (i == 0) for t in self.tracks for i, name in enumerate(t.outputs)
            }
        else:
            becomes = {track.column: track.outputs for track in self.tracks}
        layout = [(new, name in becomes) for name in names for new in becomes.get(name, [name])]
        computed = {name for name, is_computed in layout if is_computed}
        passing = [name for name, is_computed in layout if not is_computed]
        if clashes := [name for name in passing if name in computed]:
            raise name_clash(clashes)
        return layout

    def apply(
        self, frame: pl.LazyFrame, *, inverse: bool = False, unknown: UnknownLog | None = None
    ) -> pl.LazyFrame:
        """As the plan runs, it adds to `unknown` how many unknown categories each batch had."""
        schema = frame.collect_schema()
        layout = self.layout(schema.names(), inverse=inverse)
        if inverse:
            return self._undo(frame).select(col(name) for name, _ in layout)

        outputs: dict[str, pl.Expr] = {}
        codes = []
        for lowered in self._lowered.values():
            value, flags = lowered.forward(schema, unknown)
            last = lowered.track.operations[-1]
            if isinstance(last, op.Indicators):  # The code is found once, for all of them.
                held = f"\0code of {lowered.track.column}"
                codes.append(value.alias(held))
                outputs |= {
                    name: pl.col(held).eq_missing(code).cast(pl.UInt8)
                    for code, name in last.named()
                }
            else:
                outputs[lowered.track.column] = value
            outputs |= flags
        return frame.with_columns(codes).select(
            outputs[name].alias(name) if computed else col(name) for name, computed in layout
        )

    def _undo(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        op.check_invertible(self.tracks)
        # Group keys are needed as they first were, so tracks that read none go first.
        for keyed in (False, True):
            chosen = [track.column for track in self.tracks if bool(track.group_keys) == keyed]
            schema = frame.collect_schema()
            frame = frame.with_columns(self._lowered[name].backward(schema) for name in chosen)
        return frame


def through(
    operations: Sequence[op.Operation], values: pl.Series, *, inverse: bool = False
) -> pl.Series:
    """A few values, put through some operations."""
    if not operations:
        return values
    track = op.Track.unnamed("x", values.dtype, operations)
    return Plan([track]).apply(values.to_frame("x").lazy(), inverse=inverse).collect().to_series()


class _Lowered:
    """One track's expressions, and the tables behind them."""

    def __init__(self, track: op.Track) -> None:
        self.track = track
        self._tables: dict[int, Codes | Groups] = {}
        for place, operation in enumerate(track.operations):
            if isinstance(operation, op.Lookup):
                self._tables[place] = Codes(track.column, operation)
            elif isinstance(operation, op.Affine) and operation.keyed:
                self._tables[place] = Groups(track.column, operation)

    def forward(
        self, schema: pl.Schema, unknown: UnknownLog | None
    ) -> tuple[pl.Expr, dict[str, pl.Expr]]:
        name = self.track.column
        value, dtype, flags = unnamed(col(name)), schema[name], {}
        for place, operation in enumerate(self.track.operations):
            table = self._tables.get(place)
            if isinstance(table, Codes):
                value, dtype = table.encode(value, dtype, unknown), pl.Int32()
            elif isinstance(operation, op.Fill):
                value, dtype = self._with_gaps_as_null(value, dtype, operation.value.dtype)
                if operation.indicator:
                    flags[operation.indicator] = value.is_null().cast(pl.UInt8)
                value = value.fill_null(pl.lit(operation.value).first().cast(dtype))
            elif not isinstance(operation, op.Indicators):
                value, dtype = self._as_floats(value, dtype)
                if table is not None:
                    value = table.apply(value, dtype, schema, inverse=False)
                else:
                    value = arithmetic.each(value, dtype, arithmetic.forward(operation))
                dtype = pl.Int32() if isinstance(operation, op.Bucket) else dtype
        if self.track.rounding is not None:
            value = value.cast(with_elements(dtype, self.track.rounding))
        return value, flags

    def backward(self, schema: pl.Schema) -> pl.Expr:
        track = self.track
        value, dtype = unnamed(col(track.outputs[0])), schema[track.outputs[0]]
        is_arithmetic = False
        for place, operation in reversed(list(enumerate(track.operations))):
            table = self._tables.get(place)
            if isinstance(operation, op.Indicators):
                value, dtype = _hot_code(operation), pl.Int32()
            elif isinstance(table, Codes):
                value, dtype, is_arithmetic = table.decode(value, dtype), table.dtype, False
            elif isinstance(operation, op.Fill):
                value = pl.when(col(operation.indicator or "") == 0).then(value)
            else:
                (value, dtype), is_arithmetic = self._as_floats(value, dtype), True
                if table is not None:
                    value = table.apply(value, dtype, schema, inverse=True)
                else:
                    value = arithmetic.each(value, dtype, arithmetic.backward(operation))
        if is_arithmetic:
            value = value.cast(with_elements(dtype, float_type(track.dtype)))
        return value.alias(track.column)

    def _as_floats(self, value: pl.Expr, dtype: pl.DataType) -> tuple[pl.Expr, pl.DataType]:
        fitted = self.track.dtype
        if dtype == pl.Null:
            dtype = fitted
        elif not holds_numbers(element_type(dtype)) or is_sequence(dtype) != is_sequence(fitted):
            raise DataError(
                f"Column {self.track.column!r} holds {dtype}, but held {self.track.dtype} in the "
                "fit. Cast it first."
            )
        floats = with_elements(dtype, _FLOAT)
        return value.cast(floats), floats

    def _with_gaps_as_null(
        self, value: pl.Expr, dtype: pl.DataType, fill: pl.DataType
    ) -> tuple[pl.Expr, pl.DataType]:
        """Widen the column so that it can hold the fill."""
        check_comparable(self.track.column, dtype, fill)
        if fill.is_integer() and not (dtype.is_integer() or dtype == pl.Null):
            fill = _FLOAT
        value = value.cast(fill)
        return value.fill_nan(None) if fill.is_float() else value, fill


def _hot_code(indicators: op.Indicators) -> pl.Expr:
    """The code whose column is largest; if all are zero, the dropped code, or else null."""
    codes, names = zip(*indicators.named(), strict=True)
    dropped = indicators.names.index(None) if None in indicators.names else None
    row = pl.concat_arr(unnamed(col(name)).cast(_FLOAT) for name in names)
    code = row.arr.arg_max().replace_strict(range(len(codes)), codes, return_dtype=pl.Int32)
    return pl.when(row.arr.max() > 0).then(code).otherwise(pl.lit(dropped, pl.Int32))


def name_clash(names: Sequence[str]) -> DataError:
    return DataError(f"The data already has the output column {listing(names)}. Rename or drop it.")
