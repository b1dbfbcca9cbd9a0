"""How a job tells of its progress: a bar on standard error, and lines in a log."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_LOGGER = logging.getLogger("streamscale")


def log(what: str, started: float, **counts: int | None) -> None:
    """Log work that has ended. Its counts and `seconds` are also attributes of the record."""
    facts = {name: count for name, count in counts.items() if count is not None}
    seconds = monotonic() - started
    pairs = "".join(f"{name}={count} " for name, count in facts.items())
    _LOGGER.info("%s: %sseconds=%.2f", what, pairs, seconds, extra=facts | {"seconds": seconds})


@contextmanager
def tracking(
    label: str, rows: int | None, show: bool | None, files: int | None = None
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each number of rows done. By default a terminal gets a bar."""
    started, done = monotonic(), 0.0
    _LOGGER.debug("%s: started", label)
    with _bar(label, rows, show) as draw:

        def advance(more: float) -> None:
            nonlocal done
            done += more
            draw(done)

        yield advance
    log(label, started, files=files, rows=round(done) or rows)


@contextmanager
def _bar(label: str, rows: int | None, show: bool | None) -> Iterator[Callable[[float], None]]:
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not show:
        yield lambda _: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    of_total = "" if rows is None else f" of {rows:,}"
    columns = (
        TextColumn(label),
        BarColumn(bar_width=24),
        TextColumn("{task.completed:,.0f}" + f"{of_total} rows"),
        TextColumn("{task.fields[rate]:,.0f} rows/s"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=rows, rate=0)
        started = bar.get_time()
        yield lambda done: bar.update(
            task, completed=round(done), rate=done / max(bar.get_time() - started, 1e-3)
        )
