"""Detects a process that was forked after Polars had run, and refuses what would hang in it.

A fork copies no threads, so Polars would wait for ever on those that it started in the parent.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import ParamSpec, TypeVar

import polars as pl

from streamscale.errors import UsageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PROCESS = Path("/proc/self")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags of a process.
_IMPORTING_PROCESS = os.getpid()
_NAME_LENGTH, _NAMING_SECONDS = 15, 5.0


@cache
def has_lost_threads() -> bool:
    """Whether Polars cannot work here. Only Linux can tell.

    Asking for the size of Polars' pool starts its threads, unless the parent had started them.
    """
    if not _was_forked():
        return False
    before = _threads()
    pl.thread_pool_size()
    first = f"{os.environ.get('POLARS_THREAD_NAME', 'polars')}-0"[:_NAME_LENGTH]
    deadline = time.monotonic() + _NAMING_SECONDS
    while first not in (threads := _threads()).values():
        # A new thread names itself only once it runs.
        if threads.keys() <= before.keys() or time.monotonic() > deadline:
            return True
        time.sleep(0.001)
    return False


os.register_at_fork(after_in_child=has_lost_threads.cache_clear)


def check_threads() -> None:
    if has_lost_threads():
        raise UsageError(
            "This process was forked after Polars had run, so Polars would hang in it. Only "
            "transform_row and to_matrix of records work here, with a scaler from before the fork. "
            "For anything else, start workers with multiprocessing's 'spawn' or 'forkserver', or "
            "load the scaler in each worker and use no Polars before the fork (in gunicorn, leave "
            "out --preload)."
        )


def needs_threads(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function raise where it would otherwise hang."""

    @wraps(function)
    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        check_threads()
        return function(*arguments, **options)

    return checked


def needing_threads(items: Iterator[Result]) -> Iterator[Result]:
    """Makes an iterator raise if it is read on after a fork."""
    check_threads()
    for item in items:
        yield item
        del item
        check_threads()


def start_fresh(
    serve: Callable[[int], None], *, detached: bool = False
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a Python process that calls `serve` with its end of a pipe, and return it with ours.

    A `detached` process gets no input or Ctrl-C from the terminal. `multiprocessing` would not do,
    since it lets no daemon, such as a pool's or a loader's worker, have children.
    """
    ours, theirs = Pipe()
    for end in (ours, theirs):
        os.set_blocking(end.fileno(), True)  # gevent makes sockets that do not block.
    command = f"import {serve.__module__} as m; m.{serve.__name__}({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", command],
            stdin=subprocess.DEVNULL if detached else None,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=detached,
        )
    return process, ours


def _was_forked() -> bool:
    try:
        flags = int((_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return os.getpid() != _IMPORTING_PROCESS or bool(flags & _FORKED_WITHOUT_EXEC)


def _threads() -> dict[str, str]:
    """Return the name of each thread of this process, by its id."""
    names = {}
    for task in (_PROCESS / "task").iterdir():
        with suppress(OSError):  # It has just ended.
            names[task.name] = (task / "comm").read_text(errors="replace").strip()
    return names
