"""Long columns are read in blocks, whose edges must not show in any result."""

from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.stats import batch, centroids
from tests.support import fit, param

ROWS = 9000
COLUMNS = {
    "float64": lambda r: pl.Series(1e9 + r.normal(size=ROWS)),
    "float32": lambda r: pl.Series(r.lognormal(size=ROWS), dtype=pl.Float32),
    "huge": lambda r: pl.Series(r.normal(size=ROWS) * 1e300),
    "spoiled": lambda r: pl.Series(r.normal(size=ROWS)).scatter([5, 4000], [np.nan, -np.inf]),
    "int8": lambda r: pl.Series(r.integers(-128, 128, ROWS), dtype=pl.Int8),
    "uint32": lambda r: pl.Series(r.integers(0, 2**32, ROWS), dtype=pl.UInt32),
    "rising": lambda r: pl.Series(np.arange(ROWS) * 2**30),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("step", [ss.Standard, ss.Robust, ss.MinMax])
def test_blocks_give_numpys_numbers_whatever_the_chunks(kind, step, monkeypatch):
    monkeypatch.setattr(batch, "_BLOCK", 700)
    # The first two blocks hold nothing but nulls.
    column = COLUMNS[kind](np.random.default_rng(0)).rename("x")
    column = pl.concat([column.clear(1500), column.scatter(range(100, ROWS, 37), None)])
    whole = column.rechunk().to_frame()
    chunked = pl.concat([whole[:1], whole[1:2345], whole[2345:]], rechunk=False)
    scaler = fit(chunked, step(), exact=True)
    assert scaler.params.equals(fit(whole, step(), exact=True).params)

    values = column.cast(pl.Float64).to_numpy()
    values = values[np.isfinite(values)]
    unit = 2.0**1000 if kind == "huge" else 1.0
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    center, scale = {
        ss.Standard: ((values / unit).mean() * unit, (values / unit).std() * unit),
        ss.Robust: (median, high - low),
        ss.MinMax: (values.min(), np.ptp(values)),
    }[step]
    assert param(scaler, "count") == len(values)
    assert param(scaler, "center") == pytest.approx(center, rel=1e-12, abs=0)
    assert param(scaler, "scale") == pytest.approx(scale, rel=1e-12, abs=0)


@pytest.mark.parametrize("seed", range(4))
def test_one_slot_is_cut_as_it_would_be_among_many(seed):
    random = np.random.default_rng(seed)
    for _ in range(150):
        size, limit = random.integers(0, 3000), random.integers(4, 400)
        values = random.normal(random.integers(-3, 4), 1, size).round(random.integers(0, 5))
        values[random.random(size) < random.choice([0, 0.5, 0.95])] = random.choice([0, 1, -9, 9])
        values.sort()
        among_many = centroids.in_slots(values, np.array([0, size]), limit)
        np.testing.assert_array_equal(centroids.in_one_slot(values, limit), among_many)


@pytest.mark.parametrize(("digits", "scale"), [(15, 0), (15, 2), (15, 15), (18, 7)])
def test_decimals_round_to_the_nearest_float(digits, scale):
    units = np.random.default_rng(0).integers(1 - 10**digits, 10**digits, 500).tolist()
    decimals = [Decimal(unit).scaleb(-scale) for unit in units]
    found = batch.PlainSample(pl.Series([None, *decimals], dtype=pl.Decimal(digits, scale)))
    assert (found.missing, found.blocks[0].tolist()) == (1, list(map(float, decimals)))
