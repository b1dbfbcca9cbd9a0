"""Lookups by key and by range. A short table is a `CASE`, and a long one is joined as data.

A database compiles a `CASE`, in a time that grows much faster than its length, and then tries the
branches one by one. It finds a row of a joined table by its hash.
"""

import math
from collections.abc import Sequence
from typing import Any

import polars as pl
from sqlglot import exp

from streamscale.backends.sql.query import Query, Table
from streamscale.backends.sql.syntax import Sql, call, cases, flag, literal, search
from streamscale.base.keys import with_roundings

MOST_BRANCHES = 64


def by_key(
    query: Query, keys: pl.DataFrame, read: Sequence[Sql], values: Sequence[Any], default: Any
) -> Sql:
    """Return the value for the row of `keys` that was read. A missing value finds a null key."""
    keys, origins = with_roundings(keys)
    if query.dialect == "mysql" and (floats := [x for x in keys if x.dtype.is_float()]):
        is_finite = pl.DataFrame([x.is_finite().fill_null(True) for x in floats])
        is_held = is_finite.select(pl.all_horizontal(pl.all())).to_series()
        keys, origins = keys.filter(is_held), origins[is_held.to_numpy()]
    values = [values[origin] for origin in origins]
    if len(keys) > MOST_BRANCHES:
        found = query.column_of(_keyed(query, keys, read), values)
        return query.named(exp.Coalesce(this=found, expressions=[literal(default)]))
    if keys.width == 1 and not keys.to_series().has_nulls():
        pairs = list(zip(map(literal, keys.to_series()), map(literal, values), strict=True))
        return cases(pairs, literal(default), subject=query.comparable(read[0], keys.dtypes[0]))
    branches = []
    for row, value in zip(keys.rows(), values, strict=True):
        tests = [
            query.is_missing(x, dtype)
            if key is None
            else query.comparable(x, dtype).eq(literal(key))
            for x, dtype, key in zip(read, keys.dtypes, row, strict=True)
        ]
        branches.append((exp.and_(*tests, copy=False), literal(value)))
    return cases(branches, literal(default))


def by_range(query: Query, x: Sql, edges: Sequence[float], values: Sequence[int]) -> Sql:
    """Return the value for the number of `edges` at or below the column `x`."""
    if len(edges) <= MOST_BRANCHES:
        return search(x, edges, list(map(literal, values)))
    starts = dict(zip(edges, values[1:], strict=True))  # Of equal edges, the last counts.
    table, *_ = ranges(query, x, list(starts))
    found = query.column_of(table, list(starts.values()))
    return query.named(exp.Coalesce(this=found, expressions=[literal(values[0])]))


def ranges(query: Query, x: Sql, starts: list[float]) -> tuple[Table, Sql, Sql]:
    """Join the range that holds `x`. Return the table, its start, and its end, null for the last.

    A join on a range alone would compare each row with the whole table. So a short search finds a
    block of ranges, which is joined by equality.
    """
    size, table = math.isqrt(len(starts)), query.new_table()
    firsts = starts[::size]
    block = query.named(search(x, firsts[1:], list(map(literal, range(len(firsts))))))
    blocks = query.column_of(table, [number // size for number in range(len(starts))])
    start, end = query.column_of(table, starts), query.column_of(table, [*starts[1:], None])
    table.tests += [blocks.eq(block), start <= x, exp.or_(x < end, end.is_(exp.null()))]
    return table, start, end


def _keyed(query: Query, keys: pl.DataFrame, read: Sequence[Sql]) -> Table:
    """Return the joined table with these keys. Steps that look up the same ones share it."""
    identity = (*(x.sql() for x in read), *keys.dtypes, *keys.rows())
    if identity in query.keyed_tables:
        return query.keyed_tables[identity]
    table = query.keyed_tables[identity] = query.new_table()
    for x, column in zip(read, keys, strict=True):
        dtype, known = column.dtype, column.drop_nulls()
        is_text = dtype == pl.String
        key = query.comparable(exp.cast(x, "TEXT") if is_text else x.copy(), dtype)
        # Few databases can hash a test that takes null for equal to null.
        if column.has_nulls():
            is_missing = query.is_missing(x, dtype)
            gaps = query.column_of(table, column.is_null().cast(pl.Int8).to_list())
            table.tests.append(gaps.eq(query.named(flag(is_missing))))
            if known.is_empty():
                continue
            key = cases([(is_missing, literal(known[0]))], key)
        own = query.column_of(table, column.fill_null(known[:1]).to_list(), is_key=True)
        table.tests.append(own.eq(key := query.computed(key)))
        if is_text and query.dialect not in ("mysql", "trino") and _may_collate_alike(known):
            digest = "HEX" if query.dialect == "sqlite" else "MD5"
            table.tests.append(call(digest, own).eq(call(digest, key)))
    return table


def _may_collate_alike(texts: pl.Series) -> bool:
    """Return whether a loose collation could match two texts, and so join a row twice."""
    bare = texts.str.normalize("NFKD").str.to_uppercase().str.replace_all(r"[^\p{L}\p{N}]", "")
    return bare.n_unique() < texts.n_unique()
