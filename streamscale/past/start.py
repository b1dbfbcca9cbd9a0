"""The interface of a history, as the stage sees it."""

from collections.abc import Sequence
from typing import Protocol

import polars as pl

from streamscale.graph.graph import Node
from streamscale.past import Past


class Start(Protocol):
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
