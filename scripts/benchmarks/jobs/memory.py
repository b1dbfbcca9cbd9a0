"""Each data set's usual fit and write on 16 threads, with and without a memory budget."""

from typing import Any

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs import clicks
from scripts.benchmarks.jobs.base import FIGURES, Work, job
from scripts.benchmarks.jobs.writes import OUT, clear_output

THREADS, TUNING = 16, 700_000_000


def steps_for(data: Data) -> Any:
    """Those of the scaler that its writes apply, and of its fits in this suite."""
    if data.name == "stores":
        return ss.Robust(data.columns, by="store")
    return clicks.STEPS if data.name == "clicks" else ss.Standard(data.columns)


def _options(memory: int | None) -> dict[str, Any]:
    if memory is not None:
        FIGURES["budget, in the unit of the peak"] = memory / 2**20
    return {"threads": THREADS, "memory": memory}


@job
def crowded_fit(data: Data, memory: int | None = None) -> Work:
    def work() -> Work:
        scaler = ss.fit(data.root, steps_for(data), **_options(memory))
        return lambda: scaler.params["center"].drop_nulls().head(1000).to_list()

    return work


@job
def crowded_fit_in_budget(data: Data) -> Work:
    return crowded_fit(data, TUNING)


@job
def crowded_write(data: Data, memory: int | None = None) -> Work:
    clear_output()
    scaler = ss.load(data.scaler)

    def work() -> Work:
        scaler.write(data.root, OUT, **_options(memory))
        return lambda: [file.stat().st_size for file in sorted(OUT.rglob("*.parquet"))]

    return work


@job
def crowded_write_in_budget(data: Data) -> Work:
    return crowded_write(data, TUNING)
