"""`Inputs` turns records and sources into what a history's windows and lags read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias, cast

import polars as pl
import polars.selectors as cs

from streamscale.backends.plan import Plan
from streamscale.backends.row import RowTransform
from streamscale.backends.row.values import key_reader
from streamscale.base.columns import require
from streamscale.base.fields import Fields
from streamscale.graph import Column, Graph
from streamscale.graph.signatures import check_clocks
from streamscale.graph.time import OfPast
from streamscale.io.source import Source, recut
from streamscale.runtime.tuning import TUNING
from streamscale.saved.history import Outline

Record: TypeAlias = Mapping[str, Any]


class Inputs:
    """The inputs of some nodes, by their hidden names. Rows may have just some of them.

    Attributes:
        ticks: The input that is the time.
        late: The inputs that come from a target, or that only delayed nodes read. They may come
            after the rest of their row.
        prompt: All the other inputs.
        placed: The function that gives a record's time and keys, on which its features depend.
    """

    def __init__(self, outline: Outline) -> None:
        self._before, nodes = outline.before, outline.nodes
        names = list(self._before.inputs)
        self._fields = Fields(names, names)
        self._needs = {x: {*self._before.upstream([x]).inputs} for x in self._before.outputs}
        self.ticks, targets = nodes[0].inputs[1].name, {*outline.clock.targets}
        placing = {self.ticks, *(key.name for node in nodes for key in node.keys)}
        at_once = {x.inputs[0].name for x in nodes if not cast(OfPast, x.operation).delay}
        labels = {column.name for column, needs in self._needs.items() if needs & targets}
        self.prompt = placing | (at_once - labels)
        self.late = [column.name for column in self._needs if column.name not in self.prompt]
        waiting = (node for node in nodes if node.inputs[0].name in self.late)
        self._of_labels = {self.ticks, *(key.name for node in waiting for key in node.keys)}
        self.placed = self._reader([x for x in self._needs if x.name in placing])
        self._reader_for = lru_cache(64)(lambda names: self._reader(self._made_from(names)))

    @property
    def hints(self) -> dict[str, pl.DataType]:
        return {name: column.dtype for name, column in self._before.inputs.items()}

    def sources(self, inputs: Collection[str]) -> list[str]:
        """Return the columns of the data that these inputs are made from."""
        return sorted({n for x, needs in self._needs.items() if x.name in inputs for n in needs})

    def of(self, record: Record) -> dict[str, Any]:
        """Return the inputs of a record that is a whole row, or that brings late values."""
        record = self._fields.of_record(record)
        row = self._reader_for(tuple(filter(record.__contains__, self._before.inputs)))(record)
        is_label = any(row.get(name) is not None for name in self.late)
        return self._checked(row, self._of_labels if is_label else self.prompt, record)

    def whole(self, record: Record) -> dict[str, Any]:
        return self._checked(self.of(record), self.prompt, record)

    def frames(self, source: Source) -> Iterator[pl.DataFrame]:
        """Yield the inputs that a source has."""
        require(self.sources(self._of_labels), source.schema)
        plan = Plan(graph := self._graph(self._made_from(source.schema)))
        source.csv.check_beyond_doubt(names := list(graph.inputs))
        source.warn_of_absent(names)
        check_clocks(graph, source.hidden_zone)
        rows = TUNING.swept_rows
        read = (x for piece in source.pieces(names, rows) for x in piece.frames(names, rows))
        for frame in recut(read, rows):
            yield plan.frame(frame).cast({cs.categorical() | cs.enum(): pl.String})

    def completed(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return a frame of inputs with nulls for those that it lacks."""
        absent = (column for column in self._needs if column.name not in frame.columns)
        return frame.hstack([pl.Series(x.name, dtype=x.dtype).clear(len(frame)) for x in absent])

    def _checked(self, row: dict[str, Any], needed: set[str], record: Record) -> dict[str, Any]:
        if not needed <= row.keys():
            require(self.sources(needed), list(map(str, record)), "the record")
        return row

    def _made_from(self, names: Collection[str]) -> list[Column]:
        return [column for column, needs in self._needs.items() if needs.issubset(names)]

    def _graph(self, made: list[Column]) -> Graph:
        """Return the graph that gives just these inputs."""
        graph = self._before.upstream(made)
        places = {name: () if n else tuple(made) for n, name in enumerate(graph.inputs)}
        return replace(graph, places=places)

    def _reader(self, made: list[Column]) -> Callable[[Record], dict[str, Any]]:
        graph = self._graph(made)
        transform, reads = RowTransform(graph).transform, list(graph.inputs)
        readers = [(x.name, _value_reader(x)) for x in made]

        def inputs(record: Record) -> dict[str, Any]:
            try:
                values = transform({name: record[name] for name in reads})
            except KeyError:
                require(reads, list(map(str, record)), "the record")
                raise
            return {name: read(values[name]) for name, read in readers}

        return inputs


def _value_reader(column: Column) -> Callable[[Any], Any]:
    """Return a function that gives a value as a frame would hold it, or refuses its kind."""
    read = key_reader(column.name.partition(": ")[2], column.dtype)
    if not column.dtype.is_float():
        return read
    return lambda value: value if type(value) is float and value != value else read(value)
