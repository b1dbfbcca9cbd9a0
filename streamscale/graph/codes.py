"""The range of codes in each output of a graph, and the type of a matrix of its outputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from streamscale.base.columns import element_type, holds_numbers
from streamscale.errors import UsageError, listing
from streamscale.graph import operations as op
from streamscale.graph.graph import Column, Graph
from streamscale.graph.lookups import Lookup
from streamscale.graph.nullify import Nullify
from streamscale.graph.operations import HashCode, Join

_EXACT_IN_FLOAT32 = 2**24


class Codes(NamedTuple):
    """The range of a column's codes, and the size of a table that they index.

    The table has a row for each code from 0 to `highest`, then one for null if it can occur, and
    then rows for the negative codes, which count from the end as Python's indices do.
    """

    lowest: int
    highest: int
    has_nulls: bool

    @property
    def null_row(self) -> int:
        return max(self.highest + 1, 0)

    @property
    def table_rows(self) -> int:
        return self.null_row + self.has_nulls + max(-self.lowest, 0)

    def union(self, other: "Codes") -> "Codes":
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return Codes(lowest, highest, self.has_nulls or other.has_nulls)


def codes_of(graph: Graph) -> dict[str, Codes]:
    """Return the range of each output that holds codes, or lists of them."""
    known: dict[Column, Codes] = {}
    tables: dict[Column, object] = {}  # The columns that one use looks up share a table.
    filled: set[Column] = set()
    for node in graph.nodes:
        for given, made in zip(node.inputs[:1], node.outputs[:1], strict=False):
            if codes := _made_by(node.operation, known.get(given), given not in filled):
                is_array = isinstance(made.dtype, pl.Array)  # A null row is a row of nulls.
                known[made] = codes._replace(has_nulls=True) if is_array else codes
                is_lookup = isinstance(node.operation, Lookup) and node.use
                tables[made] = node.use if is_lookup else tables.get(given, made)
            if isinstance(node.operation, op.Fill | Join):
                filled.add(made)
    coded = [x for x in graph.outputs if x in known and element_type(x.dtype).is_integer()]
    shared: dict[object, Codes] = {}
    for column in coded:
        shared[tables[column]] = known[column].union(shared.get(tables[column], known[column]))
    return {column.name: shared[tables[column]] for column in coded}


def matrix_type(
    columns: Sequence[Column], codes: Mapping[str, Codes], asked: pl.DataType | None
) -> pl.DataType:
    """Return the type `asked` for at the fit, or else float64 unless all are float32."""
    if not columns:
        raise UsageError(
            "A matrix holds the columns that the steps produce, and here there are none. Fit a "
            "step on each feature."
        )
    if lists := [x.name for x in columns if isinstance(x.dtype, pl.List) and x.role != "value"]:
        raise UsageError(
            f"A matrix cannot hold the lists in {listing(lists)}. Leave them out, encode them "
            "with OneHot, or take batches with format='dict'."
        )
    if others := [x for x in columns if not is_for_matrix(x.dtype)]:
        raise UsageError(
            f"A matrix holds only numbers, but {others[0].name!r} comes out as {others[0].dtype}. "
            "Add a step that encodes it, or leave it out."
        )
    large = [name for name, x in codes.items() if max(x.highest, -x.lowest) > _EXACT_IN_FLOAT32]
    if large and asked == pl.Float32:
        raise UsageError(
            f"The codes of {listing(large)} go beyond {_EXACT_IN_FLOAT32:,}, so float32 would "
            "merge some. Fit with dtype='float64', or take batches with format='dict'."
        )
    values = {element_type(x.dtype) for x in columns if x.role == "value"}
    return asked or (pl.Float32() if values == {pl.Float32()} and not large else pl.Float64())


def is_for_matrix(dtype: pl.DataType) -> bool:
    """Return whether the type holds numbers or flags, alone or as the elements of a cell."""
    return holds_numbers(element := element_type(dtype)) or element == pl.Boolean


def _made_by(operation: op.Operation, given: Codes | None, has_gaps: bool) -> Codes | None:
    match operation:
        case Lookup():
            return _looked_up(operation, has_gaps)
        case HashCode(count):
            return Codes(0, count - 1, has_gaps)
        case op.Bucket(edges):
            return Codes(0, len(edges), has_gaps)
        case op.Fill() if given:
            ends = [given.lowest, given.highest, *map(int, operation.fills())]
            return Codes(min(ends), max(ends), False)
        case Nullify() if given:
            return given._replace(has_nulls=True)
        case op.Copy():
            return given
    return None


def _looked_up(lookup: Lookup, has_gaps: bool) -> Codes:
    codes: list[int | None] = [lookup.start, lookup.start + max(len(lookup.categories) - 1, 0)]
    codes += [] if lookup.strict else [lookup.unknown_code]
    if has_gaps and not (lookup.strict and lookup.missing_is_unknown):
        codes.append(lookup.code_when_missing)
    numbers = [code for code in codes if code is not None]
    return Codes(min(numbers), max(numbers), None in codes)
