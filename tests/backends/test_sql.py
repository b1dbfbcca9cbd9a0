"""Exported SQL, run on real databases, beside the Polars plan."""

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
        assert set(plain.output_columns) <= set(
            sqlglot.parse_one(plain.to_sql("a.b", dialect), dialect).named_selects
        )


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
    query = ss.fit(pl.DataFrame({"c": CONTROLS}), ss.Ordinal("c")).to_sql("t", dialect)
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
