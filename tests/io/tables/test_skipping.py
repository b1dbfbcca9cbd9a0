"""A filter skips a table's files by their bounds and partitions, and never one that it needs."""

import operator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyiceberg import types

import streamscale as ss
from streamscale.io.filter import Where
from streamscale.io.reading import Access
from tests.iceberg_tables import sqlite_catalog, table_of

START, NAN, LONG = datetime(2024, 1, 1), float("nan"), "z" * 70
X, F, AT, DAY, TEXT = map(pl.col, ("x", "f", "at", "day", "text"))


def part(n):
    stamps = [START + timedelta(days=40 * n, microseconds=ticks) for ticks in (500, 999, 1500)]
    return pl.DataFrame(
        {
            "file": [n] * 3,
            "x": [10 * n, None, 10 * n + 9],
            "f": pl.Series([n + 0.1, NAN if n == 0 else None, n + 0.7], dtype=pl.Float32),
            "at": stamps,
            "utc": [stamp.replace(tzinfo=UTC) for stamp in stamps],
            "day": [stamp.date() for stamp in stamps],
            "text": [f"{n}", f"{n}é", f"{n}é{LONG}"],
            "money": pl.Series([Decimal(n), None, Decimal(f"{n}.25")], dtype=pl.Decimal(9, 2)),
        }
    )


PARTS = list(map(part, range(4)))


@pytest.fixture(scope="module", params=["delta", "iceberg"])
def table(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    if request.param == "delta":
        for frame in PARTS:
            frame.write_delta(folder, mode="append")
        yield ss.delta(folder)
    else:
        with sqlite_catalog(folder) as catalog:
            yield table_of(catalog, *PARTS)


@pytest.fixture
def catalog(tmp_path):
    with sqlite_catalog(tmp_path) as opened:
        yield opened


def opened_rows(table, where):
    with Access(where=where).open(table, {}) as reading:
        pieces = reading.source.pieces(names := reading.source.schema.names(), 100)
        return pl.concat(frame for piece in pieces for frame in piece.frames(names, 100))


@pytest.mark.parametrize(
    ("where", "files"),
    [
        ("x >= 19 AND x < 30", [1, 2]),
        ("19 < x", [2, 3]),
        ("x = 9 OR x = 30", [0, 3]),
        ("x IN (5, 35)", [0, 3]),
        ("x BETWEEN 10 AND 19.5", [1]),
        ("x > -1 AND x < 10 AND f * 2 > 0", [0]),
        ("x < 10 OR f * 2 > 0", [0, 1, 2, 3]),
        ("NOT x < 10", [0, 1, 2, 3]),
        ("f < 1.5", [0, 1]),
        ("day >= '2024-02-10' AND at < '2024-03-01 00:00:00'", [1]),
        ("utc > '2024-03-01'", [2, 3]),
        ("day IN ('2024-01-01', '2024-02-10')", [0, 1]),
        ("text < '2'", [0, 1]),
        (X.is_between(9, 20, closed="none") & pl.col("file").is_in([1, 3]), [1]),
        (pl.date(2024, 3, 1) < DAY, [2, 3]),
        (datetime(2024, 2, 1) > AT, [0]),
    ],
    ids=str,
)
def test_files_are_skipped(table, where, files):
    assert sorted(set(opened_rows(table, where)["file"])) == files


def edge_filters():
    edge = PARTS[1].row(2, named=True)
    oslo = edge["utc"].astimezone(ZoneInfo("Europe/Oslo"))
    literals = [
        *edge.items(),
        *PARTS[2].row(0, named=True).items(),
        *[("x", 18.5), ("x", -(2**70)), ("x", pl.lit(None)), ("f", 1.1), ("f", NAN), ("f", 100)],
        *[("money", 1.25), ("day", edge["at"]), ("at", edge["day"]), ("utc", oslo)],
        ("at", pl.lit(edge["at"]).cast(pl.Datetime("ms"))),
    ]
    for name, value in literals:
        for compare in (operator.lt, operator.le, operator.eq, operator.ge, operator.gt):
            yield compare(pl.col(name), value)
    for name, value in [*edge.items(), ("f", 1.1), ("f", 1.7), ("at", "2024-02-10"), ("x", "9")]:
        for spelt in {f"'{value}'", value if name in ("x", "f", "money") else f"'{value}'"}:
            yield from (f"{name} {sign} ({spelt})" for sign in ("<=", "=", ">=", "IN"))
            yield from (f"{name} {sign} {spelt}" for sign in ("<=", "=", ">="))
    yield from ["f > 100", "x IS NULL", "x != 0", "x NOT IN (0, 9)", "x NOT BETWEEN 0 AND 9"]
    yield from [X.is_in([None, 0], nulls_equal=True), X > F, TEXT.cast(pl.Int8, strict=False) > 1]


def test_no_row_that_passes_is_skipped(table):
    whole, checked = pl.concat(PARTS), 0
    for condition in edge_filters():
        try:
            expected = Where(condition).mask(whole).sum()
        except ss.UsageError:
            continue
        assert Where(condition).mask(opened_rows(table, condition)).sum() == expected, condition
        checked += 1
    assert checked > 150


@pytest.mark.parametrize(
    ("column", "transform", "where", "rows"),
    [
        ("at", "year", "at < '2024-01-01'", 1),
        ("at", "month", datetime(2024, 2, 29, 23, 59, 59, 999_999) <= AT, 3),
        ("at", "day", "at >= '2024-03-01'", 2),
        ("at", "hour", AT.is_between(START, START + timedelta(hours=1)), 2),
        ("day", "month", date(2024, 2, 29) == DAY, 2),
        ("x", "truncate[10]", "x >= 19", 2),
        ("x", "truncate[10]", "x < 0", 1),
        ("x", "bucket[64]", "x IN (-1, 19)", 2),
        ("text", "bucket[64]", "text = 'bb'", 1),
        ("text", "truncate[1]", "text = 'bb'", 2),
    ],
    ids=str,
)
def test_hidden_partitions_skip_files_that_have_no_bounds(column, transform, where, rows, catalog):
    """A time before 1970 is never ruled out."""
    stamps = [datetime(1969, 12, 31), START, datetime(2024, 2, 29, 23, 59, 59, 999_999)]
    frame = pl.DataFrame(
        {
            "at": [*stamps, datetime(2024, 3, 1)],
            "x": [-1, 0, 19, 20],
            "text": ["a", "ba", "bb", "c"],
        }
    ).with_columns(day=AT.dt.date())
    unmeasured = {"write.metadata.metrics.default": "none"}
    table = table_of(catalog, frame, partition=[(column, transform)], properties=unmeasured)
    opened = opened_rows(table, where)
    assert len(opened) == rows
    assert Where(where).mask(opened).sum() == Where(where).mask(frame).sum() > 0


def test_bounds_follow_a_column_that_is_renamed_and_widened(catalog):
    narrow = [
        {"a": pa.array([n], pa.int32()), "b": pa.array([n + 0.1], pa.float32())} for n in (-5, 5)
    ]
    table = table_of(catalog, *narrow)
    with table.update_schema() as schema:
        schema.update_column("a", types.LongType()).update_column("b", types.DoubleType())
    for old, new in ("at", "ba", "tb"):
        table.update_schema().rename_column(old, new).commit()
    assert opened_rows(table, "b < 0")["b"].to_list() == [-5]
    assert len(opened_rows(table, pl.col("a") <= float(np.float32(5.1)))) == 2


def test_a_partition_of_only_some_specs_skips_the_files_that_have_it(catalog):
    unmeasured = {"write.metadata.metrics.default": "none"}
    table = table_of(catalog, {"k": ["a", "b"]}, properties=unmeasured)
    table.update_spec().add_identity("k").commit()
    table.append(pa.table({"k": ["a", "b", "c"]}))
    assert sorted(opened_rows(table, "k = 'b'")["k"]) == ["a", "b", "b"]


def test_partitions_follow_columns_that_swap_names(catalog):
    rows = {"a": ["p", "q"], "b": ["q", "p"], "n": [1, 2]}
    table = catalog.create_table("db.t", pa.table(rows).schema)
    with table.update_spec() as spec:
        spec.add_field("a", "identity", "first").add_field("b", "bucket[64]", "second")
    table.append(pa.table(rows))
    for old, new in ("at", "ba", "tb"):
        table.update_schema().rename_column(old, new).commit()
    assert opened_rows(table, "a = 'q'").rows() == opened_rows(table, "b = 'p'").rows()
    assert opened_rows(table, "a = 'q'").to_dicts() == [{"b": "p", "a": "q", "n": 1}]
