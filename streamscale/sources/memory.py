"""Sources that this process holds or produces: frames, lazy frames, readers and iterables."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.errors import (
    DataError,
    SourceError,
    StreamscaleError,
    UsageError,
    first_line,
    listing,
)
from streamscale.interop import from_pandas, polars_schema, to_polars
from streamscale.sources.base import Chunk, Piece, Source, check_distinct, even_size, recut
from streamscale.sources.schemas import conform, unify

_PANDAS_ROWS = 1 << 17


@dataclass(frozen=True, eq=False)
class HeldPiece:
    """Rows that are already in memory."""

    chunk: Chunk
    file_rows = ()

    @property
    def rows(self) -> int:
        return len(self.chunk)

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        chunk = _select(self.chunk, columns)
        return recut(
            [chunk if isinstance(chunk, pl.DataFrame) else to_polars(chunk)],
            even_size(self.rows, rows),
        )

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return map(as_arrow, recut([_select(self.chunk, columns)], even_size(self.rows, rows)))


@dataclass(eq=False)
class Stream(Source):
    """`chunks` starts a read of some columns. Its chunks may be of any size."""

    schema: pl.Schema
    chunks: Callable[[Sequence[str]], Iterable[Chunk]]
    arrow: Callable[[], pa.Schema]
    rows: int | None = None
    one_shot: bool = False

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.arrow()

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        with _reading():
            yield from map(HeldPiece, recut(self.chunks(columns), rows))

    @classmethod
    def of_polars(cls, frame: pl.DataFrame | pl.LazyFrame) -> Self:
        with _reading():
            schema = frame.collect_schema()

        def chunks(columns: Sequence[str]) -> Iterable[Chunk]:
            if isinstance(frame, pl.DataFrame):
                return [_select(frame, columns)]
            return frame.select(pl.selectors.by_name(columns)).collect_batches()

        rows = len(frame) if isinstance(frame, pl.DataFrame) else None
        return cls(schema, chunks, lambda: as_arrow(pl.DataFrame(schema=schema)).schema, rows)

    @classmethod
    def of_arrow(
        cls,
        schema: pa.Schema,
        batches: Callable[[Sequence[str]], Iterable[Any]],
        rows: int | None = None,
        *,
        one_shot: bool = False,
    ) -> Self:
        check_distinct(schema.names, "the data")

        def chunks(columns: Sequence[str]) -> Iterator[Chunk]:
            return (pa.table(batch).select(columns) for batch in batches(columns))

        return cls(polars_schema(schema), chunks, schema.remove_metadata, rows, one_shot)

    @classmethod
    def of_pandas(cls, frame: Any) -> Self:
        types = pandas_types(frame)

        def chunks(columns: Sequence[str]) -> Iterator[Chunk]:
            for start in range(0, len(frame), _PANDAS_ROWS):
                table = from_pandas(frame.iloc[start : start + _PANDAS_ROWS], columns)
                yield conform(
                    table,
                    pa.schema([(name, types[name] or pa.null()) for name in columns]),
                    "the frame",
                )

        known = polars_schema(
            pa.schema([(name, dtype) for name, dtype in types.items() if dtype is not None])
        )
        schema = pl.Schema({name: known.get(name, pl.Object()) for name in types})
        return cls(
            schema,
            chunks,
            lambda: pa.schema([(n, t or pa.null()) for n, t in types.items()]),
            len(frame),
        )

    @classmethod
    def of_iterable(cls, items: Iterable[Any]) -> Self:
        """The first batch gives the columns. A list, unlike an iterator, shows all its types."""
        is_held = isinstance(items, Sequence)
        with _reading():
            rest = iter(items)
            first = next(rest, None)
        if first is None:
            raise DataError("The source has no rows: it gave no batches.")
        shown = items if is_held else [first]
        schema = unify(
            (f"batch {number}", _batch_schema(item)) for number, item in enumerate(shown, 1)
        )

        def batches(columns: Sequence[str]) -> Iterator[pa.Table]:
            wanted = pa.schema([schema.field(name) for name in columns])
            for number, item in enumerate(items if is_held else chain([first], rest), 1):
                origin = f"batch {number}"
                for table in _batch_tables(item):
                    if len(columns) == len(schema) and (
                        late := set(table.column_names) - set(columns)
                    ):
                        raise DataError(
                            f"Column {listing(sorted(late))} first appears in {origin}. Give "
                            "every batch the same columns."
                        )
                    own = pa.schema([field for field in table.schema if field.name in wanted.names])
                    wanted = unify([("an earlier batch", wanted), (origin, own)])
                    yield conform(table, wanted, origin)

        return cls.of_arrow(schema, batches, one_shot=not is_held)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a module that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def from_numpy(array: Any, names: Sequence[str] | None = None) -> pl.DataFrame:
    """The columns of a matrix, named `x0`, `x1`, ... unless names are given."""
    if array.dtype.names:
        return pl.DataFrame(array)
    if array.ndim not in (1, 2):
        raise DataError(f"An array must have one or two dimensions, not {array.ndim}.")
    columns = array.T if array.ndim == 2 else [array]
    names = names or [f"x{place}" for place in range(len(columns))]
    return pl.DataFrame(
        [_from_vector(name, column) for name, column in zip(names, columns, strict=True)]
    )


def _from_vector(name: str, vector: Any) -> pl.Series:
    if vector.dtype != object and not np.ma.isMaskedArray(vector):
        return pl.Series(name, np.ascontiguousarray(vector))
    try:
        return pl.Series(name, pa.array(vector, from_pandas=True))
    except pa.ArrowException as error:
        raise DataError(
            f"Column {name!r} mixes types ({first_line(error)}). Convert it to one."
        ) from error


def pandas_types(frame: Any) -> dict[str, pa.DataType | None]:
    """None for a column of mixed objects, which is no trouble unless it is used."""
    names = [str(label) for label in frame.columns]
    check_distinct(names, "the frame")
    types: dict[str, pa.DataType | None] = {}
    for place, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True)):
        try:
            shown = frame.iloc[: None if dtype == np.dtype(object) else 0, [place]]
            types[name] = from_pandas(shown, [name]).field(0).type
        except DataError:
            types[name] = None
    return types


def as_arrow(chunk: Chunk) -> pa.Table:
    if not isinstance(chunk, pl.DataFrame):
        return chunk
    for name, dtype in chunk.schema.items():
        if dtype in (pl.Object, pl.Int128, pl.UInt128):
            raise DataError(
                f"Column {name!r} holds {dtype}, which Arrow and Parquet cannot. Cast or drop it."
            )
    return chunk.to_arrow(compat_level=pl.CompatLevel.oldest())


def open_held(data: object) -> Stream:
    """Any source that is not made of files."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return Stream.of_polars(data)
    if isinstance(data, pl.Series):
        return Stream.of_polars(data.to_frame())
    if isinstance(data, np.ndarray):
        return Stream.of_polars(from_numpy(data))
    if is_instance(data, "pandas", "DataFrame"):
        return Stream.of_pandas(data)
    held: Any = data
    if is_instance(data, "pandas", "Series"):
        return Stream.of_pandas(held.to_frame())
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Stream.of_arrow(held.schema, lambda _: [held], len(held))
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return _of_dataset(held)
    if hasattr(data, "__arrow_c_stream__"):
        with _reading():
            reader = (
                data
                if isinstance(data, pa.RecordBatchReader)
                else pa.RecordBatchReader.from_stream(data)
            )
        return Stream.of_arrow(reader.schema, lambda _: reader, one_shot=True)
    if isinstance(data, Iterable) and not isinstance(data, dict | bytes):
        return Stream.of_iterable(data)
    raise UsageError(
        f"{type(data).__name__} is not a source. Pass a path, a frame, an Arrow stream or an "
        "iterable of batches."
    )


def _of_dataset(dataset: Any) -> Stream:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        import pyarrow.dataset as ds

        fields = {name: ds.field(name) for name in columns}
        yield from dataset.to_batches(columns=fields, batch_readahead=2, fragment_readahead=1)

    stream = Stream.of_arrow(dataset.schema, batches)
    partitioning = getattr(dataset, "partitioning", None)
    if partitioning is not None and partitioning.schema != dataset.schema:
        stream.partition_keys = tuple(partitioning.schema.names)
    return stream


def _batch_schema(item: object) -> pa.Schema:
    if not (
        hasattr(item, "__arrow_c_stream__")
        or isinstance(item, pl.LazyFrame)
        or getattr(item, "ndim", 0) == 2
    ):
        raise UsageError(
            f"A source's batches must be frames or Arrow batches, not {type(item).__name__}."
        )
    return open_held(item).arrow_schema


def _batch_tables(item: object) -> Iterator[pa.Table]:
    _batch_schema(item)
    stream = open_held(item)
    return map(as_arrow, stream.chunks(stream.schema.names()))


def _select(chunk: Chunk, columns: Sequence[str]) -> Chunk:
    return chunk[list(columns)] if isinstance(chunk, pl.DataFrame) else chunk.select(columns)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except StreamscaleError:
        raise
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        raise SourceError(f"Cannot read the source: {first_line(error)}.") from error
