"""Decoding Parquet. PyArrow is the reference; Polars is twice as fast on plain columns."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, islice
from tempfile import TemporaryFile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.core.buffers import buffers
from streamscale.core.extensions import extension_of
from streamscale.core.interop import polars_can_hold
from streamscale.sources import page_cache
from streamscale.sources.base import recut

_SPILL_BUFFER = 1 << 18  # Or each column of a short batch would take a system call.
_PLAIN_TYPES = re.compile(r"u?int\d+|float|double|bool|(large_)?string|date32\[day\]")


def plain_columns(schema: pa.Schema) -> frozenset[str]:
    """Those that Polars reads just as PyArrow does."""
    if any(polars_can_hold(field.type) != field.type or extension_of(field) for field in schema):
        return frozenset()
    return frozenset(field.name for field in schema if _PLAIN_TYPES.fullmatch(str(field.type)))


class PlainScan:
    """Plain columns of local files with one schema. Polars holds whole row groups in memory."""

    def __init__(self, paths: Sequence[str], columns: Sequence[str]) -> None:
        self.paths, self.columns = paths, columns
        self._scan = pl.scan_parquet(
            list(paths), glob=False, hive_partitioning=False, credential_provider=None
        ).select(pl.selectors.by_name(columns))

    def read(self, start: int, rows: int, *, are_all: bool = False) -> pl.DataFrame | None:
        """None leaves the verdict to PyArrow. Without a slice, files need not wait their turn."""
        scan = self._scan if are_all else self._scan.slice(start, rows)
        try:
            frame = scan.collect(engine="in-memory")
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return None
        return frame if len(frame) == rows else None


def streamed(
    file: pq.ParquetFile,
    groups: Sequence[int],
    columns: Sequence[str],
    rows: int,
    *,
    use_threads: bool = False,
) -> Iterator[pa.Table]:
    leaves = _leaves(file, columns)
    for group in groups:  # One at a time, since dictionaries differ between them.
        for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=use_threads):
            yield pa.Table.from_batches([batch])


def in_turn(file: pq.ParquetFile, groups: range, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Whole row groups, with one column open at a time."""
    leaves, read = _leaves(file, columns), partial(file.reader.read_row_group, use_threads=False)
    for group in groups:
        tables = [read(group, [leaf]) for leaf in leaves]
        yield pa.Table.from_arrays(_columns_of(tables), schema=_schema_of(tables))
        del tables


def with_polars(
    file: pq.ParquetFile,
    groups: range,
    columns: Sequence[str],
    rows: int,
    scan: PlainScan,
    is_same_file: Callable[[], bool],
) -> Iterator[pa.Table]:
    """`scan` decodes its own columns, a group at a time, and PyArrow the rest.

    Polars opens the path anew for each group, by when it may lead to another file.
    """
    sizes = (file.metadata.row_group(group).num_rows for group in range(groups.stop))
    starts, rest = list(accumulate(sizes, initial=0)), list(set(columns) - set(scan.columns))
    for group in groups:
        page_cache.warm(scan.paths[0], range(group, group + 1), scan.columns, file.metadata)
        frame = scan.read(starts[group], starts[group + 1] - starts[group])
        if frame is None or not is_same_file():
            yield from streamed(file, [group], columns, rows)
            continue
        strips = [iter([frame.to_arrow()])]
        del frame
        if rest:
            strips.append(streamed(file, [group], rest, rows))
        yield from side_by_side(strips, rows)


def by_way_of_disk(
    file: pq.ParquetFile, groups: range, cells: Mapping[str, int], rows: int
) -> Iterator[pa.Table]:
    """Decode a very wide file some columns at a time, and put its rows together afterwards.

    `cells` gives the width of each column that is wanted.
    """
    columns, whole = list(cells), sum(cells.values())
    width = max(buffers().open_columns // 4, len(columns) // 200)  # Open files have a limit.
    with ExitStack() as stack:
        strips = []
        for start in range(0, len(columns), width):
            names = columns[start : start + width]
            # A strip may hold as much as a whole batch. Short batches take four times as long.
            long = rows * (whole // sum(cells[name] for name in names))
            spill, writer = stack.enter_context(TemporaryFile(buffering=_SPILL_BUFFER)), None
            # Until the last strip is on disk, there is nothing else for the cores to do.
            for table in recut(streamed(file, groups, names, long, use_threads=True), rows):
                writer = writer or pa.ipc.new_stream(spill, table.schema)
                writer.write_table(table)
            assert writer is not None
            writer.close()
            spill.seek(0)
            batches = pa.ipc.open_stream(spill)
            strips.append(pa.Table.from_batches([batch]) for batch in batches)
        yield from side_by_side(strips, rows)


def side_by_side(strips: Sequence[Iterator[pa.Table]], rows: int) -> Iterator[pa.Table]:
    """`zip` would hold the last slices, and so their row groups, while the next were decoded."""
    cut, known, schema = [recut(strip, rows) for strip in strips], None, None
    while tables := [table for strip in cut for table in islice(strip, 1)]:
        if len(tables) < len(cut):
            raise ValueError("its columns differ in length")
        if (schemas := [table.schema for table in tables]) != known:  # Slow, if they are wide.
            known, schema = schemas, _schema_of(tables)
        yield pa.Table.from_arrays(_columns_of(tables), schema=schema)
        del tables


def _schema_of(tables: Sequence[pa.Table]) -> pa.Schema:
    return pa.schema([field for table in tables for field in table.schema])


def _columns_of(tables: Sequence[pa.Table]) -> list[pa.ChunkedArray]:
    return [column for table in tables for column in table.columns]


def _leaves(file: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """By position: by name, "a.b" would also select the field b of a struct a."""
    wanted = set(columns)
    return [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]
