"""A DuckDB relation is a source that can be read again, and `transform` gives one back."""

import gc
import tempfile

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss

ROWS = 70_000


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        connection.sql(
            f"""CREATE TABLE sales AS SELECT range id, exp(range / 2e4) "net.""x",
            's' || range % 7 shop, (range * 7919) % 101 y FROM range({ROWS})"""
        )
        yield connection


def test_a_fit_of_several_passes(connection):
    query = connection.sql("FROM sales ORDER BY random()")
    scaler = ss.fit(query, [ss.Robust('net."x'), ss.Ordinal("shop")], exact=True)
    low, middle, high = np.quantile(np.exp(np.arange(ROWS) / 2e4), [0.25, 0.5, 0.75])
    assert scaler.passes > 1 and scaler.rows == ROWS
    assert scaler.params.select("center", "scale").row(0) == pytest.approx((middle, high - low))
    assert connection.sql("SELECT 1").fetchall() == [(1,)]  # No result was left open.


@pytest.mark.parametrize(
    "steps",
    [ss.Auto(model="linear", target="y"), ss.Target("shop", target="y"), ss.Lag("y", by="shop")],
    ids=repr,
)
def test_transform_gives_a_relation_of_the_same_connection(connection, steps):
    query = connection.sql("FROM sales WHERE id < 3000 ORDER BY y, id")
    scaler = ss.fit(query, steps, time="id")
    made, expected = scaler.transform(query), scaler.transform(query.pl())
    assert_frame_equal(made.pl(), expected)
    made.create("features")
    assert_frame_equal(connection.table("features").pl(), expected)


def test_columns_that_pass_through_keep_their_types_and_values(connection):
    query = connection.sql(
        """SELECT id, 5::HUGEINT wide, 'a'::ENUM('b', 'a') kind, '[1]'::JSON "select",
        '00000000-0000-0000-0000-000000000007'::UUID u, '12:00:00+05'::TIMETZ noon, '101'::BIT bits,
        INTERVAL 3 MONTH term, {'a': [1]} nest, TIMESTAMPTZ '2024-01-01 00:00+02' t,
        7::UHUGEINT u128, 9::BIGNUM big FROM sales WHERE id < 3"""
    )
    made = ss.fit(query, ss.MinMax("id")).transform(query)
    assert made.types[1:] == query.types[1:]
    texts = "COLUMNS(* EXCLUDE id)::VARCHAR"
    assert made.project(texts).fetchall() == query.project(texts).fetchall()
    assert made.project("id").fetchall() == [(0,), (0.5,), (1,)]


def test_the_temporary_file_goes_with_the_last_relation(connection, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sales = connection.table("sales")
    derived = ss.fit(sales, ss.MinMax("id")).transform(sales).aggregate("max(id), count(*)")
    gc.collect()
    assert derived.fetchall() == [(1, ROWS)] and any(tmp_path.iterdir())
    del derived
    gc.collect()
    assert not any(tmp_path.iterdir())


def test_a_relation_over_a_stream_loses_no_row(connection):
    def over_a_stream():
        frame = pl.DataFrame({"x": np.arange(ROWS), "shop": ["a", "b"] * (ROWS // 2)})
        return connection.from_arrow(frame.to_arrow().to_reader(1000))

    scaler = ss.fit(over_a_stream(), ss.Auto())
    assert scaler.rows == ROWS and len(scaler.transform(over_a_stream())) == ROWS
    with pytest.raises((ss.StreamscaleError, duckdb.Error)):
        ss.fit(over_a_stream(), ss.Robust("x"), exact=True)


def test_shards_need_an_order(connection):
    scaler, scan = ss.fit(pl.DataFrame({"y": [0, 1]}), ss.MinMax()), connection.sql("FROM sales")
    shards = (scaler.batches(scan.filter("id % 2 = 0"), 9000, shard=(n, 2)) for n in range(2))
    ids = pl.concat(batch["id"] for shard in shards for batch in shard)
    assert sorted(ids) == list(range(0, ROWS, 2))
    with pytest.raises(ss.UsageError, match="shards would lose"):
        scaler.batches(scan.distinct(), 10, shard=(0, 2))
