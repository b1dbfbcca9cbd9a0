"""Arrow streams in a pipe: one that is cut short fails, and a memory budget holds."""

import io
import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import COMMAND, fit, put, read, run_python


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


ROWS = pa.table({"x": [1.0, 2.0, 4.0], "c": pa.array(["a", "b", "a"]).dictionary_encode()})


def stream_of(batches, **options):
    sink, options = io.BytesIO(), pa.ipc.IpcWriteOptions(**options)
    with pa.ipc.new_stream(sink, batches.schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()


@pytest.fixture
def piped(cli, monkeypatch, tmp_path):
    """Runs a command that has these bytes as its standard input."""
    fit(ROWS, ss.MaxAbs("x")).save(tmp_path / "s")

    def run(content, line):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return cli(*line.split())

    return run


@pytest.mark.parametrize(
    "line",
    [
        "transform s - -o out",
        "transform s - -o delta:out",
        "scale - -o out --standard x",
        "fit - -o new --standard x",
        "update s - -o new",
        "drift s -",
    ],
)
def test_a_stream_that_stops_between_batches_fails(piped, tmp_path, line):
    status, _, errors = piped(stream_of(ROWS.to_reader(1))[:-8], line)
    assert (status, "standard input has no end marker" in errors) == (1, True)
    for name in ("out/_SUCCESS", "out/_delta_log", "new"):
        assert not (tmp_path / name).exists()


def test_a_stream_file_that_is_cut_anywhere_fails(tmp_path):
    """Its last value has the bytes of the marker, so the file's ending would not tell."""
    whole = stream_of(ROWS.append_column("n", [[2**32 - 1] * 3]).to_reader(2))
    for length in range(8, len(whole), 4):
        (tmp_path / "a.arrows").write_bytes(whole[:length])
        with pytest.raises(ss.SourceError, match=r"a\.arrows"):
            ss.fit(tmp_path, ss.MaxAbs("x"))


def test_a_second_stream_is_not_dropped(piped):
    status, _, errors = piped(stream_of(ROWS.to_reader()) * 2, "transform s - -o out")
    assert (status, "more than one Arrow stream" in errors) == (1, True)


@pytest.mark.parametrize(
    "produce",
    [
        lambda: stream_of(ROWS.to_reader(1)),
        lambda: stream_of(ROWS.to_reader(), compression="zstd"),
        lambda: stream_of(ROWS.to_reader(), use_legacy_format=True),
        lambda: pl.DataFrame(ROWS).write_ipc_stream(None).getvalue(),
        lambda: stream_of(pa.RecordBatchReader.from_stream(duckdb.from_arrow(ROWS))),
    ],
)
def test_whole_streams_of_other_programs_are_read(piped, tmp_path, produce):
    assert piped(produce(), "transform s - -o out")[0] == 0
    assert read(tmp_path / "out").rows() == [(0.25, "a"), (0.5, "b"), (1, "a")]
    (tmp_path / "a.arrows").write_bytes(produce())
    assert piped(b"", "transform s a.arrows -o again")[0] == 0
    assert read(tmp_path / "again").rows() == read(tmp_path / "out").rows()


@pytest.mark.parametrize("ending", ["fails", "is killed"])
def test_the_consumer_fails_with_its_producer(tmp_path, ending):
    for number, category in enumerate("aaz" if ending == "fails" else "aaa"):
        put(tmp_path / f"lake/{number}.parquet", {"c": [category] * 1_000_000})
    fit(pl.DataFrame({"c": ["a"]}), ss.Ordinal("c", unknown="error")).save(tmp_path / "first")
    fit(pl.DataFrame({"c": [2]}), ss.MaxAbs("c")).save(tmp_path / "second")
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "transform", "first", "lake", "-o", "-"], **options) as first:
        sent = first.stdout.read(1 << 16)
        if ending == "is killed":
            first.kill()
        sent += first.stdout.read()
    command = [*COMMAND, "transform", "second", "-", "-o", "out"]
    second = subprocess.run(command, input=sent, check=False, **options)
    assert (first.returncode != 0, second.returncode) == (True, 1)
    assert b"no end marker" in second.stderr
    assert not (tmp_path / "out/_SUCCESS").exists()
