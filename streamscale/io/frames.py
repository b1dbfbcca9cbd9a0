"""Sources that are not files: frames, lazy frames, arrays, Arrow readers, iterables and dask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrow import empty_table, from_pandas, map_types, polars_schema
from streamscale.base.dates import SEVERAL, hidden_in_pandas, hidden_in_types
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, UsageError, first_line, listing
from streamscale.io.duckdb import Relation
from streamscale.io.schemas import conform, levels_in, unify, without_coded_views
from streamscale.io.source import (
    Batch,
    HeldPiece,
    Hints,
    Piece,
    Source,
    as_arrow,
    check_distinct,
    is_duckdb,
    is_instance,
    names_of,
    selected,
    text_columns,
)
from streamscale.io.sparse import SparseRows, is_sparse
from streamscale.io.stream import Stream, bytes_a_row, reading_errors
from streamscale.runtime.tuning import TUNING

_ARRAYS = [
    ("dask.array", "Array"),
    ("torch", "Tensor"),
    *(("xarray", name) for name in ("DataArray", "Dataset")),
    *(("zarr", name) for name in ("Array", "Group")),
    *(("h5py", name) for name in ("Dataset", "Group")),
]
_MEASURED_ROWS = 1024
_TEXT_COPIES = 4  # A job copies text about so often as it converts and counts it.


def open_held(data: Any, hints: Hints) -> Stream:
    """Open any data that is neither files nor a dask frame."""
    return _open(data, hints).expecting(hints)


def is_array(data: object) -> bool:
    """Return whether `io.arrays` reads the data. A matrix in memory becomes a frame instead."""
    if isinstance(data, np.ndarray):
        owner: Any = data
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        is_mapped = isinstance(owner, np.memmap)
        return data.ndim > 2 or is_mapped or not data.dtype.isnative or data.dtype == np.float16
    if isinstance(data, dict) and not is_sparse(data):
        held = (
            isinstance(x, np.ndarray) or is_instance(x, "torch", "Tensor") for x in data.values()
        )
        return bool(data) and all(held) and all(x.ndim for x in data.values())
    return any(is_instance(data, *kind) for kind in _ARRAYS)


def hidden_zone_in(data: Any, column: str) -> str | None:
    """Return `Source.hidden_zone` for a pandas frame or Arrow data, without reading it."""
    if is_instance(data, "pandas", "DataFrame"):
        labels = list(map(str, data.columns))
        return hidden_in_pandas(data.iloc[:, labels.index(column)]) if column in labels else None
    schema = None if isinstance(data, pl.LazyFrame) else getattr(data, "schema", None)
    if isinstance(schema, pa.Schema):
        return hidden_in_types(field.type for field in schema if field.name == column)
    return None


def from_numpy(array: Any, names: Sequence[str] | None = None) -> pl.DataFrame:
    """Return the columns of a matrix, named `x0`, `x1`, ... unless names are given."""
    if array.dtype.names:
        return pl.DataFrame(array)
    if array.ndim not in (1, 2):
        raise DataError(f"An array must have one or two dimensions, not {array.ndim}.")
    columns = array.T if array.ndim == 2 else [array]
    names = names or [f"x{place}" for place in range(len(columns))]
    return pl.DataFrame(
        [_from_vector(name, column) for name, column in zip(names, columns, strict=True)]
    )


class DaskFrame(Source):
    """A dask DataFrame as a source, with one piece for each of its partitions."""

    is_graph = True

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        # Only real values could tell what an object column holds; text is dask's own guess.
        types = _pandas_types(frame._meta)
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

    def declared_levels(self, column: str) -> Iterator[tuple[object, pl.Series]]:
        for table in _pandas_declarations(self.frame._meta, column):
            yield from (("the data", levels) for levels in levels_in(table))


@dataclass(frozen=True, eq=False)
class DaskPiece:
    """A dask partition. `frame` is delayed, unless a cluster has put the result in its place."""

    frame: Any
    rows = None
    spans = ()

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        held, rows = self._computed(columns, rows)
        return held.frames(columns, rows)

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        held, rows = self._computed(columns, rows)
        return held.tables(columns, rows)

    def _computed(self, columns: Sequence[str], rows: int) -> tuple[HeldPiece, int]:
        """Return the partition, and a batch length that allows for any long text in it.

        It is measured only now, since to compute a partition in advance could repeat a shuffle.
        """
        from dask.delayed import Delayed

        frame = self.frame
        if isinstance(frame, Delayed):
            frame = frame.compute(scheduler="synchronous")
        table = from_pandas(frame, columns)
        measured = open_held(table, {})
        if hidden := measured.hidden_cells(columns):
            stored = measured.stored_cells(columns)
            rows = max(rows * stored // (stored + _TEXT_COPIES * hidden), 1)
        return HeldPiece(table), rows


def _open(data: Any, hints: Hints) -> Stream:
    if isinstance(data, pl.Series) or is_instance(data, "pandas", "Series"):
        data = data.to_frame()
    if is_sparse(data):
        data = SparseRows.of(data, [data])
    if isinstance(data, SparseRows):
        return _of_sparse(data)
    if is_array(data) or isinstance(data, Source):
        return _of_arrays(data)
    if isinstance(data, np.ndarray):
        return replace(_of_polars(from_numpy(data)), holds_arrays=not data.dtype.names)
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return _of_polars(data)
    if is_instance(data, "pandas", "DataFrame"):
        return _of_pandas(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        stream = _of_arrow(data.schema, lambda _: [data], rows=len(data))
        return replace(stream, sample=lambda _: [data])
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return _of_dataset(data)
    if is_duckdb(data):
        return _of_duckdb(Relation(data))
    if hasattr(data, "__arrow_c_stream__"):
        with reading_errors():
            is_reader = isinstance(data, pa.RecordBatchReader)
            reader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        return _of_reader(reader)
    if isinstance(data, Iterable) and not isinstance(data, dict | bytes):
        with reading_errors():
            shown = data if isinstance(data, Sequence) else list(islice(rest := iter(data), 1))
        items = data if shown is data else chain(iter(shown), rest)
        first = next(filter(is_sparse, shown), None)
        del shown  # A stream's first batch is not kept for longer than the others.
        if first is not None:
            return _of_sparse(SparseRows.of(first, items))
        return _of_iterable(items, hints)
    raise UsageError(
        f"{type(data).__name__} is not a source. Pass a path, a frame, an Arrow stream or an "
        "iterable of batches."
    )


def _of_arrays(data: Any) -> Stream:
    from streamscale.io.arrays.held import HeldArrays
    from streamscale.io.arrays.layout import Choice

    source = data if isinstance(data, Source) else HeldArrays(data, Choice())

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        rows = max(TUNING.piece_cells // source.row_cells(columns), 1)
        return (x for piece in source.pieces(columns, rows) for x in piece.tables(columns, rows))

    stream = Stream(source.schema, read, lambda: source.arrow_schema, source.rows)
    stream.holds_arrays = True
    return replace(stream, coordinates=source.coordinates, dimensions_of=source.dimensions)


def _of_sparse(rows: SparseRows) -> Stream:
    names = (f"x{place}" for place in range(rows.width))
    schema = pl.Schema(dict.fromkeys(names, rows.dtype) | rows.beside, check_dtypes=False)
    stream = Stream(schema, rows.dense, lambda: as_arrow(schema.to_frame()).schema, sparse=rows)
    if not isinstance(rows.matrices, Sequence):
        return replace(stream, one_shot=True)
    return replace(stream, rows=sum(x.shape[0] for x in rows.matrices if hasattr(x, "shape")))


def _of_polars(frame: pl.DataFrame | pl.LazyFrame) -> Stream:
    with reading_errors():
        schema = frame.collect_schema()
    empty = pl.DataFrame(schema=schema)
    stream = Stream(schema, lambda _: (), lambda: as_arrow(empty).schema)
    stream.declarations = lambda name: [as_arrow(empty[[name]])]
    if isinstance(frame, pl.DataFrame):
        stream.read = lambda columns: [frame.select(pl.selectors.by_name(columns))]
        return replace(stream, rows=len(frame), sample=lambda _: [frame])
    query = _Query(lambda columns: frame.select(pl.selectors.by_name(columns)).collect_batches())
    return replace(stream, read=query.batches, sample=query.first_batch)


def _of_duckdb(relation: Relation) -> Stream:
    query, empty = _Query(relation.batches), empty_table(relation.schema)
    stream = replace(_of_arrow(empty.schema, query.batches), sample=query.first_batch)
    return replace(stream, declarations=lambda name: [empty.select([name])])


class _Query:
    """Runs a query. The run that was begun to measure a batch serves the next read.

    So a measurement never repeats a sort or a join, nor uses up a frame that can run only once.
    """

    def __init__(self, run: Callable[[Sequence[str]], Iterator[Batch]]) -> None:
        self._run = run
        self._first: list[Batch] = []
        self._rest: Iterator[Batch] = iter(())

    def first_batch(self, columns: Sequence[str]) -> list[Batch]:
        rest = self.batches(columns)
        self._first, self._rest = list(islice(filter(len, rest), 1)), rest
        return self._first

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        first, rest = self._first, self._rest
        self._first, self._rest = [], iter(())
        if not (first and set(columns) <= set(names_of(first[0]))):
            first, rest = [], self._run(columns)
        if first:
            yield selected(first.pop(), columns)
        yield from map(partial(selected, columns=columns), rest)


def _of_reader(reader: pa.RecordBatchReader) -> Stream:
    empty = empty_table(reader.schema)
    first: list[pa.RecordBatch] = []  # The first batch waits here once it has been measured.

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if first:
            yield first.pop()
        yield from reader

    def sample(columns: Sequence[str]) -> list[pa.RecordBatch]:
        first.extend(islice(filter(len, reader), 1 - len(first)))
        return first

    stream = replace(_of_arrow(reader.schema, batches), one_shot=True, sample=sample)
    return replace(stream, declarations=lambda name: [empty.select([name])])


def _of_arrow(
    schema: pa.Schema, batches: Callable[[Sequence[str]], Iterable[Any]], rows: int | None = None
) -> Stream:
    check_distinct(schema.names, "the data")
    given = schema
    schema = pa.schema(f.with_type(map_types(f.type, without_coded_views)) for f in given)
    needs_cast = schema != given

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        tables = (pa.table(batch).select(columns) for batch in batches(columns))
        wanted = pa.schema(map(schema.field, columns))
        return (conform(table, wanted, "the data") for table in tables) if needs_cast else tables

    stream = Stream(polars_schema(schema), read, schema.remove_metadata, rows)
    stream.zone_of = lambda name: hidden_in_types([schema.field(name).type])
    return replace(stream, declarations=lambda name: read([name]))


def _of_pandas(frame: Any) -> Stream:
    types = _pandas_types(frame)
    arrow = pa.schema(
        [(name, pa.null() if dtype is None else dtype) for name, dtype in types.items()]
    )

    @cache
    def sampled(name: str) -> pa.Table:
        some = frame.iloc[:: len(frame) // _MEASURED_ROWS + 1, [arrow.get_field_index(name)]]
        return from_pandas(some, [name])

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        wanted = pa.schema(map(arrow.field, columns))
        copied = sum(bytes_a_row(sampled(name), name) for name in columns if name in objects)
        rows = min(TUNING.pandas_rows, 8 * TUNING.streamed_cells // (copied + 1) + 1)
        for start in range(0, len(frame), rows):
            table = from_pandas(frame.iloc[start : start + rows], columns)
            yield conform(table, wanted, "the frame")

    mixed = {name: pl.Object() for name, dtype in types.items() if dtype is None}
    kinds = dict(zip(types, frame.dtypes, strict=True))
    objects = {name for name in types if kinds[name].kind == "O" and name not in mixed}
    stream = Stream(pl.Schema({**polars_schema(arrow), **mixed}), read, lambda: arrow, len(frame))
    stream.zone_of = lambda name: hidden_in_pandas(frame.iloc[:, arrow.get_field_index(name)])
    stream.sample = lambda columns: map(sampled, text_columns(stream.schema, columns))
    return replace(stream, declarations=partial(_pandas_declarations, frame))


def _pandas_declarations(frame: Any, name: str) -> list[pa.Table]:
    column = frame.iloc[:0, list(map(str, frame.columns)).index(name)]
    return [pa.table({name: pa.array(column)})] if column.dtype == "category" else []


def _of_dataset(dataset: Any) -> Stream:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        import pyarrow.dataset as ds

        fields = {name: ds.field(name) for name in columns}
        yield from dataset.to_batches(columns=fields, batch_readahead=2, fragment_readahead=1)

    stream = _of_arrow(dataset.schema, batches)
    stream.sample = lambda names: islice(
        filter(len, batches(text_columns(stream.schema, names))), 1
    )
    partitioning = getattr(dataset, "partitioning", None)
    if partitioning is not None and partitioning.schema != dataset.schema:
        stream.partition_keys = tuple(partitioning.schema.names)
    return stream


def _of_iterable(items: Iterable[Any], hints: Hints) -> Stream:
    """Open a series of batches. The schema comes from all of a list's, or an iterator's first."""
    is_held, rest = isinstance(items, Sequence), (_of_batch(item, hints) for item in items)
    with reading_errors():
        shown, types = _first_batches(rest)
        shown = [batch.expecting(types) for batch in chain(shown, rest if is_held else ())]
    if not shown:
        raise DataError("The source has no rows: it gave no batches.")
    for number, batch in enumerate(shown, 1):
        _check_alike(shown[0], batch, batch.schema, f"batch {number}")
    schema = unify((f"batch {number}", one.arrow_schema) for number, one in enumerate(shown, 1))

    def batches(columns: Sequence[str]) -> Iterator[pa.Table]:
        wanted = pa.schema(map(schema.field, columns))
        for number, batch in enumerate(chain(shown, (one.expecting(types) for one in rest)), 1):
            origin, names = f"batch {number}", batch.schema.names()
            if len(columns) == len(schema) and (late := sorted(set(names) - set(columns))):
                raise DataError(
                    f"Column {listing(late)} first appears in {origin}. Give every batch the same "
                    "columns."
                )
            own = [name for name in columns if name in batch.schema] or names[:1]
            _check_alike(shown[0], batch, own, origin)
            for table in map(as_arrow, batch.read(own)):
                wanted = unify([("an earlier batch", wanted), (origin, table.schema)])
                yield conform(table, wanted, origin)

    def declarations(name: str) -> Iterator[pa.Table]:
        return chain.from_iterable(one.declarations(name) for one in shown if name in one.schema)

    def sample(columns: Sequence[str]) -> Iterator[Batch]:
        # A batch of unknown length keeps what is sampled in memory, so only the first is asked.
        for one in [shown[0], *(later for later in shown[1:] if later.rows is not None)]:
            if own := [name for name in columns if name in one.schema]:
                yield from one.sample(own)

    def hidden_zone(name: str) -> str | None:
        having = [one for one in shown if isinstance(one.schema.get(name), pl.Datetime)]
        if any(one.hidden_zone(name) == SEVERAL for one in having):
            return SEVERAL
        return hidden_in_types(one.arrow_schema.field(name).type for one in having)

    one_shot = not is_held or any(batch.one_shot for batch in shown)
    stream = replace(_of_arrow(schema, batches), one_shot=one_shot, declarations=declarations)
    stream = replace(stream, coordinates=shown[0].coordinates, dimensions_of=shown[0].dimensions)
    return replace(stream, sample=sample, zone_of=hidden_zone, holds_arrays=shown[0].holds_arrays)


def _check_alike(first: Stream, batch: Stream, columns: Iterable[str], origin: str) -> None:
    """Refuse a batch of arrays whose positions mean something else than the first batch's."""
    for name in columns:
        one, other = (shape_of(x.schema.get(name, pl.Null())) for x in (first, batch))
        if not (one and other):
            continue
        if one != other:
            raise DataError(
                f"The cells of {name!r} have the shape {one} in batch 1 but {other} in {origin}. "
                "Give every batch the same shape after its rows."
            )
        ours, theirs = (
            found and (found.names, [x if x is None else x.to_list() for x in found.coordinates])
            for found in (first.dimensions(name), batch.dimensions(name))
        )
        if ours and theirs and ours != theirs:
            raise DataError(
                f"The dimensions or coordinates of {name!r} differ between batch 1 and {origin}. "
                "Make them alike."
            )


def _first_batches(batches: Iterator[Stream]) -> tuple[list[Stream], dict[str, pl.DataType]]:
    """Take batches until each column has a value, within a bound. Also return their types."""
    shown: list[Stream] = []
    types: dict[str, pl.DataType] = {}
    rows = 0
    for batch in batches:
        shown.append(batch)
        unsure = [name for name in shown[0].schema if name not in types and name in batch.schema]
        types |= {name: batch.schema[name] for name in set(unsure) - batch.blank(unsure)}
        rows += batch.rows or TUNING.pandas_rows
        if len(types) == len(shown[0].schema) or rows >= TUNING.pandas_rows:
            break
    return shown, types


def _of_batch(item: object, hints: Hints) -> Stream:
    is_frame = hasattr(item, "__arrow_c_stream__") or isinstance(item, pl.LazyFrame | Source)
    if not (is_frame or getattr(item, "ndim", 0) >= 2 or is_array(item)):
        raise UsageError(
            "A source's batches must be frames, Arrow batches or arrays of two or more dimensions, "
            f"not {type(item).__name__}."
        )
    return open_held(item, hints)


def _from_vector(name: str, vector: Any) -> pl.Series:
    if vector.dtype != object and not np.ma.isMaskedArray(vector):
        return pl.Series(name, np.ascontiguousarray(vector))
    try:
        return pl.Series(name, pa.array(vector, from_pandas=True))
    except pa.ArrowException as error:
        raise DataError(
            f"Column {name!r} mixes types ({first_line(error)}). Convert it to one."
        ) from error


def _pandas_types(frame: Any) -> dict[str, pa.DataType | None]:
    """Return each column's Arrow type, or None for mixed objects, which fail only if used."""
    names = [str(label) for label in frame.columns]
    check_distinct(names, "the frame")
    types: dict[str, pa.DataType | None] = {}
    for place, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True)):
        if dtype == np.dtype(object) and _is_text(frame.iloc[:, place]):
            types[name] = pa.string()  # To convert it just for its type would copy all the text.
            continue
        try:
            shown = frame.iloc[: None if dtype == np.dtype(object) else 0, [place]]
            types[name] = from_pandas(shown, [name]).field(0).type
        except DataError:
            types[name] = None
    return types


def _is_text(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    return bool(infer_dtype(column, skipna=True) == "string")
