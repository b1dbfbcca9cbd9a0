"""Batches for a process that was forked. Polars hangs there, as its threads were left behind."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from polars.exceptions import PolarsError

from streamscale.core.errors import SourceError, UsageError, first_line


class Relay:
    """Calls a function in a fresh process, and hands its items on. Make it before the fork.

    `multiprocessing` would not do: it lets no daemon, such as a loader's worker, have children.
    """

    def __init__(self, function: Callable[..., Iterator[Any]]) -> None:
        import cloudpickle

        self._function: bytes | str
        try:
            self._function = cloudpickle.dumps(function)  # Even this may need Polars' threads.
        except (pickle.PicklingError, TypeError, AttributeError, PolarsError) as error:
            self._function = first_line(error)  # It matters only if there is a fork.

    def __call__(self, **arguments: Any) -> Iterator[Any]:
        if isinstance(self._function, str):
            raise UsageError(
                f"The source cannot be sent to another process ({self._function}). Give paths, or "
                "a catalog's name, or use no workers."
            )
        ours, theirs = Pipe()
        command = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", command],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        with ours, process:
            try:
                ours.send((self._function, arguments))
                while (item := ours.recv()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
            except (EOFError, ConnectionError):
                status = process.wait()
                raise SourceError(
                    f"The process that read the batches ended with status {status}."
                ) from None
            finally:
                process.kill()


def serve(descriptor: int) -> None:
    """Send each item and then None, or else the error. Stops quietly if nobody listens."""
    with suppress(BrokenPipeError, KeyboardInterrupt), Connection(descriptor) as parent:
        function, arguments = parent.recv()
        try:
            for item in pickle.loads(function)(**arguments):
                parent.send(item)
        except Exception as error:
            parent.send(error)
        else:
            parent.send(None)
