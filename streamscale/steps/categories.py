"""Steps on categories that give no code to each: `Frequency`, `Hash` and `Cross`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import is_sequence, with_elements, words_in_name
from streamscale.base.options import Columns
from streamscale.errors import UsageError, counted, listing
from streamscale.graph import Column, HashCode, Join, Map, Node, PastMap, Summarize
from streamscale.stats.moments import TallyOf
from streamscale.stats.periods import PeriodsOf
from streamscale.steps.protocol import (
    AllColumns,
    EachColumn,
    Found,
    OnCategories,
    OnElements,
    Outcome,
    Outputs,
    no_values,
)
from streamscale.steps.timeline import Timeline, served_by

_ID_WORDS = {"id", "ids", "key", "code", "zip", "zipcode", "postcode", "uuid", "guid", "uid"}
_COUNTING_WORDS = {
    *("of", "per", "n", "nb", "num", "number", "count", "cnt", "total", "sum", "mean", "avg"),
    *("length", "len", "size", "lines", "population", "distinct"),
}
_BEFORE_NUMBER = [[word] for word in _ID_WORDS]
_MEASURE_WORDS = {
    *("year", "yr", "quarter", "month", "week", "day", "hour", "minute", "second", "time"),
    *("period", "season", "age", "rank", "level", "depth", "size", "length", "count", "total"),
}
# Run-together names such as `userid` and `orderkey`, but not `paid`, `humid` or `turkey`.
_ID_SUFFIX = re.compile(
    r"(?<!mon)(?<!tur)(?<!hoc)(?<!whis)(?<!don)(?<!joc)key$|code$"
    r"|(user|item|movie|product|order|customer|session|row|store|account|client|device|location|vendor)id$"
)
_SHARES = Summarize("mean")


class Frequency(OnElements, EachColumn):
    """Replace each category by its share of the training rows, or by 0 if they lacked it.

    Missing is a category of its own. If the fit has a `time`, a row's share is of earlier rows.
    A list gives `<column>_mean`, `_min` and `_max`, of its elements' shares of all elements.

    Args:
        columns: Names or selectors. The default is every column of text.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"city": ["Oslo", "Oslo", "Oslo", "Rome"]})
    >>> ss.fit(data, ss.Frequency("city")).transform_row({"city": "Oslo"})
    {'city': 0.75}
    """

    name = "frequency"

    def outputs(self, x: Column) -> Outputs:
        return _SHARES.names(x.name) if is_sequence(x.dtype) else [x.name]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        asked: list[stats.Question] = [TallyOf((x,)), stats.vocabulary(x)]
        if (clock := self.clock) is None:
            return asked
        rows = TallyOf((clock.ticks if is_sequence(x.dtype) else x,), (x,))
        return [*asked, PeriodsOf.around(rows, clock.ticks, clock.per_second)]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, vocabulary = found[0], found[1].unrounded()
        values, counts = vocabulary.counts
        note = f"{len(values):,} categor{'y' if len(values) == 1 else 'ies'}"
        if vocabulary.error:
            note += f"; shares are low by at most {vocabulary.error / tally.total:.2g}"
        shares = np.append(counts, vocabulary.missing) / (tally.total or 1)
        table = Map(values.extend_constant(None, 1).to_frame(), shares, default=0)
        warnings = () if tally.count else (no_values(x.name, "every category has a share of 0"),)
        rest = [Node(_SHARES, x, _SHARES.names(x.name))] if is_sequence(x.dtype) else []
        if self.clock is None:
            return Outcome([Node(table, x, x), *rest], note=note, warnings=warnings)
        past = self._past(Timeline.of(found[2], self.clock.name))
        note += f", in the rows before {self.clock.name!r}"
        return Outcome(
            [Node(served_by(past), x, x), *rest],
            note=note,
            warnings=warnings,
            in_time=[past],
            when=self.clock.node,
        )

    def _past(self, timeline: Timeline) -> PastMap:
        return timeline.ratios(*timeline.counts())


class Hash(OnElements, EachColumn):
    """Replace each value by an `Int32` bucket, as scikit-learn's `FeatureHasher` does its text.

    Missing stays missing, and 1 and 1.0 share a bucket. A list gives a list of buckets.

    Args:
        columns: Names or selectors. The default is every column of text.
        n_buckets: The number of buckets.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"city": ["Oslo"]})
    >>> ss.fit(data, ss.Hash("city", n_buckets=100)).transform_row({"city": "Rome"})
    {'city': 90}
    """

    name = "hash"
    merges_values = True

    def __init__(self, *columns: Columns, n_buckets: int) -> None:
        super().__init__(*columns)
        self.n_buckets = options.whole("n_buckets", n_buckets, 1, 2**31 - 1)

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, with_elements(x.dtype, pl.Int32()), "code", codes=self.n_buckets)]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([HashCode(self.n_buckets)], note=counted(self.n_buckets, "bucket"))


class Cross(OnCategories, AllColumns):
    """Add a text column with a value for each combination of the columns, which stay.

    Args:
        columns: Two or more names, or selectors. The default is every column of text.
        name: The name by which a later encoder takes the new column. The default is `<a>_x_<b>`.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"a": ["red"], "b": ["S"]})
    >>> ss.fit(data, ss.Cross("a", "b")).transform_row({"a": "red", "b": "L"})
    {'a': 'red', 'b': 'L', 'a_x_b': 'red|L'}
    """

    name = "cross"
    leaves_unscaled = keeps_inputs = True

    def __init__(self, *columns: Columns, name: str | None = None) -> None:
        super().__init__(*columns)
        if not (name is None or (isinstance(name, str) and name)):
            raise UsageError(f"name must be the name of the new column, not {name!r}.")
        self.output = name

    @property
    def options(self) -> dict[str, str | None]:
        """The option `name` is held in `output`, since the attribute `name` is the step's."""
        return {"name": self.output}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("name", None)

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        names = [column.name for column in columns]
        if len(names) < 2:
            raise UsageError(
                f"Cross needs two columns or more, but has {listing(names) or 'none'}."
            )
        if self.output in names:
            raise UsageError(f"Cross keeps {self.output!r}, so give the new column another name.")
        return [tuple(columns)]

    def _name_for(self, xs: tuple[Column, ...]) -> str:
        return self.output or "_x_".join(x.name for x in xs)

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        return [*xs, Column(self._name_for(xs), pl.String())]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        name = self._name_for(xs)
        return Outcome([Node(Join(), xs, name)], note=f"part of {name}")


def is_named_like_id(column: str) -> bool:
    """Return whether a column's name suggests an id or a code, and no quantity."""
    words = words_in_name(column)
    if words[-1:] == ["id"] or (
        len(words) == 2
        and words[0] in _MEASURE_WORDS - {"count", "total"}
        and words[1] in _ID_WORDS
    ):
        return True
    if _COUNTING_WORDS.intersection(words):
        # "Number" also labels, as in `id_number`, and "of" also names, as in `code_of_country`.
        is_headed = words[0] in _ID_WORDS and words[1:2] in (["of"], ["num"], ["number"])
        return is_headed or (words[-1] in ("num", "number") and words[-2:-1] in _BEFORE_NUMBER)
    if len(words) > 1 and words[0] in ("code", "key") and re.search("[^su]s$", words[-1]):
        return False  # As in `key_presses`.
    return bool(_ID_WORDS.intersection(words) or (words and _ID_SUFFIX.search(words[-1])))


def is_named_like_quantity(column: str) -> bool:
    """Return whether a column's name suggests a measure, such as a year, an age or a count."""
    words = {word.removesuffix("s") for word in words_in_name(column)}
    return bool(words & _MEASURE_WORDS) and not is_named_like_id(column)
