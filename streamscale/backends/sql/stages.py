"""The order in which a query's values are computed, so that no subquery is too wide."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

MOST_JOINS = 30  # MySQL joins at most 61 tables at once, and SQLite 64.


class Needs(NamedTuple):
    """The columns that a value reads, and the tables that must be joined for it."""

    columns: Sequence[str]
    tables: Sequence[str]


class Stage(NamedTuple):
    """A subquery, which passes on the `kept` columns and computes those that are `made`."""

    kept: list[str]
    made: list[str]

    @property
    def width(self) -> int:
        return len(self.kept) + len(self.made)


def staged(needs: Mapping[str, Needs], wanted: Collection[str], waves: int) -> list[Stage]:
    """Return the stages that lead to the `wanted` columns. Those without needs are the table's.

    The values are computed in so many `waves`, one after the other. More waves make a longer chain,
    in which fewer intermediate values exist at once.
    """
    order = _in_order_of_need(needs, wanted)
    made_in: dict[str, int] = {}
    last_read: dict[str, int] = {}
    joins: set[tuple[int, str]] = set()
    counts: Counter[int] = Counter()
    size, start, end = -(-len(order) // waves), 0, 0
    for number, name in enumerate(order):
        columns, tables = needs[name]
        start = start if number % size else end
        stage = max([start, *(made_in[x] + 1 for x in columns if x in made_in)])
        while counts[stage] >= MOST_JOINS and any((stage, x) not in joins for x in tables):
            stage += 1
        counts[stage] += sum((stage, x) not in joins for x in tables)
        joins.update((stage, x) for x in tables)
        made_in[name], end = stage, max(end, stage + 1)
        last_read |= {x: max(stage, last_read.get(x, 0)) for x in columns}
    stages = [Stage([], []) for _ in range(end)]
    for name, last in (last_read | dict.fromkeys(wanted, end)).items():
        for later in stages[made_in.get(name, -1) + 1 : last]:
            later.kept.append(name)
    for name, stage in made_in.items():
        stages[stage].made.append(name)
    return stages


def _in_order_of_need(needs: Mapping[str, Needs], wanted: Collection[str]) -> list[str]:
    """Return the values that are needed, each as soon as possible after those that it reads."""
    order: dict[str, None] = {}
    waiting = [(name, False) for name in reversed(list(wanted))]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            order[name] = None
        elif name in needs and name not in order:
            waiting += [(name, True), *((x, False) for x in reversed(needs[name].columns))]
    return list(order)
