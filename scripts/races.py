"""Race and kill real jobs on a local disk, and count the trials in which anything was lost.

Run it as `python scripts/races.py [TRIALS]`, for that many races and as many kills.
"""

import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

import streamscale as ss

FILES, ROWS = 4, 5
DIVISORS = (2, 4, 8)  # Each scaler divides by one, so a row shows which job wrote it.
JOBS = ("error", "overwrite", "resume", "update")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}
# Forking from a server that has only imported the library is quick, and safe for Polars.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["__main__", "streamscale", "filelock", "pandas"])


def prepare(top):
    for day in range(FILES):
        (folder := top / f"lake/day={day}").mkdir(parents=True)
        values = [float(day * ROWS + row) for row in range(ROWS)]
        pq.write_table(pa.table({"x": values}), folder / "part.parquet")
    for divisor in DIVISORS:
        ss.fit(pa.table({"x": [float(divisor)]}), ss.MaxAbs("x")).save(top / f"{divisor}.scaler")


def run(job, out, divisor, delay=0.0):
    """Whether the job reported success. An update adds `divisor` rows."""
    time.sleep(delay)
    top = out.parents[1]
    try:
        if job == "update":
            ss.load(out).update(pa.table({"x": [1.0] * divisor})).save(out)
        else:
            ss.load(top / f"{divisor}.scaler").write(top / "lake", out, mode=job, threads=1)
    except ss.StreamscaleError:
        return False
    return True


def run_until_killed(job, out, step, steps):
    """SIGKILL comes just before the job's `step`th operation on its files."""
    numbers = count(1)

    def watch(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(out.parent)):
            steps.value = next(numbers)
            if steps.value == step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    run(job, out, 4)


def start(job, top, name):
    """A fresh output, which holds the first scaler or its lake if the job needs one."""
    (out := top / name / "out").parent.mkdir()
    if job == "update":
        out.write_bytes((top / "2.scaler").read_bytes())
    elif job == "overwrite":
        assert run("error", out, 2)
    return out


def author(out):
    """The divisor of a lake that is complete and wholly one job's, or None."""
    files = sorted(out.rglob("*.parquet"))
    values = [x for file in files for x in pq.ParquetFile(file).read()["x"].to_pylist()]
    found = (d for d in DIVISORS if values == [x / d for x in range(FILES * ROWS)])
    return next(found, None) if (out / "_SUCCESS").exists() else None


def race(job, out, pool, chance):
    futures = {d: pool.submit(run, job, out, d, chance.uniform(0, 0.01)) for d in (4, 8)}
    winners = [divisor for divisor, future in futures.items() if future.result()]
    if job == "update":
        return bool(winners) and ss.load(out).rows == 1 + sum(winners)
    return author(out) in winners and (job == "overwrite" or len(winners) == 1)


def kill(job, out, step):
    """Gives the number of steps that the job took."""
    steps = PROCESSES.RawValue("i")
    process = PROCESSES.Process(target=run_until_killed, args=(job, out, step, steps))
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if step else 0)
    return steps.value


def recovers(job, out):
    if job == "update":
        rows = ss.load(out).rows
        return rows in (1, 5) and run(job, out, 8) and ss.load(out).rows == rows + 8
    if (job == "overwrite" or (out / "_SUCCESS").exists()) and author(out) not in (2, 4):
        return False
    is_rerun = run("overwrite" if job == "overwrite" else "resume", out, 4)
    return is_rerun and author(out) == 4 and not list(out.parent.rglob("*.streamscale-tmp"))


def main(trials=200):
    chance, losses = random.Random(0), Counter()
    jobs = [JOBS[trial % len(JOBS)] for trial in range(trials)]
    with TemporaryDirectory() as folder, ProcessPoolExecutor(2, PROCESSES) as pool:
        prepare(top := Path(folder).resolve())
        for trial, job in enumerate(jobs):
            losses[f"races of {job}"] += not race(job, start(job, top, f"r{trial}"), pool, chance)
        print(f"{trials} races: {losses.total()} lost something", flush=True)
        steps = {job: kill(job, start(job, top, job), step=0) for job in JOBS}
        for trial, job in enumerate(jobs):
            out = start(job, top, f"k{trial}")
            kill(job, out, 1 + trial * steps[job] // trials)  # Spread from first to last.
            losses[f"kills of {job}"] += not recovers(job, out)
    print(f"{trials} races and {trials} kills: {losses.total()} lost something", dict(+losses))
    return int(losses.total() > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
