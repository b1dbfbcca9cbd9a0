"""Which codes a column can hold, and the embedding table that has a row for each."""

from typing import NamedTuple

from streamscale.operations import kinds as op
from streamscale.operations.categories import HashCode
from streamscale.operations.graph import Graph
from streamscale.operations.nodes import Column


class Codes(NamedTuple):
    """A table has a row for each code from 0 to `highest`, then one for null if it can occur,
    then those of the negative codes, which count from the end as Python's indices do.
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


def codes_of(graph: Graph) -> dict[str, Codes]:
    """For each output that holds codes, or lists of them."""
    known: dict[Column, Codes] = {}
    filled: set[Column] = set()
    for node in graph.nodes:
        if not node.outputs:
            continue
        given, made = node.inputs[0], node.outputs[0]
        has_gaps = given not in filled
        match node.operation:
            case op.Lookup() as lookup:
                known[made] = _looked_up(lookup, has_gaps)
            case HashCode(count):
                known[made] = Codes(0, count - 1, has_gaps)
            case op.Bucket(edges):
                known[made] = Codes(0, len(edges), has_gaps)
            case op.Fill() as fill:
                filled.add(made)
                if given in known and made.dtype.is_integer():
                    ends = [*known[given][:2], *fill.fills().to_list()]
                    known[made] = Codes(int(min(ends)), int(max(ends)), False)
            case _ if given in known and made.role == "code":
                known[made] = known[given]._replace(has_nulls=True)
    return {column.name: known[column] for column in graph.outputs if column in known}


def _looked_up(lookup: op.Lookup, has_gaps: bool) -> Codes:
    codes: list[int | None] = [lookup.start, lookup.start + max(len(lookup.categories) - 1, 0)]
    codes += [] if lookup.strict else [lookup.unknown_code]
    if has_gaps and not (lookup.strict and lookup.missing_is_unknown):
        codes.append(lookup.code_when_missing)
    numbers = [code for code in codes if code is not None]
    return Codes(min(numbers), max(numbers), None in codes)
