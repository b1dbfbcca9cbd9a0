"""Searching and looking up in tables, for which ONNX has next to no operators."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale import operations as op
from streamscale.backends.onnx.tensors import DOUBLE, INT64, STRING, Tensor
from streamscale.core.columns import unnamed
from streamscale.core.extras import needing_extra
from streamscale.core.float32 import with_roundings
from streamscale.core.key_index import KeyIndex
from streamscale.core.segments import Array

with needing_extra("onnx", "Writing ONNX"):
    from onnx import TensorProto


def count_up_to(x: Tensor, ordered: Array) -> Tensor:
    """How many of the ordered values are at most `x`: a binary search, unrolled."""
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
    """Each value's place among distinct keys, or -1. A missing value finds a null key."""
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
    """Each row's group, or -1: the places of its keys, paired up and numbered again."""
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
