"""Which rows and columns are compared, and what `drift` says of its own blind spots."""

import os
import shutil

import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

import streamscale as ss
from tests.support import fit, put


def day(seed, shift=0.0, rows=1000):
    return pl.DataFrame({"x": np.random.default_rng(seed).normal(shift, 1, rows)})


def warns(match):
    return pytest.warns(ss.StreamscaleWarning, match=match)


@pytest.fixture
def days(tmp_path):
    for number in range(20):
        put(tmp_path / f"lake/day={number}/part.parquet", day(number))
    return tmp_path / "lake"


@pytest.mark.parametrize("arrival", ["day=20", "day=3"], ids=["added", "corrected"])
def test_new_only_is_not_diluted(days, arrival, cli):
    scaler = ss.fit(days, ss.Standard("x"))
    put(days / arrival / "part.parquet", day(20, 1))
    whole, new = scaler.drift(days), scaler.drift(days, new_only=True)
    assert whole["mean_shift"][0] < 0.1 < 0.9 < new["mean_shift"][0]
    assert new.equals(scaler.drift(days / arrival))
    scaler.save("saved")
    assert cli("drift", "saved", days, "--new-only")[0] == 3


def test_nothing_new_is_no_drift_but_is_said(days, tmp_path, cli):
    scaler = ss.fit(days, ss.Standard("x"), where="x < 4")
    shutil.move(days, moved := tmp_path / "moved")
    scaler.save("saved")
    status, out, err = cli("drift", "saved", moved, "--new-only", "--where", "x < 4", "--json")
    assert (status, out, "nothing was compared" in err) == (0, "[]\n", True)
    put(moved / "day=20/part.parquet", day(20, 100))
    with warns("nothing was compared"):
        assert scaler.drift(moved, new_only=True, where="x < 4").is_empty()


def test_a_touched_file_is_skipped_with_a_warning(tmp_path):
    put(tmp_path / "a.parquet", day(0, rows=100_000))
    scaler = ss.fit(tmp_path, ss.Standard("x"))
    os.utime(tmp_path / "a.parquet", (0, 0))
    put(tmp_path / "b.parquet", day(1, 1))
    with warns("modification time"):
        assert scaler.drift(tmp_path, new_only=True)["drifted"].all()


def test_new_only_on_a_table(tmp_path):
    for number in range(8):
        write_deltalake(tmp_path, day(number).to_arrow(), mode="append")
    scaler = ss.fit(tmp_path, ss.Standard("x"))
    write_deltalake(tmp_path, day(8, 1).to_arrow(), mode="append")
    assert scaler.drift(tmp_path, new_only=True).equals(scaler.drift(day(8, 1)))
    DeltaTable(tmp_path).optimize.compact()
    with warns("dilute"):
        scaler.drift(tmp_path, new_only=True)


def test_new_only_needs_files_on_both_sides(days):
    with pytest.raises(ss.UsageError, match="the source is a frame"):
        ss.fit(days, ss.Standard("x")).drift(day(1), new_only=True)
    with pytest.raises(ss.UsageError, match="was fitted on a frame"):
        ss.fit(day(1), ss.Standard("x")).drift(days, new_only=True)


def test_filters_are_shown_and_compared(days, cli):
    scaler = ss.fit(days, ss.Standard("x"), where="x < 0")
    assert not scaler.drift(days, where=" x < 0")["drifted"].any()
    with warns("the filter x < 0, but this comparison has none"):
        assert scaler.drift(days)["drifted"].all()
    with warns("has the filter x < 1"):
        scaler.drift(days, where="x < 1")
    scaler.save("saved")
    assert "Rows were chosen by the filter x < 0." in cli("show", "saved")[1]
    below = pl.col("x") < 0
    scaler.update(day(30), where=below).save("saved")
    assert "and 1 earlier one." in cli("show", "saved")[1]
    assert not ss.load("saved").drift(days, where=below)["drifted"].any()


@pytest.mark.parametrize("size", [1e3, 1e9])
def test_outliers_that_swamp_the_spread_are_warned_of(size):
    def spiked(data):
        return pl.concat([data, pl.DataFrame({"x": [size, -size] * 2})])

    old, new = spiked(day(0, rows=5000)), spiked(day(1, rows=5000) * 10)
    with warns("outliers swamp the spread of 'x'.*profile"):
        assert not fit(old, ss.Standard("x")).drift(new)["drifted"].any()
    assert fit(old, ss.Standard("x"), profile=True).drift(new)["drifted"].all()
    skewed = [day(seed).select(pl.col("x").exp()) for seed in range(2)]
    assert not fit(skewed[0], ss.Standard("x")).drift(skewed[1])["drifted"].any()


def orders(seed, rows=2000):
    random = np.random.default_rng(seed)
    days = np.datetime64("2024-01-01") + random.integers(0, 90, rows) + 90 * seed
    return pl.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "price": random.normal(50, 5, rows),
            "items": random.integers(1, 9, rows),
            "shop": random.integers(0, 100, rows).astype(str),
            "day": pl.Series(days).dt.strftime("%d/%m/%Y"),
            "y": random.integers(0, 2, rows),
        }
    )


@pytest.mark.parametrize(
    ("steps", "change", "found"),
    [
        (ss.Auto(model="linear", target="y"), pl.col("price") * 2, ["price"]),
        (ss.Auto(model="embedding", target="y"), pl.col("shop") + "x", ["shop"]),
        (ss.Target("shop", target="y"), pl.col("shop") + "x", ["shop"]),
        (ss.Dates("day"), pl.col("day").str.replace_all("/", "-"), ["day"]),
        (ss.Hash("shop", n_buckets=8), pl.when(pl.col("shop") < "5").then("shop"), ["shop"]),
        (
            [ss.Derive(each="price / items"), ss.Standard("each")],
            pl.col("price") * 2,
            ["price", "each"],
        ),
    ],
)
def test_other_steps_need_only_their_inputs(steps, change, found):
    scaler = fit(orders(0), steps)
    later = orders(1).select(scaler.input_columns)
    assert "y" not in later
    assert not any(scaler.drift(data)["drifted"].any() for data in (orders(0), later))
    assert scaler.drift(later.with_columns(change)).filter("drifted")["column"].to_list() == found
