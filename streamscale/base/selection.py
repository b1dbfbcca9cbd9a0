"""The ways of saying which columns are meant: names, patterns and Polars selectors."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, cast

import polars as pl
import polars.selectors as cs

from streamscale.base.columns import require
from streamscale.errors import UsageError, first_line, shown


class Pattern(str):
    """Text from the command line or a recipe: a column's name or, failing that, a wildcard."""

    __slots__ = ()


Selection: TypeAlias = str | pl.Expr
Columns: TypeAlias = Selection | Iterable[Selection]


def flatten(items: Iterable[Columns]) -> Iterator[Selection]:
    for item in items:
        is_single = isinstance(item, str | pl.Expr) or not isinstance(item, Iterable)
        for one in cast(Iterable[Any], [item] if is_single else item):
            if isinstance(item, tuple) and isinstance(one, Iterable):  # A step's own `*columns`.
                yield from flatten([one])
            elif isinstance(one, str) or (
                isinstance(one, pl.Expr) and one.meta.is_column_selection()
            ):
                yield one
            else:
                raise UsageError(
                    f"Columns are given as names or Polars selectors, not as {shown(one)}."
                )


def is_name(item: Selection, schema: pl.Schema) -> bool:
    if isinstance(item, Pattern):
        return item in schema or not any(wildcard in item for wildcard in "*?[")
    return isinstance(item, str)


def expand(item: Selection, schema: pl.Schema) -> list[str]:
    """The columns meant. A name must exist; a pattern or a selector may match nothing."""
    if isinstance(item, str):
        if not is_name(item, schema):
            return [name for name in schema if fnmatchcase(name, item)]
        require([str(item)], schema)
        return [str(item)]
    try:
        return list(cs.expand_selector(schema, item, strict=False))
    except pl.exceptions.ColumnNotFoundError as error:
        require(re.findall(r'"(.*?)"', first_line(error))[:1], schema)  # Polars quotes the name.
        raise UsageError(f"The selector {item} names a column that the data lacks.") from error
