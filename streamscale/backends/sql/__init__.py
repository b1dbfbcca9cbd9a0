"""Operations as one SQL query, built as a tree so that names and values stay text.

Each operation is a column of a subquery that the next one reads, which keeps the query's size
linear although most operations mention their input several times.
"""

import csv
import math
import sys
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, TypeAlias

import polars as pl

from streamscale import operations as op
from streamscale.backends import normal
from streamscale.backends.export import check_exportable, refusal
from streamscale.errors import UsageError, suggest
from streamscale.extras import needing_extra

with needing_extra("sql", "Writing SQL"):
    from sqlglot import exp

MOST_ENTRIES = 10_000

Sql: TypeAlias = Any

# How each dialect tells NaN: by equality with it, by a function, or not at all as it has none.
_NAN_TESTS = {
    **dict.fromkeys(["duckdb", "postgres", "databricks", "redshift", "snowflake", "spark"], "="),
    "bigquery": "IS_NAN",
    "trino": "IS_NAN",
    "mysql": None,
    "sqlite": None,
}
_LONGEST_NAME = {"postgres": 63, "redshift": 127}  # In bytes. Longer ones are silently cut.
_MOST_COLUMNS = {"postgres": 1664, "redshift": 1600, "sqlite": 2000}


def to_sql(tracks: Sequence[op.Track], columns: Sequence[str], table: str, dialect: str) -> str:
    dialect = {"postgresql": "postgres"}.get(dialect.lower(), dialect.lower())
    if dialect not in _NAN_TESTS:
        raise UsageError(
            f"The SQL dialect {dialect!r} is not known. {suggest(dialect, _NAN_TESTS)}"
        )
    query = _Query(columns, dialect)
    outputs = {name: {name: query.raw(name)} for name in columns}
    for track in tracks:
        check_exportable(track, "SQL", MOST_ENTRIES, holds_lists=False)
        outputs[track.column] = query.lower(track)
        for name in [track.column, *track.outputs]:
            if (
                not name
                or "\0" in name
                or len(name.encode()) > _LONGEST_NAME.get(dialect, math.inf)
            ):
                raise refusal(
                    track,
                    track.steps[-1],
                    "SQL",
                    f"{dialect} cannot hold the name {name!r}. Rename the column, or use Ordinal",
                )
    selected = [
        exp.alias_(value, name, quoted=True)
        for made in outputs.values()
        for name, value in made.items()
    ]
    if len(selected) > _MOST_COLUMNS.get(dialect, math.inf):
        widest = max(tracks, key=lambda track: len(track.outputs))
        raise refusal(
            widest,
            widest.steps[-1],
            "SQL",
            f"{len(selected):,} columns in all are too many for {dialect}. Lower max_categories, "
            "or use Ordinal",
        )
    select = exp.select(*selected).from_(query.source(table), copy=False)
    if dialect == "sqlite":  # It reads the word as zero, but a number too large as infinite.
        for cast in list(select.find_all(exp.Cast)):
            if cast.this.is_string and cast.name.endswith("Infinity"):
                cast.replace(
                    exp.Literal(this=cast.name.replace("Infinity", "9e999"), is_string=False)
                )
    return str(select.sql(dialect, copy=False, pretty=True))


class _Query:
    """`layers[n]` holds the values that the n-th subquery computes."""

    def __init__(self, columns: Sequence[str], dialect: str) -> None:
        self.dialect = dialect
        self.layers: list[list[Sql]] = []
        self._depth = self._count = 0
        self._has_tree = False
        self._prefix = "_v"
        while any(name.lower().startswith(self._prefix) for name in columns):
            self._prefix += "_"

    def raw(self, name: str) -> Sql:
        # Qualified, since SQLite reads an unknown quoted name as a string.
        return exp.column(name, "t", quoted=True)

    def source(self, table: str) -> Sql:
        parts = next(csv.reader([table], delimiter=".")) if table.isprintable() else []
        if not (1 <= len(parts) <= 3 and all(parts)):
            raise UsageError(f"{table!r} is not a table's name, such as trips or sales.trips.")
        names = [exp.to_identifier(part, quoted=True) for part in reversed(parts)]
        alias = exp.to_identifier("t", quoted=True)
        source: Sql = exp.Table(
            **dict(zip(("this", "db", "catalog"), names, strict=False)),
            alias=exp.TableAlias(this=alias),
        )
        for layer in self.layers:
            inner = exp.select(exp.Column(this=exp.Star(), table=alias.copy()), *layer).from_(
                source, copy=False
            )
            # These two would paste a large expression into each place that mentions it.
            if self._has_tree and self.dialect in ("postgres", "sqlite"):
                inner = inner.offset(0, copy=False)
                inner = inner.limit(-1, copy=False) if self.dialect == "sqlite" else inner
            source = inner.subquery(alias.copy(), copy=False)
        return source

    def lower(self, track: op.Track) -> dict[str, Sql]:
        self._depth = 0
        value, dtype = self.raw(track.column), track.dtype
        flags: dict[str, Sql] = {}
        for step, operation in track.named_operations():
            value = self._named(value)
            match operation:
                case op.Indicators():
                    return {name: _flag(value.eq(code)) for code, name in operation.named()} | flags
                case op.Lookup():
                    value, dtype = self._lookup(value, dtype, operation), pl.Int32()
                case op.Fill(fill, indicator):
                    missing = self._is_missing(value, dtype)
                    if indicator:
                        flags[indicator] = _flag(missing)
                    kept = _double(value) if fill.dtype.is_float() else value
                    value, dtype = _case([(missing, _literal(fill.item()))], kept), fill.dtype
                case _:
                    value = value if dtype == pl.Float64 and self._depth else _double(value)
                    value = self._arithmetic(value, operation)
                    dtype = pl.Int32() if isinstance(operation, op.Bucket) else pl.Float64()
            if any("\0" in text.name for text in value.find_all(exp.Literal)):
                raise refusal(
                    track, step, "SQL", "a value holds the NUL character. Remove it from the data"
                )
        if track.rounding == pl.Float32 and self.dialect != "bigquery":
            value = exp.cast(value, "FLOAT", copy=False)
        elif track.rounding is not None and dtype != pl.Float64:
            value = _double(value)
        return {track.column: value} | flags

    def _named(self, value: Sql) -> Sql:
        """Compute a value in a subquery, and refer to it."""
        if isinstance(value, exp.Column):
            return value
        if self._depth == len(self.layers):
            self.layers.append([])
        self._count += 1
        name = f"{self._prefix}{self._count}"
        self.layers[self._depth].append(exp.alias_(value, name, quoted=True, copy=False))
        self._depth += 1
        return self.raw(name)

    def _arithmetic(self, x: Sql, operation: op.Operation) -> Sql:
        match operation:
            case op.Affine(center, scale, keyed):
                overall = _affine(x, center, scale)
                if keyed is None or keyed.keys is None:
                    return overall
                groups = zip(
                    self._groups(keyed.keys),
                    keyed.centers.tolist(),
                    keyed.scales.tolist(),
                    strict=True,
                )
                return _case(
                    [(test, _affine(x, center, scale)) for test, center, scale in groups], overall
                )
            case op.Stretch(width, start):
                return x * _literal(width) + _literal(start)
            case op.Clamp(lower, upper):
                branches = [(self._is_missing(x, pl.Float64()), x)]
                branches += [] if lower is None else [(x < _literal(lower), _literal(lower))]
                branches += [] if upper is None else [(x > _literal(upper), _literal(upper))]
                return _case(branches, x)
            case op.SignedLog():
                size, one = _call("ABS", x), _literal(1.0)
                # SQL has no log1p, and adding 1 would round a small value away.
                series = x * (one - size * (_literal(0.5) - size * _literal(1 / 3)))
                return _case(
                    [(size < _literal(1e-4), series), (x < 0, -_call("LN", one - x))],
                    _call("LN", one + x),
                )
            case op.Interpolate():
                return self._interpolate(self._named(x), operation)
            case op.Probit():
                return self._probit(x)
            case op.Bucket(edges):
                x = self._named(x)
                found = _search(x, edges.tolist(), [_literal(n) for n in range(len(edges) + 1)])
                return _case(
                    [(self._is_missing(x, pl.Float64()), exp.cast(exp.null(), "INT"))], found
                )
        raise AssertionError(operation)

    def _interpolate(self, x: Sql, operation: op.Interpolate) -> Sql:
        self._has_tree = True
        knots, at, after, slopes = (part.tolist() for part in operation.segments())
        leaves = [_literal(0.0)]
        for knot, level, start, slope in zip(knots, at, after, slopes, strict=True):
            line = (
                _literal(start) + (x - _literal(knot)) * _literal(slope)
                if knot < knots[-1]
                else _literal(1.0)
            )
            leaves.append(
                line
                if level == start and knot < knots[-1]
                else _case([(x.eq(_literal(knot)), _literal(level))], line)
            )
        return _case([(_is_finite(x), _search(x, knots, leaves))], x)

    def _probit(self, x: Sql) -> Sql:
        low, high, one = _literal(op.Probit.MARGIN), _literal(1 - op.Probit.MARGIN), _literal(1.0)
        level = self._named(_case([(x < low, low), (x > high, high)], x))
        q = level - _literal(0.5)
        depth = self._named(_call("SQRT", -_call("LN", _case([(q < 0, level)], one - level))))
        tail = normal.tail(depth, _literal)
        z = _case(
            [
                (_call("ABS", q) <= _literal(normal.CENTRAL_REACH), normal.central(q, _literal)),
                (q < 0, -tail),
            ],
            tail,
        )
        return _case([(_is_finite(x), z)], x)

    def _lookup(self, x: Sql, dtype: pl.DataType, lookup: op.Lookup) -> Sql:
        known, codes = lookup.essential().table()
        found = _literal(lookup.unknown_code)
        if len(known):
            pairs = [
                (_literal(value), _literal(code)) for value, code in zip(known, codes, strict=True)
            ]
            found = _case(pairs, found, subject=_comparable(x, known.dtype))
        missing = lookup.unknown_code if lookup.missing_is_unknown else lookup.missing_code
        return _case([(self._is_missing(x, dtype), _literal(missing))], found)

    def _groups(self, keys: pl.DataFrame) -> Iterator[Sql]:
        for row in keys.rows():
            tests = [
                self._is_missing(self.raw(name), dtype)
                if key is None
                else _comparable(self.raw(name), dtype).eq(_literal(key))
                for (name, dtype), key in zip(keys.schema.items(), row, strict=True)
            ]
            yield exp.and_(*tests, copy=False)

    def _is_missing(self, x: Sql, dtype: pl.DataType) -> Sql:
        test, is_null = _NAN_TESTS[self.dialect], x.is_(exp.null())
        if test is None or not dtype.is_float():
            return is_null
        is_nan = x.eq(_double(exp.Literal.string("NaN"))) if test == "=" else _call(test, x)
        return exp.or_(is_null, is_nan, copy=False)


def _affine(x: Sql, center: float, scale: float) -> Sql:
    return (x - _literal(center)) / _literal(scale)


def _search(x: Sql, edges: Sequence[float], leaves: Sequence[Sql]) -> Sql:
    """The leaf for how many edges are at or below `x`, by a balanced tree of comparisons."""
    if not edges:
        return leaves[0]
    half = len(edges) // 2
    below, above = (
        _search(x, edges[:half], leaves[: half + 1]),
        _search(x, edges[half + 1 :], leaves[half + 1 :]),
    )
    return _case([(x < _literal(edges[half]), below)], above)


def _case(branches: Sequence[tuple[Sql, Sql]], default: Sql, subject: Sql = None) -> Sql:
    def own(node: Sql) -> Sql:  # A node can have only one parent.
        return node if isinstance(node, exp.Case) and node.parent is None else node.copy()

    return exp.Case(
        this=subject and own(subject),
        ifs=[exp.If(this=own(test), true=own(value)) for test, value in branches],
        default=own(default),
    )


def _flag(test: Sql) -> Sql:
    return _case([(test, _literal(1))], _literal(0))


def _call(function: str, argument: Sql) -> Sql:
    return exp.Anonymous(this=function, expressions=[argument.copy()])


def _double(x: Sql) -> Sql:
    return exp.cast(x, "DOUBLE")


def _comparable(x: Sql, dtype: pl.DataType) -> Sql:
    return _double(x) if dtype.is_float() else x


def _is_finite(x: Sql) -> Sql:
    return _call("ABS", x) <= _literal(sys.float_info.max)


def _literal(value: object) -> Sql:
    match value:
        case float() if math.isinf(value):
            return _double(exp.Literal.string("Infinity" if value > 0 else "-Infinity"))
        case float():  # With no exponent, most dialects would read an exact decimal.
            digits = repr(abs(value))
            number = exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
            return exp.paren(exp.Neg(this=number), copy=False) if value < 0 else number
        case Decimal():
            return exp.Literal.number(format(value, "f"))
        case date():
            return exp.cast(exp.Literal.string(value.isoformat()), "DATE")
    return exp.convert(value)
