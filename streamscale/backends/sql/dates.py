"""The parts of a date in SQL, for the dialects whose calendars and zones have been checked."""

import polars as pl

from streamscale import operations as op
from streamscale.backends.export import refusal
from streamscale.backends.sql.syntax import Sql, double
from streamscale.core.extras import needing_extra

with needing_extra("sql", "Writing SQL"):
    from sqlglot import exp

_DIALECTS = ("duckdb", "postgres")
_FIELDS = {"weekday": "isodow", "dayofyear": "doy"}


def date_parts(node: op.Node, operation: op.DateParts, x: Sql, dialect: str) -> list[Sql]:
    dtype = node.inputs[0].dtype
    if dialect not in _DIALECTS or not dtype.is_temporal():
        reason = "it reads text. Cast the column to dates before the fit"
        if dtype.is_temporal():
            reason = f"it is written only for {' and '.join(_DIALECTS)}, not for {dialect}"
        raise refusal(node, "SQL", reason)
    if dtype == pl.Date:  # PostgreSQL has no hour for a date.
        x = exp.cast(x, "TIMESTAMP")
    zone = operation.target_zone
    shown = exp.AtTimeZone(this=x.copy(), zone=exp.Literal.string(zone)) if zone else x
    return [_extract(part, x if part == "epoch" else shown) for part in operation.parts]


def _extract(part: str, x: Sql) -> Sql:
    field = exp.var(_FIELDS.get(part, part).upper())
    return double(exp.Extract(this=field, expression=x.copy()))
