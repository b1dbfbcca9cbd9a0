"""Tables and messages for a terminal. Names and values from the data are always plain text."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np
import polars as pl
from cyclopts import Parameter
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from streamscale import Scaler
from streamscale.errors import UsageError, counted, listing
from streamscale.reports.diff import Difference
from streamscale.reports.html import Pictures, pictures
from streamscale.reports.params import treatments
from streamscale.reports.profiles import profiles
from streamscale.reports.text import number, printable, versions

_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " ..::++##"
_TEXT_COLUMNS = ("column", "step", "shape", "drifted", "what")
Message = str | Callable[[], object] | None


def tell(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("streamscale"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def query(text: str) -> None:
    """Print SQL unchanged, since any other spelling of a name would be another name."""
    from streamscale.backends.sql.syntax import CONTROL

    odd = [line.strip() for line in text.split("\n") if CONTROL.search(line)]
    if odd and sys.stdout.isatty():
        raise UsageError(
            f"A name in the query holds control characters that this dialect cannot escape, in "
            f"{odd[0][-60:]!r}. They could steer the terminal, so redirect the output to a file."
        )
    print(text)


def summary(scaler: Scaler) -> dict[str, object]:
    """Return the facts that `fitted` prints, for JSON."""
    rows = [treatment.row() for treatment in treatments(scaler._fit)]
    clock = scaler._fit.clock
    return {
        "rows": scaler.rows,
        "passes": scaler.passes,
        "files_read": scaler.files_read,
        "files_reused": scaler.files_reused,
        "weight": scaler._fit.weight,
        "time": clock and clock.name,
        "label_delay": clock and clock.spelled(clock.label_delay),
        "filters": scaler._fit.ledger.conditions,
        "tables": list(map(asdict, scaler.tables)),
        "columns": pl.DataFrame(rows, infer_schema_length=None),
        "output_columns": scaler.output_columns,
    }


def fitted(scaler: Scaler, *, to_stderr: bool = False) -> None:
    console, fit = _console(to_stderr), scaler._fit
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    rows, undrawn = [], profiles(fit.gathered)
    for treatment in treatments(fit):
        row, profile = treatment.row(), undrawn.pop(treatment.column.name, None)
        shape = "" if profile is None else _sparkline(pictures(fit, profile, bins=12), bars)
        numbers = [number(row[name]) for name in ("center", "scale", "missing")]
        rows.append([row["column"], row["step"], *numbers, shape, row["note"] or ""])
    _table(console, ["column", "step", "center", "scale", "missing", "shape", "note"], rows)
    passes = "1 pass" if scaler.passes == 1 else f"{scaler.passes} passes"
    weighted = "" if fit.weight is None else f", weighted by {fit.weight!r}"
    timed = "" if fit.clock is None else f", with {fit.clock}"
    console.print(Text(f"Fitted on {counted(scaler.rows, 'row')} in {passes}{weighted}{timed}."))
    if filters := fit.ledger.describe_filters():
        console.print(Text(printable(f"Rows were chosen by {filters}.")))
    for sentence in versions(fit.tables):
        console.print(Text(printable(sentence)))
    for key, value in scaler.metadata.items():
        console.print(Text(printable(f"{key}: {value}")))


def reuse(scaler: Scaler, *, to_stderr: bool) -> None:
    read, reused = counted(scaler.files_read or 0, "file"), scaler.files_reused
    _console(to_stderr).print(Text(f"Read {read}, and reused {reused:,} from the cache."))


def _sparkline(drawn: Pictures | None, bars: str) -> str:
    if drawn is None:
        return ""
    shares = drawn.before.shares
    return "".join(bars[height] for height in np.ceil(8 * shares / shares.max()).astype(int))


def described(found: pl.DataFrame) -> None:
    def text(value: object) -> str:
        if isinstance(value, float):  # People copy these into their code, so more digits stay.
            return f"{value:.7g}"
        return number(value) if value is None or type(value) is int else str(value)

    rows = [[*map(text, row), ""] for row in found.iter_rows()]
    _table(_console(to_stderr=False), [*found.columns, ""], rows)


def differing(found: Difference) -> None:
    console, fits = _console(to_stderr=False), {"Old": found.old, "New": found.new}
    rows = [
        [change.column, change.what.replace("_", " "), number(change.count), change.text]
        for change in found.changes
    ]
    if rows:
        _table(console, ["column", "what", "count", "change"], rows)
    lines = [
        f"Output columns {how}: {listing(names)}." for how, names in found.outputs.items() if names
    ]
    for age, fit in fits.items():
        filters = fit.ledger.describe_filters()
        lines.append(f"{age}: {counted(fit.rows, 'row')}{f', by {filters}' if filters else ''}.")
    if found.is_empty:
        lines.append("The two transform alike.")
    for line in lines:
        console.print(Text(printable(line)))


def drifted(found: pl.DataFrame) -> None:
    if found.is_empty():
        print("No columns were compared.")
        return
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
    """Print a table. Its last column is prose, which goes beneath its row if need be."""
    cells = [[printable(cell) for cell in row] for row in [headings, *rows]]
    used = [place for place in range(len(headings) - 1) if any(row[place] for row in rows)]
    widths = {place: max(cell_len(row[place]) for row in cells) for place in used}
    room = console.width - sum(widths.values()) - 2 * len(used)
    is_beside = all(cell_len(row[-1]) <= room for row in cells)
    for row in cells:
        line = Text(style="bold" if row is cells[0] else "")
        for place, width in widths.items():
            padding = " " * (width - cell_len(row[place]))
            is_left = headings[place] in _TEXT_COLUMNS
            line.append(f"{row[place]}{padding}  " if is_left else f"{padding}{row[place]}  ")
        if is_beside:
            line.append(row[-1])
        elif row[-1] and row is not cells[0]:
            line.append(f"\n  {row[-1]}", "dim")
        line.rstrip()
        console.print(line)


@Parameter(name="*", group="Printing")
@dataclass(frozen=True)
class PrintFlags:
    json: Annotated[bool, Parameter(group="Printing")] = False
    """Print the result as one JSON document."""
    quiet: Annotated[bool, Parameter(alias="-q", group="Printing")] = False
    """Show no progress, table or summary; only warnings and errors."""

    @contextmanager
    def reply(self) -> Iterator["Reply"]:
        """Yield a command's reply, and print its JSON at the end unless the command fails."""
        reply = Reply(is_spoken=not (self.json or self.quiet))
        yield reply
        if self.json:
            # This escapes all but plain ASCII, so that data cannot steer a terminal.
            print(json.dumps(reply.document, separators=(",", ":"), default=_rows))


class Reply:
    """What a command has to say: text as it goes, or one JSON document at its end."""

    def __init__(self, *, is_spoken: bool) -> None:
        self._is_spoken = is_spoken
        self.document: Any = {}

    def add(self, text: Message, /, **facts: object) -> None:
        """Say `text`, a sentence or a function that prints. `facts` say the same in JSON."""
        self.document |= facts
        self._say(text)

    def table(self, text: Message, rows: pl.DataFrame) -> None:
        """Say something whose whole JSON document is a list of rows."""
        self.document = rows
        self._say(text)

    def _say(self, text: Message) -> None:
        if self._is_spoken and isinstance(text, str):
            print(printable(text))
        elif self._is_spoken and callable(text):
            text()


def _rows(table: pl.DataFrame) -> Any:
    """Return a frame as JSON values. An infinity becomes null, and bytes become hexadecimal."""
    table = table.with_columns(pl.selectors.binary().as_expr().bin.encode("hex"))
    return json.loads(table.write_json())
