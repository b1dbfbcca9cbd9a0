"""The rules by which `Auto` adds features of each key's past.

They go by the first pass alone. A new column is scaled by the column that it comes from, or by the
key's rhythm, so the fit never has to compute a window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import is_plain, key_type, label, require
from streamscale.base.durations import Duration
from streamscale.base.options import GroupBy
from streamscale.errors import DataError, UsageError, listing
from streamscale.graph import Affine, Clamp, Column, Fill, Formula, Map, Node, SignedLog, Term
from streamscale.graph.clock import Clock
from streamscale.stats.moments import Moments
from streamscale.stats.rhythm import Rhythm
from streamscale.stats.vocabulary import Vocabulary
from streamscale.steps.auto.facts import Facts, classes_of
from streamscale.steps.auto.rules import Model
from streamscale.steps.auto.variants import LARGEST_SQUASHED, Drop, Leave, Variant
from streamscale.steps.encode import OneHot
from streamscale.steps.past import Lag, Window
from streamscale.steps.protocol import AllColumns, Choice, Found, Outcome, Outputs, Step
from streamscale.steps.scale import Scale

Key: TypeAlias = tuple[Column, ...]

_HOUR, _DAY, _WEEK = 3_600, 86_400, 604_800
_YEAR = 52 * _WEEK  # Whole weeks, so that a year ago was the same weekday.
_LENGTHS = (1, 10, 60, 600, _HOUR, 6 * _HOUR, _DAY, _WEEK, 4 * _WEEK, 13 * _WEEK, _YEAR)
_MOST_WINDOWS, _MOST_CLASSES = 4, 9
_LAGS = (1, 2, 3)


@dataclass(frozen=True, eq=False)
class Pace:
    """The lengths of time that suit one key. All are in ticks."""

    rhythm: Rhythm
    clock: Clock

    @cached_property
    def span(self) -> int:
        return self.rhythm.ends[1] - self.rhythm.ends[0] if self.rhythm.ends else 0

    @cached_property
    def gap(self) -> int:
        """The usual time between a key's rows. If no key is seen twice, it is the data's span."""
        gaps = self.rhythm.gaps
        return int(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else max(self.span, 1)

    @cached_property
    def is_regular(self) -> bool:
        """Whether most times have one row, and follow at a fixed step. Months differ by a tenth."""
        gaps, rows = self.rhythm.gaps, self.rhythm.times["rows"].to_numpy()
        on_step = abs(gaps - self.gap) <= self.gap / 10
        return bool(len(gaps) and on_step.mean() > 0.6 and (rows == 1).mean() > 0.9)

    @cached_property
    def windows(self) -> list[int]:
        """Round lengths, from a few rows to a third of the data."""
        least = 3 * self.gap if self.is_regular else self.gap / 2
        most = min(self.span / 3, 400 * self.gap if self.is_regular else np.inf)
        second = self.clock.per_second
        ladder = [second * length for length in _LENGTHS] if second else []
        base = ladder[-1] if second else int(float(f"{self.gap:.1g}"))
        ladder += [base * 4**power for power in range(6)]
        first, *longer = [n for n in dict.fromkeys(ladder) if n >= least] or ladder[-1:]
        suited = [first, *(length for length in longer if length <= most)]
        places = np.linspace(0, len(suited) - 1, min(len(suited), _MOST_WINDOWS))
        return [suited[round(place)] for place in places]

    @cached_property
    def seasons(self) -> list[int]:
        """The times back to the same hour, weekday or date whose target is known, and a step more.

        With both, a linear model can repeat the change that it saw then.
        """
        if not (self.is_regular and (second := self.clock.per_second)):
            return []
        found: list[int] = []
        for period in (second * length for length in (_DAY, _WEEK, _YEAR)):
            back = period * ((self.clock.label_delay + self.gap // 2) // period + 1)
            # A season needs four steps. The slack is for quarters, which differ in length.
            if period >= 3.9 * self.gap and back < 0.8 * self.span:
                found += [back, back + self.gap]
        return list(dict.fromkeys(found))

    def duration(self, ticks: int) -> Duration:
        """Return ticks as the value of a step's option."""
        if self.clock.per_second:
            return self.clock.spelled(ticks)
        whole, rest = divmod(ticks, self.clock.operation.scale)
        return ticks / self.clock.operation.scale if rest else whole

    def __str__(self) -> str:
        if not len(self.rhythm.gaps):
            return "seldom more than one time"
        if self.is_regular:
            return f"a row every {self.duration(self.gap)}"
        gap = self.gap
        if second := self.clock.per_second:
            unit = max((second * n for n in (1, 60, _HOUR, _DAY) if second * n <= gap), default=1)
            gap = round(gap / unit) * unit
        return f"events about {self.duration(gap)} apart"


@dataclass(frozen=True, eq=False)
class Recall:
    """The steps that add features from the past of one key. Each comes with those that scale it.

    A feature whose name is `in_use` is one that the user has made already.
    """

    model: Model
    key: Key
    pace: Pace
    in_use: frozenset[str]

    def of_times(self, x: Column) -> Iterator[Step]:
        """Yield the steps for the time since the key's last row, and for the counts of its rows."""
        pace, clock = self.pace, self.pace.clock
        usual = pace.gap / clock.per_unit
        yield from self._scaled(self._added(Lag, x), scale=usual, log=True, fill=LARGEST_SQUASHED)
        for length in reversed(pace.windows):
            counts = self._added(Window, x, over=pace.duration(length), stats="count")
            yield from self._scaled(counts, scale=max(length / pace.gap, 1), log=True)

    def of_amounts(self, x: Column, facts: Facts) -> Iterator[Step]:
        """Yield the steps for a number's recent level, and for the row's own against its past."""
        lengths = list(map(self.pace.duration, self.pace.windows))
        if self.pace.is_regular and not facts.tally.infinite:
            recent = self._added(Lag, x)
        else:
            recent = self._means(x, lengths)
        center, scale = float(facts.moments.mean), 2 * float(facts.moments.std())
        yield from self._scaled(recent, center=center, scale=scale)
        for name, step in self._added(Window, x, over=lengths[-1], stats="zscore").items():
            # Trees get it filled too, as a number that is fixed for each key never has a score.
            yield from (step, Bounded(name, log=True))

    def of_target(self, y: Column, mean: float, deviation: float) -> Iterator[Step]:
        """Yield the steps for the target's last values, its seasons and its means."""
        pace = self.pace
        made: dict[str, Step] = {}
        for n in _LAGS if pace.is_regular else _LAGS[:1]:
            made |= self._added(Lag, y, n=n)
        for back in pace.seasons:
            delay, ago = pace.duration(back - pace.gap // 2), pace.duration(back)
            made |= self._added(Ago, y, delay=delay, ago=ago)
        made |= self._means(y, [*map(pace.duration, pace.windows), "all"])
        yield from reversed(made.values())  # Each is placed before those of earlier steps.
        if made and self.model != "tree":
            *recent, level = made
            yield Departures(level, *recent, center=mean, scale=deviation or 1.0)

    def _means(self, x: Column, lengths: Sequence[Duration]) -> dict[str, Step]:
        made = (self._added(Window, x, over=length) for length in lengths)
        return {name: step for added in made for name, step in added.items()}

    def _added(self, kind: Any, x: Column, **given: Any) -> dict[str, Step]:
        """Return a step on the key's past by the name of its one feature, unless that is in use."""
        step = kind(x.name, by=[column.name for column in self.key], **given)
        step.context, step.clock = self.key, self.pace.clock
        _, output = step.outputs(x)
        name = getattr(output, "name", output)
        return {} if name in self.in_use else {name: step}

    def _scaled(self, made: dict[str, Step], **given: Any) -> Iterator[Step]:
        for name, step in reversed(made.items()):
            yield step
            if self.model != "tree":
                yield Bounded(name, **given)

    def __str__(self) -> str:
        key = f"by {listing(column.name for column in self.key)}" if self.key else "as one series"
        return f"{key} ({self.pace})"


def checked_keys(given: Any) -> tuple[str | tuple[str, ...], ...]:
    """Return the option `history_by`, with a key of one column as its name."""
    listed = given if isinstance(given, list | tuple) else [given]
    keys = dict.fromkeys(options.group_keys(key, "history_by") or () for key in listed)
    return tuple(key[0] if len(key) == 1 else key for key in keys)


def keys_in(
    data: pl.Schema, history_by: Sequence[str | Sequence[str]], taken: Sequence[str]
) -> tuple[Key, ...]:
    """Return the columns of each key. `taken` names the time and the target."""
    keys = [[key] if isinstance(key, str) else key for key in history_by] or [[]]
    for name in (name for key in keys for name in key):
        require([name], data, "the data, where history_by looks for it")
        if name in taken:
            raise UsageError(f"history_by cannot name {name!r}, which is the time or the target.")
        if not is_plain(data[name]):
            raise DataError(f"Column {name!r} holds {data[name]}, which cannot be a group key.")
    return tuple(tuple(Column(name, key_type(data[name])) for name in key) for key in keys)


def choice(recalls: Sequence[Recall], x: Column, facts: Facts, own: Choice | None) -> Choice:
    """Return the steps for a column's past, and then its `own` unless it is only read."""
    steps: list[Step] = []
    if recalls and x.name == recalls[0].pace.clock.name:
        what = "the time since the last row, and counts of rows"
        # In a regular series these would only tell how long ago it began.
        recalls = [recall for recall in recalls if not recall.pace.is_regular]
        steps = [step for recall in recalls for step in recall.of_times(x)]
    elif own is None:
        what, steps = "the target's past", list(_of_target(recalls, x, facts.outcomes))
    elif recalls and not own.drops and facts.is_amount:
        what = "its recent level, and its score against the past"
        steps = [step for recall in recalls for step in recall.of_amounts(x, facts)]
    if not steps:
        return own or Choice([Leave()], "its past gives no feature")
    reason = f"{what}, {' and '.join(map(str, recalls))}"
    if own is None:
        return Choice(steps, reason)
    return Choice([*steps, *own.steps], f"{own.reason}; also {reason}", own.warnings)


def _of_target(recalls: Sequence[Recall], y: Column, found: Moments | Vocabulary) -> Iterator[Step]:
    """Yield the steps for a target's past. That of a class is the past of its indicator."""
    if isinstance(found, Moments):
        for recall in recalls if found.count else ():
            yield from recall.of_target(y, float(found.mean), float(found.std()))
        return
    classes = found.counts.drop_nulls("value").sort("count", "value", descending=[True, False])
    total = classes["count"].sum()
    # The first class is what the others leave. Going by value keeps the names when shares shift.
    for value, count in classes[:_MOST_CLASSES].sort("value")[1:].select("value", "count").rows():
        marking, share = IsClass(y.name, value=label(value, y.dtype)), count / total
        flag = Column(f"{y.name}_{marking.value}")
        yield marking
        for recall in recalls:
            yield from recall.of_target(flag, share, float(np.sqrt(share * (1 - share))))
        yield Drop(flag.name)


def _fill(value: float) -> Fill:
    return Fill(pl.Series([float(value)]))


class Ago(Variant, Lag):
    """Add `<column>_<ago>_ago_by_<key>`: a lag by time, which rows that are absent do not shift."""

    name = "ago"
    of = Lag

    def __init__(
        self, *columns: str, by: GroupBy = None, delay: Duration | None = None, ago: Duration = 0
    ) -> None:
        super().__init__(*columns, by=by, delay=delay)
        self.ago = ago

    def _name(self, x: Column, feature: str) -> str:
        return super()._name(x, f"{self.ago}_ago")


class IsClass(Variant):
    """Add `<column>_<value>`, which is 1 for that class, 0 for another, and missing for none."""

    name = "is_class"
    of = OneHot
    keeps_inputs = True

    def __init__(self, *columns: str, value: str) -> None:
        super().__init__(*columns)
        self.value = value

    def note_on(self, column: str) -> str:
        return f"marks the class {self.value}, for its past"

    def outputs(self, x: Column) -> Outputs:
        return [x, f"{x.name}_{self.value}"]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [classes_of(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        classes = found[0].counts["value"].drop_nulls()
        marks = np.array([label(value, x.dtype) == self.value for value in classes], float)
        return Outcome([Node(Map(classes, marks), x, f"{x.name}_{self.value}")])


class Bounded(Variant):
    """Scale by fixed numbers, perhaps shorten the tails by a logarithm, bound, and fill gaps."""

    name = "bounded"
    of = Scale

    def __init__(
        self, *columns: str, center: float = 0, scale: float = 1, log: bool = False, fill: float = 0
    ) -> None:
        super().__init__(*columns)
        self.center, self.scale, self.log, self.fill = center, scale, log, fill

    def note_on(self, column: str) -> str:
        return f"{'on a log scale, ' * self.log}within ±{LARGEST_SQUASHED}; a gap is {self.fill}"

    def build(self, x: Column, found: Found) -> Outcome:
        tails = [SignedLog()] if self.log else []
        bounds = Clamp(-LARGEST_SQUASHED, LARGEST_SQUASHED)
        return Outcome([Affine(self.center, self.scale), *tails, bounds, _fill(self.fill)])


class Departures(Variant, AllColumns):
    """Scale the first column, which is a key's level, and make the others departures from it.

    A gap is then filled by the key's own level, however keys differ in size. Nothing is bounded,
    since a target that grows must be followed.
    """

    name = "departures"
    of = Scale

    def __init__(self, *columns: str, center: float, scale: float) -> None:
        super().__init__(*columns)
        self.center, self.scale = center, scale

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        level, *others = (x.name for x in xs)
        departure = Formula((Term.input(0) - Term.input(1)) / self.scale, 2)
        nodes = [Node(_fill(self.center), level, level)]
        for name in others:
            nodes += [Node(departure, [name, level], name), Node(_fill(0), name, name)]
        nodes.append(Node(Affine(self.center, self.scale), level, level))
        return Outcome(nodes, note=f"as departures from {level}; a gap is none")
