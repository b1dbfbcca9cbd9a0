"""The parts of a date in ONNX, which takes a date as days and any other time as seconds."""

import polars as pl

from streamscale import operations as op
from streamscale.backends.export import refusal
from streamscale.backends.onnx.tensors import Tensor
from streamscale.core.calendar import SECOND, parts_of
from streamscale.core.zones import offset_of


def date_parts(node: op.Node, operation: op.DateParts, x: Tensor) -> list[Tensor]:
    dtype = node.inputs[0].dtype
    if not dtype.is_temporal():
        raise refusal(node, "ONNX", "it reads text. Cast the column to dates before the fit")
    offset = offset_of(operation.zone)
    if operation.zone not in (None, "UTC") and offset is None and operation.parts != ("epoch",):
        reason = f"it needs the rules of the zone {operation.zone}. Remove the zone before the fit"
        raise refusal(node, "ONNX", reason)
    seconds = x * 86_400 if dtype == pl.Date else x
    shown = seconds + offset // SECOND if offset else seconds
    found = parts_of(shown // 60, operation.parts) | {"epoch": seconds}
    return [found[part] for part in operation.parts]
