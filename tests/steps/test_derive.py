"""Derived columns, against DuckDB's value of the same SQL."""

from datetime import datetime, timedelta

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import streamscale as ss

EXPRESSIONS = [
    "fare",
    "fare / miles",
    "-sqrt(miles) + ln(miles) * 2 ^ riders",
    "riders / 2",
    "(riders - 3) % 2",
    "round(fare, 1) + floor(fare) + log(miles)",
    "coalesce(fare, riders, 0)",
    "greatest(fare, miles)",
    "nullif(riders, 2)",
    "fare IS NULL OR riders BETWEEN 2 AND 3",
    "CASE WHEN fare > 10 THEN 'dear' WHEN zone IN ('Soho', 'x') THEN zone END",
    "zone NOT LIKE '%o'",
    "upper(left(zone, 2)) || '-' || riders",
    "split_part(zone, ' ', 2)",
    "length(zone)",
    "CAST(fare AS INT)",
    "TRY_CAST(zone AS DOUBLE)",
    'epoch("end" - start)',
    "datediff('hour', start, \"end\")",
    "isodow(start) + hour(start)",
    "start >= '2024-02-01'",
]


@pytest.fixture(scope="module")
def trips():
    rng, rows = np.random.default_rng(0), 400
    start = [datetime(2024, 1, 1) + timedelta(minutes=int(n)) for n in rng.integers(0, 10**5, rows)]
    frame = pl.DataFrame(
        {
            "fare": rng.exponential(10, rows),
            "miles": rng.uniform(0.1, 9, rows),
            "riders": rng.integers(1, 5, rows),
            "zone": rng.choice(["Soho", "East Village", "O'Hare", "12.5"], rows),
            "start": start,
        }
    ).with_columns(end=pl.col("start") + pl.duration(minutes=pl.col("miles") * 20))
    return frame.select(x.scatter(np.unique(rng.integers(0, rows, 20)), None) for x in frame)


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_duckdb(trips, text, tmp_path):
    ss.fit(trips, ss.Derive(new=text)).save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler")
    with duckdb.connect() as database:
        database.register("trips", trips)
        expected = database.sql(f"SELECT {text} AS new FROM trips").pl()["new"]
    output = scaler.transform(trips)
    assert_frame_equal(output.drop("new"), trips)
    assert_series_equal(output["new"], expected, check_dtypes=False, rel_tol=1e-12)
    rows = [scaler.transform_row(row)["new"] for row in trips.head(60).iter_rows(named=True)]
    assert rows == output["new"].head(60).to_list()


@pytest.mark.parametrize(
    "text", ["avg(fare)", "(SELECT 1)", "lag(fare) OVER ()", "fare * random()", "fare +", "1", 2]
)
def test_only_row_wise_expressions_are_taken(text):
    with pytest.raises(ss.UsageError, match="'new'"):
        ss.Derive(new=text)


def test_auto_takes_a_derived_column_as_a_feature(trips):
    data = trips.select("fare", "miles", y=pl.col("riders").fill_null(1))
    auto = ss.Auto(model="linear", target="y")
    derived = ss.fit(data, [ss.Derive(per_mile="fare / miles"), auto]).transform(data)
    given = data.with_columns(per_mile=pl.col("fare") / pl.col("miles"))
    assert_frame_equal(derived, ss.fit(given, auto).transform(given), check_column_order=False)


def test_plain_auto_still_scales_what_an_expression_reads(trips):
    data = trips.select("fare", "miles")
    output = ss.fit(data, [ss.Derive(per_mile="fare / miles"), ss.Auto()]).transform(data)
    assert_frame_equal(output.drop("per_mile"), ss.fit(data).transform(data))


def test_an_excluded_column_may_be_read(trips):
    steps = [ss.Derive(per_mile="fare / miles"), ss.Auto(model="tree")]
    scaler = ss.fit(trips.select("fare", "miles"), steps, exclude=["fare"])
    assert set(scaler.output_columns) == {"miles", "per_mile"}


@pytest.mark.parametrize(
    "step", [ss.Target("zone", target="fare", fold_by="odd"), ss.Auto("odd")], ids=repr
)
def test_what_must_be_in_the_data_says_so(trips, step):
    with pytest.raises(ss.DataError, match="can name a column that a step makes"):
        ss.fit(trips, [ss.Derive(odd="riders % 2"), step])


@pytest.mark.parametrize("model", [None, "linear"])
def test_auto_must_come_after_what_reads_its_columns(trips, model):
    with pytest.raises(ss.UsageError, match=r"reads 'zone'.*Put it first"):
        ss.fit(trips, [ss.Auto(model=model), ss.Derive(size="length(zone)")])


@pytest.mark.parametrize(
    "step", [ss.Derive(x="fare / riders"), ss.Cross("zone", "riders")], ids=repr
)
def test_no_feature_is_made_of_the_target(trips, step):
    with pytest.raises(ss.UsageError, match="target 'riders', so it would leak"):
        ss.fit(trips, [step, ss.Auto(model="tree", target="riders")])


def test_a_remainder_by_zero_is_missing_in_sql_too():
    pairs = pl.DataFrame({"a": [7, 7], "b": [4, 0]})
    scaler = ss.fit(pairs, ss.Derive(rest="a % b"))
    with duckdb.connect() as database:
        database.register("pairs", pairs)
        exported = database.sql(scaler.to_sql("pairs", dialect="duckdb")).pl()
    assert exported["rest"].to_list() == scaler.transform(pairs)["rest"].to_list() == [3, None]


def test_show_gives_the_expressions_that_read_each_column(trips, cli, tmp_path):
    step = ss.Derive(half="fare / 2", quarter="half / 2", km="miles * 1.6")
    ss.fit(trips, step).save(tmp_path / "scaler")
    fare, miles = cli("show", tmp_path / "scaler")[1].splitlines()[1:3]
    assert fare.endswith("read for half = fare / 2; quarter = half / 2")
    assert miles.endswith("read for km = miles * 1.6")


def test_a_recipe_names_each_new_column(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        '[[step]]\nkind = "derive"\nhalf = "fare / 2"\nexpressions = { kind = "left(zone, 1)" }\n'
    )
    assert ss.read_recipe(tmp_path / "recipe.toml") == [
        ss.Derive(half="fare / 2", kind="left(zone, 1)")
    ]
