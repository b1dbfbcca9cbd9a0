"""One measurement, in a process of its own. Its arguments are the data and the job."""

import json
import resource
import sys
import time
import warnings
from pathlib import Path

import fsspec.implementations.local  # noqa: F401  Imports are not timed, and this one is lazy.
import polars as pl
import pyarrow.compute  # noqa: F401

import streamscale as ss
from scripts.benchmarks import jobs
from scripts.benchmarks.data import DATA, Data


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, `getrusage` would include the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def prepare(data: Data, wanted: list[str]) -> None:
    """Save the scalers that the `wanted` jobs apply."""
    if "linear_write" in wanted:
        jobs.ready.prepare(data)
    elif data.columns:
        ss.fit(data.root, jobs.memory.steps_for(data)).save(data.scaler)


def measure(data: Data, job: str) -> dict[str, object]:
    with jobs.CLEAN_UP:
        work = jobs.JOBS[job](data)
        started = time.perf_counter()
        answer = work()
        seconds, megabytes = time.perf_counter() - started, peak_megabytes()
        answer = answer() if callable(answer) else answer
    return {"seconds": seconds, "megabytes": megabytes, "answer": answer, "figures": jobs.FIGURES}


def rank_error(data: Data, quartiles: list[list[float]]) -> float:
    """The worst distance in rank, by counting the values on either side of each answer."""
    errors = []
    for name, answers in zip(data.columns[:10], quartiles, strict=False):
        values = pl.col(name).cast(pl.Float64)
        for q, answer in zip(jobs.QUARTILES, answers, strict=True):
            too_high, too_low = (values < answer).mean() - q, q - (values <= answer).mean()
            errors.append(pl.max_horizontal(too_high, too_low, 0).alias(f"{name} {q}"))
    return max(pl.scan_parquet(data.files).select(errors).collect(engine="streaming").row(0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data, job = DATA[sys.argv[1]], sys.argv[2]
    if job == "prepare":
        prepare(data, sys.argv[3:])
    elif job == "rank_error":
        print(json.dumps(rank_error(data, json.load(sys.stdin))))
    else:
        print(json.dumps(measure(data, job)))
