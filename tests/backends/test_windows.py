"""Windows and lags in exported SQL, beside a plain loop over the rows."""

from datetime import datetime, timedelta

import duckdb
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import streamscale as ss
from tests.support import fit

STATS = {"count": len, "sum": sum, "mean": np.mean, "std": np.std, "min": min, "max": max}
TIMES = {
    "timestamps": pl.col("t"),
    "zoned": pl.col("t").dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Paris"),
    "dates": pl.col("t").dt.date(),
    "seconds": pl.col("t").dt.epoch("s"),
    "float seconds": (pl.col("t").dt.epoch("s") + 0.25).fill_null(np.nan),
}


def log():
    """Rows in no order, with equal times, gaps in every column, and a run of equal values."""
    random = np.random.default_rng(0)
    days = random.integers(0, 25, 160).tolist()
    values = random.choice([0.1, 0.1, 0.1, 2.5, -7.0, np.nan, np.inf], 160) + 1e3
    data = pl.DataFrame(
        {
            "t": [datetime(2024, 3, 15) + timedelta(day) for day in days],
            "day": days,
            "k": random.choice(["a", "b", "c"], 160),
            "x": values,
            "y": random.random(160) < 0.4,
        }
    )
    timeless, gaps = pl.Series(random.random(160) < 0.1), pl.Series(random.random(160) < 0.2)
    return data.with_columns(
        pl.when(~timeless).then(pl.col("t", "day")),
        pl.when(~gaps).then("k"),
        pl.when(~gaps.reverse()).then("x"),
    ).with_row_index("row")


def past_of(rows, row, delay, over=np.inf):
    earlier = (
        other
        for other in rows
        if other["day"] is not None and other["k"] == row["k"]
        if row["day"] - delay - over <= other["day"] < row["day"] - delay
    )
    return sorted(earlier, key=lambda other: other["day"])


def expected(rows, row):
    found = {}
    for name, over in {"3d": 3, "all": np.inf}.items():
        values = [r["x"] for r in past_of(rows, row, 1, over) if np.isfinite(r["x"] or np.nan)]
        for stat, function in STATS.items():
            if values or stat in ("count", "sum"):
                found[f"x_{stat}_{name}_by_k"] = function(values)
        if len(set(values)) > 1 and row["x"] is not None:
            found[f"x_zscore_{name}_by_k"] = (row["x"] - np.mean(values)) / np.std(values)
    if labels := [r["y"] for r in past_of(rows, row, 2, 7)]:
        found["y_mean_7d_by_k"] = np.mean(labels)
    for n in (1, 3):
        if len(past := past_of(rows, row, 1)) >= n:
            earlier = past[-n]
            found[f"row_lag{n}_by_k"] = earlier["row"]
            found[f"t_lag{n}_by_k"] = (row["day"] - earlier["day"]) * 86_400
    return found


@pytest.mark.parametrize("time", TIMES)
def test_window_functions_give_each_rows_past(database, time):
    (dialect, run), data = database, log().with_columns(TIMES[time])
    steps = [
        ss.Window("x", by="k", over=["3d", "all"], stats=[*STATS, "zscore"], delay="1d"),
        ss.Window("y", by="k"),
        ss.Lag("row", "t", by="k", n=[1, 3], delay="1d"),
        ss.Target("day", target="y"),
    ]
    scaler = fit(data, steps, time="t", label_delay="2d").drop("day")
    if dialect == "sqlite":
        with pytest.raises(ss.UsageError, match=r"window step on 'x'.*not for sqlite"):
            scaler.to_sql("log", dialect)
        return
    names, found = run(scaler, data.drop("day"))
    rows = data.to_dicts()
    wanted = [{} if row["day"] is None else expected(rows, row) for row in rows]
    assert len(scaler.output_columns) == 19
    for name in scaler.output_columns:
        column = np.array([row[names.index(name)] for row in found], float)
        right = np.array([row.get(name) for row in wanted], float)
        assert_allclose(column, right, rtol=1e-9, atol=1e-9, err_msg=name)


def test_pytorch_refuses_by_name():
    pytest.importorskip("torch")
    with pytest.raises(ss.UsageError, match=r"lag step on 'x' .* PyTorch: it reads earlier"):
        fit(log(), ss.Lag("x"), time="t").to_torch()


def test_other_exports_refuse_by_name():
    scaler = fit(log(), [ss.Lag("x"), ss.Standard("day")], time="t")
    with pytest.raises(ss.UsageError, match=r"lag step on 'x' .* ONNX: it reads earlier"):
        scaler.to_onnx()
    assert [x.name for x in scaler.select("day").to_onnx().graph.input] == ["day"]
    written = fit(log().with_columns(pl.col("t").cast(pl.String)), ss.Lag("x"), time="t")
    with pytest.raises(ss.UsageError, match=r"lag step on 'x'.*'t' is text"):
        written.to_sql("log")


@pytest.mark.parametrize("step", [ss.Window("x", by="k", over="3d"), ss.Lag("x", by="k")], ids=repr)
def test_duckdb_keeps_the_order_of_the_rows(step):
    rows = log().with_row_index("place")
    found = duckdb.sql(fit(rows, step, time="t").to_sql("rows", "duckdb")).pl()
    assert found["place"].equals(rows["place"])
