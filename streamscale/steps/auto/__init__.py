"""`Auto` picks a step for each column from its statistics. No rule depends on a column's unit.

The rules for plain `Auto()` are here. Those for a kind of model are in `rules`, and those for
features of the past in `history`. Text and crosses have modules of their own too.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import element_type, is_sequence, is_text, require, with_elements
from streamscale.base.options import Columns, GroupBy
from streamscale.errors import UsageError
from streamscale.graph import Column
from streamscale.stats.moments import Extrema, Moments, TallyOf
from streamscale.stats.rhythm import RhythmOf
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.steps.auto import history
from streamscale.steps.auto.crosses import MOST_COLUMNS, Crossing, may_be_crossed
from streamscale.steps.auto.facts import Facts, are_whole, classes_of, counts_rows, questions
from streamscale.steps.auto.rules import Model, Rules
from streamscale.steps.auto.variants import NORMAL_IQR, Drop, Duplicate, Leave
from streamscale.steps.categories import is_named_like_id
from streamscale.steps.encode import OneHot
from streamscale.steps.past import no_time
from streamscale.steps.protocol import (
    Block,
    Choice,
    Chooser,
    Found,
    Levels,
    Outputs,
    Step,
)
from streamscale.steps.scale import MaxAbs, Robust, Scale, Standard
from streamscale.steps.target import (
    TargetType,
    is_numeric_target,
    target_and_hashed,
    target_options,
)

_MOST_CATEGORIES = 100
_TRACKED = 20_000
_FEW_LEVELS = 12
_DATE = r"""(?x) ^(
    \d{4} [-/.] \d{1,2} [-/.] \d{1,2}                 # 2024-01-31
    | \d{1,2} [-/.] \d{1,2} [-/.] (\d{4} | \d{2}$)    # 31.01.2024, 1/31/24
    | \d{4} - \d{2}$                                  # 2024-01
    | \d{1,2} : \d{2}                                 # 17:30
    | \d{1,2} [-\s] [A-Za-z]{3,9} [-\s,]+ \d{2,4}     # 31 Jan 2024
    | [A-Za-z]{3,9} \s \d{1,2} ,? \s \d{4}            # January 31, 2024
)"""


class Auto(Chooser):
    """Pick a step for each column that no other step names. `params.note` says why.

    Args:
        columns: Names or selectors. The default is every column that other steps leave.
        model: "linear", "tree" or "embedding", to make every column ready for that kind of model,
            or else drop it.
        target: The column that the model will predict.
        target_type: "continuous", "binary" or "multiclass". "auto" goes by the target's values.
        fold_by: The columns whose hash is a row's fold, as for `Target`. They are still features.
        history_by: Keys whose past gives features, such as lags, windows and counts. Each is a
            column, or a list of columns that identify one series. `[]` means that all rows are one.
            The fit needs `time`.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [0.5, 1.5, 4.0], "size": ["S", "L", "S"], "user_id": [7, 8, 9]})
    >>> ss.fit(data, ss.Auto()).params["step"].to_list()
    ['standard', 'one_hot', 'leave']
    """

    name = "auto"
    _series: tuple[history.Key, ...] = ()  # The keys whose past this use's column gives.

    def __init__(
        self,
        *columns: Columns,
        model: Model | None = None,
        target: str | None = None,
        target_type: TargetType = "auto",
        fold_by: GroupBy = None,
        history_by: str | Sequence[str | Sequence[str]] | None = None,
    ) -> None:
        super().__init__(*columns)
        self.history_by = None if history_by is None else history.checked_keys(history_by)
        if history_by is not None and model is None:
            raise UsageError("history_by goes with model='linear', 'tree' or 'embedding' (--for).")
        self.model = options.one_of("model", model, "linear", "tree", "embedding", None)
        self.target, self.target_type = target, target_type
        if target is not None or target_type != "auto":
            self.target, self.target_type = target_options(target, target_type)
            if model is None:
                raise UsageError(
                    "A target goes with model='linear', 'tree' or 'embedding' (--for). To just "
                    "leave a column alone, exclude it."
                )
        self.fold_by = options.group_keys(fold_by, "fold_by")
        if self.fold_by and (target is None or target in self.fold_by):
            raise UsageError("fold_by goes with a target, and names other columns than that.")

    @property
    def takes_remainder(self) -> bool:
        return self.model is not None

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.target is None else (self.target,)

    @property
    def predicted(self) -> str | None:
        return self.target

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        require(self.fold_by or (), data)
        return () if self.target is None else target_and_hashed(data, self.target, self.fold_by)

    @property
    def also_reads(self) -> tuple[str, ...]:
        if self.history_by is None:
            return ()
        if self.clock is None:
            raise no_time("history_by")
        return self.clock.name, *self.keys

    def informed(self, columns: Sequence[Column], data: pl.Schema, levels: Levels) -> Self:
        if self.history_by is None:
            return self
        keys = history.keys_in(data, self.history_by, self.also_reads)
        [x], used = columns, copy(self)
        # What a step made may be a feature of the past already, which has no past of its own.
        may_be_amount = x.name in data and (x.dtype.is_numeric() or is_text(x.dtype))
        is_key = any(x.name == column.name for key in keys for column in key)
        has_past = x.name in self.also_reads or (may_be_amount and not (x.codes or is_key))
        used._series = keys if has_past else ()
        return used

    def jointly(self, columns: Sequence[Column]) -> tuple[Step, tuple[Column, ...]] | None:
        if self.model != "linear" or self.target is None or self.history_by is not None:
            return None
        apart = {*self.must_go, *self.must_stay}
        if self.clock and not self.clock.operation.dates:  # Later rows would all be in one bin.
            apart.add(self.clock.name)
        taken = tuple(x for x in columns if x.name not in apart and may_be_crossed(x.dtype))
        step = Crossing(target=self.target, target_type=self.target_type).bare(self.context)
        return (step.timed(self.clock), taken[:MOST_COLUMNS]) if taken else None

    def accepts(self, dtype: pl.DataType) -> bool:
        return True

    def suits(self, dtype: pl.DataType) -> bool:
        return True

    def outputs(self, x: Column) -> Outputs:
        if x.name in self.only_read:
            return [x, Block(f"{x.name}_")]
        if self.model:  # It is declared a code, so that a later step takes it only by name.
            return [Column(x.name, role="code"), Block(f"{x.name}_")]
        if self._evident_reason(x):
            return [x]
        if is_text(x.dtype):
            return [x, Block(f"{x.name}_", pl.UInt8(), "indicator")]
        return [Column(x.name, with_elements(x.dtype, pl.Float64()))]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        """Return all that any of its choices will need, so that choosing costs no pass."""
        if self.model:
            return [*self._questions(x).values(), *map(self._rhythm, self._series)]
        if self._evident_reason(x):
            return []
        if is_text(x.dtype):
            return [TallyOf((x,)), VocabularyOf((x,), capacity=_TRACKED, glance=True)]
        return [stats.counts(x), stats.extrema(x), stats.moments(x), stats.digest(x)]

    def pick(self, x: Column, found: Found) -> tuple[Step, str] | Choice:
        if x.name in self.only_read:
            return self._with_history(x, found, None)
        if x.name in self.must_go:
            return Choice([self._disposal(x)], "it shares a source with the target", drops=True)
        if self.model:
            return self._with_history(x, found, self._for_model(self.model, x, found))
        if reason := self._evident_reason(x):
            return Leave(), reason
        tally, *others = found
        if not tally.count:
            return Leave(), "no values"
        if is_text(x.dtype):
            return _for_text(tally.count, *others)
        step, reason = _for_numbers(x, *others)
        is_pooled = is_sequence(x.dtype) and not isinstance(step, Leave)
        return (
            step,
            f"{reason}; all positions are pooled, as no axis is given" if is_pooled else reason,
        )

    def _evident_reason(self, x: Column) -> str | None:
        is_main = x.name in self.main_arrays and not is_text(element_type(x.dtype))
        return _evident_reason(x.name, element_type(x.dtype) if is_main else x.dtype)

    def _disposal(self, x: Column) -> Step:
        return Leave() if x.name in self.must_stay else Drop()

    def _questions(self, x: Column) -> dict[str, stats.Question]:
        if x.name not in self.only_read:
            return questions(x, self.context[:1])
        if x.name != self.target:
            return {}
        has_numbers = is_numeric_target(x.dtype, self.target_type)
        return {"outcomes": stats.moments(x) if has_numbers else classes_of(x)}

    def _facts(self, x: Column, found: Found) -> Facts:
        return Facts(**dict(zip(self._questions(x), found, strict=False)))

    def _rhythm(self, key: history.Key) -> RhythmOf:
        assert self.clock
        return RhythmOf((self.clock.ticks,), keys=key)

    def _span(self, x: Column, found: Found) -> float | None:
        """Return the seconds that the time covers, if the first pass tells."""
        assert self.clock
        if not self.clock.per_second:
            return None
        if self._series:
            return history.Pace(found[-1], self.clock).span / self.clock.per_second
        ends, scale = self._facts(x, found).extrema, self.clock.operation.scale
        return float(ends.max - ends.min) * scale / self.clock.per_second if ends else None

    def _with_history(self, x: Column, found: Found, own: Choice | None) -> Choice:
        """Return the steps for the column's past, and then its `own`, unless it is only read."""
        return history.choice(self._recalls(x, found), x, self._facts(x, found), own)

    def _recalls(self, x: Column, found: Found) -> list[history.Recall]:
        rhythms = found[len(self._questions(x)) :]
        return [
            history.Recall(self.model, key, history.Pace(rhythm, self.clock), self.in_use)
            for key, rhythm in zip(self._series, rhythms, strict=True)
            if self.model and self.clock
        ]

    def _for_model(self, model: Model, x: Column, found: Found) -> Choice:
        rules = Rules(
            model, x.name, self._facts(x, found), self.target, self.target_type, self.fold_by
        )
        if facts := self.text_facts:
            is_declared = x.is_raw and x.name in facts.declared
            rules = replace(rules, is_declared=is_declared, decimal_comma=facts.decimal_comma)
        if self.target and self.history_by is not None:
            is_key = x.name in self.history_by
            rules = replace(rules, is_key=is_key, has_history=is_key or x.name in self.also_reads)
        if self._series and x.name not in self.also_reads:
            rules = replace(rules, with_past=partial(history.choice, self._recalls(x, found)))
        if self.clock and x.name == self.clock.name:
            rules = replace(rules, span=self._span(x, found))
        if x.name not in self.must_stay:
            return rules.choice(x)
        choice = replace(rules, name=f"{x.name}_value").choice(x)
        steps = [Leave()] if choice.drops else [Duplicate(), *choice.steps]
        return replace(choice, steps=steps, reason=f"a partition key, so it stays; {choice.reason}")


def _evident_reason(column: str, dtype: pl.DataType) -> str | None:
    """Return why to leave a column alone, if that is clear without reading it."""
    if dtype.is_temporal():
        return "dates or times"
    if dtype == pl.Boolean:
        return "a flag"
    if dtype == pl.Null:
        return "no values"
    if is_sequence(dtype):
        return "lists; name the column in a step to scale its elements"
    if not (dtype.is_numeric() or is_text(dtype)):
        return "neither numbers nor text"
    if dtype.is_integer() and is_named_like_id(column):
        return "whole numbers named like an id"
    return None


def _for_text(count: int, vocabulary: Vocabulary) -> tuple[Step, str]:
    top, distinct = vocabulary.most_frequent(_MOST_CATEGORIES), len(vocabulary.counts)
    if len(top) and top["value"].str.contains(_DATE).sum() >= 0.9 * len(top):
        return Leave(), "text that looks like dates or times"
    if distinct > 20 and distinct > count / 2:
        return Leave(), "ids or free text: most values are distinct"
    coverage = float(top["count"].sum()) / count
    if coverage < 0.9:
        share = "under 90%" if vocabulary.error else f"{np.floor(coverage * 100):.0f}%"
        reason = f"too many values: the top {_MOST_CATEGORIES} cover {share} of rows; try Ordinal"
        return Leave(), reason
    return OneHot(max_categories=_MOST_CATEGORIES), "text with few values"


@np.errstate(all="ignore")
def _for_numbers(
    x: Column, extrema: Extrema, moments: Moments, digest: TDigest
) -> tuple[Step, str]:
    centroids, low, high = digest.centroids, extrema.min, extrema.max
    is_whole, levels = are_whole(digest), len(centroids.means)
    if is_whole and low >= 0 and high <= 1:
        return Leave(), "a flag: only 0 and 1"
    if is_whole and is_named_like_id(x.name):
        return Leave(), "whole numbers named like an id"
    if (
        is_whole
        and not is_sequence(x.dtype)
        and counts_rows(x.name, moments.count, extrema, digest)
    ):
        return Leave(), "whole numbers that count the rows"
    if low == high:
        return Standard(), "constant, so it becomes 0"

    may_be_codes = is_whole and not is_sequence(x.dtype) and levels <= _FEW_LEVELS
    hint = f"; only {levels} values, so use OneHot if they are codes" if may_be_codes else ""
    zeros = centroids.weights[centroids.means == 0].sum() / moments.count
    if zeros >= 0.5:
        reach = extrema.max_abs / digest.magnitudes().quantile(0.5)
        if reach > 10:
            reason = f"{zeros:.0%} zeros, with outliers {reach:,.0f} times the usual size{hint}"
            return Scale(scale="nonzero_median"), reason
        return MaxAbs(), f"{zeros:.0%} zeros, which stay zero{hint}"

    mean, deviation = moments.mean, moments.std()
    largest = max(high - mean, mean - low) / deviation
    iqr = np.ptp(digest.quantile([0.25, 0.75]))
    if iqr > 0 and (largest > 20 or (largest > 5 and deviation > 1.5 * iqr / NORMAL_IQR)):
        return Robust(), f"outliers, up to {largest:,.0f} deviations from the mean{hint}"
    if largest > 20:
        return Standard(), f"outliers, but no interquartile range to scale by{hint}"
    return Standard(), f"no strong outliers{hint}"
