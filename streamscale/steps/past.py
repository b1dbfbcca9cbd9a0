"""`Window` and `Lag` add features of the rows that came before."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from streamscale.base import durations, options
from streamscale.base.columns import holds_numbers, is_plain, key_type
from streamscale.base.durations import Duration
from streamscale.base.options import Columns, GroupBy
from streamscale.errors import UsageError
from streamscale.graph import Column, Formula, Node, Previous, Rolling, Term
from streamscale.graph.clock import Clock
from streamscale.graph.signatures import result_roles, result_types
from streamscale.graph.time import ROLLING_STATS
from streamscale.steps.protocol import EachColumn, Found, Outcome, Outputs

_ALL = "all"


class OfEarlierRows(EachColumn):
    """The base of a step that adds columns from the earlier rows of a row's key."""

    keeps_inputs = leaves_unscaled = reads_past = True

    def __init__(self, columns: tuple[Columns, ...], by: GroupBy, delay: Duration | None) -> None:
        super().__init__(*columns)
        self.by = options.group_keys(by)
        self.delay = None if delay is None else durations.checked("delay", delay)

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        return tuple(Column(name, key_type(data[name])) for name in self.by_names if name in data)

    def sources(self, output: str, inputs: Sequence[str]) -> Sequence[str]:
        return [output] if output in inputs else []  # They come from other rows.

    def _outcome(self, nodes: list[Node], added: Sequence[str]) -> Outcome:
        delay = f", with a delay of {self.delay}" if self.delay else ""
        return Outcome(nodes, note=f"adds {', '.join(added)}{delay}")

    def _clock(self) -> Clock:
        if self.clock is None:
            raise no_time(type(self).__name__)
        return self.clock

    def _keys(self) -> list[Column]:
        """Return the columns of `by`. One whose type is not known takes any."""
        types = {x.name: key_type(x.dtype) for x in self.context}
        return [Column(name, types.get(name, pl.Null())) for name in self.by_names]

    def _name(self, x: Column, feature: str) -> str:
        return "_".join([x.name, feature, *(["by", *self.by] if self.by else [])])


class Window(OfEarlierRows):
    """Add `<column>_<stat>_<over>_by_<key>`, of the key's rows in `[t - delay - over, t - delay)`.

    The fit needs `time`. A row never sees itself or a row of the same time, and a window of the
    target waits for `label_delay`. An empty window has a count and a sum of 0, and no other value.

    Args:
        columns: Names or selectors. The default is every column of numbers but the keys and time.
        by: The columns whose values a row shares with those in its window.
        over: The window's length, such as "7d" or "90min", or "all", or a list of lengths.
        stats: Any of "count", "sum", "mean", "std", "min", "max" and "zscore", which is the row's
            own value scaled by its window.
        delay: How long before the row the window ends.

    >>> import polars as pl, streamscale as ss
    >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
    >>> ss.fit(log, ss.Window("x", over=2), time="day").transform(log)["x_mean_2"].to_list()
    [None, 10.0, 15.0]
    """

    name = "window"
    wants = "numbers, unless its only statistic is the count"

    def __init__(
        self,
        *columns: Columns,
        by: GroupBy = None,
        over: Duration | Sequence[Duration] = "7d",
        stats: str | Sequence[str] = ("mean",),
        delay: Duration | None = None,
    ) -> None:
        super().__init__(columns, by, delay)
        lengths = tuple(dict.fromkeys(map(_checked_length, _listed("over", over))))
        self.over = lengths[0] if len(lengths) == 1 else lengths
        known = (*ROLLING_STATS, "zscore")
        named = (options.one_of("stats", stat, *known) for stat in _listed("stats", stats))
        self.stats = tuple(dict.fromkeys(named))

    def accepts(self, dtype: pl.DataType) -> bool:
        is_number = holds_numbers(dtype) or (dtype == pl.Boolean and "zscore" not in self.stats)
        return is_plain(dtype) if self.stats == ("count",) else is_number

    def outputs(self, x: Column) -> Outputs:
        self._clock()
        return [x, *self._names(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        nodes = [node for over in _listed("over", self.over) for node in self._nodes(x, over)]
        return self._outcome(nodes, self._names(x))

    def _names(self, x: Column) -> list[str]:
        lengths = _listed("over", self.over)
        return [self._name(x, f"{stat}_{over}") for over in lengths for stat in self.stats]

    def _nodes(self, x: Column, over: Duration) -> Iterator[Node]:
        clock, needed = self._clock(), {*self.stats}
        needed |= {"mean", "std"} if "zscore" in needed else set()
        names = {stat: self._name(x, f"{stat}_{over}") for stat in ROLLING_STATS if stat in needed}
        length = None if over == _ALL else clock.duration(over, "over")
        rolling = Rolling(length, clock.duration(self.delay, "delay"), tuple(names))
        yield Node(rolling, x, names.values(), self._keys())
        if "zscore" in self.stats:
            value, mean, std = map(Term.input, range(3))
            zscore = Formula((value - mean) / std * (std / std), 3)  # NaN with no deviation.
            yield Node(zscore, [x, names["mean"], names["std"]], self._name(x, f"zscore_{over}"))


class Lag(OfEarlierRows):
    """Add `<column>_lag<n>_by_<key>`, the value in the key's nth latest row before `t - delay`.

    The fit needs `time`. Rows of equal time keep the source's order, and a lag of the target waits
    for `label_delay`. A lag of the time column gives the seconds since that row.

    Args:
        columns: Names or selectors. The default is every column of numbers but the keys and time.
        by: The columns whose values a row shares with the earlier one.
        n: How many rows to go back, or a list of such numbers.
        delay: How long before the row the latest row must be.

    >>> import polars as pl, streamscale as ss
    >>> log = pl.DataFrame({"day": [1, 2, 3], "x": [10, 20, 60]})
    >>> ss.fit(log, ss.Lag("x"), time="day").transform(log)["x_lag1"].to_list()
    [None, 10.0, 20.0]
    """

    name = "lag"
    wants = "one value a row"

    def __init__(
        self,
        *columns: Columns,
        by: GroupBy = None,
        n: int | Sequence[int] = 1,
        delay: Duration | None = None,
    ) -> None:
        super().__init__(columns, by, delay)
        steps = tuple(dict.fromkeys(options.whole("n", back, 1) for back in _listed("n", n)))
        self.n = steps[0] if len(steps) == 1 else steps

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def outputs(self, x: Column) -> Outputs:
        return [x, *(node.outputs[0] for node in self._nodes(x))]

    def build(self, x: Column, found: Found) -> Outcome:
        nodes = list(self._nodes(x))
        return self._outcome(nodes, [node.outputs[0].name for node in nodes])

    def _nodes(self, x: Column) -> Iterator[Node]:
        clock = self._clock()
        unit = clock.per_unit if x.name == clock.name else None
        for n in _listed("n", self.n):
            previous = Previous(n, clock.duration(self.delay, "delay"), unit)
            [dtype], [role] = result_types(previous, [x.dtype]), result_roles(previous, x.role, 1)
            yield Node(previous, x, Column(self._name(x, f"lag{n}"), dtype, role), self._keys())


def no_time(subject: str) -> UsageError:
    return UsageError(
        f"{subject} needs to know each row's time. Name its column, as in fit(..., time='ts') or "
        "--time ts."
    )


def _listed(option: str, value: Any) -> Sequence[Any]:
    if not (listed := value if isinstance(value, list | tuple | range) else [value]):
        raise UsageError(f"{option} is an empty list. Give at least one value.")
    return listed


def _checked_length(over: Any) -> Duration:
    if isinstance(over, str) and over == _ALL:
        return _ALL
    length = durations.checked("over", over)
    if not (durations.seconds("over", length) if isinstance(length, str) else length):
        raise UsageError(f"over={length!r} would hold no row. Give a longer time, or 'all'.")
    return length
