"""Fits on one machine."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import QUARTILES, Work, floats, job, parameters, scan, unchecked
from streamscale.reports.profiles import profiles


def quartiles(scaler: ss.Scaler) -> list[list[float]]:
    """The digest's own quartiles; the parameters hold only the distance between two of them."""
    found = profiles(scaler._fit.gathered).values()
    return [profile.digest.quantile(QUARTILES).tolist() for profile in found]


def _duckdb(data: Data, aggregates: list[str]) -> Work:
    import duckdb

    query = f"SELECT {', '.join(aggregates)} FROM read_parquet({data.files})"
    return lambda: duckdb.sql(query).fetchall()[0]


@job
def decode(data: Data) -> Work:
    def work() -> None:
        for _ in scan(data).select(data.columns).collect_batches(maintain_order=False):
            pass

    return work


@job
def standard(data: Data, scheduler: Any = None) -> Work:
    return lambda: parameters(ss.fit(data.root, ss.Standard(data.columns), scheduler=scheduler))


@job
def standard_polars(data: Data) -> Work:
    def work() -> Any:
        values = floats(data)
        query = scan(data).select(values.mean().name.suffix(" mean"), values.std(ddof=0))
        return np.reshape(query.collect(engine="streaming").row(0), (2, -1)).tolist()

    return work


@job
def standard_duckdb(data: Data) -> Work:
    query = _duckdb(
        data, [f'{name}("{c}")' for name in ("avg", "stddev_pop") for c in data.columns]
    )
    return lambda: np.reshape(query(), (2, -1)).tolist()


@job
def standard_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import StandardScaler

    def work() -> Any:
        scaler = StandardScaler()
        for file in data.files:
            for batch in pq.ParquetFile(file).iter_batches(250_000, columns=data.columns):
                scaler.partial_fit(pl.DataFrame(batch).cast(pl.Float64).to_numpy())
        # Not `scale_`: on so many rows, it takes 1e9 plus or minus 1 for a constant, and gives 1.
        return [scaler.mean_.tolist(), np.sqrt(scaler.var_).tolist()]

    return work


@job
def robust(data: Data, scheduler: Any = None) -> Work:
    def work() -> Any:
        scaler = ss.fit(data.root, ss.Robust(data.columns), scheduler=scheduler)
        return lambda: quartiles(scaler)

    return work


def _polars_quartiles(data: Data, quantile: Callable[[pl.Expr], pl.Expr], engine: Any) -> Work:
    return lambda: scan(data).select(quantile(floats(data))).collect(engine=engine).row(0)


@job
def robust_polars(data: Data) -> Work:
    return _polars_quartiles(data, lambda values: values.approx_quantile(QUARTILES), "streaming")


@job
def robust_duckdb(data: Data) -> Work:
    return _duckdb(data, [f'approx_quantile("{c}"::DOUBLE, {QUARTILES})' for c in data.columns])


@job
def exact(data: Data) -> Work:
    return lambda: parameters(ss.fit(data.root, ss.Robust(data.columns), exact=True))


@job
def exact_polars(data: Data) -> Work:
    query = _polars_quartiles(
        data, lambda values: values.quantile(QUARTILES, "linear"), "in-memory"
    )
    return lambda: np.transpose(
        [(median, high - low or 1) for low, median, high in query()]
    ).tolist()


@job
def exact_polars_by_column(data: Data) -> Work:
    """For data whose columns do not fit in memory together."""

    def of_column(name: str) -> tuple[float, float]:
        query = scan(data).select(pl.col(name).cast(pl.Float64).quantile(QUARTILES, "linear"))
        low, median, high = query.collect(engine="in-memory").item()
        return median, high - low or 1

    return lambda: np.transpose(list(map(of_column, data.columns))).tolist()


@job
def exact_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import RobustScaler

    def work() -> Any:
        scaler = RobustScaler().fit(scan(data).select(floats(data)).collect().to_numpy())
        return [scaler.center_.tolist(), scaler.scale_.tolist()]

    return work


@job
def auto(data: Data) -> Work:
    return unchecked(lambda: ss.fit(data.root))


def _digest_sample() -> Any:
    return np.random.default_rng(0).lognormal(0, 2, 30_000)


@job
def digest(data: Data) -> Work:
    from streamscale.stats.tdigest import TDigest

    values = _digest_sample()
    return lambda: TDigest.of(values).quantile(QUARTILES).tolist()


@job
def digest_package(data: Data) -> Work:
    from tdigest import TDigest

    values, found = _digest_sample(), TDigest()
    return lambda: found.batch_update(values) or [found.percentile(100 * q) for q in QUARTILES]
