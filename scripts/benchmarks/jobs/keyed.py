"""Many groups, and many categories."""

from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import FOLDER, Data
from scripts.benchmarks.jobs.base import Work, floats, job, scan, unchecked


def _sorted_by(table: pl.DataFrame, key: str, *columns: pl.Expr | str) -> Any:
    return table.sort(key).head(50).select(*columns).to_numpy().T.tolist()


def _grouped(data: Data, step: Any, key: str, columns: list[str]) -> Work:
    def work() -> Any:
        scaler = ss.fit(data.root, step(columns, by=key))
        return lambda: _sorted_by(scaler.params.filter(column="normal"), key, "center", "scale")

    return work


def _grouped_polars(data: Data, key: str, center: pl.Expr, scale: pl.Expr) -> Work:
    def work() -> Any:
        table = scan(data).group_by(key).agg(center.name.suffix(" center"), scale).collect()
        return lambda: _sorted_by(table, key, "normal center", "normal")

    return work


@job
def grouped_standard(data: Data) -> Work:
    return _grouped(data, ss.Standard, "sensor", data.columns)


@job
def grouped_standard_polars(data: Data) -> Work:
    return _grouped_polars(data, "sensor", floats(data).mean(), floats(data).std(ddof=0))


@job
def grouped_robust(data: Data) -> Work:
    return _grouped(data, ss.Robust, "store", data.columns)


@job
def grouped_robust_polars(data: Data) -> Work:
    values = floats(data)
    spread = values.quantile(0.75, "linear") - values.quantile(0.25, "linear")
    return _grouped_polars(data, "store", values.median(), spread)


def _checksum(codes: pl.LazyFrame) -> Any:
    code = pl.col("user").cast(pl.Int64)
    return codes.select(code.max().alias("most"), (code * pl.col("store")).sum()).collect().row(0)


@job
def vocabulary(data: Data) -> Work:
    """Fit, save, load and apply."""

    def work() -> Any:
        ss.fit(data.root, ss.Ordinal("user")).save(FOLDER / "vocabulary.scaler")
        return _checksum(ss.load(FOLDER / "vocabulary.scaler").transform(scan(data)))

    return work


@job
def vocabulary_polars(data: Data) -> Work:
    def work() -> Any:
        counts = scan(data).group_by("user").len().collect(engine="streaming")
        codes = pl.col("user").cast(pl.Enum(counts["user"].sort()), strict=False).to_physical()
        return _checksum(scan(data).with_columns(codes))

    return work


@job
def heavy_hitters(data: Data) -> Work:
    return unchecked(lambda: ss.fit(data.root, ss.Ordinal("user", max_categories=1000)))


@job
def small_batches(data: Data) -> Work:
    """A thousand batches of three rows, against five million categories."""
    scaler = ss.fit(data.root, ss.Ordinal("user"))
    batch = scan(data).select("user").head(3).collect()
    scaler.transform(batch)
    return unchecked(lambda: [scaler.transform(batch) for _ in range(1000)])
