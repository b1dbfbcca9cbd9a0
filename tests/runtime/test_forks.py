"""Polars has no threads in a process that was forked after it had run."""

import sys

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_IMPORTED_LATE = """
import os, polars as pl
frame = pl.DataFrame({"x": [1.0, 2.0]})
frame.lazy().group_by("x").len().collect()
if not os.fork():
    import signal, streamscale as ss
    signal.alarm(60)
    try:
        ss.fit(frame)
    except ss.UsageError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def run(program, folder):
    code = "import runpy; runpy.run_module('tests.runtime.forked', run_name='__main__')"
    run_python(code, program, folder, cwd=ROOT, timeout=600)


def test_every_step_serves_records_after_a_fork(tmp_path):
    run("every_step", tmp_path)


def test_expressions_keep_their_results_apart_across_threads_and_forks(tmp_path):
    run("expressions", tmp_path)


def test_what_would_hang_raises(tmp_path):
    run("refusals", tmp_path)


def test_a_fork_before_polars_has_run_can_do_everything(tmp_path):
    run("before_polars_has_run", tmp_path)


def test_a_fork_before_the_import_is_noticed():
    assert "forked after Polars had run" in run_python(_IMPORTED_LATE, timeout=600)
