"""The row filter: a Polars expression or a SQL condition."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import TypeAlias
from uuid import uuid4

import polars as pl
import polars.selectors as cs

from streamscale.core.columns import frame_of, require, unnamed
from streamscale.core.errors import DataError, UsageError, first_line, shown, suggest
from streamscale.core.extensions import as_stored

Remainder: TypeAlias = bool | str  # Whether all rows pass or none, or a name for what decides.


@dataclass(frozen=True, eq=False)
class Where:
    condition: pl.Expr | str

    def __post_init__(self) -> None:
        if not isinstance(self.condition, pl.Expr | str):
            raise UsageError(
                f"where takes a Polars expression or a SQL condition, not {shown(self.condition)}."
            )
        self.expression()

    @cached_property
    def identity(self) -> str:
        """Equal for equal filters. One that cannot be pickled equals no other."""
        try:
            return sha256(self.serialized()).hexdigest()[:32]
        except UsageError:
            return uuid4().hex

    def serialized(self) -> bytes:
        """`str()` would not do: it cuts long lists short."""
        if isinstance(self.condition, str):
            return self.condition.strip().encode()
        try:
            return self.condition.meta.serialize()
        except pl.exceptions.PolarsError as error:
            raise UsageError(
                f"The filter {self.condition} cannot be pickled, so workers cannot be given it: "
                f"{first_line(error)}. Write it with Polars' own expressions, or run without a "
                "scheduler."
            ) from error

    def columns(self, schema: pl.Schema) -> list[str]:
        """Check the filter against the data, and list the columns that it reads."""
        expression = self.expression()
        names = expression.meta.root_names()
        for name in names:
            if (
                name not in schema
                and isinstance(self.condition, str)
                and f'"{name}"' in self.condition
            ):
                raise DataError(
                    f"There is no column {name!r} in the data. In SQL, double quotes name a "
                    f"column; text takes single ones. {suggest(name, schema)}"
                )
        require(names, schema)
        if _has_selector(expression):
            names = schema.names()
        empty = pl.DataFrame(schema={name: schema[name] for name in names or schema.names()[:1]})
        self.mask(empty)
        if not _is_row_wise(expression, empty):
            raise UsageError(
                f"The filter {self.condition} looks at more than one row at a time, so its result "
                "would depend on the batch. Compute the statistic first, and compare with it."
            )
        return empty.columns

    def mask(self, frame: pl.DataFrame) -> pl.Series:
        if any(isinstance(dtype, pl.BaseExtension) for dtype in frame.dtypes):
            frame = frame_of(frame.columns, map(as_stored, frame))
        try:
            if isinstance(self.condition, str):  # Only a query knows the types, to read dates.
                query = f"SELECT (\n{self.condition}\n) AS kept FROM data"
                result = pl.SQLContext(data=frame).execute(query, eager=True)
            else:
                result = frame.select(self.condition)
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"The filter {self.condition} failed: {first_line(error)}.") from error
        if result.dtypes != [pl.Boolean]:
            raise UsageError(f"The filter {self.condition} must give true or false for each row.")
        mask = unnamed(result.to_series()).fill_null(False)
        return mask.new_from_index(0, len(frame)) if len(mask) == 1 else mask

    def may_match(self, keys: pl.DataFrame) -> pl.Series:
        """For each row of partition keys, false if no row with those keys can pass."""
        return pl.Series([left is not False for left in self.remainders(keys)], dtype=pl.Boolean)

    def remainders(self, keys: pl.DataFrame) -> list[Remainder]:
        """For each row of partition keys, what is left of the filter once they are put in."""
        expression = self.expression()
        if _reads_only(expression, keys) and _is_row_wise(expression, keys):
            with suppress(UsageError):  # Reported once the whole schema is known.
                return list(self.mask(keys))
        return _remainders(expression, keys)

    @property
    def calls_python(self) -> bool:
        """What such a filter keeps may change though its text does not."""
        return ".python_udf(" in str(self.expression())

    def expression(self) -> pl.Expr:
        if not isinstance(self.condition, str):
            return self.condition
        try:
            return pl.sql_expr(self.condition)
        except pl.exceptions.PolarsError as error:
            raise UsageError(
                f"The filter {self.condition!r} is not a SQL condition: {first_line(error)}."
            ) from error


def _remainders(expression: pl.Expr, keys: pl.DataFrame) -> list[Remainder]:
    if _reads_only(expression, keys) and _is_row_wise(expression, keys):
        # SQL writes dates as text, which compares as dates do. Times have too many spellings.
        for frame in (keys, keys.cast({cs.date(): pl.String})):
            with suppress(UsageError):
                return list(Where(expression).mask(frame))
    inputs = expression.meta.pop()
    for join in (operator.and_, operator.or_):
        if len(inputs) == 2 and expression.meta.eq(join(inputs[1], inputs[0])):
            sides = zip(*(_remainders(side, keys) for side in inputs), strict=True)
            return [_joined(join, *pair) for pair in sides]
    return [Where(expression).identity] * len(keys)


def _joined(join: Callable[..., object], one: Remainder, other: Remainder) -> Remainder:
    decisive = join is operator.or_
    if decisive in (one, other):
        return decisive
    if isinstance(one, bool) or isinstance(other, bool):
        return other if isinstance(one, bool) else one
    return f"{join.__name__}({', '.join(sorted((one, other)))})"


def _reads_only(expression: pl.Expr, frame: pl.DataFrame) -> bool:
    names = set(expression.meta.root_names())
    return bool(names) and names <= set(frame.columns) and not _has_selector(expression)


def _is_row_wise(expression: pl.Expr, frame: pl.DataFrame) -> bool:
    """Outside a query, SQL's dates are still text, and will compare only with text."""
    as_text = frame.clear().cast({cs.date() | cs.datetime() | cs.time(): pl.String})
    for schema in (frame.schema, as_text.schema, None):
        with suppress(pl.exceptions.PolarsError):
            if expression.meta.is_row_separable(schema=schema):
                return True
    return False


def _has_selector(expression: pl.Expr) -> bool:
    return expression.meta.has_multiple_outputs()
