"""From a raw table to the features of a linear model, fitted and written."""

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import FIGURES, Work, job
from scripts.benchmarks.jobs.writes import OUT, clear_output

TARGET = "price"


def _rows_written() -> int:
    """The two sides make different features, so only the rows can be compared."""
    written = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
    FIGURES["columns"] = len(written.collect_schema())
    return written.select(pl.len()).collect().item()


@job
def linear(data: Data) -> Work:
    clear_output()

    def work() -> Work:
        scaler = ss.fit(data.root, ss.Auto(model="linear", target=TARGET))
        scaler.write(data.root, OUT, training=True)
        return _rows_written

    return work


@job
def linear_skrub(data: Data) -> Work:
    from sklearn.linear_model import Ridge
    from skrub import tabular_pipeline

    clear_output()
    pipeline = tabular_pipeline(Ridge())[:-1].set_output(transform="polars")

    def work() -> Work:
        rows = pl.read_parquet(data.root)
        features = pipeline.fit_transform(rows.drop(TARGET), rows[TARGET])
        written = features.with_columns(rows[TARGET])
        written.write_parquet(OUT / "part-0.parquet", compression_level=1, mkdir=True)
        return _rows_written

    return work
