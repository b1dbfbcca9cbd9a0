"""Statistics of a filled column are gathered before the fill is known, so `Impute` costs no pass.

A fill changes no value that is present. So a statistic is gathered on the unimputed column, which
has the gaps left in, and the one value that fills them is added afterwards. If each group has its
own value, the gaps are counted by group, and added as weighted rows.

This halves the time of `[Impute(), Standard()]`, and lets that scaler be updated.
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
    """The values that a gap becomes: one for each row of `keys`, if any, then the overall one."""

    values: pl.Series
    keys: pl.DataFrame | None


class UnimputedColumns:
    """This maps each filled column, and what is made of it, to its unimputed version."""

    def __init__(self) -> None:
        self._unimputed: dict[Column, Column] = {}
        self._by: dict[Column, tuple[Column, ...]] = {}  # The keys that a fill may go by.
        self._fills: dict[Column, _Fills] = {}

    def __contains__(self, column: Column) -> bool:
        return column in self._unimputed

    def of(self, column: Column) -> Column:
        return self._unimputed.get(column, column)

    def skip(self, given: Column, filled: Column, by: tuple[Column, ...] = ()) -> None:
        """Record that `filled` is `given` with its gaps filled, by the groups of `by`."""
        self._unimputed[filled] = self.of(given)
        self._by[filled] = self._by.get(given, by)

    def follow(self, nodes: Sequence[Node]) -> list[Node]:
        """Return copies of the nodes that keep gaps, to run on unimputed columns."""
        copies = []
        for node in nodes:
            keeps_gaps = isinstance(node.operation, op.Elementwise) and not node.keys
            if keeps_gaps and node.inputs[0] in self._unimputed:
                [made] = node.outputs
                self._unimputed[made] = replace(made, made_by=f"{made.made_by} unfilled")
                self._by[made] = self._by[node.inputs[0]]
                copies.append(Node(node.operation, self.of(node.inputs[0]), self._unimputed[made]))
        return copies

    def carry(self, nodes: Sequence[Node]) -> None:
        """Work out what a gap becomes, now that these nodes and all before them are built."""
        for node in nodes:
            if node.outputs and node.outputs[0] in self._unimputed:
                earlier = self._fills.get(node.inputs[0])
                made, operation = node.outputs[0], node.operation
                if earlier is not None:
                    if isinstance(operation, op.Fill):  # No gap is left for it.
                        operation = replace(operation, groups=None)
                    self._fills[made] = _Fills(through([operation], earlier.values), earlier.keys)
                elif isinstance(operation, op.Fill):
                    self._fills[made] = _Fills(operation.fills(), group_keys(operation))

    def proxy(self, statistic: Statistic) -> Statistic:
        """Return the statistic to gather in place of this one."""
        is_filled = statistic.can_be_filled and statistic.columns[0] in self._unimputed
        return statistic.on(self._unimputed[statistic.columns[0]]) if is_filled else statistic

    def gaps_of(self, statistic: Statistic) -> list[TallyOf]:
        """Return the tally of gaps by group, if their value depends on the group."""
        by = self._by.get(statistic.columns[0])
        if not (by and statistic.can_be_filled):
            return []
        unimputed = self.of(statistic.columns[0])
        return [stats.counts(unimputed, by=list(dict.fromkeys(statistic.by + by)))]

    def answer(self, statistic: Statistic, answers: Answers) -> Any:
        """Return the statistic's result, gaps filled, or None if it was not gathered."""
        proxy = self.proxy(statistic)
        found = answers.get(proxy)
        if found is None or proxy is statistic or statistic.columns[0] not in self._fills:
            return found
        fills = self._fills[statistic.columns[0]]
        if fills.keys is not None:
            tallies = answers.get(self.gaps_of(statistic)[0])
            return tallies and _filled_by_group(statistic, found, fills.values, fills.keys, tallies)
        gaps = bare(answers[TallyOf(*proxy.scope)]).missing
        value = statistic.filled(bare(found), fills.values, gaps)
        return ByKey(found.keys, value) if isinstance(found, ByKey) else value


def _filled_by_group(
    statistic: Statistic, found: Any, fills: pl.Series, keys: pl.DataFrame, tallies: ByKey
) -> Any:
    """Return `found` with the filled gaps added to it.

    `tallies` counts the unimputed column by the keys of both the statistic and the fill.
    """
    gaps = bare(tallies).missing
    if not gaps.any():
        return found
    table, gaps = tallies.keys.filter(gaps > 0), gaps[gaps > 0]
    batch = {key: table.get_column(key.name) for key in statistic.by}
    slots = RowIndex(keys).find(list(map(table.get_column, keys.columns)))
    batch[statistic.columns[0]] = fills.gather(slots)
    values = BatchValues(*statistic.scope, batch, {}, row_weights=gaps.astype(np.float64))
    rows = Recount(1.0, 1.0, is_whole=gaps.dtype.kind == "i")
    added, present = statistic.recounted(statistic.of(values), rows), _without_gaps(bare(found))
    if values.keys is None:
        return statistic.merge([present, added], {})
    return statistic.merge([ByKey(found.keys, present), ByKey(values.keys, added)], {})


def _without_gaps(value: Any) -> Any:
    counts_gaps = isinstance(value, Tally | Vocabulary)
    return replace(value, missing=value.missing * 0) if counts_gaps else value
