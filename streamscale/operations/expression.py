"""A row-wise SQL expression that is more than plain arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from streamscale.core.columns import is_plain
from streamscale.core.dates import ISO_DATE, TIME_OF_DAY
from streamscale.core.errors import DataError, UsageError
from streamscale.core.expressions.evaluation import evaluate
from streamscale.core.expressions.tree import Tree, names_in, parse
from streamscale.core.expressions.types import MisfitError, plain
from streamscale.operations.dates import DateParts, kind_of
from streamscale.operations.rules import BrokenRuleError, check


@dataclass(frozen=True)
class RowExpression:
    """Its inputs are the columns that `text` names, in that order, which had the `dtypes`.

    NaN counts as null, in what it reads and what it computes. Numbers come out as float64.
    """

    text: str
    dtypes: tuple[pl.DataType, ...]

    def __post_init__(self) -> None:
        try:
            check(len(self.names) == len(self.dtypes) > 0, "a type for each column")
        except UsageError as error:
            raise BrokenRuleError(f"an operation needs a valid expression, but {error}") from error
        check(all(map(is_plain, self.dtypes)), "columns of plain types")

    @property
    def tree(self) -> Tree:
        return parse(self.text)

    @property
    def names(self) -> list[str]:
        return names_in(self.tree)

    @cached_property
    def blanks(self) -> dict[str, pl.Series]:
        """Inputs with no rows, from which the type of any part follows."""
        empty = (plain(pl.Series(dtype=_in_microseconds(dtype))) for dtype in self.dtypes)
        return dict(zip(self.names, empty, strict=True))

    @cached_property
    def result(self) -> pl.DataType:
        dtype = self.evaluate(list(self.blanks.values())).dtype
        return pl.Float64() if dtype.is_numeric() or dtype == pl.Null else dtype

    @cached_property
    def clocks(self) -> list[DateParts | None]:
        """For each input that is a time, what reads it in whatever form it now comes."""
        return list(map(_clock, self.dtypes))

    def evaluate(self, columns: Sequence[pl.Series]) -> pl.Series:
        try:
            return evaluate(self.tree, dict(zip(self.blanks, columns, strict=True)))
        except MisfitError as error:
            raise DataError(f"Derive cannot compute {self.text[:200]!r}: {error}.") from error


def _in_microseconds(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", dtype.time_zone)
    return pl.Duration("us") if dtype == pl.Duration else dtype


def _clock(dtype: pl.DataType) -> DateParts | None:
    if (kind := kind_of(dtype)) is None:
        return None
    layout = TIME_OF_DAY if kind == "time" else ISO_DATE
    return DateParts(("epoch",), kind, layout, getattr(dtype, "time_zone", None))
