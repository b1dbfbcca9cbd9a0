"""A fresh process that runs Polars for one that has lost Polars' threads in a fork."""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from threading import Lock
from typing import Any

from streamscale.core.errors import StreamscaleError


class _Sidecar:
    """It starts at the first call, and ends when this process does and so closes their pipe."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        request = pickle.dumps((function, arguments))
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                self._running = _start()
            pipe = self._running[1]
            try:
                pipe.send_bytes(request)
                result = pipe.recv()
            except (EOFError, ConnectionError):
                self.stop()
                raise StreamscaleError(
                    "The process that computes Derive's expressions after a fork has ended. The "
                    "next record will start another."
                ) from None
            except BaseException:  # The next call would otherwise get this one's result.
                self.stop()
                raise
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        if running := self._running:
            self._running = None
            running[0].kill()
            running[0].wait()
            running[1].close()

    def disown(self) -> None:
        """After another fork, the process still belongs to the parent."""
        if self._running:
            self._running[0].returncode = 0
            self._running[1].close()
        self._lock, self._running = Lock(), None


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    """`multiprocessing` would not do: it lets no daemon, such as a pool's worker, have children."""
    ours, theirs = Pipe()
    for end in (ours, theirs):
        os.set_blocking(end.fileno(), True)  # gevent makes sockets that do not block.
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve({theirs.fileno()})"],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the server, which may finish its requests.
        )
    return process, ours


def serve(descriptor: int) -> None:
    with suppress(EOFError, ConnectionError), Connection(descriptor) as parent:
        while True:
            request = parent.recv_bytes()
            try:
                function, arguments = pickle.loads(request)
                result = function(*arguments)
            except Exception as error:
                result = error
            parent.send(result)


SIDECAR = _Sidecar()
os.register_at_fork(after_in_child=SIDECAR.disown)
atexit.register(SIDECAR.stop)
