"""One record at a time."""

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
