"""Small builders and comparisons that many tests share."""

import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.runtime.tuning import TUNING

ROOT = Path(__file__).parents[1]
FLIGHTS = runpy.run_path(str(ROOT / "datasets/flights.py"))
COMMAND = [sys.executable, "-m", "streamscale"]
PASS_THROUGH = ss.fit(pl.DataFrame({"x": [1]}), ss.Log()).drop("x")


class OnlyStream:
    def __init__(self, table):
        self.__arrow_c_stream__ = table.__arrow_c_stream__


def public_data(name):
    """Public test files, which are kept beside the checkout and never in it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public test data {name} is not at {path}")
    return path


def put(path, data, **options):
    """Write a Parquet file from a dict, a frame or a table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        data.to_arrow() if isinstance(data, pl.DataFrame) else pa.table(data), path, **options
    )
    return path


def lake_of(root, frame, files, **options):
    """The frame's rows, in order, in hive partitions `day=0`, `day=1`, ..."""
    for day, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        put(root / f"day={day:02d}" / "part.parquet", frame[rows], **options)
    return root


def sample(rows=2000, seed=0):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "x": random.normal(50, 10, rows),
            "heavy": random.lognormal(0, 1, rows),
            "n": random.poisson(3, rows),
            "city": random.choice(["Oslo", "Lima", "Pune"], rows),
        }
    )


def set_tuning(monkeypatch, **sizes):
    """Change the frozen budget for one test, in this process alone."""
    for name, size in sizes.items():
        assert name in vars(TUNING)
        monkeypatch.setitem(vars(TUNING), name, size)


def quietly(function, *arguments, **options):
    """Call with our warnings, which are errors elsewhere in the tests, ignored."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ss.StreamscaleWarning)
        return function(*arguments, **options)


def fit(*arguments, **options):
    return quietly(ss.fit, *arguments, **options)


def read(source, **options):
    """A source as streamscale sees it."""
    nothing = ss.fit(pl.DataFrame({"x": [1]}), ss.Log()).drop("x")
    return nothing.transform(source, **options).collect()


def param(scaler, name, column=None):
    table = scaler.params
    return (table if column is None else table.filter(column=column))[name].item()


def files_in(folder):
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def rank_errors(values, answers, q):
    """How far in rank each answer lies from its quantile; 0 if NumPy gives the same."""
    ordered = np.sort(values)
    below, through = (
        np.searchsorted(ordered, answers, side) / len(ordered) for side in ("left", "right")
    )
    errors = np.maximum(np.maximum(below - q, q - through), 0)
    return np.where(answers == np.quantile(ordered, q), 0, errors)


def run_python(code, *arguments, **options):
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def held_out_score(example, lake):
    """What one of the training examples prints."""
    command = [sys.executable, ROOT / f"scripts/examples/training/{example}.py", lake]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])
