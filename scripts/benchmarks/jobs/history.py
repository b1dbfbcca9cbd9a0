"""A log of payments, written with each customer's counts, means and last amount."""

from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import FIGURES, Work, job, scan
from scripts.benchmarks.jobs.writes import OUT, clear_output

LENGTHS = ["1d", "30d"]
STEPS = [
    ss.Window("amount", by="customer", over=LENGTHS, stats=["count", "mean"]),
    ss.Lag("amount", by="customer"),
]
LAG = "amount_lag1_by_customer"


def _name(stat: str, over: str) -> str:
    return f"amount_{stat}_{over}_by_customer"


def _written() -> Any:
    """The sums are weighted by each row's own amount, so that a value in the wrong row shows."""
    FIGURES["MB written"] = sum(file.stat().st_size for file in OUT.rglob("*.parquet")) / 1e6
    features = pl.col(LAG, *(_name(stat, over) for stat in ("count", "mean") for over in LENGTHS))
    sums = (features * pl.col("amount")).sum(), features.null_count().name.suffix(" missing")
    written = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
    return written.select(pl.len(), *sums).collect(engine="streaming").row(0)


@job
def history(data: Data) -> Work:
    clear_output()
    scaler = ss.fit(data.files[0], STEPS, time="time")
    return lambda: scaler.write(data.root, OUT) and _written


@job
def history_with_fit(data: Data) -> Work:
    """These steps learn nothing, but a fit reads the log once more, to profile it for `drift`."""
    clear_output()
    return lambda: ss.fit(data.root, STEPS, time="time").write(data.root, OUT) and _written


@job
def history_polars(data: Data) -> Work:
    """`shift` is right only because no two payments have the same time."""
    clear_output()
    amount, is_ordered = pl.col("amount"), "unordered" not in data.name
    features = {LAG: amount.shift().over("customer", order_by=None if is_ordered else "time")}
    for over in LENGTHS:
        count = amount.is_not_null().cast(pl.Int32).rolling_sum_by("time", over, closed="left")
        mean = amount.rolling_mean_by("time", over, closed="left")
        features[_name("count", over)] = count.over("customer").fill_null(0)
        features[_name("mean", over)] = mean.over("customer")

    def work() -> Work:
        plan = scan(data).with_columns(**features)
        plan.sink_parquet(OUT / "all.parquet", compression_level=1, mkdir=True)
        return _written

    return work
