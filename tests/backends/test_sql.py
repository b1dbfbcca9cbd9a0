"""Exported SQL, run on real databases, beside the Polars plan."""

import math
from datetime import date

import duckdb
import polars as pl
import pytest
import sqlglot

import streamscale as ss
from streamscale.backends import sql
from tests.backends.cases import CONTROLS, OTHER_TYPES, assert_close


def test_sql_agrees(case, database):
    (scaler, data, expected), (dialect, run) = case, database
    names, rows = run(scaler, data)
    assert names == expected.columns
    assert_close(zip(*rows, strict=True), expected, nan_is_null=dialect == "sqlite")


def test_sql_looks_up_other_types_and_a_thousand_quantiles(database):
    data = OTHER_TYPES.with_columns(x=pl.Series([0.5, 900.25, 1e4]))
    train = pl.concat([data[:2]] * 500).with_columns(x=pl.int_range(1000) * 1.0)
    scaler = ss.fit(train, [ss.Ordinal("d", "b", "m", "id"), ss.Quantile("x", output="normal")])
    assert_close(
        zip(*database[1](scaler, data)[1], strict=True), scaler.transform(data), nan_is_null=False
    )


def test_other_dialects_parse(case):
    for dialect in sorted(sql.LIMITS.keys() - {"duckdb", "sqlite", "postgres"}):
        plain = case[0].select([name for name in case[0].input_columns if "\\" not in name][:9])
        found = sqlglot.parse_one(plain.to_sql('a."b"', dialect), dialect).named_selects
        assert set(map(sql.Names('"b"', dialect).of, plain.output_columns)) <= set(found)


def test_control_characters_are_spelt_out_and_mean_the_same(database):
    dialect, run = database
    data = pl.DataFrame({"c": CONTROLS, "d": CONTROLS, CONTROLS[1]: CONTROLS}).with_row_index("row")
    steps = [ss.OneHot("c"), ss.Impute("d", strategy="constant", value=CONTROLS[0])]
    scaler = ss.fit(data, [*steps, ss.Ordinal(CONTROLS[1])])
    data = data.with_columns(d=pl.col("d").shift())
    names, rows = run(scaler, data)
    assert (names, rows) == (scaler.transform(data).columns, scaler.transform(data).rows())
    assert dialect != "postgres" or scaler.to_sql("t", dialect).replace("\n", "").isprintable()


@pytest.mark.parametrize("dialect", sql.LIMITS)
def test_every_dialect_spells_out_control_characters_in_text(dialect):
    query = ss.fit(pl.DataFrame({"c": CONTROLS}), ss.Ordinal("c")).to_sql('"t"', dialect)
    assert query.replace("\n", "").isprintable()
    assert sqlglot.parse_one(query, dialect).named_selects == ["c"]


def test_text_that_spells_nan_or_infinity_is_not_zero(database):
    data = pl.DataFrame({"x": ["1.5", "?", " -2e3", "nan", "inf", "-Infinity"]}).with_row_index()
    scaler = ss.fit(data[:3], [ss.Missing("x", values=["?"]), ss.MaxAbs("x")])
    found = zip(*database[1](scaler, data)[1], strict=True)
    assert_close(found, scaler.transform(data), nan_is_null=database[0] == "sqlite")


def test_limits_of_sql():
    with pytest.raises(ss.UsageError, match=r"ordinal step.*10,001 entries"):
        ss.fit(pl.DataFrame({"x": range(10_001)}), ss.Ordinal("x")).to_sql("t")
    scaler = ss.fit(pl.DataFrame({"x": ["a" * 70]}), ss.OneHot())
    with pytest.raises(ss.UsageError, match="postgres cannot hold the name"):
        scaler.to_sql("t", "postgres")
    with pytest.raises(ss.UsageError, match="Did you mean 'duckdb'"):
        scaler.to_sql("t", "duck")


def test_names_that_bigquery_forbids_get_underscores():
    data = pl.DataFrame({"city": ["St. Louis", "Zürich & co", "a\tb"], "cost ($)": [1, 2, 3]})
    query = ss.fit(data, [ss.OneHot("city"), ss.MinMax("cost ($)")]).to_sql("t", "bigquery")
    tree = sqlglot.parse_one(query, "bigquery")
    assert tree.named_selects == ["city_St_ Louis", "city_Zürich & co", "city_a_b", "cost ___"]
    assert "$" not in query
    with pytest.raises(ss.UsageError, match="bigquery takes them for one"):
        ss.fit(pl.DataFrame({"c": ["a.b", "a/b"]}), ss.OneHot()).to_sql("t", "bigquery")
    with pytest.raises(ss.UsageError, match="bigquery cannot hold the name '_partition'"):
        ss.fit(pl.DataFrame({"_partition": [1], "x": [1]}), ss.MaxAbs("x")).to_sql("t", "bigquery")


@pytest.mark.parametrize(
    ("table", "found", "names"),
    [
        ("sales.trips", '"SALES"."TRIPS"', ["FARE", "tip %"]),
        ('sales."trips"', '"SALES"."trips"', ["fare", "tip %"]),
    ],
)
def test_snowflake_has_capitals_unless_the_table_is_quoted(table, found, names):
    data = pl.DataFrame({"fare": [1, 2], "tip %": [3, 4]})
    query = ss.fit(data, ss.MinMax("fare")).to_sql(table, "snowflake")
    assert f"FROM {found}" in query and f'"t"."{names[0]}"' in query
    assert sqlglot.parse_one(query, "snowflake").named_selects == names


@pytest.mark.parametrize("dialect", ["bigquery", "databricks", "redshift", "snowflake"])
def test_dates_and_long_tables_parse(dialect):
    t = pl.datetime_range(date(2024, 1, 1), date(2024, 4, 9), eager=True)
    zoned = t.dt.replace_time_zone("Asia/Tokyo")
    data = pl.DataFrame({"t": t, "z": zoned, "c": t.cast(pl.String), "x": range(100)})
    scaler = ss.fit(data, [ss.Dates("t", "z"), ss.Ordinal("c"), ss.Quantile("x")])
    query = scaler.to_sql("t", dialect)
    assert query.count("LEFT JOIN") == 2 and "'Asia/Tokyo'" in query
    assert len(sqlglot.parse_one(query, dialect).selects) == 12


def test_a_query_that_is_too_long_or_joins_too_much_is_refused():
    scaler = ss.fit(pl.DataFrame({"c": [f"{n:01000}" for n in range(1100)]}), ss.Ordinal("c"))
    for dialect in ("trino", "bigquery"):
        with pytest.raises(ss.UsageError, match=f"bytes, and {dialect} takes 1,0"):
            scaler.to_sql("t", dialect)
    data = pl.DataFrame({f"c{n}": range(65) for n in range(71)})
    with pytest.raises(ss.UsageError, match="join 71 tables"):
        ss.fit(data, ss.Ordinal(*data.columns)).to_sql("t", "trino")


def test_steps_take_turns_if_together_they_are_too_wide(database, monkeypatch):
    dialect, run = database
    monkeypatch.setitem(sql.LIMITS, dialect, sql.LIMITS[dialect]._replace(columns=30))
    data = pl.DataFrame({f"x{n}": [0.0, n + 1, -2.5] for n in range(10)}).with_row_index()
    scaler = ss.fit(data, ss.Log(*data.columns[1:]))
    selects = sqlglot.parse_one(scaler.to_sql("t", dialect), dialect).find_all(sqlglot.exp.Select)
    assert max(len(select.selects) for select in selects) <= 30
    found = zip(*run(scaler, data)[1], strict=True)
    assert_close(found, scaler.transform(data), nan_is_null=False)


def test_duckdb_keeps_the_order_of_rows_through_a_join():
    data = pl.DataFrame({"c": [n * 37 % 200 for n in range(500)]})
    scaler = ss.fit(data[:100], ss.Ordinal("c"))
    assert duckdb.sql(scaler.to_sql("data")).pl().rows() == scaler.transform(data).rows()


def test_logarithms_of_every_size_are_right_to_the_last_bit(database):
    x = [0.0, 1e-300, *(1.7**n for n in range(-70, 90)), 2.0**53, 1.7e308]
    data = pl.DataFrame({"x": x}).with_row_index()
    _, rows = database[1](ss.fit(data, ss.Log("x")), data)
    assert [row[1] for row in rows] == pytest.approx(list(map(math.log1p, x)), rel=3e-16, abs=0)
