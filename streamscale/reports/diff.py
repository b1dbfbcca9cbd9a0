"""The differences between two fits: in steps, parameters, codes and output columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.base.arrays import Array
from streamscale.base.columns import are_comparable, label
from streamscale.base.hashing import are_close
from streamscale.base.keys import unite
from streamscale.base.shapes import Dimensions
from streamscale.fitting.fitted import Fit
from streamscale.graph.time import OfPast
from streamscale.reports.params import positions
from streamscale.reports.text import key_in, number

_EXAMPLES, _SPOKEN_EXAMPLES = 10, 3
_ROUNDING = 1e-10  # The same rows, cut into other files, give other last bits.


@dataclass(frozen=True)
class Change:
    """One difference. A single value has `old` and `new`; a table has `count` and `examples`."""

    column: str
    what: str
    text: str
    old: Any = None
    new: Any = None
    count: int | None = None
    examples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    """All the differences. `outputs` names those that were added, removed, moved or retyped."""

    old: Fit
    new: Fit
    changes: list[Change]
    outputs: dict[str, list[str]]

    @classmethod
    def of(cls, old: Fit, new: Fit) -> Self:
        return cls(old, new, _changes(old, new), _outputs(old, new))

    @property
    def is_empty(self) -> bool:
        return not (self.changes or any(self.outputs.values()))

    def facts(self) -> dict[str, object]:
        fits = {"old": self.old, "new": self.new}
        return {
            "changed": not self.is_empty,
            **{k: {"rows": fit.rows, "filters": fit.ledger.conditions} for k, fit in fits.items()},
            "changes": list(map(asdict, self.changes)),
            "output_columns": self.outputs,
        }


def _outputs(old: Fit, new: Fit) -> dict[str, list[str]]:
    before, now = (
        {x.name: (place, x.dtype) for place, x in enumerate(fit.graph.outputs)}
        for fit in (old, new)
    )
    both = [name for name in now if name in before]
    return {
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
        "moved": [name for name in both if before[name][0] != now[name][0]],
        "retyped": [name for name in both if before[name][1] != now[name][1]],
    }


def _changes(old: Fit, new: Fit) -> list[Change]:
    before, now = _steps(old), _steps(new)
    found = [
        Change(name, "steps", f"{was or 'none'} -> {becomes or 'none'}", was, becomes)
        for name in before | now
        if (was := before.get(name)) != (becomes := now.get(name))
    ]
    was, becomes = (str(fit.clock or "none") for fit in (old, new))
    if was != becomes and (clock := new.clock or old.clock):
        found.append(Change(clock.name, "time", f"{was} -> {becomes}", was, becomes))
    earlier = _nodes(old)
    for key, node in _nodes(new).items():
        if key in earlier:
            found += _of_node(earlier[key], node, (old, new))
    places = {name: place for place, name in enumerate(before | now)}
    return sorted(found, key=lambda change: places.get(change.column, len(places)))


def _steps(fit: Fit) -> dict[str, str]:
    steps: dict[str, list[str]] = {}
    for use in fit.uses:
        for column in use.inputs:
            steps.setdefault(column.name, []).append(repr(use.step))
    return {name: ", ".join(described) for name, described in steps.items()}


def _nodes(fit: Fit) -> dict[object, op.Node]:
    """Key the nodes by their operation and columns, so that they pair up when a step is added."""
    nodes: dict[object, op.Node] = {}
    seen: Counter[object] = Counter()
    for node in fit.graph.nodes:
        made = node.outputs[0].name if isinstance(node.operation, op.Map | OfPast) else None
        kind = getattr(node.operation, "kind", None)
        key = type(node.operation), kind, tuple(x.name for x in node.inputs), made
        nodes[key, seen[key]] = node
        seen[key] += 1
    return nodes


def _of_node(old: op.Node, new: op.Node, fits: tuple[Fit, Fit]) -> Iterator[Change]:
    name = (
        new.outputs[0] if isinstance(new.operation, op.Map) or not new.inputs else new.inputs[0]
    ).name
    before, now = (
        _parameters(node.operation, fit.dimensions.get(name))
        for node, fit in zip((old, new), fits, strict=True)
    )
    if before is None or now is None:
        is_told_by_outputs = isinstance(new.operation, op.Indicators | op.Round | op.Ticks)
        if not (is_told_by_outputs or are_close(old.operation, new.operation)):
            yield Change(name, "parameters", f"those of the {new.step} step differ")
        return
    unit = abs(before.plain.get("scale", 0))
    for what, was in before.plain.items():
        if not _is_same(was, becomes := now.plain.get(what, was), unit):
            text = f"{_shown(was)} -> {_shown(becomes)}"
            if what == "center":
                text += f", by {(becomes - was) / unit:+.2g} of the old scale"
            elif what == "scale":
                text += f", by {becomes / was - 1:+.2%}"
            yield Change(name, what, text, was, becomes)
    if before.table and now.table:
        yield from _of_tables(name, before.table, now.table)


class _Table(NamedTuple):
    """Parameters by key. `noun` says what the keys are, and `verb` how a message calls a change."""

    keys: pl.DataFrame
    values: pl.DataFrame
    noun: str = "groups"
    verb: str = "changed"

    def name_of(self, row: int) -> str:
        if self.noun != "categories":
            return key_in(self.keys, row)
        return " ".join(
            "null" if key[row] is None else label(key[row], key.dtype) for key in self.keys
        )


class _Parameters(NamedTuple):
    plain: dict[str, Any]
    table: _Table | None = None


def _of_groups(groups: op.Groups | None) -> _Table | None:
    return None if groups is None else _Table(groups.keys, groups.values)


def _parameters(operation: op.Operation, found: Dimensions | None) -> _Parameters | None:
    match operation:
        case op.ByPosition():
            keys, values = positions(operation, found)
            if not operation.axis:
                groups = None if operation.keys is None else _Table(operation.keys, values[:-1])
                return _Parameters(values.row(-1, named=True), groups)
            own = slice(None if operation.keys is None else -prod(operation.shape))
            return _Parameters({}, _Table(keys[own], values[own], "positions"))
        case op.Affine(center, scale, None):
            return _Parameters({"center": center, "scale": scale})
        case op.Affine(center, scale, op.Keyed(centers, scales, keys)):
            values = pl.DataFrame({"center": centers, "scale": scales})
            elements = pl.DataFrame({"element": np.arange(len(values))})
            table = _Table(elements, values, "elements") if keys is None else _Table(keys, values)
            return _Parameters({"center": center, "scale": scale}, table)
        case op.Clamp(lower, upper, _, groups):
            bounds = {"lower": lower, "upper": upper}
            return _Parameters(bounds, _of_groups(groups))
        case op.Fill(value, _, groups):
            return _Parameters({"fill": value[0]}, _of_groups(groups))
        case op.Map(keys, numbers, default):
            table = _Table(keys, pl.DataFrame({"value": numbers}), "categories")
            return _Parameters({"default": default}, table)
        case op.Lookup():
            known, codes = operation.listed()
            special = {
                "unknown_code": operation.unknown_code,
                "missing_code": operation.code_when_missing,
                "rare_code": operation.rare_code,
            }
            table = _Table(known.to_frame("value"), codes.to_frame("code"), "categories", "recoded")
            return _Parameters(special, table)
    return None


def _of_tables(column: str, old: _Table, new: _Table) -> Iterator[Change]:
    def counted(verb: str, rows: Array, examples: Sequence[str]) -> Iterator[Change]:
        if len(rows):
            few = list(examples[:_SPOKEN_EXAMPLES])
            rest = f" and {len(rows) - len(few):,} more" if len(rows) > len(few) else ""
            text, what = ", ".join(few) + rest, f"{new.noun}_{verb}"
            yield Change(column, what, text, count=len(rows), examples=list(examples))

    earlier = _rows_in(old.keys, new.keys)
    kept, added = np.flatnonzero(earlier >= 0), np.flatnonzero(earlier < 0)
    removed = np.setdiff1d(np.arange(len(old.keys)), earlier)
    yield from counted("added", added, list(map(new.name_of, added[:_EXAMPLES].tolist())))
    yield from counted("removed", removed, list(map(old.name_of, removed[:_EXAMPLES].tolist())))

    before, now = old.values[earlier[kept]], new.values[kept]
    distances = _distances(before, now)
    changed = np.argsort(-distances, kind="stable")[: np.count_nonzero(distances > _ROUNDING)]
    examples = [
        f"{new.name_of(int(kept[row]))} ({_difference(before, now, row)})"
        for row in changed[:_EXAMPLES].tolist()
    ]
    yield from counted(new.verb, changed, examples)


def _rows_in(old: pl.DataFrame, new: pl.DataFrame) -> Array:
    """Return each new key's row among the old keys, or -1."""
    if old.columns != new.columns or not all(map(are_comparable, old.dtypes, new.dtypes)):
        return np.full(len(new), -1)
    _, (before, now) = unite([old, new])
    return before.place(np.arange(len(old)), -1)[now.index]


@np.errstate(all="ignore")
def _distances(old: pl.DataFrame, new: pl.DataFrame) -> Array:
    """Return how far each row has moved, in its old scale or else relative to the largest value."""
    if not all(dtype.is_float() for dtype in old.dtypes + new.dtypes):
        texts = [table.to_series().cast(pl.String) for table in (old, new)]
        return texts[0].ne_missing(texts[1]).to_numpy().astype(float)
    before, now = old.to_numpy(), new.to_numpy()
    unit = abs(before[:, 1:]) if "scale" in old else np.max(abs(before), initial=0)
    return np.asarray(np.nan_to_num(abs(now - before) / unit).max(axis=1))


def _difference(old: pl.DataFrame, new: pl.DataFrame, row: int) -> str:
    return ", ".join(f"{x.name} {_shown(old[row, x.name])} -> {_shown(x[row])}" for x in new)


def _is_same(old: object, new: object, unit: float) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return abs(new - old) <= _ROUNDING * (unit or abs(old))
    return old == new


def _shown(value: object) -> str:
    return "none" if value is None else number(value) if isinstance(value, float) else repr(value)
