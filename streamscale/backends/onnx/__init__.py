"""Operations as an ONNX graph.

Tensors have no null. A missing number, code or date is NaN, and missing text is the empty string.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.accumulators.segments import Array
from streamscale.backends import normal
from streamscale.backends.export import check_exportable, refusal
from streamscale.backends.key_index import KeyIndex
from streamscale.columns import element_type, unnamed
from streamscale.extras import needing_extra
from streamscale.version import __version__

with needing_extra("onnx", "Writing ONNX"):
    from onnx import ModelProto, TensorProto, helper, numpy_helper

MOST_ENTRIES = 1_000_000

_DOUBLE, _INT64, _STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
_OPSETS = {"": 17, "ai.onnx.ml": 3}


def to_onnx(tracks: Sequence[op.Track], inputs: Sequence[str]) -> ModelProto:
    graph = _Graph([*inputs, *(name for track in tracks for name in track.outputs)])
    types = {name: dtype for track in tracks for name, dtype in track.group_keys.items()}
    types |= {track.column: element_type(track.dtype) for track in tracks}
    widths = {track.column: _width(track) for track in tracks}
    for track in tracks:
        check_exportable(track, "ONNX", MOST_ENTRIES, holds_lists=widths[track.column] is not None)
        if not track.column:
            raise refusal(track, track.steps[0], "ONNX", "a tensor needs a name. Rename the column")
    tables = [(name, keys) for track in tracks for name, keys in _key_columns(track)]
    values = {
        name: graph.input(
            name,
            _input_type(types[name], [keys for column, keys in tables if column == name]),
            widths.get(name),
        )
        for name in inputs
    }
    for track in tracks:
        for name, value in _lower(track, values).items():
            # A graph's names are unique, so a column that keeps its name needs another.
            graph.output(name, value, widths[track.column], taken=values.keys())
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    body = helper.make_graph(
        graph.nodes, "streamscale", graph.inputs, graph.outputs, graph.constants
    )
    return helper.make_model(
        body,
        opset_imports=opsets,
        ir_version=8,
        producer_name="streamscale",
        producer_version=__version__,
    )


def _width(track: op.Track) -> int | None:
    """The length of every row of a list or array column, if they have one."""
    if isinstance(track.dtype, pl.Array):
        return track.dtype.size
    keyed = (o.keyed for o in track.operations if isinstance(o, op.Affine) and o.keyed)
    return next((len(table.centers) for table in keyed if table.keys is None), None)


def _key_columns(track: op.Track) -> list[tuple[str, pl.Series]]:
    found = []
    for operation in track.operations:
        match operation:
            case op.Lookup():
                found.append((track.column, operation.table()[0]))
            case op.Fill(value):
                found.append((track.column, value))
            case op.Affine(keyed=op.Keyed(keys=pl.DataFrame() as keys)):
                found += [(column.name, unnamed(column)) for column in keys]
    return found


def _input_type(dtype: pl.DataType, tables: list[pl.Series]) -> int:
    """Doubles leave room for NaN, but cannot tell long ids apart."""
    if dtype == pl.String or any(keys.dtype == pl.String for keys in tables):
        return _STRING
    if any(
        keys.dtype.is_integer() and (keys.cast(pl.Float64).abs() >= 2**53).any() for keys in tables
    ):
        return TensorProto.UINT64 if dtype == pl.UInt64 else _INT64
    return TensorProto.FLOAT if dtype in (pl.Float32, pl.Float16) else _DOUBLE


class _Graph:
    def __init__(self, names: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._names, self._count = set(names), 0

    def input(self, name: str, kind: int, width: int | None) -> "_Tensor":
        self.inputs.append(
            helper.make_tensor_value_info(name, kind, ["rows", width][: 1 + bool(width)])
        )
        return _Tensor(self, name, kind)

    def output(self, name: str, value: "_Tensor", width: int | None, taken: Any) -> None:
        if name in taken:
            while name in self._names:
                name += "_out"
            self._names.add(name)
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(
            helper.make_tensor_value_info(name, value.kind, ["rows", width][: 1 + bool(width)])
        )

    def constant(self, value: Any) -> "_Tensor":
        tensor = numpy_helper.from_array(
            np.asarray(value, object if isinstance(value, str) else None), self._fresh()
        )
        self.constants.append(tensor)
        return _Tensor(self, tensor.name, tensor.data_type)

    def node(
        self, operator: str, *arguments: Any, kind: int | None = None, **attributes: Any
    ) -> "_Tensor":
        tensors = [a if isinstance(a, _Tensor) else self.constant(a) for a in arguments]
        self.nodes.append(
            helper.make_node(
                operator, [t.name for t in tensors], [name := self._fresh()], **attributes
            )
        )
        return _Tensor(self, name, kind or tensors[-1].kind)

    def _fresh(self) -> str:
        self._count += 1
        return name if (name := f"_{self._count}") not in self._names else self._fresh()


@dataclass(frozen=True)
class _Tensor:
    graph: _Graph
    name: str
    kind: int

    def __add__(self, other: Any) -> "_Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "_Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "_Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "_Tensor":
        return self.apply("Div", other)

    def apply(self, operator: str, *others: Any) -> "_Tensor":
        return self.graph.node(operator, self, *others, kind=self.kind)

    def test(self, operator: str, *others: Any) -> "_Tensor":
        return self.graph.node(operator, self, *others, kind=TensorProto.BOOL)

    def choose(self, if_true: Any, if_false: Any) -> "_Tensor":
        return self.graph.node("Where", self, if_true, if_false)

    def cast(self, kind: int) -> "_Tensor":
        return self if kind == self.kind else self.graph.node("Cast", self, kind=kind, to=kind)

    def pick(self, table: Array) -> "_Tensor":
        """The table's entries at these positions; -1 is the last."""
        held = self.graph.constant(table)
        return held.apply("Gather", self)

    def is_finite(self) -> "_Tensor":
        return self.apply("Abs").test("Less", np.inf)

    def is_missing(self) -> "_Tensor":
        if self.kind == _STRING:
            return _position(self, pl.Series([""])).test("Equal", 0)
        return self.cast(_DOUBLE).test("IsNaN")

    def clamp(self, lower: float | None, upper: float | None) -> "_Tensor":
        held = self if lower is None else self.test("Less", lower).choose(lower, self)
        return held if upper is None else held.test("Greater", upper).choose(upper, held)


def _lower(track: op.Track, inputs: dict[str, _Tensor]) -> dict[str, _Tensor]:
    x, is_whole = inputs[track.column], False
    flags: dict[str, _Tensor] = {}
    for operation in track.operations:
        match operation:
            case op.Indicators():
                return {
                    name: x.test("Equal", float(code)).cast(TensorProto.UINT8)
                    for code, name in operation.named()
                } | flags
            case op.Lookup():
                x = _lookup(x, operation.essential())
                is_whole = None not in (operation.missing_code, operation.unknown_code)
            case op.Fill(value, indicator):
                missing = x.is_missing()
                if indicator:
                    flags[indicator] = missing.cast(TensorProto.UINT8)
                if x.kind == _STRING:
                    x = missing.choose(value.item(), x)
                elif x.kind in (_DOUBLE, TensorProto.FLOAT):
                    x = missing.choose(float(value.item()), x.cast(_DOUBLE))
            case _:
                x, is_whole = (
                    _arithmetic(
                        x.cast(_DOUBLE), operation, inputs, is_matrix=_width(track) is not None
                    ),
                    False,
                )
    if track.rounding is not None:
        x = x.cast(TensorProto.FLOAT if track.rounding == pl.Float32 else _DOUBLE)
    return {track.column: x.cast(_INT64) if is_whole else x} | flags


def _arithmetic(
    x: _Tensor, operation: op.Operation, inputs: dict[str, _Tensor], *, is_matrix: bool
) -> _Tensor:
    match operation:
        case op.Affine(center, scale, None):
            return (x - center) / scale
        case op.Affine(keyed=op.Keyed(centers, scales, None)):
            return (x - centers) / scales
        case op.Affine(center, scale, op.Keyed(centers, scales, pl.DataFrame() as keys)):
            slot = _group(keys, inputs)
            slot = slot.apply("Unsqueeze", np.array([1])) if is_matrix else slot
            return (x - slot.pick(np.append(centers, center))) / slot.pick(np.append(scales, scale))
        case op.Stretch(width, start):
            return x * width + start
        case op.Clamp(lower, upper):
            return x.clamp(lower, upper)
        case op.SignedLog():
            size = x.apply("Abs")
            # ONNX has no log1p, and adding 1 would round a small value away.
            series = x * (size * (size * (1 / 3) - 0.5) + 1.0)
            return size.test("Less", 1e-4).choose(
                series, (size + 1.0).apply("Log") * x.test("Less", 0.0).choose(-1.0, 1.0)
            )
        case op.Interpolate():
            knots, at, after, slopes = operation.segments()
            held = x.clamp(knots[0], knots[-1])
            knot = _count_up_to(held, knots) - 1
            beyond = held - knot.pick(knots)
            level = beyond.test("Equal", 0.0).choose(
                knot.pick(at), knot.pick(after) + beyond * knot.pick(slopes)
            )
            return x.is_finite().choose(x.test("Greater", knots[-1]).choose(1.0, level), x)
        case op.Probit():
            level = x.clamp(op.Probit.MARGIN, 1 - op.Probit.MARGIN)
            q, number = level - 0.5, x.graph.constant
            is_low = q.test("Less", 0.0)
            depth = (is_low.choose(level, number(1.0) - level).apply("Log") * -1.0).apply("Sqrt")
            tail = normal.tail(depth, number) * is_low.choose(-1.0, 1.0)
            z = (
                q.apply("Abs")
                .test("LessOrEqual", normal.CENTRAL_REACH)
                .choose(normal.central(q, number), tail)
            )
            return x.is_finite().choose(z, x)
        case op.Bucket(edges):
            return x.is_missing().choose(np.nan, _count_up_to(x, edges).cast(_DOUBLE))
    raise AssertionError(operation)


def _count_up_to(x: _Tensor, ordered: Array) -> _Tensor:
    """How many of the ordered values are at most `x`: a binary search, unrolled."""
    count = x.is_missing().cast(_INT64) * 0
    if not len(ordered):
        return count
    levels = len(ordered).bit_length()
    padded = x.graph.constant(np.pad(ordered, (1, 2**levels - len(ordered)), "edge"))
    for level in reversed(range(levels)):
        further = count + 2**level
        count = padded.apply("Gather", further).test("LessOrEqual", x).choose(further, count)
    return count.apply("Min", len(ordered))


def _position(x: _Tensor, keys: pl.Series) -> _Tensor:
    """Each value's place among distinct keys, or -1. A missing value finds a null key."""
    known, places = keys.drop_nulls(), keys.is_not_null().arg_true().cast(pl.Int64).to_numpy()
    if known.is_empty():
        found = x.is_missing().cast(_INT64) * 0 - 1
    elif x.kind == _STRING:
        found = x.graph.node(
            "LabelEncoder",
            x,
            kind=_INT64,
            domain="ai.onnx.ml",
            keys_strings=known.to_list(),
            values_int64s=places.tolist(),
            default_int64=-1,
        )
    else:
        if x.kind in (_INT64, TensorProto.UINT64):  # Unsigned ids wrap, on both sides alike.
            x, values = x.cast(_INT64), known.to_numpy().astype(np.int64)
        else:
            x = (x.cast(TensorProto.FLOAT) if keys.dtype == pl.Float32 else x).cast(_DOUBLE)
            values = (
                (known.to_physical() if known.dtype == pl.Date else known)
                .cast(pl.Float64)
                .to_numpy()
            )
        order = np.argsort(values)
        nearest = _count_up_to(x, values[order]) - 1
        found = nearest.pick(values[order]).test("Equal", x).choose(nearest.pick(places[order]), -1)
    if not keys.has_nulls() or (x.kind == _STRING and "" in known):
        return found
    return x.is_missing().choose(keys.index_of(None), found)


def _lookup(x: _Tensor, lookup: op.Lookup) -> _Tensor:
    known, codes = lookup.table()
    missing = lookup.unknown_code if lookup.missing_is_unknown else lookup.missing_code
    table = np.append(codes.to_numpy(), np.array([missing, lookup.unknown_code], np.float64))
    return _position(x, known.extend_constant(None, 1)).pick(table)


def _group(keys: pl.DataFrame, inputs: dict[str, _Tensor]) -> _Tensor:
    """Each row's group, or -1: the places of its keys, paired up and numbered again."""
    slot, known = None, np.zeros(len(keys), np.int64)
    for name, column in zip(keys.columns, map(unnamed, keys), strict=True):
        distinct = column.unique(maintain_order=True)
        place, places = (
            _position(inputs[name], distinct),
            KeyIndex(distinct).find(column).to_numpy(),
        )
        if slot is not None:
            width = len(distinct) + 1  # So that -1 for either half matches no pair.
            pairs = pl.Series(known * width + places + 1)
            distinct = pairs.unique(maintain_order=True)
            place, places = (
                _position(slot * width + place + 1, distinct),
                KeyIndex(distinct).find(pairs).to_numpy(),
            )
        slot, known = place, places
    assert slot is not None
    return slot
