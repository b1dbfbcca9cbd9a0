"""An expression's value for each row of some columns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import polars as pl

from streamscale.core.errors import first_line
from streamscale.core.expressions.functions import FIXED, FUNCTIONS
from streamscale.core.expressions.tree import Constant, Invocation, Name, Tree
from streamscale.core.expressions.types import MisfitError, alike, typed

_CONSTANT_TYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String}


def evaluate(tree: Tree, columns: Mapping[str, pl.Series]) -> pl.Series:
    """There is at least one column. Each is `plain`, with any time in microseconds."""
    match tree:
        case Name(text):
            return columns[text]
        case Constant(value):
            rows, dtype = len(next(iter(columns.values()))), _CONSTANT_TYPES.get(type(value))
            return pl.Series([value], dtype=dtype).new_from_index(0, rows)
    if tree.function == "case":
        return _case(tree, columns)
    fixed = FIXED.get(tree.function, {})
    arguments = [
        _constant(tree, part, fixed[place]) if place in fixed else evaluate(part, columns)
        for place, part in enumerate(tree.arguments)
    ]
    with _blaming(tree):
        return FUNCTIONS[tree.function](*arguments).alias("value")


def _constant(call: Invocation, part: Tree, kind: type) -> object:
    if not (isinstance(part, Constant) and type(part.value) is kind):
        wanted = "a whole number" if kind is int else "text in single quotes"
        raise MisfitError(f"{call.sql[:60]!r} needs {wanted} as an argument, written out")
    return part.value


def _case(call: Invocation, columns: Mapping[str, pl.Series]) -> pl.Series:
    """A branch sees nulls in the rows that it does not serve, so it cannot fail on those."""

    def within(rows: pl.Series, tree: Tree) -> pl.Series:
        is_leaf = not isinstance(tree, Invocation)
        return evaluate(
            tree, columns if is_leaf else {n: x.set(~rows, None) for n, x in columns.items()}
        )

    left, served, results = evaluate(Constant(value=True), columns), [], []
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
def _blaming(call: Invocation) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise MisfitError(f"{call.sql[:60]!r} {error}") from error
    except TypeError as error:
        raise MisfitError(f"{call.sql[:60]!r} has too many arguments, or too few") from error
    except (pl.exceptions.PolarsError, ValueError, OverflowError) as error:
        reason = f"cannot take these arguments ({first_line(error)})"
        raise MisfitError(f"{call.sql[:60]!r} {reason}") from error
