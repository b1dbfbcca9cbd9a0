"""Dates, long tables and wide queries, on every database that the tests can start."""

import runpy
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.graph.dates import PARTS
from tests.backends import engines
from tests.backends.cases import assert_close, narrow_logs
from tests.support import fit


@pytest.fixture
def agrees(engine):
    def check(scaler, data, **types):
        dialect, run = engine
        expected = scaler.transform(data, training=False)
        names, rows = run(scaler, data, **types)
        assert names == expected.columns
        assert len(rows) == len(data)
        found = dict(zip(names, zip(*rows, strict=True), strict=True))
        compared = expected.select(~pl.selectors.temporal())
        has_nan = dialect not in ("mysql", "sqlite")
        assert_close(map(found.get, compared.columns), compared, nan_is_null=not has_nan)

    return check


@pytest.mark.parametrize("case", [0], indirect=True)
def test_every_step_agrees_on_trino(case, trino):
    scaler, data, expected = case
    names, rows = engines.run(trino, "trino", scaler, data)
    assert names == expected.columns
    assert_close(zip(*rows, strict=True), expected, nan_is_null=False)


def moments():
    seconds = np.random.default_rng(0).integers(-2 * 10**9, 4 * 10**9, 40).tolist()
    found = [datetime(1970, 1, 1) + timedelta(seconds=n + 0.25) for n in seconds]
    found += [datetime(2000, 2, 29), datetime(1900, 3, 1, 12), datetime(1969, 12, 31, 23, 59, 59)]
    # The clocks of Paris jump at these two, and those of Tokyo once skipped the third.
    jumps = [datetime(2024, 3, 31, 1), datetime(2024, 10, 27, 1), datetime(1950, 5, 7, 0, 30)]
    found += [jump - timedelta(microseconds=n) for jump in jumps for n in (0, 1)]
    return pl.Series([*found, None])


def test_parts_of_dates(agrees):
    t = moments()
    utc = t.dt.replace_time_zone("UTC")
    columns = {"t": t, "d": t.dt.date(), "utc": utc, "number": t.dt.epoch("ms") / 1000}
    columns |= {"paris": utc.dt.convert_time_zone("Europe/Paris")}
    columns |= {"last": t.clone().scatter(0, datetime.max)}
    data = pl.DataFrame(columns).with_row_index("row")
    steps = [ss.Dates("number", format="%s", parts=PARTS["date"]), ss.Dates(parts=PARTS["date"])]
    agrees(fit(data, steps), data)


def test_a_fixed_offset(agrees):
    data = pl.DataFrame({"t": moments().dt.replace_time_zone("UTC")}).with_row_index("row")
    table = data.to_arrow()
    table = table.set_column(1, "t", table["t"].cast(pa.timestamp("us", "-03:30")))
    agrees(ss.fit(table, ss.Dates("t", parts=PARTS["date"])), data)


@pytest.mark.parametrize(
    ("kind", "lacking"), [("time", ["spark"]), ("duration", ["mysql", "spark", "sqlite"])]
)
def test_times_of_day_and_durations(engine, agrees, kind, lacking):
    t = moments()
    x = t.dt.time() if kind == "time" else t.dt.truncate("1ms") - t.reverse().dt.truncate("1s")
    data = pl.DataFrame({"x": x}).with_row_index("row")
    scaler = fit(data, ss.Dates("x", parts=PARTS[kind]))
    if engine[0] in lacking:
        with pytest.raises(ss.UsageError, match=f"dates step on 'x'.*no one type for a {kind}"):
            scaler.to_sql("t", engine[0])
    else:
        agrees(scaler, data)


@pytest.fixture(scope="module")
def some_flights():
    flights = runpy.run_path(Path(__file__).parents[2] / "datasets/flights.py")
    return flights["read"]().gather_every(17).with_row_index("row")


@pytest.mark.parametrize("model", [None, "linear", "tree", "embedding"])
def test_auto_on_the_flights(agrees, some_flights, model):
    step = ss.Auto(model=model, target="arr_delay") if model else ss.Auto()
    scaler = fit(some_flights[100:], step, exclude=["row"])
    has_gaps = pl.any_horizontal(pl.all().is_null()) & (pl.col("row") % 40 == 0)
    agrees(scaler, some_flights.filter(has_gaps | (pl.col("row") % 500 < 1) | (pl.col("row") < 9)))


def test_five_thousand_categories_and_groups(agrees):
    n = pl.col("row").cast(pl.Int64) // 2
    data = pl.DataFrame({"x": np.random.default_rng(0).normal(size=10_020)}).with_row_index("row")
    data = data.with_columns(
        c=pl.when(n > 0).then(pl.format("it's\n{}\\", n)), k=pl.when(n != 1).then(n % 3)
    )
    data = data.with_columns(y=pl.when(pl.col("row") % 3 > 0).then("x"))
    groups = {"by": ["c", "k"], "min_group_size": 1}
    steps = [
        ss.Standard("x", **groups),
        ss.Impute("y", **groups),
        ss.Ordinal("c", missing_value=-2),
    ]
    agrees(fit(data[:10_000], steps), pl.concat([data[:30], data[30:9_990:97], data[9_990:]]))


def test_long_tables_of_other_types(engine, agrees):
    n = np.arange(300)
    odd = [1e300, None, -0.0, 1e-300] if engine[0] == "mysql" else [np.nan, None, -0.0, np.inf]
    data = pl.DataFrame(
        {
            "real": [*odd, *n[4:] / 10],
            "single": pl.Series(n / 10, dtype=pl.Float32),
            "id": np.where(n % 2, n + 2**60, -n),
            "day": [date(2024, 1, 1) + timedelta(int(days)) for days in n],
            "price": [Decimal(int(cents)).scaleb(-2) for cents in n * 7],
            "flag": [None, *(n[1:] % 2 == 0).tolist()],
        }
    )
    keys = data.columns
    data = pl.concat([data, data]).with_row_index("row").with_columns(x=pl.col("row") ** 1.5)
    data = data.with_columns(word=pl.when(pl.col("row") < 300).then(pl.format("w{}", "row")))
    steps = [ss.MinMax("x", by=["real", "day", "flag"], min_group_size=1)]
    steps += [ss.Impute("word", strategy="most_frequent", by="id", min_group_size=1)]
    steps += [ss.Ordinal(*keys, unknown_value=None)]
    agrees(fit(data.filter(pl.col("row") % 300 < 250), steps), data)


def test_a_loose_collation_joins_no_row_twice(engine, agrees):
    loose = {"duckdb": "NOCASE", "sqlite": "NOCASE", "mysql": "utf8mb4_general_ci"}.get(engine[0])
    words = [form.format(n) for n in range(40) for form in ("a{}", "A{}", "á{} ")]
    data = pl.DataFrame({"c": words}).with_row_index("row")
    agrees(fit(data, ss.Ordinal("c")), data, **{"c": f"TEXT COLLATE {loose}"} if loose else {})


def test_a_thousand_quantiles_and_bins(engine, agrees):
    random = np.random.default_rng(0)
    x = random.normal(size=3000)
    train = pl.DataFrame(
        {"a": x, "ties": (x * 40).round(), "b": np.exp(x), "bin": (x * 90).round()}
    )
    steps = [ss.Quantile("a", "ties"), ss.Quantile("b", output="normal")]
    scaler = fit(train.with_row_index("row"), [*steps, ss.Bins("bin", n_bins=1000)])
    odd = [None, -1e9, 1e9, 0.5] + [np.nan, np.inf, -np.inf] * (engine[0] != "mysql")
    parts = [train[:60], train.min(), train.max(), pl.DataFrame(dict.fromkeys(train.columns, odd))]
    agrees(scaler, pl.concat(parts).with_row_index("row"))


def test_more_tables_than_one_select_can_join(agrees):
    data = pl.DataFrame({f"c{n}": np.arange(70) * (n + 1) for n in range(66)})
    scaler = fit(data.with_row_index("row"), ss.Ordinal(*data.columns))
    agrees(scaler, (data[::9] * 2).with_row_index("row"))


def test_six_hundred_columns(agrees):
    data = pl.DataFrame(np.random.default_rng(0).normal(size=(5, 600)))
    steps = [ss.Impute(*data.columns), ss.Standard(*data.columns)]
    data = pl.concat([data, data.clear(1)]).with_row_index("row")
    agrees(fit(data, steps), data)


def test_logarithms_of_a_narrow_spread(agrees):
    agrees(*narrow_logs(1000))
