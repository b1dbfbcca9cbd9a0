"""The parts of dates. A dialect gives a count of microseconds, and the rest is arithmetic."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlglot
from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import refusal
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import Sql, call, cases, double, is_finite, literal
from streamscale.backends.sql.tables import by_range
from streamscale.base.dates import MINUTE, SECOND, days_of, offset_of, parts_of

_ZONE_YEARS = (1840, 2100)  # The span of a zone's rules, where the query has to list them.


class Counts(NamedTuple):
    """The SQL that counts the microseconds in each kind of value `x`, if the dialect has it."""

    clock: str  # A date or a timestamp with no zone, since 1970.
    instant: str  # A timestamp with a zone.
    local: str | None  # The same, as the clocks of `zone` show it.
    time: str | None
    duration: str | None

    @classmethod
    def of(cls, count: str, local: str, time: str | None, duration: str | None) -> "Counts":
        """Return the counts of a dialect that can move a timestamp to a zone, and drop the zone."""
        in_utc = local.replace("zone", "'UTC'")
        return cls(count.format("x"), count.format(in_utc), count.format(local), time, duration)


_POSTGRES = "CAST(EXTRACT(EPOCH FROM {}) * 1000000 AS BIGINT)"
_MYSQL = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', x)"
# SQLite would round a fraction up to the next second, and Trino counts no finer than milliseconds.
_SQLITE = (
    "STRFTIME('%s', SUBSTR({0}, 1, 19) || LTRIM(SUBSTR({0}, 20), '.0123456789')) * 1000000"
    " + CAST(ROUND(CAST('0' || SUBSTR({0}, 20, 7) AS REAL) * 1e6) AS INTEGER)"
)
_TRINO = (
    "DATE_DIFF('second', TIMESTAMP '1970-01-01', DATE_TRUNC('second', CAST({0} AS TIMESTAMP(12))))"
    " * 1000000 + CAST(SUBSTR(CAST(CAST({0} AS TIMESTAMP(12)) AS VARCHAR), -12, 6) AS BIGINT)"
)
_SPARK = (
    "CAST(CAST(CAST(x AS TIMESTAMP_NTZ) - CAST('1970-01-01' AS TIMESTAMP_NTZ) AS DECIMAL(19, 6))"
    " * 1000000 AS BIGINT)"
)
_COUNTS = {
    "bigquery": Counts.of(
        "UNIX_MICROS(CAST({} AS TIMESTAMP))",
        "DATETIME(x, zone)",
        "TIME_DIFF(x, TIME '00:00:00', MICROSECOND)",
        None,
    ),
    "duckdb": Counts.of("EPOCH_US({})", "x AT TIME ZONE zone", "EPOCH_US(x)", "EPOCH_US(x)"),
    "mysql": Counts(
        _MYSQL,
        f"COALESCE(CAST(NULLIF(UNIX_TIMESTAMP(x), 0) * 1000000 AS SIGNED), {_MYSQL})",
        None,  # Its tables of zones are empty by default, and CONVERT_TZ then gives null.
        "(HOUR(x) * 3600 + MINUTE(x) * 60 + SECOND(x)) * 1000000 + MICROSECOND(x)",
        None,
    ),
    "postgres": Counts.of(_POSTGRES, "x AT TIME ZONE zone", *[_POSTGRES.format("x")] * 2),
    "redshift": Counts.of(
        "DATEDIFF(MICROSECOND, TIMESTAMP '1970-01-01', CAST({} AS TIMESTAMP))",
        "x AT TIME ZONE zone",
        "DATEDIFF(MICROSECOND, TIME '00:00:00', x)",
        None,
    ),
    "snowflake": Counts.of(
        "DATE_PART(EPOCH_MICROSECOND, CAST({} AS TIMESTAMP_NTZ))",
        "CONVERT_TIMEZONE(zone, x)",
        "DATEDIFF(MICROSECOND, TIME '00:00:00', x)",
        None,
    ),
    **dict.fromkeys(
        ("databricks", "spark"),
        Counts(
            _SPARK,
            "UNIX_MICROS(x)",
            "UNIX_MICROS(FROM_UTC_TIMESTAMP(x, zone))",
            None,
            None,  # It reads a duration in Parquet as a whole number, of an unknown unit.
        ),
    ),
    "sqlite": Counts(
        _SQLITE.format("x"), _SQLITE.format("x"), None, _SQLITE.format("'1970-01-01 ' || x"), None
    ),
    "trino": Counts.of(
        _TRINO,
        "AT_TIMEZONE(x, zone)",
        _TRINO.format("'1970-01-01 ' || CAST(x AS VARCHAR)"),
        "TO_MILLISECONDS(x) * 1000",
    ),
}


def date_parts(query: Query, node: op.Node, operation: op.DateParts, x: Sql) -> list[Sql]:
    dtype, counts = node.inputs[0].dtype, _COUNTS[query.dialect]
    if dtype.is_numeric() and operation.format == "%s":
        x = query.named(double(x))
        epoch = query.named(cases([(is_finite(x), x)], exp.null()))
        minutes = _Whole(query, epoch, {}) // 60
    elif dtype.is_temporal():
        zone, offset = operation.target_zone, offset_of(operation.zone)
        has_zone = bool(getattr(dtype, "time_zone", None))
        of_kind = {"date": counts.instant if has_zone else counts.clock}
        of_kind |= {"time": counts.time or "", "duration": counts.duration or ""}
        if not of_kind[operation.kind]:
            reason = f"{query.dialect} has no one type for a {operation.kind}. Make it a number"
            raise refusal(node, "SQL", f"{reason} before the fit")
        shown = count = query.named(_filled(query, of_kind[operation.kind], x))
        epoch = double(count) / literal(float(SECOND))
        if offset:
            shown = count + literal(offset)
        elif zone not in (None, "UTC") and offset is None:
            shown = (
                _filled(query, counts.local, x, zone)
                if counts.local
                else count + by_range(query, query.named(_floor(count, SECOND)), *_offsets(zone))
            )
        minutes = _Whole(query, query.named(_floor(query.named(shown), MINUTE)), {})
    else:
        reason = f"it reads {'numbers' if dtype.is_numeric() else 'text'} as dates"
        raise refusal(node, "SQL", f"{reason}. Cast the column to dates before the fit")
    query.needs_fences |= operation.parts != ("epoch",)
    found = parts_of(minutes, operation.parts)
    return [epoch if part == "epoch" else found[part].value for part in operation.parts]


def _filled(query: Query, template: str, x: Sql, zone: str | None = None) -> Sql:
    blanks = {"x": x, "zone": literal(zone)}
    tree = sqlglot.parse_one(template, query.dialect)
    for blank in list(tree.find_all(exp.Column)):
        blank.replace(blanks[blank.name].copy() if blank.name in blanks else exp.var(blank.name))
    return tree


def _floor(count: Sql, unit: int) -> Sql:
    """Divide as whole numbers, since a double would round the last moment of 9999 up."""
    rest = (count % literal(unit) + literal(unit)) % literal(unit)
    return double(count - rest) / literal(float(unit))


@cache
def _offsets(zone: str) -> tuple[list[float], list[int]]:
    """Return the seconds at which a zone's offset changes, and the offsets around them."""

    def offsets(seconds: np.ndarray) -> np.ndarray:
        times = pl.Series(seconds * SECOND).cast(pl.Datetime("us", "UTC"))
        shown = times.dt.convert_time_zone(zone).dt.replace_time_zone(None)
        return np.asarray(shown.to_physical().to_numpy() - seconds * SECOND)

    days = np.arange(*(days_of(year, 1, 1) for year in _ZONE_YEARS), dtype=np.int64) * 86_400
    daily = offsets(days)
    changes = np.flatnonzero(np.diff(daily))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = offsets(middle) == daily[changes]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return after.astype(float).tolist(), daily[[0, *(changes + 1)]].tolist()


class _Whole:
    """A whole number in a double, with the arithmetic that the calendar needs."""

    def __init__(self, query: Query, value: Sql, named: dict[str, Sql]) -> None:
        self.query, self.value, self.named = query, value, named

    def __add__(self, other: "_Whole | int") -> "_Whole":
        return _Whole(self.query, self.value + _value_of(other), self.named)

    def __sub__(self, other: "_Whole | int") -> "_Whole":
        return _Whole(self.query, self.value - _value_of(other), self.named)

    def __mul__(self, other: "_Whole | int") -> "_Whole":
        return _Whole(self.query, self.value * _value_of(other), self.named)

    def __floordiv__(self, other: int) -> "_Whole":
        quotient = double(call("FLOOR", self.value / literal(float(other))))
        if (text := quotient.sql()) not in self.named:
            self.named[text] = self.query.named(quotient)
        return _Whole(self.query, self.named[text].copy(), self.named)


def _value_of(number: _Whole | int) -> Sql:
    return number.value if isinstance(number, _Whole) else literal(number)
