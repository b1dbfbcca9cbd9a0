"""What the jobs share."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data

Work = Callable[[], Any]

JOBS: dict[str, Callable[[Data], Work]] = {}
FIGURES: dict[str, float] = {}  # Whatever a job measures besides time and memory.
CLEAN_UP = ExitStack()
QUARTILES = [0.25, 0.5, 0.75]


def job(function: Callable[..., Work]) -> Callable[..., Work]:
    JOBS[function.__name__] = function
    return function


def unchecked(work: Work) -> Work:
    """For work whose result has no counterpart to compare with."""

    def run() -> None:
        work()

    return run


def scan(data: Data, file: str | None = None) -> pl.LazyFrame:
    """Polars lists the files itself, which is quicker than Python."""
    if (file or data.any_file).endswith((".csv", ".csv.gz")):
        return pl.scan_csv(file or data.root / "*.csv*")
    return pl.scan_parquet(file or data.root / "**/*.parquet", hive_partitioning=False)


def floats(data: Data) -> pl.Expr:
    """Decimals become floats; Polars reduces every other type as it is."""
    is_decimal = scan(data, data.any_file).collect_schema()[data.columns[0]].is_decimal()
    return pl.col(data.columns).cast(pl.Float64) if is_decimal else pl.col(data.columns)


def parameters(scaler: ss.Scaler) -> list[list[float]]:
    return [scaler.params["center"].to_list(), scaler.params["scale"].to_list()]


def frozen(data: Data) -> list[tuple[str, float, float]]:
    """Each column with its centre and scale, for peers that apply them."""
    return ss.load(data.scaler).params.select("column", "center", "scale").rows()
