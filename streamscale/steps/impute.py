"""Steps for missing values: `Missing` turns stand-ins into null, and `Impute` fills nulls."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.columns import (
    are_comparable,
    element_type,
    holds_numbers,
    is_plain,
    is_sequence,
    is_text,
    key_type,
    with_elements,
)
from streamscale.base.keys import PerSlot, factorize
from streamscale.base.options import Axis, Columns, GroupBy
from streamscale.errors import DataError, UsageError, shown
from streamscale.graph import ByPosition, Column, Fill, Groups, Nullify
from streamscale.graph.nullify import is_stand_in
from streamscale.graph.signatures import group_keys
from streamscale.stats.statistic import bare
from streamscale.stats.vocabulary import Vocabulary
from streamscale.steps.axes import AlongAxes, Learnt, empty_positions
from streamscale.steps.protocol import (
    Cleaner,
    Found,
    Outcome,
    Outputs,
    holds_numeric_elements,
    no_values,
)

StandIn: TypeAlias = int | float | str | date
Constant: TypeAlias = bool | int | float | str

_FEW_CODES = 12  # So few numbers do no harm as categories.


class Missing(Cleaner):
    """Turn stand-ins such as -200 or `"?"` into null. A column ignores those it cannot hold.

    Args:
        columns: Names or selectors. The default is every column that could hold one of the values.
        values: A stand-in or a list of them: numbers, texts, dates or times.
        parse: Whether to read the remaining text as numbers. Otherwise a column keeps its type.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, -200]})
    >>> ss.fit(data, ss.Missing("x", values=-200)).transform_row({"x": -200})
    {'x': None}
    """

    name = "missing"
    wants = "values of a plain type"

    def __init__(
        self, *columns: Columns, values: StandIn | Iterable[StandIn], parse: bool = False
    ) -> None:
        super().__init__(*columns)
        is_single = isinstance(values, str | bytes) or not isinstance(values, Iterable)
        given: list[Any] = [values] if is_single else list(values)  # type: ignore[arg-type]
        plain = [value for value in map(_plain, given) if value is not None]
        if not plain:
            raise UsageError("values must list a stand-in, such as -200. Null and NaN are missing.")
        self.values = sorted(plain, key=repr) if isinstance(values, set) else plain
        self.parse = options.flag("parse", parse)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Take any numeric column too, since later data may be wider, or come as text."""
        if dtype.is_numeric() or dtype == pl.Null or (self.parse and is_text(dtype)):
            return True
        # Flags in a CSV file may have had text among them.
        kind = pl.String() if dtype == pl.Boolean else dtype
        return is_plain(dtype) and len(Nullify(tuple(self.values)).held_by(kind)) > 0

    def _operation(self, dtype: pl.DataType) -> Nullify:
        """Return the operation. Numbers with "?" among them may later come as text."""
        plain = Nullify(tuple(self.values))
        if (plain.texts and dtype.is_numeric()) or (self.parse and is_text(dtype)):
            return Nullify(plain.values, key_type(dtype) if dtype.is_integer() else pl.Float64())
        return plain

    def cleaned(self, x: Column) -> Column:
        return Column(x.name, self._operation(x.dtype).result_type(x.dtype), x.role)

    @property
    def texts(self) -> tuple[str, ...]:
        texts = (value.strip() for value in self.values if isinstance(value, str))
        return tuple(text for text in texts if not isinstance(meaning_of(text), int | float))

    def doubt_as_categories(self, column: str, values: Vocabulary) -> str | None:
        """Warn of numbers that are held as text, as pandas holds a column with one "?" in it."""
        numbers = values.counts["value"].cast(pl.String).str.strip_chars().cast(float, strict=False)
        if not values.missing or len(numbers) <= _FEW_CODES or numbers.has_nulls():
            return None
        return (
            f"Column {column!r} is text, but holds only numbers and gaps. To read it as numbers, "
            f"put {Missing(column, values=self.values, parse=True)!r} first. If they are codes, "
            "name it in an encoder."
        )

    def build(self, x: Column, found: Found) -> Outcome:
        operation = self._operation(x.dtype)
        doubts = [
            f"Missing has the text {text!r}, which matches no number. Add {number!r} to values."
            for text in (operation.texts if x.dtype.is_numeric() else ())
            if isinstance(number := meaning_of(text), int | float) and number not in self.values
        ]
        shown_values = (repr(v) if isinstance(v, str) else str(v) for v in self.values)
        return Outcome([operation], note=f"null for {', '.join(shown_values)}", warnings=doubts)


class Impute(AlongAxes):
    """Replace null and NaN with a learnt value or a constant.

    Args:
        columns: Names or selectors. The default is every column of numbers or text that suits the
            strategy.
        strategy: "mean", "median", "most_frequent" or "constant". The last two also take text.
        value: The constant. As in scikit-learn, the default is 0, or "missing_value" for text.
        indicator: Whether to add `<column>_missing`, which is 1 where a value was filled.
        axis: The axes of an array that keep their own parameters: a number, a dimension's name, or
            a tuple. The rows are axis 0, and -1 is the last. By default all values are pooled.
        by: Columns to group by. Each group gets its own parameters.
        min_group_size: A group with fewer values, or an unseen one, gets the overall parameters.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"x": [1, 2, 9, None]})
    >>> ss.fit(data, ss.Impute("x", indicator=True)).transform_row({"x": None})
    {'x': 2.0, 'x_missing': 1}
    """

    name = "impute"
    merges_values = True
    wants = (
        "numbers (or text, with strategy='most_frequent' or 'constant'; or arrays, with the rest)"
    )
    fills_gaps = leaves_unscaled = True

    def __init__(
        self,
        *columns: Columns,
        strategy: Literal["mean", "median", "most_frequent", "constant"] = "median",
        value: Constant | None = None,
        indicator: bool = False,
        axis: Axis = None,
        by: GroupBy = None,
        min_group_size: int = 2,
    ) -> None:
        super().__init__(columns, axis, by, min_group_size)
        self.strategy = options.one_of(
            "strategy", strategy, "mean", "median", "most_frequent", "constant"
        )
        self.value = value.item() if isinstance(value, np.generic) else value
        self.indicator = options.flag("indicator", indicator)
        if self.value is not None and strategy != "constant":
            raise UsageError(f"value={value!r} goes with strategy='constant', not {strategy!r}.")
        if not isinstance(self.value, str | bool | None):
            is_whole = isinstance(self.value, int) and abs(self.value) < 2**63
            self.value = self.value if is_whole else options.number("value", self.value)

    def accepts(self, dtype: pl.DataType) -> bool:
        if is_sequence(dtype):
            is_number = not isinstance(self.value, str | bool)
            return holds_numeric_elements(dtype) and is_number and self.strategy != "most_frequent"
        if self.value is not None:
            return are_comparable(dtype, pl.Series([self.value]).dtype)
        is_category = is_text(dtype) or dtype == pl.Boolean
        takes_categories = self.strategy in ("most_frequent", "constant")
        return holds_numbers(dtype) or (is_category and takes_categories)

    def suits(self, dtype: pl.DataType) -> bool:
        return (dtype.is_numeric() or is_text(dtype)) and self.accepts(dtype)

    def outputs(self, x: Column) -> Outputs:
        flag = Column(f"{x.name}_missing", with_elements(x.dtype, pl.UInt8()), "indicator")
        filled = Column(x.name, self._filled_type(x.dtype), x.role)
        return [filled, flag] if self.indicator else [filled]

    def _filled_type(self, dtype: pl.DataType) -> pl.DataType:
        if is_sequence(dtype):
            return with_elements(dtype, pl.Float64())
        if dtype == pl.Null:
            return pl.Float64() if self.value is None else pl.Series([self.value]).dtype
        if not dtype.is_numeric():
            return key_type(dtype)
        # Whole numbers stay whole for an encoder that may follow, since float64 merges long ids.
        has_fractions = self.strategy in ("mean", "median") or isinstance(self.value, float)
        return key_type(dtype) if dtype.is_integer() and not has_fractions else pl.Float64()

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        """Return the overall statistics and then, if there are groups, two by group."""
        if self.strategy == "constant":
            return []
        if is_sequence(x.dtype):
            return [q for s in self.scopes(x) for q in (stats.counts(x, **s), self._middle(x, **s))]
        if self.strategy == "most_frequent":
            counted = stats.vocabulary(x)
            refusal = f"{counted.refusal} Use another strategy than 'most_frequent'."
            overall: list[stats.Question] = [replace(counted, refusal=refusal)]
        else:
            overall = [stats.counts(x), self._middle(x)]
        if not self._is_grouped(x):
            return overall
        pairs = stats.counts(x, by=[*self.keys, x])
        own = pairs if self.strategy == "most_frequent" else self._middle(x, by=self.keys)
        return [*overall, stats.counts(x, by=self.keys), own]

    def _middle(self, x: Column, **scope: Any) -> stats.Question:
        is_mean = self.strategy == "mean"
        return stats.moments(x, **scope) if is_mean else stats.quantiles(x, [0.5], **scope)

    def _is_grouped(self, x: Column) -> bool:
        """Return whether to fill by group. A key's own gaps are a group with no values."""
        return bool(self.by) and x.name not in self.keys

    def build(self, x: Column, found: Found) -> Outcome:
        flag = f"{x.name}_missing" if self.indicator else None
        if self.axes and self.strategy != "constant":
            return self._along_axes(x, found, flag)
        dtype = element_type(self._filled_type(x.dtype))
        learned = None if self.strategy == "constant" else self._learn(x, found)
        default = self.value
        if default is None:
            default = "missing_value" if dtype == pl.String else 0
        value = pl.Series([default if learned is None else learned]).cast(dtype, strict=False)
        if value.has_nulls():
            raise DataError(f"Column {x.name!r} holds {x.dtype}, which cannot hold {default!r}.")
        is_empty = learned is None and self.strategy != "constant"
        groups, rank_error = None, found[1].rank_error if self.strategy == "median" else None
        if learned is not None and self._is_grouped(x):
            (keys, tally), answer = found[-2], found[-1]
            is_small = tally.count < self.min_group_size
            own = self._learn_by_group(x, answer, is_small).cast(dtype)
            groups = Groups.of(keys, is_small, own.to_frame("fill"), value.to_frame("fill"))
            if rank_error is not None:
                rank_error = np.where(is_small, rank_error, answer.value.rank_error)
        fill = Fill(value, flag, groups)
        table = np.array([fill.fills()]) if is_sequence(x.dtype) else None
        return Outcome(
            [fill if table is None else ByPosition("fill", table, (), group_keys(fill), flag)],
            rank_error,
            f"{self.strategy}: {value.item()!r}",
            [no_values(x.name, f"it is filled with {default!r}")] if is_empty else [],
        )

    def _along_axes(self, x: Column, found: Found, flag: str | None) -> Outcome:
        learnt = []
        for tallies, (_, middle) in zip(found[::2], found[1::2], strict=True):
            fills = self._finite(x, middle, is_used=bare(tallies).count > 0)
            learnt.append(Learnt(tallies, [fills], getattr(middle, "rank_error", None)))
        table, rank_error = self.by_position(x, "fill", learnt, [0.0], flag)
        return Outcome([table], rank_error, warnings=empty_positions(x, found[0], "it gets 0"))

    def _learn(self, x: Column, found: Found) -> object:
        """Return the overall value to fill with, or None if the column is empty."""
        if self.strategy == "most_frequent":
            return next(iter(found[0].most_frequent(1)["value"]), None)
        return float(self._finite(x, found[1], is_used=True)) if found[0].count else None

    def _learn_by_group(self, x: Column, answer: stats.ByKey, is_small: Array) -> pl.Series:
        if self.strategy != "most_frequent":
            return pl.Series(self._finite(x, answer.value, is_used=~is_small))
        # The pairs of group and value are sorted, so among equals the smallest value comes first.
        pairs, tally = answer.keys, bare(answer)
        _, slots = factorize(pairs[:, :-1])
        order = np.lexsort((-(tally.count + tally.infinite), slots.index))
        return pairs.to_series(-1).gather(order[slots.index.searchsorted(np.arange(slots.size))])

    def _finite(self, x: Column, middle: Any, *, is_used: PerSlot) -> PerSlot:
        values = middle.mean if self.strategy == "mean" else middle.values[..., 0]
        if not np.all(np.isfinite(values), where=is_used):
            raise DataError(f"The {self.strategy} of {x.name!r} is not finite in float64.")
        return values


def meaning_of(text: str) -> StandIn | None:
    """Return the number or the time that a text spells, if any."""
    for read in (int, float, datetime.fromisoformat):
        with suppress(ValueError):
            if is_stand_in(value := read(text)) and "_" not in text:
                return value
    return None


def _plain(value: Any) -> StandIn | None:
    """Return a stand-in as a plain Python value, or None if it is missing already."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, Decimal):
        value = meaning_of(format(value, "f"))
    elif isinstance(value, str):
        value = str(value)
    elif isinstance(value, datetime):
        value = datetime.combine(value.date(), value.timetz())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not is_stand_in(value):
        raise UsageError(
            f"values takes numbers, texts, dates and times with no zone, not {shown(value)}."
        )
    stand_in: StandIn = value
    return stand_in
