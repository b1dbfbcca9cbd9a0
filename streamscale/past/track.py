"""A `Track` says what the nodes that share their keys need of each row, and makes their outputs."""

from collections.abc import Collection, Sequence
from itertools import permutations
from typing import TypeVar

import numpy as np

from streamscale.base.arrays import Array
from streamscale.graph.graph import Column, Node
from streamscale.graph.time import ROLLING_STATS, Previous, Rolling

Item = TypeVar("Item")


class Track:
    """The windows and lags by one set of keys.

    Attributes:
        keys: The columns of `by`.
        time: The name of the ticks.
        measured: The names of the columns that windows read, which are held as floats.
        lagged: The columns that lags read, which are held as they are.
        endless: The places in `measured` of the columns that have a window over all of the past.
        windows: The windows, as `kernel.roll` takes them.
        stats: The names of the windows' outputs.
        lags: Each lag with its output's name and its place in `lagged`, which is None for seconds.
        needs: Pairs of a duration and a count. A row needs its key's rows within that duration,
            and so many before them.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.keys, self.time = nodes[0].keys, nodes[0].inputs[1].name
        self.measured: list[str] = []
        self.lagged: list[Column] = []
        self.endless: list[int] = []
        self.stats: list[str] = []
        self.lags: list[tuple[Previous, str, int | None]] = []
        self.needs: set[tuple[int, int]] = set()
        windows = []
        for node in nodes:
            match node.operation:
                case Rolling() as window:
                    windows.append(self._add_window(window, node))
                case Previous() as lag:
                    place = None if lag.per_second else _place(self.lagged, node.inputs[0])
                    self.lags.append((lag, node.outputs[0].name, place))
                    self.needs.add((lag.delay, lag.n))
        # A need that another covers would only cost a search.
        self.needs -= {a for a, b in permutations(self.needs, 2) if a[0] <= b[0] and a[1] <= b[1]}
        self.windows: Array = np.array(windows, np.int64).reshape(-1, 4 + len(ROLLING_STATS))

    def reads_any(self, names: Collection[str]) -> bool:
        return any(name in names for name in (*self.measured, *(x.name for x in self.lagged)))

    def _add_window(self, window: Rolling, node: Node) -> list[int]:
        column, over = _place(self.measured, node.inputs[0].name), window.over or 0
        seed = -1 if over else _place(self.endless, column)
        names = dict(zip(window.stats, (x.name for x in node.outputs), strict=True))
        outputs = [
            _place(self.stats, names[stat]) if stat in names else -1 for stat in ROLLING_STATS
        ]
        self.needs.add((window.delay + over, 0))
        return [column, over, window.delay, seed, *outputs]


def tracks_of(nodes: Sequence[Node]) -> list[Track]:
    groups: dict[tuple[Column, ...], list[Node]] = {}
    for node in nodes:
        groups.setdefault(node.keys, []).append(node)
    return list(map(Track, groups.values()))


def _place(items: list[Item], item: Item) -> int:
    """Return an item's place in a list, to which it is added if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)
