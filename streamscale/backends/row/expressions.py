"""The evaluation of a SQL expression on one record, as a batch of one row.

Only Polars gives the same bits as a frame gets. It cannot run after a fork, so a fresh process then
evaluates the expression.
"""

import atexit
import os
import pickle
import subprocess
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

import polars as pl

from streamscale.backends.eager.kernels import from_microseconds
from streamscale.backends.row.values import Function, key_reader, wall_time_of
from streamscale.base.columns import is_text
from streamscale.errors import StreamscaleError
from streamscale.graph.dates import DateParts
from streamscale.graph.expression import RowExpression
from streamscale.runtime.forks import has_lost_threads, start_fresh


def expression(operation: RowExpression) -> Function:
    """Return the function that evaluates an expression on a record's values."""
    dtypes = tuple(pl.String() if is_text(dtype) else dtype for dtype in operation.dtypes)
    here = cache(partial(_evaluator, operation))

    def value(*row: Any) -> Any:
        if not has_lost_threads():
            return here()(*row)

        return SIDECAR.call(_value_in_sidecar, operation.text, dtypes, row)

    return value


class _Sidecar:
    """The fresh process. It starts at the first call, and ends when its pipe is closed."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        request = pickle.dumps((function, arguments))
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                # Ctrl-C is for the server, which may finish its requests.
                self._running = start_fresh(serve, detached=True)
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
        """Forget the process after another fork, since it still belongs to the parent."""
        if self._running:
            self._running[0].returncode = 0
            self._running[1].close()
        self._lock, self._running = Lock(), None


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


def _value_in_sidecar(text: str, dtypes: tuple[pl.DataType, ...], row: tuple[Any, ...]) -> Any:
    return _evaluator_of(text, dtypes)(*row)


@cache
def _evaluator_of(text: str, dtypes: tuple[pl.DataType, ...]) -> Function:
    return _evaluator(RowExpression(text, dtypes))


def _evaluator(operation: RowExpression) -> Function:
    inputs = zip(operation.blanks.items(), operation.dtypes, operation.clocks, strict=True)
    readers = [
        _time_reader(name, blank, clock) if clock else _reader(name, blank, dtype)
        for (name, blank), dtype, clock in inputs
    ]

    def value(*row: Any) -> Any:
        columns = [read(x) for read, x in zip(readers, row, strict=True)]
        return operation.evaluate(columns).cast(operation.result).item()

    return value


def _reader(name: str, blank: pl.Series, dtype: pl.DataType) -> Function:
    read, null = key_reader(name, pl.Int64() if dtype.is_numeric() else dtype), blank.clear(1)

    def series(value: Any) -> pl.Series:
        if (key := read(value)) is None:
            return null
        return pl.Series([float(key) if isinstance(key, Decimal) else key])

    return series


def _time_reader(name: str, blank: pl.Series, operation: DateParts) -> Function:
    def series(value: Any) -> pl.Series:
        if (clock := wall_time_of(name, operation, value)) is None:
            return blank.clear(1)
        return from_microseconds(pl.Series([clock.shown - clock.offset]), blank.dtype)

    return series
