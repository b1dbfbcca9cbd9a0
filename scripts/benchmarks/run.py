"""Run each job in its own process, in turn with its peers, and print a table of the best times."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path("build/benchmark/results.json")


@dataclass(frozen=True)
class Contest:
    """Each job on each data set, in turn. The first job is the yardstick for time and answer."""

    data: str
    jobs: str
    tolerance: float = 1e-5  # Peers sum float32 columns in float32.
    of_quartiles: bool = False
    from_disk: bool = False

    @property
    def name(self) -> str:
        return f"{self.data} {self.jobs}{' from disk' * self.from_disk}"


def _contests(data: str, *peers: str) -> list[Contest]:
    """Our four jobs, after Polars' and before those of whichever peers have one."""

    def jobs(name: str, *able: str) -> str:
        return " ".join([f"{name}_polars", name, *(f"{name}_{p}" for p in able if p in peers)])

    return [
        Contest(data, jobs("standard", "duckdb", "sklearn") + " decode"),
        Contest(data, jobs("robust", "duckdb"), 0.05, of_quartiles=True),
        Contest(data, jobs("exact", "sklearn")),
        Contest(data, jobs("write", "duckdb") + " write_polars_synced"),
    ]


SUITES = {
    "lake": [*_contests("lake"), Contest("lake", "lazy_polars lazy", 1e-4)],
    "rows": [
        Contest("lake", "row_sklearn row row_polars"),
        Contest("lake", "small_batch_polars small_batch"),
    ],
    "peers": [
        *_contests("lake", "duckdb", "sklearn"),
        Contest("lake", "digest digest_package", 0.05),
    ],
    "disk": [replace(contest, from_disk=True) for contest in _contests("lake")],
    "uncompiled": [
        Contest("lake", "standard standard_numpy", 0),
        Contest("stores", "grouped_robust grouped_robust_numpy", 0),
    ],
    "steps": [Contest("lake", "robust auto"), Contest("small lake", "write_every_step")],
    "ready": [Contest("small", "linear_skrub linear", 0), Contest("lake", "linear")],
    "linear-writes": [
        Contest("small clicks", "linear_write_polars linear_write linear_write_float32"),
    ],
    "text": [Contest("texts", "linear_skrub linear", 0), Contest("texts-tenfold", "linear")],
    "refits": [
        Contest("lake year", "robust_polars robust_slide", 0.05, of_quartiles=True),
        Contest("lake", "robust robust_cold_cache", 0.01),
        Contest("lake", "standard standard_cold_cache"),
    ],
    "large": [
        Contest("lake large", "standard_polars standard standard_duckdb decode"),
        Contest("lake large", "robust_polars robust", 0.05, of_quartiles=True),
        Contest("lake large", "exact_polars_by_column exact", 1e-12),
        Contest("lake large", "write_polars write"),
    ],
    "tpch": _contests("tpch", "duckdb", "sklearn"),
    "shapes": [
        Contest(data, jobs)
        for data in ("one-group", "wide", "tiny-files")
        for jobs in ("standard_polars standard", "robust", "write_polars write")
    ],
    "csv": [
        Contest("csv-file csv-files csv-gzip", "standard_polars standard"),
        Contest("csv-file csv-files", "write_polars write"),
    ],
    "keyed": [
        Contest("keyed", "grouped_standard_polars grouped_standard"),
        Contest("keyed", "grouped_robust_polars grouped_robust", 0.03),
        Contest("stores", "grouped_robust_polars grouped_robust", 0.03),
        Contest("keyed", "vocabulary_polars vocabulary heavy_hitters", 0),
        Contest("keyed", "small_batches"),
    ],
    "clicks": [
        Contest("clicks", "clicks_fit_polars clicks_fit", 1e-9),
        Contest("clicks", "clicks_auto_polars clicks_auto", 1e-4),
        Contest("clicks", "clicks_write_polars clicks_write", 1e-9),
    ],
    "pca": [Contest("factors factors-300", "pca_sklearn pca pca_dask_ml", 1e-8)],
    "arrays": [
        Contest("images images-last", "channel_standard_xarray channel_standard", 1e-9),
        Contest("grids grids-last", "channel_standard_xarray channel_standard", 1e-3),
        Contest("grids grids-last", "channel_robust_xarray channel_robust", 1e-3),
        Contest("images-tenfold grids-tenfold", "channel_standard"),
        Contest("grids-tenfold", "channel_robust"),
    ],
    "history": [
        Contest("payments", "history_polars history history_with_fit", 1e-9),
        Contest("payments-hot payments-unordered", "history_polars history", 1e-9),
        Contest("payments payments-tenfold", "history"),
    ],
    "saving": [Contest("survey", "fit_auto save save_over load", 0)],
    "cluster": [
        Contest("lake", "standard standard_workers standard_dask_ml"),
        Contest("lake", "robust robust_workers robust_dask_ml", 0),
        Contest("lake", "write write_workers"),
    ],
    "spark": [
        Contest("small", "spark_standard_mllib spark_standard"),
        Contest("small", "spark_robust_mllib spark_robust", 0.05),
    ],
    "sparse": [Contest("visits", "sparse_sklearn sparse sparse_hashed", 0)],
    "table-writes": [Contest("lake", "write write_delta write_iceberg", 1e-9)],
    "feeding": [
        Contest("lake", "shuffled_polars shuffled unshuffled"),
        Contest("small", "shuffled shuffled_datasets"),
        Contest("lake large", "shuffled"),
    ],
    "memory": [
        Contest("lake clicks stores", "crowded_fit crowded_fit_in_budget", 0),
        Contest("lake clicks stores", "crowded_write crowded_write_in_budget", 0),
        Contest("lake large", "standard", from_disk=True),  # The larger may not stay in the cache.
    ],
    "pieces": [Contest("pieces-10000 pieces-100000", "scheduling"), Contest("lake", "merges")],
}


def _python(module: str, *arguments: str, given: object = None) -> Any:
    command = [sys.executable, "-m", f"scripts.benchmarks.{module}", *arguments]
    output = subprocess.run(
        command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return json.loads(output.splitlines()[-1]) if output else None


def hold(contest: Contest, repeats: int) -> list[dict[str, Any]]:
    runs: dict[str, dict[str, list[Any]]] = {}
    for data in contest.data.split():
        _python("data", data)
        _python("child", data, "prepare", *contest.jobs.split())
        runs[data] = {job: [] for job in contest.jobs.split()}
    for _, data in product(range(repeats), runs):
        for job, found in runs[data].items():
            _python("cache", data, "drop" if contest.from_disk else "fill")
            found.append(_python("child", data, job))
    return [result for data in runs for result in _judged(contest, data, runs[data])]


def _judged(contest: Contest, data: str, runs: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    best = {job: min(found, key=itemgetter("seconds")) for job, found in runs.items()}
    yardstick, tolerance = next(iter(best.values())), contest.tolerance
    for job, run in best.items():
        if (answer := run["answer"]) is not None:
            np.testing.assert_allclose(answer, yardstick["answer"], tolerance, tolerance, True, job)
        if contest.of_quartiles:
            run["figures"]["rank error"] = _python("child", data, "rank_error", given=answer)
        yield {
            "data": data,
            "job": job,
            "seconds": run["seconds"],
            "ratio": run["seconds"] / yardstick["seconds"],
            "slowest": max(other["seconds"] for other in runs[job]),
            "megabytes": max(other["megabytes"] for other in runs[job]),
            "figures": run["figures"],
        }


def _row(result: dict[str, Any]) -> str:
    figures = ", ".join(f"{name} {value:.4g}" for name, value in result["figures"].items())
    numbers = "{seconds:.3g} | {slowest:.3g} | {ratio:.2f} | {megabytes:.0f}".format(**result)
    return f"| {result['data']} | {result['job']} | {numbers} | {figures} |"


def _time(contests: list[Contest], repeats: int) -> None:
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    print("| Data | Job | Best seconds | Worst | Ratio | Peak MB | Other figures |")
    print("|---|---|--:|--:|--:|--:|---|")
    for contest in contests:
        saved[contest.name] = hold(contest, repeats)
        print("\n".join(map(_row, saved[contest.name])), flush=True)
        RESULTS.write_text(json.dumps(saved, indent=1))


def _score(only: str) -> None:
    _python("data", "written")
    for data, module in [("public", "scores"), ("timed", "scores_in_time")]:
        _python("data", data)
        subprocess.run([sys.executable, "-m", f"scripts.benchmarks.{module}", only], check=True)


def main() -> None:
    known = [*SUITES, "scores", "drift"]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(known)} or all; the default is lake",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help="only contests whose data or jobs have this in their names",
    )
    options = parser.parse_args()
    suites = known if options.suites == ["all"] else options.suites or ["lake"]
    if unknown := set(suites) - set(known):
        parser.error(f"no suite is named {', '.join(unknown)}")

    contests = [contest for suite in suites for contest in SUITES.get(suite, [])]
    if contests := [contest for contest in contests if options.only in contest.name]:
        _time(contests, options.repeats)
    if "scores" in suites:
        _score(options.only)
    if "drift" in suites:
        _python("data", "daily")
        subprocess.run([sys.executable, "-m", "scripts.benchmarks.drift", options.only], check=True)


if __name__ == "__main__":
    main()
