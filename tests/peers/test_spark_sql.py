"""Exported SQL, run on Spark, beside the Polars plan."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.backends.cases import CONTROLS, Formulas, assert_close
from tests.backends.conftest import case  # noqa: F401
from tests.backends.test_engines import (  # noqa: F401
    agrees,
    some_flights,
    test_a_fixed_offset,
    test_auto_on_the_flights,
    test_logarithms_of_a_narrow_spread,
    test_parts_of_dates,
    test_times_of_day_and_durations,
)
from tests.support import fit, put


@pytest.fixture
def engine(spark, tmp_path):
    def run(scaler, data):
        path = put(tmp_path / "data.parquet", data)
        spark.read.parquet(str(path)).createOrReplaceTempView("data")
        result = spark.sql(scaler.to_sql("data", "spark"))
        return result.columns, sorted(result.collect(), key=lambda row: row[0])

    return "spark", run


@pytest.fixture
def check(spark, tmp_path):
    def compare(scaler, data, dialect="spark"):
        path = put(tmp_path / "data.parquet", data)
        spark.read.parquet(str(path)).createOrReplaceTempView("data")
        result = spark.sql(scaler.to_sql("data", dialect))
        expected = scaler.transform(data, training=False)
        assert result.columns == expected.columns
        rows = sorted(result.collect(), key=lambda row: row[0])
        assert_close(zip(*rows, strict=True), expected, nan_is_null=False)

    return compare


@pytest.mark.parametrize("case", [0], indirect=True)
def test_every_step_agrees(case, check):  # noqa: F811
    check(*case[:2])


@pytest.mark.parametrize("dialect", ["spark", "databricks"])
def test_text_stays_text(dialect, check):
    words = ["${x}", "${env:HOME}", "$${x}", "\\${x}'", "${", "}", "$x", ":x", "\\u0041", "a`b"]
    words += ["\a\b\f\v\x1a", "\r\n\t", "\\%_", "😀", ""]
    data = pl.DataFrame({"c": words, "${x}": words, "kept ${x}": words, "d": words})
    data = data.with_row_index().with_columns(x=pl.col("index") * 1.5)
    steps = [ss.Standard("x", by="${x}"), ss.OneHot("c"), ss.Ordinal("${x}")]
    steps += [ss.Impute("d", strategy="constant", value="${x}")]
    check(
        fit(data, steps),
        pl.concat([data, data.clear(1).with_columns(index=99)], how="vertical_relaxed"),
        dialect,
    )


@pytest.mark.parametrize("dialect", ["spark", "databricks"])
def test_five_thousand_categories_and_groups(dialect, check):
    n = pl.col("index").cast(pl.Int64) // 2
    data = pl.DataFrame({"x": np.random.default_rng(0).normal(size=10_020)}).with_row_index()
    data = data.with_columns(
        c=pl.when(n > 0).then(pl.format("${{x}} {}", n)), k=pl.when(n != 1).then(n % 3)
    )
    steps = [ss.Standard("x", by=["c", "k"]), ss.Ordinal("c", missing_value=-2)]
    check(fit(data[:10_000], steps), data, dialect)


def test_every_operator_of_a_formula_agrees(check):
    values = pl.DataFrame({"a": [-2.5, 0.0, 0.3, 2.0, np.inf, -np.inf, np.nan, None]})
    data = values.join(values.select(b="a"), how="cross").with_row_index()
    check(fit(data, [ss.Derive(low="floor(a * 1e30)"), Formulas("a", "b")]), data)


def test_long_tables_of_other_types(check):
    n = np.arange(300)
    data = pl.DataFrame(
        {
            "real": [np.nan, None, -0.0, np.inf, *n[4:] / 10],
            "single": pl.Series(n / 10, dtype=pl.Float32),
            "id": np.where(n % 2, n + 2**60, -n),
            "day": [date(2024, 1, 1) + timedelta(int(days)) for days in n],
            "price": [Decimal(int(cents)).scaleb(-2) for cents in n * 7],
        }
    )
    keys = data.columns
    data = pl.concat([data, data]).with_row_index().with_columns(x=pl.col("index") ** 1.5)
    steps = [ss.MinMax("x", by=["real", "day"]), ss.Ordinal(*keys, unknown_value=None)]
    check(fit(data.filter(pl.col("index") % 300 < 250), steps), data)


def test_a_thousand_indicators_and_quantiles(check):
    data = pl.DataFrame({"x": np.arange(2000) ** 1.5}).with_row_index()
    data = data.with_columns(c=pl.col("index") % 999, bin=pl.col("x"))
    steps = [ss.OneHot("c"), ss.Quantile("x", output="normal"), ss.Bins("bin", n_bins=1000)]
    check(fit(data, steps), data[::20])


def test_control_characters_are_spelt_out(check):
    data = pl.DataFrame({"c": CONTROLS, CONTROLS[0]: CONTROLS}).with_row_index()
    scaler = fit(data, [ss.OneHot("c"), ss.Ordinal(CONTROLS[0])])
    check(scaler, data)
    assert scaler.to_sql("data", "spark").replace("\n", "").isprintable()
