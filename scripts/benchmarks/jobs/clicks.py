"""A click log: counts with gaps, and text tokens of which most are rare."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data, synthetic
from scripts.benchmarks.jobs.base import FIGURES, Work, job, scan
from scripts.benchmarks.jobs.writes import OUT, clear_output

COUNTS, TOKENS = synthetic.COUNTS, synthetic.TOKENS
LEAST = 5
CHECKED = 7  # Each of this token's 251 values is so common that smoothing barely moves its rate.
STEPS = [
    ss.Impute(COUNTS),
    ss.Log(COUNTS),
    ss.Standard(COUNTS),
    ss.Ordinal(TOKENS, min_frequency=LEAST),
]


def _checksum(categories: Any) -> list[int]:
    """Of the values and their order."""
    values = pl.Series(categories).str.to_integer(base=16)
    return [len(values), (values * pl.int_range(len(values), eager=True) % 65_521).sum()]


@job
def clicks_fit(data: Data) -> Work:
    def answer(scaler: ss.Scaler) -> list[float]:
        scaling = scaler.params.filter(step="standard")
        checksums = [number for name in TOKENS for number in _checksum(scaler.categories(name))]
        return [*scaling["center"], *scaling["scale"], *checksums]

    def work() -> Work:
        scaler = ss.fit(data.root, STEPS)
        return lambda: answer(scaler)

    return work


@job
def clicks_fit_polars(data: Data) -> Work:
    """A query for each column, all collected together, which is faster than in turn."""

    def scaling(name: str) -> pl.LazyFrame:
        logs = pl.col(name).fill_null(pl.col(name).median()).log1p()
        return scan(data).select(center=logs.mean(), scale=logs.std(ddof=0))

    def categories(name: str) -> pl.LazyFrame:
        counts = scan(data).group_by(name).len()
        return counts.filter(pl.col("len") >= LEAST).select(name).sort(name)

    def work() -> Work:
        centers, scales = pl.concat(pl.collect_all(map(scaling, COUNTS)))
        found = pl.collect_all(map(categories, TOKENS), engine="streaming")
        return lambda: [*centers, *scales, *(n for [values] in found for n in _checksum(values))]

    return work


@job
def clicks_auto(data: Data) -> Work:
    """It also hashes each row for its fold, and encodes the counts, which the peer does not."""

    def answer(scaler: ss.Scaler) -> list[float]:
        name = TOKENS[CHECKED]
        rows = scan(data).head(50_000).drop("clicked").unique(name).sort(name).collect()
        return scaler.transform(rows)[name].to_list()

    def work() -> Work:
        scaler = ss.fit(data.root, ss.Auto(model="tree", target="clicked"))
        return lambda: answer(scaler)

    return work


@job
def clicks_auto_polars(data: Data) -> Work:
    """A count and a mean of the target by each token."""

    def work() -> Work:
        rate = pl.col("clicked").mean()
        queries = [scan(data).group_by(name).agg(pl.len(), rate) for name in TOKENS]
        found = pl.collect_all(queries, engine="streaming")
        return found[CHECKED].sort(TOKENS[CHECKED])["clicked"].to_list

    return work


def _written() -> Any:
    FIGURES["MB written"] = sum(file.stat().st_size for file in OUT.rglob("*.parquet")) / 1e6
    written = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
    clicked = (pl.col(*COUNTS, *TOKENS).cast(pl.Float64).abs() * pl.col("clicked")).sum()
    return written.select(pl.len(), clicked).collect(engine="streaming").row(0)


@job
def clicks_write(data: Data) -> Work:
    clear_output()
    scaler = ss.load(data.scaler)
    return lambda: scaler.write(data.root, OUT) and _written


@job
def clicks_write_polars(data: Data) -> Work:
    """A cast to `Enum`, which does not tell a rare token from a new one, as `Ordinal` must."""
    clear_output()
    scaler = ss.load(data.scaler)
    categories = {name: pl.Series(scaler.categories(name)) for name in TOKENS}
    scaled = [
        (pl.col(name).fill_null(scan(data).select(name).median().collect().item()).log1p() - center)
        / scale
        for name, center, scale in scaler.params.filter(step="standard")
        .select("column", "center", "scale")
        .rows()
    ]

    def coded(name: str) -> pl.Expr:
        known = pl.col(name).cast(pl.Enum(categories[name]), strict=False)
        return known.to_physical().cast(pl.Int32).fill_null(len(categories[name]))

    def work() -> Work:
        columns = [*scaled, *map(coded, TOKENS)]

        def sink(file: str) -> None:
            plan = scan(data, file).with_columns(columns)
            plan.sink_parquet(OUT / Path(file).name, compression_level=1, mkdir=True)

        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            list(pool.map(sink, data.files))
        return _written

    return work
