"""Writes on one machine."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import FOLDER, Data
from scripts.benchmarks.jobs.base import (
    CLEAN_UP,
    FIGURES,
    Work,
    frozen,
    job,
    scan,
    unchecked,
)

OUT = FOLDER / "out"


def clear_output() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    CLEAN_UP.callback(shutil.rmtree, OUT, ignore_errors=True)


def written(columns: list[str]) -> Work:
    def summary() -> Any:
        values = pl.col(columns[:10]).cast(pl.Float64)
        FIGURES["MB written"] = sum(file.stat().st_size for file in OUT.rglob("*.parquet")) / 1e6
        rows = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
        return rows.select(pl.len(), values.abs().mean()).collect().row(0)

    return summary


@job
def write(data: Data, scheduler: Any = None) -> Work:
    clear_output()
    scaler = ss.load(data.scaler)
    return lambda: scaler.write(data.root, OUT, scheduler=scheduler) and written(data.columns)


@job
def write_delta(data: Data) -> Work:
    import streamscale.io.delta.write  # noqa: F401  Imports are not timed.

    clear_output()
    scaler = ss.load(data.scaler)
    return lambda: scaler.write(data.root, ss.delta(OUT)) and written(data.columns)


@job
def write_iceberg(data: Data) -> Work:
    from pyiceberg.catalog.sql import SqlCatalog

    import streamscale.io.iceberg.write  # noqa: F401

    clear_output()
    OUT.mkdir()
    catalog = SqlCatalog("local", uri=f"sqlite:///{OUT}/catalog.db", warehouse=str(OUT.resolve()))
    scaler, table = ss.load(data.scaler), ss.iceberg("benchmark.scaled", catalog)
    return lambda: scaler.write(data.root, table) and written(data.columns)


def _every_step(data: Data) -> ss.Scaler:
    steps = [
        ss.Impute("gaps", indicator=True),
        ss.Standard("gaps", by="country"),
        ss.Log("heavy"),
        ss.Clip("f32"),
        ss.Quantile("normal", output="normal"),
        ss.Quantile("bytes"),
        ss.Bins("price"),
        ss.MinMax("trend", clip=True),
        ss.OneHot("country"),
        ss.Ordinal("device"),
    ]
    return ss.fit(data.files[0], steps)


@job
def write_every_step(data: Data) -> Work:
    clear_output()
    scaler = _every_step(data)
    return unchecked(lambda: scaler.write(data.root, OUT))


def sink_each(data: Data, plan_of: Callable[[str], pl.LazyFrame], *, syncs: bool = False) -> None:
    """Two files at a time, which is faster than one after another or a partitioned sink."""

    def sink(file: str) -> None:
        target = OUT / Path(file).relative_to(data.root).with_suffix(".parquet")
        plan_of(file).sink_parquet(target, compression="zstd", compression_level=1, mkdir=True)
        if syncs:
            with target.open("rb") as finished:
                os.fsync(finished.fileno())

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(sink, data.files))


@job
def write_polars(data: Data, *, syncs: bool = False) -> Work:
    clear_output()
    rows = frozen(data)
    schema = scan(data).collect_schema()
    typed = {
        name: pl.col(name).cast(pl.Float64) if schema[name].is_decimal() else pl.col(name)
        for name, _, _ in rows
    }
    scaled = [(typed[name] - center) / scale for name, center, scale in rows]

    def work() -> Any:
        sink_each(data, lambda file: scan(data, file).with_columns(scaled), syncs=syncs)
        return written(data.columns)

    return work


@job
def write_polars_synced(data: Data) -> Work:
    """As in our own write, each file is on the disk by the end."""
    return write_polars(data, syncs=True)


@job
def write_duckdb(data: Data) -> Work:
    import duckdb

    clear_output()
    rows = frozen(data)
    options = "COMPRESSION zstd, COMPRESSION_LEVEL 1"
    scaled = ", ".join(
        f'("{c}" - {center:.17e}) / {scale:.17e} AS "{c}"' for c, center, scale in rows
    )

    def work() -> Any:
        OUT.mkdir()
        for number, file in enumerate(data.files):
            query = f"SELECT * REPLACE ({scaled}) FROM read_parquet('{file}', hive_partitioning=0)"
            duckdb.sql(f"COPY ({query}) TO '{OUT}/{number}.parquet' ({options})")
        return written(data.columns)

    return work
