"""The rules that turn the features of a row's past into window functions."""

from collections.abc import Sequence

import polars as pl
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import refusal
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import Sql, call, cases, double, is_finite, literal
from streamscale.base.dates import SECOND

_DIALECTS = ("duckdb", "postgres")


def check_windows(nodes: Sequence[op.Node], clock: op.Node, dialect: str) -> None:
    """Refuse in the name of the first of `nodes`, if the ticks of `clock` cannot be exported."""
    if dialect not in _DIALECTS:
        reason = f"it is written only for {' and '.join(_DIALECTS)}, not for {dialect}"
        raise refusal(nodes[0], "SQL", reason)
    if (time := clock.inputs[0]).dtype == pl.String:
        raise refusal(nodes[0], "SQL", f"{time.name!r} is text. Cast it to dates before the fit")


def ticks(query: Query, node: op.Node, operation: op.Ticks, x: Sql) -> Sql:
    dtype = node.inputs[0].dtype
    if operation.dates is None:
        x = _present(query, x, dtype)
        return _whole(double(x) * literal(operation.scale) if operation.scale > 1 else x)
    if query.dialect == "duckdb":
        return call("EPOCH_US" if operation.scale == SECOND else "EPOCH_NS", x)
    seconds = exp.Extract(this=exp.var("EPOCH"), expression=x)
    return _whole(seconds * literal(SECOND)) * literal(operation.scale // SECOND)


def rolling(query: Query, node: op.Node, window: op.Rolling, x: Sql, t: Sql, *by: Sql) -> list[Sql]:
    dtype, keys = node.inputs[0].dtype, _keys(query, node, by)
    counts = t.is_(exp.null()).not_()
    if dtype.is_numeric() or window.stats != ("count",):
        x = double(exp.cast(x, "INT") if dtype == pl.Boolean else x)
        counts = counts.and_(is_finite(x))
    x = query.named(cases([(counts, x)], exp.null()))
    frame = _frame(window.delay, window.over)

    def over(function: str) -> Sql:
        return _over(call(function, x), keys, [t], frame)

    values = {
        "count": double(over("COUNT")),
        "sum": call("COALESCE", over("SUM"), literal(0.0)),
        "mean": over("AVG"),
        # Rounding may leave equal values a deviation, by which a z-score would then be divided.
        "std": cases([(over("MIN").eq(over("MAX")), literal(0.0))], over("STDDEV_POP")),
        "min": over("MIN"),
        "max": over("MAX"),
    }
    return query.all_named([_if_timed(t, values[stat]) for stat in window.stats])


def previous(query: Query, node: op.Node, lag: op.Previous, x: Sql, t: Sql, *by: Sql) -> Sql:
    """Go back over the rows that are too recent, and then over `n` more.

    A frame of times cannot pick the row, since it has no second column to order equal times by.
    """
    keys, order = _keys(query, node, by), [t, query.row_number()]
    place = _over(call("ROW_NUMBER"), keys, order)
    earlier = _over(call("COUNT", t), keys, [t], _frame(lag.delay, None))
    back = query.named(exp.cast(place - earlier + literal(lag.n - 1), "INT"))
    found = _over(call("LAG", x, back), keys, order)
    if lag.per_second:
        found = double(t - found) / literal(float(lag.per_second))
    return query.named(_if_timed(t, found))


def _whole(x: Sql) -> Sql:
    return exp.cast(x, "BIGINT")


def _present(query: Query, x: Sql, dtype: pl.DataType) -> Sql:
    """Return the value with null for NaN."""
    return cases([(query.is_missing(x, dtype), exp.null())], x) if dtype.is_float() else x


def _keys(query: Query, node: op.Node, by: Sequence[Sql]) -> list[Sql]:
    return [_present(query, x, key.dtype) for x, key in zip(by, node.keys[1:], strict=True)]


def _if_timed(t: Sql, value: Sql) -> Sql:
    return cases([(t.is_(exp.null()), exp.null())], value)


def _frame(delay: int, over: int | None) -> Sql:
    """Return the frame of `[t - delay - over, t - delay)`, whose ends SQL both includes."""
    start = "UNBOUNDED" if over is None else literal(delay + over)
    sides = {"start_side": "PRECEDING", "end_side": "PRECEDING"}
    return exp.WindowSpec(kind="RANGE", start=start, end=literal(delay + 1), **sides)


def _over(function: Sql, keys: Sequence[Sql], order: Sequence[Sql], frame: Sql = None) -> Sql:
    return exp.Window(
        this=function,
        partition_by=[key.copy() for key in keys],
        order=exp.Order(expressions=[exp.Ordered(this=x.copy(), nulls_first=False) for x in order]),
        spec=frame and frame.copy(),
    )
