"""`drift` flags text that a transform can no longer read as numbers or dates."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import fit

RANDOM, ROWS = np.random.default_rng(0), 3_000
DATA = pl.DataFrame(
    {
        "day": [date(2024, 1, 1) + timedelta(row // 50) for row in range(ROWS)],
        "price": pl.Series(RANDOM.lognormal(6, 1, ROWS).round(2)).scatter(range(0, ROWS, 20), None),
        "born": pl.Series(RANDOM.integers(0, 12_000, ROWS)).cast(pl.Date),
    }
)
WRITTEN = {"price": pl.format("${}", "price"), "born": pl.col("born").dt.strftime("%d %b %Y")}
REWRITTEN = {"price": pl.format("€{}", "price"), "born": pl.col("born").dt.strftime("%m/%d/%Y")}


@pytest.mark.parametrize("time", [None, "day"])
@pytest.mark.parametrize(
    ("column", "steps"),
    [
        ("price", ss.Auto(model="tree")),
        ("price", [ss.Number("price", invalid="null"), ss.Standard("price")]),
        ("price", ss.Standard("price")),
        ("born", ss.Auto(model="linear")),
        ("born", [ss.Dates("born", parts="year"), ss.Standard("born_year")]),
    ],
    ids=repr,
)
def test_another_currency_or_format_is_drift(column, steps, time, tmp_path):
    fit(DATA[:2400].with_columns(**WRITTEN), steps, time=time).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    for spelling, has_drifted in (WRITTEN, False), (REWRITTEN, True):
        found = scaler.drift(DATA[2400:].with_columns(**WRITTEN | {column: spelling[column]}))
        assert found.filter(column=column)["drifted"].item() == has_drifted
