"""What a command has to say: text as it goes, one JSON document at its end, or nothing."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import polars as pl
from cyclopts import Parameter

from streamscale.insight.text import printable

Text = str | Callable[[], object] | None


@Parameter(name="*", group="Printing")
@dataclass(frozen=True)
class PrintFlags:
    json: Annotated[bool, Parameter(group="Printing")] = False
    """Print the result as one JSON document."""
    quiet: Annotated[bool, Parameter(alias="-q", group="Printing")] = False
    """Show no progress, table or summary; only warnings and errors."""

    @contextmanager
    def reply(self) -> Iterator["Reply"]:
        """A command that fails prints no document."""
        reply = Reply(is_spoken=not (self.json or self.quiet))
        yield reply
        if self.json:
            # This escapes all but plain ASCII, so that data cannot steer a terminal.
            print(json.dumps(reply.document, separators=(",", ":"), default=_rows))


class Reply:
    def __init__(self, *, is_spoken: bool) -> None:
        self._is_spoken = is_spoken
        self.document: Any = {}

    def add(self, text: Text, /, **facts: object) -> None:
        """`text` is a sentence, or a function that prints. `facts` say the same in JSON."""
        self.document |= facts
        self._say(text)

    def table(self, text: Text, rows: pl.DataFrame) -> None:
        """For a command whose whole document is a list of rows."""
        self.document = rows
        self._say(text)

    def _say(self, text: Text) -> None:
        if self._is_spoken and isinstance(text, str):
            print(printable(text))
        elif self._is_spoken and callable(text):
            text()


def _rows(table: pl.DataFrame) -> Any:
    """JSON has no infinity, so one becomes null; nor bytes, which become hexadecimal."""
    table = table.with_columns(pl.selectors.binary().as_expr().bin.encode("hex"))
    return json.loads(table.write_json())
