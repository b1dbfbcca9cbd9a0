"""Fits of a Spark DataFrame, beside MLlib's on the same local Spark."""

import os
import sys
from collections.abc import Callable
from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, Work, job, parameters, scan

_WARMING_SHARE = 0.05


def _on_spark(data: Data, fit: Callable[[Any], Any]) -> Work:
    """A fit of a sample comes first, so that Java is compiled and Python's workers are running."""
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.executorEnv.POLARS_MAX_THREADS": "1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    CLEAN_UP.callback(spark.stop)
    # MLlib's StandardScaler gives NaN for a column with a gap, so both sides get none.
    frame = spark.read.parquet(*data.files).select(data.columns).fillna(0)
    fit(frame.sample(_WARMING_SHARE, seed=0))
    return lambda: fit(frame)


def _assembled(frame: Any) -> Any:
    from pyspark.ml.feature import VectorAssembler

    return VectorAssembler(inputCols=frame.columns, outputCol="x").transform(frame)


def _with_rank_error(data: Data, work: Work) -> Work:
    """The answer is the medians. MLlib shows no other quantile, and keeps a range of 0."""

    def judged(found: list[list[float]]) -> list[float]:
        errors = []
        for name, median in zip(data.columns, found[0], strict=True):
            x = pl.col(name).cast(pl.Float64).fill_nan(0).fill_null(0)
            sides = (x < median).mean() - 0.5, 0.5 - (x <= median).mean()
            errors.append(pl.max_horizontal(*sides, 0).alias(name))
        FIGURES["rank error"] = max(scan(data).select(errors).collect(engine="streaming").row(0))
        return found[0]

    def run() -> Work:
        found = work()
        return lambda: judged(found)

    return run


@job
def spark_standard(data: Data) -> Work:
    return _on_spark(data, lambda frame: parameters(ss.fit(frame, ss.Standard(ddof=1))))


@job
def spark_standard_mllib(data: Data) -> Work:
    from pyspark.ml.feature import StandardScaler

    def fit(frame: Any) -> list[list[float]]:
        model = StandardScaler(inputCol="x", withMean=True).fit(_assembled(frame))
        return [model.mean.tolist(), model.std.tolist()]

    return _on_spark(data, fit)


@job
def spark_robust(data: Data) -> Work:
    work = _on_spark(data, lambda frame: parameters(ss.fit(frame, ss.Robust())))
    return _with_rank_error(data, work)


@job
def spark_robust_mllib(data: Data) -> Work:
    from pyspark.ml.feature import RobustScaler

    def fit(frame: Any) -> list[list[float]]:
        model = RobustScaler(inputCol="x", withCentering=True).fit(_assembled(frame))
        return [model.median.tolist(), model.range.tolist()]

    return _with_rank_error(data, _on_spark(data, fit))
