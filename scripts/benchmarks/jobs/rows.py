"""Transforms that write nothing: of one record, of a few, and of a lazy frame."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import Work, frozen, job, parameters, scan


def _rows(data: Data, transform: Callable[[dict[str, Any]], Any]) -> Work:
    """Ten thousand records of ten columns, one at a time."""
    records = scan(data).select(data.columns).drop_nulls().head(10_000).collect().to_dicts()
    transform(records[0])
    return lambda: [transform(record) for record in records][-1]


@job
def row(data: Data) -> Work:
    scaler = ss.load(data.scaler)
    return _rows(data, lambda record: list(scaler.transform_row(record).values()))


@job
def row_polars(data: Data) -> Work:
    scaled = [(pl.col(name) - center) / scale for name, center, scale in frozen(data)]
    return _rows(data, lambda record: pl.DataFrame([record]).select(scaled).row(0))


@job
def row_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import StandardScaler

    center, scale = np.array(parameters(ss.load(data.scaler)))
    scaler = StandardScaler().fit([center - scale, center + scale])
    return _rows(data, lambda record: scaler.transform([list(record.values())])[0].tolist())


def _batches(data: Data, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> Work:
    """Five thousand frames of 32 rows by ten columns, gaps included."""
    rows = scan(data).select(data.columns).head(160_000).collect().rechunk()
    frames = list(rows.iter_slices(32))
    transform(frames[0])
    return lambda: list([transform(frame) for frame in frames][-1].drop_nulls().row(0))


@job
def small_batch(data: Data) -> Work:
    return _batches(data, ss.load(data.scaler).transform)


@job
def small_batch_polars(data: Data) -> Work:
    scaled = [(pl.col(name) - center) / scale for name, center, scale in frozen(data)]
    return _batches(data, lambda frame: frame.with_columns(scaled))


def _summed(data: Data, transform: Callable[[pl.LazyFrame], pl.LazyFrame]) -> Work:
    def work() -> Any:
        scaled = transform(scan(data)).select(data.columns)
        scaled.sum().collect(engine="streaming")
        return lambda: scaled.head(1000).sum().collect().row(0)  # The whole sums are all near 0.

    return work


@job
def lazy(data: Data) -> Work:
    return _summed(data, ss.load(data.scaler).transform)


@job
def lazy_polars(data: Data) -> Work:
    scaled = [(pl.col(name) - center) / scale for name, center, scale in frozen(data)]
    return _summed(data, lambda frame: frame.with_columns(scaled))
