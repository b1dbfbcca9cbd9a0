"""Building an ONNX graph by doing arithmetic on its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamscale.core.extras import needing_extra
from streamscale.core.segments import Array

with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto, helper, numpy_helper

DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING


class Builder:
    def __init__(self, names: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._names, self._count = set(names), 0

    def input(self, name: str, kind: int, width: int | None) -> "Tensor":
        self.inputs.append(_declared(name, kind, width))
        return Tensor(self, name, kind)

    def output(self, name: str, value: "Tensor", width: int | None, taken: Any) -> None:
        if name in taken:
            while name in self._names:
                name += "_out"
            self._names.add(name)
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(_declared(name, value.kind, width))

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


def _declared(name: str, kind: int, width: int | None) -> Any:
    return helper.make_tensor_value_info(name, kind, ["rows", width] if width else ["rows"])


@dataclass(frozen=True)
class Tensor:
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
        """The table's entries at these positions; -1 is the last."""
        held = self.builder.constant(table)
        return held.apply("Gather", self)

    def place_among(self, texts: list[str], places: list[int]) -> "Tensor":
        """The place that goes with each text, or -1."""
        table = {"keys_strings": texts, "values_int64s": places, "default_int64": -1}
        return self.builder.node("LabelEncoder", self, kind=INT64, domain="ai.onnx.ml", **table)

    def is_finite(self) -> "Tensor":
        return self.apply("Abs").test("Less", np.inf)

    def is_missing(self) -> "Tensor":
        if self.kind == STRING:
            return self.place_among([""], [0]).test("Equal", 0)
        return self.cast(DOUBLE).test("IsNaN")

    def clamp(self, lower: Any, upper: Any) -> "Tensor":
        held = self if lower is None else self.test("Less", lower).choose(lower, self)
        return held if upper is None else held.test("Greater", upper).choose(upper, held)
