"""A lazy frame over our own readers, so that every source reads as it does in a fit."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from streamscale.base.columns import are_comparable, frame_of, is_blank, unnamed
from streamscale.base.storage import StorageOptions
from streamscale.errors import DataError, UsageError
from streamscale.io.reading import Access
from streamscale.io.source import Source
from streamscale.runtime.tuning import streamed_rows


def scan(source: Any, *, storage_options: StorageOptions = None) -> pl.LazyFrame:
    """The source as a lazy frame, read as a fit reads it: one type a column, across all files.

    >>> scan([pl.DataFrame({"x": [1]}), pl.DataFrame({"x": [2.5]})]).collect()["x"].to_list()
    [1.0, 2.5]
    """
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy()
    with Access(storage_options=storage_options).open(source, {}) as reading:
        return lazy_frame(reading.source)


def lazy_frame(source: Source) -> pl.LazyFrame:
    reads = count()

    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, most: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        if source.one_shot and next(reads):
            raise UsageError("This stream can be read only once. Write it to a file first.")
        names = source.schema.names() if columns is None else columns
        read = names or source.schema.names()[:1]
        rows = streamed_rows(sum(map(source.cells, read)))
        for piece in source.pieces(read, rows):
            for whole in piece.frames(read, rows):
                frame = whole if most is None else whole.head(most)
                frame = frame_of(read, (_as_declared(frame[n], source.schema[n]) for n in read))
                yield frame if predicate is None else frame.filter(predicate)
                if most is not None and (most := most - len(frame)) <= 0:
                    return

    return register_io_source(frames, schema=source.schema)


def _as_declared(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A stream or a dask frame declares its types before all of its batches have been seen."""
    if values.dtype == dtype:
        return values
    if is_blank(values) or values.is_empty():
        return pl.Series(dtype=dtype).clear(len(values))
    if are_comparable(values.dtype, dtype):
        given = unnamed(values)
        cast = given.cast(dtype, strict=False)
        if cast.cast(given.dtype, strict=False).equals(given):
            return cast
    raise DataError(
        f"Column {values.name!r} began as {dtype}, but a later batch holds {values.dtype}. Give "
        "every batch the same types."
    )
