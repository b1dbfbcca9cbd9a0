"""Tables and messages for a terminal. Names and values from the data are always plain text."""

import sys
from collections.abc import Sequence

import numpy as np
import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamscale import Scaler
from streamscale.insight.pictures import pictures
from streamscale.insight.text import number, printable
from streamscale.params import overall_row, stages_in_order

_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " ..::++##"
_TEXT_COLUMNS = ("column", "step", "note", "shape", "drifted", "reason")


def tell(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def say(message: str) -> None:
    print(printable(message))


def as_json(table: pl.DataFrame) -> None:
    """JSON has no infinity, so one becomes null; nor bytes, which become hexadecimal."""
    print(table.with_columns(pl.selectors.binary().as_expr().bin.encode("hex")).write_json())


def fitted(scaler: Scaler, *, to_stderr: bool = False) -> None:
    console, state = _console(to_stderr), scaler._state
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    rows = []
    for column, stage in stages_in_order(state):
        row = overall_row(column, stage)
        shape = pictures(column, bins=12) if stage is column.stages[0] else None
        heights = (
            []
            if shape is None
            else np.ceil(8 * shape.before.shares / shape.before.shares.max()).astype(int)
        )
        numbers = [number(row[name]) for name in ("center", "scale", "missing")]
        rows.append(
            [
                row["column"],
                row["step"],
                *numbers,
                "".join(bars[height] for height in heights),
                row["note"] or "",
            ]
        )
    _table(console, ["column", "step", "center", "scale", "missing", "shape", "note"], rows)
    console.print(
        f"Fitted on {scaler.rows:,} rows in {scaler.passes} pass{'es' * (scaler.passes > 1)}.",
        highlight=False,
    )


def drifted(found: pl.DataFrame) -> None:
    console = _console(to_stderr=False)
    measures = {"mean_shift": "mean shift", "spread_ratio": "spread ratio", "ks_distance": "KS"}
    rows = [
        [
            row["column"],
            "yes" if row["drifted"] else "no",
            *("" if row[name] is None else f"{row[name]:.3g}" for name in measures),
            row["reason"] or "",
        ]
        for row in found.iter_rows(named=True)
    ]
    _table(console, ["column", "drifted", *measures.values(), "reason"], rows)
    console.print(f"{found['drifted'].sum()} of {len(found)} columns drifted.", highlight=False)


def _console(to_stderr: bool) -> Console:
    stream = sys.stderr if to_stderr else sys.stdout
    if hasattr(stream, "reconfigure"):  # A name that the terminal cannot show must not end the run.
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, width=None if stream.isatty() else 1000)


def _table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns with nothing in them are left out. Only the last is squeezed to fit."""
    used = [place for place in range(len(headings)) if any(row[place] for row in rows)]
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        padding=(0, 0, 0, 1),
    )
    for place in used:
        heading = headings[place]
        is_prose = heading in ("note", "reason")
        table.add_column(
            heading,
            justify="left" if heading in _TEXT_COLUMNS else "right",
            overflow="fold",
            no_wrap=not is_prose and max(len(row[place]) for row in rows) < 30,
        )
    for row in rows:
        table.add_row(*(Text(printable(row[place])) for place in used))
    console.print(table)
