"""The operation for a row-wise SQL expression, and its evaluation on columns.

The text is only ever parsed, and what runs is a closed table of functions. Polars' own SQL would
not do, since it can read files, and rounds a single row differently from a batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from streamscale.base.columns import is_plain
from streamscale.base.dates import ISO_DATE, TIME_OF_DAY
from streamscale.errors import DataError, UsageError, first_line
from streamscale.graph.dates import DateParts, kind_of
from streamscale.graph.expression.formula import Term
from streamscale.graph.expression.functions import (
    FIXED,
    FUNCTIONS,
    MisfitError,
    alike,
    plain,
    typed,
)
from streamscale.graph.expression.parsing import names_in, parse
from streamscale.graph.rules import BrokenRuleError, check

_CONSTANT_TYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String}


@dataclass(frozen=True)
class RowExpression:
    """A SQL expression. Its inputs are the columns that `text` names, of the `dtypes`.

    NaN counts as null, both in what it reads and in what it computes. Numbers come out as float64.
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
    def tree(self) -> Term:
        return parse(self.text)

    @property
    def names(self) -> list[str]:
        return names_in(self.tree)

    @cached_property
    def blanks(self) -> dict[str, pl.Series]:
        """The inputs with no rows, from which the type of any subexpression follows."""
        empty = (plain(pl.Series(dtype=_in_microseconds(dtype))) for dtype in self.dtypes)
        return dict(zip(self.names, empty, strict=True))

    @cached_property
    def result(self) -> pl.DataType:
        dtype = self.evaluate(list(self.blanks.values())).dtype
        return pl.Float64() if dtype.is_numeric() or dtype == pl.Null else dtype

    @cached_property
    def clocks(self) -> list[DateParts | None]:
        """A reader for each input that is a time, since it may later come in any form."""
        return list(map(_clock, self.dtypes))

    def evaluate(self, columns: Sequence[pl.Series]) -> pl.Series:
        try:
            return evaluate(self.tree, dict(zip(self.blanks, columns, strict=True)))
        except MisfitError as error:
            raise DataError(f"Derive cannot compute {self.text[:200]!r}: {error}.") from error


def evaluate(tree: Term, columns: Mapping[str, pl.Series]) -> pl.Series:
    """Return a parsed tree's value for each row of one or more columns.

    Each column has been through `plain`, and any time in it is in microseconds.
    """
    if tree.operator == "column":
        return columns[str(tree.value)]
    if tree.operator == "constant":
        rows, dtype = len(next(iter(columns.values()))), _CONSTANT_TYPES.get(type(tree.value))
        return pl.Series([tree.value], dtype=dtype).new_from_index(0, rows)
    if tree.operator == "case":
        return _case(tree, columns)
    fixed = FIXED.get(tree.operator, {})
    arguments = [
        _constant(tree, part, fixed[place]) if place in fixed else evaluate(part, columns)
        for place, part in enumerate(tree.arguments)
    ]
    with _blaming(tree):
        return FUNCTIONS[tree.operator](*arguments).alias("value")


def _constant(call: Term, part: Term, kind: type) -> object:
    if not (part.operator == "constant" and type(part.value) is kind):
        wanted = "a whole number" if kind is int else "text in single quotes"
        raise MisfitError(f"{call.text[:60]!r} needs {wanted} as an argument, written out")
    return part.value


def _case(call: Term, columns: Mapping[str, pl.Series]) -> pl.Series:
    """Evaluate a `CASE`. A branch sees null in other branches' rows, so it cannot fail on them."""

    def within(rows: pl.Series, tree: Term) -> pl.Series:
        is_leaf = tree.operator in ("column", "constant")
        return evaluate(
            tree, columns if is_leaf else {n: x.set(~rows, None) for n, x in columns.items()}
        )

    left, served, results = evaluate(Term("constant", value=True), columns), [], []
    for test, result in zip(call.arguments[:-1:2], call.arguments[1::2], strict=True):
        passed = within(left, test)
        with _blaming(call):
            served.append(rows := left & typed(pl.Boolean, passed).fill_null(value=False))
        results.append(within(rows, result))
        left = left & ~rows
    results.append(within(left, call.arguments[-1]))
    with _blaming(call):
        *results, chosen = alike(*results)
    for rows, values in zip(served, results, strict=True):
        chosen = values.zip_with(rows, chosen)
    return chosen.alias("value")


@contextmanager
def _blaming(call: Term) -> Iterator[None]:
    """Turn an error in a function into one that quotes the call."""
    try:
        yield
    except MisfitError as error:
        raise MisfitError(f"{call.text[:60]!r} {error}") from error
    except TypeError as error:
        raise MisfitError(f"{call.text[:60]!r} has too many arguments, or too few") from error
    except (pl.exceptions.PolarsError, ValueError, OverflowError) as error:
        reason = f"cannot take these arguments ({first_line(error)})"
        raise MisfitError(f"{call.text[:60]!r} {reason}") from error


def _in_microseconds(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", dtype.time_zone)
    return pl.Duration("us") if dtype == pl.Duration else dtype


def _clock(dtype: pl.DataType) -> DateParts | None:
    if (kind := kind_of(dtype)) is None:
        return None
    layout = TIME_OF_DAY if kind == "time" else ISO_DATE
    return DateParts(("epoch",), kind, layout, getattr(dtype, "time_zone", None))
