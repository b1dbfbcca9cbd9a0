"""What the stage knows of the rows before a source: a history, or that none was given."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import polars as pl

from streamscale.errors import warn
from streamscale.graph.graph import Node
from streamscale.past import Past


class HeldRows(Protocol):
    """The rows that come before a source. Frames hold the inputs of `nodes`."""

    @property
    def nodes(self) -> Sequence[Node]:
        """All the nodes of the scaler's stage."""

    def past(self) -> Past:
        """Return a copy of the rows, which the caller may advance."""

    def check(self, frame: pl.DataFrame) -> None:
        """Refuse rows that cannot follow these."""

    def features(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Check a frame and return its features, without copying the rows or adding to them."""


class NoHistory(NamedTuple):
    """No rows are held. `last_period` is the first tick of the fit's last period."""

    last_period: int

    def check(self, first: int) -> None:
        """Warn if a source whose earliest tick is `first` leaves out the fitted rows."""
        if first >= self.last_period:
            warn(
                "The data begins where the fitted rows end, or later, and has no history. So its "
                "windows and lags lack the rows before it, and differ from those of training. "
                "Pass history=scaler.history(log) (--history), or the whole log with where=."
            )


Start: TypeAlias = HeldRows | NoHistory
