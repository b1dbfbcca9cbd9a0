"""The windows and lags of rows that are in memory."""

from collections.abc import Collection, Sequence
from typing import cast

import polars as pl
import polars.selectors as cs

from streamscale.backends.plan import Plan
from streamscale.base.columns import require
from streamscale.errors import DataError
from streamscale.graph import ReadNumber
from streamscale.graph.past import Stage
from streamscale.past import Past, Pending
from streamscale.past.start import NoHistory, Start


class Features:
    """A stage, for data with the columns `names`, and the past that comes before that data.

    That past is never added to. With it, the data may lack `targets`, which are then unknown.
    """

    def __init__(
        self,
        stage: Stage,
        names: Collection[str],
        start: Start | None = None,
        targets: Collection[str] = (),
    ) -> None:
        self.stage, self._before = stage, Plan(stage.before)
        self.start = None if isinstance(start, NoHistory) else start
        self._no_history = start if isinstance(start, NoHistory) else None
        place, present = "the data, whose windows and lags are made from it", dict.fromkeys(names)
        require([x for x in stage.before.inputs if x not in targets], present, place)
        if self.start is None:
            require(stage.before.inputs, present, f"{place} unless there is a history (history=)")
        self.reads = [name for name in stage.before.inputs if name in names]
        # Of a column that is read as numbers here, it does not matter that a reader gave text.
        nodes = [n for n in stage.before.nodes if isinstance(n.operation, ReadNumber)]
        self.unparsed = [x for x in self.reads if all(x != n.inputs[0].name for n in nodes)]
        self.outputs = [column.name for node in stage.nodes for column in node.outputs]
        self.ticks = stage.nodes[0].inputs[1].name

    def new_past(self) -> Past:
        return Past(self.stage.nodes) if self.start is None else self.start.past()

    def check_first(self, tick: int | None) -> None:
        """Warn if the source, whose earliest time this is, seems to lack its history."""
        if self._no_history is not None and tick is not None:
            self._no_history.check(tick)

    def advancing(self, past: Past, inputs: pl.DataFrame, horizon: int | None) -> Pending:
        """Return the features of the rows that come next, and add those rows to the past."""
        if self.start is not None:
            self.start.check(inputs)
        pending = past.advancing(inputs, horizon)
        return lambda: pending()[self.outputs]

    def add(self, past: Past, inputs: pl.DataFrame, horizon: int | None) -> None:
        """Do as `advance`, for rows whose features are not wanted."""
        if self.start is not None:
            self.start.check(inputs)
        past.add(inputs)
        past.trim(horizon)

    def inputs(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return what a `Past` takes, from a frame that has the columns `reads`."""
        absent = [x for x in self.stage.before.inputs.values() if x.name not in frame]
        given = frame[[x for x in self.stage.before.inputs if x in frame]]
        given = given.hstack([_nulls(x.name, x.dtype, len(frame)) for x in absent])
        made = self._before.frame(given).cast({cs.categorical() | cs.enum(): pl.String})
        # A history serves all of the scaler's steps, of which this stage may have only some.
        nodes = () if self.start is None else self.start.nodes
        others = {x.name: x for node in nodes for x in node.reads if x.name not in made}
        return made.hstack([_nulls(name, x.dtype, len(made)) for name, x in others.items()])

    def of(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Return the features of frames that are in any order, end to end."""
        past = Past(self.stage.nodes) if self.start is None else self.start
        inputs = pl.concat(map(self.inputs, frames), how="vertical_relaxed")
        self.check_first(cast(int | None, inputs[self.ticks].min()))
        return past.features(inputs)[self.outputs]

    def schema(self, given: pl.Schema) -> pl.Schema:
        empty = pl.DataFrame(schema={name: given[name] for name in self.reads})
        return Past(self.stage.nodes).features(self.inputs(empty)).schema


class InOrder:
    """The features of batch after batch, for a stream that may never end."""

    def __init__(self, features: Features) -> None:
        self._features, self._past = features, features.new_past()
        self._latest: int | None = None

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        inputs = self._features.inputs(frame)
        if len(ticks := inputs[self._features.ticks].drop_nulls().to_numpy()):
            if self._latest is None:
                self._features.check_first(int(ticks.min()))
            elif ticks.min() < self._latest:
                raise DataError(
                    "The stream is not in time order: a row is earlier than one of an earlier "
                    "batch, whose windows and lags have gone out without it. Sort the stream by "
                    "time, or pass a path, a LazyFrame or a list, which may be in any order."
                )
            self._latest = int(ticks.max())
        return self._features.advancing(self._past, inputs, self._latest)()


def _nulls(name: str, dtype: pl.DataType, rows: int) -> pl.Series:
    return pl.Series(name, dtype=dtype).clear(rows)
