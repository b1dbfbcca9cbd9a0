"""`Auto` gives a linear model the pairs of columns whose joint effect it would otherwise miss.

An additive model is fitted to a sample of rows, and pairs are ranked by how much of its residuals
their cells explain. The sample only picks the pairs and their cells, so no row's target leaks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base.arrays import Array
from streamscale.base.columns import is_text
from streamscale.base.dates import LAST_YEAR, MINUTE, parts_of, trimmed
from streamscale.base.keys import KeyIndex
from streamscale.base.written_dates import reader_of
from streamscale.graph import Bucket, Column, Fill, Formula, Map, Node, Term
from streamscale.stats.specimen import TableSampleOf
from streamscale.steps.auto.facts import Facts, questions
from streamscale.steps.auto.rules import CYCLES, Rules
from streamscale.steps.auto.variants import Drop, Spare, Variant
from streamscale.steps.categories import Cross
from streamscale.steps.dates import Dates
from streamscale.steps.encode import OneHot
from streamscale.steps.protocol import AllColumns, Choice, Chooser, Found, Outcome, Outputs, Step
from streamscale.steps.target import is_numeric_target

MOST_COLUMNS = 100

_MOST_CROSSES, _MOST_SIDES, _SHORTLIST = 10, 30, 120
_MOST_LEVELS, _MOST_CELLS, _MOST_CLASSES = 24, 250, 4
_BINS, _FINE_BINS, _FEW_LEVELS = (3, 6), 24, 4
_SWEEPS, _RIDGE = 8, 3.0
_STANDARD_ERRORS, _LEAST_GAIN = 4, 0.003
_FEWEST_ROWS, _COMMON, _LEAST_COVERED = 200, 10, 0.3


@dataclass(frozen=True, eq=False)
class Side:
    """One way to cut a column: by the `edges` of bins, or by some `values` and then the rest."""

    name: str
    edges: tuple[float, ...]
    values: tuple[Any, ...]
    codes: Array

    @property
    def count(self) -> int:
        return _count(self.edges, self.values)


class Crossing(Chooser, AllColumns):
    """Pick crosses among the columns, which stay. Its context is that of `Auto`."""

    name = "crossing"

    def __init__(self, *columns: str, target: str, target_type: Any) -> None:
        super().__init__(*columns)
        self.target, self.target_type = target, target_type

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        return list(xs)

    def statistics(self, xs: tuple[Column, ...]) -> Sequence[stats.Question]:
        """Return a sample of them all, and what `Auto` asks of each one anyway."""
        y = self.context[:1]
        own = (asked for x in xs for asked in questions(x, y).values())
        return [TableSampleOf(xs[:1], target=(*xs[1:], *y)), *own]

    def pick(self, xs: Any, found: Found) -> Choice:
        sample, *others = found
        answers = iter(others)
        values: dict[str, pl.Series] = {}
        dates: dict[str, Any] = {}
        rows = sample.rows.filter(_is_known(sample.rows[:, -1]))
        scarcity, rows = len(rows) / (sample.total or 1), _without_copies(rows)
        if len(rows) < _FEWEST_ROWS or rows[:, -1].n_unique() < 2:
            return Choice([], "")
        for x, column in zip(xs, rows, strict=False):
            facts = Facts(**dict(zip(questions(x, self.context[:1]), answers, strict=False)))
            own = Rules("linear", x.name, facts).choice(x)
            if isinstance(first := own.steps[0], Dates):
                parts = _cycles(column, first)
                values |= {f"{x.name} {part}": each for part, each in parts.items()}
                dates |= {f"{x.name} {part}": (first, part) for part in parts}
            elif not (own.drops or x.dtype.is_temporal()):
                is_number = x.dtype.is_numeric() and facts.vocabulary is None
                values[x.name] = column.cast(pl.Float64) if is_number else _as_categories(column)
        has_numbers = is_numeric_target(rows[:, -1].dtype, self.target_type)
        model = _Additive.of(rows[:, -1], has_numbers)
        pairs = list(_best_pairs(model, values, scarcity, set(dates)))
        return Choice(list(self._steps(pairs, dates)), "together they tell more of the target")

    def _steps(self, pairs: list[tuple[Side, Side]], dates: dict[str, Any]) -> Iterator[Step]:
        used = [name for name in dates if any(side.name == name for pair in pairs for side in pair)]
        for name in used:
            step, part = dates[name]
            yield Spare(step.columns[0], ending=f" {part}")
            reader = step.bare()
            reader.columns, reader.parts, reader.invalid = (name,), (part,), "null"
            yield reader
        taken = {name: f"{name}_{dates[name][1]}" for name in used}
        shown = {name: f"{step.columns[0]}_{part}" for name, (step, part) in dates.items()}
        for pair in pairs:
            name = "_x_".join(shown.get(side.name, side.name) for side in pair)
            cuts = [(side.edges, side.values) for side in pair]
            yield CrossedBins(
                *(taken.get(side.name, side.name) for side in pair), output=name, cuts=cuts
            )
            yield OneHot(name, min_frequency=_COMMON, unknown="infrequent")
        if taken:
            yield Drop(*taken.values())


def may_be_crossed(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or is_text(dtype) or dtype in (pl.Boolean, pl.Date, pl.Datetime)


class CrossedBins(Variant, AllColumns):
    """Add the number of the cell that two columns give. Unlike text, a number exports to ONNX."""

    name = "cells"
    of = Cross
    keeps_inputs = True

    def __init__(self, *columns: str, output: str, cuts: Sequence[Any]) -> None:
        super().__init__(*columns)
        self.output = output
        self.cuts = tuple((tuple(edges), tuple(values)) for edges, values in cuts)

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        return [*xs, self.output]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        nodes, sides = [], [f"{self.output} {n}" for n in range(2)]
        for x, side, (edges, values) in zip(xs, sides, self.cuts, strict=True):
            if values:
                table = Map(
                    pl.Series(values).to_frame("value"), np.arange(len(values)), len(values)
                )
                nodes.append(Node(table, x, side))
            else:
                nodes += [
                    Node(Bucket(np.array(edges)), x, side),
                    Node(Fill(pl.Series([len(edges) + 1.0])), side),
                ]
        counts = [_count(*cut) for cut in self.cuts]
        nodes.append(
            Node(Formula(Term.input(0) * counts[1] + Term.input(1), 2), sides, self.output)
        )
        return Outcome(nodes, note=f"part of {self.output}, of {counts[0]} by {counts[1]} cells")


@dataclass(eq=False)
class _Additive:
    """A ridge or logistic regression on codes, fitted one column at a time and with no BLAS.

    `y` and `scores` have a row for a numeric target, or for each class that is told from the rest.
    """

    y: Array
    scores: Array
    is_logistic: bool
    terms: list[tuple[Array, Array]]

    @classmethod
    def of(cls, target: pl.Series, has_numbers: bool) -> "_Additive":
        if has_numbers and target.n_unique() > 2:
            numbers = target.cast(pl.Float64).to_numpy()
            numbers = numbers / (abs(numbers).max() or 1)
            y = ((numbers - numbers.mean()) / (numbers.std() or 1))[None]
            return cls(y, np.zeros_like(y), False, [])
        codes = _ranks(target)[1]
        y = (codes == np.arange(np.clip(codes.max(), 1, _MOST_CLASSES))[:, None]).astype(float)
        shares = (y.sum(axis=1, keepdims=True) + 1) / (len(codes) + 2)
        return cls(y, np.log(shares / (1 - shares)).repeat(len(codes), 1), True, [])

    def residuals(self) -> tuple[Array, Array]:
        """Return each row's residual, and its variance under the model."""
        if not self.is_logistic:
            return self.y - self.scores, np.ones_like(self.y)
        chances = (1 + np.tanh(self.scores / 2)) / 2
        return self.y - chances, chances * (1 - chances)

    def add(self, columns: Sequence[Array], sweeps: int) -> None:
        self.terms += [(codes, np.zeros((len(self.y), codes.max() + 1))) for codes in columns]
        for codes, effects in self.terms * sweeps:
            for own, scores, r, w in zip(effects, self.scores, *self.residuals(), strict=True):
                step = (np.bincount(codes, r) - _RIDGE * own) / (np.bincount(codes, w) + _RIDGE)
                own[:] += (step := step.clip(-1, 1))
                scores[:] += step.take(codes)


def _gain(cells: Array, residuals: Array, variances: Array, scarcity: float) -> float:
    """Return the share of the loss that a column for each cell would save, or 0 if in doubt.

    `scarcity` is the sample's share of the rows, since more rows learn the cells with less noise.
    """
    signal = noise = doubt = loss = 0.0
    for r, w in zip(residuals, variances, strict=True):
        sizes = np.bincount(cells, w) + _RIDGE
        chance = np.bincount(cells, r * r) / sizes
        signal += (np.bincount(cells, r) ** 2 / sizes - chance).sum()
        noise, doubt = noise + chance.sum(), doubt + 2 * (chance**2).sum()
        loss += (chance * sizes).sum() / w.mean()
    return (signal - noise * scarcity) / loss if signal > _STANDARD_ERRORS * doubt**0.5 else 0.0


def _best_pairs(
    model: _Additive, values: dict[str, pl.Series], scarcity: float, cycles: set[str]
) -> Iterator[tuple[Side, Side]]:
    model.add([_finest(column) for column in values.values()], _SWEEPS)
    strengths = [-effects.take(codes, axis=1).var(axis=1).sum() for codes, effects in model.terms]
    names = [list(values)[n] for n in sorted(np.argsort(strengths, kind="stable")[:_MOST_SIDES])]
    sides = [side for name in names for side in _sides(name, values[name], name in cycles)]
    pairs = [
        (a, b)
        for a, b in combinations(sides, 2)
        if a.name != b.name and a.count * b.count <= _MOST_CELLS
    ]
    for _ in range(_MOST_CROSSES):
        left = model.residuals()
        gains = np.array([_gain(a.codes * b.count + b.codes, *left, scarcity) for a, b in pairs])
        best = np.argsort(-gains, kind="stable")[:_SHORTLIST]
        if not (pairs := [pairs[n] for n in best if gains[n] > _LEAST_GAIN]):
            return
        yield (pair := pairs[0])
        model.add([pair[0].codes * pair[1].count + pair[1].codes], 2)
        pairs = [(a, b) for a, b in pairs if (a.name, b.name) != (pair[0].name, pair[1].name)]


def _sides(name: str, column: pl.Series, is_cycle: bool) -> Iterator[Side]:
    if column.dtype != pl.Float64:
        commonest, codes = _ranks(column)
        for most in sorted(
            {min(len(commonest), n) for n in (_FEW_LEVELS, _MOST_LEVELS)}
            if len(commonest) > 1
            else ()
        ):
            if (codes < most).mean() > _LEAST_COVERED:
                yield Side(name, (), tuple(commonest.head(most)), np.minimum(codes, most))
        return
    is_few = is_cycle or column.n_unique() <= _MOST_LEVELS
    cuts = dict.fromkeys(_edges(column, bins) for bins in (*_BINS, *[len(column)] * is_few))
    yield from (Side(name, edges, (), _binned(column, edges)) for edges in cuts if edges)


def _finest(column: pl.Series) -> Array:
    if column.dtype != pl.Float64:
        return _ranks(column)[1]
    return _binned(
        column, _edges(column, len(column) if column.n_unique() <= 2 * _FINE_BINS else _FINE_BINS)
    )


def _edges(column: pl.Series, bins: int) -> tuple[float, ...]:
    """Return edges between neighbouring values, so that no rounding moves a value across one."""
    numbers = np.sort(column.filter(column.is_finite()).to_numpy())
    distinct = np.unique(numbers)
    if len(distinct) < 2:
        return ()
    places = distinct.searchsorted(numbers[np.arange(1, bins) * len(numbers) // bins])
    places = np.unique(places.clip(1))
    return tuple(np.unique(distinct[places - 1] / 2 + distinct[places] / 2).tolist())


def _binned(column: pl.Series, edges: tuple[float, ...]) -> Array:
    numbers = column.to_numpy()
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers, "right"))


def _ranks(column: pl.Series) -> tuple[pl.Series, Array]:
    """Return the values from the commonest down, and each row's place among them."""
    counts = column.alias("value").value_counts()
    commonest = counts.sort("count", "value", descending=[True, False])["value"]
    return commonest, KeyIndex(commonest).find(column)


def _count(edges: Sequence[float], values: Sequence[Any]) -> int:
    """Return the number of codes, of which the last is for a gap or for the other values."""
    return len(values) + 1 if values else len(edges) + 2


def _without_copies(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop copies of rows, as from oversampling, which would make a chance pattern look certain.

    Equal rows are copies only if some column tells most rows apart. Otherwise they are just alike.
    """
    distinct = rows.unique(maintain_order=True)
    are_told_apart = any(
        2 * column.n_unique() > len(distinct) >= _FEWEST_ROWS for column in distinct
    )
    return distinct if are_told_apart else rows


def _is_known(target: pl.Series) -> pl.Series:
    return target.is_finite() if target.dtype.is_float() else target.is_not_null()


def _as_categories(column: pl.Series) -> pl.Series:
    """Return values of a type that a step's options can hold, and that `_sides` will not bin."""
    return column.cast(pl.Int64, strict=False) if column.dtype.is_numeric() else column


def _cycles(column: pl.Series, step: Dates) -> dict[str, pl.Series]:
    """Return the month, weekday and hour, as far as the step makes them."""
    wanted = [part for part in CYCLES if part in (step.parts or ())]
    if column.dtype in (pl.Date, pl.Datetime):
        local = column.cast(pl.Datetime("us")) if column.dtype == pl.Date else column
        is_read = column.is_not_null().to_numpy()
        shown = local.dt.replace_time_zone(None).dt.epoch("us").fill_null(0).to_numpy()
    elif is_text(column.dtype) and step.format:
        formats = (step.format,) if isinstance(step.format, str) else step.format
        (shown, *_), is_read = reader_of(formats, step.last_year or LAST_YEAR).read(trimmed(column))
    else:
        return {}
    parts = parts_of(shown // MINUTE, tuple(wanted))
    return {part: pl.Series(np.where(is_read, parts[part], np.nan)) for part in wanted}
