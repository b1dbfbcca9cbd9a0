"""Counting long or distinct texts keeps to the budget, and too many keys are refused cheaply."""

import json
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.base.keys import factorize
from streamscale.stats.vocabulary import Vocabulary
from tests.support import run_python

MB = 10**6
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_MEASURED = """
import json, sys, pandas as pd, polars as pl, pyarrow.parquet as pq
from streamscale import *
def status(name):
    return int(open("/proc/self/status").read().partition(name + ":")[2].split()[0]) * 1024
folder, source, step, room = sys.argv[1:]
source = f"{folder}/{source}" if "(" not in source else eval(source)
open("/proc/self/clear_refs", "w").write("5")  # The peak starts again from here.
held = status("VmRSS")
try:
    said = fit(source, eval(step), memory=int(room) and held + int(room) or None).params["note"][0]
except StreamscaleError as error:
    said = str(error)
print(json.dumps([status("VmHWM") - held, said]))
"""


def measured(folder, source, step, room=0):
    """The bytes that a fit added to its process, and its note or its refusal."""
    return json.loads(run_python(_MEASURED, folder, source, step, room))


def texts(count, length):
    letters = np.random.default_rng(0).integers(97, 123, count * length, dtype="u1")
    ends = np.arange(count + 1, dtype="i4") * length
    return pa.StringArray.from_buffers(count, pa.py_buffer(ends), pa.py_buffer(letters))


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("long"), pa.table({"t": texts(25_000, 10_000)})
    pq.write_table(table, folder / "t.parquet", compression="none")
    pl.DataFrame(table).write_csv(folder / "t.csv")
    yield folder
    for file in folder.iterdir():
        file.unlink()


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    frame = pl.select(g=pl.int_range(12_000_000) * 7919, x=1.0)
    frame.with_columns(s=pl.format("user-{}", "g")).write_parquet(folder / "g.parquet")
    return folder


@on_linux
@pytest.mark.parametrize(
    "source",
    [
        "t.parquet",
        "t.csv",
        "pl.read_parquet(folder + '/t.parquet')",
        "pd.read_parquet(folder + '/t.parquet').astype(object)",
        "pq.read_table(folder + '/t.parquet').to_reader(500)",
    ],
    ids=["parquet", "csv", "polars", "pandas", "reader"],
)
def test_auto_judges_long_distinct_texts_within_the_budget(long, source):
    peak, note = measured(long, source, "Auto()", 400 * MB)
    assert "too many values" in note or "most values are distinct" in note
    assert peak < 400 * MB


@on_linux
def test_one_long_task_is_stopped_before_it_passes_the_budget(long):
    peak, refusal = measured(long, "t.parquet", "Ordinal('t')", 400 * MB)
    assert "do not fit in the memory budget" in refusal
    assert peak < 400 * MB


@on_linux
def test_a_batch_of_distinct_values_is_refused_before_it_is_counted(many):
    peak, refusal = measured(many, "g.parquet", "Ordinal('s')", 550 * MB)
    assert "categories of 's'" in refusal
    assert peak < 550 * MB


@on_linux
@pytest.mark.parametrize("source", ["g.parquet", "pl.scan_parquet(folder + '/g.parquet')"])
def test_twelve_million_groups_are_refused_cheaply(many, source):
    peak, refusal = measured(many, source, "Standard('x', by='g')")
    assert "more than 5,000,000 groups of 'g'" in refusal
    assert peak < 400 * MB * min(pl.thread_pool_size(), 4)


def test_keys_that_only_seem_too_many_are_fitted():
    """The first batch has a group for every row, but the later ones repeat those."""
    frame = pl.select(g=pl.int_range(5_242_880) % 1_048_576, x=pl.int_range(5_242_880) * 1.0)
    scaler = ss.fit(frame, ss.Standard("x", by="g"))
    assert scaler.rows == len(frame)
    assert scaler.transform_row({"g": 7, "x": 7 + 2 * 1_048_576})["x"] == pytest.approx(0, abs=1e-9)


def test_drift_takes_any_number_of_new_groups():
    scaler = ss.fit(pl.DataFrame({"g": [0, 0], "x": [1.0, 3.0]}), ss.Standard("x", by="g"))
    new = pl.select(g=pl.int_range(6_000_000), x=2.0)
    assert "x" in scaler.drift(new)["column"]


def test_auto_still_encodes_a_few_long_texts():
    frame = pl.DataFrame({"t": texts(30, 10_000).take(np.arange(3000) % 30)})
    assert len(ss.fit(frame, ss.Auto()).categories("t")) == 30


def test_a_vocabulary_cut_to_a_size_keeps_its_error_bound():
    values = ["a" * 100] * 9 + ["b" * 100] * 5 + ["c" * 100] * 2 + ["d" * 100]
    cut = Vocabulary.of(values).within(250)
    assert (sorted(cut.counts.rows()), cut.error) == ([("a" * 100, 7), ("b" * 100, 3)], 2)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.String, pl.Datetime("us", "UTC")])
def test_mostly_distinct_keys_get_their_ranks(dtype):
    numbers = np.random.default_rng(0).integers(0, 400_000, 300_000) * 7919
    keys = pl.Series("k", numbers).scatter([3, 70], None).cast(dtype).to_frame()
    distinct, slots = factorize(keys)
    assert_frame_equal(distinct, keys.unique().sort("k"))
    assert_array_equal(slots.index, keys["k"].rank("dense").fill_null(0))
