"""Operations as one SQL query, built as a tree so that names and values stay text.

Each operation is a column of a subquery that the next one reads, which keeps the query's size
linear although most operations mention their input several times.
"""

import csv
import math
from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from streamscale import operations as op
from streamscale.backends import normal
from streamscale.backends.export import check_exportable, refusal
from streamscale.backends.sql.nodes import (
    Sql,
    affine,
    call,
    cases,
    comparable,
    double,
    flag,
    is_finite,
    literal,
    search,
)
from streamscale.core.errors import UsageError, suggest
from streamscale.core.extras import needing_extra

with needing_extra("sql", "Writing SQL"):
    from sqlglot import exp

MOST_ENTRIES = 10_000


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
        _check_names(track, dialect)
    made = [pair for pairs in outputs.values() for pair in pairs.items()]
    if len(made) > _MOST_COLUMNS.get(dialect, math.inf):
        widest = max(tracks, key=lambda track: len(track.outputs))
        reason = f"{len(made):,} columns in all are too many for {dialect}"
        remedy = "Lower max_categories, or use Ordinal"
        raise refusal(widest, widest.steps[-1], "SQL", f"{reason}. {remedy}")
    selected = [exp.alias_(value, name, quoted=True) for name, value in made]
    select = exp.select(*selected).from_(query.source(table), copy=False)
    if dialect == "sqlite":  # It reads the word as zero, but a number too large as infinite.
        for cast in list(select.find_all(exp.Cast)):
            if cast.this.is_string and cast.name.endswith("Infinity"):
                overflowing = cast.name.replace("Infinity", "9e999")
                cast.replace(exp.Literal(this=overflowing, is_string=False))
    return str(select.sql(dialect, copy=False, pretty=True))


def _check_names(track: op.Track, dialect: str) -> None:
    for name in [track.column, *track.outputs]:
        if not name or "\0" in name or len(name.encode()) > _LONGEST_NAME.get(dialect, math.inf):
            reason = f"{dialect} cannot hold the name {name!r}. Rename the column, or use Ordinal"
            raise refusal(track, track.steps[-1], "SQL", reason)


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
            everything = exp.Column(this=exp.Star(), table=alias.copy())
            inner = exp.select(everything, *layer).from_(source, copy=False)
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
                    return {name: flag(value.eq(code)) for code, name in operation.named()} | flags
                case op.Lookup():
                    value, dtype = self._lookup(value, dtype, operation), pl.Int32()
                case op.Fill(fill, indicator):
                    missing = self._is_missing(value, dtype)
                    if indicator:
                        flags[indicator] = flag(missing)
                    kept = double(value) if fill.dtype.is_float() else value
                    value, dtype = cases([(missing, literal(fill.item()))], kept), fill.dtype
                case _:
                    value = value if dtype == pl.Float64 and self._depth else double(value)
                    value = self._arithmetic(value, operation)
                    dtype = pl.Int32() if isinstance(operation, op.Bucket) else pl.Float64()
            if any("\0" in text.name for text in value.find_all(exp.Literal)):
                raise refusal(
                    track, step, "SQL", "a value holds the NUL character. Remove it from the data"
                )
        if track.rounding == pl.Float32 and self.dialect != "bigquery":
            value = exp.cast(value, "FLOAT", copy=False)
        elif track.rounding is not None and dtype != pl.Float64:
            value = double(value)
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
                overall = affine(x, center, scale)
                if keyed is None or keyed.keys is None:
                    return overall
                own = map(partial(affine, x), keyed.centers.tolist(), keyed.scales.tolist())
                return cases(list(zip(self._groups(keyed.keys), own, strict=True)), overall)
            case op.Stretch(width, start):
                return x * literal(width) + literal(start)
            case op.Clamp(lower, upper):
                branches = [(self._is_missing(x, pl.Float64()), x)]
                branches += [] if lower is None else [(x < literal(lower), literal(lower))]
                branches += [] if upper is None else [(x > literal(upper), literal(upper))]
                return cases(branches, x)
            case op.SignedLog():
                size, one = call("ABS", x), literal(1.0)
                # SQL has no log1p, and adding 1 would round a small value away.
                series = x * (one - size * (literal(0.5) - size * literal(1 / 3)))
                is_tiny, below_zero = size < literal(1e-4), -call("LN", one - x)
                return cases([(is_tiny, series), (x < 0, below_zero)], call("LN", one + x))
            case op.Interpolate():
                return self._interpolate(self._named(x), operation)
            case op.Probit():
                return self._probit(x)
            case op.Bucket(edges):
                x = self._named(x)
                found = search(x, edges.tolist(), [literal(n) for n in range(len(edges) + 1)])
                no_bin = exp.cast(exp.null(), "INT")
                return cases([(self._is_missing(x, pl.Float64()), no_bin)], found)
        raise AssertionError(operation)

    def _interpolate(self, x: Sql, operation: op.Interpolate) -> Sql:
        self._has_tree = True
        knots, at, after, slopes = (part.tolist() for part in operation.segments())
        leaves = [literal(0.0)]
        for knot, level, start, slope in zip(knots, at, after, slopes, strict=True):
            is_last = knot == knots[-1]
            line = literal(1.0 if is_last else start)
            if not is_last:
                line = line + (x - literal(knot)) * literal(slope)
            jumps = is_last or level != start
            leaves.append(cases([(x.eq(literal(knot)), literal(level))], line) if jumps else line)
        return cases([(is_finite(x), search(x, knots, leaves))], x)

    def _probit(self, x: Sql) -> Sql:
        low, high, one = literal(op.Probit.MARGIN), literal(1 - op.Probit.MARGIN), literal(1.0)
        level = self._named(cases([(x < low, low), (x > high, high)], x))
        q = level - literal(0.5)
        depth = self._named(call("SQRT", -call("LN", cases([(q < 0, level)], one - level))))
        tail = normal.tail(depth, literal)
        is_central = call("ABS", q) <= literal(normal.CENTRAL_REACH)
        z = cases([(is_central, normal.central(q, literal)), (q < 0, -tail)], tail)
        return cases([(is_finite(x), z)], x)

    def _lookup(self, x: Sql, dtype: pl.DataType, lookup: op.Lookup) -> Sql:
        known, codes = lookup.essential().table()
        found = literal(lookup.unknown_code)
        if len(known):
            pairs = list(zip(map(literal, known), map(literal, codes), strict=True))
            found = cases(pairs, found, subject=comparable(x, known.dtype))
        return cases([(self._is_missing(x, dtype), literal(lookup.code_when_missing))], found)

    def _groups(self, keys: pl.DataFrame) -> Iterator[Sql]:
        for row in keys.rows():
            tests = [
                self._is_missing(self.raw(name), dtype)
                if key is None
                else comparable(self.raw(name), dtype).eq(literal(key))
                for (name, dtype), key in zip(keys.schema.items(), row, strict=True)
            ]
            yield exp.and_(*tests, copy=False)

    def _is_missing(self, x: Sql, dtype: pl.DataType) -> Sql:
        test, is_null = _NAN_TESTS[self.dialect], x.is_(exp.null())
        if test is None or not dtype.is_float():
            return is_null
        is_nan = x.eq(double(exp.Literal.string("NaN"))) if test == "=" else call(test, x)
        return exp.or_(is_null, is_nan, copy=False)
