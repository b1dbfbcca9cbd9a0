"""A category for each combination of values."""

import sqlite3
from contextlib import closing
from itertools import product

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import LinearRegression

import streamscale as ss

TEXTS = [None, "", "a", "a_", "_a", "|", "a|", "|a", "\\", "\\|", "\\N", "N", "null", "'"]
DATA = pl.DataFrame(product(TEXTS, TEXTS, [-1, None], [True, None]), list("abnf"), orient="row")


def test_no_two_combinations_are_alike_by_any_route():
    scaler = ss.fit(DATA, ss.Cross("a", "b", "n", "f", name="all"))
    result = scaler.transform(DATA)
    assert_frame_equal(result.drop("all"), DATA)
    assert result["all"].drop_nulls().n_unique() == len(DATA)
    assert_frame_equal(scaler.transform(DATA.lazy()).collect(), result)
    assert [scaler.transform_row(row) for row in DATA.to_dicts()] == result.to_dicts()
    assert_frame_equal(duckdb.sql(scaler.to_sql("DATA")).pl(), result)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t (a TEXT, b TEXT, n REAL, f BOOLEAN)")
        database.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", DATA.rows())
        assert database.execute(scaler.to_sql("t", "sqlite")).fetchall() == result.rows()


def test_a_subclass_can_be_fitted():
    class Pair(ss.Cross):
        pass

    assert ss.fit(DATA, Pair("a", "b", name="both")).output_columns == ["both"]


def test_a_number_counts_by_value():
    scaler = ss.fit(pl.DataFrame({"a": ["x"], "n": [1]}), ss.Cross("a", "n"))
    later = pl.DataFrame({"a": "x", "n": [1.0, 1.5, float("nan")]})
    assert scaler.transform(later)["a_x_n"].to_list() == ["x|1", "x|1.5", "x|\\N"]
    assert scaler.transform_row({"a": "x", "n": 1.0})["a_x_n"] == "x|1"


@pytest.mark.parametrize("steps", [[ss.Auto()], [ss.OneHot(), ss.Standard()]])
def test_its_columns_stay_free_for_later_steps(steps):
    data = pl.DataFrame({"a": ["x", "y", "x"], "n": [2, 5, 2]})
    scaler = ss.fit(data, [ss.Cross("a", "n"), ss.Ordinal("a_x_n"), *steps])
    result = scaler.transform(data)
    assert_frame_equal(result.drop("a_x_n"), ss.fit(data, steps).transform(data))
    assert (result["a_x_n"].to_list(), scaler.passes) == ([0, 1, 0], 1)


def test_a_column_does_not_wait_for_the_one_that_it_is_crossed_with():
    data = pl.DataFrame({"a": [1, None], "b": [2, 5]})
    assert ss.fit(data, [ss.Impute("a"), ss.Cross("a", "b"), ss.Standard("b")]).passes == 1


def test_what_cannot_be_done_is_named():
    data = pl.DataFrame({"a": ["x"], "b": [0.5], "c": [1]})
    for step, words in [
        (ss.Cross("a"), "two columns"),
        (ss.Cross("a", "b", name="a"), "another name"),
        (ss.Cross("a", "b", name="c"), "'c'.*collides"),
    ]:
        with pytest.raises(ss.StreamscaleError, match=words):
            ss.fit(data, step)
    scaler = ss.fit(data, ss.Cross("a", "b"))
    for export in (scaler.to_onnx, lambda: scaler.to_sql("t")):
        with pytest.raises(ss.UsageError, match="cross step on 'a'"):
            export()


def test_a_linear_model_learns_what_only_the_pair_tells():
    data = pl.DataFrame([*product("pq", "uv")] * 25, ["a", "b"], orient="row")
    data = data.with_columns(
        y=((pl.col("a") == "p") ^ (pl.col("b") == "u")).cast(float)
    ).with_row_index()
    data = data.with_columns(pl.col("y") + np.random.default_rng(0).normal(0, 0.25, 100))
    for last in (ss.Auto(model="linear", target="y"), ss.Target("a_x_b", target="y")):
        scaler = ss.fit(data, [ss.Cross("a", "b"), last])
        features = scaler.transform(data, training=True)[scaler.output_columns]
        assert LinearRegression().fit(features, data["y"]).score(features, data["y"]) > 0.7
