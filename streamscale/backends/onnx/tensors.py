"""A builder for ONNX graphs, and searches in tables that are written with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.base.arrays import Array
from streamscale.base.columns import unnamed
from streamscale.base.keys import KeyIndex, with_roundings
from streamscale.errors import needing_extra

with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto, helper, numpy_helper

DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING


class Builder:
    """The nodes, constants, inputs and outputs of a graph so far."""

    def __init__(self, names: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._names, self._count = set(names), 0

    def input(self, name: str, kind: int, shape: Sequence[int]) -> "Tensor":
        self.inputs.append(_declared(name, kind, shape))
        return Tensor(self, name, kind)

    def output(self, name: str, value: "Tensor", shape: Sequence[int], taken: Any) -> None:
        if name in taken:
            while name in self._names:
                name += "_out"
            self._names.add(name)
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(_declared(name, value.kind, shape))

    def constant(self, value: Any) -> "Tensor":
        array = np.asarray(value, object if isinstance(value, str) else None)
        tensor = numpy_helper.from_array(array, self._fresh())
        self.constants.append(tensor)
        return Tensor(self, tensor.name, tensor.data_type)

    def node(
        self, operator: str, *arguments: Any, kind: int | None = None, **attributes: Any
    ) -> "Tensor":
        tensors = [a if isinstance(a, Tensor) else self.constant(a) for a in arguments]
        inputs, name = [tensor.name for tensor in tensors], self._fresh()
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return Tensor(self, name, kind or tensors[-1].kind)

    def _fresh(self) -> str:
        self._count += 1
        return name if (name := f"_{self._count}") not in self._names else self._fresh()


def _declared(name: str, kind: int, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, kind, ["rows", *shape])


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. Each operation on it adds a node to its builder."""

    builder: Builder
    name: str
    kind: int

    def __add__(self, other: Any) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.apply("Div", other)

    def __floordiv__(self, other: Any) -> "Tensor":
        return self.apply("Div", other).apply("Floor")

    def apply(self, operator: str, *others: Any) -> "Tensor":
        alike = (float(x) if type(x) is int and self.kind == DOUBLE else x for x in others)
        return self.builder.node(operator, self, *alike, kind=self.kind)

    def test(self, operator: str, *others: Any) -> "Tensor":
        return self.builder.node(operator, self, *others, kind=TensorProto.BOOL)

    def choose(self, if_true: Any, if_false: Any) -> "Tensor":
        return self.builder.node("Where", self, if_true, if_false)

    def cast(self, kind: int) -> "Tensor":
        return self if kind == self.kind else self.builder.node("Cast", self, kind=kind, to=kind)

    def pick(self, table: Array) -> "Tensor":
        """Return the table's entries at these positions, where -1 is the last."""
        held = self.builder.constant(table)
        return held.apply("Gather", self)

    def place_among(self, texts: list[str], places: list[int]) -> "Tensor":
        """Return the place that goes with each text, or -1."""
        table = {"keys_strings": texts, "values_int64s": places, "default_int64": -1}
        return self.builder.node("LabelEncoder", self, kind=INT64, domain="ai.onnx.ml", **table)

    def is_finite(self) -> "Tensor":
        return self.apply("Abs").test("Less", np.inf)

    def is_missing(self) -> "Tensor":
        if self.kind == STRING:
            return self.place_among([""], [0]).test("Equal", 0)
        return self.cast(DOUBLE).test("IsNaN")


def count_up_to(x: Tensor, ordered: Array) -> Tensor:
    """Return how many of the ordered values are at most `x`, by an unrolled binary search."""
    count = x.is_missing().cast(INT64) * 0
    if not len(ordered):
        return count
    levels = len(ordered).bit_length()
    padded = x.builder.constant(np.pad(ordered, (1, 2**levels - len(ordered)), "edge"))
    for level in reversed(range(levels)):
        further = count + 2**level
        count = padded.apply("Gather", further).test("LessOrEqual", x).choose(further, count)
    return count.apply("Min", len(ordered))


def position(x: Tensor, keys: pl.Series) -> Tensor:
    """Return each value's place among distinct keys, or -1. A missing value finds a null key."""
    known, places = keys.drop_nulls(), keys.is_not_null().arg_true().cast(pl.Int64).to_numpy()
    if known.is_empty():
        found = x.is_missing().cast(INT64) * 0 - 1
    elif x.kind == STRING:
        found = x.place_among(known.to_list(), places.tolist())
    else:
        if x.kind in (INT64, TensorProto.UINT64):  # Unsigned ids wrap, on both sides alike.
            x, values = x.cast(INT64), known.to_numpy().astype(np.int64)
        else:
            x = (x.cast(TensorProto.FLOAT) if keys.dtype == pl.Float32 else x).cast(DOUBLE)
            numbers = known.to_physical() if known.dtype == pl.Date else known
            values = numbers.cast(pl.Float64).to_numpy()
        order = np.argsort(values)
        nearest = count_up_to(x, values[order]) - 1
        found = nearest.pick(values[order]).test("Equal", x).choose(nearest.pick(places[order]), -1)
    if not keys.has_nulls() or (x.kind == STRING and "" in known):
        return found
    return x.is_missing().choose(keys.index_of(None), found)


def code_of(x: Tensor, lookup: op.Lookup) -> Tensor:
    known, codes = lookup.table()
    others = np.array([lookup.code_when_missing, lookup.unknown_code], np.float64)
    table = np.append(codes.to_numpy(), others)
    return position(x, known.extend_constant(None, 1)).pick(table)


def group_of(keys: pl.DataFrame, inputs: Sequence[Tensor]) -> Tensor:
    """Return each row's group, or -1. The keys' places are paired and renumbered in turn."""
    keys, origins = with_roundings(keys)
    slot, known = None, np.zeros(len(keys), np.int64)
    for x, column in zip(inputs, map(unnamed, keys), strict=True):
        distinct = column.unique(maintain_order=True)
        place = position(x, distinct)
        places = KeyIndex(distinct).find(column)
        if slot is not None:
            width = len(distinct) + 1  # So that -1 for either half matches no pair.
            pairs = pl.Series(known * width + places + 1)
            distinct = pairs.unique(maintain_order=True)
            place = position(slot * width + place + 1, distinct)
            places = KeyIndex(distinct).find(pairs)
        slot, known = place, places
    assert slot is not None
    return slot.pick(np.append(origins, -1)) if pl.Float64 in keys.dtypes else slot
