"""A dask DataFrame as a source: each partition is a piece."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.core.interop import from_pandas, polars_schema
from streamscale.sources.base import Piece, Source
from streamscale.sources.memory import pandas_types
from streamscale.sources.stream import HeldPiece


@dataclass(frozen=True, eq=False)
class DaskPiece:
    """`frame` is delayed until it is read, unless a cluster has put the result in its place."""

    frame: Any
    rows = None
    file_rows = ()

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        return self._held(columns).frames(columns, rows)

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return self._held(columns).tables(columns, rows)

    def _held(self, columns: Sequence[str]) -> HeldPiece:
        from dask.delayed import Delayed

        frame = self.frame
        if isinstance(frame, Delayed):
            frame = frame.compute(scheduler="synchronous")
        return HeldPiece(from_pandas(frame, columns))


class DaskFrame(Source):
    is_graph = True

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        # Only real values could tell what an object column holds; text is dask's own guess.
        types = pandas_types(frame._meta)
        self._arrow = pa.schema(
            (name, pa.large_string() if dtype in (None, pa.null()) else dtype)
            for name, dtype in types.items()
        )
        self.schema = polars_schema(self._arrow)

    @property
    def arrow_schema(self) -> pa.Schema:
        return self._arrow

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        wanted = set(columns)
        narrow = self.frame[[label for label in self.frame.columns if str(label) in wanted]]
        return map(DaskPiece, narrow.to_delayed())
