"""A progress bar on standard error: rows, rate and time left."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def tracking(label: str, rows: int | None, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each number of rows done. By default a terminal gets a bar."""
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
        started, done = bar.get_time(), 0.0

        def advance(more: float) -> None:
            nonlocal done
            done += more
            bar.update(task, completed=round(done), rate=done / max(bar.get_time() - started, 1e-3))

        yield advance
