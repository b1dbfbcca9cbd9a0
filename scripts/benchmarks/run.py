"""Run each job in its own process, in turn with its peers, and print a table of the best times."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path("build/benchmark/results.json")


@dataclass(frozen=True)
class Contest:
    """Times are shown as ratios to the first job's. Answers must agree within `tolerance`."""

    data: str
    jobs: str
    tolerance: float = 1e-5  # Peers sum float32 columns in float32.
    of_quartiles: bool = False


def _fits_and_write(data: str) -> list[Contest]:
    return [
        Contest(data, "standard_polars standard decode"),
        Contest(data, "robust_polars robust", 0.05, of_quartiles=True),
        Contest(data, "write_polars write"),
    ]


SUITES = {
    "lake": [
        *_fits_and_write("lake"),
        Contest("lake", "exact_polars exact"),
        Contest("lake", "robust auto"),
    ],
    "peers": [
        Contest("lake", "standard standard_duckdb standard_sklearn"),
        Contest("lake", "robust robust_duckdb", 0.05, of_quartiles=True),
        Contest("lake", "exact exact_sklearn"),
        Contest("lake", "write write_duckdb"),
        Contest("lake", "digest digest_package", 0.05),
        Contest("lake", "row row_polars row_sklearn"),
    ],
    "steps": [Contest(data, "write_every_step") for data in ("small", "lake")],
    "large": [*_fits_and_write("large"), Contest("large", "exact")],
    "tpch": [*_fits_and_write("tpch"), Contest("tpch", "exact_polars exact")],
    "shapes": [
        Contest(data, jobs)
        for data in ("one-group", "wide", "tiny-files")
        for jobs in ("standard_polars standard", "robust", "write_polars write")
    ],
    "keyed": [
        Contest("keyed", "grouped_standard_polars grouped_standard"),
        Contest("keyed", "grouped_robust_polars grouped_robust", 0.03),
        Contest("keyed-3", "grouped_robust_polars grouped_robust", 0.03),
        Contest("keyed", "vocabulary_polars vocabulary heavy_hitters", 0),
        Contest("keyed", "small_batches"),
    ],
    "cluster": [
        Contest("lake", "standard standard_workers standard_dask_ml", 0),
        Contest("lake", "robust robust_workers robust_dask_ml", 0),
        Contest("lake", "write write_workers"),
    ],
    "pieces": [Contest("lake", "pieces_10_000 pieces_100_000", 0), Contest("lake", "merges")],
}


def _python(module: str, *arguments: str, given: object = None) -> Any:
    command = [sys.executable, "-m", f"scripts.benchmarks.{module}", *arguments]
    output = subprocess.run(
        command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return json.loads(output.splitlines()[-1]) if output else None


def hold(contest: Contest, repeats: int) -> list[dict[str, Any]]:
    _python("data", contest.data)
    _python("child", contest.data, "prepare")  # This also brings the files into the page cache.
    jobs = contest.jobs.split()
    rounds = [[_python("child", contest.data, job) for job in jobs] for _ in range(repeats)]
    results, reference = [], rounds[0][0]["answer"]
    for job, runs in zip(jobs, zip(*rounds, strict=True), strict=True):
        answer = runs[0]["answer"]
        if answer is not None:
            tolerance = contest.tolerance
            np.testing.assert_allclose(answer, reference, tolerance, tolerance, err_msg=job)
        results.append(
            {
                "data": contest.data,
                "job": job,
                "seconds": min(run["seconds"] for run in runs),
                "megabytes": max(run["megabytes"] for run in runs),
                "rank_error": _python("child", contest.data, "rank_error", given=answer)
                if contest.of_quartiles
                else None,
            }
        )
    return [result | {"ratio": result["seconds"] / results[0]["seconds"]} for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)} or all; the default is lake",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help="only contests whose data or jobs have this in their names",
    )
    options = parser.parse_args()
    suites = list(SUITES) if options.suites == ["all"] else options.suites or ["lake"]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")

    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    print("| Data | Job | Seconds | Ratio | Peak MB | Rank error |\n|---|---|--:|--:|--:|--:|")
    for contest in (
        c for suite in suites for c in SUITES[suite] if options.only in f"{c.data} {c.jobs}"
    ):
        saved[f"{contest.data} {contest.jobs}"] = results = hold(contest, options.repeats)
        for result in results:
            error = "" if result["rank_error"] is None else f"{result['rank_error']:.0e}"
            numbers = f"{result['seconds']:.3g} | {result['ratio']:.2f} | {result['megabytes']:.0f}"
            print(f"| {result['data']} | {result['job']} | {numbers} | {error} |", flush=True)
        RESULTS.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
