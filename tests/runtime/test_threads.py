"""What threads do beside running tasks: syncing files, and reading footers."""

import errno
import os
import stat
import threading
from types import SimpleNamespace

import pytest

import streamscale as ss
from streamscale.runtime import executor as threads
from streamscale.runtime.executor import Threads
from tests.support import files_in


def test_a_thread_goes_on_while_its_files_are_synced_but_the_commit_waits(
    lake, tmp_path, monkeypatch
):
    together, sync = threading.Barrier(4, timeout=30), os.fsync

    def sync_with_the_other_parts(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size > 2000:
            together.wait()
            assert "_SUCCESS" not in files_in(out)
        sync(descriptor)

    scaler, out = ss.fit(lake, ss.Standard("x")), tmp_path / "out"
    monkeypatch.setattr(os, "fsync", sync_with_the_other_parts)
    assert scaler.write(lake, out, threads=1).files == 4
    assert len(files_in(out)) == 5


def test_a_file_that_cannot_be_synced_fails_the_write(lake, tmp_path, monkeypatch):
    def sync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size > 2000:
            raise OSError(errno.EIO, "Input/output error")

    scaler, out = ss.fit(lake, ss.Standard("x")), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        with pytest.raises(ss.WriteError, match="Input/output error"):
            scaler.write(lake, out)
    assert not [name for name in files_in(out) if name.endswith((".parquet", "_SUCCESS"))]
    assert scaler.write(lake, out, mode="resume").rows == 2000


@pytest.mark.parametrize(("wait", "is_shared"), [(0, False), (0.01, True)])
def test_footers_go_to_threads_only_once_storage_makes_us_wait(monkeypatch, wait, is_shared):
    clock = SimpleNamespace(now=0)
    clocks = SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: 0)
    monkeypatch.setattr(threads, "time", clocks)

    def read(items):
        clock.now += wait
        return [(item, threading.current_thread()) for item in items]

    items, readers = zip(*Threads(2).near(100).map(read, list(range(100))), strict=True)
    assert items == tuple(range(100))
    assert readers[0] is threading.current_thread()
    assert (readers[-1] is not readers[0]) == is_shared
