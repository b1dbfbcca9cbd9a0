"""Why filling gaps costs no pass.

A fill changes no value that is present. So a statistic of a filled column is gathered on its
twin, the same column with the gaps left in, and the one value that fills them is added afterwards.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from streamscale import operations as op
from streamscale.backends.eager import through
from streamscale.fitting.passes import Answers
from streamscale.operations import Column, Node
from streamscale.stats import ByKey
from streamscale.stats.base import Statistic, bare
from streamscale.stats.kinds import TallyOf


class Twins:
    def __init__(self) -> None:
        self._twins: dict[Column, Column] = {}
        self._fills: dict[Column, pl.Series] = {}

    def __contains__(self, column: Column) -> bool:
        return column in self._twins

    def of(self, column: Column) -> Column:
        return self._twins.get(column, column)

    def skip(self, given: Column, filled: Column) -> None:
        """A fill goes between these two."""
        self._twins[filled] = self.of(given)

    def follow(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that do to the twin what these do to its column, as far as they keep gaps."""
        copies = []
        for node in nodes:
            keeps_gaps = isinstance(node.operation, op.Elementwise) and not node.keys
            if keeps_gaps and node.inputs[0] in self._twins:
                [made] = node.outputs
                self._twins[made] = replace(made, made_by=f"{made.made_by} unfilled")
                copies.append(Node(node.operation, self.of(node.inputs[0]), self._twins[made]))
        return copies

    def carry(self, nodes: Sequence[Node]) -> None:
        """Work out what a gap becomes, now that these nodes and all before them are built."""
        for node in nodes:
            if node.outputs and node.outputs[0] in self._twins:
                earlier = self._fills.get(node.inputs[0])
                if earlier is not None:
                    self._fills[node.outputs[0]] = through([node.operation], earlier)
                elif isinstance(node.operation, op.Fill):
                    self._fills[node.outputs[0]] = node.operation.value

    def stand_in(self, statistic: Statistic) -> Statistic:
        """What to gather for this statistic."""
        is_filled = statistic.can_be_filled and statistic.columns[0] in self._twins
        return statistic.on(self._twins[statistic.columns[0]]) if is_filled else statistic

    def answer(self, statistic: Statistic, answers: Answers) -> Any:
        """None if it has not been gathered."""
        stand_in = self.stand_in(statistic)
        found = answers.get(stand_in)
        if found is None or stand_in is statistic or statistic.columns[0] not in self._fills:
            return found
        gaps = bare(answers[TallyOf(*stand_in.feed)]).missing
        value = statistic.filled(bare(found), self._fills[statistic.columns[0]], gaps)
        return ByKey(found.keys, value) if isinstance(found, ByKey) else value
