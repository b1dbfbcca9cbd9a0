"""Output to a pipe, under a memory budget."""

import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import fit, put, run_python


def test_a_budget_that_is_too_small_is_refused_before_any_output(cli, lake, tmp_path):
    fit(lake, ss.Standard("x")).save(tmp_path / "s")
    status, out, err = cli("transform", "s", lake, "-o", "-", "--memory", "20MB")
    assert (status, out) == (1, "") and "budget of 20 MB is too small to start" in err


_MEASURED = """
import sys
from streamscale.cli import main
def status(name):
    return int(open("/proc/self/status").read().partition(name + ":")[2].split()[0]) * 1024
budget = status("VmRSS") + 210_000_000
flags = ["--memory", str(budget)] * (sys.argv[1] == "given")
with open(sys.argv[1], "w") as sys.stdout:
    assert main(["transform", "s", "wide.parquet", "-o", "-", *flags]) == 0
sys.stdout = sys.__stdout__
print(status("VmHWM") / budget)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_real_peak_stays_within_the_budget(tmp_path):
    values = np.random.default_rng(0).normal(size=(100_000, 190))
    put(tmp_path / "wide.parquet", frame := pl.DataFrame(values), compression="none")
    fit(frame[:100], ss.MaxAbs()).save(tmp_path / "s")
    assert float(run_python(_MEASURED, "given", cwd=tmp_path)) < 1
    assert float(run_python(_MEASURED, "default", cwd=tmp_path)) > 1.1
    with pa.ipc.open_stream(tmp_path / "given") as stream:
        np.testing.assert_allclose(pl.DataFrame(stream), values / abs(values[:100]).max(axis=0))


def test_new_categories_are_reported_as_in_a_write(tmp_path):
    put(tmp_path / "new.parquet", {"c": ["a", "z"]})
    fit(pl.DataFrame({"c": ["a"]}), ss.Ordinal("c")).save(tmp_path / "s")
    command = [sys.executable, "-m", "streamscale", "transform", "s", "new.parquet", "-o", "-"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert b"50.0% of the values in 'c'" in ran.stderr
    assert len(pl.read_ipc_stream(ran.stdout)) == 2
