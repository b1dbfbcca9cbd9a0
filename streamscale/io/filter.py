"""The row filter, which is a Polars expression or a condition in Polars' SQL.

Ledgers and written files store a filter's identity, so the same text must always keep the same
rows. That is why it is not read as `Derive` reads SQL: see docs/derived-columns.md.
"""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from typing import Self, TypeAlias
from uuid import uuid4

import polars as pl
import polars.selectors as cs

from streamscale.base.arrow import as_stored
from streamscale.base.columns import frame_of, require, unnamed
from streamscale.base.fields import Fields, nested_again
from streamscale.errors import DataError, SourceError, UsageError, first_line, shown, suggest

_READING = re.compile(
    r"""(?isx)
    '[^']*' | "[^"]*" | `[^`]*` | --[^\n]* | /\*.*?\*/  # These are matched only to be skipped.
    | (?<![\w.]) (?P<clock>
        now \s*\(\s*\)
        | (current_(date|timestamp|time) | local(timestamp|time)) \b (\s*\(\s*\))?
    )"""
)
_KEYWORDS: dict[type, str] = {pl.Date: "DATE", pl.Time: "TIME", pl.Datetime: "TIMESTAMP"}
# This says that all of a partition's rows pass or that none do, or names the test that decides.
Remainder: TypeAlias = bool | str
# These are how a serialised expression names plugins, callbacks and random draws.
_OPAQUE = re.compile(r'"(AnonymousFunction|FfiPlugin|callback|Random|Sample)":|"method":"Random"')
_RANDOM_SQL = re.compile(r"(?i)\brandom\s*\(")
_RETRIED_ROWS = 1024
_SAMPLING = "To take a sample, filter on a hash of an id, as in pl.col('id').hash() % 10 == 0."


@dataclass(frozen=True, eq=False)
class Where:
    """A row filter.

    `pinned` is a SQL condition with the time at which the job began, so that all its tasks see one
    moment. `repeated_by` names what needs the filter to keep the same rows each time, if anything
    does.
    """

    condition: pl.Expr | str
    pinned: str | None = None
    repeated_by: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.condition, pl.Expr | str):
            raise UsageError(
                f"where takes a Polars expression or a SQL condition, not {shown(self.condition)}."
            )
        if isinstance(self.condition, str) and self.pinned is None:
            vars(self)["pinned"] = pinned(self.condition)
        self.expression()

    @cached_property
    def identity(self) -> str:
        """A hash of the filter as written. One that cannot be pickled equals no other."""
        try:
            return sha256(self.serialized()).hexdigest()[:32]
        except UsageError:
            return uuid4().hex

    @cached_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(self.expression().meta.root_names()))

    def serialized(self) -> bytes:
        """Return the filter as bytes. `str()` would cut long lists short."""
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
        names = _stored_names(expression.meta.root_names(), schema)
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
            if _RANDOM_SQL.search(self.pinned or ""):
                raise UsageError(
                    f"The filter {self.condition} is random, so it would keep other rows each time "
                    f"that they are read. {_SAMPLING}"
                )
            raise UsageError(
                f"The filter {self.condition} looks at more than one row at a time, so its result "
                "would depend on the batch. Compute the statistic first, and compare with it."
            )
        return empty.columns

    def repeated(self, by: str) -> Self:
        """Return the same filter, which raises if it is seen to keep other rows on a retry."""
        return replace(self, repeated_by=by) if self.is_opaque else self

    def mask(self, frame: pl.DataFrame) -> pl.Series:
        mask = self._mask(frame)
        if self.repeated_by and not mask[:_RETRIED_ROWS].equals(self._mask(frame[:_RETRIED_ROWS])):
            raise SourceError(
                f"The filter {self.condition} does not keep the same rows each time, which "
                f"{self.repeated_by} needs. {_SAMPLING}"
            )
        return mask

    def _mask(self, frame: pl.DataFrame) -> pl.Series:
        if any(isinstance(dtype, pl.BaseExtension) for dtype in frame.dtypes):
            frame = frame_of(frame.columns, map(as_stored, frame))
        if absent := [name for name in self._names if name not in frame.columns]:
            flat = Fields(absent).unnested(frame)
            fields = [flat[name] for name in absent if name in flat.columns]
            structs = {x for x in absent for y in frame.columns if y.startswith(f"{x}.")}
            frame = frame.with_columns(*fields, *(nested_again(x, frame.columns) for x in structs))
        try:
            if isinstance(self.condition, str):  # Only a query knows the types, to read dates.
                query = f"SELECT (\n{self.pinned}\n) AS kept FROM data"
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
        """Return False for each row of partition keys with which no row can pass."""
        return pl.Series([left is not False for left in self.remainders(keys)], dtype=pl.Boolean)

    def remainders(self, keys: pl.DataFrame) -> list[Remainder]:
        """Return what is left of the filter once each row of partition keys is put in."""
        expression = self.expression()
        if _reads_only(expression, keys) and _is_row_wise(expression, keys):
            with suppress(UsageError):  # Reported once the whole schema is known.
                return list(self.mask(keys))
        return _remainders(expression, keys)

    @property
    def reads_clock(self) -> bool:
        return isinstance(self.condition, str) and self.pinned != self.condition

    @cached_property
    def is_opaque(self) -> bool:
        """Whether it calls Python or a plugin, or draws at random, which its text cannot show."""
        if isinstance(self.condition, str):
            return False
        with suppress(pl.exceptions.PolarsError):  # Only a Python function can fail to serialise.
            return ".python_udf(" in str(self.condition) or bool(
                _OPAQUE.search(self.condition.meta.serialize(format="json"))
            )
        return True

    @property
    def is_steady(self) -> bool:
        """Whether a filter of the same `identity` is sure to keep the same rows in another job."""
        return not (self.reads_clock or self.is_opaque)

    def expression(self) -> pl.Expr:
        if not isinstance(self.condition, str):
            return self.condition
        try:
            return pl.sql_expr(self.pinned or "")
        except pl.exceptions.PolarsError as error:
            raise UsageError(
                f"The filter {self.condition!r} is not a SQL condition: {first_line(error)}."
            ) from error


def pinned(condition: str) -> str:
    """Return the condition with a literal in place of each reading of the clock.

    Polars reads the clock whenever it parses the text, which happens for every batch.
    """

    @cache
    def literal(reading: str) -> str:
        value = pl.select(pl.sql_expr(reading)).to_series()
        return f"{_KEYWORDS[type(value.dtype)]} '{value.item()}'"

    return _READING.sub(lambda x: literal(x[0].lower()) if x["clock"] else x[0], condition)


def _stored_names(names: list[str], schema: pl.Schema) -> list[str]:
    """Return the columns that hold these. A struct may be unnested, or a name may be a field's."""
    leaves, stored = Fields(names).leaves(schema) or {}, []
    for name in names:
        if name in schema or name in leaves:
            stored.append(name if name in schema else leaves[name].path[0])
        else:
            stored += [x for x in schema if x.startswith(f"{name}.")] or [name]
    return stored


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
    """Return whether each row's result depends on that row alone.

    Outside a query, SQL's dates are still text, so the check is tried with dates as text too.
    """
    as_text = frame.clear().cast({cs.date() | cs.datetime() | cs.time(): pl.String})
    for schema in (frame.schema, as_text.schema, None):
        with suppress(pl.exceptions.PolarsError):
            if expression.meta.is_row_separable(schema=schema):
                return True
    return False


def _has_selector(expression: pl.Expr) -> bool:
    return expression.meta.has_multiple_outputs()
