"""Why filling gaps costs no pass.

A fill changes no value that is present. So a statistic of a filled column is gathered on its
twin, the same column with the gaps left in, and the one value that fills them is added afterwards.
If each group has its own value, the gaps are counted by group, and added as weighted rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale import stats
from streamscale.backends.eager import through
from streamscale.base.keys import RowIndex
from streamscale.fitting.plan import Answers
from streamscale.graph import Column, Node
from streamscale.graph.signatures import group_keys
from streamscale.stats import ByKey
from streamscale.stats.batch import BatchValues
from streamscale.stats.moments import Tally, TallyOf
from streamscale.stats.statistic import Statistic, bare
from streamscale.stats.vocabulary import Vocabulary
from streamscale.stats.weights import Recount


class _Fills(NamedTuple):
    """What a gap becomes: a value for each row of `keys`, if any, and then the overall one."""

    values: pl.Series
    keys: pl.DataFrame | None


class UnimputedColumns:
    def __init__(self) -> None:
        self._twins: dict[Column, Column] = {}
        self._by: dict[Column, tuple[Column, ...]] = {}  # The keys that a fill may go by.
        self._fills: dict[Column, _Fills] = {}

    def __contains__(self, column: Column) -> bool:
        return column in self._twins

    def of(self, column: Column) -> Column:
        return self._twins.get(column, column)

    def skip(self, given: Column, filled: Column, by: tuple[Column, ...] = ()) -> None:
        """A fill goes between these two."""
        self._twins[filled] = self.of(given)
        self._by[filled] = self._by.get(given, by)

    def follow(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that do to the twin what these do to its column, as far as they keep gaps."""
        copies = []
        for node in nodes:
            keeps_gaps = isinstance(node.operation, op.Elementwise) and not node.keys
            if keeps_gaps and node.inputs[0] in self._twins:
                [made] = node.outputs
                self._twins[made] = replace(made, made_by=f"{made.made_by} unfilled")
                self._by[made] = self._by[node.inputs[0]]
                copies.append(Node(node.operation, self.of(node.inputs[0]), self._twins[made]))
        return copies

    def carry(self, nodes: Sequence[Node]) -> None:
        """Work out what a gap becomes, now that these nodes and all before them are built."""
        for node in nodes:
            if node.outputs and node.outputs[0] in self._twins:
                earlier = self._fills.get(node.inputs[0])
                made, operation = node.outputs[0], node.operation
                if earlier is not None:
                    if isinstance(operation, op.Fill):  # No gap is left for it.
                        operation = replace(operation, groups=None)
                    self._fills[made] = _Fills(through([operation], earlier.values), earlier.keys)
                elif isinstance(operation, op.Fill):
                    self._fills[made] = _Fills(operation.fills(), group_keys(operation))

    def stand_in(self, statistic: Statistic) -> Statistic:
        """What to gather for this statistic."""
        is_filled = statistic.can_be_filled and statistic.columns[0] in self._twins
        return statistic.on(self._twins[statistic.columns[0]]) if is_filled else statistic

    def gaps_of(self, statistic: Statistic) -> list[TallyOf]:
        """What else to gather, if the value that fills a gap depends on its group."""
        by = self._by.get(statistic.columns[0])
        if not (by and statistic.can_be_filled):
            return []
        twin = self.of(statistic.columns[0])
        return [stats.counts(twin, by=list(dict.fromkeys(statistic.by + by)))]

    def answer(self, statistic: Statistic, answers: Answers) -> Any:
        """None if it has not been gathered."""
        stand_in = self.stand_in(statistic)
        found = answers.get(stand_in)
        if found is None or stand_in is statistic or statistic.columns[0] not in self._fills:
            return found
        fills = self._fills[statistic.columns[0]]
        if fills.keys is not None:
            cells = answers.get(self.gaps_of(statistic)[0])
            return cells and _filled_by_group(statistic, found, fills.values, fills.keys, cells)
        gaps = bare(answers[TallyOf(*stand_in.scope)]).missing
        value = statistic.filled(bare(found), fills.values, gaps)
        return ByKey(found.keys, value) if isinstance(found, ByKey) else value


def _filled_by_group(
    statistic: Statistic, found: Any, fills: pl.Series, keys: pl.DataFrame, cells: ByKey
) -> Any:
    """`cells` tallies the twin by the keys of both the statistic and the fill."""
    gaps = bare(cells).missing
    if not gaps.any():
        return found
    table, gaps = cells.keys.filter(gaps > 0), gaps[gaps > 0]
    batch = {key: table.get_column(key.name) for key in statistic.by}
    slots = RowIndex(keys).find(list(map(table.get_column, keys.columns)))
    batch[statistic.columns[0]] = fills.gather(slots)
    feed = BatchValues(*statistic.scope, batch, {}, row_weights=gaps.astype(np.float64))
    rows = Recount(1.0, 1.0, is_whole=gaps.dtype.kind == "i")
    added, present = statistic.recounted(statistic.of(feed), rows), _without_gaps(bare(found))
    if feed.keys is None:
        return statistic.merge([present, added], {})
    return statistic.merge([ByKey(found.keys, present), ByKey(feed.keys, added)], {})


def _without_gaps(value: Any) -> Any:
    counts_gaps = isinstance(value, Tally | Vocabulary)
    return replace(value, missing=value.missing * 0) if counts_gaps else value
