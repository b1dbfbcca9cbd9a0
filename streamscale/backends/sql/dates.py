"""The parts of a date in SQL, for the dialects whose calendars and zones have been checked."""

import polars as pl
from sqlglot import exp

from streamscale import operations as op
from streamscale.backends.export import refusal
from streamscale.backends.sql.syntax import Sql, double
from streamscale.core.calendar import MINUTE
from streamscale.core.zones import offset_of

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
    offset = offset_of(operation.zone)
    zone = operation.target_zone if offset is None else "UTC"
    shown: Sql = exp.AtTimeZone(this=x.copy(), zone=exp.Literal.string(zone)) if zone else x
    if offset:  # PostgreSQL would read the sign of such a zone the other way round.
        minutes = exp.Interval(this=exp.Literal.string(offset // MINUTE), unit=exp.var("MINUTE"))
        shown = exp.Add(this=exp.paren(shown), expression=minutes)
    return [_extract(part, x if part == "epoch" else shown) for part in operation.parts]


def _extract(part: str, x: Sql) -> Sql:
    field = exp.var(_FIELDS.get(part, part).upper())
    return double(exp.Extract(this=field, expression=x.copy()))
