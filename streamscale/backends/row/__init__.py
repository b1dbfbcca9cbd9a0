"""The backend for one record at a time, in plain Python.

A server may fork after it has loaded a scaler, and Polars then has no threads. So this package may
read a series, but runs no Polars query: nearly every method of a series that computes is one.
"""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

import polars as pl

from streamscale import graph as op
from streamscale.backends.plan import Plan
from streamscale.backends.row.functions import function_of
from streamscale.backends.row.values import Function, to_float, to_float32
from streamscale.base.columns import element_type, is_sequence, require
from streamscale.errors import UsageError, shown
from streamscale.graph.graph import name_clash
from streamscale.graph.past import split

Record: TypeAlias = Mapping[str, Any]


def row_function(plan: Plan) -> Callable[[Record, bool | None], dict[str, Any]]:
    """Return the function of a record and `training` that gives what `plan` gives for a frame.

    If the plan has windows or lags, the record must bring them under their hidden names.
    """
    if not plan.depends_on_columns:
        return _transform_of(plan.graph)
    transform_for = cache(lambda variant: _transform_of(variant.graph))

    def transform(record: Record, training: bool | None) -> dict[str, Any]:
        record = record if type(record) is dict else as_dict(record)
        return transform_for(plan.for_data(record, training, checked=False))(record)

    return transform


def _transform_of(graph: op.Graph) -> Callable[..., dict[str, Any]]:
    if (stage := split(graph)) is None:
        return RowTransform(graph).transform
    rest = RowTransform(stage.after).transform
    # A record may lack a column such as the target, in whose place its past still comes out.
    homes = dict.fromkeys(stage.after.places)
    layout = lru_cache(16)(lambda names: [column.name for column in stage.after.layout(names)])

    def transform(record: Record, training: bool | None = None) -> dict[str, Any]:
        names, made = layout(tuple(record)), rest({**homes, **record})
        return {name: made[name] for name in names}

    return transform


class RowTransform:
    """A graph as a function of a record.

    Plain scaling, which is most of any record, runs in one short loop. For 20 columns that takes
    3.4 microseconds, against 22 by the general route, in which each node appends its outputs to a
    list.
    """

    def __init__(self, graph: op.Graph) -> None:
        self._needed = sorted(graph.inputs)
        scaled = {name: found for name in graph.places if (found := _plain_scaling(graph, name))}
        self._scaled = [(name, *parameters) for name, parameters in scaled.items()]
        places = {name: place for name, place in graph.places.items() if name not in scaled}
        rest = graph.upstream(column for place in places.values() for column in place)
        self._given = list(rest.inputs)
        columns = [*rest.inputs.values(), *(x for node in rest.nodes for x in node.outputs)]
        slots = {column: slot for slot, column in enumerate(columns)}
        floats = _computed_floats(rest)
        self._calls = [
            (_on_slots(node, floats, [slots[x] for x in node.reads]), len(node.outputs) == 1)
            for node in rest.nodes
        ]
        self._places = {
            name: [(column.name, slots.get(column)) for column in place]
            for name, place in places.items()
        }
        self._last = graph.last
        self._new = {column.name for column in graph.outputs} - graph.places.keys()

    def transform(self, record: Record, training: bool | None = None) -> dict[str, Any]:
        result = record.copy() if type(record) is dict else as_dict(record)
        try:
            made = self._run(result) if self._places else None
            for name, center, scale, is_narrow in self._scaled:
                x = result[name]
                if type(x) is float or (x := to_float(name, x)) is not None:
                    x = (x - center) / scale
                    if is_narrow:
                        x = to_float32(x)
                result[name] = x
        except KeyError:
            require(self._needed, list(map(str, result)), "the record")
            raise
        result = result if made is None else self._placed(result, made)
        if self._last is not None and self._last in result:
            result[self._last] = result.pop(self._last)
        return result

    def _run(self, record: dict[str, Any]) -> list[Any]:
        values = [record[name] for name in self._given]
        for function, is_single in self._calls:
            if is_single:
                values.append(function(values))
            else:
                values += function(values)
        return values

    def _placed(self, record: dict[str, Any], made: list[Any]) -> dict[str, Any]:
        if not self._new.isdisjoint(record):
            raise name_clash(sorted(self._new.intersection(record)))
        result = {}
        for name, value in record.items():
            if name in self._places:
                for output, slot in self._places[name]:
                    result[output] = value if slot is None else made[slot]
            else:
                result[name] = value
        return result


def as_dict(record: Record) -> dict[str, Any]:
    if not hasattr(record, "keys"):
        raise UsageError(
            f"transform_row takes a mapping from names to values, not {shown(record)}."
        )
    return dict(record.items())


def _computed_floats(graph: op.Graph) -> set[op.Column]:
    """Return the columns that are sure to hold Python's floats.

    `Copy` and `Nullify` pass on the record's own value, which may be a NumPy float32.
    """
    nodes = (node for node in graph.nodes if not isinstance(node.operation, op.Copy | op.Nullify))
    return {x for node in nodes for x in node.outputs if element_type(x.dtype) == pl.Float64}


def _on_slots(node: op.Node, floats: set[op.Column], slots: list[int]) -> Function:
    function, pick = function_of(node, floats), itemgetter(*slots)
    if len(slots) == 1:
        return lambda values: function(pick(values))
    return lambda values: function(*pick(values))


def _plain_scaling(graph: op.Graph, name: str) -> tuple[float, float, bool] | None:
    """Return the centre, the scale and whether to give float32, if a column needs no more."""
    place = graph.places[name]
    if [column.name for column in place] != [name] or is_sequence(place[0].dtype):
        return None
    match graph.upstream(place).nodes:
        case (
            op.Node(operation=op.Affine(center, scale, None), inputs=[first]),
            op.Node(operation=op.Round(dtype)),
        ) if first.name == name:
            return center, scale, dtype == pl.Float32
    return None
